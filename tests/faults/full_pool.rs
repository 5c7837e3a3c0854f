//! Calls that never block, on a pool that is full of dropped memory which is still in use.

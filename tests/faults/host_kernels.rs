//! Kernels that are closures.

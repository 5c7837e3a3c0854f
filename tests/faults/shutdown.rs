//! What a shutdown waits for.

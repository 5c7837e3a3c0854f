//! Work that is stuck delays only what depends on it.

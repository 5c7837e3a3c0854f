//! A stream begins to capture a graph while work that the library guards is still on it.

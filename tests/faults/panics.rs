//! Panics in users' code, at each point in turn where a transfer runs it.

//! Moves trees of arrays between host and device for a compiler runtime.

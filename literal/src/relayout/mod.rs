//! The relayout engine.

//! The conformance suite for every bufferry backend.

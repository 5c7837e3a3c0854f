//! What a dropped handle lets go of, and where its destructor runs.

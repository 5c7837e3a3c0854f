//! Host-side values of XLA shapes, and the engine that changes their layout.

pub mod relayout;

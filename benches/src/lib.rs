//! Benchmarks for bufferry.

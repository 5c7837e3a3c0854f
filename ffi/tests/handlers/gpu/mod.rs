//! What holds on any CUDA driver.

mod offloads;
mod streams;
mod values;

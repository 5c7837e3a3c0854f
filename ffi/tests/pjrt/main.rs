//! The PJRT plugin through its C table, on the host and on the stand-in CUDA driver.

#![cfg(target_os = "linux")]

#[macro_use]
mod harness;

mod async_uploads;
mod buffers;
mod clients;
mod foreign;
mod late;
mod processes;
mod releases;
mod table;

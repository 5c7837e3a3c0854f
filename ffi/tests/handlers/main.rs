//! The XLA FFI handlers, called as XLA calls them. `tests/python` has real programs.
//!
//! The tests whose names start with `gpu::` use the machine's CUDA driver if it has one, or if `BUFFERRY_BACKEND=cuda`
//! insists, and otherwise the stand-in. Those that count calls or inject faults always use the stand-in.

#![cfg(target_os = "linux")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each test keeps its memory and handles until their work has stopped"
)]

mod cost;
mod cpu;
mod faults;
mod frames;
mod gpu;
mod program;
mod xla;

use std::env;

use bufferry::{
    Device, DeviceOptions, Literal, Platform, Result, TransferManager, TransferOptions, cuda,
};
use bufferry_ffi::xla_ffi::attach_feeds;
use stand_in::StandIn;

/// The name that a test with a process of its own attaches its manager under.
const NAME: &str = "test";

fn on_any_driver(test: impl FnOnce()) {
    let required = env::var_os("BUFFERRY_BACKEND").is_some_and(|name| name == "cuda");
    if stand_in::is_rerun() || required || cuda::device_count().is_ok() {
        stand_in::rerun(|_| {}, test);
    } else {
        on_stand_in(test);
    }
}

fn on_stand_in(test: impl FnOnce()) {
    StandIn::new().shuffled(3).rerun(test);
}

/// A manager on the first GPU, attached as [`NAME`].
fn attached() -> TransferManager {
    attached_with(DeviceOptions::default(), TransferOptions::default())
}

fn attached_with(device: DeviceOptions, options: TransferOptions) -> TransferManager {
    let device = Device::new(Platform::Cuda.backend(0).unwrap(), device);
    attach(NAME, TransferManager::with_options(device, options).unwrap())
}

fn attach(name: &str, manager: TransferManager) -> TransferManager {
    attach_feeds(name, Some(manager.clone()));
    manager
}

/// Bytes that differ for each seed, and do not repeat every 256.
fn pattern(len: usize, seed: u8) -> Vec<u8> {
    (0..len).map(|at| ((at % 251) as u8).wrapping_mul(7).wrapping_add(seed)).collect()
}

fn row(bytes: &[u8]) -> Literal<'_> {
    Literal::array(bytes, [bytes.len()]).unwrap()
}

fn push(manager: &TransferManager, bytes: &[u8]) {
    manager.infeed().push(row(bytes), None).unwrap();
}

fn pop(manager: &TransferManager) -> Result<Vec<u8>> {
    Ok(manager.outfeed().pop(None)?.to_vec(&[])?)
}

//! Devices, streams, events and pools, on a host that acts like a discrete device.

#![cfg(not(loom))]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each test keeps its memory and handles until their work has stopped"
)]

mod adoption;
mod foreign_memory;
mod memory_model;
mod memory_pool;
mod peers;
mod segments;
mod stream_pool;
mod streams;
mod thread_shortage;
mod transforms;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bufferry_backend::runtime::block_on_until;
use bufferry_backend::testing::TestBackend;
use bufferry_backend::{
    Block, Device, DeviceOptions, Event, Fault, Frontier, MemoryKind, Op, Priority, Stream,
};
#[cfg(target_os = "linux")]
use stand_in::settle;

const PATIENCE: Duration = Duration::from_secs(30);
/// For a wait that is to time out. It proves nothing of order: `settle` for that.
const MOMENT: Duration = Duration::from_millis(30);

#[cfg(not(target_os = "linux"))]
fn settle() {
    std::thread::sleep(MOMENT);
}

fn open() -> (Arc<TestBackend>, Device) {
    open_with(DeviceOptions::default())
}

fn open_with(options: DeviceOptions) -> (Arc<TestBackend>, Device) {
    let backend = Arc::new(TestBackend::discrete_host(0));
    (Arc::clone(&backend), Device::new(backend, options))
}

fn stream(device: &Device) -> Stream {
    device.create_stream(Priority::Default).unwrap()
}

fn block(device: &Device, len: usize) -> Block {
    device.memory(MemoryKind::Device).allocate(len).unwrap()
}

fn nothing() -> Frontier {
    Frontier::default()
}

fn fill_op(block: &Block, byte: u8) -> Op {
    Op::Fill { byte, to: block.address(), len: block.size() }
}

fn fill(stream: &Stream, block: &Block, byte: u8) -> Event {
    let event = unsafe { stream.submit(&nothing(), &[fill_op(block, byte)]) }.unwrap();
    block.note_use(&event);
    event
}

/// Downloads a block on a stream of its own.
fn read(device: &Device, block: &Block, after: &Event) -> Vec<u8> {
    let mut bytes = vec![0; block.size()];
    let to = bufferry_backend::Address::of_host(bytes.as_mut_ptr());
    let download = Op::Download { from: block.address(), to, len: bytes.len() };
    unsafe { stream(device).submit(&after.clone().into(), &[download]) }.unwrap().wait().unwrap();
    bytes
}

/// The outcome by way of a waker, which must come before the deadline does.
#[track_caller]
fn awaited(event: Event) -> Result<(), Fault> {
    let deadline = Instant::now() + PATIENCE;
    let outcome = block_on_until(event, Some(deadline));
    assert!(Instant::now() < deadline, "nobody woke the waiter");
    outcome.unwrap()
}

#[track_caller]
fn eventually(done: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done() {
        assert!(Instant::now() < deadline, "it never came true");
        std::thread::sleep(Duration::from_millis(1));
    }
}

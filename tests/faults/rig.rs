//! A manager on a device that can be held, failed and counted.

use std::io::Write;
use std::ops::Deref;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bufferry::testing::{Call, TestBackend};
use bufferry::{
    BufferView, Device, DeviceOptions, Literal, OwnedLiteral, Priority, Shape, ShapedBuffer,
    Stream, TransferManager, TransferOptions,
};
pub use bufferry_conformance::settle;

/// What takes longer than this has hung.
pub const PATIENCE: Duration = Duration::from_secs(100);
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub struct Rig {
    pub backend: Arc<TestBackend>,
    pub manager: TransferManager,
    _watchdog: Watchdog,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(DeviceOptions::default(), TransferOptions::default())
    }

    /// Four chunks of 1 KiB each way.
    pub fn tiny() -> Self {
        Self::with(DeviceOptions::default(), tiny_staging())
    }

    pub fn with(device: DeviceOptions, options: TransferOptions) -> Self {
        Self::over(TestBackend::discrete_host(0), device, options)
    }

    pub fn over(backend: TestBackend, device: DeviceOptions, options: TransferOptions) -> Self {
        let backend = Arc::new(backend);
        let manager = TransferManager::with_options(Device::new(backend.clone(), device), options);
        Self { backend, manager: manager.unwrap(), _watchdog: Watchdog::new("") }
    }

    pub fn stream(&self) -> Stream {
        self.device().create_stream(Priority::Default).unwrap()
    }

    pub fn calls(&self, call: Call) -> u64 {
        self.backend.counters().calls(call)
    }

    /// A buffer whose upload has completed.
    pub fn holding(&self, data: &[u8]) -> ShapedBuffer {
        let buffer = self.to_device(row(data)).unwrap();
        buffer.definition_event().wait().unwrap();
        buffer
    }

    pub fn read<'a>(&self, from: impl Into<BufferView<'a>>) -> Vec<u8> {
        bytes_of(&self.from_device(from).unwrap())
    }
}

impl Deref for Rig {
    type Target = TransferManager;

    fn deref(&self) -> &TransferManager {
        &self.manager
    }
}

/// Ends the process unless it is dropped in time, since a test that hangs cannot fail.
pub struct Watchdog {
    _alive: mpsc::Sender<()>,
}

impl Watchdog {
    pub fn new(case: &str) -> Self {
        let (alive, dropped) = mpsc::channel();
        let message = format!("{} hangs. {case}\n", thread::current().name().unwrap_or("a test"));
        thread::spawn(move || {
            if dropped.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
                _ = std::io::stderr().write_all(message.as_bytes());
                std::process::abort();
            }
        });
        Self { _alive: alive }
    }
}

pub fn tiny_staging() -> TransferOptions {
    TransferOptions::default().staging_bytes(8 * KIB)
}

/// Bytes that differ from place to place, and from seed to seed.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn row(bytes: &[u8]) -> Literal<'_> {
    Literal::array(bytes, [bytes.len()]).unwrap()
}

pub fn shape(text: &str) -> Shape {
    text.parse().unwrap()
}

/// All leaves, end to end.
pub fn bytes_of(literal: &OwnedLiteral) -> Vec<u8> {
    literal.leaves().map(|leaf| leaf.bytes()).collect::<Vec<_>>().concat()
}

pub fn pinned_row(manager: &TransferManager, bytes: &[u8]) -> bufferry::Result<OwnedLiteral> {
    let mut literal = manager.pinned_literal(row(bytes).shape())?;
    literal.slice_mut(&[])?.copy_from_slice(bytes);
    Ok(literal)
}

#[track_caller]
pub fn eventually(done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE / 2, "the condition never came true");
        thread::sleep(Duration::from_micros(200));
    }
}

//! The C API and DLPack on devices that can be held and made to fail. `tests/c` calls every function from C.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each call follows the header's rules")]

mod allocators;
mod bound;
mod cancel;
mod copy_functions;
mod deadlines;
mod devices;
mod dlpack_export;
mod dlpack_import;
mod dlpack_streams;
mod faults;
mod full_pool;
mod header;
mod interleaved;
mod lending;
mod options;
mod prepared;
mod promises;
mod raw_events;
mod tensor;

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use bufferry::testing::TestBackend;
use bufferry::{Device, DeviceOptions, Platform, Shape, TransferManager, TransferOptions};
use bufferry_ffi::c::*;

/// How long to wait for what must happen.
const PATIENCE: Duration = Duration::from_secs(60);

type Outcome<T> = Result<T, (BufferryCode, String)>;

fn outcome(error: Option<Box<BufferryError>>) -> Outcome<()> {
    let Some(error) = error.as_deref() else { return Ok(()) };
    let message = unsafe { CStr::from_ptr(bufferry_error_message(Some(error))) };
    Err((bufferry_error_code(Some(error)), message.to_str().unwrap().into()))
}

/// The handle that a call makes.
fn made<T>(call: impl FnOnce(Option<&mut *mut T>) -> Option<Box<BufferryError>>) -> Outcome<T> {
    let mut handle = ptr::null_mut();
    outcome(call(Some(&mut handle))).map(|()| *unsafe { Box::from_raw(handle) })
}

#[track_caller]
fn assert_refused<T>(outcome: Outcome<T>, code: BufferryCode, words: &str) {
    let (found, message) = outcome.err().unwrap_or_else(|| panic!("not refused for {words:?}"));
    assert!(
        found == code && message.contains(words),
        "wanted {code} and {words:?}, got {found}: {message}"
    );
}

#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn shape(text: &str) -> Shape {
    text.parse().unwrap()
}

/// One of the header's structs, with only its `struct_size` set.
fn sized<T: Copy>() -> T {
    let mut value: T = unsafe { std::mem::zeroed() };
    unsafe { (&raw mut value).cast::<usize>().write(size_of::<T>()) };
    value
}

fn host() -> BufferryManager {
    BufferryManager(TransferManager::new(Device::open(Platform::Host, 0).unwrap()))
}

fn discrete(options: TransferOptions) -> (Arc<TestBackend>, BufferryManager) {
    let backend = Arc::new(TestBackend::discrete_host(0));
    let device = Device::new(backend.clone(), DeviceOptions::default());
    (backend, BufferryManager(TransferManager::with_options(device, options).unwrap()))
}

/// Runs the calling test again on the stand-in CUDA driver.
fn on_cuda(test: impl FnOnce(&BufferryManager)) {
    stand_in::StandIn::new().shuffled(5).rerun(|| {
        test(&BufferryManager(TransferManager::new(Device::open(Platform::Cuda, 0).unwrap())));
    });
}

fn on_host_and_cuda(test: impl Fn(&BufferryManager)) {
    test(&host());
    on_cuda(test);
}

/// Hears of a release callback or a deleter, which frees its own `user_data`, so a second call would be caught.
struct Released(Receiver<bool>);

impl Released {
    fn new() -> (Self, *mut c_void) {
        let (sender, receiver) = channel();
        (Self(receiver), Box::into_raw(Box::new(sender)).cast())
    }

    unsafe extern "C" fn callback(user_data: *mut c_void, may_be_in_use: bool) {
        _ = unsafe { Box::from_raw(user_data.cast::<Sender<bool>>()) }.send(may_be_in_use);
    }

    /// Waits for it, and gives its `may_be_in_use`.
    #[track_caller]
    fn wait(self) -> bool {
        self.0.recv_timeout(PATIENCE).expect("it was never released")
    }

    #[track_caller]
    fn assert_not_yet(&self) {
        stand_in::settle();
        assert!(self.0.try_recv().is_err(), "it was released too early");
    }
}

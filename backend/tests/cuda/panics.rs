//! User code that panics in the middle of the backend's work.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use bufferry_backend::{Device, Frontier, MemoryKind, Op, Platform, Released};
use stand_in::{StandIn, code, fail};
use tracing::span::{Attributes, Id, Record};
use tracing::{Metadata, Subscriber};

use crate::device::{LEN, PATIENCE, block, start_reading, stream};
use crate::{bind, current_context, with_driver};

static PANICS: AtomicUsize = AtomicUsize::new(0);

/// Skips the panic hook, since a printed panic fails the child process.
fn panic_quietly() {
    resume_unwind(Box::new("a bug in user code"));
}

struct Panicking;

impl Subscriber for Panicking {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, _: &tracing::Event<'_>) {
        PANICS.fetch_add(1, Ordering::Relaxed);
        panic_quietly();
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Runs `body`, which must log once, with a subscriber that panics at every event.
fn with_panicking_subscriber(body: impl FnOnce(Device)) {
    StandIn::new().driver_version(13_000).rerun(|| {
        tracing::subscriber::set_global_default(Panicking).unwrap();
        body(Device::open(Platform::Cuda, 0).unwrap());
        assert_eq!(PANICS.load(Ordering::Relaxed), 1);
    });
}

#[test]
fn a_subscriber_cannot_stop_a_pool_from_counting_a_free() {
    with_panicking_subscriber(|device| {
        drop(block(&device));
        fail("cuMemFree_v2", 1, code::INVALID_VALUE);
        device.trim();
        assert_eq!((device.stats().memory.reserved, device.take_cleanup_faults().len()), (0, 1));
    });
}

#[test]
fn a_subscriber_cannot_stop_a_release_callback() {
    with_panicking_subscriber(|device| {
        let (mut bytes, (report, released)) = (vec![0; LEN], mpsc::channel());
        let release = move |outcome| report.send(outcome).unwrap();
        fail("cuMemHostUnregister", 1, code::INVALID_VALUE);
        drop(unsafe { device.pin(bytes.as_mut_ptr(), LEN, release) }.unwrap());
        assert_eq!(released.recv_timeout(PATIENCE), Ok(Released::Unused));
        // The driver still has it registered.
        bytes.leak();
    });
}

#[test]
fn a_subscriber_cannot_leave_work_without_a_point() {
    with_panicking_subscriber(|device| {
        let (block, host) =
            (block(&device), device.memory(MemoryKind::PinnedHost).allocate(1).unwrap());
        unsafe { host.address().as_ptr().write(2) };
        let upload =
            |at| Op::Upload { from: host.address(), to: block.address().offset(at), len: 1 };
        let fill = Op::Fill { byte: 1, to: block.address(), len: LEN };
        let ops: Vec<_> = [fill].into_iter().chain((1..LEN).map(upload)).collect();
        fail("cuMemcpyBatchAsync_v2", 1, code::INVALID_VALUE);
        let done = unsafe { stream(&device).submit(&Frontier::default(), &ops) }.unwrap();
        let bytes = start_reading(&device, &block, done)();
        assert!(bytes[0] == 1 && bytes[1..] == [2; LEN - 1]);
    });
}

#[test]
fn a_panic_inside_enter_gives_the_thread_its_context_back() {
    with_driver(|| {
        let backend = Platform::Cuda.backend(0).unwrap();
        let callers = bind(bufferry_backend::cuda::device_count().unwrap() - 1);
        catch_unwind(AssertUnwindSafe(|| backend.enter(&mut || panic_quietly()))).unwrap_err();
        assert_eq!(current_context(), callers);
        backend.enter(&mut || assert_eq!(current_context() as u64, backend.address_space().0));
    });
}

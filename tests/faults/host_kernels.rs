//! Kernels that are closures.

use std::cell::Cell;
use std::panic;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use bufferry::testing::TestBackend;
use bufferry::{
    Address, Backend, DeviceInfo, DeviceOptions, EnqueueFault, Error, Fault, HostBackend, HostFn,
    MemoryKind, Op, Priority, RawEvent, RawStream, TransferOptions,
};

use crate::rig::*;

thread_local! {
    static IN_HOST_FN: Cell<bool> = const { Cell::new(false) };
}

/// The host backend with a GPU's rules: a host function may not call it, and perhaps may not see its memory.
#[derive(Debug)]
struct Strict {
    host: HostBackend,
    has_host_view: bool,
    forbidden_calls: AtomicUsize,
}

impl Strict {
    fn rig(has_host_view: bool) -> (Rig, Arc<Self>) {
        let (host, forbidden_calls) = (HostBackend::new(0), 0.into());
        let strict = Arc::new(Self { host, has_host_view, forbidden_calls });
        let backend = TestBackend::new(strict.clone());
        (Rig::over(backend, DeviceOptions::default(), TransferOptions::default()), strict)
    }

    fn call(&self) -> &HostBackend {
        self.forbidden_calls.fetch_add(IN_HOST_FN.get().into(), Ordering::SeqCst);
        &self.host
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $kind),*) -> $result {
            // SAFETY: the host backend's contract is the same.
            unsafe { self.call().$name($($argument),*) }
        }
    )*};
}

// SAFETY: the host backend does the work.
unsafe impl Backend for Strict {
    fn info(&self) -> &DeviceInfo {
        self.host.info()
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Address, Fault> {
        self.call().allocate(kind, len)
    }

    fn create_stream(&self, priority: Priority) -> Result<RawStream, Fault> {
        self.call().create_stream(priority)
    }

    fn create_event(&self) -> Result<RawEvent, Fault> {
        self.call().create_event()
    }

    forward! {
        free(kind: MemoryKind, start: Address, len: usize) -> Result<(), Fault>;
        destroy_stream(stream: RawStream) -> Result<(), Fault>;
        destroy_event(event: RawEvent) -> Result<(), Fault>;
        enqueue(stream: RawStream, ops: &[Op]) -> Result<(), EnqueueFault>;
        record(stream: RawStream, event: RawEvent) -> Result<(), Fault>;
        wait(stream: RawStream, event: RawEvent) -> Result<(), Fault>;
        query(event: RawEvent) -> Result<bool, Fault>;
        synchronize(event: RawEvent) -> Result<(), Fault>;
    }

    unsafe fn enqueue_host_fn(&self, stream: RawStream, function: HostFn) -> Result<(), Fault> {
        let marked = Box::new(|| {
            IN_HOST_FN.set(true);
            function();
            IN_HOST_FN.set(false);
        });
        // SAFETY: the host backend's contract is the same.
        unsafe { self.call().enqueue_host_fn(stream, marked) }
    }

    fn host_view(&self, address: Address) -> Option<*mut u8> {
        self.has_host_view.then(|| address.as_ptr())
    }
}

#[test]
fn a_host_kernel_learns_of_its_producers_outcome_without_calling_the_backend() {
    for (shares_stream, fails) in [(false, false), (false, true), (true, false), (true, true)] {
        let ((rig, strict), (sender, seen)) = (Strict::rig(true), mpsc::channel());
        let first = rig.stream();
        let second = if shares_stream { first.clone() } else { rig.stream() };
        let (hold, mut producer) = (first.hold().unwrap(), rig.launch(&first).unwrap());
        producer.output(&shape("u8[2]")).unwrap();
        let produced = producer.run(move |_, outputs| match fails {
            true => panic::resume_unwind(Box::new("the producer broke")),
            false => outputs[0].fill(7),
        });
        let (produced, mut consumer) = (produced.unwrap(), rig.launch(&second).unwrap());
        consumer.read(&produced[0]).unwrap();
        let event = consumer.event().clone();
        consumer.run(move |inputs, _| sender.send(inputs[0].to_vec()).unwrap()).unwrap();

        // Nobody else asks about the producer, so the consumer has to find out for itself.
        hold.release();
        assert_eq!(seen.recv().ok(), (!fails).then(|| vec![7, 7]));
        assert_eq!(event.wait().is_err(), fails);
        assert_eq!(strict.forbidden_calls.load(Ordering::SeqCst), 0);
    }
}

#[test]
fn a_device_that_cannot_run_a_closure_gives_the_donated_inputs_back() {
    let (rig, _) = Strict::rig(false);
    let (stream, mut inputs) = (rig.stream(), [[1; 8], [2; 8]].map(|data| rig.holding(&data)));
    let mut launch = rig.launch(&stream).unwrap();
    launch.output(inputs[0].shape()).unwrap();
    inputs.iter_mut().for_each(|input| _ = launch.donate(input).unwrap());
    let error = launch.run(|_, outputs| outputs[1].fill(0)).unwrap_err();
    assert!(
        matches!(&error, Error::Refused { cause, .. } if matches!(**cause, Error::InvalidUse(_)))
    );
    let message = error.to_string();
    assert!(["Launch::commit", "take_donated"].iter().all(|it| message.contains(it)), "{message}");

    let mut donated = error.clone().take_donated();
    assert_eq!(donated.iter().map(|it| rig.read(it)).collect::<Vec<_>>(), [[1; 8], [2; 8]]);
    assert!(error.take_donated().is_empty());
    inputs[0].swap([], &mut donated[0]).unwrap();
    rig.to_device_into(row(&[3; 8]), &mut inputs[0]).unwrap();
    assert_eq!(rig.read(&inputs[0]), [3; 8]);

    let undonated = rig.launch(&stream).unwrap().run(|_, _| {});
    assert!(matches!(undonated, Err(Error::InvalidUse(_))));
}

#[test]
fn what_a_kernel_leaves_unwritten_is_zero_or_the_donated_value() {
    let rig = Rig::new();
    drop(rig.holding(&[0xEE; 4]));
    let mut donated = rig.holding(&[7; 4]);
    let mut launch = rig.launch(&rig.stream()).unwrap();
    launch.output(&shape("(u8[4], token[], u8[2])")).unwrap();
    launch.donate(&mut donated).unwrap();
    let outputs = launch.run(|_, outputs| outputs[0][0] = 1).unwrap();
    assert_eq!(
        [rig.read(&outputs[0]), rig.read(&outputs[1])],
        [vec![1, 0, 0, 0, 0, 0], vec![7; 4]]
    );
}

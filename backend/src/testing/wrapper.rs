//! A backend that wraps another and misbehaves within the rules.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use super::ledger::Ledger;
use super::{Call, Counters, Hold};
use crate::host::Latch;
use crate::runtime::Mutex;
use crate::{
    Address, Backend, DeviceInfo, EnqueueFault, Fault, FaultKind, HostBackend, HostFn, MemoryKind,
    Op, Priority, RawEvent, RawStream,
};

/// Set in the device addresses of a discrete host, so that the CPU faults if it touches one.
const OUT_OF_REACH: u64 = 1 << 54;
/// What fresh memory holds, so that reading it by mistake shows.
const POISON: u8 = 0xA5;
const POISONED_BYTES: usize = 4 << 20;
const LONGEST_DELAY_MICROS: u64 = 300;

/// Wraps a backend to count its calls, check its operations, delay and hold its streams, and inject faults.
#[derive(Debug)]
pub struct TestBackend {
    inner: Arc<dyn Backend>,
    info: DeviceInfo,
    /// What is XORed into the inner backend's device addresses.
    address_mask: u64,
    seed: Option<u64>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    ledger: Ledger,
    /// Faults of operations that wait for their stream's next event.
    late_on_stream: HashMap<RawStream, Fault>,
    late_on_event: HashMap<RawEvent, Fault>,
    holds: Vec<PendingHold>,
}

#[derive(Debug)]
struct PendingHold {
    latch: Arc<Latch>,
    caught: HashSet<RawStream>,
    most: usize,
}

impl TestBackend {
    /// Wraps any backend, and changes nothing until asked.
    pub fn new(inner: Arc<dyn Backend>) -> Self {
        Self {
            info: inner.info().clone(),
            inner,
            address_mask: 0,
            seed: None,
            state: Mutex::default(),
        }
    }

    /// A host device that acts like a GPU: its memory can be reached only through streams and pinned memory.
    pub fn discrete_host(ordinal: usize) -> Self {
        let host = Self::new(Arc::new(HostBackend::new(ordinal)));
        let info = DeviceInfo::new(
            host.info.platform,
            ordinal,
            "discrete host memory".into(),
            host.info.memory_bytes,
        );
        Self { info, address_mask: OUT_OF_REACH, ..host }
    }

    /// Makes streams run late, by delays that follow from the seed.
    #[must_use]
    pub fn shuffled(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Fails the `nth` such call from now, counting from 1. After [`FaultKind::Lost`] all calls fail.
    pub fn inject(&self, call: Call, nth: u64, kind: FaultKind) {
        self.state.lock().ledger.inject(call, nth, kind);
    }

    /// Forgets the injected faults that have not fired.
    pub fn clear_injections(&self) {
        self.state.lock().ledger.clear_injections();
    }

    /// Pauses each stream that is given an operation from now on, ahead of that operation.
    pub fn hold_all(&self) -> Hold {
        self.hold(usize::MAX)
    }

    /// Pauses the next stream that is given an operation, ahead of that operation.
    pub fn hold_next(&self) -> Hold {
        self.hold(1)
    }

    /// What it has seen so far.
    pub fn counters(&self) -> Counters {
        self.state.lock().ledger.counters.clone()
    }

    fn hold(&self, most: usize) -> Hold {
        let hold = Hold(Arc::default());
        self.state.lock().holds.push(PendingHold {
            latch: Arc::clone(&hold.0),
            caught: HashSet::new(),
            most,
        });
        hold
    }

    fn enter(&self, call: Call) -> Result<(), Fault> {
        self.state.lock().ledger.enter(call)
    }

    fn tally(&self, change: impl FnOnce(&mut Counters)) {
        change(&mut self.state.lock().ledger.counters);
    }

    /// Turns the inner backend's address into ours, or back.
    fn translate(&self, kind: MemoryKind, address: Address) -> Address {
        if kind == MemoryKind::Device { Address(address.0 ^ self.address_mask) } else { address }
    }

    fn translate_op(&self, op: Op) -> Op {
        let device = |address| self.translate(MemoryKind::Device, address);
        match op {
            Op::Upload { from, to, len } => Op::Upload { from, to: device(to), len },
            Op::Download { from, to, len } => Op::Download { from: device(from), to, len },
            Op::Copy { from, to, len } => Op::Copy { from: device(from), to: device(to), len },
            Op::Fill { byte, to, len } => Op::Fill { byte, to: device(to), len },
        }
    }

    /// What `stream` must sit through before its next operation, if anything.
    fn pause(&self, stream: RawStream) -> Option<HostFn> {
        let state = &mut *self.state.lock();
        state.holds.retain(|hold| !hold.latch.is_open());
        let catches = |hold: &mut PendingHold| {
            (hold.caught.len() < hold.most && hold.caught.insert(stream))
                .then(|| Arc::clone(&hold.latch))
        };
        let latches: Vec<_> = state.holds.iter_mut().filter_map(catches).collect();
        let delay = self.seed.and_then(|seed| {
            let mut hasher = DefaultHasher::new();
            (seed, state.ledger.counters.calls(Call::Enqueue)).hash(&mut hasher);
            let random = hasher.finish();
            random
                .is_multiple_of(4)
                .then(|| Duration::from_micros((random >> 8) % LONGEST_DELAY_MICROS))
        });
        (delay.is_some() || !latches.is_empty()).then(|| -> HostFn {
            Box::new(move || {
                latches.iter().for_each(|latch| latch.wait());
                delay.into_iter().for_each(std::thread::sleep);
            })
        })
    }

    /// Checks one operation, and says whether it is to run.
    fn accept(&self, stream: RawStream, op: Op) -> Result<bool, Fault> {
        let state = &mut *self.state.lock();
        state.ledger.enter(Call::Enqueue)?;
        state.ledger.admit(op)?;
        let Some(fault) = state.ledger.count(Call::Execute) else { return Ok(true) };
        state.late_on_stream.entry(stream).or_insert(fault);
        Ok(false)
    }

    /// The outcome of an event that the inner backend has reached.
    fn outcome(&self, event: RawEvent) -> Result<(), Fault> {
        let state = &mut *self.state.lock();
        state
            .late_on_event
            .get(&event)
            .cloned()
            .map_or(Ok(()), |fault| Err(state.ledger.raise(fault)))
    }
}

// SAFETY: order, events and memory are the inner backend's. A late fault is reported only once its event is reached.
unsafe impl Backend for TestBackend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Address, Fault> {
        self.enter(if kind == MemoryKind::Device {
            Call::AllocateDevice
        } else {
            Call::AllocatePinned
        })?;
        let start = self.inner.allocate(kind, len)?;
        if self.inner.info().host_addressable {
            // SAFETY: the block is fresh, and the CPU may address it.
            unsafe { start.as_ptr().write_bytes(POISON, len.min(POISONED_BYTES)) };
        }
        let start = self.translate(kind, start);
        self.state.lock().ledger.allocated(kind, start, len);
        Ok(start)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, len: usize) -> Result<(), Fault> {
        self.enter(Call::Free)?;
        self.state.lock().ledger.freed(address);
        // SAFETY: the caller's promise, for the same allocation.
        unsafe { self.inner.free(kind, self.translate(kind, address), len) }
    }

    fn create_stream(&self, priority: Priority) -> Result<RawStream, Fault> {
        self.enter(Call::CreateStream)?;
        self.inner
            .create_stream(priority)
            .inspect(|_| self.tally(|counters| counters.live_streams += 1))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Fault> {
        self.enter(Call::DestroyStream)?;
        self.tally(|counters| counters.live_streams -= 1);
        // SAFETY: the caller's promise.
        unsafe { self.inner.destroy_stream(stream) }
    }

    fn create_event(&self) -> Result<RawEvent, Fault> {
        self.enter(Call::CreateEvent)?;
        self.inner.create_event().inspect(|_| self.tally(|counters| counters.live_events += 1))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Fault> {
        self.enter(Call::DestroyEvent)?;
        self.tally(|counters| counters.live_events -= 1);
        // SAFETY: the caller's promise.
        unsafe { self.inner.destroy_event(event) }
    }

    unsafe fn enqueue(&self, stream: RawStream, ops: &[Op]) -> Result<(), EnqueueFault> {
        if let Some(pause) = (!ops.is_empty()).then(|| self.pause(stream)).flatten() {
            // SAFETY: the stream is live.
            unsafe { self.inner.enqueue_host_fn(stream, pause) }
                .map_err(|fault| EnqueueFault { position: 0, fault })?;
        }
        for (position, &op) in ops.iter().enumerate() {
            if self.accept(stream, op).map_err(|fault| EnqueueFault { position, fault })? {
                // SAFETY: the caller's promise, for the same memory.
                let enqueued = unsafe { self.inner.enqueue(stream, &[self.translate_op(op)]) };
                enqueued.map_err(|refused| EnqueueFault { position, ..refused })?;
            }
        }
        Ok(())
    }

    unsafe fn enqueue_host_fn(&self, stream: RawStream, function: HostFn) -> Result<(), Fault> {
        self.enter(Call::HostFn)?;
        // SAFETY: the caller's promise.
        unsafe { self.inner.enqueue_host_fn(stream, function) }
    }

    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        self.enter(Call::Record)?;
        // SAFETY: the caller's promise.
        unsafe { self.inner.record(stream, event) }?;
        let state = &mut *self.state.lock();
        match state.late_on_stream.remove(&stream) {
            Some(fault) => state.late_on_event.insert(event, fault),
            None => state.late_on_event.remove(&event),
        };
        Ok(())
    }

    unsafe fn wait(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        self.enter(Call::Wait)?;
        // SAFETY: the caller's promise.
        unsafe { self.inner.wait(stream, event) }
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool, Fault> {
        self.enter(Call::Poll)?;
        // SAFETY: the caller's promise.
        if unsafe { self.inner.query(event) }? {
            self.outcome(event).map(|()| true)
        } else {
            Ok(false)
        }
    }

    unsafe fn synchronize(&self, event: RawEvent) -> Result<(), Fault> {
        self.enter(Call::Poll)?;
        // SAFETY: the caller's promise.
        unsafe { self.inner.synchronize(event) }?;
        self.outcome(event)
    }
}

//! A backend that wraps another and misbehaves within the rules.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use super::ledger::Ledger;
use super::{Call, Counters, Hold};
use crate::host::Latch;
use crate::runtime::Mutex;
use crate::transform::reference;
use crate::{
    Address, AddressSpace, Backend, DeviceInfo, EnqueueFault, Fault, FaultKind, HostBackend,
    HostFn, Kernels, MemoryKind, Op, Priority, RawEvent, RawStream, Transform,
};

/// Set in the device addresses of a discrete host, so that the CPU faults if it touches one.
const OUT_OF_REACH: u64 = 1 << 54;
/// What fresh memory holds, so that reading it by mistake shows.
const POISON: u8 = 0xA5;
const POISONED_BYTES: usize = 4 << 20;
const LONGEST_DELAY_MICROS: u64 = 300;
const LOSS_CHECK_PERIOD: Duration = Duration::from_micros(200);

/// Wraps a backend to count its calls, check its operations, delay and hold its streams, and inject faults.
#[derive(Debug)]
pub struct TestBackend {
    inner: Arc<dyn Backend>,
    info: DeviceInfo,
    /// What is set in the inner backend's device addresses.
    address_mask: u64,
    seed: Option<u64>,
    peer_access: bool,
    capacity: usize,
    /// Whether it runs transforms itself, on the CPU.
    runs_transforms: bool,
    state: Mutex<State>,
    /// Each hold and closure that a stream has yet to get past has a clone.
    blockers: Arc<()>,
}

#[derive(Debug, Default)]
struct State {
    ledger: Ledger,
    /// Faults of operations that wait for their stream's next event.
    late_on_stream: HashMap<RawStream, Fault>,
    late_on_event: HashMap<RawEvent, Fault>,
    holds: Vec<PendingHold>,
    held_frees: Option<Arc<Latch>>,
    capturing: HashSet<RawStream>,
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
            peer_access: true,
            capacity: usize::MAX,
            runs_transforms: false,
            state: Mutex::default(),
            blockers: Arc::default(),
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

    /// Says whether it may copy straight to and from other hardware, as it may by default.
    #[must_use]
    pub fn peer_access(self, allowed: bool) -> Self {
        Self { peer_access: allowed, ..self }
    }

    /// Refuses to allocate more device memory than this, as a full GPU would, whatever the limits of its pools.
    #[must_use]
    pub fn capacity(self, bytes: usize) -> Self {
        Self { capacity: bytes, ..self }
    }

    /// Gives a host device [kernels](crate::Device::kernels) that also reach pinned memory. They are plain, slow code.
    /// Any other device has those of the inner backend, with or without this.
    #[must_use]
    pub fn with_kernels(self) -> Self {
        Self { runs_transforms: self.inner.info().host_addressable, ..self }
    }

    /// Makes a stream claim, or stop claiming, that it is capturing a graph.
    pub fn set_capturing(&self, stream: RawStream, capturing: bool) {
        let streams = &mut self.state.lock().capturing;
        _ = if capturing { streams.insert(stream) } else { streams.remove(&stream) };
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

    /// Pauses each free from now on, as a driver may while its device is busy. It is counted before the pause.
    pub fn hold_frees(&self) -> Hold {
        Hold(Arc::clone(self.state.lock().held_frees.insert(Arc::default())))
    }

    /// Whether a range lies within one live allocation, as those of an operation must.
    pub fn is_allocated(&self, kind: MemoryKind, start: Address, len: usize) -> bool {
        self.state.lock().ledger.holds(kind, start, len)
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

    fn count(&self, call: Call) -> Result<(), Fault> {
        self.state.lock().ledger.enter(call)
    }

    fn count_pin(
        &self,
        start: Address,
        len: usize,
        pin: impl FnOnce() -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.count(Call::Pin).and_then(|()| pin())?;
        self.state.lock().ledger.allocated(MemoryKind::PinnedHost, start, len);
        Ok(())
    }

    fn tally(&self, change: impl FnOnce(&mut Counters)) {
        change(&mut self.state.lock().ledger.counters);
    }

    /// The inner backend's address for one of ours. Imported memory may have no mask to take off.
    fn unmask(&self, address: Address) -> Address {
        Address(address.0 & !self.address_mask)
    }

    fn translate_op(&self, op: Op) -> Op {
        let device = |address| self.unmask(address);
        match op {
            Op::Upload { from, to, len } => Op::Upload { from, to: device(to), len },
            Op::Download { from, to, len } => Op::Download { from: device(from), to, len },
            Op::Copy { from, to, len } => Op::Copy { from: device(from), to: device(to), len },
            Op::PeerCopy { from, to, len, from_space, to_space } => {
                Op::PeerCopy { from: device(from), to: device(to), len, from_space, to_space }
            }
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
        let blocker = (!latches.is_empty()).then(|| Arc::clone(&self.blockers));
        (delay.is_some() || blocker.is_some()).then(|| -> HostFn {
            Box::new(move || {
                latches.iter().for_each(|latch| latch.wait());
                drop(blocker);
                delay.into_iter().for_each(std::thread::sleep);
            })
        })
    }

    /// # Safety
    /// The stream is live.
    unsafe fn enqueue_pause(&self, stream: RawStream) -> Result<(), Fault> {
        // SAFETY: the stream is live.
        self.pause(stream)
            .map_or(Ok(()), |pause| unsafe { self.inner.enqueue_host_fn(stream, pause) })
    }

    /// Checks one operation or transform, and says whether it is to run.
    fn accept(
        &self,
        stream: RawStream,
        admit: impl FnOnce(&mut Ledger) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        let state = &mut *self.state.lock();
        state.ledger.enter(Call::Enqueue)?;
        admit(&mut state.ledger)?;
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
        self.count(if kind == MemoryKind::Device {
            Call::AllocateDevice
        } else {
            Call::AllocatePinned
        })?;
        let taken = self.state.lock().ledger.counters.live_device_bytes;
        if kind == MemoryKind::Device && len > self.capacity.saturating_sub(taken) {
            return Err(Fault::new(FaultKind::OutOfMemory, "the device is full"));
        }
        let start = self.inner.allocate(kind, len)?;
        if self.inner.info().host_addressable {
            // SAFETY: the block is fresh, and the CPU may address it.
            unsafe { start.as_ptr().write_bytes(POISON, len.min(POISONED_BYTES)) };
        }
        let start =
            if kind == MemoryKind::Device { Address(start.0 | self.address_mask) } else { start };
        self.state.lock().ledger.allocated(kind, start, len);
        Ok(start)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, len: usize) -> Result<(), Fault> {
        self.count(Call::Free)?;
        let hold = self.state.lock().held_frees.clone();
        hold.iter().for_each(|latch| latch.wait());
        self.state.lock().ledger.freed(address);
        // SAFETY: the caller vouches for the allocation, which is the inner backend's.
        unsafe { self.inner.free(kind, self.unmask(address), len) }
    }

    fn create_stream(&self, priority: Priority) -> Result<RawStream, Fault> {
        self.count(Call::CreateStream)?;
        self.inner
            .create_stream(priority)
            .inspect(|_| self.tally(|counters| counters.live_streams += 1))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Fault> {
        self.count(Call::DestroyStream)?;
        self.tally(|counters| counters.live_streams -= 1);
        // Its handle may be given to a new stream.
        self.state.lock().late_on_stream.remove(&stream);
        self.set_capturing(stream, false);
        // SAFETY: the inner backend's contract is the same.
        unsafe { self.inner.destroy_stream(stream) }
    }

    fn create_event(&self) -> Result<RawEvent, Fault> {
        self.count(Call::CreateEvent)?;
        self.inner.create_event().inspect(|_| self.tally(|counters| counters.live_events += 1))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Fault> {
        self.count(Call::DestroyEvent)?;
        self.tally(|counters| counters.live_events -= 1);
        // SAFETY: the inner backend's contract is the same.
        unsafe { self.inner.destroy_event(event) }
    }

    unsafe fn enqueue(&self, stream: RawStream, ops: &[Op]) -> Result<(), EnqueueFault> {
        if !ops.is_empty() {
            // SAFETY: the stream is live.
            unsafe { self.enqueue_pause(stream) }
                .map_err(|fault| EnqueueFault { position: 0, fault })?;
        }
        for (position, &op) in ops.iter().enumerate() {
            let accepted = self.accept(stream, |ledger| ledger.admit(op));
            if accepted.map_err(|fault| EnqueueFault { position, fault })? {
                // SAFETY: the caller vouches for the ranges, and translating them keeps the memory the same.
                let enqueued = unsafe { self.inner.enqueue(stream, &[self.translate_op(op)]) };
                enqueued.map_err(|refused| EnqueueFault { position, ..refused })?;
            }
        }
        Ok(())
    }

    fn kernels(&self) -> Result<Kernels, Fault> {
        if self.runs_transforms { Ok(Kernels::AlsoPinnedMemory) } else { self.inner.kernels() }
    }

    fn knows_kernels(&self) -> bool {
        self.runs_transforms || self.inner.knows_kernels()
    }

    unsafe fn enqueue_transform(
        &self,
        stream: RawStream,
        transform: &Transform,
    ) -> Result<(), Fault> {
        // SAFETY: the stream is live.
        unsafe { self.enqueue_pause(stream) }?;
        if !self.accept(stream, |ledger| ledger.admit_transform(transform))? {
            return Ok(());
        }
        let (from, to) = (self.unmask(transform.from), self.unmask(transform.to));
        let transform = Transform { from, to, ..transform.clone() };
        // SAFETY: the caller vouches for the memory, which translating keeps the same. If we run the transform, the
        // CPU can address that memory.
        unsafe {
            match self.runs_transforms {
                true => {
                    self.inner.enqueue_host_fn(stream, Box::new(move || reference::run(&transform)))
                }
                false => self.inner.enqueue_transform(stream, &transform),
            }
        }
    }

    unsafe fn enqueue_host_fn(&self, stream: RawStream, function: HostFn) -> Result<(), Fault> {
        self.count(Call::HostFn)?;
        let blocker = Arc::clone(&self.blockers);
        let function = Box::new(move || {
            function();
            drop(blocker);
        });
        // SAFETY: the inner backend's contract is the same.
        unsafe { self.inner.enqueue_host_fn(stream, function) }
    }

    unsafe fn record(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        self.count(Call::Record)?;
        // SAFETY: the inner backend's contract is the same.
        unsafe { self.inner.record(stream, event) }?;
        let state = &mut *self.state.lock();
        match state.late_on_stream.remove(&stream) {
            Some(fault) => state.late_on_event.insert(event, fault),
            None => state.late_on_event.remove(&event),
        };
        Ok(())
    }

    unsafe fn wait(&self, stream: RawStream, event: RawEvent) -> Result<(), Fault> {
        self.count(Call::Wait)?;
        // SAFETY: the inner backend's contract is the same.
        unsafe { self.inner.wait(stream, event) }
    }

    unsafe fn query(&self, event: RawEvent) -> Result<bool, Fault> {
        self.count(Call::Poll)?;
        // SAFETY: the inner backend's contract is the same.
        if unsafe { self.inner.query(event) }? {
            self.outcome(event).map(|()| true)
        } else {
            Ok(false)
        }
    }

    unsafe fn synchronize(&self, event: RawEvent) -> Result<(), Fault> {
        self.count(Call::Poll)?;
        // The inner backend knows nothing of an injected loss, and would sleep through it behind a hold.
        // SAFETY: the inner backend's contract is the same.
        while Arc::strong_count(&self.blockers) > 1 && !unsafe { self.inner.query(event) }? {
            self.state.lock().ledger.lost.clone().map_or(Ok(()), Err)?;
            std::thread::sleep(LOSS_CHECK_PERIOD);
        }
        // SAFETY: the inner backend's contract is the same.
        unsafe { self.inner.synchronize(event) }?;
        self.outcome(event)
    }

    fn synchronize_all(&self) -> Result<(), Fault> {
        self.count(Call::Poll)?;
        self.inner.synchronize_all()
    }

    fn known_loss(&self) -> Option<Fault> {
        self.inner.known_loss()
    }

    fn enter(&self, calls: &mut dyn FnMut()) {
        self.inner.enter(calls);
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool, Fault> {
        let claimed = self.state.lock().capturing.contains(&stream);
        // SAFETY: the inner backend's contract is the same.
        Ok(claimed || unsafe { self.inner.is_capturing(stream) }?)
    }

    unsafe fn check_foreign_stream(&self, stream: RawStream) -> Result<(), Fault> {
        // SAFETY: the inner backend's contract is the same.
        unsafe { self.inner.check_foreign_stream(stream) }
    }

    unsafe fn pin(&self, start: Address, len: usize) -> Result<(), Fault> {
        // SAFETY: the inner backend's contract is the same.
        self.count_pin(start, len, || unsafe { self.inner.pin(start, len) })
    }

    unsafe fn pin_read_only(&self, start: Address, len: usize) -> Result<(), Fault> {
        // SAFETY: the inner backend's contract is the same.
        self.count_pin(start, len, || unsafe { self.inner.pin_read_only(start, len) })
    }

    unsafe fn unpin(&self, start: Address, len: usize) -> Result<(), Fault> {
        self.count(Call::Unpin)?;
        self.state.lock().ledger.freed(start);
        // SAFETY: the inner backend's contract is the same.
        unsafe { self.inner.unpin(start, len) }
    }

    fn note_foreign(&self, kind: MemoryKind, start: Address, len: usize) {
        self.state.lock().ledger.foreign.push((kind, start, len));
        self.inner.note_foreign(kind, self.unmask(start), len);
    }

    fn forget_foreign(&self, kind: MemoryKind, start: Address, len: usize) {
        self.inner.forget_foreign(kind, self.unmask(start), len);
        let foreign = &mut self.state.lock().ledger.foreign;
        if let Some(found) = foreign.iter().position(|range| *range == (kind, start, len)) {
            foreign.swap_remove(found);
        }
    }

    /// Over a host backend it is a device of its own, so that a refusal injected here leaves other tests alone.
    fn memory_domain(&self) -> u64 {
        match (&*self.inner as &dyn Any).is::<HostBackend>() {
            true => Arc::as_ptr(&self.inner).addr() as u64,
            false => self.inner.memory_domain(),
        }
    }

    fn address_space(&self) -> AddressSpace {
        self.inner.address_space()
    }

    fn enable_peer(&self, peer: &dyn Backend) -> bool {
        let wrapped = (peer as &dyn Any).downcast_ref::<Self>();
        let (inner, mask) = wrapped.map_or((peer, 0), |peer| (&*peer.inner, peer.address_mask));
        (self.peer_access || peer.info().ordinal == self.info.ordinal)
            && mask == self.address_mask
            && self.inner.enable_peer(inner)
    }

    fn host_view(&self, address: Address) -> Option<*mut u8> {
        self.inner.host_view(self.unmask(address))
    }
}

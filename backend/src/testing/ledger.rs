//! What a test backend has been asked, what it owes, and which call it is to fail.

use std::collections::{BTreeMap, HashMap};

use crate::{Address, Fault, FaultKind, MemoryKind, Op, Transform};

/// Something that a backend is asked to do, to be counted or failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Allocating device memory.
    AllocateDevice,
    /// Allocating pinned memory.
    AllocatePinned,
    /// Freeing either.
    Free,
    /// Pinning memory in place.
    Pin,
    /// Undoing that.
    Unpin,
    /// Creating a stream.
    CreateStream,
    /// Destroying a stream.
    DestroyStream,
    /// Creating an event.
    CreateEvent,
    /// Destroying an event.
    DestroyEvent,
    /// Enqueueing one [`Op`] or [`Transform`].
    Enqueue,
    /// Running one of those. Its fault comes late: the operation is accepted and skipped, and its event fails.
    Execute,
    /// Enqueueing a host closure.
    HostFn,
    /// Recording an event.
    Record,
    /// Making a stream wait for an event.
    Wait,
    /// Querying an event, or sleeping on it. Any fault here loses the device.
    Poll,
}

impl Call {
    /// Every kind of call, for sweeps.
    pub const ALL: &[Self] = &[
        Self::AllocateDevice,
        Self::AllocatePinned,
        Self::Free,
        Self::Pin,
        Self::Unpin,
        Self::CreateStream,
        Self::DestroyStream,
        Self::CreateEvent,
        Self::DestroyEvent,
        Self::Enqueue,
        Self::Execute,
        Self::HostFn,
        Self::Record,
        Self::Wait,
        Self::Poll,
    ];
}

/// What a [`TestBackend`](super::TestBackend) has seen.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    calls: HashMap<Call, u64>,
    /// Bytes of all uploads, and those that transforms read from pinned memory.
    pub bytes_uploaded: u64,
    /// Bytes of all downloads, and those that transforms write to pinned memory.
    pub bytes_downloaded: u64,
    /// Bytes of all copies between devices.
    pub bytes_between_peers: u64,
    /// Transforms that were accepted.
    pub transforms: u64,
    /// Uploads and downloads whose host side was not pinned.
    pub pageable_copies: u64,
    /// Device memory not yet freed.
    pub live_device_bytes: usize,
    /// Pinned memory not yet freed or unpinned.
    pub live_pinned_bytes: usize,
    /// The most that `live_pinned_bytes` has been.
    pub peak_pinned_bytes: usize,
    /// Streams not yet destroyed.
    pub live_streams: usize,
    /// Events not yet destroyed.
    pub live_events: usize,
    /// Injected faults that have fired.
    pub faults_injected: u64,
}

impl Counters {
    /// How often a call was made, failed ones included.
    pub fn calls(&self, call: Call) -> u64 {
        self.calls.get(&call).copied().unwrap_or(0)
    }
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub counters: Counters,
    pub lost: Option<Fault>,
    /// The count of a call at which it fails.
    injections: HashMap<(Call, u64), FaultKind>,
    allocations: BTreeMap<Address, (MemoryKind, usize)>,
    /// Memory that others allocated. Its ranges may overlap.
    pub foreign: Vec<(MemoryKind, Address, usize)>,
}

impl Ledger {
    pub fn inject(&mut self, call: Call, nth: u64, kind: FaultKind) {
        let kind = if call == Call::Poll { FaultKind::Lost } else { kind };
        self.injections.insert((call, self.counters.calls(call).saturating_add(nth)), kind);
    }

    pub fn clear_injections(&mut self) {
        self.injections.clear();
    }

    /// Counts a call, and gives the fault that is due on it.
    pub fn count(&mut self, call: Call) -> Option<Fault> {
        let count = self.counters.calls.entry(call).or_default();
        *count += 1;
        let kind = self.injections.remove(&(call, *count))?;
        self.counters.faults_injected += 1;
        Some(Fault::new(kind, format!("injected fault in {call:?}")))
    }

    /// Counts a call, and fails it if a fault is due or the device is lost.
    pub fn enter(&mut self, call: Call) -> Result<(), Fault> {
        let due = self.count(call);
        self.lost.clone().or(due).map_or(Ok(()), |fault| Err(self.raise(fault)))
    }

    pub fn raise(&mut self, fault: Fault) -> Fault {
        if fault.is_fatal() { self.lost.get_or_insert(fault).clone() } else { fault }
    }

    pub fn allocated(&mut self, kind: MemoryKind, start: Address, len: usize) {
        self.allocations.insert(start, (kind, len));
        *self.live_bytes(kind) += len;
        self.counters.peak_pinned_bytes =
            self.counters.peak_pinned_bytes.max(self.counters.live_pinned_bytes);
    }

    pub fn freed(&mut self, start: Address) {
        if let Some((kind, len)) = self.allocations.remove(&start) {
            *self.live_bytes(kind) -= len;
        }
    }

    fn live_bytes(&mut self, kind: MemoryKind) -> &mut usize {
        match kind {
            MemoryKind::Device => &mut self.counters.live_device_bytes,
            _ => &mut self.counters.live_pinned_bytes,
        }
    }

    /// Whether a range is not empty, and lies within one allocation.
    pub fn holds(&self, kind: MemoryKind, start: Address, len: usize) -> bool {
        let found = self.allocations.range(..=start).next_back();
        let found = found.map(|(&base, &(of, size))| (of, base, size));
        len > 0
            && found.iter().chain(&self.foreign).any(|&(of, base, size)| {
                of == kind && base <= start && start.offset(len) <= base.offset(size)
            })
    }

    /// Counts an operation's bytes, and refuses one that is empty or leaves the memory that it may use.
    pub fn admit(&mut self, op: Op) -> Result<(), Fault> {
        use MemoryKind::{Device, PinnedHost};
        let within = |kind, start, len| self.holds(kind, start, len);
        let valid = match op {
            Op::Upload { to, len, .. } => within(Device, to, len),
            Op::Download { from, len, .. } => within(Device, from, len),
            Op::Copy { from, to, len } => within(Device, from, len) && within(Device, to, len),
            // The other side is in another backend's ledger.
            Op::PeerCopy { from, to, len, .. } => {
                within(Device, from, len) || within(Device, to, len)
            }
            Op::Fill { to, len, .. } => within(Device, to, len),
        };
        if let Op::Upload { from: host, len, .. } | Op::Download { to: host, len, .. } = op {
            self.counters.pageable_copies += u64::from(!within(PinnedHost, host, len));
        }
        match op {
            _ if !valid => {
                return Err(Fault::new(
                    FaultKind::Failed,
                    format!("{op:x?} is empty or out of bounds"),
                ));
            }
            Op::Upload { len, .. } => self.counters.bytes_uploaded += len as u64,
            Op::Download { len, .. } => self.counters.bytes_downloaded += len as u64,
            Op::PeerCopy { len, .. } => self.counters.bytes_between_peers += len as u64,
            _ => {}
        }
        Ok(())
    }

    /// The same for a transform, whose host memory must be pinned.
    pub fn admit_transform(&mut self, transform: &Transform) -> Result<(), Fault> {
        let Transform { from, to, unit, loops, blocks } = transform;
        let refuse = |why: String| Err(Fault::new(FaultKind::Failed, why));
        if transform.bytes_written() == 0 {
            return refuse(format!("{transform:x?} is empty"));
        }
        let units = loops.iter().fold(1, |units, each| each.count.saturating_mul(units));
        let mut pinned_bytes = [0; 2];
        for (side, (base, width)) in [from, to].into_iter().zip(unit.widths()).enumerate() {
            let spans = loops
                .iter()
                .map(|each| [each.from, each.to][side].saturating_mul(each.count as isize - 1));
            let below = spans.clone().fold(0, |below, span| span.min(0).saturating_add(below));
            let len = spans.map(isize::unsigned_abs).fold(width, usize::saturating_add);
            for block in blocks {
                let start = base.shifted(block[side]).shifted(below);
                if self.holds(MemoryKind::Device, start, len) {
                    continue;
                }
                if !self.holds(MemoryKind::PinnedHost, start, len) {
                    let name = ["source", "destination"][side];
                    return refuse(format!(
                        "the {name} of block {block:?} of a transform is out of bounds: {len} bytes at {start:x?}"
                    ));
                }
                pinned_bytes[side] += (units * width) as u64;
            }
        }
        self.counters.transforms += 1;
        self.counters.bytes_uploaded += pinned_bytes[0];
        self.counters.bytes_downloaded += pinned_bytes[1];
        Ok(())
    }
}

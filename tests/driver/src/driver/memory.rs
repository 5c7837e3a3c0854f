//! Allocations, registrations, and the copies and fills that use them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstream};

use super::graphs::Node;
use super::{Outcome, State, require, settings, state, violation};
use crate::code;

/// The memory of both devices together. Only pages that get written cost real memory.
pub const DEVICE_BYTES: usize = 16 << 30;
/// Set in device addresses, so that the CPU faults if it touches one.
pub const OUT_OF_REACH: u64 = 1 << 54;
const DEVICE_ALIGNMENT: usize = 256;
const PAGE: usize = 4096;
/// What the start of fresh memory holds, so that reading it by mistake shows.
const POISON: u8 = 0xA5;
const POISONED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pinned,
    Registered,
}

/// Queued work holds a reference, which is how a free notices it.
pub struct Region {
    kind: Kind,
    len: usize,
    is_read_only: bool,
    _storage: Vec<u8>,
}

impl Region {
    pub fn admits_kernel(&self, writes: bool) -> bool {
        !(writes && self.is_read_only) && (self.kind != Kind::Registered || takes_host_addresses())
    }
}

/// Whether a device sees registered memory at the host's addresses.
pub fn takes_host_addresses() -> bool {
    settings::read(settings::HOST_ADDRESSES) != Some(0)
}

pub type Regions = BTreeMap<u64, Arc<Region>>;

/// Which memory one side of a copy must be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Host(u64),
    Device(u64),
}

impl Side {
    /// For calls that leave it to the address.
    pub fn infer(address: u64) -> Self {
        if address & OUT_OF_REACH == 0 { Self::Host(address) } else { Self::Device(address) }
    }

    fn address(self) -> u64 {
        let (Self::Host(address) | Self::Device(address)) = self;
        address
    }

    pub fn pointer(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut((self.address() & !OUT_OF_REACH) as usize)
    }
}

impl State {
    pub(super) fn allocate(&mut self, kind: Kind, len: usize) -> Outcome<u64> {
        self.admit_size(len)?;
        let taken = if kind == Kind::Device { self.counters.live.device_bytes } else { 0 };
        require(len <= DEVICE_BYTES - taken, code::OUT_OF_MEMORY)?;
        let alignment = if kind == Kind::Device { DEVICE_ALIGNMENT } else { PAGE };
        let mut storage = vec![0; len + alignment];
        storage[..len.min(POISONED_BYTES) + alignment].fill(POISON);
        let start = storage.as_mut_ptr().expose_provenance().next_multiple_of(alignment) as u64;
        let start = if kind == Kind::Device { start | OUT_OF_REACH } else { start };
        self.add_region(start, Region { kind, len, is_read_only: false, _storage: storage });
        Ok(start)
    }

    pub(super) fn allocate_pinned(&mut self, len: usize, flags: u32) -> Outcome<u64> {
        let start = self.allocate(Kind::Pinned, len)?;
        let counters = &mut self.counters;
        counters.pinned_allocations += 1;
        counters.write_combined_allocations +=
            u64::from(flags & sys::CU_MEMHOSTALLOC_WRITECOMBINED != 0);
        counters.unportable_allocations += u64::from(flags & sys::CU_MEMHOSTALLOC_PORTABLE == 0);
        Ok(start)
    }

    pub(super) fn register(&mut self, start: u64, len: usize, flags: u32) -> Outcome {
        self.admit_size(len)?;
        require(self.last_overlap(start, len).is_none(), code::HOST_MEMORY_ALREADY_REGISTERED)?;
        let is_read_only = flags & sys::CU_MEMHOSTREGISTER_READ_ONLY != 0;
        let region = Region { kind: Kind::Registered, len, is_read_only, _storage: Vec::new() };
        self.add_region(start, region);
        Ok(())
    }

    pub(super) fn free(&mut self, kind: Kind, start: u64) -> Outcome {
        self.streams.admit_unsafe_call()?;
        let region = match self.memory.entry(start) {
            Entry::Occupied(entry) if entry.get().kind == kind => entry.remove(),
            _ if settings::read(settings::LENIENT) != Some(1) => {
                violation(&format!("no {kind:?} memory starts at {start:#x}"))
            }
            _ if kind == Kind::Registered => return Err(code::HOST_MEMORY_NOT_REGISTERED),
            _ => return Err(code::INVALID_VALUE),
        };
        if Arc::strong_count(&region) > 1 {
            violation(&format!("{kind:?} memory at {start:#x} is freed while queued work uses it"));
        }
        *self.live_bytes(kind) -= region.len;
        Ok(())
    }

    /// Pinned memory has the same address on a device.
    pub(super) fn mapped_address(&self, host: u64) -> Outcome<u64> {
        let pinned = self.last_overlap(host, 1).filter(|(_, region)| region.kind != Kind::Device);
        pinned.map(|_| host).ok_or(code::INVALID_VALUE)
    }

    /// Enqueues copies as one call. They run last first, since a batch promises no order.
    pub(super) fn copy(&mut self, stream: CUstream, copies: Vec<(Side, Side, usize)>) -> Outcome {
        let mut regions = Vec::new();
        for &(to, from, len) in &copies {
            self.counters.zero_byte_calls += u64::from(len == 0);
            for side in [to, from].into_iter().filter(|_| len > 0) {
                let region = self.region(side, len)?;
                if side == to && region.as_ref().is_some_and(|region| region.is_read_only) {
                    violation("a copy writes memory that is registered as read-only");
                }
                self.counters.pageable_copies += u64::from(region.is_none());
                regions.extend(region);
            }
        }
        if let [(to, from, len)] = copies[..]
            && self.capture(stream, &regions, || Node::Copy { to, from, len })?
        {
            return Ok(());
        }
        let starts = self.late_gate();
        self.enqueue_work(stream, move || {
            let runs = starts();
            for &(to, from, len) in copies.iter().rev().filter(|_| runs) {
                // SAFETY: `regions` keeps our ranges alive, and the driver's caller vouches for pageable ones.
                unsafe { ptr::copy(from.pointer(), to.pointer(), len) };
            }
            drop(regions);
            state().counters.live.copies -= 1;
        })?;
        let counters = &mut self.counters;
        counters.copies += 1;
        counters.live.copies += 1;
        counters.peak_copies_in_flight = counters.peak_copies_in_flight.max(counters.live.copies);
        Ok(())
    }

    pub(super) fn fill(&mut self, stream: CUstream, to: u64, byte: u8, len: usize) -> Outcome {
        self.counters.zero_byte_calls += u64::from(len == 0);
        let region = if len > 0 { self.region(Side::Device(to), len)? } else { None };
        if self.capture(stream, region.as_slice(), || Node::Fill { to, byte, len })? {
            return Ok(());
        }
        let fill = move || {
            if region.is_some() && !state().faults.lost {
                // SAFETY: the range lies in `region`.
                unsafe { Side::Device(to).pointer().write_bytes(byte, len) };
            }
        };
        self.enqueue_work(stream, fill)
    }

    /// What a copy or a launch asks when its turn comes: whether the device still works.
    pub(super) fn late_gate(&mut self) -> impl FnOnce() -> bool + use<> {
        let fails = self.faults.due_late();
        move || {
            let mut state = state();
            state.faults.lost |= fails;
            state.counters.faults_injected += u64::from(fails);
            !state.faults.lost
        }
    }

    fn admit_size(&mut self, len: usize) -> Outcome {
        self.streams.admit_unsafe_call()?;
        self.counters.zero_byte_calls += u64::from(len == 0);
        require(len > 0, code::INVALID_VALUE)
    }

    fn add_region(&mut self, start: u64, region: Region) {
        *self.live_bytes(region.kind) += region.len;
        let counters = &mut self.counters;
        counters.peak_pinned_bytes = counters.peak_pinned_bytes.max(counters.live.pinned_bytes);
        self.memory.insert(start, Arc::new(region));
    }

    fn live_bytes(&mut self, kind: Kind) -> &mut usize {
        let live = &mut self.counters.live;
        if kind == Kind::Device { &mut live.device_bytes } else { &mut live.pinned_bytes }
    }

    fn last_overlap(&self, start: u64, len: usize) -> Option<(u64, &Arc<Region>)> {
        let (&base, region) = self.memory.range(..start.saturating_add(len as u64)).next_back()?;
        (base + region.len as u64 > start).then_some((base, region))
    }

    /// The region that holds a range, or `None` for pageable memory.
    pub(super) fn region(&self, side: Side, len: usize) -> Outcome<Option<Arc<Region>>> {
        let start = side.address();
        let overlap = self.last_overlap(start, len);
        let holder = overlap
            .filter(|(base, region)| *base <= start && len <= region.len - (start - base) as usize);
        if side != Side::infer(start) || (holder.is_none() && side == Side::Device(start)) {
            violation(&format!(
                "{len} bytes at {start:#x} are not in one allocation of the right kind"
            ));
        }
        // A host range must be wholly pinned or not at all.
        require(overlap.is_some() == holder.is_some(), code::INVALID_VALUE)?;
        Ok(holder.map(|(_, region)| Arc::clone(region)))
    }
}

//! Slots of registered host memory, for small leaves and for memory that NIXL cannot reach.
//!
//! A slot is kept until the endpoint closes. So a peer's late read of one finds other bytes, but never freed memory.
//! One that a peer may yet write is *retired*: its pages are freed, and its addresses stay mapped and unused for good.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bufferry::{
    Block, Device, Event, Frontier, Op, Priority, Released, RemoteError, Result, Stream,
};
use memmap2::{MmapMut, MmapRaw, UncheckedAdvice};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::lock;
use crate::nixl::Registration;
use crate::places::Places;
use crate::plan::CHUNK;
use crate::registry::{Registry, is_host_memory};
use crate::service::Service;
use crate::stats::Gauge;

/// Whose slots they are.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    /// It copies from a buffer into slots.
    Sender,
    /// It copies from slots into a buffer.
    Receiver,
}

/// The slots of one side.
#[derive(Debug)]
pub struct Staging {
    device: Device,
    side: Side,
    shared: Arc<Semaphore>,
    free: Mutex<Vec<Pinned>>,
    slots: Gauge,
    stream: OnceLock<Stream>,
}

/// One peer's right to a slot of its own. It can then go on even while stalled peers hold all the shared slots.
#[derive(Debug)]
pub struct Reserve(Arc<Semaphore>);

impl Default for Reserve {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }
}

#[derive(Clone, Debug)]
struct Pinned {
    block: Arc<Block>,
    registration: Arc<Registration>,
    mapping: Arc<MmapRaw>,
    _counted: Gauge,
}

/// The use of one slot.
#[derive(Debug)]
pub struct Slot {
    /// A peer may write it.
    pub is_lent: bool,
    /// Follows the device's copies of it.
    copied: Option<Event>,
    memory: Pinned,
    staging: Arc<Staging>,
    _permit: OwnedSemaphorePermit,
}

impl Staging {
    pub fn new(device: &Device, side: Side, bytes: usize) -> Arc<Self> {
        let shared = Arc::new(Semaphore::new((bytes / CHUNK).min(Semaphore::MAX_PERMITS)));
        let (free, slots, stream) = Default::default();
        Arc::new(Self { device: device.clone(), side, shared, free, slots, stream })
    }

    pub async fn take(self: &Arc<Self>, reserve: &Reserve, registry: &Registry) -> Result<Slot> {
        let permit = tokio::select! {
            biased;
            own = Arc::clone(&reserve.0).acquire_owned() => own,
            shared = Arc::clone(&self.shared).acquire_owned() => shared,
        };
        let _permit = permit.expect("the semaphores are never closed");
        let free = lock(&self.free).pop();
        let memory = free.map_or_else(|| self.allocate(registry), Ok)?;
        Ok(Slot { is_lent: false, copied: None, memory, staging: Arc::clone(self), _permit })
    }

    /// Not from a pool, which could not retire it.
    fn allocate(&self, registry: &Registry) -> Result<Pinned> {
        let mapping = MmapMut::map_anon(CHUNK)
            .map_err(|error| RemoteError::Endpoint(format!("cannot allocate staging: {error}")))?;
        let mapping = Arc::new(MmapRaw::from(mapping));
        let kept = Arc::clone(&mapping);
        let release = move |released| {
            if released != Released::Unused {
                std::mem::forget(kept);
            }
        };
        // SAFETY: the mapping is writable and zeroed, and `release` keeps it.
        let block = Arc::new(unsafe { self.device.pin(mapping.as_mut_ptr(), CHUNK, release)? });
        let registration = registry.register(&block)?;
        Ok(Pinned { block, registration, mapping, _counted: self.slots.clone() })
    }

    pub fn bytes(&self) -> usize {
        self.slots.clones() * CHUNK
    }

    /// Frees the slots, once NIXL has been closed.
    pub fn clear(&self) {
        lock(&self.free).clear();
    }

    fn stream(&self) -> Result<&Stream> {
        if let Some(stream) = self.stream.get() {
            return Ok(stream);
        }
        let stream = self.device.create_stream(Priority::Default)?;
        Ok(self.stream.get_or_init(|| stream))
    }
}

impl Slot {
    pub fn block(&self) -> &Arc<Block> {
        &self.memory.block
    }

    pub fn registration(&self) -> &Registration {
        &self.memory.registration
    }

    /// Copies the bytes with these offsets between `places` and the start of the slot, and gives the slot back. It may be
    /// dropped at any point: a device's copy keeps the slot and `right` until it has stopped.
    ///
    /// # Safety
    /// While `right` lasts, a sender may read those bytes, and a receiver may write them.
    pub async unsafe fn copy(
        mut self,
        service: &Service,
        places: &Places,
        bytes: Range<usize>,
        right: impl Send + 'static,
    ) -> Result<Self> {
        service.counters.bytes_staged.add(bytes.len());
        // SAFETY: the caller's promise, and the task below keeps the slot and the right.
        let issued = unsafe { self.issue(places, bytes) };
        let Some(copied) = self.copied.clone() else { return issued.map(|()| self) };
        let waiting = async move {
            let _right = right;
            copied.await?;
            issued.map(|()| self)
        };
        service.uninterrupted(waiting).await
    }

    /// Makes the CPU's part of a [`copy`](Self::copy), and starts the device's. Some of that may run even after an error.
    ///
    /// # Safety
    /// The caller keeps the slot, and its right to the bytes, until `copied` has an outcome.
    unsafe fn issue(&mut self, places: &Places, bytes: Range<usize>) -> Result<()> {
        assert!(bytes.len() <= CHUNK);
        let (staging, slot) = (&self.staging, &self.memory.block);
        let (mut ops, mut blocks) = (Vec::new(), vec![slot]);
        for run in places.runs(bytes.clone()) {
            let (staged, len) = (slot.address().offset(run.offset - bytes.start), run.len);
            let (from, to) = match staging.side {
                Side::Sender => (run.address, staged),
                Side::Receiver => (staged, run.address),
            };
            if is_host_memory(&staging.device, places.block(&run)) {
                // SAFETY: the caller's promise, and the run fits the slot.
                unsafe { std::ptr::copy_nonoverlapping(from.as_ptr(), to.as_ptr(), len) };
                continue;
            }
            blocks.push(places.block(&run));
            ops.push(match staging.side {
                Side::Sender => Op::Download { from, to, len },
                Side::Receiver => Op::Upload { from, to, len },
            });
        }
        if ops.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise, and the slot is pinned.
        let (event, issued) = match unsafe { staging.stream()?.submit(&Frontier::default(), &ops) }
        {
            Ok(event) => (Some(event), Ok(())),
            Err(refused) => (refused.enqueued, Err(refused.cause.into())),
        };
        // If the device is lost, the wait ends although the copies may not have.
        event.iter().for_each(|event| blocks.iter().for_each(|block| block.note_use(event)));
        self.copied = event;
        issued
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // The device is lost, and may still use it. The block knows that, and leaks it.
        if self.copied.as_ref().is_some_and(|copied| !copied.is_reached()) {
            return;
        }
        if !self.is_lent {
            return lock(&self.staging.free).push(self.memory.clone());
        }
        // SAFETY: nothing here reads or writes it again.
        _ = unsafe { self.memory.mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
        std::mem::forget(Arc::clone(&self.memory.mapping));
    }
}

//! A range of memory, the work that uses it, and whom it goes back to.

use std::sync::{Arc, OnceLock};

use super::arena::Extent;
use super::foreign::{Access, Foreign};
use super::pool::Pool;
use crate::driver::Driver;
use crate::runtime::Mutex;
use crate::{Address, Device, Event, Frontier, MemoryKind};

/// Memory on loan from a [`MemoryPool`](crate::MemoryPool) or from other code.
///
/// Dropping it never waits: it goes back once its [uses](Self::note_use) have stopped.
#[derive(Debug)]
pub struct Block {
    share: Share,
    /// Whether this handle is what keeps the range among the device's pinned ones.
    listed: bool,
}

#[derive(Debug)]
enum Share {
    Sole(Loan),
    /// Pinned memory, which can be found by its address.
    Findable(Arc<Loan>),
    /// What was found that way. It keeps the memory, which is still another block's to use.
    Found(Arc<Loan>),
}

#[derive(Debug)]
pub(super) struct Loan {
    start: Address,
    len: usize,
    uses: Mutex<Frontier>,
    lender: Lender,
    /// Once it has been split, these go back to the pool in its place. It keeps them until its own uses are known.
    parts: OnceLock<Box<[Arc<Block>]>>,
}

#[derive(Debug)]
pub(super) enum Lender {
    Pool { pool: Arc<Pool>, reserved: usize, segment: u32 },
    Foreign(Box<Foreign>),
}

impl Block {
    #[inline]
    pub(super) fn new(start: Address, len: usize, lender: Lender) -> Self {
        Self { share: Share::Sole(Loan::new(start, len, lender)), listed: false }
    }

    /// A block of pinned memory that [`Device::pinned_block`] finds, unless another covers some of it already.
    pub(super) fn pinned(start: Address, len: usize, lender: Lender) -> Self {
        let loan = Arc::new(Loan::new(start, len, lender));
        let ranges = &loan.driver().pinned;
        let listed = ranges.list(start, len, Arc::downgrade(&loan), loan.has_claim());
        Self { share: Share::Findable(loan), listed }
    }

    #[inline]
    fn loan(&self) -> &Loan {
        match &self.share {
            Share::Sole(loan) => loan,
            Share::Findable(loan) | Share::Found(loan) => loan,
        }
    }

    /// Where it starts.
    #[inline]
    pub fn address(&self) -> Address {
        self.loan().start
    }

    /// The length that was asked for.
    #[inline]
    pub fn size(&self) -> usize {
        self.loan().len
    }

    /// What its address, and each offset at which it is [split](Self::split), is a multiple of.
    #[doc(hidden)]
    pub fn alignment(&self) -> usize {
        self.loan().driver().info.alignment
    }

    /// The kind of memory.
    pub fn kind(&self) -> MemoryKind {
        match &self.loan().lender {
            Lender::Pool { pool, .. } => pool.store.kind,
            Lender::Foreign(foreign) => foreign.kind,
        }
    }

    /// Keeps the memory from being reused or freed before `event` has been reached.
    #[inline]
    pub fn note_use(&self, event: &Event) {
        let loan = self.loan();
        if !loan.driver().process.has_forked() {
            loan.uses.lock().insert(event);
        }
    }

    /// The unfinished work that has been [noted](Self::note_use) on it.
    #[doc(hidden)]
    pub fn uses(&self) -> Frontier {
        self.loan().uses.lock().clone()
    }

    /// Cuts it at these rising offsets into parts that go back to the pool one by one, each once both it and this
    /// block have been dropped and the uses of both have stopped.
    ///
    /// Only the first call cuts: later ones give the same parts. Only a pool's device memory has parts.
    ///
    /// # Panics
    /// If an offset is out of order, not inside the block, or not a multiple of the device's alignment.
    #[doc(hidden)]
    pub fn split(&self, offsets: &[usize]) -> &[Arc<Self>] {
        let loan = self.loan();
        let (Lender::Pool { pool, reserved, segment }, MemoryKind::Device) =
            (&loan.lender, self.kind())
        else {
            return &[];
        };
        loan.parts.get_or_init(|| {
            let bounds = || {
                let starts = std::iter::once(0).chain(offsets.iter().copied());
                starts.zip(offsets.iter().copied().chain([loan.len]))
            };
            let alignment = self.alignment();
            assert!(bounds().all(|(start, end)| start < end && start.is_multiple_of(alignment)));
            let part = |(start, end): (usize, usize)| {
                let reserved = if end == loan.len { *reserved } else { end } - start;
                let lender = Lender::Pool { pool: Arc::clone(pool), reserved, segment: *segment };
                Arc::new(Self::new(loan.start.offset(start), end - start, lender))
            };
            bounds().map(part).collect()
        })
    }

    /// What it has been [split](Self::split) into, in the order of their addresses.
    #[doc(hidden)]
    #[inline]
    pub fn parts(&self) -> &[Arc<Self>] {
        self.loan().parts.get().map_or(&[], |parts| parts)
    }

    /// Whether it came from a [`MemoryPool`](crate::MemoryPool), and so may hold an earlier block's bytes.
    #[doc(hidden)]
    pub fn is_pooled(&self) -> bool {
        matches!(self.loan().lender, Lender::Pool { .. })
    }

    /// Whether it came from [`Device::pin_read_only`], so that no device may write it.
    pub fn is_read_only(&self) -> bool {
        matches!(&self.loan().lender, Lender::Foreign(foreign) if foreign.pinned_for == Some(Access::Read))
    }

    /// Whether it came from [`Device::pinned_block`], and so only keeps memory that another block's holder uses.
    #[doc(hidden)]
    pub fn is_second_handle(&self) -> bool {
        matches!(self.share, Share::Found(_))
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let loan = self.loan();
        if self.listed && !loan.driver().process.has_forked() {
            let ranges = &loan.driver().pinned;
            if loan.has_claim() { ranges.hide(loan.start) } else { ranges.remove(loan.start) }
        }
    }
}

impl Loan {
    #[inline]
    fn new(start: Address, len: usize, lender: Lender) -> Self {
        Self { start, len, uses: Mutex::default(), lender, parts: OnceLock::new() }
    }

    #[inline]
    fn driver(&self) -> &Driver {
        match &self.lender {
            Lender::Pool { pool, .. } => &pool.store.driver,
            Lender::Foreign(foreign) => &foreign.driver,
        }
    }

    /// Whether the range was claimed before it was pinned, and stays so until it is unpinned.
    fn has_claim(&self) -> bool {
        matches!(&self.lender, Lender::Foreign(foreign) if foreign.pinned_for.is_some())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let (start, uses) = (self.start, std::mem::take(self.uses.get_mut()));
        if let Some(parts) = self.parts.get() {
            return parts
                .iter()
                .for_each(|part| uses.iter().for_each(|event| part.note_use(event)));
        }
        match &mut self.lender {
            Lender::Pool { pool, reserved, segment } => {
                pool.store.take_back(Extent { start, len: *reserved, segment: *segment }, uses)
            }
            Lender::Foreign(foreign) => foreign.give_back(start, self.len, uses),
        }
    }
}

impl Device {
    /// Whether `block` was allocated from, or imported into, this logical device.
    #[doc(hidden)]
    pub fn owns_block(&self, block: &Block) -> bool {
        std::ptr::eq(block.loan().driver(), &**self.driver())
    }

    /// Whether a host range lies within one live block of this device's pinned memory.
    pub fn is_pinned(&self, start: Address, len: usize) -> bool {
        self.check_process().is_ok() && self.driver().pinned.find(start, len).is_some()
    }

    /// Another handle to the whole of the pinned block in which a host range lies.
    ///
    /// The memory stays pinned, and is neither reused nor released, until this handle too is dropped and the uses
    /// noted on either have stopped.
    #[doc(hidden)]
    pub fn pinned_block(&self, start: Address, len: usize) -> Option<Block> {
        self.check_process().ok()?;
        let loan = self.driver().pinned.find(start, len)?.upgrade()?;
        Some(Block { share: Share::Found(loan), listed: false })
    }
}

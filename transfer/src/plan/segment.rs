//! One run of a buffer's bytes in their compact form, and how they come from or go to the host.

use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::{Address, MemoryKind};
use bufferry_literal::relayout::{self, Values};

use super::kernel::{self, Permutation};
use crate::buffer::{LeafMemory, LeafRegion, Placement, Runs};

/// The most runs that one chunk is cut into, which bounds the operations of one submission.
pub(crate) const MOST_RUNS: usize = 4096;
/// So many runs are issued on a caller's thread. More could take milliseconds, or fill the stream's queue.
pub(crate) const FEW_ENTRIES: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub host: Address,
    /// If it is scattered, this is the scatter's base plus its start in the compact form.
    pub device: Address,
    /// The length on the device.
    pub len: usize,
    /// `None` if both sides are the same run of bytes.
    pub conversion: Option<Arc<Conversion>>,
    /// The position among the leaves of the whole buffer.
    pub leaf: u32,
    pub kind: MemoryKind,
    /// Nothing but padding lies between the previous segment and this, so the two may travel as one.
    pub follows_padding: bool,
}

// A tree may have a million, and the planner's speed is that of writing them.
const _: () = assert!(size_of::<Segment>() <= 40);

#[derive(Clone, Debug, Default)]
pub(crate) struct Conversion {
    pub host: HostForm,
    /// Where the device has the bytes, unless they are one run. The gaps are other data.
    pub scatter: Option<Scatter>,
}

/// How the host has the bytes.
#[derive(Clone, Debug, Default)]
pub(crate) enum HostForm {
    #[default]
    Same,
    /// The same bytes, in runs that count from the segment's host address.
    Runs(Arc<Placement>),
    Relayout {
        plan: Arc<relayout::Plan>,
        host_len: usize,
        values: Values,
        /// The same change, as the device's kernel would make it.
        on_device: Option<Arc<Permutation>>,
    },
    /// The device gets zeros, and there is no host side.
    Zeros,
    /// The device gets these bytes, which the plan holds itself.
    Constant(Box<[u8]>),
}

#[derive(Clone, Debug)]
pub(crate) struct Scatter {
    pub base: Address,
    pub runs: Arc<Placement>,
}

impl Segment {
    #[inline]
    pub fn plain(
        leaf: usize,
        host: Address,
        memory: &LeafMemory,
        offset: usize,
        len: usize,
    ) -> Self {
        // A shape has fewer nodes than a `u32` can count.
        let (device, leaf, kind) = (memory.address.offset(offset), leaf as u32, memory.kind);
        Self { host, device, len, conversion: None, leaf, kind, follows_padding: false }
    }

    /// The first `len` bytes of a region of a leaf, or else of the leaf.
    #[inline]
    pub fn of(
        leaf: usize,
        host: Address,
        memory: &LeafMemory,
        region: Option<&Arc<LeafRegion>>,
        len: usize,
    ) -> Self {
        let mut segment = Self::plain(leaf, host, memory, 0, len);
        region.into_iter().for_each(|region| segment.move_to(region));
        segment
    }

    /// Moves a segment that starts where its leaf does into a region of that leaf.
    pub fn move_to(&mut self, region: &LeafRegion) {
        match region.runs() {
            Some(runs) => {
                let scatter = Scatter { base: self.device, runs: Arc::clone(runs) };
                Arc::make_mut(self.conversion.get_or_insert_default()).scatter = Some(scatter);
            }
            None => self.device = self.device.offset(region.start),
        }
    }

    #[must_use]
    pub fn with_host_form(mut self, form: HostForm) -> Self {
        Arc::make_mut(self.conversion.get_or_insert_default()).host = form;
        self
    }

    /// Its two halves, which meet in its compact form at `between`: from the host to there, and from there to the device.
    pub fn by_way_of(&self, between: Address) -> (Self, Self) {
        let host =
            self.conversion.as_ref().map(|it| Conversion { host: it.host.clone(), scatter: None });
        let device =
            self.scatter().map(|it| Conversion { host: HostForm::Same, scatter: Some(it.clone()) });
        (
            Self { device: between, conversion: host.map(Arc::new), ..*self },
            Self { host: between, conversion: device.map(Arc::new), ..*self },
        )
    }

    /// Whether only the CPU can reach the leaf, because it lives in host memory.
    #[inline]
    pub fn is_host_leaf(&self) -> bool {
        self.kind != MemoryKind::Device
    }

    #[inline]
    pub fn host_form(&self) -> &HostForm {
        self.conversion.as_ref().map_or(&HostForm::Same, |conversion| &conversion.host)
    }

    #[inline]
    pub fn scatter(&self) -> Option<&Scatter> {
        self.conversion.as_ref()?.scatter.as_ref()
    }

    /// The bytes that come from or go to somewhere, which zeros do not.
    #[inline]
    pub fn moved(&self) -> usize {
        if matches!(self.host_form(), HostForm::Zeros) { 0 } else { self.len }
    }

    /// Where the device has a range of it.
    pub fn device_runs(&self, range: Range<usize>) -> Runs<'_> {
        let Some(Scatter { base, runs }) = self.scatter() else {
            return Runs::one(self.device.offset(range.start), range.len());
        };
        let start = (self.device.0 - base.0) as usize;
        runs.runs(*base, start + range.start..start + range.end)
    }

    /// Where the host has a range of it, if it has the same bytes.
    pub fn host_runs(&self, range: Range<usize>) -> Runs<'_> {
        match self.host_form() {
            HostForm::Runs(runs) => runs.runs(self.host, range),
            _ => Runs::one(self.host.offset(range.start), range.len()),
        }
    }

    /// The mean length of its runs on the host, and on the device.
    pub(super) fn mean_runs(&self) -> [usize; 2] {
        let host = if let HostForm::Runs(runs) = self.host_form() { Some(runs) } else { None };
        [host, self.scatter().map(|scatter| &scatter.runs)]
            .map(|runs| runs.map_or(self.len, |runs| runs.mean_run()))
    }

    /// Whether a kernel could move it faster than copies or the CPU can.
    pub(super) fn suits_kernel(&self) -> bool {
        !self.is_host_leaf()
            && (matches!(self.host_form(), HostForm::Relayout { on_device: Some(_), .. })
                || self.mean_runs().iter().any(|&run| kernel::beats_copies(run, self.len)))
    }

    pub fn has_short_runs_on_device(&self) -> bool {
        let is_short = |scatter: &Scatter| kernel::beats_copies(scatter.runs.mean_run(), self.len);
        !self.is_host_leaf() && self.scatter().is_some_and(is_short)
    }

    /// Where a chunk that begins at `start` ends, if it is to be at most `longest` bytes.
    #[inline]
    pub fn chunk_end(&self, start: usize, longest: usize) -> usize {
        match self.host_form() {
            _ if self.len - start <= longest => self.len,
            HostForm::Relayout { plan, .. } => plan.chunk_end(start, longest),
            _ => start + longest,
        }
    }
}

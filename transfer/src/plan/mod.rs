//! Walks the two sides of a transfer once, checks everything, and gives a flat list of segments, and then batches.
//!
//! Planning changes nothing, so whatever it refuses leaves both sides as they were. It knows no streams or threads.

mod batch;
mod check;
mod copy;
mod dynamic;
#[cfg(feature = "checkpoint")]
pub(crate) mod file;
mod kernel;
mod leaf;
mod run;
mod segment;

use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_literal::relayout::{PlanCache, Values};
use bufferry_literal::{Leaf, LeafMut, LiteralError};
use bufferry_shape::Shape;
use smallvec::SmallVec;

pub(crate) use self::batch::{Batch, Batcher, Batches};
use self::check::check_fits;
pub(crate) use self::check::{Casts, check_transferable};
pub(crate) use self::copy::{CopyPlan, OnDevice, Reshaped, check_copyable};
use self::dynamic::DynamicLeaves;
pub(crate) use self::dynamic::sizes_segment;
pub(crate) use self::leaf::check_sizes;
use self::leaf::{HostLeaf, LeafPlanner};
pub(crate) use self::run::{Commands, Run};
pub(crate) use self::segment::{FEW_ENTRIES, HostForm, MOST_RUNS, Segment};
use crate::buffer::{BufferSide, LeafMemory, storage_for};
use crate::error::leaf_index;
use crate::{Operation, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    ToDevice,
    FromDevice,
}

impl Direction {
    #[inline]
    pub fn operation(self) -> Operation {
        match self {
            Self::ToDevice => Operation::ToDevice,
            Self::FromDevice => Operation::FromDevice,
        }
    }
}

/// What planning needs besides the two sides.
#[derive(Clone, Copy)]
pub(crate) struct Planning<'a> {
    pub cache: &'a PlanCache,
    pub casts: Casts,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    /// In the order of their leaves. None is empty.
    pub segments: SmallVec<[Segment; 1]>,
    pub bytes: usize,
    pub has_host_leaves: bool,
    pub has_device_leaves: bool,
    pub converts: bool,
    /// The device's kernel could move some segment faster.
    pub suits_kernel: bool,
    /// A download's leaves whose segments depend on sizes that are still on the device.
    pub dynamic: Option<Box<DynamicLeaves>>,
}

/// Finds the padding between the segments of one buffer, which are given to it in order.
struct Padding {
    alignment: usize,
    /// The address of the last segment's block, and that segment's end.
    last: Option<(Address, Address)>,
}

impl Padding {
    #[inline]
    fn new(side: &BufferSide<'_>) -> Self {
        Self { alignment: side.device.map_or(1, |device| device.info().alignment), last: None }
    }

    /// The padding between the last segment and this one, if nothing else lies there.
    ///
    /// Leaves start on multiples of the alignment, so a shorter gap within one block holds no other leaf. The gaps
    /// of a region are other data, but they lie within its one segment.
    #[inline(always)]
    fn before(&mut self, segment: &Segment, memory: &LeafMemory) -> Option<usize> {
        let block = Address::of_host(Arc::as_ptr(memory.block.as_ref()?).cast());
        let (last_block, end) = self.last.replace((block, segment.device.offset(segment.len)))?;
        let gap = segment.device.0.wrapping_sub(end.0) as usize;
        (last_block == block && gap < self.alignment).then_some(gap)
    }

    /// Adds a segment of `memory` to a plan.
    #[inline(always)]
    fn push(&mut self, plan: &mut Plan, segment: Segment, memory: &LeafMemory) {
        if segment.len > 0 {
            plan.push(Segment {
                follows_padding: self.before(&segment, memory).is_some(),
                ..segment
            });
        }
    }
}

impl Plan {
    pub const EMPTY: Self = Self {
        segments: SmallVec::new_const(),
        bytes: 0,
        has_host_leaves: false,
        has_device_leaves: false,
        converts: false,
        suits_kernel: false,
        dynamic: None,
    };

    #[inline]
    pub fn upload(
        planning: Planning<'_>,
        shape: &Shape,
        leaves: &[Leaf<'_>],
        to: &BufferSide<'_>,
    ) -> Result<Self> {
        let sources = leaves.iter().map(HostLeaf::source);
        let plan = Self::new(Direction::ToDevice, Values::Checked, planning, shape, sources, to);
        if !shape.is_static() && plan.is_ok() {
            check_dynamic_values(shape, leaves, to)?;
        }
        plan
    }

    /// An upload of what came from a device, whose bytes are carried as they are.
    pub fn upload_again(
        planning: Planning<'_>,
        shape: &Shape,
        leaves: &[Leaf<'_>],
        to: &BufferSide<'_>,
    ) -> Result<Self> {
        let sources = leaves.iter().map(HostLeaf::source);
        Self::new(Direction::ToDevice, Values::Unchecked, planning, shape, sources, to)
    }

    /// A transfer between a leaf and a dense array of another buffer, whose bytes are carried as they are.
    pub fn with_host_array(
        direction: Direction,
        planning: Planning<'_>,
        (shape, start): (Shape, Address),
        side: &BufferSide<'_>,
    ) -> Result<Self> {
        let host = HostLeaf { start, ..HostLeaf::dense(&shape) };
        Self::new(direction, Values::Unchecked, planning, &shape, std::iter::once(host), side)
    }

    /// An upload that sets every byte of whole leaves to zero.
    pub fn zeros(to: &BufferSide<'_>) -> Self {
        let (mut plan, mut padding) = (Self::EMPTY, Padding::new(to));
        for (leaf, memory) in (to.first_leaf..).zip(to.memory) {
            let segment = Segment::plain(leaf, Address::default(), memory, 0, memory.len);
            padding.push(&mut plan, segment.with_host_form(HostForm::Zeros), memory);
        }
        plan
    }

    #[inline]
    pub fn download<'a>(
        planning: Planning<'_>,
        shape: &Shape,
        leaves: impl Iterator<Item = LeafMut<'a>>,
        from: &BufferSide<'_>,
    ) -> Result<Self> {
        let leaves = leaves.map(HostLeaf::destination);
        Self::new(Direction::FromDevice, Values::Unchecked, planning, shape, leaves, from)
    }

    /// A plan for dense host memory of `shape` that is not there yet. [`bind_host`](Self::bind_host) or
    /// [`bind`](Self::bind) completes it.
    #[inline]
    pub fn template(
        direction: Direction,
        planning: Planning<'_>,
        shape: &Shape,
        side: &BufferSide<'_>,
    ) -> Result<Self> {
        let values =
            if direction == Direction::ToDevice { Values::Checked } else { Values::Unchecked };
        Self::new(
            direction,
            values,
            planning,
            shape,
            shape.leaves().iter().map(HostLeaf::dense),
            side,
        )
    }

    #[inline]
    fn new(
        direction: Direction,
        values: Values,
        Planning { cache, casts }: Planning<'_>,
        host_shape: &Shape,
        host_leaves: impl Iterator<Item = HostLeaf>,
        side: &BufferSide<'_>,
    ) -> Result<Self> {
        let checks_values = values == Values::Checked && host_shape.has_sub_byte_elements();
        let same_bytes = host_shape.ptr_eq(side.shape) && side.shape.is_plain() && !checks_values;
        let BufferSide { shape, tree, first_leaf, region, device, .. } = *side;
        if !same_bytes || casts != Casts::None {
            check_transferable(side)?;
            match direction {
                Direction::ToDevice => check_fits(host_shape, shape, casts, side)?,
                Direction::FromDevice => check_fits(shape, host_shape, casts, side)?,
            }
        }

        let mut plan = Self::EMPTY;
        if side.memory.len() > 1 {
            plan.segments.reserve_exact(side.memory.len());
        }
        let mut padding = Padding::new(side);
        for (position, (host, memory)) in host_leaves.zip(side.memory).enumerate() {
            let leaf = first_leaf + position;
            if same_bytes && host.extras.is_none() && region.is_none() {
                padding.push(
                    &mut plan,
                    Segment::plain(leaf, host.start, memory, 0, host.len),
                    memory,
                );
            } else if let Some((host_array, array)) =
                host_shape.leaves()[position].as_array().zip(shape.leaves()[position].as_array())
            {
                let planner = LeafPlanner {
                    direction,
                    values,
                    cache,
                    tree,
                    leaf,
                    host_array,
                    array,
                    memory,
                    region,
                    device,
                };
                planner.plan(host, &mut plan, &mut padding)?;
            }
        }
        Ok(plan)
    }

    /// Gives a download's template its destination, whose first leaf is for the buffer's `first_leaf`.
    #[inline]
    pub fn bind_host<'a>(&mut self, first_leaf: usize, leaves: impl Iterator<Item = LeafMut<'a>>) {
        let mut segments = self.segments.iter_mut().peekable();
        for (leaf, host) in (first_leaf..).zip(leaves.map(HostLeaf::destination)) {
            if let Some(segment) = segments.next_if(|segment| segment.leaf as usize == leaf) {
                segment.host = host.start;
            } else if let Some(dynamic) = &mut self.dynamic {
                dynamic.bind_host(leaf, host);
            }
        }
    }

    /// Points the template of a static shape at a buffer of that shape, and at the `host` address of each leaf.
    /// It can be bound again, unless the buffer was a region that is not contiguous.
    #[inline]
    pub fn bind(
        &mut self,
        side: &BufferSide<'_>,
        mut host: impl FnMut(usize) -> Result<Address>,
    ) -> Result<()> {
        let (mut segments, mut padding) = (self.segments.iter_mut(), Padding::new(side));
        (self.has_host_leaves, self.has_device_leaves) = (false, false);
        for (position, memory) in side.memory.iter().enumerate() {
            let start = host(position)?;
            let has_bytes = storage_for(&side.shape.leaves()[position]).is_some();
            let Some(segment) = has_bytes.then(|| segments.next()).flatten() else { continue };
            let bound = Segment::plain(side.first_leaf + position, start, memory, 0, segment.len);
            let follows_padding = padding.before(&bound, memory).is_some();
            *segment = Segment { conversion: segment.conversion.take(), follows_padding, ..bound };
            self.has_host_leaves |= segment.is_host_leaf();
            self.has_device_leaves |= !segment.is_host_leaf();
            if let Some(region) = side.region {
                segment.move_to(region);
                self.converts |= segment.conversion.is_some();
                self.suits_kernel = segment.scatter().is_some() && segment.suits_kernel();
            }
        }
        Ok(())
    }

    /// The shortest chunk that all its changes of layout are quick with.
    pub fn efficient_chunk(&self) -> usize {
        let converting = self.segments.iter().take_while(|_| self.converts);
        let lens = converting.map(|segment| match segment.host_form() {
            HostForm::Relayout { plan, .. } => plan.efficient_chunk_len(),
            _ => 0,
        });
        lens.max().unwrap_or(0)
    }

    /// Whether it is a region with gaps on the device.
    pub fn has_gaps(&self) -> bool {
        matches!(self.segments.as_slice(), [segment] if segment.scatter().is_some())
    }

    /// Its bytes, but for the zeros.
    #[inline]
    pub fn moved(&self) -> usize {
        if self.converts { self.segments.iter().map(Segment::moved).sum() } else { self.bytes }
    }

    /// The most that it may move, whatever the dynamic sizes turn out to be.
    #[inline]
    pub fn max_bytes(&self) -> usize {
        self.bytes + self.dynamic.as_ref().map_or(0, |dynamic| dynamic.bound_bytes())
    }

    #[inline(always)]
    fn push(&mut self, segment: Segment) {
        if segment.len == 0 {
            return;
        }
        self.bytes += segment.len;
        self.has_host_leaves |= segment.is_host_leaf();
        self.has_device_leaves |= !segment.is_host_leaf();
        if segment.conversion.is_some() {
            self.converts = true;
            self.suits_kernel |= segment.suits_kernel();
        }
        self.segments.push(segment);
    }
}

impl FromIterator<Segment> for Plan {
    fn from_iter<I: IntoIterator<Item = Segment>>(segments: I) -> Self {
        let mut plan = Self::default();
        segments.into_iter().for_each(|segment| plan.push(segment));
        plan
    }
}

/// Other leaves are checked as they are encoded. A dynamic one is encoded whole, and may hold anything past its sizes.
fn check_dynamic_values(shape: &Shape, leaves: &[Leaf<'_>], to: &BufferSide<'_>) -> Result<()> {
    for (position, (shape, leaf)) in shape.leaves().iter().zip(leaves).enumerate() {
        if let Some(array) = shape.as_array().filter(|array| !array.is_static()) {
            leaf.check_values(array).map_err(|cause| {
                let index = leaf_index(to.tree, to.first_leaf + position);
                LiteralError::Leaf { index, shape: shape.clone(), cause }
            })?;
        }
    }
    Ok(())
}

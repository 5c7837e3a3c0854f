//! Walks the two sides of a transfer once, checks everything, and gives a flat list of segments, and then batches.
//!
//! Planning changes nothing, so whatever it refuses leaves both sides as they were. It knows no streams or threads.

mod batch;
mod copy;
mod dynamic;
mod leaf;

use std::sync::Arc;

use bufferry_backend::{Address, MemoryKind};
use bufferry_literal::relayout::{self, PlanCache, Values};
use bufferry_literal::{Leaf, LeafMut, LiteralError};
use bufferry_shape::{Shape, ShapeError};
use smallvec::SmallVec;

pub(crate) use self::batch::{Batch, Batcher, Batches, Run, chunk_end};
pub(crate) use self::copy::{CopyPlan, Reshaped, check_copyable};
use self::dynamic::DynamicLeaves;
pub(crate) use self::leaf::check_sizes;
use self::leaf::{HostLeaf, LeafPlanner};
use crate::buffer::{BufferSide, LeafMemory, storage_for};
use crate::error::leaf_index;
use crate::{Error, Operation, Result};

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

/// One run of a buffer's bytes, and where they come from or go to on the host.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub host: Address,
    pub device: Address,
    /// The length on the device.
    pub len: usize,
    /// `None` if both sides are the same bytes.
    pub conversion: Option<Box<Conversion>>,
    /// The position among the leaves of the whole buffer.
    pub leaf: u32,
    pub kind: MemoryKind,
    /// Nothing but padding lies between the previous segment and this, so the two may travel as one.
    pub follows_padding: bool,
}

// A tree may have a million, and the planner's speed is that of writing them.
const _: () = assert!(size_of::<Segment>() <= 40);

#[derive(Clone, Debug)]
pub(crate) enum Conversion {
    Relayout {
        plan: Arc<relayout::Plan>,
        host_len: usize,
        values: Values,
    },
    /// The device gets zeros, and there is no host side.
    Zeros,
    /// The device gets these bytes, which the plan holds itself.
    Constant(Box<[u8]>),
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

    /// Whether only the CPU can reach the leaf, because it lives in host memory.
    #[inline]
    pub fn is_host_leaf(&self) -> bool {
        self.kind != MemoryKind::Device
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    /// In the order of their leaves. None is empty.
    pub segments: SmallVec<[Segment; 1]>,
    pub bytes: usize,
    pub has_host_leaves: bool,
    pub has_device_leaves: bool,
    pub converts: bool,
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
        Self { alignment: side.alignment, last: None }
    }

    /// The padding between the last segment and this one, if nothing else lies there.
    ///
    /// Leaves start on multiples of the alignment, so a shorter gap within one block holds no other leaf.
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
        dynamic: None,
    };

    #[inline]
    pub fn upload(
        cache: &PlanCache,
        shape: &Shape,
        leaves: &[Leaf<'_>],
        to: &BufferSide<'_>,
    ) -> Result<Self> {
        let sources = leaves.iter().map(HostLeaf::source);
        let plan = Self::new(Direction::ToDevice, Values::Checked, cache, shape, sources, to);
        if !shape.is_static() && plan.is_ok() {
            check_dynamic_values(shape, leaves, to)?;
        }
        plan
    }

    /// An upload of what came from a device, whose bytes are carried as they are.
    pub fn upload_again(
        cache: &PlanCache,
        shape: &Shape,
        leaves: &[Leaf<'_>],
        to: &BufferSide<'_>,
    ) -> Result<Self> {
        let sources = leaves.iter().map(HostLeaf::source);
        Self::new(Direction::ToDevice, Values::Unchecked, cache, shape, sources, to)
    }

    #[inline]
    pub fn download<'a>(
        cache: &PlanCache,
        shape: &Shape,
        leaves: impl Iterator<Item = LeafMut<'a>>,
        from: &BufferSide<'_>,
    ) -> Result<Self> {
        let leaves = leaves.map(HostLeaf::destination);
        Self::new(Direction::FromDevice, Values::Unchecked, cache, shape, leaves, from)
    }

    /// A plan for dense host memory of `shape` that is not there yet. [`bind_host`](Self::bind_host) or
    /// [`bind`](Self::bind) completes it.
    #[inline]
    pub fn template(
        direction: Direction,
        cache: &PlanCache,
        shape: &Shape,
        side: &BufferSide<'_>,
    ) -> Result<Self> {
        let values =
            if direction == Direction::ToDevice { Values::Checked } else { Values::Unchecked };
        Self::new(direction, values, cache, shape, shape.leaves().iter().map(HostLeaf::dense), side)
    }

    #[inline]
    fn new(
        direction: Direction,
        values: Values,
        cache: &PlanCache,
        host_shape: &Shape,
        host_leaves: impl Iterator<Item = HostLeaf>,
        side: &BufferSide<'_>,
    ) -> Result<Self> {
        let checks_values = values == Values::Checked && host_shape.has_sub_byte_elements();
        let same_bytes = host_shape.ptr_eq(side.shape) && side.shape.is_plain() && !checks_values;
        let BufferSide { shape, tree, first_leaf, offset, .. } = *side;
        if !same_bytes {
            check_transferable(side)?;
            match direction {
                Direction::ToDevice => check_compatible(host_shape, shape, side)?,
                Direction::FromDevice => check_compatible(shape, host_shape, side)?,
            }
        }

        let mut plan = Self::EMPTY;
        if side.memory.len() > 1 {
            plan.segments.reserve_exact(side.memory.len());
        }
        let mut padding = Padding::new(side);
        for (position, (host, memory)) in host_leaves.zip(side.memory).enumerate() {
            let leaf = first_leaf + position;
            if same_bytes && host.extras.is_none() {
                padding.push(
                    &mut plan,
                    Segment::plain(leaf, host.start, memory, offset, host.len),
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
                    offset,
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
            let bound =
                Segment::plain(side.first_leaf + position, start, memory, side.offset, segment.len);
            let follows_padding = padding.before(&bound, memory).is_some();
            *segment = Segment { conversion: segment.conversion.take(), follows_padding, ..bound };
            self.has_host_leaves |= segment.is_host_leaf();
            self.has_device_leaves |= !segment.is_host_leaf();
        }
        Ok(())
    }

    /// The shortest chunk that all its changes of layout are quick with.
    pub fn efficient_chunk(&self) -> usize {
        let converting = self.segments.iter().take_while(|_| self.converts);
        let lens = converting.map(|segment| match segment.conversion.as_deref() {
            Some(Conversion::Relayout { plan, .. }) => plan.efficient_chunk_len(),
            _ => 0,
        });
        lens.max().unwrap_or(0)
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
        self.converts |= segment.conversion.is_some();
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

pub(crate) fn check_transferable(side: &BufferSide<'_>) -> Result<()> {
    side.shape.check_transferable().map_err(|error| match error {
        ShapeError::Untransferable { index, shape, reason } => {
            ShapeError::Untransferable { index: side.index.join(&index), shape, reason }.into()
        }
        error => error.into(),
    })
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

/// Names a difference by its index in `side`'s buffer.
fn check_compatible(from: &Shape, to: &Shape, side: &BufferSide<'_>) -> Result<()> {
    from.check_compatible(to).map_err(|mismatch| Error::Mismatch {
        index: side.index.join(&mismatch.index),
        from: mismatch.left,
        to: mismatch.right,
    })
}

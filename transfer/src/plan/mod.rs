//! Walks a literal and a buffer once, checks everything, and gives a flat list of copies.
//!
//! Planning changes nothing, so whatever it refuses leaves both sides as they were.

mod dynamic;
mod leaf;

use std::sync::Arc;

use bufferry_backend::{Address, MemoryKind};
use bufferry_literal::relayout::{self, PlanCache};
use bufferry_literal::{Leaf, LeafMut};
use bufferry_shape::{Shape, ShapeError};
use smallvec::SmallVec;

pub(crate) use self::dynamic::DynamicLeaves;
pub(crate) use self::leaf::check_sizes;
use self::leaf::{HostLeaf, LeafPlanner};
use crate::buffer::Place;
use crate::{BufferView, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    ToDevice,
    FromDevice,
}

/// One run of a buffer's bytes, and where they come from or go to on the host.
#[derive(Clone, Debug)]
pub(crate) struct LeafCopy {
    pub host: Address,
    pub device: Address,
    /// The length on the device.
    pub len: usize,
    /// `None` if both sides are the same bytes.
    pub conversion: Option<Box<Conversion>>,
    /// The position among the leaves of the whole buffer.
    pub leaf: u32,
    pub kind: MemoryKind,
    /// The previous copy is in the same allocation.
    pub same_block: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Conversion {
    Relayout {
        plan: Arc<relayout::Plan>,
        host_len: usize,
    },
    /// The device gets zeros, and there is no host side.
    Zeros,
    /// The device gets these bytes, which the plan holds itself.
    Constant(Box<[u8]>),
}

impl LeafCopy {
    #[inline]
    pub fn plain(leaf: usize, host: Address, place: &Place, offset: usize, len: usize) -> Self {
        let device = place.address.offset(offset);
        // A shape has fewer nodes than a `u32` can count.
        Self {
            host,
            device,
            len,
            conversion: None,
            leaf: leaf as u32,
            kind: place.kind,
            same_block: false,
        }
    }

    /// Whether only the CPU can reach the leaf, because it lives in host memory.
    #[inline]
    pub fn is_host_leaf(&self) -> bool {
        self.kind != MemoryKind::Device
    }
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// In the order of their leaves. None is empty.
    pub copies: SmallVec<[LeafCopy; 1]>,
    pub bytes: usize,
    pub has_host_leaves: bool,
    pub has_device_leaves: bool,
    pub converts: bool,
    /// A download's leaves whose copies depend on sizes that are still on the device.
    pub dynamic: Option<Box<DynamicLeaves>>,
}

impl Plan {
    #[inline]
    pub fn upload(
        cache: &PlanCache,
        shape: &Shape,
        leaves: &[Leaf<'_>],
        view: &BufferView<'_>,
    ) -> Result<Self> {
        let leaves = leaves.iter().map(HostLeaf::source);
        Self::new(Direction::ToDevice, cache, shape, leaves, view)
    }

    #[inline]
    pub fn download<'a>(
        cache: &PlanCache,
        shape: &Shape,
        leaves: impl Iterator<Item = LeafMut<'a>>,
        view: &BufferView<'_>,
    ) -> Result<Self> {
        Self::new(Direction::FromDevice, cache, shape, leaves.map(HostLeaf::destination), view)
    }

    #[inline]
    fn new(
        direction: Direction,
        cache: &PlanCache,
        host_shape: &Shape,
        host_leaves: impl Iterator<Item = HostLeaf>,
        view: &BufferView<'_>,
    ) -> Result<Self> {
        let (shape, places, offset) = (view.shape(), view.places(), view.offset());
        let same_bytes = host_shape.ptr_eq(shape) && shape.is_plain();
        if !same_bytes {
            check_transferable(view)?;
            match direction {
                Direction::ToDevice => check_compatible(host_shape, shape, view)?,
                Direction::FromDevice => check_compatible(shape, host_shape, view)?,
            }
        }

        let mut plan = Self { copies: SmallVec::with_capacity(places.len()), ..Self::default() };
        let first = view.leaves().start;
        let mut previous: Option<&Place> = None;
        for (position, (host, place)) in host_leaves.zip(places).enumerate() {
            let same_block = previous.is_some_and(|previous| previous.shares_memory_with(place));
            let planned = plan.copies.len();
            if same_bytes && host.extras.is_none() {
                let copy = LeafCopy::plain(first + position, host.start, place, offset, host.len);
                plan.push(LeafCopy { same_block, ..copy });
            } else if let Some((host_array, array)) =
                host_shape.leaves()[position].as_array().zip(shape.leaves()[position].as_array())
            {
                let (tree, leaf) = (view.tree(), first + position);
                LeafPlanner { cache, tree, leaf, host_array, array, place, offset, same_block }
                    .plan(direction, host, &mut plan)?;
            }
            if plan.copies.len() > planned {
                previous = Some(place);
            }
        }
        Ok(plan)
    }

    #[inline]
    pub fn push(&mut self, copy: LeafCopy) {
        if copy.len == 0 {
            return;
        }
        self.bytes += copy.len;
        self.has_host_leaves |= copy.is_host_leaf();
        self.has_device_leaves |= !copy.is_host_leaf();
        self.converts |= copy.conversion.is_some();
        self.copies.push(copy);
    }
}

impl FromIterator<LeafCopy> for Plan {
    fn from_iter<I: IntoIterator<Item = LeafCopy>>(copies: I) -> Self {
        let mut plan = Self::default();
        copies.into_iter().for_each(|copy| plan.push(copy));
        plan
    }
}

pub(crate) fn check_transferable(view: &BufferView<'_>) -> Result<()> {
    view.shape().check_transferable().map_err(|error| match error {
        ShapeError::Untransferable { index, shape, reason } => {
            ShapeError::Untransferable { index: view.index().join(&index), shape, reason }.into()
        }
        error => error.into(),
    })
}

/// Names a difference by its index in `view`'s buffer.
pub(crate) fn check_compatible(from: &Shape, to: &Shape, view: &BufferView<'_>) -> Result<()> {
    from.check_compatible(to).map_err(|mismatch| Error::Mismatch {
        index: view.index().join(&mismatch.index),
        from: mismatch.left,
        to: mismatch.right,
    })
}

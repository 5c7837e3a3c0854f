//! Sorts the leaves of a copy between buffers by the way that each can travel.

use std::sync::Arc;

use bufferry_backend::{Address, Device, MemoryKind, Op};
use bufferry_shape::{ArrayShape, Shape, ShapeIndex, ShapeKind};

use super::registry::{CopyFunction, CopyRange};
use crate::buffer::Place;
use crate::core::Core;
use crate::error::leaf_index;
use crate::plan::{LeafCopy, Plan, check_compatible};
use crate::{BufferView, Error, Result, ShapedBuffer};

pub(super) struct CopyPlan {
    pub bytes: usize,
    /// The shape against which errors on the source's side name leaves.
    pub source_tree: Shape,
    /// Copies that a stream of either device can run, the first destination leaf of each, and their bytes.
    pub ops: Vec<Op>,
    pub op_leaves: Vec<usize>,
    pub op_bytes: usize,
    pub registered: Option<Registered>,
    /// Leaves whose destination the CPU can reach, as a download from the source.
    pub downloads: Plan,
    /// Leaves whose source the CPU can reach, as an upload to the destination.
    pub uploads: Plan,
    /// Leaves that the CPU reaches on neither side: the same ones, as a download and as an upload.
    pub relay: (Plan, Plan),
    pub reshaped: Vec<Reshaped>,
}

pub(super) struct Registered {
    pub function: Arc<CopyFunction>,
    pub ranges: Vec<CopyRange>,
    pub first_leaf: usize,
}

/// A leaf whose bytes differ on the two sides, with a private handle on each.
pub(super) struct Reshaped {
    pub from: ShapedBuffer,
    pub to: ShapedBuffer,
    pub index: ShapeIndex,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Direct,
    Download,
    Upload,
    Relay,
}

/// The way and the two sides of the last leaf that was planned.
#[derive(Default)]
struct Previous<'a>(Option<(Way, [&'a Place; 2])>);

impl<'a> Previous<'a> {
    /// For each side, whether the next leaf lies in the same block as the one before it on its way.
    fn follow(&mut self, way: Way, places: [&'a Place; 2]) -> [bool; 2] {
        let previous = self.0.replace((way, places)).filter(|(last_way, _)| *last_way == way);
        [0, 1].map(|side| {
            previous.is_some_and(|(_, last)| last[side].shares_memory_with(places[side]))
        })
    }
}

impl CopyPlan {
    pub fn new(
        source: &Core,
        target: &Core,
        from: &BufferView<'_>,
        to: &BufferView<'_>,
        relayed: bool,
    ) -> Result<Self> {
        check_copyable(from, &target.device)?;
        check_compatible(from.shape(), to.shape(), to)?;
        let mut plan = Self {
            bytes: 0,
            source_tree: from.tree().clone(),
            ops: Vec::new(),
            op_leaves: Vec::new(),
            op_bytes: 0,
            registered: None,
            downloads: Plan::default(),
            uploads: Plan::default(),
            relay: Default::default(),
            reshaped: Vec::new(),
        };
        let (here, there) = (&source.device, &target.device);
        let function = (here != there && !relayed)
            .then(|| {
                source.registry.find(here, there).or_else(|| target.registry.find(here, there))
            })
            .flatten();
        let is_direct =
            function.is_some() || !relayed && (here == there || there.can_copy_from(here));
        let alignment = here.info().alignment.min(there.info().alignment);

        let mut direct: Vec<(CopyRange, usize)> = Vec::new();
        let mut previous = Previous::default();
        let shapes = from.shape().leaves().iter().zip(to.shape().leaves());
        for (position, ((from_shape, to_shape), (from_place, to_place))) in
            shapes.zip(from.places().iter().zip(to.places())).enumerate()
        {
            let Some((from_array, to_array)) = from_shape.as_array().zip(to_shape.as_array())
            else {
                continue;
            };
            let (from_leaf, to_leaf) =
                (from.leaves().start + position, to.leaves().start + position);
            let len = to_array.device_byte_size();
            plan.bytes += len;
            if !same_bytes(from_array, to_array)
                || !from_array.is_static() && from_place.form != to_place.form
            {
                // SAFETY: the copy uses these only once its gate is open, and ends only after they are done with.
                let (from, to_alias) =
                    unsafe { (from.alias_leaf(position), to.alias_leaf(position)) };
                plan.reshaped.push(Reshaped {
                    from,
                    to: to_alias,
                    index: leaf_index(to.tree(), to_leaf),
                });
                continue;
            }
            if len == 0 {
                continue;
            }
            let range = CopyRange {
                from: from_place.address.offset(from.offset()),
                to: to_place.address.offset(to.offset()),
                len,
            };
            let mut download = LeafCopy::plain(from_leaf, range.to, from_place, from.offset(), len);
            let mut upload = LeafCopy::plain(to_leaf, range.from, to_place, to.offset(), len);
            let way = match (from_place.kind, to_place.kind) {
                (MemoryKind::Device, MemoryKind::Device) if is_direct => Way::Direct,
                _ if is_reachable(there, to_place) => Way::Download,
                _ if is_reachable(here, from_place) => Way::Upload,
                _ => Way::Relay,
            };
            [download.same_block, upload.same_block] = previous.follow(way, [from_place, to_place]);
            match way {
                Way::Direct => {
                    let last =
                        direct.last_mut().filter(|_| download.same_block && upload.same_block);
                    if !last.is_some_and(|(last, _)| last.extend(range, alignment)) {
                        direct.push((range, to_leaf));
                    }
                }
                Way::Download => plan.downloads.push(download),
                Way::Upload => plan.uploads.push(upload),
                Way::Relay => {
                    plan.relay.0.push(download);
                    plan.relay.1.push(upload);
                }
            }
        }

        if let Some((function, &(_, first_leaf))) = function.zip(direct.first()) {
            let ranges = direct.into_iter().map(|(range, _)| range).collect();
            plan.registered = Some(Registered { function, ranges, first_leaf });
            return Ok(plan);
        }
        for (CopyRange { from, to, len }, leaf) in direct {
            let op = if here == there {
                Some(Op::Copy { from, to, len })
            } else {
                there.peer_copy(here, from, to, len)
            };
            plan.ops.push(op.ok_or_else(|| {
                Error::InvalidUse(format!("{there} has lost its access to {here}"))
            })?);
            plan.op_leaves.push(leaf);
            plan.op_bytes += len;
        }
        Ok(plan)
    }

    pub fn needs_host(&self) -> bool {
        self.registered.is_some()
            || !self.reshaped.is_empty()
            || self.downloads.bytes + self.uploads.bytes + self.relay.0.bytes > 0
    }
}

impl CopyRange {
    /// Takes in `next`, if on both sides the same alignment padding is all that lies between them.
    fn extend(&mut self, next: Self, alignment: usize) -> bool {
        let gap =
            |end: Address, start: Address| start.0.wrapping_sub(end.offset(self.len).0) as usize;
        let (from_gap, to_gap) = (gap(self.from, next.from), gap(self.to, next.to));
        let joins = from_gap == to_gap && from_gap < alignment;
        if joins {
            self.len += from_gap + next.len;
        }
        joins
    }
}

fn is_reachable(device: &Device, place: &Place) -> bool {
    place.kind != MemoryKind::Device || device.info().host_addressable
}

/// Whether two compatible arrays differ in nothing but their memory space.
fn same_bytes(from: &ArrayShape, to: &ArrayShape) -> bool {
    let layout = |array: &ArrayShape| array.layout().clone().with_memory_space(0);
    std::ptr::eq(from, to)
        || from.dimension_kinds().eq(to.dimension_kinds()) && layout(from) == layout(to)
}

/// An opaque value may be a pointer into its own device, so it goes nowhere.
pub(super) fn check_copyable(from: &BufferView<'_>, to: &Device) -> Result<()> {
    if from.shape().check_transferable().is_ok() {
        return Ok(());
    }
    let mut leaves = from.leaves().zip(from.shape().leaves());
    leaves.find(|(_, shape)| shape.kind() == ShapeKind::Opaque).map_or(Ok(()), |(leaf, shape)| {
        let (index, shape) = (leaf_index(from.tree(), leaf), shape.clone());
        Err(Error::NotCopyable {
            index,
            shape,
            from: from.device().to_string(),
            to: to.to_string(),
        })
    })
}

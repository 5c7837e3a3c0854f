//! Sorts the leaves of a copy between buffers by the way that each can travel.

use bufferry_backend::{Device, MemoryKind};
use bufferry_shape::{ArrayShape, Shape, ShapeIndex, ShapeKind};

use super::{Padding, Plan, Run, Segment, check_compatible};
use crate::buffer::{BufferSide, BufferView, LeafMemory};
use crate::error::leaf_index;
use crate::{Error, Result, Route};

#[derive(Default)]
pub(crate) struct CopyPlan {
    pub bytes: usize,
    /// Copies between the devices' own memories. The source is each one's host side.
    pub direct: Vec<Run>,
    /// Leaves whose destination the CPU can reach, as a download from the source.
    pub downloads: Plan,
    /// Leaves whose source the CPU can reach, as an upload to the destination.
    pub uploads: Plan,
    /// Leaves that the CPU reaches on neither side: the same ones, as a download and as an upload.
    pub relay: [Plan; 2],
    /// The source and the destination of each leaf whose bytes differ on the two sides.
    pub reshaped: Vec<[Reshaped; 2]>,
}

/// One side of a leaf that passes through a literal. It is planned when that literal is there.
pub(crate) struct Reshaped {
    shape: Shape,
    tree: Shape,
    index: ShapeIndex,
    leaf: usize,
    memory: LeafMemory,
    offset: usize,
}

impl Reshaped {
    fn new(side: &BufferSide<'_>, position: usize) -> Self {
        let (shape, leaf) = (side.shape.leaves()[position].clone(), side.first_leaf + position);
        let (index, memory) = (leaf_index(side.tree, leaf), side.memory[position].unowned());
        Self { shape, tree: side.tree.clone(), index, leaf, memory, offset: side.offset }
    }

    pub fn side(&self) -> BufferSide<'_> {
        let Self { shape, tree, index, leaf, memory, offset } = self;
        let memory = std::slice::from_ref(memory);
        BufferSide { shape, tree, index, first_leaf: *leaf, memory, offset: *offset, alignment: 1 }
    }
}

impl CopyPlan {
    /// `direct` is the route between the two devices' own memories, if there is one.
    pub fn new(from: &BufferView<'_>, to: &BufferView<'_>, direct: Option<Route>) -> Result<Self> {
        check_copyable(from, to.device())?;
        let (here, there, from, to) = (from.device(), to.device(), from.side(), to.side());
        check_compatible(from.shape, to.shape, &to)?;

        let mut plan = Self::default();
        let [mut direct_from, mut downloads, mut relay_from] = [&from; 3].map(Padding::new);
        let [mut direct_to, mut uploads, mut relay_to] = [&to; 3].map(Padding::new);
        for (position, (source, target)) in from.memory.iter().zip(to.memory).enumerate() {
            let arrays = [&from, &to].map(|side| side.shape.leaves()[position].as_array());
            let [Some(from_array), Some(to_array)] = arrays else { continue };
            let len = to_array.device_byte_size();
            plan.bytes += len;
            if !same_bytes(from_array, to_array)
                || !from_array.is_static() && source.form != target.form
            {
                plan.reshaped.push([&from, &to].map(|side| Reshaped::new(side, position)));
                continue;
            }
            let (from_start, to_start) =
                (source.address.offset(from.offset), target.address.offset(to.offset));
            let download =
                Segment::plain(from.first_leaf + position, to_start, source, from.offset, len);
            let mut upload =
                Segment::plain(to.first_leaf + position, from_start, target, to.offset, len);
            match (source.kind, target.kind, direct) {
                _ if len == 0 => {}
                (MemoryKind::Device, MemoryKind::Device, Some(route)) => {
                    let gaps =
                        (direct_from.before(&download, source), direct_to.before(&upload, target));
                    upload.follows_padding = gaps.0.is_some() && gaps.0 == gaps.1;
                    if !plan.direct.last_mut().is_some_and(|run| run.merge(&upload, usize::MAX)) {
                        plan.direct.push(Run::direct(&upload, route));
                    }
                }
                _ if is_reachable(there, target) => {
                    downloads.push(&mut plan.downloads, download, source)
                }
                _ if is_reachable(here, source) => uploads.push(&mut plan.uploads, upload, target),
                _ => {
                    relay_from.push(&mut plan.relay[0], download, source);
                    relay_to.push(&mut plan.relay[1], upload, target);
                }
            }
        }
        Ok(plan)
    }

    /// The bytes and the segments that pass through the host unchanged.
    pub fn relayed(&self) -> (usize, usize) {
        let plans = [&self.downloads, &self.uploads, &self.relay[0]];
        (
            plans.iter().map(|plan| plan.bytes).sum(),
            plans.iter().map(|plan| plan.segments.len()).sum(),
        )
    }
}

fn is_reachable(device: &Device, memory: &LeafMemory) -> bool {
    memory.kind != MemoryKind::Device || device.info().host_addressable
}

/// Whether two compatible arrays differ in nothing but their memory space.
fn same_bytes(from: &ArrayShape, to: &ArrayShape) -> bool {
    let layout = |array: &ArrayShape| array.layout().clone().with_memory_space(0);
    std::ptr::eq(from, to)
        || from.dimension_kinds().eq(to.dimension_kinds()) && layout(from) == layout(to)
}

/// An opaque value may be a pointer into its own device, so it goes nowhere.
pub(crate) fn check_copyable(from: &BufferView<'_>, to: &Device) -> Result<()> {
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

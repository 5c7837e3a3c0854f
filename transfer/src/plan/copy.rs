//! Sorts the leaves of a copy between buffers by the way that each can travel.

use std::sync::Arc;

use bufferry_backend::{Address, Device, MemoryKind, Transform, Unit};
use bufferry_shape::{ArrayShape, Shape, ShapeIndex, ShapeKind};

use super::kernel::{element_unit, has_padding, may_have_kernels, most_units, transforms};
use super::run::zeros;
use super::{Casts, Commands, HostForm, MOST_RUNS, Padding, Plan, Run, Segment, check_fits};
use crate::buffer::{BufferSide, BufferView, LeafMemory, LeafRegion, Placement};
use crate::error::leaf_index;
use crate::{Error, Result, Route};

#[derive(Default)]
pub(crate) struct CopyPlan {
    pub bytes: usize,
    /// Copies between the devices' own memories. The source is each one's host side.
    pub direct: Vec<Run>,
    /// The same, for a region that has gaps on either side, and the kernel that could move it instead.
    pub scattered: Option<(Segment, Option<OnDevice>)>,
    /// Leaves whose destination the CPU can reach, as a download from the source.
    pub downloads: Plan,
    /// Leaves whose source the CPU can reach, as an upload to the destination.
    pub uploads: Plan,
    /// Leaves that the CPU reaches on neither side: the same ones, as a download and as an upload.
    pub relay: [Plan; 2],
    /// The source and the destination of each leaf whose bytes differ on the two sides, and the kernel that could
    /// keep it from passing through the host.
    pub reshaped: Vec<([Reshaped; 2], Option<OnDevice>)>,
}

/// One side of a leaf that passes through a literal. It is planned when that literal is there.
pub(crate) struct Reshaped {
    shape: Shape,
    tree: Shape,
    index: ShapeIndex,
    leaf: usize,
    memory: LeafMemory,
    region: Option<Arc<LeafRegion>>,
}

impl Reshaped {
    fn new(side: &BufferSide<'_>, position: usize) -> Self {
        let (shape, leaf) = (side.shape.leaves()[position].clone(), side.first_leaf + position);
        let (index, memory) = (leaf_index(side.tree, leaf), side.memory[position].unowned());
        Self { shape, tree: side.tree.clone(), index, leaf, memory, region: side.region.cloned() }
    }

    pub fn side<'a>(&'a self, device: &'a Device) -> BufferSide<'a> {
        let Self { shape, tree, index, leaf, memory, region } = self;
        let (memory, region) = (std::slice::from_ref(memory), region.as_ref());
        BufferSide { shape, tree, index, first_leaf: *leaf, memory, region, device: Some(device) }
    }

    /// Its host shape and its address, if its bytes are those of a dense literal that the CPU can reach.
    pub fn as_host_array(&self, device: &Device) -> Option<(Shape, Address)> {
        let array = self.shape.as_array().filter(|array| array.is_static())?;
        let is_dense = array.layout().is_order_and_space_only()
            && self.region.as_ref().is_none_or(|region| region.runs().is_none());
        let start = self.memory.address.offset(self.side(device).offset());
        (is_dense && is_reachable(device, &self.memory))
            .then(|| (self.shape.to_host_shape(), start))
    }
}

/// A leaf as the destination's kernel would copy it.
pub(crate) struct OnDevice {
    /// The source's bytes. A peer's are one run, and are fetched first.
    pub source: (Address, usize),
    /// The source's elements, counted from those bytes.
    from: Placement,
    /// The destination's elements, and from where they count.
    to: (Address, Placement),
    unit: Unit,
    pub target: Segment,
    has_padding: bool,
}

impl OnDevice {
    fn new(sides: [&BufferSide<'_>; 2], position: usize, route: Route) -> Option<Self> {
        let [from, to] = sides.map(|side| {
            let array = side.shape.leaves()[position].as_array().filter(|it| it.is_static())?;
            let memory = Some(&side.memory[position]).filter(|it| it.kind == MemoryKind::Device)?;
            let region = side.region.map(Arc::as_ref);
            (array.element_count() > 0)
                .then(|| Some((array, memory, LeafRegion::elements(region, array)?)))?
        });
        let ((from_array, source, mut from), (to_array, target, to)) = from.zip(to)?;
        let is_one_run = sides[0].region.is_none_or(|region| region.runs().is_none());
        if route != Route::OnDevice && !(route == Route::Peer && is_one_run) {
            return None;
        }
        from.origin -= sides[0].offset() as isize;
        // The lists become the major axes, so that no submission repeats another's blocks.
        let mut order: Vec<_> = (0..from.axes.len()).rev().collect();
        order.sort_by_key(|&axis| from.axes[axis].is_list() || to.axes[axis].is_list());
        let (from, to) = (from.in_order(&order), to.in_order(&order));
        let (leaf, len) = (sides[1].first_leaf + position, to_array.device_byte_size());
        Some(Self {
            source: (source.address.offset(sides[0].offset()), from_array.device_byte_size()),
            from,
            to: (target.address, to),
            unit: element_unit(from_array.element_type(), to_array.element_type())?,
            target: Segment::of(leaf, Address::default(), target, sides[1].region, len),
            has_padding: has_padding(to_array),
        })
    }

    /// About how many entries it makes in a stream's queue.
    pub fn entries(&self) -> usize {
        let lists = self.axes().filter_map(|(len, is_list)| is_list.then_some(len));
        let fills = if self.has_padding { self.target.len / self.target.mean_runs()[1] } else { 0 };
        fills + lists.product::<usize>().div_ceil(Transform::BLOCKS_PER_LAUNCH)
    }

    /// The length of each axis, and whether either side picks it by a list.
    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, bool)> {
        let both = self.from.axes.iter().zip(&self.to.1.axes);
        both.map(|(from, to)| (from.len(), from.is_list() || to.is_list()))
    }

    /// The copy, whose [source](Self::source) is now at `source`. Each submission is made when it is asked for.
    pub fn submissions(&self, source: Address) -> impl Iterator<Item = Commands> {
        let padded = if self.has_padding { self.target.len } else { 0 };
        let mut fills = self.target.device_runs(0..padded).map(zeros).peekable();
        let (most, mut start) = (most_units(self.axes()), 0);
        std::iter::from_fn(move || {
            let before = fills.by_ref().take(MOST_RUNS).collect();
            let mut commands = Commands { before, ..Commands::default() };
            if fills.peek().is_none() && start < self.from.units() {
                let end = self.from.window_end(start, most);
                let [from, to] = [&self.from, &self.to.1].map(|side| side.window(start, end));
                commands.transforms.extend(transforms(
                    (source, &from),
                    (self.to.0, &to),
                    self.unit,
                ));
                start = end;
            }
            (commands.len() > 0).then_some(commands)
        })
    }
}

impl CopyPlan {
    /// `direct` is the route between the two devices' own memories, if there is one.
    pub fn new(
        from: &BufferView<'_>,
        to: &BufferView<'_>,
        direct: Option<Route>,
        casts: Casts,
    ) -> Result<Self> {
        check_copyable(from, to.device())?;
        let (here, there, from, to) = (from.device(), to.device(), from.side(), to.side());
        check_fits(from.shape, to.shape, casts, &to)?;

        let mut plan = Self::default();
        let [mut direct_from, mut downloads, mut relay_from] = [&from; 3].map(Padding::new);
        let [mut direct_to, mut uploads, mut relay_to] = [&to; 3].map(Padding::new);
        for (position, (source, target)) in from.memory.iter().zip(to.memory).enumerate() {
            let arrays = [&from, &to].map(|side| side.shape.leaves()[position].as_array());
            let [Some(from_array), Some(to_array)] = arrays else { continue };
            let len = to_array.device_byte_size();
            let on_device = || {
                let route = direct.filter(|_| may_have_kernels(there))?;
                OnDevice::new([&from, &to], position, route)
            };
            plan.bytes += len;
            if !same_bytes(from_array, to_array)
                || !from_array.is_static() && source.form != target.form
            {
                plan.reshaped
                    .push(([&from, &to].map(|side| Reshaped::new(side, position)), on_device()));
                continue;
            }
            let side = |side: &BufferSide<'_>, memory| {
                Segment::of(
                    side.first_leaf + position,
                    Address::default(),
                    memory,
                    side.region,
                    len,
                )
            };
            let (source_side, target_side) = (side(&from, source), side(&to, target));
            let download = || with_host_side(&source_side, &target_side);
            let upload = || with_host_side(&target_side, &source_side);
            match (source.kind, target.kind, direct) {
                _ if len == 0 => {}
                (MemoryKind::Device, MemoryKind::Device, Some(route)) => {
                    let mut upload = upload();
                    if upload.conversion.is_some() {
                        // The kernel would zero the padding, which a copy of the same layout keeps.
                        let suits = upload.suits_kernel() && !has_padding(to_array);
                        let on_device = (route == Route::OnDevice && suits).then(on_device);
                        plan.scattered = Some((upload, on_device.flatten()));
                        continue;
                    }
                    let gaps = (
                        direct_from.before(&source_side, source),
                        direct_to.before(&upload, target),
                    );
                    upload.follows_padding = gaps.0.is_some() && gaps.0 == gaps.1;
                    if !plan.direct.last_mut().is_some_and(|run| run.merge(&upload, usize::MAX)) {
                        plan.direct.push(Run::direct(&upload, route));
                    }
                }
                _ if is_reachable(there, target) => {
                    downloads.push(&mut plan.downloads, download(), source)
                }
                _ if is_reachable(here, source) => {
                    uploads.push(&mut plan.uploads, upload(), target)
                }
                _ => {
                    relay_from.push(&mut plan.relay[0], source_side, source);
                    relay_to.push(&mut plan.relay[1], target_side, target);
                }
            }
        }
        // A relay's slots go from one device to the other as they are.
        plan.relay.iter_mut().for_each(|plan| plan.suits_kernel = false);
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

/// `segment`, with the device side of `other` as its host side.
fn with_host_side(segment: &Segment, other: &Segment) -> Segment {
    let segment = Segment { host: other.device, ..segment.clone() };
    match other.scatter() {
        Some(scatter) => segment.with_host_form(HostForm::Runs(Arc::clone(&scatter.runs))),
        None => segment,
    }
}

fn is_reachable(device: &Device, memory: &LeafMemory) -> bool {
    memory.kind != MemoryKind::Device || device.info().host_addressable
}

/// Whether two arrays differ in nothing but their memory space.
fn same_bytes(from: &ArrayShape, to: &ArrayShape) -> bool {
    let layout = |array: &ArrayShape| array.layout().clone().with_memory_space(0);
    std::ptr::eq(from, to)
        || from.element_type() == to.element_type()
            && from.dimension_kinds().eq(to.dimension_kinds())
            && layout(from) == layout(to)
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

//! Plans a leaf whose two sides may differ: in layout, in strides, in type, or by being dynamic.

use std::sync::Arc;

use bufferry_backend::{Address, Device};
use bufferry_literal::relayout::{self, PlanCache, Values};
use bufferry_literal::{Leaf, LeafMut, Strides};
use bufferry_shape::{ArrayShape, Shape, ShapeIndex};
use smallvec::SmallVec;

use super::dynamic::DynamicLeaf;
use super::kernel::{Permutation, element_unit, may_have_kernels};
use super::{Direction, HostForm, Padding, Plan, Segment};
use crate::buffer::{LeafMemory, LeafRegion, Placement};
use crate::error::leaf_index;
use crate::{DynamicForm, Error, Result};

/// Host memory in shorter runs is quicker through the relayout engine than copied run by run.
const SHORTEST_RUN: usize = 1 << 10;

pub(super) type Sizes = SmallVec<[i32; 4]>;

/// A literal's leaf, without its borrow.
#[derive(Clone, Debug)]
pub(super) struct HostLeaf {
    pub start: Address,
    pub len: usize,
    pub extras: Option<Box<Extras>>,
}

#[derive(Clone, Debug)]
pub(super) struct Extras {
    strides: Option<Strides>,
    /// A source's dynamic sizes.
    sizes: Option<Sizes>,
    /// Where a destination wants its dynamic sizes.
    pub sizes_at: Option<Address>,
}

impl HostLeaf {
    #[inline]
    pub fn source(leaf: &Leaf<'_>) -> Self {
        let (bytes, strides, sizes) = (leaf.as_raw(), leaf.strides(), leaf.dynamic_sizes());
        let extras = (strides.is_some() || sizes.is_some()).then(|| {
            Box::new(Extras {
                strides: strides.cloned(),
                sizes: sizes.map(Sizes::from),
                sizes_at: None,
            })
        });
        Self { start: Address::of_host(bytes.as_ptr().cast()), len: bytes.len(), extras }
    }

    #[inline]
    pub fn destination(leaf: LeafMut<'_>) -> Self {
        let (bytes, strides, sizes) = leaf.into_raw_parts();
        let sizes_at = sizes.map(|sizes| Address::of_host(sizes.as_mut_ptr().cast()));
        let extras = (strides.is_some() || sizes_at.is_some())
            .then(|| Box::new(Extras { strides, sizes: None, sizes_at }));
        Self { start: Address::of_host(bytes.as_ptr().cast()), len: bytes.len(), extras }
    }

    /// A leaf in its own layout, with no address yet.
    #[inline]
    pub fn dense(leaf: &Shape) -> Self {
        let len = leaf.as_array().map_or(0, ArrayShape::host_byte_size);
        Self { start: Address::default(), len, extras: None }
    }

    pub fn strides(&self) -> Option<&Strides> {
        self.extras.as_ref()?.strides.as_ref()
    }
}

pub(super) struct LeafPlanner<'a> {
    pub direction: Direction,
    pub values: Values,
    pub cache: &'a PlanCache,
    pub tree: &'a Shape,
    pub leaf: usize,
    pub host_array: &'a ArrayShape,
    pub array: &'a ArrayShape,
    pub memory: &'a LeafMemory,
    pub region: Option<&'a Arc<LeafRegion>>,
    pub device: Option<&'a Device>,
}

impl LeafPlanner<'_> {
    pub fn plan(&self, host: HostLeaf, plan: &mut Plan, padding: &mut Padding) -> Result<()> {
        let mut push = |segment| padding.push(plan, segment, self.memory);
        if self.host_array.is_static() && self.array.is_static() {
            push(self.payload(&host, self.host_array, host.strides(), self.array)?);
        } else if self.direction == Direction::ToDevice {
            self.upload_dynamic(&host, push)?;
        } else {
            plan.dynamic.get_or_insert_default().push(DynamicLeaf::new(self, host));
        }
        Ok(())
    }

    fn upload_dynamic(&self, host: &HostLeaf, mut push: impl FnMut(Segment)) -> Result<()> {
        let given = host.extras.as_ref().and_then(|extras| extras.sizes.clone());
        let sizes = given.unwrap_or_else(|| bounds(self.host_array));
        let dimensions = self.check_sizes(&sizes)?;
        let payload = self.dynamic_payload(host, &dimensions)?;
        let (written, payload_len) = (payload.len, self.array.payload_byte_size());
        push(payload);
        let sizes = sizes.iter().flat_map(|size| size.to_le_bytes()).collect();
        let rest = [
            (written..payload_len, HostForm::Zeros),
            (payload_len..self.array.device_byte_size(), HostForm::Constant(sizes)),
        ];
        // A dynamic array is one run of bytes, and a static one has no rest.
        for (range, form) in rest {
            let start = self.region.map_or(0, |region| region.start) + range.start;
            let segment =
                Segment::plain(self.leaf, Address::default(), self.memory, start, range.len());
            push(segment.with_host_form(form));
        }
        Ok(())
    }

    /// The segment of a dynamic leaf's elements, up to the last valid one. Only an upload between equal bounds carries
    /// the others too, unless the device keeps them compact.
    pub fn dynamic_payload(&self, host: &HostLeaf, dimensions: &[usize]) -> Result<Segment> {
        let is_bounded = self.memory.form == DynamicForm::Bounded || self.array.is_static();
        let has_same_bounds = self.host_array.dimensions() == self.array.dimensions();
        if is_bounded && has_same_bounds && self.direction == Direction::ToDevice {
            return self.payload(host, self.host_array, host.strides(), self.array);
        }
        if dimensions.contains(&0) {
            return Ok(Segment::plain(self.leaf, host.start, self.memory, 0, 0));
        }
        let dense = Strides::dense(self.host_array);
        let valid = ArrayShape::new(self.host_array.element_type(), dimensions)?;
        let (host_array, strides) = match is_bounded && has_same_bounds {
            true => (self.host_array, host.strides()),
            false => (&valid, Some(host.strides().unwrap_or(&dense))),
        };
        if !is_bounded {
            let compact = ArrayShape::new(self.array.element_type(), dimensions)?;
            return self.payload(
                host,
                host_array,
                strides,
                &compact.with_layout(self.array.layout().clone())?,
            );
        }
        let mut segment = self.payload(host, host_array, strides, self.array)?;
        if !self.array.is_static() {
            segment.len =
                self.relayout(host_array, strides, self.array)?.device_len_within(dimensions);
        }
        Ok(segment)
    }

    /// Checks run-time sizes against both sides.
    pub fn check_sizes(&self, sizes: &[i32]) -> Result<SmallVec<[usize; 4]>> {
        let index = || leaf_index(self.tree, self.leaf);
        check_sizes(sizes, self.array, index).and(check_sizes(sizes, self.host_array, index))
    }

    fn payload(
        &self,
        host: &HostLeaf,
        host_array: &ArrayShape,
        strides: Option<&Strides>,
        array: &ArrayShape,
    ) -> Result<Segment> {
        let len = array.payload_byte_size();
        let segment = Segment::of(self.leaf, host.start, self.memory, self.region, len);
        // A plain copy would not look at the elements.
        let checks_values = self.values == Values::Checked
            && self.host_array.is_static()
            && array.element_type().bit_width() < 8;
        let may_copy = !checks_values && host_array.is_compatible(array);
        if len == 0 || may_copy && strides.is_none() && host_array.layout() == array.layout() {
            return Ok(segment);
        }
        if let Some(runs) =
            strides.filter(|_| may_copy).and_then(|it| long_runs(host_array, it, array))
        {
            return Ok(match runs.axes.is_empty() {
                true => Segment { host: host.start.offset(runs.origin as usize), ..segment },
                false => segment.with_host_form(HostForm::Runs(Arc::new(runs))),
            });
        }
        let plan = self.relayout(host_array, strides, array)?;
        if may_copy && plan.is_copy() {
            return Ok(segment);
        }
        let values = if checks_values { Values::Checked } else { Values::Unchecked };
        let on_device = self.permutation(host_array, strides).map(Arc::new);
        Ok(segment.with_host_form(HostForm::Relayout {
            plan,
            host_len: host.len,
            values,
            on_device,
        }))
    }

    fn permutation(
        &self,
        host_array: &ArrayShape,
        strides: Option<&Strides>,
    ) -> Option<Permutation> {
        if !self.device.is_some_and(may_have_kernels) || !self.array.is_static() {
            return None;
        }
        let (host, device) = (host_array.element_type(), self.array.element_type());
        let unit = match self.direction {
            Direction::ToDevice => element_unit(host, device)?,
            Direction::FromDevice => element_unit(device, host)?,
        };
        let array = (self.array, self.region.map(Arc::as_ref));
        Permutation::new((host_array, strides), array, self.memory.address, unit)
    }

    fn relayout(
        &self,
        host_array: &ArrayShape,
        strides: Option<&Strides>,
        array: &ArrayShape,
    ) -> Result<Arc<relayout::Plan>> {
        let refused = |cause| Error::Relayout { index: leaf_index(self.tree, self.leaf), cause };
        self.cache.get_casting(host_array, strides, array).map_err(refused)
    }
}

/// The runs of a strided host array in the order of `array`, if they are its bytes and are long or one.
fn long_runs(host: &ArrayShape, strides: &Strides, array: &ArrayShape) -> Option<Placement> {
    let layout = array.layout();
    if !array.is_static() || !layout.is_order_and_space_only() {
        return None;
    }
    let runs = Placement::of_strides(host, strides).in_order(layout.minor_to_major()).merged();
    (runs.axes.is_empty() || runs.unit >= SHORTEST_RUN).then_some(runs)
}

/// The sizes of an array that is full. One that an `i32` cannot hold becomes a size that fits nothing.
pub(super) fn bounds(array: &ArrayShape) -> Sizes {
    array.dimensions().iter().map(|&bound| i32::try_from(bound).unwrap_or(-1)).collect()
}

/// The sizes as dimensions, if each is within its bound, and at it where `array` is static.
pub(crate) fn check_sizes(
    sizes: &[i32],
    array: &ArrayShape,
    index: impl FnOnce() -> ShapeIndex,
) -> Result<SmallVec<[usize; 4]>> {
    let checked =
        sizes.iter().zip(array.dimensions()).enumerate().map(|(dimension, (&size, &bound))| {
            let fits = |size: &usize| {
                *size == bound || *size < bound && array.is_dynamic_dimension(dimension)
            };
            usize::try_from(size).ok().filter(fits)
        });
    let refused = || Error::DynamicSize {
        index: index(),
        sizes: sizes.to_vec(),
        shape: array.clone().into(),
    };
    checked.collect::<Option<_>>().ok_or_else(refused)
}

//! Plans a leaf whose two sides may differ: in layout, in strides, or by being dynamic.

use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_literal::relayout::{self, PlanCache, Values};
use bufferry_literal::{Leaf, LeafMut, Strides};
use bufferry_shape::{ArrayShape, Shape, ShapeIndex};
use smallvec::SmallVec;

use super::dynamic::DynamicLeaf;
use super::{Conversion, Direction, Padding, Plan, Segment};
use crate::buffer::LeafMemory;
use crate::error::leaf_index;
use crate::{DynamicForm, Error, Result};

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
    pub offset: usize,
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
        let sizes = given.unwrap_or_else(|| bounds(self.array));
        let dimensions = self.check_sizes(&sizes)?;
        let payload = self.dynamic_payload(host, &dimensions)?;
        let (written, payload_len) = (payload.len, self.array.payload_byte_size());
        push(payload);
        let sizes = sizes.iter().flat_map(|size| size.to_le_bytes()).collect();
        let rest = [
            (written..payload_len, Conversion::Zeros),
            (payload_len..self.array.device_byte_size(), Conversion::Constant(sizes)),
        ];
        for (range, conversion) in rest {
            let segment = Segment::plain(
                self.leaf,
                Address::default(),
                self.memory,
                range.start,
                range.len(),
            );
            push(Segment { conversion: Some(Box::new(conversion)), ..segment });
        }
        Ok(())
    }

    /// The segment of a dynamic leaf's elements: of the whole bound, unless the device keeps them compact.
    pub fn dynamic_payload(&self, host: &HostLeaf, dimensions: &[usize]) -> Result<Segment> {
        if self.memory.form == DynamicForm::Bounded || self.array.is_static() {
            return self.payload(host, self.host_array, host.strides(), self.array);
        }
        let strides = host.strides().cloned().unwrap_or_else(|| Strides::dense(self.host_array));
        let valid = ArrayShape::new(self.array.element_type(), dimensions)?;
        let compact = valid.with_layout(self.array.layout().clone())?;
        self.payload(host, &valid, Some(&strides), &compact)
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
        let segment = Segment::plain(
            self.leaf,
            host.start,
            self.memory,
            self.offset,
            array.payload_byte_size(),
        );
        // A plain copy would not look at the elements.
        let checks_values = self.values == Values::Checked
            && self.host_array.is_static()
            && array.element_type().bit_width() < 8;
        if !checks_values && strides.is_none() && host_array.layout() == array.layout() {
            return Ok(segment);
        }
        let plan = self.relayout(host_array, strides, array)?;
        let values = if checks_values { Values::Checked } else { Values::Unchecked };
        let conversion = (checks_values || !plan.is_copy())
            .then(|| Box::new(Conversion::Relayout { plan, host_len: host.len, values }));
        Ok(Segment { conversion, ..segment })
    }

    pub fn relayout(
        &self,
        host_array: &ArrayShape,
        strides: Option<&Strides>,
        array: &ArrayShape,
    ) -> Result<Arc<relayout::Plan>> {
        let refused = |cause| Error::Relayout { index: leaf_index(self.tree, self.leaf), cause };
        self.cache.get(host_array, strides, array).map_err(refused)
    }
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

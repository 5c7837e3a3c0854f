//! The shape of one array, and its sizes.

use smallvec::SmallVec;

use crate::layout::checked_product;
use crate::{Layout, MAX_RANK, MAX_SIZE, PrimitiveType, ShapeError, ShapeIndex, Untransferable};

/// One dimension of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dimension {
    /// `N`: the size is fixed.
    Static(usize),
    /// `<=N`: the size is known at run time, and memory is laid out for the bound.
    Bounded(usize),
    /// `?`: the size is unknown.
    Unbounded,
}

/// An element type, dimensions and a layout, checked to fit each other.
///
/// Every size is at most `isize::MAX`, and is computed once. An unbounded dimension counts as 0 in
/// all of them. The other dimensions of an empty array may have a product that overflows.
///
/// ```
/// use bufferry_shape::ArrayShape;
///
/// let packed: ArrayShape = "s4[3,5]{1,0:E(4)}".parse()?;
/// assert_eq!((packed.host_byte_size(), packed.device_byte_size()), (15, 8));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ArrayShape {
    element_type: PrimitiveType,
    sizes: Sizes,
    /// Bit `d` is set if dimension `d` is bounded or unbounded.
    dynamic: u64,
    /// Bit `d` is set if dimension `d` is unbounded.
    unbounded: u64,
    dimensions: SmallVec<[usize; 4]>,
    layout: Layout,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Sizes {
    elements: usize,
    padded_elements: usize,
    payload_bytes: usize,
}

impl ArrayShape {
    /// A static, row-major array.
    pub fn new(
        element_type: PrimitiveType,
        dimensions: impl AsRef<[usize]>,
    ) -> Result<Self, ShapeError> {
        let dimensions = dimensions.as_ref();
        if dimensions.len() > MAX_RANK {
            return Err(ShapeError::RankTooHigh);
        }
        Self {
            dimensions: SmallVec::from_slice(dimensions),
            layout: Layout::row_major(dimensions.len()),
            ..Self::scalar(element_type)
        }
        .measured()
    }

    /// A row-major array whose dimensions may be dynamic.
    pub fn from_dimensions(
        element_type: PrimitiveType,
        dimensions: impl IntoIterator<Item = Dimension>,
    ) -> Result<Self, ShapeError> {
        let mut array = Self::scalar(element_type);
        for (position, dimension) in dimensions.into_iter().enumerate() {
            if position == MAX_RANK {
                return Err(ShapeError::RankTooHigh);
            }
            array.dynamic |= u64::from(!matches!(dimension, Dimension::Static(_))) << position;
            array.unbounded |= u64::from(dimension == Dimension::Unbounded) << position;
            array.dimensions.push(match dimension {
                Dimension::Static(size) | Dimension::Bounded(size) => size,
                Dimension::Unbounded => 0,
            });
        }
        array.layout = Layout::row_major(array.rank());
        array.measured()
    }

    /// An array of rank 0.
    #[inline]
    pub fn scalar(element_type: PrimitiveType) -> Self {
        Self {
            element_type,
            sizes: Sizes {
                elements: 1,
                padded_elements: 1,
                payload_bytes: element_type.byte_width(),
            },
            dynamic: 0,
            unbounded: 0,
            dimensions: SmallVec::new(),
            layout: Layout::row_major(0),
        }
    }

    /// The same array in another layout.
    pub fn with_layout(&self, layout: Layout) -> Result<Self, ShapeError> {
        layout.validate(self.rank())?;
        Self { dimensions: self.dimensions.clone(), layout, ..*self }.measured()
    }

    /// The type of the elements.
    #[inline]
    pub fn element_type(&self) -> PrimitiveType {
        self.element_type
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.dimensions.len()
    }

    /// The size of each dimension: its bound if it is bounded, and 0 if it is unbounded.
    #[inline]
    pub fn dimensions(&self) -> &[usize] {
        &self.dimensions
    }

    /// Each dimension, with whether it is static, bounded or unbounded.
    pub fn dimension_kinds(&self) -> impl ExactSizeIterator<Item = Dimension> + Clone {
        self.dimensions.iter().enumerate().map(|(position, &size)| {
            if self.unbounded >> position & 1 != 0 {
                Dimension::Unbounded
            } else if self.is_dynamic_dimension(position) {
                Dimension::Bounded(size)
            } else {
                Dimension::Static(size)
            }
        })
    }

    /// Whether `dimension` exists and is bounded or unbounded.
    #[inline]
    pub fn is_dynamic_dimension(&self, dimension: usize) -> bool {
        dimension < MAX_RANK && self.dynamic >> dimension & 1 != 0
    }

    /// Whether every dimension is static.
    #[inline]
    pub fn is_static(&self) -> bool {
        self.dynamic == 0
    }

    /// Whether some dimension is unbounded.
    #[inline]
    pub fn is_unbounded(&self) -> bool {
        self.unbounded != 0
    }

    /// How the elements are arranged.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The number of elements, at the bounds.
    #[inline]
    pub fn element_count(&self) -> usize {
        self.sizes.elements
    }

    /// The number of element slots on a device, with the padding of all tiles and of `L(n)`.
    #[inline]
    pub fn padded_element_count(&self) -> usize {
        self.sizes.padded_elements
    }

    /// The bits that an element takes on a device: `E(n)`, or else the type's whole bytes.
    #[inline]
    pub fn device_element_bits(&self) -> u32 {
        self.layout.element_size_in_bits().unwrap_or(self.whole_byte_bits())
    }

    /// The bytes of a dense host array: whole bytes an element, whatever the layout's attributes.
    #[inline]
    pub fn host_byte_size(&self) -> usize {
        self.sizes.elements * self.element_type.byte_width()
    }

    /// The bytes of the elements on a device, with all padding and packing.
    #[inline]
    #[doc(alias = "ArraySize")]
    pub fn payload_byte_size(&self) -> usize {
        self.sizes.payload_bytes
    }

    /// The bytes to allocate on a device: the payload, then an `i32` a dimension if dynamic.
    #[inline]
    #[doc(alias = "GetByteSizeRequirement")]
    pub fn device_byte_size(&self) -> usize {
        self.sizes.payload_bytes + self.metadata_byte_size()
    }

    /// Whether both have the same type and dimensions, whatever their layouts, and whether or not
    /// a size is a bound.
    #[inline]
    pub fn is_compatible(&self, other: &Self) -> bool {
        self.element_type == other.element_type
            && self.unbounded == other.unbounded
            && self.rank() == other.rank()
            && self.dimensions.iter().zip(&other.dimensions).all(|(left, right)| left == right)
    }

    /// Refuses the forms that no device holds. [`Untransferable`] lists them.
    #[inline]
    pub fn check_transferable(&self) -> Result<(), ShapeError> {
        match self.untransferable() {
            None => Ok(()),
            Some(reason) => Err(ShapeError::Untransferable {
                index: ShapeIndex::root(),
                shape: self.clone().into(),
                reason,
            }),
        }
    }

    #[inline]
    pub(crate) fn untransferable(&self) -> Option<Untransferable> {
        if self.is_static() && self.layout.is_order_only() {
            return None;
        }
        let (element_type, bits) = (self.element_type, self.device_element_bits());
        if self.is_unbounded() {
            Some(Untransferable::Unbounded)
        } else if !self.is_static() && self.dimensions.iter().any(|&d| d > i32::MAX as usize) {
            Some(Untransferable::BoundTooLarge)
        } else if bits != self.whole_byte_bits() && Some(bits) != self.packed_bits() {
            Some(Untransferable::ElementSize { element_type, bits })
        } else if self.layout.metadata_prefix_bytes() != 0 {
            Some(Untransferable::MetadataPrefix)
        } else if !self.layout.split_configs().is_empty() {
            Some(Untransferable::Split)
        } else {
            None
        }
    }

    /// The same array with only its dimension order, and with `E(n)` if `packed_bits` is given.
    pub(crate) fn with_dense_layout(&self, packed_bits: Option<u32>) -> Self {
        let elements = self.element_count();
        let mut layout = self.layout.to_order_only();
        let mut payload_bytes = self.host_byte_size();
        if let Some(bits) = packed_bits {
            layout = layout.with_element_size_in_bits(bits);
            payload_bytes = elements.div_ceil(8 / bits as usize);
        }
        let sizes = Sizes { elements, padded_elements: elements, payload_bytes };
        Self { sizes, dimensions: self.dimensions.clone(), layout, ..*self }
    }

    /// Whether the layout is the one that devices use by default.
    pub(crate) fn has_default_device_layout(&self) -> bool {
        let layout = &self.layout;
        match self.packed_bits() {
            None => layout.is_order_only(),
            packed => {
                layout.element_size_in_bits() == packed
                    && layout.clone().with_element_size_in_bits(0).is_order_only()
            }
        }
    }

    /// The `n` of the `E(n)` that packs this element type, if any does.
    #[inline]
    pub(crate) fn packed_bits(&self) -> Option<u32> {
        self.element_type.is_packable().then_some(self.element_type.bit_width())
    }

    #[inline]
    fn whole_byte_bits(&self) -> u32 {
        self.element_type.bit_width().next_multiple_of(8)
    }

    #[inline]
    fn metadata_byte_size(&self) -> usize {
        if self.is_static() { 0 } else { size_of::<i32>() * self.rank() }
    }

    fn measured(mut self) -> Result<Self, ShapeError> {
        self.sizes =
            self.measure().ok_or_else(|| ShapeError::TooLarge { shape: self.to_string() })?;
        Ok(self)
    }

    fn measure(&self) -> Option<Sizes> {
        if self.dimensions.iter().any(|&size| size > MAX_SIZE) {
            return None;
        }
        if self.dimensions.contains(&0) {
            return Some(Sizes::default());
        }
        let elements = checked_product(&self.dimensions)?;
        let host_bytes = elements.checked_mul(self.element_type.byte_width())?;
        let (padded_elements, payload_bytes) = if self.layout.is_order_only() {
            (elements, host_bytes)
        } else {
            let padded = self.layout.padded_element_count(&self.dimensions)?;
            let bits = padded as u128 * u128::from(self.device_element_bits());
            (padded, usize::try_from(bits.div_ceil(8)).ok()?)
        };
        // The host form must leave room for the sizes too, so that changing form cannot fail.
        let largest = host_bytes.max(payload_bytes).checked_add(self.metadata_byte_size())?;
        (largest.max(padded_elements) <= MAX_SIZE).then_some(Sizes {
            elements,
            padded_elements,
            payload_bytes,
        })
    }
}

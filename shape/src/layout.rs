//! How an array's elements are arranged in memory.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::tiling::Tiling;
use crate::{MAX_SIZE, MAX_TILE_LEVELS, ShapeError, Tile};

/// How an array's elements are arranged in memory: a dimension order, and optional attributes.
///
/// A layout is checked when an array takes it, in
/// [`ArrayShape::with_layout`](crate::ArrayShape::with_layout). XLA's sparse attributes (`D`, `#`,
/// `*`, `P`) are valid on no dense array, so they have no place here.
///
/// ```
/// use bufferry_shape::{ArrayShape, Layout, PrimitiveType, Tile};
///
/// let layout = Layout::column_major(2).with_tiles([Tile::new([8, 128])]);
/// let array = ArrayShape::new(PrimitiveType::BF16, [100, 20])?.with_layout(layout)?;
/// assert_eq!(array.to_string(), "bf16[100,20]{0,1:T(8,128)}");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Layout {
    minor_to_major: SmallVec<[usize; 4]>,
    /// `None` exactly when every attribute has its default, so that derived equality is right.
    attributes: Option<Arc<Attributes>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Attributes {
    tiles: SmallVec<[Tile; 2]>,
    tail_padding_alignment: usize,
    element_size_in_bits: u32,
    memory_space: u32,
    split_configs: Vec<SplitConfig>,
    metadata_prefix_bytes: usize,
}

static DEFAULTS: Attributes = Attributes {
    tiles: SmallVec::new_const(),
    tail_padding_alignment: 1,
    element_size_in_bits: 0,
    memory_space: 0,
    split_configs: Vec::new(),
    metadata_prefix_bytes: 0,
};

/// `SC(d:i,..)`: where one dimension is cut, to spread an array over several memories.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SplitConfig {
    /// The dimension that is cut.
    pub dimension: usize,
    /// The positions of the cuts.
    pub split_indices: Vec<usize>,
}

impl Layout {
    /// The layout with this dimension order, fastest-varying dimension first.
    #[inline]
    pub fn new(minor_to_major: impl AsRef<[usize]>) -> Self {
        Self { minor_to_major: SmallVec::from_slice(minor_to_major.as_ref()), attributes: None }
    }

    /// The default layout, in which the last dimension varies fastest.
    #[inline]
    pub fn row_major(rank: usize) -> Self {
        Self { minor_to_major: (0..rank).rev().collect(), attributes: None }
    }

    /// The layout in which the first dimension varies fastest.
    pub fn column_major(rank: usize) -> Self {
        Self { minor_to_major: (0..rank).collect(), attributes: None }
    }

    /// Sets `T(..)(..)`: the tiles, applied first to last.
    #[must_use]
    pub fn with_tiles(self, tiles: impl IntoIterator<Item = Tile>) -> Self {
        self.edit(|attributes| attributes.tiles = tiles.into_iter().collect())
    }

    /// Sets `L(n)`: the element count after tiling is rounded up to a multiple of `elements`.
    #[must_use]
    pub fn with_tail_padding_alignment(self, elements: usize) -> Self {
        self.edit(|attributes| attributes.tail_padding_alignment = elements)
    }

    /// Sets `E(n)`: the bits that an element takes. As in XLA, 0 means the type's whole bytes.
    #[must_use]
    pub fn with_element_size_in_bits(self, bits: u32) -> Self {
        self.edit(|attributes| attributes.element_size_in_bits = bits)
    }

    /// Sets `S(n)`: the memory space. The default is 0.
    #[must_use]
    pub fn with_memory_space(self, space: u32) -> Self {
        self.edit(|attributes| attributes.memory_space = space)
    }

    /// Sets `SC(..)(..)`.
    #[must_use]
    pub fn with_split_configs(self, splits: impl IntoIterator<Item = SplitConfig>) -> Self {
        self.edit(|attributes| attributes.split_configs = splits.into_iter().collect())
    }

    /// Sets `M(n)`: the bytes of dynamic-size metadata in front of the data.
    #[must_use]
    #[doc(alias = "dynamic_shape_metadata_prefix_bytes")]
    pub fn with_metadata_prefix_bytes(self, bytes: usize) -> Self {
        self.edit(|attributes| attributes.metadata_prefix_bytes = bytes)
    }

    /// The dimension order alone, with every attribute at its default.
    #[must_use]
    pub fn to_order_only(&self) -> Self {
        Self::new(&self.minor_to_major)
    }

    /// The dimensions, fastest-varying first.
    #[inline]
    pub fn minor_to_major(&self) -> &[usize] {
        &self.minor_to_major
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.minor_to_major.len()
    }

    /// Whether every attribute has its default.
    #[inline]
    pub fn is_order_only(&self) -> bool {
        self.attributes.is_none()
    }

    /// Whether it [is only an order](Self::is_order_only) but for its memory space, so that elements lie as on the host.
    #[doc(hidden)]
    pub fn is_order_and_space_only(&self) -> bool {
        self.is_order_only() || self.clone().with_memory_space(0).is_order_only()
    }

    /// Whether the dimension order is the default one, whatever the attributes.
    #[inline]
    pub fn is_row_major(&self) -> bool {
        self.minor_to_major.iter().copied().eq((0..self.rank()).rev())
    }

    /// The tiles, applied first to last.
    #[inline]
    pub fn tiles(&self) -> &[Tile] {
        &self.attributes().tiles
    }

    /// The `n` of `L(n)`, in elements. The default is 1.
    #[inline]
    pub fn tail_padding_alignment(&self) -> usize {
        self.attributes().tail_padding_alignment
    }

    /// The `n` of `E(n)`, or `None` if an element takes its type's whole bytes.
    #[inline]
    pub fn element_size_in_bits(&self) -> Option<u32> {
        Some(self.attributes().element_size_in_bits).filter(|&bits| bits != 0)
    }

    /// The `n` of `S(n)`. The default is 0.
    #[inline]
    pub fn memory_space(&self) -> u32 {
        self.attributes().memory_space
    }

    /// The entries of `SC`.
    #[inline]
    pub fn split_configs(&self) -> &[SplitConfig] {
        &self.attributes().split_configs
    }

    /// The `n` of `M(n)`. The default is 0.
    #[inline]
    pub fn metadata_prefix_bytes(&self) -> usize {
        self.attributes().metadata_prefix_bytes
    }

    #[inline]
    fn attributes(&self) -> &Attributes {
        self.attributes.as_deref().unwrap_or(&DEFAULTS)
    }

    fn edit(mut self, change: impl FnOnce(&mut Attributes)) -> Self {
        let mut attributes = self.attributes.take().unwrap_or_else(|| Arc::new(DEFAULTS.clone()));
        change(Arc::make_mut(&mut attributes));
        self.attributes = (*attributes != DEFAULTS).then_some(attributes);
        self
    }

    /// Checks this layout for an array whose `rank` is within the limit.
    pub(crate) fn validate(&self, rank: usize) -> Result<(), ShapeError> {
        if self.rank() != rank {
            return Err(ShapeError::LayoutRank { rank, layout_rank: self.rank() });
        }
        let mut seen = 0u64;
        for &dimension in self.minor_to_major() {
            if dimension >= rank || seen & (1 << dimension) != 0 {
                return Err(ShapeError::NotAPermutation { layout: self.to_order_only() });
            }
            seen |= 1 << dimension;
        }
        self.attributes.as_ref().map_or(Ok(()), |attributes| attributes.validate(rank))
    }

    /// The slots that a non-empty array takes with all its padding. `None` on overflow.
    pub(crate) fn padded_element_count(&self, dimensions: &[usize]) -> Option<usize> {
        let tiled = if self.tiles().is_empty() {
            checked_product(dimensions)?
        } else {
            Tiling::new(dimensions, self)?.slots
        };
        tiled.checked_next_multiple_of(self.tail_padding_alignment())
    }
}

impl Attributes {
    fn validate(&self, rank: usize) -> Result<(), ShapeError> {
        if self.tiles.len() > MAX_TILE_LEVELS {
            return Err(ShapeError::TooManyTiles);
        }
        self.tiles.iter().try_for_each(Tile::validate)?;
        let check = |attribute, value, allowed: std::ops::Range<usize>| {
            if allowed.contains(&value) {
                Ok(())
            } else {
                Err(ShapeError::InvalidAttribute { attribute, value })
            }
        };
        check("L", self.tail_padding_alignment, 1..MAX_SIZE + 1)?;
        check("M", self.metadata_prefix_bytes, 0..MAX_SIZE + 1)?;
        for split in &self.split_configs {
            check("SC", split.dimension, 0..rank)?;
            split.split_indices.iter().try_for_each(|&cut| check("SC", cut, 0..MAX_SIZE + 1))?;
        }
        Ok(())
    }
}

#[inline]
pub(crate) fn checked_product(extents: &[usize]) -> Option<usize> {
    extents.iter().try_fold(1usize, |product, &extent| product.checked_mul(extent))
}

//! Tiles, and the padding that they add.

use smallvec::SmallVec;

use crate::{MAX_RANK, MAX_SIZE, ShapeError};

/// One entry of a [`Tile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TileDimension {
    /// The tile's extent in this dimension.
    Size(usize),
    /// `*`: this dimension is folded into the next more minor one before tiling.
    Combine,
}

impl From<usize> for TileDimension {
    fn from(size: usize) -> Self {
        Self::Size(size)
    }
}

/// One level of tiling, such as the `(8,128)` of `T(8,128)(2,1)`.
///
/// A tile of `k` entries covers the `k` most minor dimensions, major first. If there are fewer,
/// the missing major ones have extent 1. Each covered dimension splits into an outer and an inner
/// part, and all inner parts move to the minor end. The next tile applies to the result.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tile(SmallVec<[TileDimension; 2]>);

impl Tile {
    /// A tile of these extents or [`TileDimension`]s. It is checked when an array takes it.
    pub fn new<D: Into<TileDimension>>(dimensions: impl IntoIterator<Item = D>) -> Self {
        Self(dimensions.into_iter().map(Into::into).collect())
    }

    /// The entries, major first.
    #[inline]
    pub fn dimensions(&self) -> &[TileDimension] {
        &self.0
    }

    pub(crate) fn validate(&self) -> Result<(), ShapeError> {
        if self.0.len() > MAX_RANK {
            return Err(ShapeError::RankTooHigh);
        }
        let in_range = self.0.iter().all(|entry| match entry {
            TileDimension::Size(size) => (1..=MAX_SIZE).contains(size),
            TileDimension::Combine => true,
        });
        if in_range && matches!(self.0.last(), Some(TileDimension::Size(_))) {
            Ok(())
        } else {
            Err(ShapeError::InvalidTile { tile: self.clone() })
        }
    }
}

//! Where the elements of a host array lie in its slice.

use std::sync::OnceLock;

use bufferry_shape::ArrayShape;

use super::RelayoutError;
use crate::{LeafError, Strides};

/// A host array whose elements all lie in the first `len` bytes of a slice.
#[derive(Debug)]
pub(super) struct HostView {
    pub shape: ArrayShape,
    pub strides: Strides,
    len: usize,
    is_disjoint: OnceLock<bool>,
}

impl HostView {
    pub fn new(shape: &ArrayShape, strides: Option<&Strides>) -> Result<Self, RelayoutError> {
        let strides = strides.cloned().unwrap_or_else(|| Strides::dense(shape));
        let (given, rank) = (strides.byte_strides().len(), shape.rank());
        if given != rank {
            return Err(RelayoutError::StrideCount { strides: given, rank });
        }
        strides.check_bounds(shape, isize::MAX as usize).map_err(|cause| match cause {
            LeafError::IndexCount { .. } => RelayoutError::Indices(cause),
            _ => RelayoutError::StridesOutOfRange,
        })?;
        let len = if shape.element_count() > 0 { strides.reach(shape).1 as usize } else { 0 };
        Ok(Self { shape: shape.clone(), strides, len, is_disjoint: OnceLock::new() })
    }

    pub fn check_source(&self, slice_len: usize) -> Result<(), RelayoutError> {
        if slice_len < self.len {
            return Err(RelayoutError::HostTooShort { needed: self.len, actual: slice_len });
        }
        Ok(())
    }

    /// Looks for overlap only now, when a slice that exists bounds what the search can cost.
    pub fn check_destination(&self, slice_len: usize) -> Result<(), RelayoutError> {
        self.check_source(slice_len)?;
        if !self.is_disjoint.get_or_init(|| self.strides.check_disjoint(&self.shape).is_ok()) {
            return Err(RelayoutError::OverlappingDestination);
        }
        Ok(())
    }
}

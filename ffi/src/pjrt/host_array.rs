//! Host memory that a caller lends by its address, as a literal.

use std::ptr::NonNull;

use bufferry::{ArrayShape, Leaf, LeafMut, Literal, LiteralMut, PrimitiveType, Shape, Strides};

use super::shape::{Arrangement, edit_layout};
use super::sys::Buffer_MemoryLayout;
use crate::xla_abi::{Code, Given, Ref, Result, Status};

/// An upload this small is staged before the call returns, which costs no more than handing it to a thread.
const STAGED_AT_ONCE: usize = 256 << 10;

/// Where the elements of a host array lie, as seen from the one whose indices are all 0.
pub(super) struct HostArray {
    shape: Shape,
    strides: Option<Strides>,
    /// From the lowest byte of any element to the highest.
    pub len: usize,
}

impl HostArray {
    /// Dense, in the shape's dimension order.
    pub fn dense(shape: &Shape) -> Self {
        let len = shape.as_array().map_or(0, ArrayShape::host_byte_size);
        Self { shape: shape.to_host_shape(), strides: None, len }
    }

    pub fn bytes(len: usize) -> Result<Self> {
        Ok(Self::dense(&Shape::array(PrimitiveType::U8, [len])?))
    }

    /// No strides mean a dense array.
    pub fn strided(shape: &Shape, byte_strides: &[i64]) -> Result<Self> {
        let dense = Self::dense(shape);
        let Some(array) = shape.as_array().filter(|_| !byte_strides.is_empty()) else {
            return Ok(dense);
        };
        let given = byte_strides.iter().map(|&stride| stride as isize);
        // JAX gives strides with every array, and most are these.
        if given.clone().eq(Strides::dense(array).byte_strides().iter().copied()) {
            return Ok(dense);
        }
        let (strides, len) = Strides::enclosing(array, Vec::from_iter(given))?;
        Ok(Self { strides: Some(strides), len, ..dense })
    }

    /// No layout means the shape's dimension order.
    pub fn laid_out(shape: &Shape, layout: Given<Ref<Buffer_MemoryLayout>>) -> Result<Self> {
        match layout.optional().map(Arrangement::of).transpose()? {
            None => Ok(Self::dense(shape)),
            Some(Arrangement::Strided(byte_strides)) => Self::strided(shape, byte_strides),
            Some(Arrangement::Tiled(layout)) if layout.is_order_only() => {
                Ok(Self::dense(&edit_layout(shape, |_| layout)?))
            }
            Some(Arrangement::Tiled(layout)) => Err(Status::new(
                Code::UNIMPLEMENTED,
                format!(
                    "a host layout cannot have tiles, as {layout} does; copy the raw bytes instead"
                ),
            )),
        }
    }

    /// Whether an upload does better to stage it at once than to keep it until later.
    pub fn is_small(&self) -> bool {
        self.shape.as_array().is_none_or(|array| array.host_byte_size() <= STAGED_AT_ONCE)
    }

    /// No slice, since the gaps between the elements stay the caller's.
    fn memory(&self, first: *mut u8) -> Result<NonNull<[u8]>> {
        if self.len == 0 {
            return Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
        }
        let before = self.strides.as_ref().map_or(0, Strides::origin);
        let fits = first.addr() > before && first.addr().checked_add(self.len - before).is_some();
        let lowest =
            NonNull::new(first.wrapping_sub(before)).filter(|_| fits).ok_or_else(|| {
                Status::invalid(format!("there can be no host array {} at {first:p}", self.shape))
            })?;
        Ok(NonNull::slice_from_raw_parts(lowest, self.len))
    }

    /// # Safety
    /// The array is at `first`, and stays there unchanged for `'a`. The result is only transferred.
    pub unsafe fn borrow<'a>(self, first: *const u8) -> Result<Literal<'a>> {
        // SAFETY: the caller's promise.
        let mut leaf = unsafe { Leaf::from_raw(self.memory(first.cast_mut())?) };
        if let Some(strides) = self.strides {
            leaf = leaf.with_strides(strides);
        }
        Ok(Literal::from_leaves(&self.shape, [leaf])?)
    }

    /// # Safety
    /// The array is at `first`, and its elements are ours alone for `'a`. The result is only transferred.
    pub unsafe fn borrow_mut<'a>(self, first: *mut u8) -> Result<LiteralMut<'a>> {
        // SAFETY: the caller's promise.
        let mut leaf = unsafe { LeafMut::from_raw(self.memory(first)?) };
        if let Some(strides) = self.strides {
            leaf = leaf.with_strides(strides);
        }
        Ok(LiteralMut::from_leaves(&self.shape, [leaf])?)
    }
}

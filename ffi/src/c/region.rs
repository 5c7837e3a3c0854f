//! Regions of an array, which parts of buffers and literals both take.

use std::fmt::Display;
use std::mem;

use bufferry::{ArrayShape, MAX_RANK, Region};

use super::BufferryShape;
use super::arguments::{array, null, unknown};
use super::error::{Failure, Result};
use super::versioned::Versioned;

/// What a region is, and so which of its fields are set. The first three choose elements of any static array. The
/// others give bytes another meaning, so the array must be one run of bytes.
pub type BufferryRegionKind = i64;
/// The indices from `start` up to `end` of one `axis`.
pub const BUFFERRY_REGION_SLICE: BufferryRegionKind = 1;
/// On each of `count` axes, `sizes` elements from `starts` on, `steps` apart. Null `steps` are all 1.
pub const BUFFERRY_REGION_WINDOW: BufferryRegionKind = 2;
/// `count` `indices` of one `axis`, in their order. Only a source may repeat one.
pub const BUFFERRY_REGION_INDICES: BufferryRegionKind = 3;
/// An array of any `shape` and layout at a byte `offset`. It must be aligned for its elements.
pub const BUFFERRY_REGION_AT: BufferryRegionKind = 4;
/// An array of this `shape` to read, with its first element at a byte `offset` and any `byte_strides`.
pub const BUFFERRY_REGION_STRIDED: BufferryRegionKind = 5;
/// The elements of a row-major array, with `count` other `sizes`.
pub const BUFFERRY_REGION_RESHAPE: BufferryRegionKind = 6;
/// All of the bytes, as an array of any `shape` that has as many.
pub const BUFFERRY_REGION_BITCAST: BufferryRegionKind = 7;

/// A part of an array, which is an array itself. Fields that its kind does not name stay zero. A call reads it, and
/// all that it points to, before it returns.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferryRegion {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// What it is.
    pub kind: BufferryRegionKind,
    /// The axis of a slice or of indices.
    pub axis: usize,
    /// A slice's first index.
    pub start: usize,
    /// The index after a slice's last.
    pub end: usize,
    /// The length of `indices`, `starts`, `sizes` and `steps`.
    pub count: usize,
    /// The indices to take.
    pub indices: *const usize,
    /// A window's first index on each axis.
    pub starts: *const usize,
    /// The dimensions of a window or of a reshape.
    pub sizes: *const usize,
    /// The distance between a window's indices on each axis.
    pub steps: *const usize,
    /// In bytes, from the array's start.
    pub offset: usize,
    /// What the bytes hold.
    pub shape: *const BufferryShape,
    /// One for each dimension of `shape`. They may be negative or zero, and need no alignment.
    pub byte_strides: *const isize,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryRegion {}

impl BufferryRegion {
    /// The `regions` of the argument `owner`.
    ///
    /// # Safety
    /// There are `count` of them, which follow the header's rules.
    #[inline]
    pub(super) unsafe fn list(
        mut next: *const Self,
        count: usize,
        owner: &str,
    ) -> Result<Vec<Region>> {
        let regions = (0..count).map(|position| {
            let name = format_args!("{owner}.regions[{position}]");
            // SAFETY: the caller's promise, and each starts where the one before says that it ends.
            unsafe {
                let given = Self::read(next, name)?;
                next = next.wrapping_byte_add(given.struct_size);
                given.to_region(name)
            }
        });
        regions.collect()
    }

    /// # Safety
    /// The fields that its kind names follow the header's rules.
    unsafe fn to_region(self, name: impl Display) -> Result<Region> {
        let Self { struct_size, kind, axis, start, end, count, offset, shape, .. } = self;
        let Self { indices, starts, sizes, steps, byte_strides, .. } = self;
        // SAFETY: zeros are a value.
        let blank = Self { struct_size, kind, ..unsafe { mem::zeroed() } };
        // SAFETY: the caller's promise.
        let list = |start, field| unsafe { array(start, count, format_args!("{name}.{field}")) };
        let held = || {
            // SAFETY: the caller's promise.
            let held = unsafe { shape.as_ref() }.map(|shape| &shape.0);
            held.ok_or_else(|| null(format_args!("{name}.shape")))
        };
        let (region, named) = match kind {
            BUFFERRY_REGION_SLICE => {
                (Region::slice(axis, start..end), Self { axis, start, end, ..blank })
            }
            BUFFERRY_REGION_WINDOW => {
                let (from, lengths) = (list(starts, "starts")?, list(sizes, "sizes")?);
                if count > MAX_RANK {
                    return Err(unknown(&format!("{name}.count"), count, "rank of an array"));
                }
                let by =
                    if steps.is_null() { &[1; MAX_RANK][..count] } else { list(steps, "steps")? };
                (Region::window(from, lengths, by), Self { count, starts, sizes, steps, ..blank })
            }
            BUFFERRY_REGION_INDICES => {
                let region = Region::indices(axis, list(indices, "indices")?);
                (region, Self { axis, count, indices, ..blank })
            }
            BUFFERRY_REGION_AT => (Region::at(offset, held()?), Self { offset, shape, ..blank }),
            BUFFERRY_REGION_STRIDED => {
                let rank = held()?.as_array().map_or(0, ArrayShape::rank);
                // SAFETY: the header asks for one stride for each dimension.
                let by = unsafe { array(byte_strides, rank, format_args!("{name}.byte_strides")) }?;
                (
                    Region::strided(offset, held()?, by),
                    Self { offset, shape, byte_strides, ..blank },
                )
            }
            BUFFERRY_REGION_RESHAPE => {
                (Region::reshape(list(sizes, "sizes")?), Self { count, sizes, ..blank })
            }
            BUFFERRY_REGION_BITCAST => (Region::bitcast(held()?), Self { shape, ..blank }),
            _ => return Err(unknown(&format!("{name}.kind"), kind, "BufferryRegionKind")),
        };
        if named != self {
            return Err(Failure::invalid(format_args!(
                "`{name}` is {region}, but also sets a field of another kind of region"
            )));
        }
        Ok(region)
    }
}

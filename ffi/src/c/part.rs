//! Parts of buffers, as the views that transfers and launches take.

use std::fmt;
use std::ops::Range;

use bufferry::{BufferView, BufferViewMut, Destination, PrimitiveType, Region, ShapeIndex};

use super::arguments::{array, required};
use super::element::{cast_type, refuse_cast};
use super::error::Result;
use super::versioned::Versioned;
use super::{BufferryBuffer, BufferryRegion};

/// A subtree of a buffer, or a region of one leaf. A null part is the whole buffer.
///
/// Work on a part waits only for work on the same bytes, and a failed write spoils only those, until they are
/// overwritten. Before less than a leaf is written, all of it must have been, as by `bufferry_buffer_allocate_zeroed`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryPart {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The tuple positions that lead to the subtree.
    pub index: *const usize,
    /// How many there are.
    pub depth: usize,
    /// Null, or a start and an end among an array's bytes on the device. The part is then a `u8` array.
    pub byte_range: *const usize,
    /// The first is a region of what the fields above name, and each other one of the region before it.
    pub regions: *const BufferryRegion,
    /// How many there are.
    pub region_count: usize,
    /// Zero, or in the source of a download or a copy, a `BufferryType` to cast to, as in `BufferryLiteral`.
    pub cast: i64,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryPart {}

/// A [`BufferryPart`] as it has been read.
pub(super) struct Part<'a> {
    index: &'a [usize],
    bytes: Option<Range<usize>>,
    regions: Vec<Region>,
    pub cast: Option<PrimitiveType>,
}

impl Part<'_> {
    /// The source of a download or a copy, which may ask for a cast.
    ///
    /// # Safety
    /// `part` follows the header's rules, and outlasts the result.
    #[inline]
    pub unsafe fn with_cast(part: *const BufferryPart, name: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let BufferryPart { index, depth, byte_range, regions, region_count, cast, .. } =
                Versioned::read_or_default(part, name)?;
            let ends = (!byte_range.is_null())
                .then(|| array(byte_range, 2, format_args!("{name}.byte_range")));
            Ok(Self {
                index: array(index, depth, format_args!("{name}.index"))?,
                bytes: ends.transpose()?.map(|ends| ends[0]..ends[1]),
                regions: BufferryRegion::list(regions, region_count, name)?,
                cast: cast_type(cast, name)?,
            })
        }
    }

    /// Any other part.
    ///
    /// # Safety
    /// As above.
    pub unsafe fn new(part: *const BufferryPart, name: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        let part = unsafe { Self::with_cast(part, name) }?;
        refuse_cast(part.cast, name).map(|()| part)
    }

    #[inline]
    pub fn of<'b>(&self, buffer: Option<&'b BufferryBuffer>) -> Result<BufferView<'b>> {
        let mut view = required(buffer, "buffer")?.0.as_view();
        if !self.index.is_empty() {
            view = view.view(self.index)?;
        }
        let view =
            self.bytes.clone().into_iter().try_fold(view, |view, range| view.bytes(range))?;
        Ok(self.regions.iter().try_fold(view, |view, region| view.region(region))?)
    }

    pub fn of_mut<'b>(&self, whole: BufferViewMut<'b>) -> Result<BufferViewMut<'b>> {
        let view = whole.view_mut(self.index)?;
        let view = self.bytes.clone().into_iter().try_fold(view, BufferViewMut::bytes)?;
        Ok(self.regions.iter().try_fold(view, BufferViewMut::region)?)
    }

    /// The destination of a download of this part, with the cast that it asks for.
    pub fn add_cast<'d, T>(&self, to: Destination<'d, T>) -> Destination<'d, T> {
        self.cast.into_iter().fold(to, Destination::cast)
    }
}

impl fmt::Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.regions.iter().rev().try_for_each(|region| write!(f, "{region} of "))?;
        self.bytes.iter().try_for_each(|bytes| write!(f, "the bytes {bytes:?} of "))?;
        match self.index {
            [] => f.write_str("the buffer"),
            index => write!(f, "the subtree {}", ShapeIndex::from(index)),
        }
    }
}

/// # Safety
/// `part` follows the header's rules.
#[inline]
pub(super) unsafe fn view(
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
) -> Result<BufferView<'_>> {
    if part.is_null() {
        return Ok(required(buffer, "buffer")?.0.as_view());
    }
    // SAFETY: the caller's promise.
    unsafe { Part::new(part, "part") }?.of(buffer)
}

/// No lock is held while the view lasts, so a call that blocks holds up no other part.
///
/// # Safety
/// Both follow the header's rules, and the call has exclusive use of the part for `'a`.
#[inline]
pub(super) unsafe fn view_mut<'a>(
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
) -> Result<BufferViewMut<'a>> {
    // SAFETY: the caller's promise. Only a call that has the whole buffer makes a `&mut` of it.
    unsafe {
        if part.is_null() {
            return Ok((&mut required(buffer.as_mut(), "buffer")?.0).into());
        }
        let whole = BufferViewMut::shared(&required(buffer.as_ref(), "buffer")?.0);
        Part::new(part, "part")?.of_mut(whole)
    }
}

//! The checked, safe face of the engine.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;

use bufferry_shape::tiling::Tiling;
use bufferry_shape::{ArrayShape, PrimitiveType};

use super::grid::Grid;
use super::host::HostView;
use super::kernels::LINE;
use super::pass::{Direction, Pass};
use super::runner::Runner;
use super::tuning::Tuning;
use super::{RelayoutError, Workers};
use crate::float::Format;
use crate::narrow::Allowed;
use crate::{Leaf, Strides};

/// Whether encoding refuses a sub-byte element that does not fit its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Values {
    Checked,
    /// For a copy that cuts nothing off, or an array in which only some elements count.
    Unchecked,
}

/// Whether [`Plan::casting`] casts to and from this type: `f32`, `f16`, `bf16`, `f8e4m3fn` or `f8e5m2`.
pub fn is_castable(element_type: PrimitiveType) -> bool {
    Format::of(element_type).is_some()
}

/// How to convert between one host array and the payload of one device array.
///
/// On the host each element takes whole bytes, and is placed by a dimension order or by
/// [`Strides`]. The device's layout may also have tiles, `E(n)` and `L(n)`. A dynamic array is
/// treated at its bounds, and its sizes are no part of the payload.
#[derive(Debug)]
#[doc(alias = "TransposePlan")]
pub struct Plan {
    pub(super) host: HostView,
    pub(super) tiling: Tiling,
    /// `None` if the layout can only be walked slot by slot.
    pub(super) grid: Option<Grid>,
    /// The bytes of an element on the host.
    pub(super) width: usize,
    /// The bytes of a *unit* of the payload: an element, or a byte if elements are packed.
    pub(super) unit: usize,
    /// The formats on the host and on the device, if they differ.
    pub(super) cast: Option<[Format; 2]>,
    /// Elements in a device byte if they are packed, and otherwise 1.
    pub(super) per_byte: usize,
    /// `None` if any byte is an element.
    pub(super) allowed: Option<Allowed>,
    /// How many leading slots are known to be adjacent on the host too.
    pub(super) dense_slots: usize,
    device_len: usize,
    tuning: Tuning,
}

impl Plan {
    /// Plans for two arrays of the same type and dimensions.
    ///
    /// `host` must have no layout attributes. `strides`, if given, replace its dimension order.
    pub fn new(
        host: &ArrayShape,
        strides: Option<&Strides>,
        device: &ArrayShape,
    ) -> Result<Self, RelayoutError> {
        Self::check_compatible(host, device)?;
        Self::casting(host, strides, device)
    }

    pub(super) fn check_compatible(
        host: &ArrayShape,
        device: &ArrayShape,
    ) -> Result<(), RelayoutError> {
        if host.is_compatible(device) {
            return Ok(());
        }
        Err(RelayoutError::Incompatible {
            host: host.clone().into(),
            device: device.clone().into(),
        })
    }

    /// Like [`new`](Self::new), for arrays that may differ in two more ways.
    ///
    /// - Their element types may differ if both are [castable](is_castable). Encoding and decoding then round
    ///   to the nearest value, and to the even one in a tie, bit for bit as NumPy and ml_dtypes do.
    /// - A dimension may be smaller on the host. The slots past it are padding.
    ///
    /// ```
    /// use bufferry_literal::relayout::{Plan, Workers};
    ///
    /// let plan = Plan::casting(&"f32[1]".parse()?, None, &"bf16[2]".parse()?)?;
    /// let mut device = [9; 4];
    /// plan.encode(&1f32.to_le_bytes(), 0..4, &mut device, &Workers::serial())?;
    /// assert_eq!(device, [0x80, 0x3F, 0, 0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn casting(
        host: &ArrayShape,
        strides: Option<&Strides>,
        device: &ArrayShape,
    ) -> Result<Self, RelayoutError> {
        device.check_transferable().map_err(|error| RelayoutError::Shape(error.into()))?;
        let types = [host.element_type(), device.element_type()];
        let cast = match types.map(Format::of) {
            _ if types[0] == types[1] => None,
            [Some(host), Some(device)] => Some([host, device]),
            _ => return Err(RelayoutError::NoCast { host: types[0], device: types[1] }),
        };
        let fits =
            host.dimensions().iter().zip(device.dimensions()).all(|(size, room)| size <= room);
        if !fits || host.rank() != device.rank() || host.is_unbounded() {
            let (host, device) = (host.clone().into(), device.clone().into());
            return Err(RelayoutError::DoesNotFit { host, device });
        }
        if !host.layout().is_order_only() {
            return Err(RelayoutError::HostLayout { host: host.clone().into() });
        }
        let host = HostView::new(host, strides)?;
        let [width, unit] = types.map(PrimitiveType::byte_width);
        let is_empty = device.element_count() == 0;
        let tiling = if is_empty {
            Tiling::default()
        } else {
            Tiling::new(device.dimensions(), device.layout())
                .expect("the shape has counted its slots")
        };
        let grid = if is_empty { None } else { Grid::new(&tiling, &host) };
        Ok(Self {
            width,
            unit,
            cast,
            per_byte: (8 / device.device_element_bits() as usize).max(1),
            allowed: Allowed::bytes(device.element_type()),
            dense_slots: grid.as_ref().and_then(|grid| grid.dense_prefix(width)).unwrap_or(0),
            device_len: device.payload_byte_size(),
            tuning: Tuning::native(),
            host,
            tiling,
            grid,
        })
    }

    #[cfg(test)]
    pub(super) fn with_tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }

    /// Whether the payload is just the first [`device_len`](Self::device_len) bytes of the host
    /// slice, so that a plain copy or a DMA can stand in for this plan.
    #[inline]
    pub fn is_copy(&self) -> bool {
        self.device_len == 0
            || (self.per_byte == 1
                && self.cast.is_none()
                && self.host.strides.origin() == 0
                && self.dense_slots * self.width == self.device_len)
    }

    /// The bytes of the device payload, with all padding.
    #[inline]
    pub fn device_len(&self) -> usize {
        self.device_len
    }

    /// The length of a prefix of the payload that holds every element below the dynamic `sizes`.
    ///
    /// A size that is missing or beyond the host's dimension counts as that dimension.
    pub fn device_len_within(&self, sizes: &[usize]) -> usize {
        if self.host.shape.element_count() == 0 || sizes.contains(&0) {
            return 0;
        }
        let bounds = self.host.shape.dimensions().iter().enumerate();
        let last =
            bounds.map(|(i, &bound)| sizes.get(i).map_or(bound, |&size| size.min(bound)) - 1);
        (self.tiling.slot_bound(last) + 1).div_ceil(self.per_byte) * self.unit
    }

    /// Where the element at `index` lies on the device, counted in elements and padding slots.
    ///
    /// Returns `None` if the array has no such element.
    #[doc(alias = "LinearIndexForNestedTiling")]
    pub fn element_offset(&self, index: &[usize]) -> Option<usize> {
        let dimensions = self.host.shape.dimensions();
        let exists = index.len() == dimensions.len()
            && index.iter().zip(dimensions).all(|(i, extent)| i < extent);
        exists.then(|| self.tiling.slot_of(index.iter().copied()))
    }

    /// Where best to end a chunk of at most `max_len` device bytes that starts at `start`.
    ///
    /// Chunks that end here are whole rows or tiles where those fit. The result is past `start`
    /// unless that is the end of the payload, or `max_len` is less than an element.
    pub fn chunk_end(&self, start: usize, max_len: usize) -> usize {
        let limit = start.saturating_add(max_len);
        if limit >= self.device_len {
            return self.device_len;
        }
        let slot = limit / self.unit * self.per_byte;
        let axes = self.grid.iter().flat_map(|grid| &grid.axes);
        let cuts = axes.filter(|_| slot < self.tiling.slots).flat_map(|axis| {
            // Cutting the host's dense dimension within a line would load that line twice.
            let together = if axis.host == self.width as isize { LINE / self.width } else { 1 };
            let index = slot / axis.slots % axis.extent;
            let index_start = slot - slot % axis.slots;
            [index_start - index % together * axis.slots, index_start]
        });
        let mut ends = cuts.map(|slot| slot / self.per_byte * self.unit);
        let well_filled = |&end: &usize| end > start + max_len / 2;
        ends.find(well_filled).unwrap_or((limit - limit % self.unit).max(start))
    }

    /// The length from which chunks cost about as much for each byte as the whole array.
    ///
    /// A shorter chunk of a transposed array has only a few elements from each row of the host, and
    /// memory is slow in such short runs.
    #[doc(hidden)]
    pub fn efficient_chunk_len(&self) -> usize {
        const HOST_RUN: usize = 4 * LINE;
        let slots =
            self.grid.as_ref().map_or(1, |grid| grid.slots_for_host_runs(self.width, HOST_RUN));
        slots.div_ceil(self.per_byte) * self.unit
    }

    /// Writes the device bytes in `range` to `out`. Padding and unused packed bits become zeros.
    ///
    /// `range` may be any whole elements of the payload, or any bytes if they are packed. `out` is
    /// as long as `range`, and `host` holds the whole array. Neither needs any alignment.
    ///
    /// A sub-byte element is refused unless the rest of its byte is zeros, or copies of an integer's sign.
    pub fn encode(
        &self,
        host: &[u8],
        range: Range<usize>,
        out: &mut [u8],
        workers: &Workers,
    ) -> Result<(), RelayoutError> {
        // SAFETY: the slice is borrowed.
        unsafe { self.encode_raw(host, range, out, Values::Checked, workers) }
    }

    /// Like [`encode`](Self::encode), but others may write the gaps between the elements meanwhile.
    ///
    /// # Safety
    ///
    /// `host` lies in one allocation. The elements are initialised, and nothing writes them.
    #[doc(hidden)]
    pub unsafe fn encode_raw(
        &self,
        host: *const [u8],
        range: Range<usize>,
        out: &mut [u8],
        values: Values,
        workers: &Workers,
    ) -> Result<(), RelayoutError> {
        self.check_chunk(&range, out.len())?;
        self.host.check_source(host.len())?;
        let (host, has_cut) = (host.cast_mut(), AtomicBool::new(false));
        let pass = self.pass(Direction::Encode, host.cast(), out.as_mut_ptr(), &has_cut, workers);
        // SAFETY: both sides are checked, and encoding writes only to `out`.
        unsafe { pass.run(range) };

        let allowed = self.allowed.filter(|_| values == Values::Checked);
        let Some((allowed, host)) = allowed.zip(NonNull::new(host)) else { return Ok(()) };
        let all_fit = if self.per_byte == 1 { allowed.holds(out) } else { !has_cut.into_inner() };
        if all_fit {
            return Ok(());
        }
        // SAFETY: the caller's promise, and the check reads only elements.
        let leaf = unsafe { Leaf::from_raw(host) }.with_strides(self.host.strides.clone());
        allowed.check(&self.host.shape, &leaf).map_err(RelayoutError::Value)
    }

    /// Writes the elements of `input`, the device bytes in `range`, to their places in `host`.
    ///
    /// Nothing else in `host` is touched, and the high bits of unpacked elements are zero. The
    /// arguments are as for [`encode`](Self::encode), but strides that overlap are refused.
    pub fn decode(
        &self,
        range: Range<usize>,
        input: &[u8],
        host: &mut [u8],
        workers: &Workers,
    ) -> Result<(), RelayoutError> {
        // SAFETY: the slice is ours alone.
        unsafe { self.decode_raw(range, input, host, workers) }
    }

    /// Like [`decode`](Self::decode), but others may use the gaps and the elements of other ranges meanwhile.
    ///
    /// # Safety
    ///
    /// `host` lies in one allocation. The places of the elements in `range` are writable, and nothing else uses them.
    #[doc(hidden)]
    pub unsafe fn decode_raw(
        &self,
        range: Range<usize>,
        input: &[u8],
        host: *mut [u8],
        workers: &Workers,
    ) -> Result<(), RelayoutError> {
        self.check_chunk(&range, input.len())?;
        self.host.check_destination(host.len())?;
        let (host, input) = (host.cast::<u8>(), input.as_ptr().cast_mut());
        // SAFETY: both sides are checked, and decoding writes only disjoint elements of `host`.
        unsafe {
            self.pass(Direction::Decode, host, input, &AtomicBool::new(false), workers).run(range)
        };
        Ok(())
    }

    fn check_chunk(&self, range: &Range<usize>, chunk: usize) -> Result<(), RelayoutError> {
        let (width, len) = (self.unit, self.device_len);
        let is_cut = |at: usize| at <= len && at.is_multiple_of(width);
        if range.start > range.end || !is_cut(range.start) || !is_cut(range.end) {
            Err(RelayoutError::Range { range: range.clone(), width, len })
        } else if chunk != range.len() {
            Err(RelayoutError::ChunkLength { expected: range.len(), actual: chunk })
        } else {
            Ok(())
        }
    }

    fn pass<'a>(
        &'a self,
        direction: Direction,
        host: *mut u8,
        device: *mut u8,
        has_cut: &'a AtomicBool,
        workers: &'a Workers,
    ) -> Pass<'a> {
        // The whole array decides: a chunk of a large one will not be read before it is evicted.
        let unpacked_len = (self.device_len / self.unit).saturating_mul(self.per_byte * self.width);
        let bypass = unpacked_len.max(self.device_len) >= self.tuning.bypass_from;
        let runner = Runner { tuning: &self.tuning, workers, bypass };
        Pass {
            plan: self,
            direction,
            host: host.wrapping_add(self.host.strides.origin()),
            device,
            has_cut,
            runner,
        }
    }
}

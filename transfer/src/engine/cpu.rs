//! The CPU's part of a transfer: one pass between host memory and either a staging slot or the buffer itself.

use std::ops::Range;
use std::sync::OnceLock;
use std::{ptr, slice};

use bufferry_backend::Address;
use bufferry_literal::LiteralError;
use bufferry_literal::relayout::{self, RelayoutError, Workers};
use bufferry_shape::Shape;
use smallvec::SmallVec;

use crate::buffer::Runs;
use crate::error::leaf_index;
use crate::plan::{Batch, Direction, HostForm, Segment};
use crate::{Error, Result};

/// A part this long is shared among the workers by itself. Shorter ones are shared out whole.
const SHARE_FROM: usize = 2 << 20;
/// What one worker takes of the shorter parts at a time.
const SHARE_STEP: usize = 256 << 10;

static SERIAL: Workers = Workers::serial();

/// A range of a segment, and where the CPU finds those bytes in the device's form.
struct Part<'a> {
    segment: &'a Segment,
    range: Range<usize>,
    /// `None` if they are scattered in the buffer itself.
    bytes: Option<Address>,
}

impl<'a> Part<'a> {
    #[inline]
    fn in_place(segment: &'a Segment) -> Self {
        Self::in_buffer(segment, 0..segment.len)
    }

    #[inline]
    fn in_buffer(segment: &'a Segment, range: Range<usize>) -> Self {
        let bytes = segment.scatter().is_none().then(|| segment.device.offset(range.start));
        Self { segment, range, bytes }
    }

    /// The same bytes, for a `range` within its own.
    fn narrowed(&self, range: Range<usize>) -> Self {
        let bytes = self.bytes.map(|bytes| bytes.offset(range.start - self.range.start));
        Self { segment: self.segment, range, bytes }
    }

    fn runs(&self) -> Runs<'a> {
        let scattered = || self.segment.device_runs(self.range.clone());
        self.bytes.map_or_else(scattered, |bytes| Runs::one(bytes, self.range.len()))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Cpu<'a> {
    direction: Direction,
    workers: &'a Workers,
    tree: &'a Shape,
    /// The CPU will not read the destination soon.
    cold: bool,
}

impl<'a> Cpu<'a> {
    #[inline]
    pub fn new(direction: Direction, workers: &'a Workers, tree: &'a Shape, cold: bool) -> Self {
        Self { direction, workers, tree, cold }
    }

    /// The same, with no help from other threads.
    #[inline]
    pub fn alone(direction: Direction, tree: &'a Shape, cold: bool) -> Self {
        Self::new(direction, &SERIAL, tree, cold)
    }

    /// Runs whole segments straight between the two sides.
    ///
    /// # Safety
    /// Both sides of each segment are alive, free of conflicting use, and within the CPU's reach.
    #[inline]
    pub unsafe fn in_place(self, segments: &[Segment], bytes: usize) -> Result<()> {
        if bytes < SHARE_FROM || segments.len() == 1 || self.workers.threads() == 1 {
            // SAFETY: the caller's promise.
            let run = |segment| unsafe { self.run(Part::in_place(segment), self.workers) };
            return segments.iter().try_for_each(run);
        }
        // SAFETY: the caller's promise.
        unsafe { self.share_out(segments) }
    }

    /// Runs part of one segment straight between the two sides.
    ///
    /// # Safety
    /// As [`in_place`](Self::in_place).
    pub unsafe fn part_in_place(self, segment: &Segment, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run(Part::in_buffer(segment, range), self.workers) }
    }

    /// Fills or drains the slot of a batch that was cut from `segments`.
    ///
    /// # Safety
    /// The slot is the caller's, and the batch's part of the host side is alive and free of conflicting use.
    #[inline]
    pub unsafe fn through_slot(
        self,
        batch: &Batch,
        segments: &[Segment],
        slot: Address,
    ) -> Result<()> {
        for run in &batch.runs {
            let mut end = run.host(slot);
            for part in run.parts(segments) {
                let bytes = slot.offset(part.offset);
                if bytes != end && self.direction == Direction::ToDevice {
                    // SAFETY: the padding lies in the slot.
                    unsafe { end.as_ptr().write_bytes(0, (bytes.0 - end.0) as usize) };
                }
                end = bytes.offset(part.range.len());
                let part = Part {
                    segment: &segments[part.segment],
                    range: part.range,
                    bytes: Some(bytes),
                };
                // SAFETY: the part lies in the slot, and the caller vouches for the rest.
                unsafe { self.run(part, self.workers) }?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As [`in_place`](Self::in_place).
    unsafe fn share_out(self, segments: &[Segment]) -> Result<()> {
        let (mut shares, mut start, mut weight) = (Vec::new(), 0, 0);
        for (position, segment) in segments.iter().enumerate() {
            if segment.len >= SHARE_FROM {
                // SAFETY: the caller's promise.
                unsafe { self.run(Part::in_place(segment), self.workers) }?;
            } else {
                weight += segment.len;
            }
            if weight >= SHARE_STEP || position + 1 == segments.len() {
                shares.push(&segments[start..=position]);
                (start, weight) = (position + 1, 0);
            }
        }
        let failure = OnceLock::new();
        self.workers.for_each(shares.len(), &|share| {
            let mut short = shares[share].iter().filter(|segment| segment.len < SHARE_FROM);
            // SAFETY: the caller's promise, by which segments on different threads do not conflict.
            let run = |segment| unsafe { self.run(Part::in_place(segment), &SERIAL) };
            if let Err(error) = short.try_for_each(run) {
                _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// # Safety
    /// The part's bytes and its segment's host side are initialised, disjoint, and free of conflicting use.
    #[inline]
    unsafe fn run(self, part: Part<'_>, workers: &Workers) -> Result<()> {
        let (None, Some(bytes)) = (&part.segment.conversion, part.bytes) else {
            // SAFETY: the caller's promise.
            let converted = unsafe { self.convert(&part, workers) };
            return converted.map_err(|cause| self.refusal(part.segment.leaf as usize, cause));
        };
        // SAFETY: the plan made both sides this long, and the caller vouches for them.
        unsafe {
            self.copy(
                (part.segment.host.offset(part.range.start), bytes, part.range.len()),
                workers,
            )
        };
        Ok(())
    }

    /// # Safety
    /// Both sides are initialised, disjoint, and free of conflicting use.
    #[inline]
    unsafe fn copy(self, (host, device, len): (Address, Address, usize), workers: &Workers) {
        let (from, to) = match self.direction {
            Direction::ToDevice => (host, device),
            Direction::FromDevice => (device, host),
        };
        // SAFETY: the caller's promise.
        let (from, to) = unsafe {
            (slice::from_raw_parts(from.as_ptr(), len), slice::from_raw_parts_mut(to.as_ptr(), len))
        };
        if self.cold {
            relayout::copy_streaming(to, from, workers)
        } else {
            relayout::copy(to, from, workers)
        }
    }

    #[cold]
    fn refusal(self, leaf: usize, cause: RelayoutError) -> Error {
        let index = leaf_index(self.tree, leaf);
        match cause {
            // The fault is the literal's, and not the layout's.
            RelayoutError::Value(cause) => {
                LiteralError::Leaf { index, shape: self.tree.leaves()[leaf].to_host_shape(), cause }
                    .into()
            }
            cause => Error::Relayout { index, cause },
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn convert(self, part: &Part<'_>, workers: &Workers) -> Result<(), RelayoutError> {
        let (segment, range, len) = (part.segment, part.range.clone(), part.range.len());
        let Some(bytes) = part.bytes.map(Address::as_ptr) else {
            // SAFETY: the caller's promise.
            return unsafe { self.in_runs(part, workers) };
        };
        let host = |len: &usize| ptr::slice_from_raw_parts_mut(segment.host.as_ptr(), *len);
        // SAFETY: the plan took these lengths from the two sides, and the caller vouches for them. The host's is
        // no slice, since the gaps between its elements are not ours.
        unsafe {
            match (segment.host_form(), self.direction) {
                (HostForm::Same | HostForm::Runs(_), _) => self.in_runs(part, workers)?,
                (HostForm::Relayout { plan, host_len, values, .. }, Direction::ToDevice) => {
                    let out = slice::from_raw_parts_mut(bytes, len);
                    plan.encode_raw(host(host_len), range, out, *values, workers)?;
                }
                (HostForm::Relayout { plan, host_len, .. }, Direction::FromDevice) => {
                    plan.decode_raw(
                        range,
                        slice::from_raw_parts(bytes, len),
                        host(host_len),
                        workers,
                    )?;
                }
                (HostForm::Zeros, _) => bytes.write_bytes(0, len),
                (HostForm::Constant(constant), _) => {
                    ptr::copy_nonoverlapping(constant[range].as_ptr(), bytes, len)
                }
            }
        }
        Ok(())
    }

    /// Runs a part that has gaps on either side, in shares.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn in_runs(self, part: &Part<'_>, workers: &Workers) -> Result<(), RelayoutError> {
        let Range { start, end } = part.range;
        let next = |&start: &usize| {
            (start < end).then(|| part.segment.chunk_end(start, SHARE_STEP).min(end))
        };
        let cuts: SmallVec<[usize; 2]> = std::iter::successors(Some(start), next).collect();
        let (workers, failure) =
            (if end - start < SHARE_FROM { &SERIAL } else { workers }, OnceLock::new());
        workers.for_each(cuts.len() - 1, &|share| {
            let share = part.narrowed(cuts[share]..cuts[share + 1]);
            // SAFETY: the caller's promise, and no two shares have a byte of the destination in common.
            if let Err(error) = unsafe { self.share_in_runs(&share) } {
                _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn share_in_runs(self, part: &Part<'_>) -> Result<(), RelayoutError> {
        let (segment, range, len) = (part.segment, part.range.clone(), part.range.len());
        let copy = |host: Runs<'_>| {
            // SAFETY: each run lies within its side, and the caller vouches for those.
            host.paired(part.runs()).for_each(|piece| unsafe { self.copy(piece, &SERIAL) })
        };
        if matches!(segment.host_form(), HostForm::Same | HostForm::Runs(_)) {
            copy(segment.host_runs(range));
            return Ok(());
        }
        // The relayout engine works on the compact form.
        let mut compact = vec![0u8; len];
        let start = Address::of_host(compact.as_mut_ptr());
        if self.direction == Direction::FromDevice {
            copy(Runs::one(start, len));
        }
        // SAFETY: the caller's promise, and the compact form is ours.
        unsafe { self.convert(&Part { segment, range, bytes: Some(start) }, &SERIAL) }?;
        if self.direction == Direction::ToDevice {
            copy(Runs::one(start, len));
        }
        Ok(())
    }
}

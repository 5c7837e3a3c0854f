//! The CPU's part of a transfer: one pass between host memory and either a staging slot or the buffer itself.

use std::ops::Range;
use std::sync::OnceLock;
use std::{ptr, slice};

use bufferry_backend::Address;
use bufferry_literal::LiteralError;
use bufferry_literal::relayout::{self, RelayoutError, Workers};
use bufferry_shape::Shape;

use crate::error::leaf_index;
use crate::plan::{Batch, Conversion, Direction, Segment};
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
    bytes: Address,
}

impl<'a> Part<'a> {
    #[inline]
    fn in_place(segment: &'a Segment) -> Self {
        Self { segment, range: 0..segment.len, bytes: segment.device }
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
        let bytes = segment.device.offset(range.start);
        // SAFETY: the caller's promise.
        unsafe { self.run(Part { segment, range, bytes }, self.workers) }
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
                let part = Part { segment: &segments[part.segment], range: part.range, bytes };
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
        if let Some(conversion) = &part.segment.conversion {
            // SAFETY: the caller's promise.
            let converted = unsafe { self.convert(conversion, &part, workers) };
            return converted.map_err(|cause| self.refusal(part.segment.leaf as usize, cause));
        }
        let (host, len) = (part.segment.host.offset(part.range.start), part.range.len());
        let (from, to) = match self.direction {
            Direction::ToDevice => (host, part.bytes),
            Direction::FromDevice => (part.bytes, host),
        };
        // SAFETY: the plan made both sides this long, and the caller vouches for them.
        let (from, to) = unsafe {
            (slice::from_raw_parts(from.as_ptr(), len), slice::from_raw_parts_mut(to.as_ptr(), len))
        };
        if self.cold {
            relayout::copy_streaming(to, from, workers)
        } else {
            relayout::copy(to, from, workers)
        }
        Ok(())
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
    unsafe fn convert(
        self,
        conversion: &Conversion,
        part: &Part<'_>,
        workers: &Workers,
    ) -> Result<(), RelayoutError> {
        let (host, bytes, range) =
            (part.segment.host.as_ptr(), part.bytes.as_ptr(), part.range.clone());
        let len = range.len();
        // SAFETY: the plan took these lengths from the two sides, and the caller vouches for them. The host's is
        // no slice, since the gaps between its elements are not ours.
        unsafe {
            match (conversion, self.direction) {
                (Conversion::Relayout { plan, host_len, values }, Direction::ToDevice) => {
                    let host = ptr::slice_from_raw_parts(host, *host_len);
                    let out = slice::from_raw_parts_mut(bytes, len);
                    plan.encode_raw(host, range, out, *values, workers)?;
                }
                (Conversion::Relayout { plan, host_len, .. }, Direction::FromDevice) => {
                    let host = ptr::slice_from_raw_parts_mut(host, *host_len);
                    plan.decode_raw(range, slice::from_raw_parts(bytes, len), host, workers)?;
                }
                (Conversion::Zeros, _) => bytes.write_bytes(0, len),
                (Conversion::Constant(constant), _) => {
                    ptr::copy_nonoverlapping(constant[range].as_ptr(), bytes, len)
                }
            }
        }
        Ok(())
    }
}

//! One run of a plan over a range of device bytes, in either direction.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Workers;
use super::copy::Ends;
use super::grid::{Content, Grid};
use super::kernels::Loop;
use super::listed::Listed;
use super::nest::{Loops, Nest};
use super::plan::Plan;
use super::runner::Runner;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Encode,
    Decode,
}

impl Direction {
    /// What belongs to the source, and what to the destination.
    #[inline(always)]
    pub fn order<T>(self, host: T, device: T) -> (T, T) {
        match self {
            Self::Encode => (host, device),
            Self::Decode => (device, host),
        }
    }

    /// The loop that has these strides on the two sides.
    #[inline]
    pub fn each(self, extent: usize, host: isize, device: isize) -> Loop {
        let (src, dst) = self.order(host, device);
        Loop { extent, src, dst }
    }
}

/// The memory of a checked call to [`Plan::encode`] or [`Plan::decode`].
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub plan: &'a Plan,
    pub direction: Direction,
    /// The address of the strides' origin.
    pub host: *mut u8,
    /// The address of the first byte of the range.
    pub device: *mut u8,
    /// Set if packing meets an element that does not fit its bits.
    pub has_cut: &'a AtomicBool,
    pub runner: Runner<'a>,
}

// SAFETY: tasks share only the addresses. They take disjoint slots, and so write disjoint bytes.
unsafe impl Sync for Pass<'_> {}

impl Pass<'_> {
    /// Moves the device bytes in `range`.
    ///
    /// # Safety
    ///
    /// `range` must be whole elements of the payload, `device` valid for as many bytes, and `host`
    /// valid for every element. The side that is written must overlap nothing, not even itself.
    pub unsafe fn run(&self, range: Range<usize>) {
        let Plan { width, per_byte, cast, .. } = *self.plan;
        // SAFETY: the caller's duties are the same.
        unsafe {
            if per_byte == 1 && cast.is_none() {
                self.move_slots(range.start / width..range.end / width);
            } else {
                self.move_converted(range);
            }
        }
    }

    /// The same pass, for the part of its range that starts `bytes` later.
    fn skip(&self, bytes: usize) -> Self {
        Self { device: self.device.wrapping_add(bytes), ..*self }
    }

    pub fn ends(&self, host_offset: isize, device_offset: usize) -> Ends {
        let host = self.host.wrapping_offset(host_offset);
        let device = self.device.wrapping_add(device_offset);
        let (src, dst) = self.direction.order(host, device);
        Ends { src, dst }
    }

    /// Moves slots that lie at `device` as elements do on the host.
    unsafe fn move_slots(&self, slots: Range<usize>) {
        let (width, tail) = (self.plan.width, self.plan.tiling.slots.clamp(slots.start, slots.end));
        // SAFETY: both parts lie within `slots`.
        unsafe {
            match &self.plan.grid {
                Some(grid) => self.move_cuboids(grid, slots.start..tail),
                None => self.move_one_by_one(slots.start..tail),
            }
            if self.direction == Direction::Encode && tail < slots.end {
                let padding = self.device.add((tail - slots.start) * width);
                padding.write_bytes(0, (slots.end - tail) * width);
            }
        }
    }

    unsafe fn move_cuboids(&self, grid: &Grid, slots: Range<usize>) {
        let width = self.plan.width;
        grid.for_each_cuboid(slots.clone(), |cuboid, content| {
            let (mut host_offset, mut slot, mut loops) = (0isize, 0, Loops::new());
            for (axis, range) in grid.axes.iter().zip(cuboid).rev() {
                host_offset =
                    host_offset.wrapping_add(axis.host.wrapping_mul(range.start as isize));
                slot += axis.slots * range.start;
                let device = axis.slots.wrapping_mul(width) as isize;
                loops.push(self.direction.each(range.len(), axis.host, device));
            }
            let host = self.host.wrapping_offset(host_offset);
            let first = Pass { host, ..self.skip((slot - slots.start) * width) };
            let ends = first.ends(0, 0);
            // SAFETY: the cuboid lies within `slots`, and only elements touch the host.
            unsafe {
                match (content, self.direction) {
                    (Content::Elements, _) if self.plan.host.strides.has_indices() => {
                        Listed::new(first, grid, cuboid).copy();
                    }
                    (Content::Elements, _) => Nest::new(ends, width, loops).copy(self.runner),
                    (_, Direction::Encode) => Nest::zero(ends.dst, width, loops, self.runner),
                    (_, Direction::Decode) => {}
                }
            }
        });
    }

    unsafe fn move_one_by_one(&self, slots: Range<usize>) {
        // Working out an index takes about as long as copying this many bytes.
        const COST: usize = 64;
        let Plan { width, tiling, host, .. } = self.plan;
        self.runner.share(slots.len(), slots.len().saturating_mul(COST), |part| {
            tiling.for_each_index(
                slots.start + part.start..slots.start + part.end,
                |slot, index| {
                    let is_on_host = |index: &&[usize]| {
                        index.iter().zip(host.shape.dimensions()).all(|(at, size)| at < size)
                    };
                    let index = index.filter(is_on_host);
                    let host_offset = index.map_or(0, |index| host.strides.offset(index));
                    let Ends { src, dst } = self.ends(host_offset, (slot - slots.start) * width);
                    // SAFETY: the slot lies within `slots`, and its index within the array.
                    unsafe {
                        if index.is_some() {
                            std::ptr::copy_nonoverlapping(src, dst, *width);
                        } else if self.direction == Direction::Encode {
                            dst.write_bytes(0, *width);
                        }
                    }
                },
            );
        });
    }

    /// Moves units that are packed or cast.
    unsafe fn move_converted(&self, range: Range<usize>) {
        let Plan { width, unit, per_byte, dense_slots, .. } = *self.plan;
        // Units whose elements are all adjacent on the host need no reordering.
        let units = range.start / unit..range.end / unit;
        let dense = (dense_slots / per_byte).clamp(units.start, units.end) - units.start;
        self.runner.share(dense, dense * (per_byte * width).max(unit), |part| {
            let host = self.host.wrapping_add((units.start + part.start) * per_byte * width);
            // SAFETY: tasks have disjoint units of the range, whose elements are dense at `host`.
            unsafe { self.skip(part.start * unit).convert(host, part.len(), self.runner.bypass) }
        });
        if dense < units.len() {
            // SAFETY: this is the rest of the range.
            unsafe { self.skip(dense * unit).move_in_pieces(range.start + dense * unit..range.end) }
        }
    }

    /// Reorders and converts in two steps, through a buffer of host elements that stays in the cache.
    unsafe fn move_in_pieces(&self, range: Range<usize>) {
        let plan @ &Plan { width, unit, per_byte, .. } = self.plan;
        let slot = |byte: usize| byte / unit * per_byte;
        // Long runs on the host are worth more than a buffer in the nearest cache.
        let usual = self.runner.tuning.unpacked / (per_byte * width) * unit;
        let most = plan.efficient_chunk_len().clamp(usual, 4 * usual).min(range.len());
        let next = |&start: &usize| match range.end - start {
            0 => None,
            left if left <= most => Some(range.end),
            _ => Some(plan.chunk_end(start, most)),
        };
        let cuts: Vec<usize> = std::iter::successors(Some(range.start), next).collect();
        let work = range.len().saturating_mul((per_byte * width).div_ceil(unit));
        self.runner.share(cuts.len() - 1, work, |pieces| {
            let mut buffer = Box::<[u8]>::new_uninit_slice(slot(most) * width);
            let buffer = buffer.as_mut_ptr().cast::<u8>();
            // Decoding writes the host from here, but encoding writes only the buffer.
            let bypass = self.runner.bypass && self.direction == Direction::Decode;
            let runner = Runner { workers: &Workers::serial(), bypass, ..self.runner };
            let reordering = Pass { device: buffer, runner, ..*self };
            for piece in pieces {
                let (start, end) = (cuts[piece], cuts[piece + 1]);
                let (converting, units) = (self.skip(start - range.start), (end - start) / unit);
                // SAFETY: the piece is part of the range and fits the buffer, which the first
                // step fills and the second reads.
                unsafe {
                    if self.direction == Direction::Encode {
                        reordering.move_slots(slot(start)..slot(end));
                        converting.convert(buffer, units, self.runner.bypass);
                    } else {
                        converting.convert(buffer, units, false);
                        reordering.move_slots(slot(start)..slot(end));
                    }
                }
            }
        });
    }

    /// Makes `units` at `device` from the dense host elements at `elements`, or those from these.
    unsafe fn convert(&self, elements: *mut u8, units: usize, bypass: bool) {
        let kernels = self.runner.tuning.kernels;
        let (src, dst) = self.direction.order(elements, self.device);
        if let Some([host, device]) = self.plan.cast {
            let formats = self.direction.order(host, device).into();
            // SAFETY: the caller vouches for both sides.
            return unsafe { (kernels.cast)(formats, src, dst, units, bypass) };
        }
        let by_bits = (8 / self.plan.per_byte).ilog2() as usize;
        if self.direction == Direction::Decode {
            // SAFETY: the caller vouches for both sides.
            return unsafe { kernels.unpack[by_bits](src, dst, units, bypass) };
        }
        let allowed = self.plan.allowed.expect("only sub-byte elements are packed");
        // SAFETY: the caller vouches for both sides.
        let most = unsafe { kernels.pack[by_bits](src, dst, units, bypass, allowed.bias) };
        if most > allowed.most {
            self.has_cut.store(true, Ordering::Relaxed);
        }
    }
}

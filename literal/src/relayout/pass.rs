//! One run of a plan over a range of device bytes, in either direction.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Workers;
use super::copy::Ends;
use super::grid::{Content, Grid};
use super::kernels::Loop;
use super::nest::{Loops, Nest};
use super::plan::Plan;
use super::runner::Runner;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Encode,
    Decode,
}

/// The memory of a checked call to [`Plan::encode`] or [`Plan::decode`].
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub plan: &'a Plan,
    pub direction: Direction,
    /// The address of the element whose indices are all zero.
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
        let Plan { width, per_byte, .. } = *self.plan;
        // SAFETY: the caller's duties are the same.
        unsafe {
            if per_byte == 1 {
                self.move_slots(range.start / width..range.end / width);
            } else {
                self.move_packed(range);
            }
        }
    }

    /// The same pass, for the part of its range that starts `bytes` later.
    fn skip(&self, bytes: usize) -> Self {
        Self { device: self.device.wrapping_add(bytes), ..*self }
    }

    fn ends(&self, host_offset: isize, device_offset: usize) -> Ends {
        let host = self.host.wrapping_offset(host_offset);
        let device = self.device.wrapping_add(device_offset);
        match self.direction {
            Direction::Encode => Ends { src: host, dst: device },
            Direction::Decode => Ends { src: device, dst: host },
        }
    }

    /// Moves slots that take whole bytes at `device`.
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
                let (extent, device) = (range.len(), (axis.slots * width) as isize);
                loops.push(match self.direction {
                    Direction::Encode => Loop { extent, src: axis.host, dst: device },
                    Direction::Decode => Loop { extent, src: device, dst: axis.host },
                });
            }
            let ends = self.ends(host_offset, (slot - slots.start) * width);
            // SAFETY: the cuboid lies within `slots`, and only elements touch the host.
            unsafe {
                match (content, self.direction) {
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
                    let terms = index.unwrap_or_default().iter().zip(host.strides.byte_strides());
                    let host_offset = terms.map(|(&i, stride)| i as isize * stride).sum();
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

    /// Moves bytes that hold several elements each.
    unsafe fn move_packed(&self, range: Range<usize>) {
        let per_byte = self.plan.per_byte;
        // Bytes whose elements are all adjacent on the host need no reordering.
        let dense = (self.plan.dense_slots / per_byte).clamp(range.start, range.end) - range.start;
        self.runner.share(dense, dense * per_byte, |part| {
            let host = self.host.wrapping_add((range.start + part.start) * per_byte);
            // SAFETY: tasks have disjoint bytes of the range, whose elements are dense at `host`.
            unsafe { self.skip(part.start).convert(host, part.len(), self.runner.bypass) }
        });
        if dense < range.len() {
            // SAFETY: this is the rest of the range.
            unsafe { self.skip(dense).move_packed_in_pieces(range.start + dense..range.end) }
        }
    }

    /// Reorders and packs in two steps, through a buffer that stays in the cache.
    unsafe fn move_packed_in_pieces(&self, range: Range<usize>) {
        let (plan, per_byte) = (self.plan, self.plan.per_byte);
        // Long runs on the host are worth more than a buffer in the nearest cache.
        let usual = self.runner.tuning.unpacked / per_byte;
        let most = plan.efficient_chunk_len().clamp(usual, 4 * usual).min(range.len());
        let next = |&start: &usize| match range.end - start {
            0 => None,
            left if left <= most => Some(range.end),
            _ => Some(plan.chunk_end(start, most)),
        };
        let cuts: Vec<usize> = std::iter::successors(Some(range.start), next).collect();
        self.runner.share(cuts.len() - 1, range.len().saturating_mul(per_byte), |pieces| {
            let mut buffer = Box::<[u8]>::new_uninit_slice(most * per_byte);
            let buffer = buffer.as_mut_ptr().cast::<u8>();
            // Decoding writes the host from here, but encoding writes only the buffer.
            let bypass = self.runner.bypass && self.direction == Direction::Decode;
            let runner = Runner { workers: &Workers::serial(), bypass, ..self.runner };
            let unpacked = Pass { device: buffer, runner, ..*self };
            for piece in pieces {
                let (start, end) = (cuts[piece], cuts[piece + 1]);
                let packed = self.skip(start - range.start);
                // SAFETY: the piece is part of the range and fits the buffer, which the first
                // step fills and the second reads.
                unsafe {
                    if self.direction == Direction::Encode {
                        unpacked.move_slots(start * per_byte..end * per_byte);
                        packed.convert(buffer, end - start, self.runner.bypass);
                    } else {
                        packed.convert(buffer, end - start, false);
                        unpacked.move_slots(start * per_byte..end * per_byte);
                    }
                }
            }
        });
    }

    /// Packs `len` bytes at `device` from the dense elements at `unpacked`, or unpacks them.
    unsafe fn convert(&self, unpacked: *mut u8, len: usize, bypass: bool) {
        let kernels = self.runner.tuning.kernels;
        let by_bits = (8 / self.plan.per_byte).ilog2() as usize;
        if self.direction == Direction::Decode {
            // SAFETY: the caller vouches for both sides.
            return unsafe { kernels.unpack[by_bits](self.device, unpacked, len, bypass) };
        }
        let allowed = self.plan.allowed.expect("only sub-byte elements are packed");
        // SAFETY: the caller vouches for both sides.
        let most =
            unsafe { kernels.pack[by_bits](unpacked, self.device, len, bypass, allowed.bias) };
        if most > allowed.most {
            self.has_cut.store(true, Ordering::Relaxed);
        }
    }
}

//! Kernels that move bytes without shuffling them.

use std::ptr::copy_nonoverlapping;

use super::vector::Wide;
use super::{LINE, Lookahead, Plane, PlaneKernel};

/// By log2 of the element width: kernels for any strides.
pub(in crate::relayout) const STRIDED: [PlaneKernel; 5] =
    [strided::<1>, strided::<2>, strided::<4>, strided::<8>, strided::<16>];

/// A [`PlaneKernel`] that moves one element at a time.
pub(super) unsafe fn strided<const W: usize>(plane: &Plane, ahead: &mut Lookahead) {
    let Plane { mut src, mut dst, inner, outer } = *plane;
    for _ in 0..outer.extent {
        ahead.advance(inner.extent * W);
        for i in 0..inner.extent as isize {
            // SAFETY: this is an element of the plane.
            unsafe { copy_nonoverlapping(src.offset(i * inner.src), dst.offset(i * inner.dst), W) }
        }
        (src, dst) = (src.wrapping_offset(outer.src), dst.wrapping_offset(outer.dst));
    }
}

/// See [`super::Kernels::runs`].
#[inline(always)]
pub(super) unsafe fn runs(plane: Plane, ahead: &mut Lookahead) {
    let len = plane.inner.extent * plane.inner.dst as usize;
    // SAFETY: each run is `len` bytes, and no shorter than the step chosen.
    unsafe {
        match len {
            2..4 => runs_in_steps::<2>(plane, len, ahead),
            4..8 => runs_in_steps::<4>(plane, len, ahead),
            8..16 => runs_in_steps::<8>(plane, len, ahead),
            16..32 => runs_in_steps::<16>(plane, len, ahead),
            32..64 => runs_in_steps::<32>(plane, len, ahead),
            _ => runs_in_steps::<0>(plane, len, ahead),
        }
    }
}

/// Copies each run as two moves of `STEP` bytes that may overlap, or with `memcpy` if that is zero.
#[inline(always)]
unsafe fn runs_in_steps<const STEP: usize>(plane: Plane, len: usize, ahead: &mut Lookahead) {
    let Plane { mut src, mut dst, outer, .. } = plane;
    for _ in 0..outer.extent {
        ahead.advance(len);
        // SAFETY: both moves lie within the run.
        unsafe {
            if STEP == 0 {
                copy_nonoverlapping(src, dst, len);
            } else {
                copy_nonoverlapping(src, dst, STEP);
                copy_nonoverlapping(src.add(len - STEP), dst.add(len - STEP), STEP);
            }
        }
        (src, dst) = (src.wrapping_offset(outer.src), dst.wrapping_offset(outer.dst));
    }
}

/// See [`super::Kernels::bypass`].
#[inline(always)]
pub(super) unsafe fn bypass<V: Wide>(
    src: *const u8,
    dst: *mut u8,
    len: usize,
    ahead: &mut Lookahead,
) {
    const BURST: usize = 8 * LINE;
    let head = (dst.addr().wrapping_neg() % LINE).min(len);
    let tail = len - (len - head) % LINE;
    // SAFETY: every offset is below `len`, and those from `head` to `tail` are aligned in `dst`.
    unsafe {
        if head > 0 {
            copy_nonoverlapping(src, dst, head);
        }
        let mut at = head;
        while at < tail {
            let end = tail.min(at + BURST);
            ahead.advance(end - at);
            while at < end {
                bypass_line::<V>(src.add(at), dst.add(at));
                at += LINE;
            }
        }
        if tail < len {
            copy_nonoverlapping(src.add(tail), dst.add(tail), len - tail);
        }
    }
}

/// See [`super::Kernels::bypass_runs`].
#[inline(always)]
pub(super) unsafe fn bypass_runs<V: Wide>(plane: Plane, ahead: &mut Lookahead) {
    let Plane { mut src, mut dst, inner, outer } = plane;
    let len = inner.extent * inner.dst as usize;
    let are_adjacent = outer.dst == len as isize && len >= LINE;
    // The bytes of this run that went out with the last of the run before.
    let mut start = 0;
    for left in (0..outer.extent).rev() {
        let next = src.wrapping_offset(outer.src);
        let in_joint = if are_adjacent && left > 0 { (dst.addr() + len) % LINE } else { 0 };
        // SAFETY: a joint is the line of the destination in which this run ends and the next starts.
        // Both are at least a line long, so they fill it, and a line can be read from either end.
        unsafe {
            bypass::<V>(src.add(start), dst.add(start), len - in_joint - start, ahead);
            if in_joint > 0 {
                let ends = [src.add(len - LINE), next].map(|at| at.cast::<[u8; LINE]>().read());
                let joint = ends.as_flattened()[LINE - in_joint..].as_ptr();
                bypass_line::<V>(joint, dst.add(len - in_joint));
                ahead.advance(LINE);
            }
        }
        start = in_joint.wrapping_neg() % LINE;
        (src, dst) = (next, dst.wrapping_offset(outer.dst));
    }
}

#[inline(always)]
unsafe fn bypass_line<V: Wide>(src: *const u8, dst: *mut u8) {
    for i in 0..LINE / V::BYTES {
        // SAFETY: the caller vouches for a line on each side, and that it is aligned in `dst`.
        unsafe { V::load(src.add(i * V::BYTES)).bypass(dst.add(i * V::BYTES)) }
    }
}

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

/// See [`super::Kernels::stream`].
#[inline(always)]
pub(super) unsafe fn stream<V: Wide>(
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
                V::load(src.add(at)).stream(dst.add(at));
                at += V::BYTES;
            }
        }
        if tail < len {
            copy_nonoverlapping(src.add(tail), dst.add(tail), len - tail);
        }
    }
}

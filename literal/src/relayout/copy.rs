//! Plain copies, which use threads and non-temporal stores where those pay.

use std::hint::black_box;
use std::slice;

use super::Workers;
use super::kernels::{LINE, Lookahead};
use super::runner::Runner;
use super::tuning::Tuning;

/// Below this, both sides are likely in the caller's own cache, where nothing beats `memcpy`.
const SHARE_FROM: usize = 2 << 20;
/// Below this, the fence after non-temporal stores costs more than they save.
const BYPASS_FROM: usize = 64 << 10;

/// Copies `src` to `dst`: with `memcpy` when small, and on several threads and past the cache when
/// large.
///
/// # Panics
///
/// If the lengths differ, as [`slice::copy_from_slice`] does.
#[inline]
pub fn copy(dst: &mut [u8], src: &[u8], workers: &Workers) {
    if src.len() < SHARE_FROM {
        copy_cached(dst, src);
    } else {
        copy_large(dst, src, workers, false);
    }
}

/// Like [`copy()`], for a destination that the CPU will not read soon, such as a staging chunk or
/// one part of a large array.
///
/// # Panics
///
/// If the lengths differ.
#[inline]
pub fn copy_streaming(dst: &mut [u8], src: &[u8], workers: &Workers) {
    if src.len() < BYPASS_FROM {
        copy_cached(dst, src);
    } else {
        copy_large(dst, src, workers, true);
    }
}

/// `memcpy`, around a trap: for sizes that fit a cache, glibc uses `rep movsb`, which on AMD's Zen 3 is ten times slower
/// if the destination lies just above the source within a page. A pinned slot and a `Vec` often do.
#[inline]
fn copy_cached(dst: &mut [u8], src: &[u8]) {
    /// Up to this size glibc uses vectors instead.
    const SHORT: usize = 2048;
    let skew = dst.as_ptr().addr().wrapping_sub(src.as_ptr().addr()) % 4096;
    if cfg!(target_arch = "x86_64") && src.len() > SHORT && (1..32).contains(&skew) {
        copy_by_vectors(dst, src);
    } else {
        dst.copy_from_slice(src);
    }
}

#[inline(never)]
fn copy_by_vectors(dst: &mut [u8], src: &[u8]) {
    const STEP: usize = 2 * LINE;
    assert_eq!(dst.len(), src.len(), "the two sides of a copy differ in length");
    let ((dst, dst_rest), (src, src_rest)) = (dst.as_chunks_mut::<STEP>(), src.as_chunks::<STEP>());
    // The compiler must not turn the loop back into `memcpy`.
    dst.iter_mut().zip(src).for_each(|(dst, src)| *black_box(dst) = *src);
    dst_rest.copy_from_slice(src_rest);
}

fn copy_large(dst: &mut [u8], src: &[u8], workers: &Workers, cold: bool) {
    assert_eq!(dst.len(), src.len(), "the two sides of a copy differ in length");
    let tuning = &Tuning::native();
    let runner = Runner { tuning, workers, bypass: cold || src.len() >= tuning.bypass_from };
    // SAFETY: the slices are equally long, and cannot overlap.
    unsafe { copy_bytes(Ends { src: src.as_ptr(), dst: dst.as_mut_ptr() }, src.len(), runner) }
}

/// The two addresses of a copy, in a form that its tasks can share.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ends {
    pub src: *const u8,
    pub dst: *mut u8,
}

// SAFETY: these are only addresses. Code that uses them shows that its tasks do not conflict.
unsafe impl Sync for Ends {}

impl Ends {
    #[inline]
    pub fn offset(self, src: isize, dst: isize) -> Self {
        Self { src: self.src.wrapping_offset(src), dst: self.dst.wrapping_offset(dst) }
    }
}

/// Copies `len` bytes.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`], and both sides are initialised.
pub(super) unsafe fn copy_bytes(ends: Ends, len: usize, runner: Runner) {
    // Tasks meet at the destination's line boundaries, so that no two write one line.
    let skew = ends.dst.addr() % LINE;
    runner.share((skew + len).div_ceil(LINE), len, |lines| {
        let [start, end] =
            [lines.start, lines.end].map(|l| (l * LINE).saturating_sub(skew).min(len));
        let Ends { src, dst } = ends.offset(start as isize, start as isize);
        // SAFETY: tasks have disjoint parts of `0..len`, and `share` fences.
        unsafe {
            if runner.bypass {
                (runner.tuning.kernels.bypass)(src, dst, end - start, &mut Lookahead::idle());
            } else {
                let len = end - start;
                copy_cached(slice::from_raw_parts_mut(dst, len), slice::from_raw_parts(src, len));
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_exact_at_every_distance_within_a_page() {
        let source: Vec<u8> = (0..10_000u32).map(|at| (at % 251) as u8 + 1).collect();
        for (skew, len) in (0..40).flat_map(|skew| [2048, 2049, 4096, 9999].map(|len| (skew, len)))
        {
            let mut memory = vec![0; 4096 + source.len()];
            let start = (source.as_ptr().addr() + skew).wrapping_sub(memory.as_ptr().addr()) % 4096;
            copy(&mut memory[start..][..len], &source[..len], &Workers::serial());
            assert!(memory[start..][..len] == source[..len]);
            assert_eq!(memory.iter().filter(|byte| **byte != 0).count(), len);
        }
    }
}

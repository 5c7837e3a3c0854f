//! Packing of `N` elements into each byte, first element in the low bits, and unpacking.
//!
//! The loops take a line of packed bytes at a time. They keep pace with the cache only if they have
//! nothing to decide, so each is compiled once for each kind of store.

use std::ops::Range;

use super::LINE;
use super::lookahead::fetch_ahead;
use super::vector::Wide;

/// A [`super::PackKernel`]. It drops the high bits of each element.
#[inline(always)]
pub(super) unsafe fn pack<V: Wide, const N: usize>(
    src: *const u8,
    dst: *mut u8,
    len: usize,
    bypass: bool,
    bias: u8,
) -> u8 {
    let mut most = 0;
    let body = whole_lines(dst.addr().wrapping_neg() % V::BYTES, len);
    // SAFETY: packed byte `at` is below `len`, and its elements start at `at * N`. The vectors of
    // `body` are aligned in `dst`.
    unsafe {
        for edge in [0..body.start, body.end..len] {
            for at in edge {
                let mut byte = 0;
                for i in 0..N {
                    let element = *src.add(at * N + i);
                    byte |= (element & mask(N)) << (i * 8 / N);
                    most = element.wrapping_add(bias).max(most);
                }
                *dst.add(at) = byte;
            }
        }
        let (src, dst, lines) = (src.add(body.start * N), dst.add(body.start), body.len() / LINE);
        most.max(match bypass {
            true => pack_lines::<V, N, true>(src, dst, lines, bias),
            false => pack_lines::<V, N, false>(src, dst, lines, bias),
        })
    }
}

#[inline(always)]
unsafe fn pack_lines<V: Wide, const N: usize, const BYPASS: bool>(
    mut src: *const u8,
    mut dst: *mut u8,
    lines: usize,
    bias: u8,
) -> u8 {
    let mut bytes = [0; LINE];
    // SAFETY: no register is longer than a line.
    let mut most = unsafe { V::load(bytes.as_ptr()) };
    for _ in 0..lines {
        fetch_ahead(src, N * LINE);
        if !BYPASS {
            fetch_ahead(dst, LINE);
        }
        for _ in 0..LINE / V::BYTES {
            // SAFETY: the caller vouches for the lines, their elements and the alignment of `dst`.
            unsafe {
                let mut parts = [V::load(src); N];
                for (i, part) in parts.iter_mut().enumerate() {
                    *part = V::load(src.add(i * V::BYTES));
                    most = most.raise(*part, bias);
                }
                for level in (0..N.ilog2()).rev() {
                    for i in 0..1 << level {
                        parts[i] = parts[2 * i].join(parts[2 * i + 1], 4 >> level);
                    }
                }
                put(parts[0], dst, BYPASS);
                (src, dst) = (src.add(N * V::BYTES), dst.add(V::BYTES));
            }
        }
    }
    // SAFETY: as for the load.
    unsafe { most.store(bytes.as_mut_ptr()) };
    bytes.into_iter().fold(0, u8::max)
}

/// An [`super::UnpackKernel`] that leaves the high bits of each element zero.
#[inline(always)]
pub(super) unsafe fn unpack<V: Wide, const N: usize>(
    src: *const u8,
    dst: *mut u8,
    len: usize,
    bypass: bool,
) {
    let to_aligned = dst.addr().wrapping_neg() % V::BYTES;
    let bypass = bypass && to_aligned.is_multiple_of(N);
    let body = whole_lines(to_aligned / N, len);
    // SAFETY: packed byte `at` is below `len`, and its elements start at `at * N`. If `bypass`
    // is still set, the vectors of `body` are aligned in `dst`.
    unsafe {
        for edge in [0..body.start, body.end..len] {
            for at in edge {
                for i in 0..N {
                    *dst.add(at * N + i) = *src.add(at) >> (i * 8 / N) & mask(N);
                }
            }
        }
        let (src, dst, lines) = (src.add(body.start), dst.add(body.start * N), body.len() / LINE);
        match bypass {
            true => unpack_lines::<V, N, true>(src, dst, lines),
            false => unpack_lines::<V, N, false>(src, dst, lines),
        }
    }
}

#[inline(always)]
unsafe fn unpack_lines<V: Wide, const N: usize, const BYPASS: bool>(
    mut src: *const u8,
    mut dst: *mut u8,
    lines: usize,
) {
    for _ in 0..lines {
        fetch_ahead(src, LINE);
        if !BYPASS {
            fetch_ahead(dst, N * LINE);
        }
        for _ in 0..LINE / V::BYTES {
            // SAFETY: the caller vouches for the lines and their elements, and for the alignment of
            // `dst` if it bypasses the cache.
            unsafe {
                let mut parts = [V::load(src); N];
                for level in 0..N.ilog2() {
                    for i in (0..1 << level).rev() {
                        [parts[2 * i], parts[2 * i + 1]] = parts[i].split(4 >> level);
                    }
                }
                for (i, part) in parts.iter().enumerate() {
                    put(*part, dst.add(i * V::BYTES), BYPASS);
                }
                (src, dst) = (src.add(V::BYTES), dst.add(N * V::BYTES));
            }
        }
    }
}

const fn mask(per_byte: usize) -> u8 {
    (1 << (8 / per_byte)) - 1
}

/// The bytes from `start` to `len` that are a whole number of lines long.
#[inline(always)]
fn whole_lines(start: usize, len: usize) -> Range<usize> {
    let start = start.min(len);
    start..len - (len - start) % LINE
}

#[inline(always)]
unsafe fn put<V: Wide>(vector: V, dst: *mut u8, bypass: bool) {
    // SAFETY: the caller vouches for `dst`, and for its alignment if `bypass` is set.
    unsafe { if bypass { vector.bypass(dst) } else { vector.store(dst) } }
}

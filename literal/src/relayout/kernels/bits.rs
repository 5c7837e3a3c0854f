//! Packing of `N` elements into each byte, first element in the low bits, and unpacking.

use std::ops::Range;

use super::lookahead::read_ahead;
use super::vector::Wide;

/// A [`super::BitsKernel`] that ignores the high bits of each element.
#[inline(always)]
pub(super) unsafe fn pack<V: Wide, const N: usize>(
    src: *const u8,
    dst: *mut u8,
    len: usize,
    stream: bool,
) {
    let body = whole_vectors::<V>(dst.addr().wrapping_neg() % V::BYTES, len);
    // SAFETY: packed byte `at` is below `len`, and its elements start at `at * N`. The vectors of
    // `body` are aligned in `dst`.
    unsafe {
        for at in (0..body.start).chain(body.end..len) {
            let mut byte = 0;
            for i in 0..N {
                byte |= (*src.add(at * N + i) & mask(N)) << (i * 8 / N);
            }
            *dst.add(at) = byte;
        }
        for at in body.step_by(V::BYTES) {
            read_ahead(src.add(at * N), N * V::BYTES);
            let mut parts = [V::load(src.add(at * N)); N];
            for (i, part) in parts.iter_mut().enumerate() {
                *part = V::load(src.add(at * N + i * V::BYTES));
            }
            for level in (0..N.ilog2()).rev() {
                for i in 0..1 << level {
                    parts[i] = parts[2 * i].join(parts[2 * i + 1], 4 >> level);
                }
            }
            put(parts[0], dst.add(at), stream);
        }
    }
}

/// A [`super::BitsKernel`] that leaves the high bits of each element zero.
#[inline(always)]
pub(super) unsafe fn unpack<V: Wide, const N: usize>(
    src: *const u8,
    dst: *mut u8,
    len: usize,
    stream: bool,
) {
    let to_aligned = dst.addr().wrapping_neg() % V::BYTES;
    let stream = stream && to_aligned.is_multiple_of(N);
    let body = whole_vectors::<V>(to_aligned / N, len);
    // SAFETY: packed byte `at` is below `len`, and its elements start at `at * N`. If `stream`
    // is still set, the vectors of `body` are aligned in `dst`.
    unsafe {
        for at in (0..body.start).chain(body.end..len) {
            for i in 0..N {
                *dst.add(at * N + i) = *src.add(at) >> (i * 8 / N) & mask(N);
            }
        }
        for at in body.step_by(V::BYTES) {
            read_ahead(src.add(at), V::BYTES);
            let mut parts = [V::load(src.add(at)); N];
            for level in 0..N.ilog2() {
                for i in (0..1 << level).rev() {
                    [parts[2 * i], parts[2 * i + 1]] = parts[i].split(4 >> level);
                }
            }
            for (i, part) in parts.iter().enumerate() {
                put(*part, dst.add(at * N + i * V::BYTES), stream);
            }
        }
    }
}

const fn mask(per_byte: usize) -> u8 {
    (1 << (8 / per_byte)) - 1
}

/// The bytes from `start` to `len` that fill whole vectors.
#[inline(always)]
fn whole_vectors<V: Wide>(start: usize, len: usize) -> Range<usize> {
    let start = start.min(len);
    start..len - (len - start) % V::BYTES
}

#[inline(always)]
unsafe fn put<V: Wide>(vector: V, dst: *mut u8, stream: bool) {
    // SAFETY: the caller vouches for `dst`, and for its alignment if `stream` is set.
    unsafe { if stream { vector.stream(dst) } else { vector.store(dst) } }
}

//! Transposition in registers.
//!
//! A *row* is dense in the source and a *column* in the destination. Elements are `W` bytes wide,
//! and a lane holds `N` of them.
//!
//! Every kernel here is made of riffles. Laid end to end, the same lane of `M` registers holds
//! `M * N` elements, and a riffle moves element `i` to `2i mod (M * N - 1)`. So `k` riffles
//! transpose a matrix of `2^k` rows, whatever the length of the rows.
//!
//! A last step that would pass the edge moves back and writes some elements twice.

use super::moves::strided;
use super::vector::{LANE, Vector};
use super::{Lookahead, Loop, Plane};

/// Whether [`transpose`] does better on these loops than moving one element at a time.
pub(in crate::relayout) fn suits_vectors(width: usize, rows: Loop, columns: Loop) -> bool {
    let lanes = |of: Loop| of.extent * width / LANE;
    (lanes(rows) >= 1 && lanes(columns) >= 1)
        || (is_channels(width, rows.extent, columns.dst) && lanes(columns) >= 2)
        || (is_channels(width, columns.extent, rows.src) && lanes(rows) >= 2)
}

/// Whether there are a few elements to a pixel, with no gap before the next pixel.
#[inline(always)]
fn is_channels(width: usize, count: usize, pixel_pitch: isize) -> bool {
    matches!(count, 2 | 3 | 4 | 8) && pixel_pitch == (count * width) as isize
}

/// See [`super::Kernels::transpose`].
#[inline(always)]
pub(super) unsafe fn transpose<V: Vector, const W: usize, const N: usize>(
    plane: Plane,
    ahead: &mut Lookahead,
) {
    // SAFETY: the caller's duties are the same.
    unsafe {
        if !try_with::<V, W, N>(plane, ahead)
            && (V::BYTES == LANE || !try_with::<V::Lane, W, N>(plane, ahead))
        {
            strided::<W>(&plane, ahead);
        }
    }
}

/// Copies the plane, or returns `false` if it is too small for `V`.
#[inline(always)]
unsafe fn try_with<V: Vector, const W: usize, const N: usize>(
    plane: Plane,
    ahead: &mut Lookahead,
) -> bool {
    let (rows, columns, step) = (plane.inner, plane.outer, V::BYTES / W);
    let few_rows = is_channels(W, rows.extent, columns.dst) && columns.extent >= 2 * step;
    let few_columns = is_channels(W, columns.extent, rows.src) && rows.extent >= 2 * step;
    // SAFETY: each arm checks the extents and strides that its kernel asks for.
    unsafe {
        match (rows.extent, columns.extent) {
            (2, _) if few_rows && N > 2 => tiles::<V, W, 2>(plane, ahead),
            (3, _) if few_rows && N > 1 => interleave::<V, W, 6>(plane, ahead),
            (4, _) if few_rows && N > 4 => tiles::<V, W, 4>(plane, ahead),
            (8, _) if few_rows && N > 8 => tiles::<V, W, 8>(plane, ahead),
            (_, 2) if few_columns && N > 1 => deinterleave::<V, W, 4>(plane, ahead),
            (_, 3) if few_columns && N > 1 => deinterleave::<V, W, 6>(plane, ahead),
            (_, 4) if few_columns && N > 1 => deinterleave::<V, W, 8>(plane, ahead),
            (_, 8) if few_columns && N > 2 => deinterleave::<V, W, 16>(plane, ahead),
            _ if rows.extent >= N && columns.extent >= step => tiles::<V, W, N>(plane, ahead),
            _ => return false,
        }
    }
    true
}

/// Transposes `M` rows of one register at a time. The plane must be at least that large.
///
/// `M` is a power of two. If it is below `N`, the plane has just `M` rows and columns are adjacent.
#[inline(always)]
unsafe fn tiles<V: Vector, const W: usize, const M: usize>(plane: Plane, ahead: &mut Lookahead) {
    let Plane { src, dst, inner: rows, outer: columns } = plane;
    let (per_lane, narrow) = ((LANE / W) as isize, M < LANE / W);
    let lane_pitch = per_lane * columns.dst;
    let register_pitch = if narrow { LANE as isize } else { columns.dst };
    for row in Steps::new(rows.extent, M) {
        if !narrow {
            ahead.advance(M * W * columns.extent);
        }
        for column in Steps::new(columns.extent, V::BYTES / W) {
            if narrow {
                ahead.advance(M * V::BYTES);
            }
            // SAFETY: `Steps` keeps the tile within the plane.
            unsafe {
                let src = src.offset(row * rows.src + column * W as isize);
                let dst = dst.offset(column * columns.dst + row * W as isize);
                let mut tile = [V::load(src); M];
                for (i, register) in (0..).zip(&mut tile) {
                    *register = V::load(src.offset(i * rows.src));
                }
                for (i, register) in (0..).zip(&riffle::<V, W, M>(tile, M.ilog2())) {
                    register.store_lanes(dst.offset(i * register_pitch), lane_pitch);
                }
            }
        }
    }
}

/// Separates `M / 2` columns whose rows are adjacent. A column must fill two registers.
#[inline(always)]
unsafe fn deinterleave<V: Vector, const W: usize, const M: usize>(
    plane: Plane,
    ahead: &mut Lookahead,
) {
    for row in Steps::new(plane.inner.extent, 2 * V::BYTES / W) {
        ahead.advance(M * V::BYTES);
        // SAFETY: `Steps` keeps these rows within the plane.
        unsafe {
            let src = plane.src.offset(row * plane.inner.src);
            let dst = plane.dst.offset(row * W as isize);
            let mut tile = [V::load(src); M];
            for (i, register) in tile.iter_mut().enumerate() {
                *register = V::load_lanes(src.add(in_pixels::<V, M>(i)), (M / 2 * LANE) as isize);
            }
            for (i, register) in riffle::<V, W, M>(tile, (2 * LANE / W).ilog2()).iter().enumerate()
            {
                register.store(dst.offset(in_channels::<V>(i, plane.outer.dst)));
            }
        }
    }
}

/// Undoes [`deinterleave`]: merges `M / 2` rows that fill two registers into adjacent columns.
#[inline(always)]
unsafe fn interleave<V: Vector, const W: usize, const M: usize>(
    plane: Plane,
    ahead: &mut Lookahead,
) {
    for column in Steps::new(plane.outer.extent, 2 * V::BYTES / W) {
        ahead.advance(M * V::BYTES);
        // SAFETY: `Steps` keeps these columns within the plane.
        unsafe {
            let src = plane.src.offset(column * W as isize);
            let dst = plane.dst.offset(column * plane.outer.dst);
            let mut tile = [V::load(src); M];
            for (i, register) in tile.iter_mut().enumerate() {
                *register = V::load(src.offset(in_channels::<V>(i, plane.inner.src)));
            }
            for _ in 0..(2 * LANE / W).ilog2() {
                let before = tile;
                for i in 0..M / 2 {
                    [tile[i], tile[i + M / 2]] = before[2 * i].unzip::<W>(before[2 * i + 1]);
                }
            }
            for (i, register) in tile.iter().enumerate() {
                register.store_lanes(dst.add(in_pixels::<V, M>(i)), (M / 2 * LANE) as isize);
            }
        }
    }
}

/// Where the first lane of register `i` of `M` lies among interleaved pixels.
#[inline(always)]
fn in_pixels<V: Vector, const M: usize>(i: usize) -> usize {
    let channels = M / 2;
    i / channels * channels * V::BYTES + i % channels * LANE
}

/// Where register `i` lies among separate channels, two registers to each.
#[inline(always)]
fn in_channels<V: Vector>(i: usize, channel_pitch: isize) -> isize {
    (i / 2) as isize * channel_pitch + (i % 2 * V::BYTES) as isize
}

#[inline(always)]
unsafe fn riffle<V: Vector, const W: usize, const M: usize>(
    mut tile: [V; M],
    times: u32,
) -> [V; M] {
    for _ in 0..times {
        let before = tile;
        for i in 0..M / 2 {
            // SAFETY: the caller vouches for the CPU.
            [tile[2 * i], tile[2 * i + 1]] = unsafe { before[i].zip::<W>(before[i + M / 2]) };
        }
    }
    tile
}

/// The starts of windows of `step` that cover `extent`, which is at least `step`.
struct Steps {
    next: usize,
    extent: usize,
    step: usize,
}

impl Steps {
    #[inline(always)]
    fn new(extent: usize, step: usize) -> Self {
        Self { next: 0, extent, step }
    }
}

impl Iterator for Steps {
    type Item = isize;

    #[inline(always)]
    fn next(&mut self) -> Option<isize> {
        if self.next >= self.extent {
            return None;
        }
        let start = self.next.min(self.extent - self.step);
        self.next += self.step;
        Some(start as isize)
    }
}

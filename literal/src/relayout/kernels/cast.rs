//! Casts of dense elements. The loops are plain, and the compiler makes vectors of them.

use std::mem::MaybeUninit;

use super::lookahead::fetch_ahead;
use super::vector::Wide;
use super::{LINE, Lookahead, moves};
use crate::float::Format;

/// How many elements are cast at a time. They are whole lines in every format.
const BATCH: usize = 4 * LINE;

/// Compiles `$body` once for each format that `$format` may be, with that as a constant.
macro_rules! specialise {
    ($format:ident => $body:expr) => {
        specialise!($format => $body; F32 F16 BF16 E4M3FN E5M2)
    };
    ($format:ident => $body:expr; $($each:ident)*) => {
        match $format {
            $(Format::$each => {
                let $format = Format::$each;
                $body
            })*
        }
    };
}

/// A [`super::CastKernel`].
#[inline(always)]
pub(super) unsafe fn cast<V: Wide>(
    [from, to]: [Format; 2],
    src: *const u8,
    dst: *mut u8,
    count: usize,
    bypass: bool,
) {
    let mut stage = MaybeUninit::<[u32; BATCH]>::uninit();
    let (stage, widths) = (stage.as_mut_ptr().cast::<u8>(), [from.width(), to.width()]);
    // The first batch ends where a line of the destination does, and so do all after it.
    let (mut start, mut end) = (0, BATCH - dst.addr() % LINE / widths[1]);
    while start < count {
        let len = end.min(count) - start;
        // SAFETY: the batch lies within `count` on both sides, and fits the stage.
        unsafe {
            let (src, dst) = (src.add(start * widths[0]), dst.add(start * widths[1]));
            fetch_ahead(src, len * widths[0]);
            let out = if bypass { stage } else { dst };
            specialise!(from => specialise!(to => cast_each(from, to, src, out, len)));
            if bypass {
                moves::bypass::<V>(stage, dst, len * widths[1], &mut Lookahead::idle());
            }
        }
        (start, end) = (end, end + BATCH);
    }
}

#[inline(always)]
unsafe fn cast_each(from: Format, to: Format, src: *const u8, dst: *mut u8, count: usize) {
    for at in 0..count {
        // SAFETY: the caller vouches for `count` elements on each side.
        unsafe {
            let bits = match from.width() {
                1 => src.add(at).read().into(),
                2 => src.cast::<u16>().add(at).read_unaligned().into(),
                _ => src.cast::<u32>().add(at).read_unaligned(),
            };
            let bits = from.cast(to, bits);
            match to.width() {
                1 => dst.add(at).write(bits as u8),
                2 => dst.cast::<u16>().add(at).write_unaligned(bits as u16),
                _ => dst.cast::<u32>().add(at).write_unaligned(bits),
            }
        }
    }
}

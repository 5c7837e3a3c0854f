//! The innermost loops, written once over [`vector::Vector`] and compiled for each instruction set.

#[cfg(target_arch = "aarch64")]
mod arm;
mod bits;
mod cast;
mod lookahead;
mod moves;
mod portable;
mod transpose;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) use lookahead::{Lookahead, prefetch_near};
pub(super) use moves::STRIDED;
pub(super) use transpose::suits_vectors;

use crate::float::Format;

/// Bytes in a cache line.
pub(super) const LINE: usize = 64;

/// One loop of a strided copy. Strides are in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loop {
    pub extent: usize,
    pub src: isize,
    pub dst: isize,
}

impl Loop {
    pub const ONCE: Self = Self { extent: 1, src: 0, dst: 0 };
}

/// The two innermost loops of a strided copy.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plane {
    pub src: *const u8,
    pub dst: *mut u8,
    pub inner: Loop,
    pub outer: Loop,
}

/// Copies a plane. Its elements must be readable at `src` and writable at `dst`, the two sides
/// must not overlap, and its strides must be of the form that the kernel names.
pub(super) type PlaneKernel = unsafe fn(&Plane, &mut Lookahead);

/// Unpacks `(src, dst, packed bytes, bypass the cache)`. Both sides must be valid for that
/// many bytes and their elements, and must not overlap.
pub(super) type UnpackKernel = unsafe fn(*const u8, *mut u8, usize, bool);

/// Undoes an [`UnpackKernel`], on the same terms. It returns the highest of the source's bytes after a wrapping
/// addition of the last argument, which tells whether any has lost bits.
pub(super) type PackKernel = unsafe fn(*const u8, *mut u8, usize, bool, u8) -> u8;

/// Casts `([from, to], src, dst, elements, bypass the cache)`. Both sides must be valid for that many
/// elements, and must not overlap.
pub(super) type CastKernel = unsafe fn([Format; 2], *const u8, *mut u8, usize, bool);

/// The kernels of one instruction set. Only sets that this CPU can run are handed out.
///
/// A thread that has bypassed the cache must call [`fence`] before the bytes are used.
#[derive(Debug)]
pub(super) struct Kernels {
    /// By log2 of the element width. `inner` is dense in `dst`, and `outer` in `src`.
    pub transpose: [PlaneKernel; 5],
    /// `inner` is dense on both sides.
    pub runs: PlaneKernel,
    /// `copy_nonoverlapping`, but whole lines bypass the cache.
    pub bypass: unsafe fn(*const u8, *mut u8, usize, &mut Lookahead),
    /// `runs`, but whole lines bypass the cache, as does a line that two adjacent runs share.
    pub bypass_runs: PlaneKernel,
    /// By log2 of the bits in an element.
    pub pack: [PackKernel; 3],
    /// By log2 of the bits in an element.
    pub unpack: [UnpackKernel; 3],
    pub cast: CastKernel,
}

impl Kernels {
    /// Every set that this CPU can run, fastest first.
    pub fn available() -> impl Iterator<Item = &'static Self> {
        #[cfg(target_arch = "x86_64")]
        let native = x86::available();
        #[cfg(target_arch = "aarch64")]
        let native = arm::available();
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let native = std::iter::empty();
        native.chain([&portable::KERNELS])
    }

    pub fn best() -> &'static Self {
        Self::available().next().unwrap_or(&portable::KERNELS)
    }
}

/// Orders this thread's non-temporal stores before whatever it does next.
pub(super) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// The [`Kernels`] for a vector type, compiled with the given target features.
macro_rules! kernels {
    ($vector:ty $(, $features:literal)?) => {{
        use $crate::float::Format;
        use $crate::relayout::kernels::{Kernels, Lookahead, Plane, bits, cast, moves, transpose};

        $(#[target_feature(enable = $features)])?
        unsafe fn tiles<const W: usize, const N: usize>(plane: &Plane, ahead: &mut Lookahead) {
            // SAFETY: the caller's duties are the same.
            unsafe { transpose::transpose::<$vector, W, N>(*plane, ahead) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn runs(plane: &Plane, ahead: &mut Lookahead) {
            // SAFETY: the caller's duties are the same.
            unsafe { moves::runs(*plane, ahead) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn bypass(src: *const u8, dst: *mut u8, len: usize, ahead: &mut Lookahead) {
            // SAFETY: the caller's duties are the same.
            unsafe { moves::bypass::<$vector>(src, dst, len, ahead) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn bypass_runs(plane: &Plane, ahead: &mut Lookahead) {
            // SAFETY: the caller's duties are the same.
            unsafe { moves::bypass_runs::<$vector>(*plane, ahead) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn pack<const N: usize>(src: *const u8, dst: *mut u8, len: usize, bypass: bool, bias: u8) -> u8 {
            // SAFETY: the caller's duties are the same.
            unsafe { bits::pack::<$vector, N>(src, dst, len, bypass, bias) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn unpack<const N: usize>(src: *const u8, dst: *mut u8, len: usize, bypass: bool) {
            // SAFETY: the caller's duties are the same.
            unsafe { bits::unpack::<$vector, N>(src, dst, len, bypass) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn cast(formats: [Format; 2], src: *const u8, dst: *mut u8, count: usize, bypass: bool) {
            // SAFETY: the caller's duties are the same.
            unsafe { cast::cast::<$vector>(formats, src, dst, count, bypass) }
        }
        Kernels {
            transpose: [tiles::<1, 16>, tiles::<2, 8>, tiles::<4, 4>, tiles::<8, 2>, tiles::<16, 1>],
            runs,
            bypass,
            bypass_runs,
            pack: [pack::<8>, pack::<4>, pack::<2>],
            unpack: [unpack::<8>, unpack::<4>, unpack::<2>],
            cast,
        }
    }};
}
use kernels;

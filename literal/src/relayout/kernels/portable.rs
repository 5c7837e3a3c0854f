//! The kernel set for any CPU: plain arrays, which the compiler turns into the vectors it has.

use std::array::from_fn;

use super::vector::{LANE, Vector, Wide};
use super::{Kernels, kernels};

pub(super) static KERNELS: Kernels = kernels!(Bytes);

#[derive(Clone, Copy)]
struct Bytes([u8; LANE]);

impl Bytes {
    /// Byte `at` of `self` followed by `other`.
    #[inline(always)]
    fn pick(&self, other: &Self, at: usize) -> u8 {
        if at < LANE { self.0[at] } else { other.0[at - LANE] }
    }

    /// Two registers whose element `i` is element `source(i)` of `self` followed by `other`.
    #[inline(always)]
    fn shuffle<const W: usize>(self, other: Self, source: impl Fn(usize) -> usize) -> [Self; 2] {
        let byte = |at: usize| self.pick(&other, source(at / W) * W + at % W);
        [Self(from_fn(byte)), Self(from_fn(|at| byte(LANE + at)))]
    }
}

impl Vector for Bytes {
    type Lane = Self;

    #[inline(always)]
    unsafe fn load(src: *const u8) -> Self {
        // SAFETY: the caller vouches for the bytes, and the array needs no alignment.
        Self(unsafe { src.cast::<[u8; LANE]>().read() })
    }

    #[inline(always)]
    unsafe fn store(self, dst: *mut u8) {
        // SAFETY: as in `load`.
        unsafe { dst.cast::<[u8; LANE]>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn load_lanes(src: *const u8, _pitch: isize) -> Self {
        // SAFETY: there is one lane.
        unsafe { Self::load(src) }
    }

    #[inline(always)]
    unsafe fn store_lanes(self, dst: *mut u8, _pitch: isize) {
        // SAFETY: there is one lane.
        unsafe { self.store(dst) }
    }

    #[inline(always)]
    unsafe fn zip<const W: usize>(self, other: Self) -> [Self; 2] {
        self.shuffle::<W>(other, |i| i % 2 * (LANE / W) + i / 2)
    }

    #[inline(always)]
    unsafe fn unzip<const W: usize>(self, other: Self) -> [Self; 2] {
        self.shuffle::<W>(other, |i| i % (LANE / W) * 2 + i / (LANE / W))
    }
}

impl Wide for Bytes {
    #[inline(always)]
    unsafe fn bypass(self, dst: *mut u8) {
        // SAFETY: the caller's duties are the same.
        unsafe { self.store(dst) }
    }

    #[inline(always)]
    unsafe fn raise(self, other: Self, bias: u8) -> Self {
        Self(from_fn(|at| other.0[at].wrapping_add(bias).max(self.0[at])))
    }

    #[inline(always)]
    unsafe fn join(self, other: Self, bits: u32) -> Self {
        let field = |at| self.pick(&other, at) & ((1 << bits) - 1);
        Self(from_fn(|at| field(2 * at) | field(2 * at + 1) << bits))
    }

    #[inline(always)]
    unsafe fn split(self, bits: u32) -> [Self; 2] {
        let field = |shift: u32| Self(self.0.map(|byte| byte >> shift & ((1 << bits) - 1)));
        // SAFETY: this type needs no special instructions.
        unsafe { field(0).zip::<1>(field(bits)) }
    }
}

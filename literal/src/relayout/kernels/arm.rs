//! The kernel set for 64-bit Arm.

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected;
use std::mem::transmute;

use super::vector::{Vector, Wide};
use super::{Kernels, kernels};

static NEON: Kernels = kernels!(uint8x16_t, "neon");

pub(super) fn available() -> impl Iterator<Item = &'static Kernels> {
    is_aarch64_feature_detected!("neon").then_some(&NEON).into_iter()
}

/// Applies two shuffles of wider elements to a pair of registers of bytes.
macro_rules! shuffle {
    ($pair:ident, $first:ident, $second:ident, $wider:ty) => {{
        let [a, b] = transmute::<[uint8x16_t; 2], [$wider; 2]>($pair);
        transmute::<[$wider; 2], [uint8x16_t; 2]>([$first(a, b), $second(a, b)])
    }};
}

impl Vector for uint8x16_t {
    type Lane = Self;

    #[inline(always)]
    unsafe fn load(src: *const u8) -> Self {
        // SAFETY: the caller vouches for the CPU and the bytes.
        unsafe { vld1q_u8(src) }
    }

    #[inline(always)]
    unsafe fn store(self, dst: *mut u8) {
        // SAFETY: the caller vouches for the CPU and the bytes.
        unsafe { vst1q_u8(dst, self) }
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
        let pair = [self, other];
        // SAFETY: the caller vouches for the CPU, and any bytes are valid in any register.
        unsafe {
            match W {
                1 => [vzip1q_u8(self, other), vzip2q_u8(self, other)],
                2 => shuffle!(pair, vzip1q_u16, vzip2q_u16, uint16x8_t),
                4 => shuffle!(pair, vzip1q_u32, vzip2q_u32, uint32x4_t),
                8 => shuffle!(pair, vzip1q_u64, vzip2q_u64, uint64x2_t),
                _ => [self, other],
            }
        }
    }

    #[inline(always)]
    unsafe fn unzip<const W: usize>(self, other: Self) -> [Self; 2] {
        let pair = [self, other];
        // SAFETY: the caller vouches for the CPU, and any bytes are valid in any register.
        unsafe {
            match W {
                1 => [vuzp1q_u8(self, other), vuzp2q_u8(self, other)],
                2 => shuffle!(pair, vuzp1q_u16, vuzp2q_u16, uint16x8_t),
                4 => shuffle!(pair, vuzp1q_u32, vuzp2q_u32, uint32x4_t),
                _ => self.zip::<W>(other),
            }
        }
    }
}

impl Wide for uint8x16_t {
    /// An ordinary store: Arm's cores bypass the cache by themselves once they see whole lines
    /// being written in a row.
    #[inline(always)]
    unsafe fn bypass(self, dst: *mut u8) {
        // SAFETY: the caller's duties are the same.
        unsafe { self.store(dst) }
    }

    #[inline(always)]
    unsafe fn raise(self, other: Self, bias: u8) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe { vmaxq_u8(self, vaddq_u8(other, vdupq_n_u8(bias))) }
    }

    #[inline(always)]
    unsafe fn join(self, other: Self, bits: u32) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let [low, high] = self.unzip::<1>(other);
            let high = vshlq_u8(high, vdupq_n_s8(bits as i8));
            let both = vbslq_u8(vdupq_n_u8((1 << bits) - 1), low, high);
            vandq_u8(both, vdupq_n_u8(u8::MAX >> (8 - 2 * bits)))
        }
    }

    #[inline(always)]
    unsafe fn split(self, bits: u32) -> [Self; 2] {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let mask = vdupq_n_u8((1 << bits) - 1);
            let high = vshlq_u8(self, vdupq_n_s8(-(bits as i8)));
            vandq_u8(self, mask).zip::<1>(vandq_u8(high, mask))
        }
    }
}

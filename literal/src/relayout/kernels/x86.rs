//! The kernel sets for x86-64.

use std::arch::x86_64::*;

use super::vector::{Vector, Wide};
use super::{Kernels, kernels};

static AVX2: Kernels = kernels!(__m256i, "avx2");
static AVX512: Kernels = kernels!(__m512i, "avx512bw");

pub(super) fn available() -> impl Iterator<Item = &'static Kernels> {
    let avx512 = is_x86_feature_detected!("avx512bw").then_some(&AVX512);
    avx512.into_iter().chain(is_x86_feature_detected!("avx2").then_some(&AVX2))
}

/// Byte orders that bring a lane's even elements before its odd ones, for widths 1, 2 and 4.
const EVENS_FIRST: [[u8; 16]; 3] = [
    [0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15],
    [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15],
    [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15],
];

/// The methods that differ between register sizes only in the names of their instructions.
macro_rules! lane_methods {
    ($shuffle:ident, $($width:literal => $low:ident $high:ident),*) => {
        type Lane = __m128i;

        #[inline(always)]
        unsafe fn load(src: *const u8) -> Self {
            // SAFETY: the caller vouches for the bytes.
            unsafe { src.cast::<Self>().read_unaligned() }
        }

        #[inline(always)]
        unsafe fn store(self, dst: *mut u8) {
            // SAFETY: the caller vouches for the bytes.
            unsafe { dst.cast::<Self>().write_unaligned(self) }
        }

        #[inline(always)]
        unsafe fn zip<const W: usize>(self, other: Self) -> [Self; 2] {
            // SAFETY: the caller vouches for the CPU.
            unsafe {
                match W {
                    $($width => [$low(self, other), $high(self, other)],)*
                    _ => [self, other],
                }
            }
        }

        #[inline(always)]
        unsafe fn unzip<const W: usize>(self, other: Self) -> [Self; 2] {
            // SAFETY: the caller vouches for the CPU, and each lane loads the same 16 bytes.
            unsafe {
                let Some(order) = EVENS_FIRST.get(W.ilog2() as usize) else {
                    return self.zip::<W>(other);
                };
                let order = Self::load_lanes(order.as_ptr(), 0);
                $shuffle(self, order).zip::<8>($shuffle(other, order))
            }
        }
    };
}

impl Vector for __m128i {
    lane_methods!(_mm_shuffle_epi8,
        1 => _mm_unpacklo_epi8 _mm_unpackhi_epi8, 2 => _mm_unpacklo_epi16 _mm_unpackhi_epi16,
        4 => _mm_unpacklo_epi32 _mm_unpackhi_epi32, 8 => _mm_unpacklo_epi64 _mm_unpackhi_epi64);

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
}

impl Vector for __m256i {
    lane_methods!(_mm256_shuffle_epi8,
        1 => _mm256_unpacklo_epi8 _mm256_unpackhi_epi8,
        2 => _mm256_unpacklo_epi16 _mm256_unpackhi_epi16,
        4 => _mm256_unpacklo_epi32 _mm256_unpackhi_epi32,
        8 => _mm256_unpacklo_epi64 _mm256_unpackhi_epi64);

    #[inline(always)]
    unsafe fn load_lanes(src: *const u8, pitch: isize) -> Self {
        // SAFETY: the caller vouches for the CPU and for both lanes.
        unsafe { _mm256_loadu2_m128i(src.offset(pitch).cast(), src.cast()) }
    }

    #[inline(always)]
    unsafe fn store_lanes(self, dst: *mut u8, pitch: isize) {
        // SAFETY: the caller vouches for the CPU and for both lanes.
        unsafe { _mm256_storeu2_m128i(dst.offset(pitch).cast(), dst.cast(), self) }
    }
}

impl Wide for __m256i {
    #[inline(always)]
    unsafe fn bypass(self, dst: *mut u8) {
        // SAFETY: the caller vouches for the CPU, the bytes and their alignment.
        unsafe { _mm256_stream_si256(dst.cast(), self) }
    }

    #[inline(always)]
    unsafe fn raise(self, other: Self, bias: u8) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe { _mm256_max_epu8(self, _mm256_add_epi8(other, _mm256_set1_epi8(bias as i8))) }
    }

    #[inline(always)]
    unsafe fn join(self, other: Self, bits: u32) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let mask = _mm256_set1_epi8((1 << bits) - 1);
            let weights = _mm256_set1_epi16(1 | 0x100 << bits);
            let first = _mm256_maddubs_epi16(_mm256_and_si256(self, mask), weights);
            let second = _mm256_maddubs_epi16(_mm256_and_si256(other, mask), weights);
            _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi16(first, second))
        }
    }

    #[inline(always)]
    unsafe fn split(self, bits: u32) -> [Self; 2] {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let mask = _mm256_set1_epi8((1 << bits) - 1);
            let low = _mm256_permute4x64_epi64::<0b11_01_10_00>(self);
            let high = _mm256_srl_epi16(low, _mm_cvtsi32_si128(bits as i32));
            _mm256_and_si256(low, mask).zip::<1>(_mm256_and_si256(high, mask))
        }
    }
}

impl Vector for __m512i {
    lane_methods!(_mm512_shuffle_epi8,
        1 => _mm512_unpacklo_epi8 _mm512_unpackhi_epi8,
        2 => _mm512_unpacklo_epi16 _mm512_unpackhi_epi16,
        4 => _mm512_unpacklo_epi32 _mm512_unpackhi_epi32,
        8 => _mm512_unpacklo_epi64 _mm512_unpackhi_epi64);

    #[inline(always)]
    unsafe fn load_lanes(src: *const u8, pitch: isize) -> Self {
        // SAFETY: the caller vouches for the CPU and for all four lanes.
        unsafe {
            let low = _mm512_castsi256_si512(__m256i::load_lanes(src, pitch));
            _mm512_inserti64x4::<1>(low, __m256i::load_lanes(src.offset(2 * pitch), pitch))
        }
    }

    #[inline(always)]
    unsafe fn store_lanes(self, dst: *mut u8, pitch: isize) {
        // SAFETY: the caller vouches for the CPU and for all four lanes.
        unsafe {
            _mm512_castsi512_si256(self).store_lanes(dst, pitch);
            _mm512_extracti64x4_epi64::<1>(self).store_lanes(dst.offset(2 * pitch), pitch);
        }
    }
}

impl Wide for __m512i {
    #[inline(always)]
    unsafe fn bypass(self, dst: *mut u8) {
        // SAFETY: the caller vouches for the CPU, the bytes and their alignment.
        unsafe { _mm512_stream_si512(dst.cast(), self) }
    }

    #[inline(always)]
    unsafe fn raise(self, other: Self, bias: u8) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe { _mm512_max_epu8(self, _mm512_add_epi8(other, _mm512_set1_epi8(bias as i8))) }
    }

    #[inline(always)]
    unsafe fn join(self, other: Self, bits: u32) -> Self {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let mask = _mm512_set1_epi8((1 << bits) - 1);
            let weights = _mm512_set1_epi16(1 | 0x100 << bits);
            let first = _mm512_maddubs_epi16(_mm512_and_si512(self, mask), weights);
            let second = _mm512_maddubs_epi16(_mm512_and_si512(other, mask), weights);
            let order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
            _mm512_permutexvar_epi64(order, _mm512_packus_epi16(first, second))
        }
    }

    #[inline(always)]
    unsafe fn split(self, bits: u32) -> [Self; 2] {
        // SAFETY: the caller vouches for the CPU.
        unsafe {
            let mask = _mm512_set1_epi8((1 << bits) - 1);
            let low = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), self);
            let high = _mm512_srl_epi16(low, _mm_cvtsi32_si128(bits as i32));
            _mm512_and_si512(low, mask).zip::<1>(_mm512_and_si512(high, mask))
        }
    }
}

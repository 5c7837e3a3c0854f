//! Casts among the floating-point formats, bit for bit as NumPy and ml_dtypes make them.
//!
//! Every cast widens to `f32`, which is exact, and rounds once from there. The code only selects and
//! never branches on a value, so a loop over it compiles to vectors once the formats are constants.
//! No result depends on whether the CPU flushes subnormals.

use bufferry_shape::PrimitiveType;

/// An element type that can be cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    F32,
    F16,
    BF16,
    E4M3FN,
    E5M2,
}

/// The bits of an `f32`'s fraction, and its infinity.
const FRACTION: u32 = 23;
const INFINITY: u32 = 0xFF << FRACTION;

impl Format {
    pub fn of(element_type: PrimitiveType) -> Option<Self> {
        match element_type {
            PrimitiveType::F32 => Some(Self::F32),
            PrimitiveType::F16 => Some(Self::F16),
            PrimitiveType::BF16 => Some(Self::BF16),
            PrimitiveType::F8E4M3FN => Some(Self::E4M3FN),
            PrimitiveType::F8E5M2 => Some(Self::E5M2),
            _ => None,
        }
    }

    /// The bits of the exponent and of the fraction.
    #[inline(always)]
    const fn fields(self) -> (u32, u32) {
        match self {
            Self::F32 => (8, FRACTION),
            Self::F16 => (5, 10),
            Self::BF16 => (8, 7),
            Self::E4M3FN => (4, 3),
            Self::E5M2 => (5, 2),
        }
    }

    /// The bytes of an element.
    #[inline(always)]
    pub const fn width(self) -> usize {
        let (exponent, fraction) = self.fields();
        (1 + exponent + fraction) as usize / 8
    }

    /// The lowest magnitude that is not finite: infinity, or NaN in a format that has none.
    #[inline(always)]
    const fn beyond(self) -> u32 {
        let (exponent, fraction) = self.fields();
        if matches!(self, Self::E4M3FN) { 0x7F } else { ((1 << exponent) - 1) << fraction }
    }

    /// What an `f32`'s exponent field has more than this format's, in its place in an `f32`.
    #[inline(always)]
    const fn rebias(self) -> u32 {
        (128 - (1 << (self.fields().0 - 1))) << FRACTION
    }

    /// The bits in `to` of the element with these bits.
    #[inline(always)]
    pub fn cast(self, to: Self, bits: u32) -> u32 {
        let [from_sign, to_sign] = [8 * self.width() - 1, 8 * to.width() - 1];
        let wide = self.widen(bits & ((1 << from_sign) - 1));
        let fraction = to.fields().1;
        // NumPy's casts, and the shift from `bf16`, keep what fits of a payload. All others give the quiet NaN.
        let payload = match (self, to) {
            (Self::F32, Self::F16) | (Self::F16 | Self::BF16, Self::F32) => {
                ((wide & !INFINITY) >> (FRACTION - fraction)).max(1)
            }
            _ => 1 << (fraction - 1),
        };
        let magnitude =
            if wide as i32 > INFINITY as i32 { to.beyond() | payload } else { to.round(wide) };
        bits >> from_sign << to_sign | magnitude
    }

    /// The `f32` of a magnitude.
    #[inline(always)]
    fn widen(self, magnitude: u32) -> u32 {
        let fraction = self.fields().1;
        let shifted = magnitude << (FRACTION - fraction);
        if self.rebias() == 0 {
            return shifted;
        }
        // A subnormal is given the leading 1 of the least normal number, which is then taken off.
        let least = self.rebias() + (1 << FRACTION);
        let subnormal = (f32::from_bits(shifted + least) - f32::from_bits(least)).to_bits();
        let finite = if magnitude < 1 << fraction { subnormal } else { shifted + self.rebias() };
        if magnitude < self.beyond() { finite } else { shifted | INFINITY }
    }

    /// The nearest magnitude to that of an `f32` that is no NaN, and the even one in a tie.
    #[inline(always)]
    fn round(self, wide: u32) -> u32 {
        let dropped = FRACTION - self.fields().1;
        if dropped == 0 {
            return wide;
        }
        let almost_half = (1 << (dropped - 1)) - 1 + (wide >> dropped & 1);
        let normal = (wide + almost_half).wrapping_sub(self.rebias()) >> dropped;
        if self.rebias() == 0 {
            return normal;
        }
        // The last bit of this power of two is worth the least subnormal, so adding it does the rounding.
        let least = self.rebias() + (1 << FRACTION);
        let anchor = least + (dropped << FRACTION);
        let sum = f32::from_bits(wide) + f32::from_bits(anchor);
        let subnormal = sum.to_bits().wrapping_sub(anchor);
        if (wide as i32) < least as i32 { subnormal } else { normal.min(self.beyond()) }
    }
}

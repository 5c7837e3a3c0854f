//! Floating-point elements as XLA prints them.

use std::fmt::{self, Write};

use bufferry_shape::PrimitiveType;

/// How a floating-point type spends its bits.
#[derive(Clone, Copy)]
pub(super) struct Format {
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
}

#[derive(Clone, Copy, PartialEq)]
enum Specials {
    /// The highest exponent is for infinities and NaNs.
    Ieee,
    /// There are no infinities, and NaN is all ones.
    NanIsAllOnes,
    /// There are no infinities, and NaN takes the place of negative zero.
    NanIsNegativeZero,
    /// Every value is finite.
    None,
}

impl Format {
    /// The format of a float, or of each half of a complex number.
    pub(super) fn of(element_type: PrimitiveType) -> Option<Self> {
        use PrimitiveType as T;
        let (exponent_bits, mantissa_bits, bias, specials) = match element_type {
            T::F4E2M1FN => (2, 1, 1, Specials::None),
            T::F6E2M3FN => (2, 3, 1, Specials::None),
            T::F6E3M2FN => (3, 2, 3, Specials::None),
            T::F8E3M4 => (3, 4, 3, Specials::Ieee),
            T::F8E4M3 => (4, 3, 7, Specials::Ieee),
            T::F8E4M3FN => (4, 3, 7, Specials::NanIsAllOnes),
            T::F8E4M3FNUZ => (4, 3, 8, Specials::NanIsNegativeZero),
            T::F8E4M3B11FNUZ => (4, 3, 11, Specials::NanIsNegativeZero),
            T::F8E5M2 => (5, 2, 15, Specials::Ieee),
            T::F8E5M2FNUZ => (5, 2, 16, Specials::NanIsNegativeZero),
            T::F8E8M0FNU => (8, 0, 127, Specials::NanIsAllOnes),
            T::BF16 => (8, 7, 127, Specials::Ieee),
            T::F16 => (5, 10, 15, Specials::Ieee),
            T::F32 | T::C64 => (8, 23, 127, Specials::Ieee),
            T::F64 | T::C128 => (11, 52, 1023, Specials::Ieee),
            _ => return None,
        };
        Some(Self { exponent_bits, mantissa_bits, bias, specials })
    }

    /// Writes the number with these bits, of which the unused ones must be clear.
    pub(super) fn write(self, out: &mut impl Write, bits: u64) -> fmt::Result {
        let magnitude_bits = self.exponent_bits + self.mantissa_bits;
        let (negative, magnitude) = (bits >> magnitude_bits != 0, bits & ones(magnitude_bits));
        let (exponent, mantissa) =
            (magnitude >> self.mantissa_bits, bits & ones(self.mantissa_bits));
        out.write_str(if negative { "-" } else { "" })?;
        match self.specials {
            Specials::Ieee if exponent == ones(self.exponent_bits) => match mantissa {
                0 => out.write_str("inf"),
                quiet if quiet == 1 << (self.mantissa_bits - 1) => out.write_str("nan"),
                payload => write!(out, "nan({payload:#x})"),
            },
            Specials::NanIsAllOnes if magnitude == ones(magnitude_bits) => out.write_str("nan"),
            Specials::NanIsNegativeZero if negative && magnitude == 0 => out.write_str("nan"),
            _ => {
                let value = self.value(exponent, mantissa);
                write_general(out, value, self.digits(value))
            }
        }
    }

    fn value(self, exponent: u64, mantissa: u64) -> f64 {
        if self.mantissa_bits == f64::MANTISSA_DIGITS - 1 {
            return f64::from_bits(exponent << self.mantissa_bits | mantissa);
        }
        let is_subnormal = exponent == 0 && self.mantissa_bits > 0;
        let (significand, exponent) = if is_subnormal {
            (mantissa, 1)
        } else {
            (1 << self.mantissa_bits | mantissa, exponent)
        };
        let power = exponent as i32 - self.bias - self.mantissa_bits as i32;
        significand as f64 * f64::from_bits(((power + 1023) as u64) << 52)
    }

    /// Enough digits to tell any two values apart. `f32` and `f64` take fewer where those read back.
    fn digits(self, value: f64) -> usize {
        let rounded = |digits: usize| format!("{value:.*e}", digits - 1);
        match self.mantissa_bits + 1 {
            f32::MANTISSA_DIGITS if rounded(6).parse() == Ok(value as f32) => 6,
            f64::MANTISSA_DIGITS if rounded(15).parse() == Ok(value) => 15,
            precision => 2 + (f64::from(precision) * std::f64::consts::LOG10_2) as usize,
        }
    }
}

fn ones(count: u32) -> u64 {
    (1 << count) - 1
}

/// Writes a finite, non-negative number as C's `%.*g` does.
fn write_general(out: &mut impl Write, value: f64, digits: usize) -> fmt::Result {
    let scientific = format!("{value:.*e}", digits - 1);
    let (significand, exponent) = scientific.split_once('e').ok_or(fmt::Error)?;
    let exponent: i32 = exponent.parse().map_err(|_| fmt::Error)?;
    if (-4..digits as i32).contains(&exponent) {
        let decimals = (digits as i32 - 1 - exponent) as usize;
        out.write_str(trim_fraction(&format!("{value:.decimals$}")))
    } else {
        write!(out, "{}e{exponent:+03}", trim_fraction(significand))
    }
}

fn trim_fraction(number: &str) -> &str {
    if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { number }
}

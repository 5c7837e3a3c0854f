//! How each floating-point format lays out its bits.

use super::Float;

/// `Format` in the kernel's source. The bit patterns leave out the sign.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Format {
    /// In bytes.
    pub width: u32,
    /// The bits below the exponent.
    pub mantissa: u32,
    pub bias: u32,
    /// What follows the largest finite number: infinity, or NaN where there is none.
    pub limit: u32,
    /// The quiet NaN.
    pub nan: u32,
}

impl Format {
    pub fn of(float: Float) -> Self {
        let (mantissa, bias, limit, nan) = match float {
            Float::F32 => (23, 127, 0x7F80_0000, 0x7FC0_0000),
            Float::F16 => (10, 15, 0x7C00, 0x7E00),
            Float::BF16 => (7, 127, 0x7F80, 0x7FC0),
            Float::F8E4M3FN => (3, 7, 0x7F, 0x7F),
            Float::F8E5M2 => (2, 15, 0x7C, 0x7E),
        };
        Self { width: float.width() as u32, mantissa, bias, limit, nan }
    }
}

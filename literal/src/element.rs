//! The Rust types that stand for element types.

use bufferry_shape::PrimitiveType;
use half::{bf16, f16};
use num_complex::Complex;

use crate::{LeafError, f8e4m3fn, f8e5m2};

/// A Rust type that stands for an element type. This trait is sealed.
///
/// `u8` also stands for the bits of `pred`, of the floats of at most 8 bits, and of the integers of
/// fewer. `i8` also stands for the values of `s1`, `s2` and `s4`, except in slices
/// that a literal lends or writes to, since stored elements are not sign-extended.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The element type of an array of `Self`.
    const TYPE: PrimitiveType;
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {
        /// Reads a value from exactly its size in bytes, whatever their contents and alignment.
        fn read(bytes: &[u8]) -> Self;
    }
}

macro_rules! plain_elements {
    ($($rust:ty => $xla:ident),* $(,)?) => {$(
        impl Element for $rust {
            const TYPE: PrimitiveType = PrimitiveType::$xla;
        }

        impl sealed::Sealed for $rust {
            #[inline]
            fn read(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }
    )*};
}

plain_elements! {
    i8 => S8, i16 => S16, i32 => S32, i64 => S64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f8e4m3fn => F8E4M3FN, f8e5m2 => F8E5M2,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    Complex<f32> => C64, Complex<f64> => C128,
}

impl Element for bool {
    const TYPE: PrimitiveType = PrimitiveType::Pred;
}

impl sealed::Sealed for bool {
    #[inline]
    fn read(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}

/// Checks that the stored bytes of `stored` elements can be seen as `T`s.
#[inline]
pub(crate) fn check_bits<T: Element>(stored: PrimitiveType) -> Result<(), LeafError> {
    let raw_bits = T::TYPE == PrimitiveType::U8 && stored.byte_width() == 1;
    if T::TYPE == stored || (raw_bits && stored != PrimitiveType::S8) {
        Ok(())
    } else {
        Err(LeafError::ElementType { expected: stored, given: T::TYPE })
    }
}

/// Checks that `T` can hold the values of `stored` elements.
#[inline]
pub(crate) fn check_value<T: Element>(stored: PrimitiveType) -> Result<(), LeafError> {
    if extends_sign::<T>(stored) { Ok(()) } else { check_bits::<T>(stored) }
}

fn extends_sign<T: Element>(stored: PrimitiveType) -> bool {
    use PrimitiveType::{S1, S2, S4, S8};
    T::TYPE == S8 && matches!(stored, S1 | S2 | S4)
}

/// Whether different bytes can spell one value.
#[inline]
pub(crate) fn has_many_spellings(stored: PrimitiveType) -> bool {
    stored == PrimitiveType::Pred || stored.bit_width() < 8
}

/// The one spelling of a one-byte element: `pred` as 0 or 1, and unused bits clear.
#[inline]
pub(crate) fn canonical(stored: PrimitiveType, byte: u8) -> u8 {
    match stored {
        PrimitiveType::Pred => u8::from(byte != 0),
        _ => byte & (u8::MAX >> (8 - stored.bit_width())),
    }
}

/// The value of the element in `bytes`. `T` must have passed [`check_value`].
#[inline]
pub(crate) fn decode<T: Element>(stored: PrimitiveType, bytes: &[u8]) -> T {
    if size_of::<T>() > 1 {
        T::read(bytes)
    } else if extends_sign::<T>(stored) {
        let unused = 8 - stored.bit_width();
        T::read(&[((bytes[0] << unused) as i8 >> unused) as u8])
    } else {
        T::read(&[canonical(stored, bytes[0])])
    }
}

/// Stores `value` in the element in `bytes`. `T` must have passed [`check_value`].
pub(crate) fn encode<T: Element>(
    stored: PrimitiveType,
    value: T,
    bytes: &mut [u8],
) -> Result<(), LeafError> {
    let given = bytemuck::bytes_of(&value);
    if stored.bit_width() >= 8 {
        bytes.copy_from_slice(given);
        return Ok(());
    }
    let byte = given[0];
    if bytemuck::bytes_of(&decode::<T>(stored, given)) != given {
        let value = if extends_sign::<T>(stored) { i16::from(byte as i8) } else { i16::from(byte) };
        return Err(LeafError::ValueOutOfRange { value });
    }
    bytes[0] = canonical(stored, byte);
    Ok(())
}

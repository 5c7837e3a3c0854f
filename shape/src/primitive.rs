//! The element types of arrays.

use std::fmt;

macro_rules! primitive_types {
    ($($(#[$doc:meta])* $variant:ident = $number:literal, $name:literal, $bits:literal;)*) => {
        /// The type of an array's elements.
        ///
        /// XLA's enum also names tuples, tokens and buffers. Here those are a
        /// [`ShapeKind`](crate::ShapeKind).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum PrimitiveType {
            $($(#[$doc])* $variant = $number,)*
        }

        impl PrimitiveType {
            /// Every element type.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The name in XLA's text, such as `bf16`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The type with this name in XLA's text.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The type with this number in XLA's `PrimitiveType` enum.
            pub const fn from_xla_number(number: i32) -> Option<Self> {
                match number {
                    $($number => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The bits that carry the value. `pred` has 8, since all of its byte is significant.
            #[inline]
            pub const fn bit_width(self) -> u32 {
                match self {
                    $(Self::$variant => $bits,)*
                }
            }
        }
    };
}

primitive_types! {
    /// A boolean. It takes a whole byte, and any byte but 0 means true.
    Pred = 1, "pred", 8;
    /// A signed integer of 1 bit.
    S1 = 30, "s1", 1;
    /// A signed integer of 2 bits.
    S2 = 26, "s2", 2;
    /// A signed integer of 4 bits.
    S4 = 21, "s4", 4;
    /// A signed integer of 8 bits.
    S8 = 2, "s8", 8;
    /// A signed integer of 16 bits.
    S16 = 3, "s16", 16;
    /// A signed integer of 32 bits.
    S32 = 4, "s32", 32;
    /// A signed integer of 64 bits.
    S64 = 5, "s64", 64;
    /// An unsigned integer of 1 bit.
    U1 = 31, "u1", 1;
    /// An unsigned integer of 2 bits.
    U2 = 27, "u2", 2;
    /// An unsigned integer of 4 bits.
    U4 = 22, "u4", 4;
    /// An unsigned integer of 8 bits.
    U8 = 6, "u8", 8;
    /// An unsigned integer of 16 bits.
    U16 = 7, "u16", 16;
    /// An unsigned integer of 32 bits.
    U32 = 8, "u32", 32;
    /// An unsigned integer of 64 bits.
    U64 = 9, "u64", 64;
    /// A finite 4-bit float: 2 exponent bits, 1 mantissa bit.
    F4E2M1FN = 32, "f4e2m1fn", 4;
    /// A finite 6-bit float: 2 exponent bits, 3 mantissa bits.
    F6E2M3FN = 36, "f6e2m3fn", 6;
    /// A finite 6-bit float: 3 exponent bits, 2 mantissa bits.
    F6E3M2FN = 35, "f6e3m2fn", 6;
    /// An 8-bit float: 3 exponent bits, 4 mantissa bits.
    F8E3M4 = 29, "f8e3m4", 8;
    /// An 8-bit float: 4 exponent bits, 3 mantissa bits.
    F8E4M3 = 28, "f8e4m3", 8;
    /// Like `f8e4m3`, without infinities.
    F8E4M3FN = 20, "f8e4m3fn", 8;
    /// Like `f8e4m3`, without infinities or negative zero.
    F8E4M3FNUZ = 25, "f8e4m3fnuz", 8;
    /// Like `f8e4m3fnuz`, with an exponent bias of 11.
    F8E4M3B11FNUZ = 23, "f8e4m3b11fnuz", 8;
    /// An 8-bit float: 5 exponent bits, 2 mantissa bits.
    F8E5M2 = 19, "f8e5m2", 8;
    /// Like `f8e5m2`, without infinities or negative zero.
    F8E5M2FNUZ = 24, "f8e5m2fnuz", 8;
    /// An unsigned power of two: 8 exponent bits.
    F8E8M0FNU = 33, "f8e8m0fnu", 8;
    /// The upper half of an `f32`.
    BF16 = 16, "bf16", 16;
    /// IEEE 754 half precision.
    F16 = 10, "f16", 16;
    /// IEEE 754 single precision.
    F32 = 11, "f32", 32;
    /// IEEE 754 double precision.
    F64 = 12, "f64", 64;
    /// A complex number of two `f32`, real part first.
    C64 = 15, "c64", 64;
    /// A complex number of two `f64`, real part first.
    C128 = 18, "c128", 128;
}

impl PrimitiveType {
    /// The number in XLA's `PrimitiveType` enum.
    #[inline]
    pub const fn xla_number(self) -> i32 {
        self as i32
    }

    /// The bytes that an element takes on the host. A sub-byte element takes one.
    #[inline]
    pub const fn byte_width(self) -> usize {
        self.bit_width().div_ceil(8) as usize
    }

    /// Whether a device may hold several elements in a byte: the types of 1, 2 and 4 bits.
    #[inline]
    pub const fn is_packable(self) -> bool {
        matches!(self.bit_width(), 1 | 2 | 4)
    }
}

impl fmt::Display for PrimitiveType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

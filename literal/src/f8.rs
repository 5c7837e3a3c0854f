//! The Rust types of the two common 8-bit floats.

use std::cmp::Ordering;
use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::float::Format;

macro_rules! float8 {
    ($($(#[$doc:meta])* $name:ident: $format:expr;)*) => {$(
        $(#[$doc])*
        ///
        /// It compares and prints as its `f32` does, and has no arithmetic.
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[allow(non_camel_case_types, reason = "named as in a shape, like `f32` and `bf16`")]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The number with these bits.
            #[inline]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            #[inline]
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest number, and the even one in a tie.
            #[inline]
            pub fn from_f32(value: f32) -> Self {
                Self(Format::F32.cast($format, value.to_bits()) as u8)
            }

            /// Its exact value.
            #[inline]
            pub fn to_f32(self) -> f32 {
                f32::from_bits($format.cast(Format::F32, self.0.into()))
            }
        }

        impl From<$name> for f32 {
            #[inline]
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    )*};
}

float8! {
    /// A float with 4 bits of exponent and 3 of fraction. It has no infinity: what rounds past 448 becomes NaN.
    ///
    /// ```
    /// use bufferry_literal::f8e4m3fn;
    ///
    /// assert_eq!(f8e4m3fn::from_f32(17.0).to_f32(), 16.0);
    /// assert!(f8e4m3fn::from_f32(465.0).to_f32().is_nan());
    /// ```
    f8e4m3fn: Format::E4M3FN;
    /// A float with 5 bits of exponent and 2 of fraction. What rounds past 57,344 becomes infinity.
    f8e5m2: Format::E5M2;
}

//! Element types.

#![allow(missing_docs, reason = "the names are those of XLA's text")]

use bufferry::PrimitiveType;

use super::arguments::unknown;
use super::error::{Failure, Result};

/// The type of an array's elements, by its number in XLA's `PrimitiveType`. On the host, an element of fewer than
/// 8 bits takes the low bits of a byte.
pub type BufferryType = i32;
pub const BUFFERRY_PRED: BufferryType = 1;
pub const BUFFERRY_S1: BufferryType = 30;
pub const BUFFERRY_S2: BufferryType = 26;
pub const BUFFERRY_S4: BufferryType = 21;
pub const BUFFERRY_S8: BufferryType = 2;
pub const BUFFERRY_S16: BufferryType = 3;
pub const BUFFERRY_S32: BufferryType = 4;
pub const BUFFERRY_S64: BufferryType = 5;
pub const BUFFERRY_U1: BufferryType = 31;
pub const BUFFERRY_U2: BufferryType = 27;
pub const BUFFERRY_U4: BufferryType = 22;
pub const BUFFERRY_U8: BufferryType = 6;
pub const BUFFERRY_U16: BufferryType = 7;
pub const BUFFERRY_U32: BufferryType = 8;
pub const BUFFERRY_U64: BufferryType = 9;
pub const BUFFERRY_F4E2M1FN: BufferryType = 32;
pub const BUFFERRY_F6E2M3FN: BufferryType = 36;
pub const BUFFERRY_F6E3M2FN: BufferryType = 35;
pub const BUFFERRY_F8E3M4: BufferryType = 29;
pub const BUFFERRY_F8E4M3: BufferryType = 28;
pub const BUFFERRY_F8E4M3FN: BufferryType = 20;
pub const BUFFERRY_F8E4M3FNUZ: BufferryType = 25;
pub const BUFFERRY_F8E4M3B11FNUZ: BufferryType = 23;
pub const BUFFERRY_F8E5M2: BufferryType = 19;
pub const BUFFERRY_F8E5M2FNUZ: BufferryType = 24;
pub const BUFFERRY_F8E8M0FNU: BufferryType = 33;
pub const BUFFERRY_BF16: BufferryType = 16;
pub const BUFFERRY_F16: BufferryType = 10;
pub const BUFFERRY_F32: BufferryType = 11;
pub const BUFFERRY_F64: BufferryType = 12;
pub const BUFFERRY_C64: BufferryType = 15;
pub const BUFFERRY_C128: BufferryType = 18;

/// The `cast` of the argument `owner`.
#[inline]
pub(super) fn cast_type(cast: i64, owner: &str) -> Result<Option<PrimitiveType>> {
    let known = || cast.try_into().ok().and_then(PrimitiveType::from_xla_number);
    let to = || known().ok_or_else(|| unknown(&format!("{owner}.cast"), cast, "BufferryType"));
    (cast != 0).then(to).transpose()
}

#[inline]
pub(super) fn refuse_cast(cast: Option<PrimitiveType>, owner: &str) -> Result<()> {
    let Some(to) = cast else { return Ok(()) };
    Err(Failure::invalid(format_args!(
        "`{owner}.cast` is {to}, but only the source of an upload, of a copy, or of a download from one device can be cast"
    )))
}

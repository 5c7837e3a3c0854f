//! What PJRT and the XLA FFI share: statuses, pointers, and C declarations that can be checked against a header.

mod declare;
mod given;
mod pointer;
mod status;

pub use self::declare::{Constant, Declared, Field, Role, Struct};
pub(crate) use self::declare::{c_enum, c_structs};
pub(crate) use self::given::Given;
pub use self::pointer::{List, Ref};
pub use self::status::Code;
#[cfg(test)]
pub(crate) use self::status::tests::refused_for;
pub(crate) use self::status::{Result, Status};

use bufferry::{ArrayShape, PrimitiveType};

/// A size or an offset, which C gives as a signed number.
pub(crate) fn unsigned(what: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| Status::invalid(format!("{what} is negative: {value}")))
}

pub(crate) fn text<'a>(what: &str, bytes: &'a [u8]) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|error| Status::invalid(format!("{what} is not UTF-8: {error}")))
}

/// A row-major array.
pub(crate) fn array_of(element_type: PrimitiveType, dimensions: &[i64]) -> Result<ArrayShape> {
    dimensions.iter().try_for_each(|&size| unsigned("a dimension", size).map(drop))?;
    const { assert!(size_of::<usize>() == size_of::<i64>()) };
    // SAFETY: the two types have one size, and none is negative, so each reads the same as a `usize`.
    let sizes = unsafe {
        std::slice::from_raw_parts(dimensions.as_ptr().cast::<usize>(), dimensions.len())
    };
    Ok(ArrayShape::new(element_type, sizes)?)
}

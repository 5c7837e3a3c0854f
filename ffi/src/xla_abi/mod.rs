//! What PJRT and the XLA FFI share: statuses, pointers, and C declarations that can be checked against a header.

mod declare;
mod pointer;
mod status;

pub use self::declare::{Constant, Declared, Field, Role, Struct};
pub(crate) use self::declare::{c_enum, c_structs};
pub use self::pointer::{List, Ref};
pub use self::status::Code;
pub(crate) use self::status::{Result, Status};

use bufferry::{ArrayShape, MAX_RANK, PrimitiveType, ShapeError};

/// A size or an offset, which C gives as a signed number.
pub(crate) fn unsigned(what: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| Status::invalid(format!("{what} is negative: {value}")))
}

/// A row-major array.
pub(crate) fn array_of(element_type: PrimitiveType, dimensions: &[i64]) -> Result<ArrayShape> {
    let mut sizes = [0; MAX_RANK];
    let sizes = sizes.get_mut(..dimensions.len()).ok_or(ShapeError::RankTooHigh)?;
    for (size, &given) in sizes.iter_mut().zip(dimensions) {
        *size = unsigned("a dimension", given)?;
    }
    Ok(ArrayShape::new(element_type, sizes)?)
}

//! XLA's `ShapeProto` and `LiteralProto`, as serialized bytes.

use std::ffi::c_void;
use std::ptr;

use bufferry::{LiteralProtoError, OwnedLiteral, Shape};

use super::arguments::{array, required};
use super::call::{create, free};
use super::element::refuse_cast;
use super::error::Failure;
use super::{
    BUFFERRY_UNSUPPORTED, BufferryError, BufferryLiteral, BufferryOwnedLiteral, BufferryShape,
};

/// A serialized message.
#[derive(Debug)]
pub struct BufferryBytes(Vec<u8>);

/// Where the bytes are. `size`, which may be null, gets how many there are. Null `bytes` have none.
///
/// Ownership: they live as long as `bytes`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_bytes_data(
    bytes: Option<&BufferryBytes>,
    size: Option<&mut usize>,
) -> *const c_void {
    *size.unwrap_or(&mut 0) = bytes.map_or(0, |bytes| bytes.0.len());
    bytes.map_or(ptr::null(), |bytes| bytes.0.as_ptr().cast())
}

/// Frees a message.
///
/// Ownership: takes `bytes`.
/// Threads: exclusive use of `bytes`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_bytes_free(bytes: Option<Box<BufferryBytes>>) {
    free(bytes);
}

/// The shape's `ShapeProto`, byte for byte as XLA writes it.
///
/// Ownership: the caller frees `*proto`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_shape_to_proto(
    shape: Option<&BufferryShape>,
    proto: Option<&mut *mut BufferryBytes>,
) -> Option<Box<BufferryError>> {
    create(proto, "proto", || Ok(BufferryBytes(required(shape, "shape")?.0.to_proto())))
}

/// Reads the `ShapeProto` in the `size` bytes at `data`. An array without a layout is row-major.
///
/// Ownership: the caller frees `*shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_shape_from_proto(
    data: *const c_void,
    size: usize,
    shape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(shape, "shape", || {
        // SAFETY: the header's rules.
        let bytes = unsafe { array(data.cast(), size, "data") }?;
        Shape::from_proto(bytes).map(BufferryShape).map_err(Failure::invalid)
    })
}

/// The literal's `LiteralProto`, byte for byte as XLA writes it. One of 2 GiB or more, or of a type that the message
/// has no field for, gives `BUFFERRY_UNSUPPORTED`.
///
/// Ownership: nothing writes the leaves' bytes meanwhile, not even the gaps between strides. The caller frees `*proto`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_literal_to_proto(
    literal: *const BufferryLiteral,
    proto: Option<&mut *mut BufferryBytes>,
) -> Option<Box<BufferryError>> {
    create(proto, "proto", || {
        // SAFETY: the header's rules, by which all of the bytes may be read.
        let (literal, cast) = unsafe { BufferryLiteral::source(literal) }?;
        refuse_cast(cast, "literal")?;
        literal.to_proto().map(BufferryBytes).map_err(failure)
    })
}

/// Reads the `LiteralProto` in the `size` bytes at `data`. Of each layout, only the dimension order is kept.
///
/// Ownership: the caller frees `*owned`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_owned_literal_from_proto(
    data: *const c_void,
    size: usize,
    owned: Option<&mut *mut BufferryOwnedLiteral>,
) -> Option<Box<BufferryError>> {
    create(owned, "owned", || {
        // SAFETY: the header's rules.
        let bytes = unsafe { array(data.cast(), size, "data") }?;
        Ok(OwnedLiteral::from_proto(bytes).map_err(failure)?.into())
    })
}

fn failure(error: LiteralProtoError) -> Failure {
    match error {
        LiteralProtoError::Literal(cause) => cause.into(),
        LiteralProtoError::TooLarge | LiteralProtoError::NoField { .. } => {
            Failure::new(BUFFERRY_UNSUPPORTED, error)
        }
        _ => Failure::invalid(error),
    }
}

//! Building shapes, and looking into them.

use std::ffi::c_char;
use std::ptr;

use bufferry::{ArrayShape, Layout, PrimitiveType, Shape, ShapeKind};

use super::arguments::{self, array, required, unknown, write_text};
use super::call::{call, create, free};
use super::error::{Failure, Result};
use super::versioned::Versioned;
use super::{BufferryError, BufferryType};

/// A tree of tuples whose leaves are arrays, with their layouts, and tokens. It never changes.
#[derive(Debug)]
pub struct BufferryShape(pub Shape);

/// What a shape is.
pub type BufferryShapeKind = i32;
/// An array.
pub const BUFFERRY_SHAPE_ARRAY: BufferryShapeKind = 1;
/// A tuple.
pub const BUFFERRY_SHAPE_TUPLE: BufferryShapeKind = 2;
/// A token, which has no bytes.
pub const BUFFERRY_SHAPE_TOKEN: BufferryShapeKind = 3;
/// `opaque[]` or `b(..)`, which cannot be transferred.
pub const BUFFERRY_SHAPE_OTHER: BufferryShapeKind = 4;

/// Facts about a shape. Those of an array are zero for any other kind.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryShapeInfo {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// What it is.
    pub kind: BufferryShapeKind,
    /// An array's element type.
    pub element_type: BufferryType,
    /// Bit `i` is set if an array's dimension `i` is dynamic.
    pub dynamic_dimensions: u64,
    /// An array's number of dimensions.
    pub rank: usize,
    /// The size, or the bound, of each of them.
    pub dimensions: *const usize,
    /// Their order in memory, fastest-varying first.
    pub minor_to_major: *const usize,
    /// The size of an array in dense host memory.
    pub host_bytes: usize,
    /// The size of an array on a device, with its padding, packing and dynamic sizes.
    pub device_bytes: usize,
    /// A tuple's number of elements.
    pub child_count: usize,
    /// The number of leaves. Every list of leaves is in the order of the shape's text.
    pub leaf_count: usize,
}

// SAFETY: it is all integers and pointers, and the two halves make a word.
unsafe impl Versioned for BufferryShapeInfo {}

/// Parses XLA's text, such as `(f32[3,5]{0,1:T(2,2)}, s4[<=7], token[])`. It can express every layout.
///
/// Ownership: the caller frees `*shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_shape_parse(
    text: *const c_char,
    shape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    create(shape, "shape", || Ok(BufferryShape(unsafe { arguments::text(text, "text") }?.parse()?)))
}

/// A static array. `minor_to_major` has `rank` entries, or is null for row-major order.
///
/// Ownership: the caller frees `*shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_shape_array(
    element_type: BufferryType,
    dimensions: *const usize,
    rank: usize,
    minor_to_major: *const usize,
    shape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(shape, "shape", || {
        let element_type = PrimitiveType::from_xla_number(element_type)
            .ok_or_else(|| unknown("element_type", element_type, "BufferryType"))?;
        // SAFETY: the header's rules.
        let mut made =
            ArrayShape::new(element_type, unsafe { array(dimensions, rank, "dimensions") }?)?;
        if !minor_to_major.is_null() {
            // SAFETY: the header's rules.
            let order = unsafe { array(minor_to_major, rank, "minor_to_major") }?;
            made = made.with_layout(Layout::new(order))?;
        }
        Ok(BufferryShape(made.into()))
    })
}

/// An array with another layout, which is XLA's text for one, such as `{0,1:T(8,128)}`.
///
/// Ownership: the caller frees `*result`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_shape_with_layout(
    shape: Option<&BufferryShape>,
    layout: *const c_char,
    result: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(result, "result", || {
        let shape = &required(shape, "shape")?.0;
        let array = shape.as_array().ok_or_else(|| unknown("shape", shape.brief(), "array"))?;
        // SAFETY: the header's rules.
        let layout = unsafe { arguments::text(layout, "layout") }?.parse()?;
        Ok(BufferryShape(array.clone().with_layout(layout)?.into()))
    })
}

/// The shape that a download gives a buffer of this one: of each layout, only the dimension order is kept.
///
/// Ownership: the caller frees `*host_shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_shape_to_host(
    shape: Option<&BufferryShape>,
    host_shape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(host_shape, "host_shape", || {
        Ok(BufferryShape(required(shape, "shape")?.0.to_host_shape()))
    })
}

/// A tuple of `count` shapes.
///
/// Ownership: borrows `children`. The caller frees `*shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_shape_tuple(
    children: *const Option<&BufferryShape>,
    count: usize,
    shape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(shape, "shape", || {
        // SAFETY: the header's rules.
        let children = unsafe { array(children, count, "children") }?.iter().enumerate();
        let children = children.map(|(position, child)| {
            let child =
                child.ok_or_else(|| arguments::null(format_args!("children[{position}]")))?;
            Ok(child.0.clone())
        });
        Ok(BufferryShape(Shape::tuple(children.collect::<Result<Vec<_>>>()?)?))
    })
}

/// The shape that a path of `depth` tuple positions leads to. With a depth of 0, that is a copy of the handle.
///
/// Ownership: the caller frees `*subshape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_shape_subshape(
    shape: Option<&BufferryShape>,
    index: *const usize,
    depth: usize,
    subshape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(subshape, "subshape", || {
        // SAFETY: the header's rules.
        let index = unsafe { array(index, depth, "index") }?;
        Ok(BufferryShape(required(shape, "shape")?.0.subshape(index)?.clone()))
    })
}

/// The shape of the leaf at `position` among all of the leaves.
///
/// Ownership: the caller frees `*leaf`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_shape_leaf(
    shape: Option<&BufferryShape>,
    position: usize,
    leaf: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(leaf, "leaf", || {
        let shape = &required(shape, "shape")?.0;
        let missing = || Failure::invalid(format_args!("{} has no leaf {position}", shape.brief()));
        Ok(BufferryShape(shape.leaves().get(position).ok_or_else(missing)?.clone()))
    })
}

/// Fills `info`.
///
/// Ownership: its arrays live as long as `shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_shape_info(
    shape: Option<&BufferryShape>,
    info: *mut BufferryShapeInfo,
) -> Option<Box<BufferryError>> {
    call(|| {
        let shape = &required(shape, "shape")?.0;
        let array = shape.as_array();
        let rank = array.map_or(0, ArrayShape::rank);
        let is_dynamic =
            |&axis: &usize| array.is_some_and(|array| array.is_dynamic_dimension(axis));
        let answer = BufferryShapeInfo {
            struct_size: 0,
            kind: match shape.kind() {
                ShapeKind::Array(_) => BUFFERRY_SHAPE_ARRAY,
                ShapeKind::Tuple(_) => BUFFERRY_SHAPE_TUPLE,
                ShapeKind::Token => BUFFERRY_SHAPE_TOKEN,
                _ => BUFFERRY_SHAPE_OTHER,
            },
            element_type: array.map_or(0, |array| array.element_type().xla_number()),
            dynamic_dimensions: (0..rank).filter(is_dynamic).map(|axis| 1 << axis).sum(),
            rank,
            dimensions: array.map_or(ptr::null(), |array| array.dimensions().as_ptr()),
            minor_to_major: array
                .map_or(ptr::null(), |array| array.layout().minor_to_major().as_ptr()),
            host_bytes: array.map_or(0, ArrayShape::host_byte_size),
            device_bytes: array.map_or(0, ArrayShape::device_byte_size),
            child_count: shape.children().len(),
            leaf_count: shape.leaf_count(),
        };
        // SAFETY: the header's rules.
        unsafe { answer.write(info, "info") }
    })
}

/// Says whether two shapes are the same, in their layouts too.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_shape_equals(
    shape: Option<&BufferryShape>,
    other: Option<&BufferryShape>,
    is_equal: Option<&mut bool>,
) -> Option<Box<BufferryError>> {
    call(|| {
        *required(is_equal, "is_equal")? =
            required(shape, "shape")?.0 == required(other, "other")?.0;
        Ok(())
    })
}

/// Succeeds if two shapes have the same tree, element types and dimensions, and otherwise says where they differ.
/// Layouts may differ, and a bound matches a static size.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_shape_check_compatible(
    shape: Option<&BufferryShape>,
    other: Option<&BufferryShape>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (shape, other) = (&required(shape, "shape")?.0, &required(other, "other")?.0);
        shape.check_compatible(other).map_err(Failure::invalid)
    })
}

/// Writes XLA's text for the shape, as `snprintf` would. `length`, which may be null, gets the full length.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_shape_print(
    shape: Option<&BufferryShape>,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    call(|| unsafe { write_text(&required(shape, "shape")?.0, text, capacity, length) })
}

/// Frees a shape. Nothing made from it needs it.
///
/// Ownership: takes `shape`.
/// Threads: exclusive use of `shape`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_shape_free(shape: Option<Box<BufferryShape>>) {
    free(shape);
}

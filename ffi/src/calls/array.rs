//! A program's arrays, and the trees that they make up.

use bufferry::{Address, ArrayShape, Error, PrimitiveType, Result, Shape};

use super::CallError;

/// A dense, row-major array in a program's memory. It is only an address, and keeps nothing alive.
#[derive(Clone, Debug)]
pub struct ProgramArray {
    pub(super) shape: ArrayShape,
    pub(super) address: Address,
}

impl ProgramArray {
    /// # Errors
    /// Its elements have under 8 bits, or it has bytes and they cannot be at `address`.
    pub fn new(
        element: PrimitiveType,
        dimensions: &[usize],
        address: Address,
    ) -> Result<Self, CallError> {
        if element.bit_width() < 8 {
            return Err(CallError::SubByte { element });
        }
        let shape = ArrayShape::new(element, dimensions).map_err(Error::from)?;
        let len = shape.host_byte_size() as u64;
        let problem = match address.0 {
            0 if len > 0 => "is null",
            start if start.checked_add(len).is_none() => "ends past the last address",
            _ => return Ok(Self { shape, address }),
        };
        Err(Error::InvalidUse(format!("the data of {shape} {problem}")).into())
    }

    pub(super) fn len(&self) -> usize {
        self.shape.host_byte_size()
    }
}

/// One array as it is, and any other number as a tuple.
pub(super) fn tree_of(arrays: &[ProgramArray]) -> Result<Shape> {
    Ok(match arrays {
        [only] => only.shape.clone().into(),
        all => Shape::tuple(all.iter().map(|array| array.shape.clone().into()))?,
    })
}

/// A queued value's tree, with `arrays` in the place of its own. `which` says where in its queue the value is.
pub(super) fn tree_like(value: &Shape, arrays: &[ProgramArray], which: &str) -> Result<Shape> {
    if value.leaves().iter().filter_map(Shape::as_array).count() != arrays.len() {
        let (value, wanted) = (value.brief(), arrays.len());
        return Err(Error::InvalidUse(format!(
            "the {which} value is {value}, but the program wants {wanted} arrays"
        )));
    }
    let mut arrays = arrays.iter();
    value.try_map_arrays(|_, own| Ok(arrays.next().map_or(own, |array| &array.shape).clone()))
}

pub(super) fn in_space(tree: &Shape, space: u32) -> Result<Shape> {
    tree.try_map_arrays(|_, array| {
        Ok(array.with_layout(array.layout().clone().with_memory_space(space))?)
    })
}

//! XLA's `LiteralProto`, as serialized bytes.

mod read;
mod wire;

use bufferry_shape::{PrimitiveType, Shape, ShapeIndex, ShapeProtoError};
use prost::Message;

use crate::{Leaf, Literal, LiteralError, OwnedLiteral, dense};
use wire::LiteralProto;

/// Protobuf's limit on a message.
const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;

/// Why a literal cannot be written as a `LiteralProto`, or read from one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LiteralProtoError {
    /// The message is, or would be, longer than protobuf allows.
    #[error("a LiteralProto must be under 2 GiB; a stored-literal file has no such limit")]
    TooLarge,
    /// The bytes are cut off or are not this protobuf message, or its parts disagree.
    #[error("the LiteralProto at {index} is cut off or malformed: {reason}")]
    Malformed {
        /// The part of the literal at fault.
        index: ShapeIndex,
        /// What is wrong with it.
        reason: String,
    },
    /// The message has no known field for this element type.
    #[error("a LiteralProto has no field for {element_type} elements")]
    NoField {
        /// The element type.
        element_type: PrimitiveType,
    },
    /// The message's shape is not valid.
    #[error(transparent)]
    Shape(#[from] ShapeProtoError),
    /// The elements or the dynamic sizes do not fit the shape, or there is no memory for them.
    #[error(transparent)]
    Literal(#[from] LiteralError),
}

impl Literal<'_> {
    /// The serialized `LiteralProto`, byte for byte as XLA writes it.
    ///
    /// ```
    /// # use bufferry_literal::{Literal, OwnedLiteral};
    /// let literal = Literal::array(&[1, -2], [2])?;
    /// assert_eq!(OwnedLiteral::from_proto(&literal.to_proto()?)?, literal);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "ToProto")]
    pub fn to_proto(&self) -> Result<Vec<u8>, LiteralProtoError> {
        self.check_values()?;
        let arrays = self.shape().leaves().iter().filter_map(Shape::as_array);
        let least = arrays.map(|array| array.element_count() * wire::least_bytes(array));
        if least.fold(0, usize::saturating_add) > MAX_MESSAGE_BYTES {
            return Err(LiteralProtoError::TooLarge);
        }
        write(self.shape(), self.leaves())
    }
}

impl OwnedLiteral {
    /// The serialized `LiteralProto`. See [`Literal::to_proto`].
    pub fn to_proto(&self) -> Result<Vec<u8>, LiteralProtoError> {
        self.as_literal().to_proto()
    }

    /// Reads a serialized `LiteralProto`. Of each layout, only the dimension order is kept.
    #[doc(alias = "CreateFromProto")]
    pub fn from_proto(bytes: &[u8]) -> Result<Self, LiteralProtoError> {
        if bytes.len() > MAX_MESSAGE_BYTES {
            return Err(LiteralProtoError::TooLarge);
        }
        read::literal(bytes)
    }
}

fn write(shape: &Shape, mut leaves: &[Leaf<'_>]) -> Result<Vec<u8>, LiteralProtoError> {
    // Boxed, since the message is large and this recurses.
    let mut message = Box::<LiteralProto>::default();
    message.shape.push(shape.to_proto().into());
    if let (Some(array), [leaf]) = (shape.as_array(), leaves) {
        message.dynamic_sizes = leaf.dynamic_sizes().unwrap_or_default().to_vec();
        message.field(array.element_type())?.set(&dense::bytes(shape, leaf)?);
    }
    for child in shape.children() {
        let (own, rest) = leaves.split_at(child.leaf_count());
        message.tuple_literals.push(write(child, own)?.into());
        leaves = rest;
    }
    if message.encoded_len() > MAX_MESSAGE_BYTES {
        return Err(LiteralProtoError::TooLarge);
    }
    Ok(message.encode_to_vec())
}

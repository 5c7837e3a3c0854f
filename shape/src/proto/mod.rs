//! XLA's `ShapeProto`, as serialized bytes.

mod read;
mod wire;
mod write;

use crate::{Shape, ShapeError, ShapeIndex};

impl Shape {
    /// The serialized `ShapeProto`, byte for byte as XLA writes it.
    ///
    /// ```
    /// # use bufferry_shape::Shape;
    /// let shape: Shape = "(bf16[16,256]{1,0:T(8,128)(2,1)}, token[])".parse()?;
    /// assert_eq!(Shape::from_proto(&shape.to_proto())?, shape);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "ToProto")]
    pub fn to_proto(&self) -> Vec<u8> {
        write::shape(self)
    }

    /// Reads a serialized `ShapeProto`. An array without a layout is row-major, and unknown fields
    /// are passed over.
    #[doc(alias = "FromProto")]
    pub fn from_proto(bytes: &[u8]) -> Result<Self, ShapeProtoError> {
        read::Reader::default().shape(bytes)
    }
}

/// Why some bytes are not the `ShapeProto` of a valid shape.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ShapeProtoError {
    /// The bytes are cut off, or are not this protobuf message.
    #[error("the ShapeProto at {index} is cut off or malformed: {reason}")]
    Malformed {
        /// The subshape at fault.
        index: ShapeIndex,
        /// What the decoder met.
        reason: String,
    },
    /// A field has a value that it may not have.
    #[error("the ShapeProto at {index} has a bad `{field}`: {reason}")]
    Field {
        /// The subshape at fault.
        index: ShapeIndex,
        /// The field's name in `xla_data.proto`.
        field: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// The fields do not fit each other, or the shape is past a limit.
    #[error("the ShapeProto at {index} is not a valid shape: {cause}")]
    Invalid {
        /// The subshape at fault.
        index: ShapeIndex,
        /// What is wrong with it.
        cause: Box<ShapeError>,
    },
}

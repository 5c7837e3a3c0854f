//! The `LiteralProto` message of XLA's `xla_data.proto`.

use std::mem;

use bufferry_shape::{ArrayShape, PrimitiveType};
use prost::Message;
use prost::bytes::Bytes;

use super::LiteralProtoError;
use crate::Element;

macro_rules! literal_proto {
    ($($element:ident => #[$wire:meta] $field:ident: $storage:ty,)*) => {
        #[derive(Message)]
        pub(super) struct LiteralProto {
            /// An encoded `ShapeProto`. If the field comes twice, protobuf joins the parts.
            #[prost(bytes = "bytes", repeated, tag = "1")]
            pub shape: Vec<Bytes>,
            /// Left encoded, since prost gives up at a depth that shapes may pass.
            #[prost(bytes = "bytes", repeated, tag = "10")]
            pub tuple_literals: Vec<Bytes>,
            #[prost(int32, repeated, tag = "34")]
            pub dynamic_sizes: Vec<i32>,
            $(#[$wire] $field: $storage,)*
        }

        impl LiteralProto {
            /// The field that holds elements of this type.
            pub(super) fn field(
                &mut self,
                element_type: PrimitiveType,
            ) -> Result<&mut dyn Field, LiteralProtoError> {
                match element_type {
                    $(PrimitiveType::$element => Ok(&mut self.$field),)*
                    _ => Err(LiteralProtoError::NoField { element_type }),
                }
            }
        }
    };
}

// Floats are declared as the integers of the same wire type, so that no NaN's bits can change.
literal_proto! {
    Pred => #[prost(bool, repeated, tag = "2")] preds: Vec<bool>,
    U8 => #[prost(bytes = "bytes", tag = "3")] u8s: Bytes,
    S32 => #[prost(int32, repeated, tag = "4")] s32s: Vec<i32>,
    S64 => #[prost(int64, repeated, tag = "5")] s64s: Vec<i64>,
    U32 => #[prost(uint32, repeated, tag = "6")] u32s: Vec<u32>,
    U64 => #[prost(uint64, repeated, tag = "7")] u64s: Vec<u64>,
    F32 => #[prost(fixed32, repeated, tag = "8")] f32s: Vec<u32>,
    F64 => #[prost(fixed64, repeated, tag = "9")] f64s: Vec<u64>,
    F16 => #[prost(bytes = "bytes", tag = "11")] f16s: Bytes,
    C64 => #[prost(fixed32, repeated, tag = "12")] c64s: Vec<u32>,
    BF16 => #[prost(bytes = "bytes", tag = "13")] bf16s: Bytes,
    S8 => #[prost(bytes = "bytes", tag = "15")] s8s: Bytes,
    U16 => #[prost(bytes = "bytes", tag = "16")] u16s: Bytes,
    S16 => #[prost(bytes = "bytes", tag = "17")] s16s: Bytes,
    C128 => #[prost(fixed64, repeated, tag = "18")] c128s: Vec<u64>,
    F8E5M2 => #[prost(bytes = "bytes", tag = "19")] f8e5m2s: Bytes,
    F8E4M3FN => #[prost(bytes = "bytes", tag = "20")] f8e4m3fns: Bytes,
    S4 => #[prost(bytes = "bytes", tag = "21")] s4s: Bytes,
    U4 => #[prost(bytes = "bytes", tag = "22")] u4s: Bytes,
    F8E4M3B11FNUZ => #[prost(bytes = "bytes", tag = "23")] f8e4m3b11fnuzs: Bytes,
    F8E5M2FNUZ => #[prost(bytes = "bytes", tag = "24")] f8e5m2fnuzs: Bytes,
    F8E4M3FNUZ => #[prost(bytes = "bytes", tag = "25")] f8e4m3fnuzs: Bytes,
    S2 => #[prost(bytes = "bytes", tag = "26")] s2s: Bytes,
    U2 => #[prost(bytes = "bytes", tag = "27")] u2s: Bytes,
    F8E4M3 => #[prost(bytes = "bytes", tag = "28")] f8e4m3s: Bytes,
    F8E3M4 => #[prost(bytes = "bytes", tag = "29")] f8e3m4s: Bytes,
    S1 => #[prost(bytes = "bytes", tag = "30")] s1s: Bytes,
    U1 => #[prost(bytes = "bytes", tag = "31")] u1s: Bytes,
    F4E2M1FN => #[prost(bytes = "bytes", tag = "32")] f4e2m1fns: Bytes,
    F8E8M0FNU => #[prost(bytes = "bytes", tag = "33")] f8e8m0fnus: Bytes,
    F6E3M2FN => #[prost(bytes = "bytes", tag = "35")] f6e3m2fns: Bytes,
    F6E2M3FN => #[prost(bytes = "bytes", tag = "36")] f6e2m3fns: Bytes,
}

/// Counts the children of a [`LiteralProto`] without allocating.
#[derive(Message)]
pub(super) struct Census {
    #[prost(message, repeated, tag = "10")]
    pub tuple_literals: Vec<()>,
}

/// The fewest bytes that an element of `array` takes on the wire.
pub(super) fn least_bytes(array: &ArrayShape) -> usize {
    use PrimitiveType::{S32, S64, U32, U64};
    match array.element_type() {
        S32 | S64 | U32 | U64 => 1,
        fixed => fixed.byte_width(),
    }
}

/// A field of elements, seen as the bytes that a literal has for them.
pub(super) trait Field {
    fn set(&mut self, bytes: &[u8]);
    fn take(&mut self) -> Bytes;
}

impl Field for Bytes {
    fn set(&mut self, bytes: &[u8]) {
        *self = Self::copy_from_slice(bytes);
    }

    fn take(&mut self) -> Bytes {
        mem::take(self)
    }
}

impl<T: Element> Field for Vec<T> {
    fn set(&mut self, bytes: &[u8]) {
        *self = bytes.chunks_exact(size_of::<T>()).map(T::read).collect();
    }

    fn take(&mut self) -> Bytes {
        Bytes::from_owner(Numbers(mem::take(self)))
    }
}

struct Numbers<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Numbers<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

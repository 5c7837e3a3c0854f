//! serde support. A literal is its shape, and the dense bytes and dynamic sizes of each leaf.

use std::any::type_name;
use std::borrow::Cow;
use std::fmt;

use bufferry_shape::Shape;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::{Leaf, Literal, LiteralMut, OwnedLiteral, dense};

#[derive(Serialize, Deserialize)]
#[serde(rename = "Literal")]
struct LiteralForm<Leaves> {
    shape: Shape,
    leaves: Leaves,
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "Leaf")]
struct LeafForm<'a> {
    #[serde(borrow, serialize_with = "serde_bytes::serialize", deserialize_with = "bytes")]
    bytes: Cow<'a, [u8]>,
    #[serde(default)]
    dynamic_sizes: Cow<'a, [i32]>,
}

fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Cow<'de, [u8]>, D::Error> {
    deserializer.deserialize_bytes(BytesOnly)
}

/// Takes bytes or a list of them. `serde_bytes` takes text too, and so reads `"1.25"` as four bytes.
struct BytesOnly;

impl BytesOnly {
    /// Asked for bytes, serde_json passes a string off as some, and only its error type gives it away.
    /// Asking for anything else would break the formats that really write bytes as text, as RON does.
    fn refuse_json_text<E: de::Error>(&self) -> Result<(), E> {
        if type_name::<E>().starts_with("serde_json::") {
            return Err(E::invalid_type(de::Unexpected::Other("string"), self));
        }
        Ok(())
    }
}

impl<'de> de::Visitor<'de> for BytesOnly {
    type Value = Cow<'de, [u8]>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a leaf's bytes, as a list of numbers from 0 to 255")
    }

    fn visit_borrowed_bytes<E: de::Error>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
        self.refuse_json_text().map(|()| bytes.into())
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        self.refuse_json_text().map(|()| bytes.to_vec().into())
    }

    fn visit_byte_buf<E: de::Error>(self, bytes: Vec<u8>) -> Result<Self::Value, E> {
        Ok(bytes.into())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(Cow::Owned)
    }
}

/// Becomes a [`LeafForm`] only when its turn comes, so one strided leaf is dense at a time.
struct LazyLeaf<'a>(&'a Shape, &'a Leaf<'a>);

impl Serialize for LazyLeaf<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(shape, leaf) = self;
        let bytes = dense::bytes(shape, leaf).map_err(ser::Error::custom)?;
        let dynamic_sizes = leaf.dynamic_sizes().unwrap_or_default().into();
        LeafForm { bytes, dynamic_sizes }.serialize(serializer)
    }
}

impl Serialize for Literal<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.check_values().map_err(ser::Error::custom)?;
        let leaves = self.shape().leaves().iter().zip(self.leaves());
        let leaves: Vec<_> = leaves.map(|(shape, leaf)| LazyLeaf(shape, leaf)).collect();
        LiteralForm { shape: self.shape().clone(), leaves }.serialize(serializer)
    }
}

impl Serialize for LiteralMut<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_literal().serialize(serializer)
    }
}

impl Serialize for OwnedLiteral {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_literal().serialize(serializer)
    }
}

/// The literal's block is allocated only once every leaf has arrived and fits the shape.
impl<'de> Deserialize<'de> for OwnedLiteral {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let form = LiteralForm::<Vec<LeafForm<'de>>>::deserialize(deserializer)?;
        let leaves = form.leaves.iter().map(|leaf| dense::leaf(&leaf.bytes, &leaf.dynamic_sizes));
        let literal = Literal::from_leaves(&form.shape, leaves).map_err(de::Error::custom)?;
        literal
            .check_values()
            .and_then(|()| Self::from_literal(&literal))
            .map_err(de::Error::custom)
    }
}

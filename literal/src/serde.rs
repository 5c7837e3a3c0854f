//! serde support. A literal is its shape, and the dense bytes and dynamic sizes of each leaf.

use std::borrow::Cow;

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
    #[serde(borrow, with = "serde_bytes")]
    bytes: Cow<'a, [u8]>,
    #[serde(default)]
    dynamic_sizes: Cow<'a, [i32]>,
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
        self.check_dynamic_sizes().map_err(ser::Error::custom)?;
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
        let literal = Literal::from_leaves(&form.shape, leaves);
        literal.and_then(|literal| Self::from_literal(&literal)).map_err(de::Error::custom)
    }
}

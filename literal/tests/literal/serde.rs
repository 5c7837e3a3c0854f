//! serde, in a format that describes itself and in one that does not.

use bufferry_literal::{Literal, OwnedLiteral, Strides};
use serde::de::value::{BorrowedBytesDeserializer, Error, MapDeserializer, SeqDeserializer};
use serde::de::{Deserialize, Deserializer, IntoDeserializer, Visitor};

use crate::{assortment, oversized};

#[test]
fn every_type_and_kind_of_node_comes_back_from_json() {
    let json = serde_json::to_vec(&assortment()).unwrap();
    let back: OwnedLiteral = serde_json::from_reader(&json[..]).unwrap();
    assert_eq!((&back, back.shape()), (&assortment(), assortment().shape()));
}

#[test]
fn every_type_and_kind_of_node_comes_back_from_bincode() {
    let config = bincode::config::standard();
    let bytes = bincode::serde::encode_to_vec(assortment().as_literal_mut(), config).unwrap();
    let (back, _) = bincode::serde::decode_from_slice::<OwnedLiteral, _>(&bytes, config).unwrap();
    assert_eq!((&back, back.shape()), (&assortment(), assortment().shape()));
}

#[test]
fn a_strided_leaf_is_written_dense() {
    let reversed = Literal::strided(&[1u8, 2, 3], [2], Strides::new(2, [-2])).unwrap();
    assert_eq!(
        serde_json::to_string(&reversed).unwrap(),
        r#"{"shape":"u8[2]{0}","leaves":[{"bytes":[3,1],"dynamic_sizes":[]}]}"#
    );
}

#[test]
fn leaves_must_fit_the_shape() {
    for (shape, leaves, expected) in [
        ("u8[4611686018427387904]", r#"{"bytes":[1]}"#, "but 1 were given"),
        ("(u8[1], u8[1])", r#"{"bytes":[1]}"#, "has 2 leaves, but 1 were given"),
        ("s4[2]", r#"{"bytes":[255,100]}"#, "element [1] is 100, which does not fit s4"),
        ("u8[<=1]", r#"{"bytes":[1],"dynamic_sizes":[2]}"#, "cannot have the size 2"),
    ] {
        let json = format!(r#"{{"shape":"{shape}","leaves":[{leaves}]}}"#);
        let error = serde_json::from_str::<OwnedLiteral>(&json).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(serde_json::to_string(&oversized()).is_err());
}

#[test]
fn text_is_not_taken_for_bytes() {
    for text in ["1.25", r"1.2\u0035"] {
        let json = format!(r#"{{"shape":"f32[1]","leaves":[{{"bytes":"{text}"}}]}}"#);
        for result in [
            serde_json::from_str::<OwnedLiteral>(&json),
            serde_json::from_reader(json.as_bytes()),
            serde_json::from_value(serde_json::from_str(&json).unwrap()),
        ] {
            let error = result.unwrap_err().to_string();
            assert!(error.contains("string") && error.contains("list of numbers"), "{error}");
        }
    }
}

/// A readable format that writes bytes as text, and knows them for bytes only when it is asked for some.
enum Textual {
    Text(&'static str),
    List(Vec<Textual>),
    Map(Vec<(&'static str, Textual)>),
}

impl IntoDeserializer<'_> for Textual {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Textual {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::Text(text) => visitor.visit_str(text),
            Self::List(items) => visitor.visit_seq(SeqDeserializer::new(items.into_iter())),
            Self::Map(fields) => visitor.visit_map(MapDeserializer::new(fields.into_iter())),
        }
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::Text(text) => {
                BorrowedBytesDeserializer::new(text.as_bytes()).deserialize_any(visitor)
            }
            other => other.deserialize_any(visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

#[test]
fn a_format_that_writes_bytes_as_text_is_still_read() {
    use Textual::{List, Map, Text};
    let leaves = List(vec![Map(vec![("bytes", Text("ab"))])]);
    let read = OwnedLiteral::deserialize(Map(vec![("shape", Text("u8[2]")), ("leaves", leaves)]));
    assert_eq!(read.unwrap(), Literal::array(b"ab", [2]).unwrap());
}

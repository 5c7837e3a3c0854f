//! `LiteralProto` as other writers make it, and as it may be damaged.

use bufferry_literal::{Literal, LiteralProtoError, OwnedLiteral, Strides};
use bufferry_shape::{MAX_DEPTH, Shape};

use crate::{assortment, counting, oversized, shape};

const U8S: u8 = 3;
const CHILD: u8 = 10;

fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    assert!(number < 16 && bytes.len() < 128);
    [&[number << 3 | 2, bytes.len() as u8], bytes].concat()
}

fn message(text: &str, rest: &[u8]) -> Vec<u8> {
    [&field(1, &shape(text).to_proto()), rest].concat()
}

#[test]
fn every_type_and_kind_of_node_comes_back() {
    let back = OwnedLiteral::from_proto(&assortment().to_proto().unwrap()).unwrap();
    assert_eq!((&back, back.shape()), (&assortment(), assortment().shape()));
}

#[test]
fn the_deepest_tuple_comes_back() {
    let tree = (0..MAX_DEPTH).fold(shape("f32[2]"), |inner, _| Shape::tuple([inner]).unwrap());
    let literal = counting(&tree);
    assert_eq!(OwnedLiteral::from_proto(&literal.to_proto().unwrap()).unwrap(), literal);
}

#[test]
fn strides_and_stray_bits_do_not_reach_the_wire() {
    let reversed = Literal::strided(&[1u8, 2, 3], [2], Strides::new(2, [-2])).unwrap();
    assert_eq!(reversed.to_proto().unwrap(), message("u8[2]", &field(U8S, &[3, 1])));

    let odd = Literal::from_bytes(&shape("pred[2]"), [&[0, 2][..]]).unwrap();
    assert_eq!(odd.to_proto().unwrap(), message("pred[2]", &field(2, &[0, 1])));
    let extended = Literal::from_slice(&shape("s4[1]"), &[-1i8]).unwrap();
    assert_eq!(extended.to_proto().unwrap(), message("s4[1]", &[0xaa, 1, 1, 0x0f]));
}

#[test]
fn other_writers_are_understood() {
    let read = |bytes: Vec<u8>| OwnedLiteral::from_proto(&bytes).unwrap().to_string();
    assert_eq!(read(message("u8[3]{0:T(2)S(1)}", &field(U8S, &[1, 2, 3]))), "u8[3] {1, 2, 3}");
    assert_eq!(read(message("u8[<=2]", &field(U8S, &[1, 2]))), "u8[<=2](2) {1, 2}");
    let unpacked = [4 << 3, 7, 4 << 3, 8];
    assert_eq!(read(message("s32[2]", &unpacked)), "s32[2] {7, 8}");
}

#[test]
fn parts_that_disagree_are_refused_before_anything_is_allocated() {
    let child = |text| field(CHILD, &message(text, &field(U8S, &[1])));
    for (bytes, expected) in [
        (Vec::new(), "at {} is cut off or malformed: it has no shape"),
        (message("u8[2]", &field(U8S, &[1])), "it takes 2 bytes, but 1 were given"),
        (message("u4[1]", &[0xb2, 1, 1, 16]), "element [0] is 16, which does not fit u4"),
        (message("s8[1]", &field(U8S, &[1])), "it takes 1 bytes, but 0 were given"),
        (message("u8[4611686018427387904]", &[]), "it takes 4611686018427387904 bytes, but 0"),
        (message("u8[<=0]", &[0x90, 2, 1]), "dimension 0 cannot have the size 1"),
        (message("(u8[1], u8[1])", &child("u8[1]")), "it has 1 children, not 2"),
        (message("u8[0]", &child("u8[1]")), "it has 1 children, not 0"),
        (message("(u8[1])", &child("u8[]")), "it is u8[], but its tuple says u8[1]{0}"),
        (message("(())", &child("u8[1]")), "it is u8[1]{0}, but its tuple says ()"),
        (message("f32[?]", &[]), "an unbounded dimension has no size"),
        (message("opaque[]", &[]), "an opaque value has no defined contents"),
        (field(1, &[0x10, 99]), "no known type has number 99"),
    ] {
        let error = OwnedLiteral::from_proto(&bytes).unwrap_err().to_string();
        assert!(error.contains(expected), "{expected}: {error}");
    }
}

#[test]
fn a_cut_tuple_is_always_refused() {
    let bytes = counting(&shape("(s32[3], (u8[<=2], token[]))")).to_proto().unwrap();
    for length in 0..bytes.len() {
        assert!(OwnedLiteral::from_proto(&bytes[..length]).is_err(), "{length}");
    }
}

#[test]
fn what_protobuf_cannot_hold_is_not_written() {
    let broadcast = Literal::strided(&[0f32], [1 << 29], Strides::new(0, [0])).unwrap();
    assert_eq!(broadcast.to_proto(), Err(LiteralProtoError::TooLarge));
    assert!(matches!(oversized().to_proto(), Err(LiteralProtoError::Literal(_))));
}

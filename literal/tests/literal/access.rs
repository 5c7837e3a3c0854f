//! Typed reads and writes, and equality, on bytes that may hold anything.

use bufferry_literal::{LeafError, Literal, LiteralError, OwnedLiteral, Strides, f8e4m3fn, f8e5m2};
use bufferry_shape::PrimitiveType::{F32, U32};

use crate::{cause, counting, oversized, shape};

fn from_bytes<'a>(text: &str, bytes: &'a [u8]) -> Literal<'a> {
    Literal::from_bytes(&shape(text), [bytes]).unwrap()
}

#[test]
fn elements_are_found_by_index_and_stored_in_layout_order() {
    let mut literal = counting(&shape("(token[], u8[2,3]{0,1})"));
    literal.set(&[1], &[0, 2], 9u8).unwrap();
    literal.slice_mut::<u8>(&[1]).unwrap()[1] = 7;
    assert_eq!(literal.slice::<u8>(&[1]).unwrap(), [0, 7, 2, 3, 9, 5]);
    assert_eq!(literal.to_vec::<u8>(&[1]).unwrap(), [0, 2, 9, 7, 3, 5]);
    assert_eq!(literal.get::<u8>(&[1], &[1, 0]), Ok(7));
}

#[test]
fn a_wrong_type_path_or_index_is_an_error() {
    let literal = counting(&shape("(token[], f32[2,3])"));
    let other_type = LeafError::ElementType { expected: F32, given: U32 };
    assert_eq!(cause(literal.slice::<u32>(&[1])), other_type);
    assert_eq!(cause(literal.to_vec::<u32>(&[1])), other_type);
    assert_eq!(cause(literal.to_vec::<f32>(&[0])), LeafError::NotAnArray);
    assert_eq!(cause(literal.to_vec::<f32>(&[])), LeafError::NotAnArray);
    assert!(matches!(literal.to_vec::<f32>(&[2]), Err(LiteralError::Shape(_))));
    for element in [&[2, 0][..], &[0], &[0, 0, 0], &[0, usize::MAX]] {
        let expected = LeafError::NoSuchElement { element: element.into(), sizes: [2, 3].into() };
        assert_eq!(cause(literal.get::<f32>(&[1], element)), expected);
    }
}

#[test]
fn a_dynamic_array_keeps_the_strides_of_its_bounds() {
    let mut literal = counting(&shape("u8[2,<=3]"));
    literal.set_sizes(&[], &[2, 2]).unwrap();
    assert_eq!(literal.to_vec::<u8>(&[]).unwrap(), [0, 1, 3, 4]);
    assert_eq!(literal, from_bytes("u8[2,2]", &[0, 1, 3, 4]));
    assert!(literal.get::<u8>(&[], &[0, 2]).is_err());
    assert!(literal.set_sizes(&[], &[2, 4]).is_err());
    assert_eq!(literal.sizes(&[]).unwrap(), [2, 2]);
}

#[test]
fn a_size_beyond_its_bound_is_never_followed() {
    let beyond = LeafError::DynamicSize { dimension: 0, size: 4 };
    assert_eq!(cause(oversized().to_vec::<u8>(&[])), beyond);
    assert_eq!(cause(OwnedLiteral::from_literal(&oversized().as_literal())), beyond);
    assert_ne!(oversized(), oversized());
}

#[test]
fn any_pred_byte_but_zero_is_true_and_is_never_lent_as_a_bool() {
    let odd = from_bytes("pred[3]", &[0, 2, 255]);
    assert_eq!(odd.to_vec::<bool>(&[]).unwrap(), [false, true, true]);
    assert_eq!(odd, Literal::array(&[false, true, true], [3]).unwrap());
    assert_ne!(odd, Literal::array(&[false, false, true], [3]).unwrap());
    assert_eq!(cause(odd.slice::<bool>(&[])), LeafError::NotBool);
    assert_eq!(cause(counting(odd.shape()).slice_mut::<bool>(&[])), LeafError::NotBool);
}

#[test]
fn the_unused_bits_of_sub_byte_elements_do_not_count() {
    let dirty = from_bytes("s4[3]", &[0xaf, 0x37, 0x08]);
    assert_eq!(dirty.to_vec::<i8>(&[]).unwrap(), [-1, 7, -8]);
    assert_eq!(dirty.to_vec::<u8>(&[]).unwrap(), [15, 7, 8]);
    assert_eq!(dirty, Literal::from_slice(dirty.shape(), &[-1i8, 7, -8]).unwrap());
    assert_ne!(dirty, from_bytes("s4[3]", &[0xaf, 0x37, 0x00]));
    assert_eq!(from_bytes("f6e2m3fn[]", &[0xc1]), from_bytes("f6e2m3fn[]", &[0x01]));
}

#[test]
fn a_value_must_fit_a_sub_byte_element() {
    let mut literal = counting(&shape("(s2[], u2[])"));
    literal.set(&[0], &[], -2i8).unwrap();
    assert_eq!(cause(literal.set(&[0], &[], 2i8)), LeafError::ValueOutOfRange { value: 2 });
    assert_eq!(cause(literal.set(&[1], &[], 4u8)), LeafError::ValueOutOfRange { value: 4 });
    assert_eq!(literal.slice::<u8>(&[0]).unwrap(), [0b10]);
}

#[test]
fn misaligned_or_strided_bytes_are_read_but_not_lent_as_a_slice() {
    let aligned = counting(&shape("u8[9]"));
    let misaligned = from_bytes("u32[2]", &aligned.slice::<u8>(&[]).unwrap()[1..]);
    assert_eq!(misaligned.to_vec::<u32>(&[]).unwrap(), [0x0403_0201, 0x0807_0605]);
    assert_eq!(cause(misaligned.slice::<u32>(&[])), LeafError::Misaligned { alignment: 4 });

    let strided = Literal::strided(&[1u8, 2, 3], [2], Strides::new(0, [2])).unwrap();
    assert_eq!(cause(strided.slice::<u8>(&[])), LeafError::Strided);
    assert_eq!(from_bytes("f64[0]", &[]).slice::<f64>(&[]).unwrap(), [0.0; 0]);
}

#[test]
fn equality_is_by_tree_type_sizes_and_bits() {
    assert_eq!(from_bytes("u8[2,2]", &[1, 2, 3, 4]), from_bytes("u8[2,2]{0,1}", &[1, 3, 2, 4]));
    assert_eq!(Literal::scalar(&f32::NAN), Literal::scalar(&f32::NAN));
    assert_ne!(Literal::scalar(&0.0f32), Literal::scalar(&-0.0f32));
    for (left, right) in [
        ("u8[2,2]", "u8[2,2]{0,1}"),
        ("u8[2]", "s8[2]"),
        ("u8[2]", "u8[1,2]"),
        ("u8[0,1]", "u8[1,0]"),
        ("u8[2]", "(u8[2])"),
        ("((), u8[2])", "(u8[2], ())"),
        ("token[]", "u8[0]"),
    ] {
        assert_ne!(counting(&shape(left)), counting(&shape(right)));
    }
}

#[test]
fn the_eight_bit_floats_are_values_or_bits() {
    let values = [0.3, -57_344.0, 1e9].map(f8e5m2::from_f32);
    let literal = Literal::array(&values, [3]).unwrap();
    assert_eq!(literal.shape(), &shape("f8e5m2[3]"));
    assert_eq!(literal.to_vec::<u8>(&[]), Ok(vec![0x35, 0xFB, 0x7C]));
    assert_eq!(literal.get::<f8e5m2>(&[], &[0]).map(f32::from), Ok(0.3125));
    assert!(literal.get::<f8e4m3fn>(&[], &[0]).is_err());
    assert_eq!(f8e4m3fn::from_bits(0x7E).to_string(), "448");
    assert_eq!(f8e4m3fn::from_bits(0x80), f8e4m3fn::default());
}

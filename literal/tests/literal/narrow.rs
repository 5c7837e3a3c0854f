//! Sub-byte elements whose bytes hold more than their bits.

use std::ops::RangeInclusive;

use bufferry_literal::relayout::{Plan, Workers};
use bufferry_literal::{Leaf, LeafError, Literal, OwnedLiteral, Strides};
use bufferry_shape::PrimitiveType;

use crate::{cause, shape};

/// Each type, and the bytes that hold one of its elements, as `i8`s.
const BYTES: [(&str, RangeInclusive<i8>); 9] = [
    ("s1", -1..=1),
    ("s2", -2..=3),
    ("s4", -8..=15),
    ("u1", 0..=1),
    ("u2", 0..=3),
    ("u4", 0..=15),
    ("f4e2m1fn", 0..=15),
    ("f6e2m3fn", 0..=63),
    ("f6e3m2fn", 0..=63),
];

/// What each way of packing or storing the literal says.
fn outcomes(literal: &Literal<'_>) -> Vec<Result<(), String>> {
    let mut outcomes = Vec::new();
    let (leaf, host) = (&literal.leaves()[0], literal.shape());
    for device in [host.clone(), host.to_device_shape()].iter().filter(|_| host.is_static()) {
        let plan = Plan::new(host.as_array().unwrap(), leaf.strides(), device.as_array().unwrap());
        let (plan, out) =
            (plan.unwrap(), &mut vec![0; device.as_array().unwrap().payload_byte_size()]);
        let encoded = plan.encode(leaf.bytes(), 0..out.len(), out, &Workers::serial());
        outcomes.push(encoded.map_err(|error| error.to_string()));
    }
    #[cfg(feature = "file")]
    outcomes.push(literal.write_to(std::io::sink()).map_err(|error| error.to_string()));
    #[cfg(feature = "proto")]
    outcomes.push(literal.to_proto().map(drop).map_err(|error| error.to_string()));
    #[cfg(feature = "serde")]
    outcomes.push(serde_json::to_string(literal).map(drop).map_err(|error| error.to_string()));
    outcomes
}

#[track_caller]
fn assert_refusal(literal: &Literal<'_>, expected: Option<&str>) {
    for outcome in outcomes(literal) {
        match (outcome, expected) {
            (Ok(()), None) => {}
            (Err(error), Some(words)) if error.contains(words) => {}
            other => panic!("{literal:?}: {other:?}"),
        }
    }
}

#[test]
fn a_byte_is_packed_or_stored_only_if_nothing_is_lost() {
    let narrow = PrimitiveType::ALL.iter().filter(|element| element.bit_width() < 8);
    assert_eq!(narrow.count(), BYTES.len());
    for (name, allowed) in BYTES {
        let shape = shape(&format!("{name}[2,2]{{0,1}}"));
        for byte in 0..=u8::MAX {
            let value = if name.starts_with('s') { i16::from(byte as i8) } else { byte.into() };
            let words = format!("element [1, 0] is {value}, which does not fit {name}");
            let (bytes, fits) = ([0, byte, 0, 0], allowed.contains(&(byte as i8)));
            assert_refusal(
                &Literal::from_bytes(&shape, [&bytes[..]]).unwrap(),
                (!fits).then_some(&words),
            );
            assert_eq!(Literal::from_slice(&shape, &bytes).is_ok(), fits);
        }
    }
}

#[test]
fn a_slice_of_values_must_be_within_the_types_range() {
    for (text, range) in [("s1[1]", -1..=0), ("s2[1]", -2..=1), ("s4[1]", -8..=7)] {
        for value in i8::MIN..=i8::MAX {
            match Literal::from_slice(&shape(text), &[value]) {
                Ok(literal) if range.contains(&value) => {
                    assert_eq!(literal.get(&[], &[0]), Ok(value))
                }
                refused => {
                    assert!(matches!(cause(refused), LeafError::ElementOutOfRange { .. }));
                    assert!(!range.contains(&value), "{value} in {text}");
                }
            }
        }
    }
}

#[test]
fn gaps_and_elements_past_the_dynamic_sizes_may_hold_anything() {
    let bytes = [1, 99, 2, 99];
    let strided = |origin| {
        let leaf = Leaf::new(&bytes).with_strides(Strides::new(origin, [2]));
        Literal::from_leaves(&shape("u4[2]"), [leaf]).unwrap()
    };
    assert_refusal(&strided(0), None);
    assert_refusal(&strided(1), Some("element [0] is 99"));

    let sized = |sizes| {
        let leaf = Leaf::new(&bytes).with_dynamic_sizes(sizes);
        Literal::from_leaves(&shape("u4[2,<=2]"), [leaf]).unwrap()
    };
    assert_refusal(&sized(&[2, 1]), None);
    assert_refusal(&sized(&[2, 2]), Some("element [0, 1] is 99"));
}

#[test]
fn a_copy_between_literals_keeps_every_bit() {
    let source = Literal::from_bytes(&shape("u4[2,2]"), [&[1, 99, 2, 3][..]]).unwrap();
    let mut copy = OwnedLiteral::zeroed(&shape("u4[2,2]{0,1}")).unwrap();
    copy.as_literal_mut().copy_from(&source).unwrap();
    assert_eq!(copy.slice::<u8>(&[]).unwrap(), [1, 2, 99, 3]);
}

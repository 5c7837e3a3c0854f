//! There and back, in the situations of XLA's own transfer tests and some that they leave out.

use std::thread;

use bufferry::{Literal, LiteralMut, PrimitiveType};

use crate::rig::Rig;
use crate::support::{sample, shape, tuple_of};

#[track_caller]
fn round_trip(rig: &Rig, literal: &Literal<'_>) {
    let buffer = rig.to_device(literal).unwrap();
    assert_eq!(rig.from_device(&buffer).unwrap(), *literal);
}

#[track_caller]
fn round_trip_of(rig: &Rig, text: &str) {
    round_trip(rig, &sample(text, 1).as_literal());
}

fn scalar(rig: &Rig) {
    let buffer = rig.to_device(Literal::scalar(&42u32)).unwrap();
    let mut value = 0u32;
    rig.from_device_into(&buffer, &mut LiteralMut::scalar(&mut value)).unwrap();
    assert_eq!(value, 42);
}

fn vectors_and_matrices(rig: &Rig) {
    for text in ["f32[4]", "u8[16]", "f32[2,3]", "c64[2]", "f32[1048576]"] {
        round_trip_of(rig, text);
    }
}

fn awkward_sizes(rig: &Rig) {
    let values: Vec<f32> = (0..2048u16).map(f32::from).collect();
    for len in 0..values.len() {
        round_trip(rig, &Literal::array(&values[..len], [len]).unwrap());
    }
}

fn unaligned_memory(rig: &Rig) {
    let values: Vec<f32> = (0..1025u16).map(f32::from).collect();
    round_trip(rig, &Literal::array(&values[1..], [1024]).unwrap());

    let bytes: Vec<u8> = (0..=255).cycle().take(8001).collect();
    let (doubles, mut copy) = (shape("f64[1000]"), vec![0u8; 8003]);
    let buffer = rig.to_device(Literal::from_bytes(&doubles, [&bytes[1..]]).unwrap()).unwrap();
    let mut destination = LiteralMut::from_bytes(&doubles, [&mut copy[3..]]).unwrap();
    rig.from_device_into(&buffer, &mut destination).unwrap();
    assert_eq!((&copy[..3], &copy[3..]), (&[0; 3][..], &bytes[1..]));
}

fn every_element_type(rig: &Rig) {
    assert_eq!(PrimitiveType::ALL.len(), 32);
    for element in PrimitiveType::ALL {
        round_trip_of(rig, &format!("({element}[], {element}[3,7])"));
    }
}

fn the_order_changes_both_ways(rig: &Rig) {
    let (by_rows, by_columns) = ([1u8, 2, 3, 4, 5, 6], [1u8, 4, 2, 5, 3, 6]);
    let columns = shape("u8[2,3]{0,1}");
    let mut buffer = rig.allocate(&shape("u8[2,3]{1,0}")).unwrap();
    rig.to_device_into(Literal::from_slice(&columns, &by_columns).unwrap(), &mut buffer).unwrap();
    let back = rig.from_device(&buffer).unwrap();
    assert_eq!((back.shape(), back.slice(&[]).unwrap()), (buffer.shape(), &by_rows[..]));

    let mut copy = [0u8; 6];
    rig.from_device_into(&buffer, &mut LiteralMut::from_slice(&columns, &mut copy).unwrap())
        .unwrap();
    assert_eq!(copy, by_columns);
}

fn tuples(rig: &Rig) {
    round_trip_of(rig, "(f32[], f32[2,3], f32[4])");
    round_trip_of(rig, "(f32[], (f32[2,3], f32[4]), f32[2])");
    round_trip_of(rig, "(c64[2], s32[6], c64[])");
    round_trip_of(rig, &tuple_of(1000, "u8[257]"));
}

fn values_without_bytes(rig: &Rig) {
    for text in ["()", "token[]", "f32[0]", "f32[3,0,2]", "((), token[], (f32[0], u8[1]), ())"] {
        round_trip_of(rig, text);
    }
    let unwritten = rig.allocate(&shape("token[]")).unwrap();
    assert_eq!(rig.from_device(&unwritten).unwrap(), Literal::token());
}

fn subtrees(rig: &Rig) {
    let whole = sample("(u8[3], (f32[5], u16[2,2]), u8[9])", 1);
    let mut buffer = rig.to_device(&whole).unwrap();
    let part = sample("(f32[5], u16[2,2])", 2);
    rig.to_device_into(&part, buffer.view_mut([1]).unwrap()).unwrap();

    assert_eq!(rig.from_device(buffer.view([1]).unwrap()).unwrap(), part);
    let mixed = [whole.subtree(&[0]).unwrap(), part.as_literal(), whole.subtree(&[2]).unwrap()];
    assert_eq!(rig.from_device(&buffer).unwrap(), Literal::tuple(mixed).unwrap());
}

/// XLA's soak checks only its last round, and uses one thread.
fn two_threads_for_many_rounds(rig: &Rig) {
    let soak = |text: &str| {
        let mut buffer = rig.allocate(&shape(text)).unwrap();
        for round in 0..2500 {
            let value = sample(text, round);
            rig.to_device_into(&value, &mut buffer).unwrap();
            assert_eq!(rig.from_device(&buffer).unwrap(), value, "round {round}");
        }
    };
    thread::scope(|threads| {
        threads.spawn(|| soak("(f32[], (f32[2,3], f32[4]), f32[2])"));
        soak("(f32[], (f32[2,2], f32[4]), f32[3])");
    });
}

super::cases![
    scalar,
    vectors_and_matrices,
    awkward_sizes,
    unaligned_memory,
    every_element_type,
    the_order_changes_both_ways,
    tuples,
    values_without_bytes,
    subtrees,
    two_threads_for_many_rounds,
];

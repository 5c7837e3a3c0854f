//! Literals through their public API.

mod access;
mod building;
#[cfg(feature = "checkpoint")]
mod checkpoint;
mod copies;
#[cfg(feature = "file")]
mod file;
mod narrow;
mod owned;
mod print;
#[cfg(feature = "proto")]
mod proto;
mod regions;
#[cfg(feature = "safetensors")]
mod safetensors;
#[cfg(all(feature = "file", target_os = "linux"))]
mod saving;
#[cfg(feature = "serde")]
mod serde;

use std::fmt::Debug;

use bufferry_literal::{LeafError, LiteralError, OwnedLiteral};
use bufferry_shape::{PrimitiveType, Shape};

#[track_caller]
fn shape(text: &str) -> Shape {
    text.parse().unwrap()
}

/// What is wrong with the leaf that an error names.
#[track_caller]
fn cause(result: Result<impl Debug, LiteralError>) -> LeafError {
    match result {
        Err(LiteralError::Leaf { cause, .. }) => cause,
        other => panic!("{other:?}"),
    }
}

/// A literal whose bytes count up, so that `pred` has stray bits. Sub-byte elements wrap around.
fn counting(shape: &Shape) -> OwnedLiteral {
    let (mut literal, mut counts) = (OwnedLiteral::zeroed(shape).unwrap(), (0..251).cycle());
    for (leaf, shape) in literal.leaves_mut().zip(shape.leaves()) {
        let bits = shape.as_array().map_or(8, |array| array.element_type().bit_width().min(8));
        leaf.into_bytes().fill_with(|| counts.next().unwrap() & u8::MAX >> (8 - bits));
    }
    literal
}

/// Every element type, and every kind of node.
fn assortment() -> OwnedLiteral {
    let types = PrimitiveType::ALL.iter().map(|element| format!("{element}[2,3]{{0,1}}"));
    let types = Vec::from_iter(types).join(",");
    let text = format!("(s16[<=3,2], (), (token[], f32[2,0,3], c64[]), u4[<=5], ({types}))");
    let mut literal = counting(&shape(&text));
    literal.set_sizes(&[0], &[2, 2]).unwrap();
    literal.set_sizes(&[3], &[0]).unwrap();
    literal
}

/// A dynamic array whose size is beyond its bound, as a faulty program may leave it.
fn oversized() -> OwnedLiteral {
    let mut literal = counting(&shape("u8[<=3]"));
    literal.leaves_mut().next().unwrap().dynamic_sizes_mut().unwrap()[0] = 4;
    literal
}

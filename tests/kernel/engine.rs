//! The CPU's engine. One of its sides is always dense, so a case goes there and back.

use bufferry_backend::{Float, Unit};
use bufferry_literal::Strides;
use bufferry_literal::relayout::{Plan, Workers};
use bufferry_shape::{ArrayShape, Layout, PrimitiveType};
use fastrand::Rng;

use crate::cases::{self, Case};

#[test]
fn the_cpus_engine_matches_the_reference() {
    cases::check(run);
}

fn run(case: &Case, random: &mut Rng) -> Vec<u8> {
    use PrimitiveType::{C128, U8, U16, U32, U64};
    let (types, run) = match case.unit {
        Unit::Cast { from, to } => ([from, to].map(element_type), 1),
        Unit::Bytes(len) => {
            let power = len.trailing_zeros().min(4) as usize;
            ([[U8, U16, U32, U64, C128][power]; 2], len >> power)
        }
    };
    let dimensions: Vec<_> = case.loops.iter().map(|each| each.count).chain([run]).collect();
    let array = |element_type| ArrayShape::new(element_type, &dimensions).unwrap();
    let mut order: Vec<_> = (0..dimensions.len()).collect();
    random.shuffle(&mut order);
    // Its type decides whether encoding or decoding casts.
    let dense = array(types[random.usize(..2)]).with_layout(Layout::new(order)).unwrap();

    let (mut result, workers) = (case.destination.clone(), Workers::serial());
    for block in &case.blocks {
        let [there, back] = [0, 1].map(|side| {
            let strides = case.loops.iter().map(|each| [each.from, each.to][side]);
            let strides: Vec<_> = strides.chain([types[side].byte_width() as isize]).collect();
            let strides = Strides::new(block[side] as usize, strides);
            Plan::casting(&array(types[side]), Some(&strides), &dense).unwrap()
        });
        let mut payload = vec![0; there.device_len()];
        there.encode(&case.source, 0..payload.len(), &mut payload, &workers).unwrap();
        back.decode(0..payload.len(), &payload, &mut result, &workers).unwrap();
    }
    result
}

fn element_type(float: Float) -> PrimitiveType {
    format!("{float:?}").to_lowercase().parse().unwrap()
}

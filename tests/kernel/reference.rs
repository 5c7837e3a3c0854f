//! The plainest way to do a transform. A cast looks its answer up among all numbers of the format.

use std::sync::LazyLock;

use bufferry_backend::Float::{self, BF16, F8E4M3FN, F8E5M2, F16, F32};
use bufferry_backend::Unit;

use crate::cases::Case;

pub const FLOATS: [Float; 5] = [F32, F16, BF16, F8E4M3FN, F8E5M2];

/// The destination after the transform.
pub fn result(case: &Case) -> Vec<u8> {
    let places = case.loops.iter().fold(case.blocks.clone(), |places, each| {
        let step = |[from, to]: [isize; 2], at| [from + at * each.from, to + at * each.to];
        let steps = |place| (0..each.count as isize).map(move |at| step(place, at));
        places.into_iter().flat_map(steps).collect()
    });
    let mut result = case.destination.clone();
    for [from, to] in places {
        let (source, result) = (&case.source[from as usize..], &mut result[to as usize..]);
        match case.unit {
            Unit::Bytes(len) => result[..len].copy_from_slice(&source[..len]),
            Unit::Cast { from, to } => {
                let mut bits = [0; 4];
                bits[..from.width()].copy_from_slice(&source[..from.width()]);
                let bits = cast(u32::from_le_bytes(bits), from, to).to_le_bytes();
                result[..to.width()].copy_from_slice(&bits[..to.width()]);
            }
        }
    }
    result
}

/// The bits of the mantissa, the pattern that follows the largest number, and that of the quiet NaN.
fn facts(float: Float) -> [u32; 3] {
    match float {
        F32 => [23, 0x7F80_0000, 0x7FC0_0000],
        F16 => [10, 0x7C00, 0x7E00],
        BF16 => [7, 0x7F80, 0x7FC0],
        F8E4M3FN => [3, 0x7F, 0x7F],
        F8E5M2 => [2, 0x7C, 0x7E],
        _ => unimplemented!("{float:?}"),
    }
}

/// The numbers of a narrow format by their bits, from zero up to the one that would follow the largest.
pub fn numbers(float: Float) -> &'static [f64] {
    static ALL: LazyLock<Vec<Vec<f64>>> = LazyLock::new(|| {
        let list = |&float: &Float| {
            let [mantissa, end, _] = facts(float).map(|fact| fact as i32);
            let bias = (1 << (8 * float.width() as i32 - 2 - mantissa)) - 1;
            let number = |bits: i32| {
                let fraction = f64::from(bits % (1 << mantissa)) / f64::from(1 << mantissa);
                match bits >> mantissa {
                    0 => fraction * 2f64.powi(1 - bias),
                    exponent => (1.0 + fraction) * 2f64.powi(exponent - bias),
                }
            };
            (0..=end).map(number).collect()
        };
        FLOATS[1..].iter().map(list).collect()
    });
    &ALL[FLOATS[1..].iter().position(|&narrow| narrow == float).unwrap()]
}

fn cast(bits: u32, from: Float, to: Float) -> u32 {
    let [from_sign, to_sign] = [from, to].map(|float| 1 << (8 * float.width() - 1));
    let (sign, bits) = (bits / from_sign * to_sign, bits % from_sign);
    let ([_, from_end, _], [_, to_end, to_nan]) = (facts(from), facts(to));
    sign + match (from, to) {
        _ if from == to => bits,
        (F32, _) if bits < from_end => nearest(f32::from_bits(bits).into(), numbers(to)),
        (_, F32) if bits < from_end => (numbers(from)[bits as usize] as f32).to_bits(),
        _ if bits < from_end => nearest(numbers(from)[bits as usize], numbers(to)),
        _ if bits == from_end && from != F8E4M3FN => to_end,
        (F32, F16) => to_end + ((bits - from_end) >> 13).max(1),
        (F16, F32) => to_end + ((bits - from_end) << 13),
        (BF16, F32) => bits << 16,
        _ => to_nan,
    }
}

fn nearest(number: f64, numbers: &[f64]) -> u32 {
    let above = numbers.partition_point(|&other| other <= number).min(numbers.len() - 1);
    let middle = (numbers[above - 1] + numbers[above]) / 2.0;
    above as u32 - u32::from(number < middle || (number == middle && above % 2 == 1))
}

/// The answers are those of ml_dtypes 0.7.0 with NumPy 2.4.6, for each of [`FLOATS`].
#[test]
fn the_reference_agrees_with_ml_dtypes() {
    for (from, bits, answers) in [
        (F32, 0x7F80_0000, [0x7F80_0000, 0x7C00, 0x7F80, 0x7F, 0x7C]),
        (F32, 0x7F80_0001, [0x7F80_0001, 0x7C01, 0x7FC0, 0x7F, 0x7E]),
        (F32, 0x7FA1_2345, [0x7FA1_2345, 0x7D09, 0x7FC0, 0x7F, 0x7E]),
        (F32, 0xFFFF_FFFF, [0xFFFF_FFFF, 0xFFFF, 0xFFC0, 0xFF, 0xFE]),
        (F32, 0x7F7F_FFFF, [0x7F7F_FFFF, 0x7C00, 0x7F80, 0x7F, 0x7C]),
        (F16, 0x7D55, [0x7FAA_A000, 0x7D55, 0x7FC0, 0x7F, 0x7E]),
        (F16, 0x7BFF, [0x477F_E000, 0x7BFF, 0x4780, 0x7F, 0x7C]),
        (BF16, 0x7FA5, [0x7FA5_0000, 0x7E00, 0x7FA5, 0x7F, 0x7E]),
        (F8E4M3FN, 0xFF, [0xFFC0_0000, 0xFE00, 0xFFC0, 0xFF, 0xFE]),
        (F8E4M3FN, 0x7E, [0x43E0_0000, 0x5F00, 0x43E0, 0x7E, 0x5F]),
        (F8E5M2, 0x7D, [0x7FC0_0000, 0x7E00, 0x7FC0, 0x7F, 0x7D]),
        (F8E5M2, 0x7B, [0x4760_0000, 0x7B00, 0x4760, 0x7F, 0x7B]),
    ] {
        assert_eq!(FLOATS.map(|to| cast(bits, from, to)), answers, "{from:?} {bits:#x}");
    }
}

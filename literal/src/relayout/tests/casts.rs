//! The values of casts, against those of NumPy and ml_dtypes.

use bufferry_shape::{ArrayShape, PrimitiveType};

use super::POOLS;
use crate::relayout::kernels::Kernels;
use crate::relayout::tuning::Tuning;
use crate::relayout::{Plan, is_castable};

/// Every element of 8 or 16 bits. For `f32`, every tie of every format with the number on each side, and then
/// scattered bits: no format rounds below bit 12.
fn inputs(width: usize) -> Vec<u8> {
    match width {
        1 => (0..=u8::MAX).collect(),
        2 => bytemuck::cast_slice(&Vec::from_iter(0..=u16::MAX)).to_vec(),
        _ => {
            let edges = (0..1 << 20).flat_map(|high| [0, 1, 0xFFF].map(|low| high << 12 | low));
            let scattered = (0..1 << 18).map(|number: u32| number.wrapping_mul(0x9E37_79B9));
            bytemuck::cast_slice(&Vec::from_iter(edges.chain(scattered))).to_vec()
        }
    }
}

#[test]
fn every_cast_gives_the_bits_that_ml_dtypes_does() {
    let digests = include_str!("../../../tests/fixtures/casts.txt");
    let inputs = [1, 2, 4].map(inputs);
    let types = PrimitiveType::ALL.iter().copied().filter(|&each| is_castable(each));
    let pairs = types.clone().flat_map(|from| types.clone().map(move |to| (from, to)));
    let pairs = Vec::from_iter(pairs.filter(|(from, to)| from != to));
    assert_eq!(pairs.len(), 20);
    for (from, to) in pairs {
        let source = &inputs[from.byte_width().ilog2() as usize];
        let count = source.len() / from.byte_width();
        let [host, device] = [from, to].map(|each| ArrayShape::new(each, [count]).unwrap());
        for kernels in Kernels::available() {
            let tuning = Tuning { kernels, ..Tuning::native() };
            let plan = Plan::casting(&host, None, &device).unwrap().with_tuning(tuning);
            let mut out = vec![0; plan.device_len()];
            plan.encode(source, 0..out.len(), &mut out, &POOLS[1]).unwrap();
            let line = format!("{from} {to} {:08x}", crc32fast::hash(&out));
            assert!(digests.lines().any(|known| known == line), "{line}");
        }
    }
}

//! Seeded transforms, each with its source and with a destination that has live bytes all around.

use bufferry_backend::{Float, Loop, Unit};
use fastrand::Rng;

use crate::reference::{self, FLOATS};

pub struct Case {
    pub unit: Unit,
    pub loops: Vec<Loop>,
    /// Offsets into the two vectors.
    pub blocks: Vec<[isize; 2]>,
    pub source: Vec<u8>,
    pub destination: Vec<u8>,
}

/// Holds `run`, which gives the destination after a transform, to the reference.
pub fn check(mut run: impl FnMut(&Case, &mut Rng) -> Vec<u8>) {
    let mut check = |case: Case, random: &mut Rng| {
        let (found, expected) = (run(&case, random), reference::result(&case));
        if found != expected {
            let at = found.iter().zip(&expected).position(|(found, expected)| found != expected);
            panic!("byte {at:?} is wrong: {:?}, {:?}, {:?}", case.unit, case.loops, case.blocks);
        }
    };
    for seed in 0..600 {
        let random = &mut Rng::with_seed(seed);
        check(strided(random), random);
    }
    let random = &mut Rng::with_seed(1);
    for (from, to) in FLOATS.into_iter().flat_map(|from| FLOATS.map(|to| (from, to))) {
        if from != to {
            check(every_boundary(from, to, random), random);
        }
    }
}

fn bytes(len: usize, random: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

fn strided(random: &mut Rng) -> Case {
    let (from, to) = (FLOATS[random.usize(..5)], FLOATS[random.usize(..5)]);
    let (unit, widths) = match random.usize(1..5) << random.usize(..5) {
        _ if random.u8(..3) == 0 => (Unit::Cast { from, to }, [from.width(), to.width()]),
        len => (Unit::Bytes(len), [len; 2]),
    };
    // The loops, their longest count and the blocks: deep, long, more blocks than a launch takes, or modest.
    let (rank, counts, blocks) = match random.u8(..20) {
        0 => (random.usize(8..15), 1..3, 1),
        1 | 2 => (2, 17..70, 2),
        3 => (1, 1..4, random.usize(255..600)),
        _ => (random.usize(..5), 1..6, random.usize(1..4)),
    };
    let counts: Vec<_> = (0..rank).map(|_| random.usize(counts.clone())).collect();
    // With the same order on both sides, loops can merge.
    let mut order: Vec<_> = (0..rank).collect();
    let [mut from, to] = widths.map(|width| {
        if random.bool() {
            random.shuffle(&mut order);
        }
        Side::new(width, &counts, &order, blocks, random)
    });
    if rank > 0 && random.u8(..8) == 0 {
        from.strides[0] = 0;
    }
    let nest = |at: usize| Loop { count: counts[at], from: from.strides[at], to: to.strides[at] };
    Case {
        unit,
        loops: (0..rank).map(nest).collect(),
        blocks: from.starts.iter().zip(&to.starts).map(|(&from, &to)| [from, to]).collect(),
        source: from.bytes,
        destination: to.bytes,
    }
}

/// Places for units that do not overlap, with gaps, reversals and blocks in any order.
struct Side {
    strides: Vec<isize>,
    starts: Vec<isize>,
    bytes: Vec<u8>,
}

impl Side {
    fn new(
        width: usize,
        counts: &[usize],
        order: &[usize],
        blocks: usize,
        random: &mut Rng,
    ) -> Self {
        let alignment = [1, 2, 4, 8, 16, 16][random.usize(..6)];
        let gap = |random: &mut Rng| alignment * random.usize(..9).saturating_sub(6);
        let (mut strides, mut span, mut first) = (vec![0; counts.len()], width, 0);
        for &at in order {
            let stride = span + gap(random);
            let is_reversed = random.u8(..5) == 0;
            strides[at] = if is_reversed { -(stride as isize) } else { stride as isize };
            first += usize::from(is_reversed) * stride * (counts[at] - 1);
            span = stride * counts[at];
        }
        let (margin, pitch) = (32 + alignment, span + gap(random));
        let mut starts: Vec<_> =
            (0..blocks).map(|at| (margin + at * pitch + first) as isize).collect();
        random.shuffle(&mut starts);
        Self { strides, starts, bytes: bytes(2 * margin + blocks * pitch, random) }
    }
}

/// Casts every number of a narrow format. Of `f32` it takes those at and beside each tie, and random ones.
fn every_boundary(from: Float, to: Float, random: &mut Rng) -> Case {
    let inputs: Vec<u32> = if from == Float::F32 {
        let numbers = reference::numbers(to);
        let ties = numbers.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0);
        let marks = ties.chain([0.0, f64::INFINITY]).map(|mark| (mark as f32).to_bits());
        let mut inputs: Vec<_> = marks.flat_map(|at| [at.wrapping_sub(1), at, at + 1]).collect();
        inputs.iter_mut().for_each(|bits| *bits ^= u32::from(random.bool()) << 31);
        inputs.extend((0..20_000).map(|_| random.u32(..)));
        inputs
    } else {
        (0..1 << (8 * from.width())).collect()
    };
    let narrowed = |bits: &u32| bits.to_le_bytes().into_iter().take(from.width());
    Case {
        unit: Unit::Cast { from, to },
        loops: vec![Loop { count: inputs.len(), from: from.width() as _, to: to.width() as _ }],
        blocks: vec![[0, 16]],
        source: inputs.iter().flat_map(narrowed).collect(),
        destination: bytes(inputs.len() * to.width() + 32, random),
    }
}

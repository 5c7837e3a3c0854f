//! What a compiler would emit: operations in order, and a place in the arena for each tensor.
//!
//! ```text
//! KiB  0        16         18       26          34           38
//!      TABLE    WEIGHTS    INPUT    EMBEDDED    TRANSPOSED
//!                          HALF     WIDE
//!                          OUTPUT
//! ```

use bufferry::PrimitiveType::{self, BF16, F32};

const KIB: usize = 1 << 10;
pub const ARENA_BYTES: usize = 38 * KIB;

const TOKENS: usize = 32;
const WIDTH: usize = 64;
const CLASSES: usize = 16;

/// A row-major matrix at a byte offset.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tensor {
    pub name: &'static str,
    pub element: PrimitiveType,
    pub size: [usize; 2],
    pub offset: usize,
}

const fn tensor(
    name: &'static str,
    element: PrimitiveType,
    size: [usize; 2],
    kib: usize,
) -> Tensor {
    Tensor { name, element, size, offset: kib * KIB }
}

pub const TABLE: Tensor = tensor("table", F32, [64, WIDTH], 0);
pub const WEIGHTS: Tensor = tensor("weights", F32, [TOKENS, CLASSES], 16);
pub const INPUT: Tensor = tensor("input", F32, [TOKENS, WIDTH], 18);
const EMBEDDED: Tensor = tensor("embedded", F32, [TOKENS, WIDTH], 26);
const HALF: Tensor = tensor("half", BF16, [TOKENS, WIDTH], 18);
const TRANSPOSED: Tensor = tensor("transposed", BF16, [WIDTH, TOKENS], 34);
const WIDE: Tensor = tensor("wide", F32, [WIDTH, TOKENS], 26);
pub const OUTPUT: Tensor = tensor("output", F32, [WIDTH, CLASSES], 18);

/// Adds what it makes of its inputs to its output.
pub type Kernel = fn(&[Vec<f32>], &mut [f32]);

#[derive(Clone, Copy)]
pub enum Op {
    /// The rows that the step's tokens name.
    Lookup(Tensor),
    Cast(Tensor),
    Transpose(Tensor),
    /// A kernel whose output starts as zeros.
    Compute(Kernel, &'static [Tensor]),
    /// A kernel whose output starts with its old value.
    Update(Kernel, &'static [Tensor]),
}

/// Each operation, after the tensor that it writes.
pub const GRAPH: &[(Tensor, Op)] = &[
    (EMBEDDED, Op::Lookup(TABLE)),
    (EMBEDDED, Op::Update(add, &[INPUT])),
    (HALF, Op::Cast(EMBEDDED)),
    (TRANSPOSED, Op::Transpose(HALF)),
    (WIDE, Op::Cast(TRANSPOSED)),
    (OUTPUT, Op::Compute(multiply, &[WIDE, WEIGHTS])),
];

impl Tensor {
    pub fn count(self) -> usize {
        self.size[0] * self.size[1]
    }

    pub fn bytes(self) -> usize {
        self.count() * self.element.byte_width()
    }
}

fn add(inputs: &[Vec<f32>], sum: &mut [f32]) {
    sum.iter_mut().zip(&inputs[0]).for_each(|(sum, term)| *sum += term);
}

fn multiply(inputs: &[Vec<f32>], product: &mut [f32]) {
    for (row, sums) in inputs[0].chunks(TOKENS).zip(product.chunks_mut(CLASSES)) {
        for (factor, weights) in row.iter().zip(inputs[1].chunks(CLASSES)) {
            sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += factor * weight);
        }
    }
}

//! The same graph with no device, and with memory of its own for each tensor.

use std::collections::HashMap;

use bufferry::{PrimitiveType, bf16};

use crate::graph::{ARENA_BYTES, Kernel, Op, Tensor};

pub struct Plain {
    pub values: HashMap<Tensor, Vec<f32>>,
    /// What the arena should hold. No result is read from it, so a plan that reuses bytes too early is found out.
    pub arena: Vec<u8>,
}

impl Plain {
    pub fn new() -> Self {
        Self { values: HashMap::new(), arena: vec![0; ARENA_BYTES] }
    }

    /// Rounds the values to the tensor's type.
    pub fn set(&mut self, tensor: Tensor, mut values: Vec<f32>) {
        let slots = self.arena[tensor.offset..].chunks_mut(tensor.element.byte_width());
        for (value, bytes) in values.iter_mut().zip(slots) {
            if tensor.element == PrimitiveType::BF16 {
                let rounded = bf16::from_f32(*value);
                *value = rounded.to_f32();
                bytes.copy_from_slice(&rounded.to_ne_bytes());
            } else {
                bytes.copy_from_slice(&value.to_ne_bytes());
            }
        }
        self.values.insert(tensor, values);
    }

    pub fn run(&mut self, output: Tensor, op: Op, tokens: &[usize]) {
        let [rows, columns] = output.size;
        let each = |value: &dyn Fn(usize, usize) -> f32| {
            (0..output.count()).map(|at| value(at / columns, at % columns)).collect()
        };
        let compute = |kernel: Kernel, inputs: &[Tensor], mut values: Vec<f32>| {
            kernel(&Vec::from_iter(inputs.iter().map(|it| self.values[it].clone())), &mut values);
            values
        };
        let values = match op {
            Op::Lookup(table) => each(&|row, at| self.values[&table][tokens[row] * columns + at]),
            Op::Cast(input) => self.values[&input].clone(),
            Op::Transpose(input) => each(&|row, column| self.values[&input][column * rows + row]),
            Op::Compute(kernel, inputs) => compute(kernel, inputs, vec![0.0; output.count()]),
            Op::Update(kernel, inputs) => compute(kernel, inputs, self.values[&output].clone()),
        };
        self.set(output, values);
    }
}

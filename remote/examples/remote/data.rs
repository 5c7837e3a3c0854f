//! What is sent. Each process makes the same noise from one seed, so the receiver knows what it should get.

use bufferry::{OwnedLiteral, PrimitiveType, Shape};

use crate::Result;

const EMBEDDING: &str = "(bf16[8192,768], bf16[1024,768])";
/// A layer of GPT-2: attention and an MLP, each with its norm and biases.
const LAYER: &str = "(
    (f32[768], f32[768], bf16[768,2304], bf16[2304], bf16[768,768], bf16[768]),
    (f32[768], f32[768], bf16[768,3072], bf16[3072], bf16[3072,768], bf16[768]))";
const PAGES_PER_LAYER: usize = 256;

pub struct Data {
    /// A tuple of the embedding and the layers.
    pub model: OwnedLiteral,
    /// The length of that tuple.
    pub parts: usize,
    /// The shape of each side's cache.
    pub cache: Shape,
    /// The values of the pages that are sent, which are half of a cache.
    pub pages: OwnedLiteral,
    pub sender_pages: Vec<usize>,
    pub receiver_pages: Vec<usize>,
    /// The other half of the receiver's cache.
    pub untouched_pages: Vec<usize>,
}

impl Data {
    pub fn new(layers: usize) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(0);
        let mut parts: Vec<Shape> = vec![EMBEDDING.parse()?];
        parts.extend(vec![LAYER.parse()?; layers]);

        let count = layers * PAGES_PER_LAYER;
        let pages_shape = |count| Shape::array(PrimitiveType::BF16, [count, 16, 512]);
        let mut order = Vec::from_iter(0..2 * count);
        random.shuffle(&mut order);
        let sender_pages = order[..count].to_vec();
        random.shuffle(&mut order);
        Ok(Self {
            parts: parts.len(),
            model: noise(&Shape::tuple(parts)?, &mut random)?,
            cache: pages_shape(2 * count)?,
            pages: noise(&pages_shape(count)?, &mut random)?,
            sender_pages,
            receiver_pages: order[..count].to_vec(),
            untouched_pages: order[count..].to_vec(),
        })
    }
}

fn noise(shape: &Shape, random: &mut fastrand::Rng) -> Result<OwnedLiteral> {
    let mut literal = OwnedLiteral::zeroed(shape)?;
    literal.leaves_mut().for_each(|leaf| random.fill(leaf.into_bytes()));
    Ok(literal)
}

pub fn bytes_in(literal: &OwnedLiteral) -> usize {
    literal.leaves().map(|leaf| leaf.bytes().len()).sum()
}

//! The shapes that are timed.

use anyhow::Result;
use bufferry::{PrimitiveType, Shape};

/// An `f32` vector of this many bytes.
pub fn vector(bytes: usize) -> Result<Shape> {
    Ok(Shape::array(PrimitiveType::F32, [bytes / 4])?)
}

/// A tuple of `count` such vectors.
pub fn vectors(count: usize, bytes: usize) -> Result<Shape> {
    Ok(Shape::tuple(vec![vector(bytes)?; count])?)
}

/// The 122 tensors of a ResNet-18 checkpoint.
pub fn resnet18() -> Result<Shape> {
    Ok(include_str!("../trees/resnet18.txt").parse()?)
}

/// The 76 parameters of DistilGPT2.
pub fn distilgpt2() -> Result<Shape> {
    Ok(include_str!("../trees/distilgpt2.txt").parse()?)
}

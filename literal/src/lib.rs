//! Host-side values of XLA shapes, and the engine that changes their layout.
//!
//! | Type | Memory | Use |
//! |---|---|---|
//! | [`Literal`] | borrowed | a source |
//! | [`LiteralMut`] | borrowed exclusively | a destination |
//! | [`OwnedLiteral`] | one block of [`HostMemory`] | either |
//!
//! All three pair a host shape with one run of bytes for each of the shape's leaves.
//!
//! ```
//! use bufferry_literal::{Literal, OwnedLiteral};
//!
//! let weights = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
//! let input = Literal::tuple([Literal::array(&weights, [2, 3])?, Literal::scalar(&7u32)])?;
//! assert_eq!(input.shape().to_string(), "(f32[2,3]{1,0}, u32[])");
//!
//! let mut copy = OwnedLiteral::from_literal(&input)?;
//! assert_eq!(copy, input);
//! copy.set(&[0], &[1, 2], 0.5f32)?;
//! assert_eq!(copy.to_vec::<f32>(&[0])?, [1.0, 2.0, 3.0, 4.0, 5.0, 0.5]);
//! # Ok::<(), bufferry_literal::LiteralError>(())
//! ```

#[cfg(target_endian = "big")]
compile_error!("elements are little-endian in every format that bufferry reads and writes");

mod access;
mod check;
#[cfg(feature = "checkpoint")]
pub mod checkpoint;
mod compare;
mod copy;
#[cfg(any(feature = "file", feature = "proto", feature = "serde"))]
mod dense;
mod element;
mod error;
mod f8;
#[cfg(feature = "file")]
mod file;
mod float;
mod leaf;
mod literal;
mod literal_mut;
mod memory;
mod narrow;
mod owned;
mod positions;
mod print;
#[cfg(feature = "proto")]
mod proto;
mod region;
pub mod relayout;
#[cfg(feature = "safetensors")]
mod safetensors;
#[cfg(feature = "serde")]
mod serde;
mod strides;
mod sync;
mod table;

pub use element::Element;
pub use error::{LeafError, LiteralError};
pub use f8::{f8e4m3fn, f8e5m2};
#[cfg(feature = "file")]
pub use file::{StoredLiteral, StoredLiteralError};
pub use half::{bf16, f16};
pub use leaf::{Leaf, LeafMut};
pub use literal::Literal;
pub use literal_mut::LiteralMut;
pub use memory::HostMemory;
pub use num_complex::Complex;
pub use owned::OwnedLiteral;
pub use print::LiteralDisplay;
#[cfg(feature = "proto")]
pub use proto::LiteralProtoError;
#[cfg(feature = "safetensors")]
pub use safetensors::{Safetensors, SafetensorsError};
pub use strides::Strides;

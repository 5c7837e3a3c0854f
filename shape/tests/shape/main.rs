//! Shapes through their public API.

mod arrays;
mod limits;
#[cfg(feature = "proto")]
mod proto;
mod round_trips;
mod text;
mod trees;

use bufferry_shape::{ArrayShape, Shape};

#[track_caller]
fn shape(text: &str) -> Shape {
    text.parse().unwrap()
}

#[track_caller]
fn array(text: &str) -> ArrayShape {
    text.parse().unwrap()
}

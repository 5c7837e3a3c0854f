//! Plans a tensor's way between a file and the leaves that have shares of it.
//!
//! The file sets the pace. A tensor is cut into *bands*, each one range of the file, and a band then goes to every leaf
//! that has some of it. So no byte is read twice, whatever the leaves' number, types and layouts.

mod bands;
mod share;

pub(crate) use self::bands::{Band, Bands};
pub(crate) use self::share::Share;

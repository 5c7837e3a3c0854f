//! Loads checkpoints into buffers, and saves buffers as checkpoints.

mod load;
mod save;
mod selection;

pub use self::load::Load;
pub use self::save::{Save, Saving};
pub use self::selection::Selection;

//! Host memory as transfers hold it: borrowed, owned, scoped or lent with a release callback.

mod keeper;
mod pooled;
mod source;

pub(crate) use keeper::Keeper;
pub(crate) use pooled::{has_users_memory, pooled_literal};
pub use source::Source;
pub(crate) use source::SpillBudget;

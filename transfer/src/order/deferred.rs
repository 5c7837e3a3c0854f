//! Work whose last step is taken by whoever asks for its outcome, so that it needs no thread.

use std::task::Context;

use bufferry_backend::Event;

/// It resolves a promise. Dropping it before then cancels it.
pub(crate) trait Deferred: Send + Sync {
    /// The submission that the last step waits for.
    fn event(&self) -> &Event;

    /// Takes the last step if it can. If not, `cx` is woken when that may have changed. It never blocks.
    fn advance(&self, cx: Option<&mut Context<'_>>);

    /// Ends it at once, unless the last step has begun.
    fn cancel(&self);
}

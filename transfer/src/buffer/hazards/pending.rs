//! A write that readers already wait for, and that may yet turn out to touch nothing.

use bufferry_backend::runtime::WorkQueue;

use super::Definition;
use super::parts::Undo;
use crate::Error;
use crate::order::{Dependencies, Promise};

/// The definition of a region, or of neighbouring leaves that had the same history.
#[derive(Debug)]
pub(crate) struct PendingWrite {
    // Declared first, since it must go before the promise ends.
    pub(in crate::buffer) previous: Previous,
    pub promise: Promise,
}

/// What brings back the old value.
#[derive(Debug)]
pub(in crate::buffer) enum Previous {
    Whole(Definition),
    Parts(Undo),
}

impl PendingWrite {
    /// The write takes effect, however it ends. The caller resolves its promise.
    #[inline]
    pub fn keep(self) -> Promise {
        drop(self.previous);
        self.promise
    }

    /// For a write that the user promised and is withdrawing: it now needs the user only while the old value does.
    pub fn hand_over(&self) {
        self.promise.hand_over(match &self.previous {
            Previous::Whole(Definition::By(producer)) => std::slice::from_ref(producer),
            _ => &[],
        });
    }

    /// [`withdraw`](Self::withdraw), for a write that has issued nothing. With no old value, it fails as cancelled.
    pub fn cancel(self, queue: &WorkQueue) {
        if let Err(promise) = self.withdraw(queue) {
            promise.fail_after(Error::Cancelled, Dependencies::default(), queue);
        }
    }

    /// Leaves the old value, and its failure, to whoever reads next. If there was none, the caller must fail the promise.
    pub fn withdraw(self, queue: &WorkQueue) -> Result<(), Promise> {
        let Self { previous, promise } = self;
        match previous {
            Previous::Parts(undo) => {
                undo.withdraw();
                promise.settle(Ok(()));
            }
            Previous::Whole(Definition::Complete) => promise.settle(Ok(())),
            Previous::Whole(Definition::By(producer)) => {
                let mut previous = Dependencies::default();
                previous.reads(&producer);
                promise.also_after(previous.promised());
                promise.end_with(previous, queue);
            }
            Previous::Whole(_) => return Err(promise),
        }
        Ok(())
    }
}

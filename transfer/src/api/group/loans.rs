//! Lends one call's host memory to several transfers that run at once.

use std::sync::Arc;
use std::time::Instant;

use bufferry_backend::runtime::{Condvar, Mutex};

use crate::engine::HostHold;
use crate::{DefinitionEvent, Error, Result, Transfer};

/// Dropping it cancels the borrowers, and waits until none of them uses the memory.
#[derive(Default)]
pub(super) struct Loans {
    shared: Arc<Shared>,
    borrowers: Vec<DefinitionEvent>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    /// The holds that have yet to be released.
    open: usize,
    failures: Vec<Error>,
}

impl Loans {
    /// Gives `start` a hold that is released before `self` has been dropped.
    pub fn lend(&mut self, start: impl FnOnce(HostHold) -> Result<Transfer>) -> Result<Transfer> {
        let shared = Arc::clone(&self.shared);
        shared.state.lock().open += 1;
        let transfer = start(HostHold::then(move |outcome| {
            let mut state = shared.state.lock();
            state.open -= 1;
            state.failures.extend(outcome.clone().err());
            shared.returned.notify_all();
            outcome
        }))?;
        self.borrowers.push(transfer.event().clone());
        Ok(transfer)
    }

    /// Waits until every borrower is done with the memory, or one has failed with an error that `ends_all`.
    pub fn wait(mut self, deadline: Option<Instant>, ends_all: fn(&Error) -> bool) -> Result<()> {
        let failure = |state: &State| state.failures.iter().find(|it| ends_all(it)).cloned();
        let is_over = |state: &State| state.open == 0 || failure(state).is_some();
        let state = self.shared.returned.wait_until(self.shared.state.lock(), deadline, is_over);
        let error = failure(&state).or((state.open > 0).then_some(Error::TimedOut));
        drop(state);
        error.map_or(Ok(()), Err)?;
        self.borrowers.clear();
        Ok(())
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        self.borrowers.iter().for_each(DefinitionEvent::cancel);
        let Shared { state, returned } = &*self.shared;
        drop(returned.wait_until(state.lock(), None, |state| state.open == 0));
    }
}

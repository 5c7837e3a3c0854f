//! Lends one call's host memory to several transfers that run at once.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Instant;

use crate::engine::HostHold;
use crate::{DefinitionEvent, Error, Result, Transfer};

/// Dropping it cancels the borrowers, and waits until none of them uses the memory.
pub(super) struct Loans {
    /// Each hold has a clone, until its transfer is done with the memory.
    lender: Option<Sender<Error>>,
    failures: Receiver<Error>,
    borrowers: Vec<DefinitionEvent>,
}

impl Loans {
    pub fn new() -> Self {
        let (lender, failures) = mpsc::channel();
        Self { lender: Some(lender), failures, borrowers: Vec::new() }
    }

    /// Gives `start` a hold that is released before `self` has been dropped.
    pub fn lend(&mut self, start: impl FnOnce(HostHold) -> Result<Transfer>) -> Result<Transfer> {
        let lender = self.lender.clone();
        let transfer = start(HostHold::then(|outcome| {
            lender.zip(outcome.clone().err()).map(|(lender, error)| lender.send(error));
            outcome
        }))?;
        self.borrowers.push(transfer.event().clone());
        Ok(transfer)
    }

    /// Waits until every borrower is done with the memory, or one has failed with an error that `ends_all`.
    pub fn wait(mut self, deadline: Option<Instant>, ends_all: fn(&Error) -> bool) -> Result<()> {
        self.lender = None;
        loop {
            let failure = match deadline {
                Some(at) => {
                    self.failures.recv_timeout(at.saturating_duration_since(Instant::now()))
                }
                None => self.failures.recv().map_err(Into::into),
            };
            match failure {
                Ok(error) if ends_all(&error) => return Err(error),
                Ok(_) => {}
                Err(RecvTimeoutError::Timeout) => return Err(Error::TimedOut),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.borrowers.clear();
        Ok(())
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        self.lender = None;
        self.borrowers.iter().for_each(DefinitionEvent::cancel);
        self.failures.iter().for_each(drop);
    }
}

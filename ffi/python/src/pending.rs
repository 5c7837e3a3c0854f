//! Transfers that use the caller's memory in the background, and the wait for them.

use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use bufferry::{DefinitionEvent, Error, Source, Transfer};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::Result;
use crate::host::{HostValue, Kept};
use crate::wait;

/// Transfers that still read the caller's arrays. Those that are dropped unfinished, as on Ctrl-C, are cancelled.
#[derive(Default)]
pub struct Pending {
    uploads: Vec<(Lent, DefinitionEvent)>,
    copies: Vec<Transfer>,
}

impl Pending {
    /// Only a copy from foreign memory counts. Events keep any other array from changing under its readers.
    pub fn add_copy(&mut self, from: &Array, copy: Transfer) {
        if from.leaf.storage.is_foreign {
            self.copies.push(copy);
        }
    }

    pub fn upload(
        &mut self,
        py: Python<'_>,
        value: &HostValue,
        start: impl FnOnce(Source<'_>) -> Result<Transfer> + Send,
    ) -> Result<DefinitionEvent> {
        let (lent, source) = Lent::new(value, value.keep(py))?;
        let event = py.detach(|| start(source))?.event().clone();
        self.uploads.push((lent, event.clone()));
        Ok(event)
    }

    /// Waits until the caller may change its arrays, unless it has promised not to.
    pub fn finish(mut self, py: Python<'_>, non_blocking: bool) -> Result<()> {
        if !non_blocking {
            for (lent, event) in &mut self.uploads {
                lent.wait(py)?;
                event.status().transpose()?;
            }
            self.copies.iter().try_for_each(|copy| wait::for_outcome(py, copy.event(), None))?;
        }
        self.uploads.clear();
        self.copies.clear();
        Ok(())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.uploads.iter().for_each(|(_, event)| event.cancel());
        self.copies.iter().for_each(Transfer::cancel);
    }
}

/// Host arrays that an upload reads in the background.
pub struct Lent {
    kept: Kept,
    /// Nothing is sent. Its sender is dropped once the arrays are free.
    released: Receiver<()>,
}

impl Lent {
    /// `kept` has the owners of the value's arrays.
    pub fn new(value: &HostValue, kept: Kept) -> Result<(Self, Source<'static>)> {
        let ((sender, released), owners) = (mpsc::channel(), kept.clone());
        let release = move |outcome| {
            owners.release(&outcome);
            drop(sender);
        };
        // SAFETY: the owners are kept until the release, or for ever.
        Ok((Self { kept, released }, unsafe { Source::raw(value.literal()?, release) }))
    }

    pub fn wait(&mut self, py: Python<'_>) -> Result<()> {
        let released = &mut self.released;
        wait::in_slices(py, None, move |end| {
            let outcome =
                Receiver::recv_timeout(released, end.saturating_duration_since(Instant::now()));
            if outcome == Err(mpsc::RecvTimeoutError::Timeout) {
                Err(Error::TimedOut.into())
            } else {
                Ok(())
            }
        })?;
        // SAFETY: the release callback has run.
        unsafe { self.kept.clone().end(py) };
        Ok(())
    }
}

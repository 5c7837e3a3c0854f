//! Pausing streams.

use std::sync::Arc;

use crate::host::Latch;
use crate::{Frontier, Stream, SubmitError};

/// Keeps streams paused until it is dropped.
#[derive(Debug)]
#[must_use = "the streams go on as soon as this is dropped"]
pub struct Hold(pub(super) Arc<Latch>);

impl Hold {
    /// Lets the streams go on.
    pub fn release(self) {}
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.open();
    }
}

impl Stream {
    /// Pauses the stream after the work now on it. On CUDA a hold also delays every other stream's host closures.
    pub fn hold(&self) -> Result<Hold, SubmitError> {
        let hold = Hold(Arc::default());
        let latch = Arc::clone(&hold.0);
        self.run_on_host(&Frontier::default(), move || latch.wait())?;
        Ok(hold)
    }
}

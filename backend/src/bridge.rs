//! Keeps our work out of a graph capture that safe code may begin on its own stream at any moment.
//!
//! Asking that stream first is not enough, since a capture may begin right after the answer. The graph would then
//! hold our copy, and could replay it when the memory is long gone. So our work runs on an inner stream that
//! nobody else can name, and events keep the two in one order.

use std::sync::Arc;

use crate::driver::Driver;
use crate::stream::Owner;
use crate::{DeviceError, Fault, RawEvent, RawStream};

/// Ties an inner stream to another's stream. Its methods run under the inner stream's issue lock.
pub(crate) struct Bridge {
    pub outer: RawStream,
    driver: Arc<Driver>,
    owner: Option<Owner>,
}

impl Bridge {
    /// # Safety
    /// `outer` is a stream of the driver's device, and stays live until `owner` is dropped.
    #[cfg(feature = "cudarc-interop")]
    pub unsafe fn new(driver: &Arc<Driver>, outer: RawStream, owner: Owner) -> Self {
        Self { outer, driver: Arc::clone(driver), owner: Some(owner) }
    }

    /// Makes `inner` wait for the outer stream's work. After `Ok`, no capture can reach `inner` before the next call.
    ///
    /// # Safety
    /// Both are live, and nobody else has either.
    pub unsafe fn follow_outer(
        &self,
        inner: RawStream,
        scratch: RawEvent,
    ) -> Result<(), DeviceError> {
        let backend = self.driver.backend();
        // SAFETY: the caller vouches for the two, and `owner` keeps the outer stream.
        let order = |first, then| unsafe {
            backend.record(first, scratch).and_then(|()| backend.wait(then, scratch))
        };
        // A stream that waits for a captured event joins the capture.
        // SAFETY: as above.
        let joined = order(self.outer, inner).and_then(|()| unsafe { backend.is_capturing(inner) });
        if joined.map_err(|fault| self.driver.observe_locked(fault))? {
            // A capture can end only once the streams that joined it have been waited for.
            _ = order(inner, self.outer);
            return Err(DeviceError::Capturing);
        }
        Ok(())
    }

    /// Makes the outer stream wait for a point of the inner one.
    ///
    /// # Safety
    /// The event is live and has been recorded.
    pub unsafe fn lead_outer(&self, point: RawEvent) -> Result<(), Fault> {
        // SAFETY: the caller vouches for the event, and `owner` keeps the stream.
        let waited = unsafe { self.driver.backend().wait(self.outer, point) };
        waited.map_err(|fault| self.driver.observe_locked(fault))
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        let owner = self.owner.take();
        self.driver.callbacks.push(move || drop(owner));
    }
}

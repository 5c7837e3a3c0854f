//! Shares streams and events with the runtime that hosts us.

use std::sync::Arc;

use crate::driver::Driver;
use crate::{Device, DeviceError, Event, Fault, Frontier, Priority, RawEvent, RawStream, Stream};

impl Device {
    /// Wraps a runtime's stream, which is never destroyed here. Its own work keeps its order with ours.
    ///
    /// To make a raw stream wait for an event, adopt it and call [`Stream::wait_for`].
    ///
    /// # Errors
    /// [`DeviceError::Capturing`] while it captures a graph. On CUDA the legacy default stream (0 or 1) is
    /// accepted, and the per-thread default stream (2) and streams of other contexts are refused.
    ///
    /// # Safety
    /// The stream is one of this device's platform, and stays live until the result and its clones are dropped.
    /// No other thread begins a capture on it during one of our calls.
    pub unsafe fn adopt_stream(&self, raw: RawStream) -> Result<Stream, DeviceError> {
        // SAFETY: the contract is the same.
        unsafe { Stream::adopt(self.driver(), raw) }
    }

    /// An event for the work that a runtime's event stands for now. That event is free again on return: it may
    /// be destroyed or recorded anew.
    ///
    /// # Safety
    /// The event is a live one of this device's platform, and was last recorded outside any graph capture.
    pub unsafe fn adopt_event(&self, raw: RawEvent) -> Result<Event, DeviceError> {
        // SAFETY: the stream is live, and the caller vouches for the event.
        self.submit_alone(&Frontier::default(), |stream| unsafe {
            self.driver().backend().wait(stream, raw)
        })
    }

    /// A backend event of its own that follows `after`, for a runtime to wait on. It tells of order, not outcome.
    pub fn export_event(&self, after: &Frontier) -> Result<ExportedEvent, DeviceError> {
        let driver = self.driver();
        driver.check()?;
        let raw = driver.backend().create_event().map_err(|fault| driver.observe(fault))?;
        let exported = ExportedEvent { raw, driver: Arc::clone(driver) };
        // SAFETY: both are live, and nobody else has the event yet.
        self.submit_alone(after, |stream| unsafe { driver.backend().record(stream, raw) })?;
        Ok(exported)
    }

    /// Submits to a stream that has no other work, so that unrelated events never wait for each other.
    fn submit_alone(
        &self,
        after: &Frontier,
        calls: impl FnOnce(RawStream) -> Result<(), Fault>,
    ) -> Result<Event, DeviceError> {
        let submitted = match self.0.event_streams.try_borrow(Priority::Default)? {
            Some(lease) => lease.submit_raw(after, calls),
            None => self.create_stream(Priority::Default)?.submit_raw(after, calls),
        };
        submitted.map_err(|error| error.cause)
    }
}

/// A recorded backend event that is never reused. Dropping it destroys it; waits already issued still hold.
#[derive(Debug)]
pub struct ExportedEvent {
    raw: RawEvent,
    driver: Arc<Driver>,
}

impl ExportedEvent {
    /// The backend's handle. It lives as long as this value.
    pub fn raw(&self) -> RawEvent {
        self.raw
    }
}

impl Drop for ExportedEvent {
    fn drop(&mut self) {
        if !self.driver.process.has_forked() {
            let raw = self.raw;
            // SAFETY: this was the event's only owner.
            self.driver.destroy(move |backend| unsafe { backend.destroy_event(raw) });
        }
    }
}

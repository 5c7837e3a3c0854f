//! An event behind all of a device's work, for when the streams that use some memory are not known.
//!
//! A backend can only sleep for that, so the sleep is a closure on a private host stream. That stream has a platform
//! of its own, and so other work waits for its events on the host. A device that waited for one would wait for itself.

use std::sync::Arc;
use std::time::Duration;

use crate::driver::Driver;
use crate::runtime::{Mutex, poll_for};
use crate::{Device, DeviceError, Event, Frontier, HostBackend, Priority, Stream};

/// Far longer than a thread takes to start.
const LONGEST_START: Duration = Duration::from_millis(2);

#[derive(Debug, Default)]
pub(crate) struct Fence(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    stream: Option<Stream>,
    /// The event of a sleep that has not begun, and so will also cover whatever is enqueued now.
    next: Option<Event>,
}

impl Device {
    /// An event that follows all work now on any of this device's streams, other code's included. If an earlier
    /// such event is pending, it also follows what is enqueued until that one has been reached.
    ///
    /// No stream can wait for it. On CUDA it spoils a graph capture that is under way, as any wait for a context does.
    /// If the backend cannot wait for all of its work, the device is lost and the event is never reached.
    #[doc(hidden)]
    pub fn record_all(&self) -> Result<Event, DeviceError> {
        self.check_process()?;
        let shared = &self.0.fence.0;
        let mut state = shared.lock();
        if let Some(next) = &state.next {
            return Ok(next.clone());
        }
        let stream = match &state.stream {
            Some(stream) => stream.clone(),
            None => {
                let backend = Arc::new(HostBackend::of_platform("fence"));
                let stream = Stream::new(&Arc::new(Driver::new(backend, None)), Priority::Default)?;
                state.stream.insert(stream).clone()
            }
        };
        let (device, own) = (Arc::clone(self.driver()), Arc::clone(stream.driver()));
        let sleep = move || {
            let slept =
                device.lost().cloned().map_or_else(|| device.backend().synchronize_all(), Err);
            _ = slept.map_err(|fault| own.observe(device.observe(fault.into_fatal())));
        };
        let begins_now = stream.is_idle();
        let (later, queued) = (Arc::clone(shared), sleep.clone());
        let submitted = stream.run_on_host(&Frontier::default(), move || {
            later.lock().next = None;
            queued();
        });
        if let Ok(event) = submitted {
            state.next = Some(event.clone());
            drop(state);
            if begins_now {
                // Otherwise the sleep could take in the caller's next work, or meet its next capture.
                poll_for(LONGEST_START, || shared.lock().next.is_none().then_some(()));
            }
            return Ok(event);
        }
        // There is no thread to spare, or the device is lost.
        drop(state);
        sleep();
        Ok(stream.record().unwrap_or_else(|_| stream.never()))
    }
}

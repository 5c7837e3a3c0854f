//! Keeps an exported tensor's memory until its consumer's queued work has stopped.
//!
//! Frameworks delete a tensor while their kernels still read it, and may have destroyed their stream by then.

use std::time::Duration;
use std::{mem, thread};

use bufferry::{Device, DeviceError, Error, Export, Stream};

use super::{Access, DLDevice, LEGACY_STREAM, Terms, is_cuda, legacy_stream, uses_legacy_stream};
use crate::per_process::PerProcess;

/// How long to leave a graph capture before asking again whether it is over.
const CAPTURE_PAUSE: Duration = Duration::from_millis(5);

/// Where the consumer's work is.
pub(super) enum Consumer {
    /// It has no stream, so it is done when it calls the deleter.
    Host,
    /// On a stream that this handle keeps alive.
    Stream(Stream),
    /// On CUDA's legacy default stream, which always exists.
    Legacy(Device),
    /// On a stream that was only lent for the exchange, or on any.
    Unknown,
}

impl Consumer {
    pub fn of(device: &Device, location: DLDevice, terms: Terms<'_>) -> Self {
        match terms.stream {
            // A consumer that owns the tensor may use it on any stream, and cannot tell us which: PyTorch's
            // `record_stream` does nothing for foreign memory.
            _ if terms.access == Some(Access::Own) && uses_legacy_stream(device, location) => {
                Self::Unknown
            }
            Some(stream) if terms.owns_stream => Self::Stream(stream.clone()),
            Some(stream) if is_cuda(device) && stream.raw().0 <= LEGACY_STREAM.0 => {
                Self::Legacy(device.clone())
            }
            Some(_) => Self::Unknown,
            None if uses_legacy_stream(device, location) => Self::Legacy(device.clone()),
            None => Self::Host,
        }
    }

    /// Ends `hold` behind the work that is queued now.
    pub fn release(self, mut hold: Export) {
        match self {
            Self::Host => {}
            // During a capture the hold follows the stream once that is over. A wait for the device would spoil it.
            Self::Stream(stream) => match hold.note_use(&stream) {
                Ok(()) | Err(Error::Device(DeviceError::Capturing)) => {}
                Err(_) => hold.note_device_use(),
            },
            Self::Legacy(device) => LegacyHold { device, stream: None, hold }.end(),
            Self::Unknown => hold.note_device_use(),
        }
    }
}

/// A hold that is to follow the legacy stream, which cannot be used while a stream that is ordered with it captures.
struct LegacyHold {
    device: Device,
    /// Kept between tries, since one that met a capture has left the hold waiting for this handle's next point.
    stream: Option<Stream>,
    hold: Export,
}

#[derive(Default)]
struct BehindCapture {
    holds: Vec<LegacyHold>,
    has_thread: bool,
}

static BEHIND_CAPTURE: PerProcess<BehindCapture> = PerProcess::new();

impl LegacyHold {
    fn end(mut self) {
        if self.try_to_follow() {
            return;
        }
        let mut waiting = BEHIND_CAPTURE.lock();
        waiting.holds.push(self);
        // If no thread can be started, the next such hold tries again.
        waiting.has_thread = waiting.has_thread
            || thread::Builder::new()
                .name("bufferry-delete".into())
                .spawn(outlast_captures)
                .is_ok();
    }

    /// Says whether the hold may be dropped.
    fn try_to_follow(&mut self) -> bool {
        let stream = self.stream.take().map_or_else(|| legacy_stream(&self.device), Ok);
        match stream.map_err(Error::from).and_then(|it| self.hold.note_use(self.stream.insert(it)))
        {
            Ok(()) => {}
            Err(Error::Device(DeviceError::Capturing)) => return false,
            Err(_) => self.hold.note_device_use(),
        }
        true
    }
}

fn outlast_captures() {
    loop {
        thread::sleep(CAPTURE_PAUSE);
        let mut holds = mem::take(&mut BEHIND_CAPTURE.lock().holds);
        holds.retain_mut(|hold| !hold.try_to_follow());
        let mut waiting = BEHIND_CAPTURE.lock();
        waiting.holds.append(&mut holds);
        if waiting.holds.is_empty() {
            return waiting.has_thread = false;
        }
    }
}

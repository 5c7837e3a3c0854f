//! Keeps an exported tensor's memory until its consumer's queued work has stopped.
//!
//! Frameworks delete a tensor while their kernels still read it, and may have destroyed their stream by then.

use bufferry::{Device, DeviceError, Error, Export, Stream};

use super::{DLDevice, LEGACY_STREAM, Terms, is_cuda, legacy_stream, uses_legacy_stream};

/// Where the consumer's work is.
pub(super) enum Consumer {
    /// It has no stream, so it is done when it calls the deleter.
    Host,
    /// On a stream that this handle keeps alive.
    Stream(Stream),
    /// On CUDA's legacy default stream, which always exists.
    Legacy(Device),
    /// On a stream that was only lent for the exchange.
    Unknown,
}

impl Consumer {
    pub fn of(device: &Device, location: DLDevice, terms: Terms<'_>) -> Self {
        match terms.stream {
            Some(stream) if terms.owns_stream => Self::Stream(stream.clone()),
            Some(stream) if is_cuda(device) && stream.raw().0 <= LEGACY_STREAM.0 => {
                Self::Legacy(device.clone())
            }
            Some(_) => Self::Unknown,
            None if uses_legacy_stream(device, location) => Self::Legacy(device.clone()),
            None => Self::Host,
        }
    }

    /// Makes `hold` outlast the work that is queued now.
    pub fn note_use(&self, hold: &mut Export) {
        let is_noted = match self {
            Self::Host => true,
            // The hold then follows the stream once its capture is over, which a wait for the device would spoil.
            Self::Stream(stream) => {
                matches!(hold.note_use(stream), Ok(()) | Err(Error::Device(DeviceError::Capturing)))
            }
            Self::Legacy(device) => {
                legacy_stream(device).is_ok_and(|stream| hold.note_use(&stream).is_ok())
            }
            Self::Unknown => false,
        };
        if !is_noted {
            hold.note_device_use();
        }
    }
}

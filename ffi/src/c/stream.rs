//! Streams, the library's and the runtime's.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use bufferry::{Frontier, Priority, RawStream, Stream};

use super::arguments::{deadline, required, unknown};
use super::call::{call, create, free};
use super::error::{BUFFERRY_UNSUPPORTED, Failure};
use super::release::UserData;
use super::{BUFFERRY_FOREVER, BufferryDevice, BufferryError};
use crate::wait;

/// An ordered queue of work on a device.
#[derive(Debug)]
pub struct BufferryStream(pub Stream);

/// How a stream's work ranks against other streams'.
pub type BufferryPriority = i32;
/// Runs when nothing else wants to.
pub const BUFFERRY_PRIORITY_LOWEST: BufferryPriority = -1;
/// The driver's default.
pub const BUFFERRY_PRIORITY_DEFAULT: BufferryPriority = 0;
/// Runs first.
pub const BUFFERRY_PRIORITY_HIGHEST: BufferryPriority = 1;

/// Code that a stream runs on the host.
pub type BufferryHostFunction = Option<unsafe extern "C" fn(user_data: *mut c_void)>;

/// Creates a stream. On CUDA it is not ordered with the null stream.
///
/// Ownership: the caller frees `*stream`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_stream_new(
    device: Option<&BufferryDevice>,
    priority: BufferryPriority,
    stream: Option<&mut *mut BufferryStream>,
) -> Option<Box<BufferryError>> {
    create(stream, "stream", || {
        let priority = match priority {
            BUFFERRY_PRIORITY_LOWEST => Priority::Lowest,
            BUFFERRY_PRIORITY_DEFAULT => Priority::Default,
            BUFFERRY_PRIORITY_HIGHEST => Priority::Highest,
            _ => return Err(unknown("priority", priority, "BufferryPriority")),
        };
        Ok(BufferryStream(required(device, "device")?.device.create_stream(priority)?))
    })
}

/// Wraps a runtime's `CUstream`. The legacy default stream, 0 or 1, is accepted, and the per-thread one is not.
/// On the host, `raw` can only come from `bufferry_stream_raw`.
///
/// Ownership: `raw` stays live while `*stream` does, and any manager, launch or DLPack tensor that was given it.
/// The caller frees `*stream`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_stream_adopt(
    device: Option<&BufferryDevice>,
    raw: u64,
    stream: Option<&mut *mut BufferryStream>,
) -> Option<Box<BufferryError>> {
    create(stream, "stream", || {
        let device = &required(device, "device")?.device;
        if device.info().platform == "host" && raw <= 2 {
            let message =
                format_args!("stream {raw} is one of CUDA's default streams, which {device} lacks");
            return Err(Failure::new(BUFFERRY_UNSUPPORTED, message));
        }
        // SAFETY: the caller keeps the stream live.
        Ok(BufferryStream(unsafe { device.adopt_stream(RawStream(raw)) }?))
    })
}

/// The backend's handle, for launching kernels. On CUDA it is the `CUstream`.
///
/// Ownership: `*raw` lives as long as `stream`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_stream_raw(
    stream: Option<&BufferryStream>,
    raw: Option<&mut u64>,
) -> Option<Box<BufferryError>> {
    call(|| {
        *required(raw, "raw")? = required(stream, "stream")?.0.raw().0;
        Ok(())
    })
}

/// Runs `function` in stream order, on another thread. This is how a host device runs a kernel.
/// On CUDA it must not call the driver or this library, and does not run once the device is lost.
///
/// Ownership: `user_data` lasts until `function` has run. After an error, that has happened or never will.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_stream_run_on_host(
    stream: Option<&BufferryStream>,
    function: BufferryHostFunction,
    user_data: *mut c_void,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (function, user_data) = (required(function, "function")?, UserData(user_data));
        let wanted = Arc::new(Mutex::new(true));
        let still_wanted = Arc::clone(&wanted);
        let code = move || {
            if let Some(_running) = still_wanted.lock().ok().filter(|wanted| **wanted) {
                // SAFETY: the caller asked for this call.
                unsafe { function(user_data.get()) };
            }
        };
        let queued = required(stream, "stream")?.0.run_on_host(&Frontier::default(), code);
        queued.map(drop).map_err(|error| {
            // It may have been enqueued all the same, and the caller is about to free its data.
            *wanted.lock().unwrap_or_else(PoisonError::into_inner) = false;
            error.cause.into()
        })
    })
}

/// Blocks until the work that is now on the stream has stopped.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_stream_wait(
    stream: Option<&BufferryStream>,
) -> Option<Box<BufferryError>> {
    bufferry_stream_wait_timeout(stream, BUFFERRY_FOREVER)
}

/// As `bufferry_stream_wait`, with a timeout.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_stream_wait_timeout(
    stream: Option<&BufferryStream>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| {
        let point = required(stream, "stream")?.0.record().map_err(|error| error.cause)?;
        Ok(wait::reach(point, deadline(timeout_ns))?)
    })
}

/// Frees a stream without waiting. Its work still runs. An adopted stream is not destroyed.
///
/// Ownership: takes `stream`.
/// Threads: exclusive use of `stream`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_stream_free(stream: Option<Box<BufferryStream>>) {
    free(stream);
}

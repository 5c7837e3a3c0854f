//! Streams, the library's and the runtime's.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use bufferry::{
    Address, Device, Event, Frontier, MemoryKind, Priority, RawStream, Stream, StreamId,
    StreamLease, SubmitError,
};

use super::arguments::{deadline, required, unknown};
use super::call::{call, create, free_with};
use super::error::{self, BUFFERRY_UNSUPPORTED, Failure};
use super::release::{Release, UserData};
use super::{BUFFERRY_FOREVER, BufferryDevice, BufferryError, BufferryRelease};
use crate::per_process::PerProcess;
use crate::sync::lock;
use crate::{callbacks, wait};

/// The streams that C has created or borrowed and not freed, with the leases of the borrowed ones. Leak checkers would
/// report a hash table.
static OWNED: PerProcess<Vec<(StreamId, Option<StreamLease>)>> = PerProcess::new();

/// An ordered queue of work on a device.
#[derive(Debug)]
pub struct BufferryStream(pub Stream);

impl BufferryStream {
    /// Whether a clone is sure to keep the stream alive, which that of an adopted one does not.
    pub(super) fn is_owned(&self) -> bool {
        OWNED.lock().iter().any(|(id, _)| *id == self.0.id())
    }

    fn owned(stream: Stream, lease: Option<StreamLease>) -> Self {
        OWNED.lock().push((stream.id(), lease));
        Self(stream)
    }

    fn borrowed(lease: StreamLease) -> Self {
        Self::owned(Stream::clone(&lease), Some(lease))
    }
}

/// How a stream's work ranks against other streams'.
pub type BufferryPriority = i32;
/// Runs when nothing else wants to.
pub const BUFFERRY_PRIORITY_LOWEST: BufferryPriority = -1;
/// The driver's default.
pub const BUFFERRY_PRIORITY_DEFAULT: BufferryPriority = 0;
/// Runs first.
pub const BUFFERRY_PRIORITY_HIGHEST: BufferryPriority = 1;

pub(super) fn to_priority(priority: i64, name: &str) -> error::Result<Priority> {
    match priority.try_into() {
        Ok(BUFFERRY_PRIORITY_LOWEST) => Ok(Priority::Lowest),
        Ok(BUFFERRY_PRIORITY_DEFAULT) => Ok(Priority::Default),
        Ok(BUFFERRY_PRIORITY_HIGHEST) => Ok(Priority::Highest),
        _ => Err(unknown(name, priority, "BufferryPriority")),
    }
}

/// Refuses the numbers that stand for streams on CUDA, but would be wild pointers on the host.
pub(super) fn raw_stream(device: &Device, raw: u64) -> error::Result<RawStream> {
    if device.info().platform == "host" && raw <= 2 {
        let message =
            format_args!("stream {raw} is one of CUDA's default streams, which {device} lacks");
        return Err(Failure::new(BUFFERRY_UNSUPPORTED, message));
    }
    Ok(RawStream(raw))
}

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
        let priority = to_priority(priority.into(), "priority")?;
        Ok(BufferryStream::owned(required(device, "device")?.device.create_stream(priority)?, None))
    })
}

/// Borrows an idle stream that nobody else has, from the device's pool of `max_streams`. At that bound it waits for a
/// stream that was given back to drain, or gives `BUFFERRY_INVALID_STATE` if all are still borrowed.
///
/// Ownership: freeing `*stream` gives it back, so do that after any manager, launch or copy that was given it.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_stream_borrow(
    device: Option<&BufferryDevice>,
    priority: BufferryPriority,
    stream: Option<&mut *mut BufferryStream>,
) -> Option<Box<BufferryError>> {
    create(stream, "stream", || {
        let pool = required(device, "device")?.device.streams();
        Ok(BufferryStream::borrowed(pool.borrow(to_priority(priority.into(), "priority")?)?))
    })
}

/// Like `bufferry_stream_borrow`, but at the bound it succeeds at once, with a null `*stream`.
///
/// Ownership: as there.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_stream_try_borrow(
    device: Option<&BufferryDevice>,
    priority: BufferryPriority,
    stream: Option<&mut *mut BufferryStream>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let stream = required(stream, "stream")?;
        *stream = ptr::null_mut();
        let pool = required(device, "device")?.device.streams();
        if let Some(lease) = pool.try_borrow(to_priority(priority.into(), "priority")?)? {
            *stream = Box::into_raw(Box::new(BufferryStream::borrowed(lease)));
        }
        Ok(())
    })
}

/// Wraps a runtime's `CUstream`. The legacy default stream, 0 or 1, is accepted, and the per-thread one is not.
/// On the host, `raw` can only come from `bufferry_stream_raw`.
///
/// Ownership: `raw` stays live while `*stream` does, and any manager or launch that was given it.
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
        // SAFETY: the caller keeps the stream live.
        Ok(BufferryStream(unsafe { device.adopt_stream(raw_stream(device, raw)?) }?))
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
/// To get it back from a lost device too, use `bufferry_stream_run_on_host_with_release`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_stream_run_on_host(
    stream: Option<&BufferryStream>,
    function: BufferryHostFunction,
    user_data: *mut c_void,
) -> Option<Box<BufferryError>> {
    call(|| {
        let function = required(function, "function")?;
        let stream = &required(stream, "stream")?.0;
        // SAFETY: the header's rules.
        let queued = unsafe { Queued::on(stream, function, user_data) };
        Ok(queued.map(drop).map_err(|error| error.cause)?)
    })
}

/// As `bufferry_stream_run_on_host`, on a stream of `device`. `release` says when `function` has run or never will,
/// as after the device is lost. Its `may_be_in_use` is always false.
///
/// Ownership: `user_data`, which both functions are given, lasts until `release`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_stream_run_on_host_with_release(
    device: Option<&BufferryDevice>,
    stream: Option<&BufferryStream>,
    function: BufferryHostFunction,
    release: BufferryRelease,
    user_data: *mut c_void,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    call(move || {
        let function = required(function, "function")?;
        let (device, stream) = (&required(device, "device")?.device, required(stream, "stream")?);
        // SAFETY: the header's rules.
        let queued = unsafe { Queued::on(&stream.0, function, user_data) };
        let (queued, done) = queued.map_err(|error| error.cause)?;
        let release = move |_| {
            // A driver may carry on with a device that we have given up.
            queued.withdraw();
            drop(release);
        };
        // An empty block comes back as any other does: on the callback thread, after its use or the device's loss.
        // SAFETY: an empty range is memory of any kind.
        unsafe { device.import_memory(MemoryKind::UnpinnedHost, Address(0), 0, release) }?
            .note_use(&done);
        Ok(())
    })
}

/// A host function on a stream. It holds the lock while it runs, and runs only if the value is true.
struct Queued(Arc<Mutex<bool>>);

impl Queued {
    /// # Safety
    /// `function` may be called once with `user_data`, until it is withdrawn or this fails.
    unsafe fn on(
        stream: &Stream,
        function: unsafe extern "C" fn(*mut c_void),
        user_data: *mut c_void,
    ) -> Result<(Self, Event), SubmitError> {
        let (wanted, user_data) = (Arc::new(Mutex::new(true)), UserData(user_data));
        let queued = Self(Arc::clone(&wanted));
        let code = move || {
            if let Some(_running) = wanted.lock().ok().filter(|wanted| **wanted) {
                // SAFETY: the caller's promise.
                unsafe { callbacks::run(function, (user_data.get(),)) };
            }
        };
        // After an error it may have been enqueued all the same, and the caller is about to free its data.
        let done =
            stream.run_on_host(&Frontier::default(), code).inspect_err(|_| queued.withdraw())?;
        Ok((queued, done))
    }

    /// On return the function has run, or never will.
    fn withdraw(&self) {
        *lock(&self.0) = false;
    }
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

/// Frees a stream without waiting. Its work still runs. An adopted stream is not destroyed, and a borrowed one is
/// lent again once that work is done.
///
/// Ownership: takes `stream`.
/// Threads: exclusive use of `stream`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_stream_free(stream: Option<Box<BufferryStream>>) {
    free_with(stream, |stream| {
        let entry = OWNED.lock().extract_if(.., |(id, _)| *id == stream.0.id()).next();
        // Ending a lease calls the driver, so the lock has gone first.
        drop(entry);
    });
}

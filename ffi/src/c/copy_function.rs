//! A runtime's own way to copy between two devices.

use std::ffi::{c_char, c_void};
use std::ptr;

use bufferry::{CopyRange, Device, Event, Fault, FaultKind, Platform, Stream};

use super::arguments::{required, text};
use super::call::call;
use super::error::{Failure, Result};
use super::release::Release;
use super::stats::check_not_forked;
use super::{BufferryDevice, BufferryError, BufferryManager, BufferryRelease, BufferryStream};
use crate::callbacks;

/// Bytes for a `BufferryCopyFunction` to copy.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryCopyRange {
    /// Where they are, in the source's device memory.
    pub from: u64,
    /// Where they go, in the destination's.
    pub to: u64,
    /// How many there are, never none.
    pub size: usize,
}

/// Copies all `count` ranges, and touches no other memory of the library's. It is called once both sides are ready,
/// on a thread that its manager has for this, and may block. The devices and the ranges last for the call.
///
/// It returns null when the bytes are there, or when it has enqueued their copies and set `*stream` to the stream,
/// of either device, that they are on. That handle stays the caller's, and lasts until the function's `release`.
/// An error, which it returns only once its copies have stopped, fails the transfer as one of `BufferryAllocate` would.
pub type BufferryCopyFunction = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        from: *const BufferryDevice,
        to: *const BufferryDevice,
        ranges: *const BufferryCopyRange,
        count: usize,
        stream: *mut *const BufferryStream,
    ) -> Option<Box<BufferryError>>,
>;

/// A point after the work that is now on `stream`. There has to be one, since that work cannot be called back.
fn point_after_copies(stream: &Stream, device: &Device) -> std::result::Result<Event, Fault> {
    let point =
        stream.record().or_else(|error| error.enqueued.map_or_else(|| device.record_all(), Ok));
    // That fails only in a forked child, which has no work.
    point.map_err(|error| Fault::new(FaultKind::Failed, error.to_string()))
}

/// The name that the devices of the platform in the argument `name` have for it.
///
/// # Safety
/// As [`text`].
unsafe fn platform(given: *const c_char, name: &str) -> Result<String> {
    // SAFETY: the caller's promise.
    let given = unsafe { text(given, name) }?;
    given.parse::<Platform>().map_err(Failure::about(name))?;
    Ok(given.trim().to_ascii_lowercase())
}

/// Makes `function` do this manager's copies from a device of the platform `from` to another of `to`. Each is `host` or
/// `cuda`. The newest function for a pair wins, and the source's manager over the destination's. `release` may be
/// null, and its `may_be_in_use` is always false.
///
/// Ownership: `user_data` lasts until `release`, which follows the freeing of the manager and of what was made from
/// it. It runs on whichever thread lets go last.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_register_copy(
    manager: Option<&BufferryManager>,
    from: *const c_char,
    to: *const c_char,
    function: BufferryCopyFunction,
    release: BufferryRelease,
    user_data: *mut c_void,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    call(move || {
        let (manager, function) =
            (&required(manager, "manager")?.0, required(function, "function")?);
        // SAFETY: the header's rules.
        let (from, to) = unsafe { (platform(from, "from")?, platform(to, "to")?) };
        check_not_forked(manager.device())?;
        let copy = move |from: &Device, to: &Device, ranges: &[CopyRange]| {
            let [source, target] = [from, to].map(|device| BufferryDevice::from(device.clone()));
            let ranges = ranges.iter().map(|range| BufferryCopyRange {
                from: range.from.0,
                to: range.to.0,
                size: range.len,
            });
            let (ranges, mut stream) = (Vec::from_iter(ranges), ptr::null());
            let arguments = (
                release.user_data(),
                &raw const source,
                &raw const target,
                ranges.as_ptr(),
                ranges.len(),
                &raw mut stream,
            );
            // SAFETY: the caller asked for these calls, until the release.
            if let Some(error) = unsafe { callbacks::run(function, arguments) } {
                return Err(error.to_fault("the registered copy function"));
            }
            // SAFETY: the function keeps the stream that it names.
            let Some(BufferryStream(stream)) = (unsafe { stream.as_ref() }) else {
                return Ok(None);
            };
            point_after_copies(stream, if from.owns(stream) { from } else { to }).map(Some)
        };
        // SAFETY: the header asks the same of `BufferryCopyFunction`.
        unsafe { manager.register_copy(&from, &to, copy) };
        Ok(())
    })
}

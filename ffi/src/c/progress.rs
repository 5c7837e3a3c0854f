//! Tells C how far a load or a save has got.

use std::ffi::c_void;

use bufferry::Progress;

use super::release::UserData;
use crate::callbacks;

/// Is told how many bytes of tensors have been read or written, and how many there are in all. It runs on the callback
/// thread of the first entry's device, perhaps before the load or the save has returned. A slow one is called
/// less often.
///
/// Its last call has returned before the `done` of a load, or the `durable` of a save, has an outcome. After a call
/// that returns an error it never runs. Either way, `user_data` is then free. A wait that gives up is no outcome:
/// after `BUFFERRY_TIMED_OUT`, `bufferry_event_poll` tells the two apart.
pub type BufferryOnProgress =
    Option<unsafe extern "C" fn(user_data: *mut c_void, bytes: u64, total_bytes: u64)>;

/// # Safety
/// `function` may be called with `user_data` on any thread, until the result is dropped.
pub(super) unsafe fn callback(
    function: BufferryOnProgress,
    user_data: *mut c_void,
) -> Option<impl FnMut(Progress) + Send> {
    let (function, user_data) = (function?, UserData(user_data));
    // SAFETY: the caller's promise.
    Some(move |Progress { bytes, total_bytes, .. }| unsafe {
        callbacks::notify(function, (user_data.get(), bytes, total_bytes));
    })
}

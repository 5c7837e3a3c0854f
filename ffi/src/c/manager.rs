//! Making and ending transfer managers.

use std::ffi::c_char;

use bufferry::{DynamicForm, StreamPolicy, TransferManager, TransferOptions};

use super::arguments::{apply, deadline, required, unknown};
use super::call::{call, create, create_boxed, free_with};
use super::error::{Failure, Result};
use super::feed_names::{free_handle, new_handle};
use super::stream::to_priority;
use super::text::read_path;
use super::versioned::Versioned;
use super::{BufferryDevice, BufferryError, BufferryLayoutRule, BufferryShape, BufferryStream};
use crate::wait;

/// Moves trees of arrays between the host and one device, and keeps track of when each leaf may be used.
#[derive(Debug)]
pub struct BufferryManager(pub TransferManager);

/// How a device holds the valid elements of a dynamic array.
pub type BufferryDynamicForm = i32;
/// Where they would be if every size were at its bound.
pub const BUFFERRY_DYNAMIC_BOUNDED: BufferryDynamicForm = 0;
/// At the front, as a static array of the current sizes.
pub const BUFFERRY_DYNAMIC_COMPACT: BufferryDynamicForm = 1;

/// The settings of a manager. A field that is zero keeps its default, so ask for the least with 1.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryManagerOptions {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The most pinned memory for staging, half for each direction. By default 64 MiB, and at least 8 KiB.
    pub staging_bytes: usize,
    /// The most that one staged copy carries. By default 4 MiB, and at least 1 KiB.
    pub chunk_bytes: usize,
    /// The largest leaf that shares memory and a copy with its neighbours. By default 256 KiB.
    pub small_leaf_bytes: usize,
    /// The most heap memory for borrowed sources whose uploads cannot start yet. By default 64 MiB.
    pub spill_bytes: usize,
    /// The most threads on one large copy. By default one for each core, up to 8.
    pub threads: usize,
    /// The most pooled streams for each direction. By default 4.
    pub pooled_streams: usize,
    /// The most values that each feed holds. By default 8.
    pub feed_capacity: usize,
    /// The stream of uploads. Set all three streams, or none to have them pooled. With the compute stream as all three,
    /// no wait is ever issued between a copy and a kernel.
    pub to_device_stream: *const BufferryStream,
    /// The stream of downloads.
    pub from_device_stream: *const BufferryStream,
    /// The stream of copies between buffers.
    pub device_to_device_stream: *const BufferryStream,
    /// The form of dynamic arrays in the buffers that it allocates.
    pub dynamic_form: BufferryDynamicForm,
    /// Not zero, to measure `BufferryTraffic.nanoseconds`. That wakes a thread for each transfer.
    pub timing: i32,
    /// The most that one transfer of pinned memory has queued on a pooled stream. By default 16 MiB, and at least 4 KiB.
    pub in_flight_bytes: usize,
    /// A staged transfer gets a thread for every this many bytes. By default 1 MiB, and at least 4 KiB.
    pub lane_bytes: usize,
    /// The size of transfer from which the CPU's plain copies bypass its caches. By default 16 MiB.
    pub streaming_bytes: usize,
    /// A `BufferryPriority`, which its pooled streams get. While one of its large transfers runs, those of the device's
    /// managers of a lower rank keep only one piece queued.
    pub priority: i64,
    /// Chooses each array's layout when it allocates for a host value.
    pub device_layout: *const BufferryLayoutRule,
    /// The path of a file to which it adds a trace of its work, for Perfetto. By default `$BUFFERRY_TRACE`, if that is
    /// set. Any managers and processes may share the file. One that cannot be written, or holds other data, is refused.
    pub trace: *const c_char,
}

// SAFETY: it is all integers and pointers, and the two halves make a word.
unsafe impl Versioned for BufferryManagerOptions {}

impl BufferryManagerOptions {
    /// # Safety
    /// Each stream, and the rule, is null or live. The path is null or terminated.
    pub(super) unsafe fn to_options(self) -> Result<TransferOptions> {
        let streams =
            [self.to_device_stream, self.from_device_stream, self.device_to_device_stream];
        // SAFETY: the caller's promise.
        let policy = match streams.map(|stream| Some(unsafe { stream.as_ref() }?.0.clone())) {
            [None, None, None] => StreamPolicy::Pooled,
            [Some(to_device), Some(from_device), Some(device_to_device)] => {
                StreamPolicy::Dedicated { to_device, from_device, device_to_device }
            }
            _ => return Err(Failure::invalid("`options` must set all three streams, or none")),
        };
        let form = match self.dynamic_form {
            BUFFERRY_DYNAMIC_BOUNDED => DynamicForm::Bounded,
            BUFFERRY_DYNAMIC_COMPACT => DynamicForm::Compact,
            form => return Err(unknown("options.dynamic_form", form, "BufferryDynamicForm")),
        };
        let mut options = TransferOptions::default()
            .stream_policy(policy)
            .dynamic_form(form)
            .timing(self.timing != 0)
            .priority(to_priority(self.priority, "options.priority")?);
        if !self.trace.is_null() {
            // SAFETY: the caller's promise.
            options = options.trace(unsafe { read_path(self.trace) }?);
        }
        // SAFETY: the caller's promise.
        let rule = unsafe { self.device_layout.as_ref() };
        Ok(apply(
            rule.into_iter().fold(options, |options, rule| rule.add_to(options)),
            [
                (self.staging_bytes, TransferOptions::staging_bytes),
                (self.chunk_bytes, TransferOptions::chunk_bytes),
                (self.small_leaf_bytes, TransferOptions::small_leaf_bytes),
                (self.spill_bytes, TransferOptions::spill_bytes),
                (self.threads, TransferOptions::threads),
                (self.pooled_streams, TransferOptions::pooled_streams),
                (self.feed_capacity, TransferOptions::feed_capacity),
                (self.in_flight_bytes, TransferOptions::in_flight_bytes),
                (self.lane_bytes, TransferOptions::lane_bytes),
                (self.streaming_bytes, TransferOptions::streaming_bytes),
            ],
        ))
    }
}

/// A manager for `device`. `options` may be null. It allocates nothing and starts no thread until it is used.
///
/// Ownership: the caller frees `*manager`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_manager_new(
    device: Option<&BufferryDevice>,
    options: *const BufferryManagerOptions,
    manager: Option<&mut *mut BufferryManager>,
) -> Option<Box<BufferryError>> {
    create_boxed(manager, "manager", || {
        // SAFETY: the header's rules.
        let options = unsafe { Versioned::read_or_default(options, "options")?.to_options() }?;
        let device = required(device, "device")?.device.clone();
        Ok(new_handle(TransferManager::with_options(device, options)?, None))
    })
}

/// A second handle on the same manager, whose blocking calls give `BUFFERRY_TIMED_OUT` once `timeout_ns` have passed
/// from now. So do the launches, scopes, producers and prepared transfers that are made from it, and feeds attached
/// through it. That replaces any deadline of `manager`, which a negative timeout keeps. A call with a timeout of its
/// own ends at the earlier of the two, and calls that never block take no notice.
///
/// A call that times out has cancelled its transfer, as `bufferry_event_cancel` does, and is done with the host
/// memory that it borrowed.
///
/// Ownership: the caller frees `*limited`, and still `manager`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_manager_with_deadline(
    manager: Option<&BufferryManager>,
    timeout_ns: i64,
    limited: Option<&mut *mut BufferryManager>,
) -> Option<Box<BufferryError>> {
    create_boxed(limited, "limited", || {
        let manager = required(manager, "manager")?;
        let limited = deadline(timeout_ns).map(|at| manager.0.with_deadline(at));
        Ok(new_handle(limited.unwrap_or_else(|| manager.0.clone()), Some(manager)))
    })
}

/// The shape that `bufferry_to_device` gives a literal: the same dimension orders, with 1, 2 and 4 bit elements
/// packed, unless the manager's `device_layout` chooses otherwise.
///
/// Ownership: the caller frees `*device_shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_manager_device_shape(
    manager: Option<&BufferryManager>,
    host_shape: Option<&BufferryShape>,
    device_shape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(device_shape, "device_shape", || {
        let manager = &required(manager, "manager")?.0;
        Ok(BufferryShape(manager.device_shape(&required(host_shape, "host_shape")?.0)?))
    })
}

/// Frees idle staging and pooled memory. `freed`, which may be null, gets the bytes. On CUDA this may wait for
/// the device.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_manager_trim(
    manager: Option<&BufferryManager>,
    freed: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    call(|| {
        *freed.unwrap_or(&mut 0) = required(manager, "manager")?.0.trim();
        Ok(())
    })
}

/// Refuses new work, closes the feeds, fails parked work, and waits for the rest. After a timeout it may be
/// called again.
///
/// Ownership: borrows; the manager must still be freed.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_manager_shutdown(
    manager: Option<&BufferryManager>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| {
        let manager = required(manager, "manager")?;
        let earlier = deadline(timeout_ns).into_iter().chain(manager.0.deadline()).min();
        Ok(manager.0.shutdown(earlier.unwrap_or_else(wait::never))?)
    })
}

/// Frees a manager without waiting. Its work goes on, and its buffers stay valid.
///
/// Ownership: takes `manager`.
/// Threads: exclusive use of `manager`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_manager_free(manager: Option<Box<BufferryManager>>) {
    free_with(manager, free_handle);
}

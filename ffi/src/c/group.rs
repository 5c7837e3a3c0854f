//! Arrays that are spread over several devices.

use std::ffi::c_void;
use std::ptr;

use bufferry::{BufferView, BufferViewMut, DeviceGroup, Sharding};

use super::arguments::{array, deadline, null, required, results, unknown};
use super::call::{call, create, create_boxed, free_with};
use super::error::{Failure, Result};
use super::feed_names::{free_handle, new_handle};
use super::part::Part;
use super::release::Release;
use super::transfer::source;
use super::versioned::Versioned;
use super::{
    BufferryBuffer, BufferryDevice, BufferryError, BufferryEvent, BufferryLiteral, BufferryManager,
    BufferryManagerOptions, BufferryOwnedLiteral, BufferryPart, BufferryRelease,
};

/// Several devices that hold shards of the same arrays. Each has a manager, and those share their threads.
#[derive(Debug)]
pub struct BufferryGroup {
    pub(super) group: DeviceGroup,
    /// They keep the managers' feeds attached.
    #[expect(clippy::vec_box, reason = "handles are counted by their addresses")]
    handles: Vec<Box<BufferryManager>>,
}

impl BufferryGroup {
    fn new(group: DeviceGroup, sibling: Option<&Self>) -> Self {
        let handles = group.managers().iter().enumerate().map(|(position, manager)| {
            new_handle(manager.clone(), sibling.map(|sibling| &*sibling.handles[position]))
        });
        Self { handles: handles.collect(), group }
    }
}

/// The axis along which an array is split among a group's devices, or `BUFFERRY_REPLICATED`.
pub type BufferrySharding = i64;
/// Each device has all of the value, which may be a tuple.
pub const BUFFERRY_REPLICATED: BufferrySharding = -1;

fn to_sharding(sharding: BufferrySharding) -> Result<Sharding> {
    match usize::try_from(sharding) {
        Ok(axis) => Ok(Sharding::Split(axis)),
        Err(_) if sharding == BUFFERRY_REPLICATED => Ok(Sharding::Replicated),
        Err(_) => Err(unknown("sharding", sharding, "BufferrySharding")),
    }
}

/// A buffer and a part of it, such as what one device holds of an array. A call on a group takes one for each of its
/// devices, in their order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryBufferView {
    /// The buffer.
    pub buffer: *mut BufferryBuffer,
    /// Its part, or null for all of it.
    pub part: *const BufferryPart,
}

/// What `view` makes of each shard in the argument `name`.
///
/// # Safety
/// There are `count` shards, which follow the header's rules and last for `'a`.
pub(super) unsafe fn views<'a, V>(
    shards: *const BufferryBufferView,
    count: usize,
    name: &str,
    view: impl Fn(&'a BufferryBuffer, Part<'a>) -> Result<V>,
) -> Result<Vec<V>> {
    // SAFETY: the caller's promise.
    unsafe {
        let views = array(shards, count, name)?.iter().enumerate().map(|(position, shard)| {
            let missing = || null(format_args!("{name}[{position}].buffer"));
            let part = Part::new(shard.part, &format!("{name}[{position}].part"))?;
            view(shard.buffer.as_ref().ok_or_else(missing)?, part)
        });
        views.collect()
    }
}

pub(super) fn to_read<'a>(buffer: &'a BufferryBuffer, part: Part<'_>) -> Result<BufferView<'a>> {
    part.of(Some(buffer))
}

/// The shards in the argument `name`, as a destination.
///
/// # Safety
/// As [`views`], and the call has exclusive use of each part for `'a`.
pub(super) unsafe fn views_to_write<'a>(
    shards: *const BufferryBufferView,
    count: usize,
    name: &str,
) -> Result<Vec<BufferViewMut<'a>>> {
    // SAFETY: the caller's promise. Shards that overlap are refused before any is used.
    let to = unsafe {
        views(shards, count, name, |buffer, part| part.of_mut(BufferViewMut::shared(&buffer.0)))
    }?;
    let views = Vec::from_iter(to.iter().map(BufferViewMut::as_view));
    if let Some([earlier, later]) = BufferView::find_overlap(&views) {
        return Err(Failure::invalid(format_args!(
            "`{name}[{earlier}]` and `{name}[{later}]` overlap, which a destination's may not"
        )));
    }
    drop(views);
    Ok(to)
}

/// A group of `count` devices, at least one, whose managers each have these `options`, which may be null. A device
/// may be named more than once.
///
/// Ownership: the caller frees `*group`, and still each device.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_group_new(
    devices: *const *mut BufferryDevice,
    count: usize,
    options: *const BufferryManagerOptions,
    group: Option<&mut *mut BufferryGroup>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    create(group, "group", || unsafe {
        let options = Versioned::read_or_default(options, "options")?.to_options()?;
        let devices = array(devices, count, "devices")?.iter().enumerate().map(|(position, it)| {
            let device = it.as_ref().map(|handle| handle.device.clone());
            device.ok_or_else(|| null(format_args!("devices[{position}]")))
        });
        let devices = devices.collect::<Result<Vec<_>>>()?;
        Ok(BufferryGroup::new(DeviceGroup::with_options(devices, options)?, None))
    })
}

/// A second handle on the same group, with a deadline as `bufferry_manager_with_deadline` sets one.
///
/// Ownership: the caller frees `*limited`, and still `group`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_group_with_deadline(
    group: Option<&BufferryGroup>,
    timeout_ns: i64,
    limited: Option<&mut *mut BufferryGroup>,
) -> Option<Box<BufferryError>> {
    create(limited, "limited", || {
        let first = required(group, "group")?;
        let limited = deadline(timeout_ns).map(|at| first.group.with_deadline(at));
        Ok(BufferryGroup::new(limited.unwrap_or_else(|| first.group.clone()), group))
    })
}

/// A handle on the manager of the device at `position`, for all other work on its buffers, and to shut it down.
///
/// Ownership: the caller frees `*manager`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_group_manager(
    group: Option<&BufferryGroup>,
    position: usize,
    manager: Option<&mut *mut BufferryManager>,
) -> Option<Box<BufferryError>> {
    create_boxed(manager, "manager", || {
        let handle = required(group, "group")?.handles.get(position);
        let handle = handle.ok_or_else(|| unknown("position", position, "device of the group"))?;
        Ok(new_handle(handle.0.clone(), Some(handle)))
    })
}

/// Frees a group without waiting. Its work goes on, and its buffers and managers stay valid.
///
/// Ownership: takes `group`.
/// Threads: exclusive use of `group`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_group_free(group: Option<Box<BufferryGroup>>) {
    free_with(group, |group| group.handles.into_iter().for_each(free_handle));
}

/// Allocates a buffer on each of the group's `count` devices, and starts to fill it with its shard. Where an axis does
/// not divide evenly, the first shards are one longer. `release` is as in `bufferry_to_device`.
///
/// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees each shard's `buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_to_devices(
    group: Option<&BufferryGroup>,
    literal: *const BufferryLiteral,
    sharding: BufferrySharding,
    release: BufferryRelease,
    user_data: *mut c_void,
    shards: *mut BufferryBufferView,
    count: usize,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    call(move || {
        let blank = BufferryBufferView { buffer: ptr::null_mut(), part: ptr::null() };
        // SAFETY: the header's rules.
        let (shards, source) =
            unsafe { (results(shards, count, "shards", blank)?, source(literal, release)?) };
        let group = &required(group, "group")?.group;
        if count != group.managers().len() {
            return Err(Failure::invalid(format_args!(
                "the group has {} devices, but `count` is {count}",
                group.managers().len()
            )));
        }
        for (shard, buffer) in
            shards.iter_mut().zip(group.to_devices(source, to_sharding(sharding)?)?)
        {
            shard.buffer = Box::into_raw(Box::new(BufferryBuffer(buffer)));
        }
        Ok(())
    })
}

/// Starts to overwrite `count` shards, whose lengths along the axis add up to the literal's. With a null `release` it
/// also waits for earlier work on them. `done` is null, or has room for an event for each shard.
///
/// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees each event.
/// Threads: exclusive use of each shard's `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_to_devices_into(
    group: Option<&BufferryGroup>,
    literal: *const BufferryLiteral,
    sharding: BufferrySharding,
    release: BufferryRelease,
    user_data: *mut c_void,
    shards: *const BufferryBufferView,
    count: usize,
    done: *mut *mut BufferryEvent,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    call(move || {
        // SAFETY: the header's rules.
        let (done, source, to) = unsafe {
            let done =
                results(done, if done.is_null() { 0 } else { count }, "done", ptr::null_mut())?;
            (done, source(literal, release)?, views_to_write(shards, count, "shards")?)
        };
        let group = &required(group, "group")?.group;
        for (done, transfer) in
            done.iter_mut().zip(group.to_devices_into(source, to_sharding(sharding)?, to)?)
        {
            *done = Box::into_raw(Box::new(transfer.into()));
        }
        Ok(())
    })
}

/// Waits for `count` shards, and returns the value that they make up in new host memory. Of replicas it reads only
/// the first.
///
/// Ownership: the caller frees `*owned`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_from_devices(
    group: Option<&BufferryGroup>,
    shards: *const BufferryBufferView,
    count: usize,
    sharding: BufferrySharding,
    owned: Option<&mut *mut BufferryOwnedLiteral>,
) -> Option<Box<BufferryError>> {
    create(owned, "owned", || {
        // SAFETY: the header's rules.
        let from = unsafe { views(shards, count, "shards", to_read) }?;
        Ok(required(group, "group")?.group.from_devices(from, to_sharding(sharding)?)?.into())
    })
}

/// As `bufferry_from_devices`, in the literal's own layout. If one shard fails, the others are cancelled, and some of
/// the literal may have been written.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_from_devices_into(
    group: Option<&BufferryGroup>,
    shards: *const BufferryBufferView,
    count: usize,
    sharding: BufferrySharding,
    literal: *const BufferryLiteral,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        let (from, mut to) = unsafe {
            (views(shards, count, "shards", to_read)?, BufferryLiteral::destination(literal)?)
        };
        let group = &required(group, "group")?.group;
        Ok(group.from_devices_into(from, to_sharding(sharding)?, &mut to)?)
    })
}

//! Memory that comes from, or is lent to, code that knows nothing of events.

use std::ffi::c_void;
use std::sync::Arc;

use bufferry::{Address, Block, Device, Error, Event, Export, LiteralError, ShapedBuffer};

use super::arguments::{array, deadline, null, required};
use super::call::{call, create, free};
use super::error::Result;
use super::launch::write_addresses;
use super::loans;
use super::part::view;
use super::release::{Release, range};
use super::stats::check_not_forked;
use super::{
    BufferryBuffer, BufferryDevice, BufferryError, BufferryEvent, BufferryManager, BufferryPart,
    BufferryRelease, BufferryShape, BufferryStream,
};

/// Keeps a range of the caller's host memory pinned.
#[derive(Debug)]
pub struct BufferryPin(pub Block);

/// A hold on a buffer's memory. While it lasts the memory stays alive, writes to it park, and donation is refused.
#[derive(Debug)]
pub struct BufferryExport(pub Export);

/// # Safety
/// The arguments follow the rules of [`bufferry_import`].
unsafe fn import(
    manager: Option<&BufferryManager>,
    shape: Option<&BufferryShape>,
    addresses: *const u64,
    count: usize,
    ready: impl FnOnce(&Device) -> Result<Option<Event>>,
    release: Release,
) -> Result<BufferryBuffer> {
    let (manager, shape) = (&required(manager, "manager")?.0, &required(shape, "shape")?.0);
    if count != shape.leaf_count() {
        return Err(LiteralError::LeafCount { shape: shape.clone(), given: count }.into());
    }
    // SAFETY: the caller's promise.
    let addresses = unsafe { array(addresses, count, "addresses") }?;
    let ready = ready(manager.device())?;
    let leaves = shape.leaves().iter().zip(addresses).enumerate();
    let leaves = leaves.filter_map(|(position, (leaf, &address))| {
        Some((position, address, ShapedBuffer::memory_for(leaf)?))
    });
    let release = release.of(leaves.clone().map(|(_, address, (len, _))| (address, len)));
    let (release, mut blocks) = (Arc::new(release), Vec::new());
    for (position, address, (len, kind)) in leaves {
        if address == 0 {
            return Err(null(format_args!("addresses[{position}]")));
        }
        // SAFETY: the caller lends the memory to this buffer alone, until the release.
        blocks.push(unsafe {
            manager.device().import_memory(kind, Address(address), len, release.share())
        }?);
    }
    Ok(BufferryBuffer(manager.import(shape, blocks, ready.as_ref())?))
}

/// A buffer over the caller's memory, which holds a value of exactly this shape: now, or if `ready` is not null,
/// once the work now on that stream is done. `addresses` has one entry for each of the `count` leaves, in the kind of
/// memory that its layout names. That of a leaf with no bytes is ignored.
///
/// The buffer has the memory to itself. Until `release`, nothing else may read or write it, unless the caller orders
/// that with all of the buffer's work. So no two leaves or imports may overlap. Only a frozen buffer may share its
/// memory, and only with readers.
///
/// Ownership: the memory is the library's until `release`, which follows the last handle on it and all work. With a
/// null `release`, `bufferry_reclaim` waits for that point. The caller frees `*buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_import(
    manager: Option<&BufferryManager>,
    shape: Option<&BufferryShape>,
    addresses: *const u64,
    count: usize,
    ready: Option<&BufferryStream>,
    release: BufferryRelease,
    user_data: *mut c_void,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    create(buffer, "buffer", move || {
        let point =
            |_: &Device| Ok(ready.map(|it| it.0.record()).transpose().map_err(|it| it.cause)?);
        // SAFETY: the header's rules.
        unsafe { import(manager, shape, addresses, count, point, release) }
    })
}

/// As `bufferry_import`, for memory that holds its value once the work of `ready` has stopped. That gives the order,
/// not the outcome. The call blocks and refuses as `bufferry_event_hold_back` does.
///
/// Ownership: as there. The caller frees `*buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_import_after(
    manager: Option<&BufferryManager>,
    shape: Option<&BufferryShape>,
    addresses: *const u64,
    count: usize,
    ready: Option<&BufferryEvent>,
    release: BufferryRelease,
    user_data: *mut c_void,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    create(buffer, "buffer", move || {
        let point = |device: &Device| Ok(Some(required(ready, "ready")?.0.to_event(device)?));
        // SAFETY: the header's rules.
        unsafe { import(manager, shape, addresses, count, point, release) }
    })
}

/// Pins writable host memory where it is, so that transfers with a release callback need no staging for it.
///
/// The memory stays the caller's to use, except while a transfer has it. If it is also given to `bufferry_import`,
/// that buffer has it to itself. Each of several devices may pin the very same range.
///
/// Ownership: the memory stays allocated until `release`, which follows the freeing of `*pin` and the last copy.
/// With a null `release`, `bufferry_reclaim` waits for that point.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_pin(
    device: Option<&BufferryDevice>,
    data: *mut c_void,
    size: usize,
    release: BufferryRelease,
    user_data: *mut c_void,
    pin: Option<&mut *mut BufferryPin>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    create(pin, "pin", move || {
        let device = &required(device, "device")?.device;
        let release = release.of([(data.addr() as u64, size)]);
        // SAFETY: the caller lends the memory until the release, and the block never becomes a buffer.
        Ok(BufferryPin(unsafe { device.pin(data.cast(), size, release.into_callback()) }?))
    })
}

/// As `bufferry_pin`, for memory that is only uploaded from, such as a read-only mapping of a file. A download into it
/// is staged.
///
/// Ownership: the memory stays allocated until `release`, or `bufferry_reclaim`. The caller frees `*pin`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_pin_read_only(
    device: Option<&BufferryDevice>,
    data: *const c_void,
    size: usize,
    release: BufferryRelease,
    user_data: *mut c_void,
    pin: Option<&mut *mut BufferryPin>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = unsafe { Release::new(release, user_data) };
    create(pin, "pin", move || {
        let device = &required(device, "device")?.device;
        let release = release.of([(data.addr() as u64, size)]).into_callback();
        // SAFETY: the caller lends the memory until the release, and the block never becomes a buffer.
        Ok(BufferryPin(unsafe { device.pin_read_only(data.cast(), size, release) }?))
    })
}

/// Unpins the memory in the background, once no copy uses it.
///
/// Ownership: takes `pin`.
/// Threads: exclusive use of `pin`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_pin_free(pin: Option<Box<BufferryPin>>) {
    free(pin);
}

/// Blocks until none of the `size` bytes at `address` are held through `bufferry_import` or a pin, on `device` or any
/// other. Free their handles first. On success the memory is the caller's again, and after `BUFFERRY_DEVICE_LOST` it
/// must be leaked. A callback cannot wait for this, and gets `BUFFERRY_WOULD_DEADLOCK`.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_reclaim(
    device: Option<&BufferryDevice>,
    address: u64,
    size: usize,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (device, range) = (&required(device, "device")?.device, range((address, size)));
        check_not_forked(device)?;
        // The memory comes back on the callback thread.
        let may_wait = !device.is_in_callback();
        match loans::wait_for(&range, deadline(if may_wait { timeout_ns } else { 0 })) {
            Err(Error::TimedOut) if !may_wait => Err(Error::WouldDeadlock.into()),
            outcome => Ok(outcome?),
        }
    })
}

/// Lends where each of a part's `count` leaves starts, to be read. It does not wait: the data is there when the
/// part's `bufferry_buffer_event` says so. A region must be one run of bytes.
///
/// Ownership: the addresses are valid until the caller frees `*hold`, even if `buffer` goes first.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_export(
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    addresses: *mut u64,
    count: usize,
    hold: Option<&mut *mut BufferryExport>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    create(hold, "hold", || unsafe {
        let export = view(buffer, part)?.export()?;
        write_addresses(export.shape(), export.addresses(), addresses, count)?;
        Ok(BufferryExport(export))
    })
}

/// Makes the hold outlast the work that is now on `stream`, so that it can be freed without waiting for that.
///
/// Ownership: borrows.
/// Threads: exclusive use of `hold`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_export_note_use(
    hold: Option<&mut BufferryExport>,
    stream: Option<&BufferryStream>,
) -> Option<Box<BufferryError>> {
    call(|| Ok(required(hold, "hold")?.0.note_use(&required(stream, "stream")?.0)?))
}

/// As `bufferry_export_note_use` for all work that is now on the device, for when the reader's stream may be gone. A
/// background thread waits for that work, which on CUDA spoils a graph capture that is under way.
///
/// Ownership: borrows.
/// Threads: exclusive use of `hold`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_export_note_device_use(
    hold: Option<&mut BufferryExport>,
) -> Option<Box<BufferryError>> {
    call(|| required(hold, "hold").map(|hold| hold.0.note_device_use()))
}

/// Says that the outside reads are over, but for those that were noted.
///
/// Ownership: takes `hold`.
/// Threads: exclusive use of `hold`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_export_free(hold: Option<Box<BufferryExport>>) {
    free(hold);
}

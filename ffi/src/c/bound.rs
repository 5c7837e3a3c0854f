//! Prepared transfers with fixed memory on both sides, whose copies a graph can capture.

use std::ffi::c_void;

use bufferry::{BoundDownload, BoundUpload, Device};

use super::arguments::{deadline, required};
use super::call::{call, create, free};
use super::launch::add_in_place;
use super::part::{view, view_mut};
use super::prepared::leaf_memory;
use super::stream::raw_stream;
use super::{BufferryBuffer, BufferryError, BufferryLaunch, BufferryPart, BufferryPrepared};

/// An upload from pinned staging of its own to fixed device memory, which a CUDA graph can capture. Enqueue it once, in
/// the capture. For each replay, fill it, name it with `bufferry_launch_replay_upload`, launch the graph and commit.
#[derive(Debug)]
pub struct BufferryBoundUpload {
    bound: BoundUpload,
    device: Device,
}

/// A download from fixed device memory to pinned staging of its own, which is used as a `BufferryBoundUpload` is. Each
/// replay replaces the staging's value, so read it before the next.
#[derive(Debug)]
pub struct BufferryBoundDownload {
    bound: BoundDownload,
    device: Device,
}

/// Binds an upload to a part of the prepared shape. It takes pinned memory for all of that, and enqueues nothing. Its
/// blocking calls have the deadline of `prepared`. A leaf in host memory is refused, and so is a region of more than
/// 65,536 runs.
///
/// Ownership: the caller frees `*upload`, which keeps the part's memory alive.
/// Threads: exclusive use of `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_bind_upload(
    prepared: Option<&BufferryPrepared>,
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
    upload: Option<&mut *mut BufferryBoundUpload>,
) -> Option<Box<BufferryError>> {
    create(upload, "upload", || {
        // SAFETY: the header's rules.
        let to = unsafe { view_mut(buffer, part) }?;
        let device = to.as_view().device().clone();
        Ok(BufferryBoundUpload {
            bound: required(prepared, "prepared")?.0.bind_upload(to)?,
            device,
        })
    })
}

/// As `bufferry_bind_upload`, for a download. Nothing need have written the part yet.
///
/// Ownership: the caller frees `*download`, which keeps the part's memory alive.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_bind_download(
    prepared: Option<&BufferryPrepared>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    download: Option<&mut *mut BufferryBoundDownload>,
) -> Option<Box<BufferryError>> {
    create(download, "download", || {
        // SAFETY: the header's rules.
        let from = unsafe { view(buffer, part) }?;
        let device = from.device().clone();
        Ok(BufferryBoundDownload {
            bound: required(prepared, "prepared")?.0.bind_download(from)?,
            device,
        })
    })
}

/// Puts the upload's copies on `raw`, which may be capturing a graph, and nothing else: no event, wait, allocation or
/// query. On CUDA that is a `CUstream` of the device, which need not be adopted. On the host it can only come from
/// `bufferry_stream_raw`. After an error some copies may be there, so give up the capture, or fail the launch.
///
/// Each time that the copies run, at once or in a replay, they must be part of the work of a launch that has named the
/// binding: they are put on its stream after that, and before it ends.
///
/// Ownership: borrows. `upload` must outlast each launch of a graph that has its copies, but not that launch's work.
/// Threads: any, but no other thread adds work to `raw` meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_bound_upload_enqueue(
    upload: Option<&BufferryBoundUpload>,
    raw: u64,
) -> Option<Box<BufferryError>> {
    call(|| {
        let BufferryBoundUpload { bound, device } = required(upload, "upload")?;
        // SAFETY: the caller vouches for the stream and for the launches.
        Ok(unsafe { bound.enqueue(raw_stream(device, raw)?) }?)
    })
}

/// As `bufferry_bound_upload_enqueue`.
///
/// Ownership: as there.
/// Threads: as there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_bound_download_enqueue(
    download: Option<&BufferryBoundDownload>,
    raw: u64,
) -> Option<Box<BufferryError>> {
    call(|| {
        let BufferryBoundDownload { bound, device } = required(download, "download")?;
        // SAFETY: the caller vouches for the stream and for the launches.
        Ok(unsafe { bound.enqueue(raw_stream(device, raw)?) }?)
    })
}

/// Waits for the replays that still read the staging, and writes it from one pointer for each leaf, changing layouts
/// and types as planned. Later replays all upload this value, until the next fill.
///
/// Ownership: borrows.
/// Threads: exclusive use of `upload`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_bound_upload_fill(
    upload: Option<&mut BufferryBoundUpload>,
    leaves: *const *const c_void,
) -> Option<Box<BufferryError>> {
    call(|| {
        let bound = &mut required(upload, "upload")?.bound;
        let prepared = bound.prepared().clone();
        // SAFETY: the header's rules.
        let leaves = unsafe { leaf_memory(&prepared, leaves.cast())?.map(|leaf| &*leaf) };
        Ok(bound.fill(leaves)?)
    })
}

/// Waits for the latest replay, and writes its value to one pointer for each leaf, changing layouts and types as
/// planned.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_bound_download_read(
    download: Option<&BufferryBoundDownload>,
    leaves: *const *mut c_void,
) -> Option<Box<BufferryError>> {
    call(|| {
        let bound = &required(download, "download")?.bound;
        // SAFETY: the header's rules.
        let leaves = unsafe { leaf_memory(bound.prepared(), leaves)?.map(|leaf| &mut *leaf) };
        Ok(bound.read(leaves)?)
    })
}

/// Blocks until every replay so far has stopped, whatever its outcome. It is refused, as a fill is, while a launch that
/// named the binding has not ended.
///
/// Ownership: borrows.
/// Threads: exclusive use of `upload`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_bound_upload_wait(
    upload: Option<&mut BufferryBoundUpload>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| Ok(required(upload, "upload")?.bound.wait(deadline(timeout_ns))?))
}

/// Blocks until the latest replay has an outcome, and returns it. It is refused, as a read is, before the first replay
/// and while a launch that named the binding has not ended.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_bound_download_wait(
    download: Option<&BufferryBoundDownload>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| Ok(required(download, "download")?.bound.wait(deadline(timeout_ns))?))
}

/// Makes a fill give up once `timeout_ns` have passed from now, or never if that is negative. Until this is called,
/// it has the deadline of its plan.
///
/// Ownership: borrows.
/// Threads: exclusive use of `upload`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_bound_upload_set_deadline(
    upload: Option<&mut BufferryBoundUpload>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| required(upload, "upload").map(|it| it.bound.set_deadline(deadline(timeout_ns))))
}

/// Makes a read give up once `timeout_ns` have passed from now, or never if that is negative. Until this is called,
/// it has the deadline of its plan.
///
/// Ownership: borrows.
/// Threads: exclusive use of `download`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_bound_download_set_deadline(
    download: Option<&mut BufferryBoundDownload>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| required(download, "download").map(|it| it.bound.set_deadline(deadline(timeout_ns))))
}

/// Says that the launch's work includes a bound upload that has been filled, in a graph or enqueued directly. The part
/// is the one that was bound. It is overwritten as by `bufferry_launch_overwrite`, unless other operands of the launch
/// already write all of it. `operand`, which may be null, gets its number.
///
/// Ownership: borrows; `buffer` stays the caller's.
/// Threads: exclusive use of `launch` and `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_replay_upload(
    launch: Option<&mut BufferryLaunch>,
    upload: Option<&BufferryBoundUpload>,
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
    operand: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    add_in_place(launch, operand, |launch| {
        // SAFETY: the header's rules.
        let to = unsafe { view_mut(buffer, part) }?;
        Ok(launch.replay_upload(&required(upload, "upload")?.bound, to)?)
    })
}

/// Says that the launch's work includes a bound download, whose outcome is then the launch's. The part is the one that
/// was bound, and is read as by `bufferry_launch_read`. To download what the launch itself writes, name the write
/// first. `operand`, which may be null, gets its number.
///
/// Ownership: borrows; `buffer` stays the caller's.
/// Threads: exclusive use of `launch` and `download`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_replay_download(
    launch: Option<&mut BufferryLaunch>,
    download: Option<&mut BufferryBoundDownload>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    operand: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    add_in_place(launch, operand, |launch| {
        // SAFETY: the header's rules.
        let from = unsafe { view(buffer, part) }?;
        Ok(launch.replay_download(&mut required(download, "download")?.bound, from)?)
    })
}

/// Frees a binding without waiting. Its memory is not reused before the launches that named it have stopped.
///
/// Ownership: takes `upload`.
/// Threads: exclusive use of `upload`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_bound_upload_free(upload: Option<Box<BufferryBoundUpload>>) {
    free(upload);
}

/// As `bufferry_bound_upload_free`.
///
/// Ownership: takes `download`.
/// Threads: exclusive use of `download`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_bound_download_free(download: Option<Box<BufferryBoundDownload>>) {
    free(download);
}

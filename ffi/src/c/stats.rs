//! What a manager has moved, and what it and its device hold.

use std::ffi::c_char;
use std::fmt::Write;

use bufferry::{Device, DeviceError, Operation, Route, StreamPoolStats, TransferStats};

use super::arguments::{required, unknown, write_text};
use super::call::call;
use super::device::memory_kind;
use super::error::{Failure, Result};
use super::versioned::Versioned;
use super::{BufferryDevice, BufferryError, BufferryManager, BufferryMemoryKind};

/// What a transfer does.
pub type BufferryOperation = i32;
/// A literal goes to a buffer.
pub const BUFFERRY_OPERATION_TO_DEVICE: BufferryOperation = 0;
/// A buffer goes to a literal.
pub const BUFFERRY_OPERATION_FROM_DEVICE: BufferryOperation = 1;
/// A buffer goes to a buffer.
pub const BUFFERRY_OPERATION_DEVICE_TO_DEVICE: BufferryOperation = 2;

/// How bytes travel.
pub type BufferryRoute = i32;
/// Every route together.
pub const BUFFERRY_ROUTE_ALL: BufferryRoute = 0;
/// The CPU reaches both sides, and copies with no stream.
pub const BUFFERRY_ROUTE_IN_PLACE: BufferryRoute = 1;
/// One DMA between pinned memory and the device.
pub const BUFFERRY_ROUTE_DIRECT: BufferryRoute = 2;
/// Small leaves share a staging slot and a copy.
pub const BUFFERRY_ROUTE_PACKED: BufferryRoute = 3;
/// A large leaf passes through staging in chunks.
pub const BUFFERRY_ROUTE_CHUNKED: BufferryRoute = 4;
/// A copy within one device's memory.
pub const BUFFERRY_ROUTE_ON_DEVICE: BufferryRoute = 5;
/// A copy straight between two devices.
pub const BUFFERRY_ROUTE_PEER: BufferryRoute = 6;
/// From one buffer to another through host memory.
pub const BUFFERRY_ROUTE_RELAYED: BufferryRoute = 7;
/// By the device's kernel, which changes the layout, gathers, scatters or casts.
pub const BUFFERRY_ROUTE_KERNEL: BufferryRoute = 8;
/// By a function from `bufferry_register_copy`.
pub const BUFFERRY_ROUTE_REGISTERED: BufferryRoute = 9;

/// What has gone by one route.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryTraffic {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// Bytes in the device's form.
    pub bytes: u64,
    /// Operations on a stream, or passes of the CPU.
    pub copies: u64,
    /// From each transfer's call to its end. Zero unless the manager's `timing` is on.
    pub nanoseconds: u64,
}

/// The state of a manager.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryStats {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// Launches begun.
    pub launches: u64,
    /// Waits between streams that were handed to the device.
    pub waits_issued: u64,
    /// Waits that were not needed.
    pub waits_skipped: u64,
    /// Staging chunks in ordinary memory, because the driver refused to pin.
    pub unpinned_chunks: u64,
    /// Transfers that still need the host.
    pub running: usize,
    /// Those of them that wait for other work, holding no stream and no staging.
    pub parked: usize,
    /// Heap bytes that hold the borrowed sources of parked uploads.
    pub spilled_bytes: usize,
    /// Staging memory held.
    pub staging_bytes: usize,
    /// The sum of each direction's most pinned staging memory.
    pub peak_staging_bytes: usize,
    /// Pooled streams held.
    pub pooled_streams: usize,
    /// Values in the infeed.
    pub infeed_length: usize,
    /// Values in the outfeed.
    pub outfeed_length: usize,
    /// Transfers that were judged too costly for their caller's thread.
    pub handed_off: u64,
    /// How often a further thread has been called to a staged transfer.
    pub lanes_woken: u64,
}

/// The staging memory of one direction.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryStagingStats {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The most that it may hold.
    pub limit: usize,
    /// The bytes that it holds.
    pub reserved: usize,
    /// The most pinned memory that it has held.
    pub peak_pinned: usize,
    /// Chunks in ordinary memory, because the driver refused to pin.
    pub unpinned_chunks: u64,
}

/// The state of a pool of streams.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryStreamPoolStats {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The most streams that it may hold.
    pub limit: usize,
    /// The streams that it holds.
    pub streams: usize,
    /// Those that are borrowed.
    pub leased: usize,
    /// Streams created so far.
    pub created: u64,
    /// Streams thrown away because they failed.
    pub discarded: u64,
}

impl BufferryStreamPoolStats {
    fn new(
        StreamPoolStats { limit, streams, leased, created, discarded, .. }: StreamPoolStats,
    ) -> Self {
        Self { struct_size: 0, limit, streams, leased, created, discarded }
    }
}

/// The state of one of a device's pools.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryMemoryStats {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The most that it may hold.
    pub limit: usize,
    /// Bytes in live buffers and literals.
    pub in_use: usize,
    /// Freed bytes that unfinished work may still touch.
    pub busy: usize,
    /// Bytes ready for reuse.
    pub idle: usize,
    /// All bytes held from the driver.
    pub reserved: usize,
    /// The most that `in_use` has been.
    pub peak_in_use: usize,
    /// The most that `reserved` has been.
    pub peak_reserved: usize,
    /// Requests met.
    pub allocations: u64,
    /// Requests that had to go to the driver.
    pub backend_allocations: u64,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryTraffic {}
// SAFETY: it is all words.
unsafe impl Versioned for BufferryStats {}
// SAFETY: it is all words.
unsafe impl Versioned for BufferryStagingStats {}
// SAFETY: it is all words.
unsafe impl Versioned for BufferryStreamPoolStats {}
// SAFETY: it is all words.
unsafe impl Versioned for BufferryMemoryStats {}

/// For calls that take locks, which a forked child must not, and are still worth making on a lost device.
pub(super) fn check_not_forked(device: &Device) -> Result<()> {
    match device.check() {
        Err(forked @ DeviceError::Forked) => Err(forked.into()),
        _ => Ok(()),
    }
}

fn to_operation(operation: BufferryOperation) -> Result<Operation> {
    match operation {
        BUFFERRY_OPERATION_TO_DEVICE => Ok(Operation::ToDevice),
        BUFFERRY_OPERATION_FROM_DEVICE => Ok(Operation::FromDevice),
        BUFFERRY_OPERATION_DEVICE_TO_DEVICE => Ok(Operation::DeviceToDevice),
        _ => Err(unknown("operation", operation, "BufferryOperation")),
    }
}

fn stats_of(manager: Option<&BufferryManager>) -> Result<TransferStats> {
    let manager = &required(manager, "manager")?.0;
    check_not_forked(manager.device())?;
    Ok(manager.stats())
}

/// Fills `traffic` with what one operation has sent by one route. A copy counts with its source's manager.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_manager_traffic(
    manager: Option<&BufferryManager>,
    operation: BufferryOperation,
    route: BufferryRoute,
    traffic: *mut BufferryTraffic,
) -> Option<Box<BufferryError>> {
    call(|| {
        let operation = to_operation(operation)?;
        let route = match route {
            BUFFERRY_ROUTE_ALL => None,
            BUFFERRY_ROUTE_IN_PLACE => Some(Route::InPlace),
            BUFFERRY_ROUTE_DIRECT => Some(Route::Direct),
            BUFFERRY_ROUTE_PACKED => Some(Route::Packed),
            BUFFERRY_ROUTE_CHUNKED => Some(Route::Chunked),
            BUFFERRY_ROUTE_ON_DEVICE => Some(Route::OnDevice),
            BUFFERRY_ROUTE_PEER => Some(Route::Peer),
            BUFFERRY_ROUTE_RELAYED => Some(Route::Relayed),
            BUFFERRY_ROUTE_KERNEL => Some(Route::Kernel),
            BUFFERRY_ROUTE_REGISTERED => Some(Route::Registered),
            _ => return Err(unknown("route", route, "BufferryRoute")),
        };
        let stats = stats_of(manager)?;
        let sent =
            route.map_or_else(|| stats.total(operation), |route| stats.traffic(operation, route));
        let nanoseconds = sent.time.as_nanos().try_into().unwrap_or(u64::MAX);
        let answer =
            BufferryTraffic { struct_size: 0, bytes: sent.bytes, copies: sent.copies, nanoseconds };
        // SAFETY: the header's rules.
        unsafe { answer.write(traffic, "traffic") }
    })
}

/// Fills `stats`.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_manager_stats(
    manager: Option<&BufferryManager>,
    stats: *mut BufferryStats,
) -> Option<Box<BufferryError>> {
    call(|| {
        let all = stats_of(manager)?;
        let (up, down) = (&all.upload_staging, &all.download_staging);
        let answer = BufferryStats {
            struct_size: 0,
            launches: all.launches,
            waits_issued: all.device.waits_issued,
            waits_skipped: all.device.waits_skipped,
            unpinned_chunks: up.unpinned_chunks + down.unpinned_chunks,
            running: all.running,
            parked: all.parked,
            spilled_bytes: all.spilled,
            staging_bytes: up.reserved + down.reserved,
            peak_staging_bytes: up.peak_pinned + down.peak_pinned,
            pooled_streams: all.upload_streams.streams
                + all.download_streams.streams
                + all.copy_streams.streams,
            infeed_length: all.infeed,
            outfeed_length: all.outfeed,
            handed_off: all.handed_off,
            lanes_woken: all.lanes_woken,
        };
        // SAFETY: the header's rules.
        unsafe { answer.write(stats, "stats") }
    })
}

/// Fills `stats` for the staging of uploads or of downloads.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_manager_staging_stats(
    manager: Option<&BufferryManager>,
    operation: BufferryOperation,
    stats: *mut BufferryStagingStats,
) -> Option<Box<BufferryError>> {
    call(|| {
        let staging = match to_operation(operation)? {
            Operation::ToDevice => stats_of(manager)?.upload_staging,
            Operation::FromDevice => stats_of(manager)?.download_staging,
            _ => return Err(Failure::invalid("`operation` has no staging of its own")),
        };
        let answer = BufferryStagingStats {
            struct_size: 0,
            limit: staging.limit,
            reserved: staging.reserved,
            peak_pinned: staging.peak_pinned,
            unpinned_chunks: staging.unpinned_chunks,
        };
        // SAFETY: the header's rules.
        unsafe { answer.write(stats, "stats") }
    })
}

/// Fills `stats` for the pooled streams of one operation.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_manager_stream_stats(
    manager: Option<&BufferryManager>,
    operation: BufferryOperation,
    stats: *mut BufferryStreamPoolStats,
) -> Option<Box<BufferryError>> {
    call(|| {
        let all = stats_of(manager)?;
        let pool = match to_operation(operation)? {
            Operation::ToDevice => all.upload_streams,
            Operation::FromDevice => all.download_streams,
            _ => all.copy_streams,
        };
        // SAFETY: the header's rules.
        unsafe { BufferryStreamPoolStats::new(pool).write(stats, "stats") }
    })
}

/// Fills `stats` for the streams that `bufferry_stream_borrow` lends.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_device_stream_stats(
    device: Option<&BufferryDevice>,
    stats: *mut BufferryStreamPoolStats,
) -> Option<Box<BufferryError>> {
    call(|| {
        let device = &required(device, "device")?.device;
        check_not_forked(device)?;
        // SAFETY: the header's rules.
        unsafe { BufferryStreamPoolStats::new(device.streams().stats()).write(stats, "stats") }
    })
}

/// Fills `stats` for one of the device's pools.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_device_memory_stats(
    device: Option<&BufferryDevice>,
    kind: BufferryMemoryKind,
    stats: *mut BufferryMemoryStats,
) -> Option<Box<BufferryError>> {
    call(|| {
        let device = &required(device, "device")?.device;
        check_not_forked(device)?;
        let pool = device.memory(memory_kind(kind)?).stats();
        let answer = BufferryMemoryStats {
            struct_size: 0,
            limit: pool.limit,
            in_use: pool.in_use,
            busy: pool.busy,
            idle: pool.idle,
            reserved: pool.reserved,
            peak_in_use: pool.peak_in_use,
            peak_reserved: pool.peak_reserved,
            allocations: pool.allocations,
            backend_allocations: pool.backend_allocations,
        };
        // SAFETY: the header's rules.
        unsafe { answer.write(stats, "stats") }
    })
}

/// Writes the statistics, and what each unfinished transfer waits for, as `bufferry_shape_print` writes. Print it
/// when a program seems stuck.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_manager_print(
    manager: Option<&BufferryManager>,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let mut report = stats_of(manager)?.to_string();
        for wait in required(manager, "manager")?.0.waits() {
            _ = write!(report, "\n{wait}");
        }
        // SAFETY: the header's rules.
        unsafe { write_text(report, text, capacity, length) }
    })
}

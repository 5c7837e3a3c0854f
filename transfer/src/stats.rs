//! What a manager has moved, and what it holds.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bufferry_backend::{DeviceStats, StreamPoolStats};

/// What a transfer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A literal goes to a buffer.
    ToDevice,
    /// A buffer goes to a literal.
    FromDevice,
    /// A buffer goes to a buffer.
    DeviceToDevice,
}

/// How bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// The CPU reaches both sides, and copies with no stream.
    InPlace,
    /// DMA between pinned memory and the device, with no staging.
    Direct,
    /// Small leaves share a staging slot, and neighbours share a copy.
    Packed,
    /// A large leaf passes through the staging ring in chunks.
    Chunked,
    /// A copy within one device's memory.
    OnDevice,
    /// A copy straight between two devices.
    Peer,
    /// From one buffer to another through host memory.
    Relayed,
    /// By a [registered function](crate::TransferManager::register_copy).
    Registered,
    /// By the device's kernel, which changes the layout, gathers, scatters or casts.
    Kernel,
}

impl Operation {
    /// Every operation.
    pub const ALL: &[Self] = &[Self::ToDevice, Self::FromDevice, Self::DeviceToDevice];
}

impl Route {
    /// Every route.
    pub const ALL: &[Self] = &[
        Self::InPlace,
        Self::Direct,
        Self::Packed,
        Self::Chunked,
        Self::OnDevice,
        Self::Peer,
        Self::Relayed,
        Self::Registered,
        Self::Kernel,
    ];
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ToDevice => "to_device",
            Self::FromDevice => "from_device",
            Self::DeviceToDevice => "device_to_device",
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InPlace => "in_place",
            Self::Direct => "direct",
            Self::Packed => "packed",
            Self::Chunked => "chunked",
            Self::OnDevice => "on_device",
            Self::Peer => "peer",
            Self::Relayed => "relayed",
            Self::Registered => "registered",
            Self::Kernel => "kernel",
        })
    }
}

pub(super) const ROUTES: usize = Route::ALL.len();
type Table<T> = [[T; ROUTES]; Operation::ALL.len()];

/// What has gone by one route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes in the device's form, with the padding between packed leaves. The kernel counts those that cross the bus.
    /// Zeros that the device writes itself do not count.
    pub bytes: u64,
    /// Operations on a stream, or passes of the CPU. A chunk of a region counts once, however many runs it has.
    pub copies: u64,
    /// From each transfer's call to its end, shared among its routes by their bytes.
    /// Zero unless [`TransferOptions::timing`](crate::TransferOptions::timing) is on.
    pub time: Duration,
}

#[derive(Debug, Default)]
struct Cell {
    bytes: AtomicU64,
    copies: AtomicU64,
    nanos: AtomicU64,
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    traffic: Table<Cell>,
    pub launches: AtomicU64,
    pub handed_off: AtomicU64,
    pub lanes_woken: AtomicU64,
}

impl Counters {
    #[inline]
    pub fn add(&self, operation: Operation, route: Route, bytes: usize, copies: usize) {
        let cell = &self.traffic[operation as usize][route as usize];
        cell.bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        cell.copies.fetch_add(copies as u64, Ordering::Relaxed);
    }

    pub fn add_time(&self, operation: Operation, route: Route, time: Duration) {
        self.traffic[operation as usize][route as usize]
            .nanos
            .fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn traffic(&self) -> Table<Traffic> {
        self.traffic.each_ref().map(|routes| {
            routes.each_ref().map(|cell| Traffic {
                bytes: cell.bytes.load(Ordering::Relaxed),
                copies: cell.copies.load(Ordering::Relaxed),
                time: Duration::from_nanos(cell.nanos.load(Ordering::Relaxed)),
            })
        })
    }
}

/// What a [`TransferManager`](crate::TransferManager) has moved, and what it holds. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransferStats {
    pub(crate) traffic: Table<Traffic>,
    /// Launches begun.
    pub launches: u64,
    /// Transfers that were judged too costly for their caller's thread.
    pub handed_off: u64,
    /// How often a thread has been called to be a further lane of a staged transfer.
    pub lanes_woken: u64,
    /// Transfers that still need the host.
    pub running: usize,
    /// Those of them that wait for other work, holding no stream and no staging.
    pub parked: usize,
    /// Heap bytes that hold the borrowed sources of parked uploads.
    pub spilled: usize,
    /// Values in the infeed.
    pub infeed: usize,
    /// Values in the outfeed.
    pub outfeed: usize,
    /// The staging memory of uploads.
    pub upload_staging: StagingStats,
    /// The staging memory of downloads.
    pub download_staging: StagingStats,
    /// The pooled streams of uploads.
    pub upload_streams: StreamPoolStats,
    /// The pooled streams of downloads.
    pub download_streams: StreamPoolStats,
    /// The pooled streams of copies between buffers.
    pub copy_streams: StreamPoolStats,
    /// The device's memory pools, and its waits issued and skipped.
    pub device: DeviceStats,
}

impl TransferStats {
    /// What one operation has sent by one route. A copy between buffers counts with its source's manager.
    pub fn traffic(&self, operation: Operation, route: Route) -> Traffic {
        self.traffic[operation as usize][route as usize]
    }

    /// What one operation has sent by all routes.
    pub fn total(&self, operation: Operation) -> Traffic {
        self.traffic[operation as usize].iter().fold(Traffic::default(), |sum, traffic| Traffic {
            bytes: sum.bytes + traffic.bytes,
            copies: sum.copies + traffic.copies,
            time: sum.time + traffic.time,
        })
    }
}

impl fmt::Display for TransferStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (&operation, &route) in
            Operation::ALL.iter().flat_map(|o| Route::ALL.iter().map(move |r| (o, r)))
        {
            let Traffic { bytes, copies, time } = self.traffic(operation, route);
            if copies > 0 {
                write!(f, "{operation:<17}{route:<11}{bytes:>14} bytes{copies:>10} copies")?;
                if time.is_zero() { writeln!(f) } else { writeln!(f, "{time:>12.2?}") }?;
            }
        }
        let DeviceStats { memory, waits_issued, waits_skipped, .. } = self.device;
        let staging = self.upload_staging.peak_pinned + self.download_staging.peak_pinned;
        writeln!(f, "waits: {waits_issued} issued, {waits_skipped} skipped")?;
        writeln!(
            f,
            "transfers: {} running, {} parked; launches: {}",
            self.running, self.parked, self.launches
        )?;
        write!(f, "device bytes: {} in use, {} at peak; ", memory.in_use, memory.peak_in_use)?;
        write!(f, "staging bytes: {staging} at peak")
    }
}

/// What the staging memory of one direction holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StagingStats {
    /// The most that it may hold.
    pub limit: usize,
    /// The bytes that it holds.
    pub reserved: usize,
    /// The most pinned memory that it has held.
    pub peak_pinned: usize,
    /// Chunks taken from ordinary memory because the driver refused to pin.
    pub unpinned_chunks: u64,
}

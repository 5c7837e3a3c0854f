//! What an endpoint has moved, and what it holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A snapshot from [`Endpoint::stats`](crate::Endpoint::stats). Small leaves count with their padding to 256 bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointStats {
    /// The offers that have not ended.
    pub offers: usize,
    /// This endpoint's pulls that have not ended.
    pub pulls: usize,
    /// The bytes that receivers have read from it so far.
    pub bytes_sent: u64,
    /// The bytes that it has read so far.
    pub bytes_received: u64,
    /// The bytes, in both directions, that have passed through its staging.
    pub bytes_staged: u64,
    /// NIXL's requests for its pulls so far: its own reads, and over TCP the senders' writes.
    pub reads: u64,
    /// The blocks, staging included, that are registered with NIXL.
    pub registrations: usize,
    /// The registrations that it has made so far.
    pub registrations_made: u64,
    /// The pinned memory that it has for staging.
    pub staging_bytes: usize,
    /// Memory that a silent peer may still touch, after its transfer has ended. A block that nobody else has any more
    /// counts whole.
    pub held_back_bytes: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub offers: Gauge,
    pub pulls: Gauge,
    pub bytes_sent: Counter,
    pub bytes_received: Counter,
    pub bytes_staged: Counter,
    pub reads: Counter,
}

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Counts its clones.
#[derive(Clone, Debug, Default)]
pub(crate) struct Gauge(Arc<()>);

impl Gauge {
    pub fn clones(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

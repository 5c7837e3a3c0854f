//! What the driver has been asked to do.

use crate::driver::{FUNCTIONS, function_index};

/// What the driver has seen since it was loaded, or since [`reset_counters`](crate::reset_counters).
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    pub(crate) calls: Calls,
    /// Calls that enqueued copies. A batch is one, and so is each copy of a graph's launch.
    pub copies: u64,
    /// Copies whose host side was not pinned. Each entry of a batch counts.
    pub pageable_copies: u64,
    /// Copies, fills, allocations and registrations of no bytes.
    pub zero_byte_calls: u64,
    /// Pinned allocations.
    pub pinned_allocations: u64,
    /// Those that asked for write-combined memory.
    pub write_combined_allocations: u64,
    /// Those that did not ask to be pinned for every context.
    pub unportable_allocations: u64,
    /// Events created.
    pub events_created: u64,
    /// Streams created.
    pub streams_created: u64,
    /// Work that went into a graph capture, and so did not run.
    pub captured_operations: u64,
    /// Failures that were asked for and have happened.
    pub faults_injected: u64,
    /// The most that `live.copies` has been.
    pub peak_copies_in_flight: u64,
    /// The most that `live.pinned_bytes` has been.
    pub peak_pinned_bytes: usize,
    /// What exists now. A reset leaves it alone.
    pub live: Live,
}

/// What has been made and not yet released.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Live {
    /// Copy calls that have been enqueued and have not finished.
    pub copies: u64,
    /// Device memory.
    pub device_bytes: usize,
    /// Pinned memory, allocated or registered.
    pub pinned_bytes: usize,
    /// Streams.
    pub streams: usize,
    /// Events.
    pub events: usize,
    /// Graphs, and executable graphs.
    pub graphs: usize,
    /// References to primary contexts.
    pub contexts: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Calls(pub [u64; FUNCTIONS.len()]);

impl Default for Calls {
    fn default() -> Self {
        Self([0; FUNCTIONS.len()])
    }
}

impl Counters {
    /// How often a function was called, failed calls included. A `_v2` suffix is optional.
    ///
    /// # Panics
    /// If the driver has no such function.
    #[track_caller]
    pub fn calls(&self, function: &str) -> u64 {
        self.calls.0[function_index(function)]
    }

    /// All calls.
    pub fn total_calls(&self) -> u64 {
        self.calls.0.iter().sum()
    }

    /// All calls but completion polls. A poll is `cuEventQuery` with the two changes of capture mode around it.
    pub fn calls_besides_polls(&self) -> u64 {
        let polls = self.calls("cuEventQuery");
        self.total_calls()
            - polls
            - (2 * polls).min(self.calls("cuThreadExchangeStreamCaptureMode"))
    }

    /// The functions that were called, and how often, for a failing test to print.
    pub fn by_function(&self) -> Vec<(&'static str, u64)> {
        FUNCTIONS.iter().copied().zip(self.calls.0).filter(|(_, count)| *count > 0).collect()
    }
}

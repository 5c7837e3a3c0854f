//! How planned bytes travel: in place on the CPU, by direct DMA, or in batches through a ring of pinned memory.

mod batch;
mod cpu;
mod fetch;
mod flight;
mod line;
mod ring;
mod send;
mod streams;

use std::sync::Arc;

use bufferry_backend::runtime::WorkQueue;

pub(crate) use self::batch::{Batch, Schedule};
pub(crate) use self::cpu::Cpu;
pub(crate) use self::fetch::Fetcher;
pub(crate) use self::flight::Flight;
pub(crate) use self::ring::Ring;
pub use self::ring::StagingStats;
pub(crate) use self::streams::Streams;
use crate::observe::CostModel;
use crate::plan::Plan;

/// What one direction has to itself, so that uploads and downloads overlap.
#[derive(Debug)]
pub(crate) struct Channel {
    pub streams: Streams,
    pub ring: Arc<Ring>,
    /// Runs the transfers that nobody is blocked on.
    pub queue: WorkQueue,
    pub cost: CostModel,
    pub host_addressable: bool,
}

impl Channel {
    /// Whether the CPU can do all of a plan, once its gate is open, without passing work on a fixed stream.
    #[inline]
    pub fn works_in_place(&self, plan: &Plan) -> bool {
        !plan.has_device_leaves || self.host_addressable && self.streams.has_nothing_ahead()
    }
}

//! The threads that only files use, since a disk may keep one for long.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bufferry_backend::runtime::WorkQueue;

use crate::plan::Direction;

/// The threads of a manager, or of a group. Each exists only while it has work.
#[derive(Clone, Debug, Default)]
pub(crate) struct Threads(Arc<Queues>);

#[derive(Debug, Default)]
struct Queues {
    readers: OnceLock<Box<[WorkQueue]>>,
    writers: OnceLock<Box<[WorkQueue]>>,
    syncs: OnceLock<WorkQueue>,
}

impl Threads {
    pub(super) fn lanes(&self, direction: Direction, count: usize) -> &[WorkQueue] {
        let (queues, name) = match direction {
            Direction::ToDevice => (&self.0.readers, "bufferry-read"),
            Direction::FromDevice => (&self.0.writers, "bufferry-write"),
        };
        queues.get_or_init(|| (0..count).map(|_| WorkQueue::new(name)).collect())
    }

    /// Makes saves durable, in the order in which they were written.
    pub(super) fn syncs(&self) -> &WorkQueue {
        self.0.syncs.get_or_init(|| WorkQueue::new("bufferry-sync"))
    }

    /// Waits until the threads have left, and says whether that happened in time.
    pub fn drain(&self, deadline: Instant) -> bool {
        let Queues { readers, writers, syncs } = &*self.0;
        let mut lanes = [readers, writers].into_iter().filter_map(OnceLock::get).flatten();
        // A lane may start the last step of a save as it leaves.
        lanes.all(|queue| queue.drain(deadline)) && syncs.get().is_none_or(|it| it.drain(deadline))
    }
}

//! The threads that run a transfer's further lanes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bufferry_backend::runtime::atomic::{AtomicBool, Ordering};
use bufferry_backend::runtime::{WorkQueue, contain_panic, poll_for};

/// How long a helper stays awake for the next transfer: about what a sleep and a wake-up cost.
const LINGER: Duration = Duration::from_micros(50);

/// One direction's helpers. Each works for one transfer at a time, and has a thread only while it is in demand.
/// Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct Helpers(Arc<[Helper]>);

#[derive(Debug)]
struct Helper {
    queue: WorkQueue,
    is_taken: Arc<AtomicBool>,
}

/// What came of asking for a helper.
pub(super) enum Answer {
    Started,
    AllTaken,
    NoThread,
}

impl Helpers {
    pub fn new(count: usize) -> Self {
        let helper =
            |_| Helper { queue: WorkQueue::new("bufferry-lane"), is_taken: Arc::default() };
        Self((0..count).map(helper).collect())
    }

    /// Runs the closure that `lane` makes on a helper that has nothing to do.
    pub(super) fn start<F: FnOnce() + Send + 'static>(&self, lane: impl FnOnce() -> F) -> Answer {
        let take = |helper: &&Helper| {
            !helper.is_taken.load(Ordering::Relaxed)
                && !helper.is_taken.swap(true, Ordering::Relaxed)
        };
        let Some(helper) = self.0.iter().find(take) else { return Answer::AllTaken };
        let (lane, is_taken, queue) = (lane(), Arc::clone(&helper.is_taken), helper.queue.clone());
        let work = move || {
            contain_panic(lane);
            is_taken.store(false, Ordering::Relaxed);
            poll_for(LINGER, || queue.has_jobs().then_some(()));
        };
        if helper.queue.try_push(Box::new(work)).is_ok() {
            return Answer::Started;
        }
        helper.is_taken.store(false, Ordering::Relaxed);
        Answer::NoThread
    }

    /// Waits until the threads have left, and says whether that happened in time.
    pub fn drain(&self, deadline: Instant) -> bool {
        self.0.iter().all(|helper| helper.queue.drain(deadline))
    }
}

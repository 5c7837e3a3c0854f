//! A manager's unfinished jobs: for counting them, for saying what they wait for, for finding the memory that only
//! they hold, and for shutting down.

use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};

use bufferry_backend::runtime::{Mutex, Wakers};
use bufferry_backend::{Block, Device, Frontier, MemoryKind};
use bufferry_shape::Shape;

use super::Engine;
use crate::buffer::Blocks;
use crate::order::{Completion, Dependencies};
use crate::{Error, Result};

/// A dropped block that more jobs than this still use is not handed on, since each new owner must follow them all.
const MOST_HOLDERS: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Running {
    closed: AtomicBool,
    /// How often a job has let go of memory, or left. It changes only under the lock.
    releases: AtomicU64,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    entries: Vec<Option<Entry>>,
    vacant: Vec<usize>,
    arrivals: u64,
    parked: usize,
    /// Jobs whose blocks have left their entries, and may not have reached the pools.
    releasing: usize,
    /// Follows the copies of all jobs that have ended.
    issued: Frontier,
    /// Woken by each release.
    watchers: Wakers,
}

#[derive(Debug)]
struct Entry {
    /// How many jobs came before it.
    arrival: u64,
    done: Completion,
    shape: Shape,
    dependencies: Dependencies,
    blocks: Blocks,
    parked: Option<Waker>,
}

/// A job's entry in [`Running`]. Dropping it leaves.
pub(super) struct Registration {
    engine: Arc<Engine>,
    position: usize,
    arrival: u64,
}

impl Registration {
    pub fn new(
        engine: &Arc<Engine>,
        done: &Completion,
        shape: &Shape,
        dependencies: &Dependencies,
        blocks: Blocks,
    ) -> Result<Self> {
        let (done, shape, dependencies) = (done.clone(), shape.clone(), dependencies.clone());
        let mut entry = Entry { arrival: 0, done, shape, dependencies, blocks, parked: None };
        let mut state = engine.running.state.lock();
        engine.running.check_open()?;
        let (arrival, position) =
            (state.arrivals, state.vacant.pop().unwrap_or(state.entries.len()));
        (entry.arrival, state.arrivals) = (arrival, arrival + 1);
        match state.entries.get_mut(position) {
            Some(vacant) => *vacant = Some(entry),
            None => state.entries.push(Some(entry)),
        }
        Ok(Self { engine: Arc::clone(engine), position, arrival })
    }

    pub fn device(&self) -> &Device {
        &self.engine.device
    }

    pub fn earlier_jobs(&self) -> u64 {
        self.arrival
    }

    pub fn blocks(&self) -> Blocks {
        self.engine.running.state.lock().entries[self.position]
            .iter()
            .flat_map(|entry| entry.blocks.clone())
            .collect()
    }

    /// Lets go of the buffers' memory, which is not reused before `uses` has been reached.
    pub fn release_blocks(&self, uses: &Frontier) {
        let running = &self.engine.running;
        let mut state = running.state.lock();
        let blocks =
            state.entries[self.position].as_mut().map(|entry| std::mem::take(&mut entry.blocks));
        state.issued.merge(uses);
        state.releasing += 1;
        drop(state);
        for block in blocks.into_iter().flatten() {
            uses.iter().for_each(|event| block.note_use(event));
        }
        running.release(|state| state.releasing -= 1);
    }

    /// Waits for somebody else's work, unless one of the job's managers shuts down first.
    pub async fn park<T>(entries: &[Self], wait: impl Future<Output = T>) -> Result<T> {
        struct Parked<'a>(&'a [Registration]);
        impl Drop for Parked<'_> {
            fn drop(&mut self) {
                self.0.iter().for_each(|entry| entry.set_parked(None));
            }
        }
        let (mut wait, mut parked) = (pin!(wait), None);
        poll_fn(|cx| {
            if let Poll::Ready(output) = wait.as_mut().poll(cx) {
                return Poll::Ready(Ok(output));
            }
            for entry in parked.get_or_insert_with(|| Parked(entries)).0 {
                entry.set_parked(Some(cx.waker().clone()));
                entry.engine.running.check_open()?;
            }
            Poll::Pending
        })
        .await
    }

    fn set_parked(&self, mut waker: Option<Waker>) {
        let mut state = self.engine.running.state.lock();
        state.parked += usize::from(waker.is_some());
        if let Some(entry) = &mut state.entries[self.position] {
            std::mem::swap(&mut entry.parked, &mut waker);
        }
        state.parked -= usize::from(waker.is_some());
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _entry = self.engine.running.release(|state| {
            state.vacant.push(self.position);
            state.entries[self.position].take()
        });
    }
}

impl Running {
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.closed.load(Ordering::Acquire) { Err(Error::ShutDown) } else { Ok(()) }
    }

    /// How many jobs there have been.
    pub(super) fn arrivals(&self) -> u64 {
        self.state.lock().arrivals
    }

    pub(super) fn releases(&self) -> u64 {
        self.releases.load(Ordering::Acquire)
    }

    fn release<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.releases.fetch_add(1, Ordering::Release);
        let watchers = state.watchers.take();
        drop(state);
        watchers.wake();
        result
    }

    /// Whether no memory has been on its way to a pool since there had been `seen` releases.
    pub(super) fn is_settled_at(&self, seen: u64) -> bool {
        self.state.lock().releasing == 0 && self.releases() == seen
    }

    /// Ready at a release after the first `seen`. It gives `false` if none can be counted on, because all of the
    /// first `jobs` have left or wait for the user.
    pub(super) fn poll_release(&self, seen: u64, jobs: u64, cx: &mut Context<'_>) -> Poll<bool> {
        let mut state = self.state.lock();
        let will_end = |entry: &Entry| entry.arrival < jobs && !entry.done.needs_user();
        let has_moved = self.releases() != seen;
        if has_moved || state.releasing == 0 && !state.entries.iter().flatten().any(will_end) {
            return Poll::Ready(has_moved);
        }
        state.watchers.register(cx.waker());
        Poll::Pending
    }

    /// The smallest pooled block of at least `len` bytes whose buffers have been dropped, and the jobs that still
    /// use it. It passes over those that wait for the user.
    pub(super) fn find_dropped_block(
        &self,
        kind: MemoryKind,
        len: usize,
    ) -> Option<(Arc<Block>, Vec<Completion>)> {
        let state = self.state.lock();
        let mut holders = HashMap::<_, (&Arc<Block>, Vec<Completion>)>::new();
        for entry in state.entries.iter().flatten().filter(|entry| !entry.done.needs_user()) {
            let fits = |block: &&Arc<Block>| {
                block.kind() == kind && block.is_pooled() && block.size() >= len
            };
            for block in entry.blocks.iter().filter(fits) {
                holders
                    .entry(Arc::as_ptr(block))
                    .or_insert((block, Vec::new()))
                    .1
                    .push(entry.done.clone());
            }
        }
        // Entries are copied only under the lock, so a block that nothing else holds stays so until it is cloned.
        let dropped = holders.into_values().filter(|(block, jobs)| {
            jobs.len() <= MOST_HOLDERS && Arc::strong_count(block) == jobs.len()
        });
        dropped.min_by_key(|(block, _)| block.size()).map(|(block, jobs)| (Arc::clone(block), jobs))
    }

    /// How many jobs are running, and how many of those are parked.
    pub fn counts(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.entries.len() - state.vacant.len(), state.parked)
    }

    pub fn waits(&self) -> Vec<Wait> {
        let summary =
            |entry: &Entry| (entry.done.clone(), entry.shape.clone(), entry.dependencies.clone());
        let entries: Vec<_> = self.state.lock().entries.iter().flatten().map(summary).collect();
        entries.into_iter().map(Wait::of).collect()
    }

    /// Refuses new jobs and fails parked ones. It resolves when the rest have ended and their copies have stopped.
    pub(super) async fn close(&self) -> Result<()> {
        let parked: Vec<_> = {
            let state = self.state.lock();
            self.closed.store(true, Ordering::Release);
            state.entries.iter().flatten().filter_map(|entry| entry.parked.clone()).collect()
        };
        parked.into_iter().for_each(Waker::wake);
        let issued = poll_fn(|cx| {
            let mut state = self.state.lock();
            if state.entries.len() == state.vacant.len() {
                return Poll::Ready(state.issued.clone());
            }
            state.watchers.register(cx.waker());
            Poll::Pending
        })
        .await;
        Ok(poll_fn(|cx| issued.poll_reached(cx)).await?)
    }
}

/// One line of [`TransferManager::waits`](crate::TransferManager::waits): an unfinished transfer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Wait {
    /// The transfer, such as `download 12`.
    pub waiter: String,
    /// The shape of the buffer that it reads or writes.
    pub shape: Shape,
    /// The unfinished work ahead of it, such as `promised buffer 7` or `point 3 of stream 2`.
    pub waiting_for: Vec<String>,
}

impl Wait {
    fn of((done, shape, dependencies): (Completion, Shape, Dependencies)) -> Self {
        let mut points: Frontier = dependencies.points.clone();
        let promised =
            dependencies.promised().iter().filter(|earlier| !earlier.order_into(&mut points));
        let mut waiting_for: Vec<_> = promised.map(|earlier| earlier.label().to_string()).collect();
        waiting_for.dedup();
        let unfinished = points.iter().filter(|event| event.status().is_none());
        waiting_for.extend(unfinished.map(|event| format!("{event:?}")));
        Self { waiter: done.label().to_string(), shape, waiting_for }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} ", self.waiter, self.shape.brief())?;
        match self.waiting_for.is_empty() {
            true => f.write_str("is running"),
            false => write!(f, "waits for {}", self.waiting_for.join(", ")),
        }
    }
}

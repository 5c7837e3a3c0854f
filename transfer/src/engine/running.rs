//! A manager's unfinished jobs: for counting them, for saying what they wait for, for finding the memory that only
//! they hold, and for shutting down.
//!
//! All managers of a device keep theirs in one list, since any of them may hold memory that another wants.

use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
use std::task::{Context, Poll, Wake, Waker};

use bufferry_backend::runtime::{Mutex, Wakers};
use bufferry_backend::{Block, Device, Frontier, MemoryKind};
use bufferry_shape::Shape;

use super::Engine;
use crate::buffer::Blocks;
use crate::order::{Completion, Dependencies};
use crate::{Error, Result};

/// A dropped block that more jobs than this still use is not handed on, since each new owner must follow them all.
const MOST_HOLDERS: usize = 64;

#[derive(Debug)]
pub(crate) struct Running {
    /// Marks this manager's entries.
    manager: u64,
    closed: AtomicBool,
    /// How many entries it has, and how many of them are parked. They change only under the list's lock.
    jobs: AtomicUsize,
    parked: AtomicUsize,
    /// Follows the copies of all its jobs that have ended.
    issued: Mutex<Frontier>,
    list: Arc<List>,
}

/// The unfinished jobs of one device.
#[derive(Debug, Default)]
struct List {
    managers: AtomicU64,
    /// How often a job has let go of memory, or left. It changes only under the lock.
    releases: AtomicU64,
    state: Mutex<State>,
}

/// Wakes the parked jobs when the device is lost, since what they wait for may never end.
impl Wake for List {
    fn wake(self: Arc<Self>) {
        let parked = |entry: &Option<Entry>| entry.as_ref()?.parked.clone();
        let parked: Vec<_> = self.state.lock().entries.iter().filter_map(parked).collect();
        parked.into_iter().for_each(Waker::wake);
    }
}

#[derive(Debug, Default)]
struct State {
    entries: Vec<Option<Entry>>,
    vacant: Vec<usize>,
    arrivals: u64,
    /// Jobs whose blocks have left their entries, and may not have reached the pools.
    releasing: usize,
    /// Woken by each release.
    watchers: Wakers,
}

#[derive(Debug)]
struct Entry {
    manager: u64,
    /// How many jobs came before it on the device.
    arrival: u64,
    done: Completion,
    shape: Shape,
    dependencies: Dependencies,
    blocks: Blocks,
    parked: Option<Waker>,
}

/// Memory whose buffers have been dropped, and that only jobs still hold.
pub(super) struct Dropped {
    pub block: Arc<Block>,
    pub jobs: Vec<Completion>,
    /// The work that has been noted on it, and on the blocks that it is a part of.
    pub uses: Frontier,
}

/// The jobs that hold each block.
type Holders<'a> = HashMap<*const Block, (&'a Arc<Block>, Vec<&'a Completion>)>;

/// A search for the smallest dropped block of at least `len` bytes.
struct Search<'a> {
    holders: &'a Holders<'a>,
    len: usize,
    /// From a block that only jobs hold, down to the part that is being looked at.
    path: Vec<&'a Arc<Block>>,
    best: Vec<&'a Arc<Block>>,
}

impl<'a> Search<'a> {
    fn jobs(&self, block: &Arc<Block>) -> &'a [&'a Completion] {
        self.holders.get(&Arc::as_ptr(block)).map_or(&[], |(_, jobs)| jobs)
    }

    /// Entries are copied only under the lock, so a block that nothing else holds stays so until it is cloned.
    fn visit(&mut self, block: &'a Arc<Block>, earlier_jobs: usize) {
        let (jobs, slabs) = (self.jobs(block).len(), usize::from(!self.path.is_empty()));
        let is_dropped = Arc::strong_count(block) == jobs + slabs;
        if !is_dropped || block.size() < self.len || earlier_jobs + jobs > MOST_HOLDERS {
            return;
        }
        // Its last other holder may have split it.
        fence(Ordering::Acquire);
        self.path.push(block);
        block.parts().iter().for_each(|part| self.visit(part, earlier_jobs + jobs));
        if block.parts().is_empty()
            && self.best.last().is_none_or(|best| block.size() < best.size())
        {
            self.best.clone_from(&self.path);
        }
        self.path.pop();
    }
}

/// The first `len` bytes of a block, cut off so that others may have the rest. The rest is halved too, so that many such
/// cuts make a shallow tree of parts and not a chain.
fn front_of(block: &Arc<Block>, len: usize) -> &Arc<Block> {
    let end = len.max(1).next_multiple_of(block.alignment());
    let middle = block.size() / 2 / end * end;
    let cuts = if middle / 2 > end { &[end, middle][..] } else { &[end] };
    if end < block.size() { block.split(cuts).first().unwrap_or(block) } else { block }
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
        let (running, manager) = (&engine.running, engine.running.manager);
        let mut entry =
            Entry { manager, arrival: 0, done, shape, dependencies, blocks, parked: None };
        let mut state = running.list.state.lock();
        running.check_open()?;
        running.jobs.fetch_add(1, Ordering::Relaxed);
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
        self.engine.running.list.state.lock().entries[self.position]
            .iter()
            .flat_map(|entry| entry.blocks.clone())
            .collect()
    }

    /// Lets go of the buffers' memory, which is not reused before `uses` has been reached.
    pub fn release_blocks(&self, uses: &Frontier) {
        let running = &self.engine.running;
        running.issued.lock().merge(uses);
        let mut state = running.list.state.lock();
        let blocks =
            state.entries[self.position].as_mut().map(|entry| std::mem::take(&mut entry.blocks));
        state.releasing += 1;
        drop(state);
        for block in blocks.into_iter().flatten() {
            uses.iter().for_each(|event| block.note_use(event));
        }
        running.release(|state| state.releasing -= 1);
    }

    /// Waits for somebody else's work, unless one of the job's managers shuts down or loses its device first.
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
                entry.device().check()?;
            }
            Poll::Pending
        })
        .await
    }

    fn set_parked(&self, mut waker: Option<Waker>) {
        let running = &self.engine.running;
        let mut state = running.list.state.lock();
        running.parked.fetch_add(usize::from(waker.is_some()), Ordering::Relaxed);
        if let Some(entry) = &mut state.entries[self.position] {
            std::mem::swap(&mut entry.parked, &mut waker);
        }
        running.parked.fetch_sub(usize::from(waker.is_some()), Ordering::Relaxed);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _entry = self.engine.running.release(|state| {
            self.engine.running.jobs.fetch_sub(1, Ordering::Relaxed);
            state.vacant.push(self.position);
            state.entries[self.position].take()
        });
    }
}

impl Running {
    pub fn new(device: &Device) -> Self {
        let list = device.shared::<List>();
        let (closed, jobs, parked, issued) = Default::default();
        let manager = list.managers.fetch_add(1, Ordering::Relaxed);
        if manager == 0 {
            device.wake_when_lost(&Arc::clone(&list).into());
        }
        Self { manager, closed, jobs, parked, issued, list }
    }

    fn ours<'a>(&self, state: &'a State) -> impl Iterator<Item = &'a Entry> {
        state.entries.iter().flatten().filter(|entry| entry.manager == self.manager)
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.closed.load(Ordering::Acquire) { Err(Error::ShutDown) } else { Ok(()) }
    }

    /// How many jobs the device has had.
    pub(super) fn arrivals(&self) -> u64 {
        self.list.state.lock().arrivals
    }

    pub(super) fn releases(&self) -> u64 {
        self.list.releases.load(Ordering::Acquire)
    }

    fn release<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.list.state.lock();
        let result = change(&mut state);
        self.list.releases.fetch_add(1, Ordering::Release);
        let watchers = state.watchers.take();
        drop(state);
        watchers.wake();
        result
    }

    /// Whether no memory has been on its way to a pool since there had been `seen` releases.
    pub(super) fn is_settled_at(&self, seen: u64) -> bool {
        self.list.state.lock().releasing == 0 && self.releases() == seen
    }

    /// Ready at a release after the first `seen`. It gives `false` if none can be counted on, because all of the
    /// first `jobs` have left or wait for the user.
    pub(super) fn poll_release(&self, seen: u64, jobs: u64, cx: &mut Context<'_>) -> Poll<bool> {
        let mut state = self.list.state.lock();
        let will_end = |entry: &Entry| entry.arrival < jobs && !entry.done.needs_user();
        let has_moved = self.releases() != seen;
        if has_moved || state.releasing == 0 && !state.entries.iter().flatten().any(will_end) {
            return Poll::Ready(has_moved);
        }
        state.watchers.register(cx.waker());
        Poll::Pending
    }

    /// `len` bytes of the smallest pooled block that only jobs hold, whichever manager's they are. It passes
    /// over those that wait for the user.
    pub(super) fn find_dropped_block(&self, kind: MemoryKind, len: usize) -> Option<Dropped> {
        let (state, mut holders) = (self.list.state.lock(), Holders::new());
        let fits =
            |block: &&Arc<Block>| block.kind() == kind && block.is_pooled() && block.size() >= len;
        for entry in state.entries.iter().flatten().filter(|entry| !entry.done.needs_user()) {
            for block in entry.blocks.iter().filter(fits) {
                holders
                    .entry(Arc::as_ptr(block))
                    .or_insert((block, Vec::new()))
                    .1
                    .push(&entry.done);
            }
        }
        let mut search = Search { holders: &holders, len, path: Vec::new(), best: Vec::new() };
        holders.values().for_each(|(block, _)| search.visit(block, 0));
        let jobs = search
            .best
            .iter()
            .flat_map(|block| search.jobs(block))
            .map(|&job| job.clone())
            .collect();
        let mut uses = Frontier::default();
        search.best.iter().for_each(|block| uses.merge(&block.uses()));
        Some(Dropped { block: Arc::clone(front_of(search.best.last()?, len)), jobs, uses })
    }

    /// How many jobs are running, and how many of those are parked.
    pub fn counts(&self) -> (usize, usize) {
        let _state = self.list.state.lock();
        (self.jobs.load(Ordering::Relaxed), self.parked.load(Ordering::Relaxed))
    }

    pub fn waits(&self) -> Vec<Wait> {
        let summary =
            |entry: &Entry| (entry.done.clone(), entry.shape.clone(), entry.dependencies.clone());
        let entries: Vec<_> = self.ours(&self.list.state.lock()).map(summary).collect();
        entries.into_iter().map(Wait::of).collect()
    }

    /// Refuses new jobs and fails parked ones. It resolves when the rest have ended and their copies have stopped.
    pub(super) async fn close(&self) -> Result<()> {
        let parked: Vec<_> = {
            let state = self.list.state.lock();
            self.closed.store(true, Ordering::Release);
            self.ours(&state).filter_map(|entry| entry.parked.clone()).collect()
        };
        parked.into_iter().for_each(Waker::wake);
        poll_fn(|cx| {
            let mut state = self.list.state.lock();
            if self.jobs.load(Ordering::Relaxed) == 0 {
                return Poll::Ready(());
            }
            state.watchers.register(cx.waker());
            Poll::Pending
        })
        .await;
        let issued = self.issued.lock().clone();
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

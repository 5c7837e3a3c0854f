//! The threads that read and write files, and the queue of bands that they take from.
//!
//! A lane is a task on a thread that only files use, since a disk may keep it for long. It takes the next *chunk*, which
//! is neighbouring bands, and moves it. No barrier stands between chunks, and transfers on one thread take turns.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bufferry_backend::runtime::{Mutex, WorkQueue, yield_now};
use bufferry_backend::{Event, Frontier, Op, SubmitError};

use super::ending::Verdict;
use super::member::Member;
use super::tensor::Tensor;
use crate::Error;
use crate::engine::Engine;
use crate::plan::Direction;

/// The most bands in a chunk, which bounds the copies of one submission.
const MOST_BANDS: usize = 256;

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
    fn lanes(&self, direction: Direction, count: usize) -> &[WorkQueue] {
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

/// What the lanes of one transfer share. Only its tasks hold it, so what they leave undone ends with the last of them.
pub(super) struct Lanes {
    engine: Arc<Engine>,
    direction: Direction,
    verdict: Arc<Verdict>,
    chunk_bytes: usize,
    state: Mutex<State>,
}

struct State {
    /// Tensors that are ready, each with the bands that no lane has taken.
    queue: VecDeque<(Arc<Tensor>, Range<usize>)>,
    /// The threads on which it has no lane.
    vacant: Vec<usize>,
}

/// A band of a tensor.
pub(super) struct Task {
    pub tensor: Arc<Tensor>,
    pub band: usize,
}

/// Where a band's bytes are between the file and the leaves.
#[derive(Clone, Copy)]
pub(super) enum Way<'a> {
    /// Nowhere, since its tensor has failed.
    Skip,
    /// The CPU reaches its one leaf, which has the same bytes.
    InPlace(&'a Member),
    /// In a slot of this engine's staging, which DMA takes as it is.
    Slot(&'a Engine),
    /// On the heap. They are converted from there, or copied.
    Heap,
}

/// What one lane keeps from chunk to chunk.
#[derive(Default)]
pub(super) struct Lane {
    /// The bytes as the file has them.
    pub heap: Vec<u8>,
    /// Packed elements, with a byte for each.
    pub unpacked: Vec<u8>,
    /// The copies from its last slots, oldest first.
    pub flights: VecDeque<Frontier>,
}

impl Lanes {
    pub fn start(
        engine: &Arc<Engine>,
        direction: Direction,
        verdict: &Arc<Verdict>,
        chunk_bytes: usize,
        tensors: Vec<Tensor>,
    ) {
        let state =
            State { queue: VecDeque::new(), vacant: (0..engine.sizes.most_lanes).rev().collect() };
        let (engine, verdict, state) = (Arc::clone(engine), Arc::clone(verdict), Mutex::new(state));
        let lanes = Arc::new(Self { engine, direction, verdict, chunk_bytes, state });
        let mut ready = Vec::new();
        for mut tensor in tensors {
            if tensor.try_get_ready() {
                ready.push(tensor);
                continue;
            }
            let later = Arc::clone(&lanes);
            lanes.spawn(0, async move {
                tensor.get_ready().await;
                later.add(vec![tensor]);
            });
        }
        lanes.add(ready);
    }

    fn thread(&self, number: usize) -> &WorkQueue {
        &self.engine.file_threads.lanes(self.direction, self.engine.sizes.most_lanes)[number]
    }

    /// Runs a task until it ends or the transfer is stopped, which a panic does too.
    fn spawn(&self, thread: usize, task: impl Future<Output = ()> + Send + 'static) {
        struct StopOnPanic(Arc<Verdict>);
        impl Drop for StopOnPanic {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.stop(&Error::Abandoned);
                }
            }
        }
        let guard = StopOnPanic(Arc::clone(&self.verdict));
        self.thread(thread).spawn(async move {
            let mut task = pin!(task);
            _ = guard.0.cancel.clone().guard(|cx| task.as_mut().poll(cx).map(Ok)).await;
        });
    }

    fn add(self: &Arc<Self>, tensors: Vec<Tensor>) {
        // Those with no bands end here.
        let tensors = tensors.into_iter().filter(|tensor| tensor.bands.len() > 0);
        let mut tensors = VecDeque::from_iter(
            tensors.map(Arc::new).map(|it| (Arc::clone(&it), 0..it.bands.len())),
        );
        let bytes: u64 =
            tensors.iter().map(|(it, _)| Tensor::byte_count(&it.stored, &it.bands)).sum();
        let chunks = (bytes.div_ceil(self.chunk_bytes as u64) as usize).max(tensors.len().min(1));
        let mut state = self.state.lock();
        state.queue.append(&mut tensors);
        let stay = state.vacant.len().saturating_sub(chunks);
        let called = state.vacant.split_off(stay);
        drop(state);
        called.into_iter().for_each(|thread| self.spawn(thread, Arc::clone(self).run(thread)));
    }

    async fn run(self: Arc<Self>, thread: usize) {
        let mut lane = Lane::default();
        while let Some(chunk) = self.next_chunk(thread) {
            let ways = Vec::from_iter(chunk.iter().map(|task| (task, task.way(self.direction))));
            for run in ways.chunk_by(|(_, ours), (_, next)| ours.goes_with(next)) {
                let (tasks, way) = (Vec::from_iter(run.iter().map(|(task, _)| *task)), run[0].1);
                match (way, self.direction) {
                    (Way::Skip, _) => {}
                    (_, Direction::ToDevice) => lane.read(&tasks, way).await,
                    (_, Direction::FromDevice) => lane.write(&tasks, way).await,
                }
            }
            drop(ways);
            drop(chunk);
            // It gives up its heap before others have their turn, so that memory does not grow with their number.
            let is_wanted = self.thread(thread).has_jobs();
            if is_wanted || lane.heap.len().max(lane.unpacked.len()) > 2 * self.chunk_bytes {
                (lane.heap, lane.unpacked) = Default::default();
            }
            if is_wanted || self.verdict.cancel.is_cancelled() {
                yield_now().await;
            }
        }
    }

    /// Bands that follow each other in one file. After `None` the lane has left.
    fn next_chunk(&self, thread: usize) -> Option<Vec<Task>> {
        let (mut state, mut chunk) = (self.state.lock(), Vec::<Task>::new());
        while let Some((tensor, bands)) =
            state.queue.front_mut().filter(|_| chunk.len() < MOST_BANDS)
        {
            let bytes = tensor.bytes_of(bands.start);
            if let Some((first, last)) = chunk.first().zip(chunk.last())
                && (last.tensor.stored.file_id() != tensor.stored.file_id()
                    || last.bytes().end != bytes.start
                    || bytes.end - first.bytes().start > self.chunk_bytes as u64)
            {
                break;
            }
            chunk.extend(bands.next().map(|band| Task { tensor: Arc::clone(tensor), band }));
            // The chunk holds the tensor, so it does not end under the lock.
            if Range::is_empty(bands) {
                state.queue.pop_front();
            }
        }
        if chunk.is_empty() {
            state.vacant.push(thread);
        }
        Some(chunk).filter(|chunk| !chunk.is_empty())
    }
}

impl Task {
    /// Where the file has it, with any padding.
    pub fn bytes(&self) -> Range<u64> {
        self.tensor.bytes_of(self.band)
    }

    /// The same, counted from `start`.
    pub fn bytes_from(&self, start: u64) -> Range<usize> {
        let bytes = self.bytes();
        (bytes.start - start) as usize..(bytes.end - start) as usize
    }

    /// Where the file has neighbouring tasks, and how long they are together.
    pub fn span(tasks: &[&Self]) -> (u64, usize) {
        let start = tasks[0].bytes().start;
        (start, tasks[tasks.len() - 1].bytes_from(start).end)
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.tensor.members_of(self.band)
    }

    fn way(&self, direction: Direction) -> Way<'_> {
        let (tensor, members) = (&self.tensor, Vec::from_iter(self.members()));
        let len = Self::span(&[self]).1;
        if tensor.has_failed() {
            return Way::Skip;
        }
        if !members.iter().all(|member| member.share.is_straight()) {
            return Way::Heap;
        }
        if let Some(first) = members.iter().find(|member| !member.share.is_on_host()) {
            // A device that is lost may go on writing, so none is given another's staging to write.
            let is_alike =
                |it: &&Member| Arc::ptr_eq(&it.engine, &first.engine) && !it.share.is_on_host();
            let suits = direction == Direction::ToDevice || members.iter().all(is_alike);
            let room = tensor.reader.as_ref().map_or(len, |reader| reader.room_for(len));
            let fits = room <= first.engine.channel(direction).ring.chunk_bytes();
            return if suits && fits { Way::Slot(&first.engine) } else { Way::Heap };
        }
        let is_direct = tensor.reader.as_ref().is_some_and(|reader| reader.is_direct());
        let has_all =
            |it| tensor.segment(it, self.band, std::ptr::null()).is_some_and(|it| it.len == len);
        match members[..] {
            [only] if !is_direct && has_all(only) => Way::InPlace(only),
            _ => Way::Heap,
        }
    }
}

impl Way<'_> {
    /// Whether two neighbours can share one call of the system.
    fn goes_with(&self, next: &Self) -> bool {
        match (self, next) {
            (Self::Slot(ours), Self::Slot(theirs)) => std::ptr::eq(*ours, *theirs),
            (Self::Heap, Self::Heap) => true,
            _ => false,
        }
    }
}

/// The first `len` bytes of `memory`, which grows if it must.
pub(super) fn room_in(memory: &mut Vec<u8>, len: usize) -> std::io::Result<&mut [u8]> {
    memory.try_reserve_exact(len.saturating_sub(memory.len()))?;
    memory.resize(len.max(memory.len()), 0);
    Ok(&mut memory[..len])
}

/// Issues copies between a slot and leaves of one device, and tells each leaf's job. It gives the event that follows
/// whatever was enqueued. A refusal fails the members.
///
/// # Safety
/// Each copy is between the slot and bytes of its member's leaf that no other lane has, and on which the earlier work
/// has stopped. The caller keeps the slot from reuse until the event has been reached.
pub(super) async unsafe fn submit(
    direction: Direction,
    copies: &[(&Tensor, &Member, Op)],
) -> Option<Event> {
    let fail = |error: Error| {
        copies.iter().for_each(|(tensor, member, _)| tensor.fail_member(member, error.clone()));
    };
    let (engine, follows) = (&copies.first()?.1.engine, Frontier::default());
    let stream = engine.channel(direction).streams.borrow().await;
    let stream = stream.map_err(|refusal| fail(refusal.into())).ok()?;
    let ops = Vec::from_iter(copies.iter().map(|(.., op)| *op));
    // SAFETY: the caller's promise. Each job keeps its leaf until the event that it is told of.
    let event = match unsafe { stream.submit(&follows, &ops) } {
        Ok(event) => Some(event),
        Err(SubmitError { cause, enqueued, .. }) => {
            fail(cause.into());
            enqueued
        }
    };
    event.inspect(|event| copies.iter().for_each(|(_, member, _)| member.note(event)))
}

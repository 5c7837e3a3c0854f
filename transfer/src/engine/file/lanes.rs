//! The lanes of a load or a save, and the queue of bands that they take from.
//!
//! A lane is a task that takes the next *stretch* of neighbouring bands, and moves it a *chunk* at a time. No barrier
//! stands between stretches, and the transfers on one thread take turns.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use bufferry_backend::runtime::{Mutex, Pages, WorkQueue, yield_now};
use bufferry_backend::{Event, Frontier, Op, SubmitError};

use super::ending::Verdict;
use super::member::Member;
use super::task::{Task, Way};
use super::tensor::Tensor;
use crate::Error;
use crate::engine::Engine;
use crate::plan::Direction;

/// The most bands in a stretch, which bounds the copies of one submission.
const MOST_BANDS: usize = 256;
/// The most chunks in a stretch. Lanes that work close together fault on the same huge pages, and each then zeroes one.
const MOST_CHUNKS: u64 = 16;
/// A stretch is at most one part in this many of a lane's share of what is left, so that all end at about one time.
const STRETCHES_LEFT: u64 = 2;

/// What the lanes of one transfer share. Only its tasks hold it, so what they leave undone ends with the last of them.
pub(super) struct Lanes {
    engine: Arc<Engine>,
    direction: Direction,
    verdict: Arc<Verdict>,
    chunk_bytes: usize,
    state: Mutex<State>,
}

struct State {
    queue: VecDeque<Queued>,
    /// About the bytes of its bands.
    bytes: u64,
    /// The threads on which it has no lane.
    vacant: Vec<usize>,
}

/// A tensor whose leaves have no earlier work left.
struct Queued {
    tensor: Arc<Tensor>,
    /// Those that no lane has taken.
    bands: Range<usize>,
    /// Its padding is zeroed only at its turn, so that a load which is stopped earlier leaves the old values.
    needs_zeros: bool,
}

/// What a lane does next.
enum Work {
    Zero(Queued),
    /// Bands that follow each other in one file.
    Stretch(Vec<Task>),
}

/// What one lane keeps from chunk to chunk.
#[derive(Default)]
pub(super) struct Lane {
    /// The bytes as the file has them.
    pub heap: Heap,
    /// Packed elements, with a byte for each.
    pub unpacked: Heap,
    /// The copies from its last slots, oldest first.
    pub flights: VecDeque<Frontier>,
}

/// A lane's own memory, which grows when it must.
#[derive(Default)]
pub(super) struct Heap(Option<Pages>);

impl Lanes {
    pub fn start(
        engine: &Arc<Engine>,
        direction: Direction,
        verdict: &Arc<Verdict>,
        chunk_bytes: usize,
        tensors: Vec<Tensor>,
    ) {
        let state = State {
            queue: VecDeque::new(),
            bytes: 0,
            vacant: (0..engine.sizes.most_lanes).rev().collect(),
        };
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

    /// Tensors that have no bands end here.
    fn add(self: &Arc<Self>, tensors: Vec<Tensor>) {
        let queued = tensors.into_iter().filter(|it| it.bands.len() > 0).map(|tensor| {
            let (bands, needs_zeros) = (0..tensor.bands.len(), tensor.needs_zeros());
            Queued { tensor: Arc::new(tensor), bands, needs_zeros }
        });
        let mut queued = VecDeque::from_iter(queued);
        let lanes = queued.iter().map(|it| it.bands.len()).sum::<usize>().div_ceil(MOST_BANDS);
        let bytes: u64 = queued.iter().map(|it| it.tensor.byte_count()).sum();
        let lanes = lanes.max(bytes.div_ceil(self.chunk_bytes as u64) as usize);
        self.call_lanes(lanes, |state| {
            state.queue.append(&mut queued);
            state.bytes += bytes;
        });
    }

    /// Adds to the queue, and calls up to so many more lanes.
    fn call_lanes(self: &Arc<Self>, lanes: usize, add: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        add(&mut state);
        let stay = state.vacant.len().saturating_sub(lanes);
        let called = state.vacant.split_off(stay);
        drop(state);
        called.into_iter().for_each(|thread| self.spawn(thread, Arc::clone(self).run(thread)));
    }

    // Not an `async fn`, whose type the compiler could not tell to be `Send`, since a lane may call others.
    #[expect(clippy::manual_async_fn)]
    fn run(self: Arc<Self>, thread: usize) -> impl Future<Output = ()> + Send {
        async move {
            let mut lane = Lane::default();
            while let Some(work) = self.next(thread) {
                match work {
                    Work::Stretch(stretch) => self.carry(&mut lane, stretch).await,
                    Work::Zero(queued) => {
                        queued.tensor.zero().await;
                        let (lanes, queued) =
                            (queued.bands.len(), Queued { needs_zeros: false, ..queued });
                        self.call_lanes(lanes, |state| state.queue.push_front(queued));
                    }
                }
                // It gives up its heap before others have their turn, so that memory does not grow with their number.
                let is_wanted = self.thread(thread).has_jobs();
                if is_wanted {
                    (lane.heap, lane.unpacked) = Default::default();
                }
                if is_wanted || self.verdict.cancel.is_cancelled() {
                    yield_now().await;
                }
            }
        }
    }

    /// After `None` the lane has left.
    fn next(&self, thread: usize) -> Option<Work> {
        let (mut state, mut stretch) = (self.state.lock(), Vec::<Task>::new());
        if state.queue.front().is_some_and(|first| first.needs_zeros) {
            return state.queue.pop_front().map(Work::Zero);
        }
        let (chunk, lanes) = (self.chunk_bytes as u64, self.engine.sizes.most_lanes as u64);
        let longest = match state.queue.front().and_then(|first| first.tensor.reader.as_ref()) {
            Some(reader) if reader.needs_readahead() => chunk,
            _ => (state.bytes / lanes / STRETCHES_LEFT).clamp(chunk, MOST_CHUNKS * chunk),
        };
        while stretch.len() < MOST_BANDS
            && let Some(Queued { tensor, bands, needs_zeros: false }) = state.queue.front_mut()
        {
            let bytes = tensor.bytes_of(bands.start);
            if let Some((first, last)) = stretch.first().zip(stretch.last())
                && (last.tensor.stored.file_id() != tensor.stored.file_id()
                    || last.bytes().end != bytes.start
                    || bytes.end - first.bytes().start > longest)
            {
                break;
            }
            stretch.extend(bands.next().map(|band| Task { tensor: Arc::clone(tensor), band }));
            // The stretch holds the tensor, so it does not end under the lock.
            if Range::is_empty(bands) {
                state.queue.pop_front();
            }
            state.bytes = state.bytes.saturating_sub(bytes.end - bytes.start);
        }
        if stretch.is_empty() {
            state.vacant.push(thread);
            return None;
        }
        Some(Work::Stretch(stretch))
    }

    /// Each chunk is dropped as soon as it is done, since that may end its tensors.
    async fn carry(&self, lane: &mut Lane, stretch: Vec<Task>) {
        let mut stretch = VecDeque::from(stretch);
        while let Some(first) = stretch.front().filter(|_| !self.verdict.cancel.is_cancelled()) {
            let (way, start) = (first.way(self.direction), first.bytes().start);
            let fits = |next: &&Task| {
                next.bytes_from(start).end <= self.chunk_bytes
                    && way.goes_with(next, self.direction)
            };
            let chunk =
                Vec::from_iter([first].into_iter().chain(stretch.range(1..).take_while(fits)));
            match (way, self.direction) {
                (Way::Skip, _) => {}
                (_, Direction::ToDevice) => lane.read(&chunk, way).await,
                (_, Direction::FromDevice) => lane.write(&chunk, way).await,
            }
            let done = chunk.len();
            stretch.drain(..done);
        }
    }
}

impl Heap {
    /// So many bytes, which may be left from an earlier use.
    pub fn room(&mut self, len: usize) -> io::Result<&mut [u8]> {
        let enough = self.0.take().and_then(|mut it| (it.bytes_mut().len() >= len).then_some(it));
        let pages =
            enough.map_or_else(|| Pages::new(len), Ok).map_err(|_| io::ErrorKind::OutOfMemory)?;
        Ok(&mut self.0.insert(pages).bytes_mut()[..len])
    }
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

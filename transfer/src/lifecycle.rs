//! A manager's unfinished transfers: for counting them, for saying what they wait for, and for shutting down.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use bufferry_backend::Frontier;
use bufferry_backend::runtime::atomic::{AtomicBool, AtomicU64, Ordering};
use bufferry_backend::runtime::{Condvar, Mutex, MutexGuard};
use bufferry_shape::Shape;

use crate::order::{Gate, Label};
use crate::{Error, Result};

#[derive(Debug, Default)]
pub(crate) struct Lifecycle {
    closed: AtomicBool,
    /// How many transfers have left. It changes only under the lock.
    departures: AtomicU64,
    state: Mutex<State>,
    departed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    seats: Vec<Option<Entry>>,
    vacant: Vec<usize>,
    arrivals: u64,
    /// Threads that want to hear of each departure.
    watchers: usize,
}

#[derive(Clone, Debug)]
struct Entry {
    arrival: u64,
    label: Label,
    shape: Shape,
    gate: Gate,
    parked: Option<Waker>,
}

/// A running transfer's place in the [`Lifecycle`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat(usize);

impl State {
    fn running(&self) -> usize {
        self.seats.len() - self.vacant.len()
    }

    /// Returns the waker that was there, to be dropped outside the lock.
    fn set_parked(&mut self, seat: Seat, waker: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut self.seats[seat.0].as_mut()?.parked, waker)
    }
}

impl Lifecycle {
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.closed.load(Ordering::Acquire) { Err(Error::ShutDown) } else { Ok(()) }
    }

    /// Counts a transfer as running until a matching [`leave`](Self::leave).
    pub fn enter(&self, label: Label, shape: &Shape, gate: &Gate) -> Result<Seat> {
        let (shape, gate) = (shape.clone(), gate.clone());
        let mut state = self.state.lock();
        self.check_open()?;
        state.arrivals += 1;
        let entry = Entry { arrival: state.arrivals, label, shape, gate, parked: None };
        let seat = state.vacant.pop().unwrap_or_else(|| {
            state.seats.push(None);
            state.seats.len() - 1
        });
        state.seats[seat] = Some(entry);
        Ok(Seat(seat))
    }

    pub fn leave(&self, seat: Seat) {
        let mut state = self.state.lock();
        let entry = state.seats[seat.0].take();
        state.vacant.push(seat.0);
        self.departures.fetch_add(1, Ordering::Release);
        let is_watched = state.watchers > 0;
        drop((state, entry));
        if is_watched {
            self.departed.notify_all();
        }
    }

    /// Runs `attempt` until it is not `unlucky`, each time that a transfer has left. It gives up after `patience`,
    /// or once all that were running at the first try have left or wait for the user.
    #[inline]
    pub fn retry<T>(
        &self,
        patience: Duration,
        attempt: impl Fn() -> T,
        unlucky: impl Fn(&T) -> bool,
    ) -> T {
        let mut limits = None;
        loop {
            let seen = self.departures.load(Ordering::Acquire);
            let result = attempt();
            if !unlucky(&result) {
                return result;
            }
            let state = self.state.lock();
            let (newest, deadline) =
                *limits.get_or_insert((state.arrivals, Instant::now().checked_add(patience)));
            let may_leave = |entry: &Entry| entry.arrival <= newest && !entry.gate.needs_user();
            let has_moved = |_: &State| self.departures.load(Ordering::Relaxed) != seen;
            let is_last = !state.seats.iter().flatten().any(may_leave)
                || deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if is_last {
                let is_stale = has_moved(&state);
                drop(state);
                return if is_stale { attempt() } else { result };
            }
            if !self.watch(state, deadline, has_moved) {
                return result;
            }
        }
    }

    /// Sleeps until `done` holds after a departure, and says whether it did in time.
    fn watch(
        &self,
        mut state: MutexGuard<'_, State>,
        deadline: Option<Instant>,
        done: impl Fn(&State) -> bool,
    ) -> bool {
        state.watchers += 1;
        let mut state = self.departed.wait_until(state, deadline, &done);
        state.watchers -= 1;
        done(&state)
    }

    /// Waits for somebody else's work, unless the manager shuts down first.
    pub async fn park<T>(&self, seat: Seat, wait: impl Future<Output = T>) -> Result<T> {
        let mut wait = pin!(wait);
        let mut parked = false;
        let result = poll_fn(|cx| {
            if let Poll::Ready(output) = wait.as_mut().poll(cx) {
                return Poll::Ready(Ok(output));
            }
            parked = true;
            let _old = self.state.lock().set_parked(seat, Some(cx.waker().clone()));
            self.check_open()?;
            Poll::Pending
        })
        .await;
        if parked {
            let _old = self.state.lock().set_parked(seat, None);
        }
        result
    }

    /// How many transfers are running, and how many of those are parked.
    pub fn counts(&self) -> (usize, usize) {
        let state = self.state.lock();
        let parked = state.seats.iter().flatten().filter(|entry| entry.parked.is_some());
        (state.running(), parked.count())
    }

    pub fn waits(&self) -> Vec<Wait> {
        let entries: Vec<_> = self.state.lock().seats.iter().flatten().cloned().collect();
        entries.iter().map(Wait::of).collect()
    }

    /// Refuses new transfers, fails parked ones, and says whether the rest ended in time.
    pub fn close(&self, deadline: Instant) -> bool {
        let mut state = self.state.lock();
        self.closed.store(true, Ordering::Release);
        let parked: Vec<_> =
            state.seats.iter_mut().flatten().filter_map(|entry| entry.parked.take()).collect();
        drop(state);
        parked.into_iter().for_each(Waker::wake);
        self.watch(self.state.lock(), Some(deadline), |state| state.running() == 0)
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
    fn of(entry: &Entry) -> Self {
        let mut points: Frontier = entry.gate.after.clone();
        let promised =
            entry.gate.promised().iter().filter(|earlier| !earlier.order_into(&mut points));
        let mut waiting_for: Vec<_> = promised.map(|earlier| earlier.label().to_string()).collect();
        waiting_for.dedup();
        let unfinished = points.iter().filter(|event| event.status().is_none());
        waiting_for.extend(unfinished.map(|event| format!("{event:?}")));
        Self { waiter: entry.label.to_string(), shape: entry.shape.clone(), waiting_for }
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

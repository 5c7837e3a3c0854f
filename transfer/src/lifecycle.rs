//! A manager's unfinished transfers: for counting them, for saying what they wait for, and for shutting down.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};
use std::time::Instant;

use bufferry_backend::Frontier;
use bufferry_backend::runtime::{Condvar, Mutex};
use bufferry_shape::Shape;

use crate::order::{Gate, Label};
use crate::{Error, Result};

#[derive(Debug, Default)]
pub(crate) struct Lifecycle {
    closed: AtomicBool,
    state: Mutex<State>,
    idle: Condvar,
}

#[derive(Debug, Default)]
struct State {
    seats: Vec<Option<Entry>>,
    vacant: Vec<usize>,
}

#[derive(Clone, Debug)]
struct Entry {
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
        let entry = Entry { label, shape: shape.clone(), gate: gate.clone(), parked: None };
        let mut state = self.state.lock();
        self.check_open()?;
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
        let is_last = state.running() == 0;
        drop((state, entry));
        if is_last && self.check_open().is_err() {
            self.idle.notify_all();
        }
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
        let is_idle = |state: &State| state.running() == 0;
        is_idle(&self.idle.wait_until(self.state.lock(), Some(deadline), is_idle))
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

//! Lets those who wait for one resource watch it one at a time, in order.
//!
//! If all of them watched it, each release would wake them all, and a long queue would take quadratic time.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use super::Mutex;

/// The tickets that are out, each with its holder's waker unless it is at the front.
#[derive(Debug, Default)]
pub struct WaitQueue(Mutex<BTreeMap<u64, Option<Waker>>>);

/// A place in a queue, which is given up when this is dropped.
#[derive(Debug)]
pub struct Ticket<'a> {
    queue: &'a WaitQueue,
    number: u64,
}

impl WaitQueue {
    /// Joins the queue, and resolves at its front.
    pub async fn wait(&self) -> Ticket<'_> {
        let ticket = self.join();
        poll_fn(|cx| {
            let mut tickets = self.0.lock();
            if tickets.keys().next() == Some(&ticket.number) {
                return Poll::Ready(());
            }
            tickets.insert(ticket.number, Some(cx.waker().clone()));
            Poll::Pending
        })
        .await;
        ticket
    }

    fn join(&self) -> Ticket<'_> {
        let mut tickets = self.0.lock();
        let number = tickets.keys().next_back().map_or(0, |last| last + 1);
        tickets.insert(number, None);
        Ticket { queue: self, number }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut tickets = self.queue.0.lock();
        tickets.remove(&self.number);
        let front = tickets.values_mut().next().and_then(Option::take);
        drop(tickets);
        front.into_iter().for_each(Waker::wake);
    }
}

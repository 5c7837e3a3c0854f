//! A count of unfinished things, which a task or a thread can wait to see at zero.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use crate::sync::lock;

#[derive(Debug, Default)]
pub(super) struct Count(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    holds: usize,
    waiting: Vec<Waker>,
}

/// Counts until it is dropped.
#[derive(Debug)]
pub(super) struct Hold(Count);

impl Count {
    pub fn hold(&self) -> Hold {
        lock(&self.0).holds += 1;
        Hold(Self(Arc::clone(&self.0)))
    }

    pub async fn zero(&self) {
        poll_fn(|cx| {
            let mut state = lock(&self.0);
            if state.holds == 0 {
                return Poll::Ready(());
            }
            if !state.waiting.iter().any(|waker| waker.will_wake(cx.waker())) {
                state.waiting.push(cx.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        state.holds -= 1;
        let waiting =
            if state.holds == 0 { std::mem::take(&mut state.waiting) } else { Vec::new() };
        drop(state);
        waiting.into_iter().for_each(Waker::wake);
    }
}

/// The result of `future`, if it needs no waiting.
pub(super) fn at_once<T>(future: impl Future<Output = T>) -> Option<T> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => Some(result),
        Poll::Pending => None,
    }
}

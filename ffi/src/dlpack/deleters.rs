//! Runs the deleters of imported tensors.
//!
//! A Python producer's deleter needs the interpreter's lock, which a busy importer gives up only now and then. On a
//! device's callback thread they would pile up, and hold back every other callback. So they have a thread of their
//! own, and each import first runs those that the thread has not got to.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use crate::per_process::PerProcess;

/// How long the idle thread stays, so that steady work does not pay for a new one each time.
const LINGER: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Due {
    tensors: VecDeque<Box<dyn Send>>,
    has_thread: bool,
}

static DUE: PerProcess<Due> = PerProcess::new();

/// Drops `tensor` soon.
pub(super) fn add(tensor: impl Send + 'static) {
    let has_thread = DUE.update(|due| {
        due.tensors.push_back(Box::new(tensor));
        due.has_thread = due.has_thread
            || thread::Builder::new().name("bufferry-delete".into()).spawn(serve).is_ok();
        due.has_thread
    });
    if !has_thread {
        run_due();
    }
}

/// Runs no more deleters than are due now, so that other threads cannot keep the caller here.
pub(super) fn run_due() {
    let count = DUE.lock().tensors.len();
    std::iter::from_fn(|| DUE.lock().tensors.pop_front()).take(count).for_each(drop);
}

fn serve() {
    loop {
        let mut due = DUE.wait_until(Some(Instant::now() + LINGER), |due| !due.tensors.is_empty());
        let Some(tensor) = due.tensors.pop_front() else {
            due.has_thread = false;
            return;
        };
        drop(due);
        drop(tensor);
    }
}

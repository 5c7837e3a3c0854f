//! Calls the code of a program that may be shutting down.
//!
//! Python before 3.14 ends any thread that asks for its lock during shutdown, with `pthread_exit`. glibc does that by
//! unwinding, which aborts the process when it meets a `catch_unwind`. So we stop such a thread first, for good.

use std::cell::Cell;
use std::time::Instant;
use std::{mem, thread};

use crate::per_process::PerProcess;

#[derive(Default)]
struct Gate {
    is_closed: bool,
    running: usize,
}

static GATE: PerProcess<Gate> = PerProcess::new();

thread_local! {
    /// How many of the running callbacks this thread is inside.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// A pointer to a C function.
pub(crate) trait Callback: Copy {
    type Arguments;
    type Output;

    /// Calls it in a way that lets it unwind.
    ///
    /// # Safety
    /// The function may be called with these arguments.
    unsafe fn invoke(self, arguments: Self::Arguments) -> Self::Output;
}

macro_rules! callback {
    ($($name:ident: $kind:ident),*) => {
        impl<$($kind,)* R> Callback for unsafe extern "C" fn($($kind),*) -> R {
            type Arguments = ($($kind,)*);
            type Output = R;

            unsafe fn invoke(self, ($($name,)*): Self::Arguments) -> R {
                // SAFETY: the caller's promise, and a "C" function may be called as a "C-unwind" one.
                unsafe { mem::transmute::<Self, unsafe extern "C-unwind" fn($($kind),*) -> R>(self)($($name),*) }
            }
        }
    };
}

callback!(first: A);
callback!(first: A, second: B);
callback!(first: A, second: B, third: C);
callback!(first: A, second: B, third: C, fourth: D);
callback!(first: A, second: B, third: C, fourth: D, fifth: E);
callback!(first: A, second: B, third: C, fourth: D, fifth: E, sixth: F);

/// Dropped only if the thread is being ended.
struct StopThread;

impl Drop for StopThread {
    fn drop(&mut self) {
        GATE.update(|gate| gate.running = gate.running.saturating_sub(DEPTH.take()));
        loop {
            thread::park();
        }
    }
}

/// Calls a function that is work, and so runs even after [`stop`].
///
/// # Safety
/// As [`Callback::invoke`].
#[inline(never)]
pub(crate) unsafe fn run<F: Callback>(function: F, arguments: F::Arguments) -> F::Output {
    let guard = StopThread;
    // SAFETY: the caller's promise.
    let output = unsafe { function.invoke(arguments) };
    mem::forget(guard);
    output
}

/// Calls a function that only hears of something, unless [`stop`] has been called.
///
/// # Safety
/// As [`Callback::invoke`].
pub(crate) unsafe fn notify<F: Callback<Output = ()>>(function: F, arguments: F::Arguments) {
    match &mut *GATE.lock() {
        Gate { is_closed: true, .. } => return,
        Gate { running, .. } => *running += 1,
    }
    DEPTH.set(DEPTH.get() + 1);
    // SAFETY: the caller's promise.
    unsafe { run(function, arguments) };
    DEPTH.set(DEPTH.get() - 1);
    // If the function forked, the child has not counted it.
    GATE.update(|gate| gate.running = gate.running.saturating_sub(1));
}

/// Ends [`notify`] for good, and says whether other threads' calls had returned by the deadline.
pub(crate) fn stop(deadline: Option<Instant>) -> bool {
    GATE.lock().is_closed = true;
    let is_quiet = |gate: &Gate| gate.running <= DEPTH.get();
    is_quiet(&GATE.wait_until(deadline, is_quiet))
}

//! The driver's state, behind one lock, and the gate that every call passes.

mod exports;
mod faults;
mod free_bus;
mod graphs;
mod kernel;
mod memory;
pub(crate) mod settings;
mod streams;
mod thread;

use std::collections::HashSet;
use std::io::Write;
use std::sync::{LazyLock, Mutex, MutexGuard};

pub(crate) use exports::FUNCTIONS;

use crate::{Counters, code};

/// Nothing, or the `CUresult` of a failure.
type Outcome<T = ()> = Result<T, u32>;

const DEVICES: usize = 2;
/// Calls on the thread's own state, which go on working after a fatal error.
const THREAD_CALLS: [&str; 4] = [
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuCtxGetCurrent",
    "cuThreadExchangeStreamCaptureMode",
];

#[derive(Default)]
pub(crate) struct State {
    pub counters: Counters,
    pub faults: faults::Faults,
    pub streams: streams::Streams,
    graphs: graphs::Graphs,
    memory: memory::Regions,
    modules: kernel::Modules,
    /// Each device with another whose memory it has been given access to.
    peers: HashSet<(usize, usize)>,
}

impl State {
    pub fn reset_counters(&mut self) {
        let live = self.counters.live;
        self.counters = Counters {
            live,
            peak_copies_in_flight: live.copies,
            peak_pinned_bytes: live.pinned_bytes,
            ..Counters::default()
        };
    }
}

pub(crate) fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
        Mutex::new(State { faults: faults::Faults::from_environment(), ..State::default() })
    });
    STATE.lock().unwrap()
}

#[track_caller]
pub(crate) fn function_index(name: &str) -> usize {
    let bare = name.trim_end_matches("_v2");
    let found = FUNCTIONS.iter().position(|known| known.trim_end_matches("_v2") == bare);
    found.unwrap_or_else(|| panic!("the stand-in driver has no {name}"))
}

/// Counts a call, fails it if that is due, and otherwise runs it.
#[inline(never)] // Keeps a call on a free bus down to a few instructions.
fn gate(name: &str, call: impl FnOnce(MutexGuard<'static, State>) -> Outcome) -> u32 {
    static OWNER: LazyLock<u32> = LazyLock::new(std::process::id);
    if *OWNER != std::process::id() {
        return code::NOT_INITIALIZED;
    }
    if thread::is_in_host_function() {
        violation(&format!("{name} was called from a host function"));
    }
    let (mut state, function) = (state(), function_index(name));
    state.counters.calls.0[function] += 1;
    if !name.starts_with("cuGetError") {
        if let Some(code) = state.faults.due(function) {
            state.counters.faults_injected += 1;
            return code;
        }
        if state.faults.lost && !THREAD_CALLS.contains(&name) {
            return code::ILLEGAL_ADDRESS;
        }
    }
    call(state).err().unwrap_or(0)
}

fn require(condition: bool, code: u32) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

/// Ends the process over a mistake that a real driver need not report.
fn violation(what: &str) -> ! {
    _ = writeln!(std::io::stderr(), "stand-in driver: VIOLATION: {what}");
    std::process::abort()
}

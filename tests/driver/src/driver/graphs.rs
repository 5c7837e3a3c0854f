//! Graph capture and replay. A graph is one stream's work in order, and a replay enqueues that again.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUstream};

use super::kernel::Launch;
use super::memory::{Region, Side};
use super::streams::{FIRST_HANDLE, Latch};
use super::thread::{GLOBAL, RELAXED};
use super::{Outcome, State, require, thread, violation};
use crate::code;

#[derive(Clone)]
pub enum Node {
    Copy { to: Side, from: Side, len: usize },
    Fill { to: u64, byte: u8, len: usize },
    Kernel { function: usize, launch: Launch },
    Host { function: unsafe extern "C" fn(*mut c_void), data: usize },
}

#[derive(Clone, Default)]
struct Graph {
    nodes: Vec<Node>,
    /// What its nodes point into. A graph keeps none of it alive.
    memory: Vec<Weak<Region>>,
}

pub struct Capture {
    mode: u32,
    thread: u64,
    pub is_invalidated: bool,
    graph: Graph,
}

struct Executable {
    graph: Arc<Graph>,
    /// The end of its latest launch, which the next one follows on any stream.
    latest: Option<Latch>,
}

#[derive(Default)]
pub struct Graphs {
    graphs: HashMap<usize, Arc<Graph>>,
    executables: HashMap<usize, Executable>,
}

impl Capture {
    /// Whether it forbids the calling thread such calls as allocating, querying and waiting.
    pub fn forbids_unsafe_calls(&self) -> bool {
        let (callers_mode, is_own) = (thread::capture_mode(), self.thread == thread::id());
        callers_mode != RELAXED
            && self.mode != RELAXED
            && (is_own || callers_mode == GLOBAL && self.mode == GLOBAL)
    }
}

impl State {
    pub(super) fn begin_capture(&mut self, stream: CUstream, mode: u32) -> Outcome {
        require(mode <= RELAXED, code::INVALID_VALUE)?;
        require(stream.addr() >= FIRST_HANDLE, code::STREAM_CAPTURE_UNSUPPORTED)?;
        let capture = &mut self.streams.get(stream)?.capture;
        require(capture.is_none(), code::ILLEGAL_STATE)?;
        let (thread, graph) = (thread::id(), Graph::default());
        *capture = Some(Capture { mode, thread, is_invalidated: false, graph });
        Ok(())
    }

    /// A `CUstreamCaptureStatus`.
    pub(super) fn capture_status(&mut self, stream: CUstream) -> Outcome<u32> {
        let capture = self.streams.get(stream)?.capture.as_ref();
        Ok(capture.map_or(0, |capture| 1 + u32::from(capture.is_invalidated)))
    }

    pub(super) fn end_capture(&mut self, stream: CUstream) -> Outcome<CUgraph> {
        let capture = &mut self.streams.get(stream)?.capture;
        require(capture.is_some(), code::ILLEGAL_STATE)?;
        let may_end = |it: &mut Capture| it.mode == RELAXED || it.thread == thread::id();
        let capture = capture.take_if(may_end).ok_or(code::STREAM_CAPTURE_WRONG_THREAD)?;
        require(!capture.is_invalidated, code::STREAM_CAPTURE_INVALIDATED)?;
        let handle = self.streams.new_handle();
        self.graphs.graphs.insert(handle, Arc::new(capture.graph));
        self.counters.live.graphs += 1;
        Ok(ptr::without_provenance_mut(handle))
    }

    /// Gives work to the stream's capture if it has one, and says whether it did.
    pub(super) fn capture(
        &mut self,
        stream: CUstream,
        memory: &[Arc<Region>],
        node: impl FnOnce() -> Node,
    ) -> Outcome<bool> {
        let Some(capture) = &mut self.streams.get(stream)?.capture else { return Ok(false) };
        require(!capture.is_invalidated, code::STREAM_CAPTURE_INVALIDATED)?;
        capture.graph.nodes.push(node());
        capture.graph.memory.extend(memory.iter().map(Arc::downgrade));
        self.counters.captured_operations += 1;
        Ok(true)
    }

    pub(super) fn instantiate(&mut self, graph: CUgraph) -> Outcome<CUgraphExec> {
        self.streams.admit_unsafe_call()?;
        require(!graph.is_null(), code::INVALID_VALUE)?;
        let graph = Arc::clone(self.graphs.graphs.get(&graph.addr()).unwrap_or_else(|| dead()));
        let handle = self.streams.new_handle();
        self.graphs.executables.insert(handle, Executable { graph, latest: None });
        self.counters.live.graphs += 1;
        Ok(ptr::without_provenance_mut(handle))
    }

    pub(super) fn replay(&mut self, executable: CUgraphExec, stream: CUstream) -> Outcome {
        let Executable { graph, latest } = self.executable(executable)?;
        let (graph, latest) = (Arc::clone(graph), latest.clone());
        if graph.memory.iter().any(|region| region.strong_count() == 0) {
            violation("a graph is launched after its memory was freed");
        }
        // Graphs within graphs are not modelled, so this also ruins a capture of the stream.
        self.enqueue(stream, move || _ = latest.inspect(|latch| _ = latch.wait()))?;
        for node in graph.nodes.iter().cloned() {
            match node {
                Node::Copy { to, from, len } => self.copy(stream, vec![(to, from, len)]),
                Node::Fill { to, byte, len } => self.fill(stream, to, byte, len),
                Node::Kernel { function, launch } => {
                    self.launch(ptr::without_provenance_mut(function), stream, launch)
                }
                Node::Host { function, data } => self.call_on_host(stream, function, data),
            }?;
        }
        self.executable(executable)?.latest = Some(self.tail(stream)?);
        Ok(())
    }

    pub(super) fn destroy_graph(&mut self, graph: CUgraph) -> Outcome {
        require(!graph.is_null(), code::INVALID_VALUE)?;
        self.graphs.graphs.remove(&graph.addr()).unwrap_or_else(|| dead());
        self.counters.live.graphs -= 1;
        Ok(())
    }

    /// Launches that are queued still run.
    pub(super) fn destroy_executable(&mut self, executable: CUgraphExec) -> Outcome {
        self.executable(executable)?;
        self.graphs.executables.remove(&executable.addr());
        self.counters.live.graphs -= 1;
        Ok(())
    }

    fn executable(&mut self, executable: CUgraphExec) -> Outcome<&mut Executable> {
        require(!executable.is_null(), code::INVALID_VALUE)?;
        Ok(self.graphs.executables.get_mut(&executable.addr()).unwrap_or_else(|| dead()))
    }
}

fn dead() -> ! {
    violation("a dead graph is used")
}

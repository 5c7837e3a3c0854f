//! Registers each block with NIXL once, for as long as it lives.
//!
//! It is blocks that are registered and not the pool's segments, since those also hold buffers that nobody has offered.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bufferry::{Address, Block, Device, MemoryKind, RemoteError};
use tokio::sync::Notify;

use crate::lock;
use crate::nixl::{Agent, Memory, Registration, Space};
use crate::stats::Counter;

/// How soon the registration of a freed block ends.
const SWEEP: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Registry {
    agent: Arc<Agent>,
    device: Device,
    state: Mutex<State>,
    has_grown: Notify,
    pub made: Counter,
}

#[derive(Debug)]
struct State {
    /// By address. None overlap, since NIXL looks only at a range's nearest registration.
    entries: BTreeMap<Address, Entry>,
    gpu: GpuReach,
}

#[derive(Debug)]
struct Entry {
    block: Weak<Block>,
    end: Address,
    registration: Result<Arc<Registration>, RemoteError>,
}

/// Whether NIXL takes the device's own memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum GpuReach {
    Untried,
    Yes,
    No,
}

impl Registry {
    pub fn new(agent: &Arc<Agent>, device: &Device, stage_device_memory: bool) -> Self {
        // UCX itself would stage a GPU's memory for TCP, in much smaller pieces.
        let may_try = device.info().platform == "cuda" && !stage_device_memory && !agent.is_tcp();
        let gpu = if may_try { GpuReach::Untried } else { GpuReach::No };
        Self {
            agent: Arc::clone(agent),
            device: device.clone(),
            state: Mutex::new(State { entries: BTreeMap::new(), gpu }),
            has_grown: Notify::new(),
            made: Counter::default(),
        }
    }

    /// A block's registration, or why its bytes must be staged. Keep the block for as long as NIXL may use it.
    pub fn register(&self, block: &Arc<Block>) -> Result<Arc<Registration>, RemoteError> {
        let (start, end) = (block.address(), block.address().offset(block.size()));
        let is_host = is_host_memory(&self.device, block);
        let refusal = |problem: &str| Err(RemoteError::Endpoint(problem.into()));
        let mut state = lock(&self.state);
        if !is_host && state.gpu == GpuReach::No {
            return refusal("NIXL cannot reach the device's memory");
        }
        while let Some((&address, entry)) =
            state.entries.range(..end).next_back().filter(|(_, entry)| entry.end > start)
        {
            if entry.block.as_ptr() == Arc::as_ptr(block) {
                return entry.registration.clone();
            }
            if entry.block.strong_count() > 0 {
                // A slab and a part of it, or memory that was imported twice.
                return refusal("the memory is registered as another block");
            }
            state.entries.remove(&address);
        }

        let space = match is_host {
            // A number of its own keeps it apart from what a peer remembers of earlier blocks at this address.
            true => Space::Host(self.made.get()),
            false => Space::Gpu(self.device.info().ordinal as u64),
        };
        let memory = Memory { space, address: start.0, len: block.size() };
        // SAFETY: this is the block's memory, and the callers keep the block.
        let registration = unsafe { self.agent.register(memory) }.map(Arc::new);
        match &registration {
            Ok(_) => self.made.add(1),
            Err(error) => tracing::warn!(%error, ?memory, "staging memory that NIXL refuses"),
        }
        if !is_host && state.gpu == GpuReach::Untried {
            state.gpu = if registration.is_ok() { GpuReach::Yes } else { GpuReach::No };
        }
        let entry = Entry { block: Arc::downgrade(block), end, registration: registration.clone() };
        state.entries.insert(start, entry);
        self.has_grown.notify_one();
        registration
    }

    /// Ends the registrations of freed blocks. It never returns.
    pub async fn sweep(&self) {
        loop {
            if lock(&self.state).entries.is_empty() {
                self.has_grown.notified().await;
            }
            tokio::time::sleep(SWEEP).await;
            lock(&self.state).entries.retain(|_, entry| entry.block.strong_count() > 0);
        }
    }

    pub fn count(&self) -> usize {
        lock(&self.state).entries.values().filter(|entry| entry.registration.is_ok()).count()
    }

    pub fn clear(&self) {
        lock(&self.state).entries.clear();
    }
}

/// Whether the CPU may use a block's addresses.
pub fn is_host_memory(device: &Device, block: &Block) -> bool {
    block.kind() != MemoryKind::Device || device.info().host_addressable
}

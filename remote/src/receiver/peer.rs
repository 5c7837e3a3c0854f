//! What NIXL has been told of one sender.
//!
//! NIXL can forget a peer, but not one of its registrations. So when a new one clashes with a stale one, or too many have
//! piled up, the peer is forgotten and loaded anew, between reads.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex};

use bufferry::RemoteError;
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use crate::lock;
use crate::nixl::{Agent, Space};
use crate::protocol::Source;
use crate::staging::Reserve;

const MOST_REGISTRATIONS: usize = 4096;

#[derive(Debug)]
pub struct Peer {
    pub reserve: Reserve,
    agent: Arc<Agent>,
    name: CString,
    metadata: Vec<u8>,
    /// Each read holds this for reading.
    reads: Arc<RwLock<()>>,
    state: Mutex<State>,
}

#[derive(Debug)]
enum State {
    Unknown,
    /// The ends and the metadata of its registrations, by where they start.
    Loaded(BTreeMap<(Space, u64), (u64, Vec<u8>)>),
    /// NIXL has failed a call, and may have dropped the peer.
    Doubtful,
}

/// Keeps a peer loaded.
pub struct Loaded {
    _reading: OwnedRwLockReadGuard<()>,
    pub peer: Arc<Peer>,
}

impl Peer {
    pub fn new(agent: &Arc<Agent>, name: CString, metadata: Vec<u8>) -> Self {
        let (agent, state) = (Arc::clone(agent), Mutex::new(State::Unknown));
        Self { reserve: Reserve::default(), agent, name, metadata, reads: Arc::default(), state }
    }

    pub fn name(&self) -> &CStr {
        &self.name
    }

    /// Readies NIXL to read from `source`.
    pub async fn load(self: &Arc<Self>, source: &Source) -> Result<Loaded, RemoteError> {
        let mut reading = Arc::clone(&self.reads).read_owned().await;
        if !self.try_load(source)? {
            drop(reading);
            let alone = Arc::clone(&self.reads).write_owned().await;
            // Another piece may have made room meanwhile.
            if !self.try_load(source)? {
                // SAFETY: every read holds the lock.
                unsafe { self.forget() };
                self.try_load(source)?;
            }
            reading = alone.downgrade();
        }
        Ok(Loaded { _reading: reading, peer: Arc::clone(self) })
    }

    /// Has it loaded anew before the next read.
    pub fn doubt(&self) {
        *lock(&self.state) = State::Doubtful;
    }

    /// It gives `false` if the peer must be forgotten first.
    fn try_load(&self, Source { memory, metadata, .. }: &Source) -> Result<bool, RemoteError> {
        // An agent knows its own memory.
        if self.name == *self.agent.name() {
            return Ok(true);
        }
        let mut state = lock(&self.state);
        if matches!(*state, State::Unknown) {
            *state = State::Doubtful;
            self.tell_nixl(&self.metadata)?;
            *state = State::Loaded(BTreeMap::new());
        }
        let State::Loaded(known) = &mut *state else { return Ok(false) };
        let (start, end) = (memory.address, memory.address.saturating_add(memory.len as u64));
        let nearest = known.range((memory.space, 0)..(memory.space, end)).next_back();
        if let Some((&(_, known_start), (known_end, known))) =
            nearest.filter(|(_, it)| it.0 > start)
        {
            return Ok((known_start, *known_end, &known[..]) == (start, end, &metadata[..]));
        }
        if known.len() == MOST_REGISTRATIONS {
            return Ok(false);
        }
        known.insert((memory.space, start), (end, metadata.to_vec()));
        self.tell_nixl(metadata).inspect_err(|_| *state = State::Doubtful)?;
        Ok(true)
    }

    fn tell_nixl(&self, metadata: &[u8]) -> Result<(), RemoteError> {
        // SAFETY: it comes from a sender that speaks the protocol, and such a peer is trusted.
        match unsafe { self.agent.load(metadata) }? == self.name {
            true => Ok(()),
            false => Err(RemoteError::Endpoint("its metadata is another agent's".into())),
        }
    }

    /// # Safety
    /// No read from it is left.
    unsafe fn forget(&self) {
        let state = std::mem::replace(&mut *lock(&self.state), State::Unknown);
        if !matches!(state, State::Unknown) && self.name != *self.agent.name() {
            // SAFETY: the caller's promise.
            unsafe { self.agent.forget(&self.name) };
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // SAFETY: every read holds the peer.
        unsafe { self.forget() };
    }
}

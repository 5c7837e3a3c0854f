//! What NIXL has been told of each other endpoint.
//!
//! NIXL can forget a peer, but not one of its registrations. So when a new one clashes with a stale one, or too many have
//! piled up, the peer is forgotten and loaded anew, between requests.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, Weak};

use bufferry::RemoteError;
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use crate::lock;
use crate::nixl::{Agent, Space};
use crate::protocol::{Identity, Registered};
use crate::staging::Reserve;

const MOST_REGISTRATIONS: usize = 4096;

/// NIXL knows a peer once, whatever the connections to it, and a request may outlast those.
#[derive(Debug, Default)]
pub struct Peers(Mutex<HashMap<CString, Weak<Peer>>>);

impl Peers {
    pub fn get(&self, agent: &Arc<Agent>, Identity { name, metadata }: &Identity) -> Arc<Peer> {
        let mut peers = lock(&self.0);
        if let Some(peer) = peers.get(name).and_then(Weak::upgrade) {
            return peer;
        }
        let peer = Arc::new(Peer {
            reserve: Reserve::default(),
            agent: Arc::clone(agent),
            name: name.clone(),
            metadata: metadata.to_vec(),
            requests: Arc::default(),
            state: Mutex::new(State::Unknown),
        });
        peers.retain(|_, peer| peer.strong_count() > 0);
        peers.insert(name.clone(), Arc::downgrade(&peer));
        peer
    }
}

#[derive(Debug)]
pub struct Peer {
    /// For what comes from it.
    pub reserve: Reserve,
    agent: Arc<Agent>,
    name: CString,
    metadata: Vec<u8>,
    /// Each request holds this for reading.
    requests: Arc<RwLock<()>>,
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

/// Keeps a peer, and one of its registrations, loaded.
pub struct Loaded {
    _reading: OwnedRwLockReadGuard<()>,
    peer: Arc<Peer>,
    pub space: Space,
}

impl Loaded {
    pub fn agent(&self) -> &Arc<Agent> {
        &self.peer.agent
    }

    pub fn name(&self) -> &CStr {
        &self.peer.name
    }

    /// Has the peer loaded anew before the next request.
    pub fn doubt(&self) {
        *lock(&self.peer.state) = State::Doubtful;
    }
}

impl Peer {
    /// Readies NIXL to use some of the peer's memory.
    pub async fn load(self: &Arc<Self>, registered: &Registered) -> Result<Loaded, RemoteError> {
        let mut reading = Arc::clone(&self.requests).read_owned().await;
        if !self.try_load(registered)? {
            drop(reading);
            let alone = Arc::clone(&self.requests).write_owned().await;
            // Another piece may have made room meanwhile.
            if !self.try_load(registered)? {
                // SAFETY: every request holds the lock.
                unsafe { self.forget() };
                self.try_load(registered)?;
            }
            reading = alone.downgrade();
        }
        Ok(Loaded { _reading: reading, peer: Arc::clone(self), space: registered.memory.space })
    }

    /// It gives `false` if the peer must be forgotten first.
    fn try_load(&self, Registered { memory, metadata }: &Registered) -> Result<bool, RemoteError> {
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
        // SAFETY: it comes from an endpoint that speaks the protocol, and such a peer is trusted.
        match unsafe { self.agent.load(metadata) }? == self.name {
            true => Ok(()),
            false => Err(RemoteError::Endpoint("its metadata is another agent's".into())),
        }
    }

    /// # Safety
    /// No request with it is left.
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
        // SAFETY: every request holds the peer.
        unsafe { self.forget() };
    }
}

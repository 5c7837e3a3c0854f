//! A thin wrapper of NIXL's C library, on its UCX backend. It is public only for the benchmarks.

mod exit;
mod library;
mod reach;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use bufferry::RemoteError;
use serde::{Deserialize, Serialize};

pub use self::library::NIXL_VERSION;
use self::library::{AgentConfig, Handle, Library, Status};
use self::reach::Reach;
use crate::{EndpointOptions, lock};

type Result<T> = std::result::Result<T, RemoteError>;

/// What NIXL calls a memory type and a device id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Space {
    /// Host memory. The number is the caller's to choose, and ranges with different numbers never clash.
    Host(u64),
    /// The memory of the GPU with this ordinal.
    Gpu(u64),
}

impl Space {
    fn raw(self) -> (c_int, u64) {
        match self {
            Self::Host(region) => (library::HOST_MEMORY, region),
            Self::Gpu(ordinal) => (library::GPU_MEMORY, ordinal),
        }
    }
}

/// A range of one process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// Where it lives.
    pub space: Space,
    /// Its first byte.
    pub address: u64,
    /// Its length.
    pub len: usize,
}

/// Which way a request copies, numbered as NIXL does.
#[derive(Clone, Copy, Debug)]
pub enum Direction {
    /// From the peer.
    Read = 0,
    /// To the peer.
    Write = 1,
}

/// One copy of a request.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// This process's address.
    pub local: u64,
    /// The peer's address.
    pub remote: u64,
    /// Its length.
    pub len: usize,
}

/// One of NIXL's objects, with the function that destroys it.
struct Owned(Handle, unsafe extern "C" fn(Handle) -> Status);

// SAFETY: none of these objects belongs to a thread.
unsafe impl Send for Owned {}

impl Owned {
    /// # Safety
    /// If `create` succeeds, it has written a handle that `destroy` takes.
    unsafe fn new(
        what: &str,
        create: impl FnOnce(*mut Handle) -> Status,
        destroy: unsafe extern "C" fn(Handle) -> Status,
    ) -> Result<Self> {
        let mut handle = null_mut();
        check(create(&raw mut handle), what)?;
        Ok(Self(handle, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        unsafe { self.1(self.0) };
    }
}

fn check(status: Status, what: &str) -> Result<()> {
    if status == library::SUCCESS {
        return Ok(());
    }
    // The C library gives one status for most causes, and logs the rest.
    Err(RemoteError::Endpoint(format!(
        "NIXL could not {what} (status {status}; its log on stderr has the cause)"
    )))
}

/// The bytes that `get` returns in memory from `malloc`.
///
/// # Safety
/// If `get` succeeds, it has written their address and their length.
unsafe fn take_bytes(get: impl FnOnce(*mut *mut c_void, *mut usize) -> Status) -> Result<Vec<u8>> {
    let (mut data, mut len) = (null_mut(), 0);
    check(get(&raw mut data, &raw mut len), "describe this endpoint")?;
    // SAFETY: the caller's promise.
    unsafe {
        let bytes = std::slice::from_raw_parts(data.cast::<u8>(), len).to_vec();
        libc::free(data);
        Ok(bytes)
    }
}

/// This process, as NIXL and its peers know it. A thread of NIXL's serves the peers' requests.
pub struct Agent {
    library: &'static Library,
    /// `None` once it is closed. The lock is the only one around NIXL's calls.
    raw: Mutex<Option<Owned>>,
    name: CString,
    metadata: Vec<u8>,
    is_tcp: bool,
}

impl Agent {
    /// Loads NIXL if need be, and starts to listen where `options` allow.
    pub fn open(options: &EndpointOptions) -> Result<Arc<Self>> {
        let nixl = Library::get(options.nixl.as_deref())?;
        let name = format!("bufferry-{:032x}", u128::from_le_bytes(crate::secret()?));
        let name = CString::new(name).expect("hex digits are not NUL");
        // The thread sleeps until there is traffic, or for this long.
        let config = AgentConfig {
            progress_thread: true,
            progress_delay_us: 100_000,
            workers: 1,
            ..Default::default()
        };
        let reach = Reach::new(options.interface.as_deref());
        let (settings, is_tcp) = (reach.parameters()?, reach.is_tcp());
        // SAFETY: each call gets live handles and strings of the kinds that it takes.
        unsafe {
            let create = |out| (nixl.create_configured_agent)(name.as_ptr(), &config, out);
            let agent = Owned::new("make an agent", create, nixl.destroy_agent)?;
            let create = |out| (nixl.create_params)(out);
            let params = Owned::new("make a list", create, nixl.destroy_params)?;
            for (key, value) in settings {
                check((nixl.params_add)(params.0, key.as_ptr(), value.as_ptr()), "make a list")?;
            }
            // The agent owns the backend, and this is only a handle on it.
            let create = |out| (nixl.create_backend)(agent.0, c"UCX".as_ptr(), params.0, out);
            Owned::new("start UCX", create, nixl.destroy_backend).map_err(|error| {
                RemoteError::Endpoint(format!(
                    "{error}; check UCX_TLS and UCX_NET_DEVICES, of whose devices an endpoint with no interface uses only lo"
                ))
            })?;
            let metadata = take_bytes(|data, len| (nixl.get_local_md)(agent.0, data, len))?;
            let agent = Arc::new(Self {
                library: nixl,
                raw: Mutex::new(Some(agent)),
                name,
                metadata,
                is_tcp,
            });
            exit::close_at_exit(&agent);
            Ok(agent)
        }
    }

    /// The name that no other agent has.
    pub fn name(&self) -> &CStr {
        &self.name
    }

    /// What a peer must [load](Self::load) before that of any registration.
    pub fn metadata(&self) -> &[u8] {
        &self.metadata
    }

    /// Whether the best that it has for reaching a peer is TCP.
    pub fn is_tcp(&self) -> bool {
        self.is_tcp
    }

    /// Stops listening, and ends every registration. After this NIXL touches no memory for a peer, and all calls fail.
    pub fn close(&self) {
        *lock(&self.raw) = None;
    }

    fn call<T>(&self, call: impl FnOnce(&Library, Handle) -> Result<T>) -> Result<T> {
        let closed = || RemoteError::Endpoint("the endpoint is closed".into());
        call(self.library, lock(&self.raw).as_ref().ok_or_else(closed)?.0)
    }

    /// Lets NIXL and its peers use a range.
    ///
    /// # Safety
    /// The range is memory of its space. It stays alive for as long as any copy from it, or to it, may be under way.
    pub unsafe fn register(self: &Arc<Self>, memory: Memory) -> Result<Registration> {
        let list = memory.to_list(self.library)?;
        // SAFETY: the handles are live, and the caller vouches for the memory.
        self.call(|nixl, agent| unsafe {
            check((nixl.register_mem)(agent, list.0, null_mut()), "register memory")
        })?;
        let mut registration = Registration { agent: Arc::clone(self), memory, metadata: vec![] };
        // SAFETY: the handles are live.
        registration.metadata = self.call(|nixl, agent| unsafe {
            take_bytes(|data, len| {
                (nixl.get_local_partial_md)(agent, list.0, data, len, null_mut())
            })
        })?;
        Ok(registration)
    }

    /// Learns of a peer, or of one of its registrations, and gives the peer's name.
    ///
    /// # Safety
    /// The bytes are from an [`Agent`] or a [`Registration`]. UCX does not check them.
    pub unsafe fn load(&self, metadata: &[u8]) -> Result<CString> {
        // SAFETY: the caller's promise. The name comes in memory from `malloc`.
        self.call(|nixl, agent| unsafe {
            let mut name = null_mut();
            let status =
                (nixl.load_remote_md)(agent, metadata.as_ptr().cast(), metadata.len(), &mut name);
            check(status, "connect")?;
            let owned = CStr::from_ptr(name).to_owned();
            libc::free(name.cast());
            Ok(owned)
        })
    }

    /// Drops the connection to a peer, and all that was loaded of it.
    ///
    /// # Safety
    /// No [`Request`] with it is left.
    pub unsafe fn forget(&self, peer: &CStr) {
        // It fails if NIXL has dropped the peer already.
        // SAFETY: the caller's promise.
        _ = self
            .call(|nixl, agent| Ok(unsafe { (nixl.invalidate_remote_md)(agent, peer.as_ptr()) }));
    }

    /// Starts to copy between this agent's registered memory and a peer's. Over shared memory the call itself copies.
    ///
    /// # Safety
    /// The local ranges stay alive and registered until [`Request::poll`] is ready, even if the request is dropped: NIXL
    /// cannot stop one. For a read, nothing else uses them meanwhile.
    pub unsafe fn start(
        self: &Arc<Self>,
        direction: Direction,
        peer: &CStr,
        spaces: (Space, Space),
        segments: &[Segment],
    ) -> Result<Request> {
        // SAFETY: the caller's promise, which also holds for some of the segments.
        let post = |segments| unsafe { self.post(direction, peer, spaces, segments) };
        let request = post(segments)?;
        // NIXL stops at a segment that UCX refuses, and leaves the earlier ones in flight. Every request ends by flushing
        // the connection, so repeating the first segment waits for them. If that fails too, the connection is gone.
        if !matches!(request.status, library::SUCCESS | library::IN_PROGRESS)
            && segments.len() > 1
            && let Ok(mut flush) = post(&segments[..1])
        {
            flush.refusal = Some(request.status);
            return Ok(flush);
        }
        Ok(request)
    }

    /// # Safety
    /// As [`start`](Self::start).
    unsafe fn post(
        self: &Arc<Self>,
        direction: Direction,
        peer: &CStr,
        (local, remote): (Space, Space),
        segments: &[Segment],
    ) -> Result<Request> {
        let local = self.list(local, segments.iter().map(|it| (it.local, it.len)))?;
        let remote = self.list(remote, segments.iter().map(|it| (it.remote, it.len)))?;
        // SAFETY: the handles are live, and the caller vouches for the memory.
        let (request, status) = self.call(|nixl, agent| unsafe {
            let (create, kind, peer) = (nixl.create_xfer_req, direction as c_int, peer.as_ptr());
            let create = |out| create(agent, kind, local.0, remote.0, peer, out, null_mut());
            let request = Owned::new("prepare a copy", create, nixl.destroy_xfer_req)?;
            let status = (nixl.post_xfer_req)(agent, request.0, null_mut());
            Ok((request, status))
        })?;
        Ok(Request { agent: Arc::clone(self), request, status, refusal: None })
    }

    fn list(&self, space: Space, ranges: impl Iterator<Item = (u64, usize)>) -> Result<Owned> {
        let (nixl, (kind, id)) = (self.library, space.raw());
        // SAFETY: a list only notes numbers.
        unsafe {
            let create = |out| (nixl.create_xfer_dlist)(kind, out);
            let list = Owned::new("make a list", create, nixl.destroy_xfer_dlist)?;
            for (address, len) in ranges {
                check(
                    (nixl.xfer_dlist_add_desc)(list.0, address as usize, len, id),
                    "make a list",
                )?;
            }
            Ok(list)
        }
    }
}

impl Memory {
    fn to_list(self, nixl: &Library) -> Result<Owned> {
        let ((kind, id), address) = (self.space.raw(), self.address as usize);
        // SAFETY: a list only notes numbers.
        unsafe {
            let create = |out| (nixl.create_reg_dlist)(kind, out);
            let list = Owned::new("make a list", create, nixl.destroy_reg_dlist)?;
            let status = (nixl.reg_dlist_add_desc)(list.0, address, self.len, id, null(), 0);
            check(status, "make a list").map(|()| list)
        }
    }
}

/// Memory that NIXL may use, until this is dropped.
#[derive(Debug)]
pub struct Registration {
    agent: Arc<Agent>,
    memory: Memory,
    metadata: Vec<u8>,
}

impl Registration {
    /// The range.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// What a peer must [load](Agent::load) to use it.
    pub fn metadata(&self) -> &[u8] {
        &self.metadata
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        _ = self.agent.call(|nixl, agent| {
            let list = self.memory.to_list(nixl)?;
            // SAFETY: the handles are live.
            Ok(unsafe { (nixl.deregister_mem)(agent, list.0, null_mut()) })
        });
    }
}

/// A read or a write that has been started.
pub struct Request {
    agent: Arc<Agent>,
    request: Owned,
    status: Status,
    /// Set if it only waits for what is left of a request that was refused with this status.
    refusal: Option<Status>,
}

impl Request {
    /// Says whether it has ended, and helps it along. NIXL has nothing to sleep on.
    ///
    /// A failure after the start is an end on this side: UCX fails the whole connection, and with it each segment.
    pub fn poll(&mut self) -> Poll<Result<()>> {
        if self.status == library::IN_PROGRESS {
            let request = self.request.0;
            // SAFETY: the request is the agent's, and has not been released.
            let ask = |nixl: &Library, agent| Ok(unsafe { (nixl.get_xfer_status)(agent, request) });
            self.status = self.agent.call(ask)?;
        }
        match self.status {
            library::IN_PROGRESS => Poll::Pending,
            status => Poll::Ready(check(self.refusal.unwrap_or(status), "copy")),
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let request = self.request.0;
        // SAFETY: the request is the agent's, and is not used again.
        _ = self.agent.call(|nixl, agent| Ok(unsafe { (nixl.release_xfer_req)(agent, request) }));
    }
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Agent").field(&self.name).finish()
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").field("status", &self.status).finish()
    }
}

//! Opening and ending the endpoints through which buffers go to other processes.

use std::ffi::c_char;

use bufferry_remote::{Endpoint, EndpointOptions};

use super::arguments::{apply, deadline_or_never, required, text, write_text};
use super::call::{call, create, free};
use super::error::Result;
use super::text::read_path;
use super::versioned::Versioned;
use super::{BufferryError, BufferryManager};

/// Offers one device's buffers to other processes, and pulls theirs. docs/remote.md says whom it trusts.
#[derive(Debug)]
pub struct BufferryEndpoint(pub Endpoint);

/// The settings of an endpoint. A field that is zero keeps its default, so ask for the least with 1.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryEndpointOptions {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// The network interface to listen on, such as `eth0`. NIXL has no authentication, so trust all who can reach it.
    /// By default only this machine can.
    pub interface: *const c_char,
    /// The folder into which NIXL's wheel is installed. By default `$BUFFERRY_NIXL`, or else
    /// `~/.local/share/bufferry/nixl`. A process loads NIXL once, for its first endpoint.
    pub nixl: *const c_char,
    /// The pinned memory for staging in each direction, beyond 2 MiB for each peer. By default 64 MiB.
    pub staging_bytes: usize,
    /// New work is refused while more than this is held back for silent peers. By default 1 GiB.
    pub held_back_limit: usize,
    /// Not zero, to stage device memory through the host even if NIXL can reach it.
    pub stage_device_memory: i64,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryEndpointOptions {}

impl BufferryEndpointOptions {
    /// # Safety
    /// Each text is null or terminated.
    unsafe fn to_options(self) -> Result<EndpointOptions> {
        let mut options =
            EndpointOptions::default().stage_device_memory(self.stage_device_memory != 0);
        if !self.interface.is_null() {
            // SAFETY: the caller's promise.
            options = options.interface(unsafe { text(self.interface, "options.interface") }?);
        }
        if !self.nixl.is_null() {
            // SAFETY: the caller's promise.
            options = options.nixl(unsafe { read_path(self.nixl) }?);
        }
        Ok(apply(
            options,
            [
                (self.staging_bytes, EndpointOptions::staging_bytes),
                (self.held_back_limit, EndpointOptions::held_back_limit),
            ],
        ))
    }
}

/// What an endpoint has moved, and what it holds.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryEndpointStats {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// Offers that have not ended.
    pub offers: usize,
    /// Its own pulls that have not ended.
    pub pulls: usize,
    /// Bytes that peers have read. A small leaf counts with its padding.
    pub bytes_sent: u64,
    /// Bytes read from peers, counted likewise.
    pub bytes_received: u64,
    /// Those of both that passed through staging.
    pub bytes_staged: u64,
    /// Requests made of NIXL.
    pub reads: u64,
    /// Blocks and staging slots that are registered with NIXL.
    pub registrations: usize,
    /// Registrations made so far.
    pub registrations_made: u64,
    /// Staging memory held.
    pub staging_bytes: usize,
    /// Memory that cannot be used again yet, because a silent peer may still touch it.
    pub held_back_bytes: usize,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryEndpointStats {}

/// Loads NIXL, starts a thread, and listens. `options` may be null. It blocks while NIXL starts. Without NIXL it gives
/// `BUFFERRY_UNAVAILABLE`, and the message has the command that installs it.
///
/// Ownership: the caller frees `*endpoint`, and still `manager`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_endpoint_open(
    manager: Option<&BufferryManager>,
    options: *const BufferryEndpointOptions,
    endpoint: Option<&mut *mut BufferryEndpoint>,
) -> Option<Box<BufferryError>> {
    create(endpoint, "endpoint", || {
        // SAFETY: the header's rules.
        let options = unsafe { Versioned::read_or_default(options, "options")?.to_options() }?;
        Ok(BufferryEndpoint(Endpoint::with_options(&required(manager, "manager")?.0, options)?))
    })
}

/// Prints where it listens, such as `127.0.0.1:40123`. The other arguments are as in `bufferry_shape_print`.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_endpoint_address(
    endpoint: Option<&BufferryEndpoint>,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let address = required(endpoint, "endpoint")?.0.address();
        // SAFETY: the header's rules.
        unsafe { write_text(address, text, capacity, length) }
    })
}

/// Fills `stats`.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_endpoint_stats(
    endpoint: Option<&BufferryEndpoint>,
    stats: *mut BufferryEndpointStats,
) -> Option<Box<BufferryError>> {
    call(|| {
        let now = required(endpoint, "endpoint")?.0.stats();
        let filled = BufferryEndpointStats {
            struct_size: 0,
            offers: now.offers,
            pulls: now.pulls,
            bytes_sent: now.bytes_sent,
            bytes_received: now.bytes_received,
            bytes_staged: now.bytes_staged,
            reads: now.reads,
            registrations: now.registrations,
            registrations_made: now.registrations_made,
            staging_bytes: now.staging_bytes,
            held_back_bytes: now.held_back_bytes,
        };
        // SAFETY: the header's rules.
        unsafe { filled.write(stats, "stats") }
    })
}

/// Stops listening, refuses new work, and fails its offers and pulls with `BUFFERRY_CLOSED`. It then waits for the reads
/// that NIXL still has, which nothing can abort. After a timeout it may be called again.
///
/// Ownership: borrows; the endpoint must still be freed.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_endpoint_shutdown(
    endpoint: Option<&BufferryEndpoint>,
    timeout_ns: i64,
) -> Option<Box<BufferryError>> {
    call(|| Ok(required(endpoint, "endpoint")?.0.shutdown(deadline_or_never(timeout_ns))?))
}

/// Frees an endpoint without waiting. Its offers and pulls go on.
///
/// Ownership: takes `endpoint`.
/// Threads: exclusive use of `endpoint`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_endpoint_free(endpoint: Option<Box<BufferryEndpoint>>) {
    free(endpoint);
}

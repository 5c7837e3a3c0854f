//! Pulling what other processes offer.

use std::ptr;

use super::arguments::{deadline_or_never, required};
use super::call::{create, create_if_wanted};
use super::group::views_to_write;
use super::part::view_mut;
use super::{
    BufferryBuffer, BufferryBufferView, BufferryEndpoint, BufferryError, BufferryEvent,
    BufferryPart, BufferryTicket,
};

/// Starts to pull an offer into a new buffer, which can be given to consumers at once. Its leaves become ready as they
/// land. It blocks only as `bufferry_buffer_allocate` does, and for at most `timeout_ns`.
///
/// `done`, which may be null, can be cancelled. It and the leaves that have not landed fail with `BUFFERRY_TIMED_OUT`
/// once `timeout_ns` have passed, and with `BUFFERRY_EXPIRED`, `BUFFERRY_PEER_FAILED` or `BUFFERRY_PRODUCER_FAILED` if the
/// sender cannot deliver.
///
/// Ownership: the caller frees `*buffer` and `*done`, and may free `ticket` at once.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_pull(
    endpoint: Option<&BufferryEndpoint>,
    ticket: Option<&BufferryTicket>,
    timeout_ns: i64,
    buffer: Option<&mut *mut BufferryBuffer>,
    mut done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    if let Some(done) = &mut done {
        **done = ptr::null_mut();
    }
    create(buffer, "buffer", || {
        let (endpoint, ticket) = (required(endpoint, "endpoint")?, required(ticket, "ticket")?);
        let (buffer, transfer) = endpoint.0.pull(&ticket.0, deadline_or_never(timeout_ns))?;
        if let Some(done) = done {
            *done = Box::into_raw(Box::new(transfer.into()));
        }
        Ok(BufferryBuffer(buffer))
    })
}

/// Starts to pull an offer over a part with the ticket's shape, in any layout. `timeout_ns` and `done` are as in
/// `bufferry_pull`. It blocks only to allocate the temporary buffer that another layout or a region of short runs needs.
///
/// Ownership: the caller frees `*done`, and may free `ticket` at once.
/// Threads: exclusive use of `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_pull_into(
    endpoint: Option<&BufferryEndpoint>,
    ticket: Option<&BufferryTicket>,
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
    timeout_ns: i64,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create_if_wanted(done, || {
        let (endpoint, ticket) = (required(endpoint, "endpoint")?, required(ticket, "ticket")?);
        // SAFETY: the header's rules.
        let to = unsafe { view_mut(buffer, part) }?;
        Ok(endpoint.0.pull_into(&ticket.0, to, deadline_or_never(timeout_ns))?.into())
    })
}

/// As `bufferry_pull_into`, for `count` parts that share no byte. Their leaves, one after another, get the ticket's.
///
/// Ownership: the caller frees `*done`, and may free `ticket` at once.
/// Threads: exclusive use of each `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_pull_into_all(
    endpoint: Option<&BufferryEndpoint>,
    ticket: Option<&BufferryTicket>,
    parts: *const BufferryBufferView,
    count: usize,
    timeout_ns: i64,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create_if_wanted(done, || {
        let (endpoint, ticket) = (required(endpoint, "endpoint")?, required(ticket, "ticket")?);
        // SAFETY: the header's rules.
        let to = unsafe { views_to_write(parts, count, "parts") }?;
        Ok(endpoint.0.pull_into_all(&ticket.0, to, deadline_or_never(timeout_ns))?.into())
    })
}

//! Tickets, which a program carries from an offer to a pull.

use std::ffi::{c_char, c_void};
use std::ptr;

use bufferry_remote::Ticket;

use super::arguments::{array, required, write_text};
use super::call::{call, create, free};
use super::{BufferryError, BufferryShape};

/// The most bytes that a ticket has.
pub const BUFFERRY_TICKET_MAX_BYTES: usize = 4194304;
const _: () = assert!(BUFFERRY_TICKET_MAX_BYTES == Ticket::MAX_BYTES);

/// Names an offer and its shape. Whoever has its bytes may pull.
#[derive(Debug)]
pub struct BufferryTicket(pub Ticket);

/// Reads the ticket in the `size` bytes at `data`, which needs neither an endpoint nor NIXL. One that is cut or damaged
/// gives `BUFFERRY_INVALID_ARGUMENT`, and one of another version `BUFFERRY_UNSUPPORTED`.
///
/// Ownership: the caller frees `*ticket`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_ticket_from_bytes(
    data: *const c_void,
    size: usize,
    ticket: Option<&mut *mut BufferryTicket>,
) -> Option<Box<BufferryError>> {
    create(ticket, "ticket", || {
        // SAFETY: the header's rules.
        let bytes = unsafe { array(data.cast(), size, "data") }?;
        Ok(BufferryTicket(Ticket::from_bytes(bytes)?))
    })
}

/// The bytes to send to a receiver. `size`, which may be null, gets how many there are. A null `ticket` has none.
///
/// Ownership: they live as long as `ticket`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_ticket_as_bytes(
    ticket: Option<&BufferryTicket>,
    size: Option<&mut usize>,
) -> *const c_void {
    let bytes = ticket.map(|ticket| ticket.0.as_bytes());
    *size.unwrap_or(&mut 0) = bytes.map_or(0, <[u8]>::len);
    bytes.map_or(ptr::null(), |bytes| bytes.as_ptr().cast())
}

/// The shape of what is offered.
///
/// Ownership: the caller frees `*shape`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_ticket_shape(
    ticket: Option<&BufferryTicket>,
    shape: Option<&mut *mut BufferryShape>,
) -> Option<Box<BufferryError>> {
    create(shape, "shape", || Ok(BufferryShape(required(ticket, "ticket")?.0.shape().clone())))
}

/// Prints the address that a pull connects to, as `bufferry_endpoint_address` does.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_ticket_address(
    ticket: Option<&BufferryTicket>,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let address = required(ticket, "ticket")?.0.address();
        // SAFETY: the header's rules.
        unsafe { write_text(address, text, capacity, length) }
    })
}

/// Frees a ticket. Its offer and its pulls go on.
///
/// Ownership: takes `ticket`.
/// Threads: exclusive use of `ticket`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_ticket_free(ticket: Option<Box<BufferryTicket>>) {
    free(ticket);
}

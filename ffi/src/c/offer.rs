//! Offering buffers to other processes.

use std::time::Duration;

use bufferry_remote::{Offer, Terms};

use super::arguments::required;
use super::call::{call, create, free};
use super::error::{Failure, Result};
use super::group::{to_read, views};
use super::part::view;
use super::versioned::Versioned;
use super::{
    BufferryBuffer, BufferryBufferView, BufferryEndpoint, BufferryError, BufferryEvent,
    BufferryPart, BufferryTicket,
};

/// A part of a buffer that the holders of its ticket may pull.
#[derive(Debug)]
pub struct BufferryOffer(pub Offer);

/// An offer that stands until it expires or is withdrawn, however many pull it.
pub const BUFFERRY_UNLIMITED_PULLS: i64 = -1;

/// When an offer ends. A field that is zero keeps its default.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryTerms {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// How many complete pulls it serves, or `BUFFERRY_UNLIMITED_PULLS`. By default 1.
    pub pulls: i64,
    /// How long it stands, which is for ever if negative. By default 60 seconds.
    pub lifetime_ns: i64,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryTerms {}

impl BufferryTerms {
    fn to_terms(self) -> Result<Terms> {
        let terms = Terms::default();
        let terms = match usize::try_from(self.pulls) {
            Ok(0) => terms,
            Ok(pulls) => terms.pulls(pulls),
            Err(_) if self.pulls == BUFFERRY_UNLIMITED_PULLS => terms.unlimited_pulls(),
            Err(_) => {
                return Err(Failure::invalid(format_args!(
                    "`terms.pulls` is {}, which is neither a count nor BUFFERRY_UNLIMITED_PULLS",
                    self.pulls
                )));
            }
        };
        Ok(match self.lifetime_ns {
            0 => terms,
            lifetime => {
                terms.lifetime(lifetime.try_into().map_or(Duration::MAX, Duration::from_nanos))
            }
        })
    }
}

/// Offers a part of a buffer on the endpoint's device, whose data need not exist yet. `terms` may be null. It never
/// blocks. Until the offer has ended, writes to the part park and donation is refused, as for an export. Only a region of
/// short runs is copied instead.
///
/// Ownership: the caller frees `*offer`. The offer keeps the memory alive, so `buffer` may be freed at once.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_offer(
    endpoint: Option<&BufferryEndpoint>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    terms: *const BufferryTerms,
    offer: Option<&mut *mut BufferryOffer>,
) -> Option<Box<BufferryError>> {
    create(offer, "offer", || {
        // SAFETY: the header's rules.
        let terms = unsafe { Versioned::read_or_default(terms, "terms") }?.to_terms()?;
        let endpoint = &required(endpoint, "endpoint")?.0;
        // SAFETY: the header's rules.
        Ok(BufferryOffer(endpoint.offer(unsafe { view(buffer, part) }?, terms)?))
    })
}

/// As `bufferry_offer`, for `count` parts that may be of different buffers, such as one request's pages in each layer's
/// cache. The ticket's shape is the tuple of their shapes.
///
/// Ownership: the caller frees `*offer`, and may free the buffers at once.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_offer_all(
    endpoint: Option<&BufferryEndpoint>,
    parts: *const BufferryBufferView,
    count: usize,
    terms: *const BufferryTerms,
    offer: Option<&mut *mut BufferryOffer>,
) -> Option<Box<BufferryError>> {
    create(offer, "offer", || {
        // SAFETY: the header's rules.
        let terms = unsafe { Versioned::read_or_default(terms, "terms") }?.to_terms()?;
        let endpoint = &required(endpoint, "endpoint")?.0;
        // SAFETY: the header's rules.
        let parts = unsafe { views(parts, count, "parts", to_read) }?;
        Ok(BufferryOffer(endpoint.offer_all(parts, terms)?))
    })
}

/// The ticket that receivers need.
///
/// Ownership: the caller frees `*ticket`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_offer_ticket(
    offer: Option<&BufferryOffer>,
    ticket: Option<&mut *mut BufferryTicket>,
) -> Option<Box<BufferryError>> {
    create(ticket, "ticket", || Ok(BufferryTicket(required(offer, "offer")?.0.ticket().clone())))
}

/// An event that has its outcome when the offer no longer holds the memory: success after its pulls or a withdrawal,
/// and `BUFFERRY_EXPIRED` at the end of its lifetime. To cancel it is to withdraw the offer.
///
/// Ownership: the caller frees `*event`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_offer_event(
    offer: Option<&BufferryOffer>,
    event: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create(event, "event", || Ok(BufferryEvent(required(offer, "offer")?.0.event().clone())))
}

/// Refuses new pulls, and returns at once. Those under way go on.
///
/// Ownership: borrows; the offer must still be freed.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_offer_withdraw(
    offer: Option<&BufferryOffer>,
) -> Option<Box<BufferryError>> {
    call(|| required(offer, "offer").map(|offer| offer.0.withdraw()))
}

/// Frees the handle. The offer stands until its terms end it.
///
/// Ownership: takes `offer`.
/// Threads: exclusive use of `offer`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_offer_free(offer: Option<Box<BufferryOffer>>) {
    free(offer);
}

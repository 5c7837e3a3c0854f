//! The public face of offers and pulls.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use bufferry::{
    BufferView, BufferViewMut, Device, DynamicForm, Error, RemoteError, Result, Shape,
    ShapedBuffer, Transfer, TransferManager, TransferOptions,
};

use crate::places::has_short_runs;
use crate::receiver::Pull;
use crate::service::Service;
use crate::{EndpointOptions, EndpointStats, Offer, Terms, Ticket, sender};

/// Offers one device's buffers to other processes, and pulls theirs.
///
/// Clones share it, and any thread may use it. Dropping it never waits: it closes once its offers and pulls have ended.
#[derive(Clone)]
pub struct Endpoint {
    manager: TransferManager,
    handle: Arc<Handle>,
}

/// What the user's clones share, and the endpoint's tasks do not.
struct Handle {
    service: Arc<Service>,
    device: Device,
}

impl Endpoint {
    /// An endpoint for the processes of this machine. It loads NIXL, starts a thread, and listens on the loopback
    /// interface.
    ///
    /// # Errors
    /// [`RemoteError::Unavailable`], which says how to install NIXL.
    pub fn open(manager: &TransferManager) -> Result<Self> {
        Self::with_options(manager, EndpointOptions::default())
    }

    /// [`open`](Self::open), with these options.
    pub fn with_options(manager: &TransferManager, options: EndpointOptions) -> Result<Self> {
        let device = manager.device().clone();
        device.check()?;
        let service = Service::start(&device, options)?;
        Ok(Self { manager: manager.clone(), handle: Arc::new(Handle { service, device }) })
    }

    /// The manager that it was opened with.
    pub fn manager(&self) -> &TransferManager {
        &self.manager
    }

    /// Where it listens for receivers. Its tickets hold this.
    pub fn address(&self) -> SocketAddr {
        self.handle.service.address
    }

    /// Offers a buffer, a subtree or a region, whose data may still be to come. It never blocks.
    ///
    /// Until the offer has ended, it holds the view as an [`Export`](bufferry::Export) does: writes to it park, and
    /// donating it is refused. The buffer may be dropped.
    pub fn offer<'b>(&self, view: impl Into<BufferView<'b>>, terms: Terms) -> Result<Offer> {
        let view = view.into();
        self.admit(&view)?;
        view.shape().check_transferable()?;
        if terms.pulls == 0 {
            return Err(Error::InvalidUse("an offer must allow at least one pull".into()));
        }
        let form = view.dynamic_forms().next().unwrap_or_default();
        if has_short_runs(&view) || !has_form(&view, form) {
            let compact = self.manager.copy(view).to(&self.manager)?;
            return self.offer(&compact, terms);
        }
        sender::offer(&self.handle.service, &view, form, terms)
    }

    /// Starts to pull an offer into a new buffer of the ticket's shape. It waits only as
    /// [`allocate`](TransferManager::allocate) does, and at most until the deadline.
    ///
    /// The buffer can be used at once. Its leaves become ready as they land, and any failure goes both to them and to
    /// the transfer, which may be dropped unread. Leaves that are missing at the deadline fail with
    /// [`RemoteError::Deadline`].
    pub fn pull(&self, ticket: &Ticket, deadline: Instant) -> Result<(ShapedBuffer, Transfer)> {
        self.check_ticket(ticket)?;
        let mut buffer = allocate(&self.manager, ticket, deadline)?;
        let transfer = self.pull_into(ticket, &mut buffer, deadline)?;
        Ok((buffer, transfer))
    }

    /// Starts to [pull](Self::pull) an offer over a buffer, or part of one, after all earlier work on that.
    ///
    /// If the layouts differ, or the destination is a region of short runs, the data lands in a temporary buffer first,
    /// and all leaves become ready together.
    ///
    /// An error means that the call was refused and nothing has changed. After a later failure the leaves that had not
    /// landed cannot be read. Only a [cancellation](Transfer::cancel) leaves untouched ones their old value.
    pub fn pull_into<'b>(
        &self,
        ticket: &Ticket,
        to: impl Into<BufferViewMut<'b>>,
        deadline: Instant,
    ) -> Result<Transfer> {
        let (mut to, service) = (to.into(), &self.handle.service);
        let view = to.as_view();
        self.check_ticket(ticket)?;
        self.admit(&view)?;
        ticket.shape().check_compatible(view.shape()).map_err(|mismatch| Error::Mismatch {
            index: mismatch.index,
            from: mismatch.left,
            to: mismatch.right,
        })?;
        if has_same_bytes(ticket.shape(), view.shape())
            && has_form(&view, ticket.form())
            && !has_short_runs(&view)
        {
            let (transfer, pull) = Pull::new(service, ticket, &mut to, deadline)?;
            pull.start();
            return Ok(transfer);
        }

        let mut landing = allocate(&self.manager, ticket, deadline)?;
        if !has_form(&landing.as_view(), ticket.form()) {
            drop(landing);
            let options = TransferOptions::default().dynamic_form(ticket.form());
            let manager = TransferManager::with_options(self.handle.device.clone(), options)?;
            landing = allocate(&manager, ticket, deadline)?;
        }
        let (landed, pull) = Pull::new(service, ticket, &mut (&mut landing).into(), deadline)?;
        let copy = self.manager.copy(&landing).over(&self.manager, to)?;
        pull.start();
        // If the copy is cancelled, nobody needs the rest.
        copy.event().on_ready(move |_| landed.cancel());
        Ok(copy)
    }

    /// What it has moved, and what it holds. In a forked child it holds nothing.
    pub fn stats(&self) -> EndpointStats {
        let Handle { service, device } = &*self.handle;
        device.check_process().map_or_else(|_| EndpointStats::default(), |()| service.stats())
    }

    /// Refuses new work, fails its offers and pulls with [`Error::ShutDown`], and waits until it has closed NIXL and
    /// given back its memory.
    ///
    /// # Errors
    /// [`Error::TimedOut`] if a read from a silent peer is left at the deadline. This may be called again.
    pub fn shutdown(&self, deadline: Instant) -> Result<()> {
        self.handle.device.check_process()?;
        if self.handle.service.stop(deadline) { Ok(()) } else { Err(Error::TimedOut) }
    }

    fn admit(&self, view: &BufferView<'_>) -> Result<()> {
        let (found, expected) = (view.device(), &self.handle.device);
        expected.check()?;
        if found != expected {
            let (found, expected) = (format!("{found:#}"), format!("{expected:#}"));
            return Err(Error::WrongDevice { what: "buffer", found, expected });
        }
        self.handle.service.admit()
    }

    fn check_ticket(&self, ticket: &Ticket) -> Result<()> {
        let (service, address) = (&self.handle.service, ticket.address());
        self.handle.device.check()?;
        if service.is_local && !address.ip().is_loopback() {
            return Err(Error::Remote(RemoteError::Ticket(format!(
                "is from {address}, and this endpoint talks only to its own machine; open it with an interface"
            ))));
        }
        service.admit()
    }
}

fn allocate(manager: &TransferManager, ticket: &Ticket, deadline: Instant) -> Result<ShapedBuffer> {
    let deadline = manager.deadline().map_or(deadline, |own| own.min(deadline));
    manager.with_deadline(deadline).allocate(ticket.shape())
}

fn has_form(view: &BufferView<'_>, form: DynamicForm) -> bool {
    view.dynamic_forms().all(|own| own == form)
}

/// Whether two compatible shapes differ at most in their memory spaces.
fn has_same_bytes(left: &Shape, right: &Shape) -> bool {
    let placeless = |shape: &Shape| {
        let array = shape.as_array()?;
        array.with_layout(array.layout().clone().with_memory_space(0)).ok()
    };
    let is_same = |(left, right): (&Shape, &Shape)| {
        left == right || placeless(left).is_some_and(|left| Some(left) == placeless(right))
    };
    left.ptr_eq(right) || left.leaves().iter().zip(right.leaves()).all(is_same)
}

impl Drop for Handle {
    fn drop(&mut self) {
        // In a forked child the thread is gone, and may have held any lock.
        if self.device.check_process().is_ok() {
            self.service.stop_when_idle();
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "endpoint of {} at {}", self.handle.device, self.address())
    }
}

//! The public face of offers and pulls.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use bufferry::{
    BufferView, BufferViewMut, Device, Error, RemoteError, Result, Shape, ShapeIndex, ShapedBuffer,
    Transfer, TransferManager,
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::receiver::{self, Destination};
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

    /// A handle on the same endpoint whose waits for memory end at `deadline`, as with
    /// [`TransferManager::with_deadline`]. It is not the deadline of a pull.
    #[must_use = "only the handle that it returns has the deadline"]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        Self { manager: self.manager.with_deadline(deadline), handle: Arc::clone(&self.handle) }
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
        self.offer_as(view.shape(), std::slice::from_ref(&view), terms)
    }

    /// [`offer`](Self::offer) for several views at once, which may be of different buffers, such as the pages of one
    /// request in each layer's cache. The ticket's shape is the tuple of their shapes.
    pub fn offer_all<'b>(
        &self,
        views: impl IntoIterator<Item = BufferView<'b>>,
        terms: Terms,
    ) -> Result<Offer> {
        let views = Vec::from_iter(views);
        self.offer_as(&Shape::tuple(views.iter().map(|view| view.shape().clone()))?, &views, terms)
    }

    fn offer_as(&self, shape: &Shape, views: &[BufferView<'_>], terms: Terms) -> Result<Offer> {
        let _admitted = self.admit()?;
        views.iter().try_for_each(|view| view.check_device(&self.handle.device))?;
        shape.check_transferable()?;
        if terms.pulls == 0 {
            return Err(Error::InvalidUse("an offer must allow at least one pull".into()));
        }
        sender::offer(&self.handle.service, &self.manager, shape, views, terms)
    }

    /// Starts to pull an offer into a new buffer of the ticket's shape. It waits only as
    /// [`allocate`](TransferManager::allocate) does, and at most until the deadline.
    ///
    /// The buffer can be used at once. Its leaves become ready as they land, and any failure goes both to them and to
    /// the transfer, which may be dropped unread. Leaves that are missing at the deadline fail with
    /// [`RemoteError::Deadline`].
    pub fn pull(&self, ticket: &Ticket, deadline: Instant) -> Result<(ShapedBuffer, Transfer)> {
        let _admitted = self.admit_ticket(ticket)?;
        let mut buffer = receiver::allocate(&self.manager, ticket.shape(), deadline)?;
        let transfer = self.start_pull(ticket, &mut [(&mut buffer).into()], deadline)?;
        Ok((buffer, transfer))
    }

    /// Starts to [pull](Self::pull) an offer over a buffer, or part of one, after all earlier work on that.
    ///
    /// A leaf whose layout differs, or a region of short runs, lands in a temporary buffer and is copied from there.
    ///
    /// An error means that the call was refused and nothing has changed. After a later failure the leaves that had not
    /// landed cannot be read. Only a [cancellation](Transfer::cancel) leaves untouched ones their old value.
    pub fn pull_into<'b>(
        &self,
        ticket: &Ticket,
        to: impl Into<BufferViewMut<'b>>,
        deadline: Instant,
    ) -> Result<Transfer> {
        let to = to.into();
        let compatible = ticket.shape().check_compatible(to.as_view().shape());
        compatible.map_err(|found| receiver::mismatch(&ShapeIndex::root(), found))?;
        self.start_pull(ticket, &mut [to], deadline)
    }

    /// [`pull_into`](Self::pull_into) for several views at once. Their leaves, one after another, get the ticket's.
    pub fn pull_into_all<'b>(
        &self,
        ticket: &Ticket,
        to: impl IntoIterator<Item = BufferViewMut<'b>>,
        deadline: Instant,
    ) -> Result<Transfer> {
        let mut views = Vec::from_iter(to);
        receiver::check_leaves(ticket.shape(), &views)?;
        self.start_pull(ticket, &mut views, deadline)
    }

    /// The leaves of `views` are compatible with the ticket's.
    fn start_pull(
        &self,
        ticket: &Ticket,
        views: &mut [BufferViewMut<'_>],
        deadline: Instant,
    ) -> Result<Transfer> {
        let Handle { service, device } = &*self.handle;
        let _admitted = self.admit_ticket(ticket)?;
        views.iter().try_for_each(|view| view.as_view().check_device(device))?;
        let destination = Destination::new(&self.manager, ticket, views, deadline)?;
        Ok(receiver::pull(service, device, ticket, destination, deadline))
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

    fn admit(&self) -> Result<TaskTrackerToken> {
        self.handle.device.check()?;
        self.handle.service.admit()
    }

    fn admit_ticket(&self, ticket: &Ticket) -> Result<TaskTrackerToken> {
        let address = ticket.address();
        if self.handle.service.is_local && !address.ip().is_loopback() {
            return Err(Error::Remote(RemoteError::BadTicket(format!(
                "is from {address}, and this endpoint talks only to its own machine; open it with an interface"
            ))));
        }
        self.admit()
    }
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

//! The life of an offer: it holds its memory from the call until it has closed and its last reader has left.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bufferry::{
    BufferView, DefinitionEvent, DynamicForm, Error, Export, ExternalTransfer, RemoteError, Result,
    Transfer,
};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::places::Places;
use crate::plan::Plan;
use crate::service::Service;
use crate::stats::Gauge;
use crate::{Terms, Ticket, lock};

/// A buffer, or part of one, that other processes may pull. Dropping this handle leaves the offer standing.
#[derive(Debug)]
pub struct Offer {
    ticket: Ticket,
    done: Transfer,
}

impl Offer {
    /// What a receiver needs to pull it.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// Refuses new pulls, and returns at once. Those under way go on.
    pub fn withdraw(&self) {
        self.done.cancel();
    }

    /// Says when the offer has ended and let go of its memory. It succeeds after the pulls of its [`Terms`] or after a
    /// withdrawal, and fails with [`RemoteError::Expired`] if its lifetime ran out first. Cancelling it is a withdrawal.
    pub fn event(&self) -> &DefinitionEvent {
        self.done.event()
    }

    /// Blocks until the offer [has ended](Self::event). A sender that exits before then fails its receivers.
    pub fn wait(&self) -> Result<()> {
        self.event().wait()
    }
}

/// An endpoint's offers, by the bodies of their tickets.
#[derive(Debug, Default)]
pub struct Offers(Mutex<HashMap<Box<[u8]>, Arc<Offered>>>);

/// What the pulls of an offer share.
#[derive(Debug)]
pub struct Offered {
    pub plan: Plan,
    pub places: Places,
    /// The stretches that have their outcome, in the order in which they got it.
    pub produced: watch::Sender<Vec<(usize, Result<()>)>>,
    /// Cancelled when readers must leave.
    pub over: CancellationToken,
    pulls_left: watch::Sender<usize>,
    expiry: Instant,
    readers: TaskTracker,
    work: Arc<ExternalTransfer>,
}

/// Keeps an offer's memory from being written.
#[derive(Clone, Debug)]
pub struct Reader {
    // Declared first, so that the offer's own handle on the memory is the last.
    pub offered: Arc<Offered>,
    _token: TaskTrackerToken,
}

impl Offers {
    /// Admits a reader to the offer whose ticket has this body, if that is still open.
    pub fn admit(&self, body: &[u8]) -> Option<Reader> {
        let offers = lock(&self.0);
        let offered = offers.get(body).filter(|offered| offered.is_open())?;
        Some(Reader { offered: Arc::clone(offered), _token: offered.readers.token() })
    }
}

impl Offered {
    fn is_open(&self) -> bool {
        *self.pulls_left.borrow() > 0
            && !self.work.is_cancelled()
            && !self.over.is_cancelled()
            && Instant::now() < self.expiry
    }

    pub fn count_pull(&self) {
        self.pulls_left.send_modify(|left| *left = left.saturating_sub(1));
    }

    /// Resolves once it takes no new pull and has no reader.
    async fn fulfilled(&self) {
        let mut pulls_left = self.pulls_left.subscribe();
        tokio::select! {
            _ = pulls_left.wait_for(|left| *left == 0) => {}
            () = self.work.cancelled() => {}
        }
        self.readers.wait().await;
    }

    /// Notes the outcomes of the stretches as they come. It never returns.
    async fn watch_producers(&self, events: Vec<DefinitionEvent>) -> Result<()> {
        let outcome = |(stretch, event): (_, DefinitionEvent)| event.map(move |it| (stretch, it));
        let mut outcomes = FuturesUnordered::from_iter(events.into_iter().enumerate().map(outcome));
        while let Some(outcome) = outcomes.next().await {
            self.produced.send_modify(|produced| produced.push(outcome));
        }
        std::future::pending().await
    }
}

pub fn offer(
    service: &Arc<Service>,
    view: &BufferView<'_>,
    form: DynamicForm,
    terms: Terms,
) -> Result<Offer> {
    let export = view.export_runs()?;
    let (stretches, events) = view.definition_events().into_iter().unzip();
    let ticket = Ticket::new(service.address, view.shape(), stretches, form)?;
    let plan = Plan::new(view.shape(), ticket.stretches());
    let (done, work) = ExternalTransfer::new(view.device());
    let offered = Arc::new(Offered {
        places: Places::new(view, export.blocks(), &plan),
        plan,
        produced: watch::Sender::default(),
        over: service.closing.child_token(),
        pulls_left: watch::Sender::new(terms.pulls),
        expiry: Instant::now() + terms.lifetime,
        readers: TaskTracker::new(),
        work: Arc::new(work),
    });
    // A closed tracker still counts new readers, and can be waited for.
    offered.readers.close();
    // Here and not in the task, since the ticket may come back before that has run.
    lock(&service.offers.0).insert(ticket.body().into(), Arc::clone(&offered));
    let standing = Standing {
        offered,
        ticket: ticket.clone(),
        service: Arc::clone(service),
        _export: export,
        _counted: service.counters.offers.clone(),
    };
    service.spawn(standing.run(events));
    Ok(Offer { ticket, done })
}

/// An offer's hold on its memory, and its place in the table.
struct Standing {
    offered: Arc<Offered>,
    ticket: Ticket,
    service: Arc<Service>,
    _export: Export,
    _counted: Gauge,
}

impl Standing {
    async fn run(self, events: Vec<DefinitionEvent>) {
        let (offered, work) = (&self.offered, Arc::clone(&self.offered.work));
        let outcome = tokio::select! {
            biased;
            () = offered.fulfilled() => Ok(()),
            () = offered.over.cancelled() => Err(Error::ShutDown),
            () = sleep_until(offered.expiry.into()) => match *offered.pulls_left.borrow() {
                0 => Ok(()),
                _ => Err(RemoteError::Expired.into()),
            },
            never = offered.watch_producers(events) => never,
        };
        offered.over.cancel();
        offered.readers.wait().await;
        drop(self);
        work.finish(outcome);
    }
}

impl Drop for Standing {
    fn drop(&mut self) {
        // Nothing is confirmed after this, so the export may go.
        self.offered.over.cancel();
        lock(&self.service.offers.0).remove(self.ticket.body());
    }
}

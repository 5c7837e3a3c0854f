//! The life of an offer: it holds its memory from the call until it has closed and its last reader has left.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bufferry::{
    BufferView, DefinitionEvent, Error, Export, ExternalTransfer, RemoteError, Result, Shape,
    ShapedBuffer, Transfer, TransferManager,
};
use futures_util::future::OptionFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::places::{Places, has_short_runs};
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
    made: Instant,
    lifetime: Duration,
    readers: TaskTracker,
    work: Arc<ExternalTransfer>,
}

/// Keeps an offer's memory from being written.
#[derive(Clone, Debug)]
pub struct Reader {
    // Dropped before the token, so that no reader still holds the memory when the offer reports its end.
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
            && !self.time_left().is_zero()
    }

    fn time_left(&self) -> Duration {
        self.lifetime.saturating_sub(self.made.elapsed())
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
    async fn watch_producers(&self, producers: Vec<Option<DefinitionEvent>>) -> Result<()> {
        let outcome = |(stretch, producer)| {
            OptionFuture::from(producer).map(move |outcome| (stretch, outcome.unwrap_or(Ok(()))))
        };
        let mut outcomes =
            FuturesUnordered::from_iter(producers.into_iter().enumerate().map(outcome));
        while let Some(outcome) = outcomes.next().await {
            self.produced.send_modify(|produced| produced.push(outcome));
        }
        std::future::pending().await
    }
}

/// Offers the leaves of `views`, which are those of `shape`.
pub fn offer(
    service: &Arc<Service>,
    manager: &TransferManager,
    shape: &Shape,
    views: &[BufferView<'_>],
    terms: Terms,
) -> Result<Offer> {
    let copies = compact_copies(manager, views)?;
    let views = views.iter().zip(&copies);
    let views = Vec::from_iter(
        views.map(|(view, copy)| copy.as_ref().map_or_else(|| view.into(), BufferView::from)),
    );
    let form = views.iter().flat_map(BufferView::dynamic_forms).next().unwrap_or_default();

    let exports = views.iter().map(BufferView::export_runs).collect::<Result<Vec<_>>>()?;
    let (stretches, producers) = stretches(&views).into_iter().unzip();
    let ticket = Ticket::new(service.address, shape, stretches, form)?;
    let (plan, mut places) = (Plan::new(shape, ticket.stretches()), Places::default());
    let mut offsets = &plan.offsets[..];
    for (view, export) in views.iter().zip(&exports) {
        let (own, later) = offsets.split_at(view.shape().leaf_count());
        places.add(view, export.blocks(), own);
        offsets = later;
    }
    let (done, work) = ExternalTransfer::new(manager.device());
    let offered = Arc::new(Offered {
        places,
        plan,
        produced: watch::Sender::default(),
        over: service.closing.child_token(),
        pulls_left: watch::Sender::new(terms.pulls),
        made: Instant::now(),
        lifetime: terms.lifetime,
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
        _exports: exports,
        _counted: service.counters.offers.clone(),
    };
    service.spawn(standing.run(producers));
    Ok(Offer { ticket, done })
}

/// A copy of each view that cannot be sent as it lies: its runs are short, or the offer's dynamic arrays differ in form.
fn compact_copies(
    manager: &TransferManager,
    views: &[BufferView<'_>],
) -> Result<Vec<Option<ShapedBuffer>>> {
    let mut forms = views.iter().flat_map(BufferView::dynamic_forms);
    let are_mixed = forms.next().is_some_and(|first| forms.any(|form| form != first));
    let copy = |view: &BufferView<'_>| {
        let is_needed = has_short_runs(view) || are_mixed && !view.shape().is_static();
        is_needed.then(|| manager.copy(view).to(manager)).transpose()
    };
    views.iter().map(copy).collect()
}

/// The number of leaves in each stretch that is produced together, and its event unless its data is there.
fn stretches(views: &[BufferView<'_>]) -> Vec<(usize, Option<DefinitionEvent>)> {
    let mut stretches = Vec::new();
    let found = views.iter().flat_map(BufferView::definition_events);
    for (leaves, event) in found.filter(|(leaves, _)| *leaves > 0) {
        let is_there = matches!(event.status(), Some(Ok(())));
        match stretches.last_mut() {
            Some((earlier, None)) if is_there => *earlier += leaves,
            _ => stretches.push((leaves, Some(event).filter(|_| !is_there))),
        }
    }
    if stretches.is_empty() { vec![(0, None)] } else { stretches }
}

/// An offer's hold on its memory, and its place in the table.
struct Standing {
    offered: Arc<Offered>,
    ticket: Ticket,
    service: Arc<Service>,
    _exports: Vec<Export>,
    _counted: Gauge,
}

impl Standing {
    async fn run(self, producers: Vec<Option<DefinitionEvent>>) {
        let (offered, work) = (&self.offered, Arc::clone(&self.offered.work));
        let outcome = tokio::select! {
            biased;
            () = offered.fulfilled() => Ok(()),
            () = offered.over.cancelled() => Err(Error::ShutDown),
            () = sleep(offered.time_left()) => match *offered.pulls_left.borrow() {
                0 => Ok(()),
                _ => Err(RemoteError::Expired.into()),
            },
            never = offered.watch_producers(producers) => never,
        };
        offered.over.cancel();
        offered.readers.wait().await;
        drop(self);
        work.finish(outcome);
    }
}

impl Drop for Standing {
    fn drop(&mut self) {
        // Nothing is confirmed after this, so the exports may go.
        self.offered.over.cancel();
        lock(&self.service.offers.0).remove(self.ticket.body());
    }
}

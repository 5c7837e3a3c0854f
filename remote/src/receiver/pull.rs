//! The life of a pull: it asks for an offer, reads what the sender announces, and defines what the sender confirms.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bufferry::{
    BufferViewMut, Error, ExternalGroup, ExternalTransfer, ExternalWrite, RemoteError, Result,
    Transfer,
};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::yield_now;
use tokio::time::sleep_until;

use super::link::{Link, Session};
use super::read::Piece;
use crate::Ticket;
use crate::places::Places;
use crate::plan::Plan;
use crate::protocol::{Ending, News, Request, Source};
use crate::service::Service;
use crate::stats::Gauge;

/// A pull that has its destination, and has yet to be started.
pub struct Pull {
    service: Arc<Service>,
    ticket: Ticket,
    deadline: Instant,
    write: ExternalWrite,
    places: Places,
    plan: Plan,
    groups: Vec<ExternalGroup>,
    work: ExternalTransfer,
    counted: Gauge,
}

impl Pull {
    /// The destination has the bytes of the ticket's shape.
    pub fn new(
        service: &Arc<Service>,
        ticket: &Ticket,
        to: &mut BufferViewMut<'_>,
        deadline: Instant,
    ) -> Result<(Transfer, Self)> {
        let plan = Plan::new(ticket.shape(), ticket.stretches());
        let (write, groups) = to.write_externally(plan.groups.iter().map(|group| group.leaves))?;
        let places = Places::new(&to.as_view(), write.blocks(), &plan);
        let (transfer, work) = ExternalTransfer::new(to.as_view().device());
        let (service, ticket, counted) =
            (Arc::clone(service), ticket.clone(), service.counters.pulls.clone());
        Ok((
            transfer,
            Self { service, ticket, deadline, write, places, plan, groups, work, counted },
        ))
    }

    pub fn start(self) {
        Arc::clone(&self.service).spawn(self.run());
    }

    async fn run(self) {
        let Self { service, ticket, deadline, mut write, places, plan, groups, work, counted } =
            self;
        let mut ledger = Ledger::new(&plan, groups);
        let receiving = async {
            write.writable().await?;
            receive(&service, &ticket, deadline, &places, &mut ledger).await
        };
        let stopped = tokio::select! {
            biased;
            () = work.cancelled() => Err(Error::Cancelled),
            () = service.closing.cancelled() => Err(Error::ShutDown),
            () = sleep_until(deadline.into()) => Err(RemoteError::Deadline.into()),
            received = receiving => received,
        };
        // Whoever sees the outcome finds the memory free.
        drop((write, places, counted));
        work.finish(ledger.close(stopped));
    }
}

/// Returns once every group has landed or failed.
async fn receive(
    service: &Arc<Service>,
    ticket: &Ticket,
    deadline: Instant,
    places: &Places,
    ledger: &mut Ledger<'_>,
) -> Result<()> {
    let (session, mut inbox) = Session::new(service, ticket.address());
    let session = &Arc::new(session);
    let (link, pull, plan) = (&session.link, session.pull, ledger.plan);
    let patience = deadline.saturating_duration_since(Instant::now());
    link.send(Request::Pull { pull, offer: ticket.body().to_vec().into(), patience }).await;

    let mut reading = FuturesUnordered::new();
    // The pieces that have been read, by their first chunks.
    let mut unconfirmed = HashMap::<usize, Range<usize>>::new();
    while ledger.open_groups > 0 {
        let news = tokio::select! {
            biased;
            news = inbox.recv() => news.ok_or_else(|| link.failure())?,
            Some(read) = reading.next() => {
                let chunks: Range<usize> = read?;
                link.send(Request::Done { pull, chunk: chunks.start }).await;
                unconfirmed.insert(chunks.start, chunks);
                // Over shared memory a read blocks this thread, so the message must leave before the next.
                yield_now().await;
                continue;
            }
        };
        match news {
            News::Piece { chunks, source } => {
                if !ledger.claim(&chunks) || !is_whole_piece(plan, &chunks, source.as_ref()) {
                    return Err(link.broke_protocol("a piece does not fit the offer"));
                }
                let (bytes, holds) = (plan.bytes(&chunks), ledger.touch(&chunks));
                let is_of_large_leaf = plan.chunks[chunks.start].is_of_large_leaf;
                let piece = source.map(|source| Piece {
                    service,
                    session,
                    places,
                    bytes,
                    is_of_large_leaf,
                    source,
                    holds,
                });
                reading.push(async move {
                    if let Some(piece) = piece {
                        piece.read().await?;
                    }
                    Ok::<_, Error>(chunks)
                });
            }
            News::Confirmed { chunk } => {
                let unread = || link.broke_protocol("it confirmed a piece that has not been read");
                let chunks = unconfirmed.remove(&chunk).ok_or_else(unread)?;
                // SAFETY: the destination was writable before the first piece, and this piece's read has ended.
                unsafe { ledger.land(chunks) };
            }
            News::Failed { chunks, cause } => {
                if !ledger.claim(&chunks) {
                    return Err(link.broke_protocol("a failure does not fit the offer"));
                }
                ledger.fail(chunks, RemoteError::Source(cause).into());
            }
            News::Ended(ending) => return Err(error_of(ending, link).into()),
        }
    }
    Ok(())
}

/// Whether the chunks may travel together, and the source has just their bytes.
fn is_whole_piece(plan: &Plan, chunks: &Range<usize>, source: Option<&Source>) -> bool {
    let runs = source.map_or(&[][..], |source| &source.runs);
    let len = runs.iter().try_fold(0, |sum, (_, len)| len.checked_add(sum));
    plan.first_piece(chunks) == *chunks && len == Some(plan.bytes(chunks).len())
}

fn error_of(ending: Ending, link: &Link) -> RemoteError {
    match ending {
        Ending::Expired => RemoteError::Expired,
        Ending::Deadline => RemoteError::Deadline,
        Ending::ShutDown => link.problem("has shut its endpoint down".into()),
        Ending::Failed(cause) => link.problem(format!("could not send: {cause}")),
    }
}

/// How far each chunk and each group has come.
struct Ledger<'a> {
    plan: &'a Plan,
    /// The chunks that the sender has announced or failed. None may be twice.
    claimed: Vec<bool>,
    /// `None` for one that has landed or failed.
    groups: Vec<Option<OpenGroup>>,
    open_groups: usize,
    first_failure: Option<Error>,
}

struct OpenGroup {
    leaves: ExternalGroup,
    missing_chunks: usize,
    is_touched: bool,
}

impl<'a> Ledger<'a> {
    fn new(plan: &'a Plan, groups: Vec<ExternalGroup>) -> Self {
        let groups = Vec::from_iter(groups.into_iter().zip(&plan.groups).map(|(leaves, group)| {
            Some(OpenGroup { leaves, missing_chunks: group.chunks.len(), is_touched: false })
        }));
        let claimed = vec![false; plan.chunks.len()];
        Self { plan, claimed, open_groups: groups.len(), groups, first_failure: None }
    }

    /// Says whether these are new chunks of open groups.
    fn claim(&mut self, chunks: &Range<usize>) -> bool {
        let is_new = |claimed: &mut bool| !std::mem::replace(claimed, true);
        let claimed = self.claimed.get_mut(chunks.clone()).filter(|claimed| !claimed.is_empty());
        claimed.is_some_and(|claimed| claimed.iter_mut().all(is_new))
            && self.groups_of(chunks).iter().all(Option::is_some)
    }

    fn groups_of(&mut self, chunks: &Range<usize>) -> &mut [Option<OpenGroup>] {
        let all = &self.plan.chunks;
        &mut self.groups[all[chunks.start].group..=all[chunks.end - 1].group]
    }

    /// Notes that these chunks are about to be written.
    fn touch(&mut self, chunks: &Range<usize>) -> Vec<bufferry::WriteHold> {
        let touch = |group: &mut OpenGroup| {
            group.is_touched = true;
            group.leaves.hold()
        };
        self.groups_of(chunks).iter_mut().flatten().map(touch).collect()
    }

    /// # Safety
    /// The destination has become writable, and these claimed chunks have since been written.
    unsafe fn land(&mut self, chunks: Range<usize>) {
        for chunk in &self.plan.chunks[chunks] {
            let landed = self.groups[chunk.group].take_if(|group| {
                group.missing_chunks -= 1;
                group.missing_chunks == 0
            });
            if let Some(group) = landed {
                self.open_groups -= 1;
                // SAFETY: the caller's promise, for each of its chunks, since none is claimed twice.
                unsafe { group.leaves.finish() };
            }
        }
    }

    fn fail(&mut self, chunks: Range<usize>, error: Error) {
        let failed = self.groups_of(&chunks).iter_mut().filter_map(Option::take);
        self.open_groups -= failed.map(|group| group.leaves.fail(error.clone())).count();
        self.first_failure.get_or_insert(error);
    }

    /// Ends the groups that are left, and gives the pull's outcome.
    fn close(self, stopped: Result<()>) -> Result<()> {
        if let Err(error) = &stopped {
            for group in self.groups.into_iter().flatten() {
                match error {
                    // SAFETY: no piece of it was ever read.
                    Error::Cancelled if !group.is_touched => unsafe { group.leaves.withdraw() },
                    _ => group.leaves.fail(error.clone()),
                }
            }
        }
        self.first_failure.map_or(stopped, Err)
    }
}

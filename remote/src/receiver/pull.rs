//! The life of a pull: it asks for an offer, reads what the sender announces, and defines what the sender confirms.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bufferry::{Device, Error, ExternalTransfer, RemoteError, Result, Transfer};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::yield_now;
use tokio::time::sleep_until;

use super::Destination;
use super::ledger::Ledger;
use super::link::{Link, Session};
use super::piece::Piece;
use crate::Ticket;
use crate::places::Places;
use crate::plan::Plan;
use crate::protocol::{Ending, News, Request, Source};
use crate::service::Service;

pub fn pull(
    service: &Arc<Service>,
    device: &Device,
    ticket: &Ticket,
    destination: Destination,
    deadline: Instant,
) -> Transfer {
    let (transfer, work) = ExternalTransfer::new(device);
    let (own, ticket, counted) =
        (Arc::clone(service), ticket.clone(), service.counters.pulls.clone());
    service.spawn(async move {
        let outcome = run(&own, &ticket, destination, deadline, &work).await;
        drop(counted);
        work.finish(outcome);
    });
    transfer
}

async fn run(
    service: &Arc<Service>,
    ticket: &Ticket,
    Destination { plan, places, mut writes, groups, copies, before_copies }: Destination,
    deadline: Instant,
    work: &ExternalTransfer,
) -> Result<()> {
    let mut ledger = Ledger::new(&plan, groups);
    let interrupted = || async {
        tokio::select! {
            biased;
            () = work.cancelled() => {
                // Before their sources fail, so that their destinations keep their values.
                copies.iter().for_each(Transfer::cancel);
                Error::Cancelled
            }
            () = service.closing.cancelled() => Error::ShutDown,
            () = sleep_until(deadline.into()) => RemoteError::Deadline.into(),
        }
    };
    let receiving = async {
        for write in &mut writes {
            write.writable().await?;
        }
        for recorded in before_copies {
            recorded.await?;
        }
        receive(service, ticket, deadline, &places, &mut ledger).await
    };
    let stopped = tokio::select! {
        biased;
        error = interrupted() => Err(error),
        received = receiving => received,
    };
    // Whoever sees the outcome finds the memory free.
    drop((writes, places));
    ledger.close(stopped)?;

    let copied = async {
        for copy in &copies {
            copy.event().clone().await?;
        }
        Ok(())
    };
    tokio::select! {
        biased;
        copied = copied => copied,
        error = interrupted() => Err(error),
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
    let (session, mut inbox) = Session::new(service, ticket.address(), ledger.plan.stretches.len());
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
                let direct_block = places.direct_block(plan, &chunks);
                let piece = source.map(|source| Piece {
                    service,
                    session,
                    places,
                    first_chunk: chunks.start,
                    bytes,
                    direct_block,
                    source,
                    holds,
                });
                reading.push(async move {
                    if let Some(piece) = piece {
                        piece.fetch().await?;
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
                ledger.fail(chunks, RemoteError::Producer(cause).into());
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

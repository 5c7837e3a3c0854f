//! Serves one pull: announces pieces as they are produced, and confirms them once they have been read.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bufferry::{Block, Error, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::offer::Reader;
use super::write::Write;
use crate::nixl::Registration;
use crate::plan::CHUNK;
use crate::protocol::{Ending, MOST_PIECES, News, Registered, Source};
use crate::staging::Slot;

/// The bytes of one pull that may be announced and unread. It covers a millisecond of a 400 Gb/s link.
const WINDOW: usize = 64 << 20;

/// The most pieces in the window that need a slot.
const MOST_STAGED: usize = 8;

/// The chunks of the longest piece, so that several are in flight.
const LONGEST_PIECE: usize = WINDOW / 4 / CHUNK;

/// How long an offer stays for the receiver's `End`. Its user may exit next, with the last messages unwritten.
const LINGER: Duration = Duration::from_secs(1);

/// The characters of an error's text that are passed on.
const LONGEST_CAUSE: usize = 16 << 10;

/// What the receiver says about a pull.
#[derive(Debug)]
pub enum Progress {
    Write { chunk: usize, write: Box<Write> },
    Done { chunk: usize },
    End,
}

/// Why a pull stopped short.
enum Stop {
    /// The receiver has no read in flight.
    Left,
    Disconnected,
    ByUs(Ending),
}

impl Stop {
    fn failed(error: Error) -> Self {
        Self::ByUs(Ending::Failed(text(&error)))
    }

    fn unknown_piece() -> Self {
        Self::ByUs(Ending::Failed("it has announced no such piece".into()))
    }
}

/// A piece that the receiver may be reading.
struct Lease {
    len: usize,
    /// Its part of the window.
    weight: usize,
    /// `None` if it has no bytes.
    memory: Option<Leased>,
}

struct Leased {
    block: Arc<Block>,
    source: Source,
    /// If the block is one of staging.
    slot: Option<Slot>,
}

impl Leased {
    fn new(block: &Arc<Block>, registration: &Registration, runs: Vec<(u64, usize)>) -> Self {
        let source = Source { within: Registered::of(registration), runs };
        Self { block: Arc::clone(block), source, slot: None }
    }

    fn staged(slot: Slot, len: usize) -> Self {
        let unowned =
            Self::new(slot.block(), slot.registration(), vec![(slot.block().address().0, len)]);
        Self { slot: Some(slot), ..unowned }
    }
}

pub async fn serve(
    connection: Arc<Connection>,
    pull: u64,
    reader: Reader,
    mut inbox: mpsc::Receiver<Progress>,
    patience: Duration,
) {
    let (service, mut leases) = (&connection.service, HashMap::new());
    let mut serving =
        Serving { connection: &connection, pull, reader: &reader, leases: &mut leases };
    let outcome = tokio::select! {
        biased;
        () = service.closing.cancelled() => Err(Stop::ByUs(Ending::ShutDown)),
        () = reader.offered.over.cancelled() => Err(Stop::ByUs(Ending::Expired)),
        () = sleep(patience) => Err(Stop::ByUs(Ending::Deadline)),
        outcome = serving.run(&mut inbox) => outcome,
    };
    let ending = match outcome {
        Ok(()) => {
            reader.offered.count_pull();
            _ = timeout(LINGER, hears_end(&mut inbox)).await;
            return;
        }
        Err(Stop::Left) => return,
        Err(Stop::Disconnected) => None,
        Err(Stop::ByUs(ending)) => Some(ending),
    };

    // The bytes may now change, since nothing more is confirmed. But a read of freed memory could crash this process.
    // A slot is never freed, and a write of our own holds its block itself.
    let held = Vec::from_iter(leases.into_values().filter_map(|Lease { len, memory, .. }| {
        let at_risk = memory.filter(|memory| memory.slot.is_none() && !service.agent.is_tcp())?;
        Some(service.held_back.hold(at_risk.block, len))
    }));
    drop(reader);
    if let Some(ending) = ending {
        connection.tell(pull, News::Ended(ending)).await;
    }
    if !held.is_empty() && !hears_end(&mut inbox).await {
        sleep(connection.aftermath()).await;
    }
}

/// Waits for `End`. It gives `false` if the connection ends first.
async fn hears_end(inbox: &mut mpsc::Receiver<Progress>) -> bool {
    while let Some(progress) = inbox.recv().await {
        if matches!(progress, Progress::End) {
            return true;
        }
    }
    false
}

struct Serving<'a> {
    connection: &'a Connection,
    pull: u64,
    reader: &'a Reader,
    /// By their first chunks.
    leases: &'a mut HashMap<usize, Lease>,
}

impl Serving<'_> {
    /// Returns once every chunk has been confirmed or has failed.
    async fn run(&mut self, inbox: &mut mpsc::Receiver<Progress>) -> Result<(), Stop> {
        let (connection, reader) = (self.connection, self.reader);
        let (service, plan) = (&connection.service, &reader.offered.plan);
        let (mut produced, mut seen) = (reader.offered.produced.subscribe(), 0);
        let mut ready = VecDeque::<Range<usize>>::new();
        let (mut staging, mut writing) = (FuturesUnordered::new(), FuturesUnordered::new());
        let mut room = WINDOW;
        loop {
            let news = produced.borrow_and_update()[seen..].to_vec();
            seen += news.len();
            for (stretch, outcome) in news {
                let chunks = plan.stretches[stretch].clone();
                match (outcome, ready.back_mut()) {
                    (Ok(()), Some(last)) if last.end == chunks.start => last.end = chunks.end,
                    (Ok(()), _) => ready.push_back(chunks),
                    (Err(error), _) => {
                        self.tell(News::Failed { chunks, cause: text(&error) }).await
                    }
                }
            }

            while let Some(rest) = ready.front_mut() {
                let (chunks, direct) = self.next_piece(rest);
                let len = plan.bytes(&chunks).len();
                let is_staged = direct.is_none() && len > 0;
                let needs_slot = is_staged || service.agent.is_tcp();
                // A short piece counts as a longer one, so that the window also bounds the number of pieces.
                let weight = len.max(WINDOW / if needs_slot { MOST_STAGED } else { MOST_PIECES });
                let Some(left) = room.checked_sub(weight) else { break };
                (room, rest.start) = (left, chunks.end);
                if rest.start == rest.end {
                    ready.pop_front();
                }
                if is_staged {
                    staging.push(async move {
                        let slot = stage(connection, reader, plan.bytes(&chunks)).await?;
                        Ok((chunks, weight, Leased::staged(slot, len)))
                    });
                } else {
                    self.announce(chunks, weight, direct).await;
                }
            }
            if seen == plan.stretches.len() && room == WINDOW {
                return Ok(());
            }

            tokio::select! {
                biased;
                progress = inbox.recv() => match progress.ok_or(Stop::Disconnected)? {
                    Progress::Write { chunk, write } => {
                        let lease = self.leases.get(&chunk).and_then(|lease| lease.memory.as_ref());
                        let Leased { block, source, .. } = lease.ok_or_else(Stop::unknown_piece)?;
                        writing.push(write.run(Arc::clone(block), source.clone()));
                    }
                    Progress::Done { chunk } => {
                        let lease = self.leases.remove(&chunk).ok_or_else(Stop::unknown_piece)?;
                        room += lease.weight;
                        service.counters.bytes_sent.add(lease.len);
                        self.tell(News::Confirmed { chunk }).await;
                    }
                    Progress::End => return Err(Stop::Left),
                },
                Some(written) = writing.next() => written.map_err(Stop::failed)?,
                Some(staged) = staging.next() => {
                    let (chunks, weight, memory) = staged.map_err(Stop::failed)?;
                    self.announce(chunks, weight, Some(memory)).await;
                    // The receiver can read this piece while the next is copied.
                    yield_now().await;
                }
                _ = produced.changed() => {}
            }
        }
    }

    /// The first chunks of `ready`, and where the receiver finds them if they need no staging.
    fn next_piece(&self, ready: &Range<usize>) -> (Range<usize>, Option<Leased>) {
        let (plan, places) = (&self.reader.offered.plan, &self.reader.offered.places);
        let (service, longest) = (&self.connection.service, plan.first_piece(ready));
        let limit = |chunks: usize| match plan.chunks[longest.start].is_of_large_leaf {
            true => longest.start..longest.end.min(longest.start + chunks),
            false => longest.clone(),
        };
        let chunks = limit(if service.agent.is_tcp() { 1 } else { LONGEST_PIECE });
        let direct = places.direct_block(plan, &chunks).and_then(|block| {
            let registration = service.registry.register(block).ok()?;
            let runs = places.runs(plan.bytes(&chunks)).map(|run| (run.address.0, run.len));
            Some(Leased::new(block, &registration, runs.collect()))
        });
        (if direct.is_some() { chunks } else { limit(1) }, direct)
    }

    async fn announce(&mut self, chunks: Range<usize>, weight: usize, memory: Option<Leased>) {
        let len = self.reader.offered.plan.bytes(&chunks).len();
        let source = memory.as_ref().map(|memory| memory.source.clone());
        self.leases.insert(chunks.start, Lease { len, weight, memory });
        self.tell(News::Piece { chunks, source }).await;
    }

    async fn tell(&self, news: News) {
        self.connection.tell(self.pull, news).await;
    }
}

/// A slot that holds these bytes of the offer, which have been produced.
async fn stage(connection: &Connection, reader: &Reader, bytes: Range<usize>) -> Result<Slot> {
    let service = &connection.service;
    let slot = service.outgoing.take(&connection.reserve, &service.registry).await?;
    // SAFETY: a reader keeps writers away.
    unsafe { slot.copy(service, &reader.offered.places, bytes, reader.clone()) }.await
}

fn text(error: &Error) -> String {
    error.to_string().chars().take(LONGEST_CAUSE).collect()
}

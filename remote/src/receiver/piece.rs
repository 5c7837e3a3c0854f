//! Fetches one piece, straight into the destination or through staging.

use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use bufferry::{Block, Error, RemoteError, Result, WriteHold};
use futures_util::future::try_join_all;

use super::link::Session;
use crate::flight::{Flight, see_through};
use crate::nixl::{Direction, Segment, Space};
use crate::places::Places;
use crate::plan::CHUNK;
use crate::protocol::{Identity, Registered, Request, Source, Written};
use crate::service::Service;
use crate::staging::Slot;

/// A piece that the sender has announced, for a destination that may be written.
pub struct Piece<'a> {
    pub service: &'a Arc<Service>,
    pub session: &'a Arc<Session>,
    pub places: &'a Places,
    pub first_chunk: usize,
    pub bytes: Range<usize>,
    /// The destination's block, unless the piece must be staged.
    pub direct_block: Option<&'a Arc<Block>>,
    /// Its runs are as long as `bytes`.
    pub source: Source,
    /// Those of the groups that it is for.
    pub holds: Vec<WriteHold>,
}

impl Piece<'_> {
    /// It may be dropped at any point: work that cannot be stopped keeps what it needs.
    pub async fn fetch(self) -> Result<()> {
        let (link, registry) = (&self.session.link, &self.service.registry);
        let sender_writes = link.sender()?.writes;
        if sender_writes && self.bytes.len() > CHUNK {
            return Err(link.broke_protocol("a piece does not fit a slot"));
        }
        let block = self.direct_block.filter(|_| !sender_writes);
        let direct = block.and_then(|block| Some((block, registry.register(block).ok()?)));
        match direct {
            Some((block, registration)) => {
                let runs = self.places.runs(self.bytes.clone()).map(|run| (run.address.0, run.len));
                let (space, holds) = (registration.memory().space, self.holds.clone());
                // SAFETY: these are the block's bytes, which are ours to write for as long as the holds last.
                unsafe { self.read_into(self.segments(0, runs), space, block, holds).await? };
            }
            None => {
                let parts = self.bytes.clone().step_by(CHUNK);
                try_join_all(
                    parts.map(|start| self.stage(start..self.bytes.end.min(start + CHUNK))),
                )
                .await?;
            }
        }
        self.service.counters.bytes_received.add(self.bytes.len());
        Ok(())
    }

    async fn stage(&self, bytes: Range<usize>) -> Result<()> {
        let (service, sender) = (self.service, self.session.link.sender()?);
        let slot = service.incoming.take(&sender.peer.reserve, &service.registry).await?;
        let slot = if sender.writes {
            self.have_written(slot).await?
        } else {
            let (block, memory) = (Arc::clone(slot.block()), slot.registration().memory());
            let segments =
                self.segments(bytes.start - self.bytes.start, [(memory.address, bytes.len())]);
            // SAFETY: the bytes fit the slot, which is ours.
            unsafe { self.read_into(segments, memory.space, &block, slot).await? }
        };

        // SAFETY: the bytes are ours to write while the holds last.
        unsafe { slot.copy(service, self.places, bytes, self.holds.clone()) }.await.map(drop)
    }

    /// Pairs local runs with the sender's, from `skip` bytes into the piece.
    fn segments(
        &self,
        mut skip: usize,
        local: impl IntoIterator<Item = (u64, usize)>,
    ) -> Vec<Segment> {
        let (mut remote, mut segments) = (self.source.runs.iter().copied(), Vec::new());
        let (mut from, mut available) = (0u64, 0);
        for (mut to, mut left) in local {
            while left > 0 {
                while available == 0 {
                    let (address, len) = remote.next().expect("the runs are as long as the piece");
                    let skipped = skip.min(len);
                    (from, available) = (address.wrapping_add(skipped as u64), len - skipped);
                    skip -= skipped;
                }
                let len = left.min(available);
                segments.push(Segment { local: to, remote: from, len });
                (from, to) = (from.wrapping_add(len as u64), to + len as u64);
                (left, available) = (left - len, available - len);
            }
        }
        segments
    }

    /// Has NIXL read, and gives `right` back once it has stopped.
    ///
    /// # Safety
    /// The segments write only to `block`, which is registered in `space`, and `right` keeps all others from those bytes.
    async unsafe fn read_into<Right: Send + 'static>(
        &self,
        segments: Vec<Segment>,
        space: Space,
        block: &Arc<Block>,
        right: Right,
    ) -> Result<Right> {
        let (service, link) = (self.service, &self.session.link);
        let failed =
            |error: RemoteError| Error::from(link.problem(format!("cannot be read: {error}")));
        let peer = link.sender()?.peer.load(&self.source.within).await.map_err(failed)?;
        service.counters.reads.add(1);
        // SAFETY: the caller's promise. If the read has not ended, the wait below keeps the block and the right until it has.
        let mut flight =
            unsafe { Flight::start(peer, Direction::Read, space, &segments) }.map_err(failed)?;
        if let Poll::Ready(outcome) = flight.poll() {
            return outcome.map(|()| right).map_err(failed);
        }
        let session = Arc::clone(self.session);
        let ended = async move {
            // The sender holds its memory back until the session ends.
            let _session = session;
            flight.ended().await.map(|()| right)
        };
        let len = segments.iter().map(|segment| segment.len).sum();
        see_through(service, block, len, ended).await?.map_err(failed)
    }

    /// Has the sender write the piece into a slot. Only the sender knows when such a write has stopped, so it is never
    /// given the destination itself.
    async fn have_written(&self, mut slot: Slot) -> Result<Slot> {
        let (service, session) = (self.service, Arc::clone(self.session));
        let (pull, chunk, block) = (session.pull, self.first_chunk, Arc::clone(slot.block()));
        let (receiver, registered) =
            (Identity::of(&service.agent), Registered::of(slot.registration()));
        service.counters.reads.add(1);
        let answered = async move {
            slot.is_lent = true;
            let request = |write| Request::Write { pull, chunk, write, receiver, slot: registered };
            let written = session.link.ask_to_write(request).await;
            slot.is_lent = written == Written::Unknown;
            (written == Written::Whole).then_some(slot)
        };
        match see_through(service, &block, self.bytes.len(), answered).await? {
            Some(slot) => Ok(slot),
            // The pull hears why, and ends.
            None => std::future::pending().await,
        }
    }
}

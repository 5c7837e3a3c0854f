//! Reads one piece, straight into the destination or through staging.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bufferry::{Block, Error, RemoteError, Result, WriteHold};
use futures_util::future::try_join_all;
use tokio::task::yield_now;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::link::Session;
use super::peer::Loaded;
use crate::nixl::{Read, Segment, Space};
use crate::places::Places;
use crate::plan::CHUNK;
use crate::protocol::Source;
use crate::service::Service;

/// A read is polled without a pause for this long, which an RDMA link needs for a whole window. A timer is too coarse.
const SPIN: Duration = Duration::from_millis(2);

/// A piece that the sender has announced, for a destination that may be written.
pub struct Piece<'a> {
    pub service: &'a Arc<Service>,
    pub session: &'a Arc<Session>,
    pub places: &'a Places,
    pub bytes: Range<usize>,
    pub is_of_large_leaf: bool,
    /// Its runs are as long as `bytes`.
    pub source: Source,
    /// Those of the groups that it is for.
    pub holds: Vec<WriteHold>,
}

impl Piece<'_> {
    /// It may be dropped at any point: work that cannot be stopped keeps what it needs.
    pub async fn read(self) -> Result<()> {
        let block = self.places.block_at(self.bytes.clone()).filter(|_| self.is_of_large_leaf);
        let direct =
            block.and_then(|block| Some((block, self.service.registry.register(block).ok()?)));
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
        let (service, peer) = (self.service, self.session.link.peer()?);
        let slot = service.incoming.take(&peer.reserve, &service.registry).await?;
        let (block, space) =
            (Arc::clone(&slot.memory.block), slot.memory.registration.memory().space);
        let run = (block.address().0, bytes.len());
        let segments = self.segments(bytes.start - self.bytes.start, [run].into_iter());
        // SAFETY: the bytes fit the slot, which is ours.
        let slot = unsafe { self.read_into(segments, space, &block, slot).await? };

        service.counters.bytes_staged.add(bytes.len());
        // SAFETY: the bytes are ours to write while the holds last, and the wait below owns those and the slot.
        let copying = unsafe { slot.copy(self.places, bytes) };
        if !copying.is_on_device() {
            return copying.wait().await;
        }
        let kept = (slot, self.holds.clone());
        let drained = async move {
            let _kept = kept;
            copying.wait().await
        };
        service.uninterrupted(drained).await
    }

    /// Pairs local runs with the sender's, from `skip` bytes into the piece.
    fn segments(&self, mut skip: usize, local: impl Iterator<Item = (u64, usize)>) -> Vec<Segment> {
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
                segments.push(Segment { from, to, len });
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
        let peer = link.peer()?;
        let failed =
            |error: RemoteError| Error::from(link.problem(format!("cannot be read: {error}")));
        let loaded = peer.load(&self.source).await.map_err(failed)?;
        service.counters.reads.add(1);
        // SAFETY: the caller's promise. If the read has not ended, the task below keeps the block and the right until it has.
        let read = unsafe {
            service.agent.read(peer.name(), (self.source.memory.space, space), &segments)
        };
        let mut read =
            InFlight { read: read.inspect_err(|_| peer.doubt()).map_err(failed)?, loaded };
        if let Poll::Ready(outcome) = read.poll() {
            return outcome.map(|()| right).map_err(failed);
        }

        let abandoned = CancellationToken::new();
        let _unless_awaited = abandoned.clone().drop_guard();
        let (held_back, block) = (Arc::clone(&service.held_back), Arc::clone(block));
        // The sender holds its memory back until the session ends.
        let session = Arc::clone(self.session);
        let len = segments.iter().map(|segment| segment.len).sum();
        let finished = service.uninterrupted(async move {
            let (_session, mut ended) = (session, pin!(read.wait()));
            let outcome = match abandoned.run_until_cancelled(&mut ended).await {
                Some(outcome) => outcome,
                None => {
                    let _held = held_back.hold(block, len);
                    ended.await
                }
            };
            Ok(outcome.map(|()| right))
        });
        finished.await?.map_err(failed)
    }
}

struct InFlight {
    // Declared first, since the peer must stay loaded until it has been released.
    read: Read,
    loaded: Loaded,
}

impl InFlight {
    fn poll(&mut self) -> Poll<Result<(), RemoteError>> {
        self.read.poll().map(|outcome| outcome.inspect_err(|_| self.loaded.peer.doubt()))
    }

    async fn wait(mut self) -> Result<(), RemoteError> {
        let start = Instant::now();
        loop {
            if let Poll::Ready(outcome) = self.poll() {
                return outcome;
            }
            match start.elapsed() {
                waited if waited < SPIN => {
                    // NIXL's threads may need this core.
                    std::thread::yield_now();
                    yield_now().await;
                }
                // The pauses grow with the wait, so a stalled peer costs little.
                waited => sleep((waited / 100).min(Duration::from_millis(50))).await,
            }
        }
    }
}

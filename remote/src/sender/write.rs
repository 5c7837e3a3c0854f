//! Writes a piece into a receiver's slot, for a sender that [must not be read](crate::protocol).

use std::sync::Arc;

use bufferry::{Block, Error, Result};

use super::connection::Connection;
use crate::flight::{Flight, see_through};
use crate::nixl::{Direction, Segment};
use crate::protocol::{self, Identity, Registered, Reply, Source, Written};

/// A receiver's request for a write. It is answered when this is dropped, so that none goes unanswered.
#[derive(Debug)]
pub struct Write {
    connection: Arc<Connection>,
    write: u64,
    receiver: Identity,
    slot: Registered,
    outcome: Written,
}

impl Write {
    pub fn new(
        connection: &Arc<Connection>,
        write: u64,
        receiver: Identity,
        slot: Registered,
    ) -> Self {
        Self { connection: Arc::clone(connection), write, receiver, slot, outcome: Written::Never }
    }

    /// `source` has runs of `block`. It may be dropped at any point: a write that has begun keeps the block.
    pub async fn run(mut self, block: Arc<Block>, source: Source) -> Result<()> {
        let (mut segments, mut len) = (Vec::new(), 0);
        for &(local, run) in &source.runs {
            let remote = self.slot.memory.address.wrapping_add(len as u64);
            segments.push(Segment { local, remote, len: run });
            len += run;
        }
        let service = Arc::clone(&self.connection.service);
        let peer = self.connection.peer(&self.receiver).load(&self.slot).await?;
        self.outcome = Written::Unknown;
        // SAFETY: the runs are only read, and the wait below keeps their block.
        let flight = unsafe {
            Flight::start(peer, Direction::Write, source.within.memory.space, &segments)?
        };
        let written = async move { flight.ended().await.map(|()| self.end(Written::Whole)) };
        see_through(&service, &block, len, written).await?.map_err(Error::from)
    }

    fn end(mut self, outcome: Written) {
        self.outcome = outcome;
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        let answer = Reply::Written { write: self.write, outcome: self.outcome };
        protocol::send_soon(&self.connection.outbox, answer);
    }
}

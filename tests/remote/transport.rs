//! The ways in which NIXL moves bytes here, and how to catch it in the middle of a copy.

use std::env;
use std::process::Command;

use crate::peer::Peer;
use crate::proxy::Proxy;
use crate::timing::{Clock, TooSlow};
use crate::wire::{Kind, Side};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    /// The receiver reads the sender's memory inside one call, so no copy is ever in flight.
    SharedMemory,
    /// Shared memory through queues. The receiver reads, and a thread of the sender's serves it.
    Queues,
    /// The sender writes into the receiver's staging.
    Tcp,
}

impl Transport {
    const QUEUES: &str = "posix,sysv";

    pub fn of_this_process() -> Self {
        match env::var("UCX_TLS").as_deref() {
            Err(_) => Self::SharedMemory,
            Ok(Self::QUEUES) => Self::Queues,
            Ok("tcp") => Self::Tcp,
            Ok(other) => panic!("UCX_TLS is {other}; unset it, or use tcp or {}", Self::QUEUES),
        }
    }

    pub fn choose(self, command: &mut Command) -> &mut Command {
        match self {
            Self::SharedMemory => command.env_remove("UCX_TLS"),
            Self::Queues => command.env("UCX_TLS", Self::QUEUES),
            Self::Tcp => command.env("UCX_TLS", "tcp"),
        }
    }

    /// A process with an endpoint for this machine only.
    pub fn peer(self) -> Peer {
        Peer::local(self.choose(&mut Peer::command()))
    }

    /// Runs the calling case again in a child that has this transport.
    pub fn rerun(self, body: impl FnOnce()) {
        stand_in::rerun(|child| _ = self.choose(child), body);
    }

    /// The side that does not start copies. While it is stopped, one stays in flight.
    pub fn passive_side(self) -> Side {
        if self == Self::Tcp { Side::Receiver } else { Side::Sender }
    }

    /// Produces leaf 0 of a transfer that goes through `proxy`, and returns once a copy of it is in flight. The
    /// [passive side](Self::passive_side) is then stopped.
    pub fn stall_a_copy(
        self,
        seed: u64,
        (sender, proxy, receiver): (&mut Peer, &Proxy, &mut Peer),
        clock: &Clock,
    ) -> Result<(), TooSlow> {
        assert_ne!(self, Self::SharedMemory);
        let cue = if self == Self::Tcp { Kind::Write } else { Kind::Piece };
        proxy.hold(&[cue]);
        sender.produce(seed, [0]);
        clock.wait_until(|| proxy.has_seen(cue))?;
        if self == Self::Tcp {
            receiver.stop();
            proxy.release();
            return clock.wait_until(|| receiver.has_unread_data());
        }
        sender.stop();
        let before = receiver.stats().reads;
        proxy.release();
        clock.wait_until(|| receiver.stats().reads > before)?;
        // A read is counted just before it starts.
        receiver.catch_up();
        Ok(())
    }
}

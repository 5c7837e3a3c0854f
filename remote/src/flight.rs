//! Copies that NIXL has begun, and that nothing can stop.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bufferry::{Block, RemoteError, Result};
use tokio::task::yield_now;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::nixl::{Direction, Request, Segment, Space};
use crate::peer::Loaded;
use crate::service::Service;

/// A request is polled without a pause for this long, which an RDMA link needs for a whole window. A timer is too coarse.
const SPIN: Duration = Duration::from_millis(2);

/// A request, with the peer that it needs.
pub struct Flight {
    // Declared first, since the peer must stay loaded until it has been released.
    request: Request,
    peer: Loaded,
}

impl Flight {
    /// # Safety
    /// As [`Agent::start`](crate::nixl::Agent::start), until the flight has ended.
    pub unsafe fn start(
        peer: Loaded,
        direction: Direction,
        local: Space,
        segments: &[Segment],
    ) -> Result<Self, RemoteError> {
        let spaces = (local, peer.space);
        // SAFETY: the caller's promise.
        let request = unsafe { peer.agent().start(direction, peer.name(), spaces, segments) };
        Ok(Self { request: request.inspect_err(|_| peer.doubt())?, peer })
    }

    pub fn poll(&mut self) -> Poll<Result<(), RemoteError>> {
        self.request.poll().map(|outcome| outcome.inspect_err(|_| self.peer.doubt()))
    }

    pub async fn ended(mut self) -> Result<(), RemoteError> {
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

/// Runs the wait for a copy of `len` bytes of `block` to its end. If the caller gives up first, the block is held back.
pub async fn see_through<T: Send + 'static>(
    service: &Service,
    block: &Arc<Block>,
    len: usize,
    ended: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    let abandoned = CancellationToken::new();
    let _unless_awaited = abandoned.clone().drop_guard();
    let (held_back, block) = (Arc::clone(&service.held_back), Arc::clone(block));
    let waiting = async move {
        let mut ended = pin!(ended);
        if let Some(outcome) = abandoned.run_until_cancelled(&mut ended).await {
            return Ok(outcome);
        }
        let _held = held_back.hold(block, len);
        Ok(ended.await)
    };
    service.uninterrupted(waiting).await
}

//! Where one direction's streams come from.

use std::ops::Deref;

use bufferry_backend::runtime::WaitQueue;
use bufferry_backend::{
    DeviceError, Frontier, Priority, Stream, StreamLease, StreamPool, StreamPoolStats,
};

#[derive(Debug)]
pub(crate) enum Streams {
    Pooled(StreamPool, Priority, WaitQueue),
    Fixed(Stream),
}

#[derive(Debug)]
pub(crate) enum Borrowed {
    Lease(StreamLease),
    Fixed(Stream),
}

impl Streams {
    /// A stream for work that must follow `after`. After `None`, wait for that, and then [`borrow`](Self::borrow).
    #[inline(always)]
    pub fn try_borrow(&self, after: &Frontier) -> Result<Option<Borrowed>, DeviceError> {
        if let Self::Pooled(pool, priority, _) = self
            && after.is_reached()
            && let Some(lease) = pool.share_idle(*priority)
        {
            return Ok(Some(Borrowed::Lease(lease)));
        }
        self.search(after)
    }

    #[inline(never)]
    fn search(&self, after: &Frontier) -> Result<Option<Borrowed>, DeviceError> {
        let stream = match self {
            Self::Pooled(pool, priority, _) => pool.share(*priority, after)?.map(Borrowed::Lease),
            Self::Fixed(stream) => Some(Borrowed::Fixed(stream.clone())),
        };
        Ok(stream.filter(|stream| {
            after.iter().all(|event| event.is_reached() || stream.can_wait_for(event))
        }))
    }

    /// A stream for work that follows nothing. If all are busy, it takes its turn for the next that gets on.
    pub async fn borrow(&self) -> Result<Borrowed, DeviceError> {
        match self {
            Self::Pooled(pool, priority, waiting) => {
                let _turn = waiting.wait().await;
                pool.share_next(*priority).await.map(Borrowed::Lease)
            }
            Self::Fixed(stream) => Ok(Borrowed::Fixed(stream.clone())),
        }
    }

    /// Whether work on `stream` sits behind a producer while other streams of this direction run.
    pub fn is_stalled(&self, stream: &Stream) -> bool {
        matches!(self, Self::Pooled(pool, ..) if pool.is_stalled(stream.id()))
    }

    #[inline]
    pub fn has_nothing_ahead(&self) -> bool {
        match self {
            Self::Pooled(..) => true,
            Self::Fixed(stream) => stream.is_idle(),
        }
    }

    pub fn stats(&self) -> StreamPoolStats {
        match self {
            Self::Pooled(pool, ..) => pool.stats(),
            Self::Fixed(_) => StreamPoolStats::default(),
        }
    }
}

impl Deref for Borrowed {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        match self {
            Self::Lease(lease) => lease,
            Self::Fixed(stream) => stream,
        }
    }
}

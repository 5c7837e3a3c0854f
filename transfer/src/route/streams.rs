//! Where one direction's streams come from.

use std::ops::Deref;

use bufferry_backend::{
    DeviceError, Frontier, Priority, Stream, StreamLease, StreamPool, StreamPoolStats,
};

#[derive(Debug)]
pub(crate) enum Streams {
    Pooled(StreamPool, Priority),
    Fixed(Stream),
}

#[derive(Debug)]
pub(crate) enum Borrowed {
    Lease(StreamLease),
    Fixed(Stream),
}

impl Streams {
    /// A stream for work that must follow `after`. `None` means: come back when that has been reached.
    pub fn borrow(&self, after: &Frontier) -> Result<Option<Borrowed>, DeviceError> {
        match self {
            Self::Pooled(pool, priority) => Ok(pool.share(*priority, after)?.map(Borrowed::Lease)),
            Self::Fixed(stream) => Ok(Some(Borrowed::Fixed(stream.clone()))),
        }
    }

    /// Whether work on `stream` sits behind a producer while other streams of this direction run.
    pub fn is_stalled(&self, stream: &Stream) -> bool {
        matches!(self, Self::Pooled(pool, _) if pool.is_stalled(stream.id()))
    }

    #[inline]
    pub fn has_nothing_ahead(&self) -> bool {
        match self {
            Self::Pooled(..) => true,
            Self::Fixed(stream) => stream.is_idle(),
        }
    }

    /// Follows all work so far.
    pub fn frontier(&self) -> Frontier {
        match self {
            Self::Pooled(pool, _) => pool.frontier(),
            Self::Fixed(stream) => stream.tail().into(),
        }
    }

    pub fn stats(&self) -> StreamPoolStats {
        match self {
            Self::Pooled(pool, _) => pool.stats(),
            Self::Fixed(_) => StreamPoolStats::default(),
        }
    }
}

impl Deref for Borrowed {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        match self {
            Self::Lease(lease) => lease,
            Self::Fixed(stream) => stream,
        }
    }
}

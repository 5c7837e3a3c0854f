//! Two endpoints in this process, and short ways to use them.

use std::fmt;
use std::sync::{Arc, Mutex};

use bufferry::testing::TestBackend;
use bufferry::{
    BufferView, Device, DeviceOptions, OwnedLiteral, Platform, Result, Shape, ShapedBuffer,
    Transfer, TransferManager,
};
use bufferry_remote::{Endpoint, EndpointOptions, Offer, Terms};

use crate::support::{PATIENCE, eventually, in_good_time, outcome, sample};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A leaf that is packed with its neighbours, one that goes directly, and one more of each.
pub const MIXED: &str = "(u8[100], f32[50000], s16[7,9], u8[300000])";

/// The kind of device at both ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Host,
    /// The host acting as a GPU: the CPU cannot reach its memory.
    Discrete,
    Cuda,
}

impl Target {
    pub fn device(self) -> Device {
        match self {
            Self::Host => Device::open(Platform::Host, 0).unwrap(),
            Self::Discrete => Device::new(
                Arc::new(TestBackend::discrete_host(0).shuffled(1)),
                DeviceOptions::default(),
            ),
            Self::Cuda => Device::open(Platform::Cuda, 0).unwrap(),
        }
    }

    pub fn endpoint(self) -> Endpoint {
        self.endpoint_with(EndpointOptions::default())
    }

    pub fn endpoint_with(self, options: EndpointOptions) -> Endpoint {
        Endpoint::with_options(&TransferManager::new(self.device()), options).unwrap()
    }

    /// Opening an endpoint is slow, so cases take turns with one pair. Each must leave it idle.
    pub fn lend(self, case: impl FnOnce(&Pair)) {
        static PAIRS: [Mutex<Option<Pair>>; 3] = [const { Mutex::new(None) }; 3];
        let mut kept = PAIRS[self as usize].lock().unwrap_or_else(|it| it.into_inner());
        let pair = kept.take().unwrap_or_else(|| Pair::on(self));
        case(&pair);
        [&pair.sender, &pair.receiver].into_iter().for_each(assert_comes_to_rest);
        *kept = Some(pair);
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone)]
pub struct Pair {
    pub sender: Endpoint,
    pub receiver: Endpoint,
}

impl Pair {
    pub fn on(target: Target) -> Self {
        Self { sender: target.endpoint(), receiver: target.endpoint() }
    }

    /// A buffer of the sender's with seeded bytes, and its value.
    pub fn source(&self, text: &str, seed: u64) -> (ShapedBuffer, OwnedLiteral) {
        let value = sample(text, seed);
        (self.sender.manager().to_device(&value).unwrap(), value)
    }

    /// An offer for one pull.
    pub fn offer<'a>(&self, view: impl Into<BufferView<'a>>) -> Offer {
        self.sender.offer(view, Terms::default()).unwrap()
    }

    pub fn start(&self, offer: &Offer) -> (ShapedBuffer, Transfer) {
        self.receiver.pull(offer.ticket(), in_good_time()).unwrap()
    }

    /// Pulls an offer to its end.
    pub fn fetch(&self, offer: &Offer) -> Result<OwnedLiteral> {
        let (buffer, pull) = self.receiver.pull(offer.ticket(), in_good_time())?;
        outcome(&pull)?;
        self.read(&buffer)
    }

    /// Offers a view and pulls it into new memory, until both sides have ended.
    pub fn send<'a>(&self, view: impl Into<BufferView<'a>>) -> ShapedBuffer {
        let offer = self.offer(view);
        let (buffer, pull) = self.start(&offer);
        outcome(&pull).and_then(|()| end_of(&offer)).unwrap();
        buffer
    }

    /// Reads a buffer of the receiver's.
    pub fn read<'a>(&self, view: impl Into<BufferView<'a>>) -> Result<OwnedLiteral> {
        self.receiver.manager().with_deadline(in_good_time()).from_device(view)
    }

    /// Shows that both endpoints still work.
    #[track_caller]
    pub fn assert_works(&self) {
        let (source, value) = self.source(MIXED, 99);
        assert!(self.read(&self.send(&source)).unwrap() == value);
    }
}

/// A buffer of exactly this shape and layout.
pub fn holding(manager: &TransferManager, shape: &Shape, value: &OwnedLiteral) -> ShapedBuffer {
    let mut buffer = manager.allocate(shape).unwrap();
    manager.to_device_into(value, &mut buffer).unwrap();
    buffer
}

/// How an offer ends, or `Error::TimedOut` if it does not.
pub fn end_of(offer: &Offer) -> Result<()> {
    offer.event().wait_deadline(in_good_time())
}

/// Waits until an endpoint has no offer and no pull, and holds nothing back.
#[track_caller]
pub fn assert_comes_to_rest(endpoint: &Endpoint) {
    let start = std::time::Instant::now();
    eventually(|| {
        let stats = endpoint.stats();
        let is_idle = (stats.offers, stats.pulls, stats.held_back_bytes) == (0, 0, 0);
        assert!(is_idle || start.elapsed() < PATIENCE * 9 / 10, "it stays busy: {stats:?}");
        is_idle
    });
}

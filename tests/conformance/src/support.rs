//! Values to move, and ways to wait.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use bufferry::testing::Hold;
use bufferry::{
    DefinitionEvent, Error, Literal, OwnedLiteral, Region, Released, Result, Shape, Stream,
    Transfer,
};
use fastrand::Rng;

use crate::random;
pub use crate::settle;

/// What must happen has happened by then, on any machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Checks that a result is an error of this pattern, and gives the error's text.
macro_rules! refused {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {{
        let error = $result.map(drop).expect_err("an error was due");
        assert!(matches!(&error, $pattern $(if $guard)?), "{error:?}");
        error.to_string()
    }};
}
pub(crate) use refused;

#[track_caller]
pub fn shape(text: &str) -> Shape {
    text.parse().unwrap()
}

/// The text of a tuple of equal elements.
pub fn tuple_of(count: usize, element: &str) -> String {
    format!("({})", vec![element; count].join(", "))
}

/// A literal of seeded bytes.
#[track_caller]
pub fn sample(text: &str, seed: u64) -> OwnedLiteral {
    scramble(OwnedLiteral::zeroed(&shape(text)).unwrap(), seed)
}

pub fn scramble(mut literal: OwnedLiteral, seed: u64) -> OwnedLiteral {
    let (mut seeded, shape) = (Rng::with_seed(seed), literal.shape().clone());
    for (leaf, shape) in literal.leaves_mut().zip(shape.leaves()) {
        let (bytes, Some(array)) = (leaf.into_bytes(), shape.as_array()) else { continue };
        bytes.copy_from_slice(&random::elements(&mut seeded, array.element_type(), bytes.len()));
    }
    literal
}

/// A literal whose every byte is the same.
pub fn filled(text: &str, byte: u8) -> OwnedLiteral {
    let mut literal = OwnedLiteral::zeroed(&shape(text)).unwrap();
    literal.leaves_mut().for_each(|leaf| leaf.into_bytes().fill(byte));
    literal
}

/// Pages in no order, each once.
pub fn shuffled(count: usize, of: usize, seed: u64) -> Region {
    let mut pages = Vec::from_iter(0..of);
    Rng::with_seed(seed).shuffle(&mut pages);
    Region::indices(0, &pages[..count])
}

/// A row-major literal of seeded bytes that fits a region of `whole`.
pub fn sample_for(whole: &OwnedLiteral, region: &Region, seed: u64) -> OwnedLiteral {
    let part = whole.as_literal().region(region).unwrap();
    let array = part.shape().as_array().unwrap();
    let shape = Shape::array(array.element_type(), array.dimensions()).unwrap();
    scramble(OwnedLiteral::zeroed(&shape).unwrap(), seed)
}

/// Writes a region of a model on the host.
pub fn put(model: &mut OwnedLiteral, region: &Region, value: &Literal<'_>) {
    model.as_literal_mut().region(region).unwrap().copy_from(value).unwrap();
}

/// A deadline for a wait that is to time out. It proves nothing of order: [`settle`] first for that.
pub fn soon() -> Instant {
    Instant::now() + Duration::from_millis(2)
}

pub fn in_good_time() -> Instant {
    Instant::now() + PATIENCE
}

/// How a transfer ends, or [`Error::TimedOut`] if it does not.
pub fn outcome<T>(transfer: &Transfer<T>) -> Result<()> {
    transfer.wait_deadline(in_good_time())
}

#[track_caller]
pub fn assert_waiting(event: &DefinitionEvent) {
    // The first wait starts whatever watches the event.
    refused!(event.wait_deadline(soon()), Error::TimedOut);
    settle();
    assert!(event.status().is_none(), "it did not wait: {event:?}");
}

#[track_caller]
pub fn assert_silent<T>(calls: &Receiver<T>) {
    settle();
    assert_eq!(calls.try_recv().map(drop), Err(TryRecvError::Empty), "the call came too early");
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = in_good_time();
    while !holds() {
        assert!(Instant::now() < deadline, "it never came about");
        thread::sleep(Duration::from_millis(1));
    }
}

/// A hold that ends when it is dropped, or else by itself, so that a case which blocks behind it fails and the
/// device is free for the next.
pub struct Pause(#[expect(dead_code, reason = "dropping it is the message")] Sender<()>);

impl Pause {
    pub fn of(stream: &Stream) -> Self {
        stream.hold().unwrap().into()
    }

    pub fn release(self) {}
}

impl From<Hold> for Pause {
    fn from(hold: Hold) -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            _ = receiver.recv_timeout(PATIENCE);
            hold.release();
        });
        Self(sender)
    }
}

/// The receiving end of a release callback.
pub struct Release(Receiver<Released>);

impl Release {
    pub fn new() -> (impl FnOnce(Released) + Send + 'static, Self) {
        let (sender, receiver) = mpsc::channel();
        (move |released| _ = sender.send(released), Self(receiver))
    }

    #[track_caller]
    pub fn assert_not_yet(&self) {
        assert_silent(&self.0);
    }

    #[track_caller]
    pub fn assert_unused(self) {
        assert_eq!(self.0.recv_timeout(PATIENCE), Ok(Released::Unused));
    }
}

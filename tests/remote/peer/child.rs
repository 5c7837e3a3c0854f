//! The peer process. It obeys orders from the socket that is its standard input, and panics at a wrong byte.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bufferry::{
    Error, OwnedLiteral, Producer, RemoteError, Result, ShapedBuffer, Transfer, TransferManager,
};
use bufferry_remote::{Endpoint, EndpointOptions, Offer, Terms};
use serde_json::{Value, json};

use super::{End, Order, Stats};
use crate::pair::Target;
use crate::support::{PATIENCE, filled, in_good_time, outcome, sample};

/// How long after its deadline an end may come on a busy machine.
const GRACE: Duration = Duration::from_secs(10);

struct Offered {
    offer: Offer,
    expiry: Instant,
    value: OwnedLiteral,
    producer: Producer,
    overwrite: Transfer,
    _source: ShapedBuffer,
}

struct Pulled {
    pull: Transfer,
    deadline: Instant,
    buffer: ShapedBuffer,
}

struct Child {
    manager: TransferManager,
    endpoint: Option<Endpoint>,
    offers: HashMap<u64, Offered>,
    pulls: HashMap<u64, Pulled>,
}

pub fn serve() {
    // A stopped peer would otherwise outlive a test program that is killed.
    // SAFETY: the call takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
    let manager = TransferManager::new(Target::Host.device());
    let mut child =
        Child { manager, endpoint: None, offers: HashMap::new(), pulls: HashMap::new() };
    for line in BufReader::new(&socket).lines() {
        let order = serde_json::from_str(&line.unwrap()).unwrap();
        let answer = child.obey(&order);
        (&socket).write_all(format!("{answer}\n").as_bytes()).unwrap();
        match order {
            Order::Exit { drops_everything: true } => return,
            Order::Exit { drops_everything: false } => return std::mem::forget(child),
            _ => {}
        }
    }
}

impl Child {
    fn endpoint(&self) -> &Endpoint {
        self.endpoint.as_ref().unwrap()
    }

    fn obey(&mut self, order: &Order) -> Value {
        match order {
            Order::Open { interface } => {
                let options = interface
                    .iter()
                    .fold(EndpointOptions::default(), |options, name| options.interface(name));
                let opened = Endpoint::with_options(&self.manager, options);
                let address = opened.map(|endpoint| self.endpoint.insert(endpoint).address());
                json!(address.map_err(|error| error.to_string()))
            }
            Order::Offer { seed, shape, lifetime } => {
                let (value, other) = (sample(shape, *seed), filled(shape, 0xEE));
                let (mut source, producer) = self.manager.promise(value.shape()).unwrap();
                let terms = Terms::default().lifetime(*lifetime);
                let offer = self.endpoint().offer(&source, terms).unwrap();
                let (expiry, ticket) = (Instant::now() + *lifetime, json!(offer.ticket()));
                let overwrite = self.manager.to_device_into(other, &mut source).unwrap();
                let offered =
                    Offered { offer, expiry, value, producer, overwrite, _source: source };
                self.offers.insert(*seed, offered);
                ticket
            }
            Order::Produce { seed, leaves } => {
                let Offered { producer, value, .. } = self.offers.get_mut(seed).unwrap();
                for &leaf in leaves {
                    producer.fill([leaf], value.subtree(&[leaf]).unwrap()).unwrap();
                }
                Value::Null
            }
            Order::Withdraw { seed } => json!(self.offers[seed].offer.withdraw()),
            Order::EndOfOffer { seed } => {
                let Offered { offer, expiry, producer, overwrite, .. } =
                    self.offers.remove(seed).unwrap();
                let end = offer.event().wait_deadline(at_the_latest(expiry));
                drop(producer);
                if !matches!(end, Err(Error::TimedOut)) {
                    outcome(&overwrite).expect("the write behind an offer that has ended");
                }
                json!(End::from(end))
            }
            Order::Pull { seed, ticket, time } => {
                let deadline = Instant::now() + *time;
                let started = self.endpoint().pull(ticket, deadline).map(|(buffer, pull)| {
                    self.pulls.insert(*seed, Pulled { pull, deadline, buffer });
                });
                json!(End::from(started))
            }
            Order::Landed { seed } => json!(self.landed(*seed)),
            Order::EndOfPull { seed } => {
                let Pulled { pull, deadline, buffer, .. } = &self.pulls[seed];
                let end = pull.wait_deadline(at_the_latest(*deadline));
                for leaf in (0..buffer.shape().leaf_count()).filter(|_| pull.status().is_some()) {
                    let event = buffer.view([leaf]).unwrap().definition_event();
                    let end = event.wait_deadline(Instant::now() + GRACE);
                    assert!(!matches!(end, Err(Error::TimedOut)), "leaf {leaf} never ends");
                }
                json!(End::from(end))
            }
            Order::CatchUp => {
                let nothing = self.endpoint().offer_all([], Terms::default()).unwrap();
                nothing.withdraw();
                json!(nothing.wait().unwrap())
            }
            Order::Stats => {
                let stats = self.endpoint().stats();
                let (offers, pulls, reads) = (stats.offers, stats.pulls, stats.reads);
                json!(Stats { offers, pulls, reads, held_back_bytes: stats.held_back_bytes })
            }
            Order::Shutdown => json!(End::from(self.endpoint().shutdown(in_good_time()))),
            Order::Ping | Order::Exit { .. } => Value::Null,
        }
    }

    fn landed(&self, seed: u64) -> Vec<usize> {
        let buffer = &self.pulls[&seed].buffer;
        let expected = LazyCell::new(|| sample(&buffer.shape().to_string(), seed));
        let has_landed = |&leaf: &usize| {
            let view = buffer.view([leaf]).unwrap();
            let is_ready = matches!(view.definition_event().status(), Some(Ok(())));
            assert!(
                !is_ready
                    || self.manager.from_device(view).unwrap()
                        == expected.subtree(&[leaf]).unwrap(),
                "leaf {leaf} has wrong bytes"
            );
            is_ready
        };
        (0..buffer.shape().leaf_count()).filter(has_landed).collect()
    }
}

/// When to give up on something that is due by `deadline`, or sooner if that is far off.
fn at_the_latest(deadline: Instant) -> Instant {
    (deadline + GRACE).min(Instant::now() + PATIENCE)
}

impl From<Result<()>> for End {
    fn from(result: Result<()>) -> Self {
        match result {
            Ok(()) => Self::Done,
            Err(Error::Remote(RemoteError::Expired)) => Self::Expired,
            Err(Error::Remote(RemoteError::Deadline)) => Self::Deadline,
            Err(Error::Remote(RemoteError::Peer { problem, .. })) => Self::Peer(problem),
            Err(Error::Remote(RemoteError::BadTicket(problem))) => Self::Ticket(problem),
            Err(error) => Self::Other(format!("{error:?}")),
        }
    }
}

//! One side of a transfer dies, stalls or is cut off, at each step. Whoever is left gets a typed error by its
//! deadline and no wrong byte, serves others meanwhile, and gives back what it held back.

use std::net::TcpListener;

use bufferry_remote::Ticket;

use crate::network::{Network, VETH};
use crate::peer::{End, NEVER, Peer};
use crate::proxy::Proxy;
use crate::support::eventually;
use crate::timing::{Allowance, Clock, TooSlow, with_enough_time};
use crate::transport::Transport;
use crate::wire::{Kind, Side};

/// The first leaf is more than a socket takes at once. The others are produced only after the outage has begun.
const TREE: &str = "(u8[8000000], u8[100], u8[300000])";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    LinkCut,
    Killed(Side),
    Stopped(Side),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    BeforeTheConnection,
    NotProduced,
    Announced,
    /// Only over TCP.
    Requested,
    InFlight,
    /// Only over TCP.
    Unanswered,
    Unconfirmed,
    BetweenLeaves,
}

pub const OF_PROCESSES: [(&str, Outage); 4] = [
    ("sender_killed", Outage::Killed(Side::Sender)),
    ("sender_stopped", Outage::Stopped(Side::Sender)),
    ("receiver_killed", Outage::Killed(Side::Receiver)),
    ("receiver_stopped", Outage::Stopped(Side::Receiver)),
];

pub const STEPS: [(&str, Step); 8] = [
    ("before_the_connection", Step::BeforeTheConnection),
    ("offered_but_not_produced", Step::NotProduced),
    ("piece_announced", Step::Announced),
    ("write_requested", Step::Requested),
    ("copy_in_flight", Step::InFlight),
    ("written_but_not_answered", Step::Unanswered),
    ("copy_done_but_not_confirmed", Step::Unconfirmed),
    ("between_leaves", Step::BetweenLeaves),
];

/// Where the processes run.
#[derive(Clone, Copy)]
pub enum Site<'a> {
    Loopback(Transport),
    Between(&'a Network),
}

impl Site<'_> {
    pub fn peer(self, side: Side) -> Peer {
        let network = match self {
            Self::Loopback(transport) => return transport.peer(),
            Self::Between(network) => network,
        };
        let mut peer = Peer::spawn(&mut network.command(side));
        assert_eq!(peer.open(Some(VETH)).unwrap().ip(), Network::address(side));
        peer
    }

    /// It is on the receiver's side, so what it passes on crosses the link.
    fn proxy(self, ticket: &Ticket) -> Proxy {
        let Self::Between(network) = self else { return Proxy::on_loopback(ticket.address()) };
        network.inside(Side::Receiver, || {
            let listener = TcpListener::bind((Network::address(Side::Receiver), 0)).unwrap();
            Proxy::start(listener, ticket.address())
        })
    }

    fn transport(self) -> Transport {
        if let Self::Loopback(transport) = self { transport } else { Transport::Tcp }
    }

    fn network(&self) -> &Network {
        let Self::Between(network) = self else { panic!("loopback has no link to cut") };
        network
    }
}

/// One survivor goes through all the steps that the transport has.
pub fn on_loopback(transport: Transport, outage: Outage) {
    let steps = STEPS.map(|(_, step)| step).into_iter().filter(|step| match step {
        Step::Requested | Step::Unanswered => transport == Transport::Tcp,
        Step::InFlight => transport != Transport::SharedMemory,
        _ => true,
    });
    run(Site::Loopback(transport), outage, steps);
    if transport == Transport::SharedMemory {
        run(Site::Loopback(Transport::Queues), outage, [Step::InFlight]);
    }
}

pub fn run(site: Site<'_>, outage: Outage, steps: impl IntoIterator<Item = Step>) {
    let mut kept = None;
    for (seed, step) in (0..).zip(steps) {
        with_enough_time(|allowance| {
            // An attempt that is too slow leaves its processes in any state, so they go with it.
            let mut scene = kept.take().unwrap_or_else(|| Scene::new(site, outage));
            (scene.seed, scene.step) = (seed, step);
            scene.play(allowance)?;
            kept = Some(scene);
            Ok(())
        });
    }
}

struct Scene<'a> {
    site: Site<'a>,
    outage: Outage,
    step: Step,
    seed: u64,
    sender: Peer,
    receiver: Peer,
    /// A peer that each survivor can still reach, by the survivor's side.
    healthy: Vec<(Side, Peer)>,
    /// Opened by the first step that needs it, and kept for as long as the sender lives.
    proxy: Option<Proxy>,
}

impl<'a> Scene<'a> {
    fn new(site: Site<'a>, outage: Outage) -> Self {
        let healthy = match outage {
            Outage::LinkCut => [Side::Sender, Side::Receiver].map(|it| (it, site.peer(it))).into(),
            Outage::Killed(victim) | Outage::Stopped(victim) => {
                vec![(victim.other(), site.peer(victim))]
            }
        };
        let (sender, receiver) = (site.peer(Side::Sender), site.peer(Side::Receiver));
        let step = Step::BeforeTheConnection;
        Self { site, outage, step, seed: 0, sender, receiver, healthy, proxy: None }
    }

    fn peer(&mut self, side: Side) -> &mut Peer {
        match side {
            Side::Sender => &mut self.sender,
            Side::Receiver => &mut self.receiver,
        }
    }

    fn runs(&self, side: Side) -> bool {
        self.healthy.iter().any(|(survivor, _)| *survivor == side)
    }

    fn play(&mut self, allowance: Allowance) -> Result<(), TooSlow> {
        // The other steps happen on a connection that has carried a transfer.
        if self.step != Step::BeforeTheConnection {
            let (site, proxy) = (self.site, &mut self.proxy);
            self.sender.send_by(&mut self.receiver, |ticket| {
                proxy.get_or_insert_with(|| site.proxy(&ticket)).redirect(&ticket)
            });
            // It forgets the messages of that transfer.
            self.proxy.iter().for_each(Proxy::release);
        }
        // Only survivors are given a timer. A dead sender must be noticed without one.
        let lifetime = if self.runs(Side::Sender) { allowance.0 } else { NEVER };
        let needs_deadline =
            self.runs(Side::Receiver) && self.outage != Outage::Killed(Side::Sender);
        let time = if needs_deadline { allowance.0 } else { NEVER };

        let clock = allowance.start();
        let ticket = self.sender.offer(self.seed, TREE, lifetime);
        match self.proxy.as_ref().map(|proxy| proxy.redirect(&ticket)) {
            Some(ticket) => {
                self.receiver.pull(self.seed, &ticket, time);
                self.reach_the_step(&clock)?;
                self.begin_the_outage();
            }
            None => {
                self.sender.produce(self.seed, [0]);
                self.begin_the_outage();
                if self.runs(Side::Receiver) {
                    self.receiver.pull(self.seed, &ticket, time);
                }
            }
        }
        if let Err(too_slow) = clock.check() {
            if self.outage == Outage::LinkCut {
                self.site.network().restore();
            }
            return Err(too_slow);
        }
        self.proxy.iter().for_each(Proxy::release);
        if self.runs(Side::Sender) {
            self.sender.produce(self.seed, usize::from(self.step != Step::NotProduced)..3);
        }

        self.serve_the_healthy();
        if self.runs(Side::Receiver) {
            self.check_the_receiver();
        }
        if self.runs(Side::Sender) {
            self.check_the_sender();
        }
        self.serve_the_healthy();
        self.end_the_outage(&ticket);
        self.sender.assert_comes_to_rest();
        self.receiver.assert_comes_to_rest();
        Ok(())
    }

    fn reach_the_step(&mut self, clock: &Clock) -> Result<(), TooSlow> {
        let (proxy, seed) = (self.proxy.as_ref().unwrap(), self.seed);
        let mut produce_until = |kind| {
            proxy.hold(&[kind]);
            self.sender.produce(seed, [0]);
            clock.wait_until(|| proxy.has_seen(kind))
        };
        match self.step {
            Step::BeforeTheConnection => unreachable!("it comes first, when there is no proxy"),
            Step::NotProduced => clock.wait_until(|| proxy.has_seen(Kind::Pull)),
            Step::Announced => produce_until(Kind::Piece),
            Step::Requested => produce_until(Kind::Write),
            Step::InFlight => {
                let route = (&mut self.sender, proxy, &mut self.receiver);
                self.site.transport().stall_a_copy(seed, route, clock)
            }
            Step::Unanswered => produce_until(Kind::Written),
            Step::Unconfirmed => produce_until(Kind::Done),
            Step::BetweenLeaves => {
                self.sender.produce(seed, [0]);
                clock.wait_until(|| self.receiver.landed(seed) == [0])
            }
        }
    }

    fn begin_the_outage(&mut self) {
        let stopped = (self.step == Step::InFlight).then(|| self.site.transport().passive_side());
        match self.outage {
            Outage::LinkCut => self.site.network().cut(),
            Outage::Killed(victim) => self.peer(victim).kill(),
            Outage::Stopped(victim) if stopped == Some(victim) => {}
            Outage::Stopped(victim) => self.peer(victim).stop(),
        }
        if let Some(side) = stopped.filter(|side| self.runs(*side)) {
            self.peer(side).resume();
        }
    }

    fn serve_the_healthy(&mut self) {
        for (side, healthy) in &mut self.healthy {
            let survivor =
                if *side == Side::Sender { &mut self.sender } else { &mut self.receiver };
            survivor.send(healthy);
            healthy.send(survivor);
        }
    }

    fn check_the_receiver(&mut self) {
        let (end, step) = (self.receiver.end_of_pull(self.seed), self.step);
        let is_due = match self.outage {
            Outage::Killed(_) => matches!(end, End::Peer(_)),
            Outage::Stopped(_) => end == End::Deadline,
            // The system may find out first that there is no route.
            Outage::LinkCut => matches!(end, End::Deadline | End::Peer(_)),
        };
        assert!(is_due, "{step:?}: {end:?}");
        let landed = if step == Step::BetweenLeaves { &[0][..] } else { &[] };
        assert_eq!(self.receiver.landed(self.seed), landed, "{step:?}");
        if matches!(step, Step::Requested | Step::InFlight) && end == End::Deadline {
            self.assert_holds_back(Side::Receiver);
        }
    }

    /// Once this returns, the source has been overwritten.
    fn check_the_sender(&mut self) {
        assert_eq!(self.sender.end_of_offer(self.seed), End::Expired, "{:?}", self.step);
        let may_be_read = self.step == Step::Announced && self.site.transport() != Transport::Tcp;
        if (may_be_read || self.step == Step::InFlight) && !matches!(self.outage, Outage::Killed(_))
        {
            self.assert_holds_back(Side::Sender);
        }
    }

    /// All of the first leaf, or over TCP at least one piece of it.
    fn assert_holds_back(&mut self, side: Side) {
        let least = if self.site.transport() == Transport::Tcp { 1_000_000 } else { 8_000_000 };
        eventually(|| self.peer(side).stats().held_back_bytes >= least);
    }

    /// Afterwards the two sides, or a survivor and a newcomer, work together again.
    fn end_the_outage(&mut self, ticket: &Ticket) {
        let (seed, step) = (self.seed, self.step);
        match self.outage {
            Outage::LinkCut => self.site.network().restore(),
            Outage::Killed(victim) => {
                // What was held back must return while the victim is still dead.
                self.peer(victim.other()).assert_comes_to_rest();
                *self.peer(victim) = self.site.peer(victim);
                self.proxy = None;
            }
            Outage::Stopped(Side::Sender) => {
                self.sender.resume();
                self.sender.withdraw(seed);
                assert_eq!(self.sender.end_of_offer(seed), End::Done, "{step:?}");
            }
            Outage::Stopped(Side::Receiver) => {
                self.receiver.resume();
                if step == Step::BeforeTheConnection {
                    self.receiver.pull(seed, ticket, NEVER);
                }
                assert_eq!(self.receiver.end_of_pull(seed), End::Expired, "{step:?}");
                let landed = self.receiver.landed(seed);
                match step {
                    Step::BetweenLeaves => assert_eq!(landed, [0]),
                    // Its word that the copy was done may have come in time.
                    Step::Unconfirmed => assert!(matches!(landed[..], [] | [0]), "{landed:?}"),
                    _ => assert!(landed.is_empty(), "{step:?}: {landed:?}"),
                }
            }
        }
        self.sender.send(&mut self.receiver);
    }
}

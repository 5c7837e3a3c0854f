//! A sender and a receiver with a link between them, as on two hosts.

use crate::network::{Network, VETH};
use crate::outages::{self, Outage, Site, Step};
use crate::pair::MIXED;
use crate::peer::{End, NEVER, Peer};
use crate::support::{eventually, settle};
use crate::wire::Side;

pub fn survive(outage: Outage, step: Step) {
    outages::run(Site::Between(&Network::new()), outage, [step]);
}

fn a_tree_crosses_the_link() {
    // It has more than one piece, and more than may be in flight at once.
    const TREE: &str = "(u8[70000000], u8[3], bf16[100,1000])";
    let network = Network::new();
    let [mut sender, mut receiver] =
        [Side::Sender, Side::Receiver].map(|side| Site::Between(&network).peer(side));
    receiver.pull(1, &sender.offer(1, TREE, NEVER), NEVER);
    sender.produce(1, [2, 0, 1]);
    assert_eq!(receiver.end_of_pull(1), End::Done);
    assert_eq!(receiver.landed(1), [0, 1, 2]);
    assert_eq!(sender.end_of_offer(1), End::Done);
    assert!(network.bytes_received(Side::Receiver) > 70_000_000);
    receiver.send(&mut sender);
    assert_eq!([sender, receiver].map(|peer| peer.exit(true)), ["", ""]);
}

fn a_named_interface_is_the_only_one_listened_on() {
    let network = Network::new();
    let mut peer = Peer::spawn(&mut network.command(Side::Sender));
    let (control, listeners) = (peer.open(Some(VETH)).unwrap(), peer.listeners());
    assert!(listeners.contains(&control), "{listeners:?}");
    assert!(listeners.iter().all(|it| it.ip() == Network::address(Side::Sender)), "{listeners:?}");
}

/// `UCX_NET_DEVICES` names the link here.
fn an_endpoint_with_no_interface_named_stays_off_the_link() {
    let network = Network::new();
    let mut remote = Site::Between(&network).peer(Side::Sender);
    let [mut local, mut neighbour] =
        [(); 2].map(|()| Peer::local(network.command(Side::Receiver).env_remove("UCX_TLS")));
    local.send(&mut neighbour);
    let end = local.try_pull(1, &remote.offer(1, MIXED, NEVER), NEVER);
    assert!(matches!(&end, End::Ticket(problem) if problem.contains("interface")), "{end:?}");
    for listeners in [local.listeners(), neighbour.listeners()] {
        assert!(!listeners.is_empty());
        assert!(listeners.iter().all(|it| it.ip().is_loopback()), "{listeners:?}");
    }
}

/// The environment allows nothing but TCP on the link.
fn an_endpoint_with_no_interface_named_would_rather_not_open() {
    let network = Network::new();
    let mut peer = Peer::spawn(&mut network.command(Side::Receiver));
    let refusal = peer.open(None).unwrap_err();
    assert_eq!(peer.listeners(), []);
    assert!(refusal.contains("interface"), "{refusal}");
}

/// Its control connection works, so the sender tries to connect NIXL to it.
fn a_receiver_behind_a_firewall_holds_up_no_other() {
    let network = Network::new();
    let [mut sender, mut walled, mut healthy] = [Side::Sender, Side::Receiver, Side::Receiver]
        .map(|side| Site::Between(&network).peer(side));
    walled.listeners().iter().for_each(|it| network.silence(Side::Receiver, it.port()));
    walled.pull(1, &sender.offer(1, "(u8[8000000])", NEVER), NEVER);
    sender.produce(1, [0]);
    eventually(|| walled.stats().reads > 0);
    settle();
    sender.send(&mut healthy);
    // Had the sender been stuck until its connection failed, this pull would have ended by now.
    assert_eq!(walled.stats().pulls, 1);
}

crate::cases![ALONE: fn() =
    a_receiver_behind_a_firewall_holds_up_no_other,
    a_tree_crosses_the_link,
    a_named_interface_is_the_only_one_listened_on,
    an_endpoint_with_no_interface_named_stays_off_the_link,
    an_endpoint_with_no_interface_named_would_rather_not_open,
];

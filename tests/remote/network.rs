//! Two network namespaces of our own, joined by a veth pair. Nothing else is reachable from them.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, thread};

use crate::support::eventually;
use crate::transport::Transport;
use crate::wire::Side;

/// The name of both ends of the link.
pub const VETH: &str = "link0";

/// Dropping it removes the namespaces, and the link with them.
pub struct Network {
    /// By [`Side`].
    names: [String; 2],
    /// Removes them when its input closes, so also if this program is killed.
    sweeper: Child,
}

impl Network {
    pub fn new() -> Self {
        static NETWORKS: AtomicUsize = AtomicUsize::new(0);
        let number = NETWORKS.fetch_add(1, Ordering::Relaxed);
        let names = ["sender", "receiver"]
            .map(|side| format!("bufferry-{}-{number}-{side}", process::id()));
        let mut sweeper = Command::new("sh");
        sweeper.args(["-c", r#"read line; ip netns delete "$0" && ip netns delete "$1""#]);
        // In a group of its own, Ctrl-C does not reach it.
        let sweeper = sweeper.args(&names).stdin(Stdio::piped()).process_group(0).spawn().unwrap();
        let this = Self { names, sweeper };
        for name in &this.names {
            ip(&format!("netns add {name}"));
        }
        let other = this.name(Side::Receiver);
        this.ip(Side::Sender, &format!("link add {VETH} type veth peer name {VETH} netns {other}"));
        for side in [Side::Sender, Side::Receiver] {
            this.ip(side, &format!("address add {}/24 dev {VETH}", Self::address(side)));
            this.ip(side, "link set lo up");
            this.ip(side, &format!("link set {VETH} up"));
        }
        this.wait_for_the_link();
        this
    }

    /// In the range that is reserved for examples.
    pub fn address(side: Side) -> IpAddr {
        Ipv4Addr::new(192, 0, 2, 1 + side as u8).into()
    }

    fn name(&self, side: Side) -> &str {
        &self.names[side as usize]
    }

    fn ip(&self, side: Side, arguments: &str) -> String {
        ip(&format!("-n {} {arguments}", self.name(side)))
    }

    /// UCX passes over an interface that is not running yet.
    fn wait_for_the_link(&self) {
        for side in [Side::Sender, Side::Receiver] {
            eventually(|| self.ip(side, &format!("link show {VETH}")).contains("state UP"));
        }
    }

    /// The sender loses its route, and the receiver its carrier.
    pub fn cut(&self) {
        self.ip(Side::Sender, &format!("link set {VETH} down"));
    }

    pub fn restore(&self) {
        self.ip(Side::Sender, &format!("link set {VETH} up"));
        self.wait_for_the_link();
    }

    /// Drops all that one side sends from a port, as a firewall would.
    pub fn silence(&self, side: Side, port: u16) {
        self.ip(side, &format!("rule add ipproto tcp sport {port} blackhole"));
    }

    /// What has come in over the link.
    pub fn bytes_received(&self, side: Side) -> u64 {
        let links = self.ip(side, &format!("-json -statistics link show {VETH}"));
        let links: serde_json::Value = serde_json::from_str(&links).unwrap();
        links[0]["stats64"]["rx"]["bytes"].as_u64().unwrap()
    }

    /// Runs this program on one side. Shared memory would reach across namespaces, so it gets only TCP.
    pub fn command(&self, side: Side) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", self.name(side)]).arg(env::current_exe().unwrap());
        Transport::Tcp.choose(&mut command).env("UCX_NET_DEVICES", VETH);
        command
    }

    /// The sockets and threads that `work` makes belong to one side.
    pub fn inside<T: Send>(&self, side: Side, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/var/run/netns/{}", self.name(side))).unwrap();
        let enter_and_work = || {
            // SAFETY: the descriptor is open, and only this new thread moves.
            assert_eq!(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
            work()
        };
        thread::scope(|threads| threads.spawn(enter_and_work).join().unwrap())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // Waiting closes its input.
        let is_swept = self.sweeper.wait().is_ok_and(|status| status.success());
        assert!(is_swept || thread::panicking(), "{:?} may be left", self.names);
    }
}

fn ip(arguments: &str) -> String {
    let output = Command::new("ip").args(arguments.split(' ')).output();
    let output = output.expect("these cases need `ip`, from iproute2");
    assert!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

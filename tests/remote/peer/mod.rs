//! An endpoint in a process of its own, which a case can kill or stop. The process is this program.

mod child;

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, thread};

use bufferry_remote::Ticket;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::child::serve;
use crate::pair::MIXED;
use crate::sockets;
use crate::support::{PATIENCE, eventually};

/// The argument that makes this program a peer.
pub const ROLE: &str = "--peer";

/// A deadline or a lifetime that no case reaches.
pub const NEVER: Duration = Duration::from_secs(600);

/// A transfer is named by the seed of its bytes.
#[derive(Debug, Serialize, Deserialize)]
enum Order {
    Ping,
    Open { interface: Option<String> },
    Offer { seed: u64, shape: String, lifetime: Duration },
    Produce { seed: u64, leaves: Vec<usize> },
    Withdraw { seed: u64 },
    EndOfOffer { seed: u64 },
    Pull { seed: u64, ticket: Ticket, time: Duration },
    Landed { seed: u64 },
    EndOfPull { seed: u64 },
    CatchUp,
    Stats,
    Shutdown,
    Exit { drops_everything: bool },
}

/// How a call, an offer or a pull ends.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    Done,
    Expired,
    Deadline,
    Peer(String),
    Ticket(String),
    Other(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stats {
    pub offers: usize,
    pub pulls: usize,
    pub reads: u64,
    pub held_back_bytes: usize,
}

pub struct Peer {
    process: Child,
    /// Not its standard output, where UCX logs.
    orders: BufReader<UnixStream>,
    log: File,
}

impl Peer {
    pub fn command() -> Command {
        Command::new(env::current_exe().unwrap())
    }

    /// A process with no endpoint yet. The command must run this program.
    pub fn spawn(command: &mut Command) -> Self {
        let ((ours, theirs), log) = (UnixStream::pair().unwrap(), tempfile::tempfile().unwrap());
        ours.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        command.arg(ROLE).stdin(OwnedFd::from(theirs));
        command.stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
        // A shell that lets go of this program's group would continue a peer that a case has stopped.
        let process = command.process_group(0).spawn().unwrap();
        // The command holds the child's end of the socket, which would hide the child's death.
        command.stdin(std::process::Stdio::null());
        Self { process, orders: BufReader::new(ours), log }
    }

    /// A peer with an endpoint for this machine only.
    pub fn local(command: &mut Command) -> Self {
        let mut this = Self::spawn(command);
        this.open(None).unwrap();
        this
    }

    #[track_caller]
    fn ask<T: DeserializeOwned>(&mut self, order: Order) -> T {
        let (line, mut answer) = (serde_json::to_string(&order).unwrap() + "\n", String::new());
        let sent = self.orders.get_mut().write_all(line.as_bytes());
        let read = sent.and_then(|()| self.orders.read_line(&mut answer));
        let Ok(answer) = serde_json::from_str(&answer) else {
            panic!("no answer to {order:?}: {read:?}, {:?}", self.process.try_wait());
        };
        answer
    }

    pub fn ping(&mut self) {
        self.ask(Order::Ping)
    }

    /// Gives the address of its control socket, or the error's text.
    pub fn open(&mut self, interface: Option<&str>) -> Result<SocketAddr, String> {
        self.ask(Order::Open { interface: interface.map(Into::into) })
    }

    /// Offers a flat tuple that has not been produced. A write of other bytes waits behind the offer.
    pub fn offer(&mut self, seed: u64, shape: &str, lifetime: Duration) -> Ticket {
        self.ask(Order::Offer { seed, shape: shape.into(), lifetime })
    }

    pub fn produce(&mut self, seed: u64, leaves: impl IntoIterator<Item = usize>) {
        self.ask(Order::Produce { seed, leaves: Vec::from_iter(leaves) })
    }

    pub fn withdraw(&mut self, seed: u64) {
        self.ask(Order::Withdraw { seed })
    }

    /// Waits for the offer's end, and for the write that was waiting behind it.
    pub fn end_of_offer(&mut self, seed: u64) -> End {
        self.ask(Order::EndOfOffer { seed })
    }

    /// Gives [`End::Done`] if the pull has started.
    pub fn try_pull(&mut self, seed: u64, ticket: &Ticket, time: Duration) -> End {
        self.ask(Order::Pull { seed, ticket: ticket.clone(), time })
    }

    #[track_caller]
    pub fn pull(&mut self, seed: u64, ticket: &Ticket, time: Duration) {
        assert_eq!(self.try_pull(seed, ticket, time), End::Done);
    }

    /// The leaves that are ready now. The peer compares their bytes.
    pub fn landed(&mut self, seed: u64) -> Vec<usize> {
        self.ask(Order::Landed { seed })
    }

    /// Waits for the end of the pull and of all its leaves.
    pub fn end_of_pull(&mut self, seed: u64) -> End {
        self.ask(Order::EndOfPull { seed })
    }

    /// Returns once its endpoint's thread has finished what it was doing.
    pub fn catch_up(&mut self) {
        self.ask(Order::CatchUp)
    }

    pub fn stats(&mut self) -> Stats {
        self.ask(Order::Stats)
    }

    pub fn shutdown(&mut self) -> End {
        self.ask(Order::Shutdown)
    }

    /// A whole transfer, with every byte compared. `route` may send it through a proxy.
    #[track_caller]
    pub fn send_by(&mut self, to: &mut Self, route: impl FnOnce(Ticket) -> Ticket) {
        let seed = fastrand::u64(1000..);
        let ticket = route(self.offer(seed, MIXED, NEVER));
        to.pull(seed, &ticket, PATIENCE);
        self.produce(seed, 0..4);
        assert_eq!(to.end_of_pull(seed), End::Done);
        assert_eq!(to.landed(seed), [0, 1, 2, 3]);
        assert_eq!(self.end_of_offer(seed), End::Done);
    }

    #[track_caller]
    pub fn send(&mut self, to: &mut Self) {
        self.send_by(to, |ticket| ticket);
    }

    #[track_caller]
    pub fn assert_comes_to_rest(&mut self) {
        eventually(|| {
            matches!(self.stats(), Stats { offers: 0, pulls: 0, held_back_bytes: 0, .. })
        });
    }

    pub fn kill(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }

    /// Returns once all of its threads have stopped.
    pub fn stop(&mut self) {
        let (id, mut status) = (self.signal(libc::SIGSTOP), 0);
        // SAFETY: `status` is valid.
        assert_eq!(unsafe { libc::waitpid(id, &mut status, libc::WUNTRACED) }, id);
        assert!(libc::WIFSTOPPED(status), "the peer ended with the status {status}");
    }

    pub fn resume(&mut self) {
        self.signal(libc::SIGCONT);
    }

    fn signal(&mut self, signal: i32) -> i32 {
        assert_eq!(self.process.try_wait().unwrap(), None, "the peer has ended");
        let id = self.process.id() as i32;
        // SAFETY: it is our child and has not been reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(id, signal) }, 0);
        id
    }

    /// Makes its `main` return, and gives all that it has printed.
    #[track_caller]
    pub fn exit(mut self, drops_everything: bool) -> String {
        self.ask::<()>(Order::Exit { drops_everything });
        eventually(|| self.process.try_wait().unwrap().is_some());
        let status = self.process.wait().unwrap();
        assert!(status.success(), "the peer: {status}");
        self.printed()
    }

    fn printed(&mut self) -> String {
        let mut text = Vec::new();
        _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut text));
        String::from_utf8_lossy(&text).into()
    }

    pub fn listeners(&self) -> Vec<SocketAddr> {
        sockets::listeners(self.process.id())
    }

    /// Whether more has come in than control messages could account for.
    pub fn has_unread_data(&self) -> bool {
        sockets::unread_bytes(self.process.id()) > 10_000
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
        let printed = self.printed();
        if thread::panicking() && !printed.is_empty() {
            eprintln!("a peer of {} printed:\n{printed}", thread::current().name().unwrap_or("?"));
        }
    }
}

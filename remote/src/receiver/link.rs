//! The control connection to one sender, which all pulls from it share.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use bufferry::{Error, RemoteError};
use tokio::net::TcpStream;
use tokio::sync::{Notify, mpsc, oneshot};

use crate::lock;
use crate::peer::Peer;
use crate::protocol::{self, News, Reply, Request, Socket, VERSION, Written, nonsense};
use crate::service::Service;

/// The senders that an endpoint is in touch with.
#[derive(Debug, Default)]
pub struct Senders(Mutex<HashMap<SocketAddr, Arc<Link>>>);

impl Senders {
    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// What a sender has said of itself.
#[derive(Debug)]
pub struct Sender {
    pub peer: Arc<Peer>,
    /// It is asked to write its pieces, and is never read.
    pub writes: bool,
}

#[derive(Debug)]
pub struct Link {
    address: SocketAddr,
    outbox: mpsc::Sender<Request>,
    pulls: Mutex<HashMap<u64, mpsc::Sender<News>>>,
    has_lost_a_pull: Notify,
    /// The writes that have not been answered.
    writes: Mutex<HashMap<u64, oneshot::Sender<Written>>>,
    next_id: AtomicU64,
    sender: OnceLock<Sender>,
    failure: OnceLock<RemoteError>,
}

/// One pull's share of a link. Dropping it tells the sender that the pull has no copy in flight.
#[derive(Debug)]
pub struct Session {
    pub link: Arc<Link>,
    pub pull: u64,
}

impl Session {
    /// It connects in the background, if there is no link yet.
    pub fn new(
        service: &Arc<Service>,
        address: SocketAddr,
        stretches: usize,
    ) -> (Self, mpsc::Receiver<News>) {
        let mut links = lock(&service.senders.0);
        let link = Arc::clone(links.entry(address).or_insert_with(|| {
            let (outbox, requests) = mpsc::channel(protocol::OUTBOX);
            let (pulls, has_lost_a_pull, writes, next_id, sender, failure) = Default::default();
            let link = Arc::new(Link {
                address,
                outbox,
                pulls,
                has_lost_a_pull,
                writes,
                next_id,
                sender,
                failure,
            });
            tokio::spawn(Arc::clone(&link).run(Arc::clone(service), requests));
            link
        }));
        let pull = link.next_id.fetch_add(1, Ordering::Relaxed);
        // The most that a sender can have to say: failures, pieces, confirmations and an ending.
        let (inbox, news) = mpsc::channel(stretches + 2 * protocol::MOST_PIECES + 1);
        lock(&link.pulls).insert(pull, inbox);
        (Self { link, pull }, news)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        lock(&self.link.pulls).remove(&self.pull);
        self.link.has_lost_a_pull.notify_one();
        protocol::send_soon(&self.link.outbox, Request::End { pull: self.pull });
    }
}

impl Link {
    async fn run(self: Arc<Self>, service: Arc<Service>, requests: mpsc::Receiver<Request>) {
        let failure = self.converse(&service, requests).await;
        tracing::debug!(%failure, "a sender's connection ended");
        _ = self.failure.set(failure);
        lock(&service.senders.0).remove(&self.address);
        lock(&self.pulls).clear();
        lock(&self.writes).clear();
    }

    async fn converse(&self, service: &Service, requests: mpsc::Receiver<Request>) -> RemoteError {
        let connected = tokio::select! {
            connected = self.connect() => connected,
            // A later pull then starts afresh, and does not inherit this attempt's long pauses.
            () = self.unwanted() => Err(self.problem("has not answered".into())),
        };
        let handle = |reply| std::future::ready(self.handle(service, reply));
        match connected {
            Ok(mut stream) => self.lost(protocol::converse(&mut stream.0, requests, handle).await),
            Err(error) => error,
        }
    }

    async fn connect(&self) -> Result<Socket<TcpStream>, RemoteError> {
        let unreachable = |error| self.problem(format!("cannot be reached: {error}"));
        let mut stream = Socket(TcpStream::connect(self.address).await.map_err(unreachable)?);
        match protocol::greet(&mut stream.0).await.map_err(|error| self.lost(error))? {
            VERSION => Ok(stream),
            found => Err(RemoteError::Version { found, supported: VERSION }),
        }
    }

    async fn unwanted(&self) {
        while !lock(&self.pulls).is_empty() {
            self.has_lost_a_pull.notified().await;
        }
    }

    fn lost(&self, error: io::Error) -> RemoteError {
        self.problem(match error.kind() {
            io::ErrorKind::InvalidData => format!("broke the protocol: {error}"),
            _ if protocol::is_closed_by_peer(&error) => "has exited or closed its endpoint".into(),
            _ => format!("can no longer be reached: {error}"),
        })
    }

    fn handle(&self, service: &Service, reply: Reply) -> io::Result<()> {
        match reply {
            Reply::Hello { sender, writes } => {
                let peer = service.peers.get(&service.agent, &sender);
                self.sender
                    .set(Sender { peer, writes })
                    .map_err(|_| nonsense("it said hello twice"))
            }
            Reply::Written { write, outcome } => {
                let asker = lock(&self.writes).remove(&write);
                _ = asker.ok_or_else(|| nonsense("it wrote unasked"))?.send(outcome);
                Ok(())
            }
            Reply::About { pull, news } => protocol::deliver(lock(&self.pulls).get(&pull), news),
        }
    }

    /// Waits while the sender is not reading. If the connection has ended, the pull hears of that by its inbox.
    pub async fn send(&self, request: Request) {
        _ = self.outbox.send(request).await;
    }

    /// Sends the request that `request` makes of a write's number, and waits for the answer.
    pub async fn ask_to_write(&self, request: impl FnOnce(u64) -> Request) -> Written {
        // Nothing would answer any more.
        if self.failure.get().is_some() {
            return Written::Never;
        }
        let (write, (asker, answer)) =
            (self.next_id.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        lock(&self.writes).insert(write, asker);
        self.send(request(write)).await;
        answer.await.unwrap_or(Written::Unknown)
    }

    pub fn sender(&self) -> Result<&Sender, Error> {
        self.sender.get().ok_or_else(|| self.broke_protocol("it has not said hello"))
    }

    /// Why the connection ended.
    pub fn failure(&self) -> Error {
        self.failure.get().cloned().map_or(Error::ShutDown, Error::Remote)
    }

    pub fn broke_protocol(&self, how: &str) -> Error {
        self.problem(format!("broke the protocol: {how}")).into()
    }

    pub fn problem(&self, problem: String) -> RemoteError {
        RemoteError::Peer { address: self.address, problem }
    }
}

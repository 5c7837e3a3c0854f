//! The control connection to one sender, which all pulls from it share.

use std::collections::HashMap;
use std::ffi::CString;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use bufferry::{Error, RemoteError};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::peer::Peer;
use crate::lock;
use crate::protocol::{self, News, Reply, Request, VERSION, nonsense};
use crate::service::Service;

/// The senders that an endpoint is in touch with.
#[derive(Debug, Default)]
pub struct Senders {
    links: Mutex<HashMap<SocketAddr, Arc<Link>>>,
    /// NIXL knows a peer once, and a read from it may outlast a link.
    peers: Mutex<HashMap<CString, Weak<Peer>>>,
}

impl Senders {
    pub fn clear(&self) {
        lock(&self.links).clear();
    }
}

#[derive(Debug)]
pub struct Link {
    address: SocketAddr,
    outbox: mpsc::Sender<Request>,
    /// Each pull checks its news as it comes, and ends at the first that it does not expect.
    pulls: Mutex<HashMap<u64, mpsc::UnboundedSender<News>>>,
    next_pull: AtomicU64,
    peer: OnceLock<Arc<Peer>>,
    failure: OnceLock<RemoteError>,
}

/// One pull's share of a link. Dropping it tells the sender that the pull has no read in flight.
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
    ) -> (Self, mpsc::UnboundedReceiver<News>) {
        let mut links = lock(&service.senders.links);
        let link = Arc::clone(links.entry(address).or_insert_with(|| {
            let (outbox, requests) = mpsc::channel(protocol::OUTBOX);
            let (pulls, next_pull, peer, failure) = Default::default();
            let link = Arc::new(Link { address, outbox, pulls, next_pull, peer, failure });
            tokio::spawn(Arc::clone(&link).run(Arc::clone(service), requests));
            link
        }));
        let (pull, (inbox, news)) =
            (link.next_pull.fetch_add(1, Ordering::Relaxed), mpsc::unbounded_channel());
        lock(&link.pulls).insert(pull, inbox);
        (Self { link, pull }, news)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let (link, pull) = (Arc::clone(&self.link), self.pull);
        lock(&link.pulls).remove(&pull);
        if let Err(mpsc::error::TrySendError::Full(end)) =
            link.outbox.try_send(Request::End { pull })
        {
            tokio::runtime::Handle::try_current()
                .map(|runtime| runtime.spawn(async move { link.send(end).await }))
                .ok();
        }
    }
}

impl Link {
    async fn run(self: Arc<Self>, service: Arc<Service>, requests: mpsc::Receiver<Request>) {
        let failure = self.converse(&service, requests).await;
        tracing::debug!(%failure, "a sender's connection ended");
        _ = self.failure.set(failure);
        lock(&service.senders.links).remove(&self.address);
        lock(&self.pulls).clear();
    }

    async fn converse(&self, service: &Service, requests: mpsc::Receiver<Request>) -> RemoteError {
        let mut stream = match TcpStream::connect(self.address).await {
            Ok(stream) => stream,
            Err(error) => return self.problem(format!("cannot be reached: {error}")),
        };
        let handle = |reply| std::future::ready(self.handle(service, reply));
        let error = match protocol::greet(&mut stream).await {
            Ok(VERSION) => protocol::converse(stream, requests, handle).await,
            Ok(found) => return RemoteError::Version { found, supported: VERSION },
            Err(error) => error,
        };
        self.problem(match error.kind() {
            io::ErrorKind::InvalidData => format!("broke the protocol: {error}"),
            _ if protocol::is_closed_by_peer(&error) => "has exited or closed its endpoint".into(),
            _ => format!("can no longer be reached: {error}"),
        })
    }

    fn handle(&self, service: &Service, reply: Reply) -> io::Result<()> {
        match reply {
            Reply::Hello { agent, metadata } => {
                let mut peers = lock(&service.senders.peers);
                peers.retain(|_, peer| peer.strong_count() > 0);
                let peer = peers.get(&agent).and_then(Weak::upgrade).unwrap_or_else(|| {
                    Arc::new(Peer::new(&service.agent, agent.clone(), metadata.into_vec()))
                });
                peers.insert(agent, Arc::downgrade(&peer));
                self.peer.set(peer).map_err(|_| nonsense("it said hello twice"))
            }
            Reply::About { pull, news } => {
                // A pull that has just ended here may still be told more.
                lock(&self.pulls).get(&pull).map(|inbox| inbox.send(news));
                Ok(())
            }
        }
    }

    /// Waits while the sender is not reading. If the connection has ended, the pull hears of that by its inbox.
    pub async fn send(&self, request: Request) {
        _ = self.outbox.send(request).await;
    }

    pub fn peer(&self) -> Result<&Arc<Peer>, Error> {
        self.peer.get().ok_or_else(|| self.broke_protocol("it has not said hello"))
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

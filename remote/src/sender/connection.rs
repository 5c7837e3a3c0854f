//! Accepts receivers, and passes their messages to the tasks that serve their pulls.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::serve::{self, Progress};
use super::write::Write;
use crate::lock;
use crate::peer::Peer;
use crate::protocol::{self, Ending, Identity, News, Reply, Request, Socket, nonsense};
use crate::service::Service;
use crate::staging::Reserve;

/// How long a new connection may stay silent.
const GREETING_TIME: Duration = Duration::from_secs(60);

/// One receiver.
#[derive(Debug)]
pub struct Connection {
    pub service: Arc<Service>,
    pub reserve: Reserve,
    pub outbox: mpsc::Sender<Reply>,
    /// Known once it has asked for a write.
    peer: OnceLock<Arc<Peer>>,
    /// Each is dropped when its pull sends `End`, and all when the connection ends.
    pulls: Mutex<HashMap<u64, mpsc::Sender<Progress>>>,
    has_said_hello: AtomicBool,
    was_closed_by_peer: AtomicBool,
}

/// It never returns.
pub async fn listen(service: Arc<Service>, listener: Socket<TcpListener>) {
    loop {
        match listener.0.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(converse(Arc::clone(&service), Socket(stream)))),
            Err(error) => {
                tracing::warn!(%error, "cannot accept a receiver");
                // Most often there are no descriptors left, and trying again at once would spin.
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn converse(service: Arc<Service>, mut stream: Socket<TcpStream>) {
    let greeting = timeout(GREETING_TIME, protocol::greet(&mut stream.0)).await;
    if !matches!(greeting, Ok(Ok(protocol::VERSION))) {
        return tracing::debug!(?greeting, "refused a connection");
    }
    let (outbox, replies) = mpsc::channel(protocol::OUTBOX);
    let (reserve, peer, pulls, has_said_hello, was_closed_by_peer) = Default::default();
    let connection = Arc::new(Connection {
        service,
        reserve,
        outbox,
        peer,
        pulls,
        has_said_hello,
        was_closed_by_peer,
    });
    let error =
        protocol::converse(&mut stream.0, replies, |request| connection.handle(request)).await;
    tracing::debug!(%error, "a receiver's connection ended");
    connection.was_closed_by_peer.store(protocol::is_closed_by_peer(&error), Ordering::Relaxed);
    lock(&connection.pulls).clear();
}

impl Connection {
    async fn handle(self: &Arc<Self>, request: Request) -> io::Result<()> {
        let (inbox, progress) = match request {
            Request::Pull { pull, offer, patience } => {
                return self.begin(pull, &offer, patience).await;
            }
            Request::Write { pull, chunk, write, receiver, slot } => {
                let write = Box::new(Write::new(self, write, receiver, slot));
                (lock(&self.pulls).get(&pull).cloned(), Progress::Write { chunk, write })
            }
            Request::Done { pull, chunk } => {
                (lock(&self.pulls).get(&pull).cloned(), Progress::Done { chunk })
            }
            Request::End { pull } => (lock(&self.pulls).remove(&pull), Progress::End),
        };
        protocol::deliver(inbox.as_ref(), progress)
    }

    async fn begin(
        self: &Arc<Self>,
        pull: u64,
        offer: &[u8],
        patience: Duration,
    ) -> io::Result<()> {
        let Some(reader) = self.service.offers.admit(offer) else {
            self.tell(pull, News::Ended(Ending::Expired)).await;
            return Ok(());
        };
        // Only the holder of a ticket learns how to reach NIXL.
        if !self.has_said_hello.swap(true, Ordering::Relaxed) {
            let agent = &self.service.agent;
            // A receiver that does not read its replies must not keep the offer.
            let hello = self
                .outbox
                .try_send(Reply::Hello { sender: Identity::of(agent), writes: agent.is_tcp() });
            hello.map_err(|_| nonsense("too many messages"))?;
        }
        let (inbox, progress) = mpsc::channel(protocol::MOST_PIECES + 1);
        if lock(&self.pulls).insert(pull, inbox).is_some() {
            return Err(nonsense("a pull began twice"));
        }
        tokio::spawn(serve::serve(Arc::clone(self), pull, reader, progress, patience));
        Ok(())
    }

    /// Waits while the receiver is not reading. If the connection has ended, the pull hears of that by its inbox.
    pub async fn tell(&self, pull: u64, news: News) {
        _ = self.outbox.send(Reply::About { pull, news }).await;
    }

    pub fn peer(&self, receiver: &Identity) -> &Arc<Peer> {
        self.peer.get_or_init(|| self.service.peers.get(&self.service.agent, receiver))
    }

    /// How long NIXL may go on serving this receiver's reads, now that its connection has ended.
    pub fn aftermath(&self) -> Duration {
        match self.was_closed_by_peer.load(Ordering::Relaxed) {
            // Its requests may still be queued here.
            true => Duration::from_secs(2),
            // The link may come back, and Linux keeps trying to send on a connection for about 15 minutes.
            false => Duration::from_secs(20 * 60),
        }
    }
}

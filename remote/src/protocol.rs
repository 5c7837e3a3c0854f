//! The messages of the control connection, which a receiver opens to a sender over TCP. No data travels on it.
//!
//! ```text
//! receiver                      sender
//!   Pull       ------------->
//!              <-------------   Hello       once for each connection
//!              <-------------   Piece       as leaves are produced; or Failed
//!   (NIXL reads the piece)
//!   Done       ------------->
//!              <-------------   Confirmed   only while the sender still holds the memory; or Ended
//!   End        ------------->               once no read is in flight
//! ```
//!
//! Over TCP, UCX emulates a read, and aborts the process that serves it if the reader has died. So a sender on TCP is never
//! read. In place of each read the receiver sends `Write` with a slot of its staging, and the sender answers `Written`.
//!
//! A leaf is ready only when its pieces are confirmed, so no clock decides whether its bytes are the offered ones.
//! NIXL's own notifications are not used: nothing can sleep on them, they do not tell of a peer's exit, and they would
//! need NIXL's metadata in the ticket, where a forged copy could crash UCX.

use std::ffi::CString;
use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::nixl::{Agent, Memory, Registration};

/// The version of tickets, of these messages and of the [plan](crate::plan).
pub const VERSION: u32 = 1;

const MAGIC: [u8; 4] = *b"BFRC";

/// Room for the longest ticket.
const LONGEST_MESSAGE: usize = crate::Ticket::MAX_BYTES + 1024;

/// The most pieces of one pull that are announced and not confirmed.
pub const MOST_PIECES: usize = 64;

/// How many messages may wait to be written.
pub const OUTBOX: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// `offer` is the body of its ticket. `patience` is what is left until the pull's deadline.
    Pull {
        pull: u64,
        offer: ByteBuf,
        patience: Duration,
    },
    /// Asks for the piece that starts with this chunk to be written to the start of a slot. It is always answered.
    Write {
        pull: u64,
        chunk: usize,
        write: u64,
        receiver: Identity,
        slot: Registered,
    },
    /// The piece that starts with this chunk has arrived.
    Done {
        pull: u64,
        chunk: usize,
    },
    End {
        pull: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// If it `writes`, no piece is longer than a slot.
    Hello {
        sender: Identity,
        writes: bool,
    },
    About {
        pull: u64,
        news: News,
    },
    Written {
        write: u64,
        outcome: Written,
    },
}

/// Unless a write is whole, its pull has ended or is about to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Written {
    Whole,
    Never,
    /// It failed, and some of its bytes may still be on their way.
    Unknown,
}

/// How NIXL reaches an endpoint.
#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    pub name: CString,
    pub metadata: ByteBuf,
}

impl Identity {
    pub fn of(agent: &Agent) -> Self {
        Self { name: agent.name().into(), metadata: agent.metadata().to_vec().into() }
    }
}

/// Some memory, and what a peer's NIXL needs to use it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registered {
    pub memory: Memory,
    pub metadata: ByteBuf,
}

impl Registered {
    pub fn of(registration: &Registration) -> Self {
        Self { memory: registration.memory(), metadata: registration.metadata().to_vec().into() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    /// `source` is `None` if the chunks have no bytes.
    Piece {
        chunks: Range<usize>,
        source: Option<Source>,
    },
    Failed {
        chunks: Range<usize>,
        cause: String,
    },
    Confirmed {
        chunk: usize,
    },
    Ended(Ending),
}

/// Where the sender has a piece.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    pub within: Registered,
    /// Addresses and lengths within it. One after another, they are the piece.
    pub runs: Vec<(u64, usize)>,
}

/// Why the sender will not finish a pull.
#[derive(Debug, Serialize, Deserialize)]
pub enum Ending {
    Expired,
    Deadline,
    ShutDown,
    Failed(String),
}

pub fn config() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<{ 4 * LONGEST_MESSAGE }>()
}

pub fn nonsense(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}

/// Shuts a socket down when it is dropped. Closing it would not be enough, since a forked child has it too.
#[derive(Debug)]
pub struct Socket<S: AsFd>(pub S);

impl<S: AsFd> Drop for Socket<S> {
    fn drop(&mut self) {
        _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

/// Sets up a new connection, and gives the other side's version.
pub async fn greet(stream: &mut TcpStream) -> io::Result<u32> {
    stream.set_nodelay(true)?;
    // Otherwise an idle connection to a host that has vanished would last for ever.
    let (idle, interval) = (Duration::from_secs(60), Duration::from_secs(10));
    let keepalive = TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(6);
    SockRef::from(&*stream).set_tcp_keepalive(&keepalive)?;

    stream.write_all([MAGIC, VERSION.to_le_bytes()].as_flattened()).await?;
    let mut magic = [0; 4];
    stream.read_exact(&mut magic).await?;
    if magic != MAGIC {
        return Err(nonsense("it is not a bufferry endpoint"));
    }
    stream.read_u32_le().await
}

/// Writes what comes from `outbox` and gives what it reads to `handle`, until the connection fails.
pub async fn converse<In: DeserializeOwned, Handled: Future<Output = io::Result<()>>>(
    stream: &mut TcpStream,
    mut outbox: mpsc::Receiver<impl Serialize>,
    mut handle: impl FnMut(In) -> Handled,
) -> io::Error {
    let (reader, mut writer) = stream.split();
    let reading = async {
        let (mut reader, mut bytes) = (BufReader::new(reader), Vec::new());
        loop {
            let len = reader.read_u32_le().await? as usize;
            if len > LONGEST_MESSAGE {
                return Err(nonsense(format!("a message has {len} bytes")));
            }
            bytes.clear();
            // This grows only as bytes arrive.
            if (&mut reader).take(len as u64).read_to_end(&mut bytes).await? < len {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let (message, _) = bincode::serde::decode_from_slice(&bytes, config())
                .map_err(|error| nonsense(format!("a message cannot be read: {error}")))?;
            handle(message).await?;
        }
    };
    let writing = async {
        let (mut messages, mut bytes) = (Vec::new(), Vec::new());
        while outbox.recv_many(&mut messages, OUTBOX).await > 0 {
            bytes.clear();
            for message in messages.drain(..) {
                let message =
                    bincode::serde::encode_to_vec(message, config()).map_err(io::Error::other)?;
                bytes.extend((message.len() as u32).to_le_bytes());
                bytes.extend(message);
            }
            writer.write_all(&bytes).await?;
        }
        Err(io::ErrorKind::ConnectionAborted.into())
    };
    let Err(error): io::Result<std::convert::Infallible> = tokio::select! {
        biased;
        ended = reading => ended,
        ended = writing => ended,
    };
    error
}

/// Gives a message to the task of its pull. An inbox has room for all that an honest peer can say, and a pull that has
/// just ended here may still be heard from.
pub fn deliver<T>(inbox: Option<&mpsc::Sender<T>>, message: T) -> io::Result<()> {
    match inbox.map(|inbox| inbox.try_send(message)) {
        Some(Err(mpsc::error::TrySendError::Full(_))) => Err(nonsense("it says too much")),
        _ => Ok(()),
    }
}

/// Sends from a destructor, which cannot wait for room.
pub fn send_soon<T: Send + 'static>(outbox: &mpsc::Sender<T>, message: T) {
    if let Err(mpsc::error::TrySendError::Full(message)) = outbox.try_send(message)
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
    {
        let outbox = outbox.clone();
        runtime.spawn(async move { _ = outbox.send(message).await });
    }
}

/// Whether this is how a connection fails when the other process closes it or exits.
pub fn is_closed_by_peer(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

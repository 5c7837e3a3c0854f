//! The second process, which offers on request. Its input is a socket to the first.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use bufferry::TransferManager;
use bufferry_remote::{Endpoint, Terms};
use clap::ValueEnum;

use super::Source;
use super::alone::{Description, Registered};
use crate::Options;

/// The first process's handle on it.
pub struct Sender {
    process: Child,
    socket: BufReader<UnixStream>,
    description: Result<Description, String>,
}

impl Sender {
    pub fn start(options: &Options) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let backend = options.backend.and_then(|backend| backend.to_possible_value());
        // UCX logs to the standard output, which is for the rows.
        let process = Command::new(std::env::current_exe()?)
            .args(backend.map(|name| format!("--backend={}", name.get_name())))
            .args(options.quick.then_some("--quick"))
            .arg("remote-sender")
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr())
            .spawn()
            .context("cannot start the sender")?;
        let (socket, description) = (BufReader::new(ours), Err(String::new()));
        let mut sender = Self { process, socket, description };
        sender.description = serde_json::from_slice(&sender.receive()?)?;
        Ok(sender)
    }

    /// How NIXL alone can read the large source, or why it cannot.
    pub(super) fn description(&self) -> &Result<Description, String> {
        &self.description
    }

    /// Has it make an offer, and gives the [`clock`] from just before that, and the ticket's bytes.
    pub(super) fn offer(&mut self, source: Source) -> Result<(f64, Vec<u8>)> {
        self.socket.get_mut().write_all(&[source as u8]).context("the sender has gone")?;
        let message = self.receive()?;
        let (start, ticket) = message.split_first_chunk().context("the sender gave no time")?;
        Ok((f64::from_le_bytes(*start), ticket.to_vec()))
    }

    fn receive(&mut self) -> Result<Vec<u8>> {
        let mut len = [0; size_of::<usize>()];
        self.socket.read_exact(&mut len).context("the sender has gone")?;
        let mut message = vec![0; usize::from_le_bytes(len)];
        self.socket.read_exact(&mut message).context("the sender has gone")?;
        Ok(message)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// The second process's work, until the first has gone.
pub fn serve(options: &Options) -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let send =
        |message: &[u8]| (&socket).write_all(&[&message.len().to_le_bytes(), message].concat());
    let manager = TransferManager::new(options.open_device()?);
    let endpoint = Endpoint::open(&manager)?;
    let mut buffers = Vec::new();
    for source in Source::ALL {
        let buffer = manager.to_device(source.values(options)?.literal()?)?;
        buffer.definition_event().wait()?;
        buffers.push(buffer);
    }
    let alone = Registered::new(&buffers[Source::Large as usize])?;
    send(&serde_json::to_vec(&alone.as_ref().map(Registered::describe))?)?;

    for request in BufReader::new(&socket).bytes() {
        let buffer = buffers.get(usize::from(request?)).context("there is no such source")?;
        let start = clock();
        let offer = endpoint.offer(buffer, Terms::default())?;
        send(&[&start.to_le_bytes(), offer.ticket().as_bytes()].concat())?;
        offer.wait()?;
    }
    Ok(())
}

/// Seconds on a clock that both processes share, as an `Instant` cannot be sent.
pub fn clock() -> f64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `now`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now) };
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}

//! Lines of text over the second process's input and output. A process that dies closes them, so the other never hangs.

use std::io::{BufRead, BufReader, Write, stdin, stdout};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use bufferry_remote::Ticket;

use crate::Result;

/// The receiver's replies to a ticket. Only the example's clock needs them.
pub const PULLING: &str = "pulling";
pub const LANDED: &str = "landed";

/// The sender's end.
pub struct Channel {
    receiver: Child,
    tickets: ChildStdin,
    replies: BufReader<ChildStdout>,
}

impl Channel {
    pub fn start(mut command: Command) -> Result<Self> {
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut receiver =
            started.map_err(|error| format!("cannot run {:?}: {error}", command.get_program()))?;
        let tickets = receiver.stdin.take().ok_or("the receiver has no input")?;
        let replies = BufReader::new(receiver.stdout.take().ok_or("the receiver has no output")?);
        Ok(Self { receiver, tickets, replies })
    }

    pub fn send(&mut self, ticket: &Ticket) -> Result<()> {
        let line = serde_json::to_string(ticket)?;
        Ok(writeln!(self.tickets, "{line}").map_err(|_| "the receiver has gone")?)
    }

    /// Waits for a reply, and shows whatever else the receiver prints.
    pub fn wait_for(&mut self, reply: &str) -> Result<()> {
        for line in (&mut self.replies).lines() {
            match line? {
                line if line == reply => return Ok(()),
                line => writeln!(stdout(), "{line}")?,
            }
        }
        Err("the receiver has gone".into())
    }

    /// The receiver's exit status is its verdict.
    pub fn wait_for_success(&mut self) -> Result<()> {
        std::io::copy(&mut self.replies, &mut stdout())?;
        let status = self.receiver.wait()?;
        if status.success() { Ok(()) } else { Err(format!("the receiver failed, {status}").into()) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        _ = self.receiver.kill();
        _ = self.receiver.wait();
    }
}

pub fn next_ticket() -> Result<Ticket> {
    let line = stdin().lines().next().ok_or("the sender has gone")??;
    Ok(serde_json::from_str(&line)?)
}

pub fn reply(word: &str) -> Result<()> {
    Ok(writeln!(stdout(), "{word}").map_err(|_| "the sender has gone")?)
}

//! Stands between a receiver and a sender's control socket, and holds a transfer at an exact message.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use bufferry_remote::Ticket;

use crate::wire::{self, GREETING_BYTES, Kind, Side};

/// Gives the messages that take one's place.
type Edit = Box<dyn FnOnce(Vec<u8>) -> Vec<Vec<u8>> + Send>;

pub struct Proxy {
    listener: TcpListener,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// A message of these kinds waits, and so does all that follows it in its direction.
    held: Vec<Kind>,
    seen: Vec<Kind>,
    edit: Option<(Kind, Edit)>,
    /// By the side that they lead to.
    sockets: Vec<(Side, TcpStream)>,
    hides_closes: bool,
}

impl Proxy {
    /// Its threads stay in the caller's network namespace.
    pub fn start(listener: TcpListener, sender: SocketAddr) -> Self {
        let this = Self { listener: listener.try_clone().unwrap(), shared: Arc::default() };
        let shared = Arc::clone(&this.shared);
        thread::spawn(move || {
            while let Ok((receiver, _)) = listener.accept() {
                let Ok(sender) = TcpStream::connect(sender) else { continue };
                shared.forward(&receiver, &sender, Side::Receiver);
                shared.forward(&sender, &receiver, Side::Sender);
            }
        });
        this
    }

    pub fn on_loopback(sender: SocketAddr) -> Self {
        Self::start(TcpListener::bind("127.0.0.1:0").unwrap(), sender)
    }

    pub fn redirect(&self, ticket: &Ticket) -> Ticket {
        wire::redirected(ticket, self.listener.local_addr().unwrap())
    }

    /// Holds these kinds from now on, and lets all others go. It forgets what it has seen.
    pub fn hold(&self, kinds: &[Kind]) {
        let mut state = self.shared.lock();
        state.held = kinds.to_vec();
        state.seen.clear();
        self.shared.changed.notify_all();
    }

    pub fn release(&self) {
        self.hold(&[]);
    }

    /// Whether such a message has arrived since the last [`hold`](Self::hold).
    pub fn has_seen(&self, kind: Kind) -> bool {
        self.shared.lock().seen.contains(&kind)
    }

    pub fn edit_next(
        &self,
        kind: Kind,
        edit: impl FnOnce(Vec<u8>) -> Vec<Vec<u8>> + Send + 'static,
    ) {
        self.shared.lock().edit = Some((kind, Box::new(edit)));
    }

    /// Closes the receiver's connection, and keeps that from the sender.
    pub fn disconnect_the_receiver(&self) {
        let mut state = self.shared.lock();
        state.hides_closes = true;
        let sockets = state.sockets.iter().filter(|(side, _)| *side == Side::Receiver);
        sockets.for_each(|(_, socket)| _ = socket.shutdown(Shutdown::Both));
    }

    /// Closes its connections, and drops the messages that it holds.
    pub fn disconnect(&self) {
        let sockets = std::mem::take(&mut self.shared.lock().sockets);
        sockets.iter().for_each(|(_, socket)| _ = socket.shutdown(Shutdown::Both));
        self.release();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        // This ends the thread that waits in `accept`.
        // SAFETY: the listener's descriptor is open.
        unsafe { libc::shutdown(std::os::fd::AsRawFd::as_raw_fd(&self.listener), libc::SHUT_RDWR) };
        self.disconnect();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn forward(self: &Arc<Self>, from: &TcpStream, to: &TcpStream, side: Side) {
        let [mut from, mut to, kept] = [from, to, to].map(|it| it.try_clone().unwrap());
        to.set_nodelay(true).unwrap();
        self.lock().sockets.push((side.other(), kept));
        let this = Arc::clone(self);
        thread::spawn(move || {
            _ = this.pump(&mut from, &mut to, side);
            if !this.lock().hides_closes {
                _ = to.shutdown(Shutdown::Both);
            }
        });
    }

    /// It ends only with an error, which a closed connection is too.
    fn pump(&self, from: &mut TcpStream, to: &mut TcpStream, side: Side) -> io::Result<()> {
        let mut greeting = [0; GREETING_BYTES];
        from.read_exact(&mut greeting)?;
        to.write_all(&greeting)?;
        loop {
            let message = wire::read_message(from)?;
            let (kind, mut state) = (Kind::of(&message, side), self.lock());
            state.seen.push(kind);
            let mut state = self.changed.wait_while(state, |it| it.held.contains(&kind)).unwrap();
            let edit = state.edit.take_if(|(wanted, _)| *wanted == kind);
            drop(state);
            let messages = match edit {
                Some((_, edit)) => edit(message),
                None => vec![message],
            };
            messages.iter().try_for_each(|message| to.write_all(&wire::frame(message)))?;
        }
    }
}

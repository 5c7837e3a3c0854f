//! An endpoint's thread, and what its tasks share. All of NIXL's calls are made on that thread.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bufferry::{Device, Error, RemoteError, Result};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::held_back::HeldBack;
use crate::nixl::Agent;
use crate::peer::Peers;
use crate::protocol::Socket;
use crate::receiver::Senders;
use crate::registry::Registry;
use crate::sender::{self, Offers};
use crate::staging::{Side, Staging};
use crate::stats::Counters;
use crate::{EndpointOptions, EndpointStats, lock};

#[derive(Debug)]
pub struct Service {
    pub address: SocketAddr,
    /// No interface was named, so it talks to no other host.
    pub is_local: bool,
    pub agent: Arc<Agent>,
    pub registry: Registry,
    pub outgoing: Arc<Staging>,
    pub incoming: Arc<Staging>,
    pub held_back: Arc<HeldBack>,
    pub offers: Offers,
    pub senders: Senders,
    pub peers: Peers,
    pub counters: Counters,
    /// Cancelled to end all offers and pulls.
    pub closing: CancellationToken,
    /// The work that the thread stays for.
    work: TaskTracker,
    runtime: Handle,
    has_stopped: (Mutex<bool>, Condvar),
}

impl Service {
    pub fn start(device: &Device, options: EndpointOptions) -> Result<Arc<Self>> {
        // A channel would leave Rust's handle of this thread behind, which a C program's leak checker reports.
        let (device, opened) = (device.clone(), Arc::new((Mutex::new(None), Condvar::new())));
        let shared = Arc::clone(&opened);
        let report = move |outcome| {
            *lock(&shared.0) = Some(outcome);
            shared.1.notify_one();
        };
        let run = move || match catch_unwind(AssertUnwindSafe(|| Self::open(&device, &options))) {
            Ok(Ok((service, runtime, listener))) => {
                report(Ok(Arc::clone(&service)));
                service.run(runtime, listener);
            }
            Ok(Err(error)) => report(Err(error)),
            Err(_) => report(Err(failed("open the endpoint", "its thread panicked"))),
        };
        let thread = std::thread::Builder::new().name("bufferry-remote".into());
        thread.spawn(run).map_err(|error| failed("start a thread", error))?;
        let waited = opened.1.wait_while(lock(&opened.0), |outcome| outcome.is_none());
        let outcome = waited.unwrap_or_else(PoisonError::into_inner).take();
        Ok(outcome.expect("the wait ends with an outcome")?)
    }

    fn open(
        device: &Device,
        options: &EndpointOptions,
    ) -> Result<(Arc<Self>, Runtime, TcpListener), RemoteError> {
        let ip = options.interface.as_deref().map_or(Ok(Ipv4Addr::LOCALHOST.into()), address_of)?;
        let runtime = Builder::new_current_thread().enable_io().enable_time().build();
        let runtime = runtime.map_err(|error| failed("set up polling", error))?;
        let cannot_listen = |error| failed(&format!("listen on {ip}"), error);
        let listener = runtime.block_on(TcpListener::bind((ip, 0))).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        if options.interface.is_some() {
            // NIXL connects to itself, and where it cannot, it takes minutes to give up.
            std::net::TcpStream::connect_timeout(&address, Duration::from_secs(5)).map_err(
                |error| {
                    failed(
                        &format!("reach {address} from this host, which needs lo to be up"),
                        error,
                    )
                },
            )?;
        }
        let agent = Agent::open(options)?;
        let service = Self {
            address,
            is_local: options.interface.is_none(),
            registry: Registry::new(&agent, device, options.stage_device_memory),
            agent,
            outgoing: Staging::new(device, Side::Sender, options.staging_bytes),
            incoming: Staging::new(device, Side::Receiver, options.staging_bytes),
            held_back: HeldBack::new(options.held_back_limit),
            offers: Offers::default(),
            senders: Senders::default(),
            peers: Peers::default(),
            counters: Counters::default(),
            closing: CancellationToken::new(),
            work: TaskTracker::new(),
            runtime: runtime.handle().clone(),
            has_stopped: Default::default(),
        };
        Ok((Arc::new(service), runtime, listener))
    }

    fn run(self: Arc<Self>, runtime: Runtime, listener: TcpListener) {
        let (listening, sweeping) = (Arc::clone(&self), Arc::clone(&self));
        runtime.spawn(
            self.closing
                .clone()
                .run_until_cancelled_owned(sender::listen(listening, Socket(listener))),
        );
        runtime.spawn(async move { sweeping.registry.sweep().await });
        runtime.block_on(self.work.wait());

        self.closing.cancel();
        // First, so that no peer can touch the memory that the remaining tasks hold back.
        self.agent.close();
        drop(runtime);
        self.senders.clear();
        self.outgoing.clear();
        self.incoming.clear();
        self.registry.clear();
        *lock(&self.has_stopped.0) = true;
        self.has_stopped.1.notify_all();
    }

    /// Starts work that the thread stays for.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.work.spawn_on(work, &self.runtime);
    }

    /// Starts work that must run to its end even if the caller stops waiting for it.
    pub fn uninterrupted<T: Send + 'static, Work: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: Work,
    ) -> impl Future<Output = Result<T>> + use<T, Work> {
        let task = self.work.spawn_on(work, &self.runtime);
        async move { task.await.unwrap_or(Err(Error::Abandoned)) }
    }

    /// Fails if it takes no new offer or pull. Otherwise the thread stays while the token is kept.
    pub fn admit(&self) -> Result<TaskTrackerToken> {
        let token = self.work.token();
        if self.closing.is_cancelled() {
            return Err(Error::ShutDown);
        }
        self.held_back.check()?;
        Ok(token)
    }

    /// Lets the thread leave when its work is done.
    pub fn stop_when_idle(&self) {
        self.work.close();
    }

    /// Ends all offers and pulls, and says whether the thread has left by the deadline.
    pub fn stop(&self, deadline: Instant) -> bool {
        self.closing.cancel();
        self.stop_when_idle();
        let (has_stopped, changed) = &self.has_stopped;
        let left = deadline.saturating_duration_since(Instant::now());
        let waited = changed.wait_timeout_while(lock(has_stopped), left, |stopped| !*stopped);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn stats(&self) -> EndpointStats {
        let counters = &self.counters;
        EndpointStats {
            offers: counters.offers.clones(),
            pulls: counters.pulls.clones(),
            bytes_sent: counters.bytes_sent.get(),
            bytes_received: counters.bytes_received.get(),
            bytes_staged: counters.bytes_staged.get(),
            reads: counters.reads.get(),
            registrations: self.registry.count(),
            registrations_made: self.registry.made.get(),
            staging_bytes: self.outgoing.bytes() + self.incoming.bytes(),
            held_back_bytes: self.held_back.bytes(),
        }
    }
}

fn failed(what: &str, error: impl std::fmt::Display) -> RemoteError {
    RemoteError::Endpoint(format!("cannot {what}: {error}"))
}

/// An interface's IPv4 address, or else its IPv6 address.
fn address_of(name: &str) -> Result<IpAddr, RemoteError> {
    let all = if_addrs::get_if_addrs().map_err(|error| failed("list the interfaces", error))?;
    let named = all.iter().filter(|interface| interface.name == name);
    named.map(if_addrs::Interface::ip).min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
        let names = std::collections::BTreeSet::from_iter(all.iter().map(|it| it.name.as_str()));
        RemoteError::Endpoint(format!(
            "there is no network interface {name:?} with an address; this machine has {}",
            Vec::from_iter(names).join(", ")
        ))
    })
}

//! NIXL without bufferry: one request, between buffers that were registered beforehand.

use std::ffi::CString;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Context, Result, bail};
use bufferry::{Export, ShapedBuffer};
use bufferry_remote::EndpointOptions;
use bufferry_remote::nixl::{Agent, Direction, Memory, Registration, Segment, Space};

use super::PATIENCE;

/// An agent's metadata, that of its registration, and the memory.
pub type Description = (Vec<u8>, Vec<u8>, Memory);

/// What is done between two polls, and its name.
pub type Polling = (&'static str, fn());

/// A busy poll can keep NIXL's own threads from a core, so the best one depends on the machine.
const POLLINGS: [Polling; 4] = [
    ("no pause", hint::spin_loop),
    ("a yield", thread::yield_now),
    ("pauses of 0.1 ms", || thread::sleep(Duration::from_micros(100))),
    ("pauses of 1 ms", || thread::sleep(Duration::from_millis(1))),
];
const TRIALS: usize = 3;

/// A buffer of one array, registered with an agent of its own.
pub struct Registered {
    registration: Registration,
    agent: Arc<Agent>,
    // Last, so that the memory outlives the agent.
    _memory: Export,
}

impl Registered {
    /// The inner error says that NIXL refuses a GPU's memory.
    pub fn new(buffer: &ShapedBuffer) -> Result<Result<Self, String>> {
        let (export, info) = (buffer.as_view().export()?, buffer.device().info());
        export.ready().wait()?;
        let len = buffer.shape().as_array().context("it is not an array")?.device_byte_size();
        let space =
            if info.host_addressable { Space::Host(0) } else { Space::Gpu(info.ordinal as u64) };
        let agent = Agent::open(&EndpointOptions::default())?;
        // SAFETY: this is the buffer's memory, which the export keeps until the agent has gone.
        match unsafe { agent.register(Memory { space, address: export.addresses()[0].0, len }) } {
            Err(_) if !info.host_addressable => Ok(Err("NIXL refuses the device's memory".into())),
            registered => Ok(Ok(Self { registration: registered?, agent, _memory: export })),
        }
    }

    pub fn describe(&self) -> Description {
        let Self { agent, registration, .. } = self;
        (agent.metadata().to_vec(), registration.metadata().to_vec(), registration.memory())
    }
}

pub struct Reader {
    peer: CString,
    from: Memory,
    to: Registered,
}

impl Reader {
    /// `to` is as large as the sender's buffer, and nothing else may use it during a read.
    pub fn connect(
        sender: &Result<Description, String>,
        to: &ShapedBuffer,
    ) -> Result<Result<Self, String>> {
        let ((agent, registration, from), to) = match (sender.clone(), Registered::new(to)?) {
            (Ok(sender), Ok(to)) => (sender, to),
            (Err(refusal), _) | (_, Err(refusal)) => return Ok(Err(refusal)),
        };
        // SAFETY: both are what the sender's agent gave.
        let peer = unsafe { to.agent.load(&agent).and_then(|_| to.agent.load(&registration))? };
        Ok(Ok(Self { peer, from, to }))
    }

    /// A write gives the sender the bytes that were read from it, so it comes after a read.
    pub fn copy(&self, direction: Direction, (_, pause): Polling) -> Result<()> {
        let (from, to, start) = (self.from, self.to.registration.memory(), Instant::now());
        let whole = Segment { local: to.address, remote: from.address, len: to.len };
        // SAFETY: the destination is registered and ours. This waits for the request's end, or else closes the agent.
        let mut request = unsafe {
            self.to.agent.start(direction, &self.peer, (to.space, from.space), &[whole])?
        };
        while start.elapsed() < PATIENCE {
            match request.poll() {
                Poll::Ready(outcome) => return Ok(outcome?),
                Poll::Pending => pause(),
            }
        }
        self.to.agent.close();
        bail!("NIXL's request has not ended after {PATIENCE:?}")
    }

    pub fn is_tcp(&self) -> bool {
        self.to.agent.is_tcp()
    }

    /// Tries each in turn. These copies are no samples, since the best of several would flatter it.
    pub fn fastest_polling(&self, direction: Direction) -> Result<Polling> {
        self.copy(Direction::Read, POLLINGS[0])?;
        let mut totals = [Duration::ZERO; POLLINGS.len()];
        for _ in 0..TRIALS {
            for (polling, total) in POLLINGS.into_iter().zip(&mut totals) {
                let start = Instant::now();
                self.copy(direction, polling)?;
                *total += start.elapsed();
            }
        }
        let fastest = POLLINGS.into_iter().zip(totals).min_by_key(|&(_, total)| total);
        Ok(fastest.context("there is no way to poll")?.0)
    }
}

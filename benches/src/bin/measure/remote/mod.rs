//! The `remote` group: pulls from a second process, beside NIXL alone.

mod alone;
pub mod sender;

use std::env;
use std::time::{Duration, Instant};

use anyhow::Result;
use bufferry::{Error, RemoteError, Shape, ShapedBuffer, TransferManager};
use bufferry_benches::HostTree;
use bufferry_benches::shapes::{vector, vectors};
use bufferry_remote::nixl::Direction;
use bufferry_remote::{Endpoint, Ticket};

use self::alone::Reader;
use self::sender::{Sender, clock};
use crate::Options;
use crate::goal::Goal;
use crate::race::Race;

const LARGE: &str = "remote 256MiB";
const SMALL: &str = "remote 1000x256B";
const PATIENCE: Duration = Duration::from_secs(60);

/// What the sender has.
#[derive(Clone, Copy)]
enum Source {
    Large,
    ManyLeaves,
    OneLeaf,
}

impl Source {
    const ALL: [Self; 3] = [Self::Large, Self::ManyLeaves, Self::OneLeaf];

    fn shape(self, options: &Options) -> Result<Shape> {
        match self {
            Self::Large => vector(options.shrink(256 << 20)),
            Self::ManyLeaves => vectors(1000, 256),
            Self::OneLeaf => vector(1000 * 256),
        }
    }

    fn values(self, options: &Options) -> Result<HostTree> {
        Ok(HostTree::random(&self.shape(options)?, self as usize))
    }
}

struct Receiver {
    endpoint: Endpoint,
    sender: Sender,
}

pub fn run(options: &Options) -> Result<()> {
    let manager = TransferManager::new(options.open_device()?);
    // Whoever names a folder means this to run, so then a missing NIXL is an error.
    let is_expected = env::var_os("BUFFERRY_NIXL").is_some_and(|folder| !folder.is_empty());
    let endpoint = match Endpoint::open(&manager) {
        Err(Error::Remote(RemoteError::Unavailable(reason))) if !is_expected => {
            return options.report_facts("remote", [("skipped".into(), reason)]);
        }
        opened => opened?,
    };
    let transports = env::var("UCX_TLS").unwrap_or("not set, so shared memory".into());
    let facts = [("device", manager.device().info().name.clone()), ("UCX_TLS", transports)];
    options.report_facts("remote", facts.map(|(question, answer)| (question.into(), answer)))?;

    let mut receiver = Receiver { endpoint, sender: Sender::start(options)? };
    if options.wants(LARGE) {
        large(&mut receiver, options)?;
    }
    for (case, is_new) in [(SMALL.to_owned(), false), (format!("{SMALL} new memory"), true)] {
        if options.wants(&case) {
            small(&mut receiver, &case, is_new, options)?;
        }
    }
    Ok(())
}

fn large(receiver: &mut Receiver, options: &Options) -> Result<()> {
    let (manager, values) = (receiver.endpoint.manager().clone(), Source::Large.values(options)?);
    let shape = Source::Large.shape(options)?;
    let mut ours = manager.allocate_zeroed(&shape)?;
    let theirs = manager.allocate_zeroed(&shape)?;
    let alone = Reader::connect(receiver.sender.description(), &theirs)?;

    let mut race = Race::<Receiver>::new(LARGE, values.bytes());
    race.keep_every_round();
    let (fact, goals) = match &alone {
        Ok(reader) => {
            let polling = reader.fastest_polling(Direction::Read)?;
            race.add("nixl_alone", move |_| reader.copy(Direction::Read, polling));
            // There a write is NIXL's faster way, and the one that bufferry takes.
            if reader.is_tcp() {
                let polling = reader.fastest_polling(Direction::Write)?;
                race.add("nixl_alone_writing", move |_| reader.copy(Direction::Write, polling));
            }
            (format!("polled with {}", polling.0), &[Goal::Speed("nixl_alone", 0.9)][..])
        }
        Err(refusal) => (format!("is left out, and bufferry stages: {refusal}"), &[][..]),
    };
    options.report_facts(LARGE, [("NIXL alone".into(), fact)])?;
    race.add_self_timed("bufferry", |it| it.pull_into(Source::Large, &mut ours));
    race.add_self_timed("bufferry_new_memory", |it| Ok(it.pull(Source::Large)?.0));
    race.judge(receiver, goals, options)?;

    if alone.is_ok() {
        values.check(&manager, &theirs)?;
    }
    values.check(&manager, &ours)?;
    values.check(&manager, &receiver.pull(Source::Large)?.1)
}

fn small(receiver: &mut Receiver, case: &str, is_new: bool, options: &Options) -> Result<()> {
    let manager = receiver.endpoint.manager().clone();
    let variants = [("one_leaf", Source::OneLeaf), ("bufferry", Source::ManyLeaves)];
    let mut buffers = Vec::new();
    for (_, source) in variants {
        buffers.push(manager.allocate_zeroed(&source.shape(options)?)?);
    }

    let mut race = Race::<Receiver>::new(case, 1000 * 256);
    for ((name, source), buffer) in variants.into_iter().zip(&mut buffers) {
        race.add_self_timed(name, move |receiver| {
            if !is_new {
                return receiver.pull_into(source, buffer);
            }
            let (seconds, pulled) = receiver.pull(source)?;
            *buffer = pulled;
            Ok(seconds)
        });
    }
    race.judge(receiver, &[Goal::Time("one_leaf", 2.0)], options)?;

    for ((_, source), buffer) in variants.into_iter().zip(&buffers) {
        source.values(options)?.check(&manager, buffer)?;
    }
    Ok(())
}

/// Each time runs from before the sender's offer until the data has landed.
impl Receiver {
    fn pull_into(&mut self, source: Source, to: &mut ShapedBuffer) -> Result<f64> {
        let (start, ticket) = self.sender.offer(source)?;
        let ticket = Ticket::from_bytes(&ticket)?;
        self.endpoint.pull_into(&ticket, to, Instant::now() + PATIENCE)?.wait()?;
        Ok(clock() - start)
    }

    fn pull(&mut self, source: Source) -> Result<(f64, ShapedBuffer)> {
        let (start, ticket) = self.sender.offer(source)?;
        let ticket = Ticket::from_bytes(&ticket)?;
        let (buffer, transfer) = self.endpoint.pull(&ticket, Instant::now() + PATIENCE)?;
        transfer.wait()?;
        Ok((clock() - start, buffer))
    }
}

//! A server's paged KV cache, in one buffer.
//!
//! While launches decode some requests, others are swapped out and in, forked, cancelled and failed. `cache.rs` is the
//! part to copy. This file schedules the requests, and checks every byte against the plain model in `pool.rs`.

mod cache;
#[path = "../common/mod.rs"]
mod common;
mod pool;

use std::process::ExitCode;

use bufferry::{Device, Error, OwnedLiteral, Producer, Transfer, TransferManager, bf16};
use clap::Parser;

use self::cache::{Cache, PAGE, TOKEN, TOKENS_PER_PAGE, pages_shape};
use self::common::{Result, exit, say};
use self::pool::Pool;

const PAGES: usize = 512;
const SWAP_PAGES: usize = 64;
/// In pages. The pools have room for all the requests of a round, even at the longest.
const PROMPT: std::ops::Range<usize> = 2..25;
/// The requests that go on into the next round.
const KEPT: usize = 3;

/// Serves requests from a paged KV cache, and checks every byte against a plain model.
#[derive(Parser)]
struct Arguments {
    /// Each round swaps, forks, cancels and fails a request.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

fn main() -> ExitCode {
    exit(run(Arguments::parse()))
}

fn run(Arguments { rounds }: Arguments) -> Result<()> {
    let manager = TransferManager::new(Device::open_default()?);
    say(format_args!("device  {} ({})", manager.device(), manager.device().info().name))?;
    say(format_args!("cache   {PAGES} pages of 16 KiB, and {SWAP_PAGES} of pinned swap space"))?;

    let mut server = Server::new(manager)?;
    (0..KEPT).try_for_each(|_| server.admit())?;
    for _ in 0..rounds {
        server.swap_newest()?;
        server.fork_newest()?;
        server.cancel_one_and_fail_another()?;
        server.check()?;
        for request in server.running.drain(..server.running.len() - KEPT) {
            server.pages.free(request.pages);
        }
    }
    let launches = server.manager.stats().launches;
    say(format_args!(
        "verified {launches} launches beside {rounds} each of swaps, forks, cancellations and failures"
    ))?;
    Ok(())
}

#[derive(Clone)]
struct Request {
    pages: Vec<usize>,
    tokens: usize,
}

struct Server {
    manager: TransferManager,
    cache: Cache,
    pages: Pool,
    swap: Pool,
    running: Vec<Request>,
    /// The results that are on their way back, and what each should be.
    results: Vec<(Transfer<OwnedLiteral>, Vec<bf16>)>,
    random: fastrand::Rng,
}

impl Server {
    fn new(manager: TransferManager) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(0);
        Ok(Self {
            cache: Cache::new(&manager, PAGES, SWAP_PAGES)?,
            pages: Pool::new(PAGES, &mut random),
            swap: Pool::new(SWAP_PAGES, &mut random),
            running: Vec::new(),
            results: Vec::new(),
            manager,
            random,
        })
    }

    /// A request whose pages have yet to be filled. Its last one has room left.
    fn new_request(&mut self) -> Request {
        let pages = self.pages.take(self.random.usize(PROMPT));
        let tokens = pages.len() * TOKENS_PER_PAGE - self.random.usize(1..TOKENS_PER_PAGE);
        Request { pages, tokens }
    }

    fn admit(&mut self) -> Result<()> {
        let request = self.new_request();
        self.prefill(request)
    }

    fn prefill(&mut self, request: Request) -> Result<()> {
        let values = noise(&mut self.random, request.pages.len() * PAGE);
        self.cache.prefill(&values, &request.pages)?;
        self.pages.write(&request.pages, &values);
        self.running.push(request);
        Ok(())
    }

    /// Gives each running request one more token.
    fn decode(&mut self) -> Result<()> {
        for Request { pages, tokens } in &mut self.running {
            let full = *tokens / TOKENS_PER_PAGE;
            if full == pages.len() {
                pages.extend(self.pages.take(1));
            }
            let slot = (pages[full], *tokens % TOKENS_PER_PAGE);
            let token = noise(&mut self.random, TOKEN);
            let result = self.cache.decode(&pages[..full], slot, &token)?;
            self.results.push((result, self.pages.read(&pages[..full])));
            self.pages.write_token(slot, &token);
            *tokens += 1;
        }
        Ok(())
    }

    /// Gives the newest request's pages to a new one, and later brings it back into others.
    fn swap_newest(&mut self) -> Result<()> {
        let Request { pages, tokens } = self.running.pop().ok_or("no request is running")?;
        let swapped = self.swap.take(pages.len());
        self.cache.swap_out(&pages, &swapped)?;
        self.swap.write(&swapped, &self.pages.read(&pages));
        self.pages.free(pages);
        self.admit()?;
        self.decode()?;

        let pages = self.pages.take(swapped.len());
        self.cache.swap_in(&swapped, &pages)?;
        self.pages.write(&pages, &self.swap.read(&swapped));
        self.swap.free(swapped);
        self.decode()?;
        self.running.push(Request { pages, tokens });
        self.decode()
    }

    /// Starts a second answer to the same prompt, on a copy of its pages.
    fn fork_newest(&mut self) -> Result<()> {
        let Request { pages: from, tokens } =
            self.running.last().ok_or("no request is running")?.clone();
        let pages = self.pages.take(from.len());
        self.cache.copy(&from, &pages)?;
        self.pages.write(&pages, &self.pages.read(&from));
        self.running.push(Request { pages, tokens });
        self.decode()
    }

    /// A request whose pages another machine is to send. Until it does, only work on those pages waits.
    fn await_remote(&mut self) -> Result<(Request, Producer, Transfer)> {
        let request = self.new_request();
        let (incoming, sender) = self.manager.promise(&pages_shape(request.pages.len())?)?;
        let arrival = self.cache.receive(&incoming, &request.pages)?;
        Ok((request, sender, arrival))
    }

    fn cancel_one_and_fail_another(&mut self) -> Result<()> {
        let (unwanted, _silent_sender, cancelled) = self.await_remote()?;
        let (unlucky, mut sender, failed) = self.await_remote()?;
        self.decode()?;

        // Its client hangs up. Nothing has touched its pages, so they keep their values.
        cancelled.cancel();
        expect(matches!(cancelled.wait(), Err(Error::Cancelled)), "the transfer is cancelled")?;
        self.pages.free(unwanted.pages);

        // The failure goes to whatever reads the request's pages, and the others decode on.
        sender.fail([], "the connection was lost")?;
        expect(matches!(failed.wait(), Err(Error::Producer(_))), "the transfer fails")?;
        let spoiled = self.manager.from_device(self.cache.pages(&unlucky.pages[..1])?);
        expect(matches!(spoiled, Err(Error::Producer(_))), "its pages cannot be read")?;
        self.decode()?;

        // Overwriting the pages mends them.
        self.prefill(unlucky)?;
        self.decode()
    }

    fn check(&mut self) -> Result<()> {
        for (result, wanted) in self.results.drain(..) {
            expect(has_bits(&result.wait()?, &wanted)?, "a launch sees the model's pages")?;
        }
        for (buffer, model) in self.cache.buffers().into_iter().zip([&self.pages, &self.swap]) {
            let found = self.manager.from_device(buffer)?;
            expect(has_bits(&found, model.values())?, "each page is the model's")?;
        }
        Ok(())
    }
}

fn noise(random: &mut fastrand::Rng, len: usize) -> Vec<bf16> {
    (0..len).map(|_| bf16::from_bits(random.u16(..))).collect()
}

fn has_bits(found: &OwnedLiteral, wanted: &[bf16]) -> Result<bool> {
    let bits = |value: &bf16| value.to_bits();
    Ok(found.slice(&[])?.iter().map(bits).eq(wanted.iter().map(bits)))
}

fn expect(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(format!("it is not true that {what}").into()) }
}

//! Random programs, run from several threads and compared with a plain sequential model.
//!
//! A round draws two devices and their managers, with tiny pools and streams that run late. Each thread then draws
//! operations, and keeps beside every buffer what its leaves must hold. The seed fixes the rounds and the draws,
//! though not how the threads interleave.
//!
//! A new kind of operation is a line in `Program::OPERATIONS`, which the tally then requires too. A new reason to fail
//! is an arm of `Reasons::allow`. Whole leaves and trees have one model, and regions have their own.

mod cancellations;
mod deadlines;
mod faults;
mod launches;
mod model;
mod part;
mod prepared;
mod program;
mod promises;
mod regions;
mod tally;
mod transfers;
mod world;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use bufferry::Platform;
use fastrand::Rng;

use self::program::Program;
pub use self::tally::Tally;
use self::world::World;

/// How long nothing may happen before that counts as a hang.
const PATIENCE: Duration = Duration::from_secs(60);

/// How the library differed from the model.
pub type Difference = Box<dyn std::error::Error + Send + Sync>;
type Checked<T = ()> = Result<T, Difference>;

/// One life of two devices and their managers.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// The backend under test.
    pub platform: Platform,
    /// Chooses the devices, the options and the programs.
    pub seed: u64,
    /// The programs that run at once.
    pub threads: usize,
    /// The operations of all programs together.
    pub operations: u64,
    /// When to stop early.
    pub deadline: Option<Instant>,
}

impl Round {
    /// Runs the programs, and checks that they leave nothing behind.
    /// `watch` is told the count of operations about once a second.
    pub fn run(self, watch: impl FnMut(u64)) -> Checked<Tally> {
        let mut random = Rng::with_seed(self.seed);
        let world = Arc::new(World::draw(self.platform, &mut random)?);
        let context = format!("the round with seed {} ({world})", self.seed);
        let done = self.run_programs(&world, &mut random, watch).and_then(|mut tally| {
            tally.count("fault that fired", world.faults.fired());
            world.count_kernels(&mut tally);
            Arc::into_inner(world).ok_or("a program outlived its round")?.end()?;
            Ok(tally)
        });
        done.map_err(|difference| format!("in {context}: {difference}").into())
    }

    /// The threads are not scoped, since one that hangs must not keep its hang from being reported.
    fn run_programs(
        self,
        world: &Arc<World>,
        random: &mut Rng,
        mut watch: impl FnMut(u64),
    ) -> Checked<Tally> {
        let (done, (sender, results)) = (Arc::new(AtomicU64::new(0)), mpsc::channel());
        let start = |_| {
            let (world, done, sender) = (Arc::clone(world), Arc::clone(&done), sender.clone());
            let random = random.fork();
            thread::spawn(move || _ = sender.send(self.run_program(&world, random, &done)))
        };
        let threads: Vec<_> = (0..self.threads).map(start).collect();
        drop(sender);

        let (mut tally, mut seen, mut seen_at) = (Tally::default(), 0, Instant::now());
        loop {
            match results.recv_timeout(Duration::from_secs(1)) {
                Ok(result) => tally.add(result?),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => watch(done.load(Ordering::Relaxed)),
            }
            match done.load(Ordering::Relaxed) {
                now if now != seen => (seen, seen_at) = (now, Instant::now()),
                _ if seen_at.elapsed() > PATIENCE => return Err(world.describe_hang().into()),
                _ => {}
            }
        }
        threads.into_iter().try_for_each(|thread| thread.join().or(Err("a program panicked")))?;
        tally.operations = done.load(Ordering::Relaxed);
        Ok(tally)
    }

    fn run_program(self, world: &World, random: Rng, done: &AtomicU64) -> Checked<Tally> {
        let mut program = Program::new(world, random);
        while done.load(Ordering::Relaxed) < self.operations
            && self.deadline.is_none_or(|deadline| Instant::now() < deadline)
        {
            done.fetch_add(program.step()?.into(), Ordering::Relaxed);
        }
        program.end()
    }
}

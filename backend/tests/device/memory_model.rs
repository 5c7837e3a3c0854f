//! Random programs hold a pool to a plain model: a list of live ranges, and a list of busy ones.

use std::ops::Range;

use bufferry_backend::testing::Hold;
use bufferry_backend::{DeviceError, MemoryPool};
use fastrand::Rng;

use crate::*;

const MIB: usize = 1 << 20;
const STREAMS: usize = 3;

/// A block, and the streams whose held work uses it.
struct Live {
    block: Arc<Block>,
    users: [bool; STREAMS],
}

/// A stream with work that does not end until the hold does.
struct Stalled {
    stream: Stream,
    hold: Hold,
    work: Event,
}

struct Model {
    backend: Arc<TestBackend>,
    device: Device,
    limit: usize,
    streams: Vec<Stalled>,
    live: Vec<Live>,
    /// For each stream, the dropped ranges that its work uses.
    busy: [Vec<Range<u64>>; STREAMS],
}

fn stall(stream: Stream) -> Stalled {
    let hold = stream.hold().unwrap();
    Stalled { work: stream.record().unwrap(), hold, stream }
}

fn range(block: &Block) -> Range<u64> {
    block.address().0..block.address().offset(block.size()).0
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Model {
    fn new(limit: usize) -> Self {
        let (backend, device) = open_with(DeviceOptions::default().memory_limit(limit));
        let streams = (0..STREAMS).map(|_| stall(stream(&device))).collect();
        Self { backend, device, limit, streams, live: Vec::new(), busy: Default::default() }
    }

    fn pool(&self) -> &MemoryPool {
        self.device.memory(MemoryKind::Device)
    }

    /// The streams whose work a new block overlaps.
    fn admit(&self, block: &Block, len: usize) -> [bool; STREAMS] {
        assert!(block.size() == len && block.address().0.is_multiple_of(256));
        assert!(!self.live.iter().any(|live| overlap(&range(&live.block), &range(block))));
        assert!(self.backend.is_allocated(MemoryKind::Device, block.address(), len));
        self.busy.each_ref().map(|busy| busy.iter().any(|busy| overlap(busy, &range(block))))
    }

    fn allocate(&mut self, len: usize, takes_busy: bool) {
        let (block, users) = match self.pool().try_allocate(len) {
            Ok(block) => {
                assert_eq!(self.admit(&block, len), [false; STREAMS], "a busy range was lent");
                (block, [false; STREAMS])
            }
            Err(DeviceError::OutOfMemory(refusal)) => {
                assert!(refusal.in_use + refusal.scattered + len > self.limit, "{refusal}");
                let Some(block) = takes_busy.then(|| self.pool().allocate_busy(len)).flatten()
                else {
                    return;
                };
                let (overlaps, uses) = (self.admit(&block, len), block.uses());
                let follows = |at: usize| uses.iter().any(|event| *event == self.streams[at].work);
                assert!((0..STREAMS).all(|at| follows(at) || !overlaps[at]), "a use was forgotten");
                (block, std::array::from_fn(follows))
            }
            Err(other) => panic!("{other}"),
        };
        self.live.push(Live { block: Arc::new(block), users });
    }

    fn free(&mut self, which: usize) {
        let Live { block, users } = self.live.swap_remove(which);
        (0..STREAMS).filter(|at| users[*at]).for_each(|at| self.busy[at].push(range(&block)));
    }

    fn split(&mut self, which: usize, random: &mut Rng) {
        let granules = self.live[which].block.size().div_ceil(256);
        if granules > 1 {
            let Live { block, users } = self.live.swap_remove(which);
            let parts = block.split(&[256 * random.usize(1..granules)]);
            self.live.extend(parts.iter().map(|part| Live { block: Arc::clone(part), users }));
        }
    }

    fn finish_work(&mut self, at: usize) {
        let Stalled { stream, hold, work } = self.streams.remove(at);
        hold.release();
        work.wait().unwrap();
        self.busy[at].clear();
        self.live.iter_mut().for_each(|live| live.users[at] = false);
        self.streams.insert(at, stall(stream));
    }

    fn step(&mut self, random: &mut Rng) {
        let (which, at) = (random.usize(..self.live.len().max(1)), random.usize(..STREAMS));
        match random.u8(..100) {
            0..45 => {
                let most = [600, 20_000, self.limit / 64, self.limit / 8][random.usize(..4)];
                self.allocate(random.usize(1..most), random.bool());
            }
            45..47 => self.finish_work(at),
            47 => _ = self.pool().trim(),
            _ if self.live.is_empty() => {}
            48..52 => self.split(which, random),
            52..70 => {
                self.live[which].block.note_use(&self.streams[at].work);
                self.live[which].users[at] = true;
            }
            _ => self.free(which),
        }
    }

    fn check_statistics(&self) {
        let stats = self.pool().stats();
        let sizes = || self.live.iter().map(|live| live.block.size());
        let rounded = sizes().map(|len| len.next_multiple_of(256)).sum();
        assert!((sizes().sum()..=rounded).contains(&stats.in_use), "{stats:?}");
        assert_eq!(stats.in_use + stats.busy + stats.idle, stats.reserved);
        assert_eq!(stats.reserved, self.backend.counters().live_device_bytes);
        assert!(stats.peak_reserved <= self.limit && stats.peak_in_use >= stats.in_use);
    }
}

#[test]
fn a_pool_agrees_with_its_model() {
    for seed in 0..24 {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let mut model = Model::new([200_000, 10_000_000, 40_000_000, 128 * MIB][seed as usize % 4]);
        for _ in 0..1500 {
            model.step(&mut random);
            model.check_statistics();
        }
        model.live.clear();
        (0..STREAMS).for_each(|at| model.finish_work(at));
        // Only a segment that has merged from end to end can be freed.
        let reserved = model.pool().stats().reserved;
        assert_eq!(
            (model.pool().trim(), model.backend.counters().live_device_bytes),
            (reserved, 0)
        );
        model.allocate(model.limit, false);
        assert_eq!(model.live.len(), 1);
    }
}

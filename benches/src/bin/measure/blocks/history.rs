//! What one more write of a region costs after a million, beside the same on a new buffer.

use anyhow::{Result, ensure};
use bufferry::{Literal, PrimitiveType, Region, Shape, ShapedBuffer, Transfer, TransferManager};

use crate::goal::Goal::Time;
use crate::race::Race;
use crate::{Options, heap};

const CASE: &str = "blocks one more write";
const WRITES: usize = 1_000_000;
const PAGES: usize = 1 << 16;
const PAGE_BYTES: usize = 64;
/// It fails when a cache is new, so that the leaf is never whole and cannot drop its history all at once.
const FAILED_PAGE: usize = 0;
/// One write of this many waits for a producer while the others run. Every second such producer fails.
const PERIOD: usize = 1000;
const COUNTED_WRITES: usize = 1000;
/// What queues and lists may have grown by. It is less than a bit for each write.
const MOST_KEPT_BYTES: usize = 64 << 10;

struct Cache<'a> {
    manager: &'a TransferManager,
    buffer: ShapedBuffer,
    /// The byte that fills each page, unless its last write failed.
    model: Vec<Option<u8>>,
}

pub fn run(manager: &TransferManager, options: &Options) -> Result<()> {
    if !options.wants(CASE) {
        return Ok(());
    }
    // This starts the threads and fills the pools.
    Cache::new(manager)?.age(4 * PERIOD)?;
    let caches = &mut [Cache::new(manager)?, Cache::new(manager)?];
    let aging = heap::count(|| caches[1].age(options.shrink(WRITES)))?;
    let kept = aging.allocated_bytes.saturating_sub(aging.freed_bytes);
    report_heap(CASE, "kept of the million", kept, MOST_KEPT_BYTES, options)?;

    compare(&format!("{CASE}, a page failed"), caches, options)?;
    for cache in &mut *caches {
        cache.write(FAILED_PAGE, 0)?.wait()?;
    }
    compare(CASE, caches, options)?;
    caches[1].check()
}

/// One more write to the second cache, beside one to the first.
fn compare(case: &str, caches: &mut [Cache<'_>; 2], options: &Options) -> Result<()> {
    let mut race = Race::<[Cache; 2]>::new(case, PAGE_BYTES);
    race.add("new_buffer", |[new, _]| new.write_one_more());
    race.add("bufferry", |[_, old]| old.write_one_more());
    race.judge(caches, &[Time("new_buffer", 1.1)], options)?;

    // The median, since other threads may allocate meanwhile.
    let [on_new, on_old] = caches.each_mut().map(|cache| {
        let count = |_| Ok(heap::count(|| cache.write_one_more())?.allocated_bytes);
        let mut bytes = (0..COUNTED_WRITES).map(count).collect::<Result<Vec<_>>>()?;
        anyhow::Ok(*bytes.select_nth_unstable(COUNTED_WRITES / 2).1)
    });
    report_heap(case, "a write, as when new", on_old?, on_new?, options)
}

fn report_heap(case: &str, what: &str, bytes: usize, most: usize, options: &Options) -> Result<()> {
    let verdict = format!("{bytes}, {}", options.verdict(bytes <= most));
    options
        .report_facts(&format!("{case}: heap"), [(format!("at most {most} bytes {what}"), verdict)])
}

impl<'a> Cache<'a> {
    fn new(manager: &'a TransferManager) -> Result<Self> {
        let buffer = manager.allocate_zeroed(&pages(PAGES)?)?;
        let mut cache = Self { manager, buffer, model: vec![Some(0); PAGES] };
        cache.write_late(FAILED_PAGE, true, |_| Ok(()))?;
        Ok(cache)
    }

    fn write(&mut self, page: usize, byte: u8) -> Result<Transfer> {
        self.model[page] = Some(byte);
        let (bytes, to) = ([byte; PAGE_BYTES], self.buffer.region_mut(&row(page))?);
        Ok(self.manager.to_device_into(Literal::array(&bytes, [1, PAGE_BYTES])?, to)?)
    }

    fn write_one_more(&mut self) -> Result<()> {
        Ok(self.write(PAGES / 2, 1)?.wait()?)
    }

    /// A write whose source comes, or `fails`, only after `meanwhile`.
    fn write_late(
        &mut self,
        page: usize,
        fails: bool,
        meanwhile: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (late, mut producer) = self.manager.promise(&pages(1)?)?;
        let copy =
            self.manager.copy(&late).over(self.manager, self.buffer.region_mut(&row(page))?)?;
        self.model[page] = (!fails).then_some(7);
        meanwhile(self)?;
        if fails {
            producer.fail([], "its source has gone")?;
        } else {
            producer.fill([], Literal::array(&[7u8; PAGE_BYTES], [1, PAGE_BYTES])?)?;
        }
        ensure!(copy.wait().is_err() == fails, "{CASE}: a copy did not end as its source did");
        Ok(())
    }

    /// Writes the other pages at random, and at last overwrites those of them that have failed.
    fn age(&mut self, writes: usize) -> Result<()> {
        let (others, mut random) = (FAILED_PAGE + 1..PAGES, fastrand::Rng::with_seed(0));
        for round in 0..writes / PERIOD {
            self.write_late(random.usize(others.clone()), round % 2 == 1, |cache| {
                let write = |_| cache.write(random.usize(others.clone()), random.u8(..)).map(drop);
                (1..PERIOD).try_for_each(write)
            })?;
        }
        for page in others.clone() {
            if self.model[page].is_none() {
                self.write(page, 0)?;
            }
        }
        Ok(self.buffer.region(&Region::slice(0, others))?.definition_event().wait()?)
    }

    fn check(&self) -> Result<()> {
        let found = self.manager.from_device(&self.buffer)?;
        let wanted = self.model.iter().flatten().flat_map(|byte| [byte; PAGE_BYTES]);
        ensure!(found.slice::<u8>(&[])?.iter().eq(wanted), "{CASE}: a page has other bytes");
        Ok(())
    }
}

fn pages(count: usize) -> Result<Shape> {
    Ok(Shape::array(PrimitiveType::U8, [count, PAGE_BYTES])?)
}

fn row(page: usize) -> Region {
    Region::slice(0, page..page + 1)
}

//! The programs that use regions. A fault may spoil the region that is being written, and no other.

use bufferry::{
    BufferViewMut, Destination, Frontier, Literal, Op, Operation as Way, OwnedLiteral, Priority,
    Region, Result, ShapedBuffer, Source, Transfer, TransferManager,
};

use super::{Operation, Outcomes, Pair, Scenario};
use crate::rig::{KIB, pattern, shape};

const BOTH_WAYS: &[Way] = &[Way::ToDevice, Way::FromDevice];
const ACROSS: &[Way] = &[Way::DeviceToDevice];

pub(super) const ALL: &[Scenario] = &[
    with_kernels("scatter and gather", pageable_pages, BOTH_WAYS),
    with_kernels("pinned scatter and gather", pinned_pages, BOTH_WAYS),
    // It is long, since the kernel transposes no less than 64 KiB.
    Scenario {
        staging: 128 * KIB,
        ..with_kernels("pinned transpose", pinned_transpose, BOTH_WAYS)
    },
    with_kernels("copy within", copy_within, ACROSS),
    with_kernels("relayout on the device", relayout_on_device, ACROSS),
    with_kernels("relayout from a peer", relayout_from_peer, ACROSS),
    with_kernels("zeroed", zeroed, &[]),
    with_kernels("launch in place", launch_in_place, &[]),
];

const fn with_kernels(name: &'static str, operation: Operation, ways: &'static [Way]) -> Scenario {
    Scenario { by_kernel: Some(ways), ..Scenario::new(name, operation) }
}

/// The fewest runs that a kernel is used for. Together they fill more than one chunk.
const LISTED: [usize; 16] = [9, 1, 31, 5, 7, 3, 11, 29, 15, 17, 13, 21, 23, 25, 19, 27];
const PAGE: usize = 80;

/// A buffer whose odd pages are written, and whose even ones must stay as they are.
struct Pages<'a> {
    manager: &'a TransferManager,
    buffer: ShapedBuffer,
    old: Vec<u8>,
}

fn fresh(pages: usize) -> Vec<u8> {
    pattern(pages * PAGE, fastrand::u64(..))
}

fn pages(bytes: &[u8]) -> Result<Literal<'_>> {
    Ok(Literal::array(bytes, [bytes.len() / PAGE, PAGE])?)
}

fn listed() -> Region {
    Region::indices(0, LISTED)
}

fn even() -> Region {
    Region::window([0, 0], [LISTED.len(), PAGE], [2, 1])
}

fn pinned(manager: &TransferManager, literal: &Literal<'_>) -> Result<OwnedLiteral> {
    let mut pinned = manager.pinned_literal(literal.shape())?;
    pinned.slice_mut(&[])?.copy_from_slice(literal.leaves()[0].bytes());
    Ok(pinned)
}

impl<'a> Pages<'a> {
    fn new(manager: &'a TransferManager) -> Result<Self> {
        let old = fresh(2 * LISTED.len());
        let buffer = manager.to_device(pages(&old)?)?;
        buffer.definition_event().wait()?;
        Ok(Self { manager, buffer, old })
    }

    fn old(&self, pages: impl IntoIterator<Item = usize>) -> Vec<u8> {
        pages.into_iter().flat_map(|page| &self.old[page * PAGE..][..PAGE]).copied().collect()
    }

    fn old_even(&self) -> Vec<u8> {
        self.old((0..2 * LISTED.len()).step_by(2))
    }

    fn listed_mut(&mut self) -> Result<BufferViewMut<'_>> {
        self.buffer.region_mut(&listed())
    }

    /// There is only one fault, so once that has struck, a region that it has not spoiled must be readable.
    fn expect(&self, outcomes: &mut Outcomes, region: &Region, data: &[u8]) -> Result<()> {
        let has_struck = !outcomes.0.is_empty();
        let download = self.manager.from_device_async(self.buffer.region(region)?);
        let was_read = outcomes.expect(download, data);
        let is_lost = self.manager.device().check().is_err();
        assert!(was_read || !has_struck || is_lost, "a fault spread to {region}");
        Ok(())
    }

    /// Checks all pages after a write of `new` to the listed ones.
    fn check(
        &mut self,
        outcomes: &mut Outcomes,
        started: Result<Transfer>,
        new: &[u8],
    ) -> Result<()> {
        match outcomes.note(started).map(|transfer| outcomes.note(transfer.wait())) {
            None => self.expect(outcomes, &listed(), &self.old(LISTED))?,
            Some(None) => self.mend(outcomes)?,
            Some(Some(())) => self.expect(outcomes, &listed(), new)?,
        }
        self.expect(outcomes, &even(), &self.old_even())
    }

    /// Checks that the listed pages have failed, and that each half of them can be overwritten alone.
    fn mend(&mut self, outcomes: &mut Outcomes) -> Result<()> {
        for half in LISTED.chunks(LISTED.len() / 2) {
            let (region, new) = (Region::indices(0, half), fresh(half.len()));
            let spoiled = self.manager.from_device(self.buffer.region(&region)?);
            assert!(spoiled.is_err(), "{region} was read after its write had failed");
            self.manager.to_device_into(pages(&new)?, self.buffer.region_mut(&region)?)?;
            self.expect(outcomes, &region, &new)?;
        }
        Ok(())
    }
}

fn pageable_pages(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (mut cache, new) = (Pages::new(near)?, fresh(LISTED.len()));
    let started = near.to_device_into(pages(&new)?, cache.listed_mut()?);
    cache.check(outcomes, started, &new)
}

/// The host's side is a part of a literal too.
fn pinned_pages(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (mut cache, data) = (Pages::new(near)?, fresh(1 + LISTED.len()));
    let (first, new) = data.split_at(PAGE);
    let rest = Region::slice(0, 1..1 + LISTED.len());
    let source = Source::from(pinned(near, &pages(&data)?)?).region(&rest)?;
    let to = Destination::from(pinned(near, &pages(&data)?)?).region(&rest);
    let gathered = near.download(cache.buffer.region(&listed())?, to);
    let started = near.to_device_into(source, cache.listed_mut()?);
    outcomes.expect(gathered, &[first, &cache.old(LISTED)].concat());
    cache.check(outcomes, started, new)
}

/// Into all columns but one of a transposed leaf, and back.
fn pinned_transpose(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    // A change of layout does not wait for the kernel to load.
    near.device().kernels();
    let rows = (64 * KIB).div_ceil(PAGE);
    let mut buffer = near.allocate_zeroed(&shape(&format!("u8[{rows},{}]{{0,1}}", PAGE + 1)))?;
    buffer.definition_event().wait()?;
    let (new, columns) = (fresh(rows), Region::slice(1, 0..PAGE));
    let (source, to) = (pinned(near, &pages(&new)?)?, near.pinned_literal(pages(&new)?.shape())?);
    let written = near.to_device_into(source, buffer.region_mut(&columns)?)?;
    let back = near.from_device_into_owned(buffer.region(&columns)?, to);
    let (was_read, was_written) = (outcomes.expect(back, &new), outcomes.note(written.wait()));
    assert!(was_written.is_some() || !was_read, "a reader missed a failure");
    let leaf = Pages { manager: near, buffer, old: Vec::new() };
    leaf.expect(outcomes, &Region::slice(1, PAGE..PAGE + 1), &vec![0; rows])
}

fn copy_within(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let mut cache = Pages::new(near)?;
    let started = near.copy_within(&mut cache.buffer, &even(), &listed());
    cache.check(outcomes, started, &cache.old_even())
}

fn relayout_on_device(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    relayout(near, near, outcomes)
}

fn relayout_from_peer(Pair { near, far }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    relayout(far, near, outcomes)
}

fn relayout(from: &TransferManager, to: &TransferManager, outcomes: &mut Outcomes) -> Result<()> {
    to.device().kernels();
    let (mut cache, new) = (Pages::new(to)?, fresh(LISTED.len()));
    let mut tiled = from.allocate(&shape(&format!("u8[{},{PAGE}]{{0,1:T(2,4)}}", LISTED.len())))?;
    from.to_device_into(pages(&new)?, &mut tiled)?.wait()?;
    let started = from.copy(&tiled).over(to, cache.listed_mut()?);
    cache.check(outcomes, started, &new)
}

/// Its memory has just held other bytes.
fn zeroed(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let shape = shape("(u8[10], u8[2000], u8[30]{0:S(5)})");
    near.to_device(Literal::array(&fresh(32), [32 * PAGE])?)?.definition_event().wait()?;
    outcomes.expect_in(near, &near.allocate_zeroed(&shape)?, &[0; 2040]);
    Ok(())
}

/// Copies the first page over each of the listed ones.
fn launch_in_place(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (mut cache, stream) = (Pages::new(near)?, near.device().create_stream(Priority::Default)?);
    let before = near.from_device_async(&cache.buffer);
    let mut launch = near.launch(&stream)?;
    let from = launch.read(cache.buffer.region(&Region::slice(0, 0..1))?)?.address();
    let to = outcomes.note(launch.update(cache.listed_mut()?));
    if let Some(to) = &to {
        let copies = Vec::from_iter(to.runs().map(|(to, len)| Op::Copy { from, to, len }));
        // SAFETY: the copies are between the launch's operands.
        let kernel = unsafe { stream.submit(&Frontier::default(), &copies) };
        // A kernel that is a submission of its own has an outcome of its own.
        let ran = kernel.map_err(|error| error.cause).and_then(|event| Ok(event.wait()?));
        // SAFETY: it has no new output.
        let ended = ran.map_err(Into::into).and_then(|()| unsafe { launch.commit() });
        outcomes.expect(before, &cache.old);
        let defined = ended.and_then(|_| cache.buffer.region(&listed())?.definition_event().wait());
        match outcomes.note(defined) {
            Some(()) => cache.expect(outcomes, &listed(), &cache.old([0; LISTED.len()]))?,
            None => cache.mend(outcomes)?,
        }
    } else {
        cache.expect(outcomes, &listed(), &cache.old(LISTED))?;
    }
    cache.expect(outcomes, &even(), &cache.old_even())
}

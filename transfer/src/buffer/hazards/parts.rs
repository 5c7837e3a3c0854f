//! The hazards of a leaf whose parts have different histories.
//!
//! It is a log of the unfinished reads, and of the writes that are unfinished or have failed, each with its bytes.
//! Later writes lie over earlier ones. A read gets the outcome of each write that shows through in its bytes, and bytes
//! with no write hold good data.
//!
//! Say that write A of bytes 0..8 has failed, and write B of 0..4 is parked. A read of 4..8 fails with A. A read of 0..4
//! waits for B. If B goes ahead, its *fate* is final and the read has B's outcome. If B is cancelled first, it is
//! *withdrawn*, and the read fails with A after all. Until that is known, a *watcher* task stands for the read's
//! producers. Once B has succeeded it is *harmless*, and pruning drops it and cuts A down to 4..8.

use std::sync::Arc;

use bufferry_backend::runtime::{Mutex, WorkQueue};
use smallvec::SmallVec;

use super::index::Index;
use crate::buffer::Footprint;
use crate::order::{Completion, Dependencies, Label, Promise, Work};

/// What is left of a failed write is written out as ranges, unless there are more than this.
const MOST_RANGES: usize = 1 << 16;
/// More reads of the same bytes than this are merged when a write meets them.
const MOST_EQUAL_READS: usize = 8;
/// The entries that may be passed before the first pruning.
const SLACK: usize = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct Parts {
    /// The leaf's bytes.
    len: usize,
    writes: Index<Write>,
    reads: Index<Completion>,
    /// The watcher of each set of bytes that has been read and not written since, so that polling starts only one.
    watchers: Index<Completion>,
    entries_made: u64,
    /// The last write, until it is known to have succeeded.
    newest: Option<Completion>,
    /// How many more entries may be added or passed before the next pruning, whose cost they pay for.
    credit: usize,
}

#[derive(Clone, Debug)]
struct Write {
    /// A later write has a higher one.
    number: u64,
    bytes: Footprint,
    /// `None` if it succeeded at once.
    done: Option<Completion>,
    /// `None` if it is known to be final.
    fate: Option<Arc<Mutex<Fate>>>,
    /// Until it is final, these stand for the work that came before it.
    earlier: SmallVec<[Completion; 2]>,
    /// If it has failed in too many ranges, how many entries must have been made before those are counted again.
    recount_at: u64,
}

/// Whether a write takes effect. Until that is known, it keeps the earlier writes that it hides completely.
#[derive(Debug)]
enum Fate {
    Open(Hidden),
    Withdrawn(Hidden),
    Final,
}

#[derive(Debug, Default)]
struct Hidden(Vec<Write>);

impl Drop for Hidden {
    /// A long chain of withdrawn writes would overflow the stack.
    fn drop(&mut self) {
        while let Some(write) = self.0.pop() {
            if let Some(mut fate) = write.fate.and_then(Arc::into_inner)
                && let Fate::Open(hidden) | Fate::Withdrawn(hidden) = fate.get_mut()
            {
                self.0.append(&mut hidden.0);
            }
        }
    }
}

/// The right to withdraw a write that has touched nothing. Dropping it makes the write final.
/// Either comes before the write's completion is recorded.
#[derive(Debug)]
pub(crate) struct Undo(Arc<Mutex<Fate>>);

impl Undo {
    pub fn withdraw(self) {
        let mut fate = self.0.lock();
        if let Fate::Open(hidden) = &mut *fate {
            *fate = Fate::Withdrawn(std::mem::take(hidden));
        }
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        let mut fate = self.0.lock();
        if matches!(*fate, Fate::Open(_)) {
            let hidden = std::mem::replace(&mut *fate, Fate::Final);
            drop((fate, hidden));
        }
    }
}

impl Write {
    /// Only for a write that [`standing`] gave.
    fn is_harmless(&self) -> bool {
        self.fate.is_none() && self.done.as_ref().is_none_or(Completion::is_known_to_have_succeeded)
    }

    fn has_failed(&self) -> bool {
        self.fate.is_none() && self.done.as_ref().is_some_and(Completion::is_known_to_have_failed)
    }

    fn hides_any(&self) -> bool {
        self.fate.as_ref().is_some_and(|fate| match &*fate.lock() {
            Fate::Open(hidden) | Fate::Withdrawn(hidden) => !hidden.0.is_empty(),
            Fate::Final => false,
        })
    }
}

/// The writes as they stand now: a withdrawn one gives way to those that it hid, and a final one has no fate.
fn standing(mut writes: Vec<Write>) -> Vec<Write> {
    let mut position = 0;
    while let Some(write) = writes.get_mut(position) {
        let fate = write.fate.clone();
        match fate.as_ref().map(|fate| fate.lock()).as_deref() {
            Some(Fate::Withdrawn(hidden)) => {
                writes.swap_remove(position);
                writes.extend_from_slice(&hidden.0);
                continue;
            }
            Some(Fate::Final) => (write.fate, write.earlier) = Default::default(),
            Some(Fate::Open(_)) | None => {}
        }
        position += 1;
    }
    writes
}

fn indexed<'a>(writes: impl IntoIterator<Item = &'a Write>) -> Index<&'a Write> {
    let mut index = Index::default();
    writes.into_iter().for_each(|write| index.insert(write.number, write.bytes.clone(), write));
    index
}

/// The bytes of the writes in `index` that lie over `write`.
fn over<'a>(index: &'a Index<&Write>, write: &Write) -> Vec<&'a Footprint> {
    let later = index.near(&write.bytes).filter(|(_, _, other)| other.number > write.number);
    later.map(|(_, bytes, _)| bytes).filter(|bytes| bytes.overlaps(&write.bytes)).collect()
}

impl Parts {
    /// For a leaf of `len` bytes that has so far been used whole.
    pub fn new(len: usize, definition: Option<Completion>, reads: &[Completion]) -> Self {
        let mut parts = Self { len, credit: SLACK, ..Self::default() };
        let all = parts.all();
        if definition.is_some() {
            parts.write(&all, definition);
        }
        reads.iter().for_each(|read| parts.note_read(&all, read));
        parts
    }

    pub fn all(&self) -> Footprint {
        Footprint::solid(0..self.len)
    }

    /// Whether all work on the leaf is known to be over, and to have gone well.
    pub fn is_settled(&mut self) -> bool {
        self.spend(1);
        self.writes.len() + self.reads.len() == 0
    }

    pub fn newest(&self) -> Option<&Completion> {
        self.newest.as_ref()
    }

    pub fn reads(&self) -> impl Iterator<Item = &Completion> {
        self.reads.values()
    }

    pub fn note_read(&mut self, bytes: &Footprint, read: &Completion) {
        self.entries_made += 1;
        self.reads.insert(self.entries_made, bytes.clone(), read.clone());
        self.spend(1);
    }

    /// The writes that decide a read of `bytes`.
    pub fn history(&mut self, bytes: &Footprint) -> History {
        let (mut passed, near) = (0, self.writes.near(bytes));
        let near = near.inspect(|_| passed += 1).filter(|(_, other, _)| other.overlaps(bytes));
        let writes = near.map(|(_, _, write)| write.clone()).collect();
        let watcher = self.watchers.near(bytes).find(|(_, other, _)| other.is(bytes));
        let watcher = watcher.map(|(_, _, watcher)| watcher.clone());
        self.spend(passed);
        History { bytes: bytes.clone(), writes, watcher }
    }

    /// Keeps the watcher that a [`History`] started. Nothing may have written its bytes meanwhile.
    pub fn note_watcher(&mut self, (bytes, watcher): (Footprint, Completion)) {
        self.entries_made += 1;
        self.watchers.insert(self.entries_made, bytes, watcher);
        self.spend(1);
    }

    /// A write that was hidden left its order among the reads, so it need not be looked for.
    pub fn add_write_dependencies(&self, bytes: &Footprint, dependencies: &mut Dependencies) {
        let writes = self.writes.overlapping(bytes).filter_map(|(_, _, write)| write.done.as_ref());
        let reads = self.reads.overlapping(bytes).map(|(_, _, read)| read);
        writes.chain(reads).for_each(|earlier| dependencies.after(earlier));
    }

    /// Lays a final write over `bytes`. It follows all that a write had to.
    pub fn write(&mut self, bytes: &Footprint, done: Option<Completion>) {
        self.lay(bytes, done, SmallVec::new(), |_| None);
    }

    /// [`write`](Self::write), for one that may yet be withdrawn. It is `earlier` that follows all that it had to.
    pub fn begin_write(
        &mut self,
        bytes: &Footprint,
        done: Completion,
        earlier: SmallVec<[Completion; 2]>,
    ) -> Undo {
        let undo = Undo(Arc::new(Mutex::new(Fate::Final)));
        self.lay(bytes, Some(done), earlier, |hidden| {
            *undo.0.lock() = Fate::Open(hidden);
            Some(Arc::clone(&undo.0))
        });
        undo
    }

    fn lay(
        &mut self,
        bytes: &Footprint,
        done: Option<Completion>,
        earlier: SmallVec<[Completion; 2]>,
        fate: impl FnOnce(Hidden) -> Option<Arc<Mutex<Fate>>>,
    ) {
        let hidden = Hidden(standing(take_contained(&mut self.writes, bytes)));
        take_contained(&mut self.reads, bytes);
        let outdated = Vec::from_iter(self.watchers.overlapping(bytes).map(|(key, _, _)| *key));
        outdated.iter().for_each(|key| _ = self.watchers.remove(key));
        let is_alone = self.writes.overlapping(bytes).next().is_none();
        let is_clean = is_alone && hidden.0.iter().all(Write::is_harmless);
        let fate = fate(if is_clean { Hidden::default() } else { hidden });
        self.newest.clone_from(&done);
        if done.is_some() || !is_alone {
            self.entries_made += 1;
            let (number, earlier) = (self.entries_made, earlier.clone());
            let write = Write { number, bytes: bytes.clone(), done, fate, earlier, recount_at: 0 };
            self.writes.insert(number, bytes.clone(), write);
        }
        earlier.iter().for_each(|earlier| self.note_read(bytes, earlier));
        self.spend(1);
    }

    /// Merges the reads that overlap `bytes` wherever many have the same bytes, so that each later write does not
    /// follow all of them again. The caller records each of the `promises` after its dependencies.
    pub fn merge_reads(&mut self, bytes: &Footprint, promises: &mut Vec<(Promise, Dependencies)>) {
        // Launches and exports are looked for by name.
        let may_merge =
            |read: &Completion| !matches!(read.label().work, Work::Launch | Work::Export);
        let reads = self.reads.overlapping(bytes).filter(|(_, _, read)| may_merge(read));
        let reads = Vec::from_iter(reads.map(|(key, bytes, _)| (*key, bytes.clone())));
        let groups = reads.chunk_by(|(_, a), (_, b)| a.is(b));
        for group in groups.filter(|group| group.len() > MOST_EQUAL_READS) {
            let mut all = Dependencies::default();
            let removed = group.iter().filter_map(|(key, _)| self.reads.remove(key));
            removed.for_each(|(_, read)| all.after(&read));
            all.condense(promises).iter().for_each(|read| self.note_read(&group[0].1, read));
        }
    }

    fn spend(&mut self, entries: usize) {
        self.credit = self.credit.saturating_sub(entries);
        if self.credit == 0 {
            self.prune();
            self.credit = SLACK + self.writes.len() + self.reads.len() + self.watchers.len();
        }
    }

    /// Drops the work that is over, but for what is left of failures, and for successes that lie over other work.
    fn prune(&mut self) {
        self.reads.retain(|read| !read.is_reached());
        self.watchers.retain(|watcher| !watcher.is_recorded());
        self.newest.take_if(|newest| newest.is_known_to_have_succeeded());
        let writes = standing(self.writes.values().cloned().collect());
        let finals = indexed(writes.iter().filter(|write| write.fate.is_none()));
        let (mut kept, mut harmless) = (Index::default(), Vec::new());
        for write in &writes {
            let mut write = write.clone();
            if write.is_harmless() {
                harmless.push(write);
                continue;
            }
            if write.has_failed()
                && write.recount_at <= self.entries_made
                && let later = over(&finals, &write)
                && !later.is_empty()
            {
                let rest = write.bytes.shared_outside(&write.bytes, &later).take(MOST_RANGES);
                match Vec::from_iter(rest) {
                    rest if rest.len() < MOST_RANGES => write.bytes = Footprint::of_ranges(rest),
                    _ => write.recount_at = self.entries_made + MOST_RANGES as u64,
                }
            }
            kept.insert(write.number, write.bytes.clone(), write);
        }
        harmless.retain(|write| {
            // A later write that is withdrawn may bring back an older one.
            let may_be_older = |other: &Write| other.number < write.number || other.hides_any();
            let mut near = kept.near(&write.bytes);
            near.any(|(_, bytes, other)| may_be_older(other) && bytes.overlaps(&write.bytes))
        });
        harmless
            .into_iter()
            .for_each(|write| kept.insert(write.number, write.bytes.clone(), write));
        self.writes = kept;
    }
}

fn take_contained<T>(index: &mut Index<T>, bytes: &Footprint) -> Vec<T> {
    let contained = index.near(bytes).filter(|(_, other, _)| bytes.contains(other));
    let keys: SmallVec<[_; 4]> = contained.map(|(key, _, _)| *key).collect();
    keys.iter().filter_map(|key| index.remove(key)).map(|(_, value)| value).collect()
}

/// The writes that overlap a read. It is worked out away from the buffer's lock.
pub(crate) struct History {
    bytes: Footprint,
    writes: Vec<Write>,
    /// That of an earlier read of the same bytes and the same writes.
    watcher: Option<Completion>,
}

impl History {
    /// Visits the work whose output the read gets. If that is not settled yet, it may start a watcher on `queue`,
    /// which it gives back for [`Parts::note_watcher`].
    pub fn for_each_producer(
        mut self,
        queue: impl FnOnce() -> WorkQueue,
        mut visit: impl FnMut(&Completion),
    ) -> Option<(Footprint, Completion)> {
        self.showing(|_, done| visit(done));
        let open = || self.writes.iter().filter(|write| write.fate.is_some());
        let live = self.writes.iter().filter(|write| !write.is_harmless());
        if open().next().is_none() || live.count() == 1 && !open().any(Write::hides_any) {
            return None;
        }
        if let Some(watcher) = &self.watcher {
            visit(watcher);
            return None;
        }
        // A write that is withdrawn uncovers others, so some of the producers are found later.
        let all: Vec<_> =
            self.writes.iter().flat_map(|it| it.done.iter().chain(&it.earlier)).cloned().collect();
        let (promise, queue) = (Promise::after(Label::new(Work::EarlierUse), &all), queue());
        visit(promise.completion());
        let started = (self.bytes.clone(), promise.completion().clone());
        queue.clone().spawn(async move {
            loop {
                let (mut producers, mut is_settled) = (Dependencies::default(), true);
                self.showing(|write, done| {
                    is_settled &= write.fate.is_none();
                    producers.reads(done);
                });
                if is_settled {
                    return promise.end_with(producers, &queue);
                }
                producers.recorded().await;
            }
        });
        Some(started)
    }

    /// Brings the writes up to date, and visits those that show through and are not known to have succeeded.
    fn showing(&mut self, mut visit: impl FnMut(&Write, &Completion)) {
        self.writes = standing(std::mem::take(&mut self.writes));
        self.writes.retain(|write| write.bytes.overlaps(&self.bytes));
        let index = if self.writes.len() > 1 { indexed(&self.writes) } else { Index::default() };
        for write in self.writes.iter().filter(|write| !write.is_harmless()) {
            let later = over(&index, write);
            let shows = later.is_empty()
                || !later.iter().any(|bytes| bytes.contains(&self.bytes))
                    && write.bytes.shared_outside(&self.bytes, &later).next().is_some();
            write.done.iter().filter(|_| shows).for_each(|done| visit(write, done));
        }
    }
}

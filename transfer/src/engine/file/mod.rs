//! Moves tensors between files and buffers.
//!
//! Each leaf is a [`Job`] of its own, which orders it, holds its memory and ends it as for any transfer. So leaves wait,
//! land and fail one by one. No such job runs by itself: [lanes] take the bands of all tensors in the order of
//! the files, and do the work for them.
//!
//! Everything ends by being dropped. Lanes share a [`Tensor`], which ends its jobs, and tensors share the [`Ending`].
//! So a failure, a cancellation and a panic all leave the same order behind them.

mod ending;
mod lanes;
mod member;
mod read;
mod task;
mod tensor;
mod threads;
mod write;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bufferry_literal::checkpoint::{Reader, Writer};
use bufferry_shape::Picks;

pub(crate) use self::ending::Controls;
pub use self::ending::Progress;
use self::ending::{Ending, Verdict};
use self::lanes::Lanes;
use self::member::Member;
use self::tensor::{Cut, Tensor};
pub(super) use self::threads::Threads;
use super::Engine;
use super::job::Job;
use super::start::Buffers;
use super::trace::{Subject, Trace};
use crate::buffer::{BufferView, BufferViewMut};
use crate::order::{Completion, DefinitionEvent, Dependencies, Transfer};
use crate::plan::Direction;
use crate::plan::file::{Bands, Share};
use crate::{ReadMode, Result, StoredTensor};

/// A band is at most this long, so that it is still in the CPU's cache when it is converted or checked.
const LONGEST_BAND: usize = 1 << 20;
/// With shorter chunks, direct reads would spend too much of each on alignment.
const SHORTEST_DIRECT_CHUNK: usize = 64 << 10;

/// A load or a save whose leaves are being gathered. Dropping it leaves them as they were.
pub(crate) struct FileTransfer {
    /// Its options and threads serve all devices.
    engine: Arc<Engine>,
    direction: Direction,
    verdict: Arc<Verdict>,
    /// By the tensor's position in its checkpoint. A second number sets apart the leaves that get a read of their own.
    tensors: BTreeMap<(usize, usize), (StoredTensor, Vec<Member>)>,
}

/// What a view's leaves are part of, each as a position among the checkpoint's tensors and the elements that it has.
pub(crate) type Sources = Vec<(usize, Option<Picks>)>;

impl FileTransfer {
    pub fn new(engine: &Arc<Engine>, direction: Direction) -> Self {
        let (verdict, tensors) = (Arc::new(Verdict::new()), BTreeMap::new());
        Self { engine: Arc::clone(engine), direction, verdict, tensors }
    }

    /// Makes the load the definition of a view, whose leaves have been checked against their sources.
    pub fn write(
        &mut self,
        engine: &Arc<Engine>,
        (tensors, sources): (&[StoredTensor], Sources),
        to: &mut BufferViewMut<'_>,
    ) -> Result<()> {
        let (trace, shape) = (self.trace(engine, &to.as_view()), to.as_view().shape().clone());
        for (leaf, (position, picks)) in sources.into_iter().enumerate() {
            let mut to = BufferViewMut::from(&mut *to)
                .view_mut(shape.leaf_index(leaf).unwrap_or_default())?;
            let tensor = &tensors[position];
            let Some(share) = Share::new(self.direction, tensor, picks, &to.as_view()) else {
                continue;
            };
            let mut dependencies = Dependencies::default();
            to.add_write_dependencies(&mut dependencies)?;
            // Earlier work that is not on a stream yet may take any time, or even wait for this load. So the leaf gets a
            // read of its own, and holds up no other leaf of its tensor.
            let apart = if dependencies.is_recorded() { 0 } else { self.tensors.len() + 1 };
            let mut buffers = Buffers::To(&mut to);
            let mut job = Job::new(engine, engine, &buffers, dependencies, trace.clone())?;
            job.define(&mut buffers, [usize::MAX]);
            self.add((position, apart), tensor, share, job);
        }
        Ok(())
    }

    /// Notes the save's read of a view, whose leaves have been checked against their tensors.
    pub fn read(
        &mut self,
        engine: &Arc<Engine>,
        (tensors, sources): (&[StoredTensor], Sources),
        from: &BufferView<'_>,
    ) -> Result<()> {
        let trace = self.trace(engine, from);
        for (leaf, (position, picks)) in sources.into_iter().enumerate() {
            let from = from.view(from.shape().leaf_index(leaf).unwrap_or_default())?;
            let tensor = &tensors[position];
            let Some(share) = Share::new(self.direction, tensor, picks, &from) else { continue };
            let mut dependencies = Dependencies::default();
            from.add_read_dependencies(&mut dependencies)?;
            let job = Job::new(engine, engine, &Buffers::From(&from), dependencies, trace.clone())?;
            self.add((position, 0), tensor, share, job);
        }
        Ok(())
    }

    fn trace(&self, engine: &Engine, view: &BufferView<'_>) -> Trace {
        Trace::new(engine, || {
            let arrays = view.shape().leaves().iter().filter_map(|leaf| leaf.as_array());
            let bytes = arrays.map(|array| array.device_byte_size()).sum();
            Subject {
                operation: self.direction.operation(),
                step: None,
                bytes,
                leaves: view.leaves().len(),
            }
        })
    }

    fn add(&mut self, key: (usize, usize), tensor: &StoredTensor, share: Share, job: Job) {
        let (_, members) =
            self.tensors.entry(key).or_insert_with(|| (tensor.clone(), Vec::with_capacity(1)));
        members.push(Member::new(tensor, share, job, &self.verdict.cancel));
    }

    /// Starts a load.
    pub fn load(mut self, mode: ReadMode, controls: Controls) -> Transfer {
        let chunk = self.chunk_bytes();
        let (mode, margin) = match mode {
            ReadMode::Buffered => (mode, 0),
            _ if chunk < SHORTEST_DIRECT_CHUNK => (ReadMode::Buffered, 0),
            _ => (mode, Reader::MARGIN),
        };
        let cut = self.cut(chunk - margin);
        let mut wanted = HashMap::new();
        for Cut { stored, bands, .. } in &cut {
            let (_, ranges) = wanted.entry(stored.file_id()).or_insert((stored, Vec::new()));
            ranges.extend(bands.bytes(stored));
        }
        let reader = |(stored, ranges): (_, Vec<_>)| Arc::new(Reader::new(stored, &ranges, mode));
        let readers: HashMap<_, _> =
            wanted.into_iter().map(|(file, it)| (file, reader(it))).collect();

        let jobs = completions(&cut);
        let ending = Ending::of_load(&self.engine, &self.verdict, &jobs);
        let done = std::iter::once(ending.done().clone()).chain(jobs).collect();
        let done = DefinitionEvent::new(&self.engine.device, done).of_job(&self.verdict.cancel);
        self.run(cut, chunk - margin, ending, controls, |stored| {
            readers.get(&stored.file_id()).cloned()
        });
        Transfer::new(done)
    }

    /// Starts a save of so many tensors, and gives the event of its reads and the transfer of all of it.
    pub fn save(
        mut self,
        writer: Writer,
        count: usize,
        controls: Controls,
    ) -> (DefinitionEvent, Transfer) {
        let chunk = self.chunk_bytes();
        let cut = self.cut(chunk);
        let jobs = completions(&cut);
        let (ending, read) = Ending::of_save(&self.engine, &self.verdict, &jobs, writer, count);
        let [read, done] = [read, ending.done().clone()]
            .map(|completion| DefinitionEvent::new(&self.engine.device, [completion].into()));
        self.run(cut, chunk, ending, controls, |_| None);
        (read, Transfer::new(done.of_job(&self.verdict.cancel)))
    }

    /// The most that a lane moves at a time. Every device's ring has room for it.
    fn chunk_bytes(&self) -> usize {
        let members = self.tensors.values().flat_map(|(_, members)| members);
        members.map(|it| it.engine.sizes.file_chunk()).fold(LONGEST_BAND, usize::min)
    }

    fn cut(&mut self, most_bytes: usize) -> Vec<Cut> {
        let cut = |((position, _), (stored, members)): (_, (StoredTensor, Vec<Member>))| {
            let shares = Vec::from_iter(members.iter().map(|member| &member.share));
            let bands = Bands::cut(&stored, &shares, most_bytes);
            Cut { position, stored, members, bands }
        };
        let mut all = Vec::from_iter(std::mem::take(&mut self.tensors).into_iter().map(cut));
        // A save's tensors are not given in the order of their bytes.
        if self.direction == Direction::FromDevice {
            all.sort_by_key(|cut| (cut.stored.file_id(), cut.stored.bytes().start));
        }
        all
    }

    fn run(
        &self,
        cut: Vec<Cut>,
        chunk_bytes: usize,
        mut ending: Ending,
        controls: Controls,
        reader: impl Fn(&StoredTensor) -> Option<Arc<Reader>>,
    ) {
        ending.watch(controls, cut.iter().map(|it| it.bands.byte_count(&it.stored)).sum());
        let ending = Arc::new(ending);
        let tensors = cut.into_iter().map(|cut| {
            let reader = reader(&cut.stored);
            Tensor::new(cut, reader, &ending)
        });
        Lanes::start(&self.engine, self.direction, &self.verdict, chunk_bytes, tensors.collect());
    }
}

fn completions(tensors: &[Cut]) -> Vec<Completion> {
    tensors.iter().flat_map(|tensor| &tensor.members).flat_map(Member::completions).collect()
}

impl Drop for FileTransfer {
    fn drop(&mut self) {
        // Jobs that are cancelled before they write give their leaves the old values back.
        if !self.tensors.is_empty() {
            self.verdict.cancel.cancel();
        }
    }
}

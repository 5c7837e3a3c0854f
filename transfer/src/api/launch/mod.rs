//! The bracket around a kernel: its stream waits for the inputs, and one event then defines the outputs.
//!
//! A launch holds no lock. Until it ends, its reads and outputs are promises, behind which other work parks.

mod host;
mod in_place;
mod operand;
mod replay;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bufferry_backend::runtime::contain_panic;
use bufferry_backend::{Address, Event, Frontier, MemoryKind, Stream, SubmitError, nvtx};
use bufferry_literal::Literal;
use bufferry_shape::{PrimitiveType, Shape};
use serde_json::json;
use tracing::Span;

pub use self::operand::Operand;
use super::TransferManager;
use crate::buffer::{
    Blocks, BufferView, BufferViewMut, LeafRegion, PendingWrite, ShapedBuffer, end_unrecorded,
};
use crate::engine::{TraceSpan, check_stream};
use crate::error::Cause;
use crate::order::{Blame, DefinitionEvent, Dependencies, Issued, Label, Promise, Work};
use crate::{Error, Result};

/// Work that a runtime is about to put on its own stream.
///
/// Name the operands, enqueue the kernel on [`Stream::raw`], and [`commit`](Self::commit). Dropping the launch
/// instead fails its outputs, its donated inputs and what it was to write in place.
///
/// ```
/// use bufferry::{Device, Literal, Priority, TransferManager};
///
/// let manager = TransferManager::new(Device::open(bufferry::Platform::Host, 0)?);
/// let stream = manager.device().create_stream(Priority::Default)?;
/// let x = manager.to_device(Literal::array(&[1u8, 2, 3], [3])?)?;
///
/// let mut launch = manager.launch(&stream)?;
/// launch.read(&x)?;
/// launch.output(x.shape())?;
/// let outputs = launch.run(|inputs, outputs| {
///     outputs[0].iter_mut().zip(inputs[0]).for_each(|(y, x)| *y = 2 * x);
/// })?;
/// assert_eq!(manager.from_device(&outputs[0])?.to_vec::<u8>(&[])?, [2, 4, 6]);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[must_use = "dropping a launch fails its outputs"]
pub struct Launch {
    manager: TransferManager,
    stream: Stream,
    /// `None` once the launch has ended.
    promise: Option<Promise>,
    event: DefinitionEvent,
    /// What the stream has been made to wait for.
    dependencies: Dependencies,
    memory: Blocks,
    operands: Vec<Named>,
    /// Each is `None` once it has been taken. Until then a donated one keeps its old definition.
    outputs: Vec<Option<ShapedBuffer>>,
    /// The position among those, and the old shape, of each that was donated with another.
    reshaped: Vec<(usize, Shape)>,
    /// The definitions of what it writes in place.
    writes: Vec<PendingWrite>,
    /// Its work includes copies that only its user can enqueue.
    has_bound_transfers: bool,
    watchers: Option<Box<Watchers>>,
}

struct Named {
    operand: Operand,
    role: Role,
    region: Option<Arc<LeafRegion>>,
    /// A region's kind of memory, which the shape of a range of bytes does not say.
    kind: Option<MemoryKind>,
}

/// The launch's spans and NVTX range, which end when this is dropped.
struct Watchers {
    span: Span,
    _in_file: Option<TraceSpan>,
    _range: nvtx::Range,
}

impl Drop for Watchers {
    fn drop(&mut self) {
        // A subscriber must not cut short the end of a launch.
        let span = std::mem::replace(&mut self.span, Span::none());
        contain_panic(|| drop(span));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Input,
    Output,
    Donated,
    Overwritten,
    Updated,
}

impl TransferManager {
    /// Begins a launch on one of this device's streams, which must not be capturing a graph.
    pub fn launch(&self, stream: &Stream) -> Result<Launch> {
        self.engine.check()?;
        check_stream(self.device(), stream)?;
        stream.wait_for(&Frontier::default())?;
        self.engine.counters.launches.fetch_add(1, Ordering::Relaxed);
        let span = tracing::debug_span!("launch", device = %self.device(), stream = %stream.id());
        let range = nvtx::range(|| format!("launch on {stream:?}"));
        let in_file = (self.engine.trace_file.as_ref())
            .map(|file| file.begin("launch", json!({ "stream": stream.id().to_string() })));
        let promise = Promise::by_user(Label::new(Work::Launch));
        Ok(Launch {
            manager: self.clone(),
            stream: stream.clone(),
            event: DefinitionEvent::new(self.device(), [promise.completion().clone()].into()),
            promise: Some(promise),
            dependencies: Dependencies::default(),
            memory: Blocks::new(),
            operands: Vec::new(),
            outputs: Vec::new(),
            reshaped: Vec::new(),
            writes: Vec::new(),
            has_bound_transfers: false,
            watchers: (!span.is_disabled() || in_file.is_some() || nvtx::is_active())
                .then(|| Box::new(Watchers { span, _in_file: in_file, _range: range })),
        })
    }
}

impl Launch {
    /// Adds an input: the stream waits for its data, and nothing overwrites or reuses it before the kernel is done.
    ///
    /// It blocks while the library is still issuing the transfer that defines the input, until the manager's
    /// [deadline](TransferManager::with_deadline).
    ///
    /// # Errors
    /// [`Error::NotRecorded`] if the input depends on a promised buffer or on a launch that has not ended, and the
    /// producer's error if that is known to have failed. Either way the launch is unchanged.
    pub fn read<'b>(&mut self, input: impl Into<BufferView<'b>>) -> Result<Operand> {
        let input = input.into();
        self.wait_to_read(&input)?;
        Ok(self.name(&input, Role::Input, None))
    }

    /// Adds an output of exactly this shape, in new memory.
    pub fn output(&mut self, shape: &Shape) -> Result<Operand> {
        let buffer = self.manager.allocate(shape)?;
        Ok(self.add_output(buffer, Role::Output))
    }

    /// Adds an output that takes over an input's memory, and starts with its contents, once its readers are done.
    /// The input's leaves are then [taken](Error::Taken), unless [`cancel`](Self::cancel) gives them back.
    ///
    /// A [reshape](crate::Region::reshape) or a [bitcast](crate::Region::bitcast) of a leaf gives the output that shape.
    /// A part of a leaf cannot move, and is [updated](Self::update) instead.
    ///
    /// # Errors
    /// As [`read`](Self::read), also for the readers (see [`BufferViewMut::recorded`]), and [`Error::Exported`] while
    /// others hold a leaf. [`Error::InvalidUse`] if this launch also reads a leaf: a donated input can be read
    /// through its output. Either way nothing has changed.
    pub fn donate<'b>(&mut self, input: impl Into<BufferViewMut<'b>>) -> Result<Operand> {
        let mut input = input.into();
        self.manager.engine.check_for(&input.as_view())?;
        let shape = input.check_donatable()?;
        let mut dependencies = Dependencies::default();
        input.as_view().add_read_dependencies(&mut dependencies)?;
        input.add_write_dependencies(&mut dependencies)?;
        self.follow(&mut dependencies)?;
        let mut buffer = input.take()?;
        if let Some(shape) = shape {
            self.reshaped.push((self.outputs.len(), buffer.shape().clone()));
            buffer.set_shape(shape);
        }
        Ok(self.add_output(buffer, Role::Donated))
    }

    /// The address from which compiled code walks an operand of this launch: an array's own, or a tuple's index
    /// table. A table holds one pointer for each element, which is null if that has no bytes.
    ///
    /// A buffer's tables are written the first time that they are asked for. The stream waits for them.
    #[doc(alias = "WriteTupleIndexTables", alias = "root_buffer")]
    pub fn root_address(&mut self, operand: &Operand) -> Result<Address> {
        if !operand.is_contiguous() {
            return Err(Error::InvalidUse(format!(
                "the region {} is not one run of bytes, so one address cannot say where it is; give the kernel its strides or its runs",
                operand.shape().brief()
            )));
        }
        let Some((table, index)) = operand.table() else { return Ok(operand.address()) };
        self.manager.engine.check()?;
        let tables = table.index_tables(
            |len| self.manager.allocate(&Shape::array(PrimitiveType::U64, [len])?),
            |entries, to| {
                self.manager.to_device_into(Literal::array(entries, [entries.len()])?, to).map(drop)
            },
        )?;
        self.wait_to_read(&tables.memory.as_view())?;
        Ok(tables.address(index))
    }

    /// Hands out an output before the launch ends, so that consumers can be queued behind it.
    /// It is then left out of what `commit` and `cancel` return.
    pub fn take_output(&mut self, output: &Operand) -> Result<ShapedBuffer> {
        let ours = output.output.filter(|(launch, _)| Some(*launch) == self.label());
        let buffer = ours.and_then(|(_, position)| self.outputs[position].take());
        let not_ours = || {
            Error::InvalidUse("the operand is no output of this launch, or has been taken".into())
        };
        let mut buffer = buffer.ok_or_else(not_ours)?;
        self.promise.iter().for_each(|promise| define(&mut buffer, promise));
        Ok(buffer)
    }

    /// The stream.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The event that will define the outputs. It fails if the kernel or one of the inputs does.
    pub fn event(&self) -> &DefinitionEvent {
        &self.event
    }

    /// Records the event behind the kernel, and returns the outputs in the order that they were added.
    ///
    /// # Errors
    /// The outputs fail if the event cannot be recorded. If that is because the stream has begun to capture a graph,
    /// the operands stay in use until the library next uses the stream after the capture.
    ///
    /// # Safety
    /// The work enqueued on the stream since the operands were named writes every byte of each new output, and of
    /// each that is [overwritten](Self::overwrite). It reads only operands, and writes only outputs and what it writes in
    /// place. The gaps of a region are no part of it. It includes the copies of each bound transfer that was named.
    pub unsafe fn commit(mut self) -> Result<Vec<ShapedBuffer>> {
        let recorded = self.stream.record_foreign_work();
        self.end(recorded, Ok(()))
    }

    /// Ends a launch whose kernel could not be run, or only in part. Outputs and donated inputs fail with `cause`.
    pub fn fail(mut self, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) {
        let cause = Cause::new(cause.into(), None, self.manager.device());
        let recorded = self.stream.record_foreign_work();
        _ = self.end(recorded, Err(Error::Producer(cause)));
    }

    /// Ends a launch that has enqueued nothing, and gives back the donated inputs as they were, in order.
    /// [`ShapedBuffer::swap`] puts one back in its tree. What it was to write in place keeps its old value.
    pub fn cancel(mut self) -> Vec<ShapedBuffer> {
        self.withdraw_writes();
        for (position, shape) in self.reshaped.drain(..) {
            self.outputs[position].iter_mut().for_each(|buffer| buffer.set_shape(shape.clone()));
        }
        let roles = self.operands.iter().filter(|named| named.operand.output.is_some());
        let donated = self.outputs.iter_mut().zip(roles).filter(|(_, it)| it.role == Role::Donated);
        donated.filter_map(|(buffer, _)| buffer.take()).collect()
    }

    /// What it only reads, and what it writes.
    fn operands(&self) -> [impl Iterator<Item = &Named>; 2] {
        [true, false].map(|is_input| {
            self.operands.iter().filter(move |it| (it.role == Role::Input) == is_input)
        })
    }

    /// Adds an operand. `output` is its position among the outputs, if it is one.
    #[inline]
    fn name(&mut self, view: &BufferView<'_>, role: Role, output: Option<usize>) -> Operand {
        let mut operand = Operand::of(view);
        operand.output = self.label().zip(output);
        let region = view.leaf_region().cloned();
        let kind = region.as_ref().and_then(|_| view.memory_kinds().next());
        self.operands.push(Named { operand: operand.clone(), role, region, kind });
        operand
    }

    fn label(&self) -> Option<Label> {
        self.promise.as_ref().map(|promise| promise.completion().label())
    }

    #[inline]
    fn wait_to_read(&mut self, input: &BufferView<'_>) -> Result<()> {
        self.manager.engine.check_for(input)?;
        let mut dependencies = Dependencies::default();
        input.add_read_dependencies(&mut dependencies)?;
        self.follow(&mut dependencies)?;
        self.mark_read(input);
        Ok(())
    }

    #[inline]
    fn mark_read(&mut self, input: &BufferView<'_>) {
        self.promise.iter().for_each(|promise| input.note_read(promise.completion()));
        input.retain(&mut self.memory);
    }

    #[inline]
    fn follow(&mut self, dependencies: &mut Dependencies) -> Result<()> {
        if dependencies.is_empty() {
            return Ok(self.stream.wait_for(&Frontier::default())?);
        }
        if dependencies.promised().iter().any(|earlier| Some(earlier.label()) == self.label()) {
            return Err(Error::InvalidUse(
                "a launch cannot wait for itself, so no byte that it writes may be in another of its operands; name \
                 each leaf or region once, and read what is donated or updated through that operand".into(),
            ));
        }
        dependencies.hold_back(&self.stream, self.manager.deadline)?;
        self.dependencies.absorb(dependencies);
        Ok(())
    }

    #[inline]
    fn add_output(&mut self, buffer: ShapedBuffer, role: Role) -> Operand {
        let operand = self.name(&buffer.as_view(), role, Some(self.outputs.len()));
        buffer.as_view().retain(&mut self.memory);
        self.outputs.push(Some(buffer));
        operand
    }

    /// Ends the launch with the point that follows its kernel, or with the failure to make one.
    fn end(
        &mut self,
        recorded: Result<Event, SubmitError>,
        verdict: Result<()>,
    ) -> Result<Vec<ShapedBuffer>> {
        self.manager.device().check_process()?;
        let promise = self.promise.take().ok_or(Error::Abandoned)?;
        if self.writes.is_empty() {
            return self.resolve(promise, recorded, verdict);
        }
        let launch = promise.completion().clone();
        let outputs = self.resolve(promise, recorded, verdict);
        self.end_writes(&launch, outputs.as_ref().err());
        outputs
    }

    #[inline]
    fn resolve(
        &mut self,
        promise: Promise,
        recorded: Result<Event, SubmitError>,
        verdict: Result<()>,
    ) -> Result<Vec<ShapedBuffer>> {
        self.outputs.iter_mut().flatten().for_each(|buffer| define(buffer, &promise));
        // Unlike `flatten`, this keeps the list's memory.
        #[expect(clippy::filter_map_identity)]
        let outputs: Vec<_> =
            std::mem::take(&mut self.outputs).into_iter().filter_map(|buffer| buffer).collect();
        let (engine, memory) = (&self.manager.engine, std::mem::take(&mut self.memory));
        let point = match recorded {
            Ok(point) => point,
            Err(unrecorded) => {
                let error = verdict
                    .err()
                    .unwrap_or_else(|| Error::Kernel { cause: unrecorded.cause.clone() });
                promise.settle(Err(error.clone()));
                end_unrecorded(
                    promise,
                    memory,
                    &self.stream,
                    &unrecorded,
                    self.dependencies.points.clone(),
                );
                return Err(error);
            }
        };
        memory.into_iter().for_each(|block| block.note_use(&point));
        if let Some(watchers) = self.watchers.take() {
            engine.keep_until(Some(&point), watchers);
        }
        if let Err(error) = verdict {
            promise.settle(Err(error.clone()));
            promise.record(point.into());
            return Err(error);
        }
        let kernel = Issued { event: point, blame: Blame::Kernel };
        promise.conclude_with(kernel, self.dependencies.producers(), &engine.outcomes);
        Ok(outputs)
    }
}

#[inline]
fn define(output: &mut ShapedBuffer, launch: &Promise) {
    let leaves = output.as_view().leaves();
    BufferViewMut::from(output).define(leaves, launch.completion());
}

impl Drop for Launch {
    fn drop(&mut self) {
        if self.manager.device().check_process().is_err() {
            // In a forked child, a thread that is gone may hold their locks.
            std::mem::forget(std::mem::take(&mut self.writes));
        }
        if self.promise.is_some() {
            // A kernel may have been enqueued all the same.
            let recorded = self.stream.record_foreign_work();
            _ = self.end(recorded, Err(self.manager.engine.abandonment()));
        }
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [inputs, outputs] =
            self.operands().map(|named| Vec::from_iter(named.map(|it| &it.operand)));
        f.debug_struct("Launch")
            .field("stream", &self.stream)
            .field("inputs", &inputs)
            .field("outputs", &outputs)
            .finish()
    }
}

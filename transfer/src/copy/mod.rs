//! Copies between buffers: on one device, between peers, or through the host.

mod plan;
mod registry;
mod relay;

use std::fmt;
use std::sync::Arc;

use bufferry_backend::runtime::yield_now;
use bufferry_backend::{Frontier, Stream};
use tracing::Instrument;

use self::plan::CopyPlan;
pub use self::registry::CopyRange;
pub(crate) use self::registry::Registry;
use crate::buffer::Place;
use crate::core::{Core, check_stream};
use crate::observe::{Subject, Trace};
use crate::order::{Gate, Label, Pace, Promise, Work};
use crate::route::{Flight, Streams};
use crate::{
    BufferView, BufferViewMut, DefinitionEvent, Operation, Result, Route, ShapedBuffer, Transfer,
    TransferManager,
};

/// A copy of a whole tree to another buffer, which [`to`](Self::to) or [`over`](Self::over) starts. It never blocks.
///
/// Leaves go by a copy on the device where both sides are its own or a peer's, and otherwise through the host in
/// bounded, overlapped chunks. A leaf whose layout changes passes through the host whole.
///
/// ```
/// use bufferry::{Device, Literal, Platform, TransferManager};
///
/// let first = TransferManager::new(Device::open_default()?);
/// let second = TransferManager::new(Device::open(Platform::Host, 1)?);
/// let here = first.to_device(Literal::array(&[1i32, 2, 3], [3])?)?;
///
/// let there = first.copy(&here).to(&second)?;
/// assert_eq!(second.from_device(&there)?.to_vec::<i32>(&[])?, [1, 2, 3]);
/// # Ok::<(), bufferry::Error>(())
/// ```
#[must_use = "nothing is copied until `to` or `over` is called"]
#[doc(alias = "CopyToDevice", alias = "DeviceToDeviceCopy")]
pub struct DeviceCopy<'a> {
    manager: &'a TransferManager,
    from: BufferView<'a>,
    stream: Option<&'a Stream>,
    relayed: bool,
}

impl TransferManager {
    /// Prepares a copy of one of this device's buffers.
    pub fn copy<'a>(&'a self, from: impl Into<BufferView<'a>>) -> DeviceCopy<'a> {
        DeviceCopy { manager: self, from: from.into(), stream: None, relayed: false }
    }
}

impl<'a> DeviceCopy<'a> {
    /// Runs the device's copies on this stream, which is either device's. By default the destination's manager
    /// picks one by its policy.
    pub fn on(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Goes through the host even where the devices could copy directly.
    pub fn relayed(self) -> Self {
        Self { relayed: true, ..self }
    }

    /// Copies to a new buffer of the same shape on `manager`'s device, which may be the source's.
    pub fn to(self, manager: &TransferManager) -> Result<ShapedBuffer> {
        plan::check_copyable(&self.from, manager.device())?;
        let mut buffer = manager.allocate(self.from.shape())?;
        self.over(manager, &mut buffer)?;
        Ok(buffer)
    }

    /// Overwrites a buffer of `manager`'s device, or part of one. Layouts and kinds of memory may differ.
    ///
    /// An error means that the input was refused and nothing has changed. The tree has one completion.
    pub fn over<'b>(
        self,
        manager: &TransferManager,
        to: impl Into<BufferViewMut<'b>>,
    ) -> Result<Transfer> {
        let (source, target, from, mut to) = (&self.manager.0, &manager.0, &self.from, to.into());
        source.check_for(from)?;
        target.check_for(&to.as_view())?;
        if let Some(stream) = self.stream.filter(|stream| !source.device.owns(stream)) {
            check_stream(&target.device, stream)?;
        }
        let mut gate = Gate::default();
        from.gate_read(&mut gate)?;
        to.gate_write(&mut gate)?;
        let plan = CopyPlan::new(source, target, from, &to.as_view(), self.relayed)?;

        let subject = Subject {
            operation: Operation::DeviceToDevice,
            step: None,
            bytes: plan.bytes,
            leaves: from.leaves().len(),
        };
        let (label, trace) = (Label::new(Work::DeviceCopy), Trace::new(source, subject));
        let (promise, span) = (Promise::new(label, gate.needs_user()), trace.span());
        let mut flight = Flight::new(source, label, to.as_view().tree(), gate, trace)?;
        flight.pace = Pace::Task;
        Place::retain_all(from.places(), &mut flight.memory);
        Place::retain_all(to.as_view().places(), &mut flight.memory);
        from.note_read(promise.signal());
        to.define(to.as_view().leaves(), promise.signal());

        let done = DefinitionEvent::new(&target.device, [promise.signal().clone()].into());
        let stream = self.stream.cloned().map(Streams::Fixed);
        let copying = Copying {
            flight,
            plan,
            target: Arc::clone(target),
            stream,
            host_points: Frontier::default(),
        };
        source.copies.spawn_started(copying.run(promise).instrument(span));
        Ok(Transfer::new(done, ()))
    }
}

impl fmt::Debug for DeviceCopy<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceCopy")
            .field("from", &self.from)
            .field("relayed", &self.relayed)
            .finish_non_exhaustive()
    }
}

/// A copy in flight. Its flight is of the source's manager.
struct Copying {
    flight: Flight,
    plan: CopyPlan,
    target: Arc<Core>,
    stream: Option<Streams>,
    /// Follows the work that went through the host.
    host_points: Frontier,
}

impl Copying {
    async fn run(mut self, promise: Promise) {
        let issued = self.issue(&promise).await;
        let Self { mut flight, plan, host_points, .. } = self;
        drop(plan);
        flight.land();
        let queue = &flight.core.outcomes;
        match issued {
            Ok(()) => {
                promise.conclude(flight.points(), flight.gate.producers(), &flight.issued, queue)
            }
            Err(error) => {
                let mut gate = flight.trailing_gate();
                gate.after.merge(&host_points);
                promise.fail_after(error, gate, queue);
            }
        }
    }

    async fn issue(&mut self, promise: &Promise) -> Result<()> {
        self.flight.wait_for_records().await?;
        promise.stop_needing_user();
        self.target.check()?;
        if self.plan.needs_host() || self.plan.ops.is_empty() {
            self.flight.wait_for_gate().await?;
            self.flight.gate.producers_outcome(Pace::Task).await?;
        }
        if self.plan.needs_host() {
            // The task began on its caller's thread.
            yield_now().await;
            // Boxed, since its state would otherwise make up most of every copy's.
            Box::pin(self.through_host()).await?;
        }
        let Self { flight, plan, target, stream, .. } = self;
        if plan.ops.is_empty() {
            return Ok(());
        }
        flight.admit_on(stream.as_ref().unwrap_or(&target.across)).await?;
        // SAFETY: both sides of each operation are in the flight's memory, and behind its gate.
        unsafe { flight.submit(&plan.ops, |position| plan.op_leaves[position]) }?;
        let route = if flight.core.device == target.device { Route::OnDevice } else { Route::Peer };
        flight.trace.count(&flight.core, route, plan.op_bytes, plan.ops.len());
        Ok(())
    }
}

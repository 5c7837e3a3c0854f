//! How every transfer begins: it takes its dependencies, and then runs in place, goes the short way, or becomes a
//! [`Job`].

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use bufferry_backend::Device;
use smallvec::SmallVec;

use super::copy::BufferCopy;
use super::download::{Part, Readback};
use super::job::Job;
use super::leg::{Dma, Leg};
use super::trace::{Subject, Trace};
use super::{Engine, HostHold};
use crate::buffer::{BufferView, BufferViewMut};
use crate::order::{Completion, DefinitionEvent, Dependencies, Transfer, check_may_block};
use crate::plan::{Direction, Plan};
use crate::{Error, Operation, Result, Route};

/// What a call adds to its transfer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Call<'a> {
    /// The name of its scope.
    pub step: Option<&'a str>,
    /// When a call that blocks gives up.
    pub deadline: Option<Instant>,
}

/// What a call wants back: a [`Transfer`], or `()` if it would only drop that.
pub(crate) trait Handle {
    fn finished(device: &Device) -> Self;
    fn running(transfer: impl FnOnce() -> Transfer) -> Self;
}

impl Handle for () {
    fn finished(_: &Device) {}
    fn running(_: impl FnOnce() -> Transfer) {}
}

impl Handle for Transfer {
    #[inline]
    fn finished(device: &Device) -> Self {
        Self::new(DefinitionEvent::new(device, SmallVec::new()))
    }

    #[inline]
    fn running(transfer: impl FnOnce() -> Self) -> Self {
        transfer()
    }
}

/// A transfer that has been checked and planned.
///
/// Making one is the unsafe step. From then on, all the memory that it names is valid: the views keep the buffers'
/// until the job holds it, and the host side is either held or borrowed for as long as [`Engine::start`] runs.
pub(crate) struct Request<'r, 'b> {
    pub(super) buffers: Buffers<'r, 'b>,
    /// `None` if the host side is borrowed for the call, which then blocks until it is done with it.
    pub(super) hold: Option<HostHold>,
    pub(super) task: Task<'r>,
}

/// What a transfer reads and writes on devices.
pub(super) enum Buffers<'r, 'b> {
    From(&'r BufferView<'r>),
    To(&'r mut BufferViewMut<'b>),
    Both(&'r BufferView<'r>, &'r mut BufferViewMut<'b>),
}

impl<'r, 'b> Buffers<'r, 'b> {
    #[inline]
    pub fn source(&self) -> Option<&'r BufferView<'r>> {
        if let Self::From(from) | Self::Both(from, _) = self { Some(from) } else { None }
    }

    #[inline]
    pub fn destination(&mut self) -> Option<&mut BufferViewMut<'b>> {
        if let Self::To(to) | Self::Both(_, to) = self { Some(to) } else { None }
    }

    /// The view whose leaves errors name: the destination, if there is one.
    #[inline]
    pub fn named(&self) -> BufferView<'_> {
        match self {
            Self::From(from) => from.reborrow(),
            Self::To(to) | Self::Both(_, to) => to.as_view(),
        }
    }
}

pub(super) enum Task<'r> {
    Host(Direction, PlanRef<'r>),
    Readback(&'r mut Readback),
    Copy(Box<BufferCopy>),
}

/// A plan that stays where its caller made it. Moving one would be a good part of a small transfer's time.
pub(crate) enum PlanRef<'r> {
    /// A job may take it.
    Own(&'r mut Plan),
    /// A job needs a copy.
    Shared(&'r Plan),
}

impl PlanRef<'_> {
    #[inline]
    pub(super) fn take(&mut self) -> Plan {
        match self {
            Self::Own(plan) => std::mem::take(*plan),
            Self::Shared(plan) => Plan::clone(plan),
        }
    }
}

impl std::ops::Deref for PlanRef<'_> {
    type Target = Plan;

    #[inline]
    fn deref(&self) -> &Plan {
        match self {
            Self::Own(plan) => plan,
            Self::Shared(plan) => plan,
        }
    }
}

/// What a job does on a queue's thread. Each is boxed, since a future keeps a copy of what it is handed.
pub(super) enum Body {
    Upload(Box<Leg>),
    Download(Box<Leg>),
    Readback(Box<Readback>),
    Copy(Box<BufferCopy>),
}

impl<'r, 'b> Request<'r, 'b> {
    /// # Safety
    /// `plan` was made for `to`. Its host side stays valid and unchanged until `hold` is released or, with no hold,
    /// until [`Engine::start`] returns.
    #[inline]
    pub unsafe fn upload(
        plan: PlanRef<'r>,
        hold: Option<HostHold>,
        to: &'r mut BufferViewMut<'b>,
    ) -> Self {
        Self { buffers: Buffers::To(to), hold, task: Task::Host(Direction::ToDevice, plan) }
    }

    /// # Safety
    /// `plan` was made for `from`. Its host side stays valid, and nothing else uses it, until `hold` is released
    /// or, with no hold, until [`Engine::start`] returns.
    #[inline]
    pub unsafe fn download(
        from: &'r BufferView<'r>,
        plan: PlanRef<'r>,
        hold: Option<HostHold>,
    ) -> Self {
        Self { buffers: Buffers::From(from), hold, task: Task::Host(Direction::FromDevice, plan) }
    }

    #[inline]
    fn subject<'a>(&self, step: Option<&'a str>) -> Subject<'a> {
        let (operation, bytes) = match &self.task {
            Task::Host(direction, plan) => (direction.operation(), plan.max_bytes()),
            Task::Readback(readback) => (Operation::FromDevice, readback.max_bytes()),
            Task::Copy(copy) => (Operation::DeviceToDevice, copy.bytes()),
        };
        Subject { operation, step, bytes, leaves: self.buffers.named().leaves().len() }
    }
}

impl Engine {
    /// Starts a transfer. An error means that it was refused, or is that of a call that blocked.
    #[inline(always)]
    pub fn start<H: Handle>(
        self: &Arc<Self>,
        mut request: Request<'_, '_>,
        call: Call<'_>,
    ) -> Result<H> {
        let mut dependencies = Dependencies::default();
        if let Some(from) = request.buffers.source() {
            from.add_read_dependencies(&mut dependencies)?;
        }
        if let Some(to) = request.buffers.destination() {
            to.add_write_dependencies(&mut dependencies)?;
        }
        // A download that has to wait for the user takes no memory meanwhile.
        if matches!(request.task, Task::Readback(_)) && dependencies.is_recorded() {
            request.try_allocate_destination(self);
        }
        let trace = Trace::new(self, || request.subject(call.step));

        if let Task::Host(direction, plan) = &request.task
            && let channel = self.channel(*direction)
            && plan.dynamic.is_none()
            && channel.works_in_place(plan)
            && (request.hold.is_none() || channel.cost.is_cheap(plan))
            && dependencies.is_open()
        {
            let (_entered, tree) = (trace.enter(), request.buffers.named().tree());
            let sample = channel.cost.sample(&plan.segments, plan.bytes, plan.converts);
            let cpu = self.cpu(*direction, tree, plan.bytes);
            // SAFETY: a request's memory is valid, the CPU reaches it, and no earlier work on it is left.
            if let Err(error) = unsafe { cpu.in_place(&plan.segments, plan.bytes) } {
                // An element that does not fit is met halfway, so the old value is gone.
                if let Some(to) = request.buffers.destination() {
                    to.define(to.as_view().leaves(), &Completion::failed(error.clone()));
                }
                return Err(error);
            }
            drop(sample);
            trace.count(
                self,
                direction.operation(),
                Route::InPlace,
                plan.moved(),
                plan.segments.len(),
            );
            if let Some(to) = request.buffers.destination() {
                to.define_complete();
            }
            if let Some(mut hold) = request.hold {
                hold.accept(&self.device);
                hold.release(Ok(()))?;
            }
            return Ok(H::finished(&self.device));
        }
        if let Some(handle) = self.try_short(&mut request, &dependencies, &trace, call.deadline)? {
            return Ok(handle);
        }
        let transfer = self.start_job(request, dependencies, trace, call.deadline)?;
        Ok(H::running(|| transfer))
    }

    #[inline(never)]
    fn start_job(
        self: &Arc<Self>,
        request: Request<'_, '_>,
        dependencies: Dependencies,
        trace: Trace,
        deadline: Option<Instant>,
    ) -> Result<Transfer> {
        let Request { mut buffers, hold, task } = request;
        let target = if let Task::Copy(copy) = &task { copy.target() } else { self };
        let mut job = Job::new(self, target, &buffers, dependencies, trace)?;
        let tree = job.tree.clone();
        job.hold = hold;

        let (body, queue, starts_here) = match task {
            Task::Host(Direction::ToDevice, mut plan) => {
                // SAFETY: the request vouches for the host side, and the job has taken on the buffer's.
                let mut leg = unsafe { Leg::upload(self, &tree, plan.take(), Dma::Held, &mut job) };
                let blocks = job.hold.is_none() && !leg.acquire_or_spill(&mut job, deadline)?;
                job.define(&mut buffers, leg.groups.iter().map(|group| group.end_leaf));
                if blocks {
                    let transfer = job.transfer();
                    // Any other failure goes to the leaves' definition events.
                    return match job
                        .run_blocking(deadline, async move |job| leg.send_whole(job).await)
                    {
                        Err(error @ (Error::TimedOut | Error::Literal(_))) => Err(error),
                        _ => Ok(transfer),
                    };
                }
                let starts_here = leg.is_all_direct() || self.up.cost.is_cheap(&leg.plan);
                (Body::Upload(Box::new(leg)), &self.up.queue, starts_here)
            }
            Task::Host(Direction::FromDevice, mut plan) => {
                // A task drains its staging on the queue's thread, but works in place wherever it starts.
                let starts_in_place = plan.has_host_leaves
                    || self.down.host_addressable && job.dependencies.is_open();
                let starts_here =
                    !starts_in_place || plan.dynamic.is_none() && self.down.cost.is_cheap(&plan);
                // SAFETY: as for an upload.
                let mut leg =
                    unsafe { Leg::new(self, Direction::FromDevice, &tree, plan.take(), Dma::Held) };
                if job.hold.is_none() {
                    check_may_block(&self.device, || {
                        deadline.is_none() && job.dependencies.needs_user()
                    })?;
                    job.run_blocking(deadline, async move |job| {
                        leg.download(job, Part::Whole).await
                    })?;
                    return Ok(Transfer::finished(&self.device));
                }
                (Body::Download(Box::new(leg)), &self.down.queue, starts_here)
            }
            Task::Readback(readback) => (Body::Readback(readback.take()), &self.down.queue, true),
            Task::Copy(copy) => {
                job.define(&mut buffers, [usize::MAX]);
                (Body::Copy(copy), &self.copies, true)
            }
        };
        let transfer = job.transfer();
        if starts_here {
            queue.spawn_started(job.run(body));
        } else {
            self.counters.handed_off.fetch_add(1, Ordering::Relaxed);
            queue.spawn(job.run(body));
        }
        Ok(transfer)
    }
}

impl Body {
    pub async fn run(self, job: &mut Job) -> Result<()> {
        match self {
            Self::Upload(mut leg) => {
                leg.acquire(job).await?;
                leg.send_whole(job).await
            }
            Self::Download(mut leg) => leg.download(job, Part::Whole).await,
            Self::Readback(readback) => readback.run(job).await,
            Self::Copy(copy) => copy.run(job).await,
        }
    }
}

//! Events. They only observe, so one may be destroyed before it fires.
//!
//! A transfer's event also tells the caller that its memory is free, so it never fires while a copy may use that.

use std::future;
use std::sync::{Arc, OnceLock};

use bufferry::{DefinitionEvent, DeviceError};

use super::Error;
use super::call::Call;
use super::callbacks::{Callbacks, step_aside};
use super::count::at_once;
use super::loan::Loan;
use super::local_device::LocalDevice;
use super::sources::{Sources, Upload};
use super::sys::args;
use crate::callbacks::run;
use crate::wait::block_on;
use crate::xla_abi::{Code, Ref, Result, Status};

/// A `PJRT_Event`.
#[derive(Debug)]
pub struct Event(State);

#[derive(Clone, Debug)]
enum State {
    Known(Result<()>),
    Following(Arc<Following>),
}

#[derive(Debug)]
struct Following {
    subject: Subject,
    /// Those of the buffer.
    sources: Option<Arc<Sources>>,
    callbacks: Arc<Callbacks>,
    /// Kept so that an event stays ready while a late callback of a source runs.
    outcome: OnceLock<Result<()>>,
}

#[derive(Debug)]
pub(super) enum Subject {
    Buffer(DefinitionEvent),
    Download(Loan),
    Source(Arc<Upload>),
}

static SUCCEEDED: Event = Event(State::Known(Ok(())));

impl Event {
    /// One event serves for all of these, and destroying it does nothing.
    pub(super) fn succeeded() -> Ref<Self> {
        Ref::to(&SUCCEEDED)
    }

    pub(super) fn failed(status: Status) -> Ref<Self> {
        Ref::new(Self(State::Known(Err(status))))
    }

    pub(super) fn of(
        subject: Subject,
        sources: Option<&Arc<Sources>>,
        device: &LocalDevice,
    ) -> Ref<Self> {
        if sources.is_none() && matches!(subject.work().status(), Some(Ok(()))) {
            return Self::succeeded();
        }
        let (sources, callbacks) = (sources.cloned(), Arc::clone(&device.callbacks));
        let following = Following { subject, sources, callbacks, outcome: OnceLock::new() };
        Ref::new(Self(State::Following(Arc::new(following))))
    }

    fn status(&self) -> Option<Result<()>> {
        match &self.0 {
            State::Known(outcome) => Some(outcome.clone()),
            State::Following(event) => event.status(),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let State::Following(event) = &self.0 {
            event.end_grace();
        }
    }
}

impl Subject {
    fn work(&self) -> &DefinitionEvent {
        match self {
            Self::Buffer(definition) => definition,
            Self::Download(loan) => &loan.transfer,
            Self::Source(upload) => &upload.loan.transfer,
        }
    }

    fn loan(&self) -> Option<&Loan> {
        match self {
            Self::Buffer(_) => None,
            Self::Download(loan) => Some(loan),
            Self::Source(upload) => Some(&upload.loan),
        }
    }
}

/// A forked child must take none of our locks.
fn has_forked(outcome: &bufferry::Result<()>) -> bool {
    matches!(outcome, Err(bufferry::Error::Device(DeviceError::Forked)))
}

impl Following {
    fn end_grace(&self) {
        if let Subject::Source(upload) = &self.subject {
            upload.end_grace();
        }
    }

    /// The host arrays whose callbacks must run before this event fires. The event of such an array waits for none.
    fn earlier(&self) -> Option<&Sources> {
        self.sources.as_deref().filter(|_| !matches!(self.subject, Subject::Source(_)))
    }

    /// Waits for all that comes between the end of the work and the event. `None` means that it will never fire.
    async fn fire(&self, outcome: bufferry::Result<()>) -> Option<Result<()>> {
        if self.outcome.get().is_none() && !has_forked(&outcome) {
            if let Some(loan) = self.subject.loan()
                && !loan.ends_free().await
            {
                return None;
            }
            if let Some(sources) = self.earlier() {
                sources.released().await;
            }
        }
        Some(self.outcome.get_or_init(|| Ok(outcome?)).clone())
    }

    fn status(&self) -> Option<Result<()>> {
        at_once(self.fire(self.subject.work().status()?))?
    }

    async fn outcome(&self) -> Option<Result<()>> {
        self.fire(self.subject.work().clone().await).await
    }

    fn wait(&self) -> Result<()> {
        self.end_grace();
        if let Some(outcome) = self.status() {
            return outcome;
        }
        step_aside();
        self.earlier().inspect(|sources| sources.excuse_caller());
        // This is the quickest way to wait, but it refuses in a callback of the C API.
        _ = self.subject.work().wait();
        let outcome = self.status().or_else(|| block_on(self.outcome()));
        outcome.unwrap_or_else(|| block_on(future::pending()))
    }

    fn on_ready(self: Arc<Self>, callback: impl FnOnce(Result<()>) + Send + 'static) {
        match (&self.subject, self.sources.clone()) {
            (Subject::Source(upload), Some(sources))
                if !upload.loan.transfer.status().as_ref().is_some_and(has_forked) =>
            {
                self.call_back(sources.await_callback(callback));
            }
            _ => self.call_back(callback),
        }
    }

    fn call_back(self: Arc<Self>, callback: impl FnOnce(Result<()>) + Send + 'static) {
        self.end_grace();
        if let Some(outcome) = self.status() {
            return callback(outcome);
        }
        let callbacks = Arc::clone(&self.callbacks);
        callbacks
            .call_when(async move { self.outcome().await }, |outcome| _ = outcome.map(callback));
    }
}

pub(super) fn destroy(args: &mut Call<args::Event_Destroy>) -> Result<()> {
    if args.event != Event::succeeded() {
        // SAFETY: the caller gives the event up.
        unsafe { args.event.destroy() };
    }
    Ok(())
}

pub(super) fn is_ready(args: &mut Call<args::Event_IsReady>) -> Result<()> {
    args.out.is_ready = args.event().get()?.status().is_some();
    Ok(())
}

pub(super) fn error(args: &mut Call<args::Event_Error>) -> Result<()> {
    let early = || Err(Status::new(Code::FAILED_PRECONDITION, "the event is not ready yet"));
    args.event().get()?.status().unwrap_or_else(early)
}

pub(super) fn wait(args: &mut Call<args::Event_Await>) -> Result<()> {
    match &args.event().get()?.0 {
        State::Known(outcome) => outcome.clone(),
        State::Following(event) => event.wait(),
    }
}

/// As in XLA, an event that is ready calls back on the caller's thread.
pub(super) fn on_ready(args: &mut Call<args::Event_OnReady>) -> Result<()> {
    let callback = args.callback.ok_or_else(|| Status::invalid("the callback is null"))?;
    let user_arg = args.user_arg;
    // SAFETY: the caller gave us the two to use once, from any thread.
    let call = move |outcome| unsafe { run(callback, (Error::from_outcome(outcome), user_arg)) };
    // The callback may destroy the event, so no borrow of it may last until then.
    match args.event().get()?.0.clone() {
        State::Known(outcome) => call(outcome),
        State::Following(event) => event.on_ready(call),
    }
    Ok(())
}

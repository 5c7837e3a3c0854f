//! Events. They only observe, so one may be destroyed before it fires.

use bufferry::{DefinitionEvent, Transfer};

use super::Error;
use super::sys::args;
use crate::xla_abi::{Code, Ref, Result, Status};

/// A `PJRT_Event`.
#[derive(Debug)]
pub struct Event(State);

#[derive(Debug)]
enum State {
    Known(Result<()>),
    Following(DefinitionEvent),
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

    pub(super) fn following(event: DefinitionEvent) -> Ref<Self> {
        match event.status() {
            Some(Ok(())) => Self::succeeded(),
            _ => Ref::new(Self(State::Following(event))),
        }
    }

    /// Fires when the transfer has done with the caller's memory, also if it fails.
    pub(super) fn after(transfer: &Transfer) -> Ref<Self> {
        Self::following(transfer.event().clone())
    }

    fn status(&self) -> Option<Result<()>> {
        match &self.0 {
            State::Known(outcome) => Some(outcome.clone()),
            State::Following(event) => event.status().map(|outcome| Ok(outcome?)),
        }
    }
}

pub(super) fn destroy(args: &mut args::Event_Destroy) -> Result<()> {
    if args.event != Event::succeeded() {
        // SAFETY: the caller gives the event up.
        unsafe { args.event.destroy() };
    }
    Ok(())
}

pub(super) fn is_ready(args: &mut args::Event_IsReady) -> Result<()> {
    args.is_ready = args.event.get()?.status().is_some();
    Ok(())
}

pub(super) fn error(args: &mut args::Event_Error) -> Result<()> {
    let early = || Err(Status::new(Code::FAILED_PRECONDITION, "the event is not ready yet"));
    args.event.get()?.status().unwrap_or_else(early)
}

pub(super) fn wait(args: &mut args::Event_Await) -> Result<()> {
    match &args.event.get()?.0 {
        State::Known(outcome) => outcome.clone(),
        State::Following(event) => Ok(event.wait()?),
    }
}

/// As in XLA, an event that is ready calls back on the caller's thread.
pub(super) fn on_ready(args: &mut args::Event_OnReady) -> Result<()> {
    let callback = args.callback.ok_or_else(|| Status::invalid("the callback is null"))?;
    let user_arg = args.user_arg;
    // SAFETY: the caller gave us the two to use once, from any thread.
    let call = move |outcome| unsafe { callback(Error::from_outcome(outcome), user_arg) };
    // The callback may destroy the event, so no borrow of it may last until then.
    let outcome = match &args.event.get()?.0 {
        State::Known(outcome) => outcome.clone(),
        State::Following(event) => match event.status() {
            Some(outcome) => outcome.map_err(Status::from),
            None => {
                event.clone().on_ready(move |outcome| call(outcome.map_err(Status::from)));
                return Ok(());
            }
        },
    };
    call(outcome);
    Ok(())
}

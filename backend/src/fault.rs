//! What a backend reports when the device or its driver fails.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use crate::runtime::contain_panic;

/// How far a [`Fault`] reaches, which decides what the caller can do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// One operation failed. The device goes on working.
    Failed,
    /// The driver has no memory left. A smaller request may succeed.
    OutOfMemory,
    /// The device is unusable, and nothing is known of the work that it still had.
    Lost,
}

/// A failure of a device or its driver. Cheap to clone, since every waiter gets the first cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault(Arc<Details>);

#[derive(Debug, PartialEq, Eq)]
struct Details {
    kind: FaultKind,
    code: Option<u32>,
    message: String,
}

impl Fault {
    /// A fault whose message names the call and the cause.
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, code: None, message: message.into() }))
    }

    /// A fault that keeps the driver's own error number.
    pub fn with_code(kind: FaultKind, code: u32, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, code: Some(code), message: message.into() }))
    }

    /// How far the fault reaches.
    pub fn kind(&self) -> FaultKind {
        self.0.kind
    }

    /// The driver's error number, if it gave one.
    pub fn code(&self) -> Option<u32> {
        self.0.code
    }

    /// Whether the device is unusable from now on.
    pub fn is_fatal(&self) -> bool {
        self.0.kind == FaultKind::Lost
    }

    /// Runs code that is not ours, and turns a panic into a fault that names `who` and keeps the message.
    pub(crate) fn catch<T>(who: &str, code: impl FnOnce() -> T) -> Result<T, Self> {
        panic::catch_unwind(AssertUnwindSafe(code)).map_err(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            let fault = Self::new(FaultKind::Failed, format!("{who} panicked: {text}"));
            contain_panic(|| drop(payload));
            fault
        })
    }

    /// The same cause, for when it leaves us unable to tell what the device is doing.
    pub(crate) fn into_fatal(self) -> Self {
        let Details { code, message, .. } = &*self.0;
        Self(Arc::new(Details { kind: FaultKind::Lost, code: *code, message: message.clone() }))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_fatal() {
            f.write_str("the device is lost: ")?;
        }
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Fault {}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{Device, Frontier, Platform, Priority};

    #[test]
    fn a_fault_goes_with_the_last_event_of_its_point() {
        let device = Device::open(Platform::Host, 0).unwrap();
        let stream = device.create_stream(Priority::Default).unwrap();
        let fail = || stream.run_on_host(&Frontier::default(), || panic!("bad input")).unwrap();
        let (kept, dropped) = (fail(), fail());
        let fault = Arc::downgrade(&dropped.wait().unwrap_err().0);
        drop(dropped);
        stream.record().unwrap().wait().unwrap();
        assert_eq!(fault.strong_count(), 0);
        assert!(kept.wait().is_err());
    }
}

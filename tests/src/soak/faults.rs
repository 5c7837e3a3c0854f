//! Injected faults, and which errors they excuse.
//!
//! Threads share the backends, so nobody knows which operation a fault will hit. The model therefore goes on as if
//! none did. Data that arrives must still be right. An error is excused only if its cause is an injected fault, and
//! one has fired since the oldest value that the operation depends on was made.

use std::sync::Arc;

use bufferry::testing::{Call, TestBackend};
use bufferry::{Error, FaultKind};
use fastrand::Rng;

/// The calls that a device survives, the frequent ones twice. A failed release would leak, and a failed poll loses the
/// device.
const CALLS: &[Call] = &[
    Call::AllocateDevice,
    Call::AllocatePinned,
    Call::CreateStream,
    Call::CreateEvent,
    Call::Enqueue,
    Call::Enqueue,
    Call::Execute,
    Call::Execute,
    Call::HostFn,
    Call::Record,
    Call::Wait,
];

/// The backends that a round may make fail. A calm round has none.
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<[Arc<TestBackend>]>);

impl Faults {
    pub fn new(backends: impl IntoIterator<Item = Arc<TestBackend>>) -> Self {
        Self(backends.into_iter().collect())
    }

    /// Makes one coming call fail, and says whether the round has faults.
    pub fn inject(&self, random: &mut Rng) -> bool {
        let Some(backend) = random.choice(&*self.0) else { return false };
        let call = CALLS[random.usize(..CALLS.len())];
        let is_full = matches!(call, Call::AllocateDevice | Call::AllocatePinned) && random.bool();
        let kind = if is_full { FaultKind::OutOfMemory } else { FaultKind::Failed };
        // Only one at a time, since three failed records in a row lose the device.
        backend.clear_injections();
        backend.inject(call, random.u64(1..5), kind);
        true
    }

    pub fn stop(&self) {
        self.0.iter().for_each(|backend| backend.clear_injections());
    }

    pub fn fired(&self) -> u64 {
        self.0.iter().map(|backend| backend.counters().faults_injected).sum()
    }

    pub fn now(&self) -> Since {
        Since { faults: self.clone(), fired: self.fired() }
    }
}

/// A moment, from which on faults may have reached a value or an operation.
#[derive(Clone, Debug)]
pub struct Since {
    faults: Faults,
    fired: u64,
}

impl Since {
    pub fn renewed(&self) -> Self {
        self.faults.now()
    }

    pub fn earlier(self, other: Self) -> Self {
        if self.fired <= other.fired { self } else { other }
    }

    pub fn saw_a_fault(&self) -> bool {
        self.faults.fired() > self.fired
    }

    pub fn excuses(&self, error: &Error) -> bool {
        is_injected(error) && self.saw_a_fault()
    }
}

fn is_injected(error: &Error) -> bool {
    match error {
        // A producer that meets a fault passes it on.
        Error::Producer(cause) => cause.downcast_ref().is_some_and(is_injected),
        _ => error
            .fault()
            .or_else(|| error.out_of_memory()?.refusal.as_ref())
            .is_some_and(|fault| !fault.is_fatal() && fault.to_string().contains("injected fault")),
    }
}

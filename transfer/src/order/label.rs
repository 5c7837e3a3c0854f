//! Names for pieces of work, so that a dump can say who waits for whom.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Upload,
    Download,
    DeviceCopy,
    Launch,
    PromisedBuffer,
    Export,
    Import,
    /// A transfer that other code carries out.
    External,
    /// Whatever used some memory before its present writer or owner.
    EarlierUse,
    Refusal,
    KernelLoad,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub work: Work,
    id: u64,
}

impl Label {
    pub fn new(work: Work) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { work, id: NEXT.fetch_add(1, Ordering::Relaxed) }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.work {
            Work::Upload => "upload",
            Work::Download => "download",
            Work::DeviceCopy => "device copy",
            Work::Launch => "launch",
            Work::PromisedBuffer => "promised buffer",
            Work::Export => "export",
            Work::Import => "import",
            Work::External => "external transfer",
            Work::EarlierUse => "earlier use",
            Work::Refusal => "refusal",
            Work::KernelLoad => "kernel load",
        };
        write!(f, "{name} {}", self.id)
    }
}

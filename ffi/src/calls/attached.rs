//! What a name stands for: a manager, and the values that programs have offloaded through it.
//!
//! Managers and values are dropped outside the locks. A forked child starts with no names.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bufferry::{Device, Platform, ShapedBuffer, TransferManager};

use super::cuda::Gpu;
use super::{CallError, Place, Result};
use crate::per_process::PerProcess;
use crate::sync::lock;

static NAMES: PerProcess<BTreeMap<String, Arc<Attached>>> = PerProcess::new();

pub(super) struct Attached {
    pub manager: TransferManager,
    /// By ordinal, those that programs have called from.
    gpus: Mutex<BTreeMap<usize, Arc<Gpu>>>,
    /// None is empty.
    stacks: Mutex<BTreeMap<StackName, Vec<ShapedBuffer>>>,
}

/// The devices of a sharded program all make the same calls, so each needs stacks of its own.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StackName {
    key: String,
    platform: &'static str,
    ordinal: usize,
}

impl StackName {
    fn new(key: &str, place: Place) -> Self {
        let (platform, ordinal) = match place {
            Place::Host { ordinal } => ("cpu", ordinal),
            Place::Cuda { ordinal, .. } => ("cuda", ordinal),
        };
        Self { key: key.into(), platform, ordinal }
    }

    fn has(&self, key: Option<&str>) -> bool {
        key.is_none_or(|key| key == self.key)
    }
}

/// Makes `name` stand for this manager in every program of the process, or with `None` for nothing. Either way, what
/// was offloaded under the name is freed.
pub fn attach_feeds(name: &str, manager: Option<TransferManager>) {
    let _replaced = match manager {
        Some(manager) => {
            let (gpus, stacks) = Default::default();
            NAMES.lock().insert(name.into(), Arc::new(Attached { manager, gpus, stacks }))
        }
        None => NAMES.lock().remove(name),
    };
}

/// How many values are offloaded under `name` and `key`, or with `None` under any key.
pub fn offloaded(name: &str, key: Option<&str>) -> Result<usize> {
    let attached = Attached::find(name)?;
    let stacks = lock(&attached.stacks);
    Ok(stacks.iter().filter(|(stack, _)| stack.has(key)).map(|(_, values)| values.len()).sum())
}

/// Frees the values that [`offloaded`] counts, such as those that an aborted program left, and gives their number.
pub fn discard_offloaded(name: &str, key: Option<&str>) -> Result<usize> {
    let attached = Attached::find(name)?;
    let stacks: Vec<_> = lock(&attached.stacks).extract_if(.., |stack, _| stack.has(key)).collect();
    Ok(stacks.iter().map(|(_, values)| values.len()).sum())
}

impl Attached {
    pub fn find(name: &str) -> Result<Arc<Self>> {
        let attached = NAMES.lock().get(name).cloned();
        attached.ok_or_else(|| CallError::NotAttached { name: name.into() })
    }

    /// The attached manager serves its own GPU, and one with the default options any other.
    pub fn gpu(&self, ordinal: usize) -> bufferry::Result<Arc<Gpu>> {
        if let Some(known) = lock(&self.gpus).get(&ordinal) {
            return Ok(Arc::clone(known));
        }
        // Opening a GPU is slow, and programs on the others need not wait for it.
        let own = self.manager.device().info();
        let new = Arc::new(Gpu::new(match own.platform == "cuda" && own.ordinal == ordinal {
            true => self.manager.clone(),
            false => TransferManager::new(Device::open(Platform::Cuda, ordinal)?),
        }));
        Ok(Arc::clone(lock(&self.gpus).entry(ordinal).or_insert_with(|| Arc::clone(&new))))
    }

    pub fn push(&self, key: &str, place: Place, value: ShapedBuffer) {
        lock(&self.stacks).entry(StackName::new(key, place)).or_default().push(value);
    }

    pub fn pop(&self, key: &str, place: Place) -> Result<ShapedBuffer> {
        let (name, mut stacks) = (StackName::new(key, place), lock(&self.stacks));
        let newest = stacks.get_mut(&name).and_then(Vec::pop);
        if stacks.get(&name).is_some_and(Vec::is_empty) {
            stacks.remove(&name);
        }
        let StackName { key, platform, ordinal } = name;
        newest.ok_or_else(|| CallError::NothingOffloaded {
            key,
            device: format!("{platform}:{ordinal}"),
        })
    }
}

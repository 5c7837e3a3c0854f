//! Plans, kept for the shapes that a program transfers again and again.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use bufferry_shape::ArrayShape;

use super::{Plan, RelayoutError};
use crate::Strides;
use crate::sync::lock;

/// A bounded cache of [`Plan`]s that threads may share. It keeps those that were used recently.
///
/// It keeps none whose strides have a list of indices, since lists may be long and seldom come again.
#[derive(Debug)]
#[doc(alias = "TransposePlanCache")]
pub struct PlanCache {
    capacity: usize,
    hasher: RandomState,
    generations: Mutex<Generations>,
}

/// When `young` has half the capacity, it replaces `old`. A hit in `old` moves back to `young`.
///
/// Keys are hashes, so that a lookup need not own its shapes.
#[derive(Debug, Default)]
struct Generations {
    young: HashMap<u64, Box<Entry>>,
    old: HashMap<u64, Box<Entry>>,
}

#[derive(Debug)]
struct Entry {
    host: ArrayShape,
    strides: Option<Strides>,
    device: ArrayShape,
    plan: Arc<Plan>,
}

impl PlanCache {
    /// A cache of at most `capacity` plans, or of one if that is zero.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, hasher: RandomState::new(), generations: Mutex::default() }
    }

    /// The plan that [`Plan::new`] makes of these arguments.
    pub fn get(
        &self,
        host: &ArrayShape,
        strides: Option<&Strides>,
        device: &ArrayShape,
    ) -> Result<Arc<Plan>, RelayoutError> {
        Plan::check_compatible(host, device)?;
        self.get_casting(host, strides, device)
    }

    /// The plan that [`Plan::casting`] makes of these arguments.
    pub fn get_casting(
        &self,
        host: &ArrayShape,
        strides: Option<&Strides>,
        device: &ArrayShape,
    ) -> Result<Arc<Plan>, RelayoutError> {
        if strides.is_some_and(Strides::has_indices) {
            return Plan::casting(host, strides, device).map(Arc::new);
        }
        let key = (host, strides, device);
        let hash = self.hasher.hash_one(key);
        let matches = |entry: &Entry| (&entry.host, entry.strides.as_ref(), &entry.device) == key;

        let mut generations = lock(&self.generations);
        if let Some(entry) = generations.young.get(&hash).filter(|entry| matches(entry)) {
            return Ok(Arc::clone(&entry.plan));
        }
        let aged = generations.old.remove(&hash).filter(|entry| matches(entry));
        drop(generations);

        let entry = match aged {
            Some(entry) => entry,
            None => Box::new(Entry {
                plan: Arc::new(Plan::casting(host, strides, device)?),
                host: host.clone(),
                strides: strides.cloned(),
                device: device.clone(),
            }),
        };
        let plan = Arc::clone(&entry.plan);
        let mut generations = lock(&self.generations);
        generations.young.insert(hash, entry);
        if generations.young.len() >= self.capacity / 2 {
            generations.old = std::mem::take(&mut generations.young);
        }
        Ok(plan)
    }

    /// The number of plans held.
    pub fn len(&self) -> usize {
        let generations = lock(&self.generations);
        generations.young.len() + generations.old.len()
    }

    /// Whether no plan is held.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Default for PlanCache {
    /// A cache of 1,024 plans.
    fn default() -> Self {
        Self::new(1024)
    }
}

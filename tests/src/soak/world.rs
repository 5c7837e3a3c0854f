//! What the programs of one round share.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bufferry::testing::TestBackend;
use bufferry::{
    Backend, Device, DeviceOptions, DynamicForm, Operation, Platform, Priority, Route, Stream,
    StreamPolicy, TransferManager, TransferOptions,
};
use fastrand::Rng;

use super::faults::Faults;
use super::prepared::Plans;
use super::program::Entry;
use super::{Checked, PATIENCE, Tally};

pub struct World {
    pub sides: [Side; 2],
    pub faults: Faults,
    /// Buffers that any program may pick up.
    pub shelf: Mutex<Vec<Arc<Entry>>>,
}

/// One device.
pub struct Side {
    pub manager: TransferManager,
    pub compute: [Stream; 2],
    pub plans: Plans,
    /// Whether a borrowed upload that has to park returns all the same.
    pub spills: bool,
    wrapper: Option<Arc<TestBackend>>,
    description: String,
}

impl World {
    pub fn draw(platform: Platform, random: &mut Rng) -> Checked<Self> {
        let first = platform.backend(0)?;
        let second = match random.u8(..4) {
            0 => Platform::Host.backend(1),
            1 => platform.backend(0),
            _ => platform.backend(1).or_else(|_| platform.backend(0)),
        };
        let sides = [Side::draw(first, random)?, Side::draw(second?, random)?];
        // Half of the rounds are calm, and there the model excuses no error.
        let faults = match random.bool() {
            true => Faults::new(sides.iter().filter_map(|side| side.wrapper.clone())),
            false => Faults::default(),
        };
        Ok(Self { sides, faults, shelf: Mutex::default() })
    }

    pub fn describe_hang(&self) -> String {
        let waits = self.sides.iter().flat_map(|side| side.manager.waits());
        waits.fold("nothing moves".into(), |text, wait| format!("{text}\n  {wait}"))
    }

    /// Counts what went by the devices' kernels.
    pub fn count_kernels(&self, tally: &mut Tally) {
        let kinds = [
            ("upload by the kernel", Operation::ToDevice),
            ("download by the kernel", Operation::FromDevice),
            ("copy by the kernel", Operation::DeviceToDevice),
        ];
        for stats in self.sides.iter().map(|side| side.manager.stats()) {
            for (kind, operation) in kinds {
                tally.count(kind, stats.traffic(operation, Route::Kernel).copies);
            }
        }
    }

    /// Checks that memory, streams and events all go back.
    pub fn end(self) -> Checked {
        self.faults.stop();
        drop(self.shelf);
        for Side { manager, .. } in &self.sides {
            eventually("memory is still in use", || {
                let (stats, device) = (manager.stats(), manager.device().stats());
                let in_use = device.memory.in_use + device.pinned.in_use + device.host.in_use;
                (in_use + stats.running + stats.spilled > 0).then(|| format!("{stats:?}"))
            })?;
            manager.shutdown(Instant::now() + PATIENCE)?;
            if let Some(fault) = manager.device().take_cleanup_faults().pop() {
                return Err(fault.into());
            }
        }
        for wrapper in self.sides.map(|side| side.wrapper).into_iter().flatten() {
            eventually("the backend is still owed something", || {
                let left = wrapper.counters();
                let bytes = left.live_device_bytes + left.live_pinned_bytes;
                (bytes + left.live_streams + left.live_events > 0).then(|| format!("{left:?}"))
            })?;
        }
        Ok(())
    }
}

fn eventually(problem: &str, evidence: impl Fn() -> Option<String>) -> Checked {
    let start = Instant::now();
    while let Some(evidence) = evidence() {
        if start.elapsed() > PATIENCE {
            return Err(format!("{problem}: {evidence}").into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

impl Side {
    fn draw(bare: Arc<dyn Backend>, random: &mut Rng) -> Checked<Self> {
        let (ordinal, is_host) = (bare.info().ordinal, bare.info().host_addressable);
        let wrapper = match random.u8(..6) {
            0 => None,
            1 | 2 if !is_host => None,
            2.. if is_host => Some(TestBackend::discrete_host(ordinal)),
            _ => Some(TestBackend::new(Arc::clone(&bare))),
        };
        let has_kernels = random.u8(..3) > 0;
        let wrapper = wrapper
            .map(|inner| if has_kernels { inner.with_kernels() } else { inner })
            .map(|inner| Arc::new(inner.shuffled(random.u64(..)).peer_access(random.bool())));
        let backend = wrapper.clone().map_or(bare, |wrapper| wrapper);

        let mut pick = |choices: &[usize]| choices[random.usize(..choices.len())];
        let (memory, cache) = (pick(&[1 << 20, 64 << 20]), pick(&[0, 64 << 10, 8 << 20]));
        let options = DeviceOptions::default().memory_limit(memory).cache_limit(cache);
        let device = Device::new(backend, options.kernels(has_kernels));
        let stream = || device.create_stream(Priority::Default);
        let compute = [stream()?, stream()?];
        let policy = match pick(&[0, 1, 2, 2, 2]) {
            0 => StreamPolicy::Merged(compute[0].clone()),
            1 => StreamPolicy::Dedicated {
                to_device: stream()?,
                from_device: stream()?,
                device_to_device: stream()?,
            },
            _ => StreamPolicy::Pooled,
        };
        let (spill, streams) = (pick(&[0, 64 << 20, 64 << 20]), pick(&[1, 2, 4, 4]));
        let options = TransferOptions::default()
            .staging_bytes(pick(&[8 << 10, 32 << 10, 256 << 10]))
            .threads(pick(&[1, 2, 4]))
            .lane_bytes(pick(&[4 << 10, 1 << 20]))
            .in_flight_bytes(pick(&[4 << 10, 16 << 20]))
            .chunk_bytes(pick(&[1 << 10, 4 << 10, 16 << 10]))
            .small_leaf_bytes(pick(&[0, 512, 16 << 10]))
            .timing(pick(&[0, 0, 1]) == 1)
            .dynamic_form([DynamicForm::Bounded, DynamicForm::Compact][pick(&[0, 1])])
            .spill_bytes(spill)
            .pooled_streams(streams)
            .stream_policy(policy);
        let description = format!(
            "{device}, {}, {memory} bytes, {cache} cached, {spill} to spill, {streams} streams, kernels: {has_kernels}, {options:?}",
            device.info().name
        );
        let manager = TransferManager::with_options(device, options)?;
        Ok(Self {
            manager,
            compute,
            plans: Plans::default(),
            spills: spill > 0,
            wrapper,
            description,
        })
    }
}

impl fmt::Display for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.sides[0].description, self.sides[1].description)
    }
}

//! Who is using a device's bus, so that urgent transfers get more of it.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Device, Priority};

/// For each direction, how many large transfers of each priority are running. The counts only steer, and guard no
/// memory.
#[derive(Debug, Default)]
pub(crate) struct Bus([[AtomicUsize; 3]; 2]);

/// A large transfer's place among the users of one direction of the bus.
#[derive(Debug)]
#[doc(hidden)]
pub struct BusUser {
    device: Device,
    direction: usize,
    rank: usize,
}

impl BusUser {
    /// Counts a transfer until this is dropped.
    pub fn new(device: &Device, is_upload: bool, priority: Priority) -> Self {
        let rank = match priority {
            Priority::Lowest => 0,
            Priority::Default => 1,
            Priority::Highest => 2,
        };
        let user = Self { device: device.clone(), direction: is_upload.into(), rank };
        user.counts()[rank].fetch_add(1, Ordering::Relaxed);
        user
    }

    /// Whether a more urgent transfer is running in the same direction.
    pub fn is_outranked(&self) -> bool {
        self.counts()[self.rank + 1..].iter().any(|count| count.load(Ordering::Relaxed) > 0)
    }

    fn counts(&self) -> &[AtomicUsize; 3] {
        &self.device.driver().bus.0[self.direction]
    }
}

impl Drop for BusUser {
    fn drop(&mut self) {
        self.counts()[self.rank].fetch_sub(1, Ordering::Relaxed);
    }
}

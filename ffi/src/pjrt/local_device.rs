//! A device that this process has opened.

use std::sync::{Arc, OnceLock};

use bufferry::{DeviceInfo, TransferManager};

use super::callbacks::Callbacks;
use super::count::Count;
use super::device::Description;
use super::memory::KINDS;
use super::{Device, Memory};
use crate::xla_abi::Ref;

#[derive(Debug)]
pub(super) struct LocalDevice {
    /// What the client knows it as.
    pub device: Arc<Device>,
    pub manager: TransferManager,
    /// One for each of [`KINDS`].
    pub memories: [Memory; KINDS.len()],
    /// Made on request, since it points into the device.
    memory_handles: OnceLock<[Ref<Memory>; KINDS.len()]>,
    pub callbacks: Arc<Callbacks>,
    /// The transfers that have the caller's memory.
    pub loans: Count,
}

impl LocalDevice {
    pub fn new(opened: bufferry::Device, description: Description) -> Arc<Self> {
        Arc::new_cyclic(|this| {
            let device = Device::new(description, Some(this.clone()));
            Self {
                manager: TransferManager::new(opened),
                memories: std::array::from_fn(|kind| Memory::new(this, &device, kind)),
                memory_handles: OnceLock::new(),
                callbacks: Arc::default(),
                loans: Count::default(),
                device,
            }
        })
    }

    pub fn info(&self) -> &DeviceInfo {
        self.manager.device().info()
    }

    pub fn memory_handles(&self) -> &[Ref<Memory>] {
        self.memory_handles.get_or_init(|| self.memories.each_ref().map(|memory| Ref::to(memory)))
    }
}

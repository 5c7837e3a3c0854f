//! A device, which is also its own description. Its id is its ordinal.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use bufferry::{DeviceInfo, MemoryKind, TransferManager};

use super::Memory;
use super::memory::KINDS;
use super::sys::{NamedValue, args};
use crate::xla_abi::{List, Ref, Result};

/// A `PJRT_Device`, and a `PJRT_DeviceDescription`.
#[derive(Debug)]
pub struct Device {
    pub(super) manager: TransferManager,
    /// One for each of [`KINDS`].
    pub(super) memories: [Memory; KINDS.len()],
    /// Made on request, since it points into the device.
    memory_handles: OnceLock<[Ref<Memory>; KINDS.len()]>,
    attributes: [NamedValue; 1],
    short_name: String,
    long_name: String,
}

impl Device {
    pub(super) fn new(device: bufferry::Device) -> Arc<Self> {
        let DeviceInfo { platform, ordinal, .. } = *device.info();
        Arc::new_cyclic(|this| Self {
            manager: TransferManager::new(device),
            memories: std::array::from_fn(|kind| Memory::new(this, ordinal, kind)),
            memory_handles: OnceLock::new(),
            attributes: [NamedValue::string("backend", platform)],
            short_name: format!("bufferry:{ordinal}"),
            long_name: format!("BufferryDevice(id={ordinal}, backend={platform})"),
        })
    }

    pub(super) fn info(&self) -> &DeviceInfo {
        self.manager.device().info()
    }

    pub(super) fn default_memory(&self) -> &Memory {
        &self.memories[0]
    }

    pub(super) fn memory_handles(&self) -> &[Ref<Memory>] {
        self.memory_handles.get_or_init(|| self.memories.each_ref().map(|memory| Ref::to(memory)))
    }
}

pub(super) fn id(args: &mut args::DeviceDescription_Id) -> Result<()> {
    args.id = args.device_description.get()?.info().ordinal as i32;
    Ok(())
}

pub(super) fn process_index(args: &mut args::DeviceDescription_ProcessIndex) -> Result<()> {
    args.process_index = 0;
    Ok(())
}

pub(super) fn described_attributes(args: &mut args::DeviceDescription_Attributes) -> Result<()> {
    let attributes = &args.device_description.get()?.attributes;
    (args.attributes, args.num_attributes) = (Ref::to(attributes.as_ptr()), attributes.len());
    Ok(())
}

pub(super) fn kind(args: &mut args::DeviceDescription_Kind) -> Result<()> {
    args.device_kind = args.device_description.get()?.info().name.as_str().into();
    Ok(())
}

pub(super) fn debug_string(args: &mut args::DeviceDescription_DebugString) -> Result<()> {
    args.debug_string = args.device_description.get()?.short_name.as_str().into();
    Ok(())
}

pub(super) fn to_string(args: &mut args::DeviceDescription_ToString) -> Result<()> {
    args.to_string = args.device_description.get()?.long_name.as_str().into();
    Ok(())
}

pub(super) fn description(args: &mut args::Device_GetDescription) -> Result<()> {
    args.device_description = args.device;
    Ok(())
}

pub(super) fn is_addressable(args: &mut args::Device_IsAddressable) -> Result<()> {
    args.is_addressable = true;
    Ok(())
}

pub(super) fn local_hardware_id(args: &mut args::Device_LocalHardwareId) -> Result<()> {
    args.local_hardware_id = args.device.get()?.info().ordinal as i32;
    Ok(())
}

pub(super) fn memories(args: &mut args::Device_AddressableMemories) -> Result<()> {
    args.memories = List::of(args.device.get()?.memory_handles());
    Ok(())
}

pub(super) fn default_memory(args: &mut args::Device_DefaultMemory) -> Result<()> {
    args.memory = Ref::to(args.device.get()?.default_memory());
    Ok(())
}

pub(super) fn attributes(args: &mut args::Device_GetAttributes) -> Result<()> {
    // XLA insists on a deleter, though the device owns the attributes.
    extern "C" fn keep(_: Ref<c_void>) {}
    args.attributes = List::of(&args.device.get()?.attributes);
    args.attributes_deleter = Some(keep);
    Ok(())
}

/// The figures that are not set here go back cleared.
pub(super) fn memory_stats(args: &mut args::Device_MemoryStats) -> Result<()> {
    let device = args.device.get()?.manager.device();
    device.check()?;
    let stats = device.memory(MemoryKind::Device).stats();
    let known = |figure: usize| (i64::try_from(figure).unwrap_or(i64::MAX), true);
    args.bytes_in_use = known(stats.in_use).0;
    (args.peak_bytes_in_use, args.peak_bytes_in_use_is_set) = known(stats.peak_in_use);
    (args.num_allocs, args.num_allocs_is_set) = known(stats.allocations as usize);
    (args.bytes_limit, args.bytes_limit_is_set) = known(stats.limit);
    (args.pool_bytes, args.pool_bytes_is_set) = known(stats.reserved);
    (args.peak_pool_bytes, args.peak_pool_bytes_is_set) = known(stats.peak_reserved);
    Ok(())
}

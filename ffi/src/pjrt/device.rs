//! A device of any process, which is also its own description.

use std::ffi::c_void;
use std::sync::{Arc, Weak};

use bufferry::{DeviceInfo, MemoryKind};

use super::call::Call;
use super::local_device::LocalDevice;
use super::memory::Home;
use super::processes::Process;
use super::sys::{NamedValue, args};
use crate::xla_abi::{List, Ref, Result, Status};

/// A `PJRT_Device`, and a `PJRT_DeviceDescription`.
#[derive(Debug)]
pub struct Device {
    pub(super) description: Description,
    /// `None` if it is another process's.
    local: Option<Weak<LocalDevice>>,
    /// They point into the description.
    attributes: Vec<NamedValue>,
    short_name: String,
    long_name: String,
}

/// What every process knows of a device.
#[derive(Clone, Debug)]
pub(super) struct Description {
    pub process: usize,
    pub ordinal: usize,
    pub partition: Option<i64>,
    pub backend: String,
    pub kind: String,
}

impl Description {
    /// The most devices of one process. It is far more than a mesh needs, and so few that a typing error cannot
    /// exhaust the machine.
    pub const MOST: usize = 1024;

    pub fn new(process: Process, info: &DeviceInfo) -> Self {
        let (ordinal, backend, kind) = (info.ordinal, info.platform.into(), info.name.clone());
        Self { process: process.index, ordinal, partition: process.partition, backend, kind }
    }

    pub fn id(&self) -> usize {
        self.process * Self::MOST + self.ordinal
    }
}

impl Device {
    pub(super) fn new(description: Description, local: Option<Weak<LocalDevice>>) -> Arc<Self> {
        let (id, backend) = (description.id(), &description.backend);
        let mut attributes = vec![NamedValue::string("backend", backend)];
        if let Some(index) = description.partition {
            // The second is the older name.
            attributes.extend(
                ["partition_index", "slice_index"].map(|name| NamedValue::int64(name, index)),
            );
        }
        let short_name = format!("bufferry:{id}");
        let long_name = format!("BufferryDevice(id={id}, backend={backend})");
        Arc::new(Self { description, local, attributes, short_name, long_name })
    }

    pub(super) fn handle(self: &Arc<Self>) -> Ref<Self> {
        Ref::to(Arc::as_ptr(self))
    }

    pub(super) fn local(&self) -> Result<Arc<LocalDevice>> {
        self.local.as_ref().and_then(Weak::upgrade).ok_or_else(|| {
            let (name, process) = (&self.short_name, self.description.process);
            Status::invalid(format!("{name} can be used only by its client in process {process}"))
        })
    }
}

pub(super) fn id(args: &mut Call<args::DeviceDescription_Id>) -> Result<()> {
    args.out.id = args.device_description().get()?.description.id() as i32;
    Ok(())
}

pub(super) fn process_index(args: &mut Call<args::DeviceDescription_ProcessIndex>) -> Result<()> {
    args.out.process_index = args.device_description().get()?.description.process as i32;
    Ok(())
}

pub(super) fn described_attributes(
    args: &mut Call<args::DeviceDescription_Attributes>,
) -> Result<()> {
    let attributes = &args.device_description().get()?.attributes;
    (args.out.attributes, args.out.num_attributes) =
        (Ref::to(attributes.as_ptr()), attributes.len());
    Ok(())
}

pub(super) fn kind(args: &mut Call<args::DeviceDescription_Kind>) -> Result<()> {
    args.out.device_kind = args.device_description().get()?.description.kind.as_str().into();
    Ok(())
}

pub(super) fn debug_string(args: &mut Call<args::DeviceDescription_DebugString>) -> Result<()> {
    args.out.debug_string = args.device_description().get()?.short_name.as_str().into();
    Ok(())
}

pub(super) fn to_string(args: &mut Call<args::DeviceDescription_ToString>) -> Result<()> {
    args.out.to_string = args.device_description().get()?.long_name.as_str().into();
    Ok(())
}

pub(super) fn description(args: &mut Call<args::Device_GetDescription>) -> Result<()> {
    args.out.device_description = args.device;
    Ok(())
}

pub(super) fn is_addressable(args: &mut Call<args::Device_IsAddressable>) -> Result<()> {
    args.out.is_addressable = args.device().get()?.local.is_some();
    Ok(())
}

pub(super) fn local_hardware_id(args: &mut Call<args::Device_LocalHardwareId>) -> Result<()> {
    let Device { description, local, .. } = args.device().get()?;
    args.out.local_hardware_id = if local.is_some() { description.ordinal as i32 } else { -1 };
    Ok(())
}

pub(super) fn memories(args: &mut Call<args::Device_AddressableMemories>) -> Result<()> {
    let local = args.device().get()?.local();
    args.out.memories = List::of(local.as_ref().map_or(&[], |local| local.memory_handles()));
    Ok(())
}

pub(super) fn default_memory(args: &mut Call<args::Device_DefaultMemory>) -> Result<()> {
    args.out.memory = Ref::to(Home::default_of(args.device().get()?)?.memory());
    Ok(())
}

pub(super) fn attributes(args: &mut Call<args::Device_GetAttributes>) -> Result<()> {
    // XLA insists on a deleter, though the device owns the attributes.
    extern "C" fn keep(_: Ref<c_void>) {}
    args.out.attributes = List::of(&args.device().get()?.attributes);
    args.out.attributes_deleter = Some(keep);
    Ok(())
}

/// There is no profiler to feed, so the event is null. XLA aborts on an error from here.
pub(super) fn tracking_event(_: &mut Call<args::Device_CreateAsyncTrackingEvent>) -> Result<()> {
    Ok(())
}

/// The figures that are not set here go back cleared.
pub(super) fn memory_stats(args: &mut Call<args::Device_MemoryStats>) -> Result<()> {
    let local = args.device().get()?.local()?;
    let device = local.manager.device();
    device.check()?;
    let stats = device.memory(MemoryKind::Device).stats();
    let known = |figure: usize| (i64::try_from(figure).unwrap_or(i64::MAX), true);
    args.out.bytes_in_use = known(stats.in_use).0;
    (args.out.peak_bytes_in_use, args.out.peak_bytes_in_use_is_set) = known(stats.peak_in_use);
    (args.out.num_allocs, args.out.num_allocs_is_set) = known(stats.allocations as usize);
    (args.out.bytes_limit, args.out.bytes_limit_is_set) = known(stats.limit);
    (args.out.pool_bytes, args.out.pool_bytes_is_set) = known(stats.reserved);
    (args.out.peak_pool_bytes, args.out.peak_pool_bytes_is_set) = known(stats.peak_reserved);
    Ok(())
}

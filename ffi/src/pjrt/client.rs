//! A client: some devices of one backend, in one process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dma::Mappings;
use super::options::open_devices;
use super::sys::args;
use super::{Device, Memory};
use crate::xla_abi::{Code, List, Ref, Result, Status};

const PLATFORM_NAME: &str = "bufferry";
/// How long destroying a client waits for its work. What is left then still ends safely, in the background.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(10);

/// A `PJRT_Client`.
#[derive(Debug)]
pub struct Client {
    pub(super) devices: Vec<Arc<Device>>,
    pub(super) mappings: Mappings,
    device_handles: Vec<Ref<Device>>,
    memory_handles: Vec<Ref<Memory>>,
    version: String,
}

impl Client {
    fn device(&self, id: i32) -> Result<Ref<Device>> {
        let found = usize::try_from(id).ok().and_then(|id| self.device_handles.get(id));
        found.copied().ok_or_else(|| {
            let count = self.devices.len();
            Status::new(Code::NOT_FOUND, format!("there is no device {id}; the client has {count}"))
        })
    }
}

/// The plugin has no state of its own.
pub(super) fn initialize_plugin(_: &mut args::Plugin_Initialize) -> Result<()> {
    Ok(())
}

/// The usual attributes are a compiler's versions.
pub(super) fn plugin_attributes(args: &mut args::Plugin_Attributes) -> Result<()> {
    args.attributes = List::of(&[]);
    Ok(())
}

pub(super) fn create(args: &mut args::Client_Create) -> Result<()> {
    let devices: Vec<_> =
        open_devices(args.create_options.get()?)?.into_iter().map(Device::new).collect();
    let backend = devices.first().map_or("", |device| device.info().platform);
    args.client = Ref::new(Client {
        mappings: Mappings::default(),
        device_handles: devices.iter().map(|device| Ref::to(Arc::as_ptr(device))).collect(),
        memory_handles: devices
            .iter()
            .flat_map(|device| device.memory_handles())
            .copied()
            .collect(),
        version: format!("{PLATFORM_NAME} {} on {backend}", env!("CARGO_PKG_VERSION")),
        devices,
    });
    Ok(())
}

/// Buffers and events keep what they need, so they may outlive their client. XLA aborts on an error from here.
pub(super) fn destroy(args: &mut args::Client_Destroy) -> Result<()> {
    if let Some(client) = args.client.optional() {
        let deadline = Instant::now() + SHUTDOWN_PATIENCE;
        client.devices.iter().for_each(|device| _ = device.manager.shutdown(deadline));
        client.mappings.unmap_all(&client.devices, deadline);
    }
    // SAFETY: the caller gives the client up.
    unsafe { args.client.destroy() };
    Ok(())
}

pub(super) fn platform_name(args: &mut args::Client_PlatformName) -> Result<()> {
    args.platform_name = PLATFORM_NAME.into();
    Ok(())
}

pub(super) fn platform_version(args: &mut args::Client_PlatformVersion) -> Result<()> {
    args.platform_version = args.client.get()?.version.as_str().into();
    Ok(())
}

pub(super) fn process_index(args: &mut args::Client_ProcessIndex) -> Result<()> {
    args.process_index = 0;
    Ok(())
}

pub(super) fn devices(args: &mut args::Client_Devices) -> Result<()> {
    args.devices = List::of(&args.client.get()?.device_handles);
    Ok(())
}

pub(super) fn addressable_devices(args: &mut args::Client_AddressableDevices) -> Result<()> {
    args.addressable_devices = List::of(&args.client.get()?.device_handles);
    Ok(())
}

pub(super) fn lookup_device(args: &mut args::Client_LookupDevice) -> Result<()> {
    args.device = args.client.get()?.device(args.id)?;
    Ok(())
}

pub(super) fn lookup_addressable(args: &mut args::Client_LookupAddressableDevice) -> Result<()> {
    args.addressable_device = args.client.get()?.device(args.local_hardware_id)?;
    Ok(())
}

pub(super) fn memories(args: &mut args::Client_AddressableMemories) -> Result<()> {
    args.addressable_memories = List::of(&args.client.get()?.memory_handles);
    Ok(())
}

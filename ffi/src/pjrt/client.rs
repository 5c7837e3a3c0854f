//! A client: some devices of one backend that this process has opened, and those of the program's other processes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::Call;
use super::callbacks::step_aside;
use super::device::Description;
use super::dma::Mappings;
use super::local_device::LocalDevice;
use super::options::Options;
use super::sys::args;
use super::{Device, Memory};
use crate::wait::block_on;
use crate::xla_abi::{Code, List, Ref, Result, Status};

const PLATFORM_NAME: &str = "bufferry";

/// A `PJRT_Client`.
#[derive(Debug)]
pub struct Client {
    pub(super) local: Vec<Arc<LocalDevice>>,
    pub(super) mappings: Mappings,
    /// Those of all processes, by their ids.
    devices: Vec<Arc<Device>>,
    device_handles: Vec<Ref<Device>>,
    local_handles: Vec<Ref<Device>>,
    memory_handles: Vec<Ref<Memory>>,
    process: usize,
    version: String,
}

impl Client {
    /// Ends all work, and returns once no copy can touch the caller's memory, however long that takes.
    fn close(&self) -> Result<()> {
        const TURN: Duration = Duration::from_secs(3600);
        if self.has_forked() {
            return Ok(());
        }
        step_aside();
        for LocalDevice { manager, .. } in self.local.iter().map(|device| &**device) {
            while let Err(bufferry::Error::TimedOut) = manager.shutdown(Instant::now() + TURN) {}
        }
        // The shutdown of a lost device ends early.
        self.local.iter().for_each(|device| block_on(device.loans.zero()));
        self.mappings.unmap_all()
    }

    /// A forked child has none of the threads that it would wait for.
    pub(super) fn has_forked(&self) -> bool {
        let check = |device: &Arc<LocalDevice>| device.manager.device().check();
        matches!(self.local.first().map(check), Some(Err(bufferry::DeviceError::Forked)))
    }
}

fn no_device(id: i32, count: usize) -> Status {
    Status::new(Code::NOT_FOUND, format!("there is no device {id}; the client has {count}"))
}

/// The plugin has no state of its own.
pub(super) fn initialize_plugin(_: &mut Call<args::Plugin_Initialize>) -> Result<()> {
    Ok(())
}

/// The usual attributes are a compiler's versions.
pub(super) fn plugin_attributes(args: &mut Call<args::Plugin_Attributes>) -> Result<()> {
    args.out.attributes = List::of(&[]);
    Ok(())
}

pub(super) fn create(args: &mut Call<args::Client_Create>) -> Result<()> {
    let options = Options::read(args.create_options())?;
    let (opened, process) = (options.open_devices()?, options.process);
    let ours: Vec<_> =
        opened.iter().map(|device| Description::new(process, device.info())).collect();
    let theirs =
        process.exchange(**args, &ours)?.into_iter().map(|theirs| Device::new(theirs, None));
    let local: Vec<_> =
        opened.into_iter().zip(ours).map(|(device, ours)| LocalDevice::new(device, ours)).collect();
    let mut devices: Vec<_> =
        local.iter().map(|ours| Arc::clone(&ours.device)).chain(theirs).collect();
    devices.sort_by_key(|device| device.description.id());
    let backend = local.first().map_or("", |device| device.info().platform);
    args.out.client = Ref::new(Client {
        mappings: Mappings::default(),
        device_handles: devices.iter().map(Device::handle).collect(),
        local_handles: local.iter().map(|ours| ours.device.handle()).collect(),
        memory_handles: local.iter().flat_map(|ours| ours.memory_handles()).copied().collect(),
        process: process.index,
        version: format!("{PLATFORM_NAME} {} on {backend}", env!("CARGO_PKG_VERSION")),
        local,
        devices,
    });
    Ok(())
}

/// Buffers and events keep what they need, so they may outlive their client. XLA aborts on an error from here, which
/// is therefore given only if mapped memory must not be freed.
pub(super) fn destroy(args: &mut Call<args::Client_Destroy>) -> Result<()> {
    let closed = args.client().optional().map_or(Ok(()), |client| client.close());
    // SAFETY: the caller gives the client up.
    unsafe { args.client.destroy() };
    closed
}

/// No work of ours depends on another process. XLA aborts on an error from here.
pub(super) fn update_process_info(
    _: &mut Call<args::Client_UpdateGlobalProcessInfo>,
) -> Result<()> {
    Ok(())
}

pub(super) fn platform_name(args: &mut Call<args::Client_PlatformName>) -> Result<()> {
    args.out.platform_name = PLATFORM_NAME.into();
    Ok(())
}

pub(super) fn platform_version(args: &mut Call<args::Client_PlatformVersion>) -> Result<()> {
    args.out.platform_version = args.client().get()?.version.as_str().into();
    Ok(())
}

pub(super) fn process_index(args: &mut Call<args::Client_ProcessIndex>) -> Result<()> {
    args.out.process_index = args.client().get()?.process as i32;
    Ok(())
}

pub(super) fn devices(args: &mut Call<args::Client_Devices>) -> Result<()> {
    args.out.devices = List::of(&args.client().get()?.device_handles);
    Ok(())
}

pub(super) fn addressable_devices(args: &mut Call<args::Client_AddressableDevices>) -> Result<()> {
    args.out.addressable_devices = List::of(&args.client().get()?.local_handles);
    Ok(())
}

pub(super) fn lookup_device(args: &mut Call<args::Client_LookupDevice>) -> Result<()> {
    let (devices, id) = (&args.client().get()?.devices, args.id);
    let found = devices.binary_search_by_key(&id, |device| device.description.id() as i32);
    args.out.device = devices[found.map_err(|_| no_device(id, devices.len()))?].handle();
    Ok(())
}

pub(super) fn lookup_addressable(
    args: &mut Call<args::Client_LookupAddressableDevice>,
) -> Result<()> {
    let (local, id) = (&args.client().get()?.local, args.local_hardware_id);
    let found = local.iter().find(|ours| ours.info().ordinal as i32 == id);
    args.out.addressable_device = found.ok_or_else(|| no_device(id, local.len()))?.device.handle();
    Ok(())
}

pub(super) fn memories(args: &mut Call<args::Client_AddressableMemories>) -> Result<()> {
    args.out.addressable_memories = List::of(&args.client().get()?.memory_handles);
    Ok(())
}

//! The kinds of memory in which a device's buffers can live.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, Weak};

use bufferry::{MemoryKind, PINNED_HOST_SPACE, UNPINNED_HOST_SPACE};

use super::Device;
use super::call::Call;
use super::local_device::LocalDevice;
use super::sys::{Destructor, Memory_FunctionTable, args};
use crate::sync::lock;
use crate::xla_abi::{Declared, Given, List, Ref, Result, Status};

#[derive(Debug)]
pub(super) struct Kind {
    pub name: &'static str,
    pub pool: MemoryKind,
    /// The memory space that asks for it in a layout.
    pub space: u32,
}

/// The default comes first.
pub(super) const KINDS: [Kind; 3] = [
    Kind { name: "device", pool: MemoryKind::Device, space: 0 },
    Kind { name: "pinned_host", pool: MemoryKind::PinnedHost, space: PINNED_HOST_SPACE },
    Kind { name: "unpinned_host", pool: MemoryKind::UnpinnedHost, space: UNPINNED_HOST_SPACE },
];

/// A `PJRT_Memory`.
#[repr(C)]
#[derive(Debug)]
pub struct Memory {
    functions: &'static Memory_FunctionTable,
    device: Weak<LocalDevice>,
    device_handle: [Ref<Device>; 1],
    /// The position in [`KINDS`].
    kind: usize,
    id: usize,
    name: String,
    user_data: Mutex<BTreeMap<usize, UserData>>,
}

/// A memory, with its device kept alive.
#[derive(Clone, Debug)]
pub(super) struct Home {
    pub device: Arc<LocalDevice>,
    kind: usize,
}

impl Memory {
    pub(super) fn new(local: &Weak<LocalDevice>, device: &Arc<Device>, kind: usize) -> Self {
        let (description, name) = (&device.description, KINDS[kind].name);
        Self {
            functions: &FUNCTIONS,
            device: Weak::clone(local),
            device_handle: [device.handle()],
            kind,
            id: description.ordinal * KINDS.len() + kind,
            name: format!("BufferryMemory(device={}, kind={name})", description.id()),
            user_data: Mutex::default(),
        }
    }

    pub(super) fn home(&self) -> Result<Home> {
        let gone = || Status::invalid("the memory's client has been destroyed");
        Ok(Home { device: self.device.upgrade().ok_or_else(gone)?, kind: self.kind })
    }
}

impl Home {
    /// The memory if there is one, and else the device's default.
    pub fn of(memory: Given<Ref<Memory>>, device: Given<Ref<Device>>) -> Result<Self> {
        match (memory.optional(), device.optional()) {
            (Some(memory), _) => memory.home(),
            (None, Some(device)) => Self::default_of(&device),
            (None, None) => Err(Status::invalid("neither a memory nor a device was given")),
        }
    }

    pub fn default_of(device: &Device) -> Result<Self> {
        Ok(Self { device: device.local()?, kind: 0 })
    }

    pub fn kind(&self) -> &'static Kind {
        &KINDS[self.kind]
    }

    pub fn memory(&self) -> &Memory {
        &self.device.memories[self.kind]
    }
}

#[derive(Debug)]
struct UserData {
    data: Ref<c_void>,
    destructor: Destructor,
}

impl Drop for UserData {
    fn drop(&mut self) {
        if let Some(destructor) = self.destructor {
            // SAFETY: the caller gave us the two for this.
            unsafe { destructor(self.data.as_ptr().cast_mut()) };
        }
    }
}

static FUNCTIONS: Memory_FunctionTable = Memory_FunctionTable {
    struct_size: Memory_FunctionTable::SIZE,
    extension_start: Ref::NULL,
    instance_struct_size: size_of::<&Memory_FunctionTable>(),
    get_user_data: Some(get_user_data),
    set_user_data: Some(set_user_data),
};

unsafe extern "C" fn get_user_data(memory: Ref<Memory>, key: *const c_void) -> *mut c_void {
    // SAFETY: the caller's memory is live.
    let found = unsafe { Given::new(&memory) }.optional().and_then(|memory| {
        let entries = lock(&memory.user_data);
        entries.get(&key.addr()).map(|entry| entry.data)
    });
    found.unwrap_or(Ref::NULL).as_ptr().cast_mut()
}

unsafe extern "C" fn set_user_data(
    memory: Ref<Memory>,
    key: *const c_void,
    data: *mut c_void,
    destructor: Destructor,
) {
    let entry = UserData { data: Ref::to(data), destructor };
    // SAFETY: the caller's memory is live.
    let memory = unsafe { Given::new(&memory) }.optional();
    // The entry that it replaces is dropped outside the lock.
    let _replaced = memory.and_then(|memory| lock(&memory.user_data).insert(key.addr(), entry));
}

pub(super) fn id(args: &mut Call<args::Memory_Id>) -> Result<()> {
    args.out.id = args.memory().get()?.id as i32;
    Ok(())
}

pub(super) fn kind(args: &mut Call<args::Memory_Kind>) -> Result<()> {
    args.out.kind = KINDS[args.memory().get()?.kind].name.into();
    Ok(())
}

pub(super) fn kind_id(args: &mut Call<args::Memory_Kind_Id>) -> Result<()> {
    args.out.kind_id = args.memory().get()?.kind as i32;
    Ok(())
}

pub(super) fn debug_string(args: &mut Call<args::Memory_DebugString>) -> Result<()> {
    args.out.debug_string = args.memory().get()?.name.as_str().into();
    Ok(())
}

pub(super) fn to_string(args: &mut Call<args::Memory_ToString>) -> Result<()> {
    args.out.to_string = args.memory().get()?.name.as_str().into();
    Ok(())
}

pub(super) fn devices(args: &mut Call<args::Memory_AddressableByDevices>) -> Result<()> {
    args.out.devices = List::of(&args.memory().get()?.device_handle);
    Ok(())
}

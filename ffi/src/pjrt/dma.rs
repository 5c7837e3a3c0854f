//! Host memory that a caller pins for all of a client's devices, so that transfers need no staging.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use bufferry::{Address, Block, Error, MemoryKind, Released};

use super::Device;
use super::sys::args;
use crate::xla_abi::{Code, Result, Status};

#[derive(Debug, Default)]
pub(super) struct Mappings(Mutex<HashMap<usize, Mapping>>);

#[derive(Debug)]
struct Mapping {
    /// One for each device. The first did the pinning, and the others keep it until their work has stopped.
    blocks: Vec<Arc<Block>>,
    unpinned: Receiver<Released>,
}

impl Mapping {
    /// # Safety
    /// The range is writable host memory, and stays so until it has been unmapped.
    unsafe fn new(devices: &[Arc<Device>], start: *mut u8, len: usize) -> Result<Self> {
        let (sender, unpinned) = mpsc::channel();
        let mut blocks = Vec::<Arc<Block>>::new();
        for device in devices.iter().map(|device| device.manager.device()) {
            let (pin, sender) = (blocks.first().cloned(), sender.clone());
            let (kind, is_first) = (MemoryKind::PinnedHost, pin.is_none());
            let release = move |released: Released| {
                if released != Released::Unused {
                    std::mem::forget(pin);
                }
                _ = sender.send(released);
            };
            // SAFETY: the caller keeps the range, which is pinned for every device at once. No block becomes a buffer.
            let block = unsafe {
                match is_first {
                    true => device.pin(start, len, release),
                    false => device.import_memory(kind, Address::of_host(start), len, release),
                }
            };
            match block {
                Ok(block) => blocks.push(Arc::new(block)),
                Err(refusal) if is_first => return Err(refusal.into()),
                Err(refusal) => {
                    _ = check_may_wait(devices)
                        .and_then(|()| Self { blocks, unpinned }.unmap(None));
                    return Err(refusal.into());
                }
            }
        }
        Ok(Self { blocks, unpinned })
    }

    /// Waits until no device has any use for the memory, which its owner may free as soon as we return.
    fn unmap(self, deadline: Option<Instant>) -> Result<()> {
        let count = self.blocks.len();
        drop(self.blocks);
        let next = || match deadline {
            Some(deadline) => {
                self.unpinned.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
            }
            None => self.unpinned.recv().ok(),
        };
        std::iter::from_fn(next).take(count).try_for_each(|released| match released {
            Released::Unused => Ok(()),
            Released::MayBeInUse(fault) => Err(Error::from(fault).into()),
        })
    }
}

/// The news that memory is unpinned comes through the callback threads, which a forked child lacks.
fn check_may_wait(devices: &[Arc<Device>]) -> Result<()> {
    for device in devices.iter().map(|device| device.manager.device()) {
        if let Err(forked @ bufferry::DeviceError::Forked) = device.check() {
            return Err(forked.into());
        }
        if device.is_in_callback() {
            let why = "memory cannot be unmapped from a callback, since that waits for later ones";
            return Err(Status::new(Code::FAILED_PRECONDITION, why));
        }
    }
    Ok(())
}

impl Mappings {
    fn lock(&self) -> MutexGuard<'_, HashMap<usize, Mapping>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where it cannot wait, the mappings end in the background once they are dropped.
    pub fn unmap_all(&self, devices: &[Arc<Device>], deadline: Instant) {
        if check_may_wait(devices).is_ok() {
            let all = std::mem::take(&mut *self.lock());
            all.into_values().for_each(|mapping| _ = mapping.unmap(Some(deadline)));
        }
    }
}

pub(super) fn map(args: &mut args::Client_DmaMap) -> Result<()> {
    let client = args.client.get()?;
    if args.size == 0 {
        return Err(Status::invalid("an empty range cannot be mapped"));
    }
    // SAFETY: the caller keeps the memory until it has unmapped it, or destroyed the client.
    let mapping = unsafe { Mapping::new(&client.devices, args.data, args.size) }?;
    client.mappings.lock().insert(args.data.addr(), mapping);
    Ok(())
}

pub(super) fn unmap(args: &mut args::Client_DmaUnmap) -> Result<()> {
    let client = args.client.get()?;
    check_may_wait(&client.devices)?;
    let mapping = client.mappings.lock().remove(&args.data.addr());
    let unknown = || Status::new(Code::NOT_FOUND, format!("no mapping starts at {:p}", args.data));
    mapping.ok_or_else(unknown)?.unmap(None)
}

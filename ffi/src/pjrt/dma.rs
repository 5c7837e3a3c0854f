//! Host memory that a caller pins for all of a client's devices, so that transfers need no staging.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bufferry::{Block, DeviceError, Fault, Released};

use super::call::Call;
use super::callbacks::step_aside;
use super::local_device::LocalDevice;
use super::sys::args;
use crate::sync::lock;
use crate::xla_abi::{Code, Result, Status};

/// How long `DmaUnmap` waits. Copies take far less, unless they are stuck behind a stream of the caller's.
const PATIENCE: Duration = Duration::from_secs(60);

/// By their addresses. One stays here until its memory is known to be free.
#[derive(Debug, Default)]
pub(super) struct Mappings(Mutex<HashMap<usize, Mapping>>);

#[derive(Debug)]
struct Mapping {
    /// One for each device.
    blocks: Vec<Block>,
    unpinned: Receiver<Released>,
    /// How many devices have yet to let go.
    users: usize,
    lost: Option<Fault>,
}

impl Mapping {
    /// # Safety
    /// The range is writable host memory, and stays so until it has been unmapped.
    unsafe fn new(devices: &[Arc<LocalDevice>], start: *mut u8, len: usize) -> Result<Self> {
        let (sender, unpinned) = mpsc::channel();
        let mut mapping = Self { blocks: Vec::new(), unpinned, users: 0, lost: None };
        for device in devices.iter().map(|device| device.manager.device()) {
            let sender = sender.clone();
            // SAFETY: the caller keeps the range, and no block becomes a buffer.
            match unsafe { device.pin(start, len, move |released| _ = sender.send(released)) } {
                Ok(block) => mapping.blocks.push(block),
                Err(refusal) => {
                    // The refused device answers too. If it is the first, nothing is pinned and nobody need wait.
                    mapping.users += usize::from(mapping.users > 0);
                    return mapping.unmap(start.addr(), None).and(Err(refusal.into()));
                }
            }
            mapping.users += 1;
        }
        Ok(mapping)
    }

    /// Succeeds once no device has any use for the memory, which its owner may then free.
    fn unmap(&mut self, start: usize, deadline: Option<Instant>) -> Result<()> {
        self.blocks.clear();
        while self.users > 0 && self.lost.is_none() {
            let left =
                deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
            match self.unpinned.recv_timeout(left) {
                Ok(Released::Unused) | Err(RecvTimeoutError::Disconnected) => self.users -= 1,
                Ok(Released::MayBeInUse(fault)) => self.lost = Some(fault),
                Err(RecvTimeoutError::Timeout) => {
                    let why = format!(
                        "copies still use the memory at {start:#x}; keep it, and unmap it again"
                    );
                    return Err(Status::new(Code::DEADLINE_EXCEEDED, why));
                }
            }
        }
        self.lost.as_ref().map_or(Ok(()), |fault| {
            let why =
                format!("a copy may still use the memory at {start:#x}, so never free it: {fault}");
            Err(Status::new(Code::INTERNAL, why))
        })
    }
}

impl Mappings {
    fn unmap(&self, start: usize, deadline: Instant) -> Result<()> {
        let unknown = || Status::new(Code::NOT_FOUND, format!("no mapping starts at {start:#x}"));
        let mut mapping = lock(&self.0).remove(&start).ok_or_else(unknown)?;
        mapping
            .unmap(start, Some(deadline))
            .inspect_err(|_| _ = lock(&self.0).entry(start).or_insert(mapping))
    }

    pub fn unmap_all(&self) -> Result<()> {
        let all = std::mem::take(&mut *lock(&self.0));
        all.into_iter()
            .map(|(start, mut mapping)| mapping.unmap(start, None))
            .fold(Ok(()), Result::and)
    }
}

pub(super) fn map(args: &mut Call<args::Client_DmaMap>) -> Result<()> {
    let client = args.client().get()?;
    if args.size == 0 {
        return Err(Status::invalid("an empty range cannot be mapped"));
    }
    // SAFETY: the caller keeps the memory until it has unmapped it, or destroyed the client.
    let mapping = unsafe { Mapping::new(&client.local, args.data, args.size) }?;
    lock(&client.mappings.0).insert(args.data.addr(), mapping);
    Ok(())
}

pub(super) fn unmap(args: &mut Call<args::Client_DmaUnmap>) -> Result<()> {
    let client = args.client().get()?;
    if client.has_forked() {
        return Err(DeviceError::Forked.into());
    }
    step_aside();
    client.mappings.unmap(args.data.addr(), Instant::now() + PATIENCE)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use bufferry::{Device, Literal, Platform, Source};

    use super::*;
    use crate::pjrt::device::Description;
    use crate::pjrt::processes::Process;

    #[test]
    fn an_unmapping_that_times_out_can_be_made_again() {
        stand_in::StandIn::new().rerun(|| {
            let opened = Device::open(Platform::Cuda, 0).unwrap();
            let description =
                Description::new(Process { index: 0, count: 1, partition: None }, opened.info());
            let (devices, mappings) =
                ([LocalDevice::new(opened, description)], Mappings::default());
            let bytes = vec![7u8; 1 << 20].leak();
            let (start, len) = (bytes.as_mut_ptr(), bytes.len());
            // SAFETY: the memory is never freed or written.
            let (mapping, source) = unsafe {
                let mapping = Mapping::new(&devices, start, len).unwrap();
                (mapping, Source::raw(Literal::array(bytes, [len]).unwrap(), drop))
            };
            lock(&mappings.0).insert(start.addr(), mapping);

            let hold = stand_in::hold();
            let _buffer = devices[0].manager.to_device(source).unwrap();
            let early = mappings.unmap(start.addr(), Instant::now()).unwrap_err();
            assert_eq!(early.code, Code::DEADLINE_EXCEEDED);
            drop(hold);
            mappings.unmap(start.addr(), Instant::now() + PATIENCE).unwrap();
            assert_eq!(stand_in::counters().calls("cuMemHostUnregister"), 1);
        });
    }
}

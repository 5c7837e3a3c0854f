//! Kernels that are closures, for devices whose memory the CPU can reach.

use std::ptr::{self, NonNull};

use bufferry_backend::runtime::block_on;
use bufferry_backend::{Address, Frontier, MemoryKind};
use bufferry_literal::OwnedLiteral;
use bufferry_shape::{PrimitiveType, Shape};

use super::{Launch, Named, Operand, Role};
use crate::buffer::{Runs, ShapedBuffer, storage_for};
use crate::error::HandedBack;
use crate::order::WaitMode;
use crate::{Error, Result};

/// A leaf as the CPU finds it.
struct HostBytes {
    start: Address,
    len: usize,
    role: Role,
    /// A region with gaps, and the memory in which the closure sees it without them.
    scattered: Option<(Operand, OwnedLiteral)>,
}

impl HostBytes {
    /// The bytes that the closure is given, with what it should find there.
    ///
    /// # Safety
    /// The leaf's memory is initialised, and the launch has it for its role.
    unsafe fn open(&mut self) -> *mut [u8] {
        let start = self.compact();
        // SAFETY: the caller's promise, and the compact form is ours.
        unsafe {
            match self.role {
                // What the kernel leaves unwritten must not show an earlier buffer's bytes.
                Role::Output | Role::Overwritten => start.as_ptr().write_bytes(0, self.len),
                _ => self.pieces(start).for_each(|(run, compact, len)| {
                    ptr::copy_nonoverlapping(run.as_ptr(), compact.as_ptr(), len);
                }),
            }
        }
        ptr::slice_from_raw_parts_mut(start.as_ptr(), self.len)
    }

    /// Gives a region with gaps what the closure has written.
    ///
    /// # Safety
    /// As [`open`](Self::open), for a leaf that is written.
    unsafe fn close(&mut self) {
        let start = self.compact();
        for (run, compact, len) in self.pieces(start) {
            // SAFETY: the caller's promise, and the compact form is ours.
            unsafe { ptr::copy_nonoverlapping(compact.as_ptr(), run.as_ptr(), len) };
        }
    }

    fn compact(&mut self) -> Address {
        let own = self.scattered.as_mut().and_then(|(_, compact)| compact.leaves_mut().next());
        own.map_or(self.start, |leaf| Address::of_host(leaf.into_bytes().as_mut_ptr()))
    }

    fn pieces(&self, compact: Address) -> impl Iterator<Item = (Address, Address, usize)> {
        let runs = self.scattered.iter().map(|(operand, _)| operand.runs_from(self.start));
        runs.flat_map(move |runs| runs.paired(Runs::one(compact, self.len)))
    }
}

impl Error {
    /// The donated inputs of a launch that [`Launch::run`] refused, as they were. Only the first call has them.
    pub fn take_donated(&self) -> Vec<ShapedBuffer> {
        let Self::Refused { donated, .. } = self else { return Vec::new() };
        donated.take().unwrap_or_default()
    }

    fn handing_back(self, donated: Vec<ShapedBuffer>) -> Self {
        if donated.is_empty() {
            self
        } else {
            Self::Refused { cause: Box::new(self), donated: HandedBack::new(donated) }
        }
    }
}

impl Launch {
    /// Commits with a closure as the kernel, on a host device. It runs on the stream, and a panic in it fails the
    /// outputs. It does not run if an input has failed.
    ///
    /// It is given the bytes of every leaf of the inputs, and of all that it writes, in the order that they were added.
    /// They are aligned for any element type, except in imported memory and in regions, which are aligned for their own.
    /// A region with gaps comes as a copy without them. A new output starts as zeros, and so does what is
    /// [overwritten](Self::overwrite).
    ///
    /// # Errors
    /// [`Error::InvalidUse`] on a GPU, and with a [bound transfer](Self::replay_upload). The launch has then been
    /// [cancelled](Self::cancel). If it had donated inputs, the error is [`Error::Refused`], and [`Error::take_donated`]
    /// gives them back.
    pub fn run(
        mut self,
        kernel: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) + Send + 'static,
    ) -> Result<Vec<ShapedBuffer>> {
        let [inputs, outputs] = self.operands().map(|operands| self.host_bytes(operands));
        let bytes = inputs.and_then(|inputs| Ok((inputs, outputs?)));
        let (mut inputs, mut outputs) = match bytes {
            Ok(bytes) => bytes,
            Err(cause) => return Err(cause.handing_back(self.cancel())),
        };
        let dependencies = self.dependencies.clone();
        let recorded = self.stream.run_on_host(&Frontier::default(), move || {
            // The producers' work is behind us on the stream, so only their verdicts can be outstanding.
            if block_on(dependencies.producers_outcome(WaitMode::InHostFn)).is_err() {
                return;
            }
            // SAFETY: the launch's event keeps the memory alive and other writers away until this returns. Host
            // memory is always initialised.
            let read: Vec<_> = inputs.iter_mut().map(|leaf| unsafe { &*leaf.open() }).collect();
            // SAFETY: likewise for readers. No written byte is named twice, since a launch cannot wait for itself.
            let mut written: Vec<_> =
                outputs.iter_mut().map(|leaf| unsafe { &mut *leaf.open() }).collect();
            kernel(&read, &mut written);
            // SAFETY: as above.
            outputs.iter_mut().for_each(|leaf| unsafe { leaf.close() });
        });
        self.end(recorded, Ok(()))
    }

    fn host_bytes<'a>(&self, operands: impl Iterator<Item = &'a Named>) -> Result<Vec<HostBytes>> {
        let device = self.manager.device();
        let host_view = |address| {
            device.host_view(address).map(|start| Address::of_host(start)).ok_or_else(|| {
                Error::InvalidUse(format!(
                    "{device} cannot run a closure as a kernel; use Launch::commit"
                ))
            })
        };
        host_view(Address::default())?;
        if self.has_bound_transfers {
            return Err(Error::InvalidUse(
                "a closure cannot run a launch's bound transfers; enqueue them, and use Launch::commit".into(),
            ));
        }
        let mut leaves = Vec::new();
        for &Named { ref operand, role, kind, .. } in operands {
            for (leaf, &address) in operand.shape().leaves().iter().zip(operand.addresses()) {
                let (start, len) =
                    match storage_for(leaf).map(|(len, own)| (len, kind.unwrap_or(own))) {
                        None => (Address::of_host(NonNull::<u128>::dangling().as_ptr().cast()), 0),
                        Some((len, MemoryKind::Device)) => (host_view(address)?, len),
                        Some((len, _)) => (address, len),
                    };
                let scattered = match operand.is_contiguous() {
                    true => None,
                    false => Some((
                        operand.clone(),
                        OwnedLiteral::zeroed(&Shape::array(PrimitiveType::U8, [len])?)?,
                    )),
                };
                leaves.push(HostBytes { start, len, role, scattered });
            }
        }
        Ok(leaves)
    }
}

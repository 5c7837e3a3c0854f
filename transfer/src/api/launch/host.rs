//! Kernels that are closures, for devices whose memory the CPU can reach.

use std::ptr::{self, NonNull};

use bufferry_backend::runtime::block_on;
use bufferry_backend::{Address, Frontier, MemoryKind};

use super::{Launch, Operand, Role};
use crate::buffer::{ShapedBuffer, storage_for};
use crate::error::HandedBack;
use crate::order::WaitMode;
use crate::{Error, Result};

/// A leaf as the CPU finds it.
#[derive(Clone, Copy)]
struct HostBytes(Address, usize);

impl HostBytes {
    fn as_ptr(self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.0.as_ptr(), self.1)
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
    /// It is given the bytes of every leaf of the inputs, and of the outputs, in the order that they were added.
    /// They are aligned for any element type, except in [ranges](crate::BufferView::bytes) and imported memory.
    /// A new output starts as zeros.
    ///
    /// # Errors
    /// [`Error::InvalidUse`] on a GPU. The launch has then been [cancelled](Self::cancel). If it had donated inputs,
    /// the error is [`Error::Refused`], and [`Error::take_donated`] gives them back.
    pub fn run(
        mut self,
        kernel: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) + Send + 'static,
    ) -> Result<Vec<ShapedBuffer>> {
        let [inputs, outputs] = self.operands().map(|operands| self.host_bytes(operands));
        let bytes = inputs.and_then(|inputs| Ok((inputs, outputs?)));
        let (inputs, outputs) = match bytes {
            Ok(bytes) => bytes,
            Err(cause) => return Err(cause.handing_back(self.cancel())),
        };
        let is_new = self.operands.iter().filter(|(_, role)| *role != Role::Input).flat_map(
            |(operand, role)| std::iter::repeat_n(*role == Role::Output, operand.addresses().len()),
        );
        let (is_new, dependencies) = (Vec::from_iter(is_new), self.dependencies.clone());
        let recorded = self.stream.run_on_host(&Frontier::default(), move || {
            // The producers' work is behind us on the stream, so only their verdicts can be outstanding.
            if block_on(dependencies.producers_outcome(WaitMode::InHostFn)).is_err() {
                return;
            }
            // SAFETY: the launch's event keeps the memory alive and other writers away until this returns. Host
            // memory is always initialised.
            let inputs: Vec<_> = inputs.iter().map(|leaf| unsafe { &*leaf.as_ptr() }).collect();
            // SAFETY: likewise for readers. No output is also an input: a launch cannot wait for itself, so it can
            // neither read its own output nor donate what it reads.
            let mut outputs: Vec<_> =
                outputs.iter().map(|leaf| unsafe { &mut *leaf.as_ptr() }).collect();
            // What the kernel leaves unwritten must not show an earlier buffer's bytes.
            outputs
                .iter_mut()
                .zip(is_new)
                .filter(|(_, is_new)| *is_new)
                .for_each(|(leaf, _)| leaf.fill(0));
            kernel(&inputs, &mut outputs);
        });
        self.end(recorded, Ok(()))
    }

    fn host_bytes<'a>(
        &self,
        operands: impl Iterator<Item = &'a Operand>,
    ) -> Result<Vec<HostBytes>> {
        let device = self.manager.device();
        let no_view = || {
            Error::InvalidUse(format!(
                "{device} cannot run a closure as a kernel; use Launch::commit"
            ))
        };
        device.host_view(Address::default()).ok_or_else(no_view)?;
        let leaves =
            operands.flat_map(|operand| operand.shape().leaves().iter().zip(operand.addresses()));
        let bytes = leaves.map(|(leaf, &address)| match storage_for(leaf) {
            None => {
                Some(HostBytes(Address::of_host(NonNull::<u128>::dangling().as_ptr().cast()), 0))
            }
            Some((len, MemoryKind::Device)) => {
                Some(HostBytes(Address::of_host(device.host_view(address)?), len))
            }
            Some((len, _)) => Some(HostBytes(address, len)),
        });
        bytes.collect::<Option<_>>().ok_or_else(no_view)
    }
}

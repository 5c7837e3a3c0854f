//! Moves buffers: from the host, to the host, and between memories.

use std::sync::Arc;

use bufferry::BufferView;

use super::call::Call;
use super::event::Subject;
use super::host_array::HostArray;
use super::loan::Loan;
use super::memory::Home;
use super::sources::Sources;
use super::sys::{HostBufferSemantics as Semantics, args};
use super::{Buffer, Event, shape};
use crate::xla_abi::{Ref, Result, Status, unsigned};

/// The zero-copy modes allow a copy, and get one: a buffer never shares the caller's memory.
pub(super) fn from_host(args: &mut Call<args::Client_BufferFromHostBuffer>) -> Result<()> {
    let only_during_call = match args.host_buffer_semantics {
        Semantics::kImmutableOnlyDuringCall => true,
        Semantics::kImmutableUntilTransferCompletes
        | Semantics::kImmutableZeroCopy
        | Semantics::kMutableZeroCopy => false,
        Semantics(other) => {
            return Err(Status::invalid(format!("{other} is not a host buffer semantics")));
        }
    };
    let home = Home::of(args.memory(), args.device())?;
    let shape = shape::row_major(args.element_type, args.dims())?;
    let host = HostArray::strided(&shape, args.byte_strides().get()?)?;
    let manager = &home.device.manager;
    // `to_device` would not wait on a full pool for a lent source, and XLA's callers count on that wait.
    let mut buffer =
        manager.allocate(&shape::on_device(&shape, args.device_layout(), home.kind())?)?;
    let (done, sources) = if only_during_call || host.is_small() {
        // SAFETY: the caller keeps the array for the call.
        manager.to_device_into(unsafe { host.borrow(args.data) }?, &mut buffer)?;
        (Event::succeeded(), None)
    } else {
        let (sources, start) =
            (Arc::<Sources>::default(), |from| manager.to_device_into(from, &mut buffer));
        // SAFETY: the caller keeps the array until our event fires.
        let upload = unsafe { sources.upload(&home.device, (host, args.data), start) }?;
        (Event::of(Subject::Source(upload), Some(&sources), &home.device), Some(sources))
    };
    args.out.done_with_host_buffer = done;
    args.out.buffer = Ref::new(Buffer::new(home, buffer, sources));
    Ok(())
}

pub(super) fn to_host(args: &mut Call<args::Buffer_ToHostBuffer>) -> Result<()> {
    let source = args.src().get()?;
    let host = HostArray::laid_out(&source.shape, args.host_layout())?;
    if args.dst.is_null() {
        // This asks for the size, but a caller who reads an empty array into no memory goes on to use the event.
        (args.out.dst_size, args.out.event) = (host.len, Event::succeeded());
        return Ok(());
    }
    if args.dst_size < host.len {
        let (shape, needed, given) = (&source.shape, host.len, args.dst_size);
        return Err(Status::invalid(format!(
            "{shape} needs {needed} bytes on the host, but dst_size is {given}"
        )));
    }
    // SAFETY: the caller leaves the memory to us until the event fires.
    args.out.event =
        source.read(|buffer| unsafe { download(source, buffer.into(), host, args.dst) })?;
    Ok(())
}

pub(super) fn raw_to_host(args: &mut Call<args::Buffer_CopyRawToHost>) -> Result<()> {
    let source = args.buffer().get()?;
    let start = unsigned("offset", args.offset)?;
    let len = unsigned("transfer_size", args.transfer_size)?;
    args.out.event = source.read(|buffer| {
        let range = buffer.as_view().bytes(start..start + len)?;
        if len == 0 {
            // No write has a byte of it, yet a caller takes success to mean that the buffer is ready.
            let ready = Subject::Buffer(buffer.definition_event());
            return Ok(Event::of(ready, source.sources.as_ref(), &source.home.device));
        }
        // SAFETY: the caller leaves the memory to us until the event fires.
        unsafe { download(source, range, HostArray::bytes(len)?, args.dst) }
    })?;
    Ok(())
}

/// # Safety
/// `host` is at `first`, and is ours alone until the event fires.
unsafe fn download(
    source: &Buffer,
    from: BufferView<'_>,
    host: HostArray,
    first: *mut u8,
) -> Result<Ref<Event>> {
    let device = &source.home.device;
    let loan = Loan::new(device, |release| {
        // SAFETY: the caller's promise. The event fires only once the loan has ended with the memory free.
        Ok(unsafe { device.manager.from_device_into_raw(from, host.borrow_mut(first)?, release) }?)
    })?;
    Ok(Event::of(Subject::Download(loan), source.sources.as_ref(), device))
}

pub(super) fn to_device(args: &mut Call<args::Buffer_CopyToDevice>) -> Result<()> {
    args.out.dst_buffer = copy(args.buffer().get()?, Home::default_of(args.dst_device().get()?)?)?;
    Ok(())
}

/// The header forbids the buffer's own memory as the target, but JAX asks for it.
pub(super) fn to_memory(args: &mut Call<args::Buffer_CopyToMemory>) -> Result<()> {
    args.out.dst_buffer = copy(args.buffer().get()?, args.dst_memory().get()?.home()?)?;
    Ok(())
}

fn copy(source: &Buffer, home: Home) -> Result<Ref<Buffer>> {
    let (here, there) = (&source.home.device.manager, &home.device.manager);
    let mut target = there.allocate(&shape::in_memory(&source.shape, home.kind())?)?;
    source.read(|buffer| Ok(here.copy(buffer).over(there, &mut target)?))?;
    Ok(Ref::new(Buffer::new(home, target, source.sources.clone())))
}

//! Moves buffers: from the host, to the host, and between memories.

use bufferry::BufferView;

use super::host_array::HostArray;
use super::memory::Home;
use super::sys::{HostBufferSemantics as Semantics, args};
use super::{Buffer, Event, shape};
use crate::xla_abi::{Ref, Result, Status, unsigned};

/// The zero-copy modes allow a copy, and get one: a buffer never shares the caller's memory.
pub(super) fn from_host(args: &mut args::Client_BufferFromHostBuffer) -> Result<()> {
    let only_during_call = match args.host_buffer_semantics {
        Semantics::kImmutableOnlyDuringCall => true,
        Semantics::kImmutableUntilTransferCompletes
        | Semantics::kImmutableZeroCopy
        | Semantics::kMutableZeroCopy => false,
        Semantics(other) => {
            return Err(Status::invalid(format!("{other} is not a host buffer semantics")));
        }
    };
    let home = Home::of(&args.memory, &args.device)?;
    let shape = shape::row_major(args.element_type, &args.dims)?;
    let host = HostArray::strided(&shape, args.byte_strides.get()?)?;
    let is_lent = !only_during_call && !host.is_small();
    // SAFETY: the caller keeps the array for the call, and in the other modes until our event fires.
    let source =
        unsafe { if is_lent { host.lend(args.data)? } else { host.borrow(args.data)?.into() } };

    let manager = &home.device.manager;
    // `to_device` would not wait on a full pool for a lent source, and XLA's callers count on that wait.
    let mut buffer =
        manager.allocate(&shape::on_device(&shape, &args.device_layout, home.kind())?)?;
    let upload = manager.to_device_into(source, &mut buffer)?;
    args.done_with_host_buffer = if is_lent { Event::after(&upload) } else { Event::succeeded() };
    args.buffer = Ref::new(Buffer::new(home, buffer));
    Ok(())
}

pub(super) fn to_host(args: &mut args::Buffer_ToHostBuffer) -> Result<()> {
    let source = args.src.get()?;
    let host = HostArray::laid_out(&source.shape, &args.host_layout)?;
    if args.dst.is_null() {
        // This asks for the size, but a caller who reads an empty array into no memory goes on to use the event.
        (args.dst_size, args.event) = (host.len, Event::succeeded());
        return Ok(());
    }
    if args.dst_size < host.len {
        let (shape, needed, given) = (&source.shape, host.len, args.dst_size);
        return Err(Status::invalid(format!(
            "{shape} needs {needed} bytes on the host, but dst_size is {given}"
        )));
    }
    // SAFETY: the caller leaves the memory to us until the event fires.
    args.event =
        source.read(|buffer| unsafe { download(source, buffer.into(), host, args.dst) })?;
    Ok(())
}

pub(super) fn raw_to_host(args: &mut args::Buffer_CopyRawToHost) -> Result<()> {
    let source = args.buffer.get()?;
    let start = unsigned("offset", args.offset)?;
    let len = unsigned("transfer_size", args.transfer_size)?;
    args.event = source.read(|buffer| {
        let range = buffer.as_view().bytes(start..start + len)?;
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
    let manager = &source.home.device.manager;
    // SAFETY: the caller's promise. A transfer completes only after its last use of the memory.
    let transfer = unsafe { manager.from_device_into_raw(from, host.borrow_mut(first)?, drop) }?;
    Ok(Event::after(&transfer))
}

pub(super) fn to_device(args: &mut args::Buffer_CopyToDevice) -> Result<()> {
    args.dst_buffer = copy(args.buffer.get()?, args.dst_device.get()?.default_memory().home()?)?;
    Ok(())
}

/// The header forbids the buffer's own memory as the target, but JAX asks for it.
pub(super) fn to_memory(args: &mut args::Buffer_CopyToMemory) -> Result<()> {
    args.dst_buffer = copy(args.buffer.get()?, args.dst_memory.get()?.home()?)?;
    Ok(())
}

fn copy(source: &Buffer, home: Home) -> Result<Ref<Buffer>> {
    let (here, there) = (&source.home.device.manager, &home.device.manager);
    let mut target = there.allocate(&shape::in_memory(&source.shape, home.kind())?)?;
    source.read(|buffer| Ok(here.copy(buffer).over(there, &mut target)?))?;
    Ok(Ref::new(Buffer::new(home, target)))
}

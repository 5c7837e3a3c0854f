//! Buffers that are handed out at once, and filled piece by piece.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bufferry::{Producer, ShapedBuffer};

use super::host_array::HostArray;
use super::memory::Home;
use super::sys::args::{
    AsyncHostToDeviceTransferManager_AddMetadata as AddMetadata,
    AsyncHostToDeviceTransferManager_BufferCount as BufferCount,
    AsyncHostToDeviceTransferManager_BufferSize as BufferSize,
    AsyncHostToDeviceTransferManager_Destroy as Destroy,
    AsyncHostToDeviceTransferManager_Device as GetDevice,
    AsyncHostToDeviceTransferManager_RetrieveBuffer as RetrieveBuffer,
    AsyncHostToDeviceTransferManager_SetBufferError as SetBufferError,
    AsyncHostToDeviceTransferManager_TransferData as TransferData,
    AsyncHostToDeviceTransferManager_TransferLiteral as TransferLiteral,
    Client_CreateBuffersForAsyncHostToDevice as Create,
};
use super::{Buffer, Event, shape};
use crate::xla_abi::{Code, Ref, Result, Status, unsigned};

/// A `PJRT_AsyncHostToDeviceTransferManager`. Destroying it fails the buffers that it has not finished.
#[derive(Debug)]
pub struct AsyncUploads {
    home: Home,
    entries: Vec<Mutex<Entry>>,
}

#[derive(Debug)]
struct Entry {
    /// `None` once it has been retrieved.
    buffer: Option<ShapedBuffer>,
    producer: Producer,
}

impl AsyncUploads {
    fn entry(&self, index: i32) -> Result<MutexGuard<'_, Entry>> {
        let found = usize::try_from(index).ok().and_then(|index| self.entries.get(index));
        let found = found.ok_or_else(|| {
            let count = self.entries.len();
            Status::invalid(format!("there is no buffer {index}; the transfer manager has {count}"))
        })?;
        Ok(found.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub(super) fn create(args: &mut Create) -> Result<()> {
    let home = args.memory.get()?.home()?;
    let (specs, layouts) = (args.shape_specs.get()?, args.device_layouts.get()?);
    if !layouts.is_empty() && layouts.len() != specs.len() {
        let (specs, layouts) = (specs.len(), layouts.len());
        return Err(Status::invalid(format!("there are {specs} shapes, but {layouts} layouts")));
    }
    let layouts = layouts.iter().chain(std::iter::repeat(&Ref::NULL));
    let entries = specs.iter().zip(layouts).map(|(spec, layout)| {
        let shape = shape::row_major(spec.element_type, &spec.dims)?;
        let shape = shape::on_device(&shape, layout, home.kind())?;
        let (buffer, producer) = home.device.manager.promise(&shape)?;
        Ok(Mutex::new(Entry { buffer: Some(buffer), producer }))
    });
    let entries = entries.collect::<Result<_>>()?;
    args.transfer_manager = Ref::new(AsyncUploads { home, entries });
    Ok(())
}

pub(super) fn destroy(args: &mut Destroy) -> Result<()> {
    // SAFETY: the caller gives it up.
    unsafe { args.transfer_manager.destroy() };
    Ok(())
}

pub(super) fn retrieve_buffer(args: &mut RetrieveBuffer) -> Result<()> {
    let (uploads, index) = (args.transfer_manager.get()?, args.buffer_index);
    let buffer = uploads.entry(index)?.buffer.take().ok_or_else(|| {
        Status::new(Code::FAILED_PRECONDITION, format!("buffer {index} has been retrieved already"))
    })?;
    args.buffer_out = Ref::new(Buffer::new(uploads.home.clone(), buffer));
    Ok(())
}

pub(super) fn transfer_data(args: &mut TransferData) -> Result<()> {
    let producer = &mut args.transfer_manager.get()?.entry(args.buffer_index)?.producer;
    let offset = unsigned("offset", args.offset)?;
    let host = HostArray::bytes(unsigned("transfer_size", args.transfer_size)?)?;
    // SAFETY: the caller keeps the bytes until our event fires.
    let transfer = producer.write([], offset, unsafe { host.lend(args.data) }?)?;
    // The bytes are in use now, so the caller needs the event, and a failure to finish goes to the buffer.
    if let Some(Err(error)) = (args.is_last_transfer != 0).then(|| producer.finish([])) {
        _ = producer.fail([], Status::from(error));
    }
    args.done_with_h2d_transfer = Event::after(&transfer);
    Ok(())
}

pub(super) fn transfer_literal(args: &mut TransferLiteral) -> Result<()> {
    let producer = &mut args.transfer_manager.get()?.entry(args.buffer_index)?.producer;
    let shape = shape::row_major(args.shape_element_type, &args.shape_dims)?;
    let host = HostArray::laid_out(&shape, &args.shape_layout)?;
    // SAFETY: the caller keeps the array until our event fires.
    let transfer = producer.fill([], unsafe { host.lend(args.data) }?)?;
    args.done_with_h2d_transfer = Event::after(&transfer);
    Ok(())
}

pub(super) fn set_buffer_error(args: &mut SetBufferError) -> Result<()> {
    let producer = &mut args.transfer_manager.get()?.entry(args.buffer_index)?.producer;
    let code = args.error_code;
    if !(Code::CANCELLED.0..=Code::UNAUTHENTICATED.0).contains(&code.0) {
        return Err(Status::invalid(format!("{} is not the code of an error", code.0)));
    }
    Ok(producer.fail([], Status::new(code, args.error_message.text()?))?)
}

pub(super) fn device(args: &mut GetDevice) -> Result<()> {
    args.device_out = Ref::to(Arc::as_ptr(&args.transfer_manager.get()?.home.device));
    Ok(())
}

pub(super) fn buffer_count(args: &mut BufferCount) -> Result<()> {
    args.buffer_count = args.transfer_manager.get()?.entries.len();
    Ok(())
}

pub(super) fn buffer_size(args: &mut BufferSize) -> Result<()> {
    let entry = args.transfer_manager.get()?.entry(args.buffer_index)?;
    args.buffer_size = shape::device_bytes(entry.producer.shape());
    Ok(())
}

/// Metadata only labels a transfer for XLA's profiler, which this plugin does not feed.
pub(super) fn add_metadata(args: &mut AddMetadata) -> Result<()> {
    args.transfer_manager.get().map(drop)
}

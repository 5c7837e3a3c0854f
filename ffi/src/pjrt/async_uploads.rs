//! Buffers that are handed out at once, and filled piece by piece.

use std::sync::{Arc, Mutex, MutexGuard};

use bufferry::{Producer, ShapedBuffer};

use super::call::Call;
use super::event::Subject;
use super::host_array::HostArray;
use super::memory::Home;
use super::sources::Sources;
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
use crate::sync::lock;
use crate::xla_abi::{Code, Given, Ref, Result, Status, unsigned};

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
    sources: Arc<Sources>,
}

impl AsyncUploads {
    fn entry(&self, index: i32) -> Result<MutexGuard<'_, Entry>> {
        let found = usize::try_from(index).ok().and_then(|index| self.entries.get(index));
        let found = found.ok_or_else(|| {
            let count = self.entries.len();
            Status::invalid(format!("there is no buffer {index}; the transfer manager has {count}"))
        })?;
        Ok(lock(found))
    }
}

pub(super) fn create(args: &mut Call<Create>) -> Result<()> {
    let home = args.memory().get()?.home()?;
    let (specs, layouts) = (args.shape_specs().items()?, args.device_layouts().items()?);
    if layouts.len() > 0 && layouts.len() != specs.len() {
        let (specs, layouts) = (specs.len(), layouts.len());
        return Err(Status::invalid(format!("there are {specs} shapes, but {layouts} layouts")));
    }
    let layouts = layouts.chain(std::iter::repeat(Given::NULL));
    let entries = specs.zip(layouts).map(|(spec, layout)| {
        let shape = shape::row_major(spec.element_type, spec.dims())?;
        let shape = shape::on_device(&shape, layout, home.kind())?;
        let (buffer, producer) = home.device.manager.promise(&shape)?;
        Ok(Mutex::new(Entry { buffer: Some(buffer), producer, sources: Arc::default() }))
    });
    let entries = entries.collect::<Result<_>>()?;
    args.out.transfer_manager = Ref::new(AsyncUploads { home, entries });
    Ok(())
}

pub(super) fn destroy(args: &mut Call<Destroy>) -> Result<()> {
    // SAFETY: the caller gives it up.
    unsafe { args.transfer_manager.destroy() };
    Ok(())
}

pub(super) fn retrieve_buffer(args: &mut Call<RetrieveBuffer>) -> Result<()> {
    let (uploads, index) = (args.transfer_manager().get()?, args.buffer_index);
    let mut entry = uploads.entry(index)?;
    let buffer = entry.buffer.take().ok_or_else(|| {
        Status::new(Code::FAILED_PRECONDITION, format!("buffer {index} has been retrieved already"))
    })?;
    args.out.buffer_out =
        Ref::new(Buffer::new(uploads.home.clone(), buffer, Some(Arc::clone(&entry.sources))));
    Ok(())
}

pub(super) fn transfer_data(args: &mut Call<TransferData>) -> Result<()> {
    let uploads = args.transfer_manager().get()?;
    let (device, Entry { producer, sources, .. }) =
        (&uploads.home.device, &mut *uploads.entry(args.buffer_index)?);
    let offset = unsigned("offset", args.offset)?;
    let host = HostArray::bytes(unsigned("transfer_size", args.transfer_size)?)?;
    // SAFETY: the caller keeps the bytes until our event fires.
    let upload = unsafe {
        sources.upload(device, (host, args.data), |from| producer.write([], offset, from))
    }?;
    // The bytes are in use now, so the caller needs the event, and a failure to finish goes to the buffer.
    if let Some(Err(error)) = (args.is_last_transfer != 0).then(|| producer.finish([])) {
        _ = producer.fail([], Status::from(error));
    }
    args.out.done_with_h2d_transfer = Event::of(Subject::Source(upload), Some(sources), device);
    Ok(())
}

pub(super) fn transfer_literal(args: &mut Call<TransferLiteral>) -> Result<()> {
    let uploads = args.transfer_manager().get()?;
    let (device, Entry { producer, sources, .. }) =
        (&uploads.home.device, &mut *uploads.entry(args.buffer_index)?);
    let shape = shape::row_major(args.shape_element_type, args.shape_dims())?;
    let host = match shape.as_array() {
        Some(_) => HostArray::laid_out(&shape, args.shape_layout())?,
        None => HostArray::dense(&shape),
    };
    // SAFETY: the caller keeps the array until our event fires.
    let upload =
        unsafe { sources.upload(device, (host, args.data), |from| producer.fill([], from)) }?;
    args.out.done_with_h2d_transfer = Event::of(Subject::Source(upload), Some(sources), device);
    Ok(())
}

pub(super) fn set_buffer_error(args: &mut Call<SetBufferError>) -> Result<()> {
    let producer = &mut args.transfer_manager().get()?.entry(args.buffer_index)?.producer;
    let code = args.error_code;
    if !(Code::CANCELLED.0..=Code::UNAUTHENTICATED.0).contains(&code.0) {
        return Err(Status::invalid(format!("{} is not the code of an error", code.0)));
    }
    // The buffer must fail whatever bytes its message has.
    let message = String::from_utf8_lossy(args.error_message().get()?);
    Ok(producer.fail([], Status::new(code, message))?)
}

pub(super) fn device(args: &mut Call<GetDevice>) -> Result<()> {
    args.out.device_out = args.transfer_manager().get()?.home.device.device.handle();
    Ok(())
}

pub(super) fn buffer_count(args: &mut Call<BufferCount>) -> Result<()> {
    args.out.buffer_count = args.transfer_manager().get()?.entries.len();
    Ok(())
}

pub(super) fn buffer_size(args: &mut Call<BufferSize>) -> Result<()> {
    let entry = args.transfer_manager().get()?.entry(args.buffer_index)?;
    args.out.buffer_size = shape::device_bytes(entry.producer.shape());
    Ok(())
}

/// Metadata only labels a transfer for XLA's profiler, which this plugin does not feed.
pub(super) fn add_metadata(args: &mut Call<AddMetadata>) -> Result<()> {
    args.transfer_manager().get().map(drop)
}

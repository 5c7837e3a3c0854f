//! Buffers that no transfer fills: uninitialised ones, and views of other code's memory.

use std::sync::{Arc, OnceLock};

use bufferry::{
    Address, Device, Error, Event, Frontier, MemoryKind, Op, Priority, RawStream, Released, Shape,
    ShapedBuffer, Stream, TransferManager,
};

use super::call::Call;
use super::memory::Home;
use super::sys::args;
use super::{Buffer, shape};
use crate::callbacks::run;
use crate::xla_abi::{Code, Ref, Result, Status};

/// PJRT lets such a buffer be read, so it is zeroed: pooled memory holds an earlier buffer's bytes.
pub(super) fn uninitialized(args: &mut Call<args::Client_CreateUninitializedBuffer>) -> Result<()> {
    let home = Home::of(args.memory(), args.device())?;
    let shape = shape::row_major(args.shape_element_type, args.shape_dims())?;
    let shape = shape::on_device(&shape, args.shape_layout(), home.kind())?;
    let (manager, device) = (&home.device.manager, home.device.manager.device());
    // An idle stream, so that the call waits for no other work.
    let buffer = match device.streams().try_borrow(Priority::Default)? {
        Some(lease) => zeros(manager, &lease, &shape),
        None => zeros(manager, &device.create_stream(Priority::Default)?, &shape),
    }?;
    args.out.buffer = Ref::new(Buffer::new(home, buffer, None));
    Ok(())
}

/// A ready array whose bytes are all zero, padding included.
fn zeros(
    manager: &TransferManager,
    stream: &Stream,
    array: &Shape,
) -> bufferry::Result<ShapedBuffer> {
    let mut launch = manager.launch(stream)?;
    let to = launch.output(array)?.address();
    match ShapedBuffer::memory_for(array) {
        None => {}
        Some((len, MemoryKind::Device)) => {
            // SAFETY: the range is the launch's new output, which it keeps until all work on the stream has stopped.
            let fill =
                unsafe { stream.submit(&Frontier::default(), &[Op::Fill { byte: 0, to, len }]) };
            // The launch's own event would not tell of a fill that fails late.
            fill.map_err(|error| Error::from(error.cause))?.wait()?;
        }
        // SAFETY: the range is new host memory, which no work touches and `Op::Fill` may not name.
        Some((len, _)) => unsafe { to.as_ptr().write_bytes(0, len) },
    }
    // SAFETY: every byte of the one output has been written.
    let buffer = unsafe { launch.commit() }?.remove(0);
    buffer.definition_event().wait()?;
    Ok(buffer)
}

pub(super) fn view(args: &mut Call<args::Client_CreateViewOfDeviceBuffer>) -> Result<()> {
    let home = Home::of(args.memory(), args.device())?;
    let shape = shape::row_major(args.element_type, args.dims())?;
    let shape = shape::on_device(&shape, args.layout(), home.kind())?;
    let (manager, len) = (&home.device.manager, shape::device_bytes(&shape));
    // SAFETY: the caller's stream is live for the call.
    let ready = unsafe { work_on(manager.device(), args.stream) }?;

    // After a refusal the memory is still the caller's, who may go on to copy it, so there is no callback.
    let accepted = Arc::new(OnceLock::<unsafe extern "C" fn(_, _)>::new());
    let (on_delete, start, user_arg) =
        (Arc::clone(&accepted), args.device_buffer_ptr, args.on_delete_callback_arg);
    let callbacks = Arc::clone(&home.device.callbacks);
    let release = move |released| {
        if let (Released::Unused, Some(&on_delete)) = (released, on_delete.get()) {
            // SAFETY: the caller gave us the three to use once, from any thread.
            callbacks.call_when(async {}, move |()| unsafe { run(on_delete, (start, user_arg)) });
        }
    };
    let address = Address::of_host(start.as_ptr().cast());
    // SAFETY: the caller keeps the memory until the callback, and orders its own uses with the buffer's.
    let block = unsafe { manager.device().import_memory(home.kind().pool, address, len, release) }?;
    // An empty array takes no block, so its memory goes back at once.
    let (block, _unneeded) = if len > 0 { (Some(block), None) } else { (None, Some(block)) };
    let buffer = manager.import(&shape, block, ready.as_ref())?;
    args.on_delete_callback.into_iter().for_each(|callback| _ = accepted.set(callback));
    args.out.buffer = Ref::new(Buffer::new(home, buffer, None));
    Ok(())
}

/// An event that follows the work now on the caller's stream, if it gave one.
///
/// # Safety
/// `stream` is 0 or a live stream of the device.
unsafe fn work_on(device: &Device, stream: isize) -> Result<Option<Event>> {
    if stream == 0 {
        return Ok(None);
    }
    if device.info().host_addressable {
        return Err(Status::new(Code::UNIMPLEMENTED, "a view on the host backend takes no stream"));
    }
    // SAFETY: the caller's promise.
    let stream = unsafe { device.adopt_stream(RawStream(stream as u64)) }?;
    Ok(Some(stream.record().map_err(|error| error.cause)?))
}

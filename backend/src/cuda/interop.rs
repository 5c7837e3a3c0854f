//! Adopts the objects of cudarc's safe layer, and keeps them alive for as long as they are used.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut};

use super::{CudaBackend, Unavailable};
use crate::{
    Address, AddressSpace, Block, Device, DeviceError, Event, Fault, FaultKind, MemoryKind,
    RawStream, Released, Stream,
};

fn space_of(context: &CudaContext) -> AddressSpace {
    AddressSpace(context.cu_ctx().expose_provenance() as u64)
}

impl CudaBackend {
    /// Works in cudarc's context.
    pub fn from_cudarc(context: Arc<CudaContext>) -> Result<Self, Unavailable> {
        // SAFETY: the owner is the context's own handle.
        unsafe { Self::adopt(space_of(&context), context) }
    }
}

impl Device {
    /// [`adopt_stream`](Self::adopt_stream) for a cudarc stream of this device's context.
    ///
    /// cudarc lets any thread begin a capture, so bufferry's work runs on a stream of its own, which events keep in
    /// order with this one. That costs four more driver calls for each submission. A capture that begins during a
    /// call never records the work, but that call or the capture may fail.
    pub fn adopt_cudarc_stream(&self, stream: Arc<CudaStream>) -> Result<Stream, DeviceError> {
        // The driver cannot tell whose default stream is meant, and another platform would misread the handle.
        if self.info().platform != "cuda"
            || self.driver().backend().address_space() != space_of(stream.context())
        {
            let why = format!("the stream belongs to another context than that of {self}");
            return Err(Fault::new(FaultKind::Failed, why).into());
        }
        let raw = RawStream(stream.cu_stream().expose_provenance() as u64);
        // SAFETY: the owner is the stream's own handle.
        unsafe { Stream::bridge(self.driver(), raw, Box::new(stream)) }
    }

    /// Takes over a cudarc slice as device memory. Work on it must wait for the event, which follows all work
    /// on the slice's stream and the reads and writes that cudarc has tracked on others.
    ///
    /// cudarc remembers only the latest read. So if the context has several streams, the block's
    /// [uses](Block::note_use) start with all work now in the context, and an imported buffer's first write follows
    /// that. Waiting for it spoils a graph capture that is under way.
    ///
    /// The slice is dropped once the block has been, and its uses have stopped.
    pub fn adopt_cudarc_slice<T: 'static>(
        &self,
        mut slice: CudaSlice<T>,
    ) -> Result<(Block, Event), DeviceError> {
        let (home, len) = (Arc::clone(slice.stream()), slice.num_bytes());
        let mut start = Address::default();
        let ready = self.adopt_cudarc_stream(Arc::clone(&home)).and_then(|stream| {
            // With the context current, cudarc leaves the caller's own alone.
            self.driver().enter(|| {
                start = Address(slice.device_ptr_mut(&home).0);
                // cudarc keeps the error of a wait for whoever asks next.
                home.context().check_err().map_err(|error| {
                    let code = error.0 as u32;
                    let why = format!("cudarc could not order the slice's uses: CUDA error {code}");
                    Fault::with_code(FaultKind::Failed, code, why)
                })
            })?;
            let ready = stream.record().map_err(|error| error.cause)?;
            let readers = home.context().is_in_multi_stream_mode().then(|| self.record_all());
            Ok((ready, readers.transpose()?))
        });
        let (ready, readers) = match ready {
            Ok(events) => events,
            Err(cause) => {
                self.callbacks().push(move || drop(slice));
                return Err(cause);
            }
        };
        let release = move |released| match released {
            Released::Unused => drop(slice),
            Released::MayBeInUse(_) => std::mem::forget(slice),
        };
        // SAFETY: the slice owns the range until `release` drops it, and nobody else can reach it.
        let block = unsafe { self.import_memory(MemoryKind::Device, start, len, release) }?;
        readers.iter().chain([&ready]).for_each(|event| block.note_use(event));
        Ok((block, ready))
    }
}

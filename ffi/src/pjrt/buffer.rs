//! A buffer: one array or token. What describes it outlives its deletion.

use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockWriteGuard};

use bufferry::{Address, Export, MemoryKind, Shape, ShapedBuffer};

use super::Event;
use super::call::Call;
use super::event::Subject;
use super::memory::Home;
use super::shape::{LayoutLists, device_bytes};
use super::sources::Sources;
use super::sys::{Buffer_Type, args};
use crate::xla_abi::{Code, List, Ref, Result, Status};

/// A `PJRT_Buffer`.
#[derive(Debug)]
pub struct Buffer {
    pub(super) home: Home,
    pub(super) shape: Shape,
    /// The lent host arrays that it comes from, perhaps through copies.
    pub(super) sources: Option<Arc<Sources>>,
    layout: OnceLock<Box<LayoutLists>>,
    /// No code of the caller's runs under this lock.
    memory: RwLock<Holds>,
}

#[derive(Debug)]
struct Holds {
    /// `None` once it is deleted.
    own: Option<ShapedBuffer>,
    /// One for each external reference.
    external: Vec<Export>,
}

impl Buffer {
    pub(super) fn new(home: Home, buffer: ShapedBuffer, sources: Option<Arc<Sources>>) -> Self {
        let shape = buffer.shape().clone();
        let memory = RwLock::new(Holds { own: Some(buffer), external: Vec::new() });
        Self { home, shape, sources, layout: OnceLock::new(), memory }
    }

    /// Starts work on the buffer, unless it has been deleted.
    pub(super) fn read<T>(&self, start: impl FnOnce(&ShapedBuffer) -> Result<T>) -> Result<T> {
        let holds = self.memory.read().unwrap_or_else(PoisonError::into_inner);
        start(holds.own.as_ref().ok_or_else(deleted)?)
    }

    fn holds(&self) -> RwLockWriteGuard<'_, Holds> {
        self.memory.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn dimensions(&self) -> List<i64> {
        const { assert!(size_of::<usize>() == size_of::<i64>()) };
        // No dimension exceeds `isize::MAX`, so each reads the same as an `i64`.
        let sizes = self.shape.as_array().map_or(&[][..], |array| array.dimensions());
        List { start: sizes.as_ptr().cast(), len: sizes.len() }
    }

    /// An external reference keeps the address good after a deletion.
    fn address(&self) -> Result<Address> {
        let holds = self.memory.read().unwrap_or_else(PoisonError::into_inner);
        let own = holds.own.as_ref().and_then(|buffer| buffer.as_view().addresses().next());
        own.or_else(|| holds.external.first()?.addresses().first().copied()).ok_or_else(deleted)
    }
}

fn deleted() -> Status {
    Status::invalid("the buffer has been deleted")
}

pub(super) fn destroy(args: &mut Call<args::Buffer_Destroy>) -> Result<()> {
    // SAFETY: the caller gives the buffer up.
    unsafe { args.buffer.destroy() };
    Ok(())
}

pub(super) fn delete(args: &mut Call<args::Buffer_Delete>) -> Result<()> {
    args.buffer().get()?.holds().own = None;
    Ok(())
}

pub(super) fn is_deleted(args: &mut Call<args::Buffer_IsDeleted>) -> Result<()> {
    args.out.is_deleted = args.buffer().get()?.read(|_| Ok(())).is_err();
    Ok(())
}

pub(super) fn element_type(args: &mut Call<args::Buffer_ElementType>) -> Result<()> {
    let array = args.buffer().get()?.shape.as_array();
    args.out.element_type = array.map_or(Buffer_Type::TOKEN, |array| array.element_type().into());
    Ok(())
}

pub(super) fn dimensions(args: &mut Call<args::Buffer_Dimensions>) -> Result<()> {
    args.out.dims = args.buffer().get()?.dimensions();
    Ok(())
}

/// Only a compiled program could make a dynamic buffer.
pub(super) fn unpadded_dimensions(args: &mut Call<args::Buffer_UnpaddedDimensions>) -> Result<()> {
    args.out.unpadded_dims = args.buffer().get()?.dimensions();
    Ok(())
}

pub(super) fn dynamic_dimensions(
    args: &mut Call<args::Buffer_DynamicDimensionIndices>,
) -> Result<()> {
    args.out.dynamic_dim_indices = List::of(&[]);
    Ok(())
}

pub(super) fn memory_layout(args: &mut Call<args::Buffer_GetMemoryLayout>) -> Result<()> {
    let Buffer { shape, layout, .. } = args.buffer().get()?;
    let lists = || Box::new(shape.as_array().map(LayoutLists::new).unwrap_or_default());
    args.out.layout = layout.get_or_init(lists).lend();
    Ok(())
}

pub(super) fn size_on_device(args: &mut Call<args::Buffer_OnDeviceSizeInBytes>) -> Result<()> {
    args.out.on_device_size_in_bytes = device_bytes(&args.buffer().get()?.shape);
    Ok(())
}

pub(super) fn device(args: &mut Call<args::Buffer_Device>) -> Result<()> {
    args.out.device = args.buffer().get()?.home.device.device.handle();
    Ok(())
}

pub(super) fn memory(args: &mut Call<args::Buffer_Memory>) -> Result<()> {
    args.out.memory = Ref::to(args.buffer().get()?.home.memory());
    Ok(())
}

/// JAX reads such a buffer where it lies, if its layout is the default.
pub(super) fn is_on_cpu(args: &mut Call<args::Buffer_IsOnCpu>) -> Result<()> {
    let home = &args.buffer().get()?.home;
    args.out.is_on_cpu =
        home.kind().pool != MemoryKind::Device || home.device.info().host_addressable;
    Ok(())
}

pub(super) fn ready_event(args: &mut Call<args::Buffer_ReadyEvent>) -> Result<()> {
    let buffer = args.buffer().get()?;
    args.out.event = match buffer.read(|buffer| Ok(buffer.definition_event())) {
        Ok(event) => {
            Event::of(Subject::Buffer(event), buffer.sources.as_ref(), &buffer.home.device)
        }
        Err(status) => Event::failed(status),
    };
    Ok(())
}

pub(super) fn unsafe_pointer(args: &mut Call<args::Buffer_UnsafePointer>) -> Result<()> {
    args.out.buffer_pointer = args.buffer().get()?.address()?.0 as usize;
    Ok(())
}

pub(super) fn data_pointer(
    args: &mut Call<args::Buffer_OpaqueDeviceMemoryDataPointer>,
) -> Result<()> {
    args.out.device_memory_ptr = args.buffer().get()?.address()?.as_ptr();
    Ok(())
}

pub(super) fn hold(args: &mut Call<args::Buffer_IncreaseExternalReferenceCount>) -> Result<()> {
    let mut holds = args.buffer().get()?.holds();
    let export = holds.own.as_ref().ok_or_else(deleted)?.as_view().export()?;
    holds.external.push(export);
    Ok(())
}

pub(super) fn release(args: &mut Call<args::Buffer_DecreaseExternalReferenceCount>) -> Result<()> {
    let unheld = || Status::new(Code::FAILED_PRECONDITION, "the buffer has no external reference");
    args.buffer().get()?.holds().external.pop().map(drop).ok_or_else(unheld)
}

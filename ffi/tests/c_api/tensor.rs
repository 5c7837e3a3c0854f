//! Another library's side of a DLPack exchange.

use std::ptr;

use bufferry::{Literal, Shape, ShapedBuffer, Stream};
use bufferry_ffi::c::*;
use bufferry_ffi::dlpack::*;

use crate::{Outcome, Released, made, outcome, shape};

pub const U16: DLDataType = DLDataType { code: 1, bits: 16, lanes: 1 };

/// A tensor that we hold as a consumer.
pub struct Exported(pub *mut DLManagedTensorVersioned);

impl Exported {
    pub fn new(
        manager: &BufferryManager,
        buffer: &BufferryBuffer,
        flags: BufferryDLPackFlags,
        stream: Option<&Stream>,
    ) -> Outcome<Self> {
        let (mut tensor, stream) = (ptr::null_mut(), stream.cloned().map(BufferryStream));
        let (buffer, whole) = (Some(buffer), ptr::null());
        outcome(unsafe {
            bufferry_dlpack_export(
                Some(manager),
                buffer,
                whole,
                flags,
                stream.as_ref(),
                Some(&mut tensor),
            )
        })?;
        Ok(Self(tensor))
    }

    pub fn tensor(&self) -> DLTensor {
        unsafe { (*self.0).dl_tensor }
    }

    pub fn flags(&self) -> u64 {
        unsafe { (*self.0).flags }
    }

    /// Hands it back.
    pub fn import(
        self,
        manager: &BufferryManager,
        flags: BufferryDLPackFlags,
    ) -> Outcome<BufferryBuffer> {
        let tensor = std::mem::ManuallyDrop::new(self).0;
        made(|out| unsafe { bufferry_dlpack_import(Some(manager), tensor, flags, None, out) })
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        unsafe { (*self.0).deleter.unwrap()(self.0) };
    }
}

/// A producer's memory: the `u16`s from 0 to 63, in a memory space of the manager's device.
pub struct Memory(pub Exported);

impl Memory {
    pub fn new(manager: &BufferryManager, space: u32) -> Self {
        let numbers: Vec<u16> = (0..64).collect();
        let mut buffer = BufferryBuffer(
            manager.0.allocate(&shape(&format!("u16[64]{{0:S({space})}}"))).unwrap(),
        );
        manager.0.to_device_into(Literal::array(&numbers, [64]).unwrap(), &mut buffer.0).unwrap();
        Self(Exported::new(manager, &buffer, BUFFERRY_DLPACK_MUST_SHARE, None).unwrap())
    }

    /// A view of it, from the element at `first`.
    pub fn tensor(
        &self,
        first: u64,
        sizes: &'static [i64],
        strides: Option<&'static [i64]>,
    ) -> DLTensor {
        DLTensor {
            dtype: U16,
            ndim: sizes.len() as i32,
            shape: sizes.as_ptr().cast_mut(),
            strides: strides.map_or(ptr::null_mut(), |strides| strides.as_ptr().cast_mut()),
            byte_offset: 2 * first,
            ..self.0.tensor()
        }
    }
}

/// A tensor that we offer as a producer.
pub struct Offer<'a> {
    pub version: DLPackVersion,
    pub tensor: DLTensor,
    pub tensor_flags: u64,
    pub flags: BufferryDLPackFlags,
    pub stream: Option<&'a BufferryStream>,
}

impl Offer<'_> {
    pub fn new(tensor: DLTensor, flags: BufferryDLPackFlags) -> Self {
        Self { version: VERSION, tensor, tensor_flags: 0, flags, stream: None }
    }

    pub fn import(self, manager: &BufferryManager) -> (Outcome<ShapedBuffer>, Released) {
        unsafe extern "C" fn delete(tensor: *mut DLManagedTensorVersioned) {
            unsafe { Released::callback(Box::from_raw(tensor).manager_ctx, false) };
        }
        let ((deleted, manager_ctx), Self { version, tensor: dl_tensor, tensor_flags: flags, .. }) =
            (Released::new(), &self);
        let managed = DLManagedTensorVersioned {
            version: *version,
            manager_ctx,
            deleter: Some(delete),
            flags: *flags,
            dl_tensor: *dl_tensor,
        };
        let managed = Box::into_raw(Box::new(managed));
        let buffer = made(|out| unsafe {
            bufferry_dlpack_import(Some(manager), managed, self.flags, self.stream, out)
        });
        (buffer.map(|buffer| buffer.0), deleted)
    }
}

pub fn address(buffer: &ShapedBuffer) -> u64 {
    buffer.as_view().addresses().next().unwrap().0
}

/// A buffer of this shape whose host bytes count up, within what an element holds.
pub fn counting(manager: &BufferryManager, shape: &Shape) -> BufferryBuffer {
    let (host, array) = (shape.to_host_shape(), shape.as_array().unwrap());
    let values = 1usize << array.element_type().bit_width().min(8);
    let bytes: Vec<_> = (0..array.host_byte_size()).map(|at| (at % values) as u8).collect();
    let mut buffer = manager.0.allocate(shape).unwrap();
    manager
        .0
        .to_device_into(Literal::from_bytes(&host, [&bytes[..]]).unwrap(), &mut buffer)
        .unwrap();
    BufferryBuffer(buffer)
}

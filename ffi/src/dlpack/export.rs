//! A buffer becomes a tensor.

use std::ptr::{self, NonNull};

use bufferry::{
    ArrayShape, BufferView, DefinitionEvent, Device, Error, Export, MemoryKind, Strides, Transfer,
    TransferManager,
};

use super::consumer::Consumer;
use super::types::data_type;
use super::{
    Access, Copying, DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST, DLDevice, DLTensor, FLAG_IS_COPIED,
    FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY, Managed, Refusal, Result, Terms, is_cuda,
    memory_space, wrong_memory,
};
use crate::{panic, wait};

/// What the consumer is given a pointer to, and all that it keeps alive.
#[repr(C)]
struct Lent<T, K> {
    managed: T,
    _sizes_and_strides: Vec<i64>,
    hold: Export,
    consumer: Consumer,
    _token: K,
}

/// A tensor with the view's one array. `token` is kept until the tensor is deleted.
///
/// # Safety
/// The consumer does no more than the terms' `access` says. With [`Access::Own`], nothing else uses the view's bytes.
pub unsafe fn export<T: Managed, K: Send + 'static>(
    manager: &TransferManager,
    view: &BufferView<'_>,
    terms: Terms<'_>,
    token: K,
) -> Result<NonNull<T>> {
    let device = manager.device();
    if view.device() != device {
        let (found, expected) = (format!("{:#}", view.device()), format!("{device:#}"));
        return Err(Error::WrongDevice { what: "buffer", found, expected }.into());
    }
    let array = static_array(view)?;
    let (element, layout) = (array.element_type(), array.layout());
    let dtype = data_type(element)?;
    let (source, target) = terms.memories(device, view.memory_kinds().next().unwrap_or_default());
    let location = locate(device, target)?;

    let is_padded = element.bit_width() < array.device_element_bits();
    let must_pack = is_padded && !T::HAS_FLAGS;
    if must_pack && !element.is_packable() {
        return Err(Refusal::Unsupported(format!(
            "a legacy tensor cannot say that {element} elements are padded"
        )));
    }
    let is_trusted_to_read = T::HAS_FLAGS
        || matches!(terms.access, Some(Access::Read | Access::Own))
        || (terms.copying == Copying::Never && !view.is_frozen()?);
    let obstacles = [
        (!layout.tiles().is_empty(), "DLPack has no tiled layouts"),
        (!view.is_contiguous(), "the region is not one run of bytes"),
        (must_pack, "a legacy tensor cannot say that its elements are padded"),
        (terms.access == Some(Access::Write), "a shared tensor is read-only"),
        (!is_trusted_to_read, "a legacy tensor cannot say that it is read-only"),
    ];
    let obstacle =
        obstacles.into_iter().find_map(|(applies, why)| applies.then(|| why.to_string()));
    let copies = terms.copies(obstacle.or_else(|| wrong_memory(source, target)))?;

    let (hold, copying) = if copies {
        let bits = if must_pack {
            element.bit_width()
        } else {
            layout.element_size_in_bits().unwrap_or(0)
        };
        let layout = layout
            .to_order_only()
            .with_element_size_in_bits(bits)
            .with_memory_space(memory_space(target));
        let mut copy = manager.allocate(&array.with_layout(layout)?.into())?;
        let copying = manager.copy(view.clone()).over(manager, &mut copy)?;
        (copy.as_view().export()?, Some(copying))
    } else {
        (view.export()?, None)
    };
    wait_for_data(hold.ready(), terms)
        .inspect_err(|_| copying.iter().for_each(Transfer::cancel))?;

    let mut sizes_and_strides = sizes_and_strides(array);
    let sizes = sizes_and_strides.as_mut_ptr();
    let has_bytes = array.element_count() > 0;
    let tensor = DLTensor {
        data: if has_bytes { hold.addresses()[0].as_ptr().cast() } else { ptr::null_mut() },
        device: location,
        ndim: array.rank() as i32,
        dtype,
        shape: sizes,
        strides: sizes.wrapping_add(array.rank()),
        byte_offset: 0,
    };
    let padding = if is_padded { FLAG_IS_SUBBYTE_TYPE_PADDED } else { 0 };
    let sharing = match (copies, terms.access) {
        (true, _) => FLAG_IS_COPIED,
        (false, Some(Access::Own)) => 0,
        (false, _) => FLAG_READ_ONLY,
    };
    let managed = T::new(tensor, padding | sharing, delete::<T, K>);
    let lent = Lent {
        managed,
        _sizes_and_strides: sizes_and_strides,
        hold,
        consumer: Consumer::of(device, location, terms),
        _token: token,
    };
    Ok(NonNull::from(Box::leak(Box::new(lent))).cast())
}

/// Makes the consumer's stream wait, or else this thread.
fn wait_for_data(ready: &DefinitionEvent, terms: Terms<'_>) -> bufferry::Result<()> {
    let Some(stream) = terms.stream else { return wait::until(ready, terms.deadline) };
    // `hold_back` would block without a limit while the data's transfer is still being issued.
    if terms.deadline.is_some() {
        ready.wait_recorded(terms.deadline)?;
    }
    ready.hold_back(stream)
}

/// # Safety
/// `managed` is null, or came from [`export`] and is not used again.
unsafe extern "C" fn delete<T, K>(managed: *mut T) {
    let Some(lent) = NonNull::new(managed.cast::<Lent<T, K>>()) else { return };
    // SAFETY: the struct is the first field of a leaked box.
    let lent = unsafe { Box::from_raw(lent.as_ptr()) };
    _ = panic::catch(move || {
        let Lent { hold, consumer, _token, .. } = *lent;
        consumer.release(hold);
    });
}

fn static_array<'a>(view: &'a BufferView<'_>) -> Result<&'a ArrayShape> {
    let shape = view.shape();
    let why = match shape.as_array() {
        Some(array) if array.is_static() => return Ok(array),
        Some(_) => "it has dynamic dimensions",
        None if shape.is_tuple() => "it is a tuple; export each leaf",
        None => "it is not an array",
    };
    Err(Refusal::Unsupported(format!("DLPack cannot express {}, because {why}", shape.brief())))
}

fn locate(device: &Device, memory: MemoryKind) -> Result<DLDevice> {
    let (device_type, device_id) = match memory {
        MemoryKind::Device if is_cuda(device) => (DEVICE_CUDA, device.info().ordinal as i32),
        MemoryKind::PinnedHost if is_cuda(device) => (DEVICE_CUDA_HOST, 0),
        MemoryKind::Device if !device.info().host_addressable => {
            return Err(Refusal::Unsupported(format!(
                "DLPack has no device type for the memory of {device}"
            )));
        }
        _ => (DEVICE_CPU, 0),
    };
    Ok(DLDevice { device_type, device_id })
}

/// The sizes, and then the strides in elements.
fn sizes_and_strides(array: &ArrayShape) -> Vec<i64> {
    let strides = Strides::dense_steps(array.dimensions(), array.layout(), 1);
    let sizes = array.dimensions().iter().map(|&size| size as i64);
    sizes.chain(strides.iter().map(|&stride| stride as i64)).collect()
}

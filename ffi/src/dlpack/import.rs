//! A tensor becomes a buffer.

use std::ptr::NonNull;

use bufferry::backend::Kernels;
use bufferry::{
    Address, ArrayShape, Device, Layout, Leaf, Literal, MAX_RANK, MemoryKind, PrimitiveType,
    Region, Released, Shape, ShapedBuffer, Strides, TransferManager,
};

use super::types::{FP4_PAIR, device_name, element_type};
use super::{
    Access, DEVICE_CPU, DEVICE_CUDA, DEVICE_CUDA_HOST, DEVICE_CUDA_MANAGED, DLDataType, DLDevice,
    FLAG_IS_SUBBYTE_TYPE_PADDED, FLAG_READ_ONLY, Managed, Refusal, Result, Terms, deleters,
    is_cuda, legacy_stream, memory_space, uses_legacy_stream, wrong_memory,
};
use crate::{callbacks, wait};

/// Another library's tensor. Dropping this calls its deleter.
#[derive(Debug)]
pub struct Foreign<T: Managed>(NonNull<T>);

// SAFETY: DLPack lets a consumer call the deleter on any thread.
unsafe impl<T: Managed> Send for Foreign<T> {}

impl<T: Managed> Foreign<T> {
    /// # Safety
    /// The tensor is live, tells the truth about its memory, and is ours to delete. Other uses of that memory are
    /// ordered with those of a buffer that shares it.
    pub unsafe fn new(tensor: NonNull<T>) -> Self {
        Self(tensor)
    }
}

impl<T: Managed> Drop for Foreign<T> {
    fn drop(&mut self) {
        // SAFETY: the tensor is live until its deleter, which only we call.
        unsafe {
            T::deleter(self.0.as_ptr()).map(|delete| callbacks::notify(delete, (self.0.as_ptr(),)))
        };
    }
}

/// A tensor's fields, checked.
struct Description {
    /// Row-major, whatever the strides.
    array: ArrayShape,
    /// In elements.
    strides: Option<Vec<i64>>,
    /// The element whose indices are all 0.
    start: Address,
    location: DLDevice,
    memory: MemoryKind,
    is_packed: bool,
    is_read_only: bool,
}

/// The elements of a tensor in host memory, as a source for an upload.
#[derive(Debug)]
pub struct HostTensor {
    /// Row-major, whatever the strides.
    pub array: ArrayShape,
    /// The element whose indices are all 0.
    pub start: Address,
    /// `None` if it is dense and row-major.
    pub byte_strides: Option<Vec<isize>>,
}

impl HostTensor {
    /// Reads a tensor's fields without taking it. `None` if its elements are packed or in a GPU's memory.
    ///
    /// # Safety
    /// The tensor is live.
    pub unsafe fn of<T: Managed>(tensor: NonNull<T>, device: &Device) -> Result<Option<Self>> {
        // SAFETY: the caller's promise.
        let described = unsafe { Description::of(tensor, device) }?;
        if described.is_packed
            || ![DEVICE_CPU, DEVICE_CUDA_HOST].contains(&described.location.device_type)
        {
            return Ok(None);
        }
        let is_row_major =
            described.dense_order() == Some(Layout::row_major(described.array.rank()));
        let byte_strides = (!is_row_major).then(|| described.byte_strides()).transpose()?;
        Ok(Some(Self { array: described.array, start: described.start, byte_strides }))
    }
}

/// A buffer with the tensor's array. The tensor is deleted once nothing uses it, also if this fails.
pub fn import<T: Managed>(
    manager: &TransferManager,
    tensor: Foreign<T>,
    terms: Terms<'_>,
) -> Result<ShapedBuffer> {
    deleters::run_due();
    // SAFETY: it is live until it is dropped.
    let mut described = unsafe { Description::of(tensor.0, manager.device()) }?;
    let is_implied =
        terms.stream.is_none() && uses_legacy_stream(manager.device(), described.location);
    let implied = is_implied.then(|| legacy_stream(manager.device())).transpose()?;
    let terms = Terms { stream: terms.stream.or(implied.as_ref()), ..terms };
    let target;
    (described.memory, target) = terms.memories(manager.device(), described.memory);
    let Some(order) = described.dense_order() else {
        return import_strided(manager, tensor, &described, target, terms);
    };

    let is_refused_write = described.is_read_only && terms.access == Some(Access::Write);
    let obstacle = wrong_memory(described.memory, target)
        .or_else(|| described.misalignment())
        .or_else(|| is_refused_write.then(|| "it is read-only".into()));
    let copies = terms.copies(obstacle)?;
    let shape = described.shape(order.clone(), described.memory)?;
    let mut shared = share(manager, tensor, &shape, described.start, terms)?;
    if !copies {
        // Without flags, a producer whose arrays never change has no way to say so.
        let may_write = T::HAS_FLAGS && !described.is_read_only;
        if !terms.access.map_or(may_write, |access| access == Access::Write) {
            shared.freeze();
        }
        return Ok(shared);
    }
    let mut copy = manager.allocate(&described.shape(order, target)?)?;
    // The producer is free to change its array once we return.
    wait::finish(manager.copy(&shared).over(manager, &mut copy)?, terms.deadline)?;
    Ok(copy)
}

/// Gathers the elements where they are: with the device's kernel, or else on the CPU.
fn import_strided<T: Managed>(
    manager: &TransferManager,
    tensor: Foreign<T>,
    described: &Description,
    target: MemoryKind,
    terms: Terms<'_>,
) -> Result<ShapedBuffer> {
    let Description { array, start, memory, .. } = described;
    let (given, element) = (described.strides.as_deref().unwrap_or_default(), array.element_type());
    let obstacle = format!(
        "its strides {given:?} over {:?} are not those of a dense array",
        array.dimensions()
    );
    if described.is_packed {
        return Err(Refusal::Unsupported(format!(
            "a packed {element} tensor cannot be read, because {obstacle}"
        )));
    }
    terms.copies(Some(obstacle))?;

    let overflow = || described.overflow();
    let (strides, len) =
        Strides::enclosing(array, described.byte_strides()?).map_err(|_| overflow())?;
    let lowest = Address(start.0.checked_sub(strides.origin() as u64).ok_or_else(overflow)?);

    let rows = Layout::row_major(array.rank());
    let mut copy = manager.allocate(&described.shape(rows, target)?)?;
    let span = ArrayShape::new(PrimitiveType::U8, [len])?;
    let span = span.with_layout(Layout::row_major(1).with_memory_space(memory_space(*memory)))?;
    let span = share(manager, tensor, &span.into(), lowest, terms)?;
    let is_remote = *memory == MemoryKind::Device && !manager.device().info().host_addressable;
    if is_remote && manager.device().kernels() != Kernels::None {
        // The kernel does not know the small types, which take a byte each here.
        let moved = if element.bit_width() < 8 { PrimitiveType::U8 } else { element };
        let moved = Shape::array(moved, array.dimensions())?;
        let from =
            span.region(&Region::strided(strides.origin(), &moved, strides.byte_strides()))?;
        let gather =
            manager.copy(from).over(manager, copy.region_mut(&Region::bitcast(&moved))?)?;
        wait::finish(gather, terms.deadline)?;
        return Ok(copy);
    }
    let fetched;
    let leaf = if is_remote {
        // One copy of the whole span is far quicker than one for each element.
        fetched = manager.from_device(&span)?;
        Leaf::new(fetched.slice::<u8>(&[])?)
    } else {
        wait::until(&span.definition_event(), terms.deadline)?;
        let lowest = NonNull::new(lowest.as_ptr()).ok_or_else(overflow)?;
        // SAFETY: `span` keeps this host memory alive, and the producer's work on the elements is over. The literal
        // is only uploaded, so the gaps may be somebody else's.
        unsafe { Leaf::from_raw(NonNull::slice_from_raw_parts(lowest, len)) }
    };
    let literal = Literal::from_leaves(&array.clone().into(), [leaf.with_strides(strides)])?;
    manager.to_device_into(literal, &mut copy)?;
    Ok(copy)
}

/// A buffer over the tensor's memory, which deletes the tensor when it and its work are over.
fn share<T: Managed>(
    manager: &TransferManager,
    tensor: Foreign<T>,
    shape: &Shape,
    start: Address,
    terms: Terms<'_>,
) -> Result<ShapedBuffer> {
    let ready =
        terms.stream.map(|stream| stream.record().map_err(|error| error.cause)).transpose()?;
    let block = ShapedBuffer::memory_for(shape).map(|(len, kind)| {
        let device = manager.device().clone();
        let release = move |released| match released {
            // The deleter may free memory of the device's context, which must last until then.
            Released::Unused => deleters::add((tensor, device)),
            // A deleter cannot be told to leak.
            Released::MayBeInUse(_) => std::mem::forget(tensor),
        };
        // SAFETY: the tensor vouches for its memory until its deleter, and for the order of its other uses.
        unsafe { manager.device().import_memory(kind, start, len, release) }
    });
    Ok(manager.import(shape, block.transpose()?, ready.as_ref())?)
}

impl Description {
    /// # Safety
    /// The tensor is live.
    unsafe fn of<T: Managed>(tensor: NonNull<T>, device: &Device) -> Result<Self> {
        let malformed = |what: String| Refusal::Malformed(format!("the tensor's {what}"));
        // SAFETY: the caller's promise.
        let (tensor, flags) = unsafe { T::contents(tensor.as_ptr()) }.map_err(|version| {
            Refusal::Unsupported(format!(
                "the tensor is of DLPack {}.{}, and not of 1.x",
                version.major, version.minor
            ))
        })?;
        let (location, is_paired) = (tensor.device, tensor.dtype == FP4_PAIR);
        let dtype = if is_paired { DLDataType { lanes: 1, ..FP4_PAIR } } else { tensor.dtype };
        let (memory, element) = (locate(location, device)?, element_type(dtype)?);
        let is_packed = element.bit_width() < 8 && flags & FLAG_IS_SUBBYTE_TYPE_PADDED == 0;
        if is_paired && !is_packed {
            return Err(Refusal::Unsupported(format!("pairs of {element} cannot be padded")));
        }
        if is_packed && !element.is_packable() {
            return Err(Refusal::Unsupported(format!(
                "{element} elements can be padded to a byte, but not packed"
            )));
        }

        let rank = usize::try_from(tensor.ndim).ok().filter(|&rank| rank <= MAX_RANK);
        let rank = rank.ok_or_else(|| {
            malformed(format!("ndim is {}, and not from 0 to {MAX_RANK}", tensor.ndim))
        })?;
        let list = |start: *mut i64| {
            // SAFETY: a list that is not null has `ndim` entries.
            let entry = |axis| unsafe { start.add(axis).read_unaligned() };
            (rank == 0 || !start.is_null()).then(|| (0..rank).map(entry).collect::<Vec<_>>())
        };
        let sizes = list(tensor.shape).ok_or_else(|| malformed("shape is null".into()))?;
        let dimensions =
            sizes.iter().map(|&size| usize::try_from(size).ok()).collect::<Option<Vec<_>>>();
        let mut dimensions =
            dimensions.ok_or_else(|| malformed(format!("shape {sizes:?} has a negative size")))?;
        let mut strides = list(tensor.strides);
        if is_paired {
            split_pairs(&mut dimensions, &mut strides);
        }
        let array = ArrayShape::new(element, dimensions)?;

        if tensor.data.is_null() && array.element_count() > 0 {
            return Err(malformed("data is null".into()));
        }
        let start = Address::of_host(tensor.data.cast()).0.checked_add(tensor.byte_offset);
        let start = start
            .ok_or_else(|| malformed(format!("byte_offset {} overflows", tensor.byte_offset)))?;
        let is_read_only = flags & FLAG_READ_ONLY != 0;
        Ok(Self {
            array,
            strides,
            start: Address(start),
            location,
            memory,
            is_packed,
            is_read_only,
        })
    }

    fn byte_strides(&self) -> Result<Vec<isize>> {
        let width = self.array.element_type().byte_width() as isize;
        let strides = self.strides.iter().flatten().zip(self.array.dimensions());
        let in_bytes = strides.map(|(&stride, &size)| match size {
            1 => Some(0),
            _ => isize::try_from(stride).ok()?.checked_mul(width),
        });
        in_bytes.collect::<Option<_>>().ok_or_else(|| self.overflow())
    }

    fn overflow(&self) -> Refusal {
        let given = self.strides.as_deref().unwrap_or_default();
        Refusal::Malformed(format!("the tensor's strides {given:?} lead outside memory"))
    }

    /// The dimension order in which the strides leave no gap, if there is one. Row-major wins a tie.
    fn dense_order(&self) -> Option<Layout> {
        let (sizes, rows) = (self.array.dimensions(), Layout::row_major(self.array.rank()));
        let Some(strides) = self.strides.as_ref().filter(|_| self.array.element_count() > 0) else {
            return Some(rows);
        };
        let is_dense = |order: &Layout| {
            let dense = Strides::dense_steps(sizes, order, 1);
            (0..sizes.len()).all(|axis| sizes[axis] == 1 || strides[axis] == dense[axis] as i64)
        };
        let mut sorted = rows.minor_to_major().to_vec();
        sorted.sort_by_key(|&axis| strides[axis]);
        [rows, Layout::new(sorted)].into_iter().find(is_dense)
    }

    /// Kernels assume that each number is aligned.
    fn misalignment(&self) -> Option<String> {
        let element = self.array.element_type();
        let parts = if matches!(element, PrimitiveType::C64 | PrimitiveType::C128) { 2 } else { 1 };
        let is_aligned = self.start.0.is_multiple_of((element.byte_width() / parts) as u64);
        (!is_aligned && self.array.element_count() > 0)
            .then(|| format!("its address {:#x} is not aligned for {element}", self.start.0))
    }

    fn shape(&self, order: Layout, memory: MemoryKind) -> Result<Shape> {
        let bits = if self.is_packed { self.array.element_type().bit_width() } else { 0 };
        let layout = order.with_element_size_in_bits(bits).with_memory_space(memory_space(memory));
        Ok(self.array.with_layout(layout)?.into())
    }
}

/// Counts in single values what was counted in pairs. A pair lies along the last dimension whose stride is 1.
fn split_pairs(sizes: &mut Vec<usize>, strides: &mut Option<Vec<i64>>) {
    let Some(mut axis) = sizes.len().checked_sub(1) else {
        (*sizes, *strides) = (vec![2], None);
        return;
    };
    if let Some(strides) = strides {
        axis = strides.iter().rposition(|&stride| stride == 1).unwrap_or(axis);
        let own = if sizes[axis] == 1 { 1 } else { strides[axis] };
        strides.iter_mut().for_each(|stride| *stride = stride.saturating_mul(2));
        strides[axis] = own;
    }
    sizes[axis] = sizes[axis].saturating_mul(2);
}

/// What `device` calls the memory of a tensor.
fn locate(DLDevice { device_type, device_id }: DLDevice, device: &Device) -> Result<MemoryKind> {
    let info = device.info();
    match device_type {
        DEVICE_CPU | DEVICE_CUDA_HOST if info.host_addressable => Ok(MemoryKind::Device),
        DEVICE_CUDA_HOST if is_cuda(device) => Ok(MemoryKind::PinnedHost),
        DEVICE_CPU | DEVICE_CUDA_HOST => Ok(MemoryKind::UnpinnedHost),
        DEVICE_CUDA if is_cuda(device) && usize::try_from(device_id) == Ok(info.ordinal) => {
            Ok(MemoryKind::Device)
        }
        // DLPack gives all managed memory the number 0, though some producers name the GPU whose streams use it.
        DEVICE_CUDA_MANAGED if is_cuda(device) && [0, info.ordinal as i32].contains(&device_id) => {
            Ok(MemoryKind::Device)
        }
        _ => Err(Refusal::Unsupported(format!(
            "{device} cannot use a tensor on device {device_id} of {} ({device_type})",
            device_name(device_type)
        ))),
    }
}

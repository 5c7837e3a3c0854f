//! The layouts extension, through which JAX learns a buffer's layout as XLA's text.

use bufferry::Shape;

use super::shape;
use super::sys::args;
use crate::xla_abi::{Ref, Result};

/// A `PJRT_Layouts_MemoryLayout`, and a `PJRT_Layouts_SerializedLayout`.
#[derive(Clone, Debug)]
pub struct LayoutText(String);

impl LayoutText {
    /// PJRT tells the memory apart from the layout, so that a buffer in any memory can have the default one.
    fn of(shape: &Shape) -> Ref<Self> {
        let layout = shape.as_array().map(|array| array.layout().clone().with_memory_space(0));
        Ref::new(Self(layout.map_or_else(|| "{}".into(), |layout| layout.to_string())))
    }
}

unsafe extern "C" fn free(layout: Ref<LayoutText>) {
    // SAFETY: the caller gives the layout up.
    unsafe { layout.destroy() };
}

pub(super) fn destroy(args: &mut args::Layouts_MemoryLayout_Destroy) -> Result<()> {
    // SAFETY: the caller gives the layout up.
    unsafe { free(args.layout) };
    Ok(())
}

pub(super) fn serialize(args: &mut args::Layouts_MemoryLayout_Serialize) -> Result<()> {
    args.serialized_layout = Ref::new(args.layout.get()?.clone());
    args.serialized_bytes = args.serialized_layout.get()?.0.as_str().into();
    args.serialized_layout_deleter = Some(free);
    Ok(())
}

pub(super) fn default(args: &mut args::Layouts_PJRT_Client_GetDefaultLayout) -> Result<()> {
    args.layout =
        LayoutText::of(&shape::row_major(args.element_type, &args.dims)?.to_device_shape());
    Ok(())
}

pub(super) fn of_buffer(args: &mut args::Layouts_PJRT_Buffer_MemoryLayout) -> Result<()> {
    args.layout = LayoutText::of(&args.buffer.get()?.shape);
    Ok(())
}

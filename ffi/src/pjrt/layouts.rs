//! The layouts extension, through which JAX learns a buffer's layout as XLA's text.

use bufferry::Shape;

use super::call::Call;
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

pub(super) fn destroy(args: &mut Call<args::Layouts_MemoryLayout_Destroy>) -> Result<()> {
    // SAFETY: the caller gives the layout up.
    unsafe { free(args.layout) };
    Ok(())
}

pub(super) fn serialize(args: &mut Call<args::Layouts_MemoryLayout_Serialize>) -> Result<()> {
    let copy = args.layout().get()?.clone();
    // The text stays where it is when its owner moves.
    args.out.serialized_bytes = copy.0.as_str().into();
    args.out.serialized_layout = Ref::new(copy);
    args.out.serialized_layout_deleter = Some(free);
    Ok(())
}

pub(super) fn default(args: &mut Call<args::Layouts_PJRT_Client_GetDefaultLayout>) -> Result<()> {
    args.out.layout =
        LayoutText::of(&shape::row_major(args.element_type, args.dims())?.to_device_shape());
    Ok(())
}

pub(super) fn of_buffer(args: &mut Call<args::Layouts_PJRT_Buffer_MemoryLayout>) -> Result<()> {
    args.out.layout = LayoutText::of(&args.buffer().get()?.shape);
    Ok(())
}

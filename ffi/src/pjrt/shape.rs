//! Shapes and layouts, from and to PJRT's way of giving them.

use bufferry::{ArrayShape, Layout, Shape, Tile, TileDimension};

use super::memory::Kind;
use super::sys::{
    Buffer_MemoryLayout, Buffer_MemoryLayout_Tiled, Buffer_MemoryLayout_Type, Buffer_Type,
    TiledOrStrides,
};
use crate::xla_abi::{Code, Declared, Given, List, Ref, Result, Status, array_of, unsigned};

/// XLA's number for the `*` of a tile.
const COMBINE: i64 = i64::MIN;

/// A row-major array, or a token. XLA leaves a token's dimensions uninitialised.
pub(super) fn row_major(element_type: Buffer_Type, dimensions: Given<List<i64>>) -> Result<Shape> {
    match element_type.element_type() {
        Some(element_type) => Ok(array_of(element_type, dimensions.get()?)?.into()),
        None if element_type == Buffer_Type::TOKEN => Ok(Shape::token()),
        None => Err(Status::invalid(format!("{} is not a buffer type", element_type.0))),
    }
}

/// The shape of a buffer in that kind of memory. PJRT's layouts cannot speak of packing, so it is always the default.
pub(super) fn on_device(
    shape: &Shape,
    layout: Given<Ref<Buffer_MemoryLayout>>,
    kind: &Kind,
) -> Result<Shape> {
    let default = shape.to_device_shape();
    let Some(packing) = default.as_array().map(|array| array.layout().element_size_in_bits())
    else {
        return Ok(default);
    };
    match layout.optional().map(Arrangement::of).transpose()? {
        None => in_memory(&default, kind),
        Some(Arrangement::Tiled(layout)) => edit_layout(&default, |_| {
            layout.with_element_size_in_bits(packing.unwrap_or(0)).with_memory_space(kind.space)
        }),
        Some(Arrangement::Strided(_)) => Err(Status::new(
            Code::UNIMPLEMENTED,
            "a device layout must be a dimension order with optional tiles, and not strides",
        )),
    }
}

/// The same shape in another kind of memory.
pub(super) fn in_memory(shape: &Shape, kind: &Kind) -> Result<Shape> {
    match shape.as_array() {
        Some(array) if array.layout().memory_space() != kind.space => {
            edit_layout(shape, |layout| layout.clone().with_memory_space(kind.space))
        }
        _ => Ok(shape.clone()),
    }
}

pub(super) fn edit_layout(shape: &Shape, edit: impl FnOnce(&Layout) -> Layout) -> Result<Shape> {
    match shape.as_array() {
        Some(array) => Ok(array.with_layout(edit(array.layout()))?.into()),
        None => Ok(shape.clone()),
    }
}

pub(super) fn device_bytes(shape: &Shape) -> usize {
    shape.as_array().map_or(0, ArrayShape::device_byte_size)
}

/// What a `PJRT_Buffer_MemoryLayout` says.
pub(super) enum Arrangement<'a> {
    Tiled(Layout),
    Strided(&'a [i64]),
}

impl<'a> Arrangement<'a> {
    pub fn of(layout: Given<'a, Buffer_MemoryLayout>) -> Result<Self> {
        let form = &layout.into_ref().form;
        match layout.kind {
            Buffer_MemoryLayout_Type::Tiled => {
                // SAFETY: that kind has this field, which the caller has set.
                tiled(unsafe { Given::new(&form.tiled) }).map(Self::Tiled)
            }
            Buffer_MemoryLayout_Type::Strides => {
                // SAFETY: that kind has this field, which the caller has set.
                unsafe { Given::new(&form.strides) }.byte_strides().get().map(Self::Strided)
            }
            other => Err(Status::invalid(format!("{} is not a type of layout", other.0))),
        }
    }
}

fn tiled(layout: Given<Buffer_MemoryLayout_Tiled>) -> Result<Layout> {
    let order = layout.minor_to_major().get()?.iter().map(|&axis| unsigned("an axis", axis));
    let order = Layout::new(order.collect::<Result<Vec<_>>>()?);
    let ranks = layout.tile_dim_sizes().get()?;
    if ranks.is_empty() {
        return Ok(order);
    }
    let len = ranks.iter().fold(0, |sum: usize, &rank| sum.saturating_add(rank));
    // SAFETY: there are as many entries as all the tiles have.
    let entries = unsafe { layout.tile_dims().list(len) }?;
    let mut entries = entries.iter().map(|&entry| match entry {
        COMBINE => Ok(TileDimension::Combine),
        size => unsigned("a tile's size", size).map(TileDimension::Size),
    });
    let tile = |&rank| entries.by_ref().take(rank).collect::<Result<Vec<_>>>().map(Tile::new);
    Ok(order.with_tiles(ranks.iter().map(tile).collect::<Result<Vec<_>>>()?))
}

/// The lists that a `PJRT_Buffer_MemoryLayout` points into.
#[derive(Debug, Default)]
pub(super) struct LayoutLists {
    order: Vec<i64>,
    tile_entries: Vec<i64>,
    tile_ranks: Vec<usize>,
}

impl LayoutLists {
    pub fn new(array: &ArrayShape) -> Self {
        let (order, tiles) = (array.layout().minor_to_major(), array.layout().tiles());
        let entry = |entry: &TileDimension| match *entry {
            TileDimension::Size(size) => size as i64,
            TileDimension::Combine => COMBINE,
        };
        Self {
            order: order.iter().map(|&axis| axis as i64).collect(),
            tile_entries: tiles.iter().flat_map(Tile::dimensions).map(entry).collect(),
            tile_ranks: tiles.iter().map(|tile| tile.dimensions().len()).collect(),
        }
    }

    pub fn lend(&self) -> Buffer_MemoryLayout {
        let tiled = Buffer_MemoryLayout_Tiled {
            struct_size: Buffer_MemoryLayout_Tiled::SIZE,
            extension_start: Ref::NULL,
            minor_to_major: List::of(&self.order),
            tile_dims: Ref::to(self.tile_entries.as_ptr()),
            tile_dim_sizes: List::of(&self.tile_ranks),
        };
        Buffer_MemoryLayout {
            struct_size: Buffer_MemoryLayout::SIZE,
            extension_start: Ref::NULL,
            form: TiledOrStrides { tiled },
            kind: Buffer_MemoryLayout_Type::Tiled,
        }
    }
}

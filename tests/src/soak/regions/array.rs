//! Random arrays, and where their elements lie, worked out without the library.

use bufferry::{ArrayShape, Layout, PrimitiveType, Tile, TileDimension};
use fastrand::Rng;

use PrimitiveType::{BF16, F8E4M3FN, F8E5M2, F16, F32, U4, U8, U64};

pub const FLOATS: [PrimitiveType; 5] = [F32, F16, BF16, F8E4M3FN, F8E5M2];

pub fn draw_type(random: &mut Rng) -> PrimitiveType {
    [U4, U8, U8, U64, F32, F32, BF16, F16][random.usize(..8)]
}

/// The same type, or at times one that it can be cast to.
pub fn draw_kin(element: PrimitiveType, random: &mut Rng) -> PrimitiveType {
    let casts = FLOATS.contains(&element) && random.bool();
    if casts { FLOATS[random.usize(..FLOATS.len())] } else { element }
}

/// An array in any dimension order.
pub fn draw_dense(element: PrimitiveType, sizes: &[usize], random: &mut Rng) -> ArrayShape {
    let mut order = Vec::from_iter((0..sizes.len()).rev());
    if random.bool() {
        random.shuffle(&mut order);
    }
    array(element, sizes, Layout::new(order))
}

/// An array as a device may hold it. Sub-byte elements are packed, and all their sizes are even.
pub fn draw_for_device(element: PrimitiveType, sizes: &[usize], random: &mut Rng) -> ArrayShape {
    let order = draw_dense(element, sizes, random).layout().clone();
    if element == U4 {
        let sizes = Vec::from_iter(sizes.iter().map(|size| size.next_multiple_of(2)));
        return array(element, &sizes, order.with_element_size_in_bits(4));
    }
    let tiles: &[&[usize]] = match random.u8(..8) {
        0 => &[&[3]],
        1 if sizes.len() > 1 => &[&[2, 4]],
        2 if sizes.len() > 1 => &[&[4, 8], &[2, 1]],
        _ => &[],
    };
    array(element, sizes, order.with_tiles(tiles.iter().map(|it| Tile::new(it.iter().copied()))))
}

pub fn array(element: PrimitiveType, sizes: &[usize], layout: Layout) -> ArrayShape {
    ArrayShape::new(element, sizes).and_then(|array| array.with_layout(layout)).unwrap()
}

pub fn row(element: PrimitiveType, len: usize) -> ArrayShape {
    array(element, &[len], Layout::row_major(1))
}

pub fn is_packed(array: &ArrayShape) -> bool {
    array.device_element_bits() < 8
}

pub fn is_tiled(array: &ArrayShape) -> bool {
    !array.layout().tiles().is_empty()
}

fn sizes_of(tile: &Tile) -> Vec<usize> {
    let size = |dimension: &TileDimension| match *dimension {
        TileDimension::Size(size) => size,
        _ => unreachable!("no drawn tile folds axes"),
    };
    tile.dimensions().iter().map(size).collect()
}

/// The size of the outermost tile along an axis, if it covers that.
pub fn tile_along(array: &ArrayShape, axis: usize) -> Option<usize> {
    let sizes = sizes_of(array.layout().tiles().first()?);
    let mut covered = array.layout().minor_to_major().iter().zip(sizes.into_iter().rev());
    covered.find(|(covered, _)| **covered == axis).map(|(_, size)| size)
}

/// The bit at which the element lies whose index is 0 on all other axes.
fn bit_of(array: &ArrayShape, axis: usize, index: usize) -> usize {
    let major_first = array.layout().minor_to_major().iter().rev();
    let digit = |&of: &usize| (if of == axis { index } else { 0 }, array.dimensions()[of]);
    let mut digits = Vec::from_iter(major_first.map(digit));
    for tile in array.layout().tiles().iter().map(sizes_of) {
        let covered = digits.split_off(digits.len() - tile.len());
        let covered = covered.iter().zip(&tile);
        digits.extend(covered.clone().map(|((index, len), t)| (index / t, len.div_ceil(*t))));
        digits.extend(covered.map(|((index, _), t)| (index % t, *t)));
    }
    let slot = digits.iter().fold(0, |slot, (index, len)| slot * len + index);
    slot * array.device_element_bits() as usize
}

/// The bit of each element that has these indices, in row-major order.
pub fn bits_of(array: &ArrayShape, indices: &[Vec<usize>]) -> Vec<isize> {
    sums(indices.iter().enumerate().map(|(axis, indices)| {
        let tile = tile_along(array, axis).unwrap_or(1);
        let bits = Vec::from_iter((0..=tile).map(|index| bit_of(array, axis, index)));
        indices.iter().map(|i| (i / tile * bits[tile] + bits[i % tile]) as isize).collect()
    }))
}

/// Each way to add up one term of every axis, in row-major order.
pub fn sums(axes: impl Iterator<Item = Vec<isize>>) -> Vec<isize> {
    axes.fold(vec![0], |outer, terms| {
        let mut sums = Vec::with_capacity(outer.len() * terms.len());
        outer.iter().for_each(|outer| sums.extend(terms.iter().map(|term| outer + term)));
        sums
    })
}

pub fn all_indices(sizes: &[usize]) -> Vec<Vec<usize>> {
    sizes.iter().map(|&size| (0..size).collect()).collect()
}

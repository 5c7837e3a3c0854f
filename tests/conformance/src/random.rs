//! Seeded shapes, layouts and strides.

use bufferry::{ArrayShape, Layout, PrimitiveType, Strides, Tile, TileDimension};
use fastrand::Rng;

fn pick<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

fn order(random: &mut Rng, rank: usize) -> Layout {
    let mut order: Vec<_> = (0..rank).rev().collect();
    if random.u8(..4) > 0 {
        random.shuffle(&mut order);
    }
    Layout::new(order)
}

pub fn bytes(random: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

/// Seeded bytes for elements of this type. Those above a sub-byte element's bits are zero.
pub fn elements(random: &mut Rng, element_type: PrimitiveType, len: usize) -> Vec<u8> {
    let (mut bytes, bits) = (bytes(random, len), element_type.bit_width());
    if bits < 8 {
        bytes.iter_mut().for_each(|byte| *byte &= (1 << bits) - 1);
    }
    bytes
}

/// An array of any type with at most `elements`, in any dimension order.
pub fn host_shape(random: &mut Rng, elements: usize) -> ArrayShape {
    use PrimitiveType::{C128, F32, F64, S2, S4, U1, U8, U16};
    let types = pick(random, &[PrimitiveType::ALL, &[U1, S2, S4], &[U8, U16, F32, F64, C128]]);
    let (rank, mut room) = (pick(random, &[0, 1, 2, 2, 2, 3, 3, 4, 6]), elements);
    let size = |left: u32| {
        let fair = (room as f64).powf(1.0 / f64::from(left)) as usize;
        let size = random.usize(fair.div_ceil(2)..=2 * fair).min(room);
        room /= size;
        if random.u8(..100) == 0 { 0 } else { size }
    };
    let dimensions: Vec<_> = (1..=rank).rev().map(size).collect();
    let array = ArrayShape::new(pick(random, types), dimensions).unwrap();
    array.with_layout(order(random, array.rank())).unwrap()
}

/// The same array with up to three levels of any small tiles.
pub fn tiled_shape(random: &mut Rng, host: &ArrayShape) -> ArrayShape {
    let tile = |random: &mut Rng| {
        Tile::new((0..random.usize(1..5)).rev().map(|left| match random.u8(..4) {
            0 if left > 0 => TileDimension::Combine,
            _ => TileDimension::Size(pick(random, &[1, 2, 2, 3, 4, 5, 8, 16])),
        }))
    };
    loop {
        let tiles = (0..random.u8(..4)).map(|_| tile(random)).collect();
        let shape = device_shape(random, host, tiles);
        if shape.padded_element_count() <= 10_000 {
            return shape;
        }
    }
}

/// The same array, untiled or with tiles like those that compilers choose.
pub fn practical_shape(random: &mut Rng, host: &ArrayShape) -> ArrayShape {
    let tiles: &[[usize; 2]] = match random.u8(..8) {
        0 => &[[8, 128]],
        1 => &[[8, 32], [2, 1]],
        2 => &[[8, 64], [4, 1]],
        _ => &[],
    };
    device_shape(random, host, tiles.iter().copied().map(Tile::new).collect())
}

fn device_shape(random: &mut Rng, host: &ArrayShape, tiles: Vec<Tile>) -> ArrayShape {
    let mut layout = order(random, host.rank()).with_tiles(tiles);
    if host.element_type().is_packable() && random.u8(..5) > 0 {
        layout = layout.with_element_size_in_bits(host.element_type().bit_width());
    }
    if random.u8(..5) == 0 {
        layout = layout.with_tail_padding_alignment(random.usize(1..70));
    }
    host.with_layout(layout).unwrap()
}

/// Strides with gaps and reversals. Now and then they are zero, or overlap.
pub fn strides(random: &mut Rng, host: &ArrayShape) -> Strides {
    let width = host.element_type().byte_width();
    let (mut strides, mut origin, mut span) = (vec![0; host.rank()], random.usize(..3), width);
    for &dimension in host.layout().minor_to_major() {
        let overlapping = [0, width, random.usize(..=span)];
        let stride = match random.u8(..8) {
            0 => pick(random, &overlapping),
            1 | 2 => span + pick(random, &[1, width, span]),
            _ => span,
        };
        let reach = stride * host.dimensions()[dimension].saturating_sub(1);
        let is_reversed = random.u8(..4) == 0;
        strides[dimension] = if is_reversed { -(stride as isize) } else { stride as isize };
        origin += if is_reversed { reach } else { 0 };
        span += reach;
    }
    Strides::new(origin, strides)
}

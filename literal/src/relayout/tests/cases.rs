//! Seeded shapes, layouts and strides.

use bufferry_shape::{ArrayShape, Layout, Pick, PrimitiveType, Tile, TileDimension};

use crate::Strides;

/// SplitMix64, so that a seed means the same case for good.
pub struct Random {
    pub seed: u64,
    state: u64,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed, state: seed }
    }

    fn next(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (self.state ^ self.state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ z >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub fn one_in(&mut self, n: usize) -> bool {
        self.below(n) == 0
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for i in 1..items.len() {
            items.swap(i, self.below(i + 1));
        }
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        for chunk in bytes.chunks_mut(8) {
            chunk.copy_from_slice(&self.next().to_le_bytes()[..chunk.len()]);
        }
        bytes
    }

    fn order(&mut self, rank: usize) -> Layout {
        let mut order: Vec<usize> = (0..rank).rev().collect();
        if !self.one_in(4) {
            self.shuffle(&mut order);
        }
        Layout::new(order)
    }
}

/// An array of at most `elements`, in any dimension order.
pub fn host_shape(random: &mut Random, elements: usize) -> ArrayShape {
    use PrimitiveType::{C128, F32, F64, U8, U16};
    let element_type = match random.below(4) {
        0 => random.pick(PrimitiveType::ALL),
        1 => random.pick(&[PrimitiveType::U1, PrimitiveType::S2, PrimitiveType::S4]),
        _ => random.pick(&[U8, U16, F32, F64, C128]),
    };
    let rank = random.pick(&[0, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 6]);
    let (mut dimensions, mut room) = (Vec::new(), elements);
    for left in (1..=rank).rev() {
        let fair = (room as f64).powf(1.0 / f64::from(left)) as usize;
        let size = match random.below(4) {
            0 => 1 + random.below(4),
            1 => fair.next_power_of_two(),
            _ => fair / 2 + 1 + random.below(fair),
        };
        dimensions.push(if random.one_in(100) { 0 } else { size.min(room) });
        room /= size.min(room);
    }
    random.shuffle(&mut dimensions);
    let layout = random.order(dimensions.len());
    ArrayShape::new(element_type, dimensions).unwrap().with_layout(layout).unwrap()
}

/// The same array, of any type that can be cast.
pub fn castable(random: &mut Random, array: &ArrayShape) -> ArrayShape {
    use PrimitiveType::{BF16, F8E4M3FN, F8E5M2, F16, F32};
    let element_type = random.pick(&[F32, F16, BF16, F8E4M3FN, F8E5M2]);
    let cast = ArrayShape::new(element_type, array.dimensions()).unwrap();
    cast.with_layout(array.layout().clone()).unwrap()
}

/// The same array, with some dimensions cut short.
pub fn smaller(random: &mut Random, array: &ArrayShape) -> ArrayShape {
    let cut = |&size: &usize| if random.one_in(2) { size } else { size - random.below(size + 1) };
    let sizes = Vec::from_iter(array.dimensions().iter().map(cut));
    let smaller = ArrayShape::new(array.element_type(), sizes).unwrap();
    smaller.with_layout(array.layout().clone()).unwrap()
}

/// The strides of `host` as lists take it from a larger array. Now and then an index is repeated.
pub fn listed_strides(random: &mut Random, host: &ArrayShape) -> Strides {
    let (mut sizes, mut picks) = (Vec::new(), Vec::new());
    let surely = random.below(host.rank().max(1));
    for (dimension, &size) in host.dimensions().iter().enumerate() {
        let is_listed = size > 0 && (dimension == surely || random.one_in(4));
        let mut list = Vec::from_iter(0..size + if is_listed { random.below(size) } else { 0 });
        sizes.push(list.len());
        random.shuffle(&mut list);
        if is_listed && random.one_in(10) {
            list[0] = list[size - 1];
        }
        picks.push(if is_listed { Pick::List(list[..size].into()) } else { Pick::all(size) });
    }
    let whole = ArrayShape::new(host.element_type(), sizes).unwrap();
    let whole = whole.with_layout(host.layout().clone()).unwrap();
    let all = if random.one_in(3) { strides(random, &whole) } else { Strides::dense(&whole) };
    all.pick(&picks)
}

/// The same array with up to three levels of any tiles.
pub fn tiled_shape(random: &mut Random, host: &ArrayShape) -> ArrayShape {
    loop {
        let mut tiles = Vec::new();
        for _ in 0..random.below(4) {
            let entry = |left| match left > 0 && random.one_in(4) {
                true => TileDimension::Combine,
                false => TileDimension::Size(random.pick(&[1, 2, 2, 3, 4, 4, 5, 8, 16])),
            };
            let entries: Vec<_> = (0..5).rev().map(entry).collect();
            tiles.push(Tile::new(entries[random.pick(&[0, 1, 2, 3, 3, 3, 4])..].iter().copied()));
        }
        let shape = device_shape(random, host, tiles);
        if shape.padded_element_count() <= 10_000 {
            return shape;
        }
    }
}

/// The same array, untiled or with tiles like those that compilers choose.
pub fn practical_shape(random: &mut Random, host: &ArrayShape) -> ArrayShape {
    let tiles: &[[usize; 2]] = match random.below(8) {
        0 => &[[8, 128]],
        1 => &[[8, 32], [2, 1]],
        2 => &[[8, 64], [4, 1]],
        _ => &[],
    };
    device_shape(random, host, tiles.iter().copied().map(Tile::new).collect())
}

fn device_shape(random: &mut Random, host: &ArrayShape, tiles: Vec<Tile>) -> ArrayShape {
    let mut layout = random.order(host.rank()).with_tiles(tiles);
    if host.element_type().is_packable() && !random.one_in(5) {
        layout = layout.with_element_size_in_bits(host.element_type().bit_width());
    }
    if random.one_in(5) {
        layout = layout.with_tail_padding_alignment(1 + random.below(70));
    }
    host.with_layout(layout).unwrap()
}

/// Strides with gaps and reversals, or else arbitrary ones, which may be zero or overlap.
pub fn strides(random: &mut Random, host: &ArrayShape) -> Strides {
    let width = host.element_type().byte_width();
    let (mut strides, mut origin, mut span) = (vec![0; host.rank()], random.below(3), width);
    let arbitrary = random.one_in(3);
    for &d in host.layout().minor_to_major() {
        let stride = match random.below(6) {
            0 if arbitrary => 0,
            1 if arbitrary => width,
            2 if arbitrary => random.below(2 * span + 1),
            3 => span + random.pick(&[1, width, span]),
            _ => span,
        };
        let reach = stride * host.dimensions()[d].saturating_sub(1);
        span += reach;
        strides[d] = stride as isize;
        if random.one_in(4) {
            strides[d] = -strides[d];
            origin += reach;
        }
    }
    Strides::new(origin, strides)
}

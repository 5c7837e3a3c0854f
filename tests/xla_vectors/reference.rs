//! Plain statements of what is right, for the cases in which XLA is no guide.

use bufferry_shape::{ArrayShape, Tile, TileDimension};

/// The element slots that `array` takes under these tiles, before tail padding.
pub fn tiled_slots(array: &ArrayShape, tiles: &[Tile]) -> u128 {
    if array.element_count() == 0 {
        return 0;
    }
    // Extents are minor first here, so each tile is read backwards.
    let order = array.layout().minor_to_major().iter();
    let mut extents: Vec<_> = order.map(|&d| array.dimensions()[d] as u128).collect();
    for tile in tiles {
        let (mut uncovered, mut covered, mut inner) = (extents.into_iter(), Vec::new(), Vec::new());
        for entry in tile.dimensions().iter().rev() {
            let extent = uncovered.next().unwrap_or(1);
            match *entry {
                TileDimension::Size(size) => {
                    covered.push(extent);
                    inner.push(size as u128);
                }
                TileDimension::Combine => *covered.last_mut().unwrap() *= extent,
            }
        }
        let outer = covered.iter().zip(&inner).map(|(extent, &size)| extent.div_ceil(size));
        extents = inner.iter().copied().chain(outer).chain(uncovered).collect();
    }
    extents.iter().product()
}

/// The bytes of this many elements of `array` on a device.
pub fn bytes_of(array: &ArrayShape, elements: u128) -> usize {
    (elements * u128::from(array.device_element_bits())).div_ceil(8).try_into().unwrap()
}

/// Checks the payload's size against XLA's `ArraySize`, which undercounts in three cases.
pub fn check_payload_size(array: &ArrayShape, xla_array_size: usize) {
    let (tiles, alignment) = (array.layout().tiles(), array.layout().tail_padding_alignment());
    let slots = tiled_slots(array, tiles);
    let right = bytes_of(array, slots.next_multiple_of(alignment as u128));
    assert_eq!(array.payload_byte_size(), right, "{array}");

    let combines = tiles.iter().any(|tile| tile.dimensions().contains(&TileDimension::Combine));
    let tail_without_tiles = tiles.is_empty() && alignment > 1;
    let later_tile_pads = tiles.len() > 1 && slots > tiled_slots(array, &tiles[..1]);
    if combines || tail_without_tiles || later_tile_pads {
        assert!(right >= xla_array_size, "{array}");
    } else {
        assert_eq!(right, xla_array_size, "{array}");
    }
}

/// The payload that has each of the host's elements in its slot, and zeros elsewhere.
pub fn payload(device: &ArrayShape, host: &[u8], slots: impl Iterator<Item = usize>) -> Vec<u8> {
    let (width, bits) = (device.element_type().byte_width(), device.device_element_bits() as usize);
    let mut payload = vec![0; device.payload_byte_size()];
    for (element, slot) in host.chunks(width).zip(slots) {
        if bits < 8 {
            payload[slot * bits / 8] |= element[0] << (slot * bits % 8);
        } else {
            payload[slot * width..][..width].copy_from_slice(element);
        }
    }
    payload
}

/// Every index within `sizes`, in row-major order.
pub fn indices(sizes: &[usize]) -> Vec<Vec<usize>> {
    sizes.iter().fold(vec![Vec::new()], |prefixes, &size| {
        let extended = |prefix: Vec<usize>| (0..size).map(move |i| [&prefix[..], &[i]].concat());
        prefixes.into_iter().flat_map(extended).collect()
    })
}

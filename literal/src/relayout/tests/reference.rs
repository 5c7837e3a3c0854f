//! The definition of a layout, applied to one index at a time. It shares no code with the engine
//! but the cast of one element, which `casts` holds to ml_dtypes.

use bufferry_shape::{ArrayShape, PrimitiveType, TileDimension};

use crate::Strides;
use crate::float::Format;

/// Where one element lies on each side.
pub struct Place {
    pub index: Vec<usize>,
    pub host: usize,
    pub slot: usize,
}

pub fn places(array: &ArrayShape, strides: &Strides, device: &ArrayShape) -> Vec<Place> {
    let place = |mut number: usize| {
        let (mut index, mut host) = (Vec::new(), strides.origin() as isize);
        for (d, (size, stride)) in array.dimensions().iter().zip(strides.byte_strides()).enumerate()
        {
            index.push(number % size);
            host += strides.indices(d).map_or(index[d], |list| list[index[d]]) as isize * stride;
            number /= size;
        }
        Place { host: host as usize, slot: slot(device, &index), index }
    };
    (0..array.element_count()).map(place).collect()
}

fn slot(device: &ArrayShape, index: &[usize]) -> usize {
    let major_first = device.layout().minor_to_major().iter().rev();
    let mut digits: Vec<_> = major_first.map(|&d| (index[d], device.dimensions()[d])).collect();
    for tile in device.layout().tiles() {
        while digits.len() < tile.dimensions().len() {
            digits.insert(0, (0, 1));
        }
        let covered = digits.split_off(digits.len() - tile.dimensions().len());
        let (mut inner, mut value, mut extent) = (Vec::new(), 0, 1);
        for ((digit, base), entry) in covered.into_iter().zip(tile.dimensions()) {
            (value, extent) = (value * base + digit, extent * base);
            if let TileDimension::Size(size) = *entry {
                digits.push((value / size, extent.div_ceil(size)));
                inner.push((value % size, size));
                (value, extent) = (0, 1);
            }
        }
        digits.extend(inner);
    }
    digits.into_iter().fold(0, |slot, (digit, base)| slot * base + digit)
}

/// Moves the element at the start of `src` to the start of `dst`.
fn convert(from: PrimitiveType, src: &[u8], to: PrimitiveType, dst: &mut [u8]) {
    let (src, dst) = (&src[..from.byte_width()], &mut dst[..to.byte_width()]);
    if from == to {
        return dst.copy_from_slice(src);
    }
    let bits = src.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
    let bits = Format::of(from).unwrap().cast(Format::of(to).unwrap(), bits);
    dst.copy_from_slice(&bits.to_le_bytes()[..dst.len()]);
}

pub fn encode(places: &[Place], from: PrimitiveType, device: &ArrayShape, host: &[u8]) -> Vec<u8> {
    let bits = device.device_element_bits() as usize;
    let mut payload = vec![0; device.payload_byte_size()];
    for place in places {
        let (at, shift) = (place.slot * bits / 8, place.slot * bits % 8);
        if bits < 8 {
            payload[at] |= (host[place.host] & ((1 << bits) - 1)) << shift;
        } else {
            convert(from, &host[place.host..], device.element_type(), &mut payload[at..]);
        }
    }
    payload
}

/// Returns `None` if two elements share a byte of the host.
pub fn decode(
    places: &[Place],
    to: PrimitiveType,
    device: &ArrayShape,
    payload: &[u8],
    mut host: Vec<u8>,
) -> Option<Vec<u8>> {
    let (bits, width) = (device.device_element_bits() as usize, to.byte_width());
    let mut written = vec![false; host.len()];
    for place in places {
        let (at, shift) = (place.slot * bits / 8, place.slot * bits % 8);
        if written[place.host..][..width].contains(&true) {
            return None;
        }
        written[place.host..][..width].fill(true);
        if bits < 8 {
            host[place.host] = payload[at] >> shift & ((1 << bits) - 1);
        } else {
            convert(device.element_type(), &payload[at..], to, &mut host[place.host..]);
        }
    }
    Some(host)
}

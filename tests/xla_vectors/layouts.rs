//! `layouts.jsonl`: where each element of an array lands.

use bufferry_literal::relayout::{Plan, Workers};
use bufferry_shape::{ArrayShape, Layout, Tile};
use serde::Deserialize;

use crate::{for_each_row, reference};

#[derive(Deserialize)]
struct Row {
    shape: String,
    dims: Vec<usize>,
    minor_to_major: Vec<usize>,
    tiles: Vec<Vec<usize>>,
    offsets: Vec<usize>,
    byte_size: usize,
    array_size: usize,
}

#[test]
fn elements_land_where_xla_puts_them() {
    for_each_row("layouts.jsonl", |row: Row| {
        let device: ArrayShape = row.shape.parse().unwrap();
        assert_eq!(device.to_string(), row.shape);
        assert_eq!(device.dimensions(), row.dims);
        assert_eq!(device.layout().minor_to_major(), row.minor_to_major);
        assert_eq!(device.layout().tiles(), Vec::from_iter(row.tiles.into_iter().map(Tile::new)));
        assert_eq!(reference::bytes_of(&device, device.element_count() as u128), row.byte_size);
        reference::check_payload_size(&device, row.array_size);

        let host = device.with_layout(Layout::row_major(device.rank())).unwrap();
        let plan = Plan::new(&host, None, &device).unwrap();
        let indices = reference::indices(&row.dims);
        let offsets = indices.iter().map(|index| plan.element_offset(index).unwrap());
        assert_eq!(Vec::from_iter(offsets), row.offsets, "{device}");

        let elements = scrambled_elements(&host);
        let (all, workers) = (0..plan.device_len(), Workers::serial());
        let mut payload = vec![0xa5; all.len()];
        plan.encode(&elements, all.clone(), &mut payload, &workers).unwrap();
        let expected = reference::payload(&device, &elements, row.offsets.into_iter());
        assert!(payload == expected, "the payload of {device} differs");

        let mut back = vec![0xa5; elements.len()];
        plan.decode(all, &expected, &mut back, &workers).unwrap();
        assert!(back == elements, "{device} does not come back");
    });
}

fn scrambled_elements(array: &ArrayShape) -> Vec<u8> {
    let unused_bits = 8u32.saturating_sub(array.element_type().bit_width());
    let scramble = |n: u64| (n * n).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()[0];
    (1..=array.host_byte_size() as u64).map(|n| scramble(n) >> unused_bits).collect()
}

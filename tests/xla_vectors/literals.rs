//! `literals.jsonl`: host bytes, text, `LiteralProto` and device bytes.

use bufferry_literal::relayout::{Plan, Workers};
use bufferry_literal::{Leaf, Literal, OwnedLiteral};
use bufferry_shape::{ArrayShape, Layout, Shape};
use serde::Deserialize;

use crate::{for_each_row, from_hex, reference, to_hex};

#[derive(Deserialize)]
struct Row {
    text: String,
    shape: String,
    leaves: Vec<ArrayRow>,
    to_string: String,
    to_string_oneline: String,
    to_string_with_layout: String,
    /// Absent where XLA aborts: for 6-bit floats, and for tuples with a dynamic leaf.
    proto_hex: Option<String>,
    relayout_default_proto_hex: Option<String>,
    #[serde(default)]
    host_device: Device,
}

#[derive(Deserialize)]
struct ArrayRow {
    index: Vec<usize>,
    shape: String,
    sizes: Vec<usize>,
    logical_hex: String,
    bounded_hex: Option<String>,
    physical_hex: String,
}

/// Empty where XLA's transfer fails, or gives another result each time.
#[derive(Default, Deserialize)]
struct Device {
    shape: Option<String>,
    leaf_hex: Option<Vec<String>>,
}

#[test]
fn literals_agree_with_xla() {
    for_each_row("literals.jsonl", |row: Row| {
        let row_major = row_major_literal(&row);
        let mut literal = OwnedLiteral::zeroed(&row.text.parse().unwrap()).unwrap();
        literal.as_literal_mut().copy_from(&row_major.as_literal()).unwrap();
        assert_eq!(literal.shape().to_string(), row.shape);
        assert_eq!(literal, row_major);
        row.leaves.iter().for_each(|array| check_host_bytes(&literal, array));

        assert_eq!(literal.display().full().to_string(), row.to_string);
        assert_eq!(literal.display().full().one_line().to_string(), row.to_string_oneline);
        assert_eq!(literal.display().full().with_layout().to_string(), row.to_string_with_layout);

        check_proto(&literal, row.proto_hex.as_deref());
        check_proto(&row_major, row.relayout_default_proto_hex.as_deref());
        check_device_bytes(&literal, &row);
    });
}

fn row_major_literal(row: &Row) -> OwnedLiteral {
    let reorder = |_: &_, array: &ArrayShape| array.with_layout(Layout::row_major(array.rank()));
    let shape = row.text.parse::<Shape>().unwrap().try_map_arrays(reorder).unwrap();
    let mut literal = OwnedLiteral::zeroed(&shape).unwrap();
    for array in &row.leaves {
        let mut part = literal.subtree_mut(&array.index).unwrap();
        let bytes = from_hex(array.bounded_hex.as_ref().unwrap_or(&array.logical_hex));
        part.leaves_mut().next().unwrap().bytes_mut().copy_from_slice(&bytes);
        if !part.shape().is_static() {
            part.set_sizes(&[], &Vec::from_iter(array.sizes.iter().map(|&n| n as i32))).unwrap();
        }
    }
    literal
}

fn check_host_bytes(literal: &OwnedLiteral, row: &ArrayRow) {
    let part = literal.subtree(&row.index).unwrap();
    assert_eq!(part.shape().to_string(), row.shape);
    assert_eq!(to_hex(part.leaves()[0].bytes()), row.physical_hex, "{}", row.shape);
    assert_eq!(part.sizes(&[]).unwrap(), row.sizes);

    let element_type = part.shape().as_array().unwrap().element_type();
    let logical = from_hex(&row.logical_hex);
    let compact = Shape::array(element_type, &row.sizes).unwrap();
    assert_eq!(part, Literal::from_bytes(&compact, [&logical[..]]).unwrap());
}

fn check_proto(literal: &OwnedLiteral, xla: Option<&str>) {
    let proto = literal.to_proto().unwrap();
    if let Some(xla) = xla {
        assert_eq!(to_hex(&proto), xla, "{}", literal.shape());
    }
    let back = OwnedLiteral::from_proto(&proto).unwrap();
    assert_eq!((&back, back.shape()), (literal, literal.shape()));
    assert_eq!(back.to_proto().unwrap(), proto);
}

fn check_device_bytes(literal: &OwnedLiteral, row: &Row) {
    let shape = literal.shape().to_device_shape();
    // XLA packs only an array at the root. In a tuple it fails, unless packing saves no byte.
    let packs_in_tuple = shape.is_tuple() && shape != *literal.shape();
    if let Some(xla) = row.host_device.shape.as_ref().filter(|_| !packs_in_tuple) {
        assert_eq!(&shape.to_string(), xla);
    }
    for (position, array) in row.leaves.iter().enumerate() {
        let part = literal.subtree(&array.index).unwrap();
        let device = shape.subshape(&array.index).unwrap().as_array().unwrap();
        let payload = encode(part.shape().as_array().unwrap(), &part.leaves()[0], device);
        assert_eq!(payload, reference::payload(device, &from_hex(&array.physical_hex), 0..));
        if let Some(xla) = &row.host_device.leaf_hex {
            check_allocation(device, &payload, &part.leaves()[0], &xla[position]);
        }
    }
}

/// The payload on the device, which is checked to decode to the same bytes.
fn encode(host: &ArrayShape, leaf: &Leaf<'_>, device: &ArrayShape) -> Vec<u8> {
    let plan = Plan::new(host, None, device).unwrap();
    let (all, workers) = (0..plan.device_len(), Workers::serial());
    let (mut payload, mut back) = (vec![0xa5; all.len()], vec![0xa5; leaf.bytes().len()]);
    plan.encode(leaf.bytes(), all.clone(), &mut payload, &workers).unwrap();
    plan.decode(all, &payload, &mut back, &workers).unwrap();
    assert_eq!(back, leaf.bytes(), "{device}");
    payload
}

fn check_allocation(device: &ArrayShape, payload: &[u8], leaf: &Leaf<'_>, xla: &str) {
    assert_eq!(2 * device.device_byte_size(), xla.len(), "{device}");
    let (xla_payload, xla_sizes) = xla.split_at(2 * payload.len());
    assert_eq!(to_hex(payload), xla_payload, "{device}");
    // After any other length, XLA's sizes are shifted and cut short.
    if payload.len().is_multiple_of(4) {
        let sizes = leaf.dynamic_sizes().unwrap_or_default().iter();
        let sizes = to_hex(&Vec::from_iter(sizes.flat_map(|size| size.to_le_bytes())));
        // XLA never writes the sizes of static dimensions, and those bytes read `??`.
        let agrees = |(ours, theirs)| theirs == '?' || ours == theirs;
        assert!(sizes.chars().zip(xla_sizes.chars()).all(agrees), "{sizes} is not {xla_sizes}");
    }
}

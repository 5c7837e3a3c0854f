//! `shapes.jsonl`: text, counts, sizes and `ShapeProto`.

use bufferry_shape::{ArrayShape, Shape, ShapeKind};
use serde::Deserialize;

use crate::{for_each_row, from_hex, reference, to_hex};

const POINTER_BYTES: usize = 8;

/// A field is absent where it does not apply, or where XLA aborted.
#[derive(Deserialize)]
struct Row {
    text: String,
    verdict: String,
    with_layout: Option<String>,
    without_layout: Option<String>,
    leaf_count: Option<usize>,
    subshape_count: Option<usize>,
    is_static: Option<bool>,
    is_unbounded: Option<bool>,
    element_count: Option<usize>,
    byte_size: Option<usize>,
    array_size: Option<usize>,
    host_byte_size_requirement: Option<usize>,
    proto_hex: Option<String>,
}

#[test]
fn shapes_agree_with_xla() {
    for_each_row("shapes.jsonl", |row: Row| {
        let parsed = row.text.parse::<Shape>();
        if row.verdict != "ok" || xla_should_have_refused(&row.text) {
            assert!(parsed.is_err(), "{:?} must be refused", row.text);
            return;
        }
        let shape = parsed.unwrap_or_else(|error| panic!("{:?}: {error}", row.text));
        check_forms(&shape, &row);
        check_counts(&shape, &row);
        check_sizes(&shape, &row);
    });
}

/// Whether a number has a leading zero, or a layout has a negative `S`, a bare `E`, an unclosed `T(` or a non-dense `D`.
fn xla_should_have_refused(text: &str) -> bool {
    let uncommented = text.split("/*").map(|part| part.split_once("*/").map_or(part, |cut| cut.1));
    let text: String = uncommented.collect();
    let uncommented = text.lines().filter_map(|line| line.split("//").next());
    let text: String = uncommented.flat_map(str::split_whitespace).collect();
    let mut words = text.split(|c: char| !c.is_ascii_alphanumeric());
    let has_leading_zero = words.any(|word| word.len() > 1 && word.starts_with('0'));
    has_leading_zero
        || text.split('{').skip(1).filter_map(|rest| rest.split('}').next()).any(|layout| {
            let levels = layout.split_once("D(").and_then(|(_, rest)| rest.split(')').next());
            layout.contains("S(-")
                || layout.matches('E').count() > layout.matches("E(").count()
                || layout.matches('(').count() > layout.matches(')').count()
                || levels.is_some_and(|levels| levels.contains(['C', 'S', 'H']))
        })
}

fn check_forms(shape: &Shape, row: &Row) {
    assert_eq!(Some(shape.to_string()), row.with_layout);
    assert_eq!(Some(shape.without_layout().to_string()), row.without_layout);
    assert_eq!(shape.to_string().parse().as_ref(), Ok(shape));
    assert_eq!(Some(to_hex(&shape.to_proto())), row.proto_hex, "{shape}");
    assert_eq!(Shape::from_proto(&from_hex(row.proto_hex.as_ref().unwrap())).as_ref(), Ok(shape));
}

fn array_of(shape: &Shape) -> Option<&ArrayShape> {
    match shape.kind() {
        ShapeKind::Array(array) | ShapeKind::Buffer(array) => Some(array),
        _ => None,
    }
}

fn check_counts(shape: &Shape, row: &Row) {
    let arrays = || shape.leaves().iter().filter_map(array_of);
    assert_eq!(Some(shape.leaf_count()), row.leaf_count, "{shape}");
    assert_eq!(Some(shape.node_count()), row.subshape_count, "{shape}");
    assert_eq!(Some(shape.is_static()), row.is_static, "{shape}");
    assert_eq!(Some(arrays().any(ArrayShape::is_unbounded)), row.is_unbounded, "{shape}");
    if let Some(count) = row.element_count {
        assert_eq!(arrays().map(ArrayShape::element_count).sum::<usize>(), count, "{shape}");
    }
}

fn check_sizes(shape: &Shape, row: &Row) {
    let (unpadded, sizes) = match (shape.kind(), array_of(shape)) {
        (_, Some(array)) => (
            reference::bytes_of(array, array.element_count() as u128),
            array.device_byte_size() - array.payload_byte_size(),
        ),
        (ShapeKind::Opaque, _) => (POINTER_BYTES, 0),
        _ => (POINTER_BYTES * shape.children().len(), 0),
    };
    if let Some(size) = row.byte_size {
        assert_eq!(unpadded, size, "{shape}");
    }
    if let Some(size) = row.host_byte_size_requirement {
        assert_eq!(unpadded + sizes, size, "{shape}");
    }
    if let Some(size) = row.array_size {
        reference::check_payload_size(array_of(shape).unwrap(), size);
    }
}

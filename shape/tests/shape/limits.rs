//! Each limit can be reached, and is refused one step further.

use bufferry_shape::{
    MAX_DEPTH, MAX_NODES, MAX_RANK, MAX_TEXT_BYTES, ParseErrorKind, PrimitiveType, Shape,
    ShapeError,
};

use crate::shape;

fn refusal(text: &str) -> ParseErrorKind {
    *text.parse::<Shape>().unwrap_err().kind
}

#[test]
fn rank() {
    let text = |rank| format!("f32[{}]", vec!["<=1"; rank].join(","));
    assert!(shape(&text(MAX_RANK)).as_array().unwrap().is_dynamic_dimension(MAX_RANK - 1));
    assert_eq!(refusal(&text(MAX_RANK + 1)), ShapeError::RankTooHigh.into());
    assert_eq!(Shape::array(PrimitiveType::F32, [1; MAX_RANK + 1]), Err(ShapeError::RankTooHigh));
}

#[test]
fn nesting() {
    let text = |depth| format!("{}f32[]{}", "(".repeat(depth), ")".repeat(depth));
    let deepest = shape(&text(MAX_DEPTH));
    assert_eq!(deepest.to_string(), text(MAX_DEPTH));
    assert_eq!(Shape::tuple([deepest]), Err(ShapeError::TooDeep));
    for depth in [MAX_DEPTH + 1, 1_000_000] {
        assert_eq!(refusal(&text(depth)), ShapeError::TooDeep.into());
    }
}

#[test]
fn nodes_count_each_time_that_a_subtree_is_shared() {
    let mut doubled = Shape::token();
    while doubled.node_count() < MAX_NODES - 1 {
        doubled = Shape::tuple([doubled.clone(), doubled]).unwrap();
    }
    let largest = Shape::tuple([doubled]).unwrap();
    assert_eq!(largest.node_count(), MAX_NODES);
    assert!(largest.brief().to_string().len() < 256);
    assert_eq!(Shape::tuple([largest]), Err(ShapeError::TooManyNodes));
    assert_eq!(Shape::tuple(std::iter::repeat(Shape::token())), Err(ShapeError::TooManyNodes));
}

#[test]
fn nodes_in_text() {
    let text = format!("({}not parsed", "(),".repeat(MAX_NODES));
    assert_eq!(refusal(&text), ShapeError::TooManyNodes.into());
}

#[test]
fn nodes_in_text_count_across_tuples_up_to_the_limit() {
    let row = format!("({}u8[]),", "u8[],".repeat(1022));
    let text =
        |last| format!("({}({}u8[]))", row.repeat(MAX_NODES / 1024 - 1), "u8[],".repeat(last));
    assert_eq!(shape(&text(1021)).node_count(), MAX_NODES);
    let error = text(1022).parse::<Shape>().unwrap_err();
    assert_eq!(*error.kind, ShapeError::TooManyNodes.into());
    assert_eq!(&text(1022)[error.offset..], "u8[]))");
}

#[test]
fn text_size() {
    let text = " ".repeat(MAX_TEXT_BYTES + 1);
    assert_eq!(refusal(&text), ParseErrorKind::TooLong { bytes: text.len() });
}

#[test]
fn a_million_leaves_are_well_within_the_limits() {
    let wide = shape(&format!("({})", vec!["token[]"; 1_000_000].join(",")));
    assert_eq!(wide.leaf_index(999_999), Some([999_999].into()));
}

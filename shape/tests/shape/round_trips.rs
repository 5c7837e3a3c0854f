//! Any shape comes back from each of its forms.

use bufferry_shape::{
    ArrayShape, Dimension, Layout, PrimitiveType, Shape, SplitConfig, Tile, TileDimension,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn layouts(rank: usize) -> impl Strategy<Value = Layout> {
    let size = || (1..9usize).prop_map(TileDimension::Size);
    let tile = (vec(prop_oneof![size(), Just(TileDimension::Combine)], 0..3), size())
        .prop_map(|(major, minor)| Tile::new(major.into_iter().chain([minor])));
    let split = (0..rank.max(1), vec(0..9usize, 0..3))
        .prop_map(|(dimension, split_indices)| SplitConfig { dimension, split_indices });
    let order = Just(Vec::from_iter(0..rank)).prop_shuffle();
    (order, vec(tile, 0..3), 1..3usize, 0..5u32, 0..2u32, vec(split, 0..=rank.min(2)), 0..2usize)
        .prop_map(|(order, tiles, alignment, bits, space, splits, prefix)| {
            Layout::new(order)
                .with_tiles(tiles)
                .with_tail_padding_alignment(alignment)
                .with_element_size_in_bits(bits)
                .with_memory_space(space)
                .with_split_configs(splits)
                .with_metadata_prefix_bytes(prefix)
        })
}

fn arrays() -> impl Strategy<Value = ArrayShape> {
    let dimension = prop_oneof![
        (0..300usize).prop_map(Dimension::Static),
        (0..300usize).prop_map(Dimension::Bounded),
        Just(Dimension::Unbounded),
    ];
    (proptest::sample::select(PrimitiveType::ALL), vec(dimension, 0..5))
        .prop_map(|(element, dimensions)| ArrayShape::from_dimensions(element, dimensions).unwrap())
        .prop_flat_map(|array| {
            layouts(array.rank()).prop_map(move |layout| array.with_layout(layout).unwrap())
        })
}

fn shapes() -> impl Strategy<Value = Shape> {
    let leaf = prop_oneof![
        5 => arrays().prop_map(Shape::from),
        1 => arrays().prop_map(Shape::buffer),
        1 => Just(Shape::token()),
        1 => Just(Shape::opaque()),
    ];
    leaf.prop_recursive(3, 24, 7, |inner| {
        vec(inner, 0..7).prop_map(|children| Shape::tuple(children).unwrap())
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn through_text(shape in shapes()) {
        prop_assert_eq!(shape.to_string().parse(), Ok(shape));
    }

    #[cfg(feature = "proto")]
    #[test]
    fn through_proto(shape in shapes()) {
        prop_assert_eq!(Shape::from_proto(&shape.to_proto()), Ok(shape));
    }

    #[cfg(feature = "serde")]
    #[test]
    fn through_serde(shape in shapes(), array in arrays()) {
        let value = (shape.leaf_index(0), array.element_type(), array.layout().clone(), array, shape);
        let json = serde_json::to_string(&value).unwrap();
        prop_assert_eq!(serde_json::from_str(&json).ok(), Some(value));
    }
}

#[cfg(feature = "serde")]
#[test]
fn serde_uses_the_text_form_and_its_errors() {
    assert_eq!(serde_json::to_string(&crate::shape("f32[2]")).unwrap(), r#""f32[2]{0}""#);
    let error = serde_json::from_str::<Shape>(r#""F32[2]""#).unwrap_err();
    assert!(error.to_string().contains("write `f32`"), "{error}");
}

//! Abridged text, and text of odd bytes. `xla_vectors` compares full text with XLA's.

use bufferry_literal::{Literal, Strides};
use bufferry_shape::Shape;

use crate::{assortment, counting, oversized, shape};

#[test]
fn a_long_array_shows_the_ends_of_each_long_dimension() {
    let numbers = Vec::from_iter(0..1002);
    let matrix = Literal::array(&numbers, [2, 501]).unwrap();
    assert_eq!(
        matrix.to_string(),
        "s32[2,501] {\n  { 0, 1, 2, ..., 498, 499, 500 },\n  { 501, 502, 503, ..., 999, 1000, 1001 }\n}"
    );
    assert_eq!(format!("{matrix:#}").matches(',').count(), numbers.len());
    assert_eq!(format!("{matrix:#}"), matrix.display().full().to_string());
}

#[test]
fn a_short_literal_is_printed_in_full() {
    for literal in [assortment(), counting(&shape("u8[10,100]"))] {
        assert_eq!(literal.to_string(), format!("{literal:#}"));
    }
}

#[test]
fn abridged_text_is_short_whatever_the_shape() {
    let rows = counting(&shape("f32[1000000000000,0]")).display().one_line().to_string();
    assert_eq!(rows, "f32[1000000000000,0] { {}, {}, {}, ..., {}, {}, {} }");

    let wide = counting(&Shape::tuple(vec![Shape::token(); 2000]).unwrap());
    let tokens = wide.display().one_line().to_string();
    assert_eq!(tokens, "( token, token, token, ..., token, token, token )");

    let broadcast = Literal::strided(&[1u8], [2; 60], Strides::new(0, [0; 60])).unwrap();
    let text = broadcast.to_string();
    assert!(text.len() < 100_000 && text.ends_with("...\n}"));
    assert_eq!(text.matches('{').count(), text.matches('}').count());
}

#[test]
fn stray_bits_and_impossible_sizes_are_printed_safely() {
    let tree = shape("(pred[], pred[2], s4[2], f4e2m1fn[])");
    let odd = Literal::from_bytes(&tree, [&[2][..], &[0, 255], &[0x1f, 0xf7], &[0xf3]]).unwrap();
    let expected = "( pred[] true, pred[2] {0, 1}, s4[2] {-1, 7}, f4e2m1fn[] 1.5 )";
    assert_eq!(odd.display().one_line().to_string(), expected);
    assert_eq!(oversized().to_string(), "u8[<=3](4) <dimension 0 cannot have the size 4>");
}

//! What borrowed literals accept, and what they refuse.

use bufferry_literal::{Leaf, LeafError, LeafMut, Literal, LiteralError, LiteralMut, Strides};
use bufferry_shape::PrimitiveType::{F32, S4, S8, S32};
use bufferry_shape::ShapeError;

use crate::{cause, shape};

#[test]
fn a_tuple_borrows_each_slice_in_place() {
    let (weights, step) = ([1.0f32; 6], 7u32);
    let inner = Literal::tuple([Literal::token(), Literal::scalar(&step)]).unwrap();
    let children = [Literal::array(&weights, [2, 3]).unwrap(), Literal::tuple([]).unwrap(), inner];
    let tuple = Literal::tuple(children).unwrap();
    assert_eq!(tuple.shape(), &shape("(f32[2,3], (), (token[], u32[]))"));
    assert!(std::ptr::eq(tuple.slice::<f32>(&[0]).unwrap(), &weights[..]));
    assert!(std::ptr::eq(&tuple.subtree(&[2]).unwrap().slice::<u32>(&[1]).unwrap()[0], &step));
}

#[test]
fn a_slice_of_the_wrong_length_or_type_is_refused() {
    let count = LeafError::ElementCount { expected: 6, given: 5 };
    assert_eq!(cause(Literal::array(&[0f32; 5], [2, 3])), count);
    assert_eq!(cause(LiteralMut::array(&mut [0f32; 5], [2, 3])), count);

    let other_type = LeafError::ElementType { expected: F32, given: S32 };
    assert_eq!(cause(Literal::from_slice(&shape("f32[1]"), &[0i32])), other_type);
    assert_eq!(cause(LiteralMut::from_slice(&shape("f32[1]"), &mut [0i32])), other_type);
    assert_eq!(cause(Literal::from_slice(&shape("(f32[1])"), &[0f32])), LeafError::NotAnArray);

    // What is written to an `s4` is not sign-extended, so it would be misread as `i8`.
    let unextended = LeafError::ElementType { expected: S4, given: S8 };
    assert_eq!(cause(LiteralMut::from_slice(&shape("s4[1]"), &mut [0i8])), unextended);
}

#[test]
fn an_error_names_the_leaf_and_both_sides() {
    let tree = shape("(u8[1], (token[], f32[2]))");
    let message = |leaves: &[&[u8]]| {
        Literal::from_bytes(&tree, leaves.iter().copied()).unwrap_err().to_string()
    };
    assert_eq!(
        message(&[&[0], &[], &[0; 7]]),
        "f32[2]{0} at {1,1}: it takes 8 bytes, but 7 were given"
    );
    assert!(message(&[&[0], &[0], &[0; 8]]).starts_with("token[] at {1,0}"));
    assert!(message(&[&[0], &[]]).ends_with("has 3 leaves, but 2 were given"));
    assert!(message(&[&[0], &[], &[0; 8], &[], &[]]).ends_with("has 3 leaves, but 5 were given"));
}

#[test]
fn a_size_that_overflows_is_refused() {
    let error = Literal::array::<f64>(&[], [1 << 31, 1 << 30]).unwrap_err();
    assert!(matches!(error, LiteralError::Shape(ShapeError::TooLarge { .. })), "{error}");
}

#[test]
fn a_host_shape_has_only_a_dimension_order() {
    let build = |text| Literal::from_bytes(&shape(text), [&[0; 4][..]]);
    assert_eq!(build("u4[2,2]{0,1:E(4)S(1)}").unwrap().shape(), &shape("u4[2,2]{0,1}"));
    for padded in ["u8[4]{0:T(2)}", "u8[4]{0:L(8)}", "u8[4]{0:M(8)}"] {
        assert_eq!(cause(build(padded)), LeafError::PaddedLayout);
    }
    for valueless in ["u8[?]", "opaque[]", "b(u8[4])"] {
        let error = build(valueless).unwrap_err();
        assert!(matches!(error, LiteralError::Shape(ShapeError::Untransferable { .. })), "{error}");
    }
}

#[test]
fn dynamic_sizes_must_fit_their_bounds() {
    let dynamic = shape("u8[2,<=3]");
    let build =
        |sizes| Literal::from_leaves(&dynamic, [Leaf::new(&[0; 6]).with_dynamic_sizes(sizes)]);
    assert_eq!(build(&[2, 0]).unwrap().sizes(&[]).unwrap(), [2, 0]);
    assert_eq!(cause(build(&[2, 4])), LeafError::DynamicSize { dimension: 1, size: 4 });
    assert_eq!(cause(build(&[2, -1])), LeafError::DynamicSize { dimension: 1, size: -1 });
    assert_eq!(cause(build(&[1, 3])), LeafError::DynamicSize { dimension: 0, size: 1 });
    assert_eq!(cause(build(&[2])), LeafError::DynamicSizeCount { expected: 2, given: 1 });
    assert_eq!(
        cause(Literal::from_slice(&dynamic, &[0u8; 6])),
        LeafError::DynamicSizeCount { expected: 2, given: 0 }
    );
}

#[test]
fn a_source_may_be_reversed_broadcast_overlapping_or_unaligned() {
    let numbers = [0x0100u16, 0x0302, 0x0504, 0x0706];
    let view = |origin, strides: [isize; 2]| {
        let literal = Literal::strided(&numbers, [2, 2], Strides::new(origin, strides)).unwrap();
        literal.to_vec::<u16>(&[]).unwrap()
    };
    assert_eq!(view(6, [-4, -2]), [0x0706, 0x0504, 0x0302, 0x0100]);
    assert_eq!(view(2, [0, 2]), [0x0302, 0x0504, 0x0302, 0x0504]);
    assert_eq!(view(0, [2, 2]), [0x0100, 0x0302, 0x0302, 0x0504]);
    assert_eq!(view(1, [3, 1]), [0x0201, 0x0302, 0x0504, 0x0605]);
}

#[test]
fn strides_must_stay_inside_the_slice() {
    let view = |origin, strides: &[isize]| {
        cause(Literal::strided(&[0u16; 4], [3], Strides::new(origin, strides)))
    };
    let outside = |start, end| LeafError::StridesOutOfBounds { start, end, length: 8 };
    assert_eq!(view(3, &[2]), outside(3, 9));
    assert_eq!(view(2, &[-2]), outside(-2, 4));
    assert_eq!(view(0, &[isize::MIN]), outside(isize::MIN, 2));
    assert_eq!(view(usize::MAX, &[isize::MAX]), outside(isize::MAX, isize::MAX));
    assert_eq!(view(0, &[2, 2]), LeafError::StrideCount { expected: 1, given: 2 });
}

#[test]
fn a_destination_is_refused_exactly_when_its_elements_overlap() {
    let array = shape("u16[2,3]");
    for (rows, columns) in (-8..=8).flat_map(|rows| (-8..=8).map(move |columns| (rows, columns))) {
        let starts = (0..2).flat_map(|row| (0..3).map(move |column| row * rows + column * columns));
        let mut starts = Vec::<isize>::from_iter(starts);
        starts.sort_unstable();
        let overlaps = starts.windows(2).any(|pair| pair[1] - pair[0] < 2);

        let mut bytes = [0; 50];
        let leaf = LeafMut::new(&mut bytes).with_strides(Strides::new(24, [rows, columns]));
        let refusal = LiteralMut::from_leaves(&array, [leaf]).err().map(|e| cause(Err::<(), _>(e)));
        assert_eq!(refusal, overlaps.then_some(LeafError::OverlappingStrides), "{rows} {columns}");
    }
}

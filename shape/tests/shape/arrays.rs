//! Element types, sizes, and the forms that a device holds.

use std::collections::HashSet;

use bufferry_shape::PrimitiveType::{self, F32, F64, Pred, U8};
use bufferry_shape::{ArrayShape, Layout, ShapeError, SplitConfig, Tile, Untransferable};

use crate::{array, shape};

#[test]
fn all_32_types_have_their_own_name_and_number() {
    let numbers: HashSet<_> = PrimitiveType::ALL.iter().map(|t| t.xla_number()).collect();
    assert_eq!((PrimitiveType::ALL.len(), numbers.len()), (32, 32));
    for &element_type in PrimitiveType::ALL {
        assert_eq!(element_type.name().parse(), Ok(element_type));
        assert_eq!(PrimitiveType::from_xla_number(element_type.xla_number()), Some(element_type));
    }
}

#[test]
fn sizes_count_all_padding_and_packing() {
    // The bytes on the host, of the payload, and of the whole allocation.
    for (text, sizes) in [
        ("f32[]", [4, 4, 4]),
        ("c128[2,0,3]{2,1,0:T(8,128)L(64)}", [0, 0, 0]),
        ("f32[3,5]{1,0:T(2,2)}", [60, 96, 96]),
        ("f32[3,5]{0,1:T(4)}", [60, 80, 80]),
        ("f32[114]{0:T(8,128)}", [456, 4096, 4096]),
        ("f32[8]{0:T(4)(3,3)}", [32, 72, 72]),
        ("u8[2,7,8,11,10]{4,3,2,1,0:T(*,*,2,*,3)}", [12320, 112 * 111, 112 * 111]),
        ("s16[5]{0:L(8)}", [10, 16, 16]),
        ("s4[3,3]{1,0:E(4)}", [9, 5, 5]),
        ("u1[9]{0:L(32)E(1)}", [9, 4, 4]),
        ("pred[<=7]", [7, 7, 11]),
        ("u2[2,<=3]{1,0:T(4)E(2)}", [6, 2, 10]),
    ] {
        let array = array(text);
        let given = [array.host_byte_size(), array.payload_byte_size(), array.device_byte_size()];
        assert_eq!(given, sizes, "{text}");
    }
}

#[test]
fn sizes_that_overflow_are_refused() {
    let too_large = |result| matches!(result, Err(ShapeError::TooLarge { .. }));
    let most = isize::MAX as usize;
    assert!(too_large(ArrayShape::new(F64, [1 << 31, 1 << 30])));
    assert!(too_large(ArrayShape::new(U8, [1 << 32, 1 << 32])));
    assert!(too_large(ArrayShape::new(U8, [0, most + 1])));

    let largest = ArrayShape::new(U8, [most]).unwrap();
    let dense = || Layout::row_major(1);
    assert!(too_large(largest.with_layout(dense().with_tiles([Tile::new([2])]))));
    assert!(too_large(largest.with_layout(dense().with_tail_padding_alignment(2))));
    assert!(too_large(largest.with_layout(dense().with_element_size_in_bits(16))));
    assert_eq!(ArrayShape::new(F64, [most, 0, most]).unwrap().device_byte_size(), 0);
}

#[test]
fn a_layout_must_fit_its_array() {
    let matrix = ArrayShape::new(F32, [2, 3]).unwrap();
    let dense = || Layout::row_major(2);
    let split = SplitConfig { dimension: 2, split_indices: vec![1] };
    for (layout, message) in [
        (Layout::new([0]), "the layout orders 1 dimensions, but the array has 2"),
        (Layout::new([0, 0]), "layout {0,0} must name each dimension below 2 once"),
        (Layout::new([64, 0]), "layout {64,0} must name each dimension below 2 once"),
        (dense().with_tiles([Tile::new([0, 2])]), "tile T(0,2) must have positive extents"),
        (dense().with_tiles(vec![Tile::new([1]); 17]), "more than 16 levels of tiles"),
        (dense().with_tail_padding_alignment(0), "attribute L is out of range: 0"),
        (dense().with_split_configs([split]), "attribute SC is out of range: 2"),
    ] {
        let error = matrix.with_layout(layout).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn the_default_device_shape_keeps_the_order_and_packs_every_leaf() {
    let given = shape("(u2[2,3]{0,1:T(2)S(1)}, (f4e2m1fn[<=3], f6e2m3fn[2]{0:E(6)}), pred[2])");
    let device = "(u2[2,3]{0,1:E(2)}, (f4e2m1fn[<=3]{0:E(4)}, f6e2m3fn[2]), pred[2])";
    let host = "(u2[2,3]{0,1}, (f4e2m1fn[<=3], f6e2m3fn[2]), pred[2])";
    assert_eq!(given.to_device_shape(), shape(device));
    assert_eq!(given.to_host_shape(), shape(host));

    let plain = shape("(f32[2,3]{0,1}, token[])");
    assert!(plain.is_plain() && plain.to_device_shape().ptr_eq(&plain));
}

#[test]
fn forms_that_no_device_holds_are_named_with_their_leaf() {
    let element_size = |element_type, bits| Untransferable::ElementSize { element_type, bits };
    for (leaf, expected) in [
        ("f32[?]", Untransferable::Unbounded),
        ("u8[<=2147483648]", Untransferable::BoundTooLarge),
        ("f6e2m3fn[4]{0:E(6)}", element_size(PrimitiveType::F6E2M3FN, 6)),
        ("pred[8]{0:E(1)}", element_size(Pred, 1)),
        ("f32[<=2]{0:M(8)}", Untransferable::MetadataPrefix),
        ("f32[2]{0:SC(0:1)}", Untransferable::Split),
        ("b(f32[2])", Untransferable::Buffer),
        ("opaque[]", Untransferable::Opaque),
    ] {
        let error = shape(&format!("(s32[], ((), {leaf}))")).check_transferable().unwrap_err();
        let (index, shape) = ([1, 1].into(), shape(leaf));
        assert_eq!(error, ShapeError::Untransferable { index, shape, reason: expected });
    }
    shape("(s4[<=3]{0:T(2)L(8)E(4)S(1)}, s32[]{:E(32)}, token[], ())")
        .check_transferable()
        .unwrap();
}

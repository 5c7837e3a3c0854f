//! Copies between literals.

use bufferry_literal::{LeafError, Literal, LiteralMut, OwnedLiteral, Strides};

use crate::{assortment, cause, counting, shape};

#[test]
fn every_index_keeps_its_value_through_every_dimension_order() {
    let orders = ["0,1,2", "0,2,1", "1,0,2", "1,2,0", "2,0,1", "2,1,0"];
    let shapes = orders.map(|order| shape(&format!("s16[2,3,4]{{{order}}}")));
    for (from, to) in shapes.iter().flat_map(|from| shapes.iter().map(move |to| (from, to))) {
        let (source, mut copy) = (counting(from), OwnedLiteral::zeroed(to).unwrap());
        copy.as_literal_mut().copy_from(&source.as_literal()).unwrap();
        assert_eq!(copy.to_vec::<i16>(&[]), source.to_vec::<i16>(&[]), "{from} to {to}");
    }
}

#[test]
fn every_kind_of_leaf_is_copied_with_its_sizes() {
    let copy = OwnedLiteral::from_literal(&assortment().as_literal()).unwrap();
    assert_eq!((&copy, copy.shape()), (&assortment(), assortment().shape()));
}

#[test]
fn the_gaps_of_a_strided_destination_stay_untouched() {
    let dense = Literal::array(&[1u8, 2, 3, 4], [2, 2]).unwrap();
    let reversed = Literal::strided(&[4u8, 3, 2, 1], [2, 2], Strides::new(3, [-2, -1])).unwrap();
    for source in [dense, reversed] {
        let mut bytes = [9u8; 7];
        let strides = Strides::new(1, [1, 3]);
        LiteralMut::strided(&mut bytes, [2, 2], strides).unwrap().copy_from(&source).unwrap();
        assert_eq!(bytes, [9, 1, 3, 9, 2, 4, 9]);
    }
}

#[test]
fn a_large_copy_between_strided_views_is_exact() {
    let (rows, columns) = (301, 500);
    let numbers = Vec::from_iter(0..(rows * columns) as u32);
    let transposed = Strides::new(0, [4, 4 * rows as isize]);
    let source = Literal::strided(&numbers, [rows, columns], transposed).unwrap();
    let mut gapped = vec![u32::MAX; 2 * numbers.len()];
    let strides = Strides::new(0, [8 * columns as isize, 8]);
    LiteralMut::strided(&mut gapped, [rows, columns], strides).unwrap().copy_from(&source).unwrap();
    let expected = (0..numbers.len()).map(|at| (at / columns + at % columns * rows) as u32);
    assert!(gapped.into_iter().eq(expected.flat_map(|number| [number, u32::MAX])));
}

#[test]
fn a_refused_copy_changes_nothing() {
    let mut destination = OwnedLiteral::zeroed(&shape("(u8[2], u8[3])")).unwrap();
    let other = counting(&shape("(u8[2], u8[4])"));
    let error = destination.as_literal_mut().copy_from(&other.as_literal()).unwrap_err();
    assert_eq!(error.to_string(), "shapes differ at {1}: u8[3]{0} and u8[4]{0}");

    let mut shorter = counting(&shape("(u8[2], u8[<=3])"));
    shorter.set_sizes(&[1], &[2]).unwrap();
    assert_eq!(
        cause(destination.as_literal_mut().copy_from(&shorter.as_literal())),
        LeafError::DynamicSize { dimension: 0, size: 2 }
    );
    assert_eq!(destination, OwnedLiteral::zeroed(destination.shape()).unwrap());
}

#[test]
fn a_static_source_fills_a_dynamic_subtree_to_its_bounds() {
    let mut tree = OwnedLiteral::zeroed(&shape("(u8[], u8[<=2])")).unwrap();
    tree.set_sizes(&[1], &[1]).unwrap();
    tree.subtree_mut(&[1]).unwrap().copy_from(&Literal::array(&[5u8, 6], [2]).unwrap()).unwrap();
    assert_eq!(tree.display().one_line().to_string(), "( u8[] 0, u8[<=2](2) {5, 6} )");
}

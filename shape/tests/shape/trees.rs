//! Paths, leaves, compatibility and `ShapeTree`.

use bufferry_shape::{Shape, ShapeError, ShapeIndex, ShapeTree};

use crate::shape;

fn tree() -> Shape {
    shape("(f32[1], (), ((s32[2], token[]), ()), u8[3])")
}

fn texts(indices: impl Iterator<Item = ShapeIndex>) -> String {
    Vec::from_iter(indices.map(|index| index.to_string())).join(" ")
}

#[test]
fn leaves_come_in_pre_order_and_empty_tuples_have_none() {
    let tree = tree();
    assert_eq!(tree.leaves(), ["f32[1]", "s32[2]", "token[]", "u8[3]"].map(shape));
    assert_eq!(texts((0..9).map_while(|leaf| tree.leaf_index(leaf))), "{0} {2,0,0} {2,0,1} {3}");
    let ranges = [&[][..], &[1], &[2], &[2, 0, 1], &[2, 1]].map(|at| tree.leaf_range(at).unwrap());
    assert_eq!(ranges, [0..4, 1..1, 1..3, 2..3, 3..3]);
    assert_eq!(
        texts(tree.subshapes().map(|(index, _)| index)),
        "{} {0} {1} {2} {2,0} {2,0,0} {2,0,1} {2,1} {3}"
    );
}

#[test]
fn a_path_that_leads_nowhere_is_an_error() {
    for path in [&[4][..], &[0, 0], &[1, 0], &[2, 0, usize::MAX]] {
        let expected = ShapeError::NoSuchIndex { index: path.into(), shape: tree() };
        assert_eq!(tree().subshape(path), Err(expected));
    }
}

#[test]
fn compatibility_ignores_layouts_and_bounds_but_equality_does_not() {
    let (left, right) = (shape("(f32[2,<=3]{0,1:T(2)}, token[])"), shape("(f32[2,3], token[])"));
    assert_eq!(left.check_compatible(&right), Ok(()));
    assert_ne!(left, right);
}

#[test]
fn a_mismatch_names_the_place_and_both_sides() {
    let left = shape("(u8[], (f32[0], ()))");
    for (right, message) in [
        ("(u8[], (f32[1], ()))", "at {1,0}: f32[0]{0} and f32[1]{0}"),
        ("(u8[], (s32[0], ()))", "at {1,0}: f32[0]{0} and s32[0]{0}"),
        ("(u8[], (f32[?], ()))", "at {1,0}: f32[0]{0} and f32[?]{0}"),
        ("(u8[], (f32[0], token[]))", "at {1,1}: the 0-tuple () and token[]"),
        ("(u8[], (f32[0]))", "at {1}: the 2-tuple (f32[0]{0}, ()) and the 1-tuple (f32[0]{0})"),
    ] {
        let mismatch = left.check_compatible(&shape(right)).unwrap_err();
        assert_eq!(mismatch.to_string(), format!("shapes differ {message}"));
    }
}

#[test]
fn a_shape_tree_has_a_value_at_every_node() {
    let mut paths = ShapeTree::from_fn(tree(), |index, _| index.clone());
    assert_eq!(paths.values().len(), 9);
    for (index, value) in paths.iter() {
        assert_eq!((value, paths.get(&index)), (&index, Ok(&index)));
    }
    assert!(paths.get(&[2, 2]).is_err());

    paths.leaves_mut().for_each(|(_, value)| value.push(9));
    paths.get_mut(&[2, 1]).unwrap().push(7);
    let subtree = paths.subtree(&[2]).unwrap();
    assert_eq!(texts(subtree.values().iter().cloned()), "{2} {2,0} {2,0,0,9} {2,0,1,9} {2,1,7}");
    assert_eq!(texts(subtree.leaves().map(|(index, _)| index)), "{0,0} {0,1}");
    assert_eq!(subtree.map(|path| path.len()).values(), [1, 2, 4, 4, 3]);
    assert_eq!(subtree.try_map(|path| path.get(1).copied().ok_or(path.len())), Err(1));
}

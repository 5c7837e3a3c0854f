//! serde, in a format that describes itself and in one that does not.

use bufferry_literal::{Literal, OwnedLiteral, Strides};

use crate::{assortment, oversized};

#[test]
fn every_type_and_kind_of_node_comes_back_from_json() {
    let json = serde_json::to_vec(&assortment()).unwrap();
    let back: OwnedLiteral = serde_json::from_reader(&json[..]).unwrap();
    assert_eq!((&back, back.shape()), (&assortment(), assortment().shape()));
}

#[test]
fn every_type_and_kind_of_node_comes_back_from_bincode() {
    let config = bincode::config::standard();
    let bytes = bincode::serde::encode_to_vec(assortment().as_literal_mut(), config).unwrap();
    let (back, _) = bincode::serde::decode_from_slice::<OwnedLiteral, _>(&bytes, config).unwrap();
    assert_eq!((&back, back.shape()), (&assortment(), assortment().shape()));
}

#[test]
fn a_strided_leaf_is_written_dense() {
    let reversed = Literal::strided(&[1u8, 2, 3], [2], Strides::new(2, [-2])).unwrap();
    assert_eq!(
        serde_json::to_string(&reversed).unwrap(),
        r#"{"shape":"u8[2]{0}","leaves":[{"bytes":[3,1],"dynamic_sizes":[]}]}"#
    );
}

#[test]
fn leaves_must_fit_the_shape() {
    for (shape, leaves, expected) in [
        ("u8[4611686018427387904]", r#"{"bytes":[1]}"#, "but 1 were given"),
        ("(u8[1], u8[1])", r#"{"bytes":[1]}"#, "has 2 leaves, but 1 were given"),
        ("u8[<=1]", r#"{"bytes":[1],"dynamic_sizes":[2]}"#, "cannot have the size 2"),
    ] {
        let json = format!(r#"{{"shape":"{shape}","leaves":[{leaves}]}}"#);
        let error = serde_json::from_str::<OwnedLiteral>(&json).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(serde_json::to_string(&oversized()).is_err());
}

//! `ShapeProto` as other writers make it, and as it may be damaged.

use bufferry_shape::{MAX_DEPTH, MAX_NODES, Shape, ShapeError, ShapeProtoError};

use crate::shape;

fn read(hex: &str) -> Result<Shape, ShapeProtoError> {
    let bytes = hex.split(' ').flat_map(|word| word.as_bytes().chunks(2));
    let bytes = bytes.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap());
    Shape::from_proto(&Vec::from_iter(bytes))
}

fn cause(bytes: &[u8]) -> ShapeError {
    match Shape::from_proto(bytes) {
        Err(ShapeProtoError::Invalid { cause, .. }) => *cause,
        other => panic!("{other:?}"),
    }
}

#[test]
fn older_and_newer_writers_are_understood() {
    for (hex, text, difference) in [
        ("100b 1a020203", "f32[2,3]", "no layout"),
        ("100b 1a020203 2a04 0a020001", "f32[2,3]{0,1}", "no alignment and no flags"),
        ("1802 1803 100b", "f32[2,3]", "unpacked, and in another order"),
        ("100b 1a0102 2a08 0a0100 4a0100 2001", "f32[2]", "dense levels, and a retired field"),
        ("100d 2a00 22021011 f80701", "(token[])", "a tuple's empty layout, and a new field"),
    ] {
        assert_eq!(read(hex), Ok(shape(text)), "{difference}");
    }
}

#[test]
fn an_error_names_the_subshape_and_the_field() {
    for (hex, message) in [
        ("", "at {} has a bad `element_type`: it is missing"),
        ("100d 22021011 22021063", "at {1} has a bad `element_type`: no known type has number 99"),
        ("100b 1a0502", "at {} is cut off or malformed"),
        ("100d 22ffffffffffffffff7f", "at {} is cut off or malformed"),
        ("100b 18ffffffffffffffffff01", "`dimensions`: -1 is out of range"),
        ("100b 1880808080808080808001", "`dimensions`: -9223372036854775808 is out of range"),
        ("100b 1a020203 320101", "`is_dynamic_dimension`: 1 flags for 2 dimensions"),
        ("1011 1801", "`dimensions`: only an array has any"),
        ("100d 2a030a0100", "`layout`: only an array has one"),
        ("100b 22021011", "`tuple_shapes`: only a tuple or a buffer has any"),
        ("1022 22021011", "a buffer holds exactly one array"),
        ("100b 1802 2a06 0a0100 4a0101", "`dim_level_types`: it describes a sparse array"),
        ("100b 2a0b 40ffffffffffffffffff01", "`memory_space`: -1 is out of range"),
        ("100b 1a020203 2a04 0a020000", "must name each dimension below 2 once"),
        ("100c 188080808008 188080808004", "the size of f64[2147483648,1073741824]{1,0} overflows"),
    ] {
        let error = read(hex).unwrap_err().to_string();
        assert!(error.contains(message), "{hex}: {error}");
    }
}

#[test]
fn nesting_is_read_up_to_the_limit_and_no_further() {
    let deepest = (0..MAX_DEPTH).fold(shape("b(f32[])"), |inner, _| Shape::tuple([inner]).unwrap());
    let mut bytes = deepest.to_proto();
    assert_eq!(Shape::from_proto(&bytes), Ok(deepest));
    for extra in 1..=5000 {
        let length = [0, 7, 14].map(|shift| (bytes.len() >> shift) as u8 | 0x80);
        bytes = [&[0x10, 0x0d, 0x22], &length[..], &[0], &bytes].concat();
        if extra == 1 || extra == 5000 {
            assert_eq!(cause(&bytes), ShapeError::TooDeep);
        }
    }
}

#[test]
fn too_many_dimensions_or_children_are_refused() {
    assert_eq!(cause(&[&[0x10, 0x0b, 0x1a, 65], &[1; 65][..]].concat()), ShapeError::RankTooHigh);
    let wide = [vec![0x10, 0x0d], [0x22, 0].repeat(MAX_NODES)].concat();
    assert_eq!(cause(&wide), ShapeError::TooManyNodes);
}

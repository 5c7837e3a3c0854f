//! Checkpoints, whole and damaged.

use bufferry_literal::{Literal, Safetensors, SafetensorsError};

use crate::shape;

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn checkpoint() -> Vec<u8> {
    let header = r#"{"__metadata__":{"format":"pt"},
        "bias":{"dtype":"I16","shape":[2],"data_offsets":[1,5]},
        "empty":{"dtype":"F8_E4M3","shape":[2,0],"data_offsets":[1,1]},
        "mask":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]}}   "#;
    file(header, &[1, 7, 0, 0xfe, 0xff])
}

#[test]
fn tensors_keep_their_names_and_borrow_the_file() {
    let bytes = checkpoint();
    let tensors = Safetensors::parse(&bytes).unwrap();
    assert_eq!(tensors.names(), ["mask", "empty", "bias"]);
    assert_eq!(tensors.literal().shape(), &shape("(pred[], f8e4m3fn[2,0], s16[2])"));
    let bias = tensors.tensor("bias").unwrap();
    assert_eq!(bias, Literal::array(&[7i16, -2], [2]).unwrap());
    assert!(std::ptr::eq(bias.leaves()[0].bytes(), &bytes[bytes.len() - 4..]));
    assert!(tensors.tensor("weight").is_none());
    assert_eq!(Safetensors::parse(&file("{}", &[])).unwrap().literal().shape(), &shape("()"));
}

#[test]
fn a_checkpoint_cut_anywhere_says_so() {
    let bytes = checkpoint();
    assert_eq!(Safetensors::parse(&[]).unwrap_err(), SafetensorsError::Empty);
    for length in 1..bytes.len() {
        let error = Safetensors::parse(&bytes[..length]).unwrap_err().to_string();
        assert!(error.contains("cut off"), "{length}: {error}");
    }
    let (size, needed) = (bytes.len() - 1, bytes.len() as u128);
    let expected = SafetensorsError::CutOff { tensor: "bias".into(), size, needed };
    assert_eq!(Safetensors::parse(&bytes[..size]).unwrap_err(), expected);
}

#[test]
fn a_bad_tensor_is_named() {
    for (dtype, dimensions, offsets, expected) in [
        ("U8", "3", "0,4", "must lie at (0, 3), but has offsets (0, 4)"),
        ("U8", "3", "1,4", "must lie at (0, 3), but has offsets (1, 4)"),
        ("U8", "0", "4,0", "must lie at (0, 0), but has offsets (4, 0)"),
        ("F64", "2147483648,1073741824", "0,0", "overflows"),
        ("U8", "4611686018427387904", "0,4611686018427387904", "cut off"),
        ("F4", "8", "0,4", "the file packs these elements"),
        ("F33", "1", "0,4", "unknown variant `F33`"),
        (r"\u001b[2J\n\u202e", "1", "0,4", r"unknown variant `\u{1b}[2J\n\u{202e}`"),
        ("U8", r#""\u001b""#, "0,4", r#"string "\u{1b}""#),
        ("U8", "-4", "0,4", "expected usize"),
    ] {
        let info =
            format!(r#""dtype":"{dtype}","shape":[{dimensions}],"data_offsets":[{offsets}]"#);
        let bytes = file(&format!(r#"{{"w":{{{info}}}}}"#), &[0; 4]);
        let error = Safetensors::parse(&bytes).unwrap_err().to_string();
        assert!(error.contains(r#"tensor "w""#) && error.contains(expected), "{error}");
    }
}

#[test]
fn another_kind_of_file_is_recognised() {
    let twice = r#""w":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}"#;
    for (bytes, expected) in [
        (&b"PK\x03\x04\0\0\x08\x08\0\0"[..], "a zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"{\n  \"weight_map\": {}\n}", "it is JSON"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"GGUF\x03\0\0\0\0\0", "a GGUF model"),
        (&file("{}", &[0]), "its header describes only 10"),
        (&file(&format!("{{{twice},{twice}}}"), &[]), "comes twice"),
    ] {
        let error = Safetensors::parse(bytes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

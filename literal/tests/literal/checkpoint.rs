//! Opening checkpoints: files, indexes and folders, whole and damaged.

use std::fs;
use std::path::{Path, PathBuf};

use bufferry_literal::checkpoint::Checkpoint;
use bufferry_literal::{Literal, OwnedLiteral};
use tempfile::TempDir;

use crate::shape;

const INDEX: &str = "model.safetensors.index.json";

/// Tensors of two bytes each.
fn shard(names: &[&str], metadata: &str) -> Vec<u8> {
    let entry = |(at, name)| {
        format!(
            r#","{name}":{{"dtype":"U8","shape":[2],"data_offsets":[{},{}]}}"#,
            2 * at,
            2 * at + 2
        )
    };
    let header = format!(
        r#"{{"__metadata__":{metadata}{}}}"#,
        String::from_iter(names.iter().enumerate().map(entry))
    );
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; 2 * names.len()]].concat()
}

fn folder_of(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

/// The shards `one` and `sub/two`, and this `weight_map`.
fn sharded(weight_map: &str) -> TempDir {
    let index = format!(r#"{{"metadata": {{"total_size": 6}}, "weight_map": {weight_map}}}"#);
    let (one, two) =
        (shard(&["b", "a"], r#"{"format":"pt"}"#), shard(&["c"], r#"{"format":"np","step":7}"#));
    folder_of(&[(INDEX, index.as_bytes()), ("one", &one), ("sub/two", &two)])
}

const SOUND: &str = r#"{"c": "sub/two", "a": "one", "b": "./one"}"#;

fn names(path: impl AsRef<Path>) -> Vec<String> {
    Checkpoint::open(path).unwrap().tensors().iter().map(|tensor| tensor.name().into()).collect()
}

/// The file and the tensor that an error names, if its message has `cause`.
#[track_caller]
fn refusal(folder: &TempDir, name: &str, cause: &str) -> (PathBuf, Option<String>) {
    let error = Checkpoint::open(folder.path().join(name)).unwrap_err();
    let text = error.to_string();
    assert!(text.starts_with(&format!("{:?}: ", error.path())) && text.contains(cause), "{text}");
    assert!(error.tensor().is_none_or(|it| text.contains(&format!("tensor {it:?}"))), "{text}");
    (error.path().strip_prefix(folder.path()).unwrap().into(), error.tensor().map(Into::into))
}

#[test]
fn shards_are_one_checkpoint() {
    let folder = sharded(SOUND);
    assert_eq!([names(folder.path()), names(folder.path().join(INDEX))], [["b", "a", "c"]; 2]);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_eq!(*checkpoint.shape(), shape("(u8[2], u8[2], u8[2])"));
    assert_eq!(
        *checkpoint.metadata(),
        [("format".into(), "pt".into()), ("step".into(), "7".into())].into()
    );
    let (last, size) =
        (checkpoint.tensor("c").unwrap(), folder.path().join("sub/two").metadata().unwrap().len());
    assert_eq!((last.path(), last.bytes()), (&*folder.path().join("sub/two"), size - 2..size));
    assert_eq!((checkpoint.position("a"), checkpoint.position("d")), (Some(1), None));
    assert_eq!(checkpoint.tensor("d").unwrap_err().tensor(), Some("d"));
}

#[test]
fn an_index_opens_as_an_editor_saves_it() {
    let folder = sharded(SOUND);
    let text = fs::read_to_string(folder.path().join(INDEX)).unwrap().replace(", ", ",\r\n\t");
    fs::write(folder.path().join(INDEX), format!("\u{feff}{text}\r\n")).unwrap();
    assert_eq!(names(folder.path()), ["b", "a", "c"]);
    let utf16 = Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
    fs::write(folder.path().join(INDEX), utf16).unwrap();
    refusal(&folder, "", "not UTF-8");
}

#[test]
fn an_index_that_disagrees_with_its_shards_names_the_file_and_the_tensor() {
    for (weight_map, file, tensor, cause) in [
        (r#"{"a": "one", "b": "one", "c": "one"}"#, "one", Some("c"), "does not have it"),
        (r#"{"a": "one", "c": "sub/two"}"#, "one", Some("b"), "does not put it here"),
        (r#"{"a": "one", "b": "one", "c": "three"}"#, "three", Some("c"), "No such file"),
        (r#"{"c": "sub"}"#, "sub", Some("c"), "not a regular file"),
        (r#"{"c": "sub/../one"}"#, INDEX, Some("c"), "within the index's folder"),
        (r#"{"c": "/one"}"#, INDEX, Some("c"), "within the index's folder"),
        (r#"{"c": "."}"#, INDEX, Some("c"), "within the index's folder"),
        (r#"{"a": "one", "a": "sub/two"}"#, INDEX, None, r#"tensor "a" comes twice"#),
        (r#"["one"]"#, INDEX, None, "a map from names to files"),
        (r#"{"a": "one""#, INDEX, None, "EOF"),
    ] {
        assert_eq!(refusal(&sharded(weight_map), "", cause), (file.into(), tensor.map(Into::into)));
    }
    refusal(&folder_of(&[("config.json", b"{}")]), "config.json", "weight_map");
}

#[test]
fn a_file_that_is_cut_anywhere_says_so() {
    let (folder, mut stored) = (sharded(SOUND), Vec::new());
    Literal::tuple([Literal::scalar(&1u8), Literal::scalar(&2u8)])
        .unwrap()
        .write_to(&mut stored)
        .unwrap();
    for (bytes, last) in [(shard(&["b", "a"], "null"), "a"), (stored, "{1}")] {
        let mut named = None;
        for len in 1..bytes.len() {
            fs::write(folder.path().join("one"), &bytes[..len]).unwrap();
            named = refusal(&folder, "one", "cut off").1;
        }
        assert_eq!(named.as_deref(), Some(last));
        fs::write(folder.path().join("one"), [&bytes[..], &[0]].concat()).unwrap();
        refusal(&folder, "one", "describes only");
    }
    fs::write(folder.path().join("one"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_eq!(refusal(&folder, "", "git lfs pull"), ("one".into(), Some("a".into())));
    fs::write(folder.path().join("one"), "").unwrap();
    refusal(&folder, "one", "empty");
}

#[test]
fn a_folder_opens_only_if_its_checkpoint_is_plain_to_see() {
    let (a, b) = (shard(&["a"], "{}"), shard(&["b"], "{}"));
    let index = br#"{"weight_map": {"b": "x-00001-of-00001.safetensors"}}"#;
    let [usual, other, part] = [
        ("model.safetensors", &a[..]),
        ("adapter.safetensors", &a),
        ("x-00001-of-00001.safetensors", &b),
    ];
    assert_eq!(names(folder_of(&[usual, part, (INDEX, index)]).path()), ["a"]);
    assert_eq!(names(folder_of(&[other, part, ("x.safetensors.index.json", index)]).path()), ["b"]);
    assert_eq!(names(folder_of(&[other]).path()), ["a"]);
    refusal(&folder_of(&[part]), "", "but no model.safetensors.index.json");
    refusal(&folder_of(&[other, ("b.safetensors", &b)]), "", "name the one to open");
    refusal(&folder_of(&[("pytorch_model.bin", b"")]), "", "no .safetensors file");
    refusal(&folder_of(&[]), "missing", "No such file");
}

#[test]
fn a_stored_literal_of_version_1_opens() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/version-1.literal");
    let (checkpoint, value, bytes) = (
        Checkpoint::open(path).unwrap(),
        OwnedLiteral::load(path).unwrap(),
        fs::read(path).unwrap(),
    );
    assert_eq!(checkpoint.shape(), value.shape());
    for (tensor, leaf) in checkpoint.tensors().iter().zip(value.leaves()) {
        assert_eq!(
            bytes[tensor.bytes().start as usize..tensor.bytes().end as usize],
            *leaf.bytes()
        );
    }
}

//! A refusal names the leaf and both sides, changes nothing, and leaks nothing.

use bufferry::{
    DeviceOptions, Error, Literal, LiteralMut, Shape, ShapeError, StreamPolicy, Strides,
    TransferManager, TransferOptions,
};

use crate::rig::Rig;
use crate::support::{filled, refused, sample, shape};

const TREE: &str = "(u8[4], (f32[2,3], s32[]))";

fn shapes_that_differ(rig: &Rig) {
    let value = sample(TREE, 1);
    let mut buffer = rig.to_device(&value).unwrap();
    for (other, words) in [
        ("(u8[4], (f32[3,2], s32[]))", ["{1,0}", "f32[3,2]", "f32[2,3]"]),
        ("(u8[4], (f32[2,3], u32[]))", ["{1,1}", "u32[]", "s32[]"]),
        ("(u8[4], (f32[2,3]))", ["{1}", "1-tuple", "2-tuple"]),
        ("u8[4]", ["the structures differ", "u8[4]", "2-tuple"]),
    ] {
        let mut wrong = filled(other, 9);
        let up = refused!(rig.to_device_into(&wrong, &mut buffer), Error::Mismatch { .. });
        let down = rig.from_device_into(&buffer, &mut wrong.as_literal_mut());
        for message in [up, refused!(down, Error::Mismatch { .. })] {
            assert!(words.iter().all(|word| message.contains(word)), "{message}");
        }
        assert_eq!(wrong, filled(other, 9));
        assert_eq!(rig.from_device(&buffer).unwrap(), value);
    }
}

fn a_view_names_leaves_from_the_root(rig: &Rig) {
    let mut buffer = rig.to_device(&sample(TREE, 1)).unwrap();
    let upload = rig.to_device_into(&sample("(f32[2,3], u8[])", 1), buffer.view_mut([1]).unwrap());
    refused!(upload, Error::Mismatch { index, .. } if index[..] == [1, 1]);
    refused!(buffer.view([2]), Error::Shape(_));
    refused!(buffer.view([0, 0]), Error::Shape(_));
}

fn things_of_another_device(rig: &Rig) {
    let (other, value) = (rig.neighbour(), sample(TREE, 1));
    let mut theirs = other.to_device(&value).unwrap();
    let message = refused!(rig.from_device(&theirs), Error::WrongDevice { .. });
    for device in [rig.device(), other.device()] {
        assert!(message.contains(&format!("{device:#}")), "{message}");
    }
    refused!(rig.to_device_into(&sample(TREE, 2), &mut theirs), Error::WrongDevice { .. });
    refused!(rig.launch(&other.stream), Error::WrongDevice { .. });
    let merged =
        TransferOptions::default().stream_policy(StreamPolicy::Merged(other.stream.clone()));
    refused!(
        TransferManager::with_options(rig.device().clone(), merged),
        Error::WrongDevice { .. }
    );
    assert_eq!(other.from_device(&theirs).unwrap(), value);
}

fn memory_that_nothing_has_written(rig: &Rig) {
    let mut buffer = rig.allocate(&shape(TREE)).unwrap();
    rig.to_device_into(&sample("u8[4]", 1), buffer.view_mut([0]).unwrap()).unwrap();
    refused!(rig.from_device(&buffer), Error::Undefined { index } if index[..] == [1, 0]);
    refused!(rig.copy(&buffer).to(rig), Error::Undefined { .. });
    refused!(rig.identity(&rig.stream, &buffer), Error::Undefined { .. });
    assert_eq!(rig.from_device(buffer.view([0]).unwrap()).unwrap(), sample("u8[4]", 1));
}

fn no_memory_left(rig: &Rig) {
    let rig = rig.logical(DeviceOptions::default().memory_limit(4 << 20).pinned_limit(1 << 20));
    let error = rig.allocate(&shape("(u8[9], u8[2000000], u8[3000000])")).unwrap_err();
    assert!(matches!(&error, Error::Allocation { index, .. } if index[..] == [2]), "{error:?}");
    assert_eq!(error.out_of_memory().unwrap().limit, 4 << 20);
    assert_eq!(rig.stats().device.memory.in_use, 0);
    let message = refused!(rig.pinned_literal(&shape("u8[2000000]")), Error::Allocation { .. });
    assert!(message.contains("pinned_limit"), "{message}");

    let value = sample("u8[3000000]", 1);
    assert!(rig.from_device(&rig.to_device(&value).unwrap()).unwrap() == value);
}

fn sizes_that_no_machine_has(rig: &Rig) {
    assert!("f64[4611686018427387904]".parse::<Shape>().is_err());
    let vast = shape("u8[4611686018427387904]");
    refused!(rig.allocate(&vast), Error::Allocation { .. });
    refused!(rig.pinned_literal(&vast), Error::Allocation { .. });
    let broadcast = Literal::strided(&[1u8], [1 << 62], Strides::new(0, [0])).unwrap();
    refused!(rig.to_device(broadcast), Error::Allocation { .. });
}

fn forms_that_no_device_holds(rig: &Rig) {
    for leaf in ["f32[?]", "u8[4]{0:E(6)}", "pred[8]{0:E(1)}", "f32[4]{0:M(8)}"] {
        refused!(
            rig.allocate(&shape(&format!("(u8[], {leaf})"))),
            Error::Shape(ShapeError::Untransferable { index, .. }) if index[..] == [1]
        );
    }
    let opaque = rig.allocate(&shape("opaque[]")).unwrap();
    refused!(rig.from_device(&opaque), Error::Shape(ShapeError::Untransferable { .. }));
}

fn a_destination_that_overlaps_itself(rig: &Rig) {
    let (buffer, mut bytes) = (rig.produce("u8[2,2]", 1), [0u8; 3]);
    let download = LiteralMut::strided(&mut bytes, [2, 2], Strides::new(0, [1, 1]))
        .map_err(Error::from)
        .and_then(|mut overlapping| rig.from_device_into(&buffer, &mut overlapping));
    let message = refused!(download, Error::Literal(_));
    assert!(message.contains("overlap"), "{message}");
    assert_eq!(bytes, [0; 3]);
}

fn settings_that_cannot_work(rig: &Rig) {
    let options = TransferOptions::default;
    for (options, name) in [
        (options().staging_bytes(100), "staging_bytes"),
        (options().chunk_bytes(0), "chunk_bytes"),
        (options().threads(0), "threads"),
        (options().pooled_streams(0), "pooled_streams"),
        (options().feed_capacity(0), "feed_capacity"),
    ] {
        let manager = TransferManager::with_options(rig.device().clone(), options);
        assert!(refused!(manager, Error::Device(_)).contains(name));
    }
}

super::cases![
    shapes_that_differ,
    a_view_names_leaves_from_the_root,
    things_of_another_device,
    memory_that_nothing_has_written,
    no_memory_left,
    sizes_that_no_machine_has,
    forms_that_no_device_holds,
    a_destination_that_overlaps_itself,
    settings_that_cannot_work,
];

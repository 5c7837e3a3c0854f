//! From buffers to a checkpoint's files.

use std::fs;
use std::path::Path;

use bufferry::{
    ArrayShape, Checkpoint, DeviceGroup, Error, OwnedLiteral, PrimitiveType, Region, Save, Shape,
    Sharding, TransferOptions,
};
use fastrand::Rng;

use crate::files::{DTYPES, Folder, packed};
use crate::random;
use crate::rig::Rig;
use crate::support::{
    Pause, assert_waiting, filled, outcome, refused, sample, scramble, shape, soon,
};

/// A tensor's bytes, by a plain read.
fn bytes_in(path: &Path, name: &str) -> Vec<u8> {
    let checkpoint = Checkpoint::open(path).unwrap();
    let (tensor, bytes) =
        (checkpoint.tensor(name).unwrap(), checkpoint.tensor(name).unwrap().bytes());
    fs::read(tensor.path()).unwrap()[bytes.start as usize..bytes.end as usize].to_vec()
}

fn zeros_and_ones(mut value: OwnedLiteral) -> OwnedLiteral {
    if value.shape().as_array().unwrap().element_type() == PrimitiveType::Pred {
        value
            .leaves_mut()
            .flat_map(|leaf| leaf.into_bytes())
            .for_each(|byte| *byte = (*byte).min(1));
    }
    value
}

fn every_dtype_is_saved_row_major_from_any_layout(rig: &Rig) {
    let (rig, folder) =
        (rig.with(TransferOptions::default().staging_bytes(8 << 10).threads(2)), Folder::new());
    for seed in 0..3 {
        let random = &mut Rng::with_seed(seed);
        let tensors = DTYPES.map(|(element_type, name)| {
            let mut sizes = random::host_shape(random, 700).dimensions().to_vec();
            sizes.insert(random.usize(..=sizes.len()), 4);
            let host = ArrayShape::new(element_type, sizes).unwrap();
            let value = scramble(OwnedLiteral::zeroed(&host.clone().into()).unwrap(), seed);
            let device = match seed {
                0 => Shape::from(host).to_device_shape(),
                1 => random::practical_shape(random, &host).into(),
                _ => random::tiled_shape(random, &host).into(),
            };
            (name, rig.holding(&device.to_string(), &value), zeros_and_ones(value))
        });
        let (file, shards) = (folder.path("out.safetensors"), folder.path("shards"));
        for (path, mut save) in
            [(&file, Save::safetensors(&file)), (&shards, Save::shards(&shards, 20_000))]
        {
            tensors
                .iter()
                .for_each(|(name, buffer, _)| _ = save.add(&rig, buffer, [*name]).unwrap());
            save.metadata("seed", seed.to_string());
            outcome(&save.start().unwrap().durable).unwrap();
            let saved = Checkpoint::open(path).unwrap();
            assert_eq!(saved.metadata()["seed"], seed.to_string());
            for (name, buffer, value) in &tensors {
                let (tensor, array) =
                    (saved.tensor(name).unwrap(), value.shape().as_array().unwrap());
                assert_eq!(tensor.shape(), value.shape());
                assert!(
                    tensor.bytes().start.is_multiple_of(array.element_type().byte_width() as u64)
                );
                assert!(bytes_in(path, name) == packed(value), "seed {seed}: {}", buffer.shape());
            }
        }
    }
}

fn a_stored_literal_is_the_same_file_as_from_the_host(rig: &Rig) {
    let (rig, folder) = (rig.with_tiny_staging(), Folder::new());
    let mut dynamic =
        sample("(u8[3], (token[], f32[<=900,2]{0,1}, ()), u8[0], u8[<=0], pred[70], c128[100])", 1);
    dynamic.leaves_mut().nth(2).unwrap().dynamic_sizes_mut().unwrap()[0] = 700;
    let mut buffers =
        vec![rig.to_device(&dynamic).unwrap(), rig.to_device(sample("()", 1)).unwrap()];
    buffers.extend((0..30).map(|seed| {
        let random = &mut Rng::with_seed(seed);
        let host = random::host_shape(random, 2500);
        let value = scramble(OwnedLiteral::zeroed(&host.clone().into()).unwrap(), seed);
        rig.holding(&random::tiled_shape(random, &host).to_string(), &value)
    }));
    for buffer in buffers {
        outcome(&Save::stored_literal(folder.path("out"), &rig, &buffer).start().unwrap().durable)
            .unwrap();
        let (mut wanted, value) = (Vec::new(), rig.from_device(&buffer).unwrap());
        value.write_to(&mut wanted).unwrap();
        assert_eq!(OwnedLiteral::load(folder.path("out")).unwrap(), value);
        // What lies past a dynamic size means nothing.
        let is_same = fs::read(folder.path("out")).unwrap() == wanted;
        assert!(is_same || !buffer.shape().is_static(), "{}", buffer.shape());
    }
}

fn regions_and_shards_are_saved_as_whole_tensors(rig: &Rig) {
    let ([host, discrete], folder) = (rig.strangers(), Folder::new());
    let devices = [rig, &host, &discrete].map(|it| it.device().clone());
    let group =
        DeviceGroup::with_options(devices, TransferOptions::default().staging_bytes(8 << 10))
            .unwrap();
    let (value, path) = (sample("u16[50,70]", 1), folder.path("out.safetensors"));
    let [rows, columns] =
        [0, 1].map(|axis| group.to_devices(&value, Sharding::Split(axis)).unwrap());
    let (whole, region) = (rig.to_device(&value).unwrap(), Region::indices(1, [69, 0, 0, 5]));
    let mut save = Save::safetensors(&path);
    save.add_split(&group, &rows, 0, "rows")
        .unwrap()
        .add_split(&group, &columns, 1, "columns")
        .unwrap();
    save.add(rig, whole.region(&region).unwrap(), ["region"]).unwrap();
    refused!(save.add_split(&group, &rows, 1, "crosswise"), Error::InvalidUse(_));
    outcome(&save.start().unwrap().durable).unwrap();
    assert!(
        [bytes_in(&path, "rows"), bytes_in(&path, "columns")] == [packed(&value), packed(&value)]
    );
    let part = OwnedLiteral::from_literal(&value.as_literal().region(&region).unwrap()).unwrap();
    assert_eq!(bytes_in(&path, "region"), packed(&part));
}

fn a_save_follows_the_producer_and_a_later_write_follows_the_save(rig: &Rig) {
    let (folder, pause) = (Folder::new(), Pause::of(&rig.stream));
    let (mut buffer, path) = (rig.produce("u8[300000]", 7), folder.path("out.safetensors"));
    let mut save = Save::safetensors(&path);
    save.add(rig, &buffer, ["it"]).unwrap();
    let saving = save.start().unwrap();
    rig.to_device_into(filled("u8[300000]", 9), &mut buffer).unwrap();
    assert_waiting(&saving.released);
    assert!(!path.exists());
    pause.release();
    saving.released.wait().unwrap();
    outcome(&saving.durable).unwrap();
    assert!(bytes_in(&path, "it") == [7; 300_000]);
    assert_eq!(rig.from_device(&buffer).unwrap(), filled("u8[300000]", 9));
}

fn a_save_that_does_not_finish_leaves_the_earlier_checkpoint(rig: &Rig) {
    let (folder, sound) = (Folder::new(), rig.to_device(sample("u8[9]", 1)).unwrap());
    let path = folder.path("shards");
    let mut first = Save::shards(&path, 1);
    first.add(rig, &sound, ["sound"]).unwrap();
    outcome(&first.start().unwrap().durable).unwrap();
    for way in ["failed", "cancelled", "late"] {
        let ((promised, mut producer), mut save) =
            (rig.promise(&shape("u8[4]")).unwrap(), Save::shards(&path, 1));
        save.add(rig, &sound, ["other"]).unwrap().add(rig, &promised, ["promised"]).unwrap();
        if way == "late" {
            save.deadline(soon());
        }
        let saving = save.start().unwrap();
        match way {
            "failed" => {
                producer.fail([], "no luck").unwrap();
                let text = refused!(outcome(&saving.durable), Error::Tensor { .. });
                assert!(
                    text.contains(r#"tensor "promised""#) && text.contains("no luck"),
                    "{text}"
                );
            }
            "cancelled" => {
                saving.durable.cancel();
                refused!(outcome(&saving.durable), Error::Cancelled);
            }
            _ => _ = refused!(saving.durable.wait(), Error::TimedOut),
        }
        assert!(saving.released.wait().is_err());
        assert_eq!(bytes_in(&path, "sound"), packed(&sample("u8[9]", 1)));
        assert_eq!(fs::read_dir(&path).unwrap().count(), 2, "only the index and its shard");
    }
}

fn what_safetensors_cannot_hold_is_refused_by_name(rig: &Rig) {
    let folder = Folder::new();
    for (text, names, cause) in [
        ("(u8[1], s4[2])", ["a", "b"], "no such dtype"),
        ("(u8[1], u8[<=2])", ["a", "b"], "only static arrays"),
        ("(u8[1], token[])", ["a", "b"], "only static arrays"),
        ("(u8[1], f4e2m1fn[3])", ["a", "b"], "within a byte"),
        ("(u8[1], u8[1])", ["b", "b"], "taken"),
        ("(u8[1], u8[1])", ["a", "__metadata__"], "taken"),
    ] {
        let (buffer, mut save) =
            (rig.to_device(sample(text, 1)).unwrap(), Save::shards(folder.path("out"), 9));
        refused!(save.add(rig, &buffer, ["only one"]), Error::InvalidUse(_));
        save.add(rig, &buffer, names).unwrap();
        let text = refused!(save.start(), Error::Checkpoint(it) if it.tensor() == Some(names[1]));
        assert!(text.contains(cause) && !folder.path("out").exists(), "{text}");
    }
    let unwritten = rig.allocate(&shape("u8[1]")).unwrap();
    refused!(
        Save::stored_literal(folder.path("out"), rig, &unwritten).start(),
        Error::Undefined { .. }
    );
}

super::cases![
    every_dtype_is_saved_row_major_from_any_layout,
    a_stored_literal_is_the_same_file_as_from_the_host,
    regions_and_shards_are_saved_as_whole_tensors,
    a_save_follows_the_producer_and_a_later_write_follows_the_save,
    a_save_that_does_not_finish_leaves_the_earlier_checkpoint,
    what_safetensors_cannot_hold_is_refused_by_name,
];

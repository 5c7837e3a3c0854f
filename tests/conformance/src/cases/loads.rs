//! From a checkpoint's files to buffers.

use std::sync::mpsc;

use bufferry::relayout::is_castable;
use bufferry::{
    ArrayShape, BufferViewMut, CheckpointProblem, Error, Layout, Load, Operation, OwnedLiteral,
    PrimitiveType, ReadMode, Region, Route, Selection, Shape, Source, TransferOptions,
};
use fastrand::Rng;

use crate::files::{DTYPES, Folder};
use crate::random;
use crate::rig::Rig;
use crate::support::{
    Pause, assert_waiting, filled, in_good_time, outcome, put, refused, sample, scramble, shape,
    soon,
};

/// Slices, windows and lists of an array, each of the one before it.
fn random_regions(random: &mut Rng, array: &ArrayShape) -> Vec<Region> {
    let mut sizes = array.dimensions().to_vec();
    let count = if sizes.is_empty() || sizes.contains(&0) { 0 } else { random.usize(..3) };
    let region = |_| {
        let axis = if random.bool() { 0 } else { random.usize(..sizes.len()) };
        let size = sizes[axis];
        match random.u8(..3) {
            0 => {
                let start = random.usize(..size);
                sizes[axis] = random.usize(1..=size - start);
                Region::slice(axis, start..start + sizes[axis])
            }
            1 => {
                sizes[axis] = random.usize(1..=size);
                Region::indices(
                    axis,
                    Vec::from_iter((0..sizes[axis]).map(|_| random.usize(..size))),
                )
            }
            _ => {
                let starts =
                    Vec::from_iter(sizes.iter().map(|&size| random.usize(..size.div_ceil(3))));
                let steps = Vec::from_iter(sizes.iter().map(|_| random.usize(1..4)));
                for ((size, start), step) in sizes.iter_mut().zip(&starts).zip(&steps) {
                    *size = (*size - start).div_ceil(*step);
                }
                Region::window(starts, &sizes, steps)
            }
        }
    };
    (0..count).map(region).collect()
}

/// Loads a few forms of one tensor at once, and compares each with an upload, padding and all.
fn load_at_random(rig: &Rig, seed: u64, elements: usize) {
    let (random, folder) = (&mut Rng::with_seed(seed), Folder::new());
    let mut array = random::host_shape(random, elements);
    let is_safetensors = random.bool();
    if is_safetensors {
        // Half of the time, one of the three packed types or one that can be cast.
        let (element_type, _) =
            DTYPES[[random.usize(..22), [1, 1, 2, 14, 17][random.usize(..5)]][random.usize(..2)]];
        let mut sizes = array.dimensions().to_vec();
        if !(array.element_count() * element_type.bit_width() as usize).is_multiple_of(8) {
            sizes.insert(random.usize(..=sizes.len()), 4);
        }
        array = ArrayShape::new(element_type, sizes).unwrap();
    }
    let value = scramble(OwnedLiteral::zeroed(&array.clone().into()).unwrap(), seed);
    let (checkpoint, name) = match is_safetensors {
        true => (folder.safetensors(&[("odd", &sample("u8[3]", 1)), ("it", &value)]), "it"),
        false => (folder.stored_literal(&value), "{}"),
    };
    // A stored literal has each `pred` as 0 or 1.
    let value = if is_safetensors { value } else { OwnedLiteral::load(checkpoint.path()).unwrap() };

    let (mut load, mut wanted) = (Load::new(&checkpoint), Vec::new());
    for _ in 0..random.usize(1..4) {
        let regions = random_regions(random, &array);
        let part = regions.iter().fold(value.as_literal(), |part, it| part.region(it).unwrap());
        let mut selection = regions.iter().fold(Selection::tensor(name), Selection::region);
        let (mut host, mut source) = (part.shape().as_array().unwrap().clone(), Source::from(part));
        if is_castable(host.element_type()) && random.bool() {
            host = ArrayShape::new(PrimitiveType::F16, host.dimensions()).unwrap();
            (selection, source) =
                (selection.cast(PrimitiveType::F16), source.cast(PrimitiveType::F16));
        }
        let device = match random.u8(..4) {
            0 if host.element_count() < 3000 => random::tiled_shape(random, &host).into(),
            0 | 1 => random::practical_shape(random, &host).into(),
            _ => Shape::from(host).to_device_shape(),
        };
        let mut uploaded = rig.allocate(&device).unwrap();
        rig.to_device_into(source, &mut uploaded).unwrap();
        wanted.push((rig.device_bytes(&uploaded), device.clone(), regions));
        // Padding that the load leaves out would show these bytes.
        let len = device.as_array().unwrap().device_byte_size();
        rig.to_device(filled(&format!("u8[{len}]"), 0xa5))
            .unwrap()
            .definition_event()
            .wait()
            .unwrap();
        load.add(rig, selection.layout(device.as_array().unwrap().layout().clone())).unwrap();
    }
    load.read_mode([ReadMode::Auto, ReadMode::Direct][random.usize(..2)]);
    let (buffers, transfer) = load.start().unwrap();
    outcome(&transfer).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    for (buffer, (bytes, device, regions)) in buffers.iter().zip(wanted) {
        assert_eq!(*buffer.shape(), device);
        assert!(
            rig.device_bytes(buffer) == bytes,
            "seed {seed}: {regions:?} of {array} as {device}"
        );
    }
}

fn any_part_of_a_tensor_arrives_in_any_type_and_layout(rig: &Rig) {
    let tiny = rig.with(TransferOptions::default().staging_bytes(8 << 10).threads(2));
    (0..120).for_each(|seed| load_at_random(&tiny, seed, 2500));
    // These are long enough for gaps to be skipped, and for direct reads.
    let small = rig.with(TransferOptions::default().staging_bytes(1 << 20).threads(2));
    (200..215).for_each(|seed| load_at_random(&small, seed, 150_000));
}

fn every_dtype_loads_under_its_name(rig: &Rig) {
    let values = DTYPES.map(|(element_type, _)| sample(&format!("{element_type}[3,4]"), 1));
    let (named, folder) =
        (Vec::from_iter(DTYPES.iter().map(|it| it.1).zip(&values)), Folder::new());
    let checkpoint = folder.safetensors(&named);
    let all = rig.load(&checkpoint, Selection::all()).unwrap();
    for (name, value) in named {
        assert_eq!(
            rig.from_device(all.view([checkpoint.position(name).unwrap()]).unwrap()).unwrap(),
            *value
        );
    }
    let tree =
        Selection::tuple([Selection::tuple(["F4", "I64"]), "F32".into()]).cast(PrimitiveType::BF16);
    let tree = rig.load(&checkpoint, tree).unwrap();
    assert_eq!(*tree.shape(), shape("((f4e2m1fn[3,4]{1,0:E(4)}, s64[3,4]), bf16[3,4])"));
    tree.definition_event().wait().unwrap();
}

fn a_stored_literal_keeps_its_tree_and_its_dynamic_sizes(rig: &Rig) {
    let mut value =
        sample("(s4[3000], (token[], f32[<=900,2]{0,1}, ()), u8[0], u8[<=0], pred[])", 1);
    value.leaves_mut().nth(2).unwrap().dynamic_sizes_mut().unwrap()[0] = 700;
    let (folder, rig) = (Folder::new(), rig.with_tiny_staging());
    let checkpoint = folder.stored_literal(&value);
    assert_eq!(rig.from_device(&rig.load(&checkpoint, Selection::all()).unwrap()).unwrap(), value);
    assert_eq!(
        rig.from_device(&rig.load(&checkpoint, "{1,1}").unwrap()).unwrap(),
        value.subtree(&[1, 1]).unwrap()
    );
}

fn a_damaged_leaf_fails_alone_even_if_the_damage_is_outside_its_slice(rig: &Rig) {
    let (value, folder) = (sample("(u8[100], u8[5000], u8[100])", 1), Folder::new());
    let (rig, clean) = (rig.with_tiny_staging(), folder.stored_literal(&value));
    // In its elements, and in its padding.
    for at in [4000, 5001] {
        let mut bytes = std::fs::read(clean.path()).unwrap();
        bytes[clean.tensors()[1].bytes().start as usize + at] ^= 1;
        std::fs::write(folder.path("bad"), bytes).unwrap();
        let checkpoint = bufferry::Checkpoint::open(folder.path("bad")).unwrap();
        let slice = Selection::tensor("{1}").region(&Region::slice(0, 0..10));
        let buffer =
            rig.load(&checkpoint, Selection::tuple(["{0}".into(), slice, "{2}".into()])).unwrap();
        let text = refused!(rig.from_device(buffer.view([1]).unwrap()), Error::Checkpoint(it) if matches!(it.problem(), CheckpointProblem::Checksum));
        assert!(text.contains(r#"bad": tensor "{1}": "#), "{text}");
        for leaf in [0, 2] {
            assert_eq!(
                rig.from_device(buffer.view([leaf]).unwrap()).unwrap(),
                value.subtree(&[leaf]).unwrap()
            );
        }
    }
}

fn one_read_feeds_several_devices(rig: &Rig) {
    let (value, folder) = (sample("f32[600,1000]", 1), Folder::new());
    let checkpoint = folder.safetensors(&[("it", &value)]);
    let ([host, discrete], neighbour) = (rig.strangers(), rig.neighbour());
    let devices = [rig, &neighbour, &host, &discrete];
    let rows = |device: usize| Region::slice(0, 150 * device..150 * device + 150);
    let columns = |device: usize| Region::slice(1, 250 * device..250 * device + 250);
    for region in [&(|_| Region::slice(0, 0..600)) as &dyn Fn(usize) -> Region, &rows, &columns] {
        let (mut load, (sender, reports)) = (Load::new(&checkpoint), mpsc::channel());
        for (number, device) in devices.iter().enumerate() {
            assert_eq!(
                load.add(device, Selection::tensor("it").region(&region(number))).unwrap(),
                number
            );
        }
        load.on_progress(move |progress| {
            sender.send((progress.bytes, progress.total_bytes)).unwrap()
        });
        let (buffers, transfer) = load.start().unwrap();
        outcome(&transfer).unwrap();
        let reports = Vec::from_iter(reports.try_iter());
        assert!(
            reports.is_sorted() && reports.last() == Some(&(2_400_000, 2_400_000)),
            "{reports:?}"
        );
        for (number, (device, buffer)) in devices.iter().zip(&buffers).enumerate() {
            assert_eq!(
                device.from_device(buffer).unwrap(),
                value.as_literal().region(&region(number)).unwrap()
            );
        }
    }
    let route = if rig.is_discrete() { Route::Chunked } else { Route::InPlace };
    assert!(rig.stats().traffic(Operation::ToDevice, route).bytes >= 3_000_000);
}

fn tensors_go_into_regions_and_host_memory_that_exist(rig: &Rig) {
    let (rig, folder) = (rig.with_tiny_staging(), Folder::new());
    let (left, right) = (sample("u16[40,30]", 1), sample("u16[40,20]", 2));
    let checkpoint = folder.safetensors(&[("left", &left), ("right", &right)]);
    for layout in ["{1,0}", "{0,1}", "{1,0:T(8,16)}", "{1,0:S(5)}", "{0,1:S(6)}"] {
        let mut model = sample("u16[40,60]", 3);
        let mut fused = rig.holding(&format!("u16[40,60]{layout}"), &model);
        let regions = [Region::slice(1, 0..30), Region::slice(1, 35..55)];
        let mut load = Load::new(&checkpoint);
        let views = BufferViewMut::from(&mut fused).split(&regions).unwrap();
        views
            .into_iter()
            .zip(["left", "right"])
            .for_each(|(to, name)| load.add_into(&rig, name, to).unwrap());
        drop(load.start().unwrap());
        regions
            .iter()
            .zip([&left, &right])
            .for_each(|(at, it)| put(&mut model, at, &it.as_literal()));
        assert_eq!(rig.from_device(&fused).unwrap(), model, "{layout}");
    }
}

fn a_load_follows_the_readers_of_its_buffer(rig: &Rig) {
    let (old, new, folder) = (sample("u8[5000]", 1), sample("u8[5000]", 2), Folder::new());
    let (checkpoint, mut buffer) =
        (folder.safetensors(&[("it", &new)]), rig.to_device(&old).unwrap());
    buffer.definition_event().wait().unwrap();
    let pause = Pause::of(&rig.stream);
    let copy = rig.identity(&rig.stream, &buffer).unwrap();
    let mut load = Load::new(&checkpoint);
    load.add_into(rig, "it", &mut buffer).unwrap();
    let (_, transfer) = load.start().unwrap();
    assert_waiting(transfer.event());
    pause.release();
    assert_eq!(rig.from_device(&buffer).unwrap(), new);
    assert_eq!(rig.from_device(&copy).unwrap(), old);
}

fn a_leaf_that_waits_holds_up_no_other_and_keeps_its_value_if_the_load_is_stopped(rig: &Rig) {
    let (old, new, folder) = (sample("u8[5000]", 1), sample("u8[5000]", 2), Folder::new());
    let checkpoint = folder.safetensors(&[("first", &new), ("second", &new)]);
    for has_deadline in [false, true] {
        let ((mut promised, mut producer), mut load) =
            (rig.promise(old.shape()).unwrap(), Load::new(&checkpoint));
        load.add_into(rig, "first", &mut promised).unwrap();
        load.add(rig, Selection::all()).unwrap();
        if has_deadline {
            load.deadline(soon());
        }
        let (buffers, transfer) = load.start().unwrap();
        if has_deadline {
            refused!(transfer.wait(), Error::TimedOut);
        } else {
            buffers[0].definition_event().wait_deadline(in_good_time()).unwrap();
            assert_waiting(transfer.event());
            transfer.cancel();
            refused!(outcome(&transfer), Error::Cancelled);
        }
        producer.fill([], &old).unwrap();
        assert_eq!(rig.from_device(&promised).unwrap(), old);
    }
}

fn a_load_stops_between_two_chunks(rig: &Rig) {
    if !rig.is_discrete() {
        return;
    }
    let (rig, value, folder) =
        (rig.with_one_narrow_stream(), sample("u8[50000]", 1), Folder::new());
    let checkpoint = folder.safetensors(&[("first", &value), ("second", &value)]);
    let (old, (sender, reports)) = (sample("(u8[50000], u8[50000])", 2), mpsc::channel());
    // The second has padding, which is zeroed only when its turn comes.
    let mut buffer = rig.holding("(u8[50000], u8[50000]{0:T(128)})", &old);
    buffer.definition_event().wait().unwrap();
    let (pause, mut load) = (Pause::of(&rig.stream), Load::new(&checkpoint));
    load.add_into(&rig, Selection::all(), &mut buffer).unwrap();
    load.on_progress(move |progress| _ = sender.send(progress.bytes));
    let (_, transfer) = load.start().unwrap();
    assert!(reports.recv().unwrap() > 0);
    transfer.cancel();
    refused!(outcome(&transfer), Error::Cancelled);
    assert!(reports.iter().all(|bytes| bytes <= 4 << 10), "it read more than its staging holds");
    pause.release();
    refused!(rig.from_device(buffer.view([0]).unwrap()), Error::Cancelled);
    assert_eq!(rig.from_device(buffer.view([1]).unwrap()).unwrap(), old.subtree(&[1]).unwrap());
}

fn a_refusal_names_the_tensor_and_changes_nothing(rig: &Rig) {
    let (value, folder) = (sample("s32[4,6]", 1), Folder::new());
    let checkpoint = folder.safetensors(&[("it", &value)]);
    let it = || Selection::tensor("it");
    for (selection, cause) in [
        (it().region(&Region::slice(0, 2..5)), "2..5"),
        (it().region(&Region::reshape([24])), "a slice, a window or indices"),
        (it().cast(PrimitiveType::F16), "cannot be cast"),
        (it().layout(Layout::row_major(3)), "layout"),
    ] {
        let text = refused!(rig.load(&checkpoint, selection), Error::Tensor { .. });
        assert!(
            text.contains(r#"in.safetensors": tensor "it": "#) && text.contains(cause),
            "{text}"
        );
    }
    assert!(refused!(rig.load(&checkpoint, "other"), Error::Checkpoint(_)).contains(r#""other""#));
    refused!(
        rig.load(&checkpoint, Selection::all().layout(Layout::row_major(2))),
        Error::InvalidUse(_)
    );
    refused!(Load::new(&checkpoint).start(), Error::InvalidUse(_));

    let old = sample("s32[4,6]", 2);
    let [mut sound, mut frozen] = [(); 2].map(|()| rig.to_device(&old).unwrap());
    let [mut wide, mut pair] =
        ["s32[4,7]", "(s32[4,6], s32[4,6])"].map(|it| rig.allocate(&shape(it)).unwrap());
    let mut other_pair = rig.allocate(pair.shape()).unwrap();
    frozen.freeze();
    let mut load = Load::new(&checkpoint);
    refused!(load.add_into(rig, "it", &mut wide), Error::Tensor { cause, .. } if matches!(**cause, Error::Mismatch { .. }));
    refused!(load.add_into(rig, "it", &mut pair), Error::Tensor { .. });
    refused!(load.add_into(rig, Selection::all(), &mut other_pair), Error::Mismatch { .. });
    load.add_into(rig, "it", &mut sound).unwrap();
    load.add_into(rig, "it", &mut frozen).unwrap();
    refused!(load.start(), Error::ReadOnly { .. });
    assert_eq!(rig.from_device(&sound).unwrap(), old);
}

super::cases![
    any_part_of_a_tensor_arrives_in_any_type_and_layout,
    every_dtype_loads_under_its_name,
    a_stored_literal_keeps_its_tree_and_its_dynamic_sizes,
    a_damaged_leaf_fails_alone_even_if_the_damage_is_outside_its_slice,
    one_read_feeds_several_devices,
    tensors_go_into_regions_and_host_memory_that_exist,
    a_load_follows_the_readers_of_its_buffer,
    a_leaf_that_waits_holds_up_no_other_and_keeps_its_value_if_the_load_is_stopped,
    a_load_stops_between_two_chunks,
    a_refusal_names_the_tensor_and_changes_nothing,
];

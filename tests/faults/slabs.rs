//! Freeing a leaf frees its bytes, whoever its neighbours in a slab are.

use bufferry::testing::Call;
use bufferry::{DeviceOptions, Literal, OwnedLiteral, ShapedBuffer, TransferOptions};

use crate::rig::*;

/// A tuple of the bytes, cut into leaves of these sizes.
fn tree<'a>(mut data: &'a [u8], sizes: impl IntoIterator<Item = usize>) -> Literal<'a> {
    Literal::tuple(sizes.into_iter().map(|len| row(data.split_off(..len).unwrap()))).unwrap()
}

fn holding(rig: &Rig, tree: Literal<'_>) -> ShapedBuffer {
    let buffer = rig.to_device(tree).unwrap();
    buffer.definition_event().wait().unwrap();
    buffer
}

fn in_use(rig: &Rig) -> usize {
    rig.stats().device.memory.in_use
}

#[test]
fn one_small_leaf_can_be_kept_from_each_of_many_trees() {
    let data = pattern(MIB, 1);
    for (limit, kept_leaf) in
        [MIB, 64 * MIB, 16 << 30].into_iter().flat_map(|it| [(it, 0), (it, 7), (it, 16)])
    {
        let rig =
            Rig::with(DeviceOptions::default().memory_limit(limit), TransferOptions::default());
        let step = tree(&data, (0..17).map(|leaf| if leaf == kept_leaf { 4 } else { 40_000 }));
        let keep = |_| holding(&rig, step.clone()).take([kept_leaf]).unwrap();
        let kept: Vec<_> = (0..200).map(keep).collect();
        eventually(|| in_use(&rig) == 200 * 256);
        // Whole slabs would be 128 MB.
        assert!(rig.stats().device.memory.peak_reserved <= 24 * MIB, "{:?}", rig.stats().device);
        assert!(kept.iter().all(|leaf| rig.read(leaf) == data[kept_leaf * 40_000..][..4]));
    }
}

#[test]
fn each_way_to_part_a_leaf_from_its_neighbours_frees_the_rest() {
    let (rig, data) = (Rig::new(), pattern(3 * KIB, 1));
    let three = || holding(&rig, tree(&data, [KIB; 3]));
    let ways: [&dyn Fn() -> Box<dyn Send>; 4] = [
        &|| Box::new(three().take([1]).unwrap()),
        &|| {
            let mut single = rig.holding(&data[..KIB]);
            three().swap([1], &mut single).unwrap();
            Box::new(single)
        },
        &|| Box::new(three().view([1]).unwrap().export().unwrap()),
        &|| {
            let (mut buffer, mut launch) = (three(), rig.launch(&rig.stream()).unwrap());
            launch.donate(buffer.view_mut([1]).unwrap()).unwrap();
            Box::new(launch.run(|_, _| {}).unwrap())
        },
    ];
    for way in ways {
        let kept = way();
        eventually(|| in_use(&rig) == KIB);
        drop(kept);
        eventually(|| in_use(&rig) == 0);
    }
}

#[test]
fn a_producer_lets_go_of_a_finished_leaf_that_has_been_taken() {
    let (rig, data) = (Rig::new(), pattern(3 * KIB, 1));
    let (mut buffer, mut producer) = rig.promise(tree(&data, [KIB; 3]).shape()).unwrap();
    drop(buffer.take([1]).unwrap());
    assert_eq!(in_use(&rig), 3 * KIB);
    producer.fill([1], row(&data[..KIB])).unwrap();
    eventually(|| in_use(&rig) == 2 * KIB);
    for leaf in [2, 0] {
        producer.fill([leaf], row(&data[leaf * KIB..][..KIB])).unwrap();
        assert!(rig.read(buffer.view([leaf]).unwrap()) == data[leaf * KIB..][..KIB]);
    }
}

#[test]
fn work_on_a_whole_slab_guards_its_dropped_parts() {
    let [old, new] = [1, 2].map(|seed| pattern(30 * KIB, seed));
    // The first download is still a job when its buffer goes. The second has long been issued.
    for staging in [64 * KIB, 8 * MIB] {
        let options = TransferOptions::default().staging_bytes(staging);
        let rig = Rig::with(DeviceOptions::default().memory_limit(30 * KIB), options);
        let mut buffer = holding(&rig, tree(&old, [2 * KIB; 15]));
        let (hold, download) = (rig.backend.hold_next(), rig.from_device_async(&buffer));
        settle();
        let kept = buffer.take([14]).unwrap();
        drop(buffer);
        let upload = |_| rig.to_device(OwnedLiteral::from_literal(&row(&new[..2 * KIB])).unwrap());
        let later: Vec<_> = (0..14).map(|nth| upload(nth).unwrap()).collect();
        settle();
        hold.release();
        assert!(bytes_of(&download.wait().unwrap()) == old);
        assert!(rig.read(&kept) == old[28 * KIB..]);
        assert!(later.iter().all(|buffer| rig.read(buffer) == new[..2 * KIB]));
    }
}

#[test]
fn a_subtree_that_is_taken_still_travels_as_one_copy() {
    let (rig, data) = (Rig::new(), pattern(300, 1));
    let subtrees = Literal::tuple(data.chunks(100).map(|part| tree(part, [4; 25]))).unwrap();
    let taken = holding(&rig, subtrees).take([1]).unwrap();
    let before = rig.calls(Call::Enqueue);
    assert!(rig.read(&taken) == data[100..200]);
    assert_eq!(rig.calls(Call::Enqueue), before + 1);
}

#[test]
fn leaves_may_be_taken_and_exported_in_any_order() {
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let options = TransferOptions::default().small_leaf_bytes(KIB);
        let (rig, data) = (Rig::with(DeviceOptions::default(), options), pattern(MIB, seed));
        let sizes: Vec<_> = (0..300).map(|_| [0, 4, 256, 700, 2000][random.usize(..5)]).collect();
        let bytes = |leaf: usize| &data[sizes[..leaf].iter().sum()..][..sizes[leaf]];
        let mut buffer = holding(&rig, tree(&data, sizes.iter().copied()));
        let mut order: Vec<_> = (0..sizes.len()).collect();
        random.shuffle(&mut order);
        let (mut taken, mut exports, mut kept_bytes) = (Vec::new(), Vec::new(), 0);
        for leaf in order {
            match random.u8(..4) {
                0 => taken.push((leaf, buffer.take([leaf]).unwrap())),
                1 => exports.push(buffer.view([leaf]).unwrap().export().unwrap()),
                fate => {
                    drop((fate == 2).then(|| buffer.take([leaf]).unwrap()));
                    continue;
                }
            }
            kept_bytes += sizes[leaf].next_multiple_of(256);
        }
        drop(buffer);
        eventually(|| in_use(&rig) == kept_bytes);
        let _overwrites: Vec<_> = (0..500).map(|_| rig.holding(&[0; 256])).collect();
        assert!(taken.iter().all(|(leaf, buffer)| rig.read(buffer) == bytes(*leaf)));
    }
}

//! Order and failure within one leaf.

use bufferry::{BufferViewMut, Destination, Error, Producer, Region, ShapedBuffer, Transfer};

use crate::rig::Rig;
use crate::support::{Pause, assert_waiting, filled, outcome, refused, shape};

fn rows(range: std::ops::Range<usize>) -> Region {
    Region::slice(0, range)
}

/// Pairs of regions of `u8[8,4]` that share no byte, although all but the first interleave.
fn disjoint() -> [[Region; 2]; 4] {
    [
        [rows(0..4), rows(4..8)],
        [Region::slice(1, 0..1), Region::slice(1, 1..4)],
        [Region::indices(0, [7, 0, 3]), Region::indices(0, [6, 1, 2, 4])],
        [Region::window([0, 0], [4, 2], [2, 2]), Region::indices(0, [5, 1])],
    ]
}

/// A write of a region that stays pending until its producer acts.
fn pending(rig: &Rig, buffer: &mut ShapedBuffer, region: &Region) -> (Transfer, Producer) {
    let (page, producer) = rig.promise(buffer.region(region).unwrap().shape()).unwrap();
    (rig.copy(&page).over(rig, buffer.region_mut(region).unwrap()).unwrap(), producer)
}

fn spoil(rig: &Rig, buffer: &mut ShapedBuffer, region: &Region) {
    let (write, producer) = pending(rig, buffer, region);
    drop(producer);
    refused!(outcome(&write), Error::Abandoned);
}

fn fill(rig: &Rig, buffer: &mut ShapedBuffer, region: &Region, byte: u8) -> Transfer {
    let part = buffer.region_mut(region).unwrap();
    rig.to_device_into(filled(&part.as_view().shape().to_string(), byte), part).unwrap()
}

#[track_caller]
fn assert_holds(rig: &Rig, buffer: &ShapedBuffer, region: &Region, byte: u8) {
    let read = rig.from_device_async(buffer.region(region).unwrap());
    outcome(&read).unwrap_or_else(|error| panic!("{region}: {error}"));
    assert!(
        read.wait().unwrap().to_vec::<u8>(&[]).unwrap().iter().all(|it| *it == byte),
        "{region}"
    );
}

fn a_pending_write_holds_up_only_its_own_bytes(rig: &Rig) {
    for [ours, theirs] in disjoint() {
        let mut buffer = rig.to_device(filled("u8[8,4]", 1)).unwrap();
        let (_, mut producer) = pending(rig, &mut buffer, &ours);
        outcome(&fill(rig, &mut buffer, &theirs, 2)).unwrap();
        assert_holds(rig, &buffer, &theirs, 2);

        let (part, all) =
            (rig.from_device_async(buffer.region(&ours).unwrap()), rig.from_device_async(&buffer));
        assert_waiting(part.event());
        assert_waiting(all.event());
        let value = filled(&producer.shape().to_string(), 3);
        producer.fill([], &value).unwrap();
        assert_eq!(part.wait().unwrap(), value);
        assert_eq!(all.wait().unwrap().as_literal().region(&ours).unwrap(), value);
    }
}

fn a_read_holds_up_only_writes_of_its_own_bytes(rig: &Rig) {
    for [ours, theirs] in disjoint() {
        let (mut buffer, pause) =
            (rig.to_device(&filled("u8[8,4]", 1)).unwrap(), Pause::of(&rig.stream));
        let mut launch = rig.launch(&rig.stream).unwrap();
        launch.read(buffer.region(&ours).unwrap()).unwrap();
        // SAFETY: it has no outputs.
        unsafe { launch.commit() }.unwrap();
        outcome(&fill(rig, &mut buffer, &theirs, 2)).unwrap();
        let overwrite = fill(rig, &mut buffer, &ours, 3);
        assert_waiting(overwrite.event());
        pause.release();
        assert_holds(rig, &buffer, &ours, 3);
    }
}

fn a_failure_spoils_only_its_region_until_that_is_overwritten(rig: &Rig) {
    for [ours, theirs] in disjoint() {
        let mut buffer = rig.to_device(filled("u8[8,4]", 1)).unwrap();
        spoil(rig, &mut buffer, &ours);
        assert_holds(rig, &buffer, &theirs, 1);
        fill(rig, &mut buffer, &theirs, 2);
        refused!(rig.from_device(buffer.region(&ours).unwrap()), Error::Abandoned);
        refused!(rig.from_device(&buffer), Error::Abandoned);
        fill(rig, &mut buffer, &ours, 3);
        assert_holds(rig, &buffer, &ours, 3);
        rig.from_device(&buffer).unwrap();
    }
}

fn a_failed_leaf_is_mended_piece_by_piece(rig: &Rig) {
    for axis in [0, 1] {
        let mut buffer = rig.to_device(filled("u8[40,40]", 1)).unwrap();
        spoil(rig, &mut buffer, &rows(0..40));
        for index in (0..40).map(|turn| turn * 7 % 40) {
            refused!(rig.from_device(&buffer), Error::Abandoned);
            let line = Region::slice(axis, index..index + 1);
            refused!(rig.from_device(buffer.region(&line).unwrap()), Error::Abandoned);
            fill(rig, &mut buffer, &line, 2);
            assert_holds(rig, &buffer, &line, 2);
        }
        assert_holds(rig, &buffer, &rows(0..40), 2);
    }
}

fn a_cancelled_write_leaves_old_values_and_old_failures(rig: &Rig) {
    for over in [rows(0..8), rows(1..6), rows(2..5)] {
        let mut buffer = rig.to_device(filled("u8[8,4]", 1)).unwrap();
        spoil(rig, &mut buffer, &rows(1..4));
        fill(rig, &mut buffer, &rows(3..5), 2);
        let [(first, _a), (second, _b)] = [(); 2].map(|()| pending(rig, &mut buffer, &over));
        // Enough other work for the log to be pruned meanwhile.
        (0..40).for_each(|_| drop(buffer.definition_event()));
        let [bad, good] =
            [rows(2..3), rows(3..5)].map(|it| rig.from_device_async(buffer.region(&it).unwrap()));
        assert_waiting(good.event());
        for write in [second, first] {
            write.cancel();
            refused!(outcome(&write), Error::Cancelled);
        }
        refused!(outcome(&bad), Error::Abandoned);
        assert_eq!(good.wait().unwrap(), filled("u8[2,4]", 2));
        refused!(rig.from_device(buffer.region(&rows(2..3)).unwrap()), Error::Abandoned);
        assert_holds(rig, &buffer, &rows(3..5), 2);
        assert_holds(rig, &buffer, &rows(5..8), 1);
    }
}

fn a_write_after_a_cancelled_one_still_follows_earlier_work(rig: &Rig) {
    let mut buffer = rig.to_device(&filled("u8[8,4]", 1)).unwrap();
    let export = buffer.region(&rows(2..3)).unwrap().export().unwrap();
    let cancelled = fill(rig, &mut buffer, &rows(0..4), 2);
    cancelled.cancel();
    refused!(outcome(&cancelled), Error::Cancelled);
    let later = fill(rig, &mut buffer, &rows(2..6), 3);
    assert_waiting(later.event());
    drop(export);
    assert_holds(rig, &buffer, &rows(2..6), 3);
    assert_holds(rig, &buffer, &rows(0..2), 1);
}

fn threads_write_disjoint_regions_at_once(rig: &Rig) {
    let mut buffer = rig.allocate_zeroed(&shape("u8[64,4]")).unwrap();
    let columns = [0, 1, 2, 3].map(|column| Region::slice(1, column..column + 1));
    std::thread::scope(|threads| {
        for (byte, mut part) in (1..).zip(BufferViewMut::from(&mut buffer).split(&columns).unwrap())
        {
            threads.spawn(move || {
                for turn in (0..20).rev() {
                    let value = filled("u8[64,1]", byte + 4 * turn);
                    rig.to_device_into(&value, &mut part).unwrap();
                    assert_eq!(rig.from_device(&part).unwrap(), value);
                }
            });
        }
    });
    assert_eq!(rig.device_bytes(&buffer), [1, 2, 3, 4].repeat(64));
}

fn a_failed_download_touches_only_its_region_of_the_host(rig: &Rig) {
    let (mut launch, pause) = (rig.launch(&rig.stream).unwrap(), Pause::of(&rig.stream));
    let output = launch.output(&shape("u8[2,8192]")).unwrap();
    let pages = launch.take_output(&output).unwrap();
    let to =
        Destination::from(rig.pinned(&filled("u8[4,8192]", 9))).region(&Region::indices(0, [3, 1]));
    let mut download = rig.download(&pages, to);
    launch.fail("no kernel");
    pause.release();
    refused!(outcome(&download), Error::Producer(_));
    let pool = download.take_back().unwrap();
    assert!(
        pool.as_literal().region(&Region::indices(0, [0, 2])).unwrap() == filled("u8[2,8192]", 9)
    );
}

fn an_empty_region_waits_for_nothing(rig: &Rig) {
    let (mut buffer, _producer) = rig.promise(&shape("u8[8,4]")).unwrap();
    assert_holds(rig, &buffer, &Region::indices(0, []), 0);
    outcome(&fill(rig, &mut buffer, &rows(3..3), 1)).unwrap();
    assert_waiting(&buffer.definition_event());
}

fn a_write_of_padding_follows_a_read_of_it(rig: &Rig) {
    let mut buffer = rig.produce("u8[4,3,3]{2,1,0:T(2,2)}", 1);
    let stream = rig.new_stream();
    let mut reader = rig.launch(&stream).unwrap();
    reader.read(buffer.region(&Region::indices(0, [0, 2])).unwrap()).unwrap();
    // It has all the elements of that read, but cuts their tiles.
    let planes = buffer.region_mut(&Region::indices(0, [0, 2, 3])).unwrap();
    let elements = planes.region(&Region::indices(1, [2, 1, 0])).unwrap();
    rig.to_device_into(filled("u8[3,3,3]", 2), elements).unwrap();
    let padding = BufferViewMut::from(&mut buffer).bytes(15..16).unwrap();
    let write = rig.to_device_into(filled("u8[1]", 3), padding).unwrap();
    assert_waiting(write.event());
    reader.cancel();
    outcome(&write).unwrap();
}

super::cases![
    a_write_of_padding_follows_a_read_of_it,
    an_empty_region_waits_for_nothing,
    a_pending_write_holds_up_only_its_own_bytes,
    a_read_holds_up_only_writes_of_its_own_bytes,
    a_failure_spoils_only_its_region_until_that_is_overwritten,
    a_failed_leaf_is_mended_piece_by_piece,
    a_cancelled_write_leaves_old_values_and_old_failures,
    a_write_after_a_cancelled_one_still_follows_earlier_work,
    threads_write_disjoint_regions_at_once,
    a_failed_download_touches_only_its_region_of_the_host,
];

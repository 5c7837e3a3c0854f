//! Buffers that are handed out before their data exists.

use bufferry::{Error, Literal};

use crate::rig::Rig;
use crate::support::{assert_waiting, filled, refused, sample, shape};

const TREE: &str = "(f32[2,3], (u8[5], u8[300000]))";

fn consumers_go_on_leaf_by_leaf(rig: &Rig) {
    let (value, (buffer, mut producer)) = (sample(TREE, 1), rig.promise(&shape(TREE)).unwrap());
    let (whole, first) =
        (rig.from_device_async(&buffer), rig.from_device_async(buffer.view([0]).unwrap()));
    let copy = rig.copy(&buffer).to(rig).unwrap();
    assert_waiting(first.event());
    let stats = rig.stats();
    assert_eq!(
        (stats.parked, stats.download_staging.reserved, stats.download_streams.leased),
        (3, 0, 0)
    );

    producer.fill([0], value.subtree(&[0]).unwrap()).unwrap();
    assert_eq!(first.wait().unwrap(), value.subtree(&[0]).unwrap());
    assert_waiting(whole.event());
    producer.fill([1], value.subtree(&[1]).unwrap()).unwrap();
    assert!(whole.wait().unwrap() == value);
    assert!(rig.from_device(&copy).unwrap() == value);
}

fn chunks_come_in_any_order_and_gaps_become_zeros_on_request(rig: &Rig) {
    rig.produce("u8[10]", 0xFF).definition_event().wait().unwrap();
    let (buffer, mut producer) = rig.promise(&shape("u16[5]")).unwrap();
    for (offset, bytes) in [(6, [1u8, 2]), (1, [3, 4]), (2, [5, 6])] {
        producer.write([], offset, Literal::array(&bytes, [2]).unwrap()).unwrap();
    }
    assert_waiting(&buffer.definition_event());
    producer.finish_with_zeros([]).unwrap();
    assert_eq!(rig.device_bytes(&buffer), [0, 3, 5, 6, 0, 0, 1, 2, 0, 0]);
}

fn a_missing_chunk_finishes_nothing(rig: &Rig) {
    let (buffer, mut producer) = rig.promise(&shape("(u8[1], u16[3])")).unwrap();
    for (leaf, offset, piece) in [(0, 0, "u8[1]"), (1, 4, "u8[2]"), (1, 0, "u8[3]")] {
        producer.write([leaf], offset, filled(piece, 7)).unwrap();
    }
    refused!(producer.finish([]), Error::InvalidUse(why) if why.contains("{1}") && why.contains("3..4"));
    assert_waiting(&buffer.view([0]).unwrap().definition_event());
    producer.write([1], 3, filled("u8[1]", 7)).unwrap();
    producer.finish([]).unwrap();
    assert_eq!(rig.from_device(&buffer).unwrap(), filled("(u8[1], u16[3])", 7));
}

fn only_padding_may_be_left_out(rig: &Rig) {
    // `x` marks the device bytes that hold an element, a part of one, or a dynamic size.
    for (text, bytes) in [
        ("u8[2,3]{1,0:T(4)}", "xxx.xxx."),
        ("u16[3,1]{1,0:T(2,2)}", "xx..xx..xx......"),
        ("s4[3]{0:L(8)E(4)}", "xx.."),
        ("u1[9]{0:L(32)E(1)}", "xx.."),
        ("u8[<=3]{0:L(4)}", "xxx.xxxx"),
    ] {
        for (missing, mark) in bytes.char_indices() {
            let (buffer, mut producer) = rig.promise(&shape(text)).unwrap();
            for offset in (0..bytes.len()).filter(|&offset| offset != missing) {
                producer.write([], offset, filled("u8[1]", 1)).unwrap();
            }
            assert_eq!(producer.finish([]).is_ok(), mark == '.', "byte {missing} of {text}");
            if mark == '.' {
                assert_eq!(rig.device_bytes(&buffer)[missing], 0);
            }
        }
    }
}

fn a_refused_piece_leaves_the_promise_open(rig: &Rig) {
    let ((buffer, mut producer), piece) =
        (rig.promise(&shape("u8[4]")).unwrap(), filled("u8[3]", 1));
    refused!(producer.fill([], &piece), Error::Mismatch { .. });
    refused!(producer.write([], 2, &piece), Error::Range { .. });
    refused!(producer.write([], usize::MAX, &piece), Error::Range { .. });
    producer.fill([], &filled("u8[4]", 2)).unwrap();
    refused!(producer.write([], 0, &piece), Error::InvalidUse(_));
    refused!(producer.fail([], "too late"), Error::InvalidUse(_));
    assert_eq!(rig.from_device(&buffer).unwrap(), filled("u8[4]", 2));
}

fn failed_and_forgotten_leaves_fail_their_readers(rig: &Rig) {
    let (buffer, mut producer) = rig.promise(&shape("(u8[1], u8[1], u8[1])")).unwrap();
    let [kept, failed, forgotten] =
        [0, 1, 2].map(|leaf| rig.from_device_async(buffer.view([leaf]).unwrap()));
    producer.fill([0], filled("u8[1]", 1)).unwrap();
    producer.fail([1], std::io::Error::other("the disk is gone")).unwrap();
    drop(producer);
    assert_eq!(kept.wait().unwrap(), filled("u8[1]", 1));
    refused!(failed.wait(), Error::Producer(cause) if cause.is::<std::io::Error>());
    refused!(forgotten.wait(), Error::Abandoned);
}

fn an_overwrite_follows_the_promise_and_its_readers(rig: &Rig) {
    let (mut buffer, mut producer) = rig.promise(&shape(TREE)).unwrap();
    let reader = rig.from_device_async(&buffer);
    assert_waiting(rig.to_device_into(&filled(TREE, 2), &mut buffer).unwrap().event());
    producer.fill([], filled(TREE, 1)).unwrap();
    assert!(reader.wait().unwrap() == filled(TREE, 1));
    assert!(rig.from_device(&buffer).unwrap() == filled(TREE, 2));
}

super::cases![
    consumers_go_on_leaf_by_leaf,
    chunks_come_in_any_order_and_gaps_become_zeros_on_request,
    a_missing_chunk_finishes_nothing,
    only_padding_may_be_left_out,
    a_refused_piece_leaves_the_promise_open,
    failed_and_forgotten_leaves_fail_their_readers,
    an_overwrite_follows_the_promise_and_its_readers,
];

//! What a refusal says, and what it gives back.

use bufferry::testing::Call;
use bufferry::{Error, FaultKind, MemoryKind, OwnedLiteral};

use crate::rig::*;

#[test]
fn a_pools_block_cannot_be_imported_to_read_its_last_owners_bytes() {
    let rig = Rig::new();
    let kinds =
        [(MemoryKind::Device, 0), (MemoryKind::PinnedHost, 5), (MemoryKind::UnpinnedHost, 6)];
    for (kind, space) in kinds {
        let block = rig.device().memory(kind).allocate(16).unwrap();
        let error = rig.import(&shape(&format!("u8[16]{{0:S({space})}}")), [block], None);
        let message = error.unwrap_err().to_string();
        assert!(message.contains("use TransferManager::allocate"), "{message}");
        assert_eq!(rig.device().memory(kind).stats().in_use, 0);
    }
}

/// Where a literal's bytes are, which tells it from a copy.
fn place(literal: &OwnedLiteral) -> *const u8 {
    literal.leaves().next().unwrap().bytes().as_ptr()
}

fn literals(rig: &Rig, data: &[u8]) -> [OwnedLiteral; 2] {
    [OwnedLiteral::from_literal(&row(data)).unwrap(), pinned_row(rig, data).unwrap()]
}

#[test]
fn a_refused_download_gives_its_literal_back_as_it_was() {
    let (rig, other) = (Rig::new(), Rig::new());
    let unwritten = rig.allocate(&shape("u8[8]")).unwrap();
    for buffer in [rig.holding(&[1; 9]), other.holding(&[1; 8]), unwritten] {
        for literal in literals(&rig, &[7; 8]) {
            let (given, mut download) =
                (place(&literal), rig.from_device_into_owned(&buffer, literal));
            assert!(matches!(download.status(), Some(Err(_))));
            let literal = download.take_back().unwrap();
            assert_eq!((place(&literal), bytes_of(&literal)), (given, vec![7; 8]));
            assert!(download.take_back().is_none());
        }
    }
}

#[test]
fn a_failed_download_gives_its_literal_back_once_it_has_ended() {
    let (rig, data) = (Rig::tiny(), pattern(20 * KIB, 1));
    let sound = rig.holding(&data);
    for call in [None, Some(Call::Enqueue), Some(Call::Execute)] {
        for literal in literals(&rig, &vec![0; data.len()]) {
            let (buffer, mut producer) = rig.promise(sound.shape()).unwrap();
            let (given, mut download) =
                (place(&literal), rig.from_device_into_owned(&buffer, literal));
            assert!(download.take_back().is_none());
            match call {
                None => producer.fail([], "the shard is missing").unwrap(),
                Some(call) => {
                    producer.write([], 0, row(&data)).unwrap().wait().unwrap();
                    rig.backend.inject(call, 1, FaultKind::Failed);
                    producer.finish([]).unwrap();
                }
            }
            download.event().wait().unwrap_err();
            let literal = download.take_back().unwrap();
            assert_eq!(place(&literal), given);
            assert!(bytes_of(&rig.from_device_into_owned(&sound, literal).wait().unwrap()) == data);
        }
    }
}

#[test]
fn a_producers_failure_names_its_leaf_to_every_dependent() {
    let rig = Rig::new();
    let (tree, mut producer) = rig.promise(&shape("(u8[], (u8[], u8[]))")).unwrap();
    let parked = rig.from_device_async(&rig.copy(&tree).to(&rig).unwrap());
    producer.finish([0]).and(producer.finish([1, 0])).unwrap();
    producer.fail([1, 1], "the shard is missing").unwrap();
    for outcome in [parked.wait(), rig.from_device(&tree), rig.from_device(tree.view([1]).unwrap())]
    {
        let message = outcome.unwrap_err().to_string();
        assert_eq!(message, "the producer of {1,1} failed: the shard is missing");
    }

    let (array, mut producer) = rig.promise(&shape("u8[]")).unwrap();
    producer.fail([], "the shard is missing").unwrap();
    let message = rig.from_device(&array).unwrap_err().to_string();
    assert_eq!(message, "the producer failed: the shard is missing");
}

#[test]
fn a_buffer_of_one_array_is_not_called_by_its_empty_index() {
    let rig = Rig::new();
    let (mut unwritten, mut taken) = (rig.allocate(&shape("u8[2]")).unwrap(), rig.holding(&[1]));
    let mut frozen = taken.take([]).unwrap();
    frozen.freeze();
    let part = unwritten.view_mut([]).unwrap().bytes(0..1).unwrap();
    let refusals = [
        (
            rig.to_device_into(row(&[2]), part).err(),
            "nothing has written the buffer yet; write all",
        ),
        (rig.from_device(&unwritten).err(), "nothing has written the buffer yet; write all"),
        (rig.to_device_into(row(&[2]), &mut taken).err(), "the buffer was donated or taken; use"),
        (rig.to_device_into(row(&[2]), &mut frozen).err(), "the buffer is read-only, so"),
    ];
    for (error, start) in refusals {
        let message = error.unwrap().to_string();
        assert!(message.starts_with(start) && !message.contains("{}"), "{message}");
    }
}

#[test]
fn a_mismatch_says_what_differs_where_and_what_to_do() {
    let rig = Rig::new();
    let cases = [
        ("f32[2]", "s32[2]", "the element types differ: ", "does not convert"),
        ("f32[2,3]", "f32[3,2]", "the dimensions differ: ", "does not reshape"),
        ("(u8[], f32[2])", "(u8[], f16[2])", "the element types differ at {1}: ", "not convert"),
        ("(u8[], f32[2])", "(u8[], f32[3])", "the dimensions differ at {1}: ", "not reshape"),
        ("(f32[2])", "f32[2]", "the structures differ: ", "use a view"),
    ];
    for (from, to, start, advice) in cases {
        let [source, mut host] = [from, to].map(|it| OwnedLiteral::zeroed(&shape(it)).unwrap());
        let (buffer, mut other) = (rig.to_device(&source).unwrap(), rig.to_device(&host).unwrap());
        for error in [
            rig.to_device_into(&source, &mut other).unwrap_err(),
            rig.from_device_into(&buffer, &mut host.as_literal_mut()).unwrap_err(),
            rig.copy(&buffer).over(&rig, &mut other).unwrap_err(),
        ] {
            let message = error.to_string();
            assert!(matches!(error, Error::Mismatch { .. }), "{error:?}");
            assert!(message.starts_with(start) && message.contains(advice), "{message}");
            let sides = message.split_once("and the destination is").unwrap();
            for (side, text) in [(sides.0, from), (sides.1, to)] {
                let leaf = text.rsplit(' ').next().unwrap().trim_matches(['(', ')']);
                assert!(side.contains(leaf), "{message}");
            }
        }
    }
}

#[test]
fn a_forgotten_leaf_does_not_pass_for_zeros() {
    let rig = Rig::new();
    let (buffer, mut producer) = rig.promise(&shape("(u8[1], u8[0], token[], u8[1])")).unwrap();
    producer.write([0], 0, row(&[1])).unwrap();
    assert!(producer.finish([]).unwrap_err().to_string().contains("leaf {3} is missing"));
    producer.write([3], 0, row(&[2])).unwrap();
    producer.finish([]).unwrap();
    assert_eq!(rig.read(&buffer), [1, 2]);
}

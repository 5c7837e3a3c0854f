//! Prepared transfers: the same bytes as any other transfer, and nothing from the heap.

use std::thread;

use bufferry::{Literal, OwnedLiteral, Prepared, ShapedBuffer, TransferManager, TransferOptions};
use bufferry_ffi::c::*;

use crate::{discrete, host, on_host_and_cuda, outcome, shape};

/// Host and device shapes.
const PAIRS: [(&str, &str); 6] = [
    ("f32[]", "f32[]"),
    (
        "(u8[5], (f32[0], token[], s64[3]), u16[2,2])",
        "(u8[5], (f32[0], token[], s64[3]), u16[2,2])",
    ),
    ("(f32[3,5], u4[7])", "(f32[3,5]{0,1:T(2,2)}, u4[7]{0:E(4)})"),
    ("(u8[9], u8[9], u8[9], u8[9])", "(u8[9], u8[9]{0:S(5)}, u8[9], u8[9]{0:S(6)})"),
    ("u16[300,700]{0,1}", "u16[300,700]"),
    ("()", "()"),
];

fn sample(prepared: &Prepared, seed: usize) -> OwnedLiteral {
    let mut literal = OwnedLiteral::zeroed(prepared.host_shape()).unwrap();
    for (leaf, memory) in literal.leaves_mut().enumerate() {
        let bytes = memory.into_bytes().iter_mut().enumerate();
        bytes.for_each(|(at, byte)| *byte = ((seed + 3 * leaf + at) % 13) as u8);
    }
    literal
}

fn send(prepared: &Prepared, literal: &Literal<'_>, to: &mut ShapedBuffer) {
    prepared.to_device_into(literal.leaves().iter().map(|leaf| leaf.bytes()), to).unwrap();
}

fn assert_agrees_with_unprepared(manager: &TransferManager, prepared: &Prepared, seed: usize) {
    let (value, mut back) = (sample(prepared, seed), sample(prepared, seed + 1));
    let mut buffer = manager.allocate(prepared.device_shape()).unwrap();
    send(prepared, &value.as_literal(), &mut buffer);
    assert_eq!(manager.from_device(&buffer).unwrap(), value);

    let value = sample(prepared, seed + 2);
    manager.to_device_into(&value, &mut buffer).unwrap();
    prepared.from_device_into(&buffer, back.leaves_mut().map(|leaf| leaf.into_bytes())).unwrap();
    assert_eq!(back, value);
}

#[test]
fn threads_share_a_plan_and_agree_with_unprepared_transfers() {
    on_host_and_cuda(|manager| {
        let manager = &manager.0;
        for (host, device) in PAIRS {
            let prepared = &manager.prepare(&shape(host), &shape(device)).unwrap();
            thread::scope(|scope| {
                for thread in 0..3 {
                    scope.spawn(move || {
                        (0..3).for_each(|round| {
                            assert_agrees_with_unprepared(manager, prepared, thread + 4 * round)
                        })
                    });
                }
            });
        }
    });
}

#[test]
fn a_warm_call_through_c_that_keeps_the_layout_allocates_nothing() {
    let manager = host();
    for (host, device) in [0, 1, 3, 5].map(|pair| PAIRS[pair]) {
        let prepared = BufferryPrepared(manager.0.prepare(&shape(host), &shape(device)).unwrap());
        let mut buffer = BufferryBuffer(manager.0.allocate(&shape(device)).unwrap());
        let (value, mut back) = (sample(&prepared.0, 0), sample(&prepared.0, 1));
        let from: Vec<_> = value.leaves().map(|leaf| leaf.bytes().as_ptr().cast()).collect();
        let to: Vec<_> =
            back.leaves_mut().map(|leaf| leaf.into_bytes().as_mut_ptr().cast()).collect();
        let mut round_trip = || unsafe {
            outcome(bufferry_prepared_to_device(Some(&prepared), from.as_ptr(), Some(&mut buffer)))
                .unwrap();
            outcome(bufferry_prepared_from_device(
                Some(&prepared),
                Some(&buffer),
                to.as_ptr(),
                None,
            ))
            .unwrap();
        };
        round_trip();
        assert_eq!(allocation_counter::measure(round_trip).count_total, 0, "{device}");
        assert_eq!(back, value);
    }
}

#[test]
fn an_upload_behind_a_promise_is_done_with_its_source_on_return() {
    let manager = discrete(TransferOptions::default()).1.0;
    let (host, device) = PAIRS[2];
    let prepared = manager.prepare(&shape(host), &shape(device)).unwrap();
    let (mut buffer, producer) = manager.promise(&shape(device)).unwrap();
    let mut source = sample(&prepared, 0);
    send(&prepared, &source.as_literal(), &mut buffer);
    source.leaves_mut().for_each(|leaf| leaf.into_bytes().fill(0));
    drop(producer);
    assert_eq!(manager.from_device(&buffer).unwrap(), sample(&prepared, 0));
}

#[test]
fn a_plan_serves_parts_of_a_buffer_and_checks_its_slices() {
    let manager = host().0;
    let prepared = manager.prepare(&shape("u8[2]"), &shape("u8[2]")).unwrap();
    let pair = Literal::tuple([
        Literal::array(&[1u8, 2], [2]).unwrap(),
        Literal::array(&[3u8, 4, 5], [3]).unwrap(),
    ]);
    let (mut buffer, mut back) = (manager.to_device(pair.unwrap()).unwrap(), [0; 2]);
    prepared
        .to_device_into([&[8, 9][..]], buffer.view_mut([1]).unwrap().bytes(1..3).unwrap())
        .unwrap();
    prepared
        .from_device_into(buffer.view([1]).unwrap().bytes(0..2).unwrap(), [&mut back[..]])
        .unwrap();
    assert_eq!(back, [3, 8]);

    let cases: [(&[&[u8]], _); 3] = [
        (&[], "but 0 were given"),
        (&[&[1]], "takes 2 bytes, but 1"),
        (&[&[1, 2], &[3, 4]], "but 2 were given"),
    ];
    for (slices, complaint) in cases {
        let error = prepared
            .to_device_into(slices.iter().copied(), buffer.view_mut([0]).unwrap())
            .unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    assert_eq!(manager.from_device(&buffer).unwrap().to_vec::<u8>(&[0]).unwrap(), [1, 2]);
}

//! Arrays whose sizes are known only at run time, within bounds.

use bufferry::{DynamicForm, Error, Leaf, Literal, Operation, OwnedLiteral, TransferOptions};

use crate::rig::Rig;
use crate::support::{Pause, assert_waiting, refused, sample, shape};

fn sized(text: &str, sizes: &[i32]) -> OwnedLiteral {
    let mut literal = sample(text, 1);
    literal.set_sizes(&[], sizes).unwrap();
    literal
}

fn with_sizes(payload: &[u8], sizes: &[i32]) -> Vec<u8> {
    payload.iter().copied().chain(sizes.iter().flat_map(|size| size.to_le_bytes())).collect()
}

/// XLA's own case, with a sixteenth of its rows.
fn sizes_and_values_survive(rig: &Rig) {
    let mut value = sample("(s64[], s32[<=65536,3], f32[<=65536,48])", 1);
    value.set_sizes(&[1], &[65534, 3]).unwrap();
    value.set_sizes(&[2], &[65535, 48]).unwrap();
    let buffer = rig.to_device(&value).unwrap();
    let current = rig.current_shape(&buffer).wait().unwrap();
    assert_eq!(current, shape("(s64[], s32[65534,3], f32[65535,48])"));
    let back = rig.from_device(&buffer).unwrap();
    assert_eq!(back.sizes(&[2]).unwrap(), [65535, 48]);
    assert!(back == value);
}

fn the_sizes_follow_the_padded_payload_unaligned(rig: &Rig) {
    let (bounded, bytes) = (shape("u4[<=5]"), [1u8, 2, 3, 4, 5]);
    let value =
        Literal::from_leaves(&bounded, [Leaf::new(&bytes).with_dynamic_sizes(&[3])]).unwrap();
    let packed = rig.to_device(&value).unwrap();
    assert_eq!(rig.device_bytes(&packed), with_sizes(&[0x21, 0x43, 0x05], &[3]));

    let mut tiled = rig.allocate(&shape("u4[<=5]{0:T(7)}")).unwrap();
    rig.to_device_into(&value, &mut tiled).unwrap();
    assert_eq!(rig.device_bytes(&tiled), with_sizes(&[1, 2, 3, 4, 5, 0, 0], &[3]));
    for buffer in [packed, tiled] {
        assert_eq!(rig.from_device(&buffer).unwrap(), value);
    }
}

fn elements_keep_their_bounds_strides_or_lie_compact(rig: &Rig) {
    let (bounded, bytes) = (shape("u8[<=2,<=3]"), [1u8, 2, 3, 4, 5, 6]);
    let leaf = Leaf::new(&bytes).with_dynamic_sizes(&[2, 2]);
    let value = Literal::from_leaves(&bounded, [leaf]).unwrap();
    let compacting = rig.with(TransferOptions::default().dynamic_form(DynamicForm::Compact));
    let (spread, compact) = (rig.to_device(&value).unwrap(), compacting.to_device(&value).unwrap());
    assert_eq!(rig.device_bytes(&spread), with_sizes(&bytes, &[2, 2]));
    assert_eq!(rig.device_bytes(&compact), with_sizes(&[1, 2, 4, 5, 0, 0], &[2, 2]));
    assert_eq!(rig.from_device(&compact).unwrap(), value);

    let converted = rig.copy(&spread).to(&compacting).unwrap();
    assert_eq!(rig.device_bytes(&converted), rig.device_bytes(&compact));
}

fn every_size_in_every_form_and_layout(rig: &Rig) {
    for form in [DynamicForm::Bounded, DynamicForm::Compact] {
        let rig = rig.with(TransferOptions::default().dynamic_form(form));
        for device in ["s4[<=3,<=4]{1,0:E(4)}", "s4[<=3,<=4]{0,1:T(2,2)E(4)}", "s4[<=3,<=4]{0,1}"] {
            let mut buffer = rig.allocate(&shape(device)).unwrap();
            for sizes in (0..20).map(|case| [case / 5, case % 5]) {
                let value = sized("s4[<=3,<=4]", &sizes);
                rig.to_device_into(&value, &mut buffer).unwrap();
                assert_eq!(rig.from_device(&buffer).unwrap(), value, "{form:?} {device}");
            }
        }
    }
}

fn a_download_skips_the_unused_tail(rig: &Rig) {
    let value = sized("f32[<=100000,4]", &[10, 4]);
    assert_eq!(rig.from_device(&rig.to_device(&value).unwrap()).unwrap(), value);
    assert_eq!(rig.stats().total(Operation::FromDevice).bytes, 10 * 4 * 4 + 2 * 4);
}

fn the_sizes_are_read_without_blocking(rig: &Rig) {
    let input = rig.to_device(&sized("u8[<=9]", &[4])).unwrap();
    let pause = Pause::of(&rig.stream);
    let current = rig.current_shape(&rig.identity(&rig.stream, &input).unwrap());
    assert_waiting(current.event());
    pause.release();
    assert_eq!(current.wait().unwrap(), shape("u8[4]"));
}

fn sizes_that_a_kernel_got_wrong_are_an_error(rig: &Rig) {
    for byte in [0x01, 0xFF] {
        let buffer = rig.produce("(u8[], f32[<=8])", byte);
        refused!(rig.from_device(&buffer), Error::DynamicSize { index, .. } if index[..] == [1]);
        refused!(rig.current_shape(&buffer).wait(), Error::DynamicSize { .. });
    }
}

fn a_static_array_goes_into_a_bound_and_back(rig: &Rig) {
    for form in [DynamicForm::Bounded, DynamicForm::Compact] {
        let rig = rig.with(TransferOptions::default().dynamic_form(form));
        for device in ["s4[<=3,<=4]{1,0:E(4)}", "s4[<=3,<=4]{0,1:T(2,2)E(4)}", "s4[<=3,<=4]{0,1}"] {
            for (rows, columns) in (0..20).map(|case| (case / 5, case % 5)) {
                let (text, mut buffer) =
                    (format!("s4[{rows},{columns}]"), rig.produce(device, 0xFF));
                let value = sample(&text, 1);
                rig.to_device_into(&value, &mut buffer).unwrap();
                assert_eq!(rig.from_device(&buffer).unwrap(), value, "{form:?} {device}");
                assert_eq!(rig.download(&buffer, sample(&text, 2)).wait().unwrap(), value);
                assert_eq!(rig.download(&buffer, sample("s4[<=5,<=4]", 2)).wait().unwrap(), value);

                let (mut exact, mut again) =
                    (rig.allocate(&shape(&text)).unwrap(), rig.produce(device, 0));
                rig.copy(&buffer).over(&rig, &mut exact).unwrap();
                rig.copy(&exact).over(&rig, &mut again).unwrap();
                assert_eq!(rig.from_device(&exact).unwrap(), value);
                assert_eq!(
                    rig.device_bytes(&again),
                    rig.device_bytes(&buffer),
                    "{form:?} {device}"
                );
            }
        }
    }
}

fn sizes_that_do_not_fit_are_refused(rig: &Rig) {
    let mut buffer = rig.allocate(&shape("f32[<=8]")).unwrap();
    rig.to_device_into(sample("f32[4]", 1), &mut buffer).unwrap();
    refused!(rig.to_device_into(sample("f32[9]", 1), &mut buffer), Error::Mismatch { .. });
    refused!(rig.to_device_into(sized("f32[<=16]", &[9]), &mut buffer), Error::DynamicSize { .. });
    refused!(rig.download(&buffer, sample("f32[5]", 1)).wait(), Error::DynamicSize { sizes, .. } if sizes[..] == [4]);
    refused!(rig.download(&buffer, sample("f32[<=3]", 1)).wait(), Error::DynamicSize { .. });
    assert_eq!(rig.from_device(&buffer).unwrap(), sample("f32[4]", 1));
}

fn an_upload_does_not_send_the_unused_tail(rig: &Rig) {
    const BOUND: &str = "f32[<=1048576]";
    let cases =
        [(DynamicForm::Compact, sized(BOUND, &[4])), (DynamicForm::Bounded, sample("f32[4]", 1))];
    for (form, value) in cases {
        let (rig, probe) = rig.probed();
        let rig = rig.with(TransferOptions::default().dynamic_form(form));
        let mut buffer = rig.produce(BOUND, 0xFF);
        rig.to_device_into(&value, &mut buffer).unwrap().wait().unwrap();
        assert_eq!(rig.stats().total(Operation::ToDevice).bytes, 4 * 4 + 4);
        assert!(probe.counters().bytes_uploaded <= 4 * 4 + 4);
        assert_eq!(rig.from_device(&buffer).unwrap(), value);
        assert!(rig.device_bytes(&buffer)[16..4 << 20].iter().all(|byte| *byte == 0));
    }
}

super::cases![
    a_static_array_goes_into_a_bound_and_back,
    sizes_that_do_not_fit_are_refused,
    an_upload_does_not_send_the_unused_tail,
    sizes_and_values_survive,
    the_sizes_follow_the_padded_payload_unaligned,
    elements_keep_their_bounds_strides_or_lie_compact,
    every_size_in_every_form_and_layout,
    a_download_skips_the_unused_tail,
    the_sizes_are_read_without_blocking,
    sizes_that_a_kernel_got_wrong_are_an_error,
];

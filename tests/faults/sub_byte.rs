//! An element that does not fit its bits is refused on every way to a device.

use std::sync::Arc;

use bufferry::testing::TestBackend;
use bufferry::{
    Device, DeviceOptions, DynamicForm, Error, Leaf, LeafError, Literal, LiteralError,
    OwnedLiteral, Platform, Result, TransferManager, TransferOptions,
};

use crate::rig::shape;

/// One whose device the CPU can reach, and one that stages.
fn managers(options: TransferOptions) -> [TransferManager; 2] {
    let discrete = Device::new(Arc::new(TestBackend::discrete_host(0)), DeviceOptions::default());
    [Device::open(Platform::Host, 0).unwrap(), discrete]
        .map(|device| TransferManager::with_options(device, options.clone()).unwrap())
}

#[track_caller]
fn assert_refused(outcome: Result<()>, leaf: &[usize], at: usize) {
    match outcome {
        Err(Error::Literal(LiteralError::Leaf {
            index,
            cause: LeafError::ElementOutOfRange { element, value: 100, .. },
            ..
        })) => assert_eq!((&index[..], &element[..]), (leaf, &[at][..])),
        other => panic!("{other:?}"),
    }
}

#[test]
fn an_upload_names_the_element_that_does_not_fit() {
    let arrays =
        [("s4", 9, "{0:E(4)}"), ("u2", 9, ""), ("f6e2m3fn", 9, ""), ("s4", 5 << 20, "{0:E(4)}")];
    for manager in managers(TransferOptions::default().threads(2)) {
        for (name, count, layout) in arrays {
            let device = shape(&format!("(u8[3], {name}[{count}]{layout})"));
            let mut value = OwnedLiteral::zeroed(&device).unwrap();
            let mut pinned = manager.pinned_literal(&device).unwrap();
            for literal in [&mut value, &mut pinned] {
                literal.slice_mut::<u8>(&[1]).unwrap()[count - 2] = 100;
            }
            let check = |outcome| assert_refused(outcome, &[1], count - 2);

            let mut buffer = manager.allocate(&device).unwrap();
            check(manager.to_device_into(&value, &mut buffer).map(drop));
            check(manager.to_device(pinned).and_then(|new| manager.from_device(&new)).map(drop));
            let prepared = manager.prepare(value.shape(), &device).unwrap();
            let sent =
                prepared.to_device_into(value.leaves().map(|leaf| leaf.bytes()), &mut buffer);
            check(sent);
            assert!(manager.from_device(&buffer).is_err(), "what was cut off can be read");

            value.slice_mut::<u8>(&[1]).unwrap()[count - 2] = 3;
            manager.to_device_into(&value, &mut buffer).unwrap();
            assert_eq!(manager.from_device(&buffer).unwrap().get(&[1], &[count - 2]), Ok(3u8));
        }
    }
}

#[test]
fn only_the_elements_within_the_dynamic_sizes_must_fit() {
    for form in [DynamicForm::Bounded, DynamicForm::Compact] {
        for manager in managers(TransferOptions::default().dynamic_form(form)) {
            let round_trip = |size| {
                let sizes = [size];
                let leaf = Leaf::new(&[0x0f, 0xff, 100]).with_dynamic_sizes(&sizes);
                manager.from_device(
                    &manager.to_device(Literal::from_leaves(&shape("s4[<=3]"), [leaf])?)?,
                )
            };
            assert_eq!(round_trip(2).unwrap().to_vec::<i8>(&[]).unwrap(), [-1, -1]);
            assert_refused(round_trip(3).map(drop), &[], 2);
        }
    }
}

#[test]
fn a_refused_overwrite_leaves_the_old_value_or_its_error() {
    for manager in managers(TransferOptions::default()) {
        for count in [9, 5 << 20] {
            let old = OwnedLiteral::zeroed(&shape(&format!("(u8[3], s4[{count}])"))).unwrap();
            let mut new = OwnedLiteral::zeroed(old.shape()).unwrap();
            new.slice_mut::<u8>(&[0]).unwrap().fill(1);
            new.slice_mut::<u8>(&[1]).unwrap()[count - 2] = 100;
            let mut buffer = manager.to_device(&old).unwrap();
            let sent = manager.to_device_into(&new, &mut buffer).and_then(|upload| upload.wait());
            assert_refused(sent, &[1], count - 2);
            match manager.from_device(&buffer) {
                Ok(found) => assert!(found == old, "a part of the new value can be read"),
                failed => assert_refused(failed.map(drop), &[1], count - 2),
            }
        }
    }
}

#[test]
fn a_copy_into_another_layout_carries_whatever_the_device_holds() {
    for manager in managers(TransferOptions::default()) {
        let (from, mut producer) = manager.promise(&shape("s4[2,2]{1,0}")).unwrap();
        producer.write([], 0, Literal::array(&[17u8, 18, 19, 20], [4]).unwrap()).unwrap();
        producer.finish([]).unwrap();
        let mut to = manager.allocate(&shape("s4[2,2]{0,1}")).unwrap();
        manager.copy(&from).over(&manager, &mut to).unwrap();
        assert_eq!(manager.from_device(&to).unwrap().slice::<u8>(&[]).unwrap(), [17, 19, 18, 20]);
    }
}

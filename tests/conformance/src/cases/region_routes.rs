//! Which way gathers and changes of layout go, with the device's kernel and without.

use bufferry::{DeviceOptions, Operation, Region, Route, TransferOptions};

use crate::rig::Rig;
use crate::support::{put, sample, sample_for, shuffled};

fn by_kernel(rig: &Rig, operation: Operation) -> u64 {
    rig.stats().traffic(operation, Route::Kernel).bytes
}

fn pinned_memory_is_permuted_on_the_device(rig: &Rig) {
    let value = sample("u16[3,150,200]", 1);
    let layouts = ["{0,1,2}", "{2,1,0:T(8,128)}", "{1,2,0:T(8,16)(2,1)}", "{2,0,1:T(7,5)L(4096)}"];
    for options in [TransferOptions::default(), TransferOptions::default().in_flight_bytes(40_000)]
    {
        for layout in layouts {
            let (rig, text) = (rig.with(options.clone()), format!("u16[3,150,200]{layout}"));
            let mut buffer = rig.produce(&text, 0xFF);
            rig.to_device_into(rig.pinned(&value), &mut buffer).unwrap();
            let back = rig.download(&buffer, rig.pinned_literal(value.shape()).unwrap());
            assert!(back.wait().unwrap() == value, "{layout}");
            let wanted = if rig.has_kernels() { 180_000 } else { 0 };
            assert_eq!(
                [Operation::ToDevice, Operation::FromDevice].map(|it| by_kernel(&rig, it)),
                [wanted; 2]
            );
            assert!(
                rig.device_bytes(&buffer) == rig.device_bytes(&rig.holding(&text, &value)),
                "{layout}"
            );
        }
    }
}

fn so_is_a_buffer_in_pinned_memory(rig: &Rig) {
    let value = sample("u16[300,200]", 1);
    let (mut pinned, rig) =
        (rig.holding("u16[300,200]{1,0:S(5)}", &value), rig.with(TransferOptions::default()));
    let mut buffer = rig.produce("u16[300,200]{0,1}", 0);
    rig.copy(&pinned).over(&rig, &mut buffer).unwrap();
    rig.to_device_into(sample("u16[300,200]", 2), &mut pinned).unwrap();
    rig.copy(&buffer).over(&rig, &mut pinned).unwrap().wait().unwrap();
    let wanted = if rig.has_kernels() { 120_000 } else { 0 };
    assert_eq!(
        [Operation::ToDevice, Operation::FromDevice].map(|it| by_kernel(&rig, it)),
        [wanted; 2]
    );
    assert!(rig.from_device(&pinned).unwrap() == value);
}

fn a_change_of_layout_stays_on_the_device(rig: &Rig) {
    let layouts =
        ["{2,1,0}", "{0,2,1}", "{2,1,0:T(4,8)}", "{1,2,0:T(6,4)(2,1)}", "{0,1,2:T(5)L(512)}"];
    let value = sample("f32[7,13,21]", 1);
    for there in [rig.logical(DeviceOptions::default()), rig.with(TransferOptions::default())] {
        let rig = rig.with(TransferOptions::default());
        for (from, to) in layouts.into_iter().zip(layouts.into_iter().cycle().skip(1)) {
            let [from, to] = [from, to].map(|layout| format!("f32[7,13,21]{layout}"));
            let (source, mut target) = (rig.holding(&from, &value), there.produce(&to, 0xFF));
            rig.copy(&source).over(&there, &mut target).unwrap();
            assert!(
                there.device_bytes(&target) == there.device_bytes(&there.holding(&to, &value)),
                "{to}"
            );
        }
        assert_eq!(by_kernel(&rig, Operation::DeviceToDevice) > 0, rig.has_kernels());
        assert!(!rig.has_kernels() || rig.stats().total(Operation::FromDevice).bytes == 0);
    }
}

fn many_short_runs_go_by_the_kernel_and_long_ones_by_copies(rig: &Rig) {
    let cases = [
        ("u8[400,512]", shuffled(300, 400, 1), true),
        ("u32[3000,8]", Region::slice(1, 3..4), true),
        ("u8[20,70000]", shuffled(17, 20, 1), false),
    ];
    for (text, region, is_short) in cases {
        for is_pinned in [false, true] {
            let (mut model, rig) = (sample(text, 1), rig.with(TransferOptions::default()));
            let (mut buffer, value) = (rig.holding(text, &model), sample_for(&model, &region, 2));
            let place = |seed| match sample_for(&model, &region, seed) {
                value if is_pinned => rig.pinned(&value),
                value => value,
            };
            rig.to_device_into(place(2), buffer.region_mut(&region).unwrap()).unwrap();
            let back = rig.download(buffer.region(&region).unwrap(), place(3));
            assert!(back.wait().unwrap() == value);
            let gathered = rig.copy(buffer.region(&region).unwrap()).to(&rig).unwrap();
            assert!(rig.from_device(&gathered).unwrap() == value);
            for &operation in Operation::ALL {
                assert_eq!(by_kernel(&rig, operation) > 0, is_short && rig.has_kernels(), "{text}");
            }
            put(&mut model, &region, &value.as_literal());
            assert!(rig.from_device(&buffer).unwrap() == model);
        }
    }
}

fn a_full_device_has_no_scratch_memory_and_goes_on_without(rig: &Rig) {
    let rig = rig.logical(DeviceOptions::default().memory_limit(2 << 20));
    let value = sample("u32[512,1024]", 1);
    let mut buffer = rig.produce("u32[512,1024]{0,1}", 0);
    rig.to_device_into(rig.pinned(&value), &mut buffer).unwrap();
    assert!(rig.from_device(&buffer).unwrap() == value);
    assert_eq!(by_kernel(&rig, Operation::ToDevice), 0);
}

fn a_copy_to_the_same_layout_keeps_its_padding(rig: &Rig) {
    let buffer = rig.produce("u8[64,3]{1,0:T(4)}", 7);
    let [even, odd] = [0, 1].map(|start| Region::window([start, 0], [32, 3], [2, 1]));
    let mut copy = rig.produce("u8[64,3]{1,0:T(4)}", 9);
    rig.copy(buffer.region(&even).unwrap()).over(rig, copy.region_mut(&odd).unwrap()).unwrap();
    assert_eq!(rig.device_bytes(&copy), [[9; 4], [7; 4]].concat().repeat(32));
}

super::cases![
    a_copy_to_the_same_layout_keeps_its_padding,
    pinned_memory_is_permuted_on_the_device,
    so_is_a_buffer_in_pinned_memory,
    a_change_of_layout_stays_on_the_device,
    many_short_runs_go_by_the_kernel_and_long_ones_by_copies,
    a_full_device_has_no_scratch_memory_and_goes_on_without,
];

//! Offloaded values, and the pinned memory that they take.

use bufferry::{DeviceOptions, TransferOptions, cuda};
use bufferry_ffi::calls::{discard_offloaded, offloaded};
use bufferry_ffi::xla_ffi::attach_feeds;

use crate::program::Program;
use crate::xla::{Buffer, Code, Execution, assert_refused};
use crate::{NAME, attached, attached_with, on_any_driver, pattern};

const MIB: usize = 1 << 20;

#[test]
fn a_value_takes_pinned_memory_alone_until_it_is_reloaded_discarded_or_detached() {
    on_any_driver(|| {
        let (manager, program) = (attached(), Program::new());
        let (value, result) = (pattern(MIB, 1), program.row(MIB));
        let operand = program.holding(&value);
        for key in ["a", "a", "b", "b", "c"] {
            program.key(key).offload(&[&operand]).unwrap();
        }
        let held = || (manager.stats().device.pinned.in_use, offloaded(NAME, None).ok());
        assert_eq!(held(), (5 * MIB, Some(5)));
        program.key("a").reload(&[&result]).unwrap();
        assert_eq!(held(), (4 * MIB, Some(4)));
        assert_eq!(discard_offloaded(NAME, Some("b")).unwrap(), 2);
        assert_eq!(held(), (2 * MIB, Some(2)));
        assert_refused(program.key("b").reload(&[&result]), Code::NOT_FOUND, "key \"b\"");
        attach_feeds(NAME, None);
        assert_eq!(held(), (0, None));
        assert!(program.read(&result) == value);
        assert_eq!(manager.stats().device.memory.peak_in_use, 0);
    });
}

#[test]
fn a_value_that_does_not_fit_stays_the_newest() {
    on_any_driver(|| {
        let (_manager, program) = (attached(), Program::new());
        program.offload(&[&program.holding(&[1, 2])]).unwrap();
        program.offload(&[&program.holding(&[3, 4, 5])]).unwrap();
        let (short, long) = (program.row(2), program.row(3));
        assert_refused(program.reload(&[&short]), Code::INVALID_ARGUMENT, "u8[2]");
        assert_refused(program.reload(&[&long, &short]), Code::INVALID_ARGUMENT, "wants 2 arrays");
        program.reload(&[&long]).unwrap();
        program.reload(&[&short]).unwrap();
        assert_eq!([program.read(&short), program.read(&long)].concat(), [1, 2, 3, 4, 5]);
    });
}

#[test]
fn the_pinned_limit_holds_and_reloading_makes_room() {
    on_any_driver(|| {
        let limit = DeviceOptions::default().pinned_limit(2 * MIB);
        let (_manager, program) =
            (attached_with(limit, TransferOptions::default()), Program::new());
        let array = program.holding(&pattern(MIB, 1));
        program.offload(&[&array]).unwrap();
        for seed in 2..6 {
            program.write(&array, &pattern(MIB, seed));
            program.offload(&[&array]).unwrap();
            assert_refused(program.offload(&[&array]), Code::RESOURCE_EXHAUSTED, "pinned");
            program.write(&array, &[0; 64]);
            program.reload(&[&array]).unwrap();
            assert!(program.read(&array) == pattern(MIB, seed));
        }
        program.reload(&[&array]).unwrap();
        assert!(program.read(&array) == pattern(MIB, 1));
    });
}

#[test]
fn each_device_has_its_own_stacks() {
    on_any_driver(|| {
        let _manager = attached();
        let programs =
            Vec::from_iter((0..cuda::device_count().unwrap().min(2)).map(Program::on_gpu));
        for (byte, program) in (1..).zip(&programs) {
            program.offload(&[&program.holding(&[byte])]).unwrap();
        }
        let mut byte = 0u8;
        let on_cpu = Buffer::new("u8[1]", bufferry::Address::of_host(&raw mut byte));
        let reloaded = Execution::new(NAME, None, 0).reload(&[&on_cpu]);
        assert_refused(reloaded, Code::NOT_FOUND, "cpu:0 has nothing");
        for (byte, program) in (1..).zip(&programs) {
            let result = program.row(1);
            program.reload(&[&result]).unwrap();
            assert_eq!(program.read(&result), [byte]);
        }
    });
}

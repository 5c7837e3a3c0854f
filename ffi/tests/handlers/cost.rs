//! What the handlers ask of the driver, and what they wait for.

use bufferry::{Device, Platform, TransferManager};
use bufferry_ffi::calls::discard_offloaded;

use crate::program::Program;
use crate::{NAME, attach, attached, on_stand_in, pattern, pop, push};

const WAITS: [&str; 3] = ["cuEventSynchronize", "cuStreamSynchronize", "cuCtxSynchronize"];

#[test]
fn a_queued_value_costs_one_copy_and_no_wait_even_before_its_upload_has_run() {
    on_stand_in(|| {
        let (manager, program, value) = (attached(), Program::new(), pattern(1000, 1));
        let (first, second) = (program.row(1000), program.row(1000));
        let hold = stand_in::hold();
        push(&manager, &value);
        stand_in::reset_counters();
        program.infeed(&[&first]).unwrap();
        program.offload(&[&first]).unwrap();
        program.reload(&[&second]).unwrap();
        let counters = stand_in::counters();
        let copies = ["cuMemcpyDtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync"];
        assert_eq!(copies.map(|name| counters.calls(name)), [1; 3]);
        assert_eq!(WAITS.map(|name| counters.calls(name)), [0; 3]);
        assert_eq!((counters.pageable_copies, counters.live.copies), (0, 4));
        program.outfeed(&[&second]).unwrap();
        drop(hold);
        assert_eq!(pop(&manager).unwrap(), value);
    });
}

#[test]
fn a_manager_elsewhere_makes_no_call_wait_for_the_programs_stream() {
    on_stand_in(|| {
        for (platform, ordinal) in [(Platform::Host, 0), (Platform::Cuda, 1)] {
            let manager = TransferManager::new(Device::open(platform, ordinal).unwrap());
            let (manager, program) = (attach(NAME, manager), Program::new());
            let (array, hold) = (program.row(2), program.stream.hold().unwrap());
            push(&manager, &[1, 2]);
            program.infeed(&[&array]).unwrap();
            program.offload(&[&array]).unwrap();
            program.reload(&[&array]).unwrap();
            program.outfeed(&[&array]).unwrap();
            program.write(&array, &[0, 0]);
            hold.release();
            assert_eq!(pop(&manager).unwrap(), [1, 2]);
        }
    });
}

#[test]
fn a_held_stream_delays_no_other_programs_calls() {
    on_stand_in(|| {
        let (manager, held, free) = (attached(), Program::new(), Program::new());
        let _hold = held.stream.hold().unwrap();
        held.offload(&[&held.holding(&[1])]).unwrap();
        free.outfeed(&[&free.holding(&[2])]).unwrap();
        assert_eq!(pop(&manager).unwrap(), [2]);
    });
}

#[test]
fn a_call_asks_about_few_events_however_far_behind_the_gpu_is() {
    on_stand_in(|| {
        let (_manager, program, steps) = (attached(), Program::new(), 300);
        let (array, _hold) = (program.row(1 << 16), program.stream.hold().unwrap());
        stand_in::reset_counters();
        for _ in 0..steps {
            program.offload(&[&array]).unwrap();
            program.reload(&[&array]).unwrap();
        }
        // With a timeline for each call, there would be 40 queries for each step.
        let counters = stand_in::counters();
        assert!(counters.calls("cuEventQuery") <= 8 * steps, "{:?}", counters.by_function());
        assert_eq!(counters.streams_created, 1);
    });
}

#[test]
fn streams_that_come_and_go_leave_a_bounded_number_behind_until_the_name_is_detached() {
    on_stand_in(|| {
        let (_manager, mut program) = (attached(), Program::new());
        let (array, before) = (program.holding(&[1]), stand_in::counters().live.streams);
        for _ in 0..100 {
            program.offload(&[&array]).unwrap();
            program.replace_stream();
        }
        assert_eq!(discard_offloaded(NAME, None).unwrap(), 100);
        assert_eq!(stand_in::counters().live.streams, before + 64);
        bufferry_ffi::calls::attach_feeds(NAME, None);
        assert_eq!(stand_in::counters().live.streams, before);
    });
}

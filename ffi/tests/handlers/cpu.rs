//! Programs on the CPU.

use std::cell::Cell;
use std::time::{Duration, Instant};

use bufferry::{Address, Device, Error, Platform, PrimitiveType, TransferManager};
use bufferry_ffi::calls::{Call, CallError, Place, ProgramArray, discard_offloaded, offloaded};

use crate::xla::{Buffer, Code, Execution, assert_refused};
use crate::{NAME, attach, attached, on_stand_in, pop, push};

fn on_host(name: &str) -> TransferManager {
    attach(name, TransferManager::new(Device::open(Platform::Host, 0).unwrap()))
}

fn buffer(bytes: &Cell<[u8; 2]>) -> Buffer {
    Buffer::new("u8[2]", Address::of_host(bytes.as_ptr().cast::<u8>()))
}

fn make_each_call(name: &'static str, manager: &TransferManager) {
    let (program, bytes) = (Execution::new(name, None, 0), Cell::new([0; 2]));
    let array = [&buffer(&bytes)];
    for value in [[1, 2], [3, 4]] {
        push(manager, &value);
        program.infeed(&array).unwrap();
        program.offload(&array).unwrap();
    }
    bytes.set([0; 2]);
    assert!(manager.stats().device.pinned.in_use > 0);
    assert_refused(program.reload(&[]), Code::INVALID_ARGUMENT, "the newest value is u8[2]");
    assert_refused(program.key("other").reload(&array), Code::NOT_FOUND, "key \"other\"");
    assert_refused(Execution::new(name, None, 1).reload(&array), Code::NOT_FOUND, "cpu:1");
    for value in [[3, 4], [1, 2]] {
        program.reload(&array).unwrap();
        program.outfeed(&array).unwrap();
        bytes.set([0; 2]);
        assert_eq!(pop(manager).unwrap(), value);
    }
    assert_eq!(offloaded(name, None).unwrap(), 0);
}

#[test]
fn a_program_uses_a_manager_on_the_host() {
    make_each_call("host", &on_host("host"));
}

#[test]
fn a_program_uses_a_manager_on_a_gpu() {
    on_stand_in(|| make_each_call(NAME, &attached()));
}

#[test]
fn attaching_a_name_again_discards_its_values() {
    let (manager, bytes) = (on_host("again"), Cell::new([0; 2]));
    Execution::new("again", None, 0).offload(&[&buffer(&bytes)]).unwrap();
    attach("again", manager.clone());
    assert_eq!(manager.stats().device.pinned.in_use, 0);
    assert_eq!(discard_offloaded("again", None).unwrap(), 0);
}

#[test]
fn a_wait_ends_at_an_interruption_or_at_the_earliest_deadline() {
    let (manager, mut byte, asked) = (on_host("waits"), 0u8, Cell::new(0));
    let array =
        [ProgramArray::new(PrimitiveType::U8, &[1], Address::of_host(&raw mut byte)).unwrap()];
    let is_interrupted = || asked.replace(asked.get() + 1) == 2;
    let mut call = Call::new("waits", Place::Host { ordinal: 0 });
    call.deadline = None;
    call.is_interrupted = Some(&is_interrupted);
    let take = |call: Call<'_>| unsafe { call.infeed(&array) };
    assert!(matches!(take(call), Err(CallError::Transfer(Error::Cancelled))));
    assert_eq!(asked.get(), 3);

    let soon = || Instant::now() + Duration::from_millis(120);
    let mut brief = call;
    brief.deadline = Some(soon());
    assert!(matches!(take(brief), Err(CallError::Transfer(Error::TimedOut))));
    assert!(Some(Instant::now()) >= brief.deadline);
    attach("waits", manager.with_deadline(soon()));
    assert!(matches!(take(call), Err(CallError::Transfer(Error::TimedOut))));
}

#[test]
fn a_forked_child_has_no_names_until_it_attaches_its_own() {
    on_stand_in(|| {
        let (manager, bytes) = (attached(), Cell::new([0; 2]));
        let (program, array) = (Execution::new(NAME, None, 0), [&buffer(&bytes)]);
        push(&manager, &[1, 2]);
        stand_in::settle();
        let child = unsafe { libc::fork() };
        if child == 0 {
            unsafe { libc::alarm(30) };
            let is_unknown = matches!(program.infeed(&array), Err((Code::NOT_FOUND, _)));
            push(&on_host(NAME), &[3, 4]);
            let works = program.infeed(&array).is_ok() && bytes.get() == [3, 4];
            unsafe { libc::_exit(i32::from(!(is_unknown && works))) };
        }
        let mut status = -1;
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        program.infeed(&array).unwrap();
        assert_eq!(bytes.get(), [1, 2]);
    });
}

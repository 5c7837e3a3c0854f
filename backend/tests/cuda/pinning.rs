//! Users' memory, pinned in place.

use std::sync::mpsc::{self, Receiver};

use bufferry_backend::{Block, Device, DeviceError, Frontier, Op, Platform, Released};
use stand_in::{code, counters, fail, settle};

use crate::device::{LEN, PATIENCE, block, start_reading, stream};
use crate::{with_driver, with_stand_in};

fn open(ordinal: usize) -> Device {
    Device::open(Platform::Cuda, ordinal).unwrap()
}

fn memory() -> *mut u8 {
    vec![7; LEN].leak().as_mut_ptr()
}

fn pin(
    device: &Device,
    start: *mut u8,
    len: usize,
) -> Result<(Block, Receiver<Released>), DeviceError> {
    let (report, reports) = mpsc::channel();
    Ok((unsafe { device.pin(start, len, move |released| _ = report.send(released)) }?, reports))
}

fn unpin((block, reports): (Block, Receiver<Released>)) -> Released {
    drop(block);
    reports.recv_timeout(PATIENCE).unwrap()
}

fn through_device(device: &Device, host: &Block) -> Vec<u8> {
    let to = block(device);
    let upload = Op::Upload { from: host.address(), to: to.address(), len: LEN };
    let done = unsafe { stream(device).submit(&Frontier::default(), &[upload]) }.unwrap();
    start_reading(device, &to, done)()
}

#[test]
fn one_range_stays_pinned_until_the_last_gpu_unpins_it() {
    with_stand_in(|| {
        let (start, first, second) = (memory(), open(0), open(1));
        let (on_first, on_second) =
            (pin(&first, start, LEN).unwrap(), pin(&second, start, LEN).unwrap());
        assert!(pin(&open(1), start, LEN / 2).is_err());
        assert_eq!(unpin(on_first), Released::Unused);
        drop(first);
        settle();
        // The first GPU's context made the registration, and must last as long.
        assert_eq!(counters().live.contexts, 2);
        assert!(through_device(&second, &on_second.0) == [7; LEN]);
        assert_eq!((counters().pageable_copies, counters().calls("cuMemHostUnregister")), (0, 0));
        assert_eq!(unpin(on_second), Released::Unused);
        assert_eq!((counters().calls("cuMemHostUnregister"), counters().live.contexts), (1, 1));
    });
}

#[test]
fn the_loss_of_the_gpu_that_registered_a_range_spares_the_others() {
    const CONTEXT_IS_DESTROYED: u32 = 709;
    with_stand_in(|| {
        let (start, devices) = (memory(), [open(0), open(1)]);
        let pins = devices.each_ref().map(|device| pin(device, start, LEN).unwrap());
        fail("cuMemHostUnregister", 1, CONTEXT_IS_DESTROYED);
        assert_eq!(pins.map(unpin), [Released::Unused, Released::Unused]);
        assert_eq!(devices[1].check(), Ok(()));
        _ = pin(&devices[1], start, LEN);
        assert_eq!(counters().calls("cuMemHostRegister"), 2);
    });
}

#[test]
fn a_read_only_mapping_is_pinned_for_uploads() {
    with_driver(|| unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let start = libc::mmap(std::ptr::null_mut(), LEN, libc::PROT_WRITE, flags, -1, 0);
        start.write_bytes(5, LEN);
        assert_eq!(libc::mprotect(start, LEN, libc::PROT_READ), 0);
        let device = open(0);
        let pinned = device.pin_read_only(start.cast(), LEN, drop).unwrap();
        assert!(pinned.is_read_only() && through_device(&device, &pinned) == [5; LEN]);
        assert!(pin(&open(0), start.cast(), LEN).is_err(), "the registration allows no writes");
    });
}

#[test]
fn a_range_that_stays_pinned_is_not_given_back() {
    with_stand_in(|| {
        let device = open(0);
        fail("cuMemHostUnregister", 1, code::INVALID_VALUE);
        assert_eq!(unpin(pin(&device, memory(), LEN).unwrap()), Released::Unused);
        assert_eq!(counters().live.pinned_bytes, 0);

        (1..10).for_each(|nth| fail("cuMemHostUnregister", nth, code::INVALID_VALUE));
        assert!(matches!(unpin(pin(&device, memory(), LEN).unwrap()), Released::MayBeInUse(_)));
    });
}

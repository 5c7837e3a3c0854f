//! Which calls wait when all of the device's memory is freed but still in use.

use std::sync::Arc;
use std::{ptr, thread};

use bufferry::testing::{Hold, TestBackend};
use bufferry::{Device, DeviceOptions, TransferManager};
use bufferry_ffi::c::*;

use crate::deadlines::{assert_timed_out, soon};
use crate::faults::{download, lend, upload};
use crate::{PATIENCE, assert_refused, host, made};

const HALF: usize = 1 << 20;

/// A manager whose pool is two freed blocks, which held uploads still write.
fn full() -> (Hold, BufferryManager) {
    let backend = Arc::new(TestBackend::discrete_host(0));
    let options = DeviceOptions::default().memory_limit(2 * HALF).allocation_patience(PATIENCE);
    let manager = BufferryManager(TransferManager::new(Device::new(backend.clone(), options)));
    let hold = backend.hold_all();
    drop([0, 1].map(|byte| upload(&manager, &mut vec![byte; HALF]).unwrap()));
    (hold, manager)
}

#[test]
fn calls_that_never_block_take_a_busy_block_or_are_refused() {
    let ((hold, manager), host) = (full(), host());
    let (mut large, mut source) = (vec![2; 2 * HALF], vec![3; HALF]);
    let (refused, released) = lend(&manager, &mut large);
    assert_refused(refused, BUFFERRY_OUT_OF_MEMORY, "");
    assert!(!released.wait());

    let (lent, released) = lend(&manager, &mut source);
    let original = upload(&host, &mut vec![4; HALF]).unwrap();
    let copy = made(|out| unsafe {
        bufferry_copy(Some(&host), Some(&original), ptr::null(), Some(&manager), out)
    });
    hold.release();
    assert!(!released.wait());
    assert!(download(&manager, &lent.unwrap()).unwrap() == source);
    assert!(download(&manager, &copy.unwrap()).unwrap() == vec![4; HALF]);
}

#[test]
fn a_borrowed_upload_waits_until_there_is_room_or_its_deadline() {
    let (hold, manager) = full();
    assert_timed_out(upload(&soon(&manager), &mut vec![2; 2 * HALF]));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| upload(&manager, &mut vec![2; 2 * HALF]));
        stand_in::settle();
        assert!(!waiting.is_finished());
        hold.release();
        assert!(
            download(&manager, &waiting.join().unwrap().unwrap()).unwrap() == vec![2; 2 * HALF]
        );
    });
}

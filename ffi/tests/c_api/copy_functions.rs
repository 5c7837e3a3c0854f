//! A registered function whose copies are still queued when the device fails.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::{ptr, slice};

use bufferry::testing::{Call, TestBackend};
use bufferry::{Address, FaultKind, Priority, TransferOptions};
use bufferry_ffi::c::*;

use crate::faults::{download, upload};
use crate::{discrete, eventually, made, outcome};

struct Link {
    backend: Arc<TestBackend>,
    stream: BufferryStream,
    /// What fails once the copies are on the stream.
    fault: Call,
    /// How many such calls there had been by then.
    calls: OnceLock<u64>,
    devices: [bufferry::Device; 2],
}

unsafe extern "C" fn copy(
    link: *mut c_void,
    _: *const BufferryDevice,
    _: *const BufferryDevice,
    ranges: *const BufferryCopyRange,
    count: usize,
    stream: *mut *const BufferryStream,
) -> Option<Box<BufferryError>> {
    let (link, ranges) = unsafe { (&*link.cast::<Link>(), slice::from_raw_parts(ranges, count)) };
    let [source, target] = &link.devices;
    for range in ranges {
        let op = target.peer_copy(source, Address(range.from), Address(range.to), range.size);
        unsafe { link.stream.0.submit(&Default::default(), &[op.unwrap()]) }.unwrap();
    }
    link.backend.inject(link.fault, 1, FaultKind::Failed);
    unsafe { *stream = &link.stream };
    link.calls.set(link.backend.counters().calls(link.fault)).unwrap();
    None
}

#[test]
fn queued_copies_keep_their_order_even_if_no_event_can_follow_them() {
    for fault in [Call::CreateEvent, Call::Record] {
        let (backend, here) = discrete(TransferOptions::default());
        let second = bufferry::Device::new(backend.clone(), Default::default());
        let there = BufferryManager(bufferry::TransferManager::new(second.clone()));
        let link = &*Box::leak(Box::new(Link {
            backend: backend.clone(),
            stream: BufferryStream(second.create_stream(Priority::Default).unwrap()),
            fault,
            calls: OnceLock::new(),
            devices: [here.0.device().clone(), second],
        }));
        let (host, data) = (c"host".as_ptr(), ptr::from_ref(link).cast_mut().cast());
        outcome(unsafe { bufferry_register_copy(Some(&here), host, host, Some(copy), None, data) })
            .unwrap();

        let source = upload(&here, &mut [1, 2, 3]).unwrap();
        source.0.definition_event().wait().unwrap();
        let hold = backend.hold_next();
        let copied = made(|out| unsafe {
            bufferry_copy(Some(&here), Some(&source), ptr::null(), Some(&there), out)
        });
        let copied = copied.unwrap();
        eventually(|| {
            link.calls.get().is_some_and(|&calls| backend.counters().calls(fault) > calls)
        });
        stand_in::settle();
        assert!(copied.0.definition_event().status().is_none(), "{fault:?}");
        hold.release();
        assert_eq!(download(&there, &copied).unwrap(), [1, 2, 3], "{fault:?}");
    }
}

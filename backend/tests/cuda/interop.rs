//! cudarc's safe layer as the host runtime.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bufferry_backend::cuda::{self, CudaBackend};
use bufferry_backend::{Device, DeviceOptions, Frontier, Op, Platform};
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut, sys};
use stand_in::settle;

use crate::device::{LEN, PATIENCE, block, fill, start_reading, stream};
use crate::{bind, current_context, with_driver, with_stand_in};

fn open() -> (Arc<CudaContext>, Device) {
    let context = CudaContext::new(0).unwrap();
    let backend = CudaBackend::from_cudarc(Arc::clone(&context)).unwrap();
    (context, Device::new(Arc::new(backend), DeviceOptions::default()))
}

#[test]
fn a_slice_is_read_after_its_tracked_write_and_dropped_after_the_read() {
    with_driver(|| {
        let (context, device) = open();
        let (home, writer) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let mut slice = unsafe { home.alloc::<u32>(LEN / 4) }.unwrap();
        home.synchronize().unwrap();
        let hold = device.adopt_cudarc_stream(Arc::clone(&writer)).unwrap().hold().unwrap();
        let (address, tracked) = slice.device_ptr_mut(&writer);
        unsafe { sys::cuMemsetD8Async(address, 6, LEN, writer.cu_stream()) }.result().unwrap();
        drop(tracked);

        let callers = bind(cuda::device_count().unwrap() - 1);
        let (block, ready) = device.adopt_cudarc_slice(slice).unwrap();
        assert_eq!((current_context(), block.size()), (callers, LEN));
        settle();
        assert_eq!(ready.status(), None);
        let finish = start_reading(&device, &block, ready);
        let slice_is_alive = {
            let home = Arc::downgrade(&{ home });
            move || home.strong_count() > 0
        };
        drop(block);
        settle();
        assert!(slice_is_alive());
        hold.release();
        assert!(finish() == [6; LEN]);
        let deadline = Instant::now() + PATIENCE;
        while slice_is_alive() {
            assert!(Instant::now() < deadline, "the slice was never dropped");
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
fn our_work_and_cudarcs_keep_one_order_on_its_stream() {
    with_driver(|| {
        let (context, device) = open();
        let (theirs, other, block) =
            (context.new_stream().unwrap(), stream(&device), block(&device));
        let adopted = device.adopt_cudarc_stream(Arc::clone(&theirs)).unwrap();
        assert_eq!(adopted.raw().0, theirs.cu_stream() as u64);
        let set = |byte, len| {
            let raw = theirs.cu_stream();
            unsafe { sys::cuMemsetD8Async(block.address().0, byte, len, raw) }.result().unwrap();
        };
        let hold = other.hold().unwrap();
        adopted.wait_for(&fill(&other, &block, 1).into()).unwrap();
        set(2, 3);
        let ours = Op::Fill { byte: 3, to: block.address(), len: 2 };
        unsafe { adopted.submit(&Frontier::default(), &[ours]) }.unwrap();
        set(4, 1);
        let finish = start_reading(&device, &block, adopted.record().unwrap());
        settle();
        hold.release();
        assert_eq!(finish()[..4], [4, 3, 2, 1]);
    });
}

#[test]
fn a_capture_that_begins_during_a_call_gets_none_of_our_work() {
    with_stand_in(|| {
        let (context, device) = open();
        let (theirs, block) = (context.new_stream().unwrap(), block(&device));
        let adopted = device.adopt_cudarc_stream(Arc::clone(&theirs)).unwrap();
        theirs.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
        // The driver says that there is no capture, as it would have a moment earlier.
        stand_in::fail("cuStreamIsCapturing", 1, 0);
        let op = Op::Fill { byte: 1, to: block.address(), len: LEN };
        let refused = unsafe { adopted.submit(&Frontier::default(), &[op]) }.unwrap_err();
        let seen = stand_in::counters();
        assert_eq!((seen.faults_injected, seen.calls("cuMemsetD8Async")), (1, 0));
        assert_eq!((refused.enqueued, device.check()), (None, Ok(())));
        _ = unsafe { sys::cuStreamEndCapture(theirs.cu_stream(), &mut std::ptr::null_mut()) };
        assert!(start_reading(&device, &block, fill(&adopted, &block, 5))() == [5; LEN]);
    });
}

#[test]
fn the_context_and_streams_are_kept_alive() {
    with_driver(|| {
        let (context, device) = open();
        let adopted = device.adopt_cudarc_stream(context.new_stream().unwrap()).unwrap();
        drop(context);
        assert_eq!(adopted.record().unwrap().wait(), Ok(()));
        assert_eq!(stream(&device).record().unwrap().wait(), Ok(()));
    });
}

#[test]
fn objects_of_another_context_are_refused() {
    with_driver(|| {
        let (context, device) = open();
        let host = Device::open(Platform::Host, 0).unwrap();
        let mut strangers = vec![host.adopt_cudarc_stream(context.default_stream())];
        if cuda::device_count().unwrap() > 1 {
            strangers
                .push(device.adopt_cudarc_stream(CudaContext::new(1).unwrap().default_stream()));
        }
        for refused in strangers {
            assert!(refused.unwrap_err().to_string().contains("another context"));
        }
    });
}

#[test]
fn a_slices_uses_include_the_reader_that_cudarc_forgot() {
    with_stand_in(|| {
        let (context, device) = open();
        let [home, slow, fast] = [(); 3].map(|()| context.new_stream().unwrap());
        let slice = unsafe { home.alloc::<u8>(LEN) }.unwrap();
        let hold = device.adopt_cudarc_stream(Arc::clone(&slow)).unwrap().hold().unwrap();
        for reader in [&slow, &fast] {
            drop(slice.device_ptr(reader));
        }
        let (block, ready) = device.adopt_cudarc_slice(slice).unwrap();
        ready.wait().unwrap();
        settle();
        assert!(!block.uses().refresh());
        hold.release();
        block.uses().iter().for_each(|event| event.wait().unwrap());
    });
}

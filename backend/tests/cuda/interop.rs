//! cudarc's safe layer as the host runtime.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bufferry_backend::cuda::{self, CudaBackend};
use bufferry_backend::{Device, DeviceOptions, Platform};
use cudarc::driver::{CudaContext, DevicePtrMut, sys};
use stand_in::settle;

use crate::device::{LEN, PATIENCE, start_reading, stream};
use crate::{bind, current_context, with_driver};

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

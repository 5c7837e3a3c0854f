//! Memory that the caller owns: views, and ranges mapped for DMA.

use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver, Sender};

use bufferry::{Device, Literal, Op, Platform, PrimitiveType, Priority, TransferManager};

use crate::harness::*;

type View = args::Client_CreateViewOfDeviceBuffer;

/// The arguments for a view of `u8`s, and a message with the address for each call of its deleter.
fn view_of(client: &Client, start: *mut u8, dims: &[i64]) -> (View, Receiver<usize>) {
    unsafe extern "C" fn deleted(start: Ref<c_void>, sender: Ref<c_void>) {
        // SAFETY: it is the sender from below, which is leaked.
        _ = unsafe { &*sender.as_ptr().cast::<Sender<usize>>() }.send(start.as_ptr().addr());
    }
    let (sender, deletions) = mpsc::channel::<usize>();
    let view = View {
        device_buffer_ptr: Ref::to(start.cast()),
        dims: List::of(dims),
        element_type: PrimitiveType::U8.into(),
        on_delete_callback: Some(deleted),
        on_delete_callback_arg: Ref::to(Box::into_raw(Box::new(sender)).cast()),
        memory: client.memory(0, "device"),
        ..Args::new()
    };
    (view, deletions)
}

fn create(view: View) -> Result<Buffer> {
    invoke(GetPjrtApi().Client_CreateViewOfDeviceBuffer, view).map(|made| Buffer(made.buffer))
}

#[test]
fn a_view_shares_memory_and_gives_it_back_once_unless_it_is_refused() {
    let (client, mut bytes) = (Client::on("host"), [1u8, 4, 2, 5, 3, 6]);
    let (start, columns) = (bytes.as_mut_ptr(), tiled(&[0, 1], &[], &[]));
    let (view, deletions) = view_of(&client, start, &[2, 3]);
    assert_refused(
        create(View { device_buffer_ptr: Ref::NULL, ..view }),
        Code::INVALID_ARGUMENT,
        "not a range",
    );
    assert_refused(create(View { stream: 1, ..view }), Code::UNIMPLEMENTED, "no stream");

    let buffer = create(View { layout: Ref::to(&columns), ..view }).unwrap();
    assert_eq!((buffer.address(), client.bytes_in_use()), (start, 0));
    assert_eq!(buffer.read_as(Ref::to(&tiled(&[1, 0], &[], &[]))).unwrap(), [1, 2, 3, 4, 5, 6]);
    assert!(deletions.try_recv().is_err());
    drop(buffer);
    // Deleters run in order, so any for the refusals would come first.
    assert_eq!(deletions.recv_timeout(PATIENCE), Ok(start.addr()));
    drop(create(View { device_buffer_ptr: Ref::NULL, dims: List::of(&[0]), ..view }).unwrap());
    assert_eq!(deletions.recv_timeout(PATIENCE), Ok(0));
}

#[test]
fn a_view_waits_for_its_stream_and_is_given_back_after_its_last_read() {
    on_cuda(|client| {
        // Another library in the process, with its own stream and memory.
        let other = TransferManager::new(Device::open(Platform::Cuda, 0).unwrap());
        let theirs = other.to_device(Literal::array(&[0u8; 64], [64]).unwrap()).unwrap();
        theirs.definition_event().wait().unwrap();
        let stream = other.device().create_stream(Priority::Default).unwrap();
        let to = theirs.as_view().addresses().next().unwrap();

        let hold = stand_in::hold();
        // SAFETY: the memory is live and nothing else uses it.
        unsafe { stream.submit(&Default::default(), &[Op::Fill { byte: 7, to, len: 64 }]) }
            .unwrap();
        let (view, deletions) = view_of(&client, to.as_ptr(), &[64]);
        let buffer = create(View { stream: stream.raw().0 as isize, ..view }).unwrap();
        let mut got = [0; 64];
        let read = buffer.start_read(&mut got, Ref::NULL).unwrap();
        assert!(!buffer.ready().is_ready());
        drop(buffer);
        assert!(!read.is_ready() && deletions.try_recv().is_err());

        drop(hold);
        read.wait().unwrap();
        assert_eq!((got, deletions.recv_timeout(PATIENCE)), ([7; 64], Ok(to.0 as usize)));
    });
}

fn map(client: &Client, bytes: &mut [u8]) -> Result<()> {
    try_call!(Client_DmaMap { client: client.0, data: bytes.as_mut_ptr(), size: bytes.len() })
        .map(drop)
}

fn unmap(client: Ref<pjrt::Client>, data: *const u8) -> Result<()> {
    try_call!(Client_DmaUnmap { client, data: data.cast_mut() }).map(drop)
}

#[test]
fn mapped_memory_needs_no_staging_on_any_device_and_is_unpinned_after_its_last_copy() {
    on_cuda(|client| {
        let mut data = pattern(LARGE);
        map(&client, &mut data).unwrap();
        let uploads = [0, 1].map(|device| {
            Uploads::new(client.memory(device, "device"), &[&[LARGE as i64]], &[]).unwrap()
        });
        uploads[0].write(0, 0, &data, true).unwrap().wait().unwrap();
        let hold = stand_in::hold();
        let sent = uploads[1].write(0, 0, &data, true).unwrap();

        std::thread::scope(|scope| {
            let unmapping = scope.spawn(|| unmap(client.0, data.as_ptr()));
            stand_in::settle();
            assert!(
                !unmapping.is_finished() && stand_in::counters().calls("cuMemHostUnregister") == 0
            );
            drop(hold);
            unmapping.join().unwrap().unwrap();
        });
        let counters = stand_in::counters();
        assert_eq!((counters.pinned_allocations, counters.pageable_copies), (0, 0));
        assert_eq!((counters.calls("cuMemHostRegister"), counters.live.pinned_bytes), (1, 0));
        sent.wait().unwrap();
        assert!(uploads.iter().all(|each| each.retrieve(0).unwrap().read().unwrap() == data));

        map(&client, &mut data).unwrap();
        drop(client);
        // The staging of the reads was registered too, and has gone with the client.
        let counters = stand_in::counters();
        assert_eq!(counters.calls("cuMemHostUnregister"), counters.calls("cuMemHostRegister"));
        assert_eq!(counters.live.pinned_bytes, 0);
    });
}

#[test]
fn bad_mappings_are_refused() {
    on_both(|client| {
        let mut data = pattern(8192);
        map(&client, &mut data).unwrap();
        assert_refused(map(&client, &mut data[4096..]), Code::ALREADY_EXISTS, "already pinned");
        assert_refused(map(&client, &mut []), Code::INVALID_ARGUMENT, "empty");
        assert_refused(unmap(client.0, data[1..].as_ptr()), Code::NOT_FOUND, "no mapping");

        unmap(client.0, data.as_ptr()).unwrap();
        assert_refused(unmap(client.0, data.as_ptr()), Code::NOT_FOUND, "no mapping");
    });
}

#[test]
fn a_callback_may_unmap() {
    on_both(|client| {
        let mut data = pattern(8192);
        map(&client, &mut data).unwrap();
        let uploads = Uploads::new(client.memory(0, "device"), &[&[1]], &[]).unwrap();
        let ((sender, unmapped), handle, start) =
            (mpsc::channel(), client.0, Ref::to(data.as_ptr()));
        let ready = uploads.retrieve(0).unwrap().ready();
        ready.on_ready(move |_| _ = sender.send(unmap(handle, start.as_ptr())));
        drop(uploads);
        assert_eq!(unmapped.recv_timeout(PATIENCE), Ok(Ok(())));
    });
}

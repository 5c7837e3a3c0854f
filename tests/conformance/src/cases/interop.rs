//! Living with a host runtime: its streams, events, memory and allocator.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bufferry::{
    Address, Allocator, Backend, DefinitionEvent, DeviceError, DeviceOptions, Error, Fault,
    Literal, MemoryKind, Op, Operation, Priority, Route, Source, StreamPolicy, TransferOptions,
};

use crate::rig::Rig;
use crate::support::{
    Pause, Release, assert_waiting, eventually, filled, refused, sample, settle, shape,
};

const BYTES: &str = "u8[4096]";
const LEN: usize = 4096;

fn launches_run_on_the_runtimes_own_stream(rig: &Rig) {
    let raw = rig.backend.create_stream(Priority::Default).unwrap();
    // SAFETY: the stream is live until the end of this case.
    let adopted = unsafe { rig.device().adopt_stream(raw) }.unwrap();
    let pause = Pause::of(&rig.stream);
    let output = rig.identity(&adopted, &rig.produce(BYTES, 1)).unwrap();
    assert_waiting(&output.definition_event());
    pause.release();
    assert_eq!(rig.from_device(&output).unwrap(), filled(BYTES, 1));
    drop(adopted);
    // SAFETY: the library has let go of the stream, and must not have destroyed it.
    unsafe { rig.backend.destroy_stream(raw) }.unwrap();
}

fn imported_memory_waits_for_its_event_and_goes_back_after_its_readers(rig: &Rig) {
    let (backend, (on_release, release)) = (&rig.backend, Release::new());
    let (memory, event) =
        (backend.allocate(MemoryKind::Device, LEN).unwrap(), backend.create_event().unwrap());
    let pause = Pause::of(&rig.stream);
    rig.enqueue(&rig.stream, &[Op::Fill { byte: 4, to: memory, len: LEN }]);
    // SAFETY: the event and the memory are the backend's, and the memory is freed only after its release.
    let (ready, block) = unsafe {
        backend.record(rig.stream.raw(), event).unwrap();
        let ready = rig.device().adopt_event(event).unwrap();
        backend.destroy_event(event).unwrap();
        (ready, rig.device().import_memory(MemoryKind::Device, memory, LEN, on_release).unwrap())
    };
    let download =
        rig.from_device_async(&rig.import(&shape(BYTES), [block], Some(&ready)).unwrap());
    assert_waiting(download.event());
    release.assert_not_yet();
    pause.release();
    assert_eq!(download.wait().unwrap(), filled(BYTES, 4));
    release.assert_unused();
    // SAFETY: it has been released.
    unsafe { backend.free(MemoryKind::Device, memory, LEN) }.unwrap();
}

fn a_definition_event_and_a_point_on_a_stream_convert_both_ways(rig: &Rig) {
    let (device, pause) = (rig.device(), Pause::of(&rig.stream));
    let point = rig.produce(BYTES, 1).definition_event().to_event(device).unwrap();
    let event = DefinitionEvent::from_event(device, &point);
    assert_waiting(&event);
    pause.release();
    event.wait().unwrap();
    assert!(point.is_reached());

    let (promised, _producer) = rig.promise(&shape(BYTES)).unwrap();
    refused!(promised.definition_event().to_event(device), Error::NotRecorded { .. });
}

fn imported_blocks_must_fit_the_shape(rig: &Rig) {
    let block = |rig: &Rig, kind| [rig.device().memory(kind).allocate(16).unwrap()];
    let import = |text, blocks| rig.import(&shape(text), blocks, None);
    refused!(import("u8[17]", block(rig, MemoryKind::Device)), Error::InvalidUse(_));
    refused!(import("(u8[1], u8[1])", block(rig, MemoryKind::Device)), Error::InvalidUse(_));
    refused!(import("u8[16]", block(rig, MemoryKind::PinnedHost)), Error::InvalidUse(_));
    refused!(
        import("u8[16]", block(&rig.neighbour(), MemoryKind::Device)),
        Error::WrongDevice { .. }
    );
}

fn an_export_guards_memory_that_the_runtime_reads(rig: &Rig) {
    let (mut buffer, theirs) = (rig.produce(BYTES, 1), rig.new_stream());
    let (mut export, pause) = (buffer.as_view().export().unwrap(), Pause::of(&theirs));
    let mut launch = rig.launch(&theirs).unwrap();
    let to = launch.output(export.shape()).unwrap().address();
    export.ready().hold_back(&theirs).unwrap();
    rig.enqueue(&theirs, &[Op::Copy { from: export.addresses()[0], to, len: LEN }]);
    // SAFETY: the copy writes all of the output, and the export guards what it reads.
    let seen = unsafe { launch.commit() }.unwrap().remove(0);
    export.note_use(&theirs).unwrap();
    drop(export);
    assert_waiting(rig.to_device_into(&filled(BYTES, 2), &mut buffer).unwrap().event());
    pause.release();
    assert_eq!(rig.from_device(&seen).unwrap(), filled(BYTES, 1));
}

fn the_runtimes_stream_waits_for_a_buffer(rig: &Rig) {
    let (pause, theirs) = (Pause::of(&rig.stream), rig.new_stream());
    rig.produce(BYTES, 1).definition_event().hold_back(&theirs).unwrap();
    let behind = theirs.record().unwrap();
    settle();
    assert_eq!(behind.status(), None);
    pause.release();
    behind.wait().unwrap();
}

fn host_memory_pinned_in_place_goes_by_direct_dma(rig: &Rig) {
    const LEN: usize = 1 << 20;
    let (mut bytes, (on_unpinned, unpinned)) = (vec![3u8; LEN], Release::new());
    // SAFETY: the vector is left alone until it has been unpinned, which follows the upload.
    let buffer = unsafe {
        let _pinned = rig.device().pin(bytes.as_mut_ptr(), LEN, on_unpinned).unwrap();
        let buffer =
            rig.to_device(Source::raw(Literal::array(&bytes, [LEN]).unwrap(), drop)).unwrap();
        buffer.definition_event().wait().unwrap();
        buffer
    };
    unpinned.assert_unused();
    assert!(rig.device_bytes(&buffer) == bytes);
    let route = if rig.is_discrete() { Route::Direct } else { Route::InPlace };
    assert_eq!(rig.stats().traffic(Operation::ToDevice, route).bytes, LEN as u64);
}

#[derive(Debug)]
struct RuntimesAllocator(Arc<dyn Backend>, AtomicUsize);

// SAFETY: the memory comes fresh from the backend.
unsafe impl Allocator for RuntimesAllocator {
    fn allocate(&self, len: usize, _alignment: usize) -> Result<Address, Fault> {
        self.1.fetch_add(len, Ordering::Relaxed);
        self.0.allocate(MemoryKind::Device, len)
    }

    unsafe fn free(&self, start: Address, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.free(MemoryKind::Device, start, len) }.unwrap();
        self.1.fetch_sub(len, Ordering::Relaxed);
    }
}

fn device_memory_comes_from_the_runtimes_allocator(rig: &Rig) {
    let allocator = Arc::new(RuntimesAllocator(Arc::clone(&rig.backend), 0.into()));
    let rig = rig.logical(DeviceOptions::default().allocator(allocator.clone()));
    let buffer = rig.to_device(&sample(BYTES, 1)).unwrap();
    assert!(allocator.1.load(Ordering::Relaxed) >= LEN);
    assert_eq!(rig.from_device(&buffer).unwrap(), sample(BYTES, 1));
    drop((buffer, rig));
    eventually(|| allocator.1.load(Ordering::Relaxed) == 0);
}

fn a_stream_under_graph_capture_is_refused(rig: &Rig) {
    let (rig, probe) = rig.probed();
    // SAFETY: the rig's stream outlives its second handle.
    let adopted = unsafe { rig.device().adopt_stream(rig.stream.raw()) }.unwrap();
    let buffer = rig.produce(BYTES, 1);
    probe.set_capturing(adopted.raw(), true);
    refused!(rig.launch(&adopted), Error::Device(DeviceError::Capturing));
    refused!(buffer.definition_event().hold_back(&adopted), Error::Device(DeviceError::Capturing));
    let merged =
        rig.with(TransferOptions::default().stream_policy(StreamPolicy::Merged(adopted.clone())));
    let copy = merged.copy(&buffer).to(&merged).and_then(|copy| copy.definition_event().wait());
    assert!(copy.unwrap_err().to_string().contains("capturing"));
    probe.set_capturing(adopted.raw(), false);
    assert_eq!(
        rig.from_device(&rig.identity(&adopted, &buffer).unwrap()).unwrap(),
        filled(BYTES, 1)
    );
}

fn logical_devices_have_their_own_limits_streams_and_buffers(rig: &Rig) {
    let [first, second] =
        [1, 2].map(|_| rig.logical(DeviceOptions::default().memory_limit(1 << 20)));
    let full = first.produce("u8[1048576]", 1);
    refused!(first.allocate(&shape("u8[1]")), Error::Allocation { .. });
    refused!(second.from_device(&full), Error::WrongDevice { .. });
    refused!(second.launch(&first.stream), Error::WrongDevice { .. });
    let copy = first.copy(&full).to(&second).unwrap();
    assert!(second.from_device(&copy).unwrap() == filled("u8[1048576]", 1));
}

fn a_layout_names_each_leafs_kind_of_memory(rig: &Rig) {
    const KINDS: [&str; 3] = ["u8[4096]{0}", "u8[4096]{0:S(5)}", "u8[4096]{0:S(6)}"];
    let value = sample(&crate::support::tuple_of(3, BYTES), 1);
    let mut buffer = rig.allocate(&shape(&format!("({})", KINDS.join(", ")))).unwrap();
    let pools = rig.stats().device;
    assert_eq!([pools.memory, pools.pinned, pools.host].map(|pool| pool.in_use), [LEN; 3]);
    rig.to_device_into(&value, &mut buffer).unwrap();
    assert_eq!(rig.from_device(&buffer).unwrap(), value);

    for (from, to) in (0..9).map(|pair| (pair / 3, KINDS[pair % 3])) {
        let mut copy = rig.allocate(&shape(to)).unwrap();
        rig.copy(buffer.view([from]).unwrap()).over(rig, &mut copy).unwrap();
        assert_eq!(rig.from_device(&copy).unwrap(), value.subtree(&[from]).unwrap(), "{from} {to}");
    }
}

super::cases![
    launches_run_on_the_runtimes_own_stream,
    imported_memory_waits_for_its_event_and_goes_back_after_its_readers,
    a_definition_event_and_a_point_on_a_stream_convert_both_ways,
    imported_blocks_must_fit_the_shape,
    an_export_guards_memory_that_the_runtime_reads,
    the_runtimes_stream_waits_for_a_buffer,
    host_memory_pinned_in_place_goes_by_direct_dma,
    device_memory_comes_from_the_runtimes_allocator,
    a_stream_under_graph_capture_is_refused,
    logical_devices_have_their_own_limits_streams_and_buffers,
    a_layout_names_each_leafs_kind_of_memory,
];

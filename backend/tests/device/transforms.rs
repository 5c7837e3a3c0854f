//! Submissions with transforms, and the test backend's checks of them.

use bufferry_backend::testing::Call;
use bufferry_backend::{Address, FaultKind, Kernels, Loop, Platform, Transform, Unit};

use super::*;

const LEN: usize = 256;

fn open_with_kernels() -> (Arc<TestBackend>, Device) {
    // The outer wrapper passes the inner one's kernels on.
    let inner = TestBackend::discrete_host(0).with_kernels();
    let backend = Arc::new(TestBackend::new(Arc::new(inner)));
    (Arc::clone(&backend), Device::new(backend, DeviceOptions::default()))
}

fn reverse(from: Address, to: Address) -> Transform {
    let loops = vec![Loop { count: LEN, from: -1, to: 1 }];
    Transform { from, to, unit: Unit::Bytes(1), loops, blocks: vec![[LEN as isize - 1, 0]] }
}

#[test]
fn only_a_backend_that_is_given_kernels_has_them() {
    for device in [open().1, Device::open(Platform::Host, 0).unwrap()] {
        assert_eq!((device.known_kernels(), device.kernel_failure()), (Some(Kernels::None), None));
        let (from, to) = (block(&device, LEN), block(&device, LEN));
        let transforms = [reverse(from.address(), to.address())];
        let refused =
            unsafe { stream(&device).submit_transforms(&nothing(), &[], &transforms, &[]) };
        assert!(refused.unwrap_err().to_string().contains("runs no kernels"));
    }
    assert_eq!(open_with_kernels().1.known_kernels(), Some(Kernels::AlsoPinnedMemory));
}

#[test]
fn the_three_lists_run_in_order_and_a_position_counts_through_them() {
    let (backend, device) = open_with_kernels();
    let blocks = [(); 3].map(|()| block(&device, LEN));
    let [first, second, third] = blocks.each_ref().map(Block::address);
    let before = [fill_op(&blocks[0], 1), Op::Fill { byte: 2, to: first, len: 1 }];
    let transforms = [reverse(first, second), reverse(second, third)];
    let then = [Op::Copy { from: second.offset(LEN - 1), to: third.offset(1), len: 1 }];
    let submit =
        || unsafe { stream(&device).submit_transforms(&nothing(), &before, &transforms, &then) };
    assert_eq!(read(&device, &blocks[2], &submit().unwrap())[..3], [2, 2, 1]);
    assert_eq!((backend.counters().calls(Call::Record), backend.counters().transforms), (2, 2));

    for position in 0..5 {
        backend.inject(Call::Enqueue, position + 1, FaultKind::Failed);
        let error = submit().unwrap_err();
        assert_eq!(error.position as u64, position);
        _ = error.enqueued.unwrap().wait();
    }
    backend.inject(Call::Execute, 3, FaultKind::Failed);
    assert!(submit().unwrap().wait().is_err());
}

#[test]
fn transforms_are_held_and_take_room_in_the_queue() {
    let (backend, device) = open_with_kernels();
    let (stream, from, to) = (stream(&device), block(&device, LEN), block(&device, LEN));
    let (hold, transforms) = (backend.hold_all(), vec![reverse(from.address(), to.address()); 500]);
    let done = unsafe { stream.submit_transforms(&nothing(), &[], &transforms, &[]) }.unwrap();
    settle();
    assert_eq!((done.status(), stream.has_room_for(20)), (None, false));
    hold.release();
    done.wait().unwrap();
    assert!(stream.has_room_for(20));
}

#[test]
fn a_transform_keeps_to_device_and_pinned_memory() {
    let (backend, device) = open_with_kernels();
    let pinned = device.memory(MemoryKind::PinnedHost).allocate(LEN).unwrap();
    let (block, pageable) = (block(&device, LEN), [0; LEN]);
    let submit = |transform| unsafe {
        let submitted = stream(&device).submit_transforms(&nothing(), &[], &[transform], &[]);
        submitted.map(|done| done.wait().unwrap()).map_err(|error| error.to_string())
    };
    let upload = reverse(pinned.address(), block.address());
    submit(upload.clone()).unwrap();
    assert_eq!(
        (backend.counters().bytes_uploaded, backend.counters().bytes_downloaded),
        (LEN as u64, 0)
    );
    for (transform, words) in [
        (Transform { from: Address::of_host(pageable.as_ptr()), ..upload.clone() }, "the source"),
        (Transform { blocks: vec![[0, 0]], ..upload.clone() }, "the source"),
        (Transform { blocks: vec![[255, 0], [255, 1 << 30]], ..upload.clone() }, "the destination"),
        (Transform { blocks: vec![], ..upload }, "is empty"),
    ] {
        assert!(submit(transform).unwrap_err().contains(words));
    }
}

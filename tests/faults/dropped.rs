//! What a dropped handle lets go of, and where its destructor runs.

use std::fmt;
use std::pin::pin;
use std::sync::{Arc, Weak, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Instant;

use bufferry::{DeviceOptions, Error, ShapedBuffer, TransferOptions};

use crate::rig::*;

/// Its destructor takes the lock of the buffer that remembers it, and tells whether it is a callback.
#[derive(Debug)]
struct Curious(Weak<ShapedBuffer>, mpsc::Sender<Option<bool>>);

impl Drop for Curious {
    fn drop(&mut self) {
        let buffer = self.0.upgrade().inspect(|buffer| _ = buffer.definition_event().status());
        _ = self.1.send(buffer.map(|buffer| buffer.device().is_in_callback()));
    }
}

impl std::error::Error for Curious {}

impl fmt::Display for Curious {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the kernel did not compile")
    }
}

#[test]
fn a_launchs_error_is_dropped_outside_the_lock_of_its_input() {
    let (rig, (sender, dropped)) = (Rig::new(), mpsc::channel());
    let (stream, input) = (rig.stream(), Arc::new(rig.holding(&[1])));
    let mut launch = rig.launch(&stream).unwrap();
    launch.read(&*input).unwrap();
    launch.fail(Curious(Arc::downgrade(&input), sender));
    // A later reader clears the failed one from the buffer.
    for _ in 0..20 {
        stream.record().unwrap().wait().unwrap();
        assert_eq!(bytes_of(&rig.from_device_async(&*input).wait().unwrap()), [1]);
    }
    assert_eq!(dropped.recv().unwrap(), Some(true));
}

#[test]
fn a_dropped_download_behind_a_promise_ends_and_starves_no_other() {
    let limits = DeviceOptions::default().host_limit(2 * MIB);
    let (rig, data) = (Rig::with(limits, TransferOptions::default()), pattern(MIB, 1));
    let (promised, _producer) = rig.promise(row(&data).shape()).unwrap();
    for _ in 0..8 {
        let timed_out = rig.from_device_async(&promised).wait_deadline(Instant::now());
        assert!(matches!(timed_out, Err(Error::TimedOut)));
    }
    eventually(|| rig.stats().running + rig.stats().device.host.in_use == 0);
    assert!(rig.read(&rig.holding(&data)) == data);
}

#[test]
fn a_dropped_download_behind_a_kernel_frees_its_literal_with_its_last_handle() {
    let rig = Rig::tiny();
    let (stream, len) = (rig.stream(), 20 * KIB);
    let (_hold, mut launch) = (stream.hold().unwrap(), rig.launch(&stream).unwrap());
    launch.output(&shape(&format!("u8[{len}]"))).unwrap();
    let output = launch.run(|_, outputs| outputs[0].fill(1)).unwrap().remove(0);
    let event = rig.from_device_async(&output).event().clone();
    settle();
    assert!(event.status().is_none() && rig.stats().device.host.in_use >= len);
    drop(event);
    eventually(|| rig.stats().running + rig.stats().device.host.in_use == 0);
}

struct Task;

impl Wake for Task {
    fn wake(self: Arc<Self>) {}
}

/// Polls a future once and drops it, as a timeout does.
#[track_caller]
fn assert_frees_its_task(future: impl Future) {
    let task = Arc::new(Task);
    {
        let (future, waker) = (pin!(future), Waker::from(Arc::clone(&task)));
        assert!(future.poll(&mut Context::from_waker(&waker)).is_pending());
    }
    assert_eq!(Arc::strong_count(&task), 1);
}

#[test]
fn a_dropped_future_frees_its_task() {
    let rig = Rig::new();
    let (mut promised, _producer) = rig.promise(&shape("u8[1]")).unwrap();
    assert_frees_its_task(promised.definition_event());
    assert_frees_its_task(promised.definition_event().recorded());
    assert_frees_its_task(rig.from_device_async(&promised));
    assert_frees_its_task(rig.to_device_into(row(&[1]), &mut promised).unwrap());
    assert_frees_its_task(promised.view_mut([]).unwrap().recorded());

    // Behind a stream, it is the stream that keeps the wakers.
    let (mut issued, _hold) = (rig.holding(&[1]), rig.backend.hold_all());
    assert_frees_its_task(rig.to_device_into(row(&[2]), &mut issued).unwrap());
    assert_frees_its_task(issued.definition_event());
    assert_frees_its_task(rig.from_device_async(&issued));
}

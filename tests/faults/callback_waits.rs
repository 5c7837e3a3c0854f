//! Waits inside a callback that must end although no other callback can run.

use std::sync::{Arc, mpsc};

use bufferry::Error;

use crate::rig::*;

fn in_callback<T: Send + 'static>(rig: &Rig, body: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = mpsc::channel();
    rig.holding(&[0]).definition_event().on_ready(move |_| _ = sender.send(body()));
    result.recv().unwrap()
}

#[test]
fn a_callback_may_wait_for_a_write_behind_an_export_that_was_dropped_under_capture() {
    let rig = Rig::new();
    let (mut buffer, stream) = (rig.holding(&[1]), rig.stream());
    let mut export = buffer.as_view().export().unwrap();
    rig.backend.set_capturing(stream.raw(), true);
    export.note_use(&stream).unwrap_err();
    drop(export);
    let write = rig.to_device_into(row(&[2]), &mut buffer).unwrap();
    settle();
    assert!(write.status().is_none());

    let backend = Arc::clone(&rig.backend);
    let written = in_callback(&rig, move || {
        backend.set_capturing(stream.raw(), false);
        stream.record().unwrap();
        write.wait()
    });
    written.unwrap();
    assert_eq!(rig.read(&buffer), [2]);
}

#[test]
fn a_callback_may_wait_for_a_transfer_that_it_has_cancelled() {
    let rig = Rig::new();
    let (promised, _producer) = rig.promise(&shape("u8[1]")).unwrap();
    // The job may end before the wait begins, and then any wait would do.
    for _ in 0..100 {
        let download = rig.from_device_async(&promised);
        let result = in_callback(&rig, move || {
            download.cancel();
            download.wait()
        });
        assert!(matches!(result, Err(Error::Cancelled)), "{result:?}");
    }
}

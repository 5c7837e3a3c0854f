//! A stream begins to capture a graph while work that the library guards is still on it.

use std::mem::ManuallyDrop;

use bufferry::{Address, DeviceError, Error, Frontier, Launch, Op, ShapedBuffer, Stream};

use crate::rig::*;

const LEN: usize = 4 * KIB;

/// The ways in which the library may next come upon the stream.
const NEXT_USES: [fn(&Rig, Stream) -> Option<Stream>; 3] = [
    |_, stream| stream.record().map(|_| stream).ok(),
    |rig, stream| rig.launch(&stream).map(Launch::cancel).map(|_| stream).ok(),
    |_, _dropped| None,
];

/// Puts `ops` on the stream, and then a read of `input` into `seen`.
///
/// # Safety
/// All that memory lasts until the stream has got past them.
unsafe fn enqueue(stream: &Stream, ops: &[Op], input: Address, seen: &mut [u8]) {
    let read = Op::Download { from: input, to: Address::of_host(seen.as_mut_ptr()), len: LEN };
    // SAFETY: the caller's promise.
    unsafe { stream.submit(&Frontier::default(), &[ops, &[read]].concat()) }.unwrap();
}

/// `guard` enqueues a reader of the buffer, starts a capture, and lets go of all that it holds.
fn check(guard: impl Fn(&Rig, &Stream, &ShapedBuffer, &mut [u8])) {
    let [old, new] = [1, 2].map(|seed| pattern(LEN, seed));
    for (next_use, drops_input) in NEXT_USES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        // A failed check leaks it, since the stream may still write it.
        let (rig, mut seen) = (Rig::new(), ManuallyDrop::new(vec![0; LEN]));
        let (stream, mut input) = (rig.stream(), Some(rig.holding(&old)));
        let hold = stream.hold().unwrap();
        guard(&rig, &stream, input.as_ref().unwrap(), &mut seen);
        rig.backend.set_capturing(stream.raw(), false);

        input.take_if(|_| drops_input);
        let overwrite = input.as_mut().map(|input| rig.to_device_into(row(&new), input).unwrap());
        let mut others = vec![rig.holding(&new), rig.holding(&new)];
        let _stream = next_use(&rig, stream);
        others.extend([rig.holding(&new), rig.holding(&new)]);
        settle();
        assert!(overwrite.iter().all(|it| it.status().is_none()), "a write passed the kernel");

        hold.release();
        overwrite.into_iter().for_each(|overwrite| overwrite.wait().unwrap());
        others.extend(input);
        let kept = others.len() * LEN;
        eventually(|| {
            let (_, memory) = (rig.trim(), rig.stats().device.memory);
            (memory.in_use, memory.busy) == (kept, 0)
        });
        assert!(ManuallyDrop::into_inner(seen) == old, "the kernel's input changed under it");
        assert!(others.iter().all(|other| rig.read(other) == new), "the kernel wrote to another");
    }
}

fn check_launch(end: fn(Launch)) {
    check(|rig, stream, input, seen| {
        let mut launch = rig.launch(stream).unwrap();
        let (input, output) = (launch.read(input).unwrap(), launch.output(input.shape()).unwrap());
        let fill = Op::Fill { byte: 0xEE, to: output.address(), len: LEN };
        // SAFETY: the launch guards its operands, and `seen` is left alone until they are free.
        unsafe { enqueue(stream, &[fill], input.address(), seen) };
        let event = launch.event().clone();
        rig.backend.set_capturing(stream.raw(), true);
        end(launch);
        assert!(matches!(event.status(), Some(Err(_))));
    });
}

#[test]
fn a_launch_that_commits_under_capture_keeps_its_operands_until_its_kernel_ends() {
    check_launch(|launch| {
        // SAFETY: the kernel fills the output.
        let error = unsafe { launch.commit() }.unwrap_err();
        assert!(matches!(error, Error::Kernel { cause: DeviceError::Capturing }), "{error:?}");
    });
}

#[test]
fn a_launch_that_fails_under_capture_keeps_its_operands_until_its_kernel_ends() {
    check_launch(|launch| launch.fail("the step was given up"));
}

#[test]
fn a_launch_that_is_dropped_under_capture_keeps_its_operands_until_its_kernel_ends() {
    check_launch(drop);
}

#[test]
fn an_export_that_notes_a_use_under_capture_lasts_until_that_use_ends() {
    check(|rig, stream, input, seen| {
        let mut export = input.as_view().export().unwrap();
        // SAFETY: the export guards the input, and `seen` is left alone until that is free.
        unsafe { enqueue(stream, &[], export.addresses()[0], seen) };
        rig.backend.set_capturing(stream.raw(), true);
        assert!(matches!(export.note_use(stream), Err(Error::Device(DeviceError::Capturing))));
    });
}

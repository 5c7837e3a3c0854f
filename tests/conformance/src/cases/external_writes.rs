//! Writes that other code makes by address, as a network engine does.

use std::sync::{Mutex, mpsc};

use bufferry::{BufferViewMut, Error, ExternalGroup, Op, ShapedBuffer};

use crate::rig::Rig;
use crate::support::{PATIENCE, assert_waiting, filled, outcome, refused, shape, soon};

const BYTES: &str = "u8[100]";

/// Gives a buffer that is one array to other code to write.
fn write_externally(buffer: &mut ShapedBuffer) -> ExternalGroup {
    BufferViewMut::from(buffer).write_externally([1]).unwrap().1.remove(0)
}

fn a_hold_parks_later_writes_even_after_its_group_has_failed(rig: &Rig) {
    let mut buffer = rig.produce(BYTES, 1);
    let group = write_externally(&mut buffer);
    let hold = group.hold();
    group.fail(Error::Closed);
    refused!(rig.from_device(&buffer), Error::Closed);

    let overwrite = rig.to_device_into(filled(BYTES, 2), &mut buffer).unwrap();
    assert_waiting(overwrite.event());
    drop(hold);
    outcome(&overwrite).unwrap();
    assert_eq!(rig.from_device(&buffer).unwrap(), filled(BYTES, 2));
}

fn after_a_withdrawal_a_launch_is_still_refused_an_unfilled_promise(rig: &Rig) {
    let (mut buffer, mut producer) = rig.promise(&shape(BYTES)).unwrap();
    // SAFETY: nothing writes it.
    unsafe { write_externally(&mut buffer).withdraw() };
    refused!(rig.launch(&rig.stream).unwrap().read(&buffer), Error::NotRecorded { .. });

    producer.fill([], filled(BYTES, 1)).unwrap();
    rig.launch(&rig.stream).unwrap().read(&buffer).unwrap();
    assert_eq!(rig.from_device(&buffer).unwrap(), filled(BYTES, 1));
}

fn after_a_withdrawal_a_launch_waits_for_the_librarys_earlier_write(rig: &Rig) {
    let (other, (go_on, told)) = (rig.logical(Default::default()), mpsc::channel::<()>());
    let (stream, told) = (other.new_stream(), Mutex::new(told));
    let platform = rig.device().info().platform;
    // SAFETY: it copies each range, and returns the event that follows.
    unsafe {
        rig.register_copy(platform, platform, move |_, _, ranges| {
            _ = told.lock().unwrap().recv_timeout(PATIENCE);
            let ops = ranges.iter().map(|it| Op::Copy { from: it.from, to: it.to, len: it.len });
            Ok(Some(stream.submit(&Default::default(), &Vec::from_iter(ops)).unwrap()))
        });
    }
    let mut buffer = rig.copy(&rig.produce(BYTES, 1)).to(&other).unwrap();
    // SAFETY: only the earlier copy writes it.
    unsafe { write_externally(&mut buffer).withdraw() };

    let mut launch = other.with_deadline(soon()).launch(&other.stream).unwrap();
    refused!(launch.read(&buffer), Error::TimedOut);
    drop(go_on);
    assert_eq!(other.from_device(&buffer).unwrap(), filled(BYTES, 1));
}

fn a_value_that_failed_with_a_timeout_leaves_the_outfeed(rig: &Rig) {
    let (mut failed, outfeed) = (rig.allocate(&shape(BYTES)).unwrap(), rig.outfeed());
    write_externally(&mut failed).fail(Error::TimedOut);
    outfeed.push(&failed, None).unwrap();
    outfeed.push(&rig.produce(BYTES, 1), None).unwrap();
    refused!(outfeed.pop(None), Error::TimedOut);
    assert_eq!(outfeed.pop(None).unwrap(), filled(BYTES, 1));
}

super::cases![
    a_hold_parks_later_writes_even_after_its_group_has_failed,
    after_a_withdrawal_a_launch_is_still_refused_an_unfilled_promise,
    after_a_withdrawal_a_launch_waits_for_the_librarys_earlier_write,
    a_value_that_failed_with_a_timeout_leaves_the_outfeed,
];

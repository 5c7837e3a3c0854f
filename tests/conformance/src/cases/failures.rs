//! A failure reaches every reader as an error, and never as plausible bytes.

use bufferry::testing::Call;
use bufferry::{Error, FaultKind, Literal, StreamPolicy, TransferOptions};

use crate::rig::Rig;
use crate::support::{Pause, filled, refused, sample, shape};

const VALUE: &str = "(u8[100], u8[300000])";

fn a_late_failure_reaches_readers_that_were_already_issued(rig: &Rig) {
    let ((rig, probe), other) = (rig.probed(), rig.neighbour());
    let pause = Pause::of(&rig.stream);
    probe.inject(Call::Execute, 1, FaultKind::Failed);
    let buffer = rig.produce(VALUE, 1);
    let download = rig.from_device_async(&buffer);
    let dependents = [
        rig.identity(&rig.stream, &buffer).unwrap(),
        rig.identity(&rig.new_stream(), &buffer).unwrap(),
        rig.copy(&buffer).to(&rig).unwrap(),
        rig.copy(&buffer).relayed().to(&other).unwrap(),
    ];
    pause.release();
    let cause = refused!(download.wait(), Error::Kernel { .. });
    for dependent in &dependents {
        assert_eq!(refused!(dependent.definition_event().wait(), Error::Kernel { .. }), cause);
    }

    let mut untouched = filled(VALUE, 9);
    refused!(
        rig.from_device_into(&dependents[1], &mut untouched.as_literal_mut()),
        Error::Kernel { .. }
    );
    assert!(untouched == filled(VALUE, 9));
    refused!(rig.identity(&rig.new_stream(), &buffer), Error::Kernel { .. });
}

fn only_a_full_overwrite_clears_a_failure(rig: &Rig) {
    let (mut buffer, producer) = rig.promise(&shape("u8[2]")).unwrap();
    drop(producer);
    let half = buffer.view_mut([]).unwrap().bytes(0..1).unwrap();
    _ = rig.to_device_into(Literal::array(&[1u8], [1]).unwrap(), half);
    refused!(rig.from_device(&buffer), Error::Abandoned);
    rig.to_device_into(&filled("u8[2]", 2), &mut buffer).unwrap();
    assert_eq!(rig.from_device(&buffer).unwrap(), filled("u8[2]", 2));
}

/// Behind a held stream even a host device has to use its streams.
fn no_copy_starts_after_the_first_failure(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let options = TransferOptions::default().staging_bytes(8 << 10);
    let rig = rig.with(options.stream_policy(StreamPolicy::Merged(rig.stream.clone())));
    let (pause, value) = (Pause::of(&rig.stream), "(u8[1024], u8[1024], u8[50000])");
    probe.inject(Call::Enqueue, 2, FaultKind::Failed);
    let mut buffer = rig.allocate(&shape(value)).unwrap();
    let upload = rig.to_device_into(&sample(value, 1), &mut buffer).unwrap();
    pause.release();
    refused!(upload.wait(), Error::Copy { index, .. } if index[..] == [1]);
    assert_eq!(probe.counters().calls(Call::Enqueue), 2);
    refused!(rig.from_device(buffer.view([2]).unwrap()), Error::Copy { .. });

    rig.to_device_into(&sample(value, 2), &mut buffer).unwrap();
    assert!(rig.from_device(&buffer).unwrap() == sample(value, 2));
}

fn a_lost_device_fails_what_is_pending_and_refuses_what_is_new(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let pause = Pause::of(&rig.stream);
    probe.inject(Call::Execute, 1, FaultKind::Lost);
    let buffer = rig.produce(VALUE, 1);
    let download = rig.from_device_async(&buffer);
    pause.release();
    for error in [download.wait().unwrap_err(), rig.to_device(&filled(VALUE, 1)).unwrap_err()] {
        assert!(error.fault().is_some_and(|fault| fault.is_fatal()), "{error:?}");
    }
}

super::cases![
    a_late_failure_reaches_readers_that_were_already_issued,
    only_a_full_overwrite_clears_a_failure,
    no_copy_starts_after_the_first_failure,
    a_lost_device_fails_what_is_pending_and_refuses_what_is_new,
];

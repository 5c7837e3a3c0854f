//! Which streams copies run on: pooled, dedicated, or merged with compute.

use bufferry::testing::Call;
use bufferry::{Error, FaultKind, Literal, LiteralMut, StreamPolicy, TransferOptions};

use crate::rig::Rig;
use crate::support::{Pause, assert_waiting, filled, refused, sample};

const VALUE: &str = "(u8[100], u8[5000])";

fn merged(rig: &Rig) -> Rig {
    rig.with(TransferOptions::default().stream_policy(StreamPolicy::Merged(rig.stream.clone())))
}

fn pooled_streams_are_made_on_demand_within_their_bound(rig: &Rig) {
    let rig = rig.with(TransferOptions::default().pooled_streams(2));
    let source = rig.produce(VALUE, 1);
    assert_eq!(rig.stats().copy_streams.created, 0);
    let copies: Vec<_> = (0..20).map(|_| rig.copy(&source).to(&rig).unwrap()).collect();
    copies.iter().for_each(|copy| assert_eq!(rig.from_device(copy).unwrap(), filled(VALUE, 1)));
    assert!((1..=2).contains(&rig.stats().copy_streams.created));
}

fn each_direction_keeps_to_its_dedicated_stream(rig: &Rig) {
    let streams = [(); 3].map(|()| rig.new_stream());
    let [to_device, from_device, device_to_device] = streams.clone();
    let policy = StreamPolicy::Dedicated { to_device, from_device, device_to_device };
    let rig = rig.with(TransferOptions::default().stream_policy(policy));
    let source = rig.produce(VALUE, 1);
    for (held, stream) in streams.iter().enumerate() {
        let pause = Pause::of(stream);
        let events = [
            rig.to_device(&filled(VALUE, 1)).unwrap().definition_event(),
            rig.from_device_async(&source).event().clone(),
            rig.copy(&source).to(&rig).unwrap().definition_event(),
        ];
        (0..3).filter(|&way| way != held).for_each(|way| events[way].wait().unwrap());
        assert_waiting(&events[held]);
        pause.release();
        events[held].wait().unwrap();
    }
    let stats = rig.stats();
    assert_eq!(stats.upload_streams.created + stats.download_streams.created, 0);
}

fn a_copy_stream_waits_for_the_producers_stream(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let pause = Pause::of(&rig.stream);
    let copy = rig.copy(&rig.produce(VALUE, 1)).to(&rig).unwrap();
    assert!(copy.definition_event().is_recorded(), "the device waits, and not the host");
    assert_eq!((probe.counters().calls(Call::Wait), rig.stats().device.waits_issued), (1, 1));
    pause.release();
    assert_eq!(rig.from_device(&copy).unwrap(), filled(VALUE, 1));
}

fn merged_copies_issue_no_wait_and_let_consumers_go_on_at_enqueue(rig: &Rig) {
    let ((rig, probe), value) = (rig.probed(), sample(VALUE, 1));
    let (rig, pause) = (merged(&rig), Pause::of(&rig.stream));
    let input = rig.to_device(&value).unwrap();
    assert!(input.definition_event().is_recorded());
    let output = rig.identity(&rig.stream, &input).unwrap();
    let download = rig.from_device_async(&rig.copy(&output).to(&rig).unwrap());
    assert_waiting(&input.definition_event());
    pause.release();
    assert_eq!(download.wait().unwrap(), value);
    let device = rig.stats().device;
    assert_eq!((probe.counters().calls(Call::Wait), device.waits_issued), (0, 0));
    assert!(device.waits_skipped >= 3, "{device:?}");
}

fn a_step_keeps_its_sources_and_reports_a_copys_failure(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let (rig, input, mut output) = (merged(&rig), [1u8; 64], [0u8; 64]);
    let step = |output: &mut [u8]| {
        let pause = Pause::of(&rig.stream);
        rig.scope("step", |step| {
            let batch = step.to_device(Literal::array(&input, [64])?)?;
            let result = rig.identity(&rig.stream, &batch)?;
            step.from_device_into(&result, LiteralMut::array(output, [64])?)?;
            pause.release();
            Ok(())
        })
    };
    probe.inject(Call::Execute, 1, FaultKind::Failed);
    refused!(step(&mut output), Error::Copy { .. });
    assert_eq!(output, [0; 64]);
    step(&mut output).unwrap();
    assert_eq!(output, input);
}

super::cases![
    pooled_streams_are_made_on_demand_within_their_bound,
    each_direction_keeps_to_its_dedicated_stream,
    a_copy_stream_waits_for_the_producers_stream,
    merged_copies_issue_no_wait_and_let_consumers_go_on_at_enqueue,
    a_step_keeps_its_sources_and_reports_a_copys_failure,
];

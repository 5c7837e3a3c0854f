//! Spans, statistics, and the dump of who waits for whom.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bufferry::{Operation, TransferOptions};
use tracing::Dispatch;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::rig::Rig;
use crate::support::{Pause, eventually, filled, sample, shape};

const VALUE: &str = "(u8[256], u8[256])";

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    fn has_line_with(&self, parts: &[&str]) -> bool {
        let text = String::from_utf8(self.0.lock().unwrap().clone()).unwrap();
        text.lines().any(|line| parts.iter().all(|part| line.contains(part)))
    }
}

fn spans_say_what_went_where_and_how(rig: &Rig) {
    // With one dispatcher, tracing asks only the current thread's, and other cases' threads have none.
    let _second = Dispatch::new(tracing_subscriber::registry());
    let (log, logger) =
        (Log::default(), tracing_subscriber::fmt().with_span_events(FmtSpan::CLOSE));
    let writer = log.clone();
    let logger = logger.with_max_level(tracing::Level::DEBUG).with_writer(move || writer.clone());
    tracing::subscriber::with_default(logger.finish(), || {
        let buffer = rig.scope("step 7", |step| step.to_device(sample(VALUE, 1))).unwrap();
        rig.from_device(&rig.copy(&buffer).to(rig).unwrap()).unwrap();
        rig.identity(&rig.stream, &buffer).unwrap();
    });

    let device = format!("device={}", rig.device());
    let route = if rig.is_discrete() { "route=\"packed\"" } else { "route=\"in_place\"" };
    for [direction, detail] in [
        ["direction=to_device", "step=\"step 7\""],
        ["direction=to_device", route],
        ["direction=from_device", route],
        ["direction=device_to_device", "route=\"on_device\""],
    ] {
        eventually(|| log.has_line_with(&[direction, detail, &device, "bytes=512", "leaves=2"]));
    }
    eventually(|| log.has_line_with(&["launch{", &device]));
}

fn traffic_is_counted_and_timed_only_on_request(rig: &Rig) {
    let timed = rig.with(TransferOptions::default().timing(true));
    for rig in [rig, &timed] {
        rig.from_device(&rig.to_device(&sample(VALUE, 1)).unwrap()).unwrap();
    }
    for way in [Operation::ToDevice, Operation::FromDevice] {
        eventually(|| timed.stats().total(way).time > Duration::ZERO);
        let traffic = rig.stats().total(way);
        assert_eq!((traffic.bytes, traffic.time), (512, Duration::ZERO));
        assert!(rig.stats().to_string().contains(&way.to_string()));
    }
    assert!(rig.stats().device.memory.peak_in_use >= 512);
}

fn the_dump_names_who_waits_for_whom(rig: &Rig) {
    let (pause, (promised, mut producer)) =
        (Pause::of(&rig.stream), rig.promise(&shape(VALUE)).unwrap());
    let downloads =
        [&promised, &rig.produce("u8[7]", 1)].map(|buffer| rig.from_device_async(buffer));
    let dump: Vec<_> = rig.waits().iter().map(ToString::to_string).collect();
    let has =
        |parts: [&str; 2]| dump.iter().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(has(["download", "promised buffer"]), "{dump:?}");
    assert!(has(["u8[7]", &rig.stream.id().to_string()]), "{dump:?}");

    producer.fill([], filled(VALUE, 1)).unwrap();
    pause.release();
    downloads.into_iter().for_each(|download| drop(download.wait().unwrap()));
    eventually(|| rig.waits().is_empty());
}

fn cheap_work_stays_with_the_caller_and_costly_work_is_handed_off(rig: &Rig) {
    rig.to_device(sample(VALUE, 1)).unwrap();
    assert_eq!(rig.stats().handed_off, 0);
    rig.to_device(filled("u8[8000000]", 1)).unwrap().definition_event().wait().unwrap();
    assert_eq!(rig.stats().handed_off, 1);
}

super::cases![
    spans_say_what_went_where_and_how,
    traffic_is_counted_and_timed_only_on_request,
    the_dump_names_who_waits_for_whom,
    cheap_work_stays_with_the_caller_and_costly_work_is_handed_off,
];

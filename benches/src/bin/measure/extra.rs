//! The `extra` group: what the warm, single-threaded rows of `transfer` do not show.

use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use bufferry::{
    Frontier, OwnedLiteral, Priority, Shape, ShapedBuffer, StreamPolicy, TransferManager,
    TransferOptions,
};
use bufferry_benches::HostTree;
use bufferry_benches::shapes::{resnet18, vector, vectors};

use crate::race::Race;
use crate::report::Timing;
use crate::{Options, transfer};

pub fn run(options: &Options) -> Result<()> {
    type Scenario = fn(&str, &Shape, &Options) -> Result<()>;
    let shapes =
        [("4B", vector(4)?), ("1000x256B", vectors(1000, 256)?), ("64MiB", vector(64 << 20)?)];
    for (scenario, run) in
        [("cold", cold as Scenario), ("queued", queued), ("two threads", two_threads)]
    {
        for (name, shape) in &shapes {
            let case = format!("{scenario} {name}");
            if options.wants(&case) {
                run(&case, &options.shrink_shape(shape)?, options)?;
            }
        }
    }
    transfer::race("resnet18", &TransferManager::new(options.open_device()?), &resnet18()?, options)
}

/// The first upload of a new device and manager, which have no memory, stream or thread yet.
fn cold(case: &str, shape: &Shape, options: &Options) -> Result<()> {
    let host = HostTree::random(shape, 0);
    let source = host.literal()?;
    let (mut first, mut second) = (Vec::new(), Vec::new());
    // This keeps the driver's context, whose creation is no part of a transfer.
    let _context = options.open_device()?;
    for _ in 0..options.shrink(11) {
        let manager = TransferManager::new(options.open_device()?);
        for samples in [&mut first, &mut second] {
            let start = Instant::now();
            manager.to_device(&source)?.definition_event().wait()?;
            samples.push(start.elapsed().as_secs_f64());
        }
        host.check(&manager, &manager.to_device(&source)?)?;
    }
    options.report_times(
        case,
        host.bytes(),
        &[Timing::new("second", second), Timing::new("first", first)],
    )
}

/// An upload behind unfinished work on its stream, which its caller therefore cannot do in place.
fn queued(case: &str, shape: &Shape, options: &Options) -> Result<()> {
    let device = options.open_device()?;
    let stream = device.create_stream(Priority::Default)?;
    let merged = TransferOptions::default().stream_policy(StreamPolicy::Merged(stream.clone()));
    let manager = TransferManager::with_options(device, merged)?;
    let host = HostTree::random(shape, 0);
    let source = Arc::new(OwnedLiteral::from_literal(&host.literal()?)?);
    // The stream stays busy until the sender is dropped. Not for ever: a driver call may wait for it.
    let occupy = || {
        let (sender, receiver) = mpsc::channel::<()>();
        let event = stream.run_on_host(&Frontier::default(), move || {
            _ = receiver.recv_timeout(Duration::from_secs(1))
        });
        event.map(|event| (sender, event)).map_err(|error| anyhow!("{error:?}"))
    };

    let mut race = Race::<ShapedBuffer>::new(case, host.bytes());
    race.add("idle_stream", |buffer| {
        Ok(manager.to_device_into(Arc::clone(&source), buffer)?.wait()?)
    });
    race.add("busy_stream", |buffer| {
        let (busy, _) = occupy()?;
        let transfer = manager.to_device_into(Arc::clone(&source), buffer)?;
        drop(busy);
        Ok(transfer.wait()?)
    });
    race.add("the_earlier_work_alone", |_| {
        let (busy, event) = occupy()?;
        drop(busy);
        Ok(event.wait()?)
    });
    let mut buffer = manager.allocate(shape)?;
    race.run(&mut buffer, options)?;
    host.check(&manager, &buffer)
}

/// The time for each upload when one thread makes them all, and when two share a manager.
fn two_threads(case: &str, shape: &Shape, options: &Options) -> Result<()> {
    let manager = TransferManager::new(options.open_device()?);
    let hosts = [0, 1].map(|seed| HostTree::random(shape, seed));
    let mut buffers = [manager.allocate(shape)?, manager.allocate(shape)?];
    let each = options.shrink(((64 << 20) / hosts[0].bytes()).clamp(2, 5000));
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..=options.shrink(11) {
        for (threads, samples) in (1..).zip(&mut samples) {
            let ready = Barrier::new(threads);
            let submit = |host: &HostTree, buffer: &mut ShapedBuffer| -> Result<_> {
                let source = host.literal();
                ready.wait();
                let (source, start) = (source?, Instant::now());
                (0..each)
                    .try_for_each(|_| manager.to_device_into(&source, &mut *buffer)?.wait())?;
                Ok([start, Instant::now()])
            };
            let spans = thread::scope(|scope| {
                let work = hosts.iter().zip(&mut buffers).take(threads);
                let threads: Vec<_> =
                    work.map(|(host, buffer)| scope.spawn(|| submit(host, buffer))).collect();
                threads
                    .into_iter()
                    .map(|thread| thread.join().expect("it does not panic"))
                    .collect::<Result<Vec<_>>>()
            })?;
            let mut moments = spans.concat();
            moments.sort();
            samples.push(
                (moments[2 * threads - 1] - moments[0]).as_secs_f64() / (threads * each) as f64,
            );
        }
    }
    hosts.iter().zip(&buffers).try_for_each(|(host, buffer)| host.check(&manager, buffer))?;
    // The first round only warmed up.
    let [one, two] = samples.map(|samples| samples[1..].to_vec());
    options.report_times(
        case,
        hosts[0].bytes(),
        &[Timing::new("one_thread", one), Timing::new("two_threads", two)],
    )
}

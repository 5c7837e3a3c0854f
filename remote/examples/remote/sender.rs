//! The first process. It offers buffers that have no data yet, and fills them once the receiver is pulling.

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use bufferry::{OwnedLiteral, Region};
use bufferry_remote::{Endpoint, Terms};

use crate::Result;
use crate::channel::{Channel, LANDED, PULLING};
use crate::data::{Data, bytes_in};

pub fn run(endpoint: &Endpoint, data: &Data, mut receiver: Channel) -> Result<()> {
    writeln!(stdout(), "sender    {} at {}", endpoint.manager().device(), endpoint.address())?;
    let time = send_model(endpoint, data, &mut receiver)?;
    report("model", &format!("{} tensors", data.model.leaves().len()), &data.model, time)?;
    let time = send_pages(endpoint, data, &mut receiver)?;
    report("pages", &format!("{} of 16 KiB", data.sender_pages.len()), &data.pages, time)?;
    let stats = endpoint.stats();
    let (staged, sent) = (stats.bytes_staged as f64 / 1e6, stats.bytes_sent as f64 / 1e6);
    writeln!(stdout(), "staged    {staged:.1} of those {sent:.1} MB, on the sender's side")?;
    writeln!(
        stdout(),
        "Each time runs from the sender's first upload until the last byte has landed. It includes\n\
         those uploads, and registering and first touching the memory, so it is not the link's speed."
    )?;

    receiver.wait_for_success()?;
    let bytes = bytes_in(&data.model) + bytes_in(&data.pages);
    writeln!(stdout(), "verified {bytes} bytes in the second process")?;
    Ok(())
}

fn send_model(endpoint: &Endpoint, data: &Data, receiver: &mut Channel) -> Result<Duration> {
    let (model, mut producer) = endpoint.manager().promise(data.model.shape())?;
    let offer = endpoint.offer(&model, Terms::default())?;
    receiver.send(offer.ticket())?;
    receiver.wait_for(PULLING)?;

    // Each part of the model leaves as soon as it is filled.
    let start = Instant::now();
    for part in 0..data.parts {
        producer.fill([part], data.model.subtree(&[part])?)?;
    }
    receiver.wait_for(LANDED)?;
    let time = start.elapsed();

    offer.wait()?; // From here on, `model` may be overwritten.
    Ok(time)
}

fn send_pages(endpoint: &Endpoint, data: &Data, receiver: &mut Channel) -> Result<Duration> {
    let (manager, pages) = (endpoint.manager(), Region::indices(0, &data.sender_pages[..]));
    let mut cache = manager.allocate_zeroed(&data.cache)?;
    // This stands in for a kernel that has yet to write the pages. The offer follows it.
    let (result, mut producer) = manager.promise(data.pages.shape())?;
    manager.copy(&result).over(manager, cache.region_mut(&pages)?)?;

    let offer = endpoint.offer(cache.region(&pages)?, Terms::default())?;
    receiver.send(offer.ticket())?;
    receiver.wait_for(PULLING)?;

    let start = Instant::now();
    producer.fill([], data.pages.as_literal())?;
    receiver.wait_for(LANDED)?;
    let time = start.elapsed();

    offer.wait()?;
    Ok(time)
}

fn report(name: &str, count: &str, sent: &OwnedLiteral, time: Duration) -> Result<()> {
    let (megabytes, milliseconds) = (bytes_in(sent) as f64 / 1e6, time.as_secs_f64() * 1e3);
    let speed = megabytes / milliseconds;
    let line = format!("{count}, {megabytes:.0} MB in {milliseconds:.0} ms, {speed:.2} GB/s");
    Ok(writeln!(stdout(), "{name:10}{line}")?)
}

//! The second process. It pulls what each ticket names, and compares every byte.

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use bufferry::{BufferView, OwnedLiteral, Region};
use bufferry_remote::Endpoint;

use crate::Result;
use crate::channel::{LANDED, PULLING, next_ticket, reply};
use crate::data::Data;

/// A pull fails after this long, whatever has become of the sender.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn run(endpoint: &Endpoint, data: &Data) -> Result<()> {
    writeln!(stdout(), "receiver  {} at {}", endpoint.manager().device(), endpoint.address())?;
    receive_model(endpoint, data)?;
    receive_pages(endpoint, data)?;
    // The sender has yet to hear that its last offer was pulled.
    Ok(endpoint.shutdown(Instant::now() + PATIENCE)?)
}

/// Into new memory. The ticket has the shape.
fn receive_model(endpoint: &Endpoint, data: &Data) -> Result<()> {
    let (model, transfer) = endpoint.pull(&next_ticket()?, Instant::now() + PATIENCE)?;
    reply(PULLING)?;
    // A runtime need not wait: work that it queues on a tensor of `model` starts when that one has landed.
    transfer.wait()?;
    reply(LANDED)?;
    compare(endpoint, "the model", model.as_view(), &data.model)
}

/// Into other pages of a cache that exists.
fn receive_pages(endpoint: &Endpoint, data: &Data) -> Result<()> {
    let mut cache = endpoint.manager().allocate_zeroed(&data.cache)?;
    let (pages, ticket) = (Region::indices(0, &data.receiver_pages[..]), next_ticket()?);
    let transfer =
        endpoint.pull_into(&ticket, cache.region_mut(&pages)?, Instant::now() + PATIENCE)?;
    reply(PULLING)?;
    transfer.wait()?;
    reply(LANDED)?;
    compare(endpoint, "the pages", cache.region(&pages)?, &data.pages)?;

    let others = cache.region(&Region::indices(0, &data.untouched_pages[..]))?;
    compare(endpoint, "the other pages", others, &OwnedLiteral::zeroed(data.pages.shape())?)
}

fn compare(endpoint: &Endpoint, what: &str, view: BufferView, wanted: &OwnedLiteral) -> Result<()> {
    let found = endpoint.manager().from_device(view)?;
    let is_same = found.shape() == wanted.shape()
        && found.leaves().zip(wanted.leaves()).all(|(a, b)| a.bytes() == b.bytes());
    if is_same { Ok(()) } else { Err(format!("the bytes of {what} are wrong").into()) }
}

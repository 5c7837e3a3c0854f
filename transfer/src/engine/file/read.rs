//! A lane's work in a load: it reads bands, and gives each to its leaves.

use std::future::poll_fn;
use std::sync::Arc;

use bufferry_backend::runtime::Pages;
use bufferry_backend::{Frontier, Op};
use bufferry_literal::checkpoint::Reader;
use bufferry_literal::{Leaf, Literal};

use super::lanes::{Heap, Lane, submit};
use super::member::Member;
use super::task::{Task, Way};
use crate::engine::Engine;
use crate::engine::ring::Slot;
use crate::engine::sizes::SLOTS_PER_LANE;
use crate::plan::{Casts, Direction, Segment};
use crate::{CheckpointProblem as Problem, Operation, Result, Route};

impl Lane {
    /// Moves neighbouring bands that go the same way.
    pub(super) async fn read(&mut self, tasks: &[&Task], way: Way<'_>) {
        let reader = tasks[0].tensor.reader.as_deref().expect("a load has readers");
        let _timer = reader.time(Task::span(tasks).1);
        if tasks.len() > 1 && self.try_read(reader, tasks, way).await.is_ok() {
            return;
        }
        // One by one, so that a failure is only that of the tensors which it is in.
        for task in tasks {
            if let Err(problem) = self.try_read(reader, &[task], way).await {
                task.tensor.fail(&task.tensor.stored.error(problem).into());
            }
        }
    }

    /// An error is the file's. Any other fails its own leaf.
    async fn try_read(
        &mut self,
        reader: &Reader,
        tasks: &[&Task],
        way: Way<'_>,
    ) -> Result<(), Problem> {
        let (start, len) = Task::span(tasks);
        match way {
            Way::InPlace(member) => return read_in_place(reader, tasks[0], member),
            // With no slot to be had, each leaf is staged from the heap by its own device.
            Way::Slot(engine) => {
                if let Some(slot) = self.take_slot(engine, tasks, reader.room_for(len)).await {
                    return self.read_through(slot, engine, reader, tasks).await;
                }
            }
            Way::Skip | Way::Heap => {}
        }
        // A direct read into small pages is a request with hundreds of pieces, which some disks take far longer for.
        let room = reader.room_for(len).max(if reader.is_direct() { Pages::HUGE } else { 0 });
        let bytes = reader.read(start, len, self.heap.room(room)?)?;
        for task in tasks {
            let bytes = &bytes[task.bytes_from(start)];
            let mut is_unpacked = false;
            for member in task.members() {
                let result = match task.tensor.segment(member, task.band, bytes.as_ptr()) {
                    Some(segment) if member.share.is_on_host() => copy(member, &segment),
                    Some(segment) => {
                        // SAFETY: the segment is in `bytes`, and in this band's part of a leaf that is ready.
                        unsafe { member.upload([segment].into_iter().collect()) }.await
                    }
                    None => {
                        convert(task, member, bytes, (&mut self.unpacked, &mut is_unpacked)).await
                    }
                };
                result.unwrap_or_else(|error| task.tensor.fail_member(member, error));
            }
            task.tensor.finish_band(task.band, bytes);
        }
        Ok(())
    }

    /// It first waits for its own oldest slot, so that all lanes together leave half of the ring to others.
    async fn take_slot(&mut self, engine: &Engine, tasks: &[&Task], len: usize) -> Option<Slot> {
        if self.flights.len() == SLOTS_PER_LANE
            && let Some(oldest) = self.flights.pop_front()
        {
            // The jobs hear of a failure themselves.
            _ = poll_fn(|cx| oldest.poll_reached(cx)).await;
        }
        let is_elsewhere =
            |it: &Member| !it.share.is_on_host() && !std::ptr::eq(&*it.engine, engine);
        match tasks.iter().flat_map(|task| task.members()).any(is_elsewhere) {
            // Another device may keep it waiting for long, so it counts as stalled.
            true => engine.up.ring.try_take(len, true).ok()?,
            false => engine.up.ring.take(len).await.ok(),
        }
    }

    /// Reads into a slot of `owner`'s, from which every device copies.
    async fn read_through(
        &mut self,
        mut slot: Slot,
        owner: &Engine,
        reader: &Reader,
        tasks: &[&Task],
    ) -> Result<(), Problem> {
        let ((start, len), mut copies) = (Task::span(tasks), Vec::new());
        // SAFETY: the slot is new, and no copy is issued until the slice has gone.
        let bytes = reader.read(start, len, unsafe { slot.bytes_mut() })?;
        let mut done = Vec::with_capacity(tasks.len());
        for task in tasks {
            let (tensor, bytes) = (&*task.tensor, &bytes[task.bytes_from(start)]);
            for member in task.members() {
                let Some(segment) = tensor.segment(member, task.band, bytes.as_ptr()) else {
                    continue;
                };
                let Segment { host: from, device: to, len, .. } = segment;
                let result = match member.share.is_on_host() {
                    true => copy(member, &segment),
                    false => member
                        .begin(Operation::ToDevice, Route::Chunked, len)
                        .map(|()| copies.push((tensor, member, Op::Upload { from, to, len }))),
                };
                result.unwrap_or_else(|error| tensor.fail_member(member, error));
            }
            done.push(tensor.checksum(bytes));
        }

        // The owner's copies come first, since the slot is shared after them.
        copies
            .sort_by_key(|(_, it, _)| (!std::ptr::eq(&*it.engine, owner), Arc::as_ptr(&it.engine)));
        let (mut slot, mut flight) = (Arc::new(slot), Frontier::default());
        for copies in copies.chunk_by(|(_, a, _), (_, b, _)| Arc::ptr_eq(&a.engine, &b.engine)) {
            // SAFETY: these are this chunk's parts of leaves that are ready, and the slot is kept below.
            let Some(event) = (unsafe { submit(Direction::ToDevice, copies) }).await else {
                continue;
            };
            let engine = &copies[0].1.engine;
            match Arc::get_mut(&mut slot).filter(|_| std::ptr::eq(&**engine, owner)) {
                Some(slot) => slot.note_use(&event),
                // A ring knows only its own device's events. Another's may never be reached, if that one is lost.
                None => engine.keep_until(Some(&event), Arc::clone(&slot)),
            }
            flight.insert(&event);
        }
        self.flights.push_back(flight);
        tasks
            .iter()
            .zip(done)
            .for_each(|(task, checksum)| task.tensor.count_band(task.band, checksum));
        Ok(())
    }
}

fn read_in_place(reader: &Reader, task: &Task, member: &Member) -> Result<(), Problem> {
    let (tensor, (start, len)) = (&task.tensor, Task::span(&[task]));
    let Some(segment) = tensor.segment(member, task.band, std::ptr::null()) else { return Ok(()) };
    if let Err(error) = member.begin(Operation::ToDevice, Route::InPlace, len) {
        tensor.fail_member(member, error);
        return Ok(());
    }
    // SAFETY: the CPU reaches the leaf, which is ready and which its job holds. No other lane has this band of it.
    let leaf = unsafe { std::slice::from_raw_parts_mut(segment.device.as_ptr(), segment.len) };
    reader.read_buffered(start, leaf)?;
    tensor.finish_band(task.band, leaf);
    Ok(())
}

/// For a segment that [`Tensor::segment`](super::tensor::Tensor::segment) has made of the lane's own bytes.
fn copy(member: &Member, segment: &Segment) -> Result<()> {
    member.begin(Operation::ToDevice, Route::InPlace, segment.len)?;
    // SAFETY: as for a read in place.
    unsafe { segment.device.as_ptr().copy_from_nonoverlapping(segment.host.as_ptr(), segment.len) };
    Ok(())
}

/// Gives a member its part of a band in its own type and layout. A packed band is unpacked once for all members.
async fn convert(
    task: &Task,
    member: &Member,
    bytes: &[u8],
    (unpacked, is_unpacked): (&mut Heap, &mut bool),
) -> Result<()> {
    let (stored, band) = (&task.tensor.stored, task.tensor.band(task.band)?);
    let len = band.array.host_byte_size();
    let elements = if stored.bits() < 8 {
        let elements = unpacked.room(len).map_err(|error| stored.error(error))?;
        if !std::mem::replace(is_unpacked, true) {
            stored.unpack(bytes, elements);
        }
        elements
    } else {
        &bytes[..len]
    };
    let leaf = match stored.dynamic_sizes() {
        [] => Leaf::new(elements),
        sizes => Leaf::new(elements).with_dynamic_sizes(sizes),
    };
    let literal = Literal::from_leaves(&band.array.clone().into(), [leaf])?;
    let plan = member.share.upload(member.engine.planning(Casts::Any), &band, &literal)?;
    // SAFETY: the plan is from the elements, which are borrowed here, to this band's part of a leaf that is ready.
    unsafe { member.upload(plan) }.await
}

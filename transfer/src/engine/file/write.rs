//! A lane's work in a save: it gathers bands from their leaves, and writes them.

use bufferry_backend::Op;
use bufferry_literal::{Leaf, LeafMut, LiteralMut};

use super::lanes::{Heap, Lane, submit};
use super::member::Member;
use super::task::{Task, Way};
use crate::engine::Engine;
use crate::order::WaitMode;
use crate::plan::{Casts, Direction, Segment};
use crate::{CheckpointProblem as Problem, Operation, Result, Route};

impl Lane {
    /// Moves neighbouring bands that go the same way. Any failure stops the save.
    pub(super) async fn write(&mut self, tasks: &[&Task], way: Way<'_>) {
        let written = match way {
            Way::InPlace(member) => write_in_place(tasks[0], member),
            Way::Slot(engine) => write_through_slot(engine, tasks).await,
            Way::Skip | Way::Heap => self.write_through_heap(tasks).await,
        };
        written.unwrap_or_else(|error| tasks[0].tensor.fail(&error));
    }

    async fn write_through_heap(&mut self, tasks: &[&Task]) -> Result<()> {
        let (start, len) = Task::span(tasks);
        let room = self.heap.room(len).map_err(|error| tasks[0].tensor.stored.error(error))?;
        for task in tasks {
            let bytes = &mut room[task.bytes_from(start)];
            let gathered = match task.members().all(|member| member.share.is_straight()) {
                true => gather(task, bytes).await,
                false => convert(task, bytes, &mut self.unpacked).await,
            };
            gathered.inspect_err(|error| task.tensor.fail(error))?;
        }
        write(tasks, room)
    }
}

fn write_in_place(task: &Task, member: &Member) -> Result<()> {
    let Some(segment) = task.tensor.segment(member, task.band, std::ptr::null()) else {
        return Ok(());
    };
    member.begin(Operation::FromDevice, Route::InPlace, segment.len)?;
    // SAFETY: the CPU reaches the leaf, which is ready. Its job holds it, and keeps writers away.
    let bytes = unsafe { std::slice::from_raw_parts(segment.device.as_ptr(), segment.len) };
    task.tensor.stored.write_at(bytes, task.bytes().start)?;
    task.tensor.finish_band(task.band, bytes);
    Ok(())
}

async fn write_through_slot(engine: &Engine, tasks: &[&Task]) -> Result<()> {
    let ((start, len), mut copies) = (Task::span(tasks), Vec::new());
    let mut slot = engine.down.ring.take(len).await?;
    for task in tasks {
        let at = slot.address().offset(task.bytes_from(start).start).as_ptr();
        for member in task.members() {
            if let Some(Segment { device, host, len, .. }) =
                task.tensor.segment(member, task.band, at)
            {
                member.begin(Operation::FromDevice, Route::Chunked, len)?;
                copies.push((&*task.tensor, member, Op::Download { from: device, to: host, len }));
            }
        }
    }
    // SAFETY: these are this chunk's parts of leaves that are ready, and the slot is noted at once.
    let Some(event) = (unsafe { submit(Direction::FromDevice, &copies) }).await else {
        return Ok(());
    };
    slot.note_use(&event);
    WaitMode::Async.wait(&event).await?;
    if tasks.iter().any(|task| task.tensor.has_failed()) {
        return Ok(());
    }
    // SAFETY: its copies have stopped.
    write(tasks, unsafe { slot.bytes_mut() })
}

/// Writes bands whose elements are in `room`, with zeros for their padding.
fn write(tasks: &[&Task], room: &mut [u8]) -> Result<()> {
    let (start, _) = Task::span(tasks);
    for Task { tensor, band } in tasks {
        let [end, padded] =
            [tensor.stored.bytes_of(tensor.bands.elements(*band)), tensor.bytes_of(*band)];
        room[(end.end - start) as usize..(padded.end - start) as usize].fill(0);
    }
    tasks[0].tensor.stored.write_at(room, start)?;
    tasks.iter().for_each(|task| task.tensor.finish_band(task.band, &room[task.bytes_from(start)]));
    Ok(())
}

/// Fills a band from members that have the file's own bytes.
async fn gather(task: &Task, bytes: &mut [u8]) -> Result<()> {
    for member in task.members() {
        let segment = task.tensor.segment(member, task.band, bytes.as_mut_ptr());
        // SAFETY: the segment is in `bytes`, which is borrowed here, and in a leaf that is ready.
        unsafe { member.download(segment.into_iter().collect()) }.await?;
    }
    Ok(())
}

/// Fills a band from members of any layout.
async fn convert(task: &Task, bytes: &mut [u8], unpacked: &mut Heap) -> Result<()> {
    let (stored, band) = (&task.tensor.stored, task.tensor.band(task.band)?);
    let (array, len) = (&band.array, band.array.host_byte_size());
    let (elements, packed) = match stored.bits() {
        ..8 => (unpacked.room(len).map_err(|error| stored.error(error))?, Some(bytes)),
        _ => (&mut bytes[..len], None),
    };
    let mut sizes = (!array.is_static()).then(|| vec![0; array.rank()]);
    if sizes.is_some() {
        // A download writes only the elements within the sizes.
        elements.fill(0);
    }
    for member in task.members() {
        let leaf = sizes
            .as_deref_mut()
            .into_iter()
            .fold(LeafMut::new(elements), LeafMut::with_dynamic_sizes);
        let literal = LiteralMut::from_leaves(&array.clone().into(), [leaf])?;
        let plan = member.share.download(member.engine.planning(Casts::None), &band, literal)?;
        // SAFETY: the plan is to the elements and sizes, which are borrowed here, from a leaf that is ready.
        unsafe { member.download(plan) }.await?;
    }
    let leaf = sizes.as_deref().into_iter().fold(Leaf::new(elements), Leaf::with_dynamic_sizes);
    leaf.check_values(array).map_err(|_| stored.error(Problem::Value))?;
    stored.make_canonical(elements);
    packed.into_iter().for_each(|bytes| stored.pack(elements, bytes));
    sizes.into_iter().for_each(|sizes| task.tensor.set_dynamic_sizes(sizes));
    Ok(())
}

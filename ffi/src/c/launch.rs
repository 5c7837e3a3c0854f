//! The bracket around a kernel.

use std::ffi::c_char;

use bufferry::{Address, Launch, Operand, Shape, ShapedBuffer};

use super::arguments::{array_mut, escaped, required, text};
use super::call::{call, create, free};
use super::error::{Failure, Result};
use super::part::{Part, view, view_mut};
use super::{
    BUFFERRY_INVALID_STATE, BUFFERRY_UNSUPPORTED, BufferryBuffer, BufferryError, BufferryEvent,
    BufferryManager, BufferryPart, BufferryShape, BufferryStream,
};

/// Work that a runtime is about to put on its own stream: name the operands, enqueue the kernel, and commit.
/// Operands are numbered from 0, in the order that they were added.
#[derive(Debug)]
pub struct BufferryLaunch {
    /// `None` once it has ended.
    open: Option<Launch>,
    operands: Vec<Slot>,
}

/// Bytes that lie together on a device.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryRun {
    /// The first.
    pub address: u64,
    /// How many there are.
    pub size: usize,
}

#[derive(Debug)]
struct Slot {
    operand: Operand,
    role: Role,
}

#[derive(Debug)]
enum Role {
    /// An input, what is written in place, or an output that the caller has or can never have.
    Nothing,
    New,
    Donated,
    /// What the launch's end gave.
    Ready(ShapedBuffer),
}

fn ended() -> Failure {
    Failure::new(BUFFERRY_INVALID_STATE, "the launch has already ended")
}

fn slot(operands: &mut [Slot], operand: usize) -> Result<&mut Slot> {
    let count = operands.len();
    let missing = || {
        Failure::invalid(format_args!(
            "the launch has {count} operands, so none is number {operand}"
        ))
    };
    operands.get_mut(operand).ok_or_else(missing)
}

/// An operand of a launch that has not ended.
fn open_operand(launch: Option<&mut BufferryLaunch>, operand: usize) -> Result<&Operand> {
    let BufferryLaunch { open, operands } = required(launch, "launch")?;
    open.as_ref().ok_or_else(ended)?;
    Ok(&slot(operands, operand)?.operand)
}

/// [`open_operand`], and its rank.
fn open_array(launch: Option<&mut BufferryLaunch>, number: usize) -> Result<(&Operand, usize)> {
    let operand = open_operand(launch, number)?;
    let Some(array) = operand.shape().as_array() else {
        let shape = operand.shape().brief();
        return Err(Failure::invalid(format_args!("operand {number} is {shape}, and no array")));
    };
    Ok((operand, array.rank()))
}

fn add(
    launch: Option<&mut BufferryLaunch>,
    role: Role,
    number: Option<&mut usize>,
    name: impl FnOnce(&mut Launch) -> Result<Operand>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let BufferryLaunch { open, operands } = required(launch, "launch")?;
        let operand = name(open.as_mut().ok_or_else(ended)?)?;
        *number.unwrap_or(&mut 0) = operands.len();
        operands.push(Slot { operand, role });
        Ok(())
    })
}

/// [`add`], for an operand that stays in its caller's buffer.
pub(super) fn add_in_place(
    launch: Option<&mut BufferryLaunch>,
    number: Option<&mut usize>,
    name: impl FnOnce(&mut Launch) -> Result<Operand>,
) -> Option<Box<BufferryError>> {
    add(launch, Role::Nothing, number, name)
}

/// Ends a launch, and gives the buffers that come back to the operands whose role `is_returned`.
fn end(
    launch: Option<&mut BufferryLaunch>,
    is_returned: fn(&Role) -> bool,
    finish: impl FnOnce(Launch) -> Result<Vec<ShapedBuffer>>,
) -> Result<()> {
    let BufferryLaunch { open, operands } = required(launch, "launch")?;
    let mut buffers = finish(open.take().ok_or_else(ended)?)?.into_iter();
    for Slot { role, .. } in operands {
        *role =
            is_returned(role).then(|| buffers.next()).flatten().map_or(Role::Nothing, Role::Ready);
    }
    Ok(())
}

/// # Safety
/// `to` has room for `count` addresses.
pub(super) unsafe fn write_addresses(
    shape: &Shape,
    addresses: &[Address],
    to: *mut u64,
    count: usize,
) -> Result<()> {
    if count != addresses.len() {
        let (shape, leaves) = (shape.brief(), addresses.len());
        return Err(Failure::invalid(format_args!(
            "{shape} has {leaves} leaves, but `count` is {count}"
        )));
    }
    // SAFETY: the caller's promise.
    let to = unsafe { array_mut(to, count, "addresses") }?;
    to.iter_mut().zip(addresses).for_each(|(to, address)| *to = address.0);
    Ok(())
}

/// Begins a launch on a stream of the manager's device.
///
/// Ownership: the caller frees `*launch`, also after it has ended.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_launch_begin(
    manager: Option<&BufferryManager>,
    stream: Option<&BufferryStream>,
    launch: Option<&mut *mut BufferryLaunch>,
) -> Option<Box<BufferryError>> {
    create(launch, "launch", || {
        let open = required(manager, "manager")?.0.launch(&required(stream, "stream")?.0)?;
        Ok(BufferryLaunch { open: Some(open), operands: Vec::new() })
    })
}

/// Adds an input: the stream waits for its data, and nothing overwrites or reuses it before the kernel is done.
/// `operand`, which may be null, gets its number.
///
/// Ownership: borrows; `buffer` may be freed at once.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_read(
    launch: Option<&mut BufferryLaunch>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    operand: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    add_in_place(launch, operand, |launch| Ok(launch.read(unsafe { view(buffer, part) }?)?))
}

/// Adds an output of exactly this shape, in new memory. `operand`, which may be null, gets its number.
///
/// Ownership: the launch has the output until `bufferry_launch_take_output`.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_launch_output(
    launch: Option<&mut BufferryLaunch>,
    shape: Option<&BufferryShape>,
    operand: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    add(launch, Role::New, operand, |launch| Ok(launch.output(&required(shape, "shape")?.0)?))
}

/// Adds an output that takes over a subtree's memory and contents, once its readers are done. A part that is a
/// reshape or a bitcast of a leaf gives the output that shape. `operand`, which may be null, gets its number.
///
/// Ownership: the leaves are taken out of `buffer`, which the caller still frees.
/// Threads: exclusive use of `launch` and `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_donate(
    launch: Option<&mut BufferryLaunch>,
    buffer: Option<&mut BufferryBuffer>,
    part: *const BufferryPart,
    operand: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    add(launch, Role::Donated, operand, |launch| {
        // SAFETY: the header's rules.
        let part = unsafe { Part::new(part, "part") }?;
        Ok(launch.donate(part.of_mut((&mut required(buffer, "buffer")?.0).into())?)?)
    })
}

/// Adds a part that the kernel writes anew where it lies, once earlier work on it is done. That also mends a part
/// that has failed. The launch may read or write the buffer's other bytes too. Until it ends, other work on these
/// parks. `operand`, which may be null, gets its number.
///
/// Ownership: borrows; `buffer` stays the caller's, and may be freed at once.
/// Threads: exclusive use of `launch` and `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_overwrite(
    launch: Option<&mut BufferryLaunch>,
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
    operand: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let to = || unsafe { view_mut(buffer, part) };
    add_in_place(launch, operand, |launch| Ok(launch.overwrite(to()?)?))
}

/// As `bufferry_launch_overwrite`, for a kernel that also reads the old value, or leaves some of it as it is.
///
/// Ownership: borrows; `buffer` stays the caller's, and may be freed at once.
/// Threads: exclusive use of `launch` and `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_update(
    launch: Option<&mut BufferryLaunch>,
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
    operand: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let to = || unsafe { view_mut(buffer, part) };
    add_in_place(launch, operand, |launch| Ok(launch.update(to()?)?))
}

/// Where each of an operand's `count` leaves starts. One with no bytes is at 0. For a region with gaps that is its
/// first element, and the kernel also needs `bufferry_launch_byte_strides` or `bufferry_launch_runs`.
///
/// Ownership: the addresses are for this launch's kernel alone.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_addresses(
    launch: Option<&mut BufferryLaunch>,
    operand: usize,
    addresses: *mut u64,
    count: usize,
) -> Option<Box<BufferryError>> {
    call(|| {
        let operand = open_operand(launch, operand)?;
        // SAFETY: the header's rules.
        unsafe { write_addresses(operand.shape(), operand.addresses(), addresses, count) }
    })
}

/// The bytes between neighbours on each of an array's `rank` axes, from its address. Where there is no such distance,
/// as for tiles, packed elements and most lists of indices, it gives `BUFFERRY_UNSUPPORTED`.
///
/// Ownership: borrows.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_byte_strides(
    launch: Option<&mut BufferryLaunch>,
    operand: usize,
    byte_strides: *mut isize,
    rank: usize,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (operand, axes) = open_array(launch, operand)?;
        let shape = operand.shape().brief();
        if rank != axes {
            return Err(Failure::invalid(format_args!(
                "{shape} has {axes} axes, but `rank` is {rank}"
            )));
        }
        let strides = operand.byte_strides().ok_or_else(|| {
            let why =
                format_args!("the elements of this {shape} are not evenly spaced; use its runs");
            Failure::new(BUFFERRY_UNSUPPORTED, why)
        })?;
        // SAFETY: the header's rules.
        unsafe { array_mut(byte_strides, rank, "byte_strides") }?.copy_from_slice(&strides);
        Ok(())
    })
}

/// The runs of an array's bytes. One after another, they are an array of its shape. The first `capacity` go to
/// `runs`, and `count` gets how many there are, which is at most 1 unless the operand is a region with gaps.
///
/// Ownership: the addresses are for this launch's kernel alone.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_runs(
    launch: Option<&mut BufferryLaunch>,
    operand: usize,
    runs: *mut BufferryRun,
    capacity: usize,
    count: Option<&mut usize>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (all, count) = (open_array(launch, operand)?.0.runs(), required(count, "count")?);
        // SAFETY: the header's rules.
        let room = unsafe { array_mut(runs, capacity, "runs") }?;
        *count = 0;
        for (Address(address), size) in all {
            if let Some(run) = room.get_mut(*count) {
                *run = BufferryRun { address, size };
            }
            *count += 1;
        }
        Ok(())
    })
}

/// The address from which compiled code walks an operand: an array's own, or a tuple's index table, which holds
/// one 64-bit address for each element. A buffer's tables are written on first use, and the stream waits for them.
///
/// Ownership: the address is for this launch's kernel alone.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_launch_root_address(
    launch: Option<&mut BufferryLaunch>,
    operand: usize,
    address: Option<&mut u64>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (BufferryLaunch { open, operands }, address) =
            (required(launch, "launch")?, required(address, "address")?);
        *address =
            open.as_mut().ok_or_else(ended)?.root_address(&slot(operands, operand)?.operand)?.0;
        Ok(())
    })
}

/// The event that will define all that the launch writes. It fails if the kernel or one of the inputs does. Ask for it
/// before the launch ends.
///
/// Ownership: the caller frees `*event`.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_launch_event(
    launch: Option<&mut BufferryLaunch>,
    event: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create(event, "event", || {
        Ok(BufferryEvent(
            required(launch, "launch")?.open.as_ref().ok_or_else(ended)?.event().clone(),
        ))
    })
}

/// Hands out an output, once. Before the launch ends, its consumers park until then. After a cancellation, it
/// gives a donated input back as it was.
///
/// Ownership: the caller frees `*buffer`.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_launch_take_output(
    launch: Option<&mut BufferryLaunch>,
    operand: usize,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    create(buffer, "buffer", || {
        let BufferryLaunch { open, operands } = required(launch, "launch")?;
        let slot = slot(operands, operand)?;
        match (std::mem::replace(&mut slot.role, Role::Nothing), open) {
            (Role::Ready(buffer), _) => Ok(BufferryBuffer(buffer)),
            (Role::New | Role::Donated, Some(launch)) => {
                Ok(BufferryBuffer(launch.take_output(&slot.operand)?))
            }
            _ => Err(Failure::new(
                BUFFERRY_INVALID_STATE,
                format_args!(
                    "operand {operand} is an input, is written in place, has been taken, or went with a launch that was not committed"
                ),
            )),
        }
    })
}

/// Ends the launch, and records the event that defines its outputs. The work enqueued on the stream meanwhile must
/// write every byte of each new output and overwritten part. It reads only operands, and writes only outputs and the
/// parts that it overwrites or updates, without their gaps.
///
/// Ownership: borrows.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_commit(
    launch: Option<&mut BufferryLaunch>,
) -> Option<Box<BufferryError>> {
    let is_output = |role: &Role| matches!(role, Role::New | Role::Donated);
    // SAFETY: the caller vouches for the kernel.
    call(|| end(launch, is_output, |launch| Ok(unsafe { launch.commit() }?)))
}

/// Ends a launch whose kernel could not be run. Whatever reads what it was to write gets
/// `BUFFERRY_PRODUCER_FAILED`, with this message, in which what cannot be printed is escaped.
///
/// Ownership: borrows.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_launch_fail(
    launch: Option<&mut BufferryLaunch>,
    message: *const c_char,
) -> Option<Box<BufferryError>> {
    call(|| {
        // SAFETY: the header's rules.
        let message = escaped(unsafe { text(message, "message") }?);
        end(
            launch,
            |_| false,
            |launch| {
                launch.fail(message);
                Ok(Vec::new())
            },
        )
    })
}

/// Ends a launch that has enqueued nothing. Its donated inputs can then be taken, and swapped back into place.
/// What it was to write in place keeps its old value.
///
/// Ownership: borrows.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_launch_cancel(
    launch: Option<&mut BufferryLaunch>,
) -> Option<Box<BufferryError>> {
    call(|| end(launch, |role| matches!(role, Role::Donated), |launch| Ok(launch.cancel())))
}

/// Frees a launch, and the outputs that were not taken. If it has not ended, its outputs fail.
///
/// Ownership: takes `launch`.
/// Threads: exclusive use of `launch`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_launch_free(launch: Option<Box<BufferryLaunch>>) {
    free(launch);
}

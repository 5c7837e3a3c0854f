//! Holds a freshly loaded kernel to the reference, since each driver compiles it anew.

use std::slice;

use super::Kernel;
use crate::cuda::CudaBackend;
use crate::cuda::backend::{cu_stream, retry_until_fatal};
use crate::transform::reference;
use crate::{
    Address, Backend, Fault, FaultKind, Float, Kernels, Loop, MemoryKind, Op, Priority, RawStream,
    Transform, Unit,
};

/// The size of the source, and of the destination of each case.
const AREA: usize = 2048;
const CASES: usize = 10;
/// The source, and then the destinations.
const LEN: usize = AREA * (1 + CASES);

/// Copies of each width, as permutations of blocks, and casts from and to each format.
fn cases(start: Address) -> [Transform; CASES] {
    use Float::{BF16, F8E4M3FN, F8E5M2, F16, F32};
    let copies = [1, 2, 4, 8, 16].map(Unit::Bytes);
    let casts = [(F32, F16), (F16, F8E4M3FN), (F8E4M3FN, BF16), (BF16, F8E5M2), (F8E5M2, F32)];
    let casts = casts.map(|(from, to)| Unit::Cast { from, to });
    std::array::from_fn(|case| {
        let unit = [copies, casts].as_flattened()[case];
        let [from, to] = unit.widths().map(|width| width as isize);
        // The second block of a cast is misaligned.
        let (rows, skew) = if case < copies.len() { (9, 0) } else { (50, 1) };
        let half = AREA as isize / 2;
        Transform {
            from: start,
            to: start.offset(AREA * (1 + case)),
            unit,
            loops: vec![
                Loop { count: rows, from: 5 * from, to },
                Loop { count: 5, from: -from, to: rows as isize * to },
            ],
            blocks: vec![[4 * from, half], [half + 4 * from + skew, skew]],
        }
    })
}

/// Runs the cases on a stream and in memory of their own, and gives all of that back.
pub(super) fn run(backend: &CudaBackend, kernel: &Kernel) -> Result<(), Fault> {
    let mut scratch = Scratch { backend, stream: None, memory: Vec::new() };
    let tried = run_in(&mut scratch, kernel);
    tried.and(scratch.release())
}

fn run_in(scratch: &mut Scratch<'_>, kernel: &Kernel) -> Result<(), Fault> {
    // Every byte occurs, so the casts meet NaNs, infinities and subnormals.
    let input: Vec<_> = (0..LEN).map(|at| (at * 37 + at / 256) as u8).collect();
    let mut expected = input.clone();
    for case in cases(Address::of_host(expected.as_mut_ptr())) {
        // SAFETY: each case stays within its two areas of the vector.
        unsafe { reference::run(&case) };
    }

    let backend = scratch.backend;
    let stream = *scratch.stream.insert(backend.create_stream(Priority::Highest)?);
    let host = scratch.allocate(MemoryKind::PinnedHost)?;
    let device = scratch.allocate(MemoryKind::Device)?;
    // SAFETY: the memory is ours and `LEN` long, and nothing uses it yet.
    unsafe { host.as_ptr().copy_from(input.as_ptr(), LEN) };
    // SAFETY: `scratch` keeps the stream and the memory until the wait below has ended.
    let enqueued = unsafe { enqueue(backend, kernel, stream, host, device) };
    // SAFETY: the stream is live.
    let wait = |_: &_| unsafe { kernel.api.cuStreamSynchronize(cu_stream(stream)) };
    let sleep = || kernel.context.enter_relaxed(wait);
    // The kernel may still be running, so its memory is never freed.
    retry_until_fatal(sleep(), sleep).inspect_err(|_| scratch.memory.clear())?;
    enqueued?;

    // SAFETY: as above, and the work has stopped.
    let found = unsafe { slice::from_raw_parts(host.as_ptr(), LEN) };
    let Some(at) = found.iter().zip(&expected).position(|(found, expected)| found != expected)
    else {
        return Ok(());
    };
    let message = format!("the kernel failed its trial: byte {at} of {LEN} is wrong");
    Err(Fault::new(FaultKind::Failed, message))
}

/// Takes `host` to `device`, runs the cases there, and brings all back.
///
/// # Safety
/// The stream is live, and both have `LEN` bytes that nothing else uses until the work has run.
unsafe fn enqueue(
    backend: &CudaBackend,
    kernel: &Kernel,
    stream: RawStream,
    host: Address,
    device: Address,
) -> Result<(), Fault> {
    // SAFETY: the caller's promise, and the kernel gets only memory that it reaches.
    let cross = |from, to, op| unsafe {
        // A kernel that claims to reach pinned memory shows that too.
        if kernel.reach() == Kernels::AlsoPinnedMemory {
            let (unit, blocks) = (Unit::Bytes(LEN), vec![[0, 0]]);
            kernel.enqueue(cu_stream(stream), &Transform { from, to, unit, loops: vec![], blocks })
        } else {
            backend.enqueue(stream, &[op]).map_err(|refused| refused.fault)
        }
    };
    cross(host, device, Op::Upload { from: host, to: device, len: LEN })?;
    for case in cases(device) {
        // SAFETY: each case stays within its two areas of `device`.
        unsafe { kernel.enqueue(cu_stream(stream), &case) }?;
    }
    cross(device, host, Op::Download { from: device, to: host, len: LEN })
}

/// What the trial has taken from the driver. It is released only while no work uses its memory.
struct Scratch<'a> {
    backend: &'a CudaBackend,
    stream: Option<RawStream>,
    memory: Vec<(MemoryKind, Address)>,
}

impl Scratch<'_> {
    fn allocate(&mut self, kind: MemoryKind) -> Result<Address, Fault> {
        self.backend.allocate(kind, LEN).inspect(|&start| self.memory.push((kind, start)))
    }

    /// Gives back all that it can, and reports the first refusal.
    fn release(self) -> Result<(), Fault> {
        // SAFETY: each allocation is ours, and idle.
        let free = |&(kind, start): &_| unsafe { self.backend.free(kind, start, LEN) };
        // SAFETY: the stream is ours, and is not used again.
        let destroyed = self.stream.map(|stream| unsafe { self.backend.destroy_stream(stream) });
        self.memory.iter().map(free).chain(destroyed).fold(Ok(()), Result::and)
    }
}

//! Puts copies, fills and host functions on a stream.

use std::ffi::c_void;
use std::{mem, thread};

use cudarc::driver::sys::CUstream;

use super::api::{Api, Refusal};
use super::batch::LONGEST_RUN;
use super::context::{Context, cu_context};
use crate::runtime::{contain_panic, follow_process_affinity, host_function};
use crate::{EnqueueFault, Fault, HostFn, Op};

/// # Safety
/// As [`Backend::enqueue`](crate::Backend::enqueue), for a stream of `context`.
pub(super) unsafe fn ops(
    context: &Context,
    stream: CUstream,
    ops: &[Op],
) -> Result<(), EnqueueFault> {
    match *ops {
        [] => return Ok(()),
        [op] => {
            // SAFETY: the context is current, and the caller vouches for the rest.
            let issued = context.enter(|api| unsafe { issue(api, stream, op) });
            return issued.map_err(|fault| EnqueueFault { position: 0, fault });
        }
        _ => {}
    }
    let runs = ops
        .chunk_by(|a, b| mem::discriminant(a) == mem::discriminant(b))
        .flat_map(|run| run.chunks(LONGEST_RUN));
    // Any host address may be of registered memory, since other code registers some too.
    let batch = context.driver.batch.as_ref().filter(|_| context.takes_host_addresses);
    let mut position = 0;
    let outcome = context.enter(|api| {
        for run in runs {
            if let Some(batch) = batch
                // SAFETY: the context is current, and the caller vouches for the rest.
                && unsafe { batch.try_issue(stream, run) }?
            {
                position += run.len();
                continue;
            }
            for &op in run {
                // SAFETY: as above.
                unsafe { issue(api, stream, op) }?;
                position += 1;
            }
        }
        Ok(())
    });
    outcome.map_err(|fault| EnqueueFault { position, fault })
}

/// # Safety
/// As [`ops`], with the stream's context current.
#[inline]
unsafe fn issue(api: &Api, stream: CUstream, op: Op) -> Result<(), Refusal> {
    // SAFETY: the caller keeps each range valid until the operation has run.
    unsafe {
        match op {
            Op::Upload { from, to, len } => {
                api.cuMemcpyHtoDAsync_v2(to.0, from.as_ptr().cast(), len, stream)
            }
            Op::Download { from, to, len } => {
                api.cuMemcpyDtoHAsync_v2(to.as_ptr().cast(), from.0, len, stream)
            }
            Op::Copy { from, to, len } => api.cuMemcpyDtoDAsync_v2(to.0, from.0, len, stream),
            Op::PeerCopy { from, to, len, from_space, to_space } if from_space == to_space => {
                api.cuMemcpyDtoDAsync_v2(to.0, from.0, len, stream)
            }
            Op::PeerCopy { from, to, len, from_space, to_space } => {
                let (to_context, from_context) = (cu_context(to_space), cu_context(from_space));
                api.cuMemcpyPeerAsync(to.0, to_context, from.0, from_context, len, stream)
            }
            Op::Fill { byte, to, len } => api.cuMemsetD8Async(to.0, byte, len, stream),
        }
    }
}

/// # Safety
/// The stream is a live one of `context`.
pub(super) unsafe fn host_fn(
    context: &Context,
    stream: CUstream,
    function: HostFn,
) -> Result<(), Fault> {
    let data = Box::into_raw(Box::new(function));
    // SAFETY: the stream is live, and `data` is what `run_host_fn` expects.
    let outcome = context
        .enter(|api| unsafe { api.cuLaunchHostFunc(stream, Some(run_host_fn), data.cast()) });
    if outcome.is_err() {
        // SAFETY: the driver did not take the function, so the box is still ours.
        let function = unsafe { Box::from_raw(data) };
        contain_panic(|| drop(function));
    }
    outcome
}

/// The driver refuses calls from its own thread, and we would take those errors for a lost device. So that a closure
/// which breaks the rule cannot cause that, it gets a thread of ours while the driver's waits.
///
/// # Safety
/// `data` is a `Box<HostFn>` that nothing else uses again.
unsafe extern "C" fn run_host_fn(data: *mut c_void) {
    // SAFETY: the driver runs each host function at most once, with the pointer that it was given.
    let mut function = Some(unsafe { Box::from_raw(data.cast::<HostFn>()) });
    let mut run = || function.take().into_iter().for_each(host_function::run);
    thread::scope(|scope| {
        _ = thread::Builder::new().name("bufferry-closure".into()).spawn_scoped(scope, || {
            follow_process_affinity();
            run();
        });
    });
    // If no thread could be started, it is still here.
    run();
}

//! Which calls wait for a busy device, and what pinning costs.

use std::time::Instant;

use anyhow::Result;
use bufferry_benches::Bytes;
use cudarc::driver::{result, sys};

use super::batch::Batch;
use super::kernels::{BUSY, Kernels};
use crate::Options;
use crate::raw::{DeviceBytes, Stream};

pub fn run(stream: &Stream, kernels: &Kernels, options: &Options) -> Result<()> {
    let work = if kernels.are_supported() { "a kernel" } else { "a host function" };
    // The first launch loads code, which is no part of any answer.
    kernels.occupy(stream)?;
    stream.wait()?;
    let probe = Probe { stream, kernels };
    options
        .report_facts(&format!("driver pageable copies behind {work}"), probe.copies(options)?)?;
    options.report_facts(&format!("driver pinning beside {work}"), probe.pinning()?)?;

    let mut memory = Bytes::random(options.shrink(256 << 20), 0);
    let (gigabytes, mut costs) = (memory.len() as f64 / 1e9, Vec::new());
    pinning_calls(&mut memory, |name, call| {
        let start = Instant::now();
        call()?;
        costs.push((name.into(), format!("{:.3} s/GB", start.elapsed().as_secs_f64() / gigabytes)));
        Ok(())
    })?;
    options.report_facts("driver pinning on an idle device", costs)
}

type Call<'a> = &'a mut dyn FnMut() -> Result<()>;

struct Probe<'a> {
    stream: &'a Stream,
    kernels: &'a Kernels,
}

impl Probe<'_> {
    /// Makes a call while the stream is busy, waits for the stream, and says whether the call did.
    fn stalls(&self, call: Call) -> Result<String> {
        self.kernels.occupy(self.stream)?;
        let start = Instant::now();
        let outcome = call();
        let took = start.elapsed();
        self.stream.wait()?;
        Ok(match outcome {
            Ok(()) if took > BUSY / 2 => format!("blocks ({took:.1?})"),
            Ok(()) => format!("returns ({took:.1?})"),
            Err(error) => format!("fails: {error}"),
        })
    }

    fn copies(&self, options: &Options) -> Result<Vec<(String, String)>> {
        let sizes: &[usize] = if options.quick { &[4] } else { &[4, 64, 1 << 10, 64 << 10] };
        let (mut facts, on) = (Vec::new(), self.stream.0);
        for kibi in sizes {
            let len = kibi << 10;
            let (mut host, device) = (Bytes::random(len, 0), DeviceBytes::new(self.stream, len)?);
            let at = device.start(len);
            // SAFETY: both sides have `len` bytes, and `stalls` waits for the copy.
            let up =
                self.stalls(&mut || Ok(unsafe { result::memcpy_htod_async(at, &host, on) }?))?;
            // SAFETY: as above.
            let down =
                self.stalls(&mut || Ok(unsafe { result::memcpy_dtoh_async(&mut host, at, on) }?))?;
            facts.extend([(format!("{kibi} KiB up"), up), (format!("{kibi} KiB down"), down)]);

            let (host, at) = (host.as_mut_ptr().expose_provenance(), at as usize);
            for (way, ends) in [("up", [at, host]), ("down", [host, at])] {
                if let Some(batch) = Batch::new(self.stream, ends, 2, len / 2, len / 2) {
                    // SAFETY: as above.
                    let answer = self.stalls(&mut || unsafe { batch.issue(self.stream) })?;
                    facts.push((format!("{kibi} KiB {way}, batched"), answer));
                }
            }
        }
        Ok(facts)
    }

    fn pinning(&self) -> Result<Vec<(String, String)>> {
        let mut facts = Vec::new();
        pinning_calls(&mut Bytes::random(1 << 20, 0), |name, call| {
            let mut outcome = Ok(());
            let answer = self.stalls(&mut || {
                outcome = call();
                Ok(())
            })?;
            facts.push((name.into(), answer));
            outcome
        })?;
        Ok(facts)
    }
}

/// Has `observe` make each call that pins or unpins as much as `memory`. It must pass errors on.
fn pinning_calls(
    memory: &mut [u8],
    mut observe: impl FnMut(&str, Call) -> Result<()>,
) -> Result<()> {
    let (start, len, mut block) = (memory.as_mut_ptr().cast(), memory.len(), std::ptr::null_mut());
    // SAFETY: each call undoes the one before it, if that succeeded, and no copy uses the memory.
    unsafe {
        observe("cuMemHostAlloc", &mut || {
            Ok(sys::cuMemHostAlloc(&mut block, len, sys::CU_MEMHOSTALLOC_PORTABLE).result()?)
        })?;
        observe("cuMemFreeHost", &mut || Ok(result::free_host(block)?))?;
        observe("cuMemHostRegister", &mut || {
            Ok(sys::cuMemHostRegister_v2(start, len, 0).result()?)
        })?;
        observe("cuMemHostUnregister", &mut || Ok(sys::cuMemHostUnregister(start).result()?))
    }
}

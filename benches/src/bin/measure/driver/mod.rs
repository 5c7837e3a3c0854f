//! The `driver` and `driver-fault` groups: what NVIDIA's documentation leaves open.

mod batch;
mod kernels;
mod speeds;
mod stalls;

use std::ffi::c_void;

use anyhow::Result;
use cudarc::driver::{DriverError, result, sys};

use self::kernels::Kernels;
use crate::Options;
use crate::raw::{DeviceBytes, PinnedBytes, Stream};

pub fn run(options: &Options) -> Result<()> {
    let stream = &Stream::new()?;
    identity(stream, options)?;
    zero_sizes(stream, options)?;
    stalls::run(stream, &Kernels::load(stream)?, options)?;
    speeds::run(stream, options)
}

fn identity(stream: &Stream, options: &Options) -> Result<()> {
    let (device, mut version) = (result::device::get(0)?, 0);
    // SAFETY: the device exists, and each call writes one integer.
    let pitch = unsafe {
        sys::cuDriverGetVersion(&mut version).result()?;
        result::device::get_attribute(
            device,
            sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH,
        )?
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut paths = maps.lines().filter_map(|line| line.find('/').map(|at| &line[at..]));
    let library = paths.find(|path| path.contains("/libcuda.so")).unwrap_or("unknown");
    let mut facts = vec![
        ("device".into(), result::device::get_name(device)?),
        ("library".into(), library.into()),
        ("version".into(), version.to_string()),
        ("maximum pitch".into(), pitch.to_string()),
    ];
    for name in batch::SYMBOLS {
        let exists = batch::symbol::<*const c_void>(stream, name).is_some();
        facts.push((name.into(), if exists { "present" } else { "absent" }.into()));
    }
    options.report_facts("driver identity", facts)
}

fn zero_sizes(stream: &Stream, options: &Options) -> Result<()> {
    let (device, mut pinned) =
        (DeviceBytes::new(stream, 8)?, PinnedBytes::copy_of(stream, &[0; 8])?);
    let (at, on) = (device.start(8), stream.0);
    // SAFETY: no call has a byte to touch. Whatever the allocations return is leaked.
    let outcomes = unsafe {
        [
            ("cuMemAlloc", result::malloc_sync(0).map(drop)),
            ("cuMemAllocAsync", result::malloc_async(on, 0).map(drop)),
            ("cuMemHostAlloc", result::malloc_host(0, 0).map(drop)),
            ("cuMemcpyHtoDAsync", result::memcpy_htod_async(at, &pinned[..0], on)),
            ("cuMemcpyDtoHAsync", result::memcpy_dtoh_async(&mut pinned[..0], at, on)),
            ("cuMemcpyDtoDAsync", result::memcpy_dtod_async(at, at + 4, 0, on)),
            ("cuMemsetD8Async", result::memset_d8_async(at, 0, 0, on)),
        ]
    };
    stream.wait()?;
    options.report_facts("driver calls for zero bytes", outcomes.map(describe))
}

/// What events say once a kernel has failed. Nothing can use CUDA in this process afterwards.
pub fn run_fault(options: &Options) -> Result<()> {
    const CASE: &str = "driver after a kernel traps";
    let (stream, other) = (Stream::new()?, Stream::new()?);
    let kernels = Kernels::load(&stream)?;
    let event = || result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
    let (unrecorded, before, behind, elsewhere) = (event()?, event()?, event()?, event()?);
    // SAFETY: the streams and the events stay live.
    let outcomes = unsafe {
        result::event::record(before, stream.0)?;
        result::event::synchronize(before)?;
        // These hold the streams until both events are recorded.
        kernels.occupy(&stream)?;
        kernels.occupy(&other)?;
        kernels.occupy(&other)?;
        if !kernels.fault(&stream)? {
            stream.wait().and(other.wait())?;
            return options.report_facts(CASE, [("not answered".into(), "no kernels".into())]);
        }
        result::event::record(behind, stream.0)?;
        result::event::record(elsewhere, other.0)?;
        [
            ("wait for an event behind it", result::event::synchronize(behind)),
            ("query of that event", result::event::query(behind)),
            ("query of one complete before", result::event::query(before)),
            ("query of one on another stream", result::event::query(elsewhere)),
            ("query of one never recorded", result::event::query(unrecorded)),
            ("a new record", result::event::record(before, other.0)),
        ]
    };
    options.report_facts(CASE, outcomes.map(describe))
}

fn describe((call, outcome): (&str, Result<(), DriverError>)) -> (String, String) {
    (call.into(), outcome.map_or_else(|error| error.to_string(), |()| "success".into()))
}

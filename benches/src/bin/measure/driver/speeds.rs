//! The driver's own speeds: by size of copy, and for each way to move many pieces.

use anyhow::Result;
use bufferry_benches::Bytes;
use cudarc::driver::{result, sys};

use super::batch::Batch;
use crate::Options;
use crate::race::Race;
use crate::raw::{DeviceBytes, PinnedBytes, Stream};

pub fn run(stream: &Stream, options: &Options) -> Result<()> {
    for kibi in [4, 64, 1 << 10, 4 << 10, 16 << 10, 256 << 10] {
        bandwidth(stream, kibi, options)?;
    }
    for len in [16, 256, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20] {
        pieces(stream, len, options)?;
    }
    Ok(())
}

fn bandwidth(stream: &Stream, kibi: usize, options: &Options) -> Result<()> {
    let pageable = Bytes::random(options.shrink(kibi << 10), 0);
    let (len, pinned) = (pageable.len(), PinnedBytes::copy_of(stream, &pageable)?);
    let device = &DeviceBytes::new(stream, len)?;
    let mut race = Race::<(PinnedBytes, Bytes)>::new(format!("driver one copy of {kibi} KiB"), len);
    race.add("pinned_up", |(pinned, _)| stream.upload(pinned, device));
    race.add("pinned_down", |(pinned, _)| stream.download(pinned, device));
    race.add("pageable_up", |(_, pageable)| stream.upload(pageable, device));
    race.add("pageable_down", |(_, pageable)| stream.download(pageable, device));
    race.run(&mut (pinned, pageable), options).map(drop)
}

/// Uploads pinned pieces that have gaps between them.
fn pieces(stream: &Stream, len: usize, options: &Options) -> Result<()> {
    let (count, pitch) = (options.shrink(((64 << 20) / len).min(1024)), 2 * len);
    let host = &PinnedBytes::copy_of(stream, &Bytes::random(count * pitch, 0))?;
    let device = &DeviceBytes::new(stream, count * pitch)?;
    let (at, on) = (device.start(count * pitch), stream.0);

    let mut race =
        Race::<PinnedBytes>::new(format!("driver {count} pieces of {len} B up"), count * len);
    race.add("loop", |_| {
        let issued = host.chunks(pitch).zip((at..).step_by(pitch)).try_for_each(|(piece, to)| {
            // SAFETY: the piece is within both sides, which outlive the wait.
            unsafe { result::memcpy_htod_async(to, &piece[..len], on) }
        });
        stream.wait().and(issued.map_err(Into::into))
    });
    race.add("packed", |staging| {
        for (slot, piece) in staging.chunks_mut(len).zip(host.chunks(pitch)) {
            slot.copy_from_slice(&piece[..len]);
        }
        stream.upload(staging, device)
    });
    let ends = [at as usize, host.as_ptr().expose_provenance()];
    if let Some(batch) = Batch::new(stream, ends, count, len, pitch) {
        // SAFETY: the pieces are within both sides, which outlive the wait.
        race.add("batch", move |_| unsafe { batch.issue(stream) }.and(stream.wait()));
    }
    let rows = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
        srcHost: host.as_ptr().cast(),
        srcDevice: 0,
        srcArray: std::ptr::null_mut(),
        srcPitch: pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: std::ptr::null_mut(),
        dstDevice: at,
        dstArray: std::ptr::null_mut(),
        dstPitch: pitch,
        WidthInBytes: len,
        Height: count,
    };
    race.add("rows_of_a_2d_copy", |_| {
        // SAFETY: the rows are within both sides, which outlive the wait.
        unsafe { sys::cuMemcpy2DAsync_v2(&rows, on) }.result()?;
        stream.wait()
    });
    race.run(&mut PinnedBytes::copy_of(stream, &host[..count * len])?, options).map(drop)
}

//! The `transpose` group: ready plans, run each way into warm memory, whole and in chunks.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bufferry::ArrayShape;
use bufferry::relayout::{Plan, Workers};
use bufferry_benches::Bytes;

use crate::Options;
use crate::race::Race;

/// A row-major host array and its layout on the device.
const CASES: [(&str, &str); 9] = [
    ("f32[4096,4096]", "{0,1}"),
    ("f32[4097,4099]", "{0,1}"),
    ("u8[8192,8192]", "{0,1}"),
    ("bf16[4096,4096]", "{0,1}"),
    ("f64[2048,2048]", "{0,1}"),
    ("f32[32,224,224,3]", "{2,1,3,0}"),
    ("f32[32,56,56,64]", "{2,1,3,0}"),
    ("f32[12,16,20,14,18,16]", "{2,3,0,5,1,4}"),
    ("f32[4096,4096]", "{1,0:T(8,128)}"),
];

/// Sizes in which a transfer is staged, each with its name.
const CHUNKS: [(&str, usize); 2] = [("1MiB", 1 << 20), ("256KiB", 256 << 10)];

type Racer = fn(String, &ArrayShape, &ArrayShape, &Options) -> Result<()>;

/// The words that name a case, and how it is timed. Only the first has a peer in XLA.
const RACES: [(&str, &str, Racer); 3] =
    [("transpose", "to", encode), ("decode", "from", decode), ("chunks of", "in", in_chunks)];

pub fn run(options: &Options) -> Result<()> {
    for (prefix, preposition, race) in RACES {
        for (host, layout) in CASES {
            let case = match layout.trim_end_matches('}').split_once(':') {
                Some((_, tile)) => format!("{prefix} {host} {preposition} {tile}"),
                None => format!("{prefix} {host}"),
            };
            if options.wants(&case) {
                let device = options.shrink_shape(&format!("{host}{layout}").parse()?)?;
                let device = device.as_array().context("not an array")?;
                let host = ArrayShape::new(device.element_type(), device.dimensions())?;
                race(case, &host, device, options)?;
            }
        }
    }
    Ok(())
}

fn encode(case: String, host: &ArrayShape, device: &ArrayShape, options: &Options) -> Result<()> {
    let plan = &Plan::new(host, None, device)?;
    let len = plan.device_len();
    let (source, pools) = (&Bytes::random(len, 0), [Workers::new(1), Workers::new(2)]);
    let mut out = Bytes::random(len, 1);

    let mut race = Race::<Bytes>::new(&case, len);
    race.add("memcpy", |out| {
        out.copy_from_slice(source);
        Ok(())
    });
    for workers in &pools {
        out.fill(0);
        plan.encode(source, 0..len, &mut out, workers)?;
        check(plan, host, source, &out).context(case.clone())?;
        race.add(format!("plan_{}t", workers.threads()), move |out| {
            Ok(plan.encode(source, 0..len, out, workers)?)
        });
    }
    race.run(&mut out, options).map(drop)
}

fn decode(case: String, host: &ArrayShape, device: &ArrayShape, options: &Options) -> Result<()> {
    let plan = &Plan::new(host, None, device)?;
    let len = plan.device_len();
    let (payload, pools) = (&Bytes::random(len, 0), [Workers::new(1), Workers::new(2)]);
    let mut out = Bytes::random(len, 1);

    let mut race = Race::<Bytes>::new(&case, len);
    race.add("memcpy", |out| {
        out.copy_from_slice(payload);
        Ok(())
    });
    for workers in &pools {
        out.fill(0);
        plan.decode(0..len, payload, &mut out, workers)?;
        check(plan, host, &out, payload).context(case.clone())?;
        race.add(format!("plan_{}t", workers.threads()), move |out| {
            Ok(plan.decode(0..len, payload, out, workers)?)
        });
    }
    race.run(&mut out, options).map(drop)
}

/// One thread converts the array a chunk at a time, as a staged transfer does.
fn in_chunks(
    case: String,
    host: &ArrayShape,
    device: &ArrayShape,
    options: &Options,
) -> Result<()> {
    let plan = &Plan::new(host, None, device)?;
    let len = plan.device_len();
    let (source, workers) = (&Bytes::random(len, 0), &Workers::serial());
    let mut out = Bytes::random(len, 1);

    let mut race = Race::<Bytes>::new(&case, len);
    race.add("memcpy", |out| {
        out.copy_from_slice(source);
        Ok(())
    });
    for (size, max_len) in CHUNKS {
        let encode = move |out: &mut Bytes| {
            Ok(chunks(plan, max_len).try_for_each(|chunk| {
                plan.encode(source, chunk.clone(), &mut out[chunk], workers)
            })?)
        };
        let decode = move |out: &mut Bytes| {
            Ok(chunks(plan, max_len)
                .try_for_each(|chunk| plan.decode(chunk.clone(), &source[chunk], out, workers))?)
        };
        encode(&mut out).and_then(|()| check(plan, host, source, &out)).context(case.clone())?;
        decode(&mut out).and_then(|()| check(plan, host, &out, source)).context(case.clone())?;
        race.add(format!("encode_{size}"), encode);
        race.add(format!("decode_{size}"), decode);
    }
    race.run(&mut out, options).map(drop)
}

fn chunks(plan: &Plan, max_len: usize) -> impl Iterator<Item = Range<usize>> {
    let from =
        move |start| (start < plan.device_len()).then(|| start..plan.chunk_end(start, max_len));
    std::iter::successors(from(0), move |before| from(before.end))
}

/// Looks up elements from all over the array, one by one.
fn check(plan: &Plan, host: &ArrayShape, array: &[u8], payload: &[u8]) -> Result<()> {
    // A prime, so that the samples fall on every position within blocks and tiles.
    const STEP: usize = 61;
    let width = host.element_type().byte_width();
    let mut index = vec![0; host.rank()];
    for (number, element) in array.chunks(width).enumerate().rev().step_by(STEP) {
        let mut rest = number;
        for (digit, size) in index.iter_mut().zip(host.dimensions()).rev() {
            (rest, *digit) = (rest / size, rest % size);
        }
        let slot = plan.element_offset(&index).context("no such element")?;
        ensure!(&payload[slot * width..][..width] == element, "element {index:?} is misplaced");
    }
    Ok(())
}

//! The `transpose` group: ready plans, run into warm memory.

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

pub fn run(options: &Options) -> Result<()> {
    for (host, layout) in CASES {
        let case = match layout.trim_end_matches('}').split_once(':') {
            Some((_, tile)) => format!("transpose {host} to {tile}"),
            None => format!("transpose {host}"),
        };
        if options.wants(&case) {
            let device = options.shrink_shape(&format!("{host}{layout}").parse()?)?;
            let device = device.as_array().context("not an array")?;
            let host = ArrayShape::new(device.element_type(), device.dimensions())?;
            race(case, &host, device, options)?;
        }
    }
    Ok(())
}

fn race(case: String, host: &ArrayShape, device: &ArrayShape, options: &Options) -> Result<()> {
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

/// Looks up elements from all over the array, one by one.
fn check(plan: &Plan, host: &ArrayShape, source: &[u8], out: &[u8]) -> Result<()> {
    // A prime, so that the samples fall on every position within blocks and tiles.
    const STEP: usize = 61;
    let width = host.element_type().byte_width();
    let mut index = vec![0; host.rank()];
    for (number, element) in source.chunks(width).enumerate().rev().step_by(STEP) {
        let mut rest = number;
        for (digit, size) in index.iter_mut().zip(host.dimensions()).rev() {
            (rest, *digit) = (rest / size, rest % size);
        }
        let slot = plan.element_offset(&index).context("no such element")?;
        ensure!(&out[slot * width..][..width] == element, "element {index:?} is misplaced");
    }
    Ok(())
}

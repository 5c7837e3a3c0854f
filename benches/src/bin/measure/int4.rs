//! The `int4` group: packing and unpacking on one thread, as XLA does it.

use anyhow::{Result, ensure};
use bufferry::relayout::{Plan, Workers};
use bufferry_benches::Bytes;

use crate::Options;
use crate::race::Race;

struct Sides {
    packed: Bytes,
    unpacked: Bytes,
}

pub fn run(options: &Options) -> Result<()> {
    for mebi in [1, 64] {
        let case = format!("int4 {mebi}Mi elements");
        if options.wants(&case) {
            race(&case, options.shrink(mebi << 20), options)?;
        }
    }
    Ok(())
}

fn race(case: &str, count: usize, options: &Options) -> Result<()> {
    let (host, device) = (format!("s4[{count}]"), format!("s4[{count}]{{0:E(4)}}"));
    let plan = Plan::new(&host.parse()?, None, &device.parse()?)?;
    let (mut source, len, workers) =
        (Bytes::random(count, 0), plan.device_len(), Workers::serial());
    source.iter_mut().for_each(|byte| *byte &= 15);
    let pack = |to: &mut Sides| Ok(plan.encode(&source, 0..len, &mut to.packed, &workers)?);
    let unpack =
        |to: &mut Sides| Ok(plan.decode(0..len, &to.packed, &mut to.unpacked, &workers)?);

    let mut sides = Sides { packed: Bytes::random(len, 1), unpacked: Bytes::random(count, 2) };
    pack(&mut sides)?;
    unpack(&mut sides)?;
    ensure!(source[..] == sides.unpacked[..], "{case}: the elements came back changed");

    let mut race = Race::<Sides>::new(case, count);
    race.add("memcpy", |to| {
        to.unpacked.copy_from_slice(&source);
        Ok(())
    });
    race.add("pack", pack);
    race.add("unpack", unpack);
    race.run(&mut sides, options).map(drop)
}

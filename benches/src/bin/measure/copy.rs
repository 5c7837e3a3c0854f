//! The `copy` group: the plain copies under every large transfer.

use anyhow::{Result, ensure};
use bufferry::relayout::{Workers, copy, copy_streaming};
use bufferry_benches::Bytes;

use crate::Options;
use crate::race::Race;

type Method = fn(&mut [u8], &[u8], &Workers);

pub fn run(options: &Options) -> Result<()> {
    let pools = [Workers::new(1), Workers::new(2)];
    for mebi in [1, 2, 4, 8, 16, 64, 256] {
        let case = format!("copy {mebi}MiB");
        if !options.wants(&case) {
            continue;
        }
        let len = options.shrink(mebi << 20);
        let (source, mut out) = (&Bytes::random(len, 0), Bytes::random(len, 1));
        let mut race = Race::<Bytes>::new(&case, len);
        race.add("memcpy", |out| {
            out.copy_from_slice(source);
            Ok(())
        });
        for (name, method) in [("copy", copy as Method), ("streaming", copy_streaming)] {
            for workers in &pools {
                out.fill(0);
                method(&mut out, source, workers);
                ensure!(*out == **source, "{case}: {name} changed the bytes");
                race.add(format!("{name}_{}t", workers.threads()), move |out| {
                    method(out, source, workers);
                    Ok(())
                });
            }
        }
        race.run(&mut out, options)?;
    }
    Ok(())
}

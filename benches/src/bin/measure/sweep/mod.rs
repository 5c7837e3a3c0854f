//! The `sweep` group: one setting at a time, with the others at their defaults.

mod settings;

use anyhow::{Context, Result};
use bufferry::{LiteralMut, OwnedLiteral, ShapedBuffer, TransferManager};
use bufferry_benches::HostTree;
use bufferry_benches::shapes::vector;

use self::settings::{Case, Setting};
use crate::Options;
use crate::probe::{LATENCY_GOAL, Probes};
use crate::race::Race;
use crate::raw::Memory;
use crate::report::Timing;
use crate::upload::Upload;

pub fn run(options: &Options) -> Result<()> {
    let mut verdicts = Vec::new();
    for setting in settings::all()? {
        let mut races = Vec::new();
        for case in &setting.cases {
            let name = format!("sweep {} {}", setting.name, case.name);
            if options.wants(&name) {
                races.extend(race(&name, case, &setting, options)?);
            }
        }
        if races.is_empty() {
            continue;
        }
        let mut allowed = vec![true; setting.values.len()];
        if setting.bounds_latency {
            let latencies = latencies(&setting, options)?;
            allowed = latencies.iter().map(|timing| timing.p99() <= LATENCY_GOAL).collect();
        }
        let verdict = match best(&races, &allowed) {
            Some((at, share)) => {
                format!("{}, at {share:.2} of the default's time", setting.values[at].0)
            }
            None => "no value keeps 4 bytes within their goal".into(),
        };
        verdicts.push((setting.name.to_owned(), verdict));
    }
    options.report_facts("sweep: the best value over all its cases", verdicts)
}

/// The allowed value whose times have the least geometric mean, and that mean as a share of the default's.
///
/// The default comes first in each race, and is no candidate itself, since one of the values equals it.
fn best(races: &[Vec<Timing>], allowed: &[bool]) -> Option<(usize, f64)> {
    let share = |at: usize| {
        let logs = races.iter().map(|race| (race[at].median() / race[0].median()).ln());
        (logs.sum::<f64>() / races.len() as f64).exp()
    };
    let candidates = (1..allowed.len()).filter(|&at| allowed[at]);
    candidates.map(|at| (at, share(at))).min_by(|a, b| a.1.total_cmp(&b.1))
}

struct Targets<'a> {
    /// One for each value, which decides how its leaves share memory.
    buffers: Vec<ShapedBuffer>,
    pageable: LiteralMut<'a>,
    /// The transfer has it while a download runs.
    pinned: Option<OwnedLiteral>,
}

/// Times every value, up and down.
fn race(name: &str, case: &Case, setting: &Setting, options: &Options) -> Result<[Vec<Timing>; 2]> {
    let (shape, on_device) =
        (&options.shrink_shape(&case.host)?, options.shrink_shape(&case.device)?);
    let (host, mut back) = (HostTree::random(shape, 0), HostTree::random(shape, 1));
    let managers = setting.managers(&options.open_device()?)?;
    let buffers =
        managers.iter().map(|manager| manager.allocate(&on_device)).collect::<Result<_, _>>()?;
    let upload = &Upload::new(&host, case.memory, &managers[0])?;
    let pinned = match case.memory {
        Memory::Pinned => Some(managers[0].pinned_literal(shape)?),
        Memory::Pageable => None,
    };
    let targets = &mut Targets { buffers, pageable: back.literal_mut()?, pinned };

    let [mut up, mut down] =
        ["up", "down"].map(|way| Race::<Targets>::new(format!("{name} {way}"), host.bytes()));
    for (i, ((value, _), manager)) in setting.values.iter().zip(&managers).enumerate() {
        up.add(value, move |to| upload.run(manager, &mut to.buffers[i]));
        down.add(value, move |to| download(manager, i, case.memory, to));
    }
    let races = [up.run(targets, options)?, down.run(targets, options)?];
    for (manager, buffer) in managers.iter().zip(&targets.buffers) {
        host.check(manager, buffer)?;
    }

    let allowed = vec![true; managers.len()];
    let fastest = ["up", "down"].into_iter().zip(&races).filter_map(|(way, race)| {
        let (at, _) = best(std::slice::from_ref(race), &allowed)?;
        Some((way.to_owned(), race[at].variant.clone()))
    });
    options.report_facts(&format!("{name}: the fastest value"), fastest)?;
    Ok(races)
}

fn download(manager: &TransferManager, i: usize, memory: Memory, to: &mut Targets) -> Result<()> {
    match memory {
        Memory::Pageable => manager.from_device_into(&to.buffers[i], &mut to.pageable)?,
        Memory::Pinned => {
            let literal = to.pinned.take().context("an earlier download failed")?;
            to.pinned = Some(manager.from_device_into_owned(&to.buffers[i], literal).wait()?);
        }
    }
    Ok(())
}

/// For each value, how long 4 bytes take beside a large pinned upload.
fn latencies(setting: &Setting, options: &Options) -> Result<Vec<Timing>> {
    let shape = vector(options.shrink(1 << 30))?;
    let (host, managers) =
        (HostTree::random(&shape, 0), setting.managers(&options.open_device()?)?);
    let large = Upload::new(&host, Memory::Pinned, &managers[0])?;
    let mut buffer = managers[0].allocate(&shape)?;
    let timings = setting.values.iter().zip(&managers).map(|((value, _), manager)| {
        let upload = || large.run(manager, &mut buffer);
        Probes::throughout(500).time_four_bytes(value, upload, manager, options)
    });
    let timings = timings.collect::<Result<Vec<_>>>()?;
    options.report_latencies(&format!("sweep {} 4B beside 1GiB", setting.name), &timings)?;
    Ok(timings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_value_is_allowed_and_good_in_every_race() {
        let race = |times: [f64; 4]| Vec::from(times.map(|time| Timing::new("", vec![time])));
        let races = [race([4.0, 1.0, 2.0, 4.0]), race([400.0, 1600.0, 200.0, 400.0])];
        let (at, share) = best(&races, &[true; 4]).unwrap();
        assert!(at == 2 && (share - 0.5).abs() < 1e-9, "{at} at {share}");
        assert_eq!(best(&races, &[true, false, false, true]), Some((3, 1.0)));
        assert_eq!(best(&races, &[true, false, false, false]), None);
    }
}

//! The `prepared` group: what the C API adds to a small transfer, in time and in heap allocations.

use std::ffi::{CStr, c_void};
use std::hint::black_box;

use anyhow::{Result, bail, ensure};
use bufferry::{LiteralMut, PrimitiveType, Shape, TransferManager};
use bufferry_benches::HostTree;
use bufferry_benches::shapes::vectors;
use bufferry_ffi::c::{
    BufferryBuffer, BufferryError, BufferryPrepared, bufferry_error_message,
    bufferry_prepared_from_device, bufferry_prepared_to_device,
};

use crate::race::Race;
use crate::{Options, heap};

/// What C may add to a 4-byte transfer.
const MOST_EXTRA_NS: f64 = 50.0;
const COUNTED_CALLS: usize = 1000;

struct Targets<'a> {
    buffer: BufferryBuffer,
    back: LiteralMut<'a>,
    pointers: Vec<*mut c_void>,
}

type Variant<'a> = (&'static str, &'a dyn Fn(&mut Targets<'_>) -> Result<()>);

pub fn run(options: &Options) -> Result<()> {
    let manager = TransferManager::new(options.open_device()?);
    let cases = [
        ("prepared 4B", Shape::scalar(PrimitiveType::F32), true),
        ("prepared 16x256B", vectors(16, 256)?, false),
    ];
    for (case, shape, has_goal) in cases.into_iter().filter(|(case, ..)| options.wants(case)) {
        let (host, mut back) = (HostTree::random(&shape, 0), HostTree::random(&shape, 1));
        let source = host.literal()?;
        let slices = || source.leaves().iter().map(|leaf| leaf.bytes());
        let sources: Vec<_> = slices().map(|leaf| leaf.as_ptr().cast()).collect();
        let prepared = BufferryPrepared(manager.prepare(&shape, &shape)?);
        let buffer = BufferryBuffer(manager.allocate(&shape)?);
        let mut targets = Targets { buffer, back: back.literal_mut()?, pointers: Vec::new() };
        // Through pointers, as generated code calls them, so that nothing is inlined.
        let c_up: unsafe extern "C" fn(_, _, Option<&mut BufferryBuffer>) -> _ =
            black_box(bufferry_prepared_to_device);
        let c_down: unsafe extern "C" fn(_, Option<&BufferryBuffer>, _, _) -> _ =
            black_box(bufferry_prepared_from_device);

        // An inline upload is over on return. Any other is waited for, the same way in each variant.
        let is_inline = manager.device().info().host_addressable;
        let arrive = |to: &Targets| {
            if is_inline { Ok(()) } else { Ok(to.buffer.0.definition_event().wait()?) }
        };
        let uploads: [Variant; 3] = [
            ("rust", &|to| {
                manager.to_device_into(&source, &mut to.buffer.0)?;
                arrive(to)
            }),
            ("rust_prepared", &|to| {
                prepared.0.to_device_into(slices(), &mut to.buffer.0)?;
                arrive(to)
            }),
            ("c_prepared", &|to| {
                // SAFETY: there is a pointer for each leaf, to memory of its size.
                check(unsafe { c_up(Some(&prepared), sources.as_ptr(), Some(&mut to.buffer)) })?;
                arrive(to)
            }),
        ];
        let downloads: [Variant; 3] = [
            ("rust", &|to| Ok(manager.from_device_into(&to.buffer.0, &mut to.back)?)),
            ("rust_prepared", &|to| {
                Ok(prepared.0.from_device_into(
                    &to.buffer.0,
                    to.back.leaves_mut().map(|leaf| leaf.into_bytes()),
                )?)
            }),
            ("c_prepared", &|to| {
                // SAFETY: likewise.
                check(unsafe {
                    c_down(Some(&prepared), Some(&to.buffer), to.pointers.as_ptr(), None)
                })
            }),
        ];

        let mut by_c = HostTree::random(&shape, 2);
        targets.pointers = by_c.leaves.iter_mut().map(|leaf| leaf.as_mut_ptr().cast()).collect();
        for (direction, variants) in [("to_device", uploads), ("from_device", downloads)] {
            compare(
                &format!("{case} {direction}"),
                host.bytes(),
                variants,
                has_goal,
                &mut targets,
                options,
            )?;
        }
        ensure!(targets.back.as_literal() == source, "{case}: Rust got other bytes");
        ensure!(by_c.literal()? == source, "{case}: C got other bytes");
    }
    Ok(())
}

/// Times the variants, of which C's is the last, and counts its allocations.
fn compare(
    case: &str,
    bytes: usize,
    variants: [Variant<'_>; 3],
    has_goal: bool,
    targets: &mut Targets<'_>,
    options: &Options,
) -> Result<()> {
    let mut race = Race::<Targets>::new(case, bytes);
    variants.into_iter().for_each(|(name, work)| race.add(name, work));
    let medians: Vec<_> =
        race.run(targets, options)?.iter().map(|timing| timing.median() * 1e9).collect();
    let extra = medians[2] - medians[0].min(medians[1]);

    let calls = || (0..COUNTED_CALLS).try_for_each(|_| variants[2].1(targets));
    let allocations = heap::count(calls)?.allocations;

    let verdict = |is_met| if is_met { "met" } else { "SHORT" };
    let time = if options.quick { "not judged" } else { verdict(extra <= MOST_EXTRA_NS) };
    let time =
        (format!("C within {MOST_EXTRA_NS} ns of the faster Rust"), format!("{extra:+.1}, {time}"));
    let heap = (
        format!("no allocation in {COUNTED_CALLS} warm C calls"),
        format!("{allocations}, {}", verdict(allocations == 0)),
    );
    options
        .report_facts(&format!("{case}: goals"), has_goal.then_some(time).into_iter().chain([heap]))
}

#[inline]
fn check(error: Option<Box<BufferryError>>) -> Result<()> {
    let Some(error) = error else { return Ok(()) };
    // SAFETY: the message lives as long as the error.
    bail!("{}", unsafe { CStr::from_ptr(bufferry_error_message(Some(&error))) }.to_string_lossy())
}

//! Runs a small graph from a static memory plan, whose tensors share and reuse the bytes of one buffer.
//!
//! `graph.rs` is the compiler's output, and `arena.rs` the part to copy. This file runs many steps without waiting
//! for their results, and checks every byte against the plain model in `plain.rs`.

#![forbid(unsafe_code)]

mod arena;
#[path = "../common/mod.rs"]
mod common;
mod graph;
mod plain;

use std::collections::VecDeque;
use std::process::ExitCode;

use bufferry::{Device, TransferManager};
use clap::Parser;

use self::arena::Arena;
use self::common::{Result, exit, say};
use self::graph::{ARENA_BYTES, GRAPH, INPUT, OUTPUT, TABLE, Tensor, WEIGHTS};
use self::plain::Plain;

/// The steps that are started before the oldest one's result is waited for.
const IN_FLIGHT: usize = 8;

/// Runs a graph in one buffer, and checks every byte against a plain model.
#[derive(Parser)]
struct Arguments {
    /// How often to run the graph.
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

fn main() -> ExitCode {
    exit(run(Arguments::parse()))
}

fn run(Arguments { steps }: Arguments) -> Result<()> {
    let manager = TransferManager::new(Device::open_default()?);
    say(format_args!("device  {} ({})", manager.device(), manager.device().info().name))?;

    let (mut arena, mut plain) = (Arena::new(&manager, ARENA_BYTES)?, Plain::new());
    let (mut random, mut results) = (fastrand::Rng::with_seed(0), VecDeque::new());
    for constant in [TABLE, WEIGHTS] {
        feed(&mut arena, &mut plain, constant, &mut random)?;
    }
    for step in 1..=steps {
        // This overwrites the last step's output, and so follows its download.
        feed(&mut arena, &mut plain, INPUT, &mut random)?;
        let tokens: Vec<_> = (0..INPUT.size[0]).map(|_| random.usize(..TABLE.size[0])).collect();
        for &(output, op) in GRAPH {
            arena.run(output, op, &tokens)?;
            plain.run(output, op, &tokens);
        }
        results.push_back((step, arena.download(OUTPUT)?, plain.values[&OUTPUT].clone()));

        let due = results.len().saturating_sub(if step < steps { IN_FLIGHT } else { 0 });
        for (step, result, wanted) in results.drain(..due) {
            if result.wait()?.slice::<f32>(&[])? != wanted {
                return Err(format!("step {step} differs from the plain model's").into());
            }
        }
    }
    if manager.from_device(arena.bytes())?.slice::<u8>(&[])? != plain.arena {
        return Err("the arena's bytes differ from the plain model's".into());
    }

    let (tensors, apart) = (plain.values.len(), plain.values.keys().map(|it| it.bytes()));
    let apart: usize = apart.sum();
    say(format_args!("plan    {tensors} tensors of {apart} bytes, in an arena of {ARENA_BYTES}"))?;
    say(format_args!(
        "verified {steps} steps of {} operations, and all of the arena",
        GRAPH.len()
    ))?;
    Ok(())
}

/// Gives a tensor the same new values on both sides.
fn feed(
    arena: &mut Arena,
    plain: &mut Plain,
    to: Tensor,
    random: &mut fastrand::Rng,
) -> Result<()> {
    let values: Vec<_> = (0..to.count()).map(|_| random.f32() - 0.5).collect();
    arena.upload(&values, to)?;
    plain.set(to, values);
    Ok(())
}

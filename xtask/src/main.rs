//! bufferry's development commands. `cargo xtask help` lists them.

mod cargo;
mod jobs;
mod project;
mod tools;

use std::env;
use std::process::ExitCode;

use self::jobs::{JOBS, Usage};
use self::project::Project;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let (name, arguments, wants_help) = match arguments[..] {
        [] | ["help" | "-h" | "--help"] => {
            print_jobs();
            return ExitCode::SUCCESS;
        }
        ["help", name] | [name, "-h" | "--help"] => (name, &[][..], true),
        [name, ..] => (name, &arguments[1..], false),
    };
    let Some(job) = jobs::find(name) else {
        eprintln!("xtask: there is no job `{name}`; `cargo xtask help` lists them");
        return ExitCode::from(2);
    };
    if wants_help {
        println!("{}\n\n{}", job.usage(), job.about);
        return ExitCode::SUCCESS;
    }

    // SAFETY: the program has one thread.
    unsafe { project::undo_cargo_run() };
    match Project::open().and_then(|project| (job.run)(&project, arguments)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<Usage>() => {
            eprintln!("xtask {name}: {error}\n{}", job.usage());
            ExitCode::from(2)
        }
        Err(error) => {
            eprintln!("xtask {name}: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn print_jobs() {
    println!("usage: cargo xtask JOB [ARGUMENT...]\n");
    for job in JOBS {
        println!("  {:15}{}", job.name, job.about.lines().next().unwrap_or_default());
    }
    println!("\n`cargo xtask help JOB` says more. Each job installs the tools that it needs.");
}

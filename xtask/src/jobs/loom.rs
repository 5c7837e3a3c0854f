use xshell::{Cmd, cmd};

use super::Job;
use crate::project::{Project, step};

pub const JOB: Job = Job {
    name: "loom",
    arguments: "[FILTER]",
    about: "Explores the interleavings of the real events, timelines, pools and parked transfers
It builds in target/loom.",
    run: |project, arguments| step(cargo(project, "test").arg("--").args(arguments)),
};

/// A cargo command on loom's tests.
pub fn cargo<'a>(project: &'a Project, subcommand: &str) -> Cmd<'a> {
    cmd!(project.sh, "cargo {subcommand} --package bufferry-backend --package bufferry --test loom")
        .env("CARGO_TARGET_DIR", project.target.join("loom"))
        .env("RUSTFLAGS", "--cfg loom")
        // A debug build's frames overflow the small stacks of loom's threads.
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "1")
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
}

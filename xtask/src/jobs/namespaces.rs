use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, cmd};

use super::remote::{EXAMPLE, SMALL, TESTS};
use super::{Job, no_arguments};
use crate::cargo::{self, Profile};
use crate::project::{Project, step, verified};
use crate::tools;

pub const JOB: Job = Job {
    name: "namespaces",
    arguments: "",
    about: "Sends buffers between network namespaces of its own making
It runs the remote example over a veth pair, and then the tests that cut the link and kill or stop
either side. It needs root, or else sudo.",
    run,
};

/// Each end of the veth pair, and its address. Neither is ever in the machine's own namespace.
const SENDER: (&str, &str) = ("to-receiver", "10.0.0.1/24");
const RECEIVER: (&str, &str) = ("to-sender", "10.0.0.2/24");
/// The small example sends a little more than this.
const LEAST_BYTES: u64 = 50_000_000;

fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    no_arguments(arguments)?;
    tools::debian(project, &[("ip", "iproute2")])?;
    let folder = tools::nixl_folder(project)?;
    // sudo drops variables, so they go on the command line.
    let nixl = format!("BUFFERRY_NIXL={}", folder.display());
    let built = cargo::build(project, Profile::Dev, &[EXAMPLE, TESTS])?;
    run_example(project, &nixl, built.program(EXAMPLE)?)?;

    let (tests, filter) = (built.program(TESTS)?, ["--ignored", "namespaces"]);
    let listed =
        cmd!(project.sh, "{tests} {filter...} --list").env("BUFFERRY_NIXL", &folder).read()?;
    ensure!(listed.contains(": test"), "no ignored test has `namespaces` in its name");
    step(as_root(project)?.args([&nixl, "UCX_NET_DEVICES=lo"]).arg(tests).args(filter))
}

fn run_example(project: &Project, nixl: &str, example: &Path) -> Result<()> {
    let (sender, receiver) =
        (Namespace::new(project, "sender")?, Namespace::new(project, "receiver")?);
    let pair = ["link", "add", SENDER.0, "type", "veth", "peer", "name", RECEIVER.0];
    step(sender.ip()?.args(pair).args(["netns", &receiver.name]))?;
    for (namespace, (interface, address)) in [(&sender, SENDER), (&receiver, RECEIVER)] {
        step(namespace.ip()?.args(["address", "add", address, "dev", interface]))?;
        step(namespace.ip()?.args(["link", "set", interface, "up"]))?;
        // NIXL connects to itself as it starts.
        step(namespace.ip()?.args(["link", "set", "lo", "up"]))?;
    }

    // The two share a machine, so NIXL might otherwise go round the link.
    let run = as_root(project)?.args([nixl, "UCX_TLS=tcp"]).args(sender.wrapper(SENDER.0));
    let run = run.arg(example).args([SMALL, "--interface", SENDER.0]);
    let run = run.args(["--receiver-interface", RECEIVER.0, "--"]);
    verified(run.args(receiver.wrapper(RECEIVER.0)))?;

    let bytes = receiver.bytes_received(RECEIVER.0)?;
    ensure!(bytes > LEAST_BYTES, "only {bytes} bytes crossed the link");
    println!("{bytes} bytes crossed the link");
    Ok(())
}

/// The start of a command, which variables may follow.
fn as_root(project: &Project) -> Result<Cmd<'_>> {
    let sudo = tools::sudo(project)?.map(|sudo| [sudo, "env"]).into_iter().flatten();
    Ok(cmd!(project.sh, "env {sudo...}"))
}

/// A network namespace, which is deleted with its interfaces when this is dropped.
struct Namespace<'a> {
    project: &'a Project,
    name: String,
}

impl<'a> Namespace<'a> {
    fn new(project: &'a Project, role: &str) -> Result<Self> {
        let name = format!("bufferry-{role}-{}", std::process::id());
        step(as_root(project)?.args(["ip", "netns", "add", &name]))?;
        Ok(Self { project, name })
    }

    fn ip(&self) -> Result<Cmd<'a>> {
        Ok(as_root(self.project)?.args(["ip", "-netns", &self.name]))
    }

    /// The words that start a program in it, with NIXL on one interface.
    fn wrapper(&self, interface: &str) -> [String; 6] {
        let devices = format!("UCX_NET_DEVICES={interface}");
        ["ip", "netns", "exec", &self.name, "env", &devices].map(str::to_owned)
    }

    fn bytes_received(&self, interface: &str) -> Result<u64> {
        let text = self.ip()?.args(["-json", "-statistics", "link", "show", interface]).read()?;
        let links: Value = serde_json::from_str(&text).context("`ip` gave no JSON")?;
        links[0]["stats64"]["rx"]["bytes"].as_u64().context("`ip` gave no count of bytes")
    }
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        let delete = |root: Cmd| step(root.args(["ip", "netns", "delete", &self.name]));
        if let Err(error) = as_root(self.project).and_then(delete) {
            eprintln!("the namespace {} is left behind: {error:#}", self.name);
        }
    }
}

//! Python's loaders, each in a process of its own. `benches/peers/loaders.py` is the other end.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use bufferry::PrimitiveType::F32;
use serde_json::Value;

use super::model::Model;

const ON_THE_HOST: &[&str] = &["safetensors", "safetensors_pread"];
const ON_CUDA: &[&str] = &["safetensors", "safetensors_pread", "fastsafetensors", "instanttensor"];

pub struct Peer {
    pub name: &'static str,
    process: Child,
    answers: BufReader<ChildStdout>,
}

/// The loaders of one platform.
#[derive(Default)]
pub struct Peers {
    /// Those that have loaded the model, and got its bytes.
    pub ready: Vec<Peer>,
    pub failed: Vec<&'static str>,
    /// The version of each, or why it takes no part.
    pub facts: Vec<(String, String)>,
}

impl Peers {
    /// A loader that fails here is left out, so that the others are still timed.
    pub fn start(program: &Path, model: &Model, is_cuda: bool) -> Result<Self> {
        let (names, platform) = if is_cuda { (ON_CUDA, "cuda") } else { (ON_THE_HOST, "host") };
        // All start before any is asked, since each takes seconds to import its libraries.
        let started = names.iter().map(|name| Peer::start(program, name, platform, model));
        let mut peers = Self::default();
        for mut peer in started.collect::<Result<Vec<_>>>()? {
            let name = peer.name;
            let fact = match peer.check(model) {
                Ok(Checked::Skipped(reason)) => format!("skipped: {reason}"),
                Ok(Checked::Version(version)) => {
                    peers.ready.push(peer);
                    version
                }
                Err(error) => {
                    peers.failed.push(name);
                    format!("FAILED: {error:#}")
                }
            };
            peers.facts.push((name.into(), fact));
        }
        Ok(peers)
    }
}

enum Checked {
    Version(String),
    Skipped(String),
}

impl Peer {
    fn start(program: &Path, name: &'static str, platform: &str, model: &Model) -> Result<Self> {
        let mut command = Command::new(std::path::absolute(program)?);
        command.args([name, platform]).arg(&model.path);
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.with_context(|| format!("cannot run {}", program.display()))?;
        let answers = BufReader::new(process.stdout.take().context("it has no output")?);
        Ok(Self { name, process, answers })
    }

    fn check(&mut self, model: &Model) -> Result<Checked> {
        let mut answer = self.ask("check")?;
        if let Some(reason) = answer["skipped"].as_str() {
            return Ok(Checked::Skipped(reason.into()));
        }
        model.check(&serde_json::from_value(answer["checksums"].take())?, F32)?;
        Ok(Checked::Version(serde_json::from_value(answer["version"].take())?))
    }

    /// Has it load the model, and gives the seconds by its own clock.
    pub fn load(&mut self) -> Result<f64> {
        self.ask("time")?["seconds"].as_f64().context("it gave no time")
    }

    fn ask(&mut self, request: &str) -> Result<Value> {
        let (requests, mut line) =
            (self.process.stdin.as_mut().context("it has no input")?, String::new());
        let asked =
            writeln!(requests, "{request}").and_then(|()| self.answers.read_line(&mut line));
        asked.ok().filter(|&len| len > 0).context("it ended without an answer")?;
        Ok(serde_json::from_str(&line)?)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This first closes its input, at which it leaves.
        _ = self.process.wait();
    }
}

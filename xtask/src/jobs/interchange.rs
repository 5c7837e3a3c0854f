use anyhow::Result;
use xshell::cmd;

use super::Job;
use crate::cargo::Program::Example;
use crate::cargo::{self, Profile};
use crate::project::{Project, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "interchange",
    arguments: "[MODEL...]",
    about: "Passes checkpoints between the example and Python's safetensors and huggingface_hub
It uses a file with every dtype, and each model that is named, which it downloads from Hugging Face.",
    run,
};

pub const MODELS: [&str; 2] = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"];

const REQUIREMENTS: [&str; 4] =
    ["huggingface_hub==2.8.0", "ml_dtypes>=0.5", "numpy>=2.1", "safetensors==0.8.0"];

pub fn run(project: &Project, models: &[&str]) -> Result<()> {
    let sh = &project.sh;
    let packages = tools::packages(project, "interchange", &REQUIREMENTS)?;
    let profile = if models.is_empty() { Profile::Dev } else { Profile::Release };
    let built = cargo::build(project, profile, &[Example("checkpoint")])?;
    let example = built.program(Example("checkpoint"))?;
    let check = cmd!(sh, "python3 tests/checkpoints/interchange.py {example} {models...}");
    step(check.env("PYTHONPATH", packages))
}

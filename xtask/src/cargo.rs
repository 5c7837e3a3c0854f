//! Builds programs, and asks cargo where they are.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Cmd, cmd};

use crate::project::Project;

/// The file name of the C library.
pub const LIBRARY: &str = "libbufferry_ffi.so";

#[derive(Clone, Copy)]
pub enum Profile {
    Dev,
    Release,
    NoLto,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dev => "dev",
            Self::Release => "release",
            Self::NoLto => "no-lto",
        }
    }
}

/// A program of the workspace.
#[derive(Clone, Copy)]
pub enum Program {
    Bin(&'static str),
    Example(&'static str),
    Test(&'static str),
}

impl Program {
    /// cargo's word for its kind, and its name.
    fn key(self) -> (&'static str, &'static str) {
        match self {
            Self::Bin(name) => ("bin", name),
            Self::Example(name) => ("example", name),
            Self::Test(name) => ("test", name),
        }
    }

    pub fn name(self) -> &'static str {
        self.key().1
    }

    /// The options that select it.
    pub fn options(self) -> [String; 2] {
        let (kind, name) = self.key();
        [format!("--{kind}"), name.to_owned()]
    }
}

/// Builds the C library and `programs` with the features of `cargo test --workspace`, so that all
/// jobs share one compilation of the library for each profile.
pub fn build(project: &Project, profile: Profile, programs: &[Program]) -> Result<Built> {
    let profile = profile.name();
    let programs = programs.iter().flat_map(|program| program.options());
    let _root = project.sh.push_dir(&project.root);
    // cargo takes features from the packages selected, and from their dev-dependencies if any example
    // or test is. Whether the C library is selected changes how all below it is compiled for LTO.
    Built::by(cmd!(
        project.sh,
        "cargo build --profile {profile} --workspace --lib --example layout {programs...}"
    ))
}

/// What a cargo command built.
#[derive(Default)]
pub struct Built {
    /// By kind and name: a test and a bin may have the same name.
    programs: HashMap<(String, String), PathBuf>,
    library: Option<PathBuf>,
}

impl Built {
    pub fn by(cargo: Cmd) -> Result<Self> {
        Self::parse(&cargo.arg("--message-format=json-render-diagnostics").read()?)
    }

    /// For a command that has given `--message-format` itself.
    pub fn parse(messages: &str) -> Result<Self> {
        let mut built = Self::default();
        for line in messages.lines().filter(|line| line.starts_with('{')) {
            let message: Value =
                serde_json::from_str(line).context("cargo's output is not JSON")?;
            let target = &message["target"];
            if let (Some(kind), Some(name), Some(path)) = (
                target["kind"][0].as_str(),
                target["name"].as_str(),
                message["executable"].as_str(),
            ) {
                built.programs.insert((kind.to_owned(), name.to_owned()), path.into());
            }
            let mut files = strings(&message["filenames"]).map(Path::new);
            if let Some(library) = files.find(|file| file.ends_with(LIBRARY)) {
                built.library = Some(library.to_owned());
            }
        }
        Ok(built)
    }

    pub fn program(&self, program: Program) -> Result<&Path> {
        let (kind, name) = program.key();
        let path = self.programs.get(&(kind.to_owned(), name.to_owned()));
        Ok(path.with_context(|| format!("cargo built no {kind} called {name}"))?)
    }

    pub fn library(&self) -> Result<&Path> {
        self.library.as_deref().with_context(|| format!("cargo built no {LIBRARY}"))
    }
}

/// What `cargo metadata` says of each package in the workspace, by name.
pub fn packages(project: &Project) -> Result<HashMap<String, Value>> {
    let text = cmd!(project.sh, "cargo metadata --no-deps --format-version 1").read()?;
    let metadata: Value = serde_json::from_str(&text).context("cargo's metadata is not JSON")?;
    let packages = metadata["packages"].as_array().context("cargo's metadata has no packages")?;
    let named = |package: &Value| Some((package["name"].as_str()?.to_owned(), package.clone()));
    Ok(packages.iter().filter_map(named).collect())
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn programs_are_found_by_kind_and_name() {
        let built = Built::parse(
            r#"{"target":{"kind":["test"],"name":"soak"},"executable":"/t/deps/soak-1f"}
{"target":{"kind":["bin"],"name":"soak"},"executable":"/t/soak"}
{"target":{"kind":["cdylib"],"name":"bufferry_ffi"},"executable":null,"filenames":["/t/libbufferry_ffi.a","/t/libbufferry_ffi.so"]}
{"reason":"build-finished","success":true}"#,
        )
        .unwrap();
        assert_eq!(built.program(Program::Test("soak")).unwrap(), "/t/deps/soak-1f");
        assert_eq!(built.program(Program::Bin("soak")).unwrap(), "/t/soak");
        assert_eq!(built.library().unwrap(), "/t/libbufferry_ffi.so");
        assert!(built.program(Program::Example("soak")).is_err());
    }
}

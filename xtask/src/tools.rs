//! Installs the tools that jobs need. All but Debian's and rustup's go under `target/tools`.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{PushEnv, cmd};

use crate::project::{Project, step, succeeds};

/// The file that names the one version of NIXL that bufferry loads.
const NIXL_PIN: &str = "remote/src/nixl/library.rs";

pub fn is_on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|dir| dir.join(program).is_file())
}

/// `PATH` with `folder` at its front.
pub fn path_with(folder: &Path) -> Result<OsString> {
    let rest = env::var_os("PATH").unwrap_or_default();
    Ok(env::join_paths([folder.to_owned()].into_iter().chain(env::split_paths(&rest)))?)
}

/// Adds the toolchain's `component`, unless `cargo SUBCOMMAND` works already.
pub fn component(project: &Project, subcommand: &str, component: &str) -> Result<()> {
    if succeeds(cmd!(project.sh, "cargo {subcommand} --version")) {
        return Ok(());
    }
    step(cmd!(project.sh, "rustup component add {component}"))
}

/// Installs each `(program, package)` whose program is missing.
pub fn debian(project: &Project, needed: &[(&str, &str)]) -> Result<()> {
    let missing = needed.iter().filter(|(program, _)| !is_on_path(program));
    let packages: &[&str] = &missing.map(|&(_, package)| package).collect::<Vec<_>>();
    if packages.is_empty() {
        return Ok(());
    }
    let (sh, sudo) = (&project.sh, sudo(project)?);
    step(cmd!(sh, "env {sudo...} apt-get update -qq"))
        .and_then(|()| step(cmd!(sh, "env {sudo...} apt-get install -qq -y {packages...}")))
        .with_context(|| format!("install {} and try again", packages.join(" and ")))
}

/// What a command that needs root starts with, unless this is root.
pub fn sudo(project: &Project) -> Result<Option<&'static str>> {
    Ok((cmd!(project.sh, "id -u").read()? != "0").then_some("sudo"))
}

/// Installs a conda-forge package, such as `rust=1.91`, and returns its prefix.
pub fn conda(project: &Project, package: &str) -> Result<PathBuf> {
    let prefix = folder(project, &package.replace('=', "-"));
    // A prefix cannot be renamed as in `fill_once`, so a file marks the end of its install.
    let marker = prefix.join(".installed");
    if !marker.is_file() {
        project.sh.remove_path(&prefix)?;
        step(cmd!(
            project.sh,
            "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge {package}"
        ))?;
        project.sh.write_file(marker, "")?;
    }
    Ok(prefix)
}

/// Installs a crate's program, such as `cbindgen@0.29.4`, and returns the folder that holds it.
pub fn cargo_install(project: &Project, package: &str, options: &[&str]) -> Result<PathBuf> {
    let root = folder(project, &package.replace('@', "-"));
    if !root.join("bin").is_dir() {
        // It would build in the project's folder if it were told of one.
        let install = cmd!(project.sh, "cargo install --quiet --locked {options...} --root {root}");
        step(install.arg(package).env_remove("CARGO_TARGET_DIR"))?;
    }
    Ok(root.join("bin"))
}

/// Makes a cargo subcommand, such as `cargo-fuzz`, work for as long as the result is kept.
pub fn subcommand<'a>(project: &'a Project, package: &str) -> Result<Option<PushEnv<'a>>> {
    if is_on_path(package.split_once('@').map_or(package, |(name, _)| name)) {
        return Ok(None);
    }
    let bin = cargo_install(project, package, &[])?;
    Ok(Some(project.sh.push_env("PATH", path_with(&bin)?)))
}

/// Unpacks a package from PyPI, such as `numpy==2.1.0`, and returns its folder.
pub fn wheel(project: &Project, requirement: &str) -> Result<PathBuf> {
    fill_once(project, &requirement.replace("==", "-"), |partial| {
        step(cmd!(
            project.sh,
            "python3 -m pip install --quiet --disable-pip-version-check --root-user-action ignore
             --no-deps --target {partial} {requirement}"
        ))
    })
}

/// Makes NIXL work, on loopback only, for as long as the result is kept. No test that needs it is then skipped.
pub fn nixl(project: &Project) -> Result<[PushEnv<'_>; 2]> {
    let (sh, folder) = (&project.sh, nixl_folder(project)?);
    Ok([sh.push_env("BUFFERRY_NIXL", folder), sh.push_env("UCX_NET_DEVICES", "lo")])
}

/// Unpacks NIXL's wheel, and returns the folder for `BUFFERRY_NIXL`.
pub fn nixl_folder(project: &Project) -> Result<PathBuf> {
    wheel(project, &format!("nixl-cu13=={}", nixl_version(&project.root)?))
}

/// Read from the source, since depending on the crate would put the library's build before every job.
fn nixl_version(root: &Path) -> Result<String> {
    let source = std::fs::read_to_string(root.join(NIXL_PIN)).context(NIXL_PIN)?;
    let rest = source.split_once("pub const NIXL_VERSION: &str = \"").map(|(_, rest)| rest);
    let version = rest.and_then(|rest| rest.split_once('"')).map(|(version, _)| version.to_owned());
    version.with_context(|| format!("{NIXL_PIN} does not define NIXL_VERSION"))
}

/// Installs packages from PyPI and all that they need, and returns the folder for `PYTHONPATH`.
pub fn packages(project: &Project, name: &str, requirements: &[&str]) -> Result<PathBuf> {
    fill_once(project, name, |partial| {
        step(cmd!(
            project.sh,
            "python3 -m pip install --quiet --disable-pip-version-check --root-user-action ignore
             --no-warn-conflicts --target {partial} {requirements...}"
        ))
    })
}

/// A tool's folder, which `fill` fills the first time. An interrupted fill does not count.
pub fn fill_once(
    project: &Project,
    name: &str,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let (whole, partial) = (folder(project, name), folder(project, &format!("{name}.partial")));
    if !whole.is_dir() {
        project.sh.remove_path(&partial)?;
        fill(&project.sh.create_dir(&partial)?)
            .with_context(|| format!("cannot install {name}"))?;
        std::fs::rename(&partial, &whole)?;
    }
    Ok(whole)
}

fn folder(project: &Project, name: &str) -> PathBuf {
    project.target.join("tools").join(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_of_nixl_is_found_in_the_source() {
        let version = nixl_version(&Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap();
        assert!(version.split('.').all(|part| part.parse::<u32>().is_ok()), "{version}");
    }
}

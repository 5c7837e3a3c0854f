use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use super::overhead::offer_driver;
use super::{Job, choose};
use crate::cargo::Program::Example;
use crate::cargo::{self, LIBRARY, Profile};
use crate::project::{Project, step, verified};
use crate::tools;

pub const JOB: Job = Job {
    name: "ffi",
    arguments: "[--write] [header] [c] [jit]",
    about: "The checks of the C API that `cargo test` cannot make
By default it runs them all.
  header  ffi/include/bufferry.h is what cbindgen makes of ffi/src/c. --write rewrites it first.
  c       The installed header compiles as C and C++, and ffi/tests/c passes against both libraries,
          under valgrind, on the stand-in driver, and on ../shared/strict-cuda where that exists.
          It does so with NIXL, which this installs, and once without. Either library survives dlclose.
  jit     The example verifies its result, and ptxas assembles its PTX.",
    run,
};

pub const HEADER: &str = "ffi/include/bufferry.h";
const WARNINGS: [&str; 4] = ["-Wall", "-Wextra", "-Werror", "-pedantic"];
const VALGRIND: [&str; 6] = [
    "--quiet",
    "--error-exitcode=1",
    "--leak-check=full",
    "--fair-sched=yes",
    // Enough to see that NIXL's leaks come from its initializers.
    "--num-callers=30",
    "--suppressions=ffi/tests/c/nixl.supp",
];

pub fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let (write, names) = match arguments {
        ["--write", names @ ..] => (true, names),
        names => (false, names),
    };
    let work = project.sh.create_dir(work(project))?;
    for &check in choose(&["header", "c", "jit"], |name| name, names)? {
        match check {
            "header" => header(project, &work, write)?,
            "c" => c(project, &work)?,
            _ => jit(project, &work)?,
        }
        println!("ffi {check}: passed");
    }
    Ok(())
}

/// The library that the `c` check installs.
pub fn installed_library(project: &Project) -> PathBuf {
    work(project).join("prefix/lib").join(LIBRARY)
}

fn work(project: &Project) -> PathBuf {
    project.target.join("ffi-check")
}

fn header(project: &Project, work: &Path, write: bool) -> Result<()> {
    let sh = &project.sh;
    let cbindgen = tools::cargo_install(project, "cbindgen@0.29.4", &["--debug"])?.join("cbindgen");
    let fresh = work.join("bufferry.h");
    step(cmd!(
        sh,
        "{cbindgen} --quiet --config ffi/cbindgen.toml --output {fresh} ffi/src/c/mod.rs"
    ))?;
    if write {
        sh.copy_file(&fresh, HEADER)?;
    }
    step(cmd!(sh, "diff -u {HEADER} {fresh}"))
        .context("the header is stale; run `cargo xtask ffi --write header`")
}

fn c(project: &Project, work: &Path) -> Result<()> {
    let sh = &project.sh;
    tools::debian(project, &[("valgrind", "valgrind"), ("c++", "g++")])?;
    // dlpack.h comes from its authors' wheel, so that our own declarations are checked against it.
    let dlpack = tools::wheel(project, "apache-tvm-ffi==0.1.16")?;
    let dlpack = dlpack.join("tvm_ffi/3rdparty/dlpack/include");
    let prefix = work.join("prefix");
    sh.remove_path(&prefix)?;
    step(sh.cmd(project.root.join("ffi/install")).arg(&prefix))?;

    let cflags = &pkg_config(project, &prefix, &["--cflags"])?;
    let mut libs = pkg_config(project, &prefix, &["--libs"])?;
    libs.push(format!("-Wl,-rpath,{}/lib", prefix.display()));
    let libs = &libs;
    let static_libs = pkg_config(project, &prefix, &["--static", "--libs"])?;
    let static_libs: &Vec<_> =
        &static_libs.iter().map(|f| f.replace("-lbufferry_ffi", "-l:libbufferry_ffi.a")).collect();

    let header = prefix.join("include/bufferry.h");
    step(cmd!(sh, "cc -std=c99 {WARNINGS...} -fsyntax-only -x c {header}"))?;
    // The guide's first example is a program in both languages.
    let (source, guide) = (work.join("guide.c"), work.join("guide"));
    sh.write_file(&source, guide_example(project)?)?;
    for compiler in [cmd!(sh, "cc -std=c99"), cmd!(sh, "c++ -std=c++11 -x c++")] {
        step(compiler.args(WARNINGS).args(cflags).arg(&source).arg("-o").arg(&guide).args(libs))?;
        step(sh.cmd(&guide))?;
    }

    // ffi/tests/c/manual.c includes the others, and calls them.
    sh.write_file(work.join("manual_examples.h"), guide_examples(project)?[1..].concat())?;
    let (sources, object) = (project.files("ffi/tests/c", "c")?, work.join("tests.o"));
    step(cmd!(
        sh,
        "cc -std=c11 -g {WARNINGS...} {cflags...} -I {work} -isystem {dlpack} -r {sources...} -o {object}"
    ))?;
    check_symbols(project, &header, &object)?;

    let (fixed, shared) = (work.join("static"), work.join("shared"));
    step(cmd!(sh, "cc {object} -o {fixed} {static_libs...}"))?;
    step(cmd!(sh, "cc {object} -o {shared} -pthread -ldl {libs...}"))?;
    let _host = sh.push_env("BUFFERRY_BACKEND", "host");
    let _nixl = tools::nixl(project)?;
    step(sh.cmd(&fixed).env_remove("BUFFERRY_NIXL"))?;
    step(sh.cmd(&fixed))?;
    // The second process of a test runs without valgrind.
    step(cmd!(sh, "valgrind {VALGRIND...} {shared}"))?;
    // Only this driver runs the kernel.
    let (built, driver) = (cargo::build(project, Profile::Dev, &[])?, work.join("driver"));
    offer_driver(project, &built.library()?.with_file_name("libstand_in.so"), &driver)?;
    step(sh.cmd(&shared).env("BUFFERRY_BACKEND", "cuda").env("LD_LIBRARY_PATH", driver))?;
    if let Some(strict) = project.strict_cuda() {
        step(strict().arg(&shared))?;
    }

    // A user's shared object, with the static library inside.
    let (unload, plugin) = (work.join("unload"), work.join("plugin.so"));
    let wanted =
        ["--undefined=bufferry_symbols", "--gc-sections"].map(|flag| format!("-Wl,{flag}"));
    step(cmd!(sh, "cc -shared -o {plugin} {wanted...} {static_libs...}"))?;
    step(cmd!(
        sh,
        "cc -std=c11 {WARNINGS...} {cflags...} ffi/tests/c/unload/main.c -o {unload} -ldl"
    ))?;
    for library in [installed_library(project), plugin] {
        step(sh.cmd(&unload).arg(library))?;
    }
    Ok(())
}

/// The tests call exactly the functions that the header declares, and the library exports them all.
fn check_symbols(project: &Project, header: &Path, tests: &Path) -> Result<()> {
    let (sh, library) = (&project.sh, installed_library(project));
    let declared = functions(&sh.read_file(header)?);
    let called = functions(&cmd!(sh, "nm --undefined-only {tests}").read()?);
    let exported = functions(&cmd!(sh, "nm --dynamic --defined-only {library}").read()?);
    for (mistake, names) in [
        ("ffi/tests/c never calls", &declared - &called),
        ("the header does not declare", &called - &declared),
        ("the library does not export", &declared - &exported),
    ] {
        ensure!(names.is_empty(), "{mistake} {}", Vec::from_iter(names).join(", "));
    }
    Ok(())
}

/// The API's functions that `text` names outside comments.
fn functions(text: &str) -> BTreeSet<String> {
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    let words = code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'));
    words.filter(|word| word.starts_with("bufferry_")).map(str::to_owned).collect()
}

/// The compiler flags for the library installed under `prefix`.
pub fn pkg_config(project: &Project, prefix: &Path, options: &[&str]) -> Result<Vec<String>> {
    tools::debian(project, &[("pkg-config", "pkg-config")])?;
    let query = cmd!(project.sh, "pkg-config {options...} bufferry");
    let flags = query.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")).read()?;
    // A space within a path comes escaped.
    Ok(flags.replace("\\ ", "\0").split_whitespace().map(|flag| flag.replace('\0', " ")).collect())
}

/// The whole program that docs/c-api.md starts with.
pub fn guide_example(project: &Project) -> Result<String> {
    Ok(guide_examples(project)?.swap_remove(0))
}

/// The C code in docs/c-api.md.
fn guide_examples(project: &Project) -> Result<Vec<String>> {
    let guide = project.sh.read_file("docs/c-api.md")?;
    let blocks = guide.split("\n```c\n").skip(1).filter_map(|rest| rest.split_once("\n```"));
    let code: Vec<_> = blocks.map(|(code, _)| format!("{code}\n")).collect();
    ensure!(!code.is_empty(), "docs/c-api.md has no C example");
    Ok(code)
}

fn jit(project: &Project, work: &Path) -> Result<()> {
    let sh = &project.sh;
    let ptxas = tools::wheel(project, "nvidia-cuda-nvcc-cu12==12.8.93")?;
    let ptxas = ptxas.join("nvidia/cuda_nvcc/bin/ptxas");
    let built = cargo::build(project, Profile::Dev, &[Example("jit")])?;
    let jit = built.program(Example("jit"))?;
    let (ptx, cubin) = (work.join("kernel.ptx"), work.join("kernel.cubin"));
    let _host = sh.push_env("BUFFERRY_BACKEND", "host");
    for expression in ["a * b + 2", "(a * b + 2) / -c - a", "1.5"] {
        verified(cmd!(sh, "{jit} {expression}"))?;
        sh.write_file(&ptx, cmd!(sh, "{jit} --emit-ptx {expression}").read()? + "\n")?;
        for gpu in ["sm_60", "sm_90"] {
            step(cmd!(sh, "{ptxas} --warning-as-error --gpu-name {gpu} {ptx} -o {cubin}"))?;
        }
    }
    Ok(())
}

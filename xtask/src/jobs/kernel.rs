use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use anyhow::{Result, bail, ensure};
use libloading::Library;
use xshell::cmd;

use super::{Job, Usage};
use crate::project::{Project, step};
use crate::tools;

pub const JOB: Job = Job {
    name: "kernel",
    arguments: "[--check]",
    about: "Makes the kernel's PTX from its CUDA C, and has ptxas assemble it
With --check it writes nothing, and fails unless the PTX is current. NVIDIA's compilers come from PyPI,
which has this version for x86-64 alone.",
    run,
};

const SOURCE: &str = "backend/src/cuda/kernel/transform.cu";
const PTX: &str = "backend/src/cuda/kernel/transform.ptx";
/// The oldest CUDA that we support, since a driver refuses the PTX of a newer one.
const VERSION: &str = "12.0.140";
/// The oldest GPUs that it supports. A driver compiles their PTX for any later one.
const TARGET: &CStr = c"--gpu-architecture=compute_50";
const ASSEMBLED_FOR: [&str; 2] = ["sm_50", "sm_90"];

pub fn run(project: &Project, arguments: &[&str]) -> Result<()> {
    let only_checks = match arguments {
        [] => false,
        ["--check"] => true,
        _ => bail!(Usage::new("its only option is --check")),
    };
    let sh = &project.sh;
    let wheel = |name: &str| tools::wheel(project, &format!("nvidia-cuda-{name}-cu12=={VERSION}"));
    let ptx = compile(&wheel("nvrtc")?.join("nvidia/cuda_nvrtc/lib"), sh.read_file(SOURCE)?)?;
    ensure!(
        !ptx.contains(".local"),
        "the kernel copies its parameter to each thread's local memory"
    );
    if only_checks {
        ensure!(sh.read_file(PTX)? == ptx, "{PTX} is out of date: run `cargo xtask kernel`");
    } else {
        sh.write_file(PTX, ptx)?;
    }

    let ptxas = wheel("nvcc")?.join("nvidia/cuda_nvcc/bin/ptxas");
    let output = project.target.join("transform.cubin");
    for gpu in ASSEMBLED_FOR {
        step(cmd!(
            sh,
            "{ptxas} --gpu-name {gpu} --warn-on-local-memory-usage --warning-as-error {PTX} -o {output}"
        ))?;
    }
    Ok(())
}

/// Calls a function of NVRTC, whose arguments have these types, and gives its status.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr => $type:ty),*)) => {
        $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))?($($argument),*)
    };
}

/// NVIDIA's wheels for CUDA 12 have the compiler only as a library.
fn compile(libraries: &Path, source: String) -> Result<String> {
    type Program = *mut c_void;
    type Text = *const c_char;
    let (source, mut program, mut len) = (CString::new(source)?, ptr::null_mut(), 0);
    // SAFETY: the signatures are those of `nvrtc.h`, and each buffer has the size that NVRTC asks for.
    let text = unsafe {
        // NVRTC looks for this one by name, and so finds it only if it is loaded already.
        let _builtins = Library::new(libraries.join("libnvrtc-builtins.so.12.0"))?;
        let nvrtc = Library::new(libraries.join("libnvrtc.so.12"))?;
        let created = call!(nvrtc.nvrtcCreateProgram(
            &mut program => *mut Program, source.as_ptr() => Text, c"transform.cu".as_ptr() => Text,
            0 => c_int, ptr::null() => *const Text, ptr::null() => *const Text
        ));
        ensure!(created == 0, "nvrtcCreateProgram failed with status {created}");
        let status = call!(nvrtc.nvrtcCompileProgram(
            program => Program, 1 => c_int, &TARGET.as_ptr() => *const Text
        ));
        call!(nvrtc.nvrtcGetProgramLogSize(program => Program, &mut len => *mut usize));
        let mut text = vec![0u8; len];
        call!(nvrtc.nvrtcGetProgramLog(program => Program, text.as_mut_ptr() => *mut u8));
        let log = CStr::from_bytes_until_nul(&text)?.to_string_lossy();
        ensure!(status == 0 && log.is_empty(), "NVRTC gave status {status}:\n{log}");

        call!(nvrtc.nvrtcGetPTXSize(program => Program, &mut len => *mut usize));
        text = vec![0; len];
        call!(nvrtc.nvrtcGetPTX(program => Program, text.as_mut_ptr() => *mut u8));
        call!(nvrtc.nvrtcDestroyProgram(&mut program => *mut Program));
        text
    };
    // This NVRTC adds dozens of constants from its own header, which nothing uses.
    let lines = CStr::from_bytes_until_nul(&text)?.to_str()?.trim_end().lines();
    Ok(lines.filter(|line| !line.contains("2nv6target")).flat_map(|line| [line, "\n"]).collect())
}

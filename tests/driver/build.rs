//! Compiles bufferry's kernel for the CPU.

const KERNEL_FOLDER: &str = "../../backend/src/cuda/kernel";
const SOURCE: &str = "src/driver/kernel.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-changed={KERNEL_FOLDER}/transform.cu");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        cc::Build::new()
            .file(SOURCE)
            .include(KERNEL_FOLDER)
            .opt_level(2)
            .flags(["-fno-strict-aliasing", "-Wno-unknown-pragmas"])
            .compile("kernel");
    }
}

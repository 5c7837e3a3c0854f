//! Compiles an elementwise expression at run time. The generated code itself calls bufferry's C API, to upload
//! the inputs as a tuple, launch the kernel and download the result.
//!
//! ```sh
//! cargo run --release --example jit -- 'a * b + 2'
//! ```

mod codegen;
mod expression;
mod ptx;

use std::ffi::CStr;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use bufferry::{Device, PrimitiveType, Priority, Shape, TransferManager};
use bufferry_ffi::c::{
    BufferryManager, BufferryPrepared, BufferryShape, BufferryStream, bufferry_error_message,
};
use clap::Parser;
use cudarc::driver::{DriverError, sys::CUresult};

use self::codegen::Constants;
use self::expression::Expression;
use self::ptx::GpuKernel;

/// The status by which a check says that it does not apply.
const SKIPPED: u8 = 77;

/// Compiles an elementwise expression, runs it on the default device, and checks the result.
#[derive(Parser)]
#[command(name = "jit")]
struct Options {
    /// Names, numbers, + - * / and brackets. Each name is an f32 array.
    #[arg(allow_hyphen_values = true)]
    expression: Expression,
    /// The length of each array.
    #[arg(long, default_value_t = 1 << 20, value_parser = clap::value_parser!(u32).range(..=1 << 28))]
    elements: u32,
    /// Print the kernel for CUDA, and run nothing.
    #[arg(long)]
    emit_ptx: bool,
}

fn main() -> ExitCode {
    let Options { expression, elements, emit_ptx } = Options::parse();
    if emit_ptx {
        print!("{}", ptx::emit(&expression, elements));
        return ExitCode::SUCCESS;
    }
    match Device::open_default()
        .map_err(Into::into)
        .and_then(|device| run(device, &expression, elements))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref() == Some(&DriverError(CUresult::CUDA_ERROR_NOT_SUPPORTED)) =>
        {
            eprintln!("this CUDA driver runs no kernels; try BUFFERRY_BACKEND=host");
            ExitCode::from(SKIPPED)
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(device: Device, expression: &Expression, elements: u32) -> Result<()> {
    let started = Instant::now();
    let constants = plan(&device, expression, elements)?;
    let program = codegen::compile(expression, elements, &constants)?;
    let (names, tuple) = (expression.inputs.join(", "), constants.tuple_shape.0.brief());
    println!("compiled for {device} in {:.1?}, with ({names}) as {tuple}", started.elapsed());

    let inputs: Vec<Vec<f32>> =
        (0..expression.inputs.len()).map(|input| sample(input, elements)).collect();
    let pointers: Vec<_> = inputs.iter().map(|input| input.as_ptr().cast()).collect();
    let mut result = vec![f32::MIN; elements as usize];
    let (started, mut was_ready_early) = (Instant::now(), true);
    // SAFETY: `constants` has not moved, and every array has the length that the program was compiled for.
    let error =
        unsafe { program(pointers.as_ptr(), &result.as_mut_ptr().cast(), &mut was_ready_early) };
    if let Some(error) = error {
        // SAFETY: the message lives as long as the error.
        let message = unsafe { CStr::from_ptr(bufferry_error_message(Some(&error))) };
        bail!("{}", message.to_string_lossy());
    }
    println!("ran in {:.1?}\n{}", started.elapsed(), constants.manager.0.stats());

    ensure!(!was_ready_early, "the download did not wait for the kernel");
    println!("the download was issued before the kernel, and waited for it");
    for (element, &got) in result.iter().enumerate() {
        let wanted = expression.evaluate(|input| inputs[input][element]);
        let is_same = got.to_bits() == wanted.to_bits() || got.is_nan() && wanted.is_nan();
        ensure!(is_same, "element {element} is {got}, but should be {wanted}");
    }
    println!("verified {elements} elements against a plain evaluation");
    Ok(())
}

fn plan(device: &Device, expression: &Expression, elements: u32) -> Result<Constants> {
    let (manager, stream) =
        (TransferManager::new(device.clone()), device.create_stream(Priority::Default)?);
    let array = Shape::array(PrimitiveType::F32, [elements as usize])?;
    let tuple = Shape::tuple(expression.inputs.iter().map(|_| array.clone()))?;
    let gpu_kernel = (device.info().platform == "cuda")
        .then(|| GpuKernel::load(expression, elements, device.info().ordinal, &stream));
    Ok(Constants {
        gpu_kernel: gpu_kernel.transpose()?,
        upload: BufferryPrepared(manager.prepare(&tuple, &tuple)?),
        download: BufferryPrepared(manager.prepare(&array, &array)?),
        tuple_shape: BufferryShape(tuple),
        result_shape: BufferryShape(array),
        manager: BufferryManager(manager),
        stream: BufferryStream(stream),
    })
}

/// Values between -8 and 8 that differ from input to input and from element to element.
fn sample(input: usize, elements: u32) -> Vec<f32> {
    let hash = |element| {
        (u64::from(element) + 1)
            .wrapping_mul(0x9E37_79B9_7F4A_7C15u64.wrapping_mul(2 * input as u64 + 1))
    };
    (0..elements).map(|element| (hash(element) >> 40) as f32 / (1 << 20) as f32 - 8.0).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use bufferry::testing::{Call, TestBackend};
    use bufferry::{DeviceOptions, FaultKind, HostBackend, Platform};

    use super::*;

    #[test]
    fn generated_code_matches_a_plain_evaluation() {
        for (text, elements) in
            [("a * b + 2", 100_000), ("-(x - y) / (z * x)", 7), ("1 / 0 - 3", 1), ("a", 0)]
        {
            run(Device::open(Platform::Host, 0).unwrap(), &text.parse().unwrap(), elements)
                .unwrap();
        }
    }

    #[test]
    fn generated_code_returns_an_error_from_any_step() {
        for call in [Call::AllocateDevice, Call::HostFn, Call::Record] {
            let backend = Arc::new(TestBackend::new(Arc::new(HostBackend::new(0))));
            backend.inject(call, 1, FaultKind::Lost);
            let device = Device::new(backend, DeviceOptions::default());
            let error = run(device, &"a + b".parse().unwrap(), 1000).unwrap_err();
            assert!(error.to_string().contains("the device is lost"), "{call:?}: {error}");
        }
    }
}

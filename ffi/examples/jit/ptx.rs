//! The kernel for CUDA: PTX, which the driver compiles.

use std::ffi::CString;
use std::fmt::Write;
use std::sync::Arc;

use anyhow::Result;
use bufferry::Stream;
use bufferry_ffi::c::{
    BUFFERRY_FOREVER, BufferryError, BufferryEvent, BufferryLaunch, bufferry_event_wait,
    bufferry_launch_fail,
};
use cudarc::driver::{CudaContext, DriverError, result, sys};

use crate::expression::{Expression, Node, Operator};

const BLOCK_THREADS: u32 = 256;

/// A kernel of the tuple's index table and the output's address, with one thread for each element.
///
/// The explicit rounding keeps the assembler from fusing operations, so results match the CPU's bit for bit.
pub fn emit(expression: &Expression, elements: u32) -> String {
    let mut body = String::new();
    let result = expression.fold(|node, earlier: &[usize]| {
        let x = earlier.len();
        _ = match node {
            Node::Input(position) => writeln!(
                body,
                "    ld.global.u64 %address, [%table+{}];
    cvta.to.global.u64 %address, %address;
    add.u64 %address, %address, %offset;
    ld.global.f32 %x{x}, [%address];",
                position * size_of::<u64>()
            ),
            Node::Number(number) => {
                writeln!(body, "    mov.f32 %x{x}, 0f{:08X};", number.to_bits())
            }
            Node::Negate(operand) => writeln!(body, "    neg.f32 %x{x}, %x{operand};"),
            Node::Binary(operator, left, right) => {
                let name = match operator {
                    Operator::Add => "add",
                    Operator::Subtract => "sub",
                    Operator::Multiply => "mul",
                    Operator::Divide => "div",
                };
                writeln!(body, "    {name}.rn.f32 %x{x}, %x{left}, %x{right};")
            }
        };
        x
    });
    let registers = expression.nodes.len();
    format!(
        ".version 6.0
.target sm_50
.address_size 64

.visible .entry kernel(.param .u64 table, .param .u64 output)
{{
    .reg .pred %outside;
    .reg .u32 %block, %width, %element;
    .reg .u64 %table, %offset, %address;
    .reg .f32 %x<{registers}>;

    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %element, %tid.x;
    mad.lo.u32 %element, %block, %width, %element;
    setp.ge.u32 %outside, %element, {elements};
    @%outside ret;
    mul.wide.u32 %offset, %element, 4;
    ld.param.u64 %table, [table];
    cvta.to.global.u64 %table, %table;

{body}
    ld.param.u64 %address, [output];
    cvta.to.global.u64 %address, %address;
    add.u64 %address, %address, %offset;
    st.global.f32 [%address], %x{result};
    ret;
}}
"
    )
}

/// A loaded kernel, and the stream to run it on.
pub struct GpuKernel {
    /// The primary context, which bufferry uses too. It is current on the thread that loaded the kernel.
    _context: Arc<CudaContext>,
    function: sys::CUfunction,
    stream: Stream,
    blocks: u32,
}

impl GpuKernel {
    pub fn load(
        expression: &Expression,
        elements: u32,
        ordinal: usize,
        stream: &Stream,
    ) -> Result<Self> {
        let (context, source) =
            (CudaContext::new(ordinal)?, CString::new(emit(expression, elements))?);
        context.bind_to_thread()?;
        // SAFETY: a context is current, the image is terminated text, and the module is never unloaded.
        let function = unsafe {
            result::module::get_function(
                result::module::load_data(source.as_ptr().cast())?,
                c"kernel".into(),
            )
        }?;
        let blocks = elements.div_ceil(BLOCK_THREADS).max(1);
        Ok(Self { _context: context, function, stream: stream.clone(), blocks })
    }

    /// The generated program's way to `cuLaunchKernel`. A refusal fails the launch, and so the download, whose
    /// error this returns.
    ///
    /// # Safety
    /// `arguments` are the launch's root addresses, for operands of the shapes that the kernel was made for.
    pub unsafe extern "C" fn enqueue(
        &self,
        arguments: &mut [u64; 2],
        launch: &mut BufferryLaunch,
        download: &BufferryEvent,
    ) -> Option<Box<BufferryError>> {
        let mut parameters =
            arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        let (grid, block) = ((self.blocks, 1, 1), (BLOCK_THREADS, 1, 1));
        let stream = self.stream.raw().0 as sys::CUstream;
        // SAFETY: the caller's promise.
        let launched = unsafe {
            result::launch_kernel(self.function, grid, block, 0, stream, &mut parameters)
        };
        let DriverError(code) = launched.err()?;
        let message = CString::new(format!("cuLaunchKernel gave {code:?}")).unwrap_or_default();
        // SAFETY: the message is terminated.
        unsafe { bufferry_launch_fail(Some(launch), message.as_ptr()) }
            .or_else(|| bufferry_event_wait(Some(download), BUFFERRY_FOREVER))
    }
}

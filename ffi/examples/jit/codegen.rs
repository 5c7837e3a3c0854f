//! Machine code, made with Cranelift: the program that calls the C API, and the kernel for a host device.

use std::ffi::{CStr, c_void};
use std::ptr;

use anyhow::Result;
use bufferry_ffi::c::{
    BUFFERRY_FOREVER, BufferryError, BufferryManager, BufferryPrepared, BufferryShape,
    BufferryStream, bufferry_symbols,
};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, InstBuilder, MemFlagsData, Signature, StackSlotData, StackSlotKind, Value,
};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Linkage, Module, default_libcall_names};

use crate::expression::{Expression, Node, Operator};
use crate::ptx::GpuKernel;

/// Every argument and result here is an address or a 64-bit integer.
const WORD: i32 = 8;
const ENQUEUE_ON_GPU: &str = "enqueue_on_gpu";

/// What is known when the program is compiled. Its code holds their addresses.
pub struct Constants {
    pub manager: BufferryManager,
    pub stream: BufferryStream,
    pub tuple_shape: BufferryShape,
    pub result_shape: BufferryShape,
    pub upload: BufferryPrepared,
    pub download: BufferryPrepared,
    pub gpu_kernel: Option<GpuKernel>,
}

/// Takes a pointer to each input and one to the result. It also says whether the download was ready before the
/// kernel had been enqueued.
pub type Program = unsafe extern "C" fn(
    inputs: *const *const c_void,
    result: *const *mut c_void,
    was_ready_early: &mut bool,
) -> Option<Box<BufferryError>>;

/// The program is valid while `constants` stays where it is. Its code is never freed.
pub fn compile(expression: &Expression, elements: u32, constants: &Constants) -> Result<Program> {
    let mut jit = JITBuilder::with_flags(&[("opt_level", "speed")], default_libcall_names())?;
    let mut count = 0;
    let symbols = bufferry_symbols(Some(&mut count));
    // SAFETY: the table has `count` entries, and lasts for ever.
    for symbol in unsafe { std::slice::from_raw_parts(symbols, count) } {
        // SAFETY: its names are terminated.
        jit.symbol(unsafe { CStr::from_ptr(symbol.name) }.to_str()?, symbol.address.cast());
    }
    jit.symbol(ENQUEUE_ON_GPU, GpuKernel::enqueue as *const u8);

    let mut module = JITModule::new(jit);
    let kernel = match &constants.gpu_kernel {
        Some(kernel) => Kernel::Gpu(kernel),
        None => Kernel::Host(define(&mut module, 1, 0, |code| code.kernel(expression, elements))?),
    };
    let program = define(&mut module, 3, 1, |code| code.program(constants, kernel))?;
    // SAFETY: it was defined with this signature, in the platform's C convention.
    Ok(unsafe { std::mem::transmute::<*const u8, Program>(program) })
}

enum Kernel<'a> {
    Host(*const u8),
    Gpu(&'a GpuKernel),
}

fn signature(module: &JITModule, parameters: usize, results: usize) -> Signature {
    let words = |count| vec![AbiParam::new(I64); count];
    Signature { params: words(parameters), returns: words(results), ..module.make_signature() }
}

fn define(
    module: &mut JITModule,
    parameters: usize,
    results: usize,
    body: impl FnOnce(&mut Code<'_>) -> Result<()>,
) -> Result<*const u8> {
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    context.func.signature = signature(module, parameters, results);
    let id = module.declare_anonymous_function(&context.func.signature)?;
    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let arguments = builder.block_params(entry).to_vec();

    let mut code = Code { module, builder, arguments };
    body(&mut code)?;
    code.builder.seal_all_blocks();
    code.builder.finalize(code.module.target_config());
    module.define_function(id, &mut context)?;
    module.finalize_definitions()?;
    Ok(module.get_finalized_function(id))
}

/// A function that is being written.
struct Code<'a> {
    module: &'a mut JITModule,
    builder: FunctionBuilder<'a>,
    arguments: Vec<Value>,
}

impl Code<'_> {
    /// A host function of a pair: the tuple's index table, and the output's address.
    fn kernel(&mut self, expression: &Expression, elements: u32) -> Result<()> {
        let [table, output] = [0, 1].map(|word| self.load(self.arguments[0], word));
        let inputs: Vec<_> =
            (0..expression.inputs.len() as i32).map(|word| self.load(table, word)).collect();
        let [start, step, end] =
            [0, 1, elements].map(|count| self.word(i64::from(count) * i64::from(F32.bytes())));
        let builder = &mut self.builder;
        let [test, body, exit] = [(); 3].map(|()| builder.create_block());
        let offset = builder.append_block_param(test, I64);
        builder.ins().jump(test, &[start.into()]);

        builder.switch_to_block(test);
        let is_inside = builder.ins().icmp(IntCC::UnsignedLessThan, offset, end);
        builder.ins().brif(is_inside, body, &[], exit, &[]);

        builder.switch_to_block(body);
        let result = expression.fold(|node, values: &[Value]| match node {
            Node::Input(position) => {
                let address = builder.ins().iadd(inputs[position], offset);
                builder.ins().load(F32, MemFlagsData::trusted(), address, 0)
            }
            Node::Number(number) => builder.ins().f32const(number),
            Node::Negate(x) => builder.ins().fneg(values[x]),
            Node::Binary(Operator::Add, x, y) => builder.ins().fadd(values[x], values[y]),
            Node::Binary(Operator::Subtract, x, y) => builder.ins().fsub(values[x], values[y]),
            Node::Binary(Operator::Multiply, x, y) => builder.ins().fmul(values[x], values[y]),
            Node::Binary(Operator::Divide, x, y) => builder.ins().fdiv(values[x], values[y]),
        });
        let address = builder.ins().iadd(output, offset);
        builder.ins().store(MemFlagsData::trusted(), result, address, 0);
        let next = builder.ins().iadd(offset, step);
        builder.ins().jump(test, &[next.into()]);

        builder.switch_to_block(exit);
        builder.ins().return_(&[]);
        Ok(())
    }

    /// A [`Program`].
    fn program(&mut self, constants: &Constants, kernel: Kernel<'_>) -> Result<()> {
        let [inputs, result, was_ready_early] = [0, 1, 2].map(|position| self.arguments[position]);
        let (manager, stream) = (self.address(&constants.manager), self.address(&constants.stream));
        let (upload, download) =
            (self.address(&constants.upload), self.address(&constants.download));
        let (tuple_shape, result_shape) =
            (self.address(&constants.tuple_shape), self.address(&constants.result_shape));
        let [null, first, second, forever] =
            [0, 0, 1, BUFFERRY_FOREVER].map(|value| self.word(value));
        let [tuple_at, launch_at, output_at, done_at] = [(); 4].map(|()| self.local(1));
        let table_at = self.local(2);
        let destination_at = self.builder.ins().iadd_imm_u(table_at, i64::from(WORD));
        let exit = self.builder.create_block();
        let error = self.builder.append_block_param(exit, I64);

        self.check(exit, "bufferry_buffer_allocate", &[manager, tuple_shape, tuple_at])?;
        let tuple = self.load(tuple_at, 0);
        self.check(exit, "bufferry_prepared_to_device", &[upload, inputs, tuple])?;

        self.check(exit, "bufferry_launch_begin", &[manager, stream, launch_at])?;
        let launch = self.load(launch_at, 0);
        self.check(exit, "bufferry_launch_read", &[launch, tuple, null, null])?;
        self.check(exit, "bufferry_launch_output", &[launch, result_shape, null])?;
        self.check(exit, "bufferry_launch_root_address", &[launch, first, table_at])?;
        self.check(exit, "bufferry_launch_root_address", &[launch, second, destination_at])?;

        // The download comes first, so only the output's definition event can keep it from reading too early.
        self.check(exit, "bufferry_launch_take_output", &[launch, second, output_at])?;
        let output = self.load(output_at, 0);
        self.check(exit, "bufferry_prepared_from_device", &[download, output, result, done_at])?;
        let done = self.load(done_at, 0);
        self.check(exit, "bufferry_event_poll", &[done, was_ready_early])?;

        match kernel {
            Kernel::Host(function) => {
                let function = self.word(function.expose_provenance() as i64);
                self.check(exit, "bufferry_stream_run_on_host", &[stream, function, table_at])?;
            }
            Kernel::Gpu(kernel) => {
                let kernel = self.address(kernel);
                self.check(exit, ENQUEUE_ON_GPU, &[kernel, table_at, launch, done])?;
            }
        }
        self.check(exit, "bufferry_launch_commit", &[launch])?;
        self.check(exit, "bufferry_event_wait", &[done, forever])?;
        self.builder.ins().jump(exit, &[null.into()]);

        // After a failure, the kernel may still need this frame, and the download the caller's memory.
        self.builder.switch_to_block(exit);
        let [tuple, launch, output, done] =
            [tuple_at, launch_at, output_at, done_at].map(|local| self.load(local, 0));
        self.call("bufferry_launch_free", &[launch], 0)?;
        for (wait, arguments) in
            [("bufferry_stream_wait", &[stream][..]), ("bufferry_event_wait", &[done, forever])]
        {
            let ignored = self.call(wait, arguments, 1)?;
            self.call("bufferry_error_free", &ignored, 0)?;
        }
        self.call("bufferry_event_free", &[done], 0)?;
        self.call("bufferry_buffer_free", &[output], 0)?;
        self.call("bufferry_buffer_free", &[tuple], 0)?;
        self.builder.ins().return_(&[error]);
        Ok(())
    }

    /// Calls a function that can fail, and takes its error to `exit`.
    fn check(&mut self, exit: Block, name: &str, arguments: &[Value]) -> Result<()> {
        let (error, next) = (self.call(name, arguments, 1)?[0], self.builder.create_block());
        self.builder.ins().brif(error, exit, &[error.into()], next, &[]);
        self.builder.switch_to_block(next);
        Ok(())
    }

    fn call(&mut self, name: &str, arguments: &[Value], results: usize) -> Result<Vec<Value>> {
        let signature = signature(self.module, arguments.len(), results);
        let id = self.module.declare_function(name, Linkage::Import, &signature)?;
        let function = self.module.declare_func_in_func(id, self.builder.func);
        let call = self.builder.ins().call(function, arguments);
        Ok(self.builder.inst_results(call).to_vec())
    }

    /// The address of some words on the stack, of which the first is zero.
    fn local(&mut self, words: u32) -> Value {
        let data = StackSlotData::new(
            StackSlotKind::ExplicitSlot,
            words * WORD as u32,
            WORD.ilog2() as u8,
        );
        let (slot, zero) = (self.builder.create_sized_stack_slot(data), self.word(0));
        let address = self.builder.ins().stack_addr(I64, slot, 0);
        self.builder.ins().store(MemFlagsData::trusted(), zero, address, 0);
        address
    }

    fn load(&mut self, address: Value, word: i32) -> Value {
        self.builder.ins().load(I64, MemFlagsData::trusted(), address, word * WORD)
    }

    fn word(&mut self, value: i64) -> Value {
        self.builder.ins().iconst(I64, value)
    }

    fn address<T>(&mut self, constant: &T) -> Value {
        self.word(ptr::from_ref(constant).expose_provenance() as i64)
    }
}

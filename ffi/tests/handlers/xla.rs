//! XLA's side of a call: its table of functions, and call frames.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_void};
use std::ptr;

use bufferry::{Address, ArrayShape, RawStream, Shape};
pub use bufferry_ffi::xla_abi::Code;
use bufferry_ffi::xla_abi::{Declared, Ref};
use bufferry_ffi::xla_ffi::sys;

pub type Handler = unsafe extern "C" fn(Ref<sys::CallFrame>) -> sys::Error;
pub type Outcome = Result<(), (Code, String)>;

thread_local! {
    /// Errors that have been made and not yet destroyed.
    static LIVE_ERRORS: Cell<usize> = const { Cell::new(0) };
}

/// An array in the program's memory.
#[derive(Clone)]
pub struct Buffer {
    pub shape: ArrayShape,
    pub address: Address,
}

impl Buffer {
    pub fn new(shape: &str, address: Address) -> Self {
        Self { shape: shape.parse::<Shape>().unwrap().as_array().unwrap().clone(), address }
    }
}

/// One execution on one device.
#[derive(Clone)]
pub struct Execution {
    pub api: sys::Api,
    /// `None` on the CPU.
    pub stream: Option<RawStream>,
    pub ordinal: i32,
    pub feed: &'static str,
    pub key: Option<&'static str>,
    pub timeout_ms: Option<i64>,
}

impl Execution {
    pub fn new(feed: &'static str, stream: Option<RawStream>, ordinal: usize) -> Self {
        let api = sys::Api {
            struct_size: sys::Api::SIZE,
            api_version: sys::Api_Version { minor_version: 3, ..Default::default() },
            create_error: Some(create_error),
            get_error_details: Some(get_error_details),
            destroy_error: Some(destroy_error),
            get_stream: Some(get_stream),
            get_device_ordinal: Some(get_device_ordinal),
            ..Default::default()
        };
        Self { api, stream, ordinal: ordinal as i32, feed, key: None, timeout_ms: None }
    }

    pub fn key(&self, key: &'static str) -> Self {
        Self { key: Some(key), ..self.clone() }
    }

    pub fn timeout_ms(&self, timeout_ms: i64) -> Self {
        Self { timeout_ms: Some(timeout_ms), ..self.clone() }
    }

    pub fn infeed(&self, results: &[&Buffer]) -> Outcome {
        use bufferry_ffi::xla_ffi::{infeed, infeed_cuda};
        self.call(self.pick(infeed, infeed_cuda), &[], results)
    }

    pub fn outfeed(&self, operands: &[&Buffer]) -> Outcome {
        use bufferry_ffi::xla_ffi::{outfeed, outfeed_cuda};
        self.call(self.pick(outfeed, outfeed_cuda), operands, &[])
    }

    pub fn offload(&self, operands: &[&Buffer]) -> Outcome {
        use bufferry_ffi::xla_ffi::{offload, offload_cuda};
        self.call(self.pick(offload, offload_cuda), operands, &[])
    }

    pub fn reload(&self, results: &[&Buffer]) -> Outcome {
        use bufferry_ffi::xla_ffi::{reload, reload_cuda};
        self.call(self.pick(reload, reload_cuda), &[], results)
    }

    fn pick(&self, cpu: Handler, cuda: Handler) -> Handler {
        if self.stream.is_some() { cuda } else { cpu }
    }

    /// Adds the token, at an address that neither the CPU nor a GPU may touch.
    pub fn call(&self, handler: Handler, operands: &[&Buffer], results: &[&Buffer]) -> Outcome {
        let token = Buffer::new("s32[]", Address(0x10));
        let [operands, results] = [operands, results]
            .map(|arrays| Vec::from_iter(arrays.iter().copied().chain([&token]).map(describe)));
        let [args, rets] = [&operands, &results]
            .map(|buffers| Vec::from_iter(buffers.iter().map(|buffer| Ref::to(buffer))));
        let arg_types = vec![sys::ArgType::BUFFER; args.len()];
        let ret_types = vec![sys::RetType::BUFFER; rets.len()];

        let span = |text: &str| sys::ByteSpan { ptr: text.into() };
        let (feed, key) = (span(self.feed), self.key.map(span));
        let timeout = (self.timeout_ms.as_ref())
            .map(|value| sys::Scalar { dtype: sys::DataType::S64, value: erased(value) });
        // XLA sorts them by name.
        let attributes = [
            Some((span("feed"), sys::AttrType::STRING, erased(&feed))),
            key.as_ref().map(|key| (span("key"), sys::AttrType::STRING, erased(key))),
            timeout.as_ref().map(|it| (span("timeout_ms"), sys::AttrType::SCALAR, erased(it))),
        ];
        let (names, types, values): (Vec<_>, Vec<_>, Vec<_>) = (attributes.iter().flatten())
            .map(|(name, kind, value)| (Ref::to(name), *kind, *value))
            .collect();

        let extension_start = Ref::NULL;
        let frame = sys::CallFrame {
            struct_size: sys::CallFrame::SIZE,
            extension_start,
            api: Ref::to(&self.api),
            ctx: ptr::from_ref(self).cast_mut().cast(),
            stage: sys::ExecutionStage::EXECUTE,
            args: sys::Args {
                struct_size: sys::Args::SIZE,
                extension_start,
                size: args.len(),
                types: Ref::to(arg_types.as_ptr()),
                args: Ref::to(args.as_ptr()),
            },
            rets: sys::Rets {
                struct_size: sys::Rets::SIZE,
                extension_start,
                size: rets.len(),
                types: Ref::to(ret_types.as_ptr()),
                rets: Ref::to(rets.as_ptr()),
            },
            attrs: sys::Attrs {
                struct_size: sys::Attrs::SIZE,
                extension_start,
                size: names.len(),
                types: Ref::to(types.as_ptr()),
                names: Ref::to(names.as_ptr()),
                attrs: Ref::to(values.as_ptr()),
            },
        };
        outcome(unsafe { handler(Ref::to(&frame)) })
    }
}

/// Takes over what a handler returned.
pub fn outcome(error: sys::Error) -> Outcome {
    let failure = (!error.is_null()).then(|| unsafe { take_error(error) });
    assert_eq!(LIVE_ERRORS.get(), 0, "the handler leaked an error of XLA's");
    failure.map_or(Ok(()), |(code, message)| Err((code, message.into_string().unwrap())))
}

#[track_caller]
pub fn assert_refused(outcome: Outcome, code: Code, words: &str) {
    let (found, message) = outcome.expect_err(words);
    assert!(found == code && message.contains(words), "{found:?}: {message}");
}

fn erased<T>(value: &T) -> Ref<c_void> {
    Ref::to(ptr::from_ref(value).cast())
}

fn describe(array: &Buffer) -> sys::Buffer {
    sys::Buffer {
        struct_size: sys::Buffer::SIZE,
        extension_start: Ref::NULL,
        dtype: sys::DataType(array.shape.element_type().xla_number()),
        data: array.address.as_ptr(),
        rank: array.shape.rank(),
        dims: Ref::to(array.shape.dimensions().as_ptr().cast()),
    }
}

fn new_error(code: Code, message: &CStr) -> sys::Error {
    LIVE_ERRORS.set(LIVE_ERRORS.get() + 1);
    Box::into_raw(Box::new((code, message.to_owned()))).cast()
}

unsafe fn take_error(error: sys::Error) -> (Code, CString) {
    LIVE_ERRORS.set(LIVE_ERRORS.get() - 1);
    *unsafe { Box::from_raw(error.cast()) }
}

unsafe extern "C" fn create_error(args: *mut sys::Error_Create_Args) -> sys::Error {
    unsafe { new_error((*args).errc, CStr::from_ptr((*args).message)) }
}

unsafe extern "C" fn get_error_details(args: *mut sys::Error_GetDetails_Args) {
    unsafe { (*args).message = (*(*args).error.cast::<(Code, CString)>()).1.as_ptr() };
}

unsafe extern "C" fn destroy_error(args: *mut sys::Error_Destroy_Args) {
    drop(unsafe { take_error((*args).error) });
}

unsafe extern "C" fn get_stream(args: *mut sys::Stream_Get_Args) -> sys::Error {
    let args = unsafe { &mut *args };
    assert_eq!(args.struct_size, sys::Stream_Get_Args::SIZE);
    let Some(stream) = unsafe { &*args.ctx.cast::<Execution>() }.stream else {
        return new_error(Code::UNIMPLEMENTED, c"there is no GPU context");
    };
    args.stream = ptr::with_exposed_provenance_mut(stream.0 as usize);
    ptr::null_mut()
}

unsafe extern "C" fn get_device_ordinal(args: *mut sys::DeviceOrdinal_Get_Args) -> sys::Error {
    let args = unsafe { &mut *args };
    assert_eq!(args.struct_size, sys::DeviceOrdinal_Get_Args::SIZE);
    args.device_ordinal = unsafe { &*args.ctx.cast::<Execution>() }.ordinal;
    ptr::null_mut()
}

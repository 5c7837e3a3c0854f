//! What a handler asks of XLA.

use std::ffi::{CStr, CString};
use std::mem::offset_of;
use std::ptr;

use bufferry::RawStream;

use super::sys::{
    self, Api, CallFrame, DeviceOrdinal_Get_Args, Error_Create_Args, Error_Destroy_Args,
    Error_GetDetails_Args, Stream_Get_Args,
};
use crate::xla_abi::{Code, Declared, Given, Ref, Result, Status};

/// XLA's table of functions, and the execution that they are asked about.
#[derive(Clone, Copy)]
pub(super) struct Xla<'a>(pub Given<'a, CallFrame>);

/// One function of the table, if that is long enough to have it. An older XLA's is shorter than [`Api`], so no
/// reference to all of it is ever made.
macro_rules! function {
    ($xla:expr, $name:ident) => {
        $xla.table().and_then(|table| {
            let end = offset_of!(Api, $name) + size_of::<usize>();
            // SAFETY: the table is live, and has the size that it states.
            unsafe { if (*table).struct_size >= end { (*table).$name } else { None } }
        })
    };
}

impl Xla<'_> {
    fn table(self) -> Option<*const Api> {
        Some(self.0.api.as_ptr()).filter(|table| !table.is_null())
    }

    /// Its major and minor version.
    pub fn version(self) -> Option<(i32, i32)> {
        // SAFETY: the table is live, and every version has this field.
        let version = unsafe { (*self.table()?).api_version };
        Some((version.major_version, version.minor_version))
    }

    pub fn error(self, status: Status) -> sys::Error {
        let message = CString::new(status.message.replace('\0', "\\0")).unwrap_or_default();
        let mut args = Error_Create_Args {
            struct_size: Error_Create_Args::SIZE,
            extension_start: Ref::NULL,
            message: message.as_ptr(),
            errc: status.code,
        };
        // SAFETY: the table is live, and every version has this field.
        let create = self.table().and_then(|table| unsafe { (*table).create_error });
        // SAFETY: it is XLA's function, which copies the message.
        create.map_or(ptr::null_mut(), |create| unsafe { create(&mut args) })
    }

    /// The stream of a program on a GPU.
    pub fn stream(self) -> Result<RawStream> {
        let get = function!(self, get_stream).ok_or_else(|| too_old("XLA_FFI_Stream_Get"))?;
        let (struct_size, ctx) = (Stream_Get_Args::SIZE, self.0.ctx);
        let mut args = Stream_Get_Args { struct_size, ctx, ..Default::default() };
        // SAFETY: it is XLA's function, and its own context.
        self.check("stream", unsafe { get(&mut args) })?;
        Ok(RawStream(args.stream.expose_provenance() as u64))
    }

    /// Which of its platform's devices the program runs on. `None` if this XLA cannot say.
    pub fn device_ordinal(self) -> Result<Option<usize>> {
        let Some(get) = function!(self, get_device_ordinal) else { return Ok(None) };
        let (struct_size, ctx) = (DeviceOrdinal_Get_Args::SIZE, self.0.ctx);
        let mut args = DeviceOrdinal_Get_Args { struct_size, ctx, ..Default::default() };
        // SAFETY: it is XLA's function, and its own context.
        self.check("device", unsafe { get(&mut args) })?;
        // XLA has -1 where nothing has chosen a device.
        Ok(usize::try_from(args.device_ordinal).ok())
    }

    /// Takes over what XLA answered when it was asked for `what`.
    fn check(self, what: &str, error: sys::Error) -> Result<()> {
        if error.is_null() {
            return Ok(());
        }
        let struct_size = Error_GetDetails_Args::SIZE;
        let mut question = Error_GetDetails_Args { struct_size, error, ..Default::default() };
        let struct_size = Error_Destroy_Args::SIZE;
        let mut to_destroy = Error_Destroy_Args { struct_size, error, ..Default::default() };
        let (get, destroy) = (function!(self, get_error_details), function!(self, destroy_error));
        // SAFETY: they are XLA's functions, and the error is ours. Its message is a C string that lasts as long.
        let why = unsafe {
            get.inspect(|get| get(&mut question));
            let why = (!question.message.is_null()).then(|| CStr::from_ptr(question.message));
            let why = why.map_or("no reason".into(), CStr::to_string_lossy).into_owned();
            destroy.inspect(|destroy| destroy(&mut to_destroy));
            why
        };
        Err(Status::new(Code::FAILED_PRECONDITION, format!("XLA gave no {what}: {why}")))
    }
}

pub(super) fn too_old(function: &str) -> Status {
    Status::new(Code::UNIMPLEMENTED, format!("a handler for CUDA needs an XLA that has {function}"))
}

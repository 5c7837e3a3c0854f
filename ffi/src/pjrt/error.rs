//! Errors, which a caller reads through the table or through their own functions.

use std::ffi::c_void;

use super::call::serve;
use super::sys::{Error_FunctionTable, PayloadVisitor, args};
use crate::xla_abi::{Code, Declared, Ref, Result, Status};

/// A `PJRT_Error`.
#[repr(C)]
#[derive(Debug)]
pub struct Error {
    functions: &'static Error_FunctionTable,
    status: Status,
}

static FUNCTIONS: Error_FunctionTable = Error_FunctionTable {
    struct_size: Error_FunctionTable::SIZE,
    instance_size: size_of::<&Error_FunctionTable>(),
    extension_start: Ref::NULL,
    destroy: Some(free),
    message: Some(message_of),
    get_code: Some(code_of),
    for_each_payload: Some(no_payloads),
};

impl Error {
    #[inline]
    pub(super) fn from_outcome(outcome: Result<()>) -> Ref<Self> {
        outcome.err().map_or(Ref::NULL, |status| Ref::new(Self { functions: &FUNCTIONS, status }))
    }
}

unsafe extern "C" fn free(error: Ref<Error>) {
    // SAFETY: the caller gives the error up.
    unsafe { error.destroy() };
}

fn text(error: &Ref<Error>) -> &str {
    error.optional().map_or("", |error| &error.status.message)
}

unsafe extern "C" fn message_of(error: Ref<Error>, start: *mut *const u8, len: *mut usize) {
    if !start.is_null() && !len.is_null() {
        // SAFETY: the caller gave us the two places to fill.
        unsafe {
            start.write(text(&error).as_ptr());
            len.write(text(&error).len());
        }
    }
}

extern "C" fn code_of(error: Ref<Error>) -> Code {
    error.optional().map_or(Code::OK, |error| error.status.code)
}

extern "C" fn no_payloads(_: Ref<Error>, _: PayloadVisitor, _: *mut c_void) {}

/// This slot and the next have no way to report an error.
pub(super) unsafe extern "C" fn destroy(args: *mut args::Error_Destroy) {
    // SAFETY: the caller keeps a slot's terms, and gives the error up.
    unsafe {
        free(serve(args, |args| {
            free(args.error);
            Ok(())
        }));
    }
}

pub(super) unsafe extern "C" fn message(args: *mut args::Error_Message) {
    let read = |args: &mut args::Error_Message| {
        args.message = text(&args.error).into();
        Ok(())
    };
    // SAFETY: the caller keeps a slot's terms.
    unsafe { free(serve(args, read)) };
}

pub(super) fn get_code(args: &mut args::Error_GetCode) -> Result<()> {
    args.code = code_of(args.error);
    Ok(())
}

/// No error of ours has a payload.
pub(super) fn for_each_payload(_: &mut args::Error_ForEachPayload) -> Result<()> {
    Ok(())
}

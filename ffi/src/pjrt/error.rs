//! Errors, which a caller reads through the table or through their own functions.

use std::ffi::c_void;

use super::call::{Call, serve};
use super::sys::{Error_FunctionTable, PayloadVisitor, args};
use crate::xla_abi::{Code, Declared, Given, Ref, Result, Status};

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

    /// # Safety
    /// `error` is null or one of ours, and is never used again.
    pub(super) unsafe fn into_outcome(error: Ref<Self>) -> Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe { Given::new(&error) }.optional().map(|error| error.status.clone());
        // SAFETY: likewise.
        unsafe { free(error) };
        status.map_or(Ok(()), Err)
    }
}

unsafe extern "C" fn free(error: Ref<Error>) {
    // SAFETY: the caller gives the error up.
    unsafe { error.destroy() };
}

fn text(error: Given<'_, Ref<Error>>) -> &str {
    error.optional().map_or("", |error| &error.into_ref().status.message)
}

fn code(error: Given<Ref<Error>>) -> Code {
    error.optional().map_or(Code::OK, |error| error.status.code)
}

unsafe extern "C" fn message_of(error: Ref<Error>, start: *mut *const u8, len: *mut usize) {
    if !start.is_null() && !len.is_null() {
        // SAFETY: the caller gave us a live error, and the two places to fill.
        unsafe {
            let message = text(Given::new(&error));
            start.write(message.as_ptr());
            len.write(message.len());
        }
    }
}

unsafe extern "C" fn code_of(error: Ref<Error>) -> Code {
    // SAFETY: the caller's error is live.
    code(unsafe { Given::new(&error) })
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
    let read = |args: &mut Call<args::Error_Message>| {
        args.out.message = text(args.error()).into();
        Ok(())
    };
    // SAFETY: the caller keeps a slot's terms.
    unsafe { free(serve(args, read)) };
}

pub(super) fn get_code(args: &mut Call<args::Error_GetCode>) -> Result<()> {
    args.out.code = code(args.error());
    Ok(())
}

/// No error of ours has a payload.
pub(super) fn for_each_payload(_: &mut Call<args::Error_ForEachPayload>) -> Result<()> {
    Ok(())
}

//! The XLA FFI handlers, with call frames that JAX would not make. `tests/python` has the rest.

use std::ffi::{CStr, c_void};

use bufferry_ffi::xla_ffi::{infeed, outfeed, sys};

use crate::harness::{Code, Failure, List, Ref, assert_refused};

unsafe extern "C" fn create_error(args: *mut sys::Error_Create_Args) -> sys::Error {
    // SAFETY: the handler's arguments are live, and have a C string.
    let (code, message) = unsafe { ((*args).errc, CStr::from_ptr((*args).message)) };
    Box::into_raw(Box::<Failure>::new((code, message.to_str().unwrap().into()))).cast()
}

fn api(minor_version: i32) -> sys::Api {
    let api_version = sys::Api_Version { minor_version, ..Default::default() };
    sys::Api { api_version, create_error: Some(create_error), ..Default::default() }
}

#[test]
fn a_handler_claims_no_version_newer_than_its_callers() {
    for (theirs, claimed) in [(None, 1), (Some(1), 1), (Some(2), 2), (Some(3), 3), (Some(9), 3)] {
        for handler in [infeed, outfeed] {
            let (api, mut metadata) = (theirs.map(api), sys::Metadata::default());
            let kind = sys::Extension_Type::Metadata;
            let extension_base = sys::InternalExtension { kind, ..Default::default() };
            let question = sys::Metadata_Extension { extension_base, metadata: &mut metadata };
            let frame = sys::CallFrame {
                extension_start: Ref::to((&raw const question).cast()),
                api: api.as_ref().map_or(Ref::NULL, |api| Ref::to(api)),
                ..Default::default()
            };
            // SAFETY: all that it points to is live.
            assert!(unsafe { handler(Ref::to(&frame)) }.is_null());
            let sys::Api_Version { major_version, minor_version, .. } = metadata.api_version;
            assert_eq!((major_version, minor_version), (0, claimed));
        }
    }
}

#[test]
fn a_feeds_name_must_be_utf8() {
    let (api, token) = (api(3), sys::Buffer { dtype: sys::DataType::TOKEN, ..Default::default() });
    let (name, value) =
        (sys::ByteSpan { ptr: "feed".into() }, sys::ByteSpan { ptr: List::of(b"\xFF") });
    let (token, name, value) =
        (Ref::to(&token), Ref::to(&name), Ref::to((&raw const value).cast::<c_void>()));
    let mut frame = sys::CallFrame {
        api: Ref::to(&api),
        stage: sys::ExecutionStage::EXECUTE,
        ..Default::default()
    };
    let sys::CallFrame { args, rets, attrs, .. } = &mut frame;
    (args.size, args.types, args.args) = (1, Ref::to(&sys::ArgType::BUFFER), Ref::to(&token));
    (rets.size, rets.types, rets.rets) = (1, Ref::to(&sys::RetType::BUFFER), Ref::to(&token));
    (attrs.size, attrs.types) = (1, Ref::to(&sys::AttrType::STRING));
    (attrs.names, attrs.attrs) = (Ref::to(&name), Ref::to(&value));
    // SAFETY: all that it points to is live.
    let error = unsafe { infeed(Ref::to(&frame)) };
    assert!(!error.is_null());
    // SAFETY: it came from `create_error`.
    let failure = *unsafe { Box::<Failure>::from_raw(error.cast()) };
    assert_refused(
        Err::<(), _>(failure),
        Code::INVALID_ARGUMENT,
        "the attribute feed is not UTF-8",
    );
}

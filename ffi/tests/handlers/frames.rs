//! Call frames that JAX would not make, and XLAs that lack something.

use std::ffi::c_void;
use std::mem::offset_of;

use bufferry::{Address, Device, Platform, RawStream, TransferManager};
use bufferry_ffi::xla_abi::{List, Ref};
use bufferry_ffi::xla_ffi::{self, sys};

use crate::attach;
use crate::xla::{Buffer, Code, Execution, Handler, assert_refused, outcome};

const HANDLERS: [Handler; 8] = [
    xla_ffi::infeed,
    xla_ffi::outfeed,
    xla_ffi::offload,
    xla_ffi::reload,
    xla_ffi::infeed_cuda,
    xla_ffi::outfeed_cuda,
    xla_ffi::offload_cuda,
    xla_ffi::reload_cuda,
];

fn on_cpu() -> Execution {
    Execution::new("nobody", None, 0)
}

#[test]
fn a_handler_claims_no_version_newer_than_its_callers_and_no_place_in_a_graph() {
    for (theirs, claimed) in [(None, 1), (Some(1), 1), (Some(2), 2), (Some(3), 3), (Some(9), 3)] {
        for handler in HANDLERS {
            let api = theirs.map(|minor_version| {
                let api_version = sys::Api_Version { minor_version, ..Default::default() };
                sys::Api { api_version, ..on_cpu().api }
            });
            let mut metadata = sys::Metadata { traits: u32::MAX, ..Default::default() };
            let kind = sys::Extension_Type::Metadata;
            let extension_base = sys::InternalExtension { kind, ..Default::default() };
            let question = sys::Metadata_Extension { extension_base, metadata: &mut metadata };
            let frame = sys::CallFrame {
                extension_start: Ref::to((&raw const question).cast()),
                api: api.as_ref().map_or(Ref::NULL, |api| Ref::to(api)),
                ..Default::default()
            };
            assert!(unsafe { handler(Ref::to(&frame)) }.is_null());
            let sys::Api_Version { major_version, minor_version, .. } = metadata.api_version;
            assert_eq!((major_version, minor_version, metadata.traits), (0, claimed, 0));
        }
    }
}

#[test]
fn a_feeds_name_must_be_utf8() {
    let api = on_cpu().api;
    let token = sys::Buffer { dtype: sys::DataType::TOKEN, ..Default::default() };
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
    let refused = outcome(unsafe { xla_ffi::infeed(Ref::to(&frame)) });
    assert_refused(refused, Code::INVALID_ARGUMENT, "the attribute feed is not UTF-8");
}

#[test]
fn arrays_and_attributes_that_a_handler_has_no_use_for_are_refused() {
    let (xla, array) = (on_cpu(), [&Buffer::new("u8[0]", Address(0))]);
    for (handler, takes_results) in HANDLERS.into_iter().zip([true, false, false, true].repeat(2)) {
        let (refused, words) = match takes_results {
            true => (xla.call(handler, &array, &[]), "no operand but its token"),
            false => (xla.call(handler, &[], &array), "no result but its token"),
        };
        assert_refused(refused, Code::INVALID_ARGUMENT, words);
    }
    assert_refused(xla.key("a").infeed(&[]), Code::INVALID_ARGUMENT, "attribute \"key\"");
    assert_refused(xla.key("a").reload(&[]), Code::NOT_FOUND, "attached as \"nobody\"");
}

#[test]
fn arrays_that_cannot_be_copied_are_refused() {
    for (shape, address, code, words) in [
        ("u8[1]", 0, Code::INVALID_ARGUMENT, "is null"),
        ("u8[2]", u64::MAX, Code::INVALID_ARGUMENT, "past the last address"),
        ("s4[2]", 256, Code::UNIMPLEMENTED, "s4"),
    ] {
        assert_refused(on_cpu().offload(&[&Buffer::new(shape, Address(address))]), code, words);
    }
}

#[test]
fn a_cuda_handler_on_the_cpu_passes_on_xlas_reason() {
    let refused = on_cpu().call(xla_ffi::infeed_cuda, &[], &[]);
    assert_refused(refused, Code::FAILED_PRECONDITION, "no stream: there is no GPU context");
}

#[test]
fn an_xla_that_cannot_name_the_device_is_served_on_the_cpu_alone() {
    attach("old", TransferManager::new(Device::open(Platform::Host, 0).unwrap()));
    let mut old = Execution::new("old", None, 1);
    old.api.struct_size = offset_of!(sys::Api, get_device_ordinal);
    old.offload(&[]).unwrap();
    Execution::new("old", None, 0).reload(&[]).unwrap();
    old.stream = Some(RawStream(0));
    assert_refused(old.offload(&[]), Code::UNIMPLEMENTED, "XLA_FFI_DeviceOrdinal_Get");
}

//! The table itself: versions, sizes, errors, and the slots that do nothing.

use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr;

use bufferry::PrimitiveType;
use bufferry_ffi::xla_abi::Declared;

use crate::harness::*;

/// Every slot that returns an error, by its name in C.
fn slots() -> Vec<(&'static str, pjrt::Slot<c_void>)> {
    let api = GetPjrtApi();
    let tables = [
        (ptr::from_ref(api).cast::<u8>(), pjrt::Api::STRUCT),
        (api.extension_start.as_ptr().cast(), pjrt::LayoutsExtension::STRUCT),
    ];
    let mut slots = Vec::new();
    for (table, declared) in tables {
        for field in declared.fields.iter().filter(|field| field.names[0].starts_with("PJRT_")) {
            // SAFETY: the table has a function there.
            let slot =
                unsafe { table.add(field.offset).cast::<Option<pjrt::Slot<c_void>>>().read() };
            slots.push((field.names[0], slot.expect("no slot is null")));
        }
    }
    slots.retain(|(name, _)| !["PJRT_Error_Destroy", "PJRT_Error_Message"].contains(name));
    slots
}

#[test]
fn every_slot_survives_arguments_that_are_null_empty_or_all_zeros() {
    let is_served =
        |name: &str| args::STRUCTS.iter().any(|declared| declared.name == format!("{name}_Args"));
    assert_eq!(slots().len(), 138 - 2 + 7);
    for (name, slot) in slots() {
        // SAFETY: the arguments are null, or as long as they say, with null pointers only.
        let call = |args: *mut [usize; 64]| outcome(unsafe { slot(args.cast()) });
        if is_served(name) {
            assert_refused(call(ptr::null_mut()), Code::INVALID_ARGUMENT, name);
            assert_refused(call(&mut [0; 64]), Code::INVALID_ARGUMENT, "has 0 bytes");
        }
        let mut zeros = [0; 64];
        zeros[0] = size_of_val(&zeros);
        match call(&mut zeros) {
            Ok(()) => assert!(is_served(name) || name.ends_with("_Destroy"), "{name}"),
            Err(failure) if is_served(name) => {
                assert!(name != "PJRT_Client_Destroy", "{name}: {failure:?}");
                assert_ne!(failure.0, Code::INTERNAL, "{name}: {failure:?}");
            }
            refusal => assert_refused(refusal, Code::UNIMPLEMENTED, name),
        }
    }
    // SAFETY: null is allowed.
    unsafe {
        (GetPjrtApi().Error_Destroy)(ptr::null_mut());
        (GetPjrtApi().Error_Destroy)(&mut Args::new());
        (GetPjrtApi().Error_Message)(ptr::null_mut());
    }
}

#[test]
fn compiling_and_executing_say_why_they_cannot() {
    let api = GetPjrtApi();
    for slot in [api.Client_Compile, api.Compile, api.LoadedExecutable_Execute] {
        // SAFETY: null is allowed.
        assert_refused(
            outcome(unsafe { slot(ptr::null_mut()) }),
            Code::UNIMPLEMENTED,
            "has no compiler",
        );
    }
}

#[test]
fn an_error_answers_through_its_own_functions() {
    // SAFETY: an error starts with its table, and is ours to destroy.
    unsafe {
        let error = (GetPjrtApi().Compile)(ptr::null_mut());
        let functions = &**error.as_ptr().cast::<*const sys::Error_FunctionTable>();
        let mut message = List::of(&[]);
        functions.message.unwrap()(error, &mut message.start, &mut message.len);
        assert!(text(message).starts_with("PJRT_Compile: "));
        assert_eq!(functions.get_code.unwrap()(error), Code::UNIMPLEMENTED);
        functions.for_each_payload.unwrap()(error, None, ptr::null_mut());
        functions.destroy.unwrap()(error);
    }
}

#[test]
fn statistics_fill_older_and_newer_structs_and_nothing_past_them() {
    type Stats = args::Device_MemoryStats;
    const GARBAGE: u8 = 0xA5;
    let client = Client::on("host");
    let _buffer = client.put(&[0; 1024]);
    for size in [32, 185, Stats::SIZE, Stats::SIZE + 64] {
        let mut words = [usize::from_ne_bytes([GARBAGE; 8]); 40];
        words[..3].copy_from_slice(&[size, 0, client.devices()[0].as_ptr().expose_provenance()]);
        // SAFETY: there are more bytes than `size`.
        outcome(unsafe { (GetPjrtApi().Device_MemoryStats)(words.as_mut_ptr().cast()) }).unwrap();

        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        assert_eq!(words[3], 1024);
        assert!(bytes[size.min(Stats::SIZE)..].iter().all(|&byte| byte == GARBAGE), "{size}");
        let flags =
            Stats::STRUCT.fields.iter().filter(|field| field.size == 1 && field.offset < size);
        flags.for_each(|flag| assert!(bytes[flag.offset] <= 1, "{flag:?}"));
    }
}

#[test]
fn a_size_that_left_out_the_last_field_still_gets_it_set() {
    let (client, unset) = (Client::on("host"), usize::MAX);
    let attributes = List { start: ptr::null(), len: unset };
    assert_eq!(call!(Plugin_Attributes { struct_size: 24, attributes }).attributes.len, 0);
    let (device, memories) = (client.devices()[0], List { start: ptr::null(), len: unset });
    let listed = call!(Device_AddressableMemories { struct_size: 32, device, memories });
    assert_eq!(listed.memories.len, KINDS.len());
}

#[test]
fn the_slots_whose_errors_make_xla_abort_succeed() {
    let (client, api) = (Client::on("host"), GetPjrtApi());
    let mut update = [40, 0, client.0.as_ptr().expose_provenance(), 0, 0];
    let mut track = [48, 0, client.devices()[0].as_ptr().expose_provenance(), 0, 0, usize::MAX];
    // SAFETY: each is as long as it says, and has a live handle and an empty list.
    unsafe {
        outcome((api.Client_UpdateGlobalProcessInfo)(update.as_mut_ptr().cast())).unwrap();
        outcome((api.Device_CreateAsyncTrackingEvent)(track.as_mut_ptr().cast())).unwrap();
    }
    assert_eq!(track[5], 0, "there is no event");
}

#[test]
fn an_older_caller_has_no_field_read_that_it_lacks() {
    let (client, mut bytes) = (Client::on("host"), [1u8, 2, 3]);
    let made = call!(Client_CreateViewOfDeviceBuffer {
        struct_size: offset_of!(args::Client_CreateViewOfDeviceBuffer, memory),
        device_buffer_ptr: Ref::to(bytes.as_mut_ptr().cast()),
        dims: List::of(&[3]),
        element_type: PrimitiveType::U8.into(),
        device: client.devices()[1],
        memory: client.memory(0, "pinned_host")
    });
    let view = Buffer(made.buffer);
    assert_eq!(call!(Buffer_Memory { buffer: view.0 }).memory, client.memory(1, "device"));

    let short =
        try_call!(Buffer_Memory { struct_size: args::Buffer_Memory::SIZE - 1, buffer: view.0 });
    assert_refused(
        short,
        Code::INVALID_ARGUMENT,
        "has 31 bytes, but every version has at least 32",
    );
}

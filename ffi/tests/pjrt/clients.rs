//! Clients, their options, and what they say of their devices and memories.

use std::collections::HashSet;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::harness::*;

fn backend(client: &Client) -> String {
    let attribute =
        values(call!(Device_GetAttributes { device: client.devices()[0] }).attributes)[0];
    assert_eq!(text(attribute.name), "backend");
    // SAFETY: it is a string.
    text(List { start: unsafe { attribute.value.string }, len: attribute.value_size })
}

#[test]
fn devices_and_memories_know_each_other() {
    on_both(|client| {
        assert_eq!(text(call!(Client_PlatformName { client: client.0 }).platform_name), "bufferry");
        let version = text(call!(Client_PlatformVersion { client: client.0 }).platform_version);
        assert!(version.ends_with(&backend(&client)), "{version}");
        let (mut ids, mut kinds) = (HashSet::new(), HashSet::new());
        for (position, device) in client.devices().into_iter().enumerate() {
            let device_description = call!(Device_GetDescription { device }).device_description;
            let id = call!(DeviceDescription_Id { device_description }).id;
            assert_eq!(call!(Client_LookupDevice { client: client.0, id }).device, device);
            assert_eq!(
                call!(Device_DefaultMemory { device }).memory,
                client.memory(position, "device")
            );
            for kind in KINDS {
                let memory = client.memory(position, kind);
                assert_eq!(values(call!(Memory_AddressableByDevices { memory }).devices), [device]);
                ids.insert(call!(Memory_Id { memory }).id);
                kinds.insert(call!(Memory_Kind_Id { memory }).kind_id);
            }
        }
        assert_eq!((ids.len(), kinds.len()), (6, 3));
        assert_eq!(
            call!(Client_AddressableMemories { client: client.0 }).addressable_memories.len,
            6
        );
        for id in [-1, 2] {
            assert_refused(
                try_call!(Client_LookupDevice { client: client.0, id }),
                Code::NOT_FOUND,
                "has 2",
            );
        }
    });
}

#[test]
fn bad_options_are_refused_by_name() {
    let host = NamedValue::string("backend", "host");
    let bad_text = sys::Value { string: b"\xFF".as_ptr() };
    for (option, words) in [
        (NamedValue::string("backend", "tpu"), "must be `host` or `cuda`"),
        (NamedValue::int64("backend", 1), "backend must be a string"),
        (NamedValue::string("device_count", "2"), "device_count must be an integer"),
        (NamedValue::int64("device_count", 0), "from 1 to 1024"),
        (NamedValue::int64("device_count", 1 << 40), "from 1 to 1024"),
        (NamedValue::int64("memory_limit", -1), "memory_limit is negative"),
        (NamedValue::int64("device_cuont", 2), "\"device_cuont\" is not a client option"),
        (NamedValue::int64("num_nodes", 0), "num_nodes is \"0\", but must be"),
        (NamedValue::int64("num_nodes", 1 << 31), "from 1 to 2097151"),
        (NamedValue::int64("node_id", 1), "node_id is 1, but num_nodes is 1"),
        (NamedValue { name: List::of(b"b\xFF"), ..host }, "an option's name is not UTF-8"),
        (NamedValue { value: bad_text, value_size: 1, ..host }, "backend is not UTF-8"),
    ] {
        assert_refused(Client::with(&[option]), Code::INVALID_ARGUMENT, words);
    }
}

#[test]
fn the_environment_chooses_unless_an_option_does() {
    let set = |command: &mut std::process::Command| {
        command.env("BUFFERRY_BACKEND", "host").env("BUFFERRY_HOST_DEVICES", "5");
    };
    stand_in::rerun(set, || {
        let client = Client::with(&[]).unwrap();
        assert_eq!((backend(&client).as_str(), client.devices().len()), ("host", 5));
        assert_eq!(Client::on("host").devices().len(), 2);
    });
}

#[test]
fn a_device_count_that_is_no_number_is_refused() {
    let set =
        |command: &mut std::process::Command| _ = command.env("BUFFERRY_HOST_DEVICES", "four");
    stand_in::rerun(set, || {
        let refusal = Client::with(&[NamedValue::string("backend", "host")]);
        assert_refused(refusal, Code::INVALID_ARGUMENT, "BUFFERRY_HOST_DEVICES is \"four\"");
    });
}

#[test]
fn cuda_offers_the_devices_that_it_has() {
    on_cuda(|_| {
        let client = Client::with(&[]).unwrap();
        assert_eq!((backend(&client).as_str(), client.devices().len()), ("cuda", 2));
        let three = Client::with(&[NamedValue::int64("device_count", 3)]);
        assert_refused(three, Code::UNAVAILABLE, "device_count is 3, but only 2");
    });
}

#[test]
fn a_gpu_that_cannot_be_opened_hides_no_other() {
    const DEVICE_UNAVAILABLE: u32 = 46;
    stand_in::StandIn::new().rerun(|| {
        let open = |options: &[NamedValue]| {
            stand_in::fail("cuDevicePrimaryCtxRetain", 1, DEVICE_UNAVAILABLE);
            Client::with(options)
        };
        let both = open(&[NamedValue::int64("device_count", 2)]);
        assert_refused(both, Code::UNAVAILABLE, "device_count is 2, but only 1");

        for options in [&[][..], &[NamedValue::int64("device_count", 1)]] {
            let client = open(options).unwrap();
            let [device] = client.devices()[..] else { panic!("there should be one device") };
            let local_hardware_id = call!(Device_LocalHardwareId { device }).local_hardware_id;
            assert_eq!((backend(&client).as_str(), local_hardware_id), ("cuda", 1));
            let look_up = |local_hardware_id| {
                try_call!(Client_LookupAddressableDevice { client: client.0, local_hardware_id })
            };
            assert_eq!(look_up(1).unwrap().addressable_device, device);
            assert_refused(look_up(0), Code::NOT_FOUND, "no device 0");
            assert_eq!(client.put(&[1, 2]).read().unwrap(), [1, 2]);
        }
    });
}

#[test]
fn a_driver_that_fails_is_not_replaced_by_the_host() {
    const UNKNOWN: u32 = 999;
    stand_in::StandIn::new().rerun(|| {
        stand_in::fail("cuInit", 1, UNKNOWN);
        assert_refused(Client::with(&[]), Code::UNAVAILABLE, "999");
    });
}

#[test]
fn a_full_device_refuses_and_then_takes_a_smaller_array() {
    let options = [NamedValue::string("backend", "host"), NamedValue::int64("memory_limit", 4096)];
    let (client, data) = (Client::with(&options).unwrap(), pattern(8192));
    let refusal = upload(client.upload_of(&data, &[8192]));
    assert_refused(refusal, Code::RESOURCE_EXHAUSTED, "asked for 8192 bytes");
    assert_eq!(client.put(&data[..100]).read().unwrap(), data[..100]);
    let stats = call!(Device_MemoryStats { device: client.devices()[0] });
    assert_eq!((stats.bytes_limit, stats.bytes_limit_is_set, stats.num_allocs), (4096, true, 1));
}

#[test]
fn a_memory_keeps_user_data_until_it_is_replaced_or_goes() {
    static DESTROYED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn destroy(data: *mut c_void) {
        DESTROYED.fetch_add(data.addr(), Ordering::SeqCst);
    }
    let client = Client::on("host");
    let (memory, number) = (client.memory(0, "device"), ptr::without_provenance_mut::<c_void>);
    // SAFETY: a memory starts with its table, and the data is never followed.
    unsafe {
        let functions = &**memory.as_ptr().cast::<*const sys::Memory_FunctionTable>();
        let (get, set) = (functions.get_user_data.unwrap(), functions.set_user_data.unwrap());
        set(memory, number(8), number(1), Some(destroy));
        set(memory, number(8), number(10), Some(destroy));
        assert_eq!((get(memory, number(8)), get(memory, number(9))), (number(10), ptr::null_mut()));
    }
    assert_eq!(DESTROYED.load(Ordering::SeqCst), 1);
    drop(client);
    assert_eq!(DESTROYED.load(Ordering::SeqCst), 11);
}

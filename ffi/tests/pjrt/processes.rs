//! The clients of a distributed program, here in one process and with a key-value store of our own.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::harness::*;

#[derive(Default)]
struct Store {
    values: Mutex<HashMap<String, String>>,
    added: Condvar,
    patience: Duration,
}

/// # Safety
/// It is the plugin's function.
unsafe fn error(make: *const sys::CallbackError, code: Code, why: &str) -> Ref<pjrt::Error> {
    // SAFETY: the caller's promise.
    unsafe { (*make).unwrap()(code, why.as_ptr(), why.len()) }
}

unsafe extern "C" fn put(args: *mut sys::KeyValuePutCallback_Args) -> Ref<pjrt::Error> {
    // SAFETY: the plugin passes our store back.
    let (args, store) = unsafe { (&*args, &*(*args).user_arg.cast::<Store>()) };
    let mut values = store.values.lock().unwrap();
    if values.contains_key(&text(args.key)) {
        // SAFETY: it came with the arguments.
        return unsafe { error(args.callback_error, Code::ALREADY_EXISTS, "the key is taken") };
    }
    values.insert(text(args.key), text(args.value));
    store.added.notify_all();
    Ref::NULL
}

unsafe extern "C" fn get(args: *mut sys::KeyValueGetCallback_Args) -> Ref<pjrt::Error> {
    unsafe extern "C" fn delete(value: *mut u8) {
        // SAFETY: it is the string from below.
        drop(unsafe { CString::from_raw(value.cast()) });
    }
    // SAFETY: the plugin passes our store back.
    let (store, args) = unsafe { (&*(*args).user_arg.cast::<Store>(), &mut *args) };
    let (key, values) = (text(args.key), store.values.lock().unwrap());
    let waited =
        store.added.wait_timeout_while(values, store.patience, |values| !values.contains_key(&key));
    let Some(value) = waited.unwrap().0.get(&key).cloned() else {
        // SAFETY: it came with the arguments.
        return unsafe { error(args.callback_error, Code::DEADLINE_EXCEEDED, "nobody came") };
    };
    let len = value.len();
    args.value = List { start: CString::new(value).unwrap().into_raw().cast(), len };
    args.value_deleter_callback = Some(delete);
    Ref::NULL
}

/// Process `index` of two, which has one device more than its index.
fn options(index: i64) -> [NamedValue; 7] {
    [
        NamedValue::string("backend", "host"),
        NamedValue::int64("device_count", index + 1),
        NamedValue::string("ml_framework_name", "JAX"),
        NamedValue::string("ml_framework_version", "0.10.2"),
        NamedValue::int64("node_id", index),
        NamedValue::int64("num_nodes", 2),
        NamedValue::int64("partition_index", 7 + index),
    ]
}

impl Store {
    fn join(&self, options: &[NamedValue]) -> Result<Client> {
        let store = std::ptr::from_ref(self).cast::<c_void>().cast_mut();
        try_call!(Client_Create {
            create_options: List::of(options),
            kv_get_callback: Some(get),
            kv_get_user_arg: store,
            kv_put_callback: Some(put),
            kv_put_user_arg: store
        })
        .map(|made| Client(made.client))
    }
}

/// Each device's id, process, partition and hardware id.
fn listing(client: &Client) -> Vec<(i32, i32, i64, i32)> {
    let describe = |device| {
        let device_description = call!(Device_GetDescription { device }).device_description;
        let id = call!(DeviceDescription_Id { device_description }).id;
        assert_eq!(call!(Client_LookupDevice { client: client.0, id }).device, device);
        let process = call!(DeviceDescription_ProcessIndex { device_description }).process_index;
        let attributes = values(call!(Device_GetAttributes { device }).attributes);
        let partition = attributes.iter().find(|each| text(each.name) == "partition_index");
        // SAFETY: it is an integer.
        let partition = unsafe { partition.unwrap().value.int64 };
        let hardware = call!(Device_LocalHardwareId { device }).local_hardware_id;
        assert_eq!(call!(Device_IsAddressable { device }).is_addressable, hardware >= 0);
        (id, process, partition, hardware)
    };
    client.devices().into_iter().map(describe).collect()
}

#[test]
fn each_process_lists_all_devices_and_uses_its_own() {
    let store = Store { patience: PATIENCE, ..Store::default() };
    let [first, second] = std::thread::scope(|scope| {
        let store = &store;
        [0, 1]
            .map(|index| scope.spawn(move || store.join(&options(index))))
            .map(|joining| joining.join().unwrap().unwrap())
    });
    assert_eq!(listing(&first), [(0, 0, 7, 0), (1024, 1, 8, -1), (1025, 1, 8, -1)]);
    assert_eq!(listing(&second), [(0, 0, 7, -1), (1024, 1, 8, 0), (1025, 1, 8, 1)]);
    assert_eq!(call!(Client_ProcessIndex { client: second.0 }).process_index, 1);
    let (own, all) = (call!(Client_AddressableDevices { client: second.0 }), second.devices());
    assert_eq!(values(own.addressable_devices), all[1..]);

    let to = |device| {
        upload(args::Client_BufferFromHostBuffer { device, ..second.upload_of(&[5], &[1]) })
    };
    assert_eq!(to(all[2]).unwrap().0.read().unwrap(), [5]);
    assert_refused(to(all[0]), Code::INVALID_ARGUMENT, "only by its client in process 0");

    assert_eq!(listing(&store.join(&options(0)).unwrap()), listing(&first));
    let changed = [&options(0)[..], &[NamedValue::int64("device_count", 3)]].concat();
    assert_refused(store.join(&changed), Code::ALREADY_EXISTS, "the devices of process 0");
}

#[test]
fn a_process_that_is_absent_or_garbled_is_named() {
    let store = Store::default();
    assert_refused(store.join(&options(0)), Code::DEADLINE_EXCEEDED, "of process 1: nobody came");
    store.values.lock().unwrap().insert("bufferry/devices/1".into(), "1024,,host,cpu".into());
    assert_refused(
        store.join(&options(0)),
        Code::INVALID_ARGUMENT,
        "process 1 describes a device as",
    );
}

#[test]
fn without_a_store_a_process_knows_only_its_own_devices() {
    assert_eq!(listing(&Client::with(&options(1)).unwrap()), [(1024, 1, 8, 0), (1025, 1, 8, 1)]);
}

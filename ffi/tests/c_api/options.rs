//! Each of Rust's options has a field in C.

use std::path::Path;
use std::{fs, ptr};

use bufferry::{Priority, Route};
use bufferry_ffi::c::*;

use crate::header::HEADER;
use crate::{host, made, sized};

/// The setters whose fields have other names.
const RENAMED: [(&str, &str); 3] = [
    ("allocation_patience", "allocation_patience_ns"),
    ("kernels", "no_kernels"),
    ("stream_policy", "to_device_stream"),
];

fn fields(name: &str) -> Vec<&'static str> {
    let (before, _) = HEADER.split_once(&format!("\n}} {name};")).unwrap();
    let lines = before.rsplit_once("typedef struct {").unwrap().1.lines();
    let fields = lines.filter(|line| !line.trim_start().starts_with("//"));
    fields.filter_map(|line| line.strip_suffix(';')?.rsplit([' ', '*']).next()).collect()
}

#[test]
fn every_setter_of_the_options_has_a_field() {
    for (file, name) in [
        ("../backend/src/options.rs", "BufferryDeviceOptions"),
        ("../transfer/src/options.rs", "BufferryManagerOptions"),
    ] {
        let source = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap();
        let setters = source.split("pub fn ").skip(1).map(|rest| rest.split_once('(').unwrap().0);
        let (setters, fields) = (Vec::from_iter(setters), fields(name));
        assert!(!setters.is_empty(), "{file} has no setters");
        for setter in setters {
            let field =
                RENAMED.iter().find(|names| names.0 == setter).map_or(setter, |names| names.1);
            assert!(fields.contains(&field), "{name} has no field for `{setter}`");
        }
    }
}

#[test]
fn every_route_has_a_constant() {
    // `BUFFERRY_ROUTE_ALL` is the other one.
    assert_eq!(HEADER.matches("#define BUFFERRY_ROUTE_").count(), Route::ALL.len() + 1);
}

#[test]
fn a_borrowed_stream_has_the_priority_that_was_asked_for() {
    let device = host().0.device().clone().into();
    let stream = made(|out| bufferry_stream_borrow(Some(&device), BUFFERRY_PRIORITY_LOWEST, out));
    let stream = stream.unwrap();
    assert_eq!(stream.0.priority(), Priority::Lowest);
    bufferry_stream_free(Some(Box::new(stream)));
}

#[test]
fn smaller_lanes_wake_more_threads() {
    let lanes_woken = |lane_bytes| {
        let device = crate::discrete(Default::default()).1.0.device().clone().into();
        let options = BufferryManagerOptions { lane_bytes, threads: 2, ..sized() };
        let manager = made(|out| unsafe {
            bufferry_manager_new(Some(&device), ptr::from_ref(&options), out)
        });
        let (manager, mut stats) = (manager.unwrap(), sized::<BufferryStats>());
        crate::faults::upload(&manager, &mut vec![1; 1 << 19]).unwrap();
        crate::outcome(unsafe { bufferry_manager_stats(Some(&manager), &mut stats) }).unwrap();
        stats.lanes_woken
    };
    assert_eq!((lanes_woken(0), lanes_woken(64 << 10)), (0, 1));
}

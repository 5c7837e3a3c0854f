//! What the committed header promises, as far as that needs no cbindgen.

use std::collections::BTreeSet;
use std::ffi::CStr;

use bufferry::PrimitiveType;
use bufferry_ffi::c::bufferry_symbols;

pub const HEADER: &str = include_str!("../../include/bufferry.h");

/// Each function's name, and the paragraph that declares it.
fn functions() -> impl Iterator<Item = (&'static str, &'static str)> {
    HEADER.split("\n\n").filter_map(|paragraph| {
        let declaration = paragraph.lines().find(|line| !line.starts_with("//"))?;
        Some((&declaration[declaration.find("bufferry_")?..declaration.find('(')?], paragraph))
    })
}

#[test]
fn the_symbol_table_has_exactly_the_headers_functions() {
    let mut count = 0;
    let start = bufferry_symbols(Some(&mut count));
    let table = unsafe { std::slice::from_raw_parts(start, count) };
    let listed =
        table.iter().map(|symbol| unsafe { CStr::from_ptr(symbol.name) }.to_str().unwrap());
    assert_eq!(listed.collect::<BTreeSet<_>>(), functions().map(|(name, _)| name).collect());
    assert_eq!(count, functions().count());
}

#[test]
fn every_function_states_ownership_and_thread_safety() {
    assert!(functions().count() > 0);
    for (name, paragraph) in functions() {
        assert!(
            paragraph.contains("// Ownership: ") && paragraph.contains("// Threads: "),
            "{name}"
        );
        let parameters = paragraph.rsplit('(').next().unwrap().split(',').map(str::trim);
        let mut changed = parameters.filter(|parameter| !parameter.contains("**"));
        let is_exclusive = changed.any(|parameter| {
            [
                "BufferryBuffer ",
                "BufferryLaunch ",
                "BufferryExport ",
                "BufferryProducer ",
                "BufferryDownload ",
                "BufferryBoundUpload ",
                "BufferryBoundDownload ",
            ]
            .iter()
            .any(|kind| parameter.starts_with(kind))
        });
        assert!(!is_exclusive || paragraph.contains("exclusive use"), "{name} changes a handle");
    }
}

#[test]
fn every_element_type_has_its_constant() {
    for element in PrimitiveType::ALL {
        let line = format!(
            "#define BUFFERRY_{} {}\n",
            element.name().to_uppercase(),
            element.xla_number()
        );
        assert!(HEADER.contains(&line), "{line}");
    }
}

//! The reader of `ShapeProto`.

#![no_main]

use bufferry_shape::Shape;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Shape::from_proto(bytes) {
        Ok(shape) => bufferry_fuzz::check_shape(&shape),
        Err(error) => assert!(error.to_string().contains("ShapeProto")),
    }
});

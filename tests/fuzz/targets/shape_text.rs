//! The parser of shape text.

#![no_main]

use bufferry_shape::{Layout, Shape};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse::<Shape>() {
        Ok(shape) => bufferry_fuzz::check_shape(&shape),
        Err(error) => {
            assert!(text.is_char_boundary(error.offset));
            assert!(error.to_string().starts_with("line "));
        }
    }
    if let Ok(layout) = text.parse::<Layout>() {
        assert_eq!(layout.to_string().parse(), Ok(layout));
    }
});

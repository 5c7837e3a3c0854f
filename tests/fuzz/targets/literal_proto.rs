//! The reader of `LiteralProto`.

#![no_main]

use bufferry_literal::OwnedLiteral;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match OwnedLiteral::from_proto(bytes) {
        Ok(literal) => bufferry_fuzz::check_literal(&literal.as_literal()),
        Err(error) => drop(error.to_string()),
    }
});

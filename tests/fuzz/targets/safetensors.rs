//! The reader of a safetensors header.

#![no_main]

use bufferry_literal::Safetensors;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // A wrong length would stop most mutations at the door, so let the header end at the first zero.
    let length = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()) as u64;
    check(&[&length.to_le_bytes(), bytes].concat());
});

fn check(file: &[u8]) {
    match Safetensors::parse(file) {
        Ok(tensors) => {
            let leaves = tensors.literal().leaves();
            let data = Vec::from_iter(leaves.iter().map(|leaf| leaf.bytes())).concat();
            assert!(file.ends_with(&data) && leaves.len() == tensors.names().len());
            assert!(tensors.names().iter().all(|name| tensors.tensor(name).is_some()));
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
}

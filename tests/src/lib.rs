//! Checks that run as tests and as programs.

pub mod process;
pub mod soak;

/// The manual's examples, which `cargo test` compiles and runs.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;

    #[doc = include_str!("../../docs/runtime.md")]
    struct Runtime;
}

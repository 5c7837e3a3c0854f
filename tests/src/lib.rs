//! Checks that run as tests and as programs.

#[cfg(doctest)]
mod borrow_rules;
pub mod heap;
pub mod process;
pub mod soak;

/// The manual's examples, which `cargo test` compiles and runs.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;

    #[doc = include_str!("../../docs/checkpoints.md")]
    struct Checkpoints;

    #[doc = include_str!("../../docs/regions.md")]
    struct Regions;

    #[doc = include_str!("../../docs/remote.md")]
    struct Remote;

    #[doc = include_str!("../../docs/runtime.md")]
    struct Runtime;
}

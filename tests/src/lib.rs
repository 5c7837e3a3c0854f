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

    #[doc = include_str!("../../docs/relayout.md")]
    struct Relayout;

    #[doc = include_str!("../../docs/runtime.md")]
    struct Runtime;

    #[doc = include_str!("../../docs/shapes.md")]
    struct Shapes;

    #[doc = include_str!("../../docs/stored-literals.md")]
    struct StoredLiterals;
}

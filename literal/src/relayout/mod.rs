//! The relayout engine: every pass of the CPU over an array's bytes.
//!
//! A [`Plan`] converts between a host array and the bytes that a device holds for it, whole or a
//! chunk at a time. [`copy()`] is for bytes that need no conversion. Both share large arrays with
//! [`Workers`].
//!
//! ```
//! use bufferry_literal::relayout::{Plan, Workers};
//!
//! let plan = Plan::new(&"u8[2,3]".parse()?, None, &"u8[2,3]{1,0:T(2,2)}".parse()?)?;
//! let mut device = vec![0; plan.device_len()];
//! plan.encode(&[1, 2, 3, 4, 5, 6], 0..8, &mut device, &Workers::serial())?;
//! assert_eq!(device, [1, 2, 4, 5, 3, 0, 6, 0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blocks;
mod cache;
mod copy;
mod error;
mod grid;
mod host;
mod kernels;
mod listed;
mod nest;
mod pass;
mod plan;
mod runner;
#[cfg(test)]
mod tests;
mod tuning;
mod workers;

pub use cache::PlanCache;
pub use copy::{copy, copy_streaming};
pub use error::RelayoutError;
pub use plan::{Plan, Values, is_castable};
pub use workers::Workers;

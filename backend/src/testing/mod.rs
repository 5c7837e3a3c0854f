//! Makes a device as unhelpful as a real one may be, so that tests meet the races and faults that production would.
//!
//! ```
//! use std::sync::Arc;
//! use bufferry_backend::testing::{Call, TestBackend};
//! use bufferry_backend::{Device, DeviceOptions, FaultKind, MemoryKind};
//!
//! let backend = Arc::new(TestBackend::discrete_host(0).shuffled(7));
//! let device = Device::new(backend.clone(), DeviceOptions::default());
//!
//! backend.inject(Call::AllocateDevice, 1, FaultKind::Failed);
//! assert!(device.memory(MemoryKind::Device).allocate(16).is_err());
//! assert!(device.memory(MemoryKind::Device).allocate(16).is_ok());
//! assert_eq!(backend.counters().calls(Call::AllocateDevice), 2);
//! ```

mod hold;
mod ledger;
mod wrapper;

pub use hold::Hold;
pub use ledger::{Call, Counters};
pub use wrapper::TestBackend;

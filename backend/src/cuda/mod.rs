//! The CUDA backend. It loads the driver at run time, so it builds and starts without one.
//!
//! ```
//! use bufferry_backend::{Backend, cuda::CudaBackend};
//!
//! match CudaBackend::open(0) {
//!     Ok(backend) => println!("found {}", backend.info().name),
//!     Err(unavailable) => println!("{unavailable}"),
//! }
//! ```

mod api;
mod backend;
mod batch;
mod context;
mod driver;
mod enqueue;
#[cfg(feature = "cudarc-interop")]
mod interop;
mod kernel;
mod library;
mod peers;
mod pinned;
mod process;
mod registrations;
mod unavailable;

pub use backend::CudaBackend;
pub use unavailable::Unavailable;

/// How many CUDA devices this process can see. It starts the driver, but creates no context.
///
/// # Errors
/// Says what is missing. The count is never zero: that is [`Unavailable::NoDevice`].
pub fn device_count() -> Result<usize, Unavailable> {
    driver::CudaDriver::get()?.device_count()
}

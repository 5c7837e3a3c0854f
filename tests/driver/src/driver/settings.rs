//! The environment variables through which a parent configures its child's driver.

pub const PEER_ACCESS: &str = "BUFFERRY_STAND_IN_PEER_ACCESS";
pub const FREE_BUS: &str = "BUFFERRY_STAND_IN_FREE_BUS";
/// Makes a free of unknown memory an error, not the end of the process, for a program that asks on purpose.
pub const LENIENT: &str = "BUFFERRY_STAND_IN_LENIENT";
pub const KERNELS: &str = "BUFFERRY_STAND_IN_KERNELS";
pub const WRONG_KERNEL: &str = "BUFFERRY_STAND_IN_WRONG_KERNEL";
pub const HOST_ADDRESSES: &str = "BUFFERRY_STAND_IN_HOST_ADDRESSES";
/// `FUNCTION:NTH:CODE`, for a child that is not written in Rust and so cannot call `fail`.
pub const FAIL: &str = "BUFFERRY_STAND_IN_FAIL";
pub const SEED: &str = "BUFFERRY_STAND_IN_SEED";
pub const DRIVER_VERSION: &str = "BUFFERRY_STAND_IN_DRIVER_VERSION";

pub fn read(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| super::violation(&format!("{name} is not a number"))))
}

//! Why CUDA cannot be used.

use std::fmt;
use std::path::Path;

use crate::Fault;

/// One of these exists where the kernel offers this process a GPU: on Linux itself, and under WSL.
const DEVICE_FILES: [&str; 2] = ["/dev/nvidiactl", "/dev/dxg"];

/// What stands between this process and a CUDA device. Each message says what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// No driver library could be loaded.
    #[error(
        "no CUDA driver library (libcuda.so.1) could be loaded; install the NVIDIA driver, or add \
         its folder to LD_LIBRARY_PATH (a container must be started with GPU access)"
    )]
    NoDriver,
    /// There is a driver library, but the system cannot load it.
    #[error("the CUDA driver library cannot be loaded ({}); reinstall the NVIDIA driver", reason.escape_debug())]
    Unloadable {
        /// What the system said.
        reason: String,
    },
    /// The library is the toolkit's link stub, which runs nothing.
    #[error(
        "the driver library that was loaded is the CUDA toolkit's stub; take its `stubs` \
         folder off the library search path, and install the NVIDIA driver if it is missing"
    )]
    StubLibrary,
    /// The library lacks a function that every CUDA 12 driver has.
    #[error(
        "the CUDA driver library has no `{symbol}`; reinstall the NVIDIA driver, and check that no \
         other libcuda.so comes before it on the library search path"
    )]
    MissingSymbol {
        /// The first function found missing.
        symbol: &'static str,
    },
    /// The driver predates CUDA 12.0.
    #[error(
        "the NVIDIA driver supports CUDA {}, but 12.0 or later is needed; upgrade the driver",
        Version(*version)
    )]
    DriverTooOld {
        /// The version as the driver gives it: 11080 is 11.8.
        version: u32,
    },
    /// The driver works, but shows this process no device.
    #[error("the CUDA driver sees no device; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    NoDevice,
    /// There are devices, but none with this number.
    #[error(
        "there is no CUDA device {ordinal}: the driver sees {count}, numbered from 0; choose one \
         of those, or check CUDA_VISIBLE_DEVICES"
    )]
    NoSuchDevice {
        /// The number asked for.
        ordinal: usize,
        /// How many devices there are.
        count: usize,
    },
    /// This process was forked from one that had started the driver.
    #[error(
        "CUDA cannot be used in a process forked after the driver was started; fork before the \
         first use of CUDA, or spawn a new program"
    )]
    Forked,
    /// A driver call failed. The fault names it and keeps the driver's error number.
    #[error("CUDA could not be started: {0}; check the device and the driver with `nvidia-smi`")]
    CallFailed(Fault),
}

impl Unavailable {
    /// Whether this machine simply has no driver or no GPU, and not one that fails.
    pub(crate) fn means_no_gpu(&self) -> bool {
        self.means_no_gpu_given(|| DEVICE_FILES.iter().any(|file| Path::new(file).exists()))
    }

    fn means_no_gpu_given(&self, has_device_file: impl FnOnce() -> bool) -> bool {
        match self {
            Self::NoDriver | Self::NoDevice => true,
            // Build machines have only the stub. Beside a GPU, it is hiding the real library.
            Self::StubLibrary => !has_device_file(),
            _ => false,
        }
    }
}

struct Version(u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stub_beside_a_gpu_is_a_fault() {
        assert!(Unavailable::StubLibrary.means_no_gpu_given(|| false));
        assert!(!Unavailable::StubLibrary.means_no_gpu_given(|| true));
        assert!(Unavailable::NoDevice.means_no_gpu_given(|| true));
    }
}

//! Which backend to use, and which of its devices. Rust, C and PJRT all choose by the rule here.

use std::str::FromStr;
use std::sync::Arc;

use crate::runtime::log;
use crate::{Backend, DeviceError, HostBackend};

const BACKEND_VARIABLE: &str = "BUFFERRY_BACKEND";

/// The backends that come with bufferry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Platform {
    /// The host's own memory and threads.
    Host,
    /// NVIDIA GPUs, through a driver that is loaded at run time.
    Cuda,
}

impl Platform {
    /// The default platform: the one that `BUFFERRY_BACKEND` names, or else CUDA. It is the host only where there
    /// is no driver or no GPU, or this build has no CUDA backend.
    ///
    /// # Errors
    /// CUDA is there and does not work. Running on the host instead would hide that behind a slow program.
    pub fn detect() -> Result<Self, DeviceError> {
        if let Some(platform) = Self::from_env()? {
            return Ok(platform);
        }
        #[cfg(feature = "cuda")]
        match crate::cuda::device_count() {
            Ok(_) => return Ok(Self::Cuda),
            Err(reason) if reason.means_no_gpu() => log!(debug, %reason, "using the host backend"),
            Err(reason) => {
                return Err(no_cuda(format!(
                    "{reason}. To use the host instead, set {BACKEND_VARIABLE}=host"
                )));
            }
        }
        Ok(Self::Host)
    }

    /// The platform that `BUFFERRY_BACKEND` forces, if it is set and not blank.
    pub fn from_env() -> Result<Option<Self>, DeviceError> {
        let value = std::env::var_os(BACKEND_VARIABLE).unwrap_or_default();
        let value = value.to_string_lossy();
        (!value.trim().is_empty()).then(|| Self::parse(BACKEND_VARIABLE, &value)).transpose()
    }

    fn parse(name: &'static str, text: &str) -> Result<Self, DeviceError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "host" => Ok(Self::Host),
            "cuda" => Ok(Self::Cuda),
            _ => Err(DeviceError::InvalidSetting {
                name,
                value: text.into(),
                expected: "`host` or `cuda`".into(),
            }),
        }
    }

    /// How many devices it has, never zero. The host has one, though any ordinal of it can be opened.
    pub fn device_count(self) -> Result<usize, DeviceError> {
        match self {
            Self::Host => Ok(1),
            #[cfg(feature = "cuda")]
            Self::Cuda => crate::cuda::device_count().map_err(no_cuda),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda => Err(no_cuda(NOT_BUILT)),
        }
    }

    /// Opens the bare backend of one device, to wrap it or pass it to [`Device::new`](crate::Device::new).
    pub fn backend(self, ordinal: usize) -> Result<Arc<dyn Backend>, DeviceError> {
        match self {
            Self::Host => Ok(Arc::new(HostBackend::new(ordinal))),
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(Arc::new(crate::cuda::CudaBackend::open(ordinal).map_err(no_cuda)?)),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda => Err(no_cuda(NOT_BUILT)),
        }
    }

    /// Opens the first `most` devices that can be opened, and at least one. It passes over any other, such as a GPU
    /// that another process holds in exclusive mode. The host has as many as are asked for.
    ///
    /// # Errors
    /// None can be opened. The error is the first one's.
    pub fn usable_backends(self, most: usize) -> Result<Vec<Arc<dyn Backend>>, DeviceError> {
        let most = most.max(1);
        let count = if self == Self::Host { most } else { self.device_count()? };
        let mut first_error = None;
        let usable = (0..count).filter_map(|ordinal| {
            let opened = self.backend(ordinal).map_err(|error| {
                log!(warn, ordinal, %error, "passing over a device that cannot be opened");
                first_error.get_or_insert(error);
            });
            opened.ok()
        });
        let usable: Vec<_> = usable.take(most).collect();
        first_error.filter(|_| usable.is_empty()).map_or(Ok(usable), Err)
    }
}

#[cfg(not(feature = "cuda"))]
const NOT_BUILT: &str = "bufferry was built without its `cuda` feature";

fn no_cuda(reason: impl ToString) -> DeviceError {
    DeviceError::Unavailable { platform: "cuda", reason: reason.to_string() }
}

impl FromStr for Platform {
    type Err = DeviceError;

    fn from_str(text: &str) -> Result<Self, DeviceError> {
        Self::parse("the backend", text)
    }
}

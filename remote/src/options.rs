//! The settings of an endpoint, and of one offer.

use std::path::PathBuf;
use std::time::Duration;

/// How an [`Endpoint`](crate::Endpoint) is set up.
#[derive(Clone, Debug)]
#[must_use]
pub struct EndpointOptions {
    pub(crate) interface: Option<String>,
    pub(crate) nixl: Option<PathBuf>,
    pub(crate) staging_bytes: usize,
    pub(crate) held_back_limit: usize,
    pub(crate) stage_device_memory: bool,
}

impl Default for EndpointOptions {
    fn default() -> Self {
        Self {
            interface: None,
            nixl: None,
            staging_bytes: 64 << 20,
            held_back_limit: 1 << 30,
            stage_device_memory: false,
        }
    }
}

impl EndpointOptions {
    /// Listens on this network interface, such as `eth0`, and **trusts every host that can reach it**. By default an
    /// endpoint serves only its own machine.
    ///
    /// The bytes go over the same interface, unless `UCX_NET_DEVICES` names others, such as RDMA ports.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// The folder into which NIXL's wheel is installed. By default `BUFFERRY_NIXL`, or else
    /// `~/.local/share/bufferry/nixl`. A process loads NIXL once, for its first endpoint.
    pub fn nixl(self, folder: impl Into<PathBuf>) -> Self {
        Self { nixl: Some(folder.into()), ..self }
    }

    /// The pinned memory for staging that all peers share, in each direction. Each peer may use 2 MiB more, so that
    /// none waits for another. By default 64 MiB.
    pub fn staging_bytes(self, bytes: usize) -> Self {
        Self { staging_bytes: bytes, ..self }
    }

    /// Refuses new offers and pulls while more than this is [held back](crate::EndpointStats::held_back_bytes).
    /// By default 1 GiB.
    pub fn held_back_limit(self, bytes: usize) -> Self {
        Self { held_back_limit: bytes, ..self }
    }

    /// Keeps a GPU's memory from NIXL, and stages it through the host. By default only memory that NIXL refuses is staged.
    pub fn stage_device_memory(self, always: bool) -> Self {
        Self { stage_device_memory: always, ..self }
    }
}

/// When an [`Offer`](crate::Offer) ends: by default after one pull, or after 60 seconds.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Terms {
    pub(crate) pulls: usize,
    pub(crate) lifetime: Duration,
}

impl Default for Terms {
    fn default() -> Self {
        Self { pulls: 1, lifetime: Duration::from_secs(60) }
    }
}

impl Terms {
    /// Takes no new pull once this many are complete. One that breaks off does not count, so it can be tried again.
    pub fn pulls(self, count: usize) -> Self {
        Self { pulls: count, ..self }
    }

    /// Takes pulls until the offer expires or is [withdrawn](crate::Offer::withdraw).
    pub fn unlimited_pulls(self) -> Self {
        self.pulls(usize::MAX)
    }

    /// Expires this long after it was made, which fails the pulls that are under way.
    pub fn lifetime(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }
}

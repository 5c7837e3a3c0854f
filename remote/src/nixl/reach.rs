//! Tells UCX where it may listen. Left alone, it takes every interface.

use std::ffi::{CStr, CString, OsStr};

use bufferry::RemoteError;

/// The parameters of NIXL's UCX backend. `devices` is the value of `UCX_NET_DEVICES`.
pub(super) fn backend_settings(
    interface: Option<&str>,
    devices: Option<&OsStr>,
) -> Result<Vec<(&'static CStr, CString)>, RemoteError> {
    // NIXL takes only transports that report a dead peer, and shared memory does so only if it is asked to.
    const SHARED_MEMORY: &str = "MM_ERROR_HANDLING=y";
    let config = match interface {
        Some(name) => format!("{SHARED_MEMORY},NET_DEVICES={name}"),
        // Any user can connect to a TCP port, but only this one can open its shared memory.
        None => format!("{SHARED_MEMORY},NET_DEVICES=lo,TLS=^tcp"),
    };
    let config = CString::new(config)
        .map_err(|_| RemoteError::Endpoint("the name of the interface has a NUL".into()))?;
    let mut settings = vec![(c"engine_config", config)];
    // The environment overrides that. It does not override this list, to whose names NIXL adds an RDMA port, so that
    // UCX finds no such device and uses none.
    if interface.is_none() && devices.is_some_and(|devices| devices != "lo") {
        settings.push((c"device_list", c"none".into()));
    }
    Ok(settings)
}

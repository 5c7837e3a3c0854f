//! Tells UCX where it may listen, and works out which network it will use. Left alone, it takes every interface.

use std::ffi::{CStr, CString};

use bufferry::RemoteError;

/// What decides UCX's choice of transports.
#[derive(Debug, Default)]
pub(super) struct Reach {
    interface: Option<String>,
    /// `UCX_NET_DEVICES`, which overrides our settings.
    devices: Option<String>,
    /// `UCX_TLS`, likewise.
    transports: Option<String>,
    /// The machine's RDMA devices.
    rdma: Vec<String>,
}

impl Reach {
    pub fn new(interface: Option<&str>) -> Self {
        let variable = |name| std::env::var_os(name).map(|value| value.to_string_lossy().into());
        let rdma = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
        Self {
            interface: interface.map(String::from),
            devices: variable("UCX_NET_DEVICES"),
            transports: variable("UCX_TLS"),
            rdma: rdma.map(|entry| entry.file_name().to_string_lossy().into()).collect(),
        }
    }

    /// Whether the best that it has for reaching a peer is TCP.
    pub fn is_tcp(&self) -> bool {
        let has_better = match self.interface {
            None => self.allows(&["sm", "shm", "mm"], &["posix", "sysv"]),
            Some(_) => self.has_rdma() && self.allows(&["ib"], &["rc", "dc", "ud", "srd"]),
        };
        !has_better && self.allows(&["tcp"], &[])
    }

    fn has_rdma(&self) -> bool {
        let Some(devices) = &self.devices else { return false };
        let (is_denied, names) = list(devices);
        let is_named =
            |device: &&String| names.iter().any(|name| [device.as_str(), "all"].contains(name));
        self.rdma.iter().any(|device| is_named(&device) != is_denied)
    }

    /// Whether a family of transports may be used. It has `aliases` for the whole, and names that start with `members`.
    fn allows(&self, aliases: &[&str], members: &[&str]) -> bool {
        let Some(transports) = &self.transports else { return true };
        let (is_denied, names) = list(transports);
        let has_alias = names.iter().any(|name| *name == "all" || aliases.contains(name));
        let has_member = names.iter().any(|name| members.iter().any(|it| name.starts_with(it)));
        if is_denied { !has_alias } else { has_alias || has_member }
    }

    /// The parameters of NIXL's UCX backend.
    pub fn parameters(&self) -> Result<Vec<(&'static CStr, CString)>, RemoteError> {
        // NIXL takes only transports that report a dead peer, and shared memory does so only if it is asked to.
        let mut config = format!(
            "MM_ERROR_HANDLING=y,NET_DEVICES={}",
            self.interface.as_deref().unwrap_or("lo")
        );
        if self.is_tcp() {
            // Otherwise connecting to one peer that does not answer would block every other call.
            config += ",TCP_CONN_NB=y";
        } else {
            // Whoever reaches a TCP port of UCX's can use any address of the process.
            config += ",TLS=^tcp";
        }
        let config = CString::new(config)
            .map_err(|_| RemoteError::Endpoint("the name of the interface has a NUL".into()))?;
        let mut parameters = vec![(c"engine_config", config)];
        // The environment does not override this list. UCX finds no such device, and so uses none.
        if self.interface.is_none() && self.devices.as_ref().is_some_and(|devices| devices != "lo")
        {
            parameters.push((c"device_list", c"none".into()));
        }
        Ok(parameters)
    }
}

/// Whether one of UCX's lists starts with `^`, for "all but", and its names without their ports.
fn list(text: &str) -> (bool, Vec<&str>) {
    let names = text.trim_start_matches('^').split(',');
    let names = names.filter_map(|name| name.trim_start_matches('\\').split(':').next());
    (text.starts_with('^'), names.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tcp_is_the_network_only_where_nothing_better_is_allowed() {
        let cases = [
            (None, None, None, false),
            (None, Some("mlx5_0:1"), Some("all"), false),
            (None, Some("lo"), Some("posix,tcp"), false),
            (None, Some("lo"), Some("tcp"), true),
            (None, Some("lo"), Some("^sm"), true),
            (Some("eth0"), None, None, true),
            (Some("eth0"), Some("eth0"), Some("sm,rc,tcp"), true),
            (Some("eth0"), Some("mlx5_1:1"), None, true),
            (Some("eth0"), Some("^mlx5_0:1"), None, true),
            (Some("eth0"), Some("mlx5_0:1,eth0"), Some("tcp,cuda_copy"), true),
            (Some("eth0"), Some("mlx5_0:1,eth0"), None, false),
            (Some("eth0"), Some("all"), Some("rc_x,tcp"), false),
            (Some("eth0"), Some("^docker0"), Some("^cuda_ipc"), false),
        ];
        for (interface, devices, transports, is_tcp) in cases {
            let [interface, devices, transports] =
                [interface, devices, transports].map(|text: Option<&str>| text.map(String::from));
            let reach = Reach { interface, devices, transports, rdma: vec!["mlx5_0".into()] };
            assert_eq!(reach.is_tcp(), is_tcp, "{reach:?}");
        }
    }
}

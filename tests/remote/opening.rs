//! Endpoints that cannot be opened, and what an open one listens on.

use std::fs;
use std::path::Path;

use bufferry::{Error, RemoteError, TransferManager};
use bufferry_remote::{Endpoint, EndpointOptions, NIXL_VERSION};
use stand_in::rerun;

use crate::pair::{Pair, Target};
use crate::peer::{End, Peer};
use crate::support::refused;

/// Why NIXL cannot be had from this folder. The text must say how to install it.
#[track_caller]
fn problem_with(folder: &Path) -> String {
    let manager = TransferManager::new(Target::Host.device());
    let opened = Endpoint::with_options(&manager, EndpointOptions::default().nixl(folder));
    let text = refused!(opened, Error::Remote(RemoteError::Unavailable(_)));
    assert!(text.contains("pip install") && text.contains(&format!("=={NIXL_VERSION}")), "{text}");
    text
}

/// A folder that looks like an installed wheel, with a library that is none.
fn false_wheel(version: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let libraries = folder.path().join(".nixl_cu13.mesonpy.libs");
    fs::create_dir(folder.path().join(format!("nixl_cu13-{version}.dist-info"))).unwrap();
    fs::create_dir(&libraries).unwrap();
    fs::write(libraries.join("libnixl_capi.so"), "no library").unwrap();
    folder
}

/// In a child, since a process that has loaded NIXL keeps it.
fn a_missing_or_wrong_nixl_says_how_to_install_it() {
    rerun(
        |child| _ = child.env("BUFFERRY_NIXL", "/no/such/nixl"),
        || {
            let empty = tempfile::tempdir().unwrap();
            assert!(problem_with(empty.path()).contains(empty.path().to_str().unwrap()));
            assert!(problem_with(&empty.path().join("absent")).contains("absent"));
            assert!(problem_with(false_wheel("1.4.0").path()).contains("1.4.0"));
            assert!(problem_with(false_wheel(NIXL_VERSION).path()).contains("libnixl_capi.so"));
            let by_default = Endpoint::open(&TransferManager::new(Target::Host.device()));
            let text = refused!(by_default, Error::Remote(RemoteError::Unavailable(_)));
            assert!(text.contains("/no/such/nixl"), "{text}");
        },
    );
}

crate::cases![WITHOUT_NIXL: fn() = a_missing_or_wrong_nixl_says_how_to_install_it];

fn a_failure_to_open_does_not_stick() {
    rerun(
        |_| {},
        || {
            problem_with(false_wheel(NIXL_VERSION).path());
            let manager = TransferManager::new(Target::Host.device());
            for name in ["no-such-link", ""] {
                let opened =
                    Endpoint::with_options(&manager, EndpointOptions::default().interface(name));
                refused!(opened, Error::Remote(RemoteError::Endpoint(text)) if text.contains(name));
            }
            let endpoint = Endpoint::open(&manager).unwrap();
            Pair { sender: endpoint.clone(), receiver: endpoint }.assert_works();
        },
    );
}

fn only_an_open_endpoint_listens_and_only_on_loopback() {
    let [mut unnamed, mut named] = [None, Some("lo")].map(|interface| {
        let mut peer = Peer::spawn(&mut Peer::command());
        // The answer shows that it is up, with a manager.
        peer.ping();
        assert_eq!(peer.listeners(), []);
        let control = peer.open(interface).unwrap();
        assert!(peer.listeners().contains(&control));
        peer
    });
    unnamed.send(&mut named);
    named.send(&mut unnamed);
    for mut peer in [unnamed, named] {
        let listeners = peer.listeners();
        assert!(listeners.iter().all(|address| address.ip().is_loopback()), "{listeners:?}");
        assert_eq!(peer.shutdown(), End::Done);
        assert_eq!(peer.listeners(), []);
    }
}

crate::cases![ALONE: fn() =
    a_failure_to_open_does_not_stick,
    only_an_open_endpoint_listens_and_only_on_loopback,
];

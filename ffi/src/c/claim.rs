//! What a device holds of its caller's: a context, or an allocator.

use std::sync::{Arc, Mutex, Weak};
use std::task::Wake;

use bufferry::{Device, Fault, FaultKind, Released};

use super::release::Release;
use crate::sync::lock;

/// One device's share in a release.
#[derive(Debug)]
pub(super) struct Claim(Mutex<Option<Arc<Release>>>);

impl Claim {
    pub fn new(release: Arc<Release>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(release))))
    }

    /// Puts the release off while the result lasts. It is `None` once the claim has been given up.
    pub fn hold(&self) -> Option<Arc<Release>> {
        lock(&self.0).clone()
    }
}

/// A lost device's backend may never be dropped, and would then keep its claims for ever.
pub(super) fn give_up_when_leaked(device: &Device, claims: Vec<Weak<Claim>>) {
    if !claims.is_empty() {
        device.wake_when_leaked(Arc::new(GiveUp(claims)).into());
    }
}

struct GiveUp(Vec<Weak<Claim>>);

impl Wake for GiveUp {
    fn wake(self: Arc<Self>) {
        let releases = self.0.iter().filter_map(|claim| lock(&claim.upgrade()?.0).take());
        for release in releases {
            release.share()(Released::MayBeInUse(Fault::new(FaultKind::Lost, "it is kept")));
        }
    }
}

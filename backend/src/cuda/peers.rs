//! Peer access from one context to others.

use std::collections::HashMap;

use super::api::{Refusal, code};
use super::context::{Context, cu_context};
use crate::runtime::{Mutex, log};
use crate::{AddressSpace, Backend, Fault};

/// The answer for each context asked about. Access is never turned off, since others may have come to rely on it.
#[derive(Default)]
pub(super) struct Peers(Mutex<HashMap<AddressSpace, bool>>);

impl Peers {
    /// `peer` is a CUDA backend on other hardware.
    pub fn enable(&self, context: &Context, peer: &dyn Backend) -> bool {
        // Held across the driver calls, so that they are made once.
        let mut known = self.0.lock();
        let space = peer.address_space();
        if let Some(&enabled) = known.get(&space) {
            return enabled;
        }
        match ask_driver(context, peer.info().ordinal, space) {
            Ok(enabled) => *known.entry(space).or_insert(enabled),
            Err(fault) => {
                drop(known);
                log!(debug, %fault, "peer access could not be enabled");
                false
            }
        }
    }
}

fn ask_driver(context: &Context, ordinal: usize, space: AddressSpace) -> Result<bool, Fault> {
    let peer = context.driver.device(ordinal)?;
    context.enter_relaxed(|api| {
        let mut possible = 0;
        // SAFETY: it writes one integer.
        unsafe { api.cuDeviceCanAccessPeer(&mut possible, context.device, peer) }?;
        if possible == 0 {
            return Ok(false);
        }
        // SAFETY: the peer's backend keeps its context alive.
        match unsafe { api.cuCtxEnablePeerAccess(cu_context(space), 0) } {
            Ok(()) | Err(Refusal { code: code::PEER_ACCESS_ALREADY_ENABLED, .. }) => Ok(true),
            Err(refusal) => Err(refusal),
        }
    })
}

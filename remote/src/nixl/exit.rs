//! Closes the agents when the process exits. NIXL's own destructors unload code that an open agent's thread still runs.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

use super::Agent;
use crate::lock;

static AGENTS: Mutex<Vec<Weak<Agent>>> = Mutex::new(Vec::new());

/// The process that they belong to. A forked child has none of their threads to stop.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Call it once NIXL has started, since exit handlers run in the reverse order of their registration.
pub(super) fn close_at_exit(agent: &Arc<Agent>) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler takes no argument and does not unwind.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(close_all) });
    let mut agents = lock(&AGENTS);
    let are_ours = OWNER.swap(std::process::id(), Ordering::Relaxed) == std::process::id();
    agents.retain(|agent| are_ours && agent.strong_count() > 0);
    agents.push(Arc::downgrade(agent));
}

extern "C" fn close_all() {
    if OWNER.load(Ordering::Relaxed) == std::process::id() {
        lock(&AGENTS).iter().filter_map(Weak::upgrade).for_each(|agent| agent.close());
    }
}

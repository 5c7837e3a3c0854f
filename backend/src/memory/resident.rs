//! Places fresh pages on a NUMA node, and faults them in from several threads.

use std::ffi::c_ulong;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::Address;
use crate::runtime::{follow_process_affinity, usable_cores};

/// No system has smaller pages.
const PAGE: usize = 4 << 10;
/// What a thread touches at a time. Clearing it takes far longer than starting a thread.
const SHARE: usize = 8 << 20;
const MOST_THREADS: usize = 8;
/// As many as Linux can have.
const NODES: usize = 1024;

/// Asks for a range's pages to come from `node`. If there is no such node, or it is full or forbidden, they come
/// from wherever they would have.
pub(super) fn prefer_node(start: Address, len: usize, node: usize) {
    const BITS: usize = c_ulong::BITS as usize;
    let mut mask: [c_ulong; NODES / BITS] = [0; _];
    let Some(word) = mask.get_mut(node / BITS) else { return };
    *word = 1 << (node % BITS);
    let mode = libc::MPOL_PREFERRED as c_ulong;
    // SAFETY: it reads the mask, of one bit less than it is told, and changes no memory's contents.
    unsafe {
        libc::syscall(libc::SYS_mbind, start.as_ptr(), len, mode, mask.as_ptr(), NODES + 1, 0usize)
    };
}

/// Writes a zero to each page. If no thread can be started, the caller does it all.
///
/// # Safety
/// The range is writable, and nothing else uses it.
pub(super) unsafe fn touch(start: Address, len: usize) {
    let next = AtomicUsize::new(0);
    let work = || {
        let shares = std::iter::repeat_with(|| next.fetch_add(SHARE, Ordering::Relaxed));
        for share in shares.take_while(|share| *share < len) {
            for offset in (share..len.min(share + SHARE)).step_by(PAGE) {
                // SAFETY: the byte is in the range, and in this thread's share alone.
                unsafe { start.offset(offset).as_ptr().write_volatile(0) };
            }
        }
    };
    let help = || {
        follow_process_affinity();
        work();
    };
    thread::scope(|scope| {
        for _ in 1..(len / SHARE).min(usable_cores()).min(MOST_THREADS) {
            _ = thread::Builder::new().name("bufferry-touch".into()).spawn_scoped(scope, help);
        }
        work();
    });
}

#[cfg(test)]
mod tests {
    use crate::memory::pages;

    #[test]
    fn every_page_is_resident_whatever_the_node() {
        let len = (41 << 20) + 1;
        // SAFETY: `sysconf` has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        for node in [None, Some(0), Some(63), Some(usize::MAX)] {
            let start = pages::allocate_resident(len, || node).unwrap();
            let mut resident = vec![0u8; len.div_ceil(page)];
            // SAFETY: it writes a byte for each page of the range, which nothing uses afterwards.
            unsafe {
                assert_eq!(libc::mincore(start.as_ptr().cast(), len, resident.as_mut_ptr()), 0);
                pages::free(start, len);
            }
            assert!(resident.iter().all(|page| page & 1 == 1));
        }
    }
}

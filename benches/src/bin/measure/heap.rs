//! The system's allocator, which counts every thread's requests while it is asked to.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anyhow::Result;

#[global_allocator]
static HEAP: Counting = Counting;
static IS_COUNTING: AtomicBool = AtomicBool::new(false);
/// The fields of a [`Usage`].
static COUNTS: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

pub struct Usage {
    pub allocations: usize,
    pub allocated_bytes: usize,
    pub freed_bytes: usize,
}

/// What the process asks of the heap while `work` runs.
pub fn count(work: impl FnOnce() -> Result<()>) -> Result<Usage> {
    COUNTS.iter().for_each(|count| count.store(0, SeqCst));
    IS_COUNTING.store(true, SeqCst);
    let outcome = work();
    IS_COUNTING.store(false, SeqCst);
    let [allocations, allocated_bytes, freed_bytes] = COUNTS.each_ref().map(|it| it.load(SeqCst));
    outcome.map(|()| Usage { allocations, allocated_bytes, freed_bytes })
}

struct Counting;

#[inline]
fn counted(allocated: usize, freed: usize) -> System {
    if IS_COUNTING.load(Relaxed) {
        for (count, more) in COUNTS.iter().zip([usize::from(allocated > 0), allocated, freed]) {
            count.fetch_add(more, Relaxed);
        }
    }
    System
}

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { counted(layout.size(), 0).alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { counted(layout.size(), 0).alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { counted(size, layout.size()).realloc(old, layout, size) }
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { counted(0, layout.size()).dealloc(old, layout) }
    }
}

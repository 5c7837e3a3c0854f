//! Counts what all threads of a process ask of the heap. For one thread's share, use `allocation-counter`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, with counters. They count only in a program that makes this its `#[global_allocator]`.
#[derive(Debug)]
pub struct Heap;

impl Heap {
    /// How many allocations there have been.
    pub fn allocations(&self) -> usize {
        ALLOCATIONS.load(SeqCst)
    }

    /// Runs `work`, and also gives the most by which the live bytes grew meanwhile.
    pub fn peak_growth<T>(&self, work: impl FnOnce() -> T) -> (T, usize) {
        let before = LIVE_BYTES.load(SeqCst);
        PEAK_BYTES.store(before, SeqCst);
        (work(), PEAK_BYTES.load(SeqCst) - before)
    }
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(layout.size(), SeqCst) + layout.size(), SeqCst);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), SeqCst);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

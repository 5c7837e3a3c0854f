//! Prefetching of the next block, paced by the work on this one.

/// Fractional bits of a position in the list of lines.
const FRACTION: u32 = 16;

/// Prefetches a list of lines evenly over a known amount of work.
///
/// Hardware prefetchers do not follow short strided runs, and a burst of prefetches stalls just as
/// the loads would. Spread out, the reads of one block overlap the writes of the one before.
#[derive(Debug)]
pub(in crate::relayout) struct Lookahead<'a> {
    base: *const u8,
    lines: &'a [isize],
    lines_per_byte: usize,
    owed: usize,
}

impl<'a> Lookahead<'a> {
    /// Prefetches each `base + line` while `work` bytes are reported. Any address will do.
    pub fn new(base: *const u8, lines: &'a [isize], work: usize) -> Self {
        let lines_per_byte = (lines.len() << FRACTION).div_ceil(work.max(1));
        Self { base, lines, lines_per_byte, owed: 0 }
    }

    pub fn idle() -> Self {
        Self { base: std::ptr::null(), lines: &[], lines_per_byte: 0, owed: 0 }
    }

    /// Reports `bytes` of work.
    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        self.owed += bytes * self.lines_per_byte;
        let (due, later) = self.lines.split_at(self.lines.len().min(self.owed >> FRACTION));
        self.owed &= (1 << FRACTION) - 1;
        self.lines = later;
        for &line in due {
            prefetch::<2>(self.base.wrapping_offset(line));
        }
    }
}

/// Prefetches for a loop that goes straight on, and is about to use `len` bytes at `address`.
///
/// Hardware prefetchers stop at the end of each page, and some do not follow stores.
#[inline(always)]
pub(super) fn fetch_ahead(address: *const u8, len: usize) {
    const DISTANCE: usize = 1024;
    for line in 0..len.div_ceil(super::LINE) {
        prefetch_near(address.wrapping_add(DISTANCE + line * super::LINE));
    }
}

/// Prefetches a line that is about to be used. Any address will do.
#[inline(always)]
pub(in crate::relayout) fn prefetch_near(address: *const u8) {
    prefetch::<1>(address);
}

/// Asks for a line to be brought into the first or the second level of the cache.
#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
fn prefetch<const LEVEL: u8>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match LEVEL {
            1 => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            _ => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no memory, register or flag.
    unsafe {
        std::arch::asm!(
            "prfm pldl{level}keep, [{address}]",
            level = const LEVEL,
            address = in(reg) address,
            options(readonly, nostack, preserves_flags),
        );
    }
}

//! Zeroed host memory from the operating system.

use std::alloc::Layout;

use crate::{Address, Fault, FaultKind};

const ALIGNMENT: usize = 256;
/// Blocks from this size up are mapped on huge pages, which makes their first touch several times cheaper. What is
/// left at the end gets small pages, so that no more is resident than was asked for.
const HUGE_PAGE: usize = 2 << 20;

/// Such memory, outside every pool and limit. Dropping it frees it at once.
#[derive(Debug)]
pub struct Pages {
    start: Address,
    len: usize,
}

impl Pages {
    /// The length from which they are huge, where the system allows.
    pub const HUGE: usize = HUGE_PAGE;

    /// So many bytes.
    pub fn new(len: usize) -> Result<Self, Fault> {
        Ok(Self { start: allocate(len)?, len })
    }

    /// Its bytes.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: they were zeroed, and are ours until the drop.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `new` allocated them, and no borrow is left.
        unsafe { free(self.start, self.len) }
    }
}

pub(crate) fn allocate(len: usize) -> Result<Address, Fault> {
    let refused = || Fault::new(FaultKind::OutOfMemory, format!("the system refused {len} bytes"));
    let layout = Layout::from_size_align(len.max(1), ALIGNMENT).map_err(|_| refused())?;
    #[cfg(target_os = "linux")]
    if len >= HUGE_PAGE {
        return map_huge(len).ok_or_else(refused);
    }
    // SAFETY: the layout is not empty.
    let start = unsafe { std::alloc::alloc_zeroed(layout) };
    if start.is_null() { Err(refused()) } else { Ok(Address::of_host(start)) }
}

#[cfg(target_os = "linux")]
fn map_huge(len: usize) -> Option<Address> {
    use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE};

    // SAFETY: `sysconf` has no preconditions.
    let page = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
    let len = len.checked_next_multiple_of(page)?;
    let padded = len.checked_add(HUGE_PAGE)?;
    // SAFETY: this maps fresh memory, and unmaps only the parts of it that lie before and after the aligned block.
    unsafe {
        let mapped = libc::mmap(
            std::ptr::null_mut(),
            padded,
            PROT_READ | PROT_WRITE,
            MAP_PRIVATE | MAP_ANONYMOUS,
            -1,
            0,
        );
        if mapped == MAP_FAILED {
            return None;
        }
        let before = mapped.addr().next_multiple_of(HUGE_PAGE) - mapped.addr();
        let start = mapped.byte_add(before);
        if before > 0 {
            libc::munmap(mapped, before);
        }
        libc::munmap(start.byte_add(len), HUGE_PAGE - before);
        libc::madvise(start, len, libc::MADV_HUGEPAGE);
        Some(Address::of_host(start.cast()))
    }
}

/// Memory to pin: every page is there, on the `node` if that has room. `None` if `len` is too small to gain by it,
/// or the system refuses.
///
/// A forked child does not inherit it. Otherwise a write could move the parent's page from under a DMA engine.
#[cfg(all(feature = "cuda", target_os = "linux"))]
pub(crate) fn allocate_resident(
    len: usize,
    node: impl FnOnce() -> Option<usize>,
) -> Option<Address> {
    let start = (len >= HUGE_PAGE).then(|| map_huge(len))??;
    // SAFETY: the range was mapped just now, and nothing else knows of it.
    unsafe {
        libc::madvise(start.as_ptr().cast(), len, libc::MADV_DONTFORK);
        node().into_iter().for_each(|node| super::resident::prefer_node(start, len, node));
        super::resident::touch(start, len);
    }
    Some(start)
}

#[cfg(all(feature = "cuda", not(target_os = "linux")))]
pub(crate) fn allocate_resident(_: usize, _: impl FnOnce() -> Option<usize>) -> Option<Address> {
    None
}

/// # Safety
/// `allocate(len)` or `allocate_resident(len)` returned `start`, and nothing uses that memory any more.
pub(crate) unsafe fn free(start: Address, len: usize) {
    #[cfg(target_os = "linux")]
    if len >= HUGE_PAGE {
        // SAFETY: this is the range that `map_huge` left mapped.
        unsafe { libc::munmap(start.as_ptr().cast(), len) };
        return;
    }
    // SAFETY: `allocate` made the block with this layout, having checked it.
    unsafe {
        std::alloc::dealloc(
            start.as_ptr(),
            Layout::from_size_align_unchecked(len.max(1), ALIGNMENT),
        )
    };
}

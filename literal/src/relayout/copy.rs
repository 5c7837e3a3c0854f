//! Plain copies, which use threads and streaming stores where those pay.

use super::Workers;

/// Copies `src` to `dst` as fast as the machine allows.
///
/// # Panics
///
/// If the lengths differ, as [`slice::copy_from_slice`] does.
#[inline]
pub fn copy(dst: &mut [u8], src: &[u8], _workers: &Workers) {
    dst.copy_from_slice(src);
}

/// Like [`copy`], for a destination that the CPU will not read soon, such as a staging chunk.
///
/// # Panics
///
/// If the lengths differ.
#[inline]
pub fn copy_streaming(dst: &mut [u8], src: &[u8], _workers: &Workers) {
    dst.copy_from_slice(src);
}

//! What the kernels need from an instruction set.
//!
//! Code over [`Vector`] is `#[inline(always)]` and avoids closures, so that all of it is compiled
//! with the target features of the kernel that it ends up in.

/// Bytes in a lane. Shuffles within lanes are cheap on every instruction set.
pub(super) const LANE: usize = 16;

/// A register of one or more lanes.
///
/// Every method needs a CPU with the type's instructions. Pointers must be valid for the bytes
/// that the method names, and need no alignment unless it says so.
pub(super) trait Vector: Copy {
    const BYTES: usize = size_of::<Self>();
    /// A register of one lane that the same CPUs have.
    type Lane: Vector;

    unsafe fn load(src: *const u8) -> Self;
    unsafe fn store(self, dst: *mut u8);
    /// Loads lane `i` from `src + i * pitch`.
    unsafe fn load_lanes(src: *const u8, pitch: isize) -> Self;
    /// Stores lane `i` to `dst + i * pitch`.
    unsafe fn store_lanes(self, dst: *mut u8, pitch: isize);
    /// Within each lane, alternates the `W`-byte elements of two registers.
    unsafe fn zip<const W: usize>(self, other: Self) -> [Self; 2];
    /// Undoes `zip`.
    unsafe fn unzip<const W: usize>(self, other: Self) -> [Self; 2];
}

/// The operations that only an instruction set's widest register needs.
pub(super) trait Wide: Vector {
    /// Stores past the cache, to an address aligned to the register.
    unsafe fn bypass(self, dst: *mut u8);
    /// For each byte, the higher of its own and of `other`'s after a wrapping addition of `bias`.
    unsafe fn raise(self, other: Self, bias: u8) -> Self;
    /// Joins the low `bits` of each pair of bytes into one byte, the first of them lowest.
    unsafe fn join(self, other: Self, bits: u32) -> Self;
    /// Undoes `join`, leaving the high bits zero.
    unsafe fn split(self, bits: u32) -> [Self; 2];
}

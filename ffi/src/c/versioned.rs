//! Structs that start with their size, so that a program and the library may come from different versions.

use std::fmt::Display;
use std::{mem, ptr, slice};

use super::arguments::check_array;
use super::error::{Failure, Result};
use super::*;

/// No version of a struct will be larger, so such a `struct_size` was never set.
const LARGEST_STRUCT: usize = 4096;

pub(super) trait Published {
    /// The size in the first release that had the struct. Programs built then still pass it.
    const OLDEST_SIZE: usize;
}

macro_rules! oldest_sizes {
    ($($name:ident = $size:literal,)*) => {$(
        impl Published for $name {
            const OLDEST_SIZE: usize = $size;
        }
        const _: () = assert!($size <= size_of::<$name>());
    )*};
}

// A row never changes. `cargo xtask compatibility c` compares them with the last release.
oldest_sizes! {
    BufferryBufferInfo = 24,
    BufferryCheckpointInfo = 32,
    BufferryCopyOptions = 24,
    BufferryDeviceInfo = 56,
    BufferryDeviceOptions = 40,
    BufferryEndpointOptions = 48,
    BufferryEndpointStats = 88,
    BufferryLeaf = 48,
    BufferryLiteral = 32,
    BufferryLoadEntry = 88,
    BufferryLoadOptions = 32,
    BufferryManagerOptions = 96,
    BufferryMemoryStats = 80,
    BufferryPart = 32,
    BufferryRegion = 104,
    BufferrySaveEntry = 80,
    BufferrySaveOptions = 56,
    BufferryShapeInfo = 80,
    BufferryStagingStats = 40,
    BufferryStats = 104,
    BufferryStreamPoolStats = 48,
    BufferryTensorInfo = 56,
    BufferryTerms = 24,
    BufferryTraffic = 32,
}

/// A struct of the header that starts with its `struct_size`. A field that it gains must do as before when it is zero.
///
/// # Safety
/// It is `repr(C)`, its first field is that `usize`, it has no padding, and any bytes are a value of it.
pub(super) unsafe trait Versioned: Copy + Published {
    /// What the caller says that its struct's size is.
    ///
    /// # Safety
    /// Unless it is null, `pointer` points to a `usize`.
    #[inline]
    unsafe fn size_at(pointer: *const Self, name: impl Display + Copy) -> Result<usize> {
        check_array(pointer, 1, name)?;
        // SAFETY: the check and the caller's promise.
        let size = unsafe { pointer.cast::<usize>().read() };
        // Any other size would cut a field in two.
        if (Self::OLDEST_SIZE..=LARGEST_STRUCT).contains(&size)
            && size.is_multiple_of(align_of::<Self>())
        {
            return Ok(size);
        }
        Err(Failure::invalid(format_args!(
            "the struct_size of `{name}` is {size}; set it to the struct's sizeof, which is {} in this version",
            size_of::<Self>()
        )))
    }

    /// Fields that the caller lacks are zero, and those that this version lacks must be. `struct_size` stays the
    /// caller's, which is the step in an array of them.
    ///
    /// # Safety
    /// Unless it is null, `pointer` points to as many bytes as its `struct_size` says.
    #[inline]
    unsafe fn read(pointer: *const Self, name: impl Display + Copy) -> Result<Self> {
        // SAFETY: the caller's promise, and the size has been checked before it is used.
        let bytes =
            unsafe { slice::from_raw_parts(pointer.cast::<u8>(), Self::size_at(pointer, name)?) };
        let (known, newer) = bytes.split_at(bytes.len().min(size_of::<Self>()));
        if newer.iter().any(|&byte| byte != 0) {
            let message = format_args!("`{name}` sets a field that is newer than this library");
            return Err(Failure::new(BUFFERRY_UNSUPPORTED, message));
        }
        // SAFETY: any bytes are a value, and these fit in one.
        unsafe {
            let mut value: Self = mem::zeroed();
            ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut value).cast(), known.len());
            Ok(value)
        }
    }

    /// [`read`](Self::read), where null stands for all zeros.
    ///
    /// # Safety
    /// As there.
    #[inline]
    unsafe fn read_or_default(pointer: *const Self, name: &str) -> Result<Self> {
        // SAFETY: zeros are a value, and the caller vouches for the pointer.
        unsafe { if pointer.is_null() { Ok(mem::zeroed()) } else { Self::read(pointer, name) } }
    }

    /// An array of them.
    ///
    /// # Safety
    /// There are `count` of them, each as [`read`](Self::read) asks.
    unsafe fn read_all(mut next: *const Self, count: usize, name: &str) -> Result<Vec<Self>> {
        let all = (0..count).map(|position| {
            let name = format_args!("{name}[{position}]");
            // SAFETY: the caller's promise, and each starts where the one before says that it ends.
            unsafe {
                let given = Self::read(next, name)?;
                next = next.wrapping_byte_add(Self::size_at(next, name)?);
                Ok(given)
            }
        });
        all.collect()
    }

    /// Fills the fields that both sides know, and sets `struct_size` to their size.
    ///
    /// # Safety
    /// As [`read`](Self::read), and the bytes are writable.
    unsafe fn write(self, pointer: *mut Self, name: &str) -> Result<()> {
        // SAFETY: the caller's promise, and both structs have this many bytes.
        unsafe {
            let size = Self::size_at(pointer, name)?.min(size_of::<Self>());
            ptr::copy_nonoverlapping((&raw const self).cast::<u8>(), pointer.cast(), size);
            pointer.cast::<usize>().write(size);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It began with one field after its size.
    #[repr(C)]
    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Grown([usize; 3]);

    oldest_sizes! { Grown = 16, }

    // SAFETY: it is all words.
    unsafe impl Versioned for Grown {}

    #[test]
    fn each_old_struct_of_an_array_is_read_without_its_neighbour() {
        let old = [16usize, 1, 16, 2];
        // SAFETY: each has the size that it says.
        let read = unsafe { Grown::read_all(old.as_ptr().cast(), 2, "old") };
        assert_eq!(read.unwrap(), [Grown([16, 1, 0]), Grown([16, 2, 0])]);
    }

    #[test]
    fn nothing_is_written_past_an_old_struct() {
        let mut old = [16usize, 0, 7];
        // SAFETY: it has the size that it says.
        unsafe { Grown([0, 1, 2]).write(old.as_mut_ptr().cast(), "old") }.unwrap();
        assert_eq!(old, [16, 1, 7]);
    }

    #[test]
    fn a_size_that_no_version_had_is_refused() {
        for size in [0usize, 8, 20, LARGEST_STRUCT + 8] {
            // SAFETY: only the size is read.
            assert!(unsafe { Grown::read([size, 0, 0].as_ptr().cast(), "odd") }.is_err(), "{size}");
        }
    }
}

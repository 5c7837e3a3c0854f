//! Pointers that cross the boundary. They are only addresses, which a [`Given`](super::Given) may follow.

use std::{fmt, ptr};

/// A pointer to one `T`, or null.
#[repr(transparent)]
pub struct Ref<T>(*const T);

/// A pointer to some `T`s, followed by their number.
#[repr(C)]
pub struct List<T> {
    /// The first. It may be anything if there are none.
    pub start: *const T,
    /// How many there are.
    pub len: usize,
}

impl<T> Ref<T> {
    /// The null pointer.
    pub const NULL: Self = Self(ptr::null());

    /// A pointer to `value`, which does not keep it alive.
    pub const fn to(value: *const T) -> Self {
        Self(value)
    }

    /// The address.
    pub const fn as_ptr(self) -> *const T {
        self.0
    }

    /// A handle that owns `value` until it is [destroyed](Self::destroy).
    pub(crate) fn new(value: T) -> Self {
        Self(Box::into_raw(Box::new(value)))
    }

    /// # Safety
    /// It is null or came from [`new`](Self::new), and is never used again.
    pub(crate) unsafe fn destroy(self) {
        if !self.0.is_null() {
            // SAFETY: the caller's promise.
            drop(unsafe { Box::from_raw(self.0.cast_mut()) });
        }
    }
}

impl<T> List<T> {
    /// A list of `values`, which does not keep them alive.
    pub const fn of(values: &[T]) -> Self {
        Self { start: values.as_ptr(), len: values.len() }
    }
}

impl From<&str> for List<u8> {
    fn from(text: &str) -> Self {
        Self::of(text.as_bytes())
    }
}

macro_rules! only_an_address {
    ($($name:ident),*) => {$(
        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}

        // SAFETY: XLA's interfaces let any thread use any object, and ours are built for that.
        unsafe impl<T> Send for $name<T> {}
        // SAFETY: likewise.
        unsafe impl<T> Sync for $name<T> {}
    )*};
}

only_an_address!(Ref, List);

impl<T> PartialEq for Ref<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> fmt::Debug for Ref<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T> fmt::Debug for List<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:p}", self.len, self.start)
    }
}

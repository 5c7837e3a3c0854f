//! The one place where a caller's pointers are followed.

use std::ops::Deref;
use std::{any, slice};

use super::{List, Ref, Result, Status};

/// A value from a caller, whose pointers may be followed. Each field of a C struct has a method of its name here.
#[derive(Debug)]
pub(crate) struct Given<'a, T>(&'a T);

impl<'a, T> Given<'a, T> {
    /// # Safety
    /// Each pointer that the header has the caller set in `value`, at any depth, is null or live for `'a`.
    pub unsafe fn new(value: &'a T) -> Self {
        Self(value)
    }

    pub fn into_ref(self) -> &'a T {
        self.0
    }
}

impl<'a, T> Given<'a, Ref<T>> {
    pub const NULL: Self = Self(&Ref::NULL);

    pub fn optional(self) -> Option<Given<'a, T>> {
        // SAFETY: it is null or live, and so are the pointers that it leads to.
        unsafe { self.0.as_ptr().as_ref() }.map(Given)
    }

    pub fn required(self) -> Result<Given<'a, T>> {
        self.optional().ok_or_else(|| {
            let name = any::type_name::<T>().rsplit("::").next().unwrap_or_default();
            Status::invalid(format!("the pointer to the {name} is null"))
        })
    }

    pub fn get(self) -> Result<&'a T> {
        self.required().map(Given::into_ref)
    }

    /// # Safety
    /// The caller has said that it points to a `U`.
    pub unsafe fn get_as<U>(self) -> Result<Given<'a, U>> {
        // SAFETY: the caller's promise.
        self.required().map(|_| Given(unsafe { &*self.0.as_ptr().cast() }))
    }

    /// The list that starts here.
    ///
    /// # Safety
    /// The caller has said that it has this length.
    pub unsafe fn list(self, len: usize) -> Result<&'a [T]> {
        // SAFETY: the caller's promise.
        unsafe { values(List { start: self.0.as_ptr(), len }) }
    }

    /// # Safety
    /// As for [`list`](Self::list).
    pub unsafe fn items(self, len: usize) -> Result<impl Iterator<Item = Given<'a, T>>> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.list(len) }?.iter().map(Given))
    }
}

impl<'a, T> Given<'a, List<T>> {
    pub fn get(self) -> Result<&'a [T]> {
        // SAFETY: a list's length is the caller's.
        unsafe { values(*self.0) }
    }

    pub fn items(self) -> Result<impl ExactSizeIterator<Item = Given<'a, T>>> {
        Ok(self.get()?.iter().map(Given))
    }
}

/// # Safety
/// Unless it is empty or cannot exist, the list is live for `'a`.
unsafe fn values<'a, T>(List { start, len }: List<T>) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    if start.is_null() || !start.is_aligned() || std::alloc::Layout::array::<T>(len).is_err() {
        return Err(Status::invalid(format!("there is no list of {len} values at {start:p}")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

impl<T> Clone for Given<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Given<'_, T> {}

impl<T> Deref for Given<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

//! Runs the body of a C function, and hands out its error or its handle.

use std::ptr;

use super::arguments::required;
use super::error::{Failure, Result};
use super::{BUFFERRY_INTERNAL, BufferryError};
use crate::panic;

#[inline]
pub(super) fn call(body: impl FnOnce() -> Result<()>) -> Option<Box<BufferryError>> {
    let outcome = panic::catch(body);
    let outcome = outcome.unwrap_or_else(|message| Err(Failure::new(BUFFERRY_INTERNAL, message)));
    outcome.err().map(|failure| failure.0)
}

/// Makes a handle for the argument `name`, which is null after a failure.
#[inline]
pub(super) fn create<T>(
    out: Option<&mut *mut T>,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> Option<Box<BufferryError>> {
    create_boxed(out, name, || make().map(Box::new))
}

/// [`create`], for a body that needs the handle's address.
#[inline]
pub(super) fn create_boxed<T>(
    out: Option<&mut *mut T>,
    name: &str,
    make: impl FnOnce() -> Result<Box<T>>,
) -> Option<Box<BufferryError>> {
    call(|| {
        let out = required(out, name)?;
        *out = ptr::null_mut();
        *out = Box::into_raw(make()?);
        Ok(())
    })
}

/// [`create`], for a handle that the caller need not ask for.
#[inline]
pub(super) fn create_if_wanted<T>(
    out: Option<&mut *mut T>,
    make: impl FnOnce() -> Result<T>,
) -> Option<Box<BufferryError>> {
    match out {
        Some(_) => create(out, "", make),
        None => call(|| make().map(drop)),
    }
}

pub(super) fn free<T>(handle: Option<Box<T>>) {
    free_with(handle, drop);
}

pub(super) fn free_with<T>(handle: Option<Box<T>>, free: impl FnOnce(Box<T>)) {
    _ = panic::catch(|| handle.map(free));
}

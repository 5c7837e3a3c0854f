//! Checks what C passes, as far as anything can.

use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::slice;
use std::time::{Duration, Instant};

use super::error::{Failure, Result};
use crate::wait;

#[inline]
pub(super) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| null(name))
}

#[cold]
pub(super) fn null(name: impl Display) -> Failure {
    Failure::invalid(format_args!("`{name}` is null"))
}

#[cold]
pub(super) fn unknown(name: &str, value: impl Display, kind: &str) -> Failure {
    Failure::invalid(format_args!("`{name}` is {value}, which is no {kind}"))
}

#[inline]
pub(super) fn check_array<T>(start: *const T, len: usize, name: impl Display) -> Result<()> {
    let size = len.checked_mul(size_of::<T>()).filter(|&size| size <= isize::MAX as usize);
    if start.is_null() {
        Err(null(name))
    } else if !start.is_aligned() {
        Err(Failure::invalid(format_args!("`{name}` is not aligned to {}", align_of::<T>())))
    } else if size.and_then(|size| start.addr().checked_add(size)).is_none() {
        Err(Failure::invalid(format_args!("`{name}` cannot be {len} elements long")))
    } else {
        Ok(())
    }
}

/// # Safety
/// Unless it is null, `start` points to `len` values that nothing writes during `'a`.
#[inline]
pub(super) unsafe fn array<'a, T>(
    start: *const T,
    len: usize,
    name: impl Display,
) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    check_array(start, len, name)?;
    // SAFETY: the check and the caller's promise.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// # Safety
/// Unless it is null, `start` points to `len` values that nothing else uses during `'a`.
#[inline]
pub(super) unsafe fn array_mut<'a, T>(
    start: *mut T,
    len: usize,
    name: impl Display,
) -> Result<&'a mut [T]> {
    if len == 0 {
        return Ok(&mut []);
    }
    check_array(start, len, name)?;
    // SAFETY: the check and the caller's promise.
    Ok(unsafe { slice::from_raw_parts_mut(start, len) })
}

/// `count` places for results, each of which is `blank` until the call has succeeded.
///
/// # Safety
/// As [`array_mut`].
pub(super) unsafe fn results<'a, T: Copy>(
    start: *mut T,
    count: usize,
    name: &str,
    blank: T,
) -> Result<&'a mut [T]> {
    // SAFETY: the caller's promise.
    let results = unsafe { array_mut(start, count, name) }?;
    results.fill(blank);
    Ok(results)
}

/// # Safety
/// Unless it is null, `start` is terminated text that lasts for `'a`.
pub(super) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    check_array(start, 1, name)?;
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(start) }.to_str();
    text.map_err(|error| Failure::invalid(format_args!("`{name}` is not UTF-8: {error}")))
}

/// A caller's sentence, made safe to print. Its quotes and backslashes are harmless, and stay.
pub(super) fn escaped(text: &str) -> String {
    let mut safe = String::new();
    for character in text.chars() {
        match character {
            '\'' | '"' | '\\' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

/// Writes as `snprintf` does, but never cuts a character in two.
///
/// # Safety
/// `text` has room for `capacity` bytes.
pub(super) unsafe fn write_text(
    value: impl Display,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut usize>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (room, value) =
        (unsafe { array_mut(text.cast::<u8>(), capacity, "text") }?, value.to_string());
    if let Some(most) = capacity.checked_sub(1) {
        let len = value.floor_char_boundary(most);
        room[..len].copy_from_slice(&value.as_bytes()[..len]);
        room[len] = 0;
    }
    if let Some(length) = length {
        *length = value.len();
    }
    Ok(())
}

/// `None` for a negative timeout, and for one that ends beyond what the clock can tell.
pub(super) fn deadline(timeout_ns: i64) -> Option<Instant> {
    Instant::now().checked_add(Duration::from_nanos(timeout_ns.try_into().ok()?))
}

/// [`deadline`], for a call that must be given one.
pub(super) fn deadline_or_never(timeout_ns: i64) -> Instant {
    deadline(timeout_ns).unwrap_or_else(wait::never)
}

/// Applies each setting that is not zero.
pub(super) fn apply<T, const N: usize>(options: T, settings: [Setting<T>; N]) -> T {
    let chosen = settings.into_iter().filter(|&(value, _)| value != 0);
    chosen.fold(options, |options, (value, set)| set(options, value))
}

type Setting<T> = (usize, fn(T, usize) -> T);

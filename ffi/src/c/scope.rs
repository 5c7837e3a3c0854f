//! Steps whose transfers borrow host memory until the step ends.

use std::ffi::{c_char, c_void};
use std::{mem, ptr};

use bufferry::{Destination, Scope, Source, Transfer};

use super::arguments::{required, text};
use super::call::{call, create, create_if_wanted};
use super::error::{Failure, Result};
use super::part::{Part, view_mut};
use super::release::Release;
use super::transfer::source;
use super::{
    BufferryBuffer, BufferryDownload, BufferryError, BufferryEvent, BufferryLiteral,
    BufferryManager, BufferryPart,
};
use crate::callbacks;

/// A step whose transfers never block, need no release callback, and are all over when it ends. They are staged, even
/// from or to pinned memory.
#[derive(Debug)]
pub struct BufferryScope(&'static Scope<'static, 'static>);

/// What a step does. `scope` lasts until it returns, and other threads may use it meanwhile. It returns null, or an
/// error for `bufferry_scope` to return.
pub type BufferryScopeBody = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        scope: *const BufferryScope,
    ) -> Option<Box<BufferryError>>,
>;

/// Runs `body` on the calling thread, and then waits for every transfer that it began through its scope. The error is
/// `body`'s, or else that of the first of them that failed. `label` names the step for profilers.
///
/// At the manager handle's deadline it cancels those transfers, and waits only until they have let go of what they
/// borrowed.
///
/// Ownership: the host memory of those transfers is the caller's again on return, after any error too.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_scope(
    manager: Option<&BufferryManager>,
    label: *const c_char,
    body: BufferryScopeBody,
    user_data: *mut c_void,
) -> Option<Box<BufferryError>> {
    call(|| {
        let (manager, body) = (&required(manager, "manager")?.0, required(body, "body")?);
        // SAFETY: the header's rules.
        let (label, mut failure) = (unsafe { text(label, "label") }?, None);
        let outcome = manager.scope(label, |scope| {
            // SAFETY: only lifetimes change, and C uses the handle only until `body` returns.
            unsafe {
                let handle = BufferryScope(mem::transmute::<&Scope, &Scope>(scope));
                failure = callbacks::run(body, (user_data, &raw const handle));
            }
            Ok(())
        });
        failure.map_or_else(|| Ok(outcome?), |error| Err(Failure(error)))
    })
}

/// # Safety
/// `literal` follows the header's rules, and its memory is unchanged until the scope has ended.
unsafe fn borrowed(literal: *const BufferryLiteral) -> Result<Source<'static>> {
    // SAFETY: the caller's promise, and there is no function to call.
    unsafe { source(literal, Release::new(None, ptr::null_mut())) }
}

/// A scope's download gives a refusal through its transfer.
fn unless_failed<T>(transfer: Transfer<T>) -> Result<Transfer<T>> {
    transfer.status().transpose()?;
    Ok(transfer)
}

/// As `bufferry_to_device` with a `release`, within a scope.
///
/// Ownership: the host memory stays unchanged until the scope has ended. The caller frees `*buffer`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_scope_to_device(
    scope: Option<&BufferryScope>,
    literal: *const BufferryLiteral,
    buffer: Option<&mut *mut BufferryBuffer>,
) -> Option<Box<BufferryError>> {
    create(buffer, "buffer", || {
        // SAFETY: the header's rules.
        let source = unsafe { borrowed(literal) }?;
        Ok(BufferryBuffer(required(scope, "scope")?.0.to_device(source)?))
    })
}

/// As `bufferry_to_device_into` with a `release`, within a scope. `done` may be null.
///
/// Ownership: the host memory stays unchanged until the scope has ended. The caller frees `*done`.
/// Threads: exclusive use of `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_scope_to_device_into(
    scope: Option<&BufferryScope>,
    literal: *const BufferryLiteral,
    buffer: *mut BufferryBuffer,
    part: *const BufferryPart,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create_if_wanted(done, || {
        // SAFETY: the header's rules.
        let (source, to) = unsafe { (borrowed(literal)?, view_mut(buffer, part)?) };
        Ok(required(scope, "scope")?.0.to_device_into(source, to)?.into())
    })
}

/// As `bufferry_from_device_async`, within a scope. `done` may be null. A download that is refused, or has already
/// failed, gives its error here, and is the scope's failure too.
///
/// Ownership: the host memory is the transfer's until the scope has ended. The caller frees `*done`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_scope_from_device_into(
    scope: Option<&BufferryScope>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    literal: *const BufferryLiteral,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create_if_wanted(done, || {
        // SAFETY: the header's rules, which leave the memory to the scope.
        let (part, to) =
            unsafe { (Part::with_cast(part, "part")?, BufferryLiteral::destination(literal)?) };
        let to = part.add_cast(Destination::from(to));
        Ok(unless_failed(required(scope, "scope")?.0.download(part.of(buffer)?, to))?.into())
    })
}

/// As `bufferry_download_begin`, within a scope. Errors are as in `bufferry_scope_from_device_into`.
///
/// Ownership: the caller frees `*download`, which may outlast the scope.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_scope_download(
    scope: Option<&BufferryScope>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    download: Option<&mut *mut BufferryDownload>,
) -> Option<Box<BufferryError>> {
    create(download, "download", || {
        // SAFETY: the header's rules.
        let part = unsafe { Part::with_cast(part, "part") }?;
        let to = part.add_cast(Destination::allocated());
        unless_failed(required(scope, "scope")?.0.download(part.of(buffer)?, to))
            .map(BufferryDownload)
    })
}

/// Makes the scope also wait for other work, such as a launch or a copy, and report its failure. It never cancels that.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_scope_watch(
    scope: Option<&BufferryScope>,
    event: Option<&BufferryEvent>,
) -> Option<Box<BufferryError>> {
    call(|| Ok(required(scope, "scope")?.0.watch(&required(event, "event")?.0)?))
}

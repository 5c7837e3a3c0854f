//! Downloads into the library's memory that do not block.

use bufferry::{Destination, Error, OwnedLiteral, Transfer};

use super::arguments::{deadline, required};
use super::call::{create, free};
use super::part::Part;
use super::{
    BufferryBuffer, BufferryError, BufferryEvent, BufferryManager, BufferryOwnedLiteral,
    BufferryPart,
};
use crate::wait;

/// A download whose value has yet to be taken.
#[derive(Debug)]
pub struct BufferryDownload(pub Transfer<OwnedLiteral>);

/// Like `bufferry_from_device`, but never blocks. It takes no host memory while it waits for a promised buffer.
///
/// Ownership: the caller frees `*download`, and may free `buffer` at once.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_download_begin(
    manager: Option<&BufferryManager>,
    buffer: Option<&BufferryBuffer>,
    part: *const BufferryPart,
    download: Option<&mut *mut BufferryDownload>,
) -> Option<Box<BufferryError>> {
    create(download, "download", || {
        // SAFETY: the header's rules.
        let part = unsafe { Part::with_cast(part, "part") }?;
        let to = part.add_cast(Destination::allocated());
        Ok(BufferryDownload(required(manager, "manager")?.0.try_download(part.of(buffer)?, to)?))
    })
}

/// The event that has the download's outcome, and can cancel it.
///
/// Ownership: the caller frees `*done`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_download_event(
    download: Option<&BufferryDownload>,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create(done, "done", || Ok(BufferryEvent(required(download, "download")?.0.event().clone())))
}

/// Waits for the value, and hands it out, once. After a timeout the download goes on.
///
/// Ownership: the caller frees `*owned`, and still `download`.
/// Threads: exclusive use of `download`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_download_take(
    download: Option<&mut BufferryDownload>,
    timeout_ns: i64,
    owned: Option<&mut *mut BufferryOwnedLiteral>,
) -> Option<Box<BufferryError>> {
    create(owned, "owned", || {
        let transfer = &mut required(download, "download")?.0;
        wait::until(transfer.event(), deadline(timeout_ns))?;
        Ok(transfer.take_back().ok_or(Error::Consumed)?.into())
    })
}

/// Frees a download and any value that it has. If that is yet to come, it is cancelled once nothing has its event.
///
/// Ownership: takes `download`.
/// Threads: exclusive use of `download`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_download_free(download: Option<Box<BufferryDownload>>) {
    free(download);
}

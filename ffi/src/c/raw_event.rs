//! Events that come from, or go to, a runtime's own streams.

use bufferry::{DefinitionEvent, Event, ExportedEvent, RawEvent, TransferManager};

use super::arguments::required;
use super::call::{create, free};
use super::{BufferryError, BufferryEvent, BufferryManager, BufferryStream};

/// Keeps a backend event alive.
#[derive(Debug)]
pub struct BufferryExportedEvent(pub ExportedEvent);

fn event_at(manager: &TransferManager, point: &Event) -> BufferryEvent {
    BufferryEvent(DefinitionEvent::from_event(manager.device(), point))
}

/// An event for the work that is now on `stream`, the runtime's own included.
///
/// Ownership: the caller frees `*event`.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_event_record(
    manager: Option<&BufferryManager>,
    stream: Option<&BufferryStream>,
    event: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create(event, "event", || {
        let (manager, stream) = (required(manager, "manager")?, required(stream, "stream")?);
        Ok(event_at(&manager.0, &stream.0.record().map_err(|error| error.cause)?))
    })
}

/// An event for the work that a runtime's `CUevent` stands for now. That was last recorded outside any graph capture.
/// On the host, `raw` can only come from `bufferry_event_export`.
///
/// Ownership: borrows; `raw` may be destroyed or recorded anew at once. The caller frees `*event`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_event_adopt(
    manager: Option<&BufferryManager>,
    raw: u64,
    event: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create(event, "event", || {
        let manager = &required(manager, "manager")?.0;
        required((raw != 0).then_some(()), "raw")?;
        // SAFETY: the caller vouches for the event.
        Ok(event_at(manager, &unsafe { manager.device().adopt_event(RawEvent(raw)) }?))
    })
}

/// Records a backend event on the manager's device that follows `event`, for a runtime to wait on. On CUDA `*raw` is
/// the `CUevent`. It tells of order, not outcome. The call blocks and refuses as `bufferry_event_hold_back` does.
///
/// Ownership: `*raw` lives until the caller frees `*exported`, and nobody else may record it.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_event_export(
    manager: Option<&BufferryManager>,
    event: Option<&BufferryEvent>,
    raw: Option<&mut u64>,
    exported: Option<&mut *mut BufferryExportedEvent>,
) -> Option<Box<BufferryError>> {
    create(exported, "exported", || {
        let (device, raw) = (required(manager, "manager")?.0.device(), required(raw, "raw")?);
        let point = required(event, "event")?.0.to_event(device)?;
        let exported = device.export_event(&point.into())?;
        *raw = exported.raw().0;
        Ok(BufferryExportedEvent(exported))
    })
}

/// Destroys the backend event. The waits for it that have been issued still hold.
///
/// Ownership: takes `exported`.
/// Threads: exclusive use of `exported`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_exported_event_free(exported: Option<Box<BufferryExportedEvent>>) {
    free(exported);
}

//! From a checkpoint's files to buffers.

use std::ffi::c_void;
use std::ptr;

use bufferry::{BufferViewMut, Load, ReadMode, Selection};

use super::arguments::{deadline, null, required, results, unknown};
use super::call::create_if_wanted;
use super::element::cast_type;
use super::error::{Failure, Result};
use super::part::Part;
use super::versioned::Versioned;
use super::{
    BufferryBuffer, BufferryCheckpoint, BufferryError, BufferryEvent, BufferryManager,
    BufferryOnProgress, BufferryPart, BufferryRegion, BufferryShape, BufferryText, progress,
};

/// Which tensors an entry of a load wants.
pub type BufferrySelection = i64;
/// All of them, in the checkpoint's own shape. It takes no names.
pub const BUFFERRY_SELECT_ALL: BufferrySelection = 1;
/// The one that is named, as an array.
pub const BUFFERRY_SELECT_TENSOR: BufferrySelection = 2;
/// Those that are named, as a tuple.
pub const BUFFERRY_SELECT_TUPLE: BufferrySelection = 3;

/// Some tensors of a checkpoint, and where they go.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryLoadEntry {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// That of the device that they go to.
    pub manager: *const BufferryManager,
    /// Which they are.
    pub selection: BufferrySelection,
    /// Their names.
    pub names: *const BufferryText,
    /// How many there are.
    pub name_count: usize,
    /// Slices, windows or indices of one tensor, each a region of the one before. The other rows are not read.
    pub regions: *const BufferryRegion,
    /// How many there are.
    pub region_count: usize,
    /// Zero, or a `BufferryType` to cast floating-point tensors to, as in `BufferryLiteral`.
    pub cast: i64,
    /// Null, or for one tensor in new memory, an array of the same rank whose layout it takes.
    pub layout: *const BufferryShape,
    /// Null for new memory, or a buffer to overwrite after all earlier work on it. The layouts may differ.
    pub buffer: *mut BufferryBuffer,
    /// The part of that buffer, or null for all of it.
    pub part: *const BufferryPart,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferryLoadEntry {}

/// How a load reads its files.
pub type BufferryReadMode = i64;
/// Buffered reads, except for a large file that is not in the page cache and that direct reads prove faster for.
pub const BUFFERRY_READ_AUTO: BufferryReadMode = 0;
/// Through the page cache, which then has the file for the next load or for other processes.
pub const BUFFERRY_READ_BUFFERED: BufferryReadMode = 1;
/// Past the page cache, wherever the file system allows it.
pub const BUFFERRY_READ_DIRECT: BufferryReadMode = 2;

/// The choices of a whole load. Zero gives each its default.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferryLoadOptions {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// How to read.
    pub read_mode: BufferryReadMode,
    /// It may be null.
    pub on_progress: BufferryOnProgress,
    /// What that is given.
    pub user_data: *mut c_void,
}

// SAFETY: it is all words, and the function may be null.
unsafe impl Versioned for BufferryLoadOptions {}

fn to_read_mode(mode: BufferryReadMode) -> Result<ReadMode> {
    match mode {
        BUFFERRY_READ_AUTO => Ok(ReadMode::Auto),
        BUFFERRY_READ_BUFFERED => Ok(ReadMode::Buffered),
        BUFFERRY_READ_DIRECT => Ok(ReadMode::Direct),
        _ => Err(unknown("options.read_mode", mode, "BufferryReadMode")),
    }
}

impl BufferryLoadEntry {
    /// # Safety
    /// It follows the header's rules.
    unsafe fn to_selection(self, name: &str) -> Result<Selection> {
        // SAFETY: the caller's promise.
        let (names, regions, layout) = unsafe {
            let names = BufferryText::names(self.names, self.name_count, name)?;
            let regions = BufferryRegion::list(self.regions, self.region_count, name)?;
            (names, regions, self.layout.as_ref())
        };
        let selection = match (self.selection, &*names) {
            (BUFFERRY_SELECT_ALL, []) => Selection::all(),
            (BUFFERRY_SELECT_TENSOR, &[tensor]) => Selection::tensor(tensor),
            (BUFFERRY_SELECT_TUPLE, _) => Selection::tuple(names),
            (BUFFERRY_SELECT_ALL | BUFFERRY_SELECT_TENSOR, _) => {
                return Err(Failure::invalid(format_args!(
                    "`{name}.name_count` is {}, but BUFFERRY_SELECT_ALL takes no name and BUFFERRY_SELECT_TENSOR one",
                    names.len()
                )));
            }
            (other, _) => {
                return Err(unknown(&format!("{name}.selection"), other, "BufferrySelection"));
            }
        };
        let selection = regions.iter().fold(selection, Selection::region);
        let selection = cast_type(self.cast, name)?.into_iter().fold(selection, Selection::cast);
        let Some(BufferryShape(shape)) = layout else { return Ok(selection) };
        let array = shape
            .as_array()
            .ok_or_else(|| unknown(&format!("{name}.layout"), shape.brief(), "array"))?;
        Ok(selection.layout(array.layout().clone()))
    }

    /// # Safety
    /// It follows the header's rules, and the call has exclusive use of its part for as long as `load` lasts.
    unsafe fn add_to(self, load: &mut Load<'_>, name: &str) -> Result<()> {
        // SAFETY: the caller's promise.
        let (manager, selection, buffer) =
            unsafe { (self.manager.as_ref(), self.to_selection(name)?, self.buffer.as_ref()) };
        let manager = &manager.ok_or_else(|| null(format_args!("{name}.manager")))?.0;
        let added = match buffer {
            None if self.part.is_null() => load.add(manager, selection).map(drop),
            None => return Err(null(format_args!("{name}.buffer"))),
            Some(buffer) => {
                // SAFETY: the caller's promise. Other entries may name the same buffer, so no `&mut` is made of it.
                // Where they overlap, the load orders their writes as it would those of two calls.
                let (part, whole) = unsafe {
                    (
                        Part::new(self.part, &format!("{name}.part"))?,
                        BufferViewMut::shared(&buffer.0),
                    )
                };
                load.add_into(manager, selection, part.of_mut(whole).map_err(Failure::about(name))?)
            }
        };
        added.map_err(Failure::about(name))
    }
}

/// Starts to load `count` entries, at least one, on any number of devices. The files are read once, in order, and each
/// leaf is ready as soon as its own tensor has landed. A tensor that fails spoils only its own leaves. Where entries
/// overlap in a buffer, they are written in their order. `options` may be null.
///
/// `buffers` has a place for each entry, which gets its new buffer or else null. It may be null if no entry is for new
/// memory. The buffers can be used at once. The call blocks only as `bufferry_buffer_allocate` does.
///
/// `done`, which may be null, has the first failure once every tensor has had its turn, and can be cancelled. If the
/// load is still reading after `timeout_ns`, it is cancelled, and `*done` has `BUFFERRY_TIMED_OUT`.
///
/// Ownership: the caller frees each new buffer, and `*done`. `user_data` lasts as `BufferryOnProgress` says.
/// Threads: exclusive use of each entry's `part`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_load(
    checkpoint: Option<&BufferryCheckpoint>,
    entries: *const BufferryLoadEntry,
    count: usize,
    options: *const BufferryLoadOptions,
    timeout_ns: i64,
    buffers: *mut *mut BufferryBuffer,
    done: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    create_if_wanted(done, || {
        let (deadline, places) = (deadline(timeout_ns), if buffers.is_null() { 0 } else { count });
        // SAFETY: the header's rules.
        let (buffers, entries, options) = unsafe {
            let buffers = results(buffers, places, "buffers", ptr::null_mut())?;
            let entries = Versioned::read_all(entries, count, "entries")?;
            (buffers, entries, Versioned::read_or_default(options, "options")?)
        };
        if buffers.is_empty() && entries.iter().any(|entry| entry.buffer.is_null()) {
            return Err(null("buffers"));
        }
        let mut load = Load::new(required(checkpoint, "checkpoint")?.get());
        load.read_mode(to_read_mode(options.read_mode)?);
        if let Some(deadline) = deadline {
            load.deadline(deadline);
        }
        // SAFETY: the header's rules. The load drops it before its outcome, or before this returns an error.
        if let Some(tell) = unsafe { progress::callback(options.on_progress, options.user_data) } {
            load.on_progress(tell);
        }
        for (position, entry) in entries.iter().enumerate() {
            // SAFETY: the header's rules.
            unsafe { entry.add_to(&mut load, &format!("entries[{position}]")) }?;
        }

        let (new, transfer) = load.start()?;
        let places = buffers.iter_mut().zip(&entries).filter(|(_, entry)| entry.buffer.is_null());
        for ((place, _), buffer) in places.zip(new) {
            *place = Box::into_raw(Box::new(BufferryBuffer(buffer)));
        }
        Ok(transfer.into())
    })
}

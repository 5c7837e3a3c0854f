//! From buffers to a checkpoint's files.

use std::ffi::{c_char, c_void};
use std::path::Path;
use std::ptr;

use bufferry::{BufferView, Save, TransferManager};

use super::arguments::{array, deadline, null, unknown};
use super::call::create;
use super::error::{Failure, Result};
use super::group::{to_read, views};
use super::part::Part;
use super::text::read_path;
use super::versioned::Versioned;
use super::{
    BufferryBuffer, BufferryBufferView, BufferryError, BufferryEvent, BufferryGroup,
    BufferryManager, BufferryMetadata, BufferryOnProgress, BufferryPart, BufferryText, progress,
};

/// Tensors to save: the leaves of one buffer, or one tensor that is split among a group's devices. The fields of the
/// other kind stay zero.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferrySaveEntry {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// One for each leaf of the part, or one for the split tensor.
    pub names: *const BufferryText,
    /// How many there are.
    pub name_count: usize,
    /// That of the buffer's device.
    pub manager: *const BufferryManager,
    /// The buffer.
    pub buffer: *const BufferryBuffer,
    /// Its part, or null for all of it.
    pub part: *const BufferryPart,
    /// The devices that the tensor is split among.
    pub group: *const BufferryGroup,
    /// One for each of them.
    pub shards: *const BufferryBufferView,
    /// How many there are.
    pub shard_count: usize,
    /// The axis that it is split along.
    pub axis: usize,
}

// SAFETY: it is all words.
unsafe impl Versioned for BufferrySaveEntry {}

/// What a save writes at its path.
pub type BufferryFormat = i64;
/// One safetensors file.
pub const BUFFERRY_FORMAT_SAFETENSORS: BufferryFormat = 0;
/// A folder of safetensors files and their index.
pub const BUFFERRY_FORMAT_SHARDS: BufferryFormat = 1;
/// A stored literal, which keeps any tree and has checksums. It takes one buffer, with no names and no metadata.
pub const BUFFERRY_FORMAT_STORED_LITERAL: BufferryFormat = 2;

/// The choices of a whole save. Zero gives each its default.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferrySaveOptions {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// What to write.
    pub format: BufferryFormat,
    /// `BUFFERRY_FORMAT_SHARDS` needs this, and no other format takes it. Each file has at most so many bytes of
    /// tensors, or one tensor that is longer.
    pub shard_bytes: u64,
    /// What goes in each safetensors file's `__metadata__`. The last of a repeated key counts.
    pub metadata: *const BufferryMetadata,
    /// How many entries that has.
    pub metadata_count: usize,
    /// It may be null.
    pub on_progress: BufferryOnProgress,
    /// What that is given.
    pub user_data: *mut c_void,
}

// SAFETY: it is all words, and the function may be null.
unsafe impl Versioned for BufferrySaveOptions {}

impl BufferrySaveEntry {
    fn is_split(&self) -> bool {
        !self.group.is_null() || !self.shards.is_null() || self.shard_count != 0 || self.axis != 0
    }

    /// # Safety
    /// It follows the header's rules, and its handles last for `'a`.
    unsafe fn to_view<'a>(self, name: &str) -> Result<(&'a TransferManager, BufferView<'a>)> {
        // SAFETY: the caller's promise.
        let (manager, buffer, part) = unsafe {
            let part = Part::new(self.part, &format!("{name}.part"))?;
            (self.manager.as_ref(), self.buffer.as_ref(), part)
        };
        let manager = manager.ok_or_else(|| null(format_args!("{name}.manager")))?;
        let buffer = buffer.ok_or_else(|| null(format_args!("{name}.buffer")))?;
        Ok((&manager.0, to_read(buffer, part).map_err(Failure::about(name))?))
    }

    /// # Safety
    /// It follows the header's rules, and its handles last as long as `save`.
    unsafe fn add_to(self, save: &mut Save<'_>, name: &str) -> Result<()> {
        // SAFETY: the caller's promise.
        let names = unsafe { BufferryText::names(self.names, self.name_count, name) }?;
        if !self.is_split() {
            // SAFETY: the caller's promise.
            let (manager, from) = unsafe { self.to_view(name) }?;
            return save.add(manager, from, names).map(drop).map_err(Failure::about(name));
        }
        let has_buffer = !self.manager.is_null() || !self.buffer.is_null() || !self.part.is_null();
        let (&[tensor], false) = (&*names, has_buffer) else {
            return Err(Failure::invalid(format_args!(
                "`{name}` is a split tensor, so it takes one name, and no manager, buffer or part"
            )));
        };
        // SAFETY: the caller's promise.
        let (group, from) = unsafe {
            let from = views(self.shards, self.shard_count, &format!("{name}.shards"), to_read)?;
            (self.group.as_ref(), from)
        };
        let group = &group.ok_or_else(|| null(format_args!("{name}.group")))?.group;
        save.add_split(group, from, self.axis, tensor).map(drop).map_err(Failure::about(name))
    }
}

/// A save of the entries, in the format that `options` ask for.
///
/// # Safety
/// The entries follow the header's rules, and their handles last for `'a`.
unsafe fn gather<'a>(
    path: &Path,
    entries: &[BufferrySaveEntry],
    options: &BufferrySaveOptions,
) -> Result<Save<'a>> {
    let mut save = match (options.format, options.shard_bytes) {
        (BUFFERRY_FORMAT_SAFETENSORS, 0) => Save::safetensors(path),
        (BUFFERRY_FORMAT_SHARDS, most @ 1..) => Save::shards(path, most),
        (BUFFERRY_FORMAT_STORED_LITERAL, 0) => match entries {
            [tree] if tree.name_count == 0 && !tree.is_split() => {
                // SAFETY: the caller's promise.
                let (manager, from) = unsafe { tree.to_view("entries[0]") }?;
                return Ok(Save::stored_literal(path, manager, from));
            }
            _ => return Err(Failure::invalid("a stored literal takes one buffer, with no names")),
        },
        (BUFFERRY_FORMAT_SAFETENSORS..=BUFFERRY_FORMAT_STORED_LITERAL, most) => {
            return Err(Failure::invalid(format_args!(
                "`options.shard_bytes` is {most}, but BUFFERRY_FORMAT_SHARDS needs it and no other format takes it"
            )));
        }
        (other, _) => return Err(unknown("options.format", other, "BufferryFormat")),
    };
    for (position, entry) in entries.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { entry.add_to(&mut save, &format!("entries[{position}]")) }?;
    }
    Ok(save)
}

/// Creates new files, and starts to fill them from `count` entries, at least one, on any number of devices. It waits
/// for no buffer. `path` keeps its earlier checkpoint until the new one is whole and on disk, also if the process is
/// killed. Null `options` give one safetensors file.
///
/// `released`, which may be null, says when the buffers have been read. Later writes to them wait for that by
/// themselves. `durable` says when the new checkpoint is in place and on disk. Until it is in place, cancelling
/// `*durable` leaves the earlier one. So does the end of `timeout_ns`, after which it has `BUFFERRY_TIMED_OUT`.
///
/// Ownership: the caller frees both events, and may free the buffers at once. `user_data` lasts as
/// `BufferryOnProgress` says.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_save(
    path: *const c_char,
    entries: *const BufferrySaveEntry,
    count: usize,
    options: *const BufferrySaveOptions,
    timeout_ns: i64,
    mut released: Option<&mut *mut BufferryEvent>,
    durable: Option<&mut *mut BufferryEvent>,
) -> Option<Box<BufferryError>> {
    if let Some(released) = &mut released {
        **released = ptr::null_mut();
    }
    create(durable, "durable", || {
        let deadline = deadline(timeout_ns);
        // SAFETY: the header's rules.
        let (mut save, metadata, tell) = unsafe {
            let options = Versioned::read_or_default(options, "options")?;
            let entries = Versioned::read_all(entries, count, "entries")?;
            let metadata = array(options.metadata, options.metadata_count, "options.metadata")?;
            // The save drops it before its outcome, or before this returns an error.
            let tell = progress::callback(options.on_progress, options.user_data);
            (gather(read_path(path)?, &entries, &options)?, metadata, tell)
        };
        for (position, BufferryMetadata { key, value }) in metadata.iter().enumerate() {
            // SAFETY: the header's rules.
            unsafe {
                let key = key.read(format_args!("options.metadata[{position}].key"))?;
                save.metadata(key, value.read(format_args!("options.metadata[{position}].value"))?);
            }
        }
        if let Some(deadline) = deadline {
            save.deadline(deadline);
        }
        if let Some(tell) = tell {
            save.on_progress(tell);
        }

        let saving = save.start()?;
        if let Some(released) = released {
            *released = Box::into_raw(Box::new(BufferryEvent(saving.released)));
        }
        Ok(saving.durable.into())
    })
}

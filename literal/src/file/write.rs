//! Writing a stored literal to a stream or, atomically, to a path.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use bufferry_shape::Shape;

use super::{StoredLiteralError as Error, format};
use crate::{Leaf, Literal, OwnedLiteral, dense};

impl Literal<'_> {
    /// Saves this value as a stored-literal file.
    ///
    /// It is written beside `path`, synced and then renamed, so `path` holds either what it held
    /// or the whole new file. A symbolic link is followed, and a replaced file keeps its
    /// permissions. A pipe or a device is written in place.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        replace_file(path, |file| self.write_to(file)).map_err(|error| error.at_path(path))
    }

    /// Writes this value as a stored-literal file to any stream, and flushes it.
    pub fn write_to(&self, writer: impl Write) -> Result<(), Error> {
        self.check_dynamic_sizes()?;
        let leaves = || self.shape().leaves().iter().zip(self.leaves());
        let front = format::encode_front(self, || leaves().map(checksum).collect())?;
        let mut writer = BufWriter::new(writer);
        writer.write_all(&front)?;
        for (shape, leaf) in leaves() {
            for_each_padded_run(shape, leaf, |run| Ok(writer.write_all(run)?))?;
        }
        Ok(writer.flush()?)
    }
}

impl OwnedLiteral {
    /// Saves this value as a stored-literal file. See [`Literal::save`].
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.as_literal().save(path)
    }

    /// Writes this value as a stored-literal file to any stream, and flushes it.
    pub fn write_to(&self, writer: impl Write) -> Result<(), Error> {
        self.as_literal().write_to(writer)
    }
}

fn checksum((shape, leaf): (&Shape, &Leaf<'_>)) -> Result<u32, Error> {
    let mut hasher = crc32fast::Hasher::new();
    for_each_padded_run(shape, leaf, |run| {
        hasher.update(run);
        Ok(())
    })?;
    Ok(hasher.finalize())
}

fn for_each_padded_run(
    shape: &Shape,
    leaf: &Leaf<'_>,
    mut visit: impl FnMut(&[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    dense::for_each_run(shape, leaf, &mut visit)?;
    visit(format::padding(format::payload_length(shape)))
}

fn replace_file(path: &Path, write: impl FnOnce(&File) -> Result<(), Error>) -> Result<(), Error> {
    let (target, permissions) = match fs::metadata(path) {
        // Renaming would put a file in the place of the pipe or the device.
        Ok(old) if !old.is_file() => return write(&File::options().write(true).open(path)?),
        Ok(old) => (fs::canonicalize(path)?, Some(old.permissions())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => (std::path::absolute(path)?, None),
        Err(error) => return Err(error.into()),
    };
    let folder = target.parent().unwrap_or(&target);
    // Created as any new file is, since a temporary file would be its owner's alone.
    let temporary = tempfile::Builder::new()
        .prefix(".bufferry-")
        .make_in(folder, |path| File::create_new(path))?;
    if let Some(permissions) = permissions {
        temporary.as_file().set_permissions(permissions)?;
    }
    write(temporary.as_file())?;
    temporary.as_file().sync_all()?;
    temporary.persist(&target).map_err(io::Error::from)?;
    // The new file is in place. Not every system can sync a folder to make that durable at once.
    _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

//! Writing a stored literal to a stream or to a path.

use std::io::{BufWriter, Write};
use std::path::Path;

use bufferry_shape::Shape;

use super::replace::Replacement;
use super::{StoredLiteralError as Error, format};
use crate::{Leaf, Literal, OwnedLiteral, dense};

impl Literal<'_> {
    /// Saves this value as a stored-literal file.
    ///
    /// It is written beside `path`, synced and then renamed, so `path` holds either what it held
    /// or the whole new file. A symbolic link is followed. A file that the caller may not write is
    /// refused, and one that is replaced keeps its owner, group, mode and ACL.
    ///
    /// A pipe or a device is written in place. So is a mount point, or a file whose owner the caller
    /// cannot give to a new one, once the whole new file is on disk beside it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let save = || {
            let replacement = Replacement::begin(path)?;
            self.write_to(replacement.file())?;
            Ok(replacement.commit()?)
        };
        save().map_err(|error: Error| error.at_path(path))
    }

    /// Writes this value as a stored-literal file to any stream, and flushes it.
    pub fn write_to(&self, writer: impl Write) -> Result<(), Error> {
        self.check_values()?;
        let leaves = || self.shape().leaves().iter().zip(self.leaves());
        let sizes = self.leaves().iter().flat_map(|leaf| leaf.dynamic_sizes().unwrap_or_default());
        let checksums = || leaves().map(checksum).collect();
        let front = format::encode_front(self.shape(), sizes.copied().collect(), checksums)?;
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

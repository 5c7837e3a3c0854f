//! Compares a leaf with plain reads of its file, a piece at a time.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use bufferry::relayout::{Plan, Workers};
use bufferry::{ArrayShape, BufferView, Layout, LiteralMut, StoredTensor, TransferManager};

use crate::common::Result;

/// A multiple of 8, so that packed elements fill whole bytes.
const PIECE_ELEMENTS: usize = 1 << 18;

/// The leaf has these `rows` of the tensor, or else all of it, in the file's dimension order.
pub fn compare(
    manager: &TransferManager,
    leaf: &BufferView<'_>,
    tensor: &StoredTensor,
    rows: Option<Range<usize>>,
) -> Result<()> {
    let about = |problem: &dyn std::fmt::Display| {
        format!("{:?}: tensor {:?}: {problem}", tensor.path(), tensor.name())
    };
    match is_same(manager, leaf, tensor, rows) {
        Ok(true) => Ok(()),
        Ok(false) => Err(about(&"the device has other bytes than the file").into()),
        Err(error) => Err(about(&error).into()),
    }
}

fn is_same(
    manager: &TransferManager,
    leaf: &BufferView<'_>,
    tensor: &StoredTensor,
    rows: Option<Range<usize>>,
) -> Result<bool> {
    let arrays = tensor.shape().as_array().zip(leaf.shape().as_array());
    let Some((stored, loaded)) = arrays.filter(|(_, loaded)| loaded.element_count() > 0) else {
        return Ok(true);
    };
    let bytes = tensor.bytes();
    let bits = (bytes.end - bytes.start) as usize * 8 / stored.element_count();
    let first =
        rows.map_or(0, |rows| rows.start * (stored.element_count() / stored.dimensions()[0]));
    let mut file = File::open(tensor.path())?;
    file.seek(SeekFrom::Start(bytes.start + (first * bits / 8) as u64))?;

    for start in (0..loaded.element_count()).step_by(PIECE_ELEMENTS) {
        let count = PIECE_ELEMENTS.min(loaded.element_count() - start);
        let mut elements = vec![0; count * bits / 8];
        file.read_exact(&mut elements)?;
        if bits < 8 {
            let bit = |at: usize| elements[at / 8] >> (at % 8) & 1;
            let element = |at: usize| (0..bits).map(|low| bit(at * bits + low) << low).sum();
            elements = (0..count).map(element).collect();
        }
        let wanted = as_on_device(&elements, stored, loaded, count)?;
        let (at, mut found) =
            (start * loaded.device_element_bits() as usize / 8, vec![0u8; wanted.len()]);
        let piece = leaf.bytes(at..at + wanted.len())?;
        manager.from_device_into(piece, &mut LiteralMut::array(&mut found, [wanted.len()])?)?;
        if found != wanted {
            return Ok(false);
        }
    }
    Ok(true)
}

/// So many elements of `stored`, cast and packed as `loaded` has them.
fn as_on_device(
    elements: &[u8],
    stored: &ArrayShape,
    loaded: &ArrayShape,
    count: usize,
) -> Result<Vec<u8>> {
    let packing = Layout::row_major(1)
        .with_element_size_in_bits(loaded.layout().element_size_in_bits().unwrap_or(0));
    let device = ArrayShape::new(loaded.element_type(), [count])?.with_layout(packing)?;
    let plan = Plan::casting(&ArrayShape::new(stored.element_type(), [count])?, None, &device)?;
    let mut bytes = vec![0; plan.device_len()];
    plan.encode(elements, 0..plan.device_len(), &mut bytes, &Workers::serial())?;
    Ok(bytes)
}

//! Loads and saves, for the device's faults. `tests/checkpoints` sweeps those of the files.

use bufferry::{Checkpoint, Layout, Literal, Load, OwnedLiteral, Result, Save, Selection, Tile};
use tempfile::NamedTempFile;

use super::operations::{fresh, tree};
use super::{Operation, Outcomes, Pair};
use crate::rig::{bytes_of, shape};

pub(super) const ALL: &[(&str, Operation)] =
    &[("load", load), ("load with a relayout", load_with_a_relayout), ("save", save)];

fn stored(value: &Literal<'_>) -> Checkpoint {
    let file = NamedTempFile::new().unwrap();
    value.write_to(&file).unwrap();
    Checkpoint::open(file.path()).unwrap()
}

/// The other device's copy is whole whatever this one's fate, although it may pass through this one's staging.
fn load(Pair { near, far }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let data = fresh();
    let mut load = Load::new(&stored(&tree(&data)));
    load.add(near, Selection::all())?;
    load.add(far, Selection::all())?;
    let (buffers, transfer) = load.start()?;
    outcomes.expect_in(near, &buffers[0], &data);
    outcomes.expect_in(far, &buffers[1], &data);
    transfer.wait()
}

fn load_with_a_relayout(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (data, padded) = (fresh(), Layout::row_major(2).with_tiles([Tile::new([8, 64])]));
    let checkpoint = stored(&Literal::array(&data, [60, 50])?);
    outcomes.expect_in(near, &near.load(&checkpoint, Selection::all().layout(padded))?, &data);
    Ok(())
}

fn save(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (data, file) = (fresh(), NamedTempFile::new().unwrap());
    let (plain, padded) =
        (Literal::array(&data[..1500], [1500])?, Literal::array(&data[1500..], [30, 50])?);
    let mut buffer = near.allocate(&shape("(u8[1500], u8[30,50]{1,0:T(8,64)})"))?;
    near.to_device_into(Literal::tuple([plain, padded])?, &mut buffer)?;
    let saving = Save::stored_literal(file.path(), near, &buffer).start()?;
    match outcomes.note(saving.durable.wait()) {
        Some(()) => assert!(bytes_of(&OwnedLiteral::load(file.path()).unwrap()) == data),
        None => assert_eq!(file.path().metadata().unwrap().len(), 0),
    }
    saving.released.wait()
}

//! A model to load when none is named.

use bufferry::{Checkpoint, OwnedLiteral, PrimitiveType, Save, Shape, TransferManager};
use tempfile::TempDir;

use crate::common::Result;

const WIDTH: usize = 384;

/// An embedding and six blocks, each with a few large matrices among many small vectors. It is saved in a folder that
/// goes with the guard.
pub fn checkpoint(manager: &TransferManager) -> Result<(Checkpoint, TempDir)> {
    let mut tensors = vec![
        ("embedding".to_owned(), Shape::array(PrimitiveType::BF16, [32_000, WIDTH])?),
        ("step".to_owned(), Shape::scalar(PrimitiveType::S64)),
    ];
    let layers = [("qkv", 1, 3), ("attention", 1, 1), ("up", 1, 4), ("down", 4, 1)];
    for (block, (layer, inputs, outputs)) in (0..6).flat_map(|block| layers.map(|it| (block, it))) {
        let (inputs, outputs) = (inputs * WIDTH, outputs * WIDTH);
        for (part, sizes) in
            [("norm", &[inputs][..]), ("weight", &[inputs, outputs]), ("bias", &[outputs])]
        {
            tensors.push((
                format!("blocks.{block}.{layer}.{part}"),
                Shape::array(PrimitiveType::F32, sizes)?,
            ));
        }
    }
    let (names, shapes): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
    let (mut model, mut random) =
        (OwnedLiteral::zeroed(&Shape::tuple(shapes)?)?, fastrand::Rng::with_seed(1));
    model.leaves_mut().for_each(|leaf| random.fill(leaf.into_bytes()));

    let (buffer, folder) = (manager.to_device(model)?, TempDir::new()?);
    let mut save = Save::shards(folder.path(), 32 << 20);
    save.add(manager, &buffer, names)?;
    save.start()?.durable.wait()?;
    Ok((Checkpoint::open(folder.path())?, folder))
}

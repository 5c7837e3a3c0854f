//! The `sweep` group: one setting at a time, with the others at their defaults.

use anyhow::Result;
use bufferry::{LiteralMut, Shape, ShapedBuffer, TransferManager, TransferOptions};
use bufferry_benches::HostTree;
use bufferry_benches::shapes::{resnet18, vector, vectors};

use crate::Options;
use crate::race::Race;

type Settings = Vec<(String, TransferOptions)>;

pub fn run(options: &Options) -> Result<()> {
    let defaults = TransferOptions::default;
    // A chunk is at most an eighth of the staging memory.
    let chunk =
        |bytes: usize| defaults().chunk_bytes(bytes).staging_bytes((8 * bytes).max(64 << 20));
    let chunks = in_kibi("chunk", &[256, 512, 1 << 10, 2 << 10, 4 << 10, 8 << 10, 16 << 10], chunk);
    let small = in_kibi("small_leaf", &[0, 16, 64, 256, 1 << 10, 4 << 10], |bytes| {
        defaults().small_leaf_bytes(bytes)
    });
    let cores = std::thread::available_parallelism()?.get();
    let counts = [1, 2, 4, 6, 8, 12, 16, 32].into_iter().filter(|&count| count <= cores);
    let threads: Settings =
        counts.map(|count| (format!("threads={count}"), defaults().threads(count))).collect();

    let (large, medium) = (vector(256 << 20)?, vector(16 << 20)?);
    let (matrix, transposed) = ("f32[8192,8192]".parse()?, "f32[8192,8192]{0,1}".parse()?);
    for (setting, settings) in [("chunk", &chunks), ("threads", &threads)] {
        sweep(&format!("sweep {setting} 256MiB"), &large, &large, settings, options)?;
        sweep(&format!("sweep {setting} 16MiB"), &medium, &medium, settings, options)?;
        sweep(
            &format!("sweep {setting} 256MiB transposed"),
            &matrix,
            &transposed,
            settings,
            options,
        )?;
    }
    for (name, tree) in [
        ("512x32KiB", vectors(512, 32 << 10)?),
        ("128x128KiB", vectors(128, 128 << 10)?),
        ("32x512KiB", vectors(32, 512 << 10)?),
        ("resnet18", resnet18()?),
    ] {
        sweep(&format!("sweep small leaf {name}"), &tree, &tree, &small, options)?;
    }
    Ok(())
}

fn in_kibi(name: &str, values: &[usize], set: impl Fn(usize) -> TransferOptions) -> Settings {
    values.iter().map(|kibi| (format!("{name}={kibi}KiB"), set(kibi << 10))).collect()
}

struct Targets<'a> {
    /// One for each setting, which decides how its leaves share memory.
    buffers: Vec<ShapedBuffer>,
    back: LiteralMut<'a>,
}

fn sweep(
    case: &str,
    host: &Shape,
    on_device: &Shape,
    settings: &Settings,
    options: &Options,
) -> Result<()> {
    if !options.wants(case) {
        return Ok(());
    }
    let (shape, on_device) = (&options.shrink_shape(host)?, options.shrink_shape(on_device)?);
    let (host, mut back) = (HostTree::random(shape, 0), HostTree::random(shape, 1));
    let (source, device) = (&host.literal()?, options.open_device()?);
    let managers = settings
        .iter()
        .map(|(_, each)| TransferManager::with_options(device.clone(), each.clone()));
    let managers = managers.collect::<Result<Vec<_>, _>>()?;
    let buffers =
        managers.iter().map(|manager| manager.allocate(&on_device)).collect::<Result<_, _>>()?;
    let targets = &mut Targets { buffers, back: back.literal_mut()? };

    let [mut up, mut down] =
        ["up", "down"].map(|way| Race::<Targets>::new(format!("{case} {way}"), host.bytes()));
    for (i, ((name, _), manager)) in settings.iter().zip(&managers).enumerate() {
        up.add(name, move |to| Ok(manager.to_device_into(source, &mut to.buffers[i])?.wait()?));
        down.add(name, move |to| Ok(manager.from_device_into(&to.buffers[i], &mut to.back)?));
    }
    up.run(targets, options)?;
    down.run(targets, options)?;
    managers
        .iter()
        .zip(&targets.buffers)
        .try_for_each(|(manager, buffer)| host.check(manager, buffer))
}

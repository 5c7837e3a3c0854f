//! The `blocks` group: scattered blocks, a buffer with a long history, and the work of the GPU's kernel.

mod history;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bufferry::PrimitiveType::F32;
use bufferry::{
    Destination, Literal, Operation, OwnedLiteral, Region, Route, Shape, ShapedBuffer, Source,
    TransferManager,
};
use bufferry_benches::Bytes;

use crate::Options;
use crate::goal::Goal::{self, Speed, Time};
use crate::race::Race;
use crate::raw::{Memory, RawTree};

const BLOCKS: usize = 4096;
const BLOCK_BYTES: usize = 16 << 10;

struct Bench<'a> {
    manager: TransferManager,
    options: &'a Options,
}

/// Some rows of an `f32` matrix on the host, and as many of a matrix on the device.
struct Case<'a> {
    name: &'a str,
    memory: Memory,
    host: Side,
    device: Side,
    /// Those that hold on a GPU.
    goals: &'a [Goal],
}

#[derive(Clone)]
struct Side {
    shape: Shape,
    rows: Vec<usize>,
}

impl Side {
    fn whole(shape: Shape) -> Self {
        let rows = shape.as_array().map_or(0, |array| array.dimensions()[0]);
        Self { shape, rows: (0..rows).collect() }
    }

    /// Half of the rows, in no order.
    fn scattered(shape: Shape, seed: u64) -> Self {
        let mut side = Self::whole(shape);
        fastrand::Rng::with_seed(seed).shuffle(&mut side.rows);
        side.rows.truncate(side.rows.len() / 2);
        side
    }

    fn region(&self) -> Region {
        Region::indices(0, &self.rows)
    }
}

struct Targets {
    buffer: ShapedBuffer,
    /// The transfer has it while a download runs.
    back: Option<OwnedLiteral>,
    yardstick: Yardstick,
}

enum Yardstick {
    /// The host's matrix and the device's, for a loop of memcpy.
    Loop(Bytes, Bytes),
    /// One copy of as many pinned bytes.
    Raw(RawTree),
}

pub fn run(options: &Options) -> Result<()> {
    let bench = Bench { manager: TransferManager::new(options.open_device()?), options };
    // Otherwise it would load during the first rounds.
    bench.manager.device().kernels();
    let blocks = |count| Shape::array(F32, [count, BLOCK_BYTES / size_of::<f32>()]);
    let count = options.shrink(BLOCKS);
    let (dense, pool) = (Side::whole(blocks(count)?), blocks(2 * count)?);
    let goals = &[Speed("raw_pinned", 0.85)][..];
    for (name, memory, host, goals) in [
        ("blocks 4096x16KiB pageable", Memory::Pageable, dense.clone(), &[][..]),
        ("blocks 4096x16KiB pinned", Memory::Pinned, dense, goals),
        ("blocks 4096x16KiB both sides", Memory::Pinned, Side::scattered(pool.clone(), 1), goals),
    ] {
        let device = Side::scattered(pool.clone(), 0);
        bench.each_way(&Case { name, memory, host, device, goals })?;
    }
    if bench.is_cuda() {
        let side = |text: &str| anyhow::Ok(Side::whole(options.shrink_shape(&text.parse()?)?));
        let (host, transposed) = (side("f32[8192,8192]")?, side("f32[8192,8192]{0,1}")?);
        for (name, device, goals) in [
            ("blocks 256MiB transposed", transposed.clone(), &[Speed("raw_pinned", 0.9)][..]),
            ("blocks 256MiB as bf16", side("bf16[8192,8192]")?, &[]),
        ] {
            let (memory, host) = (Memory::Pinned, host.clone());
            bench.each_way(&Case { name, memory, host, device, goals })?;
        }
        bench.on_device(
            "blocks 256MiB transposed on the device",
            &host.shape,
            &transposed.shape,
        )?;
    }
    history::run(&bench.manager, options)
}

impl Bench<'_> {
    fn is_cuda(&self) -> bool {
        self.manager.device().info().platform == "cuda"
    }

    fn each_way(&self, case: &Case<'_>) -> Result<()> {
        let (Self { manager, options }, &Case { name, memory, ref host, ref device, goals }) =
            (self, case);
        if !options.wants(name) {
            return Ok(());
        }
        let (here, there) = (host.region(), device.region());
        let source = Arc::new(self.noise(&host.shape, memory)?);
        let sent = source.as_literal().region(&here)?;
        let (bytes, element) = (byte_size(sent.shape()), device.shape.as_array());
        let cast = element.map(|array| array.element_type()).filter(|&it| it != F32);
        let (yardstick, first, goals) = if self.is_cuda() {
            (Yardstick::Raw(RawTree::new(sent.shape())?), "raw_pinned", goals)
        } else {
            let [host, device] =
                [host, device].map(|side| Bytes::random(byte_size(&side.shape), 0));
            (Yardstick::Loop(host, device), "memcpy", &[Time("memcpy", 1.3)][..])
        };
        let (buffer, back) =
            (manager.allocate_zeroed(&device.shape)?, self.zeros(&host.shape, memory)?);
        let targets = &mut Targets { buffer, back: Some(back), yardstick };

        let mut race = Race::<Targets>::new(format!("{name} up"), bytes);
        race.add(first, |to| match &mut to.yardstick {
            Yardstick::Loop(from, to) => copy_blocks((from, &host.rows), (to, &device.rows)),
            Yardstick::Raw(raw) => raw.upload(Memory::Pinned),
        });
        race.add("bufferry", |to| {
            let from = match memory {
                Memory::Pinned => Source::from(Arc::clone(&source)),
                Memory::Pageable => Source::from(&*source),
            };
            let from = cast.into_iter().fold(from.region(&here)?, Source::cast);
            Ok(manager.to_device_into(from, to.buffer.region_mut(&there)?)?.wait()?)
        });
        self.judge(race, targets, goals)?;
        let arrived =
            manager.download(&targets.buffer, Destination::allocated().cast(F32)).wait()?;
        check(name, &arrived, &there, &sent)?;

        let mut race = Race::<Targets>::new(format!("{name} down"), bytes);
        race.add(first, |to| match &mut to.yardstick {
            Yardstick::Loop(to, from) => copy_blocks((from, &device.rows), (to, &host.rows)),
            Yardstick::Raw(raw) => raw.download(Memory::Pinned),
        });
        race.add("bufferry", |to| {
            let from = to.buffer.region(&there)?;
            let mut back = to.back.take().context("an earlier download failed")?;
            match memory {
                Memory::Pinned => {
                    let rows = Destination::from(back).region(&here);
                    let rows = if cast.is_some() { rows.cast(F32) } else { rows };
                    back = manager.download(from, rows).wait()?;
                }
                Memory::Pageable => {
                    manager.download(from, Destination::from(&mut back).region(&here)).wait()?;
                }
            }
            to.back = Some(back);
            Ok(())
        });
        self.judge(race, targets, goals)?;
        targets.back.iter().try_for_each(|back| check(name, back, &here, &sent))
    }

    /// A copy into another layout, beside one into the same.
    fn on_device(&self, name: &str, shape: &Shape, other: &Shape) -> Result<()> {
        let Self { manager, options } = self;
        if !options.wants(name) {
            return Ok(());
        }
        let source = self.noise(shape, Memory::Pageable)?;
        let from = &manager.to_device(&source)?;
        let targets = &mut [manager.allocate(shape)?, manager.allocate(other)?];
        let mut race = Race::<[ShapedBuffer; 2]>::new(name, byte_size(shape));
        for (position, variant) in ["same_layout", "bufferry"].into_iter().enumerate() {
            race.add(variant, move |to| {
                Ok(manager.copy(from).over(manager, &mut to[position])?.wait()?)
            });
        }
        self.judge(race, targets, &[])?;
        ensure!(manager.from_device(&targets[1])? == source, "{name}: the bytes have changed");
        Ok(())
    }

    /// On CUDA it also says whether the kernel did the work.
    fn judge<S>(&self, race: Race<S>, targets: &mut S, goals: &[Goal]) -> Result<()> {
        let by_kernel = || -> u64 {
            let stats = self.manager.stats();
            Operation::ALL.iter().map(|&it| stats.traffic(it, Route::Kernel).bytes).sum()
        };
        let (case, before) = (format!("{}: route", race.case()), by_kernel());
        race.judge(targets, goals, self.options)?;
        let answer = match self.manager.device().kernel_failure() {
            _ if !self.is_cuda() => return Ok(()),
            _ if by_kernel() > before => "yes".into(),
            Some(failure) => format!("NO: {failure}"),
            None => "NO".into(),
        };
        self.options.report_facts(&case, [("ran with the kernel".into(), answer)])
    }

    fn zeros(&self, shape: &Shape, memory: Memory) -> Result<OwnedLiteral> {
        Ok(match memory {
            Memory::Pinned => self.manager.pinned_literal(shape)?,
            Memory::Pageable => OwnedLiteral::zeroed(shape)?,
        })
    }

    /// Values that `bf16` holds exactly, so that a cast brings them back unchanged.
    fn noise(&self, shape: &Shape, memory: Memory) -> Result<OwnedLiteral> {
        let (mut literal, mut random) = (self.zeros(shape, memory)?, fastrand::Rng::with_seed(0));
        literal.slice_mut(&[])?.fill_with(|| f32::from_bits(random.u32(..0x7f80) << 16));
        Ok(literal)
    }
}

fn byte_size(shape: &Shape) -> usize {
    shape.as_array().map_or(0, |array| array.payload_byte_size())
}

fn copy_blocks(from: (&[u8], &[usize]), to: (&mut [u8], &[usize])) -> Result<()> {
    let (sources, targets) = (from.0.as_chunks::<BLOCK_BYTES>().0, to.0.as_chunks_mut().0);
    from.1.iter().zip(to.1).for_each(|(&from, &to)| targets[to] = sources[from]);
    Ok(())
}

fn check(case: &str, found: &OwnedLiteral, rows: &Region, sent: &Literal<'_>) -> Result<()> {
    ensure!(found.as_literal().region(rows)? == *sent, "{case}: the bytes have changed");
    Ok(())
}

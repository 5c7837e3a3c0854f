//! The settings that are swept, their values, and the transfers on which each matters.

use anyhow::Result;
use bufferry::{Device, Shape, TransferManager, TransferOptions};
use bufferry_benches::shapes::{resnet18, vector, vectors};

use crate::raw::Memory::{self, Pageable, Pinned};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub struct Setting {
    pub name: &'static str,
    /// Each with its name. The first is the default.
    pub values: Vec<(String, TransferOptions)>,
    pub cases: Vec<Case>,
    /// Whether it trades bandwidth for a small copy's latency.
    pub bounds_latency: bool,
}

pub struct Case {
    pub name: String,
    pub host: Shape,
    pub device: Shape,
    pub memory: Memory,
}

pub fn all() -> Result<Vec<Setting>> {
    let cores = std::thread::available_parallelism()?.get();
    let threads = [1, 2, 4, 6, 8, 12, 16, 32].into_iter().filter(|&count| count <= cores);
    let threads =
        threads.map(|count| (count.to_string(), TransferOptions::default().threads(count)));
    // Staging grows with the chunk, or else it would cut the chunk short.
    let chunk = |options: TransferOptions, bytes: usize| {
        options.chunk_bytes(bytes).staging_bytes((16 * bytes).max(64 * MIB))
    };
    let trees = vec![
        Case::new("512x32KiB", vectors(512, 32 * KIB)?, Pageable),
        Case::new("128x128KiB", vectors(128, 128 * KIB)?, Pageable),
        Case::new("32x512KiB", vectors(32, 512 * KIB)?, Pageable),
        Case::new("resnet18", resnet18()?, Pageable),
    ];
    let in_flight = Setting::new(
        "in_flight_bytes",
        sizes(MIB, &[1, 2, 4, 8, 16, 32, 64], TransferOptions::in_flight_bytes),
        arrays(&[4, 16, 256], Pinned)?,
    );
    Ok(vec![
        Setting::new("threads", threads.collect(), with_transposed(&[4, 16, 256])?),
        Setting::new(
            "lane_bytes",
            sizes(KIB, &[128, 256, 512, 1024, 2048, 4096], TransferOptions::lane_bytes),
            arrays(&[1, 4, 16], Pageable)?,
        ),
        Setting::new(
            "chunk_bytes",
            sizes(KIB, &[256, 512, 1024, 2048, 4096, 8192, 16384], chunk),
            with_transposed(&[16, 256])?,
        ),
        Setting::new(
            "staging_bytes",
            sizes(MIB, &[8, 16, 32, 64, 128, 256], TransferOptions::staging_bytes),
            arrays(&[16, 256], Pageable)?,
        ),
        Setting { bounds_latency: true, ..in_flight },
        Setting::new(
            "streaming_bytes",
            sizes(MIB, &[1, 4, 16, 256, 1024], TransferOptions::streaming_bytes),
            arrays(&[1, 4, 16, 256], Pageable)?,
        ),
        Setting::new(
            "small_leaf_bytes",
            sizes(KIB, &[0, 16, 64, 256, 1024, 4096], TransferOptions::small_leaf_bytes),
            trees,
        ),
    ])
}

impl Setting {
    fn new(
        name: &'static str,
        mut values: Vec<(String, TransferOptions)>,
        cases: Vec<Case>,
    ) -> Self {
        values.insert(0, ("default".into(), TransferOptions::default()));
        Self { name, values, cases, bounds_latency: false }
    }

    /// A manager for each value.
    pub fn managers(&self, device: &Device) -> Result<Vec<TransferManager>> {
        let manager = |(_, options): &(_, TransferOptions)| {
            Ok(TransferManager::with_options(device.clone(), options.clone())?)
        };
        self.values.iter().map(manager).collect()
    }
}

impl Case {
    fn new(name: impl Into<String>, shape: Shape, memory: Memory) -> Self {
        Self { name: name.into(), host: shape.clone(), device: shape, memory }
    }
}

fn sizes(
    unit: usize,
    counts: &[usize],
    set: impl Fn(TransferOptions, usize) -> TransferOptions,
) -> Vec<(String, TransferOptions)> {
    let name = |bytes| match bytes {
        ..MIB => format!("{} KiB", bytes / KIB),
        _ => format!("{} MiB", bytes / MIB),
    };
    let value = |bytes| (name(bytes), set(TransferOptions::default(), bytes));
    counts.iter().map(|count| value(count * unit)).collect()
}

fn arrays(mebibytes: &[usize], memory: Memory) -> Result<Vec<Case>> {
    let case = |mebi| Ok(Case::new(format!("{mebi}MiB"), vector(mebi * MIB)?, memory));
    mebibytes.iter().map(case).collect()
}

fn with_transposed(mebibytes: &[usize]) -> Result<Vec<Case>> {
    let matrix = Case::new("256MiB transposed", "f32[8192,8192]".parse()?, Pageable);
    let mut cases = arrays(mebibytes, Pageable)?;
    cases.push(Case { device: "f32[8192,8192]{0,1}".parse()?, ..matrix });
    Ok(cases)
}

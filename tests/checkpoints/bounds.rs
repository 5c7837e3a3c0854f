//! How memory grows with a checkpoint.

use std::fs::File;
use std::io::Write;

use bufferry::{Checkpoint, Layout, PrimitiveType, Save, Selection, TransferOptions};
use bufferry_tests::process::Usage;

use crate::rig::MIB;
use crate::system::folder;
use crate::{child, managers};

/// Loads and saves two tensors of so many bytes together, with the most lanes, in a process for each device and form.
fn assert_memory_is_bounded(bytes: usize) {
    const CASE: &str = "BUFFERRY_TEST_CASE";
    let Ok(case) = std::env::var(CASE).map(|case| case.parse::<usize>().unwrap()) else {
        for case in 0..6 {
            let output = child().env(CASE, case.to_string()).output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(output.status.success(), "{text}");
            println!(
                "{}",
                text.lines().find(|line| line.contains("beyond")).expect("it has measured")
            );
        }
        return;
    };
    let (folder, rows) = (folder(), bytes / 2 / 16384);
    let (len, path) = (rows * 16384, folder.path().join("model.safetensors"));
    let entry = |start| {
        format!(
            r#"{{"dtype":"F32","shape":[{rows},4096],"data_offsets":[{start},{}]}}"#,
            start + len
        )
    };
    let header = format!(r#"{{"a":{},"b":{}}}"#, entry(0), entry(len));
    let mut file = File::create(&path).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + 2 * len) as u64).unwrap();

    let transposed = |name| Selection::tensor(name).layout(Layout::column_major(2));
    let (form, selection) = match case / 2 {
        0 => ("as stored", Selection::all()),
        1 => ("cast", Selection::all().cast(PrimitiveType::BF16)),
        _ => ("transposed", Selection::tuple(["a", "b"].map(transposed))),
    };
    let manager = &managers(TransferOptions::default().threads(8))[case % 2];
    let before = Usage::now().bytes;
    let buffer = manager.load(&Checkpoint::open(&path).unwrap(), selection).unwrap();
    let measure = |step, staging: usize| {
        let beyond = Usage::now().peak_bytes - before - manager.stats().device.memory.in_use;
        assert!(staging <= 32 * MIB && beyond <= staging + 32 * MIB, "{step}: {beyond} bytes");
        format!("{step} {} MiB ({} staging)", beyond / MIB, staging / MIB)
    };
    buffer.definition_event().wait().unwrap();
    let load = measure("load", manager.stats().upload_staging.peak_pinned);

    manager.trim();
    // This starts the peak anew.
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let mut save = Save::safetensors(&path);
    save.add(manager, &buffer, ["a", "b"]).unwrap();
    save.start().unwrap().durable.wait().unwrap();
    let save = measure("save", manager.stats().download_staging.peak_pinned);
    println!(
        "{bytes} bytes, {form}, {}, beyond the buffers: {load}, {save}",
        ["host", "discrete"][case % 2]
    );
}

#[test]
fn memory_is_bounded_for_128_mb() {
    assert_memory_is_bounded(128_000_000);
}

#[test]
#[ignore = "slow"]
fn memory_is_bounded_for_400_mb() {
    assert_memory_is_bounded(400_000_000);
}

#[test]
#[ignore = "slow, and needs 4 GB of memory and of disk"]
fn memory_is_bounded_for_4_gb() {
    assert_memory_is_bounded(4_000_000_000);
}

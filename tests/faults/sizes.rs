//! Nothing, too much, and more than 32 bits can count.

use std::io::{Seek, SeekFrom, Write};

use bufferry::testing::Call;
use bufferry::{ArrayShape, Device, Literal, OwnedLiteral, PrimitiveType, Shape, TransferManager};

use crate::rig::*;

#[test]
fn a_size_that_overflows_is_refused_before_anything_is_allocated() {
    assert!(ArrayShape::new(PrimitiveType::F64, [1 << 31, 1 << 30]).is_err());
    assert!("f64[2147483648,1073741824]".parse::<Shape>().is_err());
    assert!(Literal::array::<f64>(&[], [1 << 31, 1 << 30]).is_err());
    let header = r#"{"a":{"dtype":"F64","shape":[2147483648,1073741824],"data_offsets":[0,0]}}"#;
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    assert!(bufferry::Safetensors::parse(&file).is_err());

    let (rig, huge) = (Rig::new(), shape("f64[2147483648,268435456]"));
    assert!(rig.allocate(&huge).unwrap_err().out_of_memory().is_some());
    assert!(rig.pinned_literal(&huge).unwrap_err().out_of_memory().is_some());
    assert_eq!(rig.calls(Call::AllocateDevice) + rig.calls(Call::AllocatePinned), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn empty_values_come_back_without_a_call_of_no_bytes() {
    stand_in::StandIn::new().rerun(|| {
        let manager = TransferManager::new(Device::open_default().unwrap());
        for text in ["f32[0]", "f32[2,0,3]", "()", "(u8[0], (), token[], u8[1])"] {
            let literal = OwnedLiteral::zeroed(&shape(text)).unwrap();
            let buffer = manager.copy(&manager.to_device(&literal).unwrap()).to(&manager).unwrap();
            buffer.definition_event().wait().unwrap();
            assert_eq!(manager.from_device_async(&buffer).wait().unwrap(), literal);
            assert_eq!(buffer.shape(), literal.shape());
        }
        // SAFETY: an empty range is memory of any kind.
        let null = unsafe { manager.device().pin(std::ptr::null_mut(), 0, drop) };
        assert_eq!((null.unwrap().size(), stand_in::counters().zero_byte_calls), (0, 0));
    });
}

#[test]
#[ignore = "needs 13 GiB"]
fn a_leaf_of_over_4_gib_keeps_its_markers() {
    const LEN: usize = (4 << 30) + 17;
    let markers = [0, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, LEN - 1];
    let mut file = tempfile::tempfile().unwrap();
    for (value, at) in (1..).zip(markers) {
        file.seek(SeekFrom::Start(at as u64)).and_then(|_| file.write_all(&[value])).unwrap();
    }
    // SAFETY: the file has no name, so nobody else can change it.
    let sparse = unsafe { memmap2::Mmap::map(&file) }.unwrap();

    let discrete = bufferry::testing::TestBackend::discrete_host(0);
    let discrete = Device::new(std::sync::Arc::new(discrete), Default::default());
    for device in [Device::open_default().unwrap(), discrete] {
        let manager = TransferManager::new(device);
        let buffer = manager.copy(&manager.to_device(row(&sparse)).unwrap()).to(&manager).unwrap();
        let tail = manager.from_device(buffer.as_view().bytes((1 << 32) - 1..LEN).unwrap());
        assert_eq!(bytes_of(&tail.unwrap()), sparse[(1 << 32) - 1..]);
        manager.trim();
        assert!(manager.from_device(&buffer).unwrap().slice::<u8>(&[]).unwrap() == &sparse[..]);
    }
}

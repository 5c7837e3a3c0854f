//! The default limits on the host's memory, which all devices of a process share. No page is touched here.

#![cfg(all(target_os = "linux", not(loom)))]

use bufferry_backend::{Device, DeviceOptions, MemoryKind, Platform};
use stand_in::settle;

fn in_own_process(body: impl FnOnce()) {
    stand_in::rerun(|_| {}, body);
}

fn open(options: DeviceOptions) -> Device {
    Device::new(Platform::Host.backend(0).unwrap(), options)
}

fn devices<const N: usize>() -> [Device; N] {
    [(); N].map(|()| open(DeviceOptions::default()))
}

#[test]
fn pinned_memory_is_bounded_for_all_devices_together() {
    in_own_process(|| {
        let [first, second] = devices();
        let most = first.stats().pinned.limit / 3 * 2;
        let pin = |device: &Device| device.memory(MemoryKind::PinnedHost).allocate(most);
        let held = pin(&first).unwrap();
        let refusal = pin(&second).unwrap_err().to_string();
        assert!(
            refusal.contains("all devices share") && refusal.contains("pinned_limit"),
            "{refusal}"
        );
        pin(&open(DeviceOptions::default().pinned_limit(most))).expect("its limit is its own");
        drop(held);
        pin(&second).expect("the first device gives back what it has cached");
    });
}

#[test]
fn every_kind_of_host_memory_counts_against_the_whole() {
    in_own_process(|| {
        let [first, second] = devices();
        let most = first.stats().host.limit / 3 * 2;
        let _held = first.memory(MemoryKind::Device).allocate(most).unwrap();
        assert!(second.memory(MemoryKind::UnpinnedHost).allocate(most).is_err());
        assert!(second.memory(MemoryKind::UnpinnedHost).allocate(most / 4).is_ok());
    });
}

#[test]
fn the_caches_together_keep_a_small_part() {
    in_own_process(|| {
        let devices: [_; 8] = devices();
        let whole = devices[0].stats().host.limit;
        for device in &devices {
            let allocate =
                |_| device.memory(MemoryKind::UnpinnedHost).allocate(whole / 100).unwrap();
            drop(Vec::from_iter((0..10).map(allocate)));
        }
        settle();
        let kept = devices.each_ref().map(|device| device.stats().host.reserved);
        assert!(kept.iter().sum::<usize>() <= whole / 4, "{kept:?} of {whole}");
        assert!(kept.iter().all(|kept| *kept > 0), "{kept:?}");
    });
}

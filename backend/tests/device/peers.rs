//! Copies between devices.

use bufferry_backend::Platform;

use crate::*;

fn discrete(ordinal: usize, peer_access: bool) -> Device {
    let backend = TestBackend::discrete_host(ordinal).peer_access(peer_access);
    Device::new(Arc::new(backend), DeviceOptions::default())
}

fn host(ordinal: usize) -> Device {
    Device::open(Platform::Host, ordinal).unwrap()
}

#[test]
fn peers_and_logical_devices_copy_on_either_ones_stream() {
    let pairs = [
        (host(0), host(1)),
        (discrete(0, true), discrete(1, true)),
        (discrete(0, false), discrete(0, false)),
    ];
    for (source, target) in pairs {
        for (byte, runner) in [(1, &source), (2, &target)] {
            let (from, to) = (block(&source, 32), block(&target, 32));
            let filled = fill(&stream(&source), &from, byte);
            let copy = target.peer_copy(&source, from.address(), to.address(), 32).unwrap();
            let copied = unsafe { stream(runner).submit(&filled.into(), &[copy]) }.unwrap();
            assert_eq!(read(&target, &to, &copied), [byte; 32]);
        }
    }
}

#[test]
fn others_cannot() {
    for (one, other) in [(discrete(0, true), discrete(1, false)), (discrete(0, true), host(1))] {
        assert!(!one.can_copy_from(&other) && !other.can_copy_from(&one));
        let (from, to) = (block(&other, 1), block(&one, 1));
        assert_eq!(one.peer_copy(&other, from.address(), to.address(), 1), None);
    }
}

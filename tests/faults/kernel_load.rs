//! The kernel's first use, and its long lists, on a device that is busy.

use std::time::{Duration, Instant};

use bufferry::{Device, Error, Literal, OwnedLiteral, Region, TransferManager};
use stand_in::StandIn;

fn open() -> TransferManager {
    TransferManager::new(Device::open_default().unwrap())
}

fn zeros(text: &str) -> OwnedLiteral {
    OwnedLiteral::zeroed(&text.parse().unwrap()).unwrap()
}

#[test]
fn a_transfer_that_would_not_use_the_kernel_does_not_load_it() {
    StandIn::new().rerun(|| {
        let (manager, value) = (open(), zeros("f32[1024,1024]"));
        let mut buffer = manager.allocate(&"f32[1024,1024]{0,1}".parse().unwrap()).unwrap();
        manager.to_device_into(&value, &mut buffer).unwrap();
        assert!(manager.from_device(&buffer).unwrap() == value);
        stand_in::settle();
        assert_eq!(stand_in::counters().calls("cuModuleLoadData"), 0);
    });
}

#[test]
fn loading_holds_up_no_caller_and_no_change_of_layout() {
    StandIn::new().rerun(|| {
        let manager = open();
        let mut table = manager.allocate_zeroed(&"u8[256,8]".parse().unwrap()).unwrap();
        let mut transposed = manager.allocate(&"f32[256,256]{0,1}".parse().unwrap()).unwrap();
        let pinned = manager.pinned_literal(&"f32[256,256]".parse().unwrap()).unwrap();
        table.definition_event().wait().unwrap();

        let (hold, column) = (stand_in::hold(), Region::slice(1, 0..1));
        let within = |time| manager.with_deadline(Instant::now() + Duration::from_millis(time));
        let early = within(50).from_device(table.region(&column).unwrap());
        assert!(matches!(early, Err(Error::TimedOut)));
        let ones = Literal::array(&[1u8; 256], [256, 1]).unwrap();
        manager.to_device_into(ones, table.region_mut(&column).unwrap()).unwrap();
        let upload = manager.to_device_into(pinned, &mut transposed).unwrap();
        upload.event().wait_recorded(Some(Instant::now() + Duration::from_secs(30))).unwrap();
        assert_eq!(manager.device().known_kernels(), None);

        drop(hold);
        let found = manager.from_device(&table).unwrap().to_vec::<u8>(&[]).unwrap();
        assert_eq!(found, [1, 0, 0, 0, 0, 0, 0, 0].repeat(256));
        assert_eq!(stand_in::counters().calls("cuModuleLoadData"), 1);
    });
}

#[test]
fn long_lists_are_queued_a_little_at_a_time() {
    const SIDE: usize = 512;
    StandIn::new().rerun(|| {
        let manager = open();
        manager.device().kernels();
        let mut values = Vec::from_iter(0..(SIDE * SIDE) as u32);
        let array = manager.to_device(Literal::array(&values, [SIDE, SIDE]).unwrap()).unwrap();
        let backwards = Vec::from_iter((0..SIDE).rev());
        let [rows, columns] = [0, 1].map(|axis| Region::indices(axis, &backwards));
        let turned = array.region(&rows).unwrap().region(&columns).unwrap();
        let mut copy = manager.allocate(array.shape()).unwrap();
        array.definition_event().wait().unwrap();

        let hold = stand_in::hold();
        stand_in::reset_counters();
        manager.copy(&turned).over(&manager, &mut copy).unwrap();
        stand_in::settle();
        let launches = stand_in::counters().calls("cuLaunchKernel");
        assert!(launches <= 256, "{launches} launches are queued");

        drop(hold);
        values.reverse();
        for view in [copy.as_view(), turned] {
            assert!(manager.from_device(view).unwrap().to_vec::<u32>(&[]).unwrap() == values);
        }
    });
}

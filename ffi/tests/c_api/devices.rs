//! Which device an open gives.

use std::ffi::CStr;
use std::ptr;

use bufferry::{Device, Platform};
use bufferry_ffi::c::*;
use stand_in::StandIn;

use crate::{Outcome, assert_refused, made, outcome};

/// What a GPU in exclusive mode gives to a second process.
const BUSY: u32 = 46;

/// The device's platform and ordinal.
fn open(platform: Option<&CStr>, ordinal: usize) -> Outcome<String> {
    let platform = platform.map_or(ptr::null(), CStr::as_ptr);
    let device = made(|out| unsafe { bufferry_device_open(platform, ordinal, ptr::null(), out) })?;
    let mut info = BufferryDeviceInfo {
        struct_size: size_of::<BufferryDeviceInfo>(),
        ..unsafe { std::mem::zeroed() }
    };
    outcome(unsafe { bufferry_device_info(Some(&device), &mut info) })?;
    Ok(format!("{}:{}", unsafe { CStr::from_ptr(info.platform) }.to_str().unwrap(), info.ordinal))
}

#[test]
fn a_kernel_that_fails_its_trial_is_reported_with_the_reason() {
    StandIn::new().wrong_kernel().rerun(|| {
        let device = Device::open(Platform::Cuda, 0).unwrap();
        let checked = outcome(bufferry_device_check_kernels(Some(&device.clone().into())));
        assert_refused(
            checked,
            BUFFERRY_UNAVAILABLE,
            &device.kernel_failure().unwrap().to_string(),
        );
    });
}

fn with_no_platform_set(test: impl FnOnce()) {
    StandIn::new().rerun(|| {
        // This child runs one test, and has started nothing yet.
        unsafe { std::env::remove_var("BUFFERRY_BACKEND") };
        test();
    });
}

#[test]
fn only_the_default_device_passes_over_a_busy_gpu() {
    with_no_platform_set(|| {
        assert_eq!(open(None, 0).unwrap(), "cuda:0");
        let with_one_busy = |platform, ordinal| {
            stand_in::fail("cuDevicePrimaryCtxRetain", 1, BUSY);
            open(platform, ordinal)
        };
        assert_eq!(with_one_busy(None, 0).unwrap(), "cuda:1");
        for (platform, ordinal) in [(None, 1), (Some(c"cuda"), 0)] {
            let refused = with_one_busy(platform, ordinal);
            assert_refused(refused, BUFFERRY_UNAVAILABLE, "cuDevicePrimaryCtxRetain");
        }
    });
}

#[test]
fn the_host_never_stands_in_for_gpus_that_cannot_be_opened() {
    with_no_platform_set(|| {
        assert_eq!(open(None, 1).unwrap(), "cuda:1");
        (1..=2).for_each(|nth| stand_in::fail("cuDevicePrimaryCtxRetain", nth, BUSY));
        assert_refused(open(None, 0), BUFFERRY_UNAVAILABLE, "cuDevicePrimaryCtxRetain");
    });
}

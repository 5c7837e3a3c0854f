//! Loads a device's kernel on a thread of its own.
//!
//! Loading may wait for all work on the device, so it must hold up no caller past its deadline, and no other transfer.

use bufferry_backend::Device;
use bufferry_backend::runtime::{Mutex, WorkQueue};

use crate::order::{Completion, Label, Promise, Work};

/// The last attempt, which all of a device's managers share.
#[derive(Default)]
struct Loading(Mutex<Option<Completion>>);

/// Starts loading, unless that is under way. When it has ended, [`Device::known_kernels`] has the answer.
pub(super) fn load(device: &Device) -> Completion {
    let loading = device.shared::<Loading>();
    let mut last = loading.0.lock();
    if let Some(attempt) = last.as_ref().filter(|attempt| !attempt.is_recorded()) {
        return attempt.clone();
    }
    let (promise, device) = (Promise::after(Label::new(Work::KernelLoad), &[]), device.clone());
    let attempt = last.insert(promise.completion().clone()).clone();
    drop(last);
    WorkQueue::new("bufferry-load").push(move || {
        device.kernels();
        promise.settle(Ok(()));
    });
    attempt
}

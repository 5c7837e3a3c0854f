//! A runtime's choice of the layouts that uploads get.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use bufferry::{ArrayShape, Error, Shape, ShapeIndex, TransferOptions};

use super::arguments::required;
use super::call::{create, free};
use super::release::Release;
use super::{BufferryError, BufferryRelease, BufferryShape};
use crate::callbacks;

/// Chooses the layout of the array that `depth` tuple positions lead to. `usual` has the host's dimension order, with
/// 1, 2 and 4 bit elements packed. To have another, it sets `*chosen` to a new shape of the same type and dimensions,
/// as from `bufferry_shape_with_layout`, which the library frees.
///
/// It returns null, or an error whose message the call that asked gives with `BUFFERRY_INVALID_ARGUMENT`.
pub type BufferryChooseLayout = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        index: *const usize,
        depth: usize,
        usual: *const BufferryShape,
        chosen: *mut *mut BufferryShape,
    ) -> Option<Box<BufferryError>>,
>;

/// Chooses the layouts of the buffers that a manager allocates for host values, for `BufferryManagerOptions`.
#[derive(Clone, Debug)]
pub struct BufferryLayoutRule {
    choose: unsafe extern "C" fn(
        *mut c_void,
        *const usize,
        usize,
        *const BufferryShape,
        *mut *mut BufferryShape,
    ) -> Option<Box<BufferryError>>,
    release: Arc<Release>,
}

impl BufferryLayoutRule {
    pub(super) fn add_to(&self, options: TransferOptions) -> TransferOptions {
        let rule = self.clone();
        options.device_layout(move |index, usual| {
            rule.ask(index, usual).map_err(|why| {
                Error::InvalidUse(format!("the layout rule failed for {usual} at {index}: {why}"))
            })
        })
    }

    fn ask(&self, index: &ShapeIndex, usual: &ArrayShape) -> Result<ArrayShape, String> {
        let (shown, mut chosen) = (BufferryShape(usual.clone().into()), ptr::null_mut());
        let arguments = (
            self.release.user_data(),
            index.as_ptr(),
            index.len(),
            &raw const shown,
            &raw mut chosen,
        );
        // SAFETY: the caller asked for these calls, until the release.
        let error = unsafe { callbacks::run(self.choose, arguments) };
        let is_new = !chosen.is_null() && !ptr::eq(chosen, &shown);
        // SAFETY: the function has handed that shape over.
        let chosen: Option<Shape> = is_new.then(|| unsafe { Box::from_raw(chosen) }.0);
        if let Some(error) = error {
            return Err(error.message().into());
        }
        let Some(chosen) = chosen else { return Ok(usual.clone()) };
        let array = chosen.as_array().filter(|_| chosen.check_compatible(&shown.0).is_ok());
        array.cloned().ok_or_else(|| {
            format!("it chose {}, which differs in more than its layout", chosen.brief())
        })
    }
}

/// A rule for any number of managers. `choose` runs during the call that allocates, on its thread, so several may run
/// at once. `release` may be null, and its `may_be_in_use` is always false.
///
/// Ownership: `user_data` lasts until `release`, which follows the freeing of `*rule`, and of each such manager and
/// what was made from it. It runs on whichever thread lets go last.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_layout_rule_new(
    choose: BufferryChooseLayout,
    release: BufferryRelease,
    user_data: *mut c_void,
    rule: Option<&mut *mut BufferryLayoutRule>,
) -> Option<Box<BufferryError>> {
    // SAFETY: the header's rules.
    let release = Arc::new(unsafe { Release::new(release, user_data) });
    create(rule, "rule", move || {
        Ok(BufferryLayoutRule { choose: required(choose, "choose")?, release })
    })
}

/// Frees the handle. The managers that have the rule go on using it.
///
/// Ownership: takes `rule`.
/// Threads: exclusive use of `rule`.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_layout_rule_free(rule: Option<Box<BufferryLayoutRule>>) {
    free(rule);
}

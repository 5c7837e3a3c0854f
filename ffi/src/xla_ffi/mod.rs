//! XLA FFI handlers through which a program on XLA's CPU backend takes from an infeed and gives to an outfeed.
//!
//! A program names a manager by the attribute `feed`, and not by its address, because a compiled program may outlive
//! both the manager and the process. Its last operand and result are a token, which orders the calls.

mod frame;
pub mod sys;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bufferry::{Error, LeafMut, Literal, LiteralMut, Shape, TransferManager};

use self::frame::{Call, handle};
use crate::xla_abi::{Code, Ref, Result, Status};

fn attached() -> MutexGuard<'static, BTreeMap<String, TransferManager>> {
    static ATTACHED: Mutex<BTreeMap<String, TransferManager>> = Mutex::new(BTreeMap::new());
    ATTACHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes `name` stand for this manager's feeds in every program of the process, or with `None` for nothing.
pub fn attach_feeds(name: &str, manager: Option<TransferManager>) {
    let _replaced = match manager {
        Some(manager) => attached().insert(name.into(), manager),
        None => attached().remove(name),
    };
}

/// Fills its results with the arrays of the infeed's oldest value.
///
/// # Safety
/// `frame` is a call frame from XLA's CPU backend, and its arrays are row-major.
#[unsafe(export_name = "BufferryInfeed")]
pub unsafe extern "C" fn infeed(frame: Ref<sys::CallFrame>) -> sys::Error {
    handle(frame, take)
}

/// Gives its operands to the outfeed: one as an array, and any other number as a tuple.
///
/// # Safety
/// As for [`infeed`].
#[unsafe(export_name = "BufferryOutfeed")]
pub unsafe extern "C" fn outfeed(frame: Ref<sys::CallFrame>) -> sys::Error {
    handle(frame, give)
}

fn take(call: Call) -> Result<()> {
    if !call.operands.is_empty() {
        return Err(Status::invalid("an infeed has no operand but its token"));
    }
    let manager = call.manager()?;
    let value = manager.infeed().pop(call.deadline).map_err(|error| call.blame("infeed", error))?;
    let tree = value.shape();
    let arrays = tree.leaves().iter().filter_map(Shape::as_array).count();
    if arrays != call.results.len() {
        let (tree, wanted) = (tree.brief(), call.results.len());
        return Err(Status::invalid(format!(
            "the infeed had {tree}, but the program wants {wanted} arrays"
        )));
    }
    let (mut shapes, mut memory) = (call.results.iter(), call.results.iter());
    let wanted = tree.try_map_arrays(|_, array| {
        Ok::<_, Status>(shapes.next().map_or(array, |result| &result.shape).clone())
    })?;
    let leaves =
        tree.leaves().iter().map(|leaf| match leaf.as_array().and_then(|_| memory.next()) {
            // SAFETY: XLA leaves each result to us for the call.
            Some(result) => LeafMut::new(unsafe { &mut *result.bytes }),
            None => LeafMut::default(),
        });
    let mut results = LiteralMut::from_leaves(&wanted, leaves)?;
    manager.from_device_into(&value, &mut results).map_err(|error| call.blame("infeed", error))
}

fn give(call: Call) -> Result<()> {
    if !call.results.is_empty() {
        return Err(Status::invalid("an outfeed has no result but its token"));
    }
    let manager = call.manager()?;
    let shape = match &call.operands[..] {
        [only] => only.shape.clone().into(),
        all => Shape::tuple(all.iter().map(|operand| operand.shape.clone().into()))?,
    };
    // SAFETY: XLA keeps each operand unchanged for the call.
    let leaves = call.operands.iter().map(|operand| unsafe { &*operand.bytes });
    let value = manager.to_device(Literal::from_bytes(&shape, leaves)?);
    let pushed = value.and_then(|value| manager.outfeed().push(&value, call.deadline));
    pushed.map_err(|error| call.blame("outfeed", error))
}

impl Call {
    fn manager(&self) -> Result<TransferManager> {
        attached().get(&self.feed).cloned().ok_or_else(|| {
            let name = &self.feed;
            Status::new(
                Code::NOT_FOUND,
                format!("no feeds are attached as {name:?}; see bufferry_feeds_attach"),
            )
        })
    }

    fn blame(&self, queue: &str, error: Error) -> Status {
        let Status { code, message } = error.into();
        Status::new(code, format!("the {queue} of {:?}: {message}", self.feed))
    }
}

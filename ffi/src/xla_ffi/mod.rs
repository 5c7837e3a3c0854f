//! XLA FFI handlers through which a program on XLA's CPU backend takes from an infeed and gives to an outfeed.
//!
//! A program names a manager by the attribute `feed`, and not by its address, because a compiled program may outlive
//! both the manager and the process. Its last operand and result are a token, which orders the calls.

mod frame;
pub mod sys;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bufferry::{LeafMut, Literal, LiteralMut, Shape, ShapedBuffer, TransferManager};

use self::frame::{Call, handle};
use crate::xla_abi::{Code, Given, Ref, Result, Status};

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

/// Fills its results with the arrays of the infeed's oldest value. A value that does not fit them stays in the queue.
///
/// # Safety
/// `frame` is a call frame from XLA's CPU backend, and its arrays are row-major.
#[unsafe(export_name = "BufferryInfeed")]
pub unsafe extern "C" fn infeed(frame: Ref<sys::CallFrame>) -> sys::Error {
    // SAFETY: the caller's promise.
    handle(unsafe { Given::new(&frame) }, take)
}

/// Gives its operands to the outfeed: one as an array, and any other number as a tuple.
///
/// # Safety
/// As for [`infeed`].
#[unsafe(export_name = "BufferryOutfeed")]
pub unsafe extern "C" fn outfeed(frame: Ref<sys::CallFrame>) -> sys::Error {
    // SAFETY: the caller's promise.
    handle(unsafe { Given::new(&frame) }, give)
}

fn take(call: Call) -> Result<()> {
    if !call.operands.is_empty() {
        return Err(Status::invalid("an infeed has no operand but its token"));
    }
    let manager = call.manager()?;
    let taken =
        manager.infeed().pop_with(call.deadline, |value| fill_results(&call, &manager, value));
    taken.map_err(|status| call.blame("infeed", status))
}

fn fill_results(call: &Call, manager: &TransferManager, value: &ShapedBuffer) -> Result<()> {
    let tree = value.shape();
    let arrays = tree.leaves().iter().filter_map(Shape::as_array).count();
    if arrays != call.results.len() {
        let (tree, wanted) = (tree.brief(), call.results.len());
        return Err(Status::invalid(format!(
            "the oldest value is {tree}, but the program wants {wanted} arrays"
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
    Ok(manager.from_device_into(value, &mut results)?)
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
    let operands = Literal::from_bytes(&shape, leaves)?;
    let push = || {
        // The timeout bounds the waits for memory and for room, and does not cut a copy short.
        let timed = call.deadline.map_or_else(|| manager.clone(), |end| manager.with_deadline(end));
        let mut value = timed.allocate(&manager.device_shape(&shape)?)?;
        manager.to_device_into(&operands, &mut value)?;
        Ok(manager.outfeed().push(&value, call.deadline)?)
    };
    push().map_err(|status| call.blame("outfeed", status))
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

    fn blame(&self, queue: &str, Status { code, message }: Status) -> Status {
        let hint = match code {
            Code::DEADLINE_EXCEEDED => {
                "; a program may hold the thread that started it, so serve its feeds from another, or raise timeout_ms"
            }
            _ => "",
        };
        Status::new(code, format!("the {queue} of {:?}: {message}{hint}", self.feed))
    }
}

//! XLA FFI handlers through which a program on XLA's CPU or CUDA platform makes the
//! [`calls`](crate::calls).
//!
//! A program names a manager by the attribute `feed`. Its last operand and result are a token, which orders the calls.
//! No handler claims to suit a command buffer, so XLA keeps them out of its CUDA graphs.

mod api;
mod frame;
pub mod sys;

use self::api::{Xla, too_old};
use self::frame::{Arguments, handle};
pub use crate::calls::attach_feeds;
use crate::calls::{Call, CallError, Place};
use crate::xla_abi::{Code, Given, Ref, Status};

#[derive(Clone, Copy)]
enum Operation {
    Infeed,
    Outfeed,
    Offload,
    Reload,
}

#[derive(Clone, Copy)]
enum Platform {
    Cpu,
    Cuda,
}

/// Declares an operation's handler for each platform.
macro_rules! handlers {
    ($($(#[$doc:meta])* $operation:ident: $cpu:ident as $cpu_symbol:literal, $cuda:ident as $cuda_symbol:literal;)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// `frame` is a call frame from XLA's CPU platform, and its arrays are row-major.
        #[unsafe(export_name = $cpu_symbol)]
        pub unsafe extern "C" fn $cpu(frame: Ref<sys::CallFrame>) -> sys::Error {
            // SAFETY: the caller's promise.
            unsafe { serve(frame, Operation::$operation, Platform::Cpu) }
        }

        #[doc = concat!("[`", stringify!($cpu), "`] on XLA's stream, for arrays in device memory.")]
        ///
        /// # Safety
        /// `frame` is a call frame from XLA's CUDA platform, and its arrays are row-major.
        #[unsafe(export_name = $cuda_symbol)]
        pub unsafe extern "C" fn $cuda(frame: Ref<sys::CallFrame>) -> sys::Error {
            // SAFETY: the caller's promise.
            unsafe { serve(frame, Operation::$operation, Platform::Cuda) }
        }
    )*};
}

handlers! {
    /// Fills its results with the arrays of the infeed's oldest value. A value that does not fit them stays in the queue.
    Infeed: infeed as "BufferryInfeed", infeed_cuda as "BufferryInfeedCuda";
    /// Gives its operands to the outfeed: one as an array, and any other number as a tuple.
    Outfeed: outfeed as "BufferryOutfeed", outfeed_cuda as "BufferryOutfeedCuda";
    /// Copies its operands to pinned host memory, on top of the stack that the attribute `key` names.
    Offload: offload as "BufferryOffload", offload_cuda as "BufferryOffloadCuda";
    /// Fills its results with the newest value on that stack. A value that does not fit them stays there.
    Reload: reload as "BufferryReload", reload_cuda as "BufferryReloadCuda";
}

/// # Safety
/// `frame` is a call frame from that platform of XLA's, and its arrays are row-major.
unsafe fn serve(frame: Ref<sys::CallFrame>, operation: Operation, on: Platform) -> sys::Error {
    // SAFETY: the caller's promise.
    handle(unsafe { Given::new(&frame) }, |frame| {
        let has_key = matches!(operation, Operation::Offload | Operation::Reload);
        let Arguments { feed, key, deadline, operands, results } = Arguments::read(frame, has_key)?;
        let name = operation.name();
        match operation {
            Operation::Infeed | Operation::Reload if !operands.is_empty() => {
                return Err(Status::invalid(format!("the {name} has no operand but its token")));
            }
            Operation::Outfeed | Operation::Offload if !results.is_empty() => {
                return Err(Status::invalid(format!("the {name} has no result but its token")));
            }
            _ => {}
        }
        let xla = Xla(frame);
        let place = match on {
            // On the CPU only the stacks tell devices apart.
            Platform::Cpu if !has_key => Place::Host { ordinal: 0 },
            Platform::Cpu => Place::Host { ordinal: xla.device_ordinal()?.unwrap_or(0) },
            Platform::Cuda => Place::Cuda {
                stream: xla.stream()?,
                ordinal: xla
                    .device_ordinal()?
                    .ok_or_else(|| too_old("XLA_FFI_DeviceOrdinal_Get"))?,
            },
        };
        let call = Call { deadline, ..Call::new(feed, place) };
        // SAFETY: XLA keeps the operands and leaves us the results: on the CPU for the call, and on a GPU for the
        // work that the call puts on its stream.
        let outcome = unsafe {
            match operation {
                Operation::Infeed => call.infeed(&results),
                Operation::Outfeed => call.outfeed(&operands),
                Operation::Offload => call.offload(key, &operands),
                Operation::Reload => call.reload(key, &results),
            }
        };
        outcome.map_err(|error| operation.blame(feed, error))
    })
}

impl Operation {
    fn name(self) -> &'static str {
        match self {
            Self::Infeed => "infeed",
            Self::Outfeed => "outfeed",
            Self::Offload => "offload",
            Self::Reload => "reload",
        }
    }

    fn blame(self, feed: &str, error: CallError) -> Status {
        if let CallError::NotAttached { .. } = error {
            return error.into();
        }
        let Status { code, message } = error.into();
        let hint = match (self, code) {
            (Self::Infeed | Self::Outfeed, Code::DEADLINE_EXCEEDED) => {
                "; a program may hold the thread that started it, so serve its feeds from another, or raise timeout_ms"
            }
            _ => "",
        };
        Status::new(code, format!("the {} of {feed:?}: {message}{hint}", self.name()))
    }
}

impl From<CallError> for Status {
    fn from(error: CallError) -> Self {
        let code = match error {
            CallError::Transfer(error) => return error.into(),
            CallError::NotAttached { .. } | CallError::NothingOffloaded { .. } => Code::NOT_FOUND,
            CallError::SubByte { .. } => Code::UNIMPLEMENTED,
        };
        Self::new(code, error.to_string())
    }
}

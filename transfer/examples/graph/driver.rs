//! The few calls of the CUDA driver that capture and launch a graph. A runtime has its own.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use bufferry::{Device, RawStream};
use libloading::Library;

use crate::common::Result;

type Handle = *mut c_void;

const NOT_SUPPORTED: c_uint = 801;
/// The strictest mode, in which no thread may allocate, query or wait.
const CAPTURE_MODE_GLOBAL: c_uint = 0;

/// Calls a function of the driver, and gives its code.
macro_rules! code {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_uint>(stringify!($name));
        function.map(|function| function($($argument),*))
    }};
}

/// The same, with an error for any code but success.
macro_rules! call {
    ($library:expr, $name:ident $arguments:tt) => {
        check(stringify!($name), code!($library, $name $arguments)?)
    };
}

fn check(name: &str, code: c_uint) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(format!("{name} gave CUDA error {code}").into()) }
}

/// An executable graph.
pub struct Graph {
    library: Library,
    executable: Handle,
}

impl Graph {
    /// Captures what `work` puts on a CUDA device's stream. It gives `None` if the driver cannot launch graphs.
    /// The device's context stays current on this thread.
    ///
    /// # Safety
    /// The stream is a live one of the device.
    pub unsafe fn capture(
        device: &Device,
        stream: RawStream,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Option<Self>> {
        let (stream, ordinal) = (stream.0 as Handle, c_int::try_from(device.info().ordinal)?);
        let (mut gpu, mut context, mut graph, mut executable) =
            (0, null_mut(), null_mut(), null_mut());
        // SAFETY: bufferry has loaded this library and keeps the primary context, and the types are those of `cuda.h`.
        unsafe {
            let library = Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" })?;
            call!(library, cuDeviceGet(&mut gpu => *mut c_int, ordinal => c_int))?;
            call!(library, cuDevicePrimaryCtxRetain(&mut context => *mut Handle, gpu => c_int))?;
            call!(library, cuCtxSetCurrent(context => Handle))?;
            call!(library, cuDevicePrimaryCtxRelease_v2(gpu => c_int))?;

            call!(library, cuStreamBeginCapture_v2(stream => Handle, CAPTURE_MODE_GLOBAL => c_uint))?;
            let recorded = work();
            let ended =
                call!(library, cuStreamEndCapture(stream => Handle, &mut graph => *mut Handle));
            recorded.and(ended)?;

            let made = code!(
                library,
                cuGraphInstantiateWithFlags(&mut executable => *mut Handle, graph => Handle, 0 => u64)
            )?;
            call!(library, cuGraphDestroy(graph => Handle))?;
            if made == NOT_SUPPORTED {
                return Ok(None);
            }
            check("cuGraphInstantiateWithFlags", made)?;
            Ok(Some(Self { library, executable }))
        }
    }

    /// # Safety
    /// The stream is live, and the memory that the graph names is its own to use until it has run.
    pub unsafe fn launch(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise, and the types are those of `cuda.h`.
        unsafe {
            call!(self.library, cuGraphLaunch(self.executable => Handle, stream.0 as Handle => Handle))
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone. A launch that is still queued goes on.
        _ = unsafe { code!(self.library, cuGraphExecDestroy(self.executable => Handle)) };
    }
}

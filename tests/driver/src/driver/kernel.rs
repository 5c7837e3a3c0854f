//! Modules, and launches of the one kernel that the driver knows: bufferry's, as `kernel.c` builds it for the CPU.

use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::LazyLock;
use std::{ptr, slice};

use cudarc::driver::sys::{CUfunction, CUmodule, CUstream};

use super::graphs::Node;
use super::memory::{OUT_OF_REACH, Side};
use super::{Outcome, State, require, settings, thread, violation};
use crate::code;

const ENTRY: &str = "bufferry_transform";
const MAX_BLOCKS: c_uint = 256;
const FROM: c_uint = 0;
const TO: c_uint = 1;

#[repr(C)]
struct Extent {
    start: u64,
    len: u64,
}

unsafe extern "C" {
    safe static stand_in_parameter_bytes: usize;
    fn stand_in_extent(parameter: *const u64, block: c_uint, side: c_uint) -> Extent;
    fn stand_in_run(
        parameter: *const u64,
        groups: c_uint,
        blocks: c_uint,
        threads: c_uint,
        mask: u64,
    ) -> c_int;
}

/// The device of each loaded module. A module's function has the same handle.
pub type Modules = HashMap<usize, usize>;

#[derive(Clone)]
pub struct Launch {
    parameter: Vec<u64>,
    groups: c_uint,
    blocks: c_uint,
    threads: c_uint,
}

impl Launch {
    /// # Safety
    /// `parameters` points to the address of the kernel's one parameter.
    pub unsafe fn new(
        [groups, blocks, depth]: [c_uint; 3],
        [threads, rows, layers]: [c_uint; 3],
        parameters: *mut *mut c_void,
    ) -> Outcome<Self> {
        let fits = (1..1 << 31).contains(&groups)
            && (1..=MAX_BLOCKS).contains(&blocks)
            && (1..=1024).contains(&threads);
        require(fits && [depth, rows, layers] == [1; 3], code::INVALID_VALUE)?;
        let words = stand_in_parameter_bytes / size_of::<u64>();
        // SAFETY: the caller's promise.
        let parameter = unsafe { slice::from_raw_parts((*parameters).cast(), words) }.to_vec();
        Ok(Self { parameter, groups, blocks, threads })
    }

    fn extent(&self, block: c_uint, side: c_uint) -> (Side, usize) {
        // SAFETY: the parameter is whole, and has that block.
        let Extent { start, len } =
            unsafe { stand_in_extent(self.parameter.as_ptr(), block, side) };
        (Side::infer(start), len as usize)
    }

    /// # Safety
    /// Each extent is live memory.
    pub unsafe fn run(&self) {
        static IS_WRONG: LazyLock<bool> =
            LazyLock::new(|| settings::read(settings::WRONG_KERNEL) == Some(1));
        let Self { ref parameter, groups, blocks, threads } = *self;
        // SAFETY: it touches nothing outside the extents.
        if unsafe { stand_in_run(parameter.as_ptr(), groups, blocks, threads, OUT_OF_REACH) } == 0 {
            violation("a kernel's access is misaligned, or outside its block");
        }
        if *IS_WRONG {
            // SAFETY: that is the first byte of an extent.
            unsafe { *self.extent(0, TO).0.pointer() ^= 1 };
        }
    }
}

impl State {
    pub(super) fn load_module(&mut self, ptx: &CStr) -> Outcome<CUmodule> {
        self.streams.admit_unsafe_call()?;
        let parameter = format!("{ENTRY}_param_0[{stand_in_parameter_bytes}]");
        let is_ours = ptx.to_str().is_ok_and(|ptx| ptx.contains(&parameter));
        require(is_ours && settings::read(settings::KERNELS) != Some(0), code::INVALID_PTX)?;
        let handle = self.streams.new_handle();
        self.modules.insert(handle, thread::current()?);
        Ok(ptr::without_provenance_mut(handle))
    }

    pub(super) fn function(&mut self, module: CUmodule, name: &CStr) -> Outcome<CUfunction> {
        self.admit_module(module.addr())?;
        self.streams.admit_unsafe_call()?;
        require(name.to_str() == Ok(ENTRY), code::NOT_FOUND).map(|()| module.cast())
    }

    pub(super) fn unload_module(&mut self, module: CUmodule) -> Outcome {
        self.admit_module(module.addr())?;
        self.streams.admit_unsafe_call()?;
        self.modules.remove(&module.addr());
        Ok(())
    }

    pub(super) fn launch(
        &mut self,
        function: CUfunction,
        stream: CUstream,
        launch: Launch,
    ) -> Outcome {
        self.admit_module(function.addr())?;
        require(self.streams.get(stream)?.device == thread::current()?, code::INVALID_HANDLE)?;
        let mut regions = Vec::new();
        for (block, side) in (0..launch.blocks).flat_map(|block| [(block, FROM), (block, TO)]) {
            let (start, len) = launch.extent(block, side);
            let Ok(Some(region)) = self.region(start, len) else {
                violation("a kernel is given host memory that is not pinned")
            };
            if !region.admits_kernel(side == TO) {
                violation("a kernel is given host memory that it may not reach or write");
            }
            regions.push(region);
        }
        let node = || Node::Kernel { function: function.addr(), launch: launch.clone() };
        if self.capture(stream, &regions, node)? {
            return Ok(());
        }
        let starts = self.late_gate();
        let work = move || {
            if starts() {
                // SAFETY: `regions` keeps the extents alive.
                unsafe { launch.run() };
            }
            drop(regions);
        };
        self.enqueue_work(stream, work)
    }

    fn admit_module(&self, handle: usize) -> Outcome {
        let device =
            self.modules.get(&handle).unwrap_or_else(|| violation("a dead module is used"));
        require(*device == thread::current()?, code::INVALID_HANDLE)
    }
}

//! Finds NIXL's C library, and declares the part of it that is used.

use std::ffi::{OsString, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bufferry::RemoteError;

/// The one version of NIXL that is accepted, since NIXL does not promise a stable ABI.
pub const NIXL_VERSION: &str = "1.5.2";

/// NVIDIA has a wheel for each major version of CUDA. Either works without a GPU.
const WHEELS: [&str; 2] = ["nixl_cu13", "nixl_cu12"];

const DEFAULT_FOLDER: &str = ".local/share/bufferry/nixl";

pub(super) type Handle = *mut c_void;
pub(super) type Status = c_int;

pub(super) const SUCCESS: Status = 0;
pub(super) const IN_PROGRESS: Status = 1;
pub(super) const HOST_MEMORY: c_int = 0;
pub(super) const GPU_MEMORY: c_int = 1;

#[repr(C)]
#[derive(Default)]
pub(super) struct AgentConfig {
    pub progress_thread: bool,
    pub listen_thread: bool,
    pub listen_port: c_int,
    /// 0 leaves the locking to the caller.
    pub thread_sync: c_int,
    pub workers: c_uint,
    pub progress_delay_us: u64,
    pub listen_delay_us: u64,
    pub capture_telemetry: bool,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Library {
            /// # Safety
            /// The file is the C library of the pinned version.
            unsafe fn load(path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: the caller's promise.
                unsafe {
                    // It starts threads and hooks the allocator, so it is never unloaded.
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new(path)?);
                    Ok(Self { $($name: *library.get(concat!("nixl_capi_", stringify!($name)))?,)* })
                }
            }

            /// A library whose every call succeeds.
            #[cfg(test)]
            pub fn doing_nothing() -> Self {
                $(extern "C" fn $name($(_: $argument),*) -> Status { SUCCESS })*
                Self { $($name,)* }
            }
        }
    };
}

// A last `Handle` that is not named here is for optional arguments, and may be null.
functions! {
    create_configured_agent(*const c_char, *const AgentConfig, *mut Handle);
    destroy_agent(Handle);
    create_params(*mut Handle);
    params_add(Handle, *const c_char, *const c_char);
    destroy_params(Handle);
    create_backend(Handle, *const c_char, Handle, *mut Handle);
    destroy_backend(Handle);
    create_reg_dlist(c_int, *mut Handle);
    reg_dlist_add_desc(Handle, usize, usize, u64, *const c_void, usize);
    destroy_reg_dlist(Handle);
    register_mem(Handle, Handle, Handle);
    deregister_mem(Handle, Handle, Handle);
    get_local_md(Handle, *mut *mut c_void, *mut usize);
    get_local_partial_md(Handle, Handle, *mut *mut c_void, *mut usize, Handle);
    load_remote_md(Handle, *const c_void, usize, *mut *mut c_char);
    invalidate_remote_md(Handle, *const c_char);
    create_xfer_dlist(c_int, *mut Handle);
    xfer_dlist_add_desc(Handle, usize, usize, u64);
    destroy_xfer_dlist(Handle);
    create_xfer_req(Handle, c_int, Handle, Handle, *const c_char, *mut Handle, Handle);
    post_xfer_req(Handle, Handle, Handle);
    get_xfer_status(Handle, Handle);
    release_xfer_req(Handle, Handle);
    destroy_xfer_req(Handle);
}

impl Library {
    /// The process's copy, which the first call that succeeds loads from its `folder`.
    pub fn get(folder: Option<&Path>) -> Result<&'static Self, RemoteError> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let folder = folder.map_or_else(default_folder, Path::to_owned);
        let unavailable = |problem: String| {
            RemoteError::Unavailable(format!(
                "NIXL {NIXL_VERSION} {problem}; install it with: \
                 pip install --no-deps --upgrade --target {folder:?} nixl-cu13=={NIXL_VERSION} \
                 (nixl-cu12 for a CUDA 12 driver), or set BUFFERRY_NIXL to the folder that has it"
            ))
        };
        let path = find(&folder)
            .ok_or_else(|| unavailable(format!("is not in {folder:?}{}", other_wheels(&folder))))?;
        // SAFETY: the wheel's own record says that it has the pinned version.
        let library = unsafe { Self::load(&path) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            unavailable(format!("does not load ({cause})"))
        })?;
        Ok(LOADED.get_or_init(|| library))
    }
}

fn default_folder() -> PathBuf {
    let chosen = std::env::var_os("BUFFERRY_NIXL").filter(|folder| !folder.is_empty());
    let in_home = || std::env::home_dir().unwrap_or_else(|| "/".into()).join(DEFAULT_FOLDER);
    chosen.map_or_else(in_home, PathBuf::from)
}

fn find(folder: &Path) -> Option<PathBuf> {
    let wheel = WHEELS.into_iter().find(|wheel| is_installed(folder, wheel))?;
    Some(folder.join(format!(".{wheel}.mesonpy.libs/libnixl_capi.so")))
}

fn is_installed(folder: &Path, wheel: &str) -> bool {
    folder.join(format!("{wheel}-{NIXL_VERSION}.dist-info")).is_dir()
}

/// Names the wheels of NIXL that a folder does have.
fn other_wheels(folder: &Path) -> String {
    let names = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let wheel = |name: OsString| {
        let wheel = name.to_str()?.strip_suffix(".dist-info")?;
        wheel.starts_with("nixl").then(|| format!(", which has {wheel}"))
    };
    names.filter_map(wheel).collect()
}

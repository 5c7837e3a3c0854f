//! A process loads one driver, once, so whatever needs a particular one runs in a child.

use std::ffi::OsStr;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::driver::settings;

const LIBRARY: &str = "libstand_in.so";
const RERUN: &str = "BUFFERRY_TEST_RERUN";
const FINISHED: &str = "the child's test body finished";
const PATIENCE: Duration = Duration::from_secs(120);

/// A temporary folder in which the driver is called `libcuda.so.1`, and the driver's settings. Keep it until the
/// children have finished.
#[derive(Debug)]
pub struct StandIn {
    /// `None` in a rerun test, which has its driver already.
    folder: Option<PathBuf>,
    settings: Vec<(&'static str, u64)>,
}

impl StandIn {
    /// A CUDA 13 driver with peer access, whose streams run as soon as they can.
    ///
    /// # Panics
    /// If the library is not where cargo builds it, relative to the running program.
    #[allow(clippy::new_without_default, reason = "it creates a folder")]
    pub fn new() -> Self {
        Self { folder: (!is_rerun()).then(offer_library), settings: Vec::new() }
    }

    /// Whether the two devices can be given access to each other's memory.
    #[must_use]
    pub fn peer_access(self, possible: bool) -> Self {
        self.variable(settings::PEER_ACCESS, possible.into())
    }

    /// Whether bufferry's kernel loads, as it does by default.
    #[must_use]
    pub fn kernels(self, load: bool) -> Self {
        self.variable(settings::KERNELS, load.into())
    }

    /// Makes each launch get one bit wrong.
    #[must_use]
    pub fn wrong_kernel(self) -> Self {
        self.variable(settings::WRONG_KERNEL, 1)
    }

    /// Whether a device sees registered memory at the host's addresses, as it does by default, and not under WSL.
    #[must_use]
    pub fn host_addresses(self, usable: bool) -> Self {
        self.variable(settings::HOST_ADDRESSES, usable.into())
    }

    /// Makes streams run late, by delays that follow from the seed.
    #[must_use]
    pub fn shuffled(self, seed: u64) -> Self {
        self.variable(settings::SEED, seed)
    }

    /// Makes the bus free, so that a program shows only its own cost on the CPU. There is then one device.
    ///
    /// Copies, fills, launches, events, waits and changes of context succeed at once, with no lock and no allocation.
    /// They move no bytes, and are not checked, counted, held or failed. Memory and streams are made and counted as
    /// ever, and the launches of the kernel's trial do run.
    #[must_use]
    pub fn free_bus(self) -> Self {
        self.variable(settings::FREE_BUS, 1)
    }

    /// The version to report: 12000 is 12.0, which has no batch copy.
    #[must_use]
    pub fn driver_version(self, version: u32) -> Self {
        self.variable(settings::DRIVER_VERSION, version.into())
    }

    /// Sets one of the child's environment variables.
    #[must_use]
    pub fn variable(mut self, name: &'static str, value: u64) -> Self {
        self.settings.push((name, value));
        self
    }

    /// A command whose process finds this driver ahead of any other, and has `BUFFERRY_BACKEND=cuda`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        self.prepare(&mut command);
        command
    }

    /// [`rerun`] under this driver.
    pub fn rerun(&self, body: impl FnOnce()) -> Option<String> {
        rerun(|command| self.prepare(command), body)
    }

    fn prepare(&self, command: &mut Command) {
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let inherited = env::split_paths(&inherited).filter(|path| !path.as_os_str().is_empty());
        let search = env::join_paths(self.folder.iter().cloned().chain(inherited)).unwrap();
        command.env("LD_LIBRARY_PATH", search).env("BUFFERRY_BACKEND", "cuda");
        command.envs(self.settings.iter().map(|(name, value)| (name, value.to_string())));
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        _ = self.folder.as_ref().map(fs::remove_dir_all);
    }
}

fn offer_library() -> PathBuf {
    static FOLDERS: AtomicUsize = AtomicUsize::new(0);
    let program = env::current_exe().unwrap();
    // Tests lie in `deps` with the library, programs one folder up, and examples in a folder beside it.
    let library = (program.ancestors().skip(1).take(2))
        .map(|folder| folder.join("deps").join(LIBRARY))
        .find(|library| library.exists())
        .unwrap_or_else(|| panic!("no deps/{LIBRARY} near {}", program.display()));
    let folder = loop {
        let number = FOLDERS.fetch_add(1, Ordering::Relaxed);
        let folder =
            env::temp_dir().join(format!("bufferry-driver-{}-{number}", std::process::id()));
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
            created => break created.map(|()| folder).unwrap(),
        }
    };
    // bufferry asks for the first name, and cudarc for the second.
    for name in ["libcuda.so.1", "libcuda.so"] {
        std::os::unix::fs::symlink(&library, folder.join(name)).unwrap();
    }
    folder
}

/// Whether this process is the child of a [`rerun`].
pub fn is_rerun() -> bool {
    env::var_os(RERUN).is_some()
}

/// Runs the calling `#[test]` again in a child, set up by `prepare`, where `body` runs. Returns the child's
/// output, or `None` in the child itself.
///
/// # Panics
/// Unless the child finishes `body`, prints no panic and exits with status 0, all within two minutes.
pub fn rerun(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) -> Option<String> {
    if is_rerun() {
        body();
        println!("{FINISHED}");
        return None;
    }
    let test = thread::current().name().expect("the harness names each test's thread").to_owned();
    let (mut pipe, writer) = std::io::pipe().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&test, "--exact", "--nocapture", "--include-ignored"]).env(RERUN, "1");
    command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
    prepare(&mut command);
    let mut child = command.spawn().unwrap();
    drop(command);
    let reader = thread::spawn(move || {
        let mut output = String::new();
        pipe.read_to_string(&mut output).map(|_| output)
    });

    let start = Instant::now();
    let status = loop {
        match child.try_wait().unwrap() {
            Some(status) => break status,
            None if start.elapsed() > PATIENCE => child.kill().unwrap(),
            None => thread::sleep(Duration::from_millis(2)),
        }
    };
    let output = reader.join().unwrap().unwrap();
    assert!(status.success() && output.contains(FINISHED), "the child: {status}\n{output}");
    assert!(!output.contains("panicked"), "{output}");
    Some(output)
}

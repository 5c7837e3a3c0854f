//! Writes spans to a file in the Trace Event Format, which Perfetto opens.
//!
//! Nothing is buffered, so there is nothing to flush at an exit. The file is a JSON array with an event on each line.
//! A writer locks it, and puts its lines and a new `]` in place of the old one. So it is whole between any two
//! writes, and any number of managers and processes can share it.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};
use std::{env, process, thread};

use bufferry_backend::runtime::{Mutex, Process};
use bufferry_backend::{Device, DeviceError};
use serde_json::{Value, json};

use crate::TransferOptions;

const VARIABLE: &str = "BUFFERRY_TRACE";
/// An event that readers pass over. It tells our files from others, and lets every later line start with a comma.
const FIRST_LINE: &[u8] =
    b"[{\"name\":\"bufferry\",\"ph\":\"M\",\"pid\":0,\"tid\":0,\"args\":{}}\n";
const LAST_LINE: &[u8] = b"]\n";
/// JSON escapes a line feed within text, so this is found only after a whole event.
const EVENT_END: &[u8] = b"}\n";
/// A writer that is stopped while it has the lock, as by a debugger, must not stop the others' transfers.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const LOCK_PAUSE: Duration = Duration::from_micros(50);

/// One manager's handle on the file.
#[derive(Debug)]
pub(crate) struct TraceFile {
    path: PathBuf,
    device: String,
    process: Process,
    pid: u32,
    /// A time to tell this handle's spans from others', since a process id can come again.
    opened: u128,
    spans: AtomicU64,
    /// `None` after a write has failed.
    writer: Mutex<Option<Writer>>,
}

/// A span that has begun in the file. It ends when this is dropped.
#[derive(Debug)]
pub(crate) struct TraceSpan {
    file: Arc<TraceFile>,
    name: String,
    id: String,
    began: (Duration, Instant),
    /// What is known only at its end.
    pub results: Value,
}

impl TraceFile {
    /// Opens the file that the options name, or else the environment, if either does.
    pub fn open(
        options: &TransferOptions,
        device: &Device,
    ) -> Result<Option<Arc<Self>>, DeviceError> {
        let (name, path) = match &options.trace {
            Some(path) => ("TransferOptions::trace", path.clone()),
            None => match env::var_os(VARIABLE) {
                Some(path) if !path.as_encoded_bytes().trim_ascii().is_empty() => {
                    (VARIABLE, path.into())
                }
                _ => return Ok(None),
            },
        };
        let writer = Writer::open(&path).map_err(|error| DeviceError::InvalidSetting {
            name,
            value: path.display().to_string(),
            expected: format!("a file that a trace can be written to: {error}"),
        })?;
        Ok(Some(Arc::new(Self {
            path,
            device: device.to_string(),
            process: Process::current(),
            pid: process::id(),
            opened: since_epoch().as_nanos(),
            spans: AtomicU64::new(0),
            writer: Mutex::new(Some(writer)),
        })))
    }

    /// Begins a span. Perfetto gives those of one `kind` and device a track.
    pub fn begin(self: &Arc<Self>, kind: &str, arguments: Value) -> TraceSpan {
        let number = self.spans.fetch_add(1, Ordering::Relaxed);
        if number == 0 {
            let program = env::current_exe().unwrap_or_default();
            let name = program.file_name().unwrap_or_default().to_string_lossy();
            self.write(json!({
                "name": "process_name", "ph": "M", "pid": self.pid, "tid": self.pid, "args": { "name": name },
            }));
        }
        let span = TraceSpan {
            file: Arc::clone(self),
            name: format!("{kind} {}", self.device),
            id: format!("{:x}-{number}", self.opened),
            began: (since_epoch(), Instant::now()),
            results: json!({}),
        };
        span.write("b", span.began.0, arguments);
        span
    }

    fn write(&self, event: Value) {
        // A forked child shares the file's lock with its parent, and may have inherited ours held.
        if self.process.has_forked() {
            return;
        }
        let line = format!(",{event}\n");
        let mut writer = self.writer.lock();
        if let Some(Err(error)) = writer.as_mut().map(|writer| writer.append(line.as_bytes())) {
            *writer = None;
            drop(writer);
            // No transfer is to blame, and C and Python have no subscriber that could hear of it.
            let path = &self.path;
            _ = writeln!(io::stderr(), "bufferry: the trace in {path:?} stops here: {error}");
        }
    }
}

impl TraceSpan {
    /// The format's asynchronous events are the ones that may overlap.
    fn write(&self, phase: &str, time: Duration, arguments: Value) {
        let (pid, micros) = (self.file.pid, time.as_nanos() as f64 / 1e3);
        self.file.write(json!({
            "name": self.name, "cat": "bufferry", "ph": phase, "ts": micros,
            "pid": pid, "tid": pid, "id2": { "local": self.id }, "args": arguments,
        }));
    }
}

impl Drop for TraceSpan {
    fn drop(&mut self) {
        let (time, results) = (self.began.0 + self.began.1.elapsed(), self.results.take());
        self.write("e", time, results);
    }
}

/// The one clock that all processes share.
fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[derive(Debug)]
struct Writer {
    file: File,
    /// The file's length after our last write. While it has that length, its end need not be read.
    len: Option<u64>,
}

impl Writer {
    fn open(path: &Path) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut writer = Self { file, len: None };
        writer.append(b"").map(|()| writer)
    }

    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        let start = Instant::now();
        while let Err(refusal) = self.file.try_lock() {
            match refusal {
                TryLockError::Error(error) => return Err(error),
                TryLockError::WouldBlock if start.elapsed() > LOCK_PATIENCE => {
                    return Err(io::Error::other("another process keeps it locked"));
                }
                TryLockError::WouldBlock => thread::sleep(LOCK_PAUSE),
            }
        }
        let appended = self.append_locked(lines);
        appended.and(self.file.unlock())
    }

    fn append_locked(&mut self, lines: &[u8]) -> io::Result<()> {
        let len = self.file.seek(SeekFrom::End(0))?;
        let (start, first) = match len {
            0 => (0, FIRST_LINE),
            _ if self.len == Some(len) => (len - LAST_LINE.len() as u64, &[][..]),
            _ => (self.end_of_events(len)?, &[][..]),
        };
        self.replace(start, len, &[first, lines, LAST_LINE].concat()).inspect_err(|_| {
            // A full disk still has room for what was there.
            _ = self.replace(start, u64::MAX, if start == 0 { b"" } else { LAST_LINE });
        })
    }

    /// Makes `text` the end of a file of `len` bytes, from `start` on.
    fn replace(&mut self, start: u64, len: u64, text: &[u8]) -> io::Result<()> {
        let end = start + text.len() as u64;
        self.file.seek(SeekFrom::Start(start))?;
        self.file.write_all(text)?;
        if end < len {
            self.file.set_len(end)?;
        }
        self.len = Some(end);
        Ok(())
    }

    /// Where the last whole event ends. A writer that was killed may have left a part of another.
    fn end_of_events(&mut self, len: u64) -> io::Result<u64> {
        const STEP: u64 = 256;
        let first = FIRST_LINE.len() as u64;
        if self.read(0, first.min(len))? != FIRST_LINE {
            return Err(io::Error::other("it holds something else; remove it, or name another"));
        }
        let mut end = len;
        while end > first {
            let start = end.saturating_sub(STEP);
            let tail = self.read(start, end)?;
            if let Some(at) = tail.windows(EVENT_END.len()).rposition(|it| it == EVENT_END) {
                return Ok(start + (at + EVENT_END.len()) as u64);
            }
            // The mark may lie across two reads.
            end = start + 1;
        }
        Ok(first)
    }

    fn read(&mut self, start: u64, end: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (end - start) as usize];
        self.file.seek(SeekFrom::Start(start))?;
        self.file.read_exact(&mut bytes).map(|()| bytes)
    }
}

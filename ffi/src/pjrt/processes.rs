//! The processes of a distributed program, which learn of each other's devices through the caller's key-value store.

use std::str;

use super::Error;
use super::device::Description;
use super::sys::args::Client_Create;
use super::sys::{CallbackError, KeyValueGetCallback_Args as Get, KeyValuePutCallback_Args as Put};
use crate::xla_abi::{Code, Declared, Given, List, Ref, Result, Status};

/// As long as XLA's own clients wait for each other's devices.
const TIMEOUT_MS: i32 = 120_000;

static MAKE_ERROR: CallbackError = Some(make_error);

unsafe extern "C" fn make_error(code: Code, start: *const u8, len: usize) -> Ref<Error> {
    let message = List { start, len };
    // SAFETY: the caller's message is live for the call.
    let message = unsafe { Given::new(&message) }.get().unwrap_or_default();
    Error::from_outcome(Err(Status::new(code, String::from_utf8_lossy(message))))
}

/// Which of a program's processes this is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Process {
    pub index: usize,
    pub count: usize,
    pub partition: Option<i64>,
}

impl Process {
    /// Tells the other processes of `ours`, and gives their devices. Without a store it knows of none.
    pub fn exchange(
        self,
        args: Given<Client_Create>,
        ours: &[Description],
    ) -> Result<Vec<Description>> {
        if self.count == 1 || args.kv_put_callback.is_none() || args.kv_get_callback.is_none() {
            return Ok(Vec::new());
        }
        let (store, list) = (Store(args), ours.iter().map(line_of).collect::<String>());
        match store.put(self.index, &list) {
            // An earlier client of this process has told them.
            Err(refusal)
                if refusal.code == Code::ALREADY_EXISTS && store.get(self.index)? == list => {}
            outcome => outcome?,
        }
        let mut theirs = Vec::new();
        for index in (0..self.count).filter(|&index| index != self.index) {
            for line in store.get(index)?.lines() {
                theirs.push(read_line(index, line).ok_or_else(|| {
                    Status::invalid(format!("process {index} describes a device as {line:?}"))
                })?);
            }
        }
        Ok(theirs)
    }
}

fn line_of(Description { ordinal, partition, backend, kind, .. }: &Description) -> String {
    let partition = partition.map(|index| index.to_string()).unwrap_or_default();
    format!("{ordinal},{partition},{backend},{kind}\n")
}

fn read_line(process: usize, line: &str) -> Option<Description> {
    let mut fields = line.splitn(4, ',');
    let ordinal = fields.next()?.parse().ok().filter(|&ordinal| ordinal < Description::MOST)?;
    let partition = Some(fields.next()?).filter(|text| !text.is_empty());
    let partition = partition.map(str::parse).transpose().ok()?;
    let (backend, kind) = (fields.next()?.into(), fields.next()?.into());
    Some(Description { process, ordinal, partition, backend, kind })
}

/// Has a list of devices for each process.
struct Store<'a>(Given<'a, Client_Create>);

fn key(process: usize) -> String {
    format!("bufferry/devices/{process}")
}

/// # Safety
/// `error` is what one of the store's functions returned.
unsafe fn check(error: Ref<Error>, doing: &str, process: usize) -> Result<()> {
    // SAFETY: the store makes its errors with `make_error`, and gives them up.
    unsafe { Error::into_outcome(error) }.map_err(|Status { code, message }| {
        Status::new(code, format!("cannot {doing} the devices of process {process}: {message}"))
    })
}

impl Store<'_> {
    fn put(&self, process: usize, list: &str) -> Result<()> {
        let key = key(process);
        let mut put = Put {
            struct_size: Put::SIZE,
            extension_start: Ref::NULL,
            key: key.as_str().into(),
            value: list.into(),
            callback_error: &MAKE_ERROR,
            user_arg: self.0.kv_put_user_arg,
        };
        // SAFETY: it is the caller's function, and the strings outlast the call.
        unsafe {
            check(
                self.0.kv_put_callback.map_or(Ref::NULL, |call| call(&mut put)),
                "publish",
                process,
            )
        }
    }

    fn get(&self, process: usize) -> Result<String> {
        let key = key(process);
        let mut get = Get {
            struct_size: Get::SIZE,
            key: key.as_str().into(),
            timeout_in_ms: TIMEOUT_MS,
            callback_error: &MAKE_ERROR,
            user_arg: self.0.kv_get_user_arg,
            ..Get::default()
        };
        // SAFETY: it is the caller's function, and the key outlasts the call.
        unsafe {
            check(self.0.kv_get_callback.map_or(Ref::NULL, |call| call(&mut get)), "learn", process)
        }?;
        // SAFETY: the value is live until its deleter is called.
        let list = unsafe { Given::new(&get) }.value().get();
        let list =
            list.and_then(|list| crate::xla_abi::text("a list of devices", list).map(String::from));
        if let Some(delete) = get.value_deleter_callback {
            // SAFETY: the value has been copied.
            unsafe { delete(get.value.start.cast_mut()) };
        }
        list
    }
}

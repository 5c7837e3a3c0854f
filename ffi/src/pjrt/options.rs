//! What a client is to be: its options say, or else the environment.

use bufferry::{Device, DeviceOptions, Platform};

use super::device::Description;
use super::processes::Process;
use super::sys::{NamedValue, NamedValue_Type};
use crate::xla_abi::{Code, Given, List, Ref, Result, Status, text, unsigned};

const COUNT_VARIABLE: &str = "BUFFERRY_HOST_DEVICES";
/// With this many, every device's id still fits an `int`.
const MOST_PROCESSES: usize = i32::MAX as usize / Description::MOST;

pub(super) struct Options {
    platform: Option<Platform>,
    device_count: Option<usize>,
    limits: DeviceOptions,
    pub process: Process,
}

impl Options {
    pub fn read(options: Given<List<NamedValue>>) -> Result<Self> {
        let (mut platform, mut device_count, mut limits) = (None, None, DeviceOptions::default());
        let mut process = Process { index: 0, count: 1, partition: None };
        for option in options.items()? {
            let name = text("an option's name", option.name().get()?)?;
            let size = || unsigned(name, integer(name, option)?);
            let count = |most| check_count(name, &size()?.to_string(), most);
            match name {
                "backend" => platform = Some(string(name, option)?.parse()?),
                "device_count" => device_count = Some(count(Description::MOST)?),
                "memory_limit" => limits = limits.memory_limit(size()?),
                "node_id" => process.index = size()?,
                "num_nodes" => process.count = count(MOST_PROCESSES)?,
                "partition_index" | "slice_index" => {
                    process.partition = Some(integer(name, option)?)
                }
                // These only say who is calling.
                "ml_framework_name" | "ml_framework_version" => {}
                _ => {
                    return Err(Status::invalid(format!(
                        "{name:?} is not a client option; bufferry's own are backend, device_count and memory_limit"
                    )));
                }
            }
        }
        if process.index >= process.count {
            let Process { index, count, .. } = process;
            return Err(Status::invalid(format!("node_id is {index}, but num_nodes is {count}")));
        }
        Ok(Self { platform, device_count, limits, process })
    }

    pub fn open_devices(&self) -> Result<Vec<Device>> {
        let platform = self.platform.map_or_else(Platform::detect, Ok)?;
        let most = match self.device_count {
            Some(count) => count,
            None if platform == Platform::Host => host_device_count()?,
            None => Description::MOST,
        };
        let backends = platform.usable_backends(most)?;
        if self.device_count.is_some_and(|count| backends.len() < count) {
            let (opened, all) = (backends.len(), platform.device_count()?);
            let why = format!(
                "device_count is {most}, but only {opened} of the {all} devices can be opened"
            );
            return Err(Status::new(Code::UNAVAILABLE, why));
        }
        Ok(backends.into_iter().map(|backend| Device::new(backend, self.limits.clone())).collect())
    }
}

fn host_device_count() -> Result<usize> {
    let value = std::env::var_os(COUNT_VARIABLE).unwrap_or_default();
    match text(COUNT_VARIABLE, value.as_encoded_bytes())?.trim() {
        "" => Ok(1),
        count => check_count(COUNT_VARIABLE, count, Description::MOST),
    }
}

fn check_count(name: &str, text: &str, most: usize) -> Result<usize> {
    text.parse().ok().filter(|count| (1..=most).contains(count)).ok_or_else(|| {
        Status::invalid(format!("{name} is {text:?}, but must be a number from 1 to {most}"))
    })
}

fn string(name: &str, option: Given<NamedValue>) -> Result<String> {
    if option.kind != NamedValue_Type::kString {
        return Err(Status::invalid(format!("the option {name} must be a string")));
    }
    // SAFETY: that kind has this field, which points to that many of the caller's bytes.
    unsafe {
        text(name, Given::new(&Ref::to(option.value.string)).list(option.value_size)?)
            .map(String::from)
    }
}

fn integer(name: &str, option: Given<NamedValue>) -> Result<i64> {
    if option.kind != NamedValue_Type::kInt64 {
        return Err(Status::invalid(format!("the option {name} must be an integer")));
    }
    // SAFETY: that kind has this field.
    Ok(unsafe { option.value.int64 })
}

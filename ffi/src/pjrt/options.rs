//! Which devices a client opens: its options say, or else the environment.

use bufferry::{Device, DeviceOptions, Platform};

use super::sys::{NamedValue, NamedValue_Type};
use crate::xla_abi::{List, Result, Status, unsigned};

const COUNT_VARIABLE: &str = "BUFFERRY_HOST_DEVICES";
/// Far more than any mesh in one process needs, and few enough that a typing error cannot exhaust the machine.
const MOST_DEVICES: usize = 1024;

pub(super) fn open_devices(options: &[NamedValue]) -> Result<Vec<Device>> {
    let (mut platform, mut count, mut limits) = (None, None, DeviceOptions::default());
    for option in options {
        match &*option.name.text()? {
            name @ "backend" => platform = Some(string(name, option)?.parse()?),
            name @ "device_count" => {
                count = Some(check_count(name, &size(name, option)?.to_string())?)
            }
            name @ "memory_limit" => limits = limits.memory_limit(size(name, option)?),
            name => {
                return Err(Status::invalid(format!(
                    "{name:?} is not a client option; bufferry has backend, device_count and memory_limit"
                )));
            }
        }
    }
    let platform = match platform {
        Some(platform) => platform,
        None => Platform::from_env()?.unwrap_or_else(cuda_if_usable),
    };
    let count = match count {
        Some(count) => count,
        None => default_count(platform)?,
    };
    (0..count).map(|ordinal| Ok(Device::new(platform.backend(ordinal)?, limits.clone()))).collect()
}

fn cuda_if_usable() -> Platform {
    Platform::Cuda.device_count().map_or(Platform::Host, |_| Platform::Cuda)
}

fn default_count(platform: Platform) -> Result<usize> {
    let text = std::env::var_os(COUNT_VARIABLE).unwrap_or_default();
    match text.to_string_lossy().trim() {
        text if platform == Platform::Host && !text.is_empty() => check_count(COUNT_VARIABLE, text),
        _ => Ok(platform.device_count()?),
    }
}

fn check_count(name: &str, text: &str) -> Result<usize> {
    text.parse().ok().filter(|count| (1..=MOST_DEVICES).contains(count)).ok_or_else(|| {
        Status::invalid(format!(
            "{name} is {text:?}, but must be a number from 1 to {MOST_DEVICES}"
        ))
    })
}

fn string(name: &str, option: &NamedValue) -> Result<String> {
    if option.kind != NamedValue_Type::kString {
        return Err(Status::invalid(format!("the option {name} must be a string")));
    }
    // SAFETY: that kind has this field.
    let text = List { start: unsafe { option.value.string }, len: option.value_size };
    Ok(text.text()?.into_owned())
}

fn size(name: &str, option: &NamedValue) -> Result<usize> {
    if option.kind != NamedValue_Type::kInt64 {
        return Err(Status::invalid(format!("the option {name} must be an integer")));
    }
    // SAFETY: that kind has this field.
    unsigned(name, unsafe { option.value.int64 })
}

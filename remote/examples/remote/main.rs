//! Sends a model's weights, and scattered pages of a cache, to a second process while they are still being produced.
//!
//! `sender.rs` and `receiver.rs` are the parts to copy. `channel.rs` stands in for your own way to pass a message,
//! such as an RPC. It carries the tickets, and none of the data.

mod channel;
mod data;
mod receiver;
mod sender;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, ExitCode};

use bufferry::{Device, TransferManager};
use bufferry_remote::{Endpoint, EndpointOptions};
use clap::Parser;

use self::channel::Channel;
use self::data::Data;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Sends a model and scattered pages to a second process, which compares every byte. It needs NIXL.
#[derive(Parser)]
struct Arguments {
    /// Each layer adds 14 MB of weights and 4 MB of pages.
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u8).range(1..))]
    layers: u8,
    /// Use this network interface. Without it, nothing leaves this machine.
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// The second process's interface, if it is another.
    #[arg(long, value_name = "NAME", requires = "interface")]
    receiver_interface: Option<String>,
    /// Pass device memory through the host, even if NIXL can reach it.
    #[arg(long)]
    stage_device_memory: bool,
    /// A command that starts the second process, such as `ip netns exec NAME`.
    #[arg(last = true)]
    wrapper: Vec<OsString>,
    /// Be the second process.
    #[arg(long, hide = true)]
    receive: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let Err(error) = run(&arguments) else { return ExitCode::SUCCESS };
    let side = if arguments.receive { "receiver" } else { "sender" };
    _ = writeln!(io::stderr(), "error in the {side}: {error}");
    ExitCode::FAILURE
}

fn run(arguments: &Arguments) -> Result<()> {
    let manager = TransferManager::new(Device::open_default()?);
    let mut options = EndpointOptions::default().stage_device_memory(arguments.stage_device_memory);
    if let Some(name) = &arguments.interface {
        options = options.interface(name);
    }
    let endpoint = Endpoint::with_options(&manager, options)?;
    let data = Data::new(arguments.layers.into())?;

    if arguments.receive {
        receiver::run(&endpoint, &data)
    } else {
        sender::run(&endpoint, &data, Channel::start(second_process(arguments)?)?)
    }
}

/// This program again, as the receiver.
fn second_process(arguments: &Arguments) -> Result<Command> {
    let mut words = arguments.wrapper.clone();
    words.push(env::current_exe()?.into());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).arg("--receive").arg(format!("--layers={}", arguments.layers));
    let interface = arguments.receiver_interface.as_ref().or(arguments.interface.as_ref());
    command.args(interface.map(|name| format!("--interface={name}")));
    command.args(arguments.stage_device_memory.then_some("--stage-device-memory"));
    Ok(command)
}

//! Why a call from a program failed.

use std::fmt;

use bufferry::{Error, PrimitiveType};

/// Why a call from a program failed.
#[derive(Clone, Debug)]
pub enum CallError {
    /// No manager is attached under the name, in this process.
    NotAttached {
        /// The name.
        name: String,
    },
    /// A reload found its stack empty.
    NothingOffloaded {
        /// The stack's key.
        key: String,
        /// The program's device, such as `cuda:0`.
        device: String,
    },
    /// An array's elements have under 8 bits.
    SubByte {
        /// Their type.
        element: PrimitiveType,
    },
    /// The manager refused, or a wait or a copy failed.
    Transfer(Error),
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Transfer(error)
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAttached { name } => write!(
                f,
                "no feeds are attached as {name:?}; see bufferry_feeds_attach, or Manager.attach in Python"
            ),
            Self::NothingOffloaded { key, device } => write!(
                f,
                "{device} has nothing offloaded under the key {key:?}; each reload takes the value of one earlier offload"
            ),
            Self::SubByte { element } => write!(
                f,
                "a call cannot carry {element}, since a program does not say whether it is packed"
            ),
            Self::Transfer(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for CallError {}

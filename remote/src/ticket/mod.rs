//! What a receiver needs to pull an offer, as bytes.
//!
//! | Bytes | Hold |
//! |---|---|
//! | 4 | `BFRT` |
//! | 4 | The version |
//! | 16 + 2 | The sender's IPv6 address, or its IPv4 address mapped to one, and its port |
//! | Any | The [`Body`], in bincode's standard encoding |
//! | 4 | The CRC-32 of all before it |
//!
//! Numbers are little-endian. The sender knows an offer by its whole body, so no part of that can be forged.

mod tree;

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use bufferry::{DynamicForm, Error, RemoteError, Result, Shape};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::tree::{MAX_NODES, Tree};
use crate::protocol::{self, VERSION};

const MAGIC: &[u8; 4] = b"BFRT";
const HEADER: usize = 4 + 4 + 16 + 2;
const CHECKSUM: usize = 4;

/// The right to pull an offer: its sender's address, its shape, and a secret. Whoever has it may pull.
///
/// Carry it as [bytes](Self::as_bytes), or with serde. It is cheap to clone.
#[derive(Clone)]
pub struct Ticket(Arc<Contents>);

struct Contents {
    bytes: Box<[u8]>,
    address: SocketAddr,
    shape: Shape,
    stretches: Vec<usize>,
    form: DynamicForm,
}

#[derive(Serialize, Deserialize)]
struct Body {
    secret: [u8; 16],
    /// Whether its dynamic arrays are in [`DynamicForm::Compact`].
    is_compact: bool,
    shape: Tree,
    /// How many leaves are in each stretch that the sender produces together.
    stretches: Vec<usize>,
}

impl Ticket {
    /// The longest ticket. Its shape also has at most 2<sup>20</sup> nodes.
    pub const MAX_BYTES: usize = 4 << 20;

    pub(crate) fn new(
        address: SocketAddr,
        shape: &Shape,
        stretches: Vec<usize>,
        form: DynamicForm,
    ) -> Result<Self> {
        let too_large =
            |problem: String| Error::InvalidUse(format!("{problem}; offer the tree in parts"));
        if shape.node_count() > MAX_NODES {
            let nodes = shape.node_count();
            return Err(too_large(format!("an offer may have {MAX_NODES} nodes, not {nodes}")));
        }
        let is_compact = form == DynamicForm::Compact;
        let body = Body { secret: crate::secret()?, is_compact, shape: Tree::of(shape), stretches };
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let (version, port) = (VERSION.to_le_bytes(), address.port().to_le_bytes());
        let mut bytes = [&MAGIC[..], &version, &ip.octets(), &port].concat();
        bincode::serde::encode_into_std_write(&body, &mut bytes, protocol::config())
            .expect("a vector takes any body");
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        if bytes.len() > Self::MAX_BYTES {
            let (most, len) = (Self::MAX_BYTES, bytes.len());
            return Err(too_large(format!("a ticket may have {most} bytes, not {len}")));
        }
        let (bytes, shape, stretches) = (bytes.into(), shape.clone(), body.stretches);
        Ok(Self(Arc::new(Contents { bytes, address, shape, stretches, form })))
    }

    /// Reads the bytes that [`as_bytes`](Self::as_bytes) gave. It needs neither NIXL nor an endpoint.
    ///
    /// # Errors
    /// [`RemoteError::BadTicket`] if they are cut or damaged, and [`RemoteError::Version`] if they are of another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self(Arc::new(Contents::read(bytes)?)))
    }

    /// Its bytes, which hold its secret.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// The shape of what is offered, with the sender's layouts.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// Where the sender listens.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// What the sender knows the offer by.
    pub(crate) fn body(&self) -> &[u8] {
        &self.0.bytes[HEADER..self.0.bytes.len() - CHECKSUM]
    }

    pub(crate) fn stretches(&self) -> &[usize] {
        &self.0.stretches
    }

    pub(crate) fn form(&self) -> DynamicForm {
        self.0.form
    }
}

impl Contents {
    fn read(bytes: &[u8]) -> Result<Self, RemoteError> {
        let (len, bad) = (bytes.len(), RemoteError::BadTicket);
        if len > Ticket::MAX_BYTES {
            return Err(bad(format!("has {len} bytes, and may have {}", Ticket::MAX_BYTES)));
        }
        if !MAGIC.starts_with(&bytes[..len.min(MAGIC.len())]) {
            return Err(bad(
                "does not start as one of bufferry's does; pass on its bytes unchanged".into(),
            ));
        }
        let cut = || bad(format!("is cut short, at {len} bytes"));
        let (version, rest) =
            bytes.get(MAGIC.len()..).and_then(<[u8]>::split_first_chunk).ok_or_else(cut)?;
        // Before all else, since another version may differ in all else.
        let found = u32::from_le_bytes(*version);
        if found != VERSION {
            return Err(RemoteError::Version { found, supported: VERSION });
        }
        let (ip, rest) = rest.split_first_chunk::<16>().ok_or_else(cut)?;
        let (port, rest) = rest.split_first_chunk().ok_or_else(cut)?;
        let (body, checksum) = rest.split_last_chunk().ok_or_else(cut)?;
        if crc32fast::hash(&bytes[..len - CHECKSUM]) != u32::from_le_bytes(*checksum) {
            return Err(bad(format!(
                "is cut short or damaged: its {len} bytes fail their checksum"
            )));
        }

        let (Body { is_compact, shape, stretches, .. }, used) =
            bincode::serde::decode_from_slice(body, protocol::config())
                .map_err(|error| bad(format!("cannot be read: {error}")))?;
        if used < body.len() {
            return Err(bad("has bytes after its end".into()));
        }
        let bad_shape = |problem| bad(format!("has a bad shape: {problem}"));
        let shape = shape.to_shape().map_err(bad_shape)?;
        shape.check_transferable().map_err(|error| bad_shape(error.to_string()))?;
        let leaves = stretches.iter().try_fold(0, |sum, count| count.checked_add(sum));
        let none_is_empty = !stretches.is_empty() && !stretches.contains(&0);
        if leaves != Some(shape.leaf_count()) || !(none_is_empty || stretches == [0]) {
            return Err(bad("does not list the leaves of its shape".into()));
        }
        let address =
            SocketAddr::new(Ipv6Addr::from(*ip).to_canonical(), u16::from_le_bytes(*port));
        let form = if is_compact { DynamicForm::Compact } else { DynamicForm::Bounded };
        Ok(Self { bytes: bytes.into(), address, shape, stretches, form })
    }
}

impl PartialEq for Ticket {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl Eq for Ticket {}

impl Serialize for Ticket {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.as_bytes())
    }
}

impl<'de> Deserialize<'de> for Ticket {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?;
        Self::from_bytes(&bytes).map_err(serde::de::Error::custom)
    }
}

/// It leaves out the secret.
impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ticket for {} from {}", self.shape().brief(), self.address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket(shape: &Shape, address: &str) -> Ticket {
        let (address, stretches) = (address.parse().unwrap(), vec![shape.leaf_count()]);
        Ticket::new(address, shape, stretches, DynamicForm::Compact).unwrap()
    }

    #[test]
    fn it_comes_back_from_bytes_and_from_json() {
        let shapes =
            ["()", "f32[]", "(s4[9,<=5]{0,1:T(2,2)E(4)}, ((), token[]), ((), token[]), u8[0])"];
        for (shape, address) in
            shapes.into_iter().zip(["127.0.0.1:1", "[::1]:65535"].iter().cycle())
        {
            let sent = ticket(&shape.parse().unwrap(), address);
            let json = serde_json::to_string(&sent).unwrap();
            for got in
                [Ticket::from_bytes(sent.as_bytes()).unwrap(), serde_json::from_str(&json).unwrap()]
            {
                assert_eq!((got.shape(), got.address()), (sent.shape(), address.parse().unwrap()));
                assert_eq!((got.stretches(), got.form()), (sent.stretches(), DynamicForm::Compact));
            }
        }
    }

    #[test]
    fn repeated_layers_take_no_room() {
        let layer: Shape = "(bf16[4096,4096], bf16[4096], bf16[4096,4096])".parse().unwrap();
        let model = Shape::tuple(vec![layer; 1000]).unwrap();
        assert!(ticket(&model, "127.0.0.1:1").as_bytes().len() < 128);
    }
}

//! What XLA passes to a handler, checked.

use std::ptr;
use std::time::{Duration, Instant};

use bufferry::{Address, PrimitiveType};

use super::api::Xla;
use super::sys::{
    self, Api_Version, ArgType, AttrType, Buffer, ByteSpan, CallFrame, DataType, ExecutionStage,
    Extension_Type, Metadata_Extension, RetType, Scalar,
};
use crate::calls::{DEFAULT_TIMEOUT, ProgramArray};
use crate::xla_abi::{Code, Declared, Given, Ref, Result, Status, array_of, text};

/// What one execution of a handler is given, without its token.
pub(super) struct Arguments<'a> {
    pub feed: &'a str,
    pub key: &'a str,
    pub deadline: Option<Instant>,
    pub operands: Vec<ProgramArray>,
    pub results: Vec<ProgramArray>,
}

/// Answers XLA's question about the handler's version, or else runs `execute`.
pub(super) fn handle(
    frame: Given<Ref<CallFrame>>,
    execute: impl FnOnce(Given<CallFrame>) -> Result<()>,
) -> sys::Error {
    // Without a frame there is no way to make an error.
    let Some(frame) = frame.optional() else { return ptr::null_mut() };
    let outcome = Status::catch(|| match frame.extension_start().optional() {
        Some(extension) if extension.kind == Extension_Type::Metadata => {
            // SAFETY: an extension of that kind is such a struct.
            describe(frame, unsafe { frame.extension_start().get_as() }?)
        }
        _ if frame.stage == ExecutionStage::EXECUTE => execute(frame),
        _ => Err(Status::invalid("the handler must be registered for the execute stage alone")),
    });
    outcome.err().map_or(ptr::null_mut(), |status| Xla(frame).error(status))
}

fn describe(frame: Given<CallFrame>, question: Given<Metadata_Extension>) -> Result<()> {
    // SAFETY: XLA gave us the struct to fill, and every version has these fields.
    let metadata = unsafe { question.metadata.as_mut() };
    let metadata = metadata.ok_or_else(|| Status::invalid("the metadata is null"))?;
    let (major_version, minor_version) =
        Xla(frame).version().unwrap_or_default().clamp(sys::OLDEST_VERSION, sys::VERSION);
    let (struct_size, extension_start) = (Api_Version::SIZE, Ref::NULL);
    metadata.api_version =
        Api_Version { struct_size, extension_start, major_version, minor_version };
    metadata.traits = 0;
    Ok(())
}

impl<'a> Arguments<'a> {
    pub fn read(frame: Given<'a, CallFrame>, has_key: bool) -> Result<Self> {
        let (args, rets, attrs) = (frame.args(), frame.rets(), frame.attrs());
        // SAFETY: each list has its struct's size.
        let (mut operands, mut results) = unsafe {
            (
                buffers(
                    args.types().list(args.size)?,
                    args.args().items(args.size)?,
                    ArgType::BUFFER,
                )?,
                buffers(
                    rets.types().list(rets.size)?,
                    rets.rets().items(rets.size)?,
                    RetType::BUFFER,
                )?,
            )
        };
        // This also catches a forgotten token, in whose place an array would silently be left out.
        let is_token = |(given, returned): (Given<Buffer>, Given<Buffer>)| {
            given.dtype == returned.dtype
                && (given.data == returned.data || given.dtype == DataType::TOKEN)
        };
        if !operands.pop().zip(results.pop()).is_some_and(is_token) {
            return Err(Status::invalid(
                "the last operand must be a token, such as an int32, that is aliased to the last result",
            ));
        }

        let (mut feed, mut key, mut timeout) = (None, "", Some(DEFAULT_TIMEOUT));
        let len = attrs.size;
        // SAFETY: each list has the struct's size.
        let (names, kinds, values) = unsafe {
            (attrs.names().items(len)?, attrs.types().list(len)?, attrs.attrs().items(len)?)
        };
        for ((name, &kind), value) in names.zip(kinds).zip(values) {
            match (text("an attribute's name", name.required()?.ptr().get()?)?, kind) {
                ("feed", AttrType::STRING) => {
                    // SAFETY: an attribute of that kind is such a struct.
                    feed = Some(string("feed", unsafe { value.get_as() }?)?);
                }
                ("key", AttrType::STRING) if has_key => {
                    // SAFETY: likewise.
                    key = string("key", unsafe { value.get_as() }?)?;
                }
                ("timeout_ms", AttrType::SCALAR) => {
                    // SAFETY: likewise.
                    timeout = milliseconds(unsafe { value.get_as() }?)?;
                }
                (name, _) => {
                    let strings = if has_key { "feed and key, strings" } else { "feed, a string" };
                    return Err(Status::invalid(format!(
                        "cannot use the attribute {name:?}; there are {strings}, and timeout_ms, an int64"
                    )));
                }
            }
        }
        Ok(Self {
            feed: feed.ok_or_else(|| Status::invalid("the attribute feed is missing"))?,
            key,
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            operands: operands.into_iter().map(array).collect::<Result<_>>()?,
            results: results.into_iter().map(array).collect::<Result<_>>()?,
        })
    }
}

fn string<'a>(attribute: &str, value: Given<'a, ByteSpan>) -> Result<&'a str> {
    str::from_utf8(value.ptr().get()?).map_err(|error| {
        Status::invalid(format!("the attribute {attribute} is not UTF-8: {error}"))
    })
}

/// `None` for a negative number.
fn milliseconds(scalar: Given<Scalar>) -> Result<Option<Duration>> {
    if scalar.dtype != DataType::S64 {
        return Err(Status::invalid("the attribute timeout_ms must be an int64"));
    }
    // SAFETY: that is its type.
    let value = unsafe { scalar.value().get_as::<i64>() }?;
    Ok(u64::try_from(*value).ok().map(Duration::from_millis))
}

fn buffers<'a, Kind: PartialEq>(
    kinds: &[Kind],
    values: impl Iterator<Item = Given<'a, Ref<Buffer>>>,
    buffer: Kind,
) -> Result<Vec<Given<'a, Buffer>>> {
    if kinds.iter().any(|kind| *kind != buffer) {
        return Err(Status::new(Code::UNIMPLEMENTED, "an operand or a result is not a buffer"));
    }
    values.map(Given::required).collect()
}

fn array(buffer: Given<Buffer>) -> Result<ProgramArray> {
    let element = PrimitiveType::from_xla_number(buffer.dtype.0).ok_or_else(|| {
        Status::invalid(format!("XLA's type {} is not that of an array", buffer.dtype.0))
    })?;
    // SAFETY: there is one for each dimension.
    let shape = array_of(element, unsafe { buffer.dims().list(buffer.rank) }?)?;
    Ok(ProgramArray::new(element, shape.dimensions(), Address::of_host(buffer.data))?)
}

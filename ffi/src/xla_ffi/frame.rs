//! What XLA passes to a handler, checked.

use std::ffi::CString;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use bufferry::{ArrayShape, PrimitiveType};

use super::sys::{
    self, Api_Version, ArgType, AttrType, Buffer, ByteSpan, CallFrame, DataType, Error_Create_Args,
    ExecutionStage, Extension_Type, Metadata_Extension, RetType, Scalar,
};
use crate::xla_abi::{Code, Declared, Given, Ref, Result, Status, array_of, text};

/// The call may run on the very thread that would fill the queue next, so by default it does not wait for ever.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// One execution of a handler, without its token.
pub(super) struct Call {
    pub feed: String,
    pub deadline: Option<Instant>,
    pub operands: Vec<Array>,
    pub results: Vec<Array>,
}

/// A row-major array in XLA's memory.
pub(super) struct Array {
    pub shape: ArrayShape,
    pub bytes: *mut [u8],
}

/// Answers XLA's question about the handler's version, or else runs `handler`.
pub(super) fn handle(frame: Given<Ref<CallFrame>>, handler: fn(Call) -> Result<()>) -> sys::Error {
    // Without a frame there is no way to make an error.
    let Some(frame) = frame.optional() else { return ptr::null_mut() };
    let outcome = Status::catch(|| match frame.extension_start().optional() {
        Some(extension) if extension.kind == Extension_Type::Metadata => {
            // SAFETY: an extension of that kind is such a struct.
            describe(frame, unsafe { frame.extension_start().get_as() }?)
        }
        _ if frame.stage == ExecutionStage::EXECUTE => handler(Call::read(frame)?),
        _ => Err(Status::invalid("the handler must be registered for the execute stage alone")),
    });
    outcome.err().map_or(ptr::null_mut(), |status| to_error(frame, status))
}

fn describe(frame: Given<CallFrame>, question: Given<Metadata_Extension>) -> Result<()> {
    // SAFETY: XLA gave us the struct to fill, and every version has these fields.
    let metadata = unsafe { question.metadata.as_mut() };
    let metadata = metadata.ok_or_else(|| Status::invalid("the metadata is null"))?;
    let theirs = frame.api().optional().map(|api| api.api_version);
    let theirs = theirs.map(|version| (version.major_version, version.minor_version));
    let (major_version, minor_version) =
        theirs.unwrap_or_default().clamp(sys::OLDEST_VERSION, sys::VERSION);
    let (struct_size, extension_start) = (Api_Version::SIZE, Ref::NULL);
    metadata.api_version =
        Api_Version { struct_size, extension_start, major_version, minor_version };
    metadata.traits = 0;
    Ok(())
}

fn to_error(frame: Given<CallFrame>, status: Status) -> sys::Error {
    let message = CString::new(status.message.replace('\0', "\\0")).unwrap_or_default();
    let mut args = Error_Create_Args {
        struct_size: Error_Create_Args::SIZE,
        extension_start: Ref::NULL,
        message: message.as_ptr(),
        errc: status.code,
    };
    let create = frame.api().optional().and_then(|api| api.create_error);
    // SAFETY: it is XLA's function, which copies the message.
    create.map_or(ptr::null_mut(), |create| unsafe { create(&mut args) })
}

impl Call {
    fn read(frame: Given<CallFrame>) -> Result<Self> {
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

        let (mut feed, mut timeout) = (None, Some(DEFAULT_TIMEOUT));
        let len = attrs.size;
        // SAFETY: each list has the struct's size.
        let (names, kinds, values) = unsafe {
            (attrs.names().items(len)?, attrs.types().list(len)?, attrs.attrs().items(len)?)
        };
        for ((name, &kind), value) in names.zip(kinds).zip(values) {
            match (text("an attribute's name", name.required()?.ptr().get()?)?, kind) {
                ("feed", AttrType::STRING) => {
                    // SAFETY: an attribute of that kind is such a struct.
                    let name = unsafe { value.get_as::<ByteSpan>() }?;
                    feed = Some(text("the attribute feed", name.ptr().get()?)?.to_owned());
                }
                ("timeout_ms", AttrType::SCALAR) => {
                    // SAFETY: likewise.
                    timeout = milliseconds(unsafe { value.get_as() }?)?;
                }
                (name, _) => {
                    return Err(Status::invalid(format!(
                        "cannot use the attribute {name:?}; there are feed, a string, and timeout_ms, an int64"
                    )));
                }
            }
        }
        Ok(Self {
            feed: feed.ok_or_else(|| Status::invalid("the attribute feed is missing"))?,
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            operands: operands.into_iter().map(Array::read).collect::<Result<_>>()?,
            results: results.into_iter().map(Array::read).collect::<Result<_>>()?,
        })
    }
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

impl Array {
    fn read(buffer: Given<Buffer>) -> Result<Self> {
        let element = PrimitiveType::from_xla_number(buffer.dtype.0).ok_or_else(|| {
            Status::invalid(format!("XLA's type {} is not that of an array", buffer.dtype.0))
        })?;
        if element.bit_width() < 8 {
            return Err(Status::new(
                Code::UNIMPLEMENTED,
                format!(
                    "a feed cannot carry {element}, since XLA does not say whether it is packed"
                ),
            ));
        }
        // SAFETY: there is one for each dimension.
        let shape = array_of(element, unsafe { buffer.dims().list(buffer.rank) }?)?;
        let len = shape.host_byte_size();
        let start = NonNull::new(buffer.data).or((len == 0).then(NonNull::dangling));
        let start = start.ok_or_else(|| Status::invalid(format!("the data of {shape} is null")))?;
        Ok(Self { shape, bytes: ptr::slice_from_raw_parts_mut(start.as_ptr(), len) })
    }
}

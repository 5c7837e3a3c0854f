//! A small PJRT client. The tests keep whatever they lend alive until its event has fired.

use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use bufferry::PrimitiveType;
pub use bufferry_ffi::pjrt::sys::args::Args;
pub use bufferry_ffi::pjrt::sys::{self, HostBufferSemantics as Semantics, NamedValue, args};
pub use bufferry_ffi::pjrt::{self, GetPjrtApi};
pub use bufferry_ffi::xla_abi::{Code, List, Ref};
use stand_in::StandIn;

pub const PATIENCE: Duration = Duration::from_secs(60);
/// Too many bytes to be staged before an upload returns.
pub const LARGE: usize = 1 << 20;
pub const KINDS: [&str; 3] = ["device", "pinned_host", "unpinned_host"];

pub type Failure = (Code, String);
pub type Result<T> = std::result::Result<T, Failure>;

/// Calls a slot with these fields set, and gives back all the fields.
macro_rules! try_call {
    ($slot:ident { $($fields:tt)* }) => {
        invoke(GetPjrtApi().$slot, args::$slot { $($fields)*, ..Args::new() })
    };
}

macro_rules! call {
    ($($call:tt)*) => { try_call!($($call)*).unwrap() };
}

pub fn invoke<A>(slot: pjrt::Slot<A>, mut args: A) -> Result<A> {
    // SAFETY: see the module's comment.
    outcome(unsafe { slot(&mut args) }).map(|()| args)
}

/// Reads an error and destroys it.
pub fn outcome(error: Ref<pjrt::Error>) -> Result<()> {
    if error == Ref::NULL {
        return Ok(());
    }
    let code = call!(Error_GetCode { error }).code;
    let mut read = args::Error_Message { error, ..Args::new() };
    // SAFETY: the error is ours, and its message is copied before it goes.
    unsafe {
        (GetPjrtApi().Error_Message)(&mut read);
        let message = text(read.message);
        (GetPjrtApi().Error_Destroy)(&mut args::Error_Destroy { error, ..Args::new() });
        Err((code, message))
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, code: Code, words: &str) {
    let (got, message) = result.err().expect("it should have failed");
    assert!(got == code && message.contains(words), "{got:?}: {message}");
}

pub fn values<T: Copy>(list: List<T>) -> Vec<T> {
    // SAFETY: the plugin's lists live as long as their owners.
    (0..list.len).map(|position| unsafe { *list.start.add(position) }).collect()
}

pub fn text(list: List<u8>) -> String {
    String::from_utf8(values(list)).unwrap()
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|position| (position % 251) as u8).collect()
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Runs the calling test with a client of two CUDA devices.
pub fn on_cuda(body: impl FnOnce(Client)) {
    StandIn::new().rerun(|| body(Client::on("cuda")));
}

pub fn on_both(body: impl Fn(Client)) {
    if !stand_in::is_rerun() {
        body(Client::on("host"));
    }
    on_cuda(body);
}

pub fn tiled(
    order: &[i64],
    tile_entries: &[i64],
    tile_ranks: &[usize],
) -> sys::Buffer_MemoryLayout {
    let tiled = sys::Buffer_MemoryLayout_Tiled {
        minor_to_major: List::of(order),
        tile_dims: Ref::to(tile_entries.as_ptr()),
        tile_dim_sizes: List::of(tile_ranks),
        ..Default::default()
    };
    sys::Buffer_MemoryLayout { form: sys::TiledOrStrides { tiled }, ..Default::default() }
}

pub fn strided(byte_strides: &[i64]) -> sys::Buffer_MemoryLayout {
    let strides = sys::Buffer_MemoryLayout_Strides {
        byte_strides: List::of(byte_strides),
        ..Default::default()
    };
    let kind = sys::Buffer_MemoryLayout_Type::Strides;
    sys::Buffer_MemoryLayout { form: sys::TiledOrStrides { strides }, kind, ..Default::default() }
}

pub struct Client(pub Ref<pjrt::Client>);

impl Client {
    pub fn with(options: &[NamedValue]) -> Result<Self> {
        try_call!(Client_Create { create_options: List::of(options) }).map(|made| Self(made.client))
    }

    pub fn on(backend: &str) -> Self {
        Self::with(&[NamedValue::string("backend", backend), NamedValue::int64("device_count", 2)])
            .unwrap()
    }

    pub fn devices(&self) -> Vec<Ref<pjrt::Device>> {
        values(call!(Client_Devices { client: self.0 }).devices)
    }

    pub fn memory(&self, device: usize, kind: &str) -> Ref<pjrt::Memory> {
        let all =
            values(call!(Device_AddressableMemories { device: self.devices()[device] }).memories);
        all.into_iter().find(|&memory| text(call!(Memory_Kind { memory }).kind) == kind).unwrap()
    }

    pub fn bytes_in_use(&self) -> i64 {
        call!(Device_MemoryStats { device: self.devices()[0] }).bytes_in_use
    }

    /// The arguments that copy a dense `u8` array to the first device during the call.
    pub fn upload_of(&self, data: &[u8], dims: &[i64]) -> args::Client_BufferFromHostBuffer {
        args::Client_BufferFromHostBuffer {
            client: self.0,
            data: data.as_ptr(),
            element_type: PrimitiveType::U8.into(),
            dims: List::of(dims),
            device: self.devices()[0],
            ..Args::new()
        }
    }

    /// A buffer, and the event that releases `data`.
    pub fn lend(&self, data: &[u8], host_buffer_semantics: Semantics) -> (Buffer, Event) {
        let dims = [data.len() as i64];
        upload(args::Client_BufferFromHostBuffer {
            host_buffer_semantics,
            ..self.upload_of(data, &dims)
        })
        .unwrap()
    }

    pub fn put(&self, data: &[u8]) -> Buffer {
        self.lend(data, Semantics::kImmutableOnlyDuringCall).0
    }
}

pub fn upload(args: args::Client_BufferFromHostBuffer) -> Result<(Buffer, Event)> {
    let made = invoke(GetPjrtApi().Client_BufferFromHostBuffer, args)?;
    Ok((Buffer(made.buffer), Event(made.done_with_host_buffer)))
}

pub struct Buffer(pub Ref<pjrt::Buffer>);

impl Buffer {
    pub fn ready(&self) -> Event {
        Event(call!(Buffer_ReadyEvent { buffer: self.0 }).event)
    }

    pub fn start_read(
        &self,
        to: &mut [u8],
        host_layout: Ref<sys::Buffer_MemoryLayout>,
    ) -> Result<Event> {
        let (src, dst, dst_size) = (self.0, to.as_mut_ptr(), to.len());
        try_call!(Buffer_ToHostBuffer { src, host_layout, dst, dst_size })
            .map(|read| Event(read.event))
    }

    /// Asks for the size, and reads into that many bytes of 0xEE.
    pub fn read_as(&self, host_layout: Ref<sys::Buffer_MemoryLayout>) -> Result<Vec<u8>> {
        let mut bytes =
            vec![0xEE; try_call!(Buffer_ToHostBuffer { src: self.0, host_layout })?.dst_size];
        self.start_read(&mut bytes, host_layout)?.wait().map(|()| bytes)
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        self.read_as(Ref::NULL)
    }

    pub fn raw(&self, offset: i64, transfer_size: i64) -> Result<Vec<u8>> {
        let mut bytes = vec![0xEE; transfer_size.clamp(0, 1 << 24) as usize];
        let (buffer, dst) = (self.0, bytes.as_mut_ptr());
        let read = try_call!(Buffer_CopyRawToHost { buffer, dst, offset, transfer_size })?;
        Event(read.event).wait().map(|()| bytes)
    }

    pub fn copy_to(&self, dst_memory: Ref<pjrt::Memory>) -> Result<Self> {
        try_call!(Buffer_CopyToMemory { buffer: self.0, dst_memory })
            .map(|copy| Self(copy.dst_buffer))
    }

    pub fn size(&self) -> usize {
        call!(Buffer_OnDeviceSizeInBytes { buffer: self.0 }).on_device_size_in_bytes
    }

    pub fn address(&self) -> *mut u8 {
        call!(Buffer_OpaqueDeviceMemoryDataPointer { buffer: self.0 }).device_memory_ptr
    }
}

pub struct Event(pub Ref<pjrt::Event>);

type Callback = Box<dyn FnOnce(Result<()>) + Send>;

impl Event {
    pub fn is_ready(&self) -> bool {
        call!(Event_IsReady { event: self.0 }).is_ready
    }

    pub fn wait(&self) -> Result<()> {
        try_call!(Event_Await { event: self.0 }).map(drop)
    }

    /// Destroys the event at once, as XLA does.
    pub fn on_ready(self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        unsafe extern "C" fn run(error: Ref<pjrt::Error>, callback: Ref<c_void>) {
            // SAFETY: it is the box from below.
            let callback =
                unsafe { Box::from_raw(callback.as_ptr().cast_mut().cast::<Callback>()) };
            callback(outcome(error));
        }
        let user_arg = Ref::to(Box::into_raw(Box::<Callback>::new(Box::new(callback))).cast());
        call!(Event_OnReady { event: self.0, callback: Some(run), user_arg });
    }

    /// Gets a message for each call of a callback. Its sender is leaked, so that a second call would show.
    pub fn watch(self) -> Receiver<Result<()>> {
        unsafe extern "C" fn run(error: Ref<pjrt::Error>, sender: Ref<c_void>) {
            // SAFETY: it is the sender from below.
            _ = unsafe { &*sender.as_ptr().cast::<Sender<_>>() }.send(outcome(error));
        }
        let (sender, receiver) = mpsc::channel::<Result<()>>();
        let user_arg = Ref::to(Box::into_raw(Box::new(sender)).cast());
        call!(Event_OnReady { event: self.0, callback: Some(run), user_arg });
        receiver
    }
}

macro_rules! destroyed_by {
    ($($handle:ident: $slot:ident($field:ident)),*) => {$(
        impl Drop for $handle {
            fn drop(&mut self) {
                call!($slot { $field: self.0 });
            }
        }
    )*};
}

pub struct Uploads(pub Ref<pjrt::AsyncUploads>);

destroyed_by!(
    Client: Client_Destroy(client),
    Buffer: Buffer_Destroy(buffer),
    Event: Event_Destroy(event),
    Uploads: AsyncHostToDeviceTransferManager_Destroy(transfer_manager)
);

impl Uploads {
    /// One `u8` array for each of `dims`.
    pub fn new(
        memory: Ref<pjrt::Memory>,
        dims: &[&[i64]],
        layouts: &[Ref<sys::Buffer_MemoryLayout>],
    ) -> Result<Self> {
        let element_type = PrimitiveType::U8.into();
        let spec = |dims: &&[i64]| sys::ShapeSpec {
            dims: List::of(dims),
            element_type,
            ..Default::default()
        };
        let specs: Vec<_> = dims.iter().map(spec).collect();
        let (shape_specs, device_layouts) = (List::of(&specs), List::of(layouts));
        try_call!(Client_CreateBuffersForAsyncHostToDevice { shape_specs, device_layouts, memory })
            .map(|made| Self(made.transfer_manager))
    }

    pub fn retrieve(&self, buffer_index: i32) -> Result<Buffer> {
        let transfer_manager = self.0;
        try_call!(AsyncHostToDeviceTransferManager_RetrieveBuffer {
            transfer_manager,
            buffer_index
        })
        .map(|got| Buffer(got.buffer_out))
    }

    pub fn write(
        &self,
        buffer_index: i32,
        offset: i64,
        bytes: &[u8],
        is_last: bool,
    ) -> Result<Event> {
        let sent = try_call!(AsyncHostToDeviceTransferManager_TransferData {
            transfer_manager: self.0,
            buffer_index,
            data: bytes.as_ptr(),
            offset,
            transfer_size: bytes.len() as i64,
            is_last_transfer: is_last.into()
        })?;
        Ok(Event(sent.done_with_h2d_transfer))
    }

    pub fn fail(&self, buffer_index: i32, error_code: Code, message: &str) -> Result<()> {
        let (transfer_manager, error_message) = (self.0, message.into());
        try_call!(AsyncHostToDeviceTransferManager_SetBufferError {
            transfer_manager,
            buffer_index,
            error_code,
            error_message
        })
        .map(drop)
    }
}

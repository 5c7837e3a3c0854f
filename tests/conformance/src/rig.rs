//! What a case is given: a manager on the target's device, and the means to play the runtime around it.

use std::ops::Deref;
use std::sync::Arc;

use bufferry::backend::Kernels;
use bufferry::testing::TestBackend;
use bufferry::{
    Backend, BufferView, Device, DeviceOptions, HostBackend, Op, Operand, OwnedLiteral, Priority,
    Result, ShapedBuffer, Stream, StreamPolicy, TransferManager, TransferOptions,
};

use crate::Open;
use crate::support::shape;

pub struct Rig {
    open: Open,
    pub backend: Arc<dyn Backend>,
    /// The runtime's compute stream.
    pub stream: Stream,
    manager: TransferManager,
}

impl Deref for Rig {
    type Target = TransferManager;

    fn deref(&self) -> &TransferManager {
        &self.manager
    }
}

impl Rig {
    pub fn new(open: Open) -> Self {
        Self::on_hardware(&open, 0)
    }

    fn on_hardware(open: &Open, ordinal: usize) -> Self {
        let backend = open(ordinal).unwrap_or_else(|error| panic!("{error}"));
        Self::over(open, backend, DeviceOptions::default())
    }

    fn over(open: &Open, backend: Arc<dyn Backend>, options: DeviceOptions) -> Self {
        let device = Device::new(Arc::clone(&backend), options);
        // Otherwise the first transfers would go without the kernel while it loads.
        device.kernels();
        let stream = device.create_stream(Priority::Default).unwrap();
        Self { open: Arc::clone(open), backend, stream, manager: TransferManager::new(device) }
    }

    /// Another manager on the same device and stream.
    pub fn with(&self, options: TransferOptions) -> Self {
        let manager = TransferManager::with_options(self.device().clone(), options).unwrap();
        let (backend, stream) = (Arc::clone(&self.backend), self.stream.clone());
        Self { open: Arc::clone(&self.open), backend, stream, manager }
    }

    /// A manager whose staging is eight chunks of 1 KiB, so that small values go round the ring.
    pub fn with_tiny_staging(&self) -> Self {
        self.with(TransferOptions::default().staging_bytes(8 << 10))
    }

    /// A manager with tiny staging whose copies all run on the compute stream. While that is held, a large
    /// transfer stalls after its first chunks.
    pub fn with_one_narrow_stream(&self) -> Self {
        let merged = StreamPolicy::Merged(self.stream.clone());
        self.with(TransferOptions::default().staging_bytes(8 << 10).stream_policy(merged))
    }

    /// Another logical device on the same hardware.
    pub fn logical(&self, options: DeviceOptions) -> Self {
        Self::over(&self.open, Arc::clone(&self.backend), options)
    }

    /// The target's next piece of hardware.
    pub fn neighbour(&self) -> Self {
        Self::on_hardware(&self.open, 1)
    }

    /// Devices of other backends: the host, and the host acting as a GPU.
    pub fn strangers(&self) -> [Self; 2] {
        let backends: [Arc<dyn Backend>; 2] =
            [Arc::new(HostBackend::new(0)), Arc::new(TestBackend::discrete_host(0).shuffled(1))];
        backends.map(|backend| Self::over(&self.open, backend, DeviceOptions::default()))
    }

    /// The same hardware behind a probe that counts, holds and fails calls.
    pub fn probed(&self) -> (Self, Arc<TestBackend>) {
        let probe = Arc::new(TestBackend::new(Arc::clone(&self.backend)));
        (Self::over(&self.open, probe.clone(), DeviceOptions::default()), probe)
    }

    /// Whether bytes reach the device only through streams.
    pub fn is_discrete(&self) -> bool {
        !self.device().info().host_addressable
    }

    pub fn has_kernels(&self) -> bool {
        self.device().kernels() != Kernels::None
    }

    /// A copy of a literal in pinned memory.
    pub fn pinned(&self, value: &OwnedLiteral) -> OwnedLiteral {
        let mut pinned = self.pinned_literal(value.shape()).unwrap();
        pinned.as_literal_mut().copy_from(&value.as_literal()).unwrap();
        pinned
    }

    /// A buffer of this shape and layout, with a value of the same dimensions.
    pub fn holding(&self, text: &str, value: &OwnedLiteral) -> ShapedBuffer {
        let mut buffer = self.allocate(&shape(text)).unwrap();
        self.to_device_into(value, &mut buffer).unwrap();
        buffer
    }

    pub fn new_stream(&self) -> Stream {
        self.device().create_stream(Priority::Default).unwrap()
    }

    /// Stands in for a kernel: it goes straight to the backend, so the library knows nothing of it.
    pub fn enqueue(&self, stream: &Stream, ops: &[Op]) {
        // SAFETY: cases pass a live stream of this backend, and ranges that a launch or an export keeps alive.
        unsafe { self.backend.enqueue(stream.raw(), ops) }.unwrap();
    }

    /// A launch on the compute stream that sets every byte of a new buffer.
    pub fn produce(&self, text: &str, byte: u8) -> ShapedBuffer {
        let mut launch = self.launch(&self.stream).unwrap();
        let output = launch.output(&shape(text)).unwrap();
        self.enqueue(&self.stream, &fills(&output, byte));
        // SAFETY: the fills write all of the output.
        unsafe { launch.commit() }.unwrap().remove(0)
    }

    /// A launch that copies its input to a new buffer.
    pub fn identity<'a>(
        &self,
        stream: &Stream,
        input: impl Into<BufferView<'a>>,
    ) -> Result<ShapedBuffer> {
        let mut launch = self.launch(stream)?;
        let input = launch.read(input)?;
        let output = launch.output(input.shape())?;
        self.enqueue(stream, &copies(&input, &output));
        // SAFETY: the copies read the input and write all of the output.
        Ok(unsafe { launch.commit() }?.remove(0))
    }

    /// An array's bytes as the device holds them.
    pub fn device_bytes<'a>(&self, array: impl Into<BufferView<'a>>) -> Vec<u8> {
        let array = array.into();
        let len = array.shape().as_array().unwrap().device_byte_size();
        self.from_device(array.bytes(0..len).unwrap()).unwrap().to_vec(&[]).unwrap()
    }
}

/// Each leaf's position and length, where it has bytes.
fn lengths(operand: &Operand) -> impl Iterator<Item = (usize, usize)> {
    let leaves = operand.shape().leaves().iter();
    let lengths = leaves.map(|leaf| leaf.as_array().map_or(0, |array| array.device_byte_size()));
    lengths.enumerate().filter(|(_, len)| *len > 0)
}

pub fn fills(output: &Operand, byte: u8) -> Vec<Op> {
    lengths(output)
        .map(|(leaf, len)| Op::Fill { byte, to: output.addresses()[leaf], len })
        .collect()
}

pub fn copies(input: &Operand, output: &Operand) -> Vec<Op> {
    let (from, to) = (input.addresses(), output.addresses());
    lengths(output).map(|(leaf, len)| Op::Copy { from: from[leaf], to: to[leaf], len }).collect()
}

//! A program on a GPU. Its stream and its memory belong to a logical device of which no manager knows.

use std::cell::RefCell;
use std::ops::Deref;
use std::slice;

use bufferry::{
    Address, Block, Device, Event, Frontier, MemoryKind, Op, Platform, Priority, RawStream, Stream,
};

use crate::NAME;
use crate::xla::{Buffer, Execution};

/// The size of each of its two arenas. They are allocated at the start, since a driver's allocation may wait for a
/// held stream.
const ARENA: usize = 16 << 20;

pub struct Program {
    pub stream: Stream,
    execution: Execution,
    device: Device,
    /// Its device memory and its pinned memory, and how much of each has been used.
    arenas: [(Block, RefCell<usize>); 2],
}

/// What a copy on the stream will have seen.
pub struct Snapshot(Event, Address, usize);

impl Program {
    pub fn new() -> Self {
        Self::on_gpu(0)
    }

    pub fn on_gpu(ordinal: usize) -> Self {
        let device = Device::open(Platform::Cuda, ordinal).unwrap();
        let stream = device.create_stream(Priority::Default).unwrap();
        let execution = Execution::new(NAME, Some(stream.raw()), ordinal);
        let arenas = [MemoryKind::Device, MemoryKind::PinnedHost]
            .map(|kind| (device.memory(kind).allocate(ARENA).unwrap(), RefCell::default()));
        Self { stream, execution, device, arenas }
    }

    /// Goes on with a new stream. The old one is destroyed, whatever work it has, which the new one follows.
    pub fn replace_stream(&mut self) {
        self.move_to(self.device.create_stream(Priority::Default).unwrap());
    }

    /// Goes on with PyTorch's default stream.
    pub fn use_null_stream(&mut self) {
        self.move_to(unsafe { self.device.adopt_stream(RawStream(0)) }.unwrap());
    }

    fn move_to(&mut self, stream: Stream) {
        stream.wait_for(&self.stream.record().unwrap().into()).unwrap();
        self.execution.stream = Some(stream.raw());
        self.stream = stream;
    }

    fn take(&self, arena: usize, len: usize) -> Address {
        let (block, used) = &self.arenas[arena];
        let start = used.replace_with(|used| (*used + len).next_multiple_of(256));
        assert!(start + len <= ARENA);
        block.address().offset(start)
    }

    fn run(&self, op: Op) -> Event {
        unsafe { self.stream.submit(&Frontier::default(), &[op]) }.unwrap()
    }

    /// An array that nothing has written. XLA gives one with no bytes no address.
    pub fn array(&self, shape: &str) -> Buffer {
        let mut array = Buffer::new(shape, Address(0));
        if let len @ 1.. = array.shape.host_byte_size() {
            array.address = self.take(0, len);
        }
        array
    }

    pub fn row(&self, len: usize) -> Buffer {
        self.array(&format!("u8[{len}]"))
    }

    pub fn holding(&self, bytes: &[u8]) -> Buffer {
        let array = self.row(bytes.len());
        self.write(&array, bytes);
        array
    }

    /// Stands for a kernel that computes `bytes`.
    pub fn write(&self, array: &Buffer, bytes: &[u8]) {
        let (from, len) = (self.take(1, bytes.len()), bytes.len());
        unsafe { from.as_ptr().copy_from(bytes.as_ptr(), len) };
        self.run(Op::Upload { from, to: array.address, len });
    }

    /// Stands for a kernel that reads the array.
    pub fn snapshot(&self, array: &Buffer) -> Snapshot {
        let len = array.shape.host_byte_size();
        let to = self.take(1, len);
        Snapshot(self.run(Op::Download { from: array.address, to, len }), to, len)
    }

    pub fn read(&self, array: &Buffer) -> Vec<u8> {
        self.snapshot(array).wait()
    }

    pub fn finish(&self) {
        self.stream.record().unwrap().wait().unwrap();
    }
}

impl Deref for Program {
    type Target = Execution;

    fn deref(&self) -> &Execution {
        &self.execution
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Ok(end) = self.stream.record() {
            self.arenas.iter().for_each(|(block, _)| block.note_use(&end));
        }
    }
}

impl Snapshot {
    pub fn is_taken(&self) -> bool {
        self.0.status().is_some()
    }

    /// The program must still be there.
    pub fn wait(self) -> Vec<u8> {
        self.0.wait().unwrap();
        unsafe { slice::from_raw_parts(self.1.as_ptr(), self.2) }.to_vec()
    }
}

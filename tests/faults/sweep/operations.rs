//! One short program for each kind of operation. Each checks the data that it is given, and notes each error.

use std::sync::mpsc;

use bufferry::{
    Frontier, Literal, LiteralMut, MemoryKind, Op, OwnedLiteral, Priority, Result, ShapedBuffer,
    Source, Transfer, TransferManager,
};

use super::{Operation, Outcomes, Pair};
use crate::rig::{bytes_of, pattern, pinned_row, row, shape};

pub(super) const ALL: &[(&str, Operation)] = &[
    ("borrowed", borrowed),
    ("owned", owned),
    ("pinned", pinned),
    ("pinned in place", pinned_in_place),
    ("scoped", scoped),
    ("dynamic", dynamic),
    ("overwrite", overwrite),
    ("copies", copies),
    ("relay", relay),
    ("relayout between devices", relayout),
    ("launch", launch),
    ("behind a kernel", behind_a_kernel),
    ("promise", promise),
    ("import and export", import_and_export),
    ("feeds", feeds),
    ("prepared", prepared),
    ("prepared and parked", prepared_and_parked),
    ("bound", bound),
];

/// Two leaves that share a copy, one in three chunks, and one more that has its own definition event.
pub(super) fn tree(data: &[u8]) -> Literal<'_> {
    let leaves = [0..10, 10..100, 100..2700, 2700..3000];
    Literal::tuple(leaves.map(|leaf| row(&data[leaf]))).unwrap()
}

/// New bytes each time, so that what an earlier run left in a pool cannot pass for them.
pub(super) fn fresh() -> Vec<u8> {
    pattern(3000, fastrand::u64(..))
}

impl Outcomes {
    /// Says whether the download succeeded.
    pub(super) fn expect(&mut self, download: Transfer<OwnedLiteral>, data: &[u8]) -> bool {
        let literal = self.note(download.wait());
        literal.inspect(|literal| assert!(bytes_of(literal) == data, "wrong data")).is_some()
    }

    /// Reads a buffer, whose failure must be that of its reader too.
    pub(super) fn expect_in(
        &mut self,
        manager: &TransferManager,
        buffer: &ShapedBuffer,
        data: &[u8],
    ) {
        let was_read = self.expect(manager.from_device_async(buffer), data);
        let defined = buffer.definition_event().wait();
        assert!(defined.is_ok() || !was_read, "a reader missed {defined:?}");
        self.note(defined);
    }
}

fn borrowed(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let data = fresh();
    let buffer = near.to_device(tree(&data))?;
    if let Some(literal) = outcomes.note(near.from_device(&buffer)) {
        assert!(bytes_of(&literal) == data);
        outcomes.note(buffer.definition_event().wait()).expect("it was read");
    }
    Ok(())
}

fn owned(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (data, (sender, called)) = (fresh(), mpsc::channel());
    let buffer = near.to_device(Source::owned(data.clone(), |data| Ok(tree(data)))?)?;
    buffer.definition_event().on_ready(move |outcome| sender.send(outcome).unwrap());
    outcomes.expect_in(near, &buffer, &data);
    called.recv().unwrap()
}

fn pinned(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let data = fresh();
    let buffer = near.to_device(pinned_row(near, &data)?)?;
    let to = near.pinned_literal(buffer.shape())?;
    outcomes.expect(near.from_device_into_owned(&buffer, to), &data);
    Ok(())
}

fn pinned_in_place(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let data = fresh();
    let memory = Vec::leak(data.clone());
    let (sender, released) = mpsc::channel();
    let release = || {
        let sender = sender.clone();
        move |_| sender.send(()).unwrap()
    };
    // SAFETY: the memory is never freed or changed.
    let (pin, source) = unsafe {
        let pin = near.device().pin(memory.as_mut_ptr(), memory.len(), release());
        (pin, Source::raw(row(memory), release()))
    };
    if let Some(buffer) = outcomes.note(near.to_device(source)) {
        outcomes.expect_in(near, &buffer, &data);
    }
    let pinned = pin.map(drop);
    drop(sender);
    assert_eq!(released.iter().count(), 2, "each release runs once");
    Ok(pinned?)
}

fn scoped(Pair { near, .. }: &Pair, _: &mut Outcomes) -> Result<()> {
    let (data, mut back) = (fresh(), vec![0u8; 3000]);
    near.scope("sweep", |scope| {
        let buffer = scope.to_device(row(&data))?;
        scope.from_device_into(&buffer, LiteralMut::array(&mut back, [3000])?).map(drop)
    })?;
    assert!(back == data);
    Ok(())
}

fn dynamic(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (data, mut literal) = (fresh(), OwnedLiteral::zeroed(&shape("u8[<=3000]"))?);
    literal.leaves_mut().for_each(|leaf| leaf.into_bytes().copy_from_slice(&data));
    literal.set_sizes(&[], &[1500])?;
    let buffer = near.to_device(&literal)?;
    let (current, download) = (near.current_shape(&buffer), near.from_device_async(&buffer));
    outcomes.note(current.wait()).inspect(|current| assert_eq!(*current, shape("u8[1500]")));
    assert!(download.wait()?.to_vec::<u8>(&[])? == data[..1500]);
    Ok(())
}

fn overwrite(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (old, new) = (fresh(), fresh());
    let mut buffer = near.to_device(row(&old))?;
    let before = near.from_device_async(&buffer);
    let written = near.to_device_into(row(&new[..1500]), buffer.view_mut([])?.bytes(0..1500)?);
    outcomes.expect(before, &old);
    outcomes.note(written?.wait());
    outcomes.expect_in(near, &buffer, &[&new[..1500], &old[1500..]].concat());
    Ok(())
}

fn copies(Pair { near, far }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let data = fresh();
    let first = near.to_device(tree(&data))?;
    let second = near.copy(&first).to(near)?;
    let third = near.copy(&second).to(far)?;
    let fourth = far.copy(&third).to(near)?;
    let is_defined = [&first, &second, &third, &fourth]
        .map(|buffer| outcomes.note(buffer.definition_event().wait()).is_some());
    assert!(is_defined.is_sorted_by(|earlier, later| earlier >= later), "{is_defined:?}");
    outcomes.expect_in(near, &fourth, &data);
    Ok(())
}

fn relay(Pair { near, far }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let data = fresh();
    let there = near.copy(&near.to_device(tree(&data))?).relayed().to(far)?;
    outcomes.expect_in(near, &far.copy(&there).relayed().to(near)?, &data);
    Ok(())
}

fn relayout(Pair { near, far }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let data = fresh();
    let matrix = |bytes| Literal::array(bytes, [30, 50]);
    let mut here = near.to_device(Literal::tuple([matrix(&data[..1500])?, row(&data[1500..])])?)?;
    let mut there = far.allocate(&shape("(u8[30,50]{0,1}, u8[1500]{0:S(5)})"))?;
    near.copy(&here).over(far, &mut there)?;
    far.copy(&there).over(near, &mut here)?;
    outcomes.expect_in(near, &here, &data);
    Ok(())
}

fn launch(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (data, stream) = (fresh(), near.device().create_stream(Priority::Default)?);
    let mut input = near.to_device(Literal::tuple([row(&data)])?)?;
    let before = near.from_device_async(&input);
    let mut launch = near.launch(&stream)?;
    let (from, to) = (launch.donate(&mut input)?, launch.output(row(&data).shape())?);
    launch.root_address(&from)?;
    let copy = Op::Copy { from: from.address(), to: to.address(), len: data.len() };
    // SAFETY: the copy is between the launch's operands.
    let kernel = unsafe { stream.submit(&Frontier::default(), &[copy]) };
    // A kernel that is a submission of its own has an outcome of its own.
    let ran = kernel.map_err(|error| error.cause).and_then(|event| Ok(event.wait()?));
    outcomes.expect(before, &data);
    ran?;
    // SAFETY: the copy wrote all of the output.
    let outputs = unsafe { launch.commit() }?;
    outputs.iter().for_each(|output| outcomes.expect_in(near, output, &data));

    if near.device().info().platform == "host" {
        let mut launch = near.launch(&stream)?;
        launch.read(&outputs[1])?;
        launch.output(outputs[1].shape())?;
        let outputs = launch.run(|inputs, outputs| outputs[0].copy_from_slice(inputs[0]))?;
        outcomes.expect_in(near, &outputs[0], &data);
    }
    Ok(())
}

/// The others make a stream wait only if earlier work happens to be unfinished.
fn behind_a_kernel(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (data, stream) = (fresh(), near.device().create_stream(Priority::Default)?);
    let mut buffer = near.to_device(row(&data[..4]))?;
    buffer.definition_event().wait()?;
    let kernel = stream.hold().map_err(|error| error.cause)?;
    let mut launch = near.launch(&stream)?;
    launch.read(&buffer)?;
    // SAFETY: it has no output.
    unsafe { launch.commit() }?;
    near.to_device_into(row(&data[4..8]), &mut buffer)?;
    kernel.release();
    outcomes.expect_in(near, &buffer, &data[4..8]);
    Ok(())
}

fn promise(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (data, next) = (fresh(), fresh());
    let (mut buffer, mut producer) = near.promise(row(&data).shape())?;
    let (download, copy) = (near.from_device_async(&buffer), near.copy(&buffer).to(near)?);
    let overwritten = near.to_device_into(row(&next), &mut buffer)?;
    producer.write([], 0, row(&data[..2000]))?;
    producer.finish_with_zeros([])?;
    let produced = [&data[..2000], &[0; 1000]].concat();
    outcomes.expect(download, &produced);
    outcomes.expect_in(near, &copy, &produced);
    outcomes.note(overwritten.wait());
    outcomes.expect_in(near, &buffer, &next);
    Ok(())
}

fn import_and_export(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (device, byte) = (near.device(), fastrand::u8(..));
    let stream = device.create_stream(Priority::Default)?;
    let block = device.memory(MemoryKind::Device).allocate(64)?;
    let fill = Op::Fill { byte, to: block.address(), len: 64 };
    // SAFETY: the block is ours, and its use is noted whether or not this succeeds.
    let filled = unsafe { stream.submit(&Frontier::default(), &[fill]) }.map_err(|error| {
        error.enqueued.inspect(|event| block.note_use(event));
        error.cause
    })?;
    block.note_use(&filled);
    let start = block.address();
    // SAFETY: the release owns the memory, which is filled by the time that the buffer is defined.
    let block = unsafe { device.import_memory(MemoryKind::Device, start, 64, |_| drop(block)) }?;
    let mut buffer = near.import(&shape("u8[64]"), [block], Some(&filled))?;
    outcomes.expect_in(near, &buffer, &[byte; 64]);

    let mut export = buffer.as_view().export()?;
    near.to_device_into(row(&[!byte; 64]), &mut buffer)?;
    export.ready().hold_back(&stream)?;
    export.note_use(&stream)?;
    drop(export);
    outcomes.expect_in(near, &buffer, &[!byte; 64]);
    Ok(())
}

fn feeds(Pair { near, .. }: &Pair, _: &mut Outcomes) -> Result<()> {
    let data = fresh();
    near.infeed().push(row(&data), None)?;
    near.outfeed().push(&near.infeed().pop(None)?, None)?;
    assert!(bytes_of(&near.outfeed().pop(None)?) == data);
    Ok(())
}

/// One plan serves twice, so that what a failed transfer leaves in it would show.
fn prepared(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let device = shape("(u8[10], u8[90], u8[58,50]{0,1})");
    let prepared = near.prepare(&shape("(u8[10], u8[90], u8[58,50])"), &device)?;
    let mut buffer = near.allocate(&device)?;
    let mut failures = 0;
    for data in [fresh(), fresh()] {
        let mut back = vec![0u8; 3000];
        let leaves = back.get_disjoint_mut([0..10, 10..100, 100..3000]).unwrap();
        let done = prepared
            .to_device_into([&data[..10], &data[10..100], &data[100..]], &mut buffer)
            .and_then(|()| prepared.from_device_into(&buffer, leaves));
        if outcomes.note(done).is_some() {
            assert!(back == data, "wrong data");
            outcomes.note(buffer.definition_event().wait()).expect("it was read");
        } else {
            failures += 1;
        }
    }
    assert!(failures < 2 || near.device().check().is_err(), "one fault failed both round trips");
    Ok(())
}

fn bound(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (data, stream) = (fresh(), near.device().create_stream(Priority::Default)?);
    let mut buffer = near.to_device(tree(&fresh()))?;
    let prepared = near.prepare(buffer.shape(), buffer.shape())?;
    let (mut upload, mut download) =
        (prepared.bind_upload(&mut buffer)?, prepared.bind_download(&buffer)?);
    let leaves = || [0..10, 10..100, 100..2700, 2700..3000];
    upload.fill(leaves().map(|leaf| &data[leaf]))?;
    let mut launch = near.launch(&stream)?;
    launch.replay_upload(&upload, &mut buffer)?;
    launch.replay_download(&mut download, &buffer)?;
    // SAFETY: the launch has named both, and the upload writes all of the buffer.
    unsafe {
        upload.enqueue(stream.raw())?;
        download.enqueue(stream.raw())?;
        launch.commit()?;
    }
    let mut back = vec![0u8; 3000];
    let read = download.read(back.get_disjoint_mut(leaves()).unwrap());
    assert!(outcomes.note(read).is_none() || back == data, "wrong data");
    outcomes.expect_in(near, &buffer, &data);
    upload.fill(leaves().map(|leaf| &back[leaf]))
}

fn prepared_and_parked(Pair { near, .. }: &Pair, outcomes: &mut Outcomes) -> Result<()> {
    let (data, next, mut back) = (fresh(), fresh(), vec![0u8; 3000]);
    let (mut buffer, mut producer) = near.promise(row(&data).shape())?;
    let prepared = near.prepare(buffer.shape(), buffer.shape())?;
    // SAFETY: nothing returns, or uses `back`, until the download has an outcome.
    let download = unsafe { prepared.from_device_into_raw(&buffer, [&mut back[..]]) }?;
    let overwritten = prepared.to_device_into([&next[..]], &mut buffer);
    if let Err(refusal) = producer.fill([], row(&data)) {
        drop(producer);
        assert!(download.wait().is_err(), "it read what nothing wrote");
        return Err(refusal);
    }
    outcomes.note(download.wait()).inspect(|()| assert!(back == data, "wrong data"));
    overwritten?;
    outcomes.expect_in(near, &buffer, &next);
    Ok(())
}

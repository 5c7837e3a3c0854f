//! Bound transfers. They are enqueued directly here, where a graph would replay the same copies.

use bufferry::testing::Call;
use bufferry::{
    BoundDownload, BoundUpload, BufferViewMut, Error, FaultKind, Launch, OwnedLiteral, Prepared,
    Region, Result, ShapedBuffer,
};

use crate::rig::{Rig, copies, fills};
use crate::support::{
    Pause, assert_waiting, filled, put, refused, sample, sample_for, settle, shape, shuffled, soon,
    tuple_of,
};

const ROW: &str = "u8[600]";

fn same(rig: &Rig, text: &str) -> Prepared {
    rig.prepare(&shape(text), &shape(text)).unwrap()
}

fn fill(upload: &mut BoundUpload, value: &OwnedLiteral) -> Result<()> {
    let leaves = Vec::from_iter(value.leaves().map(|leaf| leaf.bytes()));
    upload.fill(leaves.iter().map(|leaf| &leaf[..]))
}

fn read(download: &BoundDownload) -> Result<OwnedLiteral> {
    let mut value = OwnedLiteral::zeroed(download.prepared().host_shape())?;
    download.read(value.leaves_mut().map(|leaf| leaf.into_bytes()))?;
    Ok(value)
}

/// Enqueues what the launch has named, and commits it.
fn finish(launch: Launch, upload: Option<&BoundUpload>, download: Option<&BoundDownload>) {
    let stream = launch.stream().raw();
    // SAFETY: cases name both first, and have enqueued the rest of the launch's work.
    unsafe {
        upload.iter().for_each(|upload| upload.enqueue(stream).unwrap());
        download.iter().for_each(|download| download.enqueue(stream).unwrap());
        launch.commit().unwrap();
    }
}

fn send<'a>(rig: &Rig, upload: &BoundUpload, to: impl Into<BufferViewMut<'a>>) {
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.replay_upload(upload, to).unwrap();
    finish(launch, Some(upload), None);
}

fn fetch(rig: &Rig, download: &mut BoundDownload, from: &ShapedBuffer) {
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.replay_download(download, from).unwrap();
    finish(launch, None, Some(download));
}

/// A buffer with a value, and both transfers of it. The upload has another value.
fn row(rig: &Rig) -> (ShapedBuffer, BoundUpload, BoundDownload) {
    let (prepared, mut buffer) = (same(rig, ROW), rig.holding(ROW, &sample(ROW, 1)));
    let mut upload = prepared.bind_upload(&mut buffer).unwrap();
    fill(&mut upload, &sample(ROW, 2)).unwrap();
    let download = prepared.bind_download(&buffer).unwrap();
    (buffer, upload, download)
}

fn trees_go_there_and_back_in_their_layouts(rig: &Rig) {
    let many = tuple_of(40, "u16[3]");
    for (host, device) in [
        ("u8[5]", "u8[5]"),
        ("f32[0]", "f32[0]"),
        ("()", "()"),
        ("f32[37,21]{1,0}", "f32[37,21]{0,1:T(8,4)}"),
        (
            "(s4[9], token[], (u8[0], f32[300000]), u8[])",
            "(s4[9]{0:E(4)}, token[], (u8[0], f32[300000]), u8[])",
        ),
        (&many, &many),
    ] {
        let prepared = rig.prepare(&shape(host), &shape(device)).unwrap();
        let [mut x, mut y] = [(); 2].map(|()| rig.allocate(&shape(device)).unwrap());
        let mut upload = prepared.bind_upload(&mut x).unwrap();
        let mut download = prepared.bind_download(&y).unwrap();
        for seed in 0..3 {
            let value = sample(host, seed);
            fill(&mut upload, &value).unwrap();
            let mut launch = rig.launch(&rig.stream).unwrap();
            let input = launch.replay_upload(&upload, &mut x).unwrap();
            let output = launch.overwrite(&mut y).unwrap();
            launch.replay_download(&mut download, &y).unwrap();
            // SAFETY: the launch has named it.
            unsafe { upload.enqueue(rig.stream.raw()) }.unwrap();
            rig.enqueue(&rig.stream, &copies(&input, &output));
            finish(launch, None, Some(&download));
            assert!(read(&download).unwrap() == value, "{device}");
            assert!(rig.from_device(&x).unwrap() == value, "{device}");
        }
    }
}

fn a_cast_happens_in_the_staging(rig: &Rig) {
    let prepared = rig.prepare_cast(&shape("f32[2]"), &shape("bf16[2]")).unwrap();
    let mut buffer = rig.allocate(&shape("bf16[2]")).unwrap();
    let mut upload = prepared.bind_upload(&mut buffer).unwrap();
    upload.fill([[1.0f32, -2.001].map(f32::to_le_bytes).as_flattened()]).unwrap();
    send(rig, &upload, &mut buffer);
    assert_eq!(rig.device_bytes(&buffer), [0x80, 0x3F, 0x00, 0xC0]);
    let mut download = prepared.bind_download(&buffer).unwrap();
    fetch(rig, &mut download, &buffer);
    assert_eq!(read(&download).unwrap().to_vec::<f32>(&[]).unwrap(), [1.0, -2.0]);
}

fn a_region_leaves_its_gaps_alone(rig: &Rig) {
    // The column has more runs than one batch takes.
    for (text, region) in [
        ("u16[30,8]", Region::slice(0, 3..9)),
        ("u16[30,8]", shuffled(7, 30, 1)),
        ("u16[4200,3]", Region::slice(1, 1..2)),
    ] {
        let mut model = sample(text, 1);
        let (mut buffer, value) = (rig.holding(text, &model), sample_for(&model, &region, 2));
        let prepared = rig.prepare(value.shape(), buffer.region(&region).unwrap().shape()).unwrap();
        let mut upload = prepared.bind_upload(buffer.region_mut(&region).unwrap()).unwrap();
        let mut part = prepared.bind_download(buffer.region(&region).unwrap()).unwrap();
        fill(&mut upload, &value).unwrap();
        put(&mut model, &region, &value.as_literal());

        let mut launch = rig.launch(&rig.stream).unwrap();
        launch.replay_upload(&upload, buffer.region_mut(&region).unwrap()).unwrap();
        launch.replay_download(&mut part, buffer.region(&region).unwrap()).unwrap();
        finish(launch, Some(&upload), Some(&part));
        assert!(read(&part).unwrap() == value && rig.from_device(&buffer).unwrap() == model);
    }
}

fn a_launch_downloads_what_it_writes_only_if_it_writes_all_of_it(rig: &Rig) {
    let (mut buffer, _, mut whole) = row(rig);
    let (front, mut model) = (Region::slice(0, 0..5), sample(ROW, 1));
    let mut upload = same(rig, "u8[5]").bind_upload(buffer.region_mut(&front).unwrap()).unwrap();
    fill(&mut upload, &filled("u8[5]", 7)).unwrap();
    put(&mut model, &front, &filled("u8[5]", 7).as_literal());

    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.replay_upload(&upload, buffer.region_mut(&front).unwrap()).unwrap();
    refused!(launch.replay_download(&mut whole, &buffer), Error::InvalidUse(_));
    launch.cancel();

    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.update(&mut buffer).unwrap();
    launch.replay_upload(&upload, buffer.region_mut(&front).unwrap()).unwrap();
    launch.replay_download(&mut whole, &buffer).unwrap();
    finish(launch, Some(&upload), Some(&whole));
    assert!(read(&whole).unwrap() == model);
}

fn a_replay_follows_the_definition_and_the_readers(rig: &Rig) {
    let ((mut buffer, upload, mut download), other) = (row(rig), rig.new_stream());
    let pause = Pause::of(&other);
    let mut writer = rig.launch(&other).unwrap();
    rig.enqueue(&other, &fills(&writer.overwrite(&mut buffer).unwrap(), 9));
    finish(writer, None, None);
    fetch(rig, &mut download, &buffer);
    settle();
    refused!(download.wait(Some(soon())), Error::TimedOut);
    pause.release();
    assert!(read(&download).unwrap() == filled(ROW, 9));

    let pause = Pause::of(&other);
    let copy = rig.identity(&other, &buffer).unwrap();
    send(rig, &upload, &mut buffer);
    assert_waiting(&buffer.definition_event());
    pause.release();
    assert!(rig.from_device(&copy).unwrap() == filled(ROW, 9));
    assert!(rig.from_device(&buffer).unwrap() == sample(ROW, 2));
}

fn later_work_follows_a_replay(rig: &Rig) {
    let (mut buffer, upload, mut download) = row(rig);
    let pause = Pause::of(&rig.stream);
    fetch(rig, &mut download, &buffer);
    let overwrite = rig.to_device_into(filled(ROW, 3), &mut buffer).unwrap();
    assert_waiting(overwrite.event());
    pause.release();
    assert!(read(&download).unwrap() == sample(ROW, 1));

    overwrite.wait().unwrap();
    let pause = Pause::of(&rig.stream);
    send(rig, &upload, &mut buffer);
    let reader = rig.from_device_async(&buffer);
    assert_waiting(reader.event());
    pause.release();
    assert!(reader.wait().unwrap() == sample(ROW, 2));
}

fn the_cpu_waits_for_the_replays_that_use_the_staging(rig: &Rig) {
    let (mut buffer, mut upload, mut download) = row(rig);
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.replay_upload(&upload, &mut buffer).unwrap();
    launch.replay_download(&mut download, &buffer).unwrap();
    assert!(
        refused!(fill(&mut upload, &filled(ROW, 3)), Error::InvalidUse(_)).contains("not ended")
    );
    assert!(refused!(read(&download), Error::InvalidUse(_)).contains("not ended"));
    let pause = Pause::of(&rig.stream);
    finish(launch, Some(&upload), Some(&download));
    refused!(upload.wait(Some(soon())), Error::TimedOut);

    std::thread::scope(|threads| {
        let filler = threads.spawn(|| fill(&mut upload, &filled(ROW, 3)).unwrap());
        let reader = threads.spawn(|| read(&download).unwrap());
        assert_waiting(&buffer.definition_event());
        assert!(!filler.is_finished() && !reader.is_finished());
        pause.release();
        assert!(reader.join().unwrap() == sample(ROW, 2));
    });
    send(rig, &upload, &mut buffer);
    assert!(rig.from_device(&buffer).unwrap() == filled(ROW, 3));
}

fn a_failure_reaches_the_staging_until_the_next_replay(rig: &Rig) {
    let (rig, probe) = rig.probed();
    let (mut buffer, upload, mut download) = row(&rig);
    buffer.definition_event().wait().unwrap();
    let pause = Pause::of(&rig.stream);
    probe.inject(Call::Execute, 1, FaultKind::Failed);
    send(&rig, &upload, &mut buffer);
    fetch(&rig, &mut download, &buffer);
    pause.release();
    refused!(read(&download), Error::Kernel { .. });
    refused!(rig.from_device(&buffer), Error::Kernel { .. });

    let mut launch = rig.launch(&rig.stream).unwrap();
    refused!(launch.replay_download(&mut download, &buffer), Error::Kernel { .. });
    launch.replay_upload(&upload, &mut buffer).unwrap();
    launch.replay_download(&mut download, &buffer).unwrap();
    launch.fail("no graph");
    refused!(read(&download), Error::Producer(_));

    send(&rig, &upload, &mut buffer);
    fetch(&rig, &mut download, &buffer);
    assert!(read(&download).unwrap() == sample(ROW, 2));
}

fn a_cancelled_launch_leaves_both_sides_as_they_were(rig: &Rig) {
    let (mut buffer, mut upload, mut download) = row(rig);
    fetch(rig, &mut download, &buffer);
    let ends: [fn(Launch); 2] = [
        |launch| drop(launch.cancel()),
        |launch| drop(refused!(launch.run(|_, _| ()), Error::InvalidUse(_))),
    ];
    for end in ends {
        let mut launch = rig.launch(&rig.stream).unwrap();
        launch.replay_upload(&upload, &mut buffer).unwrap();
        launch.replay_download(&mut download, &buffer).unwrap();
        end(launch);
        assert!(read(&download).unwrap() == sample(ROW, 1));
        assert!(rig.from_device(&buffer).unwrap() == sample(ROW, 1));
        fill(&mut upload, &filled(ROW, 3)).unwrap();
    }
}

fn a_replay_on_other_memory_is_refused(rig: &Rig) {
    let (mut buffer, upload, mut download) = row(rig);
    let mut launch = rig.launch(&rig.stream).unwrap();
    let mut moved = buffer.take([]).unwrap();
    refused!(launch.replay_upload(&upload, &mut buffer), Error::Taken { .. });
    refused!(launch.replay_download(&mut download, &buffer), Error::Taken { .. });
    refused!(same(rig, ROW).bind_download(&buffer), Error::Taken { .. });
    moved.reshape([2, 300]).unwrap();
    refused!(launch.replay_upload(&upload, &mut moved), Error::InvalidUse(_));

    // A pool would give a new buffer the memory that it has just got back.
    moved.definition_event().wait().unwrap();
    drop(moved);
    let mut new = rig.holding(ROW, &sample(ROW, 4));
    refused!(launch.replay_upload(&upload, &mut new), Error::InvalidUse(_));
    refused!(launch.replay_download(&mut download, &new), Error::InvalidUse(_));

    let [bound, other] = [[0, 2, 5], [0, 5, 2]].map(|indices| Region::indices(0, indices));
    let mut listed = same(rig, "u8[3]").bind_download(new.region(&bound).unwrap()).unwrap();
    refused!(
        launch.replay_download(&mut listed, new.region(&other).unwrap()),
        Error::InvalidUse(_)
    );
    let stranger = rig.neighbour();
    let mut elsewhere = stranger.launch(&stranger.stream).unwrap();
    refused!(elsewhere.replay_upload(&upload, &mut new), Error::WrongDevice { .. });

    finish(launch, None, None);
    assert!(rig.from_device(&new).unwrap() == sample(ROW, 4));
}

fn bad_bindings_and_values_are_refused(rig: &Rig) {
    let (prepared, mut buffer) = (same(rig, ROW), rig.allocate(&shape(ROW)).unwrap());
    refused!(same(rig, "u8[7]").bind_upload(&mut buffer), Error::InvalidUse(_));
    refused!(same(&rig.neighbour(), ROW).bind_download(&buffer), Error::WrongDevice { .. });
    let on_host = rig.allocate(&shape("u8[600]{0:S(5)}")).unwrap();
    let for_host = rig.prepare(&shape(ROW), on_host.shape()).unwrap();
    assert!(
        refused!(for_host.bind_download(&on_host), Error::InvalidUse(_)).contains("host memory")
    );
    let tall = rig.allocate(&shape("u8[70000,2]")).unwrap();
    let column = tall.region(&Region::slice(1, 0..1)).unwrap();
    let for_column = rig.prepare(&shape("u8[70000,1]"), column.shape()).unwrap();
    assert!(refused!(for_column.bind_download(column), Error::InvalidUse(_)).contains("runs"));

    let mut upload = prepared.bind_upload(&mut buffer).unwrap();
    let mut download = prepared.bind_download(&buffer).unwrap();
    refused!(upload.fill([&[0; 599][..]]), Error::Literal(_));
    refused!(upload.fill([]), Error::Literal(_));
    assert!(refused!(read(&download), Error::InvalidUse(_)).contains("no value"));
    let mut launch = rig.launch(&rig.stream).unwrap();
    assert!(
        refused!(launch.replay_upload(&upload, &mut buffer), Error::InvalidUse(_)).contains("fill")
    );
    refused!(launch.replay_download(&mut download, &buffer), Error::Undefined { .. });
    assert!(refused!(read(&download), Error::InvalidUse(_)).contains("no value"));

    fill(&mut upload, &sample(ROW, 1)).unwrap();
    buffer.freeze();
    refused!(launch.replay_upload(&upload, &mut buffer), Error::ReadOnly { .. });
    refused!(prepared.bind_upload(&mut buffer), Error::ReadOnly { .. });
    // The refusal has left the staging free.
    fill(&mut upload, &sample(ROW, 2)).unwrap();
}

fn neighbours_travel_as_one_copy_and_nothing_else_is_enqueued(rig: &Rig) {
    let ((rig, probe), text) = (rig.probed(), tuple_of(40, "u16[3]"));
    let mut buffer = rig.allocate(&shape(&text)).unwrap();
    let mut upload = same(&rig, &text).bind_upload(&mut buffer).unwrap();
    fill(&mut upload, &sample(&text, 1)).unwrap();
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.replay_upload(&upload, &mut buffer).unwrap();
    let calls = [Call::Enqueue, Call::Record, Call::Wait, Call::Poll, Call::AllocatePinned];
    let count = || calls.map(|call| probe.counters().calls(call));
    let mut expected = count();
    // SAFETY: the launch has named it.
    unsafe { upload.enqueue(rig.stream.raw()) }.unwrap();
    expected[0] += 1;
    assert_eq!(count(), expected);
    finish(launch, None, None);
    assert!(rig.from_device(&buffer).unwrap() == sample(&text, 1));
}

super::cases![
    trees_go_there_and_back_in_their_layouts,
    a_cast_happens_in_the_staging,
    a_region_leaves_its_gaps_alone,
    a_launch_downloads_what_it_writes_only_if_it_writes_all_of_it,
    a_replay_follows_the_definition_and_the_readers,
    later_work_follows_a_replay,
    the_cpu_waits_for_the_replays_that_use_the_staging,
    a_failure_reaches_the_staging_until_the_next_replay,
    a_cancelled_launch_leaves_both_sides_as_they_were,
    a_replay_on_other_memory_is_refused,
    bad_bindings_and_values_are_refused,
    neighbours_travel_as_one_copy_and_nothing_else_is_enqueued,
];

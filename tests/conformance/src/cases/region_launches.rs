//! Launches that read some regions of a buffer and write others in place.

use bufferry::{Error, Literal, Op, Operand, Region, ShapedBuffer};

use crate::rig::Rig;
use crate::support::{Pause, assert_waiting, filled, in_good_time, outcome, refused, shape};

fn column(index: usize) -> Region {
    Region::slice(1, index..index + 1)
}

fn matrix(rig: &Rig) -> ShapedBuffer {
    rig.to_device(Literal::array(&[1u8, 2, 3, 4, 5, 6], [2, 3]).unwrap()).unwrap()
}

/// Stands in for a kernel between two regions with runs of the same lengths.
fn copies(from: &Operand, to: &Operand) -> Vec<Op> {
    from.runs().zip(to.runs()).map(|((from, len), (to, _))| Op::Copy { from, to, len }).collect()
}

fn one_launch_reads_and_writes_regions_of_one_buffer(rig: &Rig) {
    let (mut buffer, pause) = (matrix(rig), Pause::of(&rig.stream));
    let mut launch = rig.launch(&rig.stream).unwrap();
    let input = launch.read(buffer.region(&column(0)).unwrap()).unwrap();
    let output = launch.overwrite(buffer.region_mut(&column(2)).unwrap()).unwrap();
    assert_eq!((output.is_contiguous(), output.byte_strides()), (false, Some(vec![3, 0])));
    assert_eq!(output.address(), input.address().offset(2));
    refused!(launch.root_address(&output), Error::InvalidUse(_));
    let written = rig.from_device_async(buffer.region(&column(2)).unwrap());
    rig.enqueue(&rig.stream, &copies(&input, &output));
    // SAFETY: the copies read the input and write all of the output.
    assert!(unsafe { launch.commit() }.unwrap().is_empty());

    rig.to_device_into(filled("u8[2,1]", 9), buffer.region_mut(&column(1)).unwrap())
        .unwrap()
        .wait()
        .unwrap();
    assert_waiting(written.event());
    pause.release();
    assert_eq!(written.wait().unwrap().to_vec::<u8>(&[]).unwrap(), [1, 4]);
    assert_eq!(rig.device_bytes(&buffer), [1, 9, 1, 4, 9, 4]);
}

fn a_closure_sees_a_region_without_its_gaps(rig: &Rig) {
    let mut buffer = matrix(rig);
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.read(buffer.region(&column(0)).unwrap()).unwrap();
    launch.update(buffer.region_mut(&column(1)).unwrap()).unwrap();
    launch.overwrite(buffer.region_mut(&column(2)).unwrap()).unwrap();
    let ran = launch.run(|inputs, outputs| {
        outputs[0].iter_mut().zip(inputs[0]).for_each(|(sum, term)| *sum += term);
        outputs[1][1] = 7;
    });
    if rig.device().host_view(Default::default()).is_some() {
        assert_eq!(rig.device_bytes(&buffer), [1, 3, 0, 4, 9, 7]);
    } else {
        refused!(ran, Error::InvalidUse(_));
        assert_eq!(rig.device_bytes(&buffer), [1, 2, 3, 4, 5, 6]);
    }
}

fn a_written_byte_is_in_no_other_operand(rig: &Rig) {
    let (mut buffer, row) = (matrix(rig), Region::slice(0, 1..2));
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.read(buffer.region(&column(0)).unwrap()).unwrap();
    refused!(launch.overwrite(buffer.region_mut(&row).unwrap()), Error::InvalidUse(_));
    launch.update(buffer.region_mut(&column(1)).unwrap()).unwrap();
    refused!(launch.read(buffer.region(&row).unwrap()), Error::InvalidUse(_));
    refused!(launch.overwrite(buffer.region_mut(&column(1)).unwrap()), Error::InvalidUse(_));
    refused!(launch.donate(buffer.region_mut(&column(2)).unwrap()), Error::InvalidUse(_));
    let queued = rig.from_device_async(&buffer);
    assert!(launch.cancel().is_empty());
    assert_eq!(queued.wait().unwrap().to_vec::<u8>(&[]).unwrap(), [1, 2, 3, 4, 5, 6]);
}

fn a_failed_launch_spoils_what_it_wrote_and_an_overwrite_mends_that(rig: &Rig) {
    let mut buffer = matrix(rig);
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.update(buffer.region_mut(&column(1)).unwrap()).unwrap();
    launch.fail("no kernel");
    refused!(rig.from_device(&buffer), Error::Producer(_));

    let mut launch = rig.launch(&rig.stream).unwrap();
    refused!(launch.update(buffer.region_mut(&column(1)).unwrap()), Error::Producer(_));
    let input = launch.read(buffer.region(&column(2)).unwrap()).unwrap();
    let output = launch.overwrite(buffer.region_mut(&column(1)).unwrap()).unwrap();
    rig.enqueue(&rig.stream, &copies(&input, &output));
    // SAFETY: the copies read the input and write all of the output.
    unsafe { launch.commit() }.unwrap();
    assert_eq!(rig.device_bytes(&buffer), [1, 3, 3, 4, 6, 6]);
}

fn a_cancelled_overwrite_of_new_memory_shows_no_stale_bytes(rig: &Rig) {
    let mut buffer = rig.allocate(&shape("u8[4]")).unwrap();
    let mut launch = rig.launch(&rig.stream).unwrap();
    refused!(launch.update(&mut buffer), Error::Undefined { .. });
    launch.overwrite(&mut buffer).unwrap();
    launch.cancel();
    refused!(rig.from_device(&buffer), Error::Cancelled);
}

fn a_donated_buffer_takes_another_shape(rig: &Rig) {
    let (mut buffer, as_pairs) = (matrix(rig), Region::bitcast(&shape("u16[3]")));
    let address = buffer.as_view().addresses().next();
    let mut launch = rig.launch(&rig.stream).unwrap();
    launch.donate(buffer.region_mut(&as_pairs).unwrap()).unwrap();
    let mut buffer = launch.cancel().remove(0);
    assert_eq!(*buffer.shape(), shape("u8[2,3]"));

    let mut launch = rig.launch(&rig.stream).unwrap();
    assert_eq!(
        Some(launch.donate(buffer.region_mut(&as_pairs).unwrap()).unwrap().address()),
        address
    );
    // SAFETY: it has no new output.
    let output = unsafe { launch.commit() }.unwrap().remove(0);
    assert_eq!(
        rig.from_device(&output).unwrap().to_vec::<u16>(&[]).unwrap(),
        [0x201, 0x403, 0x605]
    );
    refused!(rig.from_device(buffer.region(&column(0)).unwrap()), Error::Taken { .. });
}

fn donated_bytes_keep_their_kind_of_memory(rig: &Rig) {
    let mut buffer = rig.holding("u16[4]{0:S(5)}", &filled("u16[4]", 1));
    let mut launch = rig.launch(&rig.stream).unwrap();
    let output = launch.donate(buffer.view_mut([]).unwrap().bytes(0..8).unwrap()).unwrap();
    assert_eq!(*output.shape(), shape("u8[8]{0:S(5)}"));
}

fn an_open_launch_is_still_seen_behind_a_cancelled_write(rig: &Rig) {
    let (mut buffer, mut open) = (matrix(rig), rig.launch(&rig.stream).unwrap());
    open.overwrite(buffer.region_mut(&column(0)).unwrap()).unwrap();
    let write =
        rig.to_device_into(filled("u8[2,1]", 9), buffer.region_mut(&column(0)).unwrap()).unwrap();
    let copy = rig.copy(buffer.region(&column(0)).unwrap()).to(rig).unwrap();
    write.cancel();
    refused!(outcome(&write), Error::Cancelled);
    let mut launch = rig.with_deadline(in_good_time()).launch(&rig.new_stream()).unwrap();
    refused!(launch.read(&copy), Error::NotRecorded { .. });
}

super::cases![
    donated_bytes_keep_their_kind_of_memory,
    an_open_launch_is_still_seen_behind_a_cancelled_write,
    one_launch_reads_and_writes_regions_of_one_buffer,
    a_closure_sees_a_region_without_its_gaps,
    a_written_byte_is_in_no_other_operand,
    a_failed_launch_spoils_what_it_wrote_and_an_overwrite_mends_that,
    a_cancelled_overwrite_of_new_memory_shows_no_stale_bytes,
    a_donated_buffer_takes_another_shape,
];

//! Every form of [`Destination`], given to a manager and to a scope.

use std::thread;

use bufferry::{Destination, Error, Operation, OwnedLiteral, Route, Transfer};

use crate::rig::Rig;
use crate::support::{
    Pause, Release, assert_waiting, eventually, filled, refused, sample, settle, shape,
};

const TREE: &str = "(f32[2,3], (token[], u8[300000]))";
const OTHER: &str = "u8[3]";

fn blanks<const N: usize>(text: &str) -> [OwnedLiteral; N] {
    [(); N].map(|()| filled(text, 9))
}

fn borrowed_memory_is_written_when_the_call_returns(rig: &Rig) {
    let (buffer, mut producer) = rig.promise(&shape(TREE)).unwrap();
    let [mut whole, mut lent] = blanks(TREE);
    thread::scope(|threads| {
        let callers = [
            threads.spawn(|| rig.download(&buffer, &mut whole).status()),
            threads.spawn(|| rig.download(&buffer, lent.as_literal_mut()).status()),
        ];
        settle();
        assert!(callers.iter().all(|caller| !caller.is_finished()));
        producer.fill([], sample(TREE, 1)).unwrap();
        callers.into_iter().for_each(|caller| caller.join().unwrap().unwrap().unwrap());
    });
    assert!([whole, lent].iter().all(|output| *output == sample(TREE, 1)));
}

fn the_other_forms_never_block(rig: &Rig) {
    let (buffer, mut producer) = rig.promise(&shape(TREE)).unwrap();
    let ([given, mut kept], (on_release, release)) = (blanks(TREE), Release::new());
    let address = given.leaves().last().unwrap().bytes().as_ptr();
    let owned = rig.download(&buffer, given);
    let allocated = rig.download(&buffer, Destination::allocated());
    // SAFETY: the literal is left alone until the callback has run.
    let raw = rig.download(&buffer, unsafe { Destination::raw(kept.as_literal_mut(), on_release) });
    release.assert_not_yet();
    assert_eq!((rig.stats().parked, rig.stats().device.host.in_use), (3, 0));

    producer.fill([], sample(TREE, 1)).unwrap();
    release.assert_unused();
    raw.wait().unwrap();
    let given = owned.wait().unwrap();
    assert_eq!(given.leaves().last().unwrap().bytes().as_ptr(), address);
    assert!([given, allocated.wait().unwrap(), kept].iter().all(|it| *it == sample(TREE, 1)));
}

fn a_scope_takes_every_form_without_blocking(rig: &Rig) {
    let (buffer, mut producer) = rig.promise(&shape(TREE)).unwrap();
    let ([mut whole, mut lent, mut kept, given], (on_release, release)) =
        (blanks(TREE), Release::new());
    // SAFETY: the literal is left alone until the callback has run.
    let raw = unsafe { Destination::raw(kept.as_literal_mut(), on_release) };
    let step = rig.scope("step", |step| {
        let borrowed = [
            step.download(&buffer, &mut whole),
            step.download(&buffer, lent.as_literal_mut()),
            step.download(&buffer, raw),
        ];
        let owned =
            [step.download(&buffer, given), step.download(&buffer, Destination::allocated())];
        assert_waiting(borrowed[0].event());
        assert_eq!(rig.stats().parked, 5);
        producer.fill([], sample(TREE, 1))?;
        Ok((borrowed, owned))
    });
    let (borrowed, owned) = step.unwrap();
    assert!(borrowed.iter().all(|download| matches!(download.status(), Some(Ok(())))));
    let [given, allocated] = owned.map(|mut download| download.take_back().unwrap());
    release.assert_unused();
    assert!([whole, lent, kept, given, allocated].iter().all(|it| *it == sample(TREE, 1)));
}

fn pinned_memory_goes_by_direct_dma_unless_it_is_borrowed(rig: &Rig) {
    const LARGE: &str = "u8[300000]";
    let rig = rig.with_one_narrow_stream();
    let (buffer, pinned) = (rig.produce(LARGE, 1), || rig.pinned_literal(&shape(LARGE)).unwrap());
    let direct = || rig.stats().traffic(Operation::FromDevice, Route::Direct).bytes;
    let [mut for_the_call, mut for_a_scope] = [pinned(), pinned()];
    rig.download(&buffer, &mut for_the_call).wait().unwrap();
    rig.scope("step", |step| step.download(&buffer, &mut for_a_scope).wait()).unwrap();
    assert_eq!(direct(), 0);

    let (mut kept, given, (on_release, release)) = (pinned(), pinned(), Release::new());
    // Behind other work, a host device uses its stream too.
    let pause = Pause::of(&rig.stream);
    // SAFETY: the literal is left alone until the callback has run.
    let raw = rig.download(&buffer, unsafe { Destination::raw(kept.as_literal_mut(), on_release) });
    let owned = rig.download(&buffer, given);
    eventually(|| direct() == 600_000);
    pause.release();
    release.assert_unused();
    raw.wait().unwrap();
    let outputs = [for_the_call, for_a_scope, kept, owned.wait().unwrap()];
    assert!(outputs.iter().all(|output| *output == filled(LARGE, 1)));
}

/// Checks that a download was refused for its shape, and gives what it hands back.
#[track_caller]
fn handed_back<T>(mut download: Transfer<T>) -> T {
    refused!(download.status().unwrap(), Error::Mismatch { .. });
    download.take_back().unwrap()
}

fn a_refusal_comes_through_the_transfer_with_the_memory(rig: &Rig) {
    let (buffer, [mut borrowed, given]) = (rig.produce(TREE, 1), blanks(OTHER));
    let (on_release, release) = Release::new();
    handed_back(rig.download(&buffer, &mut borrowed));
    // SAFETY: the literal is left alone until the callback has run.
    let raw = unsafe { Destination::raw(borrowed.as_literal_mut(), on_release) };
    handed_back(rig.download(&buffer, raw));
    release.assert_unused();
    assert_eq!([borrowed, handed_back(rig.download(&buffer, given))], blanks(OTHER));

    let unwritten = rig.allocate(&shape(TREE)).unwrap();
    let mut allocated = rig.download(&unwritten, Destination::allocated());
    assert!(allocated.take_back().is_none());
    refused!(allocated.wait(), Error::Undefined { .. });
}

fn a_refusal_is_its_scopes_error_too(rig: &Rig) {
    let (buffer, [mut borrowed, given]) = (rig.produce(TREE, 1), blanks(OTHER));
    let step = rig.scope("step", |step| {
        handed_back(step.download(&buffer, &mut borrowed));
        Ok(())
    });
    refused!(step, Error::Mismatch { .. });
    let step = rig.scope("step", |step| {
        assert_eq!(handed_back(step.download(&buffer, given)), filled(OTHER, 9));
        Ok(())
    });
    refused!(step, Error::Mismatch { .. });
}

fn a_failure_gives_back_only_the_callers_literal(rig: &Rig) {
    let (buffer, producer) = rig.promise(&shape(TREE)).unwrap();
    let mut owned = rig.download(&buffer, filled(TREE, 9));
    let mut allocated = rig.download(&buffer, Destination::allocated());
    drop(producer);
    refused!(owned.event().wait(), Error::Abandoned);
    refused!(allocated.event().wait(), Error::Abandoned);
    assert!(owned.take_back() == Some(filled(TREE, 9)));
    assert!(owned.take_back().is_none() && allocated.take_back().is_none());
}

fn raw_memory_that_is_never_used_is_released(_: &Rig) {
    let (mut literal, (on_release, release)) = (filled(OTHER, 9), Release::new());
    // SAFETY: the literal is left alone until the callback has run.
    let destination = unsafe { Destination::raw(literal.as_literal_mut(), on_release) };
    release.assert_not_yet();
    drop(destination);
    release.assert_unused();
}

super::cases![
    borrowed_memory_is_written_when_the_call_returns,
    the_other_forms_never_block,
    a_scope_takes_every_form_without_blocking,
    pinned_memory_goes_by_direct_dma_unless_it_is_borrowed,
    a_refusal_comes_through_the_transfer_with_the_memory,
    a_refusal_is_its_scopes_error_too,
    a_failure_gives_back_only_the_callers_literal,
    raw_memory_that_is_never_used_is_released,
];

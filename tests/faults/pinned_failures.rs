//! What is left of pinned memory after a failure: a caller's literal, and the staging chunks.

use bufferry::FaultKind;
use bufferry::testing::Call;

use crate::rig::*;

#[test]
fn a_literal_that_is_taken_back_after_a_failed_dma_shows_no_other_buffers_bytes() {
    const SECRET: u8 = 0x5a;
    let (rig, data) = (Rig::new(), [1; 4 * KIB]);
    let address = rig.holding(&[SECRET; 4 * KIB]).as_view().addresses().next();
    let pinned = pinned_row(&rig, &[2; 4 * KIB]).unwrap();

    // The download is on its stream before anyone knows that the upload will fail.
    let (issued, hold) = (rig.calls(Call::Enqueue), rig.backend.hold_next());
    rig.backend.inject(Call::Execute, 1, FaultKind::Failed);
    let buffer = rig.to_device(row(&data)).unwrap();
    assert_eq!(buffer.as_view().addresses().next(), address);
    let mut download = rig.from_device_into_owned(&buffer, pinned);
    eventually(|| rig.calls(Call::Enqueue) == issued + 2);
    hold.release();
    download.event().wait().unwrap_err();
    assert!(!bytes_of(&download.take_back().unwrap()).contains(&SECRET));
}

#[test]
#[cfg(target_os = "linux")]
fn a_subscribers_panic_at_a_refusal_to_pin_costs_no_chunk() {
    use tracing::{Event, Subscriber};
    use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

    struct PanicsAtWarnings;

    impl<S: Subscriber> Layer<S> for PanicsAtWarnings {
        fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
            if *event.metadata().level() == tracing::Level::WARN {
                println!("warned");
                std::panic::resume_unwind(Box::new(()));
            }
        }
    }

    let body = || {
        let subscriber = tracing_subscriber::registry().with(PanicsAtWarnings);
        tracing::subscriber::set_global_default(subscriber).unwrap();
        let (rig, data) = (Rig::tiny(), pattern(4 * KIB, 1));
        (1..=4)
            .for_each(|nth| rig.backend.inject(Call::AllocatePinned, nth, FaultKind::OutOfMemory));
        let hold = rig.backend.hold_all();
        let buffers: Vec<_> =
            data.chunks(KIB).map(|part| rig.to_device(row(part)).unwrap()).collect();
        let staging = rig.stats().upload_staging;
        assert_eq!((staging.unpinned_chunks, staging.reserved), (4, staging.limit));
        hold.release();
        assert!(buffers.iter().flat_map(|buffer| rig.read(buffer)).eq(data));
    };
    // In a process of its own, since the subscriber is global.
    if let Some(output) = stand_in::rerun(|_| {}, body) {
        assert_eq!(output.matches("warned").count(), 4, "{output}");
    }
}

use bufferry_backend::{MemoryKind, Platform};

use super::*;

/// Segments at random distances, some with other data between them and some in pinned memory.
fn segments(random: &mut fastrand::Rng, pinned: &Block) -> Vec<Segment> {
    let mut end = 0u64;
    let segment = |leaf| {
        let most = 1 << random.usize(1..14);
        let (len, follows_padding) = (random.usize(1..most), leaf > 0 && random.u8(..4) > 0);
        let device = Address(end.next_multiple_of(64) + if follows_padding { 0 } else { 640 });
        end = device.offset(len).0;
        let host = if random.u8(..4) == 0 { pinned.address() } else { Address(1) };
        let kind = if random.u8(..10) == 0 { MemoryKind::UnpinnedHost } else { MemoryKind::Device };
        Segment { host, device, len, conversion: None, leaf, kind, follows_padding }
    };
    (0..40).map(segment).collect()
}

#[test]
fn batches_carry_each_byte_once_and_nothing_else_but_padding() {
    let device = Device::open(Platform::Host, 0).unwrap();
    let pinned = device.memory(MemoryKind::PinnedHost).allocate(1 << 14).unwrap();
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (segments, mut held, mut batches) =
            (segments(&mut random, &pinned), Vec::new(), Batches::new());
        let (chunk_bytes, piece_bytes) = (1 << random.usize(10..14), random.usize(1000..9000));
        let mut batcher = Batcher {
            direction: Direction::ToDevice,
            device: &device,
            chunk_bytes,
            piece_bytes,
            small_leaf: 500,
            kernels: Kernels::None,
            scratch_bytes: 0,
            pinned: Some(&mut held),
        };
        let cut = random.usize(..=segments.len());
        batcher.cut(&segments, 0..cut, &mut batches);
        batcher.cut(&segments, cut..segments.len(), &mut batches);

        let mut carried = vec![0; segments.len()];
        for batch in &batches {
            assert!(batch.staged <= chunk_bytes && batch.direct <= piece_bytes, "seed {seed}");
            let mut free = 0;
            for run in &batch.runs {
                if run.route == Route::Direct {
                    let (segment, start) = (&segments[run.leaf], carried[run.leaf]);
                    assert_eq!(
                        (run.host(Address(0)), run.device),
                        (pinned.address().offset(start), segment.device.offset(start))
                    );
                    carried[run.leaf] += run.len;
                    continue;
                }
                let slot = run.host(Address(0)).0 as usize;
                for (position, part) in run.parts(&segments).enumerate() {
                    let segment = &segments[part.segment];
                    assert!(
                        part.offset >= free && (position == 0 || segment.follows_padding),
                        "seed {seed}"
                    );
                    assert_eq!(
                        run.device.offset(part.offset - slot),
                        segment.device.offset(part.range.start)
                    );
                    assert_eq!(
                        std::mem::replace(&mut carried[part.segment], part.range.end),
                        part.range.start
                    );
                    free = part.offset + part.range.len();
                }
                assert_eq!(free, slot + run.len, "seed {seed}");
            }
            assert_eq!(free, batch.staged, "seed {seed}");
        }
        let wanted =
            segments.iter().map(|segment| if segment.is_host_leaf() { 0 } else { segment.len });
        assert!(wanted.eq(carried), "seed {seed}");
    }
}

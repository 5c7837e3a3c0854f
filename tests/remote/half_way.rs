//! A transfer that stays under way for as long as a case likes.

use bufferry::{OwnedLiteral, Producer, ShapedBuffer, Transfer};
use bufferry_remote::{Offer, Terms};

use crate::pair::{MIXED, Pair, Target, end_of};
use crate::support::{outcome, sample};

/// A pull that has got leaves 0 and 1 of [`MIXED`], and waits for the others to be produced.
pub struct HalfWay {
    pub value: OwnedLiteral,
    pub source: ShapedBuffer,
    pub producer: Producer,
    pub offer: Offer,
    pub buffer: ShapedBuffer,
    pub pull: Transfer,
}

impl HalfWay {
    pub fn new(pair: &Pair, terms: Terms) -> Self {
        let value = sample(MIXED, 1);
        let (source, producer) = pair.sender.manager().promise(value.shape()).unwrap();
        let offer = pair.sender.offer(&source, terms).unwrap();
        let (buffer, pull) = pair.start(&offer);
        let mut this = Self { value, source, producer, offer, buffer, pull };
        this.produce([0, 1]);
        this.assert_has([0, 1], pair);
        this
    }

    pub fn produce(&mut self, leaves: [usize; 2]) {
        for leaf in leaves {
            self.producer.fill([leaf], self.value.subtree(&[leaf]).unwrap()).unwrap();
        }
    }

    #[track_caller]
    pub fn assert_has(&self, leaves: [usize; 2], pair: &Pair) {
        for leaf in leaves {
            let landed = pair.read(self.buffer.view([leaf]).unwrap()).unwrap();
            assert!(landed == self.value.subtree(&[leaf]).unwrap());
        }
    }
}

/// Runs `trouble` in the middle of another transfer between the same endpoints, which must then finish.
pub fn beside_a_transfer(trouble: impl FnOnce(&Pair)) {
    Target::Host.lend(|pair| {
        let mut other = HalfWay::new(pair, Terms::default());
        trouble(pair);
        other.produce([2, 3]);
        outcome(&other.pull).and_then(|()| end_of(&other.offer)).unwrap();
        other.assert_has([2, 3], pair);
    });
}

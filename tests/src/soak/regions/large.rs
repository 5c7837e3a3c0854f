//! Regions whose rows are long enough to go straight from and to pinned memory, by DMA or by the kernel.

use bufferry::PrimitiveType::{BF16, F32, U64};
use bufferry::backend::Kernels;

use super::array;
use super::host::{Host, Memory};
use super::place::Access;
use crate::soak::Checked;
use crate::soak::program::Program;

/// The transfers that a soak must meet.
pub const KINDS: &[&str] = &[PERMUTED];
const PERMUTED: &str = "transposition of a large pinned array, with kernels";

/// The fewest runs that a kernel is used for.
const ROWS: usize = 16;

impl Program<'_> {
    /// The arena is slow to model, so it lasts only for this operation.
    pub fn large_regions(&mut self) -> Checked<bool> {
        let (element, columns) = [(F32, 1028), (BF16, 1028), (U64, 516)][self.random.usize(..3)];
        let array = array::draw_for_device(element, &[ROWS + 2, columns], &mut self.random);
        if self.random.bool() || !self.add_arena(&array, 0)? {
            return Ok(false);
        }
        let position = self.arenas.len() - 1;
        let (manager, permutes) = (self.manager_of(position), self.random.u8(..3) > 0);
        let accesses = [[Access::Write, Access::Read], [Access::Read, Access::Write]];
        let [(to, source), (from, back)] = accesses.map(|[on_device, on_host]| {
            let sizes = [ROWS + self.random.usize(..=2), columns - self.random.usize(..2)];
            let place = self.arenas[position].whole.fit(&sizes, on_device, &mut self.random);
            let mut host = match permutes {
                true => Host::reversed(&place.array, &mut self.random, &self.began),
                false => self.draw_host(&place, on_host),
            };
            host.memory = Memory::Pinned;
            (place, host)
        });
        let arena = &mut self.arenas[position];
        let started = source.upload(manager, arena.view_mut(&to)?)?;
        if source.whole.history.check(started)?.is_some() {
            arena.write(&to, &source.value());
        }
        back.expect(manager, arena.view(&from)?, &arena.read(&from))?;
        let has_kernels = manager.device().known_kernels().is_some_and(|it| it != Kernels::None);
        self.tally.count(PERMUTED, (has_kernels && permutes).into());
        self.drop_arena(position).map(|()| true)
    }
}

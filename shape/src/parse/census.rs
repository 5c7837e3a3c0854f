//! Finding the nodes of a shape's text without building them.

use super::scanner::Scanner;

impl Scanner<'_> {
    /// The offset of each tuple's `(` and of each leaf's `[`.
    ///
    /// It may end early, but only past a mistake that stops the parser too.
    pub(super) fn node_offsets(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            loop {
                match self.take_mark(b"([{b")? {
                    // The parentheses of layout attributes and of a buffer open no tuple.
                    (b'{', _) => _ = self.take_mark(b"}")?,
                    (b'b', _) => _ = self.advance(0).and_then(|()| self.eat("(")).ok()?,
                    (_, offset) => return Some(offset),
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Shape;

    #[test]
    fn each_node_is_found_once() {
        for text in [
            "()",
            "((), (token[], opaque[]), bf16[2,3]{1,0:T(2,2)(2,1)S(1)}, (f8e4m3b11fnuz[]))",
            "(b(f32[2]{0:L(2)}), b /* ( */ (bf16[]))",
            "(/* ([{ */ u8[]{: /* } */ S(1)}, // (é[\n ())",
        ] {
            let found = Scanner::new(text).unwrap().node_offsets().count();
            assert_eq!(found, text.parse::<Shape>().unwrap().node_count(), "{text}");
        }
    }
}

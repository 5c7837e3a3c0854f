//! XLA's text form, written.

use std::fmt::{self, Debug, Display, Formatter, Write};

use crate::{ArrayShape, Dimension, Layout, Shape, ShapeKind, Tile, TileDimension};

/// How much of a shape's text an error message shows.
const BRIEF_BYTES: usize = 200;
/// XLA marks every fifth element of a tuple with its position.
const INDEX_COMMENT_INTERVAL: usize = 5;

/// Items joined by commas.
pub(crate) struct Commas<I>(pub(crate) I);

impl<I: Iterator<Item: Display> + Clone> Display for Commas<I> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.clone().enumerate().try_for_each(|(position, item)| {
            write!(f, "{}{item}", if position == 0 { "" } else { "," })
        })
    }
}

impl Shape {
    /// The text without layouts, such as `(f32[2,3], token[])`.
    #[doc(alias = "HumanString")]
    pub fn without_layout(&self) -> impl Display {
        Lazy(move |f: &mut Formatter<'_>| write_shape(f, self, false))
    }

    /// The text, cut short with `...` if it is long. It is quick to print for any shape.
    pub fn brief(&self) -> impl Display {
        Lazy(move |f: &mut Formatter<'_>| {
            let mut text = Capped(String::new());
            let cut = write!(text, "{self}").is_err();
            write!(f, "{}{}", text.0, if cut { "..." } else { "" })
        })
    }
}

/// `fmt::from_fn`, which is newer than the oldest Rust that we support.
struct Lazy<F>(F);

impl<F: Fn(&mut Formatter<'_>) -> fmt::Result> Display for Lazy<F> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0(f)
    }
}

/// Stops the writer once it is full.
struct Capped(String);

impl Write for Capped {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        if self.0.len() + piece.len() > BRIEF_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(piece)
    }
}

fn write_shape(f: &mut Formatter<'_>, shape: &Shape, layouts: bool) -> fmt::Result {
    match shape.kind() {
        ShapeKind::Array(array) => write_array(f, array, layouts),
        ShapeKind::Token => f.write_str("token[]"),
        ShapeKind::Opaque => f.write_str("opaque[]"),
        ShapeKind::Buffer(array) => {
            f.write_str("b(")?;
            write_array(f, array, layouts)?;
            f.write_str(")")
        }
        ShapeKind::Tuple(children) => {
            f.write_str("(")?;
            for (position, child) in children.iter().enumerate() {
                if position > 0 {
                    f.write_str(", ")?;
                    if position % INDEX_COMMENT_INTERVAL == 0 {
                        write!(f, "/*index={position}*/")?;
                    }
                }
                write_shape(f, child, layouts)?;
            }
            f.write_str(")")
        }
    }
}

fn write_array(f: &mut Formatter<'_>, array: &ArrayShape, layouts: bool) -> fmt::Result {
    write!(f, "{}[{}]", array.element_type(), Commas(array.dimension_kinds()))?;
    let says_nothing = array.rank() == 0 && array.layout().is_order_only();
    if layouts && !says_nothing { write!(f, "{}", array.layout()) } else { Ok(()) }
}

/// XLA's text with layouts, such as `(f32[2,3]{1,0}, token[])`.
impl Display for Shape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_shape(f, self, true)
    }
}

impl Debug for Shape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.brief().fmt(f)
    }
}

impl Display for ArrayShape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_array(f, self, true)
    }
}

impl Display for Dimension {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Static(size) => write!(f, "{size}"),
            Self::Bounded(bound) => write!(f, "<={bound}"),
            Self::Unbounded => f.write_str("?"),
        }
    }
}

impl Display for Layout {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{{{}", Commas(self.minor_to_major().iter()))?;
        if !self.is_order_only() {
            f.write_str(":")?;
        }
        if !self.tiles().is_empty() {
            f.write_str("T")?;
            self.tiles().iter().try_for_each(|tile| write!(f, "{tile}"))?;
        }
        if self.tail_padding_alignment() != 1 {
            write!(f, "L({})", self.tail_padding_alignment())?;
        }
        if let Some(bits) = self.element_size_in_bits() {
            write!(f, "E({bits})")?;
        }
        if self.memory_space() != 0 {
            write!(f, "S({})", self.memory_space())?;
        }
        if !self.split_configs().is_empty() {
            f.write_str("SC")?;
            for split in self.split_configs() {
                write!(f, "({}:{})", split.dimension, Commas(split.split_indices.iter()))?;
            }
        }
        if self.metadata_prefix_bytes() != 0 {
            write!(f, "M({})", self.metadata_prefix_bytes())?;
        }
        f.write_str("}")
    }
}

impl Display for Tile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "({})", Commas(self.dimensions().iter()))
    }
}

impl Display for TileDimension {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Size(size) => write!(f, "{size}"),
            Self::Combine => f.write_str("*"),
        }
    }
}

macro_rules! debug_as_text {
    ($($name:ty),*) => {$(
        impl Debug for $name {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                Display::fmt(self, f)
            }
        }
    )*};
}

debug_as_text!(ArrayShape, Layout, Tile);

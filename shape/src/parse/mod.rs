//! XLA's text form, read.
//!
//! The parser descends recursively, but checks every limit before it descends or stores more.

mod error;
mod hint;
mod layout;
mod scanner;

use std::str::FromStr;

use smallvec::SmallVec;

pub use error::{ParseError, ParseErrorKind};
use scanner::Scanner;

use crate::{
    ArrayShape, Dimension, Layout, MAX_DEPTH, MAX_NODES, MAX_RANK, MAX_SIZE, MAX_TEXT_BYTES,
    PrimitiveType, Shape, ShapeError,
};

impl FromStr for Shape {
    type Err = ParseError;

    #[doc(alias = "ParseShape")]
    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse_all(text, |scanner| scanner.shape(0, MAX_NODES))
    }
}

impl FromStr for ArrayShape {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse_all(text, Scanner::array)
    }
}

impl FromStr for PrimitiveType {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse_all(text, Scanner::element_type)
    }
}

impl FromStr for Layout {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse_all(text, |scanner| {
            let start = scanner.offset();
            let layout = scanner.layout(true)?;
            layout.validate(layout.rank()).map_err(|error| scanner.error_at(start, error))?;
            Ok(layout)
        })
    }
}

fn parse_all<'a, T>(
    text: &'a str,
    parse: impl FnOnce(&mut Scanner<'a>) -> Result<T, ParseError>,
) -> Result<T, ParseError> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(ParseError::new(text, 0, ParseErrorKind::TooLong { bytes: text.len() }));
    }
    let mut scanner = Scanner::new(text)?;
    let value = parse(&mut scanner)?;
    if scanner.at_end() {
        Ok(value)
    } else if scanner.at(",") {
        Err(scanner.expected("the end of the text (a tuple needs parentheses)"))
    } else {
        Err(scanner.expected("the end of the text"))
    }
}

impl Scanner<'_> {
    /// Reads a shape of at most `room` nodes that lies inside `depth` tuples.
    fn shape(&mut self, depth: usize, room: usize) -> Result<Shape, ParseError> {
        if room == 0 {
            return Err(self.error(ShapeError::TooManyNodes));
        }
        if self.at("(") { self.tuple(depth, room - 1) } else { self.leaf() }
    }

    fn tuple(&mut self, depth: usize, mut room: usize) -> Result<Shape, ParseError> {
        if depth == MAX_DEPTH {
            return Err(self.error(ShapeError::TooDeep));
        }
        let start = self.offset();
        self.advance(1)?;
        let (mut children, mut last_text) = (Vec::<Shape>::new(), "");
        while !self.eat(")")? {
            if !children.is_empty() {
                self.expect(",", "`,` or `)`, as in (f32[2], s32[])")?;
            }
            let child_start = self.offset();
            // Long tuples tend to repeat a child. A shared one costs no parsing and no memory.
            let child = match children.last() {
                Some(last) if last.node_count() <= room && self.at_element(last_text) => {
                    self.advance(last_text.len()).map(|()| last.clone())?
                }
                _ => self.shape(depth + 1, room)?,
            };
            (last_text, room) = (self.since(child_start), room - child.node_count());
            children.push(child);
        }
        Shape::tuple(children).map_err(|error| self.error_at(start, error))
    }

    fn leaf(&mut self) -> Result<Shape, ParseError> {
        match self.word() {
            "token" => self.dataless().map(|()| Shape::token()),
            "opaque" => self.dataless().map(|()| Shape::opaque()),
            "b" => {
                self.advance(1)?;
                self.expect("(", "`(` to open a buffer, as in b(f32[2])")?;
                let array = self.array()?;
                self.expect(")", "`)` to close the buffer")?;
                Ok(Shape::buffer(array))
            }
            "tuple" => Err(self.expected("a tuple in bare parentheses, as in (f32[2], s32[])")),
            "" => Err(self.expected("a shape such as f32[2,3] or (f32[2], s32[])")),
            _ => self.array().map(Shape::from),
        }
    }

    fn dataless(&mut self) -> Result<(), ParseError> {
        self.advance(self.word().len())?;
        self.expect("[", "`[]`, as in token[] and opaque[]")?;
        self.expect("]", "`]`, since token[] and opaque[] have no dimensions")?;
        if self.at("{") {
            return Err(self.expected("no layout, since token[] and opaque[] have no elements"));
        }
        Ok(())
    }

    fn array(&mut self) -> Result<ArrayShape, ParseError> {
        let start = self.offset();
        let element_type = self.element_type()?;
        self.expect("[", "`[` to open the dimensions, as in f32[2,3] or f32[]")?;
        let dimensions =
            if self.at("]") { SmallVec::new() } else { self.dimension_list(Self::dimension)? };
        self.expect("]", "`,` or `]`, as in f32[2,3]")?;
        let array = ArrayShape::from_dimensions(element_type, dimensions)
            .map_err(|error| self.error_at(start, error))?;
        if !self.at("{") {
            return Ok(array);
        }
        let start = self.offset();
        let layout = self.layout(false)?;
        array.with_layout(layout).map_err(|error| self.error_at(start, error))
    }

    fn element_type(&mut self) -> Result<PrimitiveType, ParseError> {
        let word = self.word();
        if let Some(element_type) = PrimitiveType::from_name(word) {
            self.advance(word.len())?;
            return Ok(element_type);
        }
        let is_keyword = |keyword: &&str| word.eq_ignore_ascii_case(keyword);
        if word.is_empty() || ["token", "opaque", "b"].iter().any(is_keyword) {
            return Err(self.expected(if word.contains(char::is_uppercase) {
                "a name in lower case, as in token[]"
            } else {
                "an array such as f32[2,3]"
            }));
        }
        let name = self.found().unwrap_or_default();
        let suggestion = hint::suggest_type(&name);
        Err(self.error(ParseErrorKind::UnknownType { name, suggestion }))
    }

    fn dimension(&mut self) -> Result<Dimension, ParseError> {
        if self.eat("?")? {
            Ok(Dimension::Unbounded)
        } else if self.eat("<=")? {
            self.number("a bound", MAX_SIZE).map(Dimension::Bounded)
        } else {
            self.number("a dimension (N, <=N or ?)", MAX_SIZE).map(Dimension::Static)
        }
    }

    /// Reads one item or more with commas between them, but no more than there can be dimensions.
    fn dimension_list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, ParseError>,
    ) -> Result<SmallVec<[T; 8]>, ParseError> {
        let mut items = SmallVec::new();
        while items.is_empty() || self.eat(",")? {
            if items.len() == MAX_RANK {
                return Err(self.error(ShapeError::RankTooHigh));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}

//! The part of a shape's text between braces.

use super::error::{ParseError, ParseErrorKind};
use super::scanner::Scanner;
use crate::{Layout, MAX_SIZE, MAX_TILE_LEVELS, ShapeError, SplitConfig, Tile, TileDimension};

/// Every attribute that XLA's text has, in the order that they must come.
const ATTRIBUTES: [&str; 10] = ["D", "T", "L", "#", "*", "E", "S", "SC", "P", "M"];

impl Scanner<'_> {
    /// Reads a layout, which follows an array's dimensions unless it stands `alone`.
    pub(super) fn layout(&mut self, alone: bool) -> Result<Layout, ParseError> {
        self.expect("{", "`{` to open a layout such as {1,0}")?;
        // XLA refuses `f32[]{}`, but a scalar may have attributes: `f32[]{:S(1)}`.
        let mut layout = if self.at(":") || (alone && self.at("}")) {
            Layout::row_major(0)
        } else {
            Layout::new(self.dimension_list(|this| this.number("a dimension number", MAX_SIZE))?)
        };
        if !self.eat(":")? {
            self.expect("}", "`,`, `:` or `}`, as in {1,0:T(8,128)}")?;
            return Ok(layout);
        }
        let mut first_allowed = 0;
        while !self.eat("}")? {
            let names = |name: &&str| match *name {
                "#" | "*" => self.at(name),
                _ => self.word() == *name,
            };
            let position = ATTRIBUTES.iter().position(names).ok_or_else(|| {
                self.expected("`}` or an attribute, as in {1,0:T(8,128)(2,1)L(4)E(4)S(1)}")
            })?;
            let attribute = ATTRIBUTES[position];
            if position < first_allowed {
                return Err(self.error(ParseErrorKind::MisplacedAttribute { attribute }));
            }
            first_allowed = position + 1;
            layout = self.attribute(attribute, layout)?;
        }
        Ok(layout)
    }

    fn attribute(&mut self, attribute: &'static str, layout: Layout) -> Result<Layout, ParseError> {
        let start = self.offset();
        self.advance(attribute.len())?;
        Ok(match attribute {
            "D" => self.dense_levels().map(|()| layout)?,
            "T" => layout.with_tiles(self.tiles()?),
            "L" => layout.with_tail_padding_alignment(self.argument("an alignment", MAX_SIZE)?),
            "E" => layout.with_element_size_in_bits(self.small_argument("an element size")?),
            "S" => layout.with_memory_space(self.small_argument("a memory space")?),
            "SC" => layout.with_split_configs(self.split_configs()?),
            "M" => layout.with_metadata_prefix_bytes(self.argument("a prefix size", MAX_SIZE)?),
            _ => return Err(self.error_at(start, ParseErrorKind::Sparse { attribute })),
        })
    }

    fn argument(&mut self, what: &'static str, max: usize) -> Result<usize, ParseError> {
        self.expect("(", "`(` after the attribute, as in S(1)")?;
        let value = self.number(what, max)?;
        self.expect(")", "`)` after the attribute's number")?;
        Ok(value)
    }

    fn small_argument(&mut self, what: &'static str) -> Result<u32, ParseError> {
        self.argument(what, u32::MAX as usize).map(|value| value as u32)
    }

    /// `D(D,D)` only restates that an array is dense, so nothing is kept of it.
    fn dense_levels(&mut self) -> Result<(), ParseError> {
        self.expect("(", "`(` after `D`, as in D(D,D)")?;
        if !self.at(")") {
            self.dimension_list(|this| match this.word() {
                "D" => this.advance(1),
                "C" | "S" | "H" => Err(this.error(ParseErrorKind::Sparse { attribute: "D" })),
                _ => Err(this.expected("`D` for a dense dimension")),
            })?;
        }
        self.expect(")", "`,` or `)`, as in D(D,D)")
    }

    fn tiles(&mut self) -> Result<Vec<Tile>, ParseError> {
        let mut tiles = Vec::new();
        while tiles.is_empty() || self.at("(") {
            if tiles.len() == MAX_TILE_LEVELS {
                return Err(self.error(ShapeError::TooManyTiles));
            }
            let start = self.offset();
            self.expect("(", "`(` to open a tile, as in T(8,128)")?;
            let tile = Tile::new(self.dimension_list(|this| {
                if this.eat("*")? {
                    return Ok(TileDimension::Combine);
                }
                this.number("a tile size", MAX_SIZE).map(TileDimension::Size)
            })?);
            self.expect(")", "`,` or `)`, as in T(8,128)")?;
            tile.validate().map_err(|error| self.error_at(start, error))?;
            tiles.push(tile);
        }
        Ok(tiles)
    }

    fn split_configs(&mut self) -> Result<Vec<SplitConfig>, ParseError> {
        let mut splits = Vec::new();
        while splits.is_empty() || self.at("(") {
            self.expect("(", "`(` to open a split, as in SC(0:128,256)")?;
            let dimension = self.number("a dimension number", MAX_SIZE)?;
            self.expect(":", "`:` after the dimension, as in SC(0:128,256)")?;
            let mut split_indices = Vec::new();
            while !self.eat(")")? {
                if !split_indices.is_empty() {
                    self.expect(",", "`,` or `)`, as in SC(0:128,256)")?;
                }
                split_indices.push(self.number("a split index", MAX_SIZE)?);
            }
            splits.push(SplitConfig { dimension, split_indices });
        }
        Ok(splits)
    }
}

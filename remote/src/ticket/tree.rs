//! A shape in few bytes. A model has thousands of leaves but few kinds of them, so each kind is written once.

use std::collections::HashMap;

use bufferry::Shape;
use serde::{Deserialize, Serialize};

/// The most nodes in a ticket's shape. A few bytes can name that many, and each takes memory in the receiver.
pub const MAX_NODES: usize = 1 << 20;

/// The last node is the root.
#[derive(Default, Serialize, Deserialize)]
pub struct Tree(Vec<Node>);

#[derive(Serialize, Deserialize)]
enum Node {
    /// In XLA's text.
    Leaf(String),
    /// Its elements: the position of an earlier node, and how often that is repeated.
    Tuple(Vec<(usize, usize)>),
}

impl Tree {
    pub fn of(shape: &Shape) -> Self {
        let mut tree = Self::default();
        tree.add(shape, &mut HashMap::new());
        tree
    }

    #[expect(clippy::mutable_key_type, reason = "a shape only caches what it does not hash")]
    fn add<'a>(&mut self, shape: &'a Shape, leaves: &mut HashMap<&'a Shape, usize>) -> usize {
        if !shape.is_tuple() {
            return *leaves
                .entry(shape)
                .or_insert_with(|| self.push(Node::Leaf(shape.to_string())));
        }
        let repeats = shape.children().chunk_by(|left, right| left == right);
        let elements = repeats.map(|same| (self.add(&same[0], leaves), same.len())).collect();
        self.push(Node::Tuple(elements))
    }

    fn push(&mut self, node: Node) -> usize {
        self.0.push(node);
        self.0.len() - 1
    }

    pub fn to_shape(&self) -> Result<Shape, String> {
        let too_large = || format!("it has more than {MAX_NODES} nodes");
        let (mut shapes, mut room) = (Vec::<Shape>::new(), MAX_NODES);
        for node in &self.0 {
            let shape = match node {
                Node::Leaf(text) => text.parse::<Shape>().map_err(|error| error.to_string())?,
                Node::Tuple(elements) => {
                    let mut children = Vec::new();
                    for &(position, count) in elements {
                        let child =
                            shapes.get(position).ok_or("a tuple names a missing element")?;
                        room = room.checked_sub(count).ok_or_else(too_large)?;
                        children.extend(std::iter::repeat_n(child, count).cloned());
                    }
                    Shape::tuple(children).map_err(|error| error.to_string())?
                }
            };
            if shape.node_count() > MAX_NODES || shapes.len() == MAX_NODES {
                return Err(too_large());
            }
            shapes.push(shape);
        }
        Ok(shapes.pop().ok_or("it is empty")?)
    }
}

//! Fills `corpus/` with each target's form of every shape in `seeds.txt`, and a checkpoint's headers.

use std::error::Error;
use std::fs;
use std::path::Path;

use bufferry_literal::OwnedLiteral;
use bufferry_remote::Ticket;
use bufferry_shape::{PrimitiveType, Shape};

fn main() -> Result<(), Box<dyn Error>> {
    let index = r#"{"metadata": {"total_size": 4}, "weight_map": {"a": "./one", "b": "sub/two"}}"#;
    save("checkpoint_index", 0, index.as_bytes())?;
    let header =
        r#"{"__metadata__":{"k":"v"},"a":{"dtype":"U8","shape":[2,1],"data_offsets":[0,2]}}"#;
    save("safetensors", 0, format!("{header}\0\0").as_bytes())?;

    let listed = include_str!("../seeds.txt").lines().map(str::to_owned);
    let typed = PrimitiveType::ALL.iter().map(|element_type| format!("{element_type}[2,3]"));
    for (number, text) in listed.chain(typed).enumerate() {
        let save = |target, bytes: &[u8]| save(target, number, bytes);
        let shape: Shape = text.parse()?;
        save("shape_text", text.as_bytes())?;
        save("shape_proto", &shape.to_proto())?;
        if shape.check_transferable().is_ok() {
            let mut nodes = Vec::new();
            add_nodes(&shape, &mut nodes);
            save("ticket", &ticket(&nodes, &[shape.leaf_count()])?)?;
        }
        if let Ok(literal) = OwnedLiteral::zeroed(&shape.to_host_shape()) {
            let mut file = Vec::new();
            literal.write_to(&mut file)?;
            save("stored_literal", &file)?;
            save("literal_proto", &literal.to_proto()?)?;
        }
    }

    // As many nodes as a ticket may have: in one tuple, and in tuples of tuples with two stretches.
    let (leaf, most) = (|| Node::Leaf("f32[2]".into()), (1 << 20) - 1);
    save("ticket", 1000, &ticket(&[leaf(), Node::Tuple(vec![(0, most)])], &[most])?)?;
    let nested = [leaf(), Node::Tuple(vec![(0, 1024)]), Node::Tuple(vec![(1, 1023)])];
    save("ticket", 1001, &ticket(&nested, &[1024, 1022 * 1024])?)?;
    Ok(())
}

/// As in remote/src/ticket/tree.rs. Only an offer makes a real ticket, and that needs NIXL.
#[derive(serde::Serialize)]
enum Node {
    Leaf(String),
    Tuple(Vec<(usize, usize)>),
}

/// Adds the shape's nodes, and gives the position of its root.
fn add_nodes(shape: &Shape, nodes: &mut Vec<Node>) -> usize {
    let children = shape.children().iter().map(|child| (add_nodes(child, nodes), 1)).collect();
    nodes.push(if shape.is_tuple() {
        Node::Tuple(children)
    } else {
        Node::Leaf(shape.to_string())
    });
    nodes.len() - 1
}

fn ticket(nodes: &[Node], stretches: &[usize]) -> Result<Vec<u8>, Box<dyn Error>> {
    let (secret, is_compact) = ([7u8; 16], false);
    let body = (secret, is_compact, nodes, stretches);
    let body = bincode::serde::encode_to_vec(body, bincode::config::standard())?;
    let bytes = bufferry_fuzz::seal_ticket(&[1; 18], &body);
    // If the format has changed, this stops the run, which would otherwise test only the first checks.
    Ticket::from_bytes(&bytes)?;
    Ok(bytes)
}

fn save(target: &str, number: usize, bytes: &[u8]) -> std::io::Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&folder)?;
    fs::write(folder.join(format!("seed-{number}")), bytes)
}

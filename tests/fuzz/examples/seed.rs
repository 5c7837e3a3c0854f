//! Fills `corpus/` with each target's form of every shape in `seeds.txt`, and a checkpoint's headers.

use std::error::Error;
use std::fs;
use std::path::Path;

use bufferry_literal::OwnedLiteral;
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
        if let Ok(literal) = OwnedLiteral::zeroed(&shape.to_host_shape()) {
            let mut file = Vec::new();
            literal.write_to(&mut file)?;
            save("stored_literal", &file)?;
            save("literal_proto", &literal.to_proto()?)?;
        }
    }
    Ok(())
}

fn save(target: &str, number: usize, bytes: &[u8]) -> std::io::Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&folder)?;
    fs::write(folder.join(format!("seed-{number}")), bytes)
}

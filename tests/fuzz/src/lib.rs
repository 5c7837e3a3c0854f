//! What must hold for any shape or literal that a reader accepts, and the frame of a ticket.

use bufferry_literal::{Literal, OwnedLiteral, StoredLiteral};
use bufferry_shape::Shape;

/// The shape survives both of its forms, and what is derived from it agrees with it.
pub fn check_shape(shape: &Shape) {
    assert_eq!(shape.to_string().parse().as_ref(), Ok(shape));
    assert_eq!(Shape::from_proto(&shape.to_proto()).as_ref(), Ok(shape));

    let plain: Shape = shape.without_layout().to_string().parse().unwrap();
    for other in [plain, shape.to_host_shape(), shape.to_device_shape()] {
        shape.check_compatible(&other).unwrap();
    }
    assert_eq!(shape.subshapes().count(), shape.node_count());
    for (position, leaf) in shape.leaves().iter().enumerate() {
        assert_eq!(shape.subshape(&shape.leaf_index(position).unwrap()), Ok(leaf));
        if let Some(array) = leaf.as_array() {
            assert!(array.padded_element_count() >= array.element_count());
            assert!(array.device_byte_size() <= isize::MAX as usize);
        }
    }
}

/// The literal survives both of its forms, and prints the same afterwards.
pub fn check_literal(literal: &Literal<'_>) {
    let proto = literal.to_proto().unwrap();
    let from_proto = OwnedLiteral::from_proto(&proto).unwrap();
    assert_eq!((&from_proto.as_literal(), from_proto.shape()), (literal, literal.shape()));
    assert_eq!(from_proto.to_string(), literal.to_string());

    let mut file = Vec::new();
    literal.write_to(&mut file).unwrap();
    assert_eq!(StoredLiteral::parse(&file).unwrap().literal().to_proto().unwrap(), proto);
}

/// The bytes before a ticket's body.
pub const TICKET_HEADER: usize = 26;

/// A ticket with the right header and checksum. `address` is an IPv6 address and a port.
pub fn seal_ticket(address: &[u8; 18], body: &[u8]) -> Vec<u8> {
    let mut bytes = [b"BFRT", &1u32.to_le_bytes(), &address[..], body].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

//! Prints, as C's static assertions, all that the library believes of XLA's headers. `cargo xtask xla-abi`
//! compiles them.

use bufferry::PrimitiveType;
use bufferry_ffi::pjrt::sys::{
    self, Buffer_MemoryLayout_Type, Buffer_Type, Extension_Type, HostBufferSemantics,
    NamedValue_Type,
};
use bufferry_ffi::pjrt::{Api, LayoutsExtension};
use bufferry_ffi::xla_abi::{Code, Constant, Struct};
use bufferry_ffi::xla_ffi::sys as ffi;

fn claim(expression: &str, value: impl std::fmt::Display) {
    println!("_Static_assert({expression} == {value}, \"{expression} is {value} in Rust\");");
}

fn claim_fields(declared: &Struct) {
    let name = declared.name;
    for field in declared.fields {
        let size = field.size / field.names.len();
        for (position, part) in field.names.iter().enumerate() {
            claim(&format!("offsetof({name}, {part})"), field.offset + position * size);
            claim(&format!("sizeof((({name} *)0)->{part})"), size);
        }
    }
}

fn claim_constants(prefix: &str, constants: &[Constant]) {
    constants.iter().for_each(|(name, value)| claim(&format!("{prefix}{name}"), value));
}

fn pjrt() {
    println!("#include \"xla/pjrt/c/pjrt_c_api_layouts_extension.h\"");
    claim("PJRT_API_MAJOR", sys::VERSION.0);
    claim("PJRT_API_MINOR", sys::VERSION.1);
    for declared in
        [sys::STRUCTS, sys::args::STRUCTS, &[Api::STRUCT, LayoutsExtension::STRUCT]].concat()
    {
        claim(&format!("sizeof({})", declared.name), declared.size);
        claim(&format!("{}_STRUCT_SIZE", declared.name), declared.unpadded_size());
        claim_fields(&declared);
    }
    // Each slot that we serve takes the arguments of its own name.
    for declared in sys::args::STRUCTS {
        let function = declared.name.trim_end_matches("_Args");
        let returns = |what| {
            format!("__builtin_types_compatible_p({function}, {what} ({} *))", declared.name)
        };
        let is_void = ["PJRT_Error_Destroy", "PJRT_Error_Message"].contains(&function);
        claim(&returns(if is_void { "void" } else { "PJRT_Error *" }), 1);
    }
    for handle in ["PJRT_Error", "PJRT_Memory"] {
        claim(&format!("sizeof({handle})"), size_of::<usize>());
    }
    claim_constants("PJRT_", Code::CONSTANTS);
    for constants in [
        Buffer_MemoryLayout_Type::CONSTANTS,
        Buffer_Type::CONSTANTS,
        Extension_Type::CONSTANTS,
        HostBufferSemantics::CONSTANTS,
        NamedValue_Type::CONSTANTS,
    ] {
        claim_constants("", constants);
    }
    for (element, number) in Buffer_Type::ELEMENTS {
        claim(&format!("PJRT_Buffer_Type_{}", element.name().to_uppercase()), number);
    }
}

/// The handlers declare only the start of some structs, and claim an older version.
fn ffi() {
    println!("#include \"xla/ffi/api/c_api.h\"");
    claim("XLA_FFI_API_MAJOR", ffi::VERSION.0);
    claim(&format!("(XLA_FFI_API_MINOR >= {})", ffi::VERSION.1), 1);
    ffi::STRUCTS.iter().for_each(claim_fields);
    // XLA refuses arguments that are shorter than its own, so those of the functions that we call are whole.
    for declared in ffi::STRUCTS {
        let name = declared.name;
        let Some(function) = name.strip_suffix("_Args").filter(|it| *it != "XLA_FFI") else {
            continue;
        };
        claim(&format!("{name}_STRUCT_SIZE"), declared.unpadded_size());
        let is_void = ["XLA_FFI_Error_Destroy", "XLA_FFI_Error_GetDetails"].contains(&function);
        let result = if is_void { "void" } else { "XLA_FFI_Error *" };
        claim(&format!("__builtin_types_compatible_p({function}, {result} ({name} *))"), 1);
    }
    claim_constants("XLA_FFI_", Code::CONSTANTS);
    for constants in [
        ffi::ArgType::CONSTANTS,
        ffi::AttrType::CONSTANTS,
        ffi::DataType::CONSTANTS,
        ffi::ExecutionStage::CONSTANTS,
        ffi::Extension_Type::CONSTANTS,
        ffi::RetType::CONSTANTS,
    ] {
        claim_constants("", constants);
    }
    for element in PrimitiveType::ALL.iter().filter(|element| element.bit_width() >= 8) {
        claim(&format!("XLA_FFI_DataType_{}", element.name().to_uppercase()), element.xla_number());
    }
}

fn main() {
    pjrt();
    ffi();
}

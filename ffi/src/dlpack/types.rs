//! DLPack's names for element types and devices.

use bufferry::PrimitiveType::{self, *};

use super::{DLDataType, Refusal, Result};

/// The name of each type code, in order, and the types that it stands for. Their bit widths tell them apart.
///
/// Integers of 1 bit are left out: some producers mean a byte-sized boolean by that.
const CODES: [(&str, &[PrimitiveType]); 18] = [
    ("kDLInt", &[S2, S4, S8, S16, S32, S64]),
    ("kDLUInt", &[U2, U4, U8, U16, U32, U64]),
    ("kDLFloat", &[F16, F32, F64]),
    ("kDLOpaqueHandle", &[]),
    ("kDLBfloat", &[BF16]),
    ("kDLComplex", &[C64, C128]),
    ("kDLBool", &[Pred]),
    ("kDLFloat8_e3m4", &[F8E3M4]),
    ("kDLFloat8_e4m3", &[F8E4M3]),
    ("kDLFloat8_e4m3b11fnuz", &[F8E4M3B11FNUZ]),
    ("kDLFloat8_e4m3fn", &[F8E4M3FN]),
    ("kDLFloat8_e4m3fnuz", &[F8E4M3FNUZ]),
    ("kDLFloat8_e5m2", &[F8E5M2]),
    ("kDLFloat8_e5m2fnuz", &[F8E5M2FNUZ]),
    ("kDLFloat8_e8m0fnu", &[F8E8M0FNU]),
    ("kDLFloat6_e2m3fn", &[F6E2M3FN]),
    ("kDLFloat6_e3m2fn", &[F6E3M2FN]),
    ("kDLFloat4_e2m1fn", &[F4E2M1FN]),
];

/// Two `f4e2m1fn` values in a byte, which is PyTorch's `float4_e2m1fn_x2`.
pub(super) const FP4_PAIR: DLDataType = DLDataType { code: 17, bits: 4, lanes: 2 };

pub(super) fn element_type(DLDataType { code, bits, lanes }: DLDataType) -> Result<PrimitiveType> {
    let (name, types) = CODES.get(usize::from(code)).copied().unwrap_or(("an unknown code", &[]));
    let found = types.iter().find(|element| element.bit_width() == u32::from(bits) && lanes == 1);
    found.copied().ok_or_else(|| {
        Refusal::Unsupported(format!(
            "no element type is {name} ({code}) with {bits} bits and {lanes} lanes"
        ))
    })
}

pub(super) fn data_type(element: PrimitiveType) -> Result<DLDataType> {
    let code = CODES.iter().position(|(_, types)| types.contains(&element));
    let code =
        code.ok_or_else(|| Refusal::Unsupported(format!("DLPack has no type for {element}")))?;
    Ok(DLDataType { code: code as u8, bits: element.bit_width() as u8, lanes: 1 })
}

pub(super) fn device_name(device_type: i32) -> &'static str {
    match device_type {
        1 => "kDLCPU",
        2 => "kDLCUDA",
        3 => "kDLCUDAHost",
        4 => "kDLOpenCL",
        7 => "kDLVulkan",
        8 => "kDLMetal",
        9 => "kDLVPI",
        10 => "kDLROCM",
        11 => "kDLROCMHost",
        12 => "kDLExtDev",
        13 => "kDLCUDAManaged",
        14 => "kDLOneAPI",
        15 => "kDLWebGPU",
        16 => "kDLHexagon",
        17 => "kDLMAIA",
        18 => "kDLTrn",
        _ => "an unknown device type",
    }
}

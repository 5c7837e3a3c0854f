//! The tables of functions. No slot is null, since callers do not check.
#![allow(non_snake_case, reason = "the names are the header's")]

use std::ffi::c_void;

use super::call::{Slot, serve};
use super::sys::{Api_Version, Extension_Base, Extension_Type, VERSION, args};
use super::{
    Error, async_uploads, buffer, client, create, device, dma, error, event, layouts, memory,
    transfer,
};
use crate::xla_abi::{Code, Declared, Field, Ref, Role, Status, Struct};

const NO_COMPILER: &str = "bufferry holds and moves arrays, but has no compiler. \
    To compute on an array, put it on a backend that has one, such as cpu";
const NOT_OFFERED: &str = "bufferry does not offer it";

/// The plugin's entry point.
#[unsafe(no_mangle)]
pub extern "C" fn GetPjrtApi() -> &'static Api {
    &API
}

macro_rules! slot_type {
    (serve $name:ident) => { Slot<args::$name> };
    (void $name:ident) => { unsafe extern "C" fn(*mut args::$name) };
    ($other:ident $name:ident) => { Slot<c_void> };
}

macro_rules! slot {
    (serve $name:ident $function:path) => {{
        unsafe extern "C" fn slot(args: *mut args::$name) -> Ref<Error> {
            // SAFETY: the caller keeps a slot's terms.
            unsafe { serve(args, $function) }
        }
        slot
    }};
    (void $name:ident $function:path) => {
        $function
    };
    (refuse $name:ident $why:path) => {{
        extern "C" fn slot(_: *mut c_void) -> Ref<Error> {
            unimplemented_error(stringify!($name), $why)
        }
        slot
    }};
    (never_made $name:ident) => {
        destroy_nothing
    };
}

fn unimplemented_error(name: &str, why: &str) -> Ref<Error> {
    Error::from_outcome(Err(Status::new(Code::UNIMPLEMENTED, format!("PJRT_{name}: {why}"))))
}

/// No function makes such an object, so it can only be given null, which the header allows.
extern "C" fn destroy_nothing(_: *mut c_void) -> Ref<Error> {
    Ref::NULL
}

macro_rules! table {
    ($(#[$doc:meta])* static $value:ident: $table:ident as $c_name:literal {
        $($field:ident: $type:ty = $initial:expr,)*
    } {
        $($name:ident: $how:ident($($with:path)?),)*
    }) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Debug)]
        #[allow(missing_docs, reason = "the header documents them")]
        pub struct $table {
            $(pub $field: $type,)*
            $(pub $name: slot_type!($how $name),)*
        }

        static $value: $table = $table {
            $($field: $initial,)*
            $($name: slot!($how $name $($with)?),)*
        };

        impl $table {
            /// Where its fields lie.
            pub const STRUCT: Struct = Struct {
                name: $c_name,
                size: size_of::<Self>(),
                fields: &[
                    $(table!(@field stringify!($field), $field, $type),)*
                    $(table!(@field concat!("PJRT_", stringify!($name)), $name, Slot<c_void>),)*
                ],
            };
        }
    };
    (@field $c_name:expr, $field:ident, $type:ty) => {
        Field {
            names: &[$c_name],
            offset: std::mem::offset_of!(Self, $field),
            size: size_of::<$type>(),
            role: Role::In,
        }
    };
}

table! {
    /// The `PJRT_Layouts_Extension`.
    static LAYOUTS: LayoutsExtension as "PJRT_Layouts_Extension" {
        base: Extension_Base = Extension_Base {
            struct_size: size_of::<LayoutsExtension>(),
            kind: Extension_Type::Layouts,
            next: Ref::NULL,
        },
    } {
        Layouts_MemoryLayout_Destroy: serve(layouts::destroy),
        Layouts_MemoryLayout_Serialize: serve(layouts::serialize),
        Layouts_PJRT_Client_GetDefaultLayout: serve(layouts::default),
        Layouts_PJRT_Buffer_MemoryLayout: serve(layouts::of_buffer),
        Layouts_PJRT_Topology_GetDefaultLayout: refuse(NO_COMPILER),
        Layouts_PJRT_Executable_GetOutputLayouts: refuse(NO_COMPILER),
        Layouts_PJRT_Executable_GetParameterLayouts: refuse(NO_COMPILER),
    }
}

table! {
    /// The `PJRT_Api`.
    static API: Api as "PJRT_Api" {
        struct_size: usize = size_of::<Api>(),
        extension_start: Ref<Extension_Base> = Ref::to((&raw const LAYOUTS).cast()),
        pjrt_api_version: Api_Version = Api_Version {
            struct_size: Api_Version::SIZE,
            extension_start: Ref::NULL,
            major_version: VERSION.0,
            minor_version: VERSION.1,
        },
    } {
        Error_Destroy: void(error::destroy),
        Error_Message: void(error::message),
        Error_GetCode: serve(error::get_code),
        Plugin_Initialize: serve(client::initialize_plugin),
        Plugin_Attributes: serve(client::plugin_attributes),
        Event_Destroy: serve(event::destroy),
        Event_IsReady: serve(event::is_ready),
        Event_Error: serve(event::error),
        Event_Await: serve(event::wait),
        Event_OnReady: serve(event::on_ready),
        Client_Create: serve(client::create),
        Client_Destroy: serve(client::destroy),
        Client_PlatformName: serve(client::platform_name),
        Client_ProcessIndex: serve(client::process_index),
        Client_PlatformVersion: serve(client::platform_version),
        Client_Devices: serve(client::devices),
        Client_AddressableDevices: serve(client::addressable_devices),
        Client_LookupDevice: serve(client::lookup_device),
        Client_LookupAddressableDevice: serve(client::lookup_addressable),
        Client_AddressableMemories: serve(client::memories),
        Client_Compile: refuse(NO_COMPILER),
        Client_DefaultDeviceAssignment: refuse(NO_COMPILER),
        Client_BufferFromHostBuffer: serve(transfer::from_host),
        DeviceDescription_Id: serve(device::id),
        DeviceDescription_ProcessIndex: serve(device::process_index),
        DeviceDescription_Attributes: serve(device::described_attributes),
        DeviceDescription_Kind: serve(device::kind),
        DeviceDescription_DebugString: serve(device::debug_string),
        DeviceDescription_ToString: serve(device::to_string),
        Device_GetDescription: serve(device::description),
        Device_IsAddressable: serve(device::is_addressable),
        Device_LocalHardwareId: serve(device::local_hardware_id),
        Device_AddressableMemories: serve(device::memories),
        Device_DefaultMemory: serve(device::default_memory),
        Device_MemoryStats: serve(device::memory_stats),
        Memory_Id: serve(memory::id),
        Memory_Kind: serve(memory::kind),
        Memory_DebugString: serve(memory::debug_string),
        Memory_ToString: serve(memory::to_string),
        Memory_AddressableByDevices: serve(memory::devices),
        Executable_Destroy: never_made(),
        Executable_Name: refuse(NO_COMPILER),
        Executable_NumReplicas: refuse(NO_COMPILER),
        Executable_NumPartitions: refuse(NO_COMPILER),
        Executable_NumOutputs: refuse(NO_COMPILER),
        Executable_SizeOfGeneratedCodeInBytes: refuse(NO_COMPILER),
        Executable_GetCostAnalysis: refuse(NO_COMPILER),
        Executable_OutputMemoryKinds: refuse(NO_COMPILER),
        Executable_OptimizedProgram: refuse(NO_COMPILER),
        Executable_Serialize: refuse(NO_COMPILER),
        LoadedExecutable_Destroy: never_made(),
        LoadedExecutable_GetExecutable: refuse(NO_COMPILER),
        LoadedExecutable_AddressableDevices: refuse(NO_COMPILER),
        LoadedExecutable_Delete: refuse(NO_COMPILER),
        LoadedExecutable_IsDeleted: refuse(NO_COMPILER),
        LoadedExecutable_Execute: refuse(NO_COMPILER),
        Executable_DeserializeAndLoad: refuse(NO_COMPILER),
        LoadedExecutable_Fingerprint: refuse(NO_COMPILER),
        Buffer_Destroy: serve(buffer::destroy),
        Buffer_ElementType: serve(buffer::element_type),
        Buffer_Dimensions: serve(buffer::dimensions),
        Buffer_UnpaddedDimensions: serve(buffer::unpadded_dimensions),
        Buffer_DynamicDimensionIndices: serve(buffer::dynamic_dimensions),
        Buffer_GetMemoryLayout: serve(buffer::memory_layout),
        Buffer_OnDeviceSizeInBytes: serve(buffer::size_on_device),
        Buffer_Device: serve(buffer::device),
        Buffer_Memory: serve(buffer::memory),
        Buffer_Delete: serve(buffer::delete),
        Buffer_IsDeleted: serve(buffer::is_deleted),
        Buffer_CopyToDevice: serve(transfer::to_device),
        Buffer_ToHostBuffer: serve(transfer::to_host),
        Buffer_IsOnCpu: serve(buffer::is_on_cpu),
        Buffer_ReadyEvent: serve(buffer::ready_event),
        Buffer_UnsafePointer: serve(buffer::unsafe_pointer),
        Buffer_IncreaseExternalReferenceCount: serve(buffer::hold),
        Buffer_DecreaseExternalReferenceCount: serve(buffer::release),
        Buffer_OpaqueDeviceMemoryDataPointer: serve(buffer::data_pointer),
        CopyToDeviceStream_Destroy: never_made(),
        CopyToDeviceStream_AddChunk: refuse(NO_COMPILER),
        CopyToDeviceStream_TotalBytes: refuse(NO_COMPILER),
        CopyToDeviceStream_GranuleSize: refuse(NO_COMPILER),
        CopyToDeviceStream_CurrentBytes: refuse(NO_COMPILER),
        TopologyDescription_Create: refuse(NO_COMPILER),
        TopologyDescription_Destroy: never_made(),
        TopologyDescription_PlatformName: refuse(NO_COMPILER),
        TopologyDescription_PlatformVersion: refuse(NO_COMPILER),
        TopologyDescription_GetDeviceDescriptions: refuse(NO_COMPILER),
        TopologyDescription_Serialize: refuse(NO_COMPILER),
        TopologyDescription_Attributes: refuse(NO_COMPILER),
        Compile: refuse(NO_COMPILER),
        Executable_OutputElementTypes: refuse(NO_COMPILER),
        Executable_OutputDimensions: refuse(NO_COMPILER),
        Buffer_CopyToMemory: serve(transfer::to_memory),
        Client_CreateViewOfDeviceBuffer: serve(create::view),
        Executable_Fingerprint: refuse(NO_COMPILER),
        Client_TopologyDescription: refuse(NO_COMPILER),
        Executable_GetCompiledMemoryStats: refuse(NO_COMPILER),
        Memory_Kind_Id: serve(memory::kind_id),
        ExecuteContext_Create: refuse(NO_COMPILER),
        ExecuteContext_Destroy: never_made(),
        Buffer_CopyRawToHost: serve(transfer::raw_to_host),
        AsyncHostToDeviceTransferManager_Destroy: serve(async_uploads::destroy),
        AsyncHostToDeviceTransferManager_TransferData: serve(async_uploads::transfer_data),
        Client_CreateBuffersForAsyncHostToDevice: serve(async_uploads::create),
        AsyncHostToDeviceTransferManager_RetrieveBuffer: serve(async_uploads::retrieve_buffer),
        AsyncHostToDeviceTransferManager_Device: serve(async_uploads::device),
        AsyncHostToDeviceTransferManager_BufferCount: serve(async_uploads::buffer_count),
        AsyncHostToDeviceTransferManager_BufferSize: serve(async_uploads::buffer_size),
        AsyncHostToDeviceTransferManager_SetBufferError: serve(async_uploads::set_buffer_error),
        AsyncHostToDeviceTransferManager_AddMetadata: serve(async_uploads::add_metadata),
        Client_DmaMap: serve(dma::map),
        Client_DmaUnmap: serve(dma::unmap),
        Client_CreateUninitializedBuffer: serve(create::uninitialized),
        Client_UpdateGlobalProcessInfo: serve(client::update_process_info),
        TopologyDescription_Deserialize: refuse(NO_COMPILER),
        Client_CreateAliasBuffer: refuse(NOT_OFFERED),
        Client_FulfillAliasBuffer: refuse(NOT_OFFERED),
        LoadedExecutable_GetDeviceAssignment: refuse(NO_COMPILER),
        Client_CreateErrorBuffer: refuse(NOT_OFFERED),
        AsyncHostToDeviceTransferManager_TransferLiteral: serve(async_uploads::transfer_literal),
        Buffer_CopyRawToHostFuture: refuse(NOT_OFFERED),
        Device_PoisonExecution: refuse(NO_COMPILER),
        Device_CreateAsyncTrackingEvent: serve(device::tracking_event),
        AsyncTrackingEvent_Destroy: never_made(),
        Executable_GetCompileOptions: refuse(NO_COMPILER),
        Buffer_DonateWithControlDependency: refuse(NOT_OFFERED),
        Event_Create: refuse(NOT_OFFERED),
        Event_Set: refuse(NOT_OFFERED),
        Device_GetAttributes: serve(device::attributes),
        Client_Load: refuse(NO_COMPILER),
        LoadedExecutable_AddressableDeviceLogicalIds: refuse(NO_COMPILER),
        Buffer_Bitcast: refuse(NOT_OFFERED),
        Error_ForEachPayload: serve(error::for_each_payload),
        TopologyDescription_Fingerprint: refuse(NO_COMPILER),
        Executable_ParameterMemoryKinds: refuse(NO_COMPILER),
        Device_ClearMemoryStats: refuse(NOT_OFFERED),
        TopologyDescription_MakeCanonicalShapeForMemorySpace: refuse(NO_COMPILER),
        TopologyDescription_GetMemorySpaceKindIds: refuse(NO_COMPILER),
    }
}

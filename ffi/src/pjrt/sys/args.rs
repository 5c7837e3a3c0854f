//! The arguments of the functions that the plugin serves. `X` here is `PJRT_X_Args` in C.

use std::ffi::c_void;

use super::{
    Buffer_MemoryLayout, Buffer_Type, Deleter, Extensions, HostBufferSemantics,
    KeyValueGetCallback_Args, KeyValuePutCallback_Args, NamedValue, PayloadVisitor, ShapeSpec,
};
use crate::pjrt::{AsyncUploads, Buffer, Client, Device, Error, Event, LayoutText, Memory};
use crate::xla_abi::{Code, Declared, List, Ref, c_structs};

/// The arguments of one function.
pub trait Args: Declared {
    /// The `struct_size` of the oldest version. Fields past that read as zero, and are set only if there is room.
    const OLDEST_SIZE: usize;
    /// The `struct_size` of headers that had the last field, but forgot to count it.
    const UNDERSTATED_SIZE: Option<usize> = None;

    /// Zeros, but for `struct_size`.
    fn new() -> Self;
}

/// `Name since field` says that older versions end where that field starts. `Name once size` gives an
/// [understated size](Args::UNDERSTATED_SIZE).
macro_rules! args {
    ($($name:ident $(since $added:ident)? $(once $understated:literal)? { $($fields:tt)* })*) => {
        c_structs! { "PJRT_", "_Args";
            $($name { struct_size: usize, extension_start: Extensions, $($fields)* })*
        }
        $(impl Args for $name {
            const OLDEST_SIZE: usize = [$(std::mem::offset_of!(Self, $added),)? Self::SIZE][0];
            const UNDERSTATED_SIZE: Option<usize> = [$(Some($understated),)? None][0];

            fn new() -> Self {
                Self { struct_size: Self::SIZE, ..Self::default() }
            }
        })*
    };
}

type Text = List<u8>;
type Layout = Ref<Buffer_MemoryLayout>;

args! {
    Error_Destroy { error: Ref<Error> }
    Error_Message { error: Ref<Error>, #[Out] message + message_size: Text }
    Error_GetCode { error: Ref<Error>, #[Out] code: Code }
    Error_ForEachPayload { error: Ref<Error>, visitor: PayloadVisitor, user_arg: *mut c_void }

    Plugin_Initialize {}
    Plugin_Attributes once 24 { #[Out] attributes + num_attributes: List<NamedValue> }

    Event_Destroy { event: Ref<Event> }
    Event_IsReady { event: Ref<Event>, #[Out] is_ready: bool }
    Event_Error { event: Ref<Event> }
    Event_Await { event: Ref<Event> }
    Event_OnReady {
        event: Ref<Event>,
        callback: Option<unsafe extern "C" fn(Ref<Error>, Ref<c_void>)>,
        user_arg: Ref<c_void>,
    }

    Client_Create since kv_try_get_callback {
        create_options + num_options: List<NamedValue>,
        kv_get_callback: Option<unsafe extern "C" fn(*mut KeyValueGetCallback_Args) -> Ref<Error>>,
        kv_get_user_arg: *mut c_void,
        kv_put_callback: Option<unsafe extern "C" fn(*mut KeyValuePutCallback_Args) -> Ref<Error>>,
        kv_put_user_arg: *mut c_void,
        #[Out] client: Ref<Client>,
        kv_try_get_callback: *const c_void,
        kv_try_get_user_arg: *mut c_void,
    }
    Client_Destroy { client: Ref<Client> }
    Client_PlatformName { client: Ref<Client>, #[Out] platform_name + platform_name_size: Text }
    Client_ProcessIndex { client: Ref<Client>, #[Out] process_index: i32 }
    Client_PlatformVersion {
        client: Ref<Client>,
        #[Out] platform_version + platform_version_size: Text,
    }
    Client_Devices { client: Ref<Client>, #[Out] devices + num_devices: List<Ref<Device>> }
    Client_AddressableDevices {
        client: Ref<Client>,
        #[Out] addressable_devices + num_addressable_devices: List<Ref<Device>>,
    }
    Client_LookupDevice { client: Ref<Client>, id: i32, #[Out] device: Ref<Device> }
    Client_LookupAddressableDevice {
        client: Ref<Client>,
        local_hardware_id: i32,
        #[Out] addressable_device: Ref<Device>,
    }
    Client_AddressableMemories {
        client: Ref<Client>,
        #[Out] addressable_memories + num_addressable_memories: List<Ref<Memory>>,
    }
    Client_UpdateGlobalProcessInfo {
        client: Ref<Client>,
        process_infos + num_process_infos: List<c_void>,
    }
    Client_DmaMap { client: Ref<Client>, data: *mut u8, size: usize }
    Client_DmaUnmap { client: Ref<Client>, data: *mut u8 }

    Client_BufferFromHostBuffer {
        client: Ref<Client>,
        data: *const u8,
        element_type as type: Buffer_Type,
        dims + num_dims: List<i64>,
        byte_strides + num_byte_strides: List<i64>,
        host_buffer_semantics: HostBufferSemantics,
        device: Ref<Device>,
        memory: Ref<Memory>,
        device_layout: Layout,
        #[Out] done_with_host_buffer: Ref<Event>,
        #[Out] buffer: Ref<Buffer>,
    }
    Client_CreateUninitializedBuffer {
        client: Ref<Client>,
        shape_dims + shape_num_dims: List<i64>,
        shape_element_type: Buffer_Type,
        shape_layout: Layout,
        device: Ref<Device>,
        memory: Ref<Memory>,
        #[Out] buffer: Ref<Buffer>,
    }
    Client_CreateViewOfDeviceBuffer since memory {
        client: Ref<Client>,
        device_buffer_ptr: Ref<c_void>,
        dims + num_dims: List<i64>,
        element_type: Buffer_Type,
        layout: Layout,
        device: Ref<Device>,
        on_delete_callback: Option<unsafe extern "C" fn(Ref<c_void>, Ref<c_void>)>,
        on_delete_callback_arg: Ref<c_void>,
        stream: isize,
        #[Out] buffer: Ref<Buffer>,
        memory: Ref<Memory>,
    }

    Client_CreateBuffersForAsyncHostToDevice {
        client: Ref<Client>,
        shape_specs + num_shape_specs: List<ShapeSpec>,
        device_layouts + num_device_layouts: List<Layout>,
        memory: Ref<Memory>,
        #[Out] transfer_manager: Ref<AsyncUploads>,
    }
    AsyncHostToDeviceTransferManager_Destroy { transfer_manager: Ref<AsyncUploads> }
    AsyncHostToDeviceTransferManager_TransferData {
        transfer_manager: Ref<AsyncUploads>,
        buffer_index: i32,
        data: *const u8,
        offset: i64,
        transfer_size: i64,
        is_last_transfer: u8,
        #[Out] done_with_h2d_transfer: Ref<Event>,
    }
    AsyncHostToDeviceTransferManager_TransferLiteral {
        transfer_manager: Ref<AsyncUploads>,
        buffer_index: i32,
        data: *const u8,
        shape_dims + shape_num_dims: List<i64>,
        shape_element_type: Buffer_Type,
        shape_layout: Layout,
        #[Out] done_with_h2d_transfer: Ref<Event>,
    }
    AsyncHostToDeviceTransferManager_RetrieveBuffer {
        transfer_manager: Ref<AsyncUploads>,
        buffer_index: i32,
        #[Out] buffer_out: Ref<Buffer>,
    }
    AsyncHostToDeviceTransferManager_Device {
        transfer_manager: Ref<AsyncUploads>,
        #[Out] device_out: Ref<Device>,
    }
    AsyncHostToDeviceTransferManager_BufferCount {
        transfer_manager: Ref<AsyncUploads>,
        #[Out] buffer_count: usize,
    }
    AsyncHostToDeviceTransferManager_BufferSize {
        transfer_manager: Ref<AsyncUploads>,
        buffer_index: i32,
        #[Out] buffer_size: usize,
    }
    AsyncHostToDeviceTransferManager_SetBufferError {
        transfer_manager: Ref<AsyncUploads>,
        buffer_index: i32,
        error_code: Code,
        error_message + error_message_size: Text,
    }
    AsyncHostToDeviceTransferManager_AddMetadata {
        transfer_manager: Ref<AsyncUploads>,
        transfer_metadata + num_metadata: List<NamedValue>,
    }

    // A device is its own description.
    DeviceDescription_Id { device_description: Ref<Device>, #[Out] id: i32 }
    DeviceDescription_ProcessIndex { device_description: Ref<Device>, #[Out] process_index: i32 }
    DeviceDescription_Attributes {
        device_description: Ref<Device>,
        #[Out] num_attributes: usize,
        #[Out] attributes: Ref<NamedValue>,
    }
    DeviceDescription_Kind {
        device_description: Ref<Device>,
        #[Out] device_kind + device_kind_size: Text,
    }
    DeviceDescription_DebugString {
        device_description: Ref<Device>,
        #[Out] debug_string + debug_string_size: Text,
    }
    DeviceDescription_ToString {
        device_description: Ref<Device>,
        #[Out] to_string + to_string_size: Text,
    }

    Device_GetDescription { device: Ref<Device>, #[Out] device_description: Ref<Device> }
    Device_IsAddressable { device: Ref<Device>, #[Out] is_addressable: bool }
    Device_LocalHardwareId { device: Ref<Device>, #[Out] local_hardware_id: i32 }
    Device_AddressableMemories once 32 {
        device: Ref<Device>,
        #[Out] memories + num_memories: List<Ref<Memory>>,
    }
    Device_DefaultMemory { device: Ref<Device>, #[Out] memory: Ref<Memory> }
    Device_GetAttributes {
        device: Ref<Device>,
        #[Out] attributes + num_attributes: List<NamedValue>,
        #[Out] device_attributes: Ref<c_void>,
        #[Out] attributes_deleter: Deleter<c_void>,
    }
    Device_CreateAsyncTrackingEvent {
        device: Ref<Device>,
        description + description_size: Text,
        #[Out] event: Ref<c_void>,
    }
    Device_MemoryStats since peak_bytes_in_use {
        device: Ref<Device>,
        #[Out] bytes_in_use: i64,
        #[Out] peak_bytes_in_use: i64,
        #[Out] peak_bytes_in_use_is_set: bool,
        #[Out] num_allocs: i64,
        #[Out] num_allocs_is_set: bool,
        #[Out] largest_alloc_size: i64,
        #[Out] largest_alloc_size_is_set: bool,
        #[Out] bytes_limit: i64,
        #[Out] bytes_limit_is_set: bool,
        #[Out] bytes_reserved: i64,
        #[Out] bytes_reserved_is_set: bool,
        #[Out] peak_bytes_reserved: i64,
        #[Out] peak_bytes_reserved_is_set: bool,
        #[Out] bytes_reservable_limit: i64,
        #[Out] bytes_reservable_limit_is_set: bool,
        #[Out] largest_free_block_bytes: i64,
        #[Out] largest_free_block_bytes_is_set: bool,
        #[Out] pool_bytes: i64,
        #[Out] pool_bytes_is_set: bool,
        #[Out] peak_pool_bytes: i64,
        #[Out] peak_pool_bytes_is_set: bool,
        #[Out] peak_allocated_bytes: i64,
        #[Out] peak_allocated_bytes_is_set: bool,
    }

    Memory_Id { memory: Ref<Memory>, #[Out] id: i32 }
    Memory_Kind { memory: Ref<Memory>, #[Out] kind + kind_size: Text }
    Memory_Kind_Id { memory: Ref<Memory>, #[Out] kind_id: i32 }
    Memory_DebugString { memory: Ref<Memory>, #[Out] debug_string + debug_string_size: Text }
    Memory_ToString { memory: Ref<Memory>, #[Out] to_string + to_string_size: Text }
    Memory_AddressableByDevices {
        memory: Ref<Memory>,
        #[Out] devices + num_devices: List<Ref<Device>>,
    }

    Buffer_Destroy { buffer: Ref<Buffer> }
    Buffer_ElementType { buffer: Ref<Buffer>, #[Out] element_type as type: Buffer_Type }
    Buffer_Dimensions { buffer: Ref<Buffer>, #[Out] dims + num_dims: List<i64> }
    Buffer_UnpaddedDimensions { buffer: Ref<Buffer>, #[Out] unpadded_dims + num_dims: List<i64> }
    Buffer_DynamicDimensionIndices {
        buffer: Ref<Buffer>,
        #[Out] dynamic_dim_indices + num_dynamic_dims: List<usize>,
    }
    Buffer_GetMemoryLayout { buffer: Ref<Buffer>, #[Out] layout: Buffer_MemoryLayout }
    Buffer_OnDeviceSizeInBytes { buffer: Ref<Buffer>, #[Out] on_device_size_in_bytes: usize }
    Buffer_Device { buffer: Ref<Buffer>, #[Out] device: Ref<Device> }
    Buffer_Memory { buffer: Ref<Buffer>, #[Out] memory: Ref<Memory> }
    Buffer_Delete { buffer: Ref<Buffer> }
    Buffer_IsDeleted { buffer: Ref<Buffer>, #[Out] is_deleted: bool }
    Buffer_IsOnCpu { buffer: Ref<Buffer>, #[Out] is_on_cpu: bool }
    Buffer_ReadyEvent { buffer: Ref<Buffer>, #[Out] event: Ref<Event> }
    Buffer_UnsafePointer { buffer: Ref<Buffer>, #[Out] buffer_pointer: usize }
    Buffer_IncreaseExternalReferenceCount { buffer: Ref<Buffer> }
    Buffer_DecreaseExternalReferenceCount { buffer: Ref<Buffer> }
    Buffer_OpaqueDeviceMemoryDataPointer { buffer: Ref<Buffer>, #[Out] device_memory_ptr: *mut u8 }
    Buffer_ToHostBuffer {
        src: Ref<Buffer>,
        host_layout: Layout,
        dst: *mut u8,
        #[InOut] dst_size: usize,
        #[Out] event: Ref<Event>,
    }
    Buffer_CopyRawToHost {
        buffer: Ref<Buffer>,
        dst: *mut u8,
        offset: i64,
        transfer_size: i64,
        #[Out] event: Ref<Event>,
    }
    Buffer_CopyToDevice {
        buffer: Ref<Buffer>,
        dst_device: Ref<Device>,
        #[Out] dst_buffer: Ref<Buffer>,
    }
    Buffer_CopyToMemory {
        buffer: Ref<Buffer>,
        dst_memory: Ref<Memory>,
        #[Out] dst_buffer: Ref<Buffer>,
    }

    Layouts_MemoryLayout_Destroy { layout: Ref<LayoutText> }
    Layouts_MemoryLayout_Serialize {
        layout: Ref<LayoutText>,
        #[Out] serialized_bytes + serialized_bytes_size: Text,
        #[Out] serialized_layout: Ref<LayoutText>,
        #[Out] serialized_layout_deleter: Deleter<LayoutText>,
    }
    Layouts_PJRT_Client_GetDefaultLayout {
        client: Ref<Client>,
        element_type as type: Buffer_Type,
        dims + num_dims: List<i64>,
        #[Out] layout: Ref<LayoutText>,
    }
    Layouts_PJRT_Buffer_MemoryLayout { buffer: Ref<Buffer>, #[Out] layout: Ref<LayoutText> }
}

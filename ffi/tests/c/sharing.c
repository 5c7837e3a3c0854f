// Foreign memory, exports and DLPack, against the real dlpack.h.

#include "support.h"

#include <dlpack/dlpack.h>
#include <stdio.h>
#include <sys/mman.h>

static int32_t six[] = {1, 2, 3, 4, 5, 6};

#define SIX LITERAL("s32[2,3]", LEAF(six))

static void imported_memory_is_read_after_its_stream_and_released_after_its_readers(void) {
    // Two exports stand in for a runtime's own allocations.
    BufferryBuffer *source = upload(SIX), *space = upload(LITERAL("s32[6]", LEAF(((int32_t[6]){0})))), *imported;
    BufferryExport *holds[2];
    BufferryEvent *event;
    uint64_t from, to;
    int32_t got[2];
    atomic_int gate = 0, released = 0;
    OK(bufferry_export(source, NULL, &from, 1, &holds[0]));
    OK(bufferry_export(space, NULL, &to, 1, &holds[1]));
    BufferryBuffer *both[] = {source, space};
    for (size_t i = 0; i < 2; i++) {
        OK(bufferry_buffer_event(both[i], NULL, &event));
        OK(bufferry_event_hold_back(event, stream));
        bufferry_event_free(event);
        bufferry_buffer_free(both[i]);
    }
    pause_stream(&gate);
    enqueue_copy(to, from, sizeof six);

    const BufferryShape *shape = shape_of("(s32[4], token[], s32[2])");
    OK(bufferry_import(manager, shape, (uint64_t[]){to, 0, to + 16}, 3, stream, count_release, &released, &imported));
    OK(bufferry_from_device_async(manager, imported, AT(2), LITERAL("s32[2]", LEAF(got)), NULL, NULL, &event));
    bufferry_buffer_free(imported);
    FAILS(bufferry_event_wait(event, 20 * MILLISECOND), BUFFERRY_TIMED_OUT, "");
    CHECK(released == 0);
    gate = 1;
    OK(bufferry_event_wait(event, BUFFERRY_FOREVER));
    CHECK(got[0] == 5 && got[1] == 6 && becomes_one(&released));

    atomic_int counts[3] = {0};
    NULL_ARGUMENT(bufferry_import(manager, shape, (uint64_t[]){to, 0, 0}, 3, NULL, count_release, &counts[0],
                                  &imported),
                  "addresses[2]");
    INVALID(bufferry_import(manager, shape, &to, 1, NULL, count_release, &counts[1], &imported), "3 leaves, but 1");
    INVALID(bufferry_import(manager, shape_of("u8[9]"), &(uint64_t){UINT64_MAX}, 1, NULL, count_release, &counts[2],
                            &imported),
            "not a range");
    for (size_t i = 0; i < 3; i++) CHECK(becomes_one(&counts[i]));
    bufferry_event_free(event);
    bufferry_export_free(holds[0]);
    bufferry_export_free(holds[1]);
}

static void an_export_holds_writers_back(void) {
    BufferryBuffer *buffer = upload(SIX);
    BufferryExport *hold;
    BufferryLaunch *launch;
    BufferryEvent *written;
    uint64_t address;
    atomic_int gate = 0;
    INVALID(bufferry_export(buffer, NULL, &address, 2, &hold), "`count` is 2");
    OK(bufferry_export(buffer, NULL, &address, 1, &hold));
    OK(bufferry_launch_begin(manager, stream, &launch));
    FAILS(bufferry_launch_donate(launch, buffer, NULL, NULL), BUFFERRY_INVALID_STATE, "exported");
    bufferry_launch_free(launch);

    OK(bufferry_to_device_into(manager, LITERAL("s32[2,3]{0,1}", LEAF(six)), NULL, NULL, buffer, NULL, &written));
    pause_stream(&gate);
    NULL_ARGUMENT(bufferry_export_note_use(hold, NULL), "stream");
    OK(bufferry_export_note_use(hold, stream));
    bufferry_export_free(hold);
    FAILS(bufferry_event_wait(written, 20 * MILLISECOND), BUFFERRY_TIMED_OUT, "");
    gate = 1;
    HOLDS(buffer, NULL, "s32[2,3]", int32_t, 1, 3, 5, 2, 4, 6);
    bufferry_event_free(written);
    bufferry_buffer_free(buffer);
}

static void memory_is_pinned_in_place(void) {
    enum { SIZE = 1 << 20 };
    void *bytes = memset(aligned_alloc(4096, SIZE), 9, SIZE);
    for (uint64_t round = 1; round <= 2; round++) {
        BufferryPin *pin, *again;
        BufferryBuffer *buffer;
        atomic_int unpinned = 0, refused = 0, sent = 0;
        OK(bufferry_pin(device, bytes, SIZE, count_release, &unpinned, &pin));
        FAILS(bufferry_pin(device, bytes, 1, count_release, &refused, &again), BUFFERRY_INVALID_STATE,
              "already pinned");
        OK(bufferry_to_device(manager, LITERAL("u8[1048576]", SIZED(BufferryLeaf, .data = bytes, .size = SIZE)),
                              count_release, &sent, &buffer));
        CHECK(becomes_one(&sent) && unpinned == 0);
        bufferry_pin_free(pin);
        CHECK(becomes_one(&unpinned) && becomes_one(&refused));
        CHECK(bytes_by(BUFFERRY_OPERATION_TO_DEVICE, is_host ? BUFFERRY_ROUTE_IN_PLACE : BUFFERRY_ROUTE_DIRECT) ==
              round * SIZE);
        bufferry_buffer_free(buffer);
    }
    INVALID(bufferry_pin(device, NULL, 1, NULL, NULL, &(BufferryPin *){NULL}), "not a range");
    free(bytes);
}

static void a_read_only_mapping_is_pinned_for_uploads(void) {
    enum { SIZE = 1 << 20 };
    FILE *file = tmpfile();
    for (size_t i = 0; i < SIZE; i++) fputc((int)(i % 251), file);
    CHECK(fflush(file) == 0);
    void *bytes = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, fileno(file), 0);
    CHECK(bytes != MAP_FAILED);

    BufferryPin *pin;
    BufferryBuffer *buffer;
    atomic_int unpinned = 0, sent = 0;
    OK(bufferry_pin_read_only(device, bytes, SIZE, count_release, &unpinned, &pin));
    OK(bufferry_to_device(manager, LITERAL("u8[1048576]", SIZED(BufferryLeaf, .data = bytes, .size = SIZE)),
                          count_release, &sent, &buffer));
    CHECK(holds(buffer, NULL, "u8[1048576]", bytes, SIZE) && becomes_one(&sent) && unpinned == 0);
    CHECK(bytes_by(BUFFERRY_OPERATION_TO_DEVICE, is_host ? BUFFERRY_ROUTE_IN_PLACE : BUFFERRY_ROUTE_DIRECT) == SIZE);
    bufferry_pin_free(pin);
    CHECK(becomes_one(&unpinned));
    bufferry_buffer_free(buffer);
    munmap(bytes, SIZE);
    fclose(file);
}

static void memory_comes_back_without_a_callback(void) {
    enum { SIZE = 1 << 16 };
    void *bytes = memset(aligned_alloc(4096, SIZE), 9, SIZE);
    uint64_t address = (uint64_t)bytes;
    BufferryPin *pin;
    BufferryBuffer *buffer;
    OK(bufferry_pin(device, bytes, SIZE, NULL, NULL, &pin));
    FAILS(bufferry_reclaim(device, address, SIZE, MILLISECOND), BUFFERRY_TIMED_OUT, "");
    bufferry_pin_free(pin);
    OK(bufferry_reclaim(device, address, SIZE, BUFFERRY_FOREVER));

    OK(bufferry_import(manager, shape_of("u8[2]{0:S(6)}"), &address, 1, NULL, NULL, NULL, &buffer));
    HOLDS(buffer, NULL, "u8[2]", uint8_t, 9, 9);
    FAILS(bufferry_reclaim(device, address, SIZE, 0), BUFFERRY_TIMED_OUT, "");
    bufferry_buffer_free(buffer);
    OK(bufferry_reclaim(device, address, SIZE, BUFFERRY_FOREVER));
    NULL_ARGUMENT(bufferry_reclaim(NULL, address, SIZE, 0), "device");
    free(bytes);
}

static void delete_versioned(DLManagedTensorVersioned *tensor) { count_release(tensor->manager_ctx, false); }

static void delete_legacy(DLManagedTensor *tensor) { count_release(tensor->manager_ctx, false); }

static void tensors_come_in(void) {
    atomic_int deleted[4] = {0};
    BufferryBuffer *buffer;
    BufferryExport *hold;
    uint64_t address;
    DLTensor columns = {.data = six, .byte_offset = 8, .device = {kDLCPU, 0}, .dtype = {kDLInt, 32, 1}, .ndim = 2,
                        .shape = (int64_t[]){2, 2}, .strides = (int64_t[]){1, 2}};
    DLManagedTensorVersioned tensor = {{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, &deleted[0], delete_versioned,
                                       DLPACK_FLAG_BITMASK_READ_ONLY, columns};
    OK(bufferry_dlpack_import(manager, &tensor, BUFFERRY_DLPACK_MUST_SHARE, NULL, &buffer));
    HOLDS(buffer, NULL, "s32[2,2]", int32_t, 3, 5, 4, 6);
    FAILS(bufferry_to_device_into(manager, LITERAL("s32[2,2]", LEAF(((int32_t[4]){0}))), NULL, NULL, buffer, NULL,
                                  NULL),
          BUFFERRY_INVALID_STATE, "read-only");
    OK(bufferry_export(buffer, NULL, &address, 1, &hold));
    bufferry_buffer_free(buffer);
    CHECK(address == (uint64_t)&six[2] && deleted[0] == 0);
    bufferry_export_free(hold);
    CHECK(becomes_one(&deleted[0]));

    DLManagedTensor reversed = {columns, &deleted[1], delete_legacy};
    reversed.dl_tensor.strides = (int64_t[]){0, -2};
    OK(bufferry_dlpack_import_legacy(manager, &reversed, BUFFERRY_DLPACK_ON_DEVICE, NULL, &buffer));
    CHECK(becomes_one(&deleted[1]));
    HOLDS(buffer, NULL, "s32[2,2]", int32_t, 3, 1, 3, 1);
    bufferry_buffer_free(buffer);

    reversed.manager_ctx = &deleted[2];
    FAILS(bufferry_dlpack_import_legacy(manager, &reversed, BUFFERRY_DLPACK_MUST_SHARE, NULL, &buffer),
          BUFFERRY_UNSUPPORTED, "strides [0, -2]");
    tensor.manager_ctx = &deleted[3];
    INVALID(bufferry_dlpack_import(manager, &tensor, 64, NULL, &buffer), "`flags` is 64");
    CHECK(deleted[2] == 1 && deleted[3] == 1);
    NULL_ARGUMENT(bufferry_dlpack_import(manager, NULL, 0, NULL, &buffer), "tensor");
}

static void a_legacy_tensor_is_written_only_on_request(void) {
    int32_t number[] = {1};
    atomic_int deleted[2] = {0};
    BufferryBuffer *buffer;
    const BufferryLiteral *two = LITERAL("s32[]", LEAF(((int32_t[]){2})));
    DLManagedTensor tensor = {{.data = number, .device = {kDLCPU, 0}, .dtype = {kDLInt, 32, 1}}, &deleted[0],
                              delete_legacy};
    OK(bufferry_dlpack_import_legacy(manager, &tensor, 0, NULL, &buffer));
    FAILS(bufferry_to_device_into(manager, two, NULL, NULL, buffer, NULL, NULL), BUFFERRY_INVALID_STATE, "read-only");
    bufferry_buffer_free(buffer);
    CHECK(becomes_one(&deleted[0]));

    tensor.manager_ctx = &deleted[1];
    OK(bufferry_dlpack_import_legacy(manager, &tensor, BUFFERRY_DLPACK_WRITABLE, NULL, &buffer));
    OK(bufferry_to_device_into(manager, two, NULL, NULL, buffer, NULL, NULL));
    bufferry_buffer_free(buffer);
    CHECK(becomes_one(&deleted[1]) && *number == 2);
}

static void tensors_go_out(void) {
    BufferryBuffer *buffer = upload(LITERAL("(u8[0], s32[2,3]{0,1})", SIZED(BufferryLeaf, 0), LEAF(six)));
    DLManagedTensorVersioned *shared;
    DLManagedTensor *copied;
    int32_t got[6];
    FAILS(bufferry_dlpack_export(manager, buffer, NULL, 0, NULL, &shared), BUFFERRY_UNSUPPORTED, "tuple");
    NULL_ARGUMENT(bufferry_dlpack_export_legacy(manager, buffer, AT(1), 0, NULL, NULL), "tensor");
    OK(bufferry_dlpack_export(manager, buffer, AT(1), 0, stream, &shared));
    OK(bufferry_dlpack_export_legacy(manager, buffer, AT(1), BUFFERRY_DLPACK_MUST_COPY | BUFFERRY_DLPACK_ON_CPU, NULL,
                                     &copied));
    bufferry_buffer_free(buffer);

    DLTensor view = shared->dl_tensor;
    CHECK(shared->version.major == 1 && shared->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
    CHECK(view.device.device_type == (is_host ? kDLCPU : kDLCUDA) && view.device.device_id == 0);
    CHECK(view.dtype.code == kDLInt && view.dtype.bits == 32 && view.dtype.lanes == 1 && view.byte_offset == 0);
    CHECK(view.ndim == 2 && view.shape[0] == 2 && view.shape[1] == 3 && view.strides[0] == 1 && view.strides[1] == 2);
    peek(got, (uint64_t)view.data, sizeof got);
    CHECK(!memcmp(got, six, sizeof six));
    CHECK(copied->dl_tensor.device.device_type == kDLCPU && copied->dl_tensor.data != view.data);
    CHECK(!memcmp(copied->dl_tensor.data, six, sizeof six));
    shared->deleter(shared);
    copied->deleter(copied);
}

static void every_type_has_dlpacks_code(void) {
    const struct {
        const char *shape;
        DLDataTypeCode code;
        int bits;
    } types[] = {
        {"pred[0]", kDLBool, 8},
        {"s4[0]", kDLInt, 4},
        {"u64[0]", kDLUInt, 64},
        {"f16[0]", kDLFloat, 16},
        {"bf16[0]", kDLBfloat, 16},
        {"c128[0]", kDLComplex, 128},
        {"f8e3m4[0]", kDLFloat8_e3m4, 8},
        {"f8e4m3[0]", kDLFloat8_e4m3, 8},
        {"f8e4m3b11fnuz[0]", kDLFloat8_e4m3b11fnuz, 8},
        {"f8e4m3fn[0]", kDLFloat8_e4m3fn, 8},
        {"f8e4m3fnuz[0]", kDLFloat8_e4m3fnuz, 8},
        {"f8e5m2[0]", kDLFloat8_e5m2, 8},
        {"f8e5m2fnuz[0]", kDLFloat8_e5m2fnuz, 8},
        {"f8e8m0fnu[0]", kDLFloat8_e8m0fnu, 8},
        {"f6e2m3fn[0]", kDLFloat6_e2m3fn, 6},
        {"f6e3m2fn[0]", kDLFloat6_e3m2fn, 6},
        {"f4e2m1fn[0]", kDLFloat4_e2m1fn, 4},
    };
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        BufferryBuffer *buffer;
        DLManagedTensorVersioned *tensor;
        OK(bufferry_buffer_allocate(manager, shape_of(types[i].shape), &buffer));
        OK(bufferry_dlpack_export(manager, buffer, NULL, 0, NULL, &tensor));
        CHECK(tensor->dl_tensor.dtype.code == types[i].code && tensor->dl_tensor.dtype.bits == types[i].bits);
        CHECK(!(tensor->flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) == (types[i].bits >= 8));
        CHECK(tensor->dl_tensor.data == NULL);
        tensor->deleter(tensor);
        bufferry_buffer_free(buffer);
    }
}

const Test sharing[] = {imported_memory_is_read_after_its_stream_and_released_after_its_readers,
                        an_export_holds_writers_back, memory_is_pinned_in_place, memory_comes_back_without_a_callback,
                        a_read_only_mapping_is_pinned_for_uploads, tensors_come_in,
                        a_legacy_tensor_is_written_only_on_request, tensors_go_out, every_type_has_dlpacks_code, NULL};

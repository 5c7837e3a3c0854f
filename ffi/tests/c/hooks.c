// A runtime's own allocator, layouts and copies.

#include "support.h"

static int32_t six[] = {1, 2, 3, 4, 5, 6};

#define SIX LITERAL("s32[2,3]", LEAF(six))

// It starts with the counter of `count_release`.
typedef struct {
    atomic_int released, calls, freed;
    // What the callback fails with, unless it is `BUFFERRY_OK`.
    BufferryCode refusal;
    uint64_t address;
    const char *shape;
} Hook;

static BufferryError *allocate(void *data, size_t size, size_t alignment, uint64_t *address) {
    Hook *hook = data;
    if (hook->refusal) return bufferry_error_new(hook->refusal, "the arena says no");
    if (is_host) {
        void *memory;
        CHECK(posix_memalign(&memory, alignment, size) == 0);
        *address = (uint64_t)memset(memory, 0, size);
    } else {
        in_context("cuMemAlloc_v2", (uint64_t)address, size, 0, 0);
    }
    hook->address = *address;
    hook->calls++;
    return NULL;
}

static void deallocate(void *data, uint64_t address, size_t size) {
    Hook *hook = data;
    CHECK(hook->released == 0 && address == hook->address && size >= sizeof six);
    if (is_host) free((void *)address);
    else in_context("cuMemFree_v2", address, 0, 0, 0);
    hook->freed++;
}

static void buffers_lie_in_the_runtimes_memory(void) {
    Hook hook = {0};
    BufferryAllocator *allocator;
    BufferryDevice *own;
    BufferryManager *user;
    BufferryBuffer *buffer, *refused;
    BufferryExport *hold;
    uint64_t address;
    int32_t got[6];
    OK(bufferry_allocator_new(allocate, deallocate, count_release, &hook, &allocator));
    OK(bufferry_device_open(NULL, 0, &SIZED(BufferryDeviceOptions, .allocator = allocator), &own));
    bufferry_allocator_free(allocator);
    OK(bufferry_manager_new(own, NULL, &user));
    OK(bufferry_to_device(user, SIX, NULL, NULL, &buffer));
    OK(bufferry_from_device_into(user, buffer, NULL, LITERAL("s32[2,3]", LEAF(got))));
    OK(bufferry_export(buffer, NULL, &address, 1, &hold));
    CHECK(hook.calls == 1 && address == hook.address && !memcmp(got, six, sizeof six));

    hook.refusal = BUFFERRY_OUT_OF_MEMORY;
    FAILS(bufferry_buffer_allocate(user, shape_of("u8[9999]"), &refused), BUFFERRY_OUT_OF_MEMORY, "arena says no");
    hook.refusal = BUFFERRY_CLOSED;
    FAILS(bufferry_buffer_allocate(user, shape_of("u8[9999]"), &refused), BUFFERRY_DEVICE_FAILED, "arena says no");

    bufferry_manager_free(user);
    bufferry_device_free(own);
    bufferry_buffer_free(buffer);
    CHECK(hook.freed == 0 && hook.released == 0);
    bufferry_export_free(hold);
    CHECK(becomes_one(&hook.released) && hook.freed == 1);
}

static void a_hook_that_is_refused_or_never_used_is_released(void) {
    atomic_int released[6] = {0};
    BufferryAllocator *allocator;
    BufferryLayoutRule *rule;
    BufferryDevice *none;
    NULL_ARGUMENT(bufferry_allocator_new(NULL, deallocate, count_release, &released[0], &allocator), "allocate");
    NULL_ARGUMENT(bufferry_allocator_new(allocate, NULL, count_release, &released[1], &allocator), "deallocate");
    NULL_ARGUMENT(bufferry_allocator_new(allocate, deallocate, count_release, &released[2], NULL), "allocator");
    NULL_ARGUMENT(bufferry_layout_rule_new(NULL, count_release, &released[3], &rule), "choose");
    NULL_ARGUMENT(bufferry_register_copy(manager, "host", "host", NULL, count_release, &released[4]), "function");
    OK(bufferry_allocator_new(allocate, deallocate, count_release, &released[5], &allocator));
    INVALID(bufferry_device_open("tpu", 0, &SIZED(BufferryDeviceOptions, .allocator = allocator), &none), "tpu");
    CHECK(released[5] == 0);
    bufferry_allocator_free(allocator);
    for (size_t i = 0; i < 6; i++) CHECK(released[i] == 1);
}

// Gives a tuple's second element the hook's shape.
static BufferryError *choose(void *data, const size_t *index, size_t depth, const BufferryShape *usual,
                             BufferryShape **chosen) {
    Hook *hook = data;
    if (depth != 1 || index[0] != 1) return NULL;
    OK(bufferry_shape_check_compatible(usual, shape_of("s32[2,3]")));
    OK(bufferry_shape_parse(hook->shape, chosen));
    return hook->refusal ? bufferry_error_new(hook->refusal, "no tiles today") : NULL;
}

static void uploads_get_the_runtimes_layouts(void) {
    Hook hook = {.shape = "s32[2,3]{0,1:T(2,2)}"};
    const BufferryLiteral *pair = LITERAL("(s32[2,3], s32[2,3])", LEAF(six), LEAF(six));
    const char *wanted = "(s32[2,3]{1,0}, s32[2,3]{0,1:T(2,2)})";
    BufferryLayoutRule *rule;
    BufferryManager *user;
    BufferryBuffer *buffer, *refused;
    BufferryShape *shape;
    OK(bufferry_layout_rule_new(choose, count_release, &hook, &rule));
    OK(bufferry_manager_new(device, &SIZED(BufferryManagerOptions, .device_layout = rule), &user));
    bufferry_layout_rule_free(rule);
    OK(bufferry_manager_device_shape(user, pair->shape, &shape));
    CHECK(is_shape(shape, wanted));
    OK(bufferry_to_device(user, pair, NULL, NULL, &buffer));
    OK(bufferry_buffer_shape(buffer, NULL, &shape));
    CHECK(is_shape(shape, wanted));
    HOLDS(buffer, AT(1), "s32[2,3]", int32_t, 1, 2, 3, 4, 5, 6);

    hook.refusal = BUFFERRY_UNSUPPORTED;
    INVALID(bufferry_to_device(user, pair, NULL, NULL, &refused), "at {1}: no tiles today");
    hook.refusal = BUFFERRY_OK;
    hook.shape = "s32[6]";
    INVALID(bufferry_to_device(user, pair, NULL, NULL, &refused), "more than its layout");
    hook.shape = "(s32[2,3])";
    INVALID(bufferry_to_device(user, pair, NULL, NULL, &refused), "more than its layout");
    CHECK(hook.released == 0);
    bufferry_buffer_free(buffer);
    bufferry_manager_free(user);
    CHECK(becomes_one(&hook.released));
}

static BufferryError *copy_on_the_stream(void *data, const BufferryDevice *from, const BufferryDevice *to,
                                         const BufferryCopyRange *ranges, size_t count, const BufferryStream **used) {
    Hook *hook = data;
    BufferryMemoryStats pool = SIZED(BufferryMemoryStats, 0);
    OK(bufferry_device_memory_stats(from, BUFFERRY_MEMORY_DEVICE, &pool));
    CHECK(pool.limit != 1 << 20);
    OK(bufferry_device_memory_stats(to, BUFFERRY_MEMORY_DEVICE, &pool));
    CHECK(pool.limit == 1 << 20);
    if (hook->refusal) return bufferry_error_new(hook->refusal, "the link is down");
    for (size_t i = 0; i < count; i++) enqueue_copy(ranges[i].to, ranges[i].from, ranges[i].size);
    *used = stream;
    hook->calls++;
    return NULL;
}

static void copies_between_devices_use_the_runtimes_function(void) {
    Hook hook = {0};
    atomic_int gate = 0, refused = 0;
    const char *platform = is_host ? "host" : "CUDA";
    BufferryDevice *second;
    BufferryManager *there;
    BufferryBuffer *source = upload(SIX), *copy;
    BufferryEvent *done;
    int32_t got[6];
    OK(bufferry_device_open(NULL, 0, &SIZED(BufferryDeviceOptions, .memory_limit = 1 << 20), &second));
    OK(bufferry_manager_new(second, NULL, &there));
    INVALID(bufferry_register_copy(there, platform, "tpu", copy_on_the_stream, count_release, &refused), "`to`");
    CHECK(refused == 1);
    OK(bufferry_register_copy(there, platform, platform, copy_on_the_stream, count_release, &hook));

    OK(bufferry_buffer_allocate(there, shape_of("s32[2,3]"), &copy));
    pause_stream(&gate);
    OK(bufferry_copy_into(manager, source, NULL, there, copy, NULL, &done));
    CHECK(becomes_one(&hook.calls));
    IS_HELD(done);
    bufferry_event_free(done);
    gate = 1;
    OK(bufferry_from_device_into(there, copy, NULL, LITERAL("s32[2,3]", LEAF(got))));
    CHECK(!memcmp(got, six, sizeof six));
    CHECK(bytes_by(BUFFERRY_OPERATION_DEVICE_TO_DEVICE, BUFFERRY_ROUTE_REGISTERED) == sizeof six);

    hook.refusal = BUFFERRY_IO_FAILED;
    OK(bufferry_copy_into(manager, source, NULL, there, copy, NULL, &done));
    FAILS(bufferry_event_wait(done, BUFFERRY_FOREVER), BUFFERRY_DEVICE_FAILED, "the link is down");
    bufferry_event_free(done);

    // A relayed copy goes round the function.
    const BufferryCopyOptions *relayed = &SIZED(BufferryCopyOptions, .relayed = 1);
    OK(bufferry_copy_into_with_options(manager, source, NULL, there, copy, NULL, relayed, &done));
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    CHECK(bytes_by(BUFFERRY_OPERATION_DEVICE_TO_DEVICE, BUFFERRY_ROUTE_RELAYED) == sizeof six);
    CHECK(hook.released == 0);
    bufferry_event_free(done);
    bufferry_buffer_free(source);
    bufferry_buffer_free(copy);
    bufferry_manager_free(there);
    bufferry_device_free(second);
    CHECK(becomes_one(&hook.released));
}

const Test hooks[] = {buffers_lie_in_the_runtimes_memory, a_hook_that_is_refused_or_never_used_is_released,
                      uploads_get_the_runtimes_layouts, copies_between_devices_use_the_runtimes_function, NULL};

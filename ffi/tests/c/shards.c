// Arrays that are spread over two devices.

#include "support.h"

#define MATRIX(values) LITERAL("s32[2,3]", LEAF(values))

static int32_t matrix[] = {1, 2, 3, 4, 5, 6};

// The test's device, and a host device.
static BufferryGroup *two_devices(void) {
    BufferryDevice *devices[2] = {device};
    BufferryGroup *group;
    OK(bufferry_device_open("host", 1, NULL, &devices[1]));
    OK(bufferry_group_new(devices, 2, NULL, &group));
    bufferry_device_free(devices[1]);
    return group;
}

static void an_array_is_spread_and_gathered(void) {
    BufferryGroup *group = two_devices();
    BufferryManager *second;
    OK(bufferry_group_manager(group, 1, &second));
    const char *shapes[] = {"s32[2,3]", "s32[1,3]", "s32[2,1]"};
    int32_t last[][6] = {{1, 2, 3, 4, 5, 6}, {4, 5, 6}, {3, 6}};
    size_t sizes[] = {24, 12, 8};
    for (BufferrySharding sharding = BUFFERRY_REPLICATED; sharding < 2; sharding++) {
        BufferryBufferView parts[2];
        BufferryOwnedLiteral *owned;
        BufferryLiteral view = SIZED(BufferryLiteral, 0);
        int32_t got[6] = {0};
        BufferryLeaf leaf = SIZED(BufferryLeaf, .data = got, .size = sizes[sharding + 1]);
        atomic_int released = 0;
        OK(bufferry_to_devices(group, MATRIX(matrix), sharding, count_release, &released, parts, 2));
        OK(bufferry_from_device_into(second, parts[1].buffer, NULL, LITERAL(shapes[sharding + 1], leaf)));
        CHECK(memcmp(got, last[sharding + 1], sizeof got) == 0);

        OK(bufferry_from_devices_into(group, parts, 2, sharding, LITERAL("s32[2,3]{0,1}", LEAF(got))));
        CHECK(memcmp(got, (int32_t[]){1, 4, 2, 5, 3, 6}, sizeof got) == 0);
        OK(bufferry_from_devices(group, parts, 2, sharding, &owned));
        OK(bufferry_owned_literal_view(owned, &view));
        CHECK(memcmp(view.leaves->data, matrix, sizeof matrix) == 0 && becomes_one(&released));
        bufferry_owned_literal_free(owned);
        for (size_t i = 0; i < 2; i++) bufferry_buffer_free(parts[i].buffer);
    }
    bufferry_group_free(group);
    OK(bufferry_manager_shutdown(second, BUFFERRY_FOREVER));
    bufferry_manager_free(second);
}

static void shards_may_be_regions_that_do_not_overlap(void) {
    BufferryGroup *group, *soon;
    BufferryBuffer *buffer;
    BufferryEvent *done[2];
    BufferryOwnedLiteral *owned;
    BufferryLaunch *launch = begin();
    OK(bufferry_group_new((BufferryDevice *[]){device, device}, 2, NULL, &group));
    OK(bufferry_buffer_allocate_zeroed(manager, shape_of("s32[2,4]"), &buffer));
    BufferryBufferView parts[] = {{buffer, PART(SLICE(1, 1, 2))}, {buffer, PART(SLICE(1, 0, 2))}};
    INVALID(bufferry_to_devices_into(group, MATRIX(matrix), 1, NULL, NULL, parts, 2, done), "`shards[1]` overlap");
    CHECK(!done[0] && !done[1]);
    parts[0].part = PART(SLICE(1, 3, 4));
    OK(bufferry_to_devices_into(group, MATRIX(matrix), 1, NULL, NULL, parts, 2, done));
    for (size_t i = 0; i < 2; i++) {
        OK(bufferry_event_wait(done[i], BUFFERRY_FOREVER));
        bufferry_event_free(done[i]);
    }
    HOLDS(buffer, NULL, "s32[2,4]", int32_t, 2, 3, 0, 1, 5, 6, 0, 4);

    OK(bufferry_launch_update(launch, buffer, parts[1].part, NULL));
    OK(bufferry_group_with_deadline(group, MILLISECOND, &soon));
    FAILS(bufferry_from_devices(soon, parts, 2, 1, &owned), BUFFERRY_TIMED_OUT, "");
    bufferry_launch_free(launch);
    bufferry_buffer_free(buffer);
    bufferry_group_free(group);
    bufferry_group_free(soon);
}

static void bad_shards_are_refused(void) {
    BufferryGroup *group = two_devices(), *none;
    BufferryManager *missing;
    BufferryBufferView parts[3];
    atomic_int released = 0;
    INVALID(bufferry_group_new(NULL, 0, NULL, &none), "at least one device");
    NULL_ARGUMENT(bufferry_group_new((BufferryDevice *[]){device, NULL}, 2, NULL, &none), "devices[1]");
    INVALID(bufferry_group_manager(group, 2, &missing), "`position` is 2");
    INVALID(bufferry_to_devices(group, MATRIX(matrix), 0, count_release, &released, parts, 3), "`count` is 3");
    CHECK(released == 1);
    INVALID(bufferry_to_devices(group, MATRIX(matrix), -2, NULL, NULL, parts, 2), "`sharding` is -2");
    INVALID(bufferry_to_devices(group, MATRIX(matrix), 2, NULL, NULL, parts, 2), "axis 2");
    NULL_ARGUMENT(bufferry_to_devices_into(group, MATRIX(matrix), 0, NULL, NULL, parts, 2, NULL), "shards[0].buffer");
    bufferry_group_free(group);
}

const Test shards[] = {an_array_is_spread_and_gathered, shards_may_be_regions_that_do_not_overlap,
                       bad_shards_are_refused, NULL};

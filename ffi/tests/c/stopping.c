// Cancellation and deadlines.

#include "support.h"

static int32_t old[] = {1, 2}, fresh[] = {3, 4};

#define TWO(array) LITERAL("s32[2]", LEAF(array))

// A launch whose one output is not there until `fill`.
static BufferryLaunch *promise(const char *shape, BufferryBuffer **output) {
    BufferryLaunch *launch;
    OK(bufferry_launch_begin(manager, stream, &launch));
    OK(bufferry_launch_output(launch, shape_of(shape), NULL));
    OK(bufferry_launch_take_output(launch, 0, output));
    return launch;
}

// Ends such a launch, with a copy of an `s32[2]` as its kernel.
static void fill(BufferryLaunch *launch, const BufferryBuffer *source) {
    uint64_t to, from;
    OK(bufferry_launch_read(launch, source, NULL, NULL));
    OK(bufferry_launch_addresses(launch, 0, &to, 1));
    OK(bufferry_launch_addresses(launch, 1, &from, 1));
    enqueue_copy(to, from, sizeof old);
    OK(bufferry_launch_commit(launch));
    bufferry_launch_free(launch);
}

// Cancels a transfer that cannot start, and frees its event.
static void cancel(BufferryEvent *done) {
    CHECK(!is_ready(done));
    OK(bufferry_event_cancel(done));
    FAILS(bufferry_event_wait(done, BUFFERRY_FOREVER), BUFFERRY_CANCELLED, "cancelled");
    OK(bufferry_event_cancel(done));
    bufferry_event_free(done);
}

static void a_cancelled_write_leaves_the_old_value(void) {
    BufferryBuffer *buffer = upload(TWO(old)), *other = upload(TWO(fresh));
    BufferryExport *hold;
    BufferryEvent *done;
    uint64_t address;
    atomic_int released = 0;
    OK(bufferry_export(buffer, NULL, &address, 1, &hold));

    OK(bufferry_to_device_into(manager, TWO(fresh), count_release, &released, buffer, NULL, &done));
    cancel(done);
    CHECK(becomes_one(&released));
    OK(bufferry_to_device_into(manager, TWO(fresh), NULL, NULL, buffer, NULL, &done));
    cancel(done);
    OK(bufferry_copy_into(manager, other, NULL, manager, buffer, NULL, &done));
    cancel(done);

    bufferry_export_free(hold);
    HOLDS(buffer, NULL, "s32[2]", int32_t, 1, 2);
    bufferry_buffer_free(buffer);
    bufferry_buffer_free(other);
}

static void a_cancelled_download_gives_its_memory_back(void) {
    BufferryBuffer *source = upload(TWO(old)), *late;
    BufferryLaunch *launch = promise("s32[2]", &late);
    BufferryPrepared *prepared;
    BufferryEvent *done;
    int32_t got[2] = {0};
    atomic_int released = 0;
    OK(bufferry_from_device_async(manager, late, NULL, TWO(got), count_release, &released, &done));
    cancel(done);
    CHECK(becomes_one(&released));
    OK(bufferry_prepare(manager, NULL, shape_of("s32[2]"), &prepared));
    OK(bufferry_prepared_from_device(prepared, late, (void *[]){got}, &done));
    cancel(done);

    fill(launch, source);
    HOLDS(late, NULL, "s32[2]", int32_t, 1, 2);
    CHECK(got[0] == 0 && got[1] == 0);
    bufferry_prepared_free(prepared);
    bufferry_buffer_free(source);
    bufferry_buffer_free(late);
}

static void only_an_unfinished_transfer_is_cancelled(void) {
    BufferryBuffer *buffer = upload(TWO(old));
    BufferryEvent *done, *ready;
    OK(bufferry_to_device_into(manager, TWO(fresh), NULL, NULL, buffer, NULL, &done));
    OK(bufferry_buffer_event(buffer, NULL, &ready));
    OK(bufferry_event_cancel(ready));
    NULL_ARGUMENT(bufferry_event_cancel(NULL), "event");
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    OK(bufferry_event_cancel(done));
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    HOLDS(buffer, NULL, "s32[2]", int32_t, 3, 4);
    bufferry_event_free(done);
    bufferry_event_free(ready);
    bufferry_buffer_free(buffer);
}

static void count_success(void *counter, BufferryError *error) {
    OK(error);
    ++*(atomic_int *)counter;
}

static void freeing_an_event_cancels_nothing(void) {
    BufferryBuffer *source = upload(TWO(old)), *late;
    BufferryLaunch *launch = promise("s32[2]", &late);
    BufferryEvent *done;
    int32_t watched[2] = {0}, unwatched[2] = {0};
    atomic_int told = 0, released = 0;
    OK(bufferry_from_device_async(manager, late, NULL, TWO(watched), NULL, NULL, &done));
    OK(bufferry_event_on_ready(done, count_success, &told));
    bufferry_event_free(done);
    OK(bufferry_from_device_async(manager, late, NULL, TWO(unwatched), count_release, &released, &done));
    bufferry_event_free(done);
    bufferry_buffer_free(late);

    fill(launch, source);
    CHECK(becomes_one(&told) && !memcmp(watched, old, sizeof old));
    CHECK(becomes_one(&released) && !memcmp(unwatched, old, sizeof old));
    bufferry_buffer_free(source);
}

static void a_manager_with_a_deadline_gives_up(void) {
    BufferryBuffer *source = upload(TWO(old)), *late, *dynamic, *popped;
    BufferryLaunch *launch = promise("s32[2]", &late), *never = promise("s32[<=2]", &dynamic);
    BufferryManager *soon, *same, *later;
    BufferryOwnedLiteral *owned;
    BufferryShape *shape;
    int32_t got[2] = {0};
    OK(bufferry_manager_with_deadline(manager, MILLISECOND, &soon));
    OK(bufferry_manager_with_deadline(soon, BUFFERRY_FOREVER, &same));
    OK(bufferry_manager_with_deadline(soon, 60000 * MILLISECOND, &later));
    TIMES_OUT(bufferry_from_device(soon, late, NULL, &owned));
    TIMES_OUT(bufferry_from_device_into(same, late, NULL, TWO(got)));
    TIMES_OUT(bufferry_buffer_current_shape(same, dynamic, NULL, &shape));
    TIMES_OUT(bufferry_infeed_pop(soon, BUFFERRY_FOREVER, &popped));
    TIMES_OUT(bufferry_outfeed_pop(later, 0, &owned));
    bufferry_manager_free(soon);
    bufferry_manager_free(same);
    bufferry_launch_free(never);

    fill(launch, source);
    HOLDS(late, NULL, "s32[2]", int32_t, 1, 2);
    CHECK(got[0] == 0 && got[1] == 0);
    OK(bufferry_from_device_into(later, late, NULL, TWO(got)));
    CHECK(!memcmp(got, old, sizeof old));
    NULL_ARGUMENT(bufferry_manager_with_deadline(NULL, 0, &soon), "manager");
    bufferry_manager_free(later);
    BufferryBuffer *all[] = {source, late, dynamic};
    for (size_t i = 0; i < 3; i++) bufferry_buffer_free(all[i]);
}

static void a_plan_with_a_deadline_gives_up(void) {
    BufferryBuffer *source = upload(TWO(old)), *late;
    BufferryLaunch *launch = promise("s32[2]", &late);
    BufferryPrepared *prepared, *soon;
    int32_t got[2] = {0};
    OK(bufferry_prepare(manager, NULL, shape_of("s32[2]"), &prepared));
    OK(bufferry_prepared_with_deadline(prepared, MILLISECOND, &soon));
    TIMES_OUT(bufferry_prepared_from_device(soon, late, (void *[]){got}, NULL));
    bufferry_prepared_free(soon);

    fill(launch, source);
    OK(bufferry_prepared_from_device(prepared, late, (void *[]){got}, NULL));
    CHECK(!memcmp(got, old, sizeof old));
    NULL_ARGUMENT(bufferry_prepared_with_deadline(NULL, 0, &soon), "prepared");
    bufferry_prepared_free(prepared);
    bufferry_buffer_free(source);
    bufferry_buffer_free(late);
}

static void a_wait_for_a_stream_gives_up(void) {
    atomic_int gate = 0;
    pause_stream(&gate);
    TIMES_OUT(bufferry_stream_wait_timeout(stream, 0));
    TIMES_OUT(bufferry_stream_wait_timeout(stream, MILLISECOND));
    gate = 1;
    OK(bufferry_stream_wait_timeout(stream, 60000 * MILLISECOND));
    NULL_ARGUMENT(bufferry_stream_wait_timeout(NULL, 0), "stream");
}

const Test stopping[] = {a_cancelled_write_leaves_the_old_value, a_cancelled_download_gives_its_memory_back,
                         only_an_unfinished_transfer_is_cancelled, freeing_an_event_cancels_nothing,
                         a_manager_with_a_deadline_gives_up, a_plan_with_a_deadline_gives_up,
                         a_wait_for_a_stream_gives_up, NULL};

// Bound transfers: replayed by a graph where the driver has them, and otherwise enqueued for each step.

#include "support.h"

// An upload to `x`, a copy to `y` as the kernel, and a download of that.
typedef struct {
    BufferryBuffer *x, *y;
    BufferryBoundUpload *upload;
    BufferryBoundDownload *download;
    uint64_t from, to, graph;
} Program;

enum { BYTES = 6 * sizeof(int32_t) };

static Program bind(void) {
    Program program = {0};
    BufferryPrepared *columns, *same;
    const BufferryShape *shape = shape_of("s32[2,3]{0,1}");
    OK(bufferry_buffer_allocate(manager, shape, &program.x));
    OK(bufferry_buffer_allocate(manager, shape, &program.y));
    OK(bufferry_prepare(manager, shape_of("s32[2,3]"), shape, &columns));
    OK(bufferry_prepare(manager, NULL, shape, &same));
    OK(bufferry_bind_upload(columns, program.x, NULL, &program.upload));
    OK(bufferry_bind_download(same, program.y, NULL, &program.download));
    bufferry_prepared_free(columns);
    bufferry_prepared_free(same);
    return program;
}

static void end_program(Program *program) {
    if (program->graph) in_context("cuGraphExecDestroy", program->graph, 0, 0, 0);
    bufferry_bound_upload_free(program->upload);
    bufferry_bound_download_free(program->download);
    bufferry_buffer_free(program->x);
    bufferry_buffer_free(program->y);
}

static void enqueue_all(const Program *program) {
    OK(bufferry_bound_upload_enqueue(program->upload, raw_of(stream)));
    enqueue_copy(program->to, program->from, BYTES);
    OK(bufferry_bound_download_enqueue(program->download, raw_of(stream)));
}

static void capture(Program *program) {
    enum { THREAD_LOCAL = 1 };
    uint64_t captured;
    in_context("cuStreamBeginCapture_v2", raw_of(stream), THREAD_LOCAL, 0, 0);
    enqueue_all(program);
    in_context("cuStreamEndCapture", raw_of(stream), (uint64_t)&captured, 0, 0);
    in_context("cuGraphInstantiateWithFlags", (uint64_t)&program->graph, captured, 0, 0);
    in_context("cuGraphDestroy", captured, 0, 0, 0);
}

static BufferryError *fill(Program *program, int32_t first) {
    int32_t rows[] = {first, 2, 3, 4, 5, 6};
    return bufferry_bound_upload_fill(program->upload, (const void *[]){rows});
}

static BufferryLaunch *name_operands(Program *program) {
    BufferryLaunch *launch = begin();
    size_t x, y;
    OK(bufferry_launch_replay_upload(launch, program->upload, program->x, NULL, &x));
    OK(bufferry_launch_overwrite(launch, program->y, NULL, NULL));
    OK(bufferry_launch_replay_download(launch, program->download, program->y, NULL, &y));
    OK(bufferry_launch_addresses(launch, x, &program->from, 1));
    OK(bufferry_launch_addresses(launch, y, &program->to, 1));
    return launch;
}

static void step(Program *program) {
    BufferryLaunch *launch = name_operands(program);
    if (program->graph) in_context("cuGraphLaunch", program->graph, raw_of(stream), 0, 0);
    else enqueue_all(program);
    OK(bufferry_launch_commit(launch));
    bufferry_launch_free(launch);
}

static bool gave(const Program *program, int32_t first) {
    int32_t columns[6];
    OK(bufferry_bound_download_read(program->download, (void *[]){columns}));
    return !memcmp(columns, (int32_t[]){first, 4, 2, 5, 3, 6}, BYTES);
}

// A first step gives the addresses that the capture needs.
static Program warmed_up(void) {
    Program program = bind();
    OK(fill(&program, 1));
    step(&program);
    CHECK(gave(&program, 1));
    if (!is_host && driver_has("cuGraphLaunch")) capture(&program);
    CHECK(is_host || program.graph || !driver_has("bufferry_stand_in_control"));
    return program;
}

static void each_replay_moves_the_latest_value(void) {
    Program program = warmed_up();
    for (int32_t value = 10; value < 13; value++) {
        OK(fill(&program, value));
        step(&program);
        CHECK(gave(&program, value));
        HOLDS(program.y, NULL, "s32[2,3]", int32_t, value, 2, 3, 4, 5, 6);
    }
    end_program(&program);
}

static void the_staging_and_the_buffers_wait_for_a_queued_replay(void) {
    Program program = warmed_up();
    BufferryEvent *done;
    int32_t got[6];
    atomic_int gate = 0;
    OK(fill(&program, 7));
    pause_stream(&gate);
    step(&program);
    TIMES_OUT(bufferry_bound_upload_wait(program.upload, MILLISECOND));
    TIMES_OUT(bufferry_bound_download_wait(program.download, MILLISECOND));
    OK(bufferry_bound_upload_set_deadline(program.upload, MILLISECOND));
    TIMES_OUT(fill(&program, 8));
    OK(bufferry_bound_download_set_deadline(program.download, MILLISECOND));
    TIMES_OUT(bufferry_bound_download_read(program.download, (void *[]){got}));
    OK(bufferry_bound_download_set_deadline(program.download, BUFFERRY_FOREVER));
    OK(bufferry_from_device_async(manager, program.y, NULL, LITERAL("s32[2,3]", LEAF(got)), NULL, NULL, &done));
    IS_HELD(done);

    bufferry_bound_upload_free(program.upload);
    program.upload = NULL;
    gate = 1;
    OK(bufferry_bound_download_wait(program.download, BUFFERRY_FOREVER));
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    CHECK(gave(&program, 7) && got[0] == 7);
    bufferry_event_free(done);
    end_program(&program);
}

static void a_failed_launch_fails_its_download_until_the_next_replay(void) {
    Program program = warmed_up();
    BufferryLaunch *launch = name_operands(&program);
    INVALID(fill(&program, 2), "has not ended");
    INVALID(bufferry_bound_download_wait(program.download, 0), "has not ended");
    OK(bufferry_launch_fail(launch, "no graph"));
    bufferry_launch_free(launch);
    FAILS(bufferry_bound_download_wait(program.download, BUFFERRY_FOREVER), BUFFERRY_PRODUCER_FAILED, "no graph");
    OK(bufferry_bound_upload_wait(program.upload, BUFFERRY_FOREVER));
    step(&program);
    CHECK(gave(&program, 1));
    end_program(&program);
}

static void a_region_is_bound_and_other_memory_refused(void) {
    BufferryBuffer *buffer;
    BufferryPrepared *prepared;
    BufferryBoundUpload *upload, *none;
    BufferryLaunch *launch = begin();
    const BufferryPart *column = PART(SLICE(1, 1, 2));
    OK(bufferry_buffer_allocate_zeroed(manager, shape_of("u8[2,2]"), &buffer));
    OK(bufferry_prepare(manager, NULL, shape_of("u8[2,1]"), &prepared));
    INVALID(bufferry_bind_upload(prepared, buffer, NULL, &none), "u8[2,2]");
    OK(bufferry_bind_upload(prepared, buffer, column, &upload));
    INVALID(bufferry_launch_replay_upload(launch, upload, buffer, column, NULL), "no value yet");
    OK(bufferry_bound_upload_fill(upload, (const void *[]){(uint8_t[]){8, 9}}));
    INVALID(bufferry_launch_replay_upload(launch, upload, buffer, PART(SLICE(1, 0, 1)), NULL), "bound");
    OK(bufferry_launch_replay_upload(launch, upload, buffer, column, NULL));
    OK(bufferry_bound_upload_enqueue(upload, raw_of(stream)));
    OK(bufferry_launch_commit(launch));
    HOLDS(buffer, NULL, "u8[2,2]", uint8_t, 0, 8, 0, 9);
    bufferry_launch_free(launch);
    bufferry_bound_upload_free(upload);
    bufferry_prepared_free(prepared);
    bufferry_buffer_free(buffer);
}

static void bad_arguments_are_named(void) {
    Program program = bind();
    BufferryBoundDownload *none;
    BufferryLaunch *launch = begin();
    int32_t got[6];
    NULL_ARGUMENT(bufferry_bind_download(NULL, program.y, NULL, &none), "prepared");
    NULL_ARGUMENT(bufferry_bound_upload_fill(program.upload, (const void *[]){NULL}), "leaves[0]");
    NULL_ARGUMENT(bufferry_bound_download_read(program.download, NULL), "leaves");
    INVALID(bufferry_bound_download_read(program.download, (void *[]){got}), "no value yet");
    NULL_ARGUMENT(bufferry_bound_upload_enqueue(NULL, raw_of(stream)), "upload");
    NULL_ARGUMENT(bufferry_launch_replay_download(launch, NULL, program.y, NULL, NULL), "download");
    if (is_host) FAILS(bufferry_bound_download_enqueue(program.download, 0), BUFFERRY_UNSUPPORTED, "default streams");
    bufferry_launch_free(launch);
    end_program(&program);
}

const Test graphs[] = {each_replay_moves_the_latest_value, the_staging_and_the_buffers_wait_for_a_queued_replay,
                       a_failed_launch_fails_its_download_until_the_next_replay,
                       a_region_is_bound_and_other_memory_refused, bad_arguments_are_named, NULL};

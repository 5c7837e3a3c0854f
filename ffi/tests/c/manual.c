// Runs the functions in docs/c-api.md, which `cargo xtask ffi` copies to manual_examples.h.

#include "support.h"

#include <stdio.h>
#include <unistd.h>

// An example must be static, so the compiler refuses one that nothing here calls.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wmissing-prototypes"
#include "manual_examples.h"
#pragma GCC diagnostic pop

#define SQUARE(array) LITERAL("f32[2,2]", LEAF(array))

static float values[] = {1, 2, 3, 4};

static void scopes_example(void) {
    float got[4] = {0};
    OK(run_step(manager, &(Step){*SQUARE(values), *SQUARE(got)}));
    CHECK(!memcmp(got, values, sizeof got));
}

static void promise_and_deadline_examples(void) {
    BufferryBuffer *buffer;
    BufferryProducer *producer;
    float got[4] = {0};
    FILE *from = fmemopen(values, sizeof values, "r");
    OK(bufferry_promise(manager, shape_of("f32[2,2]"), &buffer, &producer));
    TIMES_OUT(download_within(MILLISECOND, manager, buffer, SQUARE(got)));
    OK(receive(producer, from));
    OK(download_within(60000 * MILLISECOND, manager, buffer, SQUARE(got)));
    CHECK(!memcmp(got, values, sizeof got));
    fclose(from);
    bufferry_buffer_free(buffer);
}

static void regions_example(void) {
    BufferryBuffer *cache;
    BufferryEvent *done;
    OK(bufferry_buffer_allocate_zeroed(manager, shape_of("bf16[3,2]"), &cache));
    OK(swap_in(manager, *SQUARE(values), cache, LIST(2, 0), 2, &done));
    OK(outcome_of(done));
    HOLDS(cache, NULL, "bf16[3,2]", uint16_t, 0x4040, 0x4080, 0, 0, 0x3f80, 0x4000);
    bufferry_buffer_free(cache);
}

static void shards_example(void) {
    BufferryGroup *group;
    float got[4] = {0};
    OK(bufferry_group_new((BufferryDevice *[]){device, device}, 2, NULL, &group));
    OK(spread_rows_and_gather(group, SQUARE(values), SQUARE(got)));
    CHECK(!memcmp(got, values, sizeof got));
    bufferry_group_free(group);
}

static void checkpoints_example(void) {
    char path[] = "/tmp/bufferry-manual-XXXXXX";
    BufferryText name = {"w", 1};
    BufferryBuffer *buffer = upload(SQUARE(values)), *halves;
    BufferrySaveEntry save = SIZED(BufferrySaveEntry, .names = &name, .name_count = 1, .manager = manager, .buffer = buffer);
    BufferryLoadEntry load = SIZED(BufferryLoadEntry, .manager = manager, .selection = BUFFERRY_SELECT_ALL);
    BufferryCheckpoint *before, *after;
    BufferryEvent *durable;
    CHECK(close(mkstemp(path)) == 0);
    OK(bufferry_save(path, &save, 1, NULL, BUFFERRY_FOREVER, NULL, &durable));
    OK(outcome_of(durable));
    OK(bufferry_checkpoint_open(path, &before));

    OK(extract(manager, before, "w", path));
    OK(bufferry_checkpoint_open(path, &after));
    OK(bufferry_load(after, &load, 1, NULL, BUFFERRY_FOREVER, &halves, NULL));
    HOLDS(halves, AT(0), "f16[2,2]", uint16_t, 0x3c00, 0x4000, 0x4200, 0x4400);
    CHECK(remove(path) == 0);
    bufferry_checkpoint_free(before);
    bufferry_checkpoint_free(after);
    bufferry_buffer_free(buffer);
    bufferry_buffer_free(halves);
}

static void layout_rule_example(void) {
    BufferryLayoutRule *rule;
    BufferryManager *tiling;
    BufferryShape *shape;
    OK(bufferry_layout_rule_new(tile, NULL, NULL, &rule));
    OK(bufferry_manager_new(device, &SIZED(BufferryManagerOptions, .device_layout = rule), &tiling));
    OK(bufferry_manager_device_shape(tiling, shape_of("(f32[2,2], f32[4])"), &shape));
    CHECK(is_shape(shape, "(f32[2,2]{1,0:T(8,128)}, f32[4]{0})"));
    bufferry_layout_rule_free(rule);
    bufferry_manager_free(tiling);
}

static uint64_t input_address, output_address;

static uint64_t address_of(BufferryBuffer *buffer) {
    BufferryLaunch *launch = begin();
    uint64_t address;
    OK(bufferry_launch_overwrite(launch, buffer, NULL, NULL));
    OK(bufferry_launch_addresses(launch, 0, &address, 1));
    OK(bufferry_launch_cancel(launch));
    bufferry_launch_free(launch);
    return address;
}

// What a graph would have captured. graphs.c captures a real one.
static BufferryError *enqueue_graph(const Graph *graph) {
    OK(bufferry_bound_upload_enqueue(graph->upload, raw_of(stream)));
    enqueue_copy(output_address, input_address, sizeof values);
    return bufferry_bound_download_enqueue(graph->download, raw_of(stream));
}

static void graphs_example(void) {
    Graph graph = {.run = enqueue_graph};
    BufferryPrepared *prepared;
    float got[4] = {0};
    OK(bufferry_buffer_allocate(manager, shape_of("f32[2,2]"), &graph.input));
    OK(bufferry_buffer_allocate(manager, shape_of("f32[2,2]"), &graph.output));
    OK(bufferry_prepare(manager, NULL, shape_of("f32[2,2]"), &prepared));
    OK(bufferry_bind_upload(prepared, graph.input, NULL, &graph.upload));
    OK(bufferry_bind_download(prepared, graph.output, NULL, &graph.download));
    input_address = address_of(graph.input);
    output_address = address_of(graph.output);

    OK(replay(manager, stream, &graph, values, got));
    CHECK(!memcmp(got, values, sizeof got));
    bufferry_prepared_free(prepared);
    bufferry_bound_upload_free(graph.upload);
    bufferry_bound_download_free(graph.download);
    bufferry_buffer_free(graph.input);
    bufferry_buffer_free(graph.output);
}

const Test manual[] = {scopes_example,      promise_and_deadline_examples, regions_example, shards_example,
                       checkpoints_example, layout_rule_example,           graphs_example,  NULL};

static void between_processes_example(void) {
    BufferryEndpoint *sender = open_endpoint(NULL), *receiver = open_endpoint(NULL);
    BufferryBuffer *weights = upload(SQUARE(values)), *copy;
    char *ticket;
    size_t size;
    FILE *channel = open_memstream(&ticket, &size);
    OK(offer_weights(sender, weights, channel));
    fclose(channel);
    OK(pull_weights(receiver, ticket, size, &copy));
    HOLDS(copy, NULL, "f32[2,2]", float, 1, 2, 3, 4);
    free(ticket);
    bufferry_buffer_free(weights);
    bufferry_buffer_free(copy);
    close_endpoint(receiver);
    close_endpoint(sender);
}

const Test manual_with_nixl[] = {between_processes_example, NULL};

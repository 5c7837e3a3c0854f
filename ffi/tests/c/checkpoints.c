// Loading and saving checkpoints.

#include "support.h"

#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#define TEXT(text) {text, sizeof text - 1}
#define NAMES(...) \
    .names = (BufferryText[]){__VA_ARGS__}, .name_count = sizeof((BufferryText[]){__VA_ARGS__}) / sizeof(BufferryText)
#define LOAD(kind, ...) SIZED(BufferryLoadEntry, .manager = manager, .selection = BUFFERRY_SELECT_##kind, __VA_ARGS__)
#define WEIGHT(...) LOAD(TENSOR, NAMES(TEXT("weight")), __VA_ARGS__)
#define EVERYTHING LOAD(ALL, .buffer = NULL)
#define REGIONS(region) .regions = &region, .region_count = 1
#define SAVE(from, ...) SIZED(BufferrySaveEntry, .manager = manager, .buffer = from, __VA_ARGS__)
#define MODEL(from) SAVE(from, NAMES(TEXT("weight"), TEXT("a\0b")))
#define FORMAT(name, ...) (&SIZED(BufferrySaveOptions, .format = BUFFERRY_FORMAT_##name, __VA_ARGS__))
#define HOLDS_WEIGHT(buffer, part) HOLDS(buffer, part, "f32[3,2]", float, 1, 2, 3, 4, 5, 6)

static float weight[] = {1, 2, 3, 4, 5, 6};
static int32_t steps[] = {7, 8};

// Where a test saves, in a folder of its own. The name is not UTF-8.
static char folder[4000], path[4096];

static void make_folder(void) {
    snprintf(folder, sizeof folder, "%s/bufferry-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    CHECK(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/model\xff", folder);
}

static void remove_all(const char *top) {
    DIR *entries = opendir(top);
    for (struct dirent *entry; entries && (entry = readdir(entries));) {
        char inner[8192];
        snprintf(inner, sizeof inner, "%s/%s", top, entry->d_name);
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..")) remove_all(inner);
    }
    if (entries) closedir(entries);
    CHECK(remove(top) == 0);
}

// Waits for an event, and frees it.
static BufferryError *finish(BufferryEvent *event) {
    BufferryError *error = bufferry_event_wait(event, BUFFERRY_FOREVER);
    bufferry_event_free(event);
    return error;
}

static BufferryError *save(const BufferrySaveEntry *entries, size_t count, const BufferrySaveOptions *options) {
    BufferryEvent *durable;
    BufferryError *error = bufferry_save(path, entries, count, options, BUFFERRY_FOREVER, NULL, &durable);
    return error ? error : finish(durable);
}

static BufferryError *load(const BufferryCheckpoint *checkpoint, const BufferryLoadEntry *entries, size_t count,
                           BufferryBuffer **buffers) {
    BufferryEvent *done;
    BufferryError *error = bufferry_load(checkpoint, entries, count, NULL, BUFFERRY_FOREVER, buffers, &done);
    return error ? error : finish(done);
}

static BufferryBuffer *upload_model(void) { return upload(LITERAL("(f32[3,2], s32[2])", LEAF(weight), LEAF(steps))); }

static BufferryCheckpoint *open_path(void) {
    BufferryCheckpoint *checkpoint;
    OK(bufferry_checkpoint_open(path, &checkpoint));
    return checkpoint;
}

// Saves the model in a new folder, and opens it.
static BufferryCheckpoint *saved(const BufferrySaveOptions *options) {
    BufferryBuffer *model = upload_model();
    bool has_names = !options || options->format != BUFFERRY_FORMAT_STORED_LITERAL;
    make_folder();
    OK(save(has_names ? &MODEL(model) : &SAVE(model, .part = NULL), 1, options));
    bufferry_buffer_free(model);
    return open_path();
}

static void discard(BufferryCheckpoint *checkpoint) {
    bufferry_checkpoint_free(checkpoint);
    remove_all(folder);
}

static BufferryTensorInfo tensor_named(const BufferryCheckpoint *checkpoint, BufferryText name) {
    BufferryTensorInfo tensor = SIZED(BufferryTensorInfo, .shape = NULL);
    size_t position;
    OK(bufferry_checkpoint_position(checkpoint, name.data, name.size, &position));
    OK(bufferry_checkpoint_tensor(checkpoint, position, &tensor));
    CHECK(tensor.name.size == name.size && !memcmp(tensor.name.data, name.data, name.size + 1));
    return tensor;
}

static bool prints_as(const BufferryShape *shape, const char *text) {
    BufferryShape *copy;
    OK(bufferry_shape_subshape(shape, NULL, 0, &copy));
    return is_shape(copy, text);
}

static void each_format_comes_back_in_each_read_mode(void) {
    const BufferrySaveOptions *formats[] = {NULL, FORMAT(SHARDS, .shard_bytes = 24),
                                            FORMAT(STORED_LITERAL, .metadata = NULL)};
    BufferryText names[][2] = {{TEXT("weight"), TEXT("a\0b")}, {TEXT("{0}"), TEXT("{1}")}};
    for (size_t format = 0; format < 3; format++) {
        BufferryCheckpoint *checkpoint = saved(formats[format]);
        BufferryText *both = names[format == 2];
        BufferryTensorInfo first = tensor_named(checkpoint, both[0]), second = tensor_named(checkpoint, both[1]);
        CHECK(prints_as(first.shape, "f32[3,2]{1,0}") && first.file_bytes == sizeof weight);
        CHECK((strcmp(first.path, second.path) != 0) == (format == 1) && !strncmp(first.path, path, strlen(path)));
        for (BufferryReadMode mode = BUFFERRY_READ_AUTO; mode <= BUFFERRY_READ_DIRECT; mode++) {
            BufferryLoadEntry entries[] = {EVERYTHING,
                                           LOAD(TUPLE, .names = (BufferryText[]){both[1], both[0]}, .name_count = 2)};
            BufferryLoadOptions options = SIZED(BufferryLoadOptions, .read_mode = mode);
            BufferryBuffer *buffers[2];
            OK(bufferry_load(checkpoint, entries, 2, &options, BUFFERRY_FOREVER, buffers, NULL));
            for (size_t i = 0; i < 2; i++) {
                HOLDS_WEIGHT(buffers[i], AT(i));
                HOLDS(buffers[i], AT(1 - i), "s32[2]", int32_t, 7, 8);
                bufferry_buffer_free(buffers[i]);
            }
        }
        discard(checkpoint);
    }
}

static void a_checkpoint_describes_itself(void) {
    BufferryMetadata given[] = {{TEXT("step"), TEXT("1\0" "2")}, {TEXT("format"), {"pt, and no more", 2}}}, entry;
    BufferryCheckpoint *checkpoint = saved(FORMAT(SAFETENSORS, .metadata = given, .metadata_count = 2));
    BufferryCheckpointInfo info = SIZED(BufferryCheckpointInfo, 0);
    OK(bufferry_checkpoint_info(checkpoint, &info));
    CHECK(info.tensor_count == 2 && info.metadata_count == 2 && prints_as(info.shape, "(f32[3,2]{1,0}, s32[2]{0})"));
    OK(bufferry_checkpoint_metadata(checkpoint, 0, &entry));
    CHECK(!strcmp(entry.key.data, "format") && !strcmp(entry.value.data, "pt"));
    OK(bufferry_checkpoint_metadata(checkpoint, 1, &entry));
    CHECK(entry.value.size == 3 && !memcmp(entry.value.data, given[0].value.data, 4));

    BufferryTensorInfo tensor = tensor_named(checkpoint, (BufferryText)TEXT("weight"));
    float got[6];
    FILE *file = fopen(tensor.path, "rb");
    CHECK(file && fseek(file, tensor.file_offset, SEEK_SET) == 0 && fread(got, sizeof got, 1, file) == 1);
    CHECK(fclose(file) == 0 && !memcmp(got, weight, sizeof got));

    size_t position;
    FAILS(bufferry_checkpoint_position(checkpoint, "a", 1, &position), BUFFERRY_NOT_FOUND, "tensor \"a\"");
    INVALID(bufferry_checkpoint_position(checkpoint, "\xff", 1, &position), "`name` is not UTF-8");
    INVALID(bufferry_checkpoint_tensor(checkpoint, 2, &tensor), "`position` is 2");
    INVALID(bufferry_checkpoint_metadata(checkpoint, 2, &entry), "`position` is 2");
    NULL_ARGUMENT(bufferry_checkpoint_position(checkpoint, NULL, 1, &position), "name");
    NULL_ARGUMENT(bufferry_checkpoint_position(checkpoint, "weight", 6, NULL), "position");
    NULL_ARGUMENT(bufferry_checkpoint_tensor(checkpoint, 0, NULL), "info");
    NULL_ARGUMENT(bufferry_checkpoint_metadata(checkpoint, 0, NULL), "entry");
    NULL_ARGUMENT(bufferry_checkpoint_info(NULL, &info), "checkpoint");
    discard(checkpoint);
}

static void a_tensor_is_sliced_cast_and_laid_out(void) {
    BufferryCheckpoint *checkpoint = saved(NULL);
    BufferryRegion column[] = {INDICES(0, 2, 0), SLICE(1, 1, 2)};
    BufferryLoadEntry entries[] = {WEIGHT(.regions = column, .region_count = 2),
                                   WEIGHT(REGIONS(SLICE(0, 0, 1)), .cast = BUFFERRY_BF16),
                                   WEIGHT(.layout = shape_of("f32[3,2]{0,1:T(2,2)}"))};
    BufferryBuffer *buffers[3];
    BufferryShape *shape;
    OK(bufferry_load(checkpoint, entries, 3, NULL, BUFFERRY_FOREVER, buffers, NULL));
    discard(checkpoint);
    HOLDS(buffers[0], NULL, "f32[2,1]", float, 6, 2);
    HOLDS(buffers[1], NULL, "bf16[1,2]", uint16_t, 0x3f80, 0x4000);
    HOLDS_WEIGHT(buffers[2], NULL);
    OK(bufferry_buffer_shape(buffers[2], NULL, &shape));
    CHECK(is_shape(shape, "f32[3,2]{0,1:T(2,2)}"));
    for (size_t i = 0; i < 3; i++) bufferry_buffer_free(buffers[i]);
}

static void entries_share_a_buffer_and_the_later_one_wins(void) {
    BufferryCheckpoint *checkpoint = saved(NULL);
    BufferryBuffer *tree, *array, *buffers[3];
    OK(bufferry_buffer_allocate(manager, shape_of("(s32[2], f32[3,2]{0,1})"), &tree));
    BufferryLoadEntry leaves[] = {WEIGHT(.buffer = tree, .part = AT(1)), WEIGHT(.buffer = NULL),
                                  LOAD(TENSOR, NAMES(TEXT("a\0b")), .buffer = tree, .part = AT(0))};
    OK(load(checkpoint, leaves, 3, buffers));
    CHECK(!buffers[0] && !buffers[2]);
    HOLDS(tree, AT(0), "s32[2]", int32_t, 7, 8);
    HOLDS_WEIGHT(tree, AT(1));
    HOLDS_WEIGHT(buffers[1], NULL);

    // The file has the first entry's tensor last.
    OK(bufferry_buffer_allocate_zeroed(manager, shape_of("f32[3,2]"), &array));
    BufferryLoadEntry overlapping[] = {
        LOAD(TENSOR, NAMES(TEXT("a\0b")), .buffer = array, .part = PART(SLICE(0, 0, 1), BITCAST("s32[2]"))),
        WEIGHT(.buffer = array), WEIGHT(.buffer = array),
        WEIGHT(REGIONS(SLICE(0, 0, 2)), .buffer = array, .part = PART(SLICE(0, 1, 3))),
        WEIGHT(REGIONS(SLICE(1, 0, 1)), .buffer = array, .part = PART(SLICE(1, 1, 2)))};
    OK(load(checkpoint, overlapping, 5, NULL));
    HOLDS(array, NULL, "f32[3,2]", float, 1, 1, 1, 3, 3, 5);
    BufferryBuffer *all[] = {tree, array, buffers[1]};
    for (size_t i = 0; i < 3; i++) bufferry_buffer_free(all[i]);
    discard(checkpoint);
}

static void a_tensor_is_split_between_two_devices_and_joined(void) {
    BufferryCheckpoint *checkpoint = saved(NULL);
    BufferryDevice *devices[2] = {device};
    BufferryGroup *group;
    BufferryManager *second;
    BufferryBuffer *columns[2], *whole;
    OK(bufferry_device_open("host", 1, NULL, &devices[1]));
    OK(bufferry_group_new(devices, 2, NULL, &group));
    OK(bufferry_group_manager(group, 1, &second));
    BufferryLoadEntry entries[] = {WEIGHT(REGIONS(SLICE(1, 0, 1))), WEIGHT(REGIONS(SLICE(1, 1, 2)))};
    entries[1].manager = second;
    OK(load(checkpoint, entries, 2, columns));
    bufferry_checkpoint_free(checkpoint);
    HOLDS(columns[0], NULL, "f32[3,1]", float, 1, 3, 5);

    BufferryBufferView parts[] = {{columns[0], NULL}, {columns[1], NULL}};
    BufferrySaveEntry both[] = {SIZED(BufferrySaveEntry, NAMES(TEXT("weight")), .group = group, .shards = parts,
                                      .shard_count = 2, .axis = 1),
                                SAVE(columns[0], .part = PART(SLICE(0, 1, 3)), NAMES(TEXT("rest")))};
    OK(save(both, 2, NULL));
    checkpoint = open_path();
    OK(load(checkpoint, &LOAD(TUPLE, NAMES(TEXT("weight"), TEXT("rest"))), 1, &whole));
    HOLDS_WEIGHT(whole, AT(0));
    HOLDS(whole, AT(1), "f32[2,1]", float, 3, 5);

    both[0].axis = 2;
    INVALID(save(both, 2, NULL), "axis 2");
    both[0].group = NULL;
    NULL_ARGUMENT(save(both, 2, NULL), "entries[0].group");
    parts[1].buffer = NULL;
    NULL_ARGUMENT(save(both, 2, NULL), "entries[0].shards[1].buffer");
    both[0].manager = manager;
    INVALID(save(both, 2, NULL), "`entries[0]` is a split tensor");
    BufferryBuffer *all[] = {columns[0], columns[1], whole};
    for (size_t i = 0; i < 3; i++) bufferry_buffer_free(all[i]);
    OK(bufferry_manager_shutdown(second, BUFFERRY_FOREVER));
    bufferry_manager_free(second);
    bufferry_group_free(group);
    bufferry_device_free(devices[1]);
    discard(checkpoint);
}

typedef struct {
    uint64_t bytes, total_bytes;
} Seen;

static void note_progress(void *data, uint64_t bytes, uint64_t total_bytes) {
    Seen *seen = data;
    CHECK(seen->bytes <= bytes && bytes <= total_bytes);
    // An outcome that did not wait for this call would come now.
    int naps = 0;
    nap(&naps);
    *seen = (Seen){bytes, total_bytes};
}

static void progress_ends_before_the_outcome(void) {
    Seen written = {0}, read = {0}, refused = {0};
    BufferryCheckpoint *checkpoint = saved(FORMAT(SAFETENSORS, .on_progress = note_progress, .user_data = &written));
    CHECK(written.bytes == 32 && written.total_bytes == 32);

    BufferryLoadOptions options = SIZED(BufferryLoadOptions, .on_progress = note_progress, .user_data = &refused);
    BufferryLoadEntry entries[] = {WEIGHT(.buffer = NULL), LOAD(TENSOR, NAMES(TEXT("bias")))};
    BufferryBuffer *buffers[2];
    BufferryEvent *done;
    FAILS(bufferry_load(checkpoint, entries, 2, &options, BUFFERRY_FOREVER, buffers, &done), BUFFERRY_NOT_FOUND,
          "`entries[1]`: ");
    CHECK(!buffers[0] && !buffers[1] && !done);
    options.user_data = &read;
    OK(bufferry_load(checkpoint, entries, 1, &options, BUFFERRY_FOREVER, buffers, &done));
    OK(finish(done));
    CHECK(read.bytes == sizeof weight && read.total_bytes == sizeof weight && refused.total_bytes == 0);
    bufferry_buffer_free(buffers[0]);
    discard(checkpoint);
}

static void a_load_is_cancelled_or_times_out(void) {
    BufferryCheckpoint *checkpoint = saved(NULL);
    BufferryBuffer *buffer;
    BufferryExport *hold;
    BufferryEvent *done;
    uint64_t address;
    OK(bufferry_buffer_allocate_zeroed(manager, shape_of("f32[3,2]"), &buffer));
    OK(bufferry_export(buffer, NULL, &address, 1, &hold));
    for (int has_timeout = 0; has_timeout < 2; has_timeout++) {
        Seen seen = {0};
        BufferryLoadOptions options = SIZED(BufferryLoadOptions, .on_progress = note_progress, .user_data = &seen);
        int64_t timeout = has_timeout ? MILLISECOND : BUFFERRY_FOREVER;
        OK(bufferry_load(checkpoint, &WEIGHT(.buffer = buffer), 1, &options, timeout, NULL, &done));
        if (!has_timeout) OK(bufferry_event_cancel(done));
        FAILS(finish(done), has_timeout ? BUFFERRY_TIMED_OUT : BUFFERRY_CANCELLED, "");
        CHECK(seen.bytes == 0 && seen.total_bytes == sizeof weight);
    }
    bufferry_export_free(hold);
    HOLDS(buffer, NULL, "f32[3,2]", float, 0, 0, 0, 0, 0, 0);
    bufferry_buffer_free(buffer);
    discard(checkpoint);
}

static void a_stopped_save_leaves_the_earlier_checkpoint(void) {
    BufferryCheckpoint *checkpoint = saved(NULL);
    BufferryBuffer *buffer = upload(LITERAL("s32[2]", LEAF(steps)));
    BufferrySaveEntry entry = SAVE(buffer, NAMES(TEXT("steps")));
    BufferryLaunch *launch = begin();
    BufferryEvent *released, *durable;
    OK(bufferry_launch_update(launch, buffer, NULL, NULL));
    OK(bufferry_save(path, &entry, 1, NULL, BUFFERRY_FOREVER, NULL, &durable));
    OK(bufferry_event_cancel(durable));
    FAILS(finish(durable), BUFFERRY_CANCELLED, "cancelled");
    OK(bufferry_save(path, &entry, 1, NULL, MILLISECOND, NULL, &durable));
    FAILS(finish(durable), BUFFERRY_TIMED_OUT, "deadline");

    OK(bufferry_save(path, &entry, 1, NULL, BUFFERRY_FOREVER, &released, &durable));
    bufferry_buffer_free(buffer);
    CHECK(!is_ready(released) && !is_ready(durable));
    bufferry_checkpoint_free(checkpoint);
    checkpoint = open_path();
    CHECK(tensor_named(checkpoint, (BufferryText)TEXT("weight")).file_bytes == sizeof weight);
    bufferry_checkpoint_free(checkpoint);

    OK(bufferry_launch_commit(launch));
    bufferry_launch_free(launch);
    OK(finish(released));
    OK(finish(durable));
    checkpoint = open_path();
    CHECK(tensor_named(checkpoint, (BufferryText)TEXT("steps")).file_bytes == sizeof steps);
    discard(checkpoint);
}

static void a_bad_file_has_its_code(void) {
    BufferryCheckpoint *checkpoint = saved(NULL), *none;
    BufferryBuffer *buffer;
    Seen seen = {0};
    BufferryLoadOptions options = SIZED(BufferryLoadOptions, .on_progress = note_progress, .user_data = &seen);
    BufferryEvent *done;
    OK(bufferry_load(checkpoint, &EVERYTHING, 1, NULL, BUFFERRY_FOREVER, &buffer, &done));
    OK(finish(done));
    BufferryText name = TEXT("a\0b");
    CHECK(truncate(path, tensor_named(checkpoint, name).file_offset + 1) == 0);
    BufferryLoadEntry cut =
        SIZED(BufferryLoadEntry, .manager = manager, .selection = BUFFERRY_SELECT_TENSOR, .names = &name, .name_count = 1);
    BufferryBuffer *failed;
    OK(bufferry_load(checkpoint, &cut, 1, &options, BUFFERRY_FOREVER, &failed, &done));
    FAILS(finish(done), BUFFERRY_BAD_FILE, "tensor \"a\\0b\": the file is cut off");
    CHECK(seen.total_bytes == tensor_named(checkpoint, name).file_bytes);
    bufferry_buffer_free(failed);
    HOLDS_WEIGHT(buffer, AT(0));
    FAILS(bufferry_checkpoint_open(path, &none), BUFFERRY_BAD_FILE, "model");
    CHECK(!none);

    CHECK(remove(path) == 0);
    FAILS(bufferry_checkpoint_open(path, &none), BUFFERRY_NOT_FOUND, "model");
    FAILS(bufferry_checkpoint_open(folder, &none), BUFFERRY_NOT_FOUND, "bufferry-");
    CHECK(symlink(path, path) == 0);
    FAILS(bufferry_checkpoint_open(path, &none), BUFFERRY_IO_FAILED, "model");
    NULL_ARGUMENT(bufferry_checkpoint_open(NULL, &none), "path");
    NULL_ARGUMENT(bufferry_checkpoint_open(path, NULL), "checkpoint");
    bufferry_buffer_free(buffer);
    discard(checkpoint);
}

static void a_bad_load_is_refused(void) {
    BufferryCheckpoint *checkpoint = saved(NULL);
    BufferryBuffer *model = upload_model(), *none;
#define REFUSED(entry, words) INVALID(load(checkpoint, &entry, 1, &none), words)
    REFUSED(SIZED(BufferryLoadEntry, .manager = manager), "`entries[0].selection` is 0");
    REFUSED(SIZED(BufferryLoadEntry, .selection = BUFFERRY_SELECT_ALL), "`entries[0].manager` is null");
    REFUSED((BufferryLoadEntry){0}, "the struct_size of `entries[0]`");
    REFUSED(LOAD(ALL, NAMES(TEXT("weight"))), "`entries[0].name_count` is 1");
    REFUSED(LOAD(TENSOR, .name_count = 0), "`entries[0].name_count` is 0");
    REFUSED(LOAD(TUPLE, .name_count = 1), "`entries[0].names` is null");
    REFUSED(LOAD(TUPLE, NAMES(TEXT("weight"), {NULL, 1})), "`entries[0].names[1]` is null");
    REFUSED(LOAD(ALL, REGIONS(SLICE(0, 0, 1))), "for one tensor");
    REFUSED(WEIGHT(REGIONS(SLICE(0, 0, 4))), "\"weight\"");
    REFUSED(WEIGHT(.cast = 99), "`entries[0].cast` is 99");
    REFUSED(WEIGHT(.layout = shape_of("()")), "`entries[0].layout` is ()");
    REFUSED(WEIGHT(.layout = shape_of("f32[6]")), "\"weight\"");
    REFUSED(WEIGHT(.layout = shape_of("f32[3,2]"), .buffer = model, .part = AT(0)), "for new memory");
    REFUSED(WEIGHT(.part = AT(0)), "`entries[0].buffer` is null");
    REFUSED(WEIGHT(.buffer = model, .part = AT(1)), "\"weight\"");
    REFUSED(WEIGHT(.buffer = model, .part = AT(2)), "`entries[0]`: ");
    INVALID(load(checkpoint, NULL, 0, NULL), "nothing");
    NULL_ARGUMENT(load(checkpoint, NULL, 1, &none), "entries[0]");
    NULL_ARGUMENT(load(checkpoint, &EVERYTHING, 1, NULL), "buffers");
    NULL_ARGUMENT(load(NULL, &EVERYTHING, 1, &none), "checkpoint");
    BufferryLoadOptions options = SIZED(BufferryLoadOptions, .read_mode = 3);
    INVALID(bufferry_load(checkpoint, &EVERYTHING, 1, &options, 0, &none, NULL), "`options.read_mode` is 3");
    OK(bufferry_buffer_freeze(model));
    FAILS(load(checkpoint, &LOAD(ALL, .buffer = model), 1, NULL), BUFFERRY_INVALID_STATE, "");
    bufferry_buffer_free(model);
    discard(checkpoint);
}

static void a_bad_save_is_refused(void) {
    BufferryBuffer *model = upload_model();
    BufferrySaveEntry named = MODEL(model), nameless = SAVE(model, .part = NULL);
    BufferryMetadata metadata = {TEXT("key"), TEXT("\xff")};
    BufferryEvent *released = (BufferryEvent *)model, *durable;
    make_folder();
    INVALID(save(&nameless, 1, NULL), "a name for each");
    INVALID(save((BufferrySaveEntry[]){named, named}, 2, NULL), "\"weight\"");
    INVALID(save(&named, 1, FORMAT(STORED_LITERAL, .metadata = NULL)), "no names");
    INVALID(save(&named, 1, FORMAT(SHARDS, .shard_bytes = 0)), "`options.shard_bytes` is 0");
    INVALID(save(&named, 1, FORMAT(SAFETENSORS, .shard_bytes = 1)), "`options.shard_bytes` is 1");
    INVALID(save(&named, 1, &SIZED(BufferrySaveOptions, .format = 3)), "`options.format` is 3");
    INVALID(save(&named, 1, FORMAT(SAFETENSORS, .metadata = &metadata, .metadata_count = 1)), "value` is not UTF-8");
    metadata.value.size = 0;
    INVALID(save(&nameless, 1, FORMAT(STORED_LITERAL, .metadata = &metadata, .metadata_count = 1)), "metadata");
    INVALID(save(NULL, 0, NULL), "nothing");
    NULL_ARGUMENT(save(&named, 1, FORMAT(SAFETENSORS, .metadata_count = 1)), "options.metadata");
    NULL_ARGUMENT(save(&MODEL(NULL), 1, NULL), "entries[0].buffer");
    NULL_ARGUMENT(save(&SIZED(BufferrySaveEntry, .buffer = model), 1, NULL), "entries[0].manager");
    NULL_ARGUMENT(bufferry_save(NULL, &named, 1, NULL, 0, NULL, &durable), "path");
    NULL_ARGUMENT(bufferry_save(path, &named, 1, NULL, 0, &released, NULL), "durable");
    // None of them has left a file.
    CHECK(!released && !durable && rmdir(folder) == 0);
    FAILS(save(&named, 1, NULL), BUFFERRY_NOT_FOUND, "model");
    bufferry_buffer_free(model);
}

const Test checkpoints[] = {each_format_comes_back_in_each_read_mode, a_checkpoint_describes_itself,
                            a_tensor_is_sliced_cast_and_laid_out, entries_share_a_buffer_and_the_later_one_wins,
                            a_tensor_is_split_between_two_devices_and_joined, progress_ends_before_the_outcome,
                            a_load_is_cancelled_or_times_out, a_stopped_save_leaves_the_earlier_checkpoint,
                            a_bad_file_has_its_code, a_bad_load_is_refused, a_bad_save_is_refused, NULL};

// Runs every test of the C API on the default device. Those that need NIXL run only if BUFFERRY_NIXL is set.

#include "support.h"

#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <time.h>

// How many milliseconds to wait for what must happen soon.
enum { PATIENCE = 60000 };

BufferryDevice *device;
BufferryManager *manager;
BufferryStream *stream;
bool is_host;
char *program;

static BufferryShape *shapes[256];
static size_t shape_count;

void check(bool holds, const char *what, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
        _Exit(1);
    }
}

void check_error(BufferryError *error, BufferryCode code, const char *words, const char *what, const char *file,
                 int line) {
    const char *message = bufferry_error_message(error);
    bool matches = bufferry_error_code(error) == code && strstr(message, words);
    if (!matches) {
        fprintf(stderr, "wanted code %d and \"%s\", but got code %d and \"%s\"\n", code, words,
                bufferry_error_code(error), message);
    }
    check(matches, what, file, line);
    bufferry_error_free(error);
}

const BufferryShape *shape_of(const char *text) {
    CHECK(shape_count < sizeof shapes / sizeof *shapes);
    OK(bufferry_shape_parse(text, &shapes[shape_count]));
    return shapes[shape_count++];
}

bool is_shape(BufferryShape *shape, const char *text) {
    char printed[200];
    OK(bufferry_shape_print(shape, printed, sizeof printed, NULL));
    bufferry_shape_free(shape);
    return strcmp(printed, text) == 0;
}

BufferryBuffer *upload(const BufferryLiteral *literal) {
    BufferryBuffer *buffer;
    OK(bufferry_to_device(manager, literal, NULL, NULL, &buffer));
    return buffer;
}

BufferryLaunch *begin(void) {
    BufferryLaunch *launch;
    OK(bufferry_launch_begin(manager, stream, &launch));
    return launch;
}

bool holds(const BufferryBuffer *buffer, const BufferryPart *part, const char *text, const void *bytes, size_t size) {
    void *got = malloc(size);
    OK(bufferry_from_device_into(manager, buffer, part, LITERAL(text, SIZED(BufferryLeaf, .data = got, .size = size))));
    bool is_same = memcmp(got, bytes, size) == 0;
    free(got);
    return is_same;
}

uint64_t bytes_by(BufferryOperation operation, BufferryRoute route) {
    BufferryTraffic traffic = SIZED(BufferryTraffic, 0);
    OK(bufferry_manager_traffic(manager, operation, route, &traffic));
    return traffic.bytes;
}

bool is_ready(const BufferryEvent *event) {
    bool ready;
    OK(bufferry_event_poll(event, &ready));
    return ready;
}

BufferryError *outcome_of(BufferryEvent *event) {
    BufferryError *error = bufferry_event_wait(event, BUFFERRY_FOREVER);
    bufferry_event_free(event);
    return error;
}

BufferryEndpoint *open_endpoint(const BufferryEndpointOptions *options) {
    BufferryEndpoint *endpoint;
    OK(bufferry_endpoint_open(manager, options, &endpoint));
    return endpoint;
}

void close_endpoint(BufferryEndpoint *endpoint) {
    OK(bufferry_endpoint_shutdown(endpoint, BUFFERRY_FOREVER));
    bufferry_endpoint_free(endpoint);
}

void nap(int *naps) {
    CHECK(++*naps < PATIENCE);
    nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
}

void count_release(void *counter, bool may_be_in_use) {
    CHECK(!may_be_in_use);
    CHECK(atomic_fetch_add((atomic_int *)counter, 1) == 0);
}

bool becomes_one(atomic_int *counter) {
    for (int naps = 0; *counter == 0;) nap(&naps);
    return *counter == 1;
}

static void wait_at(void *gate) { becomes_one(gate); }

void pause_stream(atomic_int *gate) { OK(bufferry_stream_run_on_host(stream, wait_at, gate)); }

static void *driver_symbol(const char *name) {
    static void *driver;
    if (!driver) driver = dlopen("libcuda.so", RTLD_NOW | RTLD_NOLOAD);
    if (!driver) driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    CHECK(driver);
    return dlsym(driver, name);
}

bool driver_has(const char *name) { return driver_symbol(name); }

int cuda(const char *name, uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
    int (*function)(uint64_t, uint64_t, uint64_t, uint64_t);
    CHECK((*(void **)&function = driver_symbol(name)));
    return function(a, b, c, d);
}

void in_context(const char *name, uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
    uint64_t context;
    CHECK(cuda("cuDevicePrimaryCtxRetain", (uint64_t)&context, 0, 0, 0) == 0);
    CHECK(cuda("cuCtxPushCurrent_v2", context, 0, 0, 0) == 0);
    check(cuda(name, a, b, c, d) == 0, name, __FILE__, __LINE__);
    CHECK(cuda("cuCtxPopCurrent_v2", (uint64_t)&context, 0, 0, 0) == 0);
    CHECK(cuda("cuDevicePrimaryCtxRelease_v2", 0, 0, 0, 0) == 0);
}

uint64_t raw_of(const BufferryStream *of) {
    uint64_t raw;
    OK(bufferry_stream_raw(of, &raw));
    return raw;
}

static void copy_on_host(void *data) {
    uint64_t *copy = data;
    memcpy((void *)copy[0], (void *)copy[1], copy[2]);
    free(copy);
}

static void enqueue(const char *cuda_function, uint64_t to, uint64_t from, size_t size) {
    if (is_host) {
        uint64_t copy[] = {to, from, size};
        OK(bufferry_stream_run_on_host(stream, copy_on_host, memcpy(malloc(sizeof copy), copy, sizeof copy)));
        return;
    }
    in_context(cuda_function, to, from, size, raw_of(stream));
}

void enqueue_copy(uint64_t to, uint64_t from, size_t size) { enqueue("cuMemcpyDtoDAsync_v2", to, from, size); }

void peek(void *to, uint64_t from, size_t size) {
    enqueue("cuMemcpyDtoHAsync_v2", (uint64_t)to, from, size);
    OK(bufferry_stream_wait(stream));
}

static int thread_count(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
    closedir(tasks);
    return count;
}

static void run(Test test) {
    BufferryDeviceInfo info = SIZED(BufferryDeviceInfo, 0);
    OK(bufferry_device_open(NULL, 0, NULL, &device));
    OK(bufferry_device_info(device, &info));
    OK(bufferry_manager_new(device, NULL, &manager));
    OK(bufferry_stream_new(device, BUFFERRY_PRIORITY_DEFAULT, &stream));
    is_host = info.host_addressable;

    test();

    OK(bufferry_stream_wait(stream));
    OK(bufferry_manager_shutdown(manager, BUFFERRY_FOREVER));
    bufferry_device_free(device);
    bufferry_manager_free(manager);
    bufferry_stream_free(stream);
    while (shape_count > 0) bufferry_shape_free(shapes[--shape_count]);
}

// It has to be the last test.
static void no_callback_runs_once_they_are_stopped(void) {
    atomic_int released = 0;
    OK(bufferry_stop_callbacks(BUFFERRY_FOREVER));
    NULL_ARGUMENT(bufferry_infeed_push(manager, NULL, count_release, &released, 0), "literal");
    CHECK(released == 0);
}

static int run_all(const Test *suite) {
    int count = 0;
    while (suite[count]) run(suite[count++]);
    return count;
}

int main(int argc, char **argv) {
    const Test *suites[] = {basics, transfers, launches, regions, shards, checkpoints, sharing,
                            stopping, promises, scopes, hooks, ordering, protos, graphs, manual, without_nixl};
    program = argv[0];
    // NIXL must touch no other interface.
    CHECK(setenv("UCX_NET_DEVICES", "lo", 1) == 0);
    if (argc == 2 && !strcmp(argv[1], "sender")) {
        run(be_the_sender);
        return 0;
    }

    int count = 0;
    for (size_t suite = 0; suite < sizeof suites / sizeof *suites; suite++) count += run_all(suites[suite]);
    if (getenv("BUFFERRY_NIXL")) {
        count += run_all(endpoints);
        count += run_all(processes);
        count += run_all(manual_with_nixl);
    } else {
        puts("skipping the tests that need NIXL, since BUFFERRY_NIXL is not set");
    }
    run(no_callback_runs_once_they_are_stopped);
    count++;
    // With every handle freed, the library's threads must leave. A CUDA driver keeps its own.
    for (int naps = 0; is_host && thread_count() > 1;) nap(&naps);
    printf("%d tests of the C API passed on %s\n", count, is_host ? "the host" : "CUDA");
    return 0;
}

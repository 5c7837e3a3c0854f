// What the tests share. A failed check names its line and ends the program.
#ifndef SUPPORT_H
#define SUPPORT_H

#define _POSIX_C_SOURCE 200809L

#include <bufferry.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
// The call fails with this code, and with a message that contains `words`.
#define FAILS(call, code, words) check_error(call, code, words, #call, __FILE__, __LINE__)
#define OK(call) FAILS(call, BUFFERRY_OK, "")
#define INVALID(call, words) FAILS(call, BUFFERRY_INVALID_ARGUMENT, words)
#define NULL_ARGUMENT(call, name) INVALID(call, "`" name "` is null")

#define SIZED(type, ...) ((type){.struct_size = sizeof(type), __VA_ARGS__})
#define LEAF(array) SIZED(BufferryLeaf, .data = (array), .size = sizeof(array))
#define LITERAL(text, ...)                                                                    \
    (&SIZED(BufferryLiteral, .shape = shape_of(text), .leaves = (BufferryLeaf[]){__VA_ARGS__}, \
            .leaf_count = sizeof((BufferryLeaf[]){__VA_ARGS__}) / sizeof(BufferryLeaf)))
#define AT(position) (&SIZED(BufferryPart, .index = (size_t[]){position}, .depth = 1))
#define LIST(...) ((size_t[]){__VA_ARGS__})
#define COUNT(...) (sizeof(LIST(__VA_ARGS__)) / sizeof(size_t))
#define REGION(name, ...) SIZED(BufferryRegion, .kind = BUFFERRY_REGION_##name, __VA_ARGS__)
#define SLICE(on, from, to) REGION(SLICE, .axis = on, .start = from, .end = to)
#define INDICES(on, ...) REGION(INDICES, .axis = on, .indices = LIST(__VA_ARGS__), .count = COUNT(__VA_ARGS__))
#define RESHAPE(...) REGION(RESHAPE, .sizes = LIST(__VA_ARGS__), .count = COUNT(__VA_ARGS__))
#define BITCAST(text) REGION(BITCAST, .shape = shape_of(text))
#define PART(...)                                                     \
    (&SIZED(BufferryPart, .regions = (BufferryRegion[]){__VA_ARGS__}, \
            .region_count = sizeof((BufferryRegion[]){__VA_ARGS__}) / sizeof(BufferryRegion)))
// The part of the buffer holds these bytes, when downloaded as this shape.
#define HOLDS(buffer, part, text, type, ...) \
    CHECK(holds(buffer, part, text, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})))

#define MILLISECOND INT64_C(1000000)
#define TIMES_OUT(call) FAILS(call, BUFFERRY_TIMED_OUT, "deadline")
// The event has no outcome, even after long enough for work that nothing holds back to end.
#define IS_HELD(event) TIMES_OUT(bufferry_event_wait(event, 20 * MILLISECOND))

// Opened anew for each test, on the default platform.
extern BufferryDevice *device;
extern BufferryManager *manager;
extern BufferryStream *stream;
extern bool is_host;
// The path by which this program was started.
extern char *program;

void check(bool holds, const char *what, const char *file, int line);
void check_error(BufferryError *error, BufferryCode code, const char *words, const char *what, const char *file,
                 int line);

// A shape that lasts until the test ends.
const BufferryShape *shape_of(const char *text);
// Whether the shape prints as `text`. It frees the shape.
bool is_shape(BufferryShape *shape, const char *text);

BufferryBuffer *upload(const BufferryLiteral *literal);
BufferryLaunch *begin(void);
bool holds(const BufferryBuffer *buffer, const BufferryPart *part, const char *text, const void *bytes, size_t size);
uint64_t bytes_by(BufferryOperation operation, BufferryRoute route);
bool is_ready(const BufferryEvent *event);
// Waits for the event, and frees it.
BufferryError *outcome_of(BufferryEvent *event);

BufferryEndpoint *open_endpoint(const BufferryEndpointOptions *options);
// Shuts it down, and frees it.
void close_endpoint(BufferryEndpoint *endpoint);
// What the second process of `processes` runs.
void be_the_sender(void);

// Sleeps for a moment, and fails the test once it has done so too often.
void nap(int *naps);
// A release callback for an `atomic_int`.
void count_release(void *counter, bool may_be_in_use);
// Waits until the counter is not zero, and says whether it is 1.
bool becomes_one(atomic_int *counter);
// Pauses `stream` until the counter is not zero.
void pause_stream(atomic_int *gate);

// Puts a kernel on `stream` that copies between device addresses.
void enqueue_copy(uint64_t to, uint64_t from, size_t size);
// The same, to host memory, and waits for it.
void peek(void *to, uint64_t from, size_t size);
// A function of the CUDA driver, which the library has loaded. Each takes words alone.
int cuda(const char *name, uint64_t a, uint64_t b, uint64_t c, uint64_t d);
// The same, in the first GPU's primary context. It must succeed.
void in_context(const char *name, uint64_t a, uint64_t b, uint64_t c, uint64_t d);
bool driver_has(const char *name);
uint64_t raw_of(const BufferryStream *of);

typedef void (*Test)(void);

// Each ends with a null entry.
extern const Test basics[], transfers[], launches[], regions[], shards[], checkpoints[], sharing[], stopping[],
    promises[], scopes[], hooks[], ordering[], protos[], graphs[], manual[], without_nixl[];
// These need NIXL.
extern const Test endpoints[], processes[], manual_with_nixl[];

#endif

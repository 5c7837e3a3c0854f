// usage: unload LIBRARY
// Closes the library while one of its threads is in a callback, to which that thread must be able to return.

#define _POSIX_C_SOURCE 200809L

#include <bufferry.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))
#define CALL(name, ...) (__extension__(__typeof__(name) *) dlsym(library, #name))(__VA_ARGS__)

static atomic_int stage;

static void wait_for(int wanted) {
    while (stage != wanted) nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

static void pause_in_callback(void *unused) {
    (void)unused;
    stage = 1;
    wait_for(2);
    stage = 3;
}

static void close_and_find(void *library, const char *path) {
    CHECK(dlclose(library) == 0);
    library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    CHECK(library && dlclose(library) == 0);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    // Unused, since the loader also keeps a library for as long as a thread has destructors in it.
    void *library = dlopen(arguments[1], RTLD_NOW);
    CHECK(library);
    close_and_find(library, arguments[1]);

    BufferryDevice *device;
    BufferryStream *stream;
    library = dlopen(arguments[1], RTLD_NOW);
    CHECK(!CALL(bufferry_device_open, "host", 0, NULL, &device));
    CHECK(!CALL(bufferry_stream_new, device, BUFFERRY_PRIORITY_DEFAULT, &stream));
    CHECK(!CALL(bufferry_stream_run_on_host, stream, pause_in_callback, NULL));
    wait_for(1);
    CALL(bufferry_stream_free, stream);
    CALL(bufferry_device_free, device);
    close_and_find(library, arguments[1]);
    stage = 2;
    wait_for(3);
    return 0;
}

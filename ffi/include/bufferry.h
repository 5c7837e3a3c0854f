// bufferry moves trees of arrays between host and device, and keeps track of when each may be read, written or freed.
// This file is generated from ffi/src/c by cbindgen. docs/c-api.md is its guide.
//
// Errors     A function that can fail returns null, or an error that the caller frees. A handle that it was to make is
//            then null, and unless it says otherwise nothing has changed. No function unwinds. If the heap has no
//            room for the library's own bookkeeping, the process aborts.
// Pointers   An argument is borrowed for the call and must not be null, unless the function says otherwise. An array
//            of no elements may be null, and so may the argument of any `_free`. Text is terminated UTF-8.
// Handles    Each is freed once, in any order: it keeps what it needs of the others alive. Freeing never waits.
// Structs    Start with zeros, and set `struct_size` to the struct's sizeof. One from any earlier header is
//            accepted, and the fields that it lacks count as zero. One that sets a field that the library does not
//            know is refused. A function that fills a struct sets `struct_size` to how much of it that was.
// Threads    Any thread may call any function, also at the same time as others. A handle that a call has exclusive
//            use of must be in no other call meanwhile. Exclusive use of a part is of its bytes alone: calls on
//            other parts of that buffer may run meanwhile, and never wait for it. A null part is the whole handle.
// Callbacks  They run one at a time on a thread of the device's, outside every lock, and may call this library,
//            unless the function says otherwise. They must return: no longjmp and no exception. A thread that one
//            tries to end, as Python does while it shuts down, stops there for good. One that can fail returns null,
//            or an error that the library frees.
// Addresses  A device's are 64-bit integers. On a host device they are pointers.

#ifndef BUFFERRY_H
#define BUFFERRY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// From dlpack.h, which only a user of these two needs.
struct DLManagedTensor;
struct DLManagedTensorVersioned;

// The header's major version. A library with another is not compatible.
#define BUFFERRY_VERSION_MAJOR 0

// The header's minor version. A later one only adds functions, constants and trailing fields.
#define BUFFERRY_VERSION_MINOR 5

// A timeout that never ends, as does any other below zero.
#define BUFFERRY_FOREVER -1

// The most bytes that a ticket has.
#define BUFFERRY_TICKET_MAX_BYTES 4194304

// An offer that stands until it expires or is withdrawn, however many pull it.
#define BUFFERRY_UNLIMITED_PULLS -1

// A source of device memory, for `BufferryDeviceOptions`.
typedef struct BufferryAllocator BufferryAllocator;

// A download from fixed device memory to pinned staging of its own, which is used as a `BufferryBoundUpload` is. Each
// replay replaces the staging's value, so read it before the next.
typedef struct BufferryBoundDownload BufferryBoundDownload;

// An upload from pinned staging of its own to fixed device memory, which a CUDA graph can capture. Enqueue it once, in
// the capture. For each replay, fill it, name it with `bufferry_launch_replay_upload`, launch the graph and commit.
typedef struct BufferryBoundUpload BufferryBoundUpload;

// A tree of arrays on a device, with a definition event on each leaf.
typedef struct BufferryBuffer BufferryBuffer;

// A serialized message.
typedef struct BufferryBytes BufferryBytes;

// The names, shapes and metadata of a checkpoint, whose files it keeps open. It never changes, even if another is
// saved to its path.
typedef struct BufferryCheckpoint BufferryCheckpoint;

// An open device. Opening the same hardware again gives another, with its own streams, limits and buffers.
typedef struct BufferryDevice BufferryDevice;

// A download whose value has yet to be taken.
typedef struct BufferryDownload BufferryDownload;

// Offers one device's buffers to other processes, and pulls theirs. docs/remote.md says whom it trusts.
typedef struct BufferryEndpoint BufferryEndpoint;

// A code and a message.
typedef struct BufferryError BufferryError;

// Says when a transfer is done or some leaves hold their data, or why they never will.
typedef struct BufferryEvent BufferryEvent;

// A hold on a buffer's memory. While it lasts the memory stays alive, writes to it park, and donation is refused.
typedef struct BufferryExport BufferryExport;

// Keeps a backend event alive.
typedef struct BufferryExportedEvent BufferryExportedEvent;

// Several devices that hold shards of the same arrays. Each has a manager, and those share their threads.
typedef struct BufferryGroup BufferryGroup;

// Work that a runtime is about to put on its own stream: name the operands, enqueue the kernel, and commit.
// Operands are numbered from 0, in the order that they were added.
typedef struct BufferryLaunch BufferryLaunch;

// Chooses the layouts of the buffers that a manager allocates for host values, for `BufferryManagerOptions`.
typedef struct BufferryLayoutRule BufferryLayoutRule;

// Moves trees of arrays between the host and one device, and keeps track of when each leaf may be used.
typedef struct BufferryManager BufferryManager;

// A part of a buffer that the holders of its ticket may pull.
typedef struct BufferryOffer BufferryOffer;

// A value in dense host memory that the library has allocated. Each leaf is aligned to 64 bytes.
typedef struct BufferryOwnedLiteral BufferryOwnedLiteral;

// Keeps a range of the caller's host memory pinned.
typedef struct BufferryPin BufferryPin;

// Uploads and downloads between one host shape and one device shape, planned ahead. Each call takes one pointer
// for each of the shape's leaves, to dense memory at any alignment. That of a leaf with no bytes is ignored.
typedef struct BufferryPrepared BufferryPrepared;

// The right, and the duty, to fill a promised buffer. Its functions name a subtree by the `depth` tuple positions at
// `index`, and refuse one that has a finished leaf.
typedef struct BufferryProducer BufferryProducer;

// A step whose transfers never block, need no release callback, and are all over when it ends. They are staged, even
// from or to pinned memory.
typedef struct BufferryScope BufferryScope;

// A tree of tuples whose leaves are arrays, with their layouts, and tokens. It never changes.
typedef struct BufferryShape BufferryShape;

// An ordered queue of work on a device.
typedef struct BufferryStream BufferryStream;

// Names an offer and its shape. Whoever has its bytes may pull.
typedef struct BufferryTicket BufferryTicket;

// What kind of failure an error is. Later versions may add codes.
typedef int32_t BufferryCode;

// A function of this library.
typedef struct {
  // Its name in this header.
  const char *name;
  // Where it is.
  const void *address;
} BufferrySymbol;

// Sets `*address` to `size` bytes of the device's memory, never none, at a multiple of `alignment`. They overlap no
// other allocation, no unfinished work on any stream uses them, and on a host device they are initialised.
//
// It returns null, or an error from `bufferry_error_new`. After `BUFFERRY_OUT_OF_MEMORY` the pool gives back what it
// can, and asks again. `BUFFERRY_DEVICE_LOST` ends the device, and any other code becomes `BUFFERRY_DEVICE_FAILED`.
typedef BufferryError *(*BufferryAllocate)(void *user_data, size_t size, size_t alignment, uint64_t *address);

// Takes back one whole allocation, once all work that used it has stopped.
typedef void (*BufferryDeallocate)(void *user_data, uint64_t address, size_t size);

// Gives lent memory back. It is called exactly once, also when the call that it was passed to fails: on the
// device's callback thread, or else during that call. An allocator's, a layout rule's and a copy function's may run on
// any thread. A forked child does not call those of its parent.
//
// `may_be_in_use` says that a lost device may still touch the memory, which must then be leaked.
typedef void (*BufferryRelease)(void *user_data, bool may_be_in_use);

// The bounds of a device's pools. A field that is zero keeps its default, so ask for the least with 1.
//
// "The host's memory" is the machine's, or the limit of the process's cgroup if that is less. The defaults for it
// bound all devices of the process together, while a limit that you set is one device's own.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // The most device memory to hold. By default, all of it.
  size_t memory_limit;
  // The most pinned memory, staging aside. By default, a quarter of the host's memory.
  size_t pinned_limit;
  // The most ordinary host memory. By default, all of the host's.
  size_t host_limit;
  // The most that each pool keeps for reuse. By default an eighth of its limit, and at least 1 GiB. Pools of
  // the host's memory then share that much of it, and never more than a quarter.
  size_t cache_limit;
  // Not zero, to leave layouts and casts to the CPU even where the device has kernels.
  size_t no_kernels;
  // The most streams that `bufferry_stream_borrow` lends. By default 16.
  size_t max_streams;
  // How long a call waits on a full pool for freed memory that is still in use. By default 10 seconds, and for ever
  // if it is negative.
  int64_t allocation_patience_ns;
  // Where device memory comes from, in place of the driver. Nothing is then kept for reuse, unless `cache_limit`
  // is set.
  const BufferryAllocator *allocator;
} BufferryDeviceOptions;

// Facts about a device.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // `host` or `cuda`.
  const char *platform;
  // The name that the driver gives it.
  const char *name;
  // Its number within its platform.
  size_t ordinal;
  // The size of its memory.
  size_t memory_bytes;
  // Every leaf that it allocates starts at a multiple of this.
  size_t alignment;
  // 1 if the CPU may use its addresses as pointers, and otherwise 0.
  size_t host_addressable;
} BufferryDeviceInfo;

// The type of an array's elements, by its number in XLA's `PrimitiveType`. On the host, an element of fewer than
// 8 bits takes the low bits of a byte.
typedef int32_t BufferryType;

// What a shape is.
typedef int32_t BufferryShapeKind;

// Facts about a shape. Those of an array are zero for any other kind.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // What it is.
  BufferryShapeKind kind;
  // An array's element type.
  BufferryType element_type;
  // Bit `i` is set if an array's dimension `i` is dynamic.
  uint64_t dynamic_dimensions;
  // An array's number of dimensions.
  size_t rank;
  // The size, or the bound, of each of them.
  const size_t *dimensions;
  // Their order in memory, fastest-varying first.
  const size_t *minor_to_major;
  // The size of an array in dense host memory.
  size_t host_bytes;
  // The size of an array on a device, with its padding, packing and dynamic sizes.
  size_t device_bytes;
  // A tuple's number of elements.
  size_t child_count;
  // The number of leaves. Every list of leaves is in the order of the shape's text.
  size_t leaf_count;
} BufferryShapeInfo;

// The host memory of one leaf, at any alignment.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // The lowest byte. An upload only reads it. It may be null if `size` is 0.
  void *data;
  // The bytes at `data`. Without strides, that is exactly the array's `host_bytes`, or 0 for a token.
  size_t size;
  // The bytes between neighbours in each dimension, or null if the array is dense in its shape's order.
  // They may be negative. Only in a source may they be zero, or make elements overlap.
  const ptrdiff_t *byte_strides;
  // With strides, the offset from `data` of the element whose indices are all 0.
  size_t origin;
  // The current size of every dimension of a dynamic array, which a download writes. Null for any other leaf.
  int32_t *dynamic_sizes;
} BufferryLeaf;

// What a region is, and so which of its fields are set. The first three choose elements of any static array. The
// others give bytes another meaning, so the array must be one run of bytes.
typedef int64_t BufferryRegionKind;

// A part of an array, which is an array itself. Fields that its kind does not name stay zero. A call reads it, and
// all that it points to, before it returns.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // What it is.
  BufferryRegionKind kind;
  // The axis of a slice or of indices.
  size_t axis;
  // A slice's first index.
  size_t start;
  // The index after a slice's last.
  size_t end;
  // The length of `indices`, `starts`, `sizes` and `steps`.
  size_t count;
  // The indices to take.
  const size_t *indices;
  // A window's first index on each axis.
  const size_t *starts;
  // The dimensions of a window or of a reshape.
  const size_t *sizes;
  // The distance between a window's indices on each axis.
  const size_t *steps;
  // In bytes, from the array's start.
  size_t offset;
  // What the bytes hold.
  const BufferryShape *shape;
  // One for each dimension of `shape`. They may be negative or zero, and need no alignment.
  const ptrdiff_t *byte_strides;
} BufferryRegion;

// A value in host memory. A call reads this struct and all that it points to before it returns; only a leaf's
// `data` and `dynamic_sizes` are ever used later. No two leaves of a destination may share an element.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // Its shape, with no tiles or padding.
  const BufferryShape *shape;
  // One for each of the shape's leaves.
  const BufferryLeaf *leaves;
  // How many there are.
  size_t leaf_count;
  // To transfer only a part of an array: a region of it, a region of that region, and so on.
  const BufferryRegion *regions;
  // How many there are.
  size_t region_count;
  // Zero, or in a source, a `BufferryType` to cast to on the way, rounding to nearest even. Casts are among `F32`,
  // `F16`, `BF16`, `F8E4M3FN` and `F8E5M2`. New memory gets the type for each leaf that has one of those. In memory
  // that exists, each leaf has either this type or its source's.
  int64_t cast;
} BufferryLiteral;

// How a stream's work ranks against other streams'.
typedef int32_t BufferryPriority;

// Code that a stream runs on the host.
typedef void (*BufferryHostFunction)(void *user_data);

// Is given an event's outcome: null, or an error that it must free.
typedef void (*BufferryOnReady)(void *user_data, BufferryError *error);

// Chooses the layout of the array that `depth` tuple positions lead to. `usual` has the host's dimension order, with
// 1, 2 and 4 bit elements packed. To have another, it sets `*chosen` to a new shape of the same type and dimensions,
// as from `bufferry_shape_with_layout`, which the library frees.
//
// It returns null, or an error whose message the call that asked gives with `BUFFERRY_INVALID_ARGUMENT`.
typedef BufferryError *(*BufferryChooseLayout)(void *user_data,
                                               const size_t *index,
                                               size_t depth,
                                               const BufferryShape *usual,
                                               BufferryShape **chosen);

// How a device holds the valid elements of a dynamic array.
typedef int32_t BufferryDynamicForm;

// The settings of a manager. A field that is zero keeps its default, so ask for the least with 1.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // The most pinned memory for staging, half for each direction. By default 64 MiB, and at least 8 KiB.
  size_t staging_bytes;
  // The most that one staged copy carries. By default 4 MiB, and at least 1 KiB.
  size_t chunk_bytes;
  // The largest leaf that shares memory and a copy with its neighbours. By default 256 KiB.
  size_t small_leaf_bytes;
  // The most heap memory for borrowed sources whose uploads cannot start yet. By default 64 MiB.
  size_t spill_bytes;
  // The most threads on one large copy. By default one for each core, up to 8.
  size_t threads;
  // The most pooled streams for each direction. By default 4.
  size_t pooled_streams;
  // The most values that each feed holds. By default 8.
  size_t feed_capacity;
  // The stream of uploads. Set all three streams, or none to have them pooled. With the compute stream as all three,
  // no wait is ever issued between a copy and a kernel.
  const BufferryStream *to_device_stream;
  // The stream of downloads.
  const BufferryStream *from_device_stream;
  // The stream of copies between buffers.
  const BufferryStream *device_to_device_stream;
  // The form of dynamic arrays in the buffers that it allocates.
  BufferryDynamicForm dynamic_form;
  // Not zero, to measure `BufferryTraffic.nanoseconds`. That wakes a thread for each transfer.
  int32_t timing;
  // The most that one transfer of pinned memory has queued on a pooled stream. By default 16 MiB, and at least 4 KiB.
  size_t in_flight_bytes;
  // A staged transfer gets a thread for every this many bytes. By default 1 MiB, and at least 4 KiB.
  size_t lane_bytes;
  // The size of transfer from which the CPU's plain copies bypass its caches. By default 16 MiB.
  size_t streaming_bytes;
  // A `BufferryPriority`, which its pooled streams get. While one of its large transfers runs, those of the device's
  // managers of a lower rank keep only one piece queued.
  int64_t priority;
  // Chooses each array's layout when it allocates for a host value.
  const BufferryLayoutRule *device_layout;
  // The path of a file to which it adds a trace of its work, for Perfetto. By default `$BUFFERRY_TRACE`, if that is
  // set. Any managers and processes may share the file. One that cannot be written, or holds other data, is refused.
  const char *trace;
} BufferryManagerOptions;

// A subtree of a buffer, or a region of one leaf. A null part is the whole buffer.
//
// Work on a part waits only for work on the same bytes, and a failed write spoils only those, until they are
// overwritten. Before less than a leaf is written, all of it must have been, as by `bufferry_buffer_allocate_zeroed`.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // The tuple positions that lead to the subtree.
  const size_t *index;
  // How many there are.
  size_t depth;
  // Null, or a start and an end among an array's bytes on the device. The part is then a `u8` array.
  const size_t *byte_range;
  // The first is a region of what the fields above name, and each other one of the region before it.
  const BufferryRegion *regions;
  // How many there are.
  size_t region_count;
  // Zero, or in the source of a download or a copy, a `BufferryType` to cast to, as in `BufferryLiteral`.
  int64_t cast;
} BufferryPart;

// Facts about a part of a buffer.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // 1 if some leaf is read-only, and otherwise 0.
  size_t frozen;
  // 1 if each leaf's bytes lie together, and 0 for a region with gaps.
  size_t contiguous;
} BufferryBufferInfo;

// How one copy goes. Zero gives each choice its default.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // The stream of the device's copies, which is either device's. By default the destination's manager picks one.
  const BufferryStream *stream;
  // Not zero, to go through the host even where the devices, or a registered function, could copy directly.
  size_t relayed;
} BufferryCopyOptions;

// Bytes for a `BufferryCopyFunction` to copy.
typedef struct {
  // Where they are, in the source's device memory.
  uint64_t from;
  // Where they go, in the destination's.
  uint64_t to;
  // How many there are, never none.
  size_t size;
} BufferryCopyRange;

// Copies all `count` ranges, and touches no other memory of the library's. It is called once both sides are ready,
// on a thread that its manager has for this, and may block. The devices and the ranges last for the call.
//
// It returns null when the bytes are there, or when it has enqueued their copies and set `*stream` to the stream,
// of either device, that they are on. That handle stays the caller's, and lasts until the function's `release`.
// An error, which it returns only once its copies have stopped, fails the transfer as one of `BufferryAllocate` would.
typedef BufferryError *(*BufferryCopyFunction)(void *user_data,
                                               const BufferryDevice *from,
                                               const BufferryDevice *to,
                                               const BufferryCopyRange *ranges,
                                               size_t count,
                                               const BufferryStream **stream);

// What a step does. `scope` lasts until it returns, and other threads may use it meanwhile. It returns null, or an
// error for `bufferry_scope` to return.
typedef BufferryError *(*BufferryScopeBody)(void *user_data, const BufferryScope *scope);

// The axis along which an array is split among a group's devices, or `BUFFERRY_REPLICATED`.
typedef int64_t BufferrySharding;

// A buffer and a part of it, such as what one device holds of an array. A call on a group takes one for each of its
// devices, in their order.
typedef struct {
  // The buffer.
  BufferryBuffer *buffer;
  // Its part, or null for all of it.
  const BufferryPart *part;
} BufferryBufferView;

// Facts about a checkpoint.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // All of it, as a host shape: a flat tuple, or a stored literal's own tree.
  const BufferryShape *shape;
  // There is a tensor for each leaf of `shape`, in that order.
  size_t tensor_count;
  // The number of entries in the `__metadata__` of its files.
  size_t metadata_count;
} BufferryCheckpointInfo;

// UTF-8 that may hold a NUL. The library's has a terminator after its `size` bytes. The caller's needs none.
typedef struct {
  // Its first byte.
  const char *data;
  // Its length in bytes.
  size_t size;
} BufferryText;

// Facts about a tensor of a checkpoint.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // That of a stored literal's leaf is its index, such as `{1,0}`.
  BufferryText name;
  // Its host shape: an array, or a stored literal's token.
  const BufferryShape *shape;
  // The file that has it.
  const char *path;
  // Where that file has its elements.
  uint64_t file_offset;
  // How many bytes they take there.
  uint64_t file_bytes;
} BufferryTensorInfo;

// An entry of a safetensors file's `__metadata__`.
typedef struct {
  // Its key.
  BufferryText key;
  // Its value.
  BufferryText value;
} BufferryMetadata;

// Which tensors an entry of a load wants.
typedef int64_t BufferrySelection;

// Some tensors of a checkpoint, and where they go.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // That of the device that they go to.
  const BufferryManager *manager;
  // Which they are.
  BufferrySelection selection;
  // Their names.
  const BufferryText *names;
  // How many there are.
  size_t name_count;
  // Slices, windows or indices of one tensor, each a region of the one before. The other rows are not read.
  const BufferryRegion *regions;
  // How many there are.
  size_t region_count;
  // Zero, or a `BufferryType` to cast floating-point tensors to, as in `BufferryLiteral`.
  int64_t cast;
  // Null, or for one tensor in new memory, an array of the same rank whose layout it takes.
  const BufferryShape *layout;
  // Null for new memory, or a buffer to overwrite after all earlier work on it. The layouts may differ.
  BufferryBuffer *buffer;
  // The part of that buffer, or null for all of it.
  const BufferryPart *part;
} BufferryLoadEntry;

// How a load reads its files.
typedef int64_t BufferryReadMode;

// Is told how many bytes of tensors have been read or written, and how many there are in all. It runs on the callback
// thread of the first entry's device, perhaps before the load or the save has returned. A slow one is called
// less often.
//
// Its last call has returned before the `done` of a load, or the `durable` of a save, has an outcome. After a call
// that returns an error it never runs. Either way, `user_data` is then free. A wait that gives up is no outcome:
// after `BUFFERRY_TIMED_OUT`, `bufferry_event_poll` tells the two apart.
typedef void (*BufferryOnProgress)(void *user_data, uint64_t bytes, uint64_t total_bytes);

// The choices of a whole load. Zero gives each its default.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // How to read.
  BufferryReadMode read_mode;
  // It may be null.
  BufferryOnProgress on_progress;
  // What that is given.
  void *user_data;
} BufferryLoadOptions;

// Tensors to save: the leaves of one buffer, or one tensor that is split among a group's devices. The fields of the
// other kind stay zero.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // One for each leaf of the part, or one for the split tensor.
  const BufferryText *names;
  // How many there are.
  size_t name_count;
  // That of the buffer's device.
  const BufferryManager *manager;
  // The buffer.
  const BufferryBuffer *buffer;
  // Its part, or null for all of it.
  const BufferryPart *part;
  // The devices that the tensor is split among.
  const BufferryGroup *group;
  // One for each of them.
  const BufferryBufferView *shards;
  // How many there are.
  size_t shard_count;
  // The axis that it is split along.
  size_t axis;
} BufferrySaveEntry;

// What a save writes at its path.
typedef int64_t BufferryFormat;

// The choices of a whole save. Zero gives each its default.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // What to write.
  BufferryFormat format;
  // `BUFFERRY_FORMAT_SHARDS` needs this, and no other format takes it. Each file has at most so many bytes of
  // tensors, or one tensor that is longer.
  uint64_t shard_bytes;
  // What goes in each safetensors file's `__metadata__`. The last of a repeated key counts.
  const BufferryMetadata *metadata;
  // How many entries that has.
  size_t metadata_count;
  // It may be null.
  BufferryOnProgress on_progress;
  // What that is given.
  void *user_data;
} BufferrySaveOptions;

// Bytes that lie together on a device.
typedef struct {
  // The first.
  uint64_t address;
  // How many there are.
  size_t size;
} BufferryRun;

// How a tensor is exchanged. With no flag, memory is shared where the layout allows, and otherwise copied within
// the same kind of memory.
typedef uint32_t BufferryDLPackFlags;

// Looks at a buffer that lasts until it returns. It returns null, or an error for its caller to return.
typedef BufferryError *(*BufferryReadBuffer)(void *user_data, const BufferryBuffer *buffer);

// The settings of an endpoint. A field that is zero keeps its default, so ask for the least with 1.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // The network interface to listen on, such as `eth0`. NIXL has no authentication, so trust all who can reach it.
  // By default only this machine can.
  const char *interface;
  // The folder into which NIXL's wheel is installed. By default `$BUFFERRY_NIXL`, or else
  // `~/.local/share/bufferry/nixl`. A process loads NIXL once, for its first endpoint.
  const char *nixl;
  // The pinned memory for staging in each direction, beyond 2 MiB for each peer. By default 64 MiB.
  size_t staging_bytes;
  // New work is refused while more than this is held back for silent peers. By default 1 GiB.
  size_t held_back_limit;
  // Not zero, to stage device memory through the host even if NIXL can reach it.
  int64_t stage_device_memory;
} BufferryEndpointOptions;

// What an endpoint has moved, and what it holds.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // Offers that have not ended.
  size_t offers;
  // Its own pulls that have not ended.
  size_t pulls;
  // Bytes that peers have read. A small leaf counts with its padding.
  uint64_t bytes_sent;
  // Bytes read from peers, counted likewise.
  uint64_t bytes_received;
  // Those of both that passed through staging.
  uint64_t bytes_staged;
  // Requests made of NIXL.
  uint64_t reads;
  // Blocks and staging slots that are registered with NIXL.
  size_t registrations;
  // Registrations made so far.
  uint64_t registrations_made;
  // Staging memory held.
  size_t staging_bytes;
  // Memory that cannot be used again yet, because a silent peer may still touch it.
  size_t held_back_bytes;
} BufferryEndpointStats;

// When an offer ends. A field that is zero keeps its default.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // How many complete pulls it serves, or `BUFFERRY_UNLIMITED_PULLS`. By default 1.
  int64_t pulls;
  // How long it stands, which is for ever if negative. By default 60 seconds.
  int64_t lifetime_ns;
} BufferryTerms;

// What a transfer does.
typedef int32_t BufferryOperation;

// How bytes travel.
typedef int32_t BufferryRoute;

// What has gone by one route.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // Bytes in the device's form.
  uint64_t bytes;
  // Operations on a stream, or passes of the CPU.
  uint64_t copies;
  // From each transfer's call to its end. Zero unless the manager's `timing` is on.
  uint64_t nanoseconds;
} BufferryTraffic;

// The state of a manager.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // Launches begun.
  uint64_t launches;
  // Waits between streams that were handed to the device.
  uint64_t waits_issued;
  // Waits that were not needed.
  uint64_t waits_skipped;
  // Staging chunks in ordinary memory, because the driver refused to pin.
  uint64_t unpinned_chunks;
  // Transfers that still need the host.
  size_t running;
  // Those of them that wait for other work, holding no stream and no staging.
  size_t parked;
  // Heap bytes that hold the borrowed sources of parked uploads.
  size_t spilled_bytes;
  // Staging memory held.
  size_t staging_bytes;
  // The sum of each direction's most pinned staging memory.
  size_t peak_staging_bytes;
  // Pooled streams held.
  size_t pooled_streams;
  // Values in the infeed.
  size_t infeed_length;
  // Values in the outfeed.
  size_t outfeed_length;
  // Transfers that were judged too costly for their caller's thread.
  uint64_t handed_off;
  // How often a further thread has been called to a staged transfer.
  uint64_t lanes_woken;
} BufferryStats;

// The staging memory of one direction.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // The most that it may hold.
  size_t limit;
  // The bytes that it holds.
  size_t reserved;
  // The most pinned memory that it has held.
  size_t peak_pinned;
  // Chunks in ordinary memory, because the driver refused to pin.
  uint64_t unpinned_chunks;
} BufferryStagingStats;

// The state of a pool of streams.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // The most streams that it may hold.
  size_t limit;
  // The streams that it holds.
  size_t streams;
  // Those that are borrowed.
  size_t leased;
  // Streams created so far.
  uint64_t created;
  // Streams thrown away because they failed.
  uint64_t discarded;
} BufferryStreamPoolStats;

// Where memory lives.
typedef int32_t BufferryMemoryKind;

// The state of one of a device's pools.
typedef struct {
  // `sizeof` this struct.
  size_t struct_size;
  // The most that it may hold.
  size_t limit;
  // Bytes in live buffers and literals.
  size_t in_use;
  // Freed bytes that unfinished work may still touch.
  size_t busy;
  // Bytes ready for reuse.
  size_t idle;
  // All bytes held from the driver.
  size_t reserved;
  // The most that `in_use` has been.
  size_t peak_in_use;
  // The most that `reserved` has been.
  size_t peak_reserved;
  // Requests met.
  uint64_t allocations;
  // Requests that had to go to the driver.
  uint64_t backend_allocations;
} BufferryMemoryStats;

// The code of a null error.
#define BUFFERRY_OK 0

// The arguments are wrong, alone or together.
#define BUFFERRY_INVALID_ARGUMENT 1

// The request is valid, but this library, or DLPack, cannot express it.
#define BUFFERRY_UNSUPPORTED 2

// The platform, the device or NIXL cannot be used on this machine.
#define BUFFERRY_UNAVAILABLE 3

// A pool is full, and a smaller request may succeed. Or an endpoint holds back more than its limit.
#define BUFFERRY_OUT_OF_MEMORY 4

// A leaf is unwritten, taken, exported or read-only, a launch has ended, or a stream is capturing a graph.
#define BUFFERRY_INVALID_STATE 5

// A stream cannot wait for the work yet. See `bufferry_event_wait_recorded`.
#define BUFFERRY_NOT_RECORDED 6

// The time ran out. Work that was only waited for goes on, and a blocking call's own transfer is cancelled.
#define BUFFERRY_TIMED_OUT 7

// The feed is closed, or the manager or the endpoint has been shut down.
#define BUFFERRY_CLOSED 8

// A callback tried to block on work that may need a later callback.
#define BUFFERRY_WOULD_DEADLOCK 9

// The launch or the producer that was to write the data failed, or was freed before it ended. Or the offered buffer
// that a pull reads has failed.
#define BUFFERRY_PRODUCER_FAILED 10

// One operation failed on the device, which goes on working.
#define BUFFERRY_DEVICE_FAILED 11

// The device is unusable.
#define BUFFERRY_DEVICE_LOST 12

// The device belongs to the process that this one was forked from.
#define BUFFERRY_FORKED 13

// A bug in the library.
#define BUFFERRY_INTERNAL 14

// The transfer, or the one that was to write the data, was cancelled. See `bufferry_event_cancel`.
#define BUFFERRY_CANCELLED 15

// A file is missing, a folder has no checkpoint to choose, or a checkpoint has no tensor of that name.
#define BUFFERRY_NOT_FOUND 16

// The system could not open, read, write or sync a file, as on a full disk. Or an endpoint has no such interface,
// cannot listen, or was refused by NIXL. The message has the reason.
#define BUFFERRY_IO_FAILED 17

// A file is cut off, corrupt or of another format, disagrees with its index, or has changed since it was opened.
#define BUFFERRY_BAD_FILE 18

// The offer has expired, was withdrawn, has had all of its pulls, or never existed.
#define BUFFERRY_EXPIRED 19

// The other endpoint cannot be reached, has died or shut down, or broke the protocol.
#define BUFFERRY_PEER_FAILED 20

// The device's own memory.
#define BUFFERRY_MEMORY_DEVICE 0

// Host memory that the device's copy engines can reach. A layout asks for it with `S(5)`.
#define BUFFERRY_MEMORY_PINNED_HOST 1

// Ordinary host memory. A layout asks for it with `S(6)`.
#define BUFFERRY_MEMORY_UNPINNED_HOST 2

#define BUFFERRY_PRED 1

#define BUFFERRY_S1 30

#define BUFFERRY_S2 26

#define BUFFERRY_S4 21

#define BUFFERRY_S8 2

#define BUFFERRY_S16 3

#define BUFFERRY_S32 4

#define BUFFERRY_S64 5

#define BUFFERRY_U1 31

#define BUFFERRY_U2 27

#define BUFFERRY_U4 22

#define BUFFERRY_U8 6

#define BUFFERRY_U16 7

#define BUFFERRY_U32 8

#define BUFFERRY_U64 9

#define BUFFERRY_F4E2M1FN 32

#define BUFFERRY_F6E2M3FN 36

#define BUFFERRY_F6E3M2FN 35

#define BUFFERRY_F8E3M4 29

#define BUFFERRY_F8E4M3 28

#define BUFFERRY_F8E4M3FN 20

#define BUFFERRY_F8E4M3FNUZ 25

#define BUFFERRY_F8E4M3B11FNUZ 23

#define BUFFERRY_F8E5M2 19

#define BUFFERRY_F8E5M2FNUZ 24

#define BUFFERRY_F8E8M0FNU 33

#define BUFFERRY_BF16 16

#define BUFFERRY_F16 10

#define BUFFERRY_F32 11

#define BUFFERRY_F64 12

#define BUFFERRY_C64 15

#define BUFFERRY_C128 18

// An array.
#define BUFFERRY_SHAPE_ARRAY 1

// A tuple.
#define BUFFERRY_SHAPE_TUPLE 2

// A token, which has no bytes.
#define BUFFERRY_SHAPE_TOKEN 3

// `opaque[]` or `b(..)`, which cannot be transferred.
#define BUFFERRY_SHAPE_OTHER 4

// The indices from `start` up to `end` of one `axis`.
#define BUFFERRY_REGION_SLICE 1

// On each of `count` axes, `sizes` elements from `starts` on, `steps` apart. Null `steps` are all 1.
#define BUFFERRY_REGION_WINDOW 2

// `count` `indices` of one `axis`, in their order. Only a source may repeat one.
#define BUFFERRY_REGION_INDICES 3

// An array of any `shape` and layout at a byte `offset`. It must be aligned for its elements.
#define BUFFERRY_REGION_AT 4

// An array of this `shape` to read, with its first element at a byte `offset` and any `byte_strides`.
#define BUFFERRY_REGION_STRIDED 5

// The elements of a row-major array, with `count` other `sizes`.
#define BUFFERRY_REGION_RESHAPE 6

// All of the bytes, as an array of any `shape` that has as many.
#define BUFFERRY_REGION_BITCAST 7

// Runs when nothing else wants to.
#define BUFFERRY_PRIORITY_LOWEST -1

// The driver's default.
#define BUFFERRY_PRIORITY_DEFAULT 0

// Runs first.
#define BUFFERRY_PRIORITY_HIGHEST 1

// Where they would be if every size were at its bound.
#define BUFFERRY_DYNAMIC_BOUNDED 0

// At the front, as a static array of the current sizes.
#define BUFFERRY_DYNAMIC_COMPACT 1

// Each device has all of the value, which may be a tuple.
#define BUFFERRY_REPLICATED -1

// All of them, in the checkpoint's own shape. It takes no names.
#define BUFFERRY_SELECT_ALL 1

// The one that is named, as an array.
#define BUFFERRY_SELECT_TENSOR 2

// Those that are named, as a tuple.
#define BUFFERRY_SELECT_TUPLE 3

// Buffered reads, except for a large file that is not in the page cache and that direct reads prove faster for.
#define BUFFERRY_READ_AUTO 0

// Through the page cache, which then has the file for the next load or for other processes.
#define BUFFERRY_READ_BUFFERED 1

// Past the page cache, wherever the file system allows it.
#define BUFFERRY_READ_DIRECT 2

// One safetensors file.
#define BUFFERRY_FORMAT_SAFETENSORS 0

// A folder of safetensors files and their index.
#define BUFFERRY_FORMAT_SHARDS 1

// A stored literal, which keeps any tree and has checksums. It takes one buffer, with no names and no metadata.
#define BUFFERRY_FORMAT_STORED_LITERAL 2

// Refuse what would need a copy, and say why.
#define BUFFERRY_DLPACK_MUST_SHARE 1

// Copy even what could be shared.
#define BUFFERRY_DLPACK_MUST_COPY 2

// The result must be in the device's own memory.
#define BUFFERRY_DLPACK_ON_DEVICE 4

// The result must be in ordinary host memory, as a host device's is.
#define BUFFERRY_DLPACK_ON_CPU 8

// The result will be written, so memory that is read-only is copied. For a legacy import, which cannot tell, the caller
// vouches that the producer allows it.
#define BUFFERRY_DLPACK_WRITABLE 16

// The result will only be read. For a legacy export, which cannot say so, the caller vouches for the consumer.
#define BUFFERRY_DLPACK_READ_ONLY 32

// A literal goes to a buffer.
#define BUFFERRY_OPERATION_TO_DEVICE 0

// A buffer goes to a literal.
#define BUFFERRY_OPERATION_FROM_DEVICE 1

// A buffer goes to a buffer.
#define BUFFERRY_OPERATION_DEVICE_TO_DEVICE 2

// Every route together.
#define BUFFERRY_ROUTE_ALL 0

// The CPU reaches both sides, and copies with no stream.
#define BUFFERRY_ROUTE_IN_PLACE 1

// One DMA between pinned memory and the device.
#define BUFFERRY_ROUTE_DIRECT 2

// Small leaves share a staging slot and a copy.
#define BUFFERRY_ROUTE_PACKED 3

// A large leaf passes through staging in chunks.
#define BUFFERRY_ROUTE_CHUNKED 4

// A copy within one device's memory.
#define BUFFERRY_ROUTE_ON_DEVICE 5

// A copy straight between two devices.
#define BUFFERRY_ROUTE_PEER 6

// From one buffer to another through host memory.
#define BUFFERRY_ROUTE_RELAYED 7

// By the device's kernel, which changes the layout, gathers, scatters or casts.
#define BUFFERRY_ROUTE_KERNEL 8

// By a function from `bufferry_register_copy`.
#define BUFFERRY_ROUTE_REGISTERED 9

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// An error for a callback to return, in whose message what cannot be printed is escaped. It is never null: a bad
// argument, such as `BUFFERRY_OK`, gives an error about that.
//
// Ownership: the caller frees it, or returns it to the library.
// Threads: any.
BufferryError *bufferry_error_new(BufferryCode code, const char *message);

// The code of `error`, or `BUFFERRY_OK` if that is null.
//
// Ownership: borrows.
// Threads: any.
BufferryCode bufferry_error_code(const BufferryError *error);

// The message of `error`, which is empty if that is null.
//
// Ownership: the text lives as long as `error`.
// Threads: any.
const char *bufferry_error_message(const BufferryError *error);

// The driver's own number for what caused `error`, which on CUDA is a `CUresult`. It is 0 if there is none.
//
// Ownership: borrows.
// Threads: any.
uint32_t bufferry_error_driver_code(const BufferryError *error);

// Frees an error.
//
// Ownership: takes `error`.
// Threads: exclusive use of `error`.
void bufferry_error_free(BufferryError *error);

// For a language runtime that is shutting down, as from Python's `atexit`. Once this has succeeded, no release
// callback, `BufferryOnReady`, `BufferryOnProgress`, `BufferryDeallocate` or deleter of an imported tensor runs in
// this process again, and what they would have freed is leaked. It waits for those that are running, so hold no lock
// that they take. Transfers go on, with the callbacks that they need.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_stop_callbacks(int64_t timeout_ns);

// The library's version, to compare with the header's. Either argument may be null.
//
// Ownership: borrows.
// Threads: any.
void bufferry_version(uint32_t *major, uint32_t *minor);

// Every function of this header, for a JIT's linker. It works in a static build too, where `dlsym` does not.
// `count`, which may be null, gets the length.
//
// Ownership: the table lives as long as the library.
// Threads: any.
const BufferrySymbol *bufferry_symbols(size_t *count);

// The address of the function with this name, or null if there is none.
//
// Ownership: borrows.
// Threads: any.
const void *bufferry_symbol(const char *name);

// An allocator for any number of devices. Its functions run on any thread, the caller's too, and several at once.
// They must not use a device that has it. `release` may be null.
//
// Ownership: `user_data` lasts until `release`, which follows the freeing of `*allocator`, and of each such device and
// all of its memory. It runs on whichever thread lets go last. If it is told `may_be_in_use`, the allocations that
// have not come back must be leaked.
// Threads: any.
BufferryError *bufferry_allocator_new(BufferryAllocate allocate,
                                      BufferryDeallocate deallocate,
                                      BufferryRelease release,
                                      void *user_data,
                                      BufferryAllocator **allocator);

// Frees the handle. The devices that have the allocator go on using it.
//
// Ownership: takes `allocator`.
// Threads: exclusive use of `allocator`.
void bufferry_allocator_free(BufferryAllocator *allocator);

// How many devices `platform` has, which is as in `bufferry_device_open`. The host has one, though any ordinal of it
// can be opened.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_device_count(const char *platform, size_t *count);

// Opens device `ordinal` of `platform`, which is `host` or `cuda`. `options` may be null.
//
// A null `platform` is the one that `BUFFERRY_BACKEND` names, or else CUDA. It is the host only where there is no
// driver or no GPU: a driver that is broken gives its error. Ordinal 0 is then the first device that can be opened.
//
// Ownership: the caller frees `*device`.
// Threads: any.
BufferryError *bufferry_device_open(const char *platform,
                                    size_t ordinal,
                                    const BufferryDeviceOptions *options,
                                    BufferryDevice **device);

// Opens the device of a runtime's own `CUcontext`. `options` and `release` may be null.
//
// Ownership: the context stays live until `release`, and for good if that is told `may_be_in_use`.
// The caller frees `*device`.
// Threads: any.
BufferryError *bufferry_device_adopt_cuda_context(uint64_t context,
                                                  const BufferryDeviceOptions *options,
                                                  BufferryRelease release,
                                                  void *user_data,
                                                  BufferryDevice **device);

// Fills `info`.
//
// Ownership: its texts live as long as `device`.
// Threads: any.
BufferryError *bufferry_device_info(const BufferryDevice *device, BufferryDeviceInfo *info);

// Fails if the device is lost, or belongs to the process that this one was forked from.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_device_check(const BufferryDevice *device);

// Gives `BUFFERRY_DEVICE_FAILED` if the freeing of memory, streams or events has failed since the last such call,
// with a line for each failure. No other call is blamed for those.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_device_take_cleanup_faults(const BufferryDevice *device);

// Says whether copies between the two devices need not pass through the host. That is so on the same hardware, and
// where there is peer access, which this turns on.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_device_can_copy_from(const BufferryDevice *device,
                                             const BufferryDevice *other,
                                             bool *is_direct);

// Says whether the `size` bytes at `data` lie within one piece of memory that the library has pinned for this device.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_device_is_pinned(const BufferryDevice *device, const void *data, size_t size, bool *is_pinned);

// Succeeds if the device changes layouts, gathers and casts with a kernel. Otherwise the CPU does that work, and this
// gives `BUFFERRY_UNSUPPORTED`, or `BUFFERRY_UNAVAILABLE` with the reason if the kernel failed to load or in its
// trial. The first call may load it, and wait for the device.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_device_check_kernels(const BufferryDevice *device);

// Frees the handle. The device stays open while anything made on it lasts.
//
// Ownership: takes `device`.
// Threads: exclusive use of `device`.
void bufferry_device_free(BufferryDevice *device);

// Parses XLA's text, such as `(f32[3,5]{0,1:T(2,2)}, s4[<=7], token[])`. It can express every layout.
//
// Ownership: the caller frees `*shape`.
// Threads: any.
BufferryError *bufferry_shape_parse(const char *text, BufferryShape **shape);

// A static array. `minor_to_major` has `rank` entries, or is null for row-major order.
//
// Ownership: the caller frees `*shape`.
// Threads: any.
BufferryError *bufferry_shape_array(BufferryType element_type,
                                    const size_t *dimensions,
                                    size_t rank,
                                    const size_t *minor_to_major,
                                    BufferryShape **shape);

// An array with another layout, which is XLA's text for one, such as `{0,1:T(8,128)}`.
//
// Ownership: the caller frees `*result`.
// Threads: any.
BufferryError *bufferry_shape_with_layout(const BufferryShape *shape, const char *layout, BufferryShape **result);

// The shape that a download gives a buffer of this one: of each layout, only the dimension order is kept.
//
// Ownership: the caller frees `*host_shape`.
// Threads: any.
BufferryError *bufferry_shape_to_host(const BufferryShape *shape, BufferryShape **host_shape);

// A tuple of `count` shapes.
//
// Ownership: borrows `children`. The caller frees `*shape`.
// Threads: any.
BufferryError *bufferry_shape_tuple(const BufferryShape *const *children, size_t count, BufferryShape **shape);

// The shape that a path of `depth` tuple positions leads to. With a depth of 0, that is a copy of the handle.
//
// Ownership: the caller frees `*subshape`.
// Threads: any.
BufferryError *bufferry_shape_subshape(const BufferryShape *shape,
                                       const size_t *index,
                                       size_t depth,
                                       BufferryShape **subshape);

// The shape of the leaf at `position` among all of the leaves.
//
// Ownership: the caller frees `*leaf`.
// Threads: any.
BufferryError *bufferry_shape_leaf(const BufferryShape *shape, size_t position, BufferryShape **leaf);

// Fills `info`.
//
// Ownership: its arrays live as long as `shape`.
// Threads: any.
BufferryError *bufferry_shape_info(const BufferryShape *shape, BufferryShapeInfo *info);

// Says whether two shapes are the same, in their layouts too.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_shape_equals(const BufferryShape *shape, const BufferryShape *other, bool *is_equal);

// Succeeds if two shapes have the same tree, element types and dimensions, and otherwise says where they differ.
// Layouts may differ, and a bound matches a static size.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_shape_check_compatible(const BufferryShape *shape, const BufferryShape *other);

// Writes XLA's text for the shape, as `snprintf` would. `length`, which may be null, gets the full length.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_shape_print(const BufferryShape *shape, char *text, size_t capacity, size_t *length);

// Frees a shape. Nothing made from it needs it.
//
// Ownership: takes `shape`.
// Threads: exclusive use of `shape`.
void bufferry_shape_free(BufferryShape *shape);

// A literal of zeros in pinned memory. A transfer that is given a release callback moves it without staging.
//
// Ownership: the caller frees `*owned`.
// Threads: any.
BufferryError *bufferry_owned_literal_new_pinned(const BufferryManager *manager,
                                                 const BufferryShape *shape,
                                                 BufferryOwnedLiteral **owned);

// Fills `literal` with the shape and the memory of `owned`, which may be read and written. To index its leaves
// in a program that may meet a later library, step by their `struct_size`.
//
// Ownership: all that it points to lives as long as `owned`.
// Threads: any.
BufferryError *bufferry_owned_literal_view(const BufferryOwnedLiteral *owned, BufferryLiteral *literal);

// Frees a literal that no transfer is using.
//
// Ownership: takes `owned`.
// Threads: exclusive use of `owned`.
void bufferry_owned_literal_free(BufferryOwnedLiteral *owned);

// Where the bytes are. `size`, which may be null, gets how many there are. Null `bytes` have none.
//
// Ownership: they live as long as `bytes`.
// Threads: any.
const void *bufferry_bytes_data(const BufferryBytes *bytes, size_t *size);

// Frees a message.
//
// Ownership: takes `bytes`.
// Threads: exclusive use of `bytes`.
void bufferry_bytes_free(BufferryBytes *bytes);

// The shape's `ShapeProto`, byte for byte as XLA writes it.
//
// Ownership: the caller frees `*proto`.
// Threads: any.
BufferryError *bufferry_shape_to_proto(const BufferryShape *shape, BufferryBytes **proto);

// Reads the `ShapeProto` in the `size` bytes at `data`. An array without a layout is row-major.
//
// Ownership: the caller frees `*shape`.
// Threads: any.
BufferryError *bufferry_shape_from_proto(const void *data, size_t size, BufferryShape **shape);

// The literal's `LiteralProto`, byte for byte as XLA writes it. One of 2 GiB or more, or of a type that the message
// has no field for, gives `BUFFERRY_UNSUPPORTED`.
//
// Ownership: nothing writes the leaves' bytes meanwhile, not even the gaps between strides. The caller frees `*proto`.
// Threads: any.
BufferryError *bufferry_literal_to_proto(const BufferryLiteral *literal, BufferryBytes **proto);

// Reads the `LiteralProto` in the `size` bytes at `data`. Of each layout, only the dimension order is kept.
//
// Ownership: the caller frees `*owned`.
// Threads: any.
BufferryError *bufferry_owned_literal_from_proto(const void *data, size_t size, BufferryOwnedLiteral **owned);

// Creates a stream. On CUDA it is not ordered with the null stream.
//
// Ownership: the caller frees `*stream`.
// Threads: any.
BufferryError *bufferry_stream_new(const BufferryDevice *device, BufferryPriority priority, BufferryStream **stream);

// Borrows an idle stream that nobody else has, from the device's pool of `max_streams`. At that bound it waits for a
// stream that was given back to drain, or gives `BUFFERRY_INVALID_STATE` if all are still borrowed.
//
// Ownership: freeing `*stream` gives it back, so do that after any manager, launch or copy that was given it.
// Threads: any.
BufferryError *bufferry_stream_borrow(const BufferryDevice *device, BufferryPriority priority, BufferryStream **stream);

// Like `bufferry_stream_borrow`, but at the bound it succeeds at once, with a null `*stream`.
//
// Ownership: as there.
// Threads: any.
BufferryError *bufferry_stream_try_borrow(const BufferryDevice *device,
                                          BufferryPriority priority,
                                          BufferryStream **stream);

// Wraps a runtime's `CUstream`. The legacy default stream, 0 or 1, is accepted, and the per-thread one is not.
// On the host, `raw` can only come from `bufferry_stream_raw`.
//
// Ownership: `raw` stays live while `*stream` does, and any manager or launch that was given it.
// The caller frees `*stream`.
// Threads: any.
BufferryError *bufferry_stream_adopt(const BufferryDevice *device, uint64_t raw, BufferryStream **stream);

// The backend's handle, for launching kernels. On CUDA it is the `CUstream`.
//
// Ownership: `*raw` lives as long as `stream`.
// Threads: any.
BufferryError *bufferry_stream_raw(const BufferryStream *stream, uint64_t *raw);

// Runs `function` in stream order, on another thread. This is how a host device runs a kernel.
// On CUDA it must not call the driver or this library, and does not run once the device is lost.
//
// Ownership: `user_data` lasts until `function` has run. After an error, that has happened or never will.
// To get it back from a lost device too, use `bufferry_stream_run_on_host_with_release`.
// Threads: any.
BufferryError *bufferry_stream_run_on_host(const BufferryStream *stream,
                                           BufferryHostFunction function,
                                           void *user_data);

// As `bufferry_stream_run_on_host`, on a stream of `device`. `release` says when `function` has run or never will,
// as after the device is lost. Its `may_be_in_use` is always false.
//
// Ownership: `user_data`, which both functions are given, lasts until `release`.
// Threads: any.
BufferryError *bufferry_stream_run_on_host_with_release(const BufferryDevice *device,
                                                        const BufferryStream *stream,
                                                        BufferryHostFunction function,
                                                        BufferryRelease release,
                                                        void *user_data);

// Blocks until the work that is now on the stream has stopped.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_stream_wait(const BufferryStream *stream);

// As `bufferry_stream_wait`, with a timeout.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_stream_wait_timeout(const BufferryStream *stream, int64_t timeout_ns);

// Frees a stream without waiting. Its work still runs. An adopted stream is not destroyed, and a borrowed one is
// lent again once that work is done.
//
// Ownership: takes `stream`.
// Threads: exclusive use of `stream`.
void bufferry_stream_free(BufferryStream *stream);

// Says whether there is an outcome yet, and returns it if it is a failure. It never blocks.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_event_poll(const BufferryEvent *event, bool *is_ready);

// Blocks until there is an outcome, and returns it.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_event_wait(const BufferryEvent *event, int64_t timeout_ns);

// Blocks until the work has reached its streams, so that another stream can wait for it. Work behind a launch
// that has not ended has not. This says nothing of the outcome.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_event_wait_recorded(const BufferryEvent *event, int64_t timeout_ns);

// Calls `callback` once with the outcome, on the device's callback thread, unless this returns an error.
//
// Ownership: `user_data` lasts until then. `event` need not.
// Threads: any.
BufferryError *bufferry_event_on_ready(const BufferryEvent *event, BufferryOnReady callback, void *user_data);

// Makes later work on `stream` wait for the event. It keeps no memory alive: a launch or an export does.
// It blocks while the library is still issuing the work. To limit that, call `bufferry_event_wait_recorded` first.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_event_hold_back(const BufferryEvent *event, const BufferryStream *stream);

// Asks the transfer that gave `event` as its `*done` or `*durable` to stop, and returns at once. It ends with
// `BUFFERRY_CANCELLED`, unless only the device had work left. Its host memory is free again as after any other
// outcome, and not before. An event from `bufferry_buffer_event` cancels nothing.
//
// A buffer that it had not begun to write keeps its old value. Otherwise the leaves that it did not finish fail
// with the same code. A download may have written some of its host memory.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_event_cancel(const BufferryEvent *event);

// Frees an event. The work goes on, and its callbacks still run.
//
// Ownership: takes `event`.
// Threads: exclusive use of `event`.
void bufferry_event_free(BufferryEvent *event);

// A rule for any number of managers. `choose` runs during the call that allocates, on its thread, so several may run
// at once. `release` may be null, and its `may_be_in_use` is always false.
//
// Ownership: `user_data` lasts until `release`, which follows the freeing of `*rule`, and of each such manager and
// what was made from it. It runs on whichever thread lets go last.
// Threads: any.
BufferryError *bufferry_layout_rule_new(BufferryChooseLayout choose,
                                        BufferryRelease release,
                                        void *user_data,
                                        BufferryLayoutRule **rule);

// Frees the handle. The managers that have the rule go on using it.
//
// Ownership: takes `rule`.
// Threads: exclusive use of `rule`.
void bufferry_layout_rule_free(BufferryLayoutRule *rule);

// A manager for `device`. `options` may be null. It allocates nothing and starts no thread until it is used.
//
// Ownership: the caller frees `*manager`.
// Threads: any.
BufferryError *bufferry_manager_new(const BufferryDevice *device,
                                    const BufferryManagerOptions *options,
                                    BufferryManager **manager);

// A second handle on the same manager, whose blocking calls give `BUFFERRY_TIMED_OUT` once `timeout_ns` have passed
// from now. So do the launches, scopes, producers and prepared transfers that are made from it, and feeds attached
// through it. That replaces any deadline of `manager`, which a negative timeout keeps. A call with a timeout of its
// own ends at the earlier of the two, and calls that never block take no notice.
//
// A call that times out has cancelled its transfer, as `bufferry_event_cancel` does, and is done with the host
// memory that it borrowed.
//
// Ownership: the caller frees `*limited`, and still `manager`.
// Threads: any.
BufferryError *bufferry_manager_with_deadline(const BufferryManager *manager,
                                              int64_t timeout_ns,
                                              BufferryManager **limited);

// The shape that `bufferry_to_device` gives a literal: the same dimension orders, with 1, 2 and 4 bit elements
// packed, unless the manager's `device_layout` chooses otherwise.
//
// Ownership: the caller frees `*device_shape`.
// Threads: any.
BufferryError *bufferry_manager_device_shape(const BufferryManager *manager,
                                             const BufferryShape *host_shape,
                                             BufferryShape **device_shape);

// Frees idle staging and pooled memory. `freed`, which may be null, gets the bytes. On CUDA this may wait for
// the device.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_manager_trim(const BufferryManager *manager, size_t *freed);

// Refuses new work, closes the feeds, fails parked work, and waits for the rest. After a timeout it may be
// called again.
//
// Ownership: borrows; the manager must still be freed.
// Threads: any.
BufferryError *bufferry_manager_shutdown(const BufferryManager *manager, int64_t timeout_ns);

// Frees a manager without waiting. Its work goes on, and its buffers stay valid.
//
// Ownership: takes `manager`.
// Threads: exclusive use of `manager`.
void bufferry_manager_free(BufferryManager *manager);

// An event for the work that is now on `stream`, the runtime's own included.
//
// Ownership: the caller frees `*event`.
// Threads: any.
BufferryError *bufferry_event_record(const BufferryManager *manager,
                                     const BufferryStream *stream,
                                     BufferryEvent **event);

// An event for the work that a runtime's `CUevent` stands for now. That was last recorded outside any graph capture.
// On the host, `raw` can only come from `bufferry_event_export`.
//
// Ownership: borrows; `raw` may be destroyed or recorded anew at once. The caller frees `*event`.
// Threads: any.
BufferryError *bufferry_event_adopt(const BufferryManager *manager, uint64_t raw, BufferryEvent **event);

// Records a backend event on the manager's device that follows `event`, for a runtime to wait on. On CUDA `*raw` is
// the `CUevent`. It tells of order, not outcome. The call blocks and refuses as `bufferry_event_hold_back` does.
//
// Ownership: `*raw` lives until the caller frees `*exported`, and nobody else may record it.
// Threads: any.
BufferryError *bufferry_event_export(const BufferryManager *manager,
                                     const BufferryEvent *event,
                                     uint64_t *raw,
                                     BufferryExportedEvent **exported);

// Destroys the backend event. The waits for it that have been issued still hold.
//
// Ownership: takes `exported`.
// Threads: exclusive use of `exported`.
void bufferry_exported_event_free(BufferryExportedEvent *exported);

// A buffer of exactly this shape and these layouts. Its leaves cannot be read until something writes them.
// If the pool is full, it waits for freed memory that is still in use.
//
// Ownership: the caller frees `*buffer`.
// Threads: any.
BufferryError *bufferry_buffer_allocate(const BufferryManager *manager,
                                        const BufferryShape *shape,
                                        BufferryBuffer **buffer);

// As `bufferry_buffer_allocate`, and then every byte is set to zero. This is how a cache or an arena starts.
//
// Ownership: the caller frees `*buffer`.
// Threads: any.
BufferryError *bufferry_buffer_allocate_zeroed(const BufferryManager *manager,
                                               const BufferryShape *shape,
                                               BufferryBuffer **buffer);

// The shape of a part, with the layouts that the device holds it in.
//
// Ownership: the caller frees `*shape`.
// Threads: any.
BufferryError *bufferry_buffer_shape(const BufferryBuffer *buffer, const BufferryPart *part, BufferryShape **shape);

// Fills `info`.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_buffer_info(const BufferryBuffer *buffer, const BufferryPart *part, BufferryBufferInfo *info);

// Waits for the sizes of a part's dynamic leaves, and gives the static shape that they make.
//
// Ownership: the caller frees `*shape`.
// Threads: any.
BufferryError *bufferry_buffer_current_shape(const BufferryManager *manager,
                                             const BufferryBuffer *buffer,
                                             const BufferryPart *part,
                                             BufferryShape **shape);

// The event that says when a part holds its data. It has already failed if a leaf cannot be read.
//
// Ownership: the caller frees `*event`.
// Threads: any.
BufferryError *bufferry_buffer_event(const BufferryBuffer *buffer, const BufferryPart *part, BufferryEvent **event);

// Blocks until all work so far on a part, its readers too, has reached its streams. A launch that donates it or writes
// it in place then gets no `BUFFERRY_NOT_RECORDED`.
//
// Ownership: borrows.
// Threads: exclusive use of `part`.
BufferryError *bufferry_buffer_wait_recorded(BufferryBuffer *buffer, const BufferryPart *part, int64_t timeout_ns);

// Gives a row-major array `rank` other dimensions, with no copy. Its work and its events stay.
//
// Ownership: borrows.
// Threads: exclusive use of `buffer`.
BufferryError *bufferry_buffer_reshape(BufferryBuffer *buffer, const size_t *dimensions, size_t rank);

// Makes an array one of any type and layout that has as many bytes, with no copy. Its work and its events stay.
//
// Ownership: borrows.
// Threads: exclusive use of `buffer`.
BufferryError *bufferry_buffer_bitcast(BufferryBuffer *buffer, const BufferryShape *shape);

// Moves the subtree at `index` into a buffer of its own, without copying. `buffer` keeps its shape, and refuses
// any use of those leaves.
//
// Ownership: the caller frees `*taken`, and still `buffer`.
// Threads: exclusive use of `buffer`.
BufferryError *bufferry_buffer_take(BufferryBuffer *buffer, const size_t *index, size_t depth, BufferryBuffer **taken);

// Swaps the subtree at `index`, taken or not, with `other`, which has the same shape and layouts.
//
// Ownership: borrows.
// Threads: exclusive use of `buffer` and `other`.
BufferryError *bufferry_buffer_swap(BufferryBuffer *buffer, const size_t *index, size_t depth, BufferryBuffer *other);

// Moves the leaves of `count` buffers into one tuple, without copying.
//
// Ownership: the caller frees `*tuple`, and still each element, whose leaves are taken.
// Threads: exclusive use of the elements.
BufferryError *bufferry_buffer_tuple(const BufferryManager *manager,
                                     BufferryBuffer *const *elements,
                                     size_t count,
                                     BufferryBuffer **tuple);

// Makes every leaf read-only for good: an overwrite or a donation is refused.
//
// Ownership: borrows.
// Threads: exclusive use of `buffer`.
BufferryError *bufferry_buffer_freeze(BufferryBuffer *buffer);

// Frees a buffer without waiting. Its memory is reused once the work that touches it has stopped.
//
// Ownership: takes `buffer`.
// Threads: exclusive use of `buffer`.
void bufferry_buffer_free(BufferryBuffer *buffer);

// Allocates a buffer and starts to fill it. It can be used at once: whatever reads it waits, and gets any failure.
//
// With a null `release` the call is done with the host memory when it returns, and may block if that is larger
// than the staging memory, or if the pool is full. Otherwise it never blocks, and pinned memory goes by direct DMA.
// On a full pool it then takes freed memory that is still in use and waits its turn for it, or gives
// `BUFFERRY_OUT_OF_MEMORY` if no such block is large enough.
//
// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees `*buffer`.
// Threads: any.
BufferryError *bufferry_to_device(const BufferryManager *manager,
                                  const BufferryLiteral *literal,
                                  BufferryRelease release,
                                  void *user_data,
                                  BufferryBuffer **buffer);

// Starts to overwrite a part of a buffer, after all earlier work on it. The layouts may differ. `release` is as
// in `bufferry_to_device`. `done` may be null, since a later failure also goes to the leaves.
//
// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees `*done`.
// Threads: exclusive use of `part`.
BufferryError *bufferry_to_device_into(const BufferryManager *manager,
                                       const BufferryLiteral *literal,
                                       BufferryRelease release,
                                       void *user_data,
                                       BufferryBuffer *buffer,
                                       const BufferryPart *part,
                                       BufferryEvent **done);

// Waits for a part's data, and returns it in new host memory, in the device's dimension order.
//
// Ownership: the caller frees `*owned`.
// Threads: any.
BufferryError *bufferry_from_device(const BufferryManager *manager,
                                    const BufferryBuffer *buffer,
                                    const BufferryPart *part,
                                    BufferryOwnedLiteral **owned);

// Waits for a part's data, and writes it in the literal's own layout. Gaps between strides stay untouched.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_from_device_into(const BufferryManager *manager,
                                         const BufferryBuffer *buffer,
                                         const BufferryPart *part,
                                         const BufferryLiteral *literal);

// Like `bufferry_from_device_into`, but never blocks. The data is there once `*done` has succeeded. Pinned memory
// goes by direct DMA only if there is a `release`, since nothing else can say that a lost device may still write it.
//
// Ownership: the host memory is the transfer's until `*done` has an outcome. After `BUFFERRY_DEVICE_LOST`, wait for
// `release` too, if there is one. The caller frees `*done`.
// Threads: any.
BufferryError *bufferry_from_device_async(const BufferryManager *manager,
                                          const BufferryBuffer *buffer,
                                          const BufferryPart *part,
                                          const BufferryLiteral *literal,
                                          BufferryRelease release,
                                          void *user_data,
                                          BufferryEvent **done);

// Like `bufferry_from_device`, but never blocks. It takes no host memory while it waits for a promised buffer.
//
// Ownership: the caller frees `*download`, and may free `buffer` at once.
// Threads: any.
BufferryError *bufferry_download_begin(const BufferryManager *manager,
                                       const BufferryBuffer *buffer,
                                       const BufferryPart *part,
                                       BufferryDownload **download);

// The event that has the download's outcome, and can cancel it.
//
// Ownership: the caller frees `*done`.
// Threads: any.
BufferryError *bufferry_download_event(const BufferryDownload *download, BufferryEvent **done);

// Waits for the value, and hands it out, once. After a timeout the download goes on.
//
// Ownership: the caller frees `*owned`, and still `download`.
// Threads: exclusive use of `download`.
BufferryError *bufferry_download_take(BufferryDownload *download, int64_t timeout_ns, BufferryOwnedLiteral **owned);

// Frees a download and any value that it has. If that is yet to come, it is cancelled once nothing has its event.
//
// Ownership: takes `download`.
// Threads: exclusive use of `download`.
void bufferry_download_free(BufferryDownload *download);

// Starts to copy a part to a new buffer of the same shape on the device of `to_manager`, which may be `manager`.
// It never blocks, and treats a full pool as `bufferry_to_device` does with a `release`.
//
// Ownership: the caller frees `*copy`.
// Threads: any.
BufferryError *bufferry_copy(const BufferryManager *manager,
                             const BufferryBuffer *buffer,
                             const BufferryPart *part,
                             const BufferryManager *to_manager,
                             BufferryBuffer **copy);

// As `bufferry_copy`. `options` may be null.
//
// Ownership: an adopted or borrowed stream is kept until the copy has an outcome. The caller frees `*copy`.
// Threads: any.
BufferryError *bufferry_copy_with_options(const BufferryManager *manager,
                                          const BufferryBuffer *buffer,
                                          const BufferryPart *part,
                                          const BufferryManager *to_manager,
                                          const BufferryCopyOptions *options,
                                          BufferryBuffer **copy);

// Starts to copy a part over another, which may be of the same buffer if they share no byte. Devices, layouts and
// kinds of memory may differ. It never blocks. `done` may be null.
//
// Ownership: the caller frees `*done`.
// Threads: exclusive use of `to_part`.
BufferryError *bufferry_copy_into(const BufferryManager *manager,
                                  const BufferryBuffer *buffer,
                                  const BufferryPart *part,
                                  const BufferryManager *to_manager,
                                  BufferryBuffer *to_buffer,
                                  const BufferryPart *to_part,
                                  BufferryEvent **done);

// As `bufferry_copy_into`. `options` may be null.
//
// Ownership: an adopted or borrowed stream is kept until the copy has an outcome. The caller frees `*done`.
// Threads: exclusive use of `to_part`.
BufferryError *bufferry_copy_into_with_options(const BufferryManager *manager,
                                               const BufferryBuffer *buffer,
                                               const BufferryPart *part,
                                               const BufferryManager *to_manager,
                                               BufferryBuffer *to_buffer,
                                               const BufferryPart *to_part,
                                               const BufferryCopyOptions *options,
                                               BufferryEvent **done);

// Makes `function` do this manager's copies from a device of the platform `from` to another of `to`. Each is `host` or
// `cuda`. The newest function for a pair wins, and the source's manager over the destination's. `release` may be
// null, and its `may_be_in_use` is always false.
//
// Ownership: `user_data` lasts until `release`, which follows the freeing of the manager and of what was made from
// it. It runs on whichever thread lets go last.
// Threads: any.
BufferryError *bufferry_register_copy(const BufferryManager *manager,
                                      const char *from,
                                      const char *to,
                                      BufferryCopyFunction function,
                                      BufferryRelease release,
                                      void *user_data);

// A buffer of exactly this shape that can be given to consumers at once. They park, holding no stream and no staging,
// until the producer has finished the leaves that they read. It blocks only as `bufferry_buffer_allocate` does.
//
// Ownership: the caller frees `*buffer` and `*producer`.
// Threads: any.
BufferryError *bufferry_promise(const BufferryManager *manager,
                                const BufferryShape *shape,
                                BufferryBuffer **buffer,
                                BufferryProducer **producer);

// Starts to upload a subtree, and finishes it. `release` and `done` are as in `bufferry_to_device_into`.
//
// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees `*done`.
// Threads: exclusive use of `producer`.
BufferryError *bufferry_producer_fill(BufferryProducer *producer,
                                      const size_t *index,
                                      size_t depth,
                                      const BufferryLiteral *literal,
                                      BufferryRelease release,
                                      void *user_data,
                                      BufferryEvent **done);

// Starts to upload the `size` bytes at `data` to `offset` among one leaf's bytes on the device. Writes may come in any
// order, and may overlap. `release` and `done` are as in `bufferry_to_device_into`.
//
// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees `*done`.
// Threads: exclusive use of `producer`.
BufferryError *bufferry_producer_write(BufferryProducer *producer,
                                       const size_t *index,
                                       size_t depth,
                                       size_t offset,
                                       const void *data,
                                       size_t size,
                                       BufferryRelease release,
                                       void *user_data,
                                       BufferryEvent **done);

// Finishes a subtree's leaves. Padding that was left out becomes zeros, and so does a leaf that `index` itself names,
// if nothing was written to it. If any other byte is missing, it is refused and finishes nothing.
//
// Ownership: borrows.
// Threads: exclusive use of `producer`.
BufferryError *bufferry_producer_finish(BufferryProducer *producer, const size_t *index, size_t depth);

// Finishes a subtree's leaves, of which all bytes that nothing has written become zeros.
//
// Ownership: borrows.
// Threads: exclusive use of `producer`.
BufferryError *bufferry_producer_finish_with_zeros(BufferryProducer *producer, const size_t *index, size_t depth);

// Fails a subtree's leaves, as `bufferry_launch_fail` does a launch's outputs.
//
// Ownership: borrows.
// Threads: exclusive use of `producer`.
BufferryError *bufferry_producer_fail(BufferryProducer *producer,
                                      const size_t *index,
                                      size_t depth,
                                      const char *message);

// Makes its uploads without a `release` give up once `timeout_ns` have passed from now, or never if that is negative.
// Until this is called, it has the deadline of the manager handle that made it.
//
// Ownership: borrows.
// Threads: exclusive use of `producer`.
BufferryError *bufferry_producer_set_deadline(BufferryProducer *producer, int64_t timeout_ns);

// Frees a producer. Its uploads go on, and the leaves that it has not finished fail with `BUFFERRY_PRODUCER_FAILED`.
//
// Ownership: takes `producer`.
// Threads: exclusive use of `producer`.
void bufferry_producer_free(BufferryProducer *producer);

// Runs `body` on the calling thread, and then waits for every transfer that it began through its scope. The error is
// `body`'s, or else that of the first of them that failed. `label` names the step for profilers.
//
// At the manager handle's deadline it cancels those transfers, and waits only until they have let go of what they
// borrowed.
//
// Ownership: the host memory of those transfers is the caller's again on return, after any error too.
// Threads: any.
BufferryError *bufferry_scope(const BufferryManager *manager,
                              const char *label,
                              BufferryScopeBody body,
                              void *user_data);

// As `bufferry_to_device` with a `release`, within a scope.
//
// Ownership: the host memory stays unchanged until the scope has ended. The caller frees `*buffer`.
// Threads: any.
BufferryError *bufferry_scope_to_device(const BufferryScope *scope,
                                        const BufferryLiteral *literal,
                                        BufferryBuffer **buffer);

// As `bufferry_to_device_into` with a `release`, within a scope. `done` may be null.
//
// Ownership: the host memory stays unchanged until the scope has ended. The caller frees `*done`.
// Threads: exclusive use of `part`.
BufferryError *bufferry_scope_to_device_into(const BufferryScope *scope,
                                             const BufferryLiteral *literal,
                                             BufferryBuffer *buffer,
                                             const BufferryPart *part,
                                             BufferryEvent **done);

// As `bufferry_from_device_async`, within a scope. `done` may be null. A download that is refused, or has already
// failed, gives its error here, and is the scope's failure too.
//
// Ownership: the host memory is the transfer's until the scope has ended. The caller frees `*done`.
// Threads: any.
BufferryError *bufferry_scope_from_device_into(const BufferryScope *scope,
                                               const BufferryBuffer *buffer,
                                               const BufferryPart *part,
                                               const BufferryLiteral *literal,
                                               BufferryEvent **done);

// As `bufferry_download_begin`, within a scope. Errors are as in `bufferry_scope_from_device_into`.
//
// Ownership: the caller frees `*download`, which may outlast the scope.
// Threads: any.
BufferryError *bufferry_scope_download(const BufferryScope *scope,
                                       const BufferryBuffer *buffer,
                                       const BufferryPart *part,
                                       BufferryDownload **download);

// Makes the scope also wait for other work, such as a launch or a copy, and report its failure. It never cancels that.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_scope_watch(const BufferryScope *scope, const BufferryEvent *event);

// Plans transfers between host memory of one static shape and buffers of another, which may differ from it in
// layout alone. If `host_shape` is null, the host has the device's dimension orders.
//
// Ownership: the caller frees `*prepared`.
// Threads: any.
BufferryError *bufferry_prepare(const BufferryManager *manager,
                                const BufferryShape *host_shape,
                                const BufferryShape *device_shape,
                                BufferryPrepared **prepared);

// As `bufferry_prepare`, for shapes that may also differ in their floating-point types. Those are then cast each
// way, as `BufferryLiteral.cast` says.
//
// Ownership: the caller frees `*prepared`.
// Threads: any.
BufferryError *bufferry_prepare_cast(const BufferryManager *manager,
                                     const BufferryShape *host_shape,
                                     const BufferryShape *device_shape,
                                     BufferryPrepared **prepared);

// A second handle on the same plan, with a deadline as `bufferry_manager_with_deadline` sets one.
//
// Ownership: the caller frees `*limited`, and still `prepared`.
// Threads: any.
BufferryError *bufferry_prepared_with_deadline(const BufferryPrepared *prepared,
                                               int64_t timeout_ns,
                                               BufferryPrepared **limited);

// Starts to overwrite a buffer of the prepared shape, and is done with the host memory when it returns.
//
// Ownership: borrows.
// Threads: exclusive use of `buffer`.
BufferryError *bufferry_prepared_to_device(const BufferryPrepared *prepared,
                                           const void *const *leaves,
                                           BufferryBuffer *buffer);

// As `bufferry_prepared_to_device`, for a part that has the prepared shape.
//
// Ownership: borrows.
// Threads: exclusive use of `part`.
BufferryError *bufferry_prepared_to_part(const BufferryPrepared *prepared,
                                         const void *const *leaves,
                                         BufferryBuffer *buffer,
                                         const BufferryPart *part);

// Downloads a buffer of the prepared shape. With a null `done` it waits for the data, and otherwise never blocks.
//
// Ownership: the host memory is the transfer's until `*done` has an outcome; the array of pointers is only
// borrowed. The caller frees `*done`.
// Threads: any.
BufferryError *bufferry_prepared_from_device(const BufferryPrepared *prepared,
                                             const BufferryBuffer *buffer,
                                             void *const *leaves,
                                             BufferryEvent **done);

// As `bufferry_prepared_from_device`, for a part that has the prepared shape.
//
// Ownership: as there. The caller frees `*done`.
// Threads: any.
BufferryError *bufferry_prepared_from_part(const BufferryPrepared *prepared,
                                           const BufferryBuffer *buffer,
                                           const BufferryPart *part,
                                           void *const *leaves,
                                           BufferryEvent **done);

// Frees a plan. Its transfers go on.
//
// Ownership: takes `prepared`.
// Threads: exclusive use of `prepared`.
void bufferry_prepared_free(BufferryPrepared *prepared);

// A group of `count` devices, at least one, whose managers each have these `options`, which may be null. A device
// may be named more than once.
//
// Ownership: the caller frees `*group`, and still each device.
// Threads: any.
BufferryError *bufferry_group_new(BufferryDevice *const *devices,
                                  size_t count,
                                  const BufferryManagerOptions *options,
                                  BufferryGroup **group);

// A second handle on the same group, with a deadline as `bufferry_manager_with_deadline` sets one.
//
// Ownership: the caller frees `*limited`, and still `group`.
// Threads: any.
BufferryError *bufferry_group_with_deadline(const BufferryGroup *group, int64_t timeout_ns, BufferryGroup **limited);

// A handle on the manager of the device at `position`, for all other work on its buffers, and to shut it down.
//
// Ownership: the caller frees `*manager`.
// Threads: any.
BufferryError *bufferry_group_manager(const BufferryGroup *group, size_t position, BufferryManager **manager);

// Frees a group without waiting. Its work goes on, and its buffers and managers stay valid.
//
// Ownership: takes `group`.
// Threads: exclusive use of `group`.
void bufferry_group_free(BufferryGroup *group);

// Allocates a buffer on each of the group's `count` devices, and starts to fill it with its shard. Where an axis does
// not divide evenly, the first shards are one longer. `release` is as in `bufferry_to_device`.
//
// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees each shard's `buffer`.
// Threads: any.
BufferryError *bufferry_to_devices(const BufferryGroup *group,
                                   const BufferryLiteral *literal,
                                   BufferrySharding sharding,
                                   BufferryRelease release,
                                   void *user_data,
                                   BufferryBufferView *shards,
                                   size_t count);

// Starts to overwrite `count` shards, whose lengths along the axis add up to the literal's. With a null `release` it
// also waits for earlier work on them. `done` is null, or has room for an event for each shard.
//
// Ownership: the host memory stays unchanged until `release`, if there is one. The caller frees each event.
// Threads: exclusive use of each shard's `part`.
BufferryError *bufferry_to_devices_into(const BufferryGroup *group,
                                        const BufferryLiteral *literal,
                                        BufferrySharding sharding,
                                        BufferryRelease release,
                                        void *user_data,
                                        const BufferryBufferView *shards,
                                        size_t count,
                                        BufferryEvent **done);

// Waits for `count` shards, and returns the value that they make up in new host memory. Of replicas it reads only
// the first.
//
// Ownership: the caller frees `*owned`.
// Threads: any.
BufferryError *bufferry_from_devices(const BufferryGroup *group,
                                     const BufferryBufferView *shards,
                                     size_t count,
                                     BufferrySharding sharding,
                                     BufferryOwnedLiteral **owned);

// As `bufferry_from_devices`, in the literal's own layout. If one shard fails, the others are cancelled, and some of
// the literal may have been written.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_from_devices_into(const BufferryGroup *group,
                                          const BufferryBufferView *shards,
                                          size_t count,
                                          BufferrySharding sharding,
                                          const BufferryLiteral *literal);

// Opens a safetensors file, an index of shards (`*.json`), a folder that holds either, or a stored literal. It reads
// and checks every header, and no tensor. A path need not be UTF-8.
//
// Ownership: the caller frees `*checkpoint`.
// Threads: any.
BufferryError *bufferry_checkpoint_open(const char *path, BufferryCheckpoint **checkpoint);

// Fills `info`.
//
// Ownership: its shape lives as long as `checkpoint`.
// Threads: any.
BufferryError *bufferry_checkpoint_info(const BufferryCheckpoint *checkpoint, BufferryCheckpointInfo *info);

// Fills `info` for the tensor at `position`. They come shard by shard, in the order of their bytes.
//
// Ownership: its name, shape and path live as long as `checkpoint`.
// Threads: any.
BufferryError *bufferry_checkpoint_tensor(const BufferryCheckpoint *checkpoint,
                                          size_t position,
                                          BufferryTensorInfo *info);

// The position of the tensor whose name is these `size` bytes, found in constant time, or `BUFFERRY_NOT_FOUND`.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_checkpoint_position(const BufferryCheckpoint *checkpoint,
                                            const char *name,
                                            size_t size,
                                            size_t *position);

// The entry of the metadata at `position`, in the order of their keys. Where two shards have the same key, the first
// one's value counts.
//
// Ownership: its key and value live as long as `checkpoint`.
// Threads: any.
BufferryError *bufferry_checkpoint_metadata(const BufferryCheckpoint *checkpoint,
                                            size_t position,
                                            BufferryMetadata *entry);

// Frees a checkpoint. Its loads go on, and its files are closed after the last of them.
//
// Ownership: takes `checkpoint`.
// Threads: exclusive use of `checkpoint`.
void bufferry_checkpoint_free(BufferryCheckpoint *checkpoint);

// Starts to load `count` entries, at least one, on any number of devices. The files are read once, in order, and each
// leaf is ready as soon as its own tensor has landed. A tensor that fails spoils only its own leaves. Where entries
// overlap in a buffer, they are written in their order. `options` may be null.
//
// `buffers` has a place for each entry, which gets its new buffer or else null. It may be null if no entry is for new
// memory. The buffers can be used at once. The call blocks only as `bufferry_buffer_allocate` does.
//
// `done`, which may be null, has the first failure once every tensor has had its turn, and can be cancelled. If the
// load is still reading after `timeout_ns`, it is cancelled, and `*done` has `BUFFERRY_TIMED_OUT`.
//
// Ownership: the caller frees each new buffer, and `*done`. `user_data` lasts as `BufferryOnProgress` says.
// Threads: exclusive use of each entry's `part`.
BufferryError *bufferry_load(const BufferryCheckpoint *checkpoint,
                             const BufferryLoadEntry *entries,
                             size_t count,
                             const BufferryLoadOptions *options,
                             int64_t timeout_ns,
                             BufferryBuffer **buffers,
                             BufferryEvent **done);

// Creates new files, and starts to fill them from `count` entries, at least one, on any number of devices. It waits
// for no buffer. `path` keeps its earlier checkpoint until the new one is whole and on disk, also if the process is
// killed. Null `options` give one safetensors file.
//
// `released`, which may be null, says when the buffers have been read. Later writes to them wait for that by
// themselves. `durable` says when the new checkpoint is in place and on disk. Until it is in place, cancelling
// `*durable` leaves the earlier one. So does the end of `timeout_ns`, after which it has `BUFFERRY_TIMED_OUT`.
//
// Ownership: the caller frees both events, and may free the buffers at once. `user_data` lasts as
// `BufferryOnProgress` says.
// Threads: any.
BufferryError *bufferry_save(const char *path,
                             const BufferrySaveEntry *entries,
                             size_t count,
                             const BufferrySaveOptions *options,
                             int64_t timeout_ns,
                             BufferryEvent **released,
                             BufferryEvent **durable);

// Begins a launch on a stream of the manager's device.
//
// Ownership: the caller frees `*launch`, also after it has ended.
// Threads: any.
BufferryError *bufferry_launch_begin(const BufferryManager *manager,
                                     const BufferryStream *stream,
                                     BufferryLaunch **launch);

// Adds an input: the stream waits for its data, and nothing overwrites or reuses it before the kernel is done.
// `operand`, which may be null, gets its number.
//
// Ownership: borrows; `buffer` may be freed at once.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_read(BufferryLaunch *launch,
                                    const BufferryBuffer *buffer,
                                    const BufferryPart *part,
                                    size_t *operand);

// Adds an output of exactly this shape, in new memory. `operand`, which may be null, gets its number.
//
// Ownership: the launch has the output until `bufferry_launch_take_output`.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_output(BufferryLaunch *launch, const BufferryShape *shape, size_t *operand);

// Adds an output that takes over a subtree's memory and contents, once its readers are done. A part that is a
// reshape or a bitcast of a leaf gives the output that shape. `operand`, which may be null, gets its number.
//
// Ownership: the leaves are taken out of `buffer`, which the caller still frees.
// Threads: exclusive use of `launch` and `buffer`.
BufferryError *bufferry_launch_donate(BufferryLaunch *launch,
                                      BufferryBuffer *buffer,
                                      const BufferryPart *part,
                                      size_t *operand);

// Adds a part that the kernel writes anew where it lies, once earlier work on it is done. That also mends a part
// that has failed. The launch may read or write the buffer's other bytes too. Until it ends, other work on these
// parks. `operand`, which may be null, gets its number.
//
// Ownership: borrows; `buffer` stays the caller's, and may be freed at once.
// Threads: exclusive use of `launch` and `part`.
BufferryError *bufferry_launch_overwrite(BufferryLaunch *launch,
                                         BufferryBuffer *buffer,
                                         const BufferryPart *part,
                                         size_t *operand);

// As `bufferry_launch_overwrite`, for a kernel that also reads the old value, or leaves some of it as it is.
//
// Ownership: borrows; `buffer` stays the caller's, and may be freed at once.
// Threads: exclusive use of `launch` and `part`.
BufferryError *bufferry_launch_update(BufferryLaunch *launch,
                                      BufferryBuffer *buffer,
                                      const BufferryPart *part,
                                      size_t *operand);

// Where each of an operand's `count` leaves starts. One with no bytes is at 0. For a region with gaps that is its
// first element, and the kernel also needs `bufferry_launch_byte_strides` or `bufferry_launch_runs`.
//
// Ownership: the addresses are for this launch's kernel alone.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_addresses(BufferryLaunch *launch, size_t operand, uint64_t *addresses, size_t count);

// The bytes between neighbours on each of an array's `rank` axes, from its address. Where there is no such distance,
// as for tiles, packed elements and most lists of indices, it gives `BUFFERRY_UNSUPPORTED`.
//
// Ownership: borrows.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_byte_strides(BufferryLaunch *launch,
                                            size_t operand,
                                            ptrdiff_t *byte_strides,
                                            size_t rank);

// The runs of an array's bytes. One after another, they are an array of its shape. The first `capacity` go to
// `runs`, and `count` gets how many there are, which is at most 1 unless the operand is a region with gaps.
//
// Ownership: the addresses are for this launch's kernel alone.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_runs(BufferryLaunch *launch,
                                    size_t operand,
                                    BufferryRun *runs,
                                    size_t capacity,
                                    size_t *count);

// The address from which compiled code walks an operand: an array's own, or a tuple's index table, which holds
// one 64-bit address for each element. A buffer's tables are written on first use, and the stream waits for them.
//
// Ownership: the address is for this launch's kernel alone.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_root_address(BufferryLaunch *launch, size_t operand, uint64_t *address);

// The event that will define all that the launch writes. It fails if the kernel or one of the inputs does. Ask for it
// before the launch ends.
//
// Ownership: the caller frees `*event`.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_event(BufferryLaunch *launch, BufferryEvent **event);

// Hands out an output, once. Before the launch ends, its consumers park until then. After a cancellation, it
// gives a donated input back as it was.
//
// Ownership: the caller frees `*buffer`.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_take_output(BufferryLaunch *launch, size_t operand, BufferryBuffer **buffer);

// Ends the launch, and records the event that defines its outputs. The work enqueued on the stream meanwhile must
// write every byte of each new output and overwritten part. It reads only operands, and writes only outputs and the
// parts that it overwrites or updates, without their gaps.
//
// Ownership: borrows.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_commit(BufferryLaunch *launch);

// Ends a launch whose kernel could not be run. Whatever reads what it was to write gets
// `BUFFERRY_PRODUCER_FAILED`, with this message, in which what cannot be printed is escaped.
//
// Ownership: borrows.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_fail(BufferryLaunch *launch, const char *message);

// Ends a launch that has enqueued nothing. Its donated inputs can then be taken, and swapped back into place.
// What it was to write in place keeps its old value.
//
// Ownership: borrows.
// Threads: exclusive use of `launch`.
BufferryError *bufferry_launch_cancel(BufferryLaunch *launch);

// Frees a launch, and the outputs that were not taken. If it has not ended, its outputs fail.
//
// Ownership: takes `launch`.
// Threads: exclusive use of `launch`.
void bufferry_launch_free(BufferryLaunch *launch);

// Binds an upload to a part of the prepared shape. It takes pinned memory for all of that, and enqueues nothing. Its
// blocking calls have the deadline of `prepared`. A leaf in host memory is refused, and so is a region of more than
// 65,536 runs.
//
// Ownership: the caller frees `*upload`, which keeps the part's memory alive.
// Threads: exclusive use of `part`.
BufferryError *bufferry_bind_upload(const BufferryPrepared *prepared,
                                    BufferryBuffer *buffer,
                                    const BufferryPart *part,
                                    BufferryBoundUpload **upload);

// As `bufferry_bind_upload`, for a download. Nothing need have written the part yet.
//
// Ownership: the caller frees `*download`, which keeps the part's memory alive.
// Threads: any.
BufferryError *bufferry_bind_download(const BufferryPrepared *prepared,
                                      const BufferryBuffer *buffer,
                                      const BufferryPart *part,
                                      BufferryBoundDownload **download);

// Puts the upload's copies on `raw`, which may be capturing a graph, and nothing else: no event, wait, allocation or
// query. On CUDA that is a `CUstream` of the device, which need not be adopted. On the host it can only come from
// `bufferry_stream_raw`. After an error some copies may be there, so give up the capture, or fail the launch.
//
// Each time that the copies run, at once or in a replay, they must be part of the work of a launch that has named the
// binding: they are put on its stream after that, and before it ends.
//
// Ownership: borrows. `upload` must outlast each launch of a graph that has its copies, but not that launch's work.
// Threads: any, but no other thread adds work to `raw` meanwhile.
BufferryError *bufferry_bound_upload_enqueue(const BufferryBoundUpload *upload, uint64_t raw);

// As `bufferry_bound_upload_enqueue`.
//
// Ownership: as there.
// Threads: as there.
BufferryError *bufferry_bound_download_enqueue(const BufferryBoundDownload *download, uint64_t raw);

// Waits for the replays that still read the staging, and writes it from one pointer for each leaf, changing layouts
// and types as planned. Later replays all upload this value, until the next fill.
//
// Ownership: borrows.
// Threads: exclusive use of `upload`.
BufferryError *bufferry_bound_upload_fill(BufferryBoundUpload *upload, const void *const *leaves);

// Waits for the latest replay, and writes its value to one pointer for each leaf, changing layouts and types as
// planned.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_bound_download_read(const BufferryBoundDownload *download, void *const *leaves);

// Blocks until every replay so far has stopped, whatever its outcome. It is refused, as a fill is, while a launch that
// named the binding has not ended.
//
// Ownership: borrows.
// Threads: exclusive use of `upload`.
BufferryError *bufferry_bound_upload_wait(BufferryBoundUpload *upload, int64_t timeout_ns);

// Blocks until the latest replay has an outcome, and returns it. It is refused, as a read is, before the first replay
// and while a launch that named the binding has not ended.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_bound_download_wait(const BufferryBoundDownload *download, int64_t timeout_ns);

// Makes a fill give up once `timeout_ns` have passed from now, or never if that is negative. Until this is called,
// it has the deadline of its plan.
//
// Ownership: borrows.
// Threads: exclusive use of `upload`.
BufferryError *bufferry_bound_upload_set_deadline(BufferryBoundUpload *upload, int64_t timeout_ns);

// Makes a read give up once `timeout_ns` have passed from now, or never if that is negative. Until this is called,
// it has the deadline of its plan.
//
// Ownership: borrows.
// Threads: exclusive use of `download`.
BufferryError *bufferry_bound_download_set_deadline(BufferryBoundDownload *download, int64_t timeout_ns);

// Says that the launch's work includes a bound upload that has been filled, in a graph or enqueued directly. The part
// is the one that was bound. It is overwritten as by `bufferry_launch_overwrite`, unless other operands of the launch
// already write all of it. `operand`, which may be null, gets its number.
//
// Ownership: borrows; `buffer` stays the caller's.
// Threads: exclusive use of `launch` and `part`.
BufferryError *bufferry_launch_replay_upload(BufferryLaunch *launch,
                                             const BufferryBoundUpload *upload,
                                             BufferryBuffer *buffer,
                                             const BufferryPart *part,
                                             size_t *operand);

// Says that the launch's work includes a bound download, whose outcome is then the launch's. The part is the one that
// was bound, and is read as by `bufferry_launch_read`. To download what the launch itself writes, name the write
// first. `operand`, which may be null, gets its number.
//
// Ownership: borrows; `buffer` stays the caller's.
// Threads: exclusive use of `launch` and `download`.
BufferryError *bufferry_launch_replay_download(BufferryLaunch *launch,
                                               BufferryBoundDownload *download,
                                               const BufferryBuffer *buffer,
                                               const BufferryPart *part,
                                               size_t *operand);

// Frees a binding without waiting. Its memory is not reused before the launches that named it have stopped.
//
// Ownership: takes `upload`.
// Threads: exclusive use of `upload`.
void bufferry_bound_upload_free(BufferryBoundUpload *upload);

// As `bufferry_bound_upload_free`.
//
// Ownership: takes `download`.
// Threads: exclusive use of `download`.
void bufferry_bound_download_free(BufferryBoundDownload *download);

// A buffer over the caller's memory, which holds a value of exactly this shape: now, or if `ready` is not null,
// once the work now on that stream is done. `addresses` has one entry for each of the `count` leaves, in the kind of
// memory that its layout names. That of a leaf with no bytes is ignored.
//
// The buffer has the memory to itself. Until `release`, nothing else may read or write it, unless the caller orders
// that with all of the buffer's work. So no two leaves or imports may overlap. Only a frozen buffer may share its
// memory, and only with readers.
//
// Ownership: the memory is the library's until `release`, which follows the last handle on it and all work. With a
// null `release`, `bufferry_reclaim` waits for that point. The caller frees `*buffer`.
// Threads: any.
BufferryError *bufferry_import(const BufferryManager *manager,
                               const BufferryShape *shape,
                               const uint64_t *addresses,
                               size_t count,
                               const BufferryStream *ready,
                               BufferryRelease release,
                               void *user_data,
                               BufferryBuffer **buffer);

// As `bufferry_import`, for memory that holds its value once the work of `ready` has stopped. That gives the order,
// not the outcome. The call blocks and refuses as `bufferry_event_hold_back` does.
//
// Ownership: as there. The caller frees `*buffer`.
// Threads: any.
BufferryError *bufferry_import_after(const BufferryManager *manager,
                                     const BufferryShape *shape,
                                     const uint64_t *addresses,
                                     size_t count,
                                     const BufferryEvent *ready,
                                     BufferryRelease release,
                                     void *user_data,
                                     BufferryBuffer **buffer);

// Pins writable host memory where it is, so that transfers with a release callback need no staging for it.
//
// The memory stays the caller's to use, except while a transfer has it. If it is also given to `bufferry_import`,
// that buffer has it to itself. Each of several devices may pin the very same range.
//
// Ownership: the memory stays allocated until `release`, which follows the freeing of `*pin` and the last copy.
// With a null `release`, `bufferry_reclaim` waits for that point.
// Threads: any.
BufferryError *bufferry_pin(const BufferryDevice *device,
                            void *data,
                            size_t size,
                            BufferryRelease release,
                            void *user_data,
                            BufferryPin **pin);

// As `bufferry_pin`, for memory that is only uploaded from, such as a read-only mapping of a file. A download into it
// is staged.
//
// Ownership: the memory stays allocated until `release`, or `bufferry_reclaim`. The caller frees `*pin`.
// Threads: any.
BufferryError *bufferry_pin_read_only(const BufferryDevice *device,
                                      const void *data,
                                      size_t size,
                                      BufferryRelease release,
                                      void *user_data,
                                      BufferryPin **pin);

// Unpins the memory in the background, once no copy uses it.
//
// Ownership: takes `pin`.
// Threads: exclusive use of `pin`.
void bufferry_pin_free(BufferryPin *pin);

// Blocks until none of the `size` bytes at `address` are held through `bufferry_import` or a pin, on `device` or any
// other. Free their handles first. On success the memory is the caller's again, and after `BUFFERRY_DEVICE_LOST` it
// must be leaked. A callback cannot wait for this, and gets `BUFFERRY_WOULD_DEADLOCK`.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_reclaim(const BufferryDevice *device, uint64_t address, size_t size, int64_t timeout_ns);

// Lends where each of a part's `count` leaves starts, to be read. It does not wait: the data is there when the
// part's `bufferry_buffer_event` says so. A region must be one run of bytes.
//
// Ownership: the addresses are valid until the caller frees `*hold`, even if `buffer` goes first.
// Threads: any.
BufferryError *bufferry_export(const BufferryBuffer *buffer,
                               const BufferryPart *part,
                               uint64_t *addresses,
                               size_t count,
                               BufferryExport **hold);

// Makes the hold outlast the work that is now on `stream`, so that it can be freed without waiting for that.
//
// Ownership: borrows.
// Threads: exclusive use of `hold`.
BufferryError *bufferry_export_note_use(BufferryExport *hold, const BufferryStream *stream);

// As `bufferry_export_note_use` for all work that is now on the device, for when the reader's stream may be gone. A
// background thread waits for that work, which on CUDA spoils a graph capture that is under way.
//
// Ownership: borrows.
// Threads: exclusive use of `hold`.
BufferryError *bufferry_export_note_device_use(BufferryExport *hold);

// Says that the outside reads are over, but for those that were noted.
//
// Ownership: takes `hold`.
// Threads: exclusive use of `hold`.
void bufferry_export_free(BufferryExport *hold);

// A buffer over a DLPack 1.x tensor, or a copy of it. A shared read-only tensor gives a frozen buffer. A copy has
// read the tensor when this returns.
//
// `stream` is the one that the producer was told of: the data is there once the work now on it is done. For CUDA's
// kinds of memory, null means the legacy default stream. For `kDLCPU` it means that the data is there already.
//
// Ownership: takes `tensor`, also on failure, and calls its deleter once, after the last handle and all work: on a
// thread of the library's, or during this or a later import. So hold no lock that any deleter takes, but Python's.
// The caller frees `*buffer`.
// Threads: any.
BufferryError *bufferry_dlpack_import(const BufferryManager *manager,
                                      struct DLManagedTensorVersioned *tensor,
                                      BufferryDLPackFlags flags,
                                      const BufferryStream *stream,
                                      BufferryBuffer **buffer);

// As `bufferry_dlpack_import`, for the struct that has no version. It cannot say whether it may be written, so a
// buffer that shares it is frozen, unless `flags` has `BUFFERRY_DLPACK_WRITABLE`.
//
// Ownership: takes `tensor`, also on failure. The caller frees `*buffer`.
// Threads: any.
BufferryError *bufferry_dlpack_import_legacy(const BufferryManager *manager,
                                             struct DLManagedTensor *tensor,
                                             BufferryDLPackFlags flags,
                                             const BufferryStream *stream,
                                             BufferryBuffer **buffer);

// A DLPack 1.1 tensor of a part that is one static array. A shared one is marked read-only, and is a hold as
// `bufferry_export` gives. A copy is marked as one, and is the consumer's to write. A region with gaps is copied.
//
// `stream` is the consumer's, and is made to wait for the data. If it is null, the call blocks until the data is
// there. Data that has failed is refused. Data behind a launch that has not ended gives a stream
// `BUFFERRY_NOT_RECORDED`, unless `manager` has a deadline: then the call waits for the launch.
//
// The memory outlasts the work that is on `stream` when the deleter runs. For CUDA's kinds of memory, null means the
// legacy default stream. Any other adopted stream may be destroyed once this returns, so the memory then outlasts
// all of the work in the device's context.
//
// Ownership: the consumer calls the deleter of `*tensor` once, on any thread. `buffer` may go first.
// Threads: any.
BufferryError *bufferry_dlpack_export(const BufferryManager *manager,
                                      const BufferryBuffer *buffer,
                                      const BufferryPart *part,
                                      BufferryDLPackFlags flags,
                                      const BufferryStream *stream,
                                      struct DLManagedTensorVersioned **tensor);

// As `bufferry_dlpack_export`, for the struct that has no version. It cannot say that shared memory is read-only, so
// it is a copy, unless `flags` has `BUFFERRY_DLPACK_READ_ONLY`. `BUFFERRY_DLPACK_MUST_SHARE` makes the same promise
// for the consumer, but for a leaf that is not frozen.
//
// Ownership: the consumer calls the deleter of `*tensor` once, on any thread. `buffer` may go first.
// Threads: any.
BufferryError *bufferry_dlpack_export_legacy(const BufferryManager *manager,
                                             const BufferryBuffer *buffer,
                                             const BufferryPart *part,
                                             BufferryDLPackFlags flags,
                                             const BufferryStream *stream,
                                             struct DLManagedTensor **tensor);

// The destructor to give Python's `PyCapsule_New` with an exported tensor. It deletes one that no consumer took,
// which would otherwise hold back its buffer's writers for ever. In a process without Python it does nothing.
//
// Ownership: takes the tensor of `capsule`, if that is still named `dltensor` or `dltensor_versioned`.
// Threads: the one on which Python destroys the capsule.
void bufferry_dlpack_delete_capsule(void *capsule);

// Waits for room in the manager's infeed, and starts an upload as `bufferry_to_device` does. Here and in the other
// calls on a feed, a timeout leaves the queue as it was.
//
// Ownership: the host memory stays unchanged until `release`, if there is one.
// Threads: any.
BufferryError *bufferry_infeed_push(const BufferryManager *manager,
                                    const BufferryLiteral *literal,
                                    BufferryRelease release,
                                    void *user_data,
                                    int64_t timeout_ns);

// Waits for the infeed's oldest value. Its upload may still be running.
//
// Ownership: the caller frees `*buffer`.
// Threads: any.
BufferryError *bufferry_infeed_pop(const BufferryManager *manager, int64_t timeout_ns, BufferryBuffer **buffer);

// Waits for the infeed's oldest value, and shows it to `read` on the calling thread. If that gives an error, the value
// stays the oldest, unless its own upload has failed. Other pops wait meanwhile, so `read` must not make one.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_infeed_pop_with(const BufferryManager *manager,
                                        int64_t timeout_ns,
                                        BufferryReadBuffer read,
                                        void *user_data);

// Refuses further values with `BUFFERRY_CLOSED`, which a pop too gives once it has taken the rest.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_infeed_close(const BufferryManager *manager);

// Waits for room in the manager's outfeed, and starts to download a part, whose data need not be there yet.
//
// Ownership: borrows; `buffer` may be freed at once.
// Threads: any.
BufferryError *bufferry_outfeed_push(const BufferryManager *manager,
                                     const BufferryBuffer *buffer,
                                     const BufferryPart *part,
                                     int64_t timeout_ns);

// Waits for the outfeed's oldest value, and gives it or its producer's failure.
//
// Ownership: the caller frees `*owned`.
// Threads: any.
BufferryError *bufferry_outfeed_pop(const BufferryManager *manager, int64_t timeout_ns, BufferryOwnedLiteral **owned);

// As `bufferry_infeed_close`, for the outfeed.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_outfeed_close(const BufferryManager *manager);

// Lets XLA programs reach the manager's feeds as `name`, through the FFI handlers `BufferryInfeed` and
// `BufferryOutfeed`. It replaces any other manager of that name, and a null `manager` only removes that one.
//
// Ownership: borrows. Freeing the manager's last handle closes its infeed and removes the name. If values are left
// there for programs to take, the name goes at the first attach, or freeing of a manager, after they have.
// Threads: any.
BufferryError *bufferry_feeds_attach(const char *name, const BufferryManager *manager);

// Loads NIXL, starts a thread, and listens. `options` may be null. It blocks while NIXL starts. Without NIXL it gives
// `BUFFERRY_UNAVAILABLE`, and the message has the command that installs it.
//
// Ownership: the caller frees `*endpoint`, and still `manager`.
// Threads: any.
BufferryError *bufferry_endpoint_open(const BufferryManager *manager,
                                      const BufferryEndpointOptions *options,
                                      BufferryEndpoint **endpoint);

// Prints where it listens, such as `127.0.0.1:40123`. The other arguments are as in `bufferry_shape_print`.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_endpoint_address(const BufferryEndpoint *endpoint, char *text, size_t capacity, size_t *length);

// Fills `stats`.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_endpoint_stats(const BufferryEndpoint *endpoint, BufferryEndpointStats *stats);

// Stops listening, refuses new work, and fails its offers and pulls with `BUFFERRY_CLOSED`. It then waits for the reads
// that NIXL still has, which nothing can abort. After a timeout it may be called again.
//
// Ownership: borrows; the endpoint must still be freed.
// Threads: any.
BufferryError *bufferry_endpoint_shutdown(const BufferryEndpoint *endpoint, int64_t timeout_ns);

// Frees an endpoint without waiting. Its offers and pulls go on.
//
// Ownership: takes `endpoint`.
// Threads: exclusive use of `endpoint`.
void bufferry_endpoint_free(BufferryEndpoint *endpoint);

// Reads the ticket in the `size` bytes at `data`, which needs neither an endpoint nor NIXL. One that is cut or damaged
// gives `BUFFERRY_INVALID_ARGUMENT`, and one of another version `BUFFERRY_UNSUPPORTED`.
//
// Ownership: the caller frees `*ticket`.
// Threads: any.
BufferryError *bufferry_ticket_from_bytes(const void *data, size_t size, BufferryTicket **ticket);

// The bytes to send to a receiver. `size`, which may be null, gets how many there are. A null `ticket` has none.
//
// Ownership: they live as long as `ticket`.
// Threads: any.
const void *bufferry_ticket_as_bytes(const BufferryTicket *ticket, size_t *size);

// The shape of what is offered.
//
// Ownership: the caller frees `*shape`.
// Threads: any.
BufferryError *bufferry_ticket_shape(const BufferryTicket *ticket, BufferryShape **shape);

// Prints the address that a pull connects to, as `bufferry_endpoint_address` does.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_ticket_address(const BufferryTicket *ticket, char *text, size_t capacity, size_t *length);

// Frees a ticket. Its offer and its pulls go on.
//
// Ownership: takes `ticket`.
// Threads: exclusive use of `ticket`.
void bufferry_ticket_free(BufferryTicket *ticket);

// Offers a part of a buffer on the endpoint's device, whose data need not exist yet. `terms` may be null. It never
// blocks. Until the offer has ended, writes to the part park and donation is refused, as for an export. Only a region of
// short runs is copied instead.
//
// Ownership: the caller frees `*offer`. The offer keeps the memory alive, so `buffer` may be freed at once.
// Threads: any.
BufferryError *bufferry_offer(const BufferryEndpoint *endpoint,
                              const BufferryBuffer *buffer,
                              const BufferryPart *part,
                              const BufferryTerms *terms,
                              BufferryOffer **offer);

// As `bufferry_offer`, for `count` parts that may be of different buffers, such as one request's pages in each layer's
// cache. The ticket's shape is the tuple of their shapes.
//
// Ownership: the caller frees `*offer`, and may free the buffers at once.
// Threads: any.
BufferryError *bufferry_offer_all(const BufferryEndpoint *endpoint,
                                  const BufferryBufferView *parts,
                                  size_t count,
                                  const BufferryTerms *terms,
                                  BufferryOffer **offer);

// The ticket that receivers need.
//
// Ownership: the caller frees `*ticket`.
// Threads: any.
BufferryError *bufferry_offer_ticket(const BufferryOffer *offer, BufferryTicket **ticket);

// An event that has its outcome when the offer no longer holds the memory: success after its pulls or a withdrawal,
// and `BUFFERRY_EXPIRED` at the end of its lifetime. To cancel it is to withdraw the offer.
//
// Ownership: the caller frees `*event`.
// Threads: any.
BufferryError *bufferry_offer_event(const BufferryOffer *offer, BufferryEvent **event);

// Refuses new pulls, and returns at once. Those under way go on.
//
// Ownership: borrows; the offer must still be freed.
// Threads: any.
BufferryError *bufferry_offer_withdraw(const BufferryOffer *offer);

// Frees the handle. The offer stands until its terms end it.
//
// Ownership: takes `offer`.
// Threads: exclusive use of `offer`.
void bufferry_offer_free(BufferryOffer *offer);

// Starts to pull an offer into a new buffer, which can be given to consumers at once. Its leaves become ready as they
// land. It blocks only as `bufferry_buffer_allocate` does, and for at most `timeout_ns`.
//
// `done`, which may be null, can be cancelled. It and the leaves that have not landed fail with `BUFFERRY_TIMED_OUT`
// once `timeout_ns` have passed, and with `BUFFERRY_EXPIRED`, `BUFFERRY_PEER_FAILED` or `BUFFERRY_PRODUCER_FAILED` if the
// sender cannot deliver.
//
// Ownership: the caller frees `*buffer` and `*done`, and may free `ticket` at once.
// Threads: any.
BufferryError *bufferry_pull(const BufferryEndpoint *endpoint,
                             const BufferryTicket *ticket,
                             int64_t timeout_ns,
                             BufferryBuffer **buffer,
                             BufferryEvent **done);

// Starts to pull an offer over a part with the ticket's shape, in any layout. `timeout_ns` and `done` are as in
// `bufferry_pull`. It blocks only to allocate the temporary buffer that another layout or a region of short runs needs.
//
// Ownership: the caller frees `*done`, and may free `ticket` at once.
// Threads: exclusive use of `part`.
BufferryError *bufferry_pull_into(const BufferryEndpoint *endpoint,
                                  const BufferryTicket *ticket,
                                  BufferryBuffer *buffer,
                                  const BufferryPart *part,
                                  int64_t timeout_ns,
                                  BufferryEvent **done);

// As `bufferry_pull_into`, for `count` parts that share no byte. Their leaves, one after another, get the ticket's.
//
// Ownership: the caller frees `*done`, and may free `ticket` at once.
// Threads: exclusive use of each `part`.
BufferryError *bufferry_pull_into_all(const BufferryEndpoint *endpoint,
                                      const BufferryTicket *ticket,
                                      const BufferryBufferView *parts,
                                      size_t count,
                                      int64_t timeout_ns,
                                      BufferryEvent **done);

// Fills `traffic` with what one operation has sent by one route. A copy counts with its source's manager.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_manager_traffic(const BufferryManager *manager,
                                        BufferryOperation operation,
                                        BufferryRoute route,
                                        BufferryTraffic *traffic);

// Fills `stats`.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_manager_stats(const BufferryManager *manager, BufferryStats *stats);

// Fills `stats` for the staging of uploads or of downloads.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_manager_staging_stats(const BufferryManager *manager,
                                              BufferryOperation operation,
                                              BufferryStagingStats *stats);

// Fills `stats` for the pooled streams of one operation.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_manager_stream_stats(const BufferryManager *manager,
                                             BufferryOperation operation,
                                             BufferryStreamPoolStats *stats);

// Fills `stats` for the streams that `bufferry_stream_borrow` lends.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_device_stream_stats(const BufferryDevice *device, BufferryStreamPoolStats *stats);

// Fills `stats` for one of the device's pools.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_device_memory_stats(const BufferryDevice *device,
                                            BufferryMemoryKind kind,
                                            BufferryMemoryStats *stats);

// Writes the statistics, and what each unfinished transfer waits for, as `bufferry_shape_print` writes. Print it
// when a program seems stuck.
//
// Ownership: borrows.
// Threads: any.
BufferryError *bufferry_manager_print(const BufferryManager *manager, char *text, size_t capacity, size_t *length);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BUFFERRY_H */

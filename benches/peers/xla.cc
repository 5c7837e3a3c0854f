// Times XLA's host TransferManager, TransposePlan and int4 packing, in the rows that `measure` prints.
// `compare` builds and runs it.

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "xla/literal.h"
#include "xla/pjrt/transpose.h"
#include "xla/service/stream_pool.h"
#include "xla/service/transfer_manager.h"
#include "xla/shape_util.h"
#include "xla/stream_executor/platform_manager.h"
#include "xla/stream_executor/stream_executor_address_allocator.h"
#include "xla/util.h"

#define REQUIRE(condition)                                            \
  do {                                                                \
    if (!(condition)) {                                               \
      fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition); \
      _exit(1);                                                       \
    }                                                                 \
  } while (0)

namespace {

using xla::Literal;
using xla::Shape;
using xla::ShapeUtil;
using xla::TransposePlan;
using Index = std::vector<int64_t>;
using Work = std::function<void()>;

struct Variant {
  std::string name;
  Work work;
};

double SecondsEach(const Work& work, long repeats) {
  auto start = std::chrono::steady_clock::now();
  for (long i = 0; i < repeats; i++) work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}

// Samples as `measure` does: the variants take turns, and short work is repeated for 1 to 2 ms.
void Race(const std::string& name, size_t bytes, const std::vector<Variant>& variants) {
  const int rounds = bytes < (10 << 20) ? 31 : bytes < (100 << 20) ? 11 : 7;
  std::vector<long> repeats(variants.size(), 1);
  std::vector<std::vector<double>> times(variants.size());
  for (size_t i = 0; i < variants.size(); i++) {
    variants[i].work();
    while (SecondsEach(variants[i].work, repeats[i]) * repeats[i] < 1e-3) repeats[i] *= 2;
  }
  for (int round = 0; round < rounds; round++) {
    for (size_t i = 0; i < variants.size(); i++) {
      if (round >= 3 && times[i][0] > 0.15) continue;
      if (repeats[i] > 1) variants[i].work();
      times[i].push_back(SecondsEach(variants[i].work, repeats[i]));
    }
  }
  for (size_t i = 0; i < variants.size(); i++) {
    std::sort(times[i].begin(), times[i].end());
    printf("{\"case\":\"%s\",\"variant\":\"%s\",\"median_s\":%.6g,\"min_s\":%.6g}\n", name.c_str(),
           variants[i].name.c_str(), times[i][times[i].size() / 2], times[i][0]);
  }
}

// A literal full of noise, with every page touched.
Literal Noise(const Shape& shape) {
  static std::mt19937_64 random;
  Literal literal(shape);
  ShapeUtil::ForEachSubshape(shape, [&](const Shape& leaf, const xla::ShapeIndex& index) {
    if (!leaf.IsArray()) return;
    char* data = static_cast<char*>(literal.untyped_data(index));
    for (int64_t at = 0, size = literal.size_bytes(index); at < size; at += 8) {
      uint64_t word = random();
      memcpy(data + at, &word, std::min<int64_t>(8, size - at));
    }
  });
  return literal;
}

char* Data(Literal& literal) { return static_cast<char*>(literal.untyped_data()); }

// The second thread. It stands by for the life of the process, off its caller's core.
class Helper {
 public:
  Helper() : thread_([this] { Serve(); }) {}

  void Start(Work work) {
    if (int core = sched_getcpu(); core != avoided_core_) {
      cpu_set_t cores;
      sched_getaffinity(0, sizeof cores, &cores);
      CPU_CLR(core, &cores);
      pthread_setaffinity_np(thread_.native_handle(), sizeof cores, &cores);
      avoided_core_ = core;
    }
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    changed_.notify_all();
  }

  void Wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return queue_.empty(); });
  }

 private:
  void Serve() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      Work work = std::move(queue_.front());
      lock.unlock();
      work();
      lock.lock();
      queue_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> queue_;
  int avoided_core_ = -1;
  std::thread thread_;
};

void Transfers() {
  auto* platform = stream_executor::PlatformManager::PlatformWithName("Host").value();
  auto* executor = platform->ExecutorForDevice(0).value();
  auto* manager = xla::TransferManager::GetForPlatform(platform).value();
  stream_executor::StreamExecutorAddressAllocator allocator(executor);
  xla::StreamPool pool(executor);
  auto lease = pool.BorrowStream().value();
  auto* stream = lease.get();

  auto array = [](int64_t bytes) { return ShapeUtil::MakeShape(xla::F32, {bytes / 4}); };
  auto tuple = [&](int64_t bytes) { return ShapeUtil::MakeTupleShape(std::vector(1000, array(bytes))); };
  struct Case {
    std::string name;
    Shape shape;
    size_t bytes;
  };
  for (const Case& each : std::vector<Case>{{"4B", ShapeUtil::MakeShape(xla::F32, {}), 4},
                                            {"1MiB", array(1 << 20), 1 << 20},
                                            {"64MiB", array(64 << 20), 64 << 20},
                                            {"256MiB", array(256 << 20), 256 << 20},
                                            {"1000x256B", tuple(256), 1000 * 256},
                                            {"1000x4KiB", tuple(4096), 1000 * 4096}}) {
    Literal source = Noise(each.shape), back = Noise(each.shape);
    xla::MutableBorrowingLiteral into(&back);
    auto allocate = [&] { return manager->AllocateScopedShapedBuffer(each.shape, &allocator, 0).value(); };
    auto buffer = allocate();
    Race("transfer " + each.name, each.bytes,
         {{"to_device", [&] { REQUIRE(manager->TransferLiteralToDevice(stream, source, buffer).ok()); }},
          {"from_device", [&] { REQUIRE(manager->TransferLiteralFromDevice(stream, buffer, into).ok()); }},
          {"alloc_to_device", [&] { REQUIRE(manager->TransferLiteralToDevice(stream, source, allocate()).ok()); }},
          {"from_device_new_literal", [&] { REQUIRE(manager->TransferLiteralFromDevice(stream, buffer).ok()); }}});
    ShapeUtil::ForEachSubshape(each.shape, [&](const Shape& leaf, const xla::ShapeIndex& index) {
      if (!leaf.IsArray()) return;
      REQUIRE(!memcmp(source.untyped_data(index), back.untyped_data(index), source.size_bytes(index)));
    });
  }
}

struct Transpose {
  std::string name;
  xla::PrimitiveType type;
  Index dimensions, permutation, tile;
};

void RaceTranspose(const Transpose& each, Helper& helper) {
  const Shape shape = ShapeUtil::MakeShape(each.type, each.dimensions);
  Literal source = Noise(shape), out = Noise(shape), expected = Noise(shape);
  const size_t bytes = source.size_bytes();
  const char* from = Data(source);
  char* to = Data(out);
  Index strides(each.dimensions.size(), ShapeUtil::ByteSizeOfPrimitiveType(each.type));
  for (size_t i = strides.size() - 1; i > 0; i--) strides[i - 1] = strides[i] * each.dimensions[i];

  // XLA often ignores its thread count, so the outermost dimension of the output is also halved by hand.
  const int64_t cut = each.permutation[0], extent = each.dimensions[cut], half = extent / 2;
  auto plan = [&](int64_t part, int threads) {
    Index dimensions = each.dimensions;
    dimensions[cut] = part;
    TransposePlan::Options options;
    options.elem_size_in_bytes = strides.back();
    options.dims = dimensions;
    options.permutation = each.permutation;
    options.num_threads = threads;
    if (part < extent) options.input_striding = TransposePlan::Striding{strides};
    if (!each.tile.empty()) options.output_tiling = TransposePlan::Tiling{each.tile};
    return TransposePlan::Create(options).value();
  };
  auto one = plan(extent, 1), two = plan(extent, 2), first = plan(half, 1), second = plan(extent - half, 1);
  auto split = [&] {
    helper.Start([&] { second->Execute(from + half * strides[cut], to + bytes / extent * half); });
    first->Execute(from, to);
    helper.Wait();
  };
  auto schedule = [&](Work work) { helper.Start(std::move(work)); };
  std::vector<Variant> variants = {{"plan_1t", [&] { one->Execute(from, to); }},
                                   {"plan_2t", [&] { two->Execute(from, to, schedule); }},
                                   {"plan_split_2t", split}};
  one->Execute(from, Data(expected));
  for (const Variant& variant : variants) {
    memset(to, 0, bytes);
    variant.work();
    REQUIRE(!memcmp(to, Data(expected), bytes));
  }
  Race("transpose " + each.name, bytes, variants);
}

void Transposes() {
  Helper& helper = *new Helper;
  for (const Transpose& each : std::vector<Transpose>{
           {"f32[4096,4096]", xla::F32, {4096, 4096}, {1, 0}},
           {"f32[4097,4099]", xla::F32, {4097, 4099}, {1, 0}},
           {"u8[8192,8192]", xla::U8, {8192, 8192}, {1, 0}},
           {"bf16[4096,4096]", xla::BF16, {4096, 4096}, {1, 0}},
           {"f64[2048,2048]", xla::F64, {2048, 2048}, {1, 0}},
           {"f32[32,224,224,3]", xla::F32, {32, 224, 224, 3}, {0, 3, 1, 2}},
           {"f32[32,56,56,64]", xla::F32, {32, 56, 56, 64}, {0, 3, 1, 2}},
           {"f32[12,16,20,14,18,16]", xla::F32, {12, 16, 20, 14, 18, 16}, {4, 1, 5, 0, 3, 2}},
           {"f32[4096,4096] to T(8,128)", xla::F32, {4096, 4096}, {0, 1}, {8, 128}}}) {
    RaceTranspose(each, helper);
  }
}

void Packing() {
  for (size_t mebi : {1, 64}) {
    const size_t count = mebi << 20;
    auto bytes = [](int64_t size) { return Noise(ShapeUtil::MakeShape(xla::U8, {size})); };
    Literal source = bytes(count), packed = bytes(count / 2), back = bytes(count);
    char *from = Data(source), *through = Data(packed), *to = Data(back);
    Race("int4 " + std::to_string(mebi) + "Mi elements", count,
         {{"pack", [&] { xla::PackIntN(4, {from, count}, {through, count / 2}); }},
          {"unpack", [&] { xla::UnpackIntN(4, {through, count / 2}, {to, count}); }}});
    for (size_t i = 0; i < count; i++) REQUIRE(to[i] == (from[i] & 15));
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string group = argc == 2 ? argv[1] : "";
  if (group == "transfer") {
    Transfers();
  } else if (group == "transpose") {
    Transposes();
  } else if (group == "int4") {
    Packing();
  } else {
    fprintf(stderr, "usage: %s transfer|transpose|int4\n", argv[0]);
    _exit(2);
  }
  fflush(stdout);
  // The helper thread never ends, so static destructors are skipped.
  _exit(0);
}

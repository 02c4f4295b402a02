#include "tests/runtime/standin/gpu/gpu.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "tests/runtime/standin/gpu/binary.h"
#include "tests/runtime/standin/gpu/memory.h"

namespace standin {
namespace {

/// Returns false if it has to wait.
using Operation = std::function<bool()>;

struct Capture {
  std::vector<Operation> graph;
  bool spoilt = false;
};

struct Stream {
  int context;
  std::deque<Operation> queue;
  std::shared_ptr<Capture> capture;  ///< The one that it began or joined, until that ends.
};

struct Event {
  int context;
  /// Of the last record: negative until the stream gets there.
  std::shared_ptr<int> time;
  std::weak_ptr<Capture> capture;
};

struct Module {
  int context;
  Binary binary;
};

struct Function {
  int context;
  void* module;
  Entry entry;
  int most_shared = 48 << 10;  ///< Of dynamic shared memory, on NVIDIA.
};

/// Objects stay where they are for good, so a handle is never mistaken for a later one.
template <class T>
class Handles {
 public:
  void* add(T object) {
    T* handle = &all.emplace_back(std::move(object));
    live.insert(handle);
    return handle;
  }
  bool contains(void* handle) const { return live.contains(handle); }
  T& at(void* handle, int context) const {
    require(contains(handle) && static_cast<T*>(handle)->context == context,
            Status::invalid_handle);
    return *static_cast<T*>(handle);
  }
  void remove(void* handle, int context) { live.erase(&at(handle, context)); }

  std::deque<T> all;
  std::set<void*> live;
};

struct State {
  std::mutex mutex;
  std::vector<int> context_devices{0, 1, 0, 1};  ///< The primary contexts come first.
  /// By context, and by thread for a per-thread one.
  std::map<std::pair<int, std::thread::id>, void*> default_streams;
  Memory memory;
  Handles<Stream> streams;
  Handles<Event> events;
  Handles<Module> modules;
  Handles<Function> functions;
  std::set<int> faulted;  ///< Contexts.
  std::function<void(const Launch&)> observer;
  bool executes = true;
  bool traces = std::getenv("WARPFOLD_STANDIN_TRACE") != nullptr;
  std::optional<Status> failure;
  int calls_before_failure = 0;
  int clock = 0;
  int stale_uses = 0;
  Totals totals;
};
State& state = *new State;

int current(Vendor vendor) {
  require(current_context(vendor) >= 0, Status::invalid_context);
  return current_context(vendor);
}

/// As on a real device, a kernel's fault fails all later work in its context.
void require_no_fault(int context) {
  require(!state.faulted.contains(context), Status::illegal_address);
}

Stream& stream_of(Vendor vendor, void* handle) {
  const int context = current(vendor);
  require_no_fault(context);
  // CUDA names the legacy default stream 1, and the calling thread's own 2.
  const auto code = reinterpret_cast<std::uintptr_t>(handle);
  if (code > (vendor == Vendor::nvidia ? 2 : 0)) return state.streams.at(handle, context);
  const std::thread::id owner = code == 2 ? std::this_thread::get_id() : std::thread::id();
  void*& standard = state.default_streams[{context, owner}];
  if (standard == nullptr) standard = state.streams.add({context});
  return *static_cast<Stream*>(standard);
}

void enqueue(Stream& stream, Operation operation) {
  if (stream.capture) return stream.capture->graph.push_back(std::move(operation));
  stream.queue.push_back(std::move(operation));
}

void forbid_in_capture() {
  bool forbidden = false;
  for (Stream& stream : state.streams.all) {
    if (stream.capture) forbidden = stream.capture->spoilt = true;
  }
  require(!forbidden, Status::capture_unsupported);
}

bool step(Stream& stream) {
  if (stream.queue.empty() || !stream.queue.front()()) return false;
  stream.queue.pop_front();
  return true;
}

/// Runs `first` alone for as long as it can go on, and otherwise all the streams in turn.
void run_until(Vendor vendor, const std::function<bool()>& done, Stream* first = nullptr) {
  forbid_in_capture();
  ++state.totals.waits;
  state.memory.set_open(true);
  while (!done()) {
    if (first != nullptr && step(*first)) continue;
    for (Stream& stream : state.streams.all) step(stream);
  }
  state.memory.set_open(false);
  require_no_fault(current(vendor));
}

std::vector<std::int64_t> read_arguments(const Entry& kernel, const LaunchRequest& request) {
  require(request.parameters == nullptr || request.packed == nullptr);
  const std::size_t end = parameter_bytes(kernel);
  require(request.parameters || end == request.packed_bytes);
  std::vector<std::int64_t> words((end + sizeof(std::int64_t) - 1) / sizeof(std::int64_t));
  for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
    const Entry::Parameter& parameter = kernel.parameters[i];
    const void* from = request.parameters
                           ? request.parameters[i]
                           : static_cast<const char*>(request.packed) + parameter.offset;
    std::memcpy(reinterpret_cast<char*>(words.data()) + parameter.offset, from, parameter.bytes);
  }
  return words;
}

int shared_bytes(Vendor vendor, const Function& function) {
  const std::map<std::string, int> kib{{"sm_80", 163}, {"sm_86", 99},   {"sm_89", 99},
                                       {"sm_90", 227}, {"sm_100", 227}, {"sm_120", 99},
                                       {"gfx950", 160}};
  const auto found = kib.find(chip(vendor, device_of(function.context)).arch);
  return (found == kib.end() ? 64 : found->second) << 10;
}

void check_limits(Vendor vendor, const Function& function, const LaunchRequest& request) {
  const Entry& kernel = function.entry;
  const bool nvidia = vendor == Vendor::nvidia;
  std::int64_t threads = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const std::int64_t blocks = request.grid[axis];
    const std::int64_t size = request.block[axis];
    require(blocks >= 1 && blocks <= (axis == 0 ? INT32_MAX : UINT16_MAX));
    require(size >= 1 && size <= (nvidia && axis == 2 ? 64 : 1024));
    require(nvidia || blocks * size <= UINT32_MAX);
    threads *= size;
  }
  require(threads <= kernel.max_threads);
  require(kernel.required_threads[0] == 0 || kernel.required_threads == request.block);
  require(request.shared_bytes <= (nvidia ? function.most_shared : shared_bytes(vendor, function)));
}

void run_kernel(Vendor vendor, const Function& function, const Launch& launch) {
  ++state.clock;
  const auto freed = [](std::int64_t value) {
    return state.memory.is_freed(reinterpret_cast<void*>(value));
  };
  const auto report = [&](const char* what) {
    std::fprintf(stderr, "stand-in %s: %s: %s\n", launch.arch.c_str(), launch.symbol.c_str(), what);
  };
  if (!state.modules.contains(function.module) || std::ranges::any_of(launch.arguments, freed)) {
    ++state.stale_uses;
    state.faulted.insert(launch.context);
    return report("its code or its memory was freed before it ran");
  }
  if (state.observer) state.observer(launch);
  if (!state.executes || state.faulted.contains(launch.context)) return;
  try {
    execute(static_cast<Module*>(function.module)->binary, launch, state.memory,
            primary_context(vendor, device_of(launch.context)));
    if (state.traces) report(launch.captured ? "ran in a graph" : "ran");
  } catch (const std::exception& fault) {
    state.faulted.insert(launch.context);
    report(fault.what());
  }
}

}  // namespace

std::optional<Status> enter(const std::function<void()>& body, bool may_fail) {
  const std::scoped_lock lock(state.mutex);
  if (may_fail && state.failure && state.calls_before_failure-- == 0) {
    return std::exchange(state.failure, std::nullopt);
  }
  try {
    body();
  } catch (const Status status) {
    return status;
  }
  return std::nullopt;
}

std::vector<int>& context_stack(Vendor vendor) {
  thread_local std::vector<int> cuda;
  thread_local std::vector<int> hip{primary_context(Vendor::amd, 0)};
  return vendor == Vendor::nvidia ? cuda : hip;
}

int device_of(int context) {
  require(context >= 0 && context < std::ssize(state.context_devices), Status::invalid_context);
  return state.context_devices[context];
}

void* allocate(Vendor vendor, std::size_t bytes, bool on_host) {
  const int device = primary_context(vendor, device_of(current(vendor)));
  forbid_in_capture();
  ++state.totals.allocations;
  return state.memory.allocate(bytes, on_host ? Memory::on_host : device);
}

void free(Vendor vendor, void* memory) {
  current(vendor);
  forbid_in_capture();
  state.memory.free(memory);
}

void copy(Vendor vendor, void* to, const void* from, std::size_t bytes, void* stream) {
  for (const void* side : {static_cast<const void*>(to), from}) {
    const Memory::Allocation* allocation = state.memory.find(side);
    require(side != nullptr);
    require(allocation == nullptr ||
            static_cast<const char*>(side) + bytes <= allocation->start + allocation->bytes);
  }
  enqueue(stream_of(vendor, stream), [=] {
    ++state.clock;
    if (state.memory.is_freed(to) || state.memory.is_freed(from)) {
      ++state.stale_uses;
    } else {
      std::memcpy(to, from, bytes);
    }
    return true;
  });
}

void* create_stream(Vendor vendor) { return state.streams.add({current(vendor)}); }
void destroy_stream(Vendor vendor, void* stream) { state.streams.remove(stream, current(vendor)); }

void synchronize_stream(Vendor vendor, void* handle) {
  Stream& stream = stream_of(vendor, handle);
  run_until(vendor, [&] { return stream.queue.empty(); }, &stream);
}

void synchronize(Vendor vendor) {
  run_until(vendor, [context = current(vendor)] {
    return std::ranges::all_of(state.streams.all, [&](const Stream& stream) {
      return stream.context != context || stream.queue.empty();
    });
  });
}

bool capturing(Vendor vendor, void* stream) { return stream_of(vendor, stream).capture != nullptr; }

void* create_event(Vendor vendor) { return state.events.add({current(vendor)}); }
void destroy_event(Vendor vendor, void* event) { state.events.remove(event, current(vendor)); }

void record(Vendor vendor, void* handle, void* stream) {
  Event& event = state.events.at(handle, current(vendor));
  Stream& queue = stream_of(vendor, stream);
  event.time = std::make_shared<int>(-1);
  event.capture = queue.capture;
  enqueue(queue, [time = event.time] {
    *time = state.clock;
    return true;
  });
}

void wait(Vendor vendor, void* stream, void* event) {
  Stream& waiter = stream_of(vendor, stream);
  const Event& awaited = state.events.at(event, current(vendor));
  if (const std::shared_ptr<Capture> capture = awaited.capture.lock()) {
    // The stream joins that capture. A graph runs in the order of capture, so it needs no wait.
    if (waiter.capture != nullptr && waiter.capture != capture) forbid_in_capture();
    waiter.capture = capture;
    return;
  }
  if (waiter.capture) forbid_in_capture();  // A graph cannot depend on work outside it.
  enqueue(waiter, [time = awaited.time] { return !time || *time >= 0; });
}

void query_event(Vendor vendor, void* event) {
  forbid_in_capture();
  const auto& time = state.events.at(event, current(vendor)).time;
  require(!time || *time >= 0, Status::not_ready);
}

void synchronize_event(Vendor vendor, void* event) {
  run_until(vendor,
            [time = state.events.at(event, current(vendor)).time] { return !time || *time >= 0; });
}

float elapsed(Vendor vendor, void* start, void* end) {
  const auto time = [&](void* event) {
    const auto& recorded = state.events.at(event, current(vendor)).time;
    require(recorded != nullptr, Status::invalid_handle);
    require(*recorded >= 0, Status::not_ready);
    return static_cast<float>(*recorded);
  };
  return time(end) - time(start);
}

void* load_module(Vendor vendor, const void* image) {
  const std::string& arch = chip(vendor, device_of(current(vendor))).arch;
  forbid_in_capture();
  Binary binary;
  try {
    binary = read_binary(static_cast<const char*>(image));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "stand-in %s: %s\n", arch.c_str(), error.what());
    throw Status::invalid_image;
  }
  require(binary.runs_on(arch), Status::wrong_chip);
  return state.modules.add({current(vendor), std::move(binary)});
}

void unload_module(Vendor vendor, void* module) {
  forbid_in_capture();
  state.modules.at(module, current(vendor)).binary = {};
  state.modules.remove(module, current(vendor));
}

void* get_function(Vendor vendor, void* module, const char* symbol) {
  const std::vector<Entry>& entries = state.modules.at(module, current(vendor)).binary.entries;
  const auto entry = std::ranges::find(entries, symbol, &Entry::name);
  require(entry != entries.end(), Status::not_found);
  return state.functions.add({current(vendor), module, *entry});
}

void allow_shared(Vendor vendor, void* handle, int bytes) {
  Function& function = state.functions.at(handle, current(vendor));
  require(bytes <= shared_bytes(vendor, function));
  function.most_shared = bytes;
}

int max_threads(Vendor vendor, void* function) {
  return state.functions.at(function, current(vendor)).entry.max_threads;
}

void launch(Vendor vendor, const LaunchRequest& request) {
  const Function& function = state.functions.at(request.function, current(vendor));
  require(state.modules.contains(function.module), Status::invalid_handle);
  const Entry& entry = function.entry;
  check_limits(vendor, function, request);
  const Launch queued{.symbol = entry.name,
                      .grid = request.grid,
                      .block = request.block,
                      .shared_bytes = request.shared_bytes,
                      .arguments = read_arguments(entry, request),
                      .context = function.context,
                      .stream = request.stream,
                      .captured = capturing(vendor, request.stream),
                      .arch = chip(vendor, device_of(function.context)).arch};
  enqueue(stream_of(vendor, request.stream), [vendor, &function, queued] {
    run_kernel(vendor, function, queued);
    return true;
  });
}

void on_launch(std::function<void(const Launch&)> observer, Kernels kernels) {
  const std::scoped_lock lock(state.mutex);
  state.observer = std::move(observer);
  state.executes = kernels == Kernels::executed;
}

void fail_call(Status status, int skipped) {
  const std::scoped_lock lock(state.mutex);
  state.failure = status;
  state.calls_before_failure = skipped;
}

bool cancel_failure() {
  const std::scoped_lock lock(state.mutex);
  return std::exchange(state.failure, std::nullopt).has_value();
}

Counts counts() {
  const std::scoped_lock lock(state.mutex);
  Counts counts{0, static_cast<int>(state.modules.live.size()),
                static_cast<int>(state.streams.live.size() - state.default_streams.size()),
                static_cast<int>(state.events.live.size()), state.stale_uses};
  for (const auto& [start, allocation] : state.memory.allocations()) {
    counts.allocations += allocation.device == Memory::on_host ? 0 : 1;
  }
  return counts;
}

Totals totals() {
  const std::scoped_lock lock(state.mutex);
  return state.totals;
}

int current_context(Vendor vendor) {
  return context_stack(vendor).empty() ? -1 : context_stack(vendor).back();
}

int primary_context(Vendor vendor, int device) {
  return (vendor == Vendor::amd ? devices : 0) + device;
}

int enter_context(Vendor vendor, int device) {
  const std::scoped_lock lock(state.mutex);
  if (vendor == Vendor::amd)
    return context_stack(vendor).emplace_back(primary_context(vendor, device));
  state.context_devices.push_back(device);
  return context_stack(vendor).emplace_back(state.context_devices.size() - 1);
}

void leave_context(Vendor vendor) { context_stack(vendor).pop_back(); }

void begin_capture(void* stream) {
  const std::scoped_lock lock(state.mutex);
  static_cast<Stream*>(stream)->capture = std::make_shared<Capture>();
}

std::function<void()> end_capture(void* handle) {
  const std::scoped_lock lock(state.mutex);
  Stream& stream = *static_cast<Stream*>(handle);
  const std::shared_ptr<Capture> capture = stream.capture;
  for (Stream& each : state.streams.all) {
    if (each.capture == capture) each.capture = nullptr;
  }
  if (capture->spoilt) return nullptr;
  return [&stream, graph = capture->graph] {
    const std::scoped_lock relock(state.mutex);
    stream.queue.insert(stream.queue.end(), graph.begin(), graph.end());
  };
}

}  // namespace standin

// For tests in Python.
extern "C" void standin_counts(standin::Counts* counts) { *counts = standin::counts(); }
extern "C" void standin_totals(standin::Totals* totals) { *totals = standin::totals(); }

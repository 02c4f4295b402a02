// The model behind both vendors' entry points. Its functions throw a Status.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/runtime/standin/gpu/chips.h"
#include "tests/runtime/standin/gpu/standin.h"

namespace standin {

inline void require(bool condition, Status otherwise = Status::invalid_value) {
  if (!condition) throw otherwise;
}

/// Runs one entry point, alone among all threads, and returns how it failed.
std::optional<Status> enter(const std::function<void()>& body, bool may_fail);

/// The calling thread's contexts, the current one last.
std::vector<int>& context_stack(Vendor vendor);
int device_of(int context);

// All of these work in the thread's current context, which must own the handles.

void* allocate(Vendor vendor, std::size_t bytes, bool on_host);
void free(Vendor vendor, void* memory);
void copy(Vendor vendor, void* to, const void* from, std::size_t bytes, void* stream);

void* create_stream(Vendor vendor);
void destroy_stream(Vendor vendor, void* stream);
void synchronize_stream(Vendor vendor, void* stream);
void synchronize(Vendor vendor);
bool capturing(Vendor vendor, void* stream);

void* create_event(Vendor vendor);
void destroy_event(Vendor vendor, void* event);
void record(Vendor vendor, void* event, void* stream);
void wait(Vendor vendor, void* stream, void* event);
/// Throws `not_ready` unless the event has passed.
void query_event(Vendor vendor, void* event);
void synchronize_event(Vendor vendor, void* event);
/// The clock moves by one millisecond for each launch or copy.
float elapsed(Vendor vendor, void* start, void* end);

void* load_module(Vendor vendor, const void* image);
void unload_module(Vendor vendor, void* module);
void* get_function(Vendor vendor, void* module, const char* symbol);
void allow_shared(Vendor vendor, void* handle, int bytes);
int max_threads(Vendor vendor, void* function);

/// What end_capture returns. A graph runs only on the stream that it was captured from.
using Graph = std::function<void()>;

struct LaunchRequest {
  void* function;
  std::array<std::int64_t, 3> grid;
  std::array<std::int64_t, 3> block;
  std::int64_t shared_bytes;
  void* stream;
  void** parameters;  ///< One pointer for each, or else null and the next two.
  const void* packed = nullptr;
  std::size_t packed_bytes = 0;
};
void launch(Vendor vendor, const LaunchRequest& request);

}  // namespace standin

// Other libraries' tensors, which come in and go out through DLPack with no copy.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "python/bindings.h"

namespace warpfold::python {

struct ExchangeApi;

/// The array, or a copy if it is on the CPU and its elements are not aligned.
Array aligned(const Array& array);

/// The tensors of one call. The first decides the call's stream, and the library of its results.
class Exchange {
 public:
  /// `stream` is a driver's handle, to use in place of the library's current stream.
  explicit Exchange(std::optional<std::uintptr_t> stream = {}) : chosen_(stream) {}

  /// A view of the object's memory, which keeps it alive.
  Array borrow(nb::handle object);
  /// Numbers stay numbers. A tensor is borrowed for as long as this lives.
  std::vector<Argument> arguments(nb::handle values);

  /// Applies `aligned` to one of those. An array that has crossed a network may lie anywhere.
  void realign(Argument& input);

  const Stream& stream() const { return stream_; }

  /// A new tensor. A library with an allocator of its own is asked for the memory.
  std::pair<nb::object, Array> allocate(std::vector<std::int64_t> shape, DType type) const;
  nb::object give(const Array& array) const;

 private:
  void begin(nb::handle object, Device device, const ExchangeApi* api);

  std::optional<std::uintptr_t> chosen_;
  nb::handle first_;
  const ExchangeApi* api_ = nullptr;
  Device device_;
  Stream stream_;
  std::vector<Array> borrowed_;
  std::list<Array> copies_;
};

}  // namespace warpfold::python

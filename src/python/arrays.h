// Other libraries' tensors, which come in and go out through DLPack with no copy.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "python/bindings.h"
#include "runtime/module.h"
#include "warpfold/dlpack.h"

namespace warpfold::python {

struct ExchangeApi;

/// The array, or a copy if it is on the CPU and its elements are not aligned.
Array aligned(const Array& array);

/// The tensors of one call. The first on a GPU, or else the first, decides the call's stream and
/// the library of its results.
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

  Device device() const { return device_; }
  const Stream& stream() const { return stream_; }

  /// The library's own allocator, or none. It needs no GIL.
  runtime::Allocator allocator();
  /// A new tensor, from that allocator if there is one.
  std::pair<nb::object, Array> allocate(std::vector<std::int64_t> shape, DType type) const;
  nb::object give(const Array& array) const;

  /// Calls `work` without the GIL, to queue kernels on stream(), and sees to it that the tensors'
  /// memory is not reused before those have run. `work` is given the allocator, if any, for
  /// scratch.
  void queue(const std::function<void(const runtime::Allocator& scratch)>& work);

 private:
  void begin(nb::handle object, Device device, const ExchangeApi* api);
  DLManagedTensorVersioned* allocate_managed(std::vector<std::int64_t> shape, DType type) const;
  void keep_foreign_tensors();

  std::optional<std::uintptr_t> chosen_;
  nb::handle first_;
  const ExchangeApi* api_ = nullptr;
  Device device_;
  Stream stream_;
  void* library_stream_ = nullptr;  ///< The current one, where there is an `api_`.
  bool forked_ = false;         ///< Whether the work goes to another stream, which waits for it.
  bool has_ml_dtypes_ = false;  ///< Whether an input was a NumPy array of a type from ml_dtypes.
  std::vector<Array> borrowed_;
  std::vector<Array> allocated_;  ///< Held until that stream is joined again.
  std::vector<Array> foreign_;    ///< GPU tensors that came through `__dlpack__`.
  std::list<Array> copies_;
};

/// Lets go of the tensors of earlier calls whose kernels have now run.
void release_finished_tensors();

}  // namespace warpfold::python

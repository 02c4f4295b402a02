// What the parts of the benchmarks' C interface share.
#pragma once

#include <exception>
#include <string>

#include "schedules/named/table.h"

namespace warpfold::bench {

struct BufferDescription {
  void* data;
  const char* type;
  const char* shape;
  int on_host;  ///< If so and the target is a GPU, as in a rehearsal, the kernel gets a copy.

  Array view(const Target& target) const {
    std::vector<std::int64_t> sizes;
    const Shape parsed = by_name::parse_shapes({shape})[0];
    for (const Expr& size : parsed) sizes.push_back(size.constant().value());
    return Array::view(data, sizes, DType::parse(type),
                       {on_host != 0 ? Device::Kind::cpu : target.device_kind()});
  }
};

inline Array on_device(const Array& array, const Target& target) {
  return array.device().kind == target.device_kind() ? array : array.to({target.device_kind()});
}

/// Null on success, else the message.
template <class Body>
const char* guarded(const Body& body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

}  // namespace warpfold::bench

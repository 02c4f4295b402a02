// What the parts of the benchmarks' C interface share.
#pragma once

#include <exception>
#include <string>

namespace warpfold::bench {

struct BufferDescription {
  void* data;
  const char* type;
  const char* shape;
};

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

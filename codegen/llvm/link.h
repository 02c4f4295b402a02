#pragma once

#include <memory>
#include <string>
#include <vector>

namespace warpfold::codegen {

struct LinkedObject {
  std::vector<void*> addresses;  ///< One for each symbol that was asked for.
  std::shared_ptr<void> owner;   ///< Keeps the code alive.
};

/// Links an object file into this process. It can reach the C library's math and memory functions,
/// and nothing else.
LinkedObject link_object(const std::string& object, const std::vector<std::string>& symbols);

}  // namespace warpfold::codegen

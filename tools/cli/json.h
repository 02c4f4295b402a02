// What --json prints.
#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace warpfold::cli {

using Json = nlohmann::ordered_json;

/// On one line. Bytes of a name that are not UTF-8 are replaced.
inline void print_json(const Json& object) {
  fmt::print("{}\n", object.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace warpfold::cli

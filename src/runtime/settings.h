// Reading what a user writes in the environment and in options.
#pragma once

#include <charconv>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace warpfold::runtime {

/// Empty if the variable is not set.
inline std::string environment(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// None unless all of `text` is a number that fits T.
template <class T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const char* const last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
  return error == std::errc() && end == last ? std::optional(value) : std::nullopt;
}

}  // namespace warpfold::runtime

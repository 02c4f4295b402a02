// The operators that the program, the C API and Python know by name.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "warpfold/compile.h"

namespace warpfold::by_name {

/// The KEY=VALUE pairs of --set. It remembers which keys were asked for, to refuse the others.
class Settings {
 public:
  explicit Settings(const std::vector<std::string>& pairs);

  std::optional<std::string> text(const std::string& key);
  std::optional<std::int64_t> integer(const std::string& key);
  int small(const std::string& key, int otherwise);
  /// From "0,2".
  std::optional<std::vector<int>> list(const std::string& key);
  std::optional<double> real(const std::string& key);
  /// Throws InputError, listing the keys that were asked for, if any other was given.
  void refuse_unknown_keys() const;

 private:
  template <class T>
  std::optional<T> number(const std::string& key, std::string_view kind);

  std::map<std::string, std::string> values_;
  std::vector<std::string> asked_;
};

/// Reads shapes such as "64,1000" and "rows,1000". Equal names are one run-time size.
std::vector<Shape> parse_shapes(const std::vector<std::string>& texts);

struct Request {
  std::vector<Shape> shapes;  ///< Of the inputs in order. There is at least the first.
  DType type;
  Settings& settings;
  const Target& target;
};

using MakeOperator = Operator (*)(const Request&);

/// Makes operators known by name. Each other file of this folder defines one.
struct Family {
  Family(std::initializer_list<std::pair<const std::string_view, MakeOperator>> operators);
};

/// Null if there is none.
MakeOperator find_operator(std::string_view name);
std::string operator_names();

}  // namespace warpfold::by_name

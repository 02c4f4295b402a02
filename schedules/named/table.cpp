#include "schedules/named/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "runtime/settings.h"
#include "warpfold/ops/named.h"

namespace warpfold::by_name {
namespace {

std::map<std::string_view, MakeOperator>& named_operators() {
  static std::map<std::string_view, MakeOperator> operators;
  return operators;
}

bool is_name(const std::string& text) {
  return !text.empty() && std::isdigit(static_cast<unsigned char>(text[0])) == 0 &&
         std::ranges::all_of(text, [](unsigned char c) { return std::isalnum(c) || c == '_'; });
}

Shape parse_shape(const std::string& text, std::map<std::string, Var>& names) {
  Shape shape;
  std::int64_t elements = 1;
  for (std::size_t begin = 0; !text.empty() && begin <= text.size();) {
    const std::string item = text.substr(begin, text.find(',', begin) - begin);
    begin += item.size() + 1;
    if (is_name(item)) {
      shape.push_back(names.try_emplace(item, item).first->second);
      continue;
    }
    const std::int64_t size = runtime::parse_number<std::int64_t>(item).value_or(-1);
    if (size < 0) {
      throw InputError(fmt::format(
          "'{}' is not a shape. Join sizes or names with commas, as in 64,1000 or rows,1000",
          text));
    }
    if (size != 0 && __builtin_mul_overflow(elements, size, &elements)) {
      throw InputError(fmt::format("the shape {} has too many elements", text));
    }
    shape.emplace_back(size);
  }
  return shape;
}

}  // namespace

Settings::Settings(const std::vector<std::string>& pairs) {
  for (const std::string& pair : pairs) {
    const std::size_t equals = pair.find('=');
    if (equals == 0 || equals == std::string::npos) {
      throw InputError(fmt::format("--set takes KEY=VALUE, not '{}'", pair));
    }
    values_[pair.substr(0, equals)] = pair.substr(equals + 1);
  }
}

std::optional<std::string> Settings::text(const std::string& key) {
  if (std::ranges::count(asked_, key) == 0) asked_.push_back(key);
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

template <class T>
std::optional<T> Settings::number(const std::string& key, std::string_view kind) {
  const std::optional<std::string> given = text(key);
  if (!given) return std::nullopt;
  const std::optional<T> value = runtime::parse_number<T>(*given);
  if (!value) throw InputError(fmt::format("{} must be {}, not '{}'", key, kind, *given));
  return value;
}

std::optional<std::int64_t> Settings::integer(const std::string& key) {
  return number<std::int64_t>(key, "an integer");
}

std::optional<double> Settings::real(const std::string& key) {
  return number<double>(key, "a number");
}

int Settings::small(const std::string& key, int otherwise) {
  const std::int64_t value = integer(key).value_or(otherwise);
  if (!std::in_range<int>(value))
    throw InputError(fmt::format("{} {} is out of range", key, value));
  return static_cast<int>(value);
}

std::optional<std::vector<int>> Settings::list(const std::string& key) {
  const std::optional<std::string> given = text(key);
  if (!given) return std::nullopt;
  std::vector<int> values;
  for (std::size_t begin = 0; !given->empty() && begin <= given->size();) {
    const std::string item = given->substr(begin, given->find(',', begin) - begin);
    begin += item.size() + 1;
    const std::optional<int> value = runtime::parse_number<int>(item);
    if (!value)
      throw InputError(fmt::format("{} must be integers joined by commas, not '{}'", key, *given));
    values.push_back(*value);
  }
  return values;
}

void Settings::refuse_unknown_keys() const {
  for (const auto& [key, value] : values_) {
    if (std::ranges::count(asked_, key) > 0) continue;
    throw InputError(fmt::format(
        "there is no key '{}' to set. {}{}", key,
        asked_.empty() ? "Leave it out" : "The keys here are: ", fmt::join(asked_, ", ")));
  }
}

std::vector<Shape> parse_shapes(const std::vector<std::string>& texts) {
  std::map<std::string, Var> names;
  std::vector<Shape> shapes;
  for (const std::string& text : texts) shapes.push_back(parse_shape(text, names));
  return shapes;
}

Family::Family(std::initializer_list<std::pair<const std::string_view, MakeOperator>> operators) {
  named_operators().insert(operators);
}

MakeOperator find_operator(std::string_view name) {
  const auto found = named_operators().find(name);
  return found == named_operators().end() ? nullptr : found->second;
}

std::string operator_names() { return fmt::to_string(fmt::join(ops::names(), ", ")); }

}  // namespace warpfold::by_name

namespace warpfold::ops {

Operator named(const std::string& name, const std::vector<Shape>& shapes, DType type,
               const std::vector<std::string>& settings, const Target& target) {
  const by_name::MakeOperator make = by_name::find_operator(name);
  if (make == nullptr) {
    throw InputError(
        fmt::format("there is no operator '{}'. There are: {}", name, by_name::operator_names()));
  }
  if (shapes.empty()) throw InputError(name + " needs the shape of its first input");
  by_name::Settings keys(settings);
  Operator op = make({shapes, type, keys, target});
  keys.refuse_unknown_keys();
  return op;
}

std::vector<std::string> names() {
  std::vector<std::string> all;
  for (const auto& [name, make] : by_name::named_operators()) all.emplace_back(name);
  return all;
}

}  // namespace warpfold::ops

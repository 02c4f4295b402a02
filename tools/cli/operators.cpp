#include "tools/cli/operators.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <utility>

#include "warpfold/ops.h"

namespace warpfold::cli {
namespace {

template <auto Function>
Operator along_axis(const Request& request) {
  const std::int64_t axis = request.settings.integer("axis").value_or(-1);
  if (!std::in_range<int>(axis)) throw InputError(fmt::format("axis {} is out of range", axis));
  const auto position = static_cast<int>(axis);
  if constexpr (std::is_invocable_v<decltype(Function), Shape, DType, int, Target>) {
    return Function(request.shapes[0], request.type, position, request.target);
  } else {
    return Function(request.shapes[0], request.type, ops::Axes{position}, request.target);
  }
}

template <auto Function>
Operator normalising(const Request& request) {
  const double epsilon = request.settings.real("eps").value_or(1e-5);
  return Function(request.shapes[0], request.type, epsilon, request.target);
}

constexpr std::array named_operators{
    NamedOperator{"softmax", along_axis<ops::softmax>},
    NamedOperator{"log_softmax", along_axis<ops::log_softmax>},
    NamedOperator{"logsumexp", along_axis<ops::logsumexp>},
    NamedOperator{"sum", along_axis<ops::sum>},
    NamedOperator{"prod", along_axis<ops::prod>},
    NamedOperator{"mean", along_axis<ops::mean>},
    NamedOperator{"var", along_axis<ops::var>},
    NamedOperator{"max", along_axis<ops::max>},
    NamedOperator{"min", along_axis<ops::min>},
    NamedOperator{"argmax", along_axis<ops::argmax>},
    NamedOperator{"argmin", along_axis<ops::argmin>},
    NamedOperator{"cumsum", along_axis<ops::cumsum>},
    NamedOperator{"layer_norm", normalising<ops::layer_norm>},
    NamedOperator{"rms_norm", normalising<ops::rms_norm>},
};

template <class T>
std::optional<T> parse_number(const std::string& text) {
  T value{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  return error == std::errc() && end == last ? std::optional(value) : std::nullopt;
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
    const std::int64_t size = parse_number<std::int64_t>(item).value_or(-1);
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

template <class T>
std::optional<T> Settings::number(const std::string& key, std::string_view kind) {
  if (std::ranges::count(asked_, key) == 0) asked_.push_back(key);
  const auto found = values_.find(key);
  if (found == values_.end()) return std::nullopt;
  const std::optional<T> value = parse_number<T>(found->second);
  if (!value) throw InputError(fmt::format("{} must be {}, not '{}'", key, kind, found->second));
  return value;
}

std::optional<std::int64_t> Settings::integer(const std::string& key) {
  return number<std::int64_t>(key, "an integer");
}

std::optional<double> Settings::real(const std::string& key) {
  return number<double>(key, "a number");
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

const NamedOperator* find_operator(std::string_view name) {
  const auto* found = std::ranges::find(named_operators, name, &NamedOperator::name);
  return found == named_operators.end() ? nullptr : found;
}

std::string operator_names() {
  std::vector<std::string_view> names;
  for (const NamedOperator& entry : named_operators) names.push_back(entry.name);
  return fmt::to_string(fmt::join(names, ", "));
}

}  // namespace warpfold::cli

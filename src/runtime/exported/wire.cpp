#include "runtime/exported/wire.h"

#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/exported/manifest.h"

namespace warpfold::runtime {
namespace {

// Converts to any field, so that an aggregate's can be counted.
struct AnyField {
  template <class T>
  operator T() const {
    return {};
  }
};

template <class T, class... Fields>
constexpr std::size_t count_fields() {
  if constexpr (requires { T{Fields{}..., AnyField{}}; }) {
    return count_fields<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

// Calls `visit` with all of an aggregate's fields, so that a new one cannot be forgotten.
template <class T, class Visitor>
void with_fields(T& value, const Visitor& visit) {
  constexpr std::size_t count = count_fields<std::remove_const_t<T>>();
  // clang-format off
  if constexpr (count == 1) { auto& [a] = value; visit(a); }
  else if constexpr (count == 2) { auto& [a, b] = value; visit(a, b); }
  else if constexpr (count == 3) { auto& [a, b, c] = value; visit(a, b, c); }
  else if constexpr (count == 4) { auto& [a, b, c, d] = value; visit(a, b, c, d); }
  else if constexpr (count == 5) { auto& [a, b, c, d, e] = value; visit(a, b, c, d, e); }
  else if constexpr (count == 6) { auto& [a, b, c, d, e, f] = value; visit(a, b, c, d, e, f); }
  else if constexpr (count == 7) { auto& [a, b, c, d, e, f, g] = value; visit(a, b, c, d, e, f, g); }
  else { auto& [a, b, c, d, e, f, g, h] = value; visit(a, b, c, d, e, f, g, h); }
  // clang-format on
}

struct Writer {
  template <class T>
  void operator()(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      const auto word = static_cast<std::int64_t>(value);
      bytes.append(reinterpret_cast<const char*>(&word), sizeof word);
    } else {
      with_fields(value, [&](const auto&... fields) { ((*this)(fields), ...); });
    }
  }
  void operator()(const std::string& text) {
    (*this)(text.size());
    bytes += text;
  }
  template <class T>
  void operator()(const std::vector<T>& list) {
    (*this)(list.size());
    for (const T& element : list) (*this)(element);
  }
  template <class T>
  void operator()(const std::optional<T>& maybe) {
    (*this)(maybe.has_value());
    if (maybe) (*this)(*maybe);
  }

  std::string bytes;
};

struct Reader {
  template <class T>
  void operator()(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      value = static_cast<T>(word());
    } else {
      with_fields(value, [&](auto&... fields) { ((*this)(fields), ...); });
    }
  }
  void operator()(std::vector<TensorMap>& maps) {
    if (version > 1) operator()<TensorMap>(maps);
  }
  void operator()(std::vector<NetworkPlan::KeptSize>& sizes) {
    if (version > 1) operator()<NetworkPlan::KeptSize>(sizes);
  }
  void operator()(std::vector<NetworkPlan::RunNumber>& numbers) {
    if (version > 1) operator()<NetworkPlan::RunNumber>(numbers);
  }
  void operator()(std::optional<NetworkPlan::Jump>& jump) {
    if (version > 1) operator()<NetworkPlan::Jump>(jump);
  }
  void operator()(std::string& text) { text = take(word()); }
  template <class T>
  void operator()(std::vector<T>& list) {
    for (std::int64_t count = word(); count > 0; --count) (*this)(list.emplace_back());
  }
  template <class T>
  void operator()(std::optional<T>& maybe) {
    if (word() != 0) (*this)(*(maybe = T{}));
  }

  std::int64_t word() {
    std::int64_t value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view take(std::size_t count) {
    if (count > bytes.size()) throw InputError("a stored plan is cut short");
    return std::exchange(bytes, bytes.substr(count)).substr(0, count);
  }

  std::string_view bytes;
  int version;
};

}  // namespace

std::optional<int> known_wire_version(std::string_view text) {
  for (int version = 1; version <= wire_version; ++version) {
    if (text == std::to_string(version)) return version;
  }
  return std::nullopt;
}

template <class T>
std::string to_wire(const T& value) {
  Writer writer;
  writer(value);
  return std::move(writer.bytes);
}

template <class T>
T from_wire(std::string_view bytes, int version) {
  T value;
  Reader reader{bytes, version};
  reader(value);
  if (!reader.bytes.empty()) throw InputError("a stored plan has bytes after its end");
  return value;
}

template std::string to_wire(const Plan&);
template std::string to_wire(const NetworkPlan&);
template std::string to_wire(const Build&);
template std::string to_wire(const Manifest&);
template Build from_wire(std::string_view, int);
template Manifest from_wire(std::string_view, int);
template Plan from_wire(std::string_view, int);
template NetworkPlan from_wire(std::string_view, int);

}  // namespace warpfold::runtime

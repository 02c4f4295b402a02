#include "tools/cli/npy.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

namespace warpfold::cli {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view magic = "\x93NUMPY";
constexpr std::uint64_t max_header_bytes = 1 << 20;
constexpr std::size_t max_rank = 64;  // NumPy's own limit.
constexpr std::size_t header_alignment = 64;

struct TypeCode {
  std::string_view code;
  DType type;
};
constexpr std::array<TypeCode, 15> type_codes{{
    {"b1", boolean},
    {"i1", i8},
    {"i2", i16},
    {"i4", i32},
    {"i8", i64},
    {"u1", u8},
    {"u2", u16},
    {"u4", u32},
    {"u8", u64},
    {"f2", f16},
    {"V2", bf16},
    {"f4", f32},
    {"f8", f64},
    {"c8", c64},
    {"c16", c128},
}};

// The ml_dtypes package saves every other fp8 type as the first.
constexpr std::string_view fp8_code = "V1";
constexpr std::string_view e5m2_code = "f1";

struct Header {
  DType type;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
};

/// Reads the Python dictionary that describes the array.
class HeaderParser {
 public:
  HeaderParser(std::string_view text, const InputFile& file, DType expected)
      : rest_(text), file_(file), expected_(expected) {}

  Header parse() {
    std::vector<std::string_view> missing{"descr", "fortran_order", "shape"};
    sequence("{", "}", [&] {
      const std::string_view key = quoted();
      if (std::erase(missing, key) == 0) damaged("it has an unknown or repeated key");
      expect(":");
      if (key == "descr") {
        element_type();
      } else if (key == "shape") {
        sequence("(", ")", [&] { dimension(); });
      } else {
        header_.fortran_order = accept("True");
        if (!header_.fortran_order) expect("False");
      }
    });
    if (!missing.empty()) damaged(fmt::format("it has no '{}'", missing[0]));
    skip_space();
    if (!rest_.empty()) damaged("text follows the dictionary");
    return header_;
  }

 private:
  [[noreturn]] void damaged(std::string_view reason) const {
    file_.fail(fmt::format("its .npy header is damaged: {}", reason));
  }
  void skip_space() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t\r\n")));
  }
  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void expect(std::string_view token) {
    if (!accept(token)) damaged(fmt::format("expected '{}'", token));
  }

  template <class Item>
  void sequence(std::string_view open, std::string_view close, const Item& item) {
    expect(open);
    while (!accept(close)) {
      item();
      if (!accept(",")) return expect(close);
    }
  }

  std::string_view quoted() {
    const bool single = accept("'");
    const bool opened = single || accept("\"");
    const std::size_t end = rest_.find(single ? '\'' : '"');
    const std::string_view text = rest_.substr(0, end);
    // A message may quote the string, so it has to be short and printable.
    if (!opened || end > 32 ||
        !std::ranges::all_of(text, [](unsigned char c) { return std::isprint(c) != 0; })) {
      damaged("expected a name in quotes");
    }
    rest_.remove_prefix(end + 1);
    return text;
  }

  void element_type() {
    constexpr std::string_view remedy =
        "Save an array of bools, integers, floats or complex numbers";
    if (accept("[")) file_.fail(fmt::format("structured arrays are not supported. {}", remedy));
    const std::string_view description = quoted();
    const bool has_order = description.find_first_of("<>=|") == 0;
    const std::string_view code = description.substr(has_order ? 1 : 0);
    if (code == fp8_code || code == e5m2_code) {
      header_.type = code == fp8_code ? expected_ : f8e5m2;
      if (header_.type.is_fp8()) return;
      file_.fail(
          "it holds single bytes, and does not say of which fp8 type. Name it, as in --dtype "
          "f8e4m3");
    }
    const auto* found = std::ranges::find(type_codes, code, &TypeCode::code);
    if (found == type_codes.end()) {
      file_.fail(fmt::format("its element type '{}' is not supported. {}", description, remedy));
    }
    header_.type = found->type;
    header_.big_endian = description.starts_with('>');
  }

  void dimension() {
    skip_space();
    std::int64_t size = -1;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
    if (error != std::errc() || size < 0) damaged("a size is not a number from 0 to 2^63 - 1");
    if (header_.shape.size() == max_rank) damaged("it has too many dimensions");
    rest_.remove_prefix(end - rest_.data());
    accept("L");  // Python 2 marked long integers.
    header_.shape.push_back(size);
  }

  std::string_view rest_;
  const InputFile& file_;
  DType expected_;
  Header header_;
};

Header read_header(InputFile& file, DType expected) {
  if (file.remaining() < magic.size() || file.read(magic.size()) != magic) {
    file.fail("it is not a .npy file. Write one with numpy.save");
  }
  std::array<std::uint8_t, 2> version{};
  file.read(version.data(), version.size());
  if (version[0] < 1 || version[0] > 3 || version[1] != 0) {
    file.fail(
        fmt::format("its .npy version is {}.{}; 1.0, 2.0 and 3.0 exist", version[0], version[1]));
  }
  std::uint32_t length = 0;
  file.read(&length, version[0] == 1 ? 2 : 4);
  if (length > max_header_bytes) {
    file.fail(fmt::format("its .npy header is damaged: it claims to be {} bytes long", length));
  }
  return HeaderParser(file.read(length), file, expected).parse();
}

/// Nothing if the sizes that are not zero overflow, as the strides then would.
std::optional<std::uint64_t> data_bytes(const Header& header) {
  std::int64_t bytes = header.type.bytes();
  for (const std::int64_t size : header.shape) {
    if (size != 0 && __builtin_mul_overflow(bytes, size, &bytes)) return std::nullopt;
  }
  return std::ranges::count(header.shape, 0) > 0 ? 0 : bytes;
}

}  // namespace

Array read_npy_as_saved(InputFile file, DType expected) {
  Header header = read_header(file, expected);
  const std::optional<std::uint64_t> bytes = data_bytes(header);
  if (bytes != file.remaining()) {
    file.fail(fmt::format("it is damaged: {} [{}] takes {} bytes, but {} follow the header",
                          header.type.name(), fmt::join(header.shape, ", "),
                          bytes ? std::to_string(*bytes) : "over 2^63", file.remaining()));
  }

  // Column-major data is the row-major array of the reversed shape, transposed.
  if (header.fortran_order) std::ranges::reverse(header.shape);
  Array stored(header.shape, header.type);
  const std::span<std::uint8_t> data(stored.data<std::uint8_t>(), *bytes);
  file.read(data.data(), data.size());
  if (header.big_endian) {
    const std::size_t width = header.type.part().bytes();
    for (std::size_t i = 0; i < data.size(); i += width) {
      std::ranges::reverse(data.subspan(i, width));
    }
  }
  if (header.type.is_bool()) {
    for (std::uint8_t& byte : data) byte = byte != 0 ? 1 : 0;
  }
  if (!header.fortran_order) return stored;
  return Array::view(data.data(), {header.shape.rbegin(), header.shape.rend()}, header.type, {},
                     {stored.strides().rbegin(), stored.strides().rend()})
      .to({});
}

Array read_npy(InputFile file, DType type) {
  const std::string path = file.path();
  Array array = read_npy_as_saved(std::move(file), type);
  const DType own = array.type();
  const bool floats = own.part().is_float() && type.part().is_float();
  const bool alike =
      floats ? own.is_complex() == type.is_complex() : own.is_integer() && type.is_integer();
  if (own == type || !alike) return array;
  const std::vector<double> given = array.values();
  Array converted = Array::from_values(array.shape(), type, given);
  const std::vector<double> held = converted.values();
  for (std::size_t i = 0; i < given.size(); ++i) {
    // The values pass through doubles, which hold every integer below 2^53.
    if (floats ? std::isfinite(given[i]) == std::isfinite(held[i])
               : given[i] == held[i] && std::abs(given[i]) < 0x1p53) {
      continue;
    }
    throw InputError(fmt::format("{} holds {}, which cannot be converted to {}. Save it as {}",
                                 path, given[i], type.name(), type.name()));
  }
  return converted;
}

void write_npy(OutputFiles& files, const std::string& path, const Array& array) {
  const Array dense = array.to({});
  const DType type =
      dense.type().is_index() ? DType{DType::Kind::sint, dense.type().bits} : dense.type();
  std::string text = fmt::format(
      "{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
      type.bytes() == 1 ? '|' : '<',
      type.is_fp8() ? fp8_code : std::ranges::find(type_codes, type, &TypeCode::type)->code,
      fmt::join(dense.shape(), ", "), dense.shape().size() == 1 ? "," : "");
  // Version 1.0 has two bytes of version and two of length, and ends the header with a newline.
  while ((magic.size() + 4 + text.size() + 1) % header_alignment != 0) text += ' ';
  text += '\n';
  const std::string version_and_length{1, 0, static_cast<char>(text.size()),
                                       static_cast<char>(text.size() >> 8)};
  const std::string_view data(dense.data<char>(), dense.size() * type.bytes());
  files.write(path, {magic, version_and_length, text, data});
}

}  // namespace warpfold::cli

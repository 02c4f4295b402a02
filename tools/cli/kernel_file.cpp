#include "tools/cli/kernel_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <cstring>
#include <filesystem>

#include "runtime/half.h"
#include "runtime/settings.h"
#include "tools/cli/commands.h"
#include "tools/cli/npy.h"
#include "warpfold/check_kernel.h"

namespace warpfold::cli {
namespace {

using runtime::parse_number;

constexpr std::uint64_t max_code_bytes = std::uint64_t{256} << 20;

std::string suffix_of(const std::string& path) {
  std::string suffix = std::filesystem::path(path).extension();
  for (char& c : suffix) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return suffix;
}

/// What stands before the first `separator`, and what stands after it.
std::pair<std::string, std::string> split(const std::string& text, char separator) {
  const std::size_t at = text.find(separator);
  return {text.substr(0, at), at == std::string::npos ? "" : text.substr(at + 1)};
}

std::vector<std::int64_t> parse_sizes(const std::string& text) {
  std::vector<std::int64_t> sizes;
  for (std::size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
    end = text.find(',', start);
    const auto size = parse_number<std::int64_t>(std::string_view(text).substr(start, end - start));
    if (!size || *size < 0) {
      throw InputError(fmt::format("'{}' is not a list of sizes, such as 256 or 32,8", text));
    }
    sizes.push_back(*size);
  }
  return sizes;
}

std::optional<std::uint64_t> scalar_bits(DType type, const std::string& text) {
  if (type.is_float()) {
    const std::optional<double> value = parse_number<double>(text);
    if (!value) return std::nullopt;
    const std::uint64_t bits = runtime::float_to_bits(type, *value);
    const bool overflows = std::isinf(runtime::float_from_bits(type, bits)) && !std::isinf(*value);
    return overflows ? std::nullopt : std::optional(bits);
  }
  if (type.is_signed()) {
    const std::optional<std::int64_t> value = parse_number<std::int64_t>(text);
    if (!value || (*value < 0 ? ~*value : *value) >> (type.bits - 1) != 0) return std::nullopt;
    return *value;
  }
  const std::optional<std::uint64_t> value = parse_number<std::uint64_t>(text);
  const int width = type.is_bool() ? 1 : type.bits;
  return value && !type.is_complex() && *value >> (width - 1) <= 1 ? value : std::nullopt;
}

KernelArgument parse_bytes(const std::string& digits) {
  std::vector<std::byte> bytes;
  for (std::size_t i = 0; i < digits.size(); i += 2) {
    if (std::isxdigit(static_cast<unsigned char>(digits[i])) == 0 ||
        std::isxdigit(static_cast<unsigned char>(digits[i + 1])) == 0) {
      throw InputError("each byte takes two hexadecimal digits");
    }
    bytes.push_back(static_cast<std::byte>(std::stoi(digits.substr(i, 2), nullptr, 16)));
  }
  return KernelArgument(bytes);
}

KernelArgument parse_value(const std::string& text, std::mt19937& random) {
  if (text == "null") return nullptr;
  if (suffix_of(text) == ".npy") return read_npy_as_saved(text);
  const auto [kind, rest] = split(text, ':');
  if (rest.empty()) {
    throw InputError(
        "an argument is FILE.npy, a typed value such as i32:1000, null, bytes:HEX, or a new array "
        "such as zeros:f32:64,1000 (or empty:, or random:)");
  }
  if (kind == "bytes") return parse_bytes(rest);
  if (kind == "zeros" || kind == "empty" || kind == "random") {
    const auto [type, sizes] = split(rest, ':');
    if (kind == "random") return random_array(parse_sizes(sizes), DType::parse(type), random);
    const Array array(parse_sizes(sizes), DType::parse(type));
    std::fill_n(array.data<char>(), array.size() * array.type().bytes(), 0);
    KernelArgument argument(array);
    argument.uninitialized = kind == "empty";
    return argument;
  }
  const DType type = DType::parse(kind);
  const std::optional<std::uint64_t> bits = scalar_bits(type, rest);
  if (!bits) throw InputError(fmt::format("'{}' is not a value of type {}", rest, kind));
  return KernelArgument(std::as_bytes(std::span(&*bits, 1)).first(type.bytes()));
}

/// `[NAME=]VALUE`.
KernelArgument parse_argument(const std::string& text, std::size_t position, std::mt19937& random) {
  const auto [name, value] = split(text, '=');
  const bool named =
      !name.empty() && !value.empty() &&
      std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
  try {
    KernelArgument argument = parse_value(named ? value : text, random);
    argument.name = named ? name : fmt::format("arg{}", position);
    return argument;
  } catch (const InputError& error) {
    throw InputError(fmt::format("--arg {}: {}", text, error.what()));
  }
}

/// `NAME=FILE`.
std::pair<Array, std::string> parse_save(const std::string& text,
                                         const std::vector<KernelArgument>& arguments) {
  const auto [name, path] = split(text, '=');
  std::vector<std::string> names;
  for (const KernelArgument& argument : arguments) {
    if (!argument.array) continue;
    if (argument.name == name && !path.empty() && path != "-") return {*argument.array, path};
    names.push_back(argument.name);
  }
  throw InputError(fmt::format("--save {}: give NAME=FILE.npy, where NAME is one of the arrays: {}",
                               text, fmt::join(names, ", ")));
}

}  // namespace

bool is_kernel_file(const std::string& path) {
  constexpr std::array suffixes{".ptx",   ".hsaco",  ".co", ".hipfb", ".o",
                                ".cubin", ".fatbin", ".cu", ".hip"};
  return std::ranges::count(suffixes, suffix_of(path)) != 0;
}

bool wants_kernel_file(const Options& options) {
  const LaunchOptions& launch = options.launch;
  return is_kernel_file(options.what) || !launch.grid.empty() || !launch.block.empty() ||
         launch.shared_bytes != 0 || !launch.kernel.empty() || !launch.arguments.empty() ||
         !launch.saves.empty();
}

CheckReport check_kernel_file(const Options& options) {
  const LaunchOptions& launch = options.launch;
  if (by_name::find_operator(options.what) != nullptr) {
    throw InputError(options.what + " is an operator, and chooses its own launch. Only a .ptx or " +
                     ".hsaco file takes --grid, --block, --shared, --kernel, --arg and --save");
  }
  if (!options.inputs.empty() || !options.shapes.empty() || !options.settings.empty() ||
      !options.dtype.empty()) {
    throw InputError(
        "a compiled kernel takes no -i, --shape, --dtype or --set. Give --arg for each parameter");
  }
  if (options.targets.size() > 1) throw InputError("a compiled kernel takes one --target at most");
  InputFile file(options.what);
  if (file.remaining() > max_code_bytes) file.fail("it is too large to be a kernel's code");
  const std::string code = file.read(file.remaining());
  if (launch.grid.empty() || launch.block.empty()) {
    throw InputError(
        "a compiled kernel needs its launch, as in --grid 64 --block 256, and an --arg for each "
        "parameter");
  }

  std::mt19937 random(options.seed);
  std::vector<KernelArgument> arguments;
  for (const std::string& text : launch.arguments) {
    KernelArgument argument = parse_argument(text, arguments.size(), random);
    if (std::ranges::count(arguments, argument.name, &KernelArgument::name) != 0) {
      throw InputError("two arguments are named " + argument.name + ". Rename one");
    }
    arguments.push_back(std::move(argument));
  }
  std::vector<std::pair<Array, std::string>> saves;
  for (const std::string& text : launch.saves) saves.push_back(parse_save(text, arguments));
  const std::vector<std::int64_t> grid = parse_sizes(launch.grid);
  const std::vector<std::int64_t> block = parse_sizes(launch.block);
  const std::optional<Target> target =
      options.targets.empty() ? std::nullopt : std::optional(options.target());

  const KernelCheckOptions chosen{
      .shared_bytes = launch.shared_bytes, .name = launch.kernel, .seed = options.seed};
  CheckReport report;
  try {
    report = target ? check_kernel(code, *target, grid, block, arguments, chosen)
                    : check_kernel(code, grid, block, arguments, chosen);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", options.what, error.what()));
  }
  OutputFiles files;
  for (const auto& [array, path] : saves) write_npy(files, path, array);
  files.commit();
  return report;
}

}  // namespace warpfold::cli

#include "tools/cli/onnx.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <random>

#include "graph/compile/inspect.h"
#include "onnx/import.h"
#include "runtime/settings.h"
#include "tools/cli/npy.h"
#include "tools/cli/npz.h"

namespace warpfold::cli {
namespace {

using graph::onnx::Dimension;
using graph::onnx::Input;
using graph::onnx::quote;

/// Each size comes from --shape, the file, an earlier input's size of the same name, or --set.
std::vector<Array> generate_inputs(const std::vector<Input>& wanted,
                                   const std::vector<Shape>& given, by_name::Settings& settings,
                                   std::uint64_t seed) {
  std::mt19937 random(seed);
  std::map<std::string, std::int64_t> named;
  std::vector<Array> arrays;
  for (const Input& input : wanted) {
    const std::vector<Dimension> declared = input.shape.value_or(std::vector<Dimension>(1));
    std::vector<std::int64_t> shape;
    if (arrays.size() < given.size()) {
      for (const Expr& size : given[arrays.size()]) {
        const std::optional<std::int64_t> fixed = size.constant();
        shape.push_back(fixed ? *fixed : settings.integer(size->name).value_or(default_size));
      }
    } else {
      for (auto [size, name] : declared) {
        if (size < 0 && !name.empty()) {
          size = named.contains(name) ? named[name] : settings.integer(name).value_or(-1);
        }
        if (size < 0) {
          throw InputError(
              fmt::format("input {} has the shape {}. Give its sizes with --shape, --set NAME=SIZE "
                          "or -i IN.npy",
                          quote(input.name), input.port().shape_text));
        }
        shape.push_back(size);
      }
    }
    for (std::size_t axis = 0; axis < std::min(shape.size(), declared.size()); ++axis) {
      named.emplace(declared[axis].name, shape[axis]);
    }
    graph::onnx::checked_bytes(shape, input.type);
    arrays.push_back(random_array(shape, input.type, random));
  }
  return arrays;
}

void add(Counters& total, const Counters& one) {
  total.global_read_bytes += one.global_read_bytes;
  total.global_written_bytes += one.global_written_bytes;
  if (total.narrowest_access == 0 ||
      (one.narrowest_access != 0 && one.narrowest_access < total.narrowest_access)) {
    total.narrowest_access = one.narrowest_access;
  }
  total.widest_access = std::max(total.widest_access, one.widest_access);
  total.sectors += one.sectors;
  total.min_sectors += one.min_sectors;
  total.bank_conflicts += one.bank_conflicts;
  total.barriers = std::max(total.barriers, one.barriers);
  total.cross_lane_operations = std::max(total.cross_lane_operations, one.cross_lane_operations);
}

void add(CheckReport& total, const std::string& layer, const CheckReport& one) {
  total.ran_on = one.ran_on;
  total.ok &= one.ok;
  total.kernels += one.kernels;
  total.error = std::max(total.error, one.error);
  total.registers = std::max(total.registers, one.registers);
  total.spill_bytes = std::max(total.spill_bytes, one.spill_bytes);
  if (one.counters) add(total.counters ? *total.counters : total.counters.emplace(), *one.counters);
  for (const Fault& fault : one.faults) {
    total.faults.push_back({fault.kind, fmt::format("layer {}: {}", quote(layer), fault.message)});
  }
  for (const std::string& note : one.notes) {
    total.notes.push_back(fmt::format("layer {}: {}", quote(layer), note));
  }
}

OnnxFile open_file(const WorkloadOptions& options) {
  OnnxFile file(options.what);
  if (options.state.empty() && options.capacity == 0) return file;
  OnnxState state{.capacity = options.capacity};
  for (const std::string& entry : options.state) {
    const std::size_t sign = entry.find('=');
    if (sign == std::string::npos)
      throw InputError("--state takes INPUT=OUTPUT, not " + quote(entry));
    const std::string name = entry.substr(0, sign);
    const std::string value = entry.substr(sign + 1);
    const auto size = runtime::parse_number<std::int64_t>(value);
    if (size && std::ranges::count(file.inputs(), name, &Port::name) == 0) {
      state.sizes[name] = *size;
    } else {
      state.pairs[name] = value;
    }
  }
  return file.with_state(state);
}

}  // namespace

OnnxWorkload::OnnxWorkload(const WorkloadOptions& options, bool needs_inputs, std::uint64_t seed)
    : file_(open_file(options)) {
  const std::vector<Input>& wanted = file_.file().graph.inputs;
  const std::vector<Shape> shapes = by_name::parse_shapes(options.shapes);
  const bool archived = options.inputs.size() == 1 && is_npz(options.inputs[0]);
  if (shapes.size() > wanted.size() ||
      (!archived && !options.inputs.empty() && options.inputs.size() != wanted.size())) {
    std::vector<std::string> names;
    for (const auto& input : wanted) names.push_back(quote(input.name));
    throw InputError(fmt::format(
        "{} takes {} input{} ({}). Give one -i or --shape for each, or one .npz", options.what,
        names.size(), names.size() == 1 ? "" : "s", fmt::join(names, ", ")));
  }
  if (!options.dtype.empty() && !wanted.empty() && DType::parse(options.dtype) != wanted[0].type) {
    throw InputError(fmt::format("input {} of {} is {}, not {}. Leave out --dtype",
                                 quote(wanted[0].name), options.what, wanted[0].type.name(),
                                 options.dtype));
  }

  by_name::Settings settings(options.settings);
  OnnxBindings bindings;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    std::vector<std::int64_t>& fixed = bindings.shapes[wanted[i].name];
    for (const Expr& size : shapes[i]) fixed.push_back(size.constant().value_or(-1));
  }
  if (archived) inputs_ = read_npz(options.inputs[0], file_.inputs());
  for (std::size_t i = 0; !archived && i < options.inputs.size(); ++i) {
    inputs_.push_back(read_npy(options.inputs[i], wanted[i].type));
  }
  if (needs_inputs && inputs_.empty()) inputs_ = generate_inputs(wanted, shapes, settings, seed);
  if (!needs_inputs) kernel_ = settings.integer("kernel");
  settings.refuse_unknown_keys();
  builder_ = import_file(file_.file(), bindings, inputs_).builder;
}

CheckReport OnnxWorkload::check(const Target& target, const CheckOptions& options) const {
  CheckReport total{.target = target.name(), .ok = true};
  total.ran_on = target.is_gpu() ? CheckReport::RanOn::emulator : CheckReport::RanOn::device;
  try {
    graph::trace(builder_, target, inputs_, [&](const auto& layer, const auto& op, auto arguments) {
      CheckReport one = warpfold::check(op, target, {arguments.begin(), arguments.end()}, options);
      add(total, layer, one);
      if (!one.ok) throw Error(one.not_checked);
    });
  } catch (const Error& error) {
    // The run ends at the first layer that is at fault or cannot be checked.
    if (total.ok) throw;
    total.not_checked = error.what();
  }
  return total;
}

std::vector<Operator> OnnxWorkload::kernels(const Target& target) const {
  std::vector<Operator> all;
  for (const auto& kernel : graph::operators(builder_, target)) all.push_back(kernel.op);
  if (!kernel_) return all;
  if (*kernel_ < 0 || *kernel_ >= std::ssize(all)) {
    throw InputError(fmt::format("there is no kernel {}: the model has {}", *kernel_, all.size()));
  }
  return {all[*kernel_]};
}

}  // namespace warpfold::cli

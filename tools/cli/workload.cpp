#include "tools/cli/workload.h"

#include <fmt/format.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <random>
#include <utility>

#include "arith/simplify.h"
#include "driver/jit.h"
#include "ir/text.h"
#include "tools/cli/kernel_file.h"
#include "tools/cli/npy.h"

namespace warpfold::cli {
namespace {

using Role = ir::ProgramParameter::Role;

constexpr std::uint64_t max_ir_bytes = std::uint64_t{64} << 20;

std::string shape_text(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const Expr& size : shape) sizes.push_back(size.to_string());
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

Expr evaluate(const Expr& size, const ir::ExprMap<Expr>& values) {
  return arith::simplify(ir::substitute(size, values));
}

std::vector<ir::ProgramParameter> inputs_of(const Instance& instance) {
  std::vector<ir::ProgramParameter> inputs = instance.parameters;
  std::erase_if(inputs, [](const auto& parameter) { return parameter.role != Role::input; });
  return inputs;
}

Argument scalar_value(const Var& scalar, by_name::Settings& settings) {
  if (scalar.type().is_float()) {
    if (const auto value = settings.real(scalar.name())) return *value;
  } else if (const auto value = settings.integer(scalar.name())) {
    return *value;
  }
  throw InputError(fmt::format("the scalar {0} has no value. Add --set {0}=VALUE", scalar.name()));
}

}  // namespace

bool is_onnx(const WorkloadOptions& options) {
  return strcasecmp(std::filesystem::path(options.what).extension().c_str(), ".onnx") == 0;
}

Array random_array(const std::vector<std::int64_t>& shape, DType type, std::mt19937& random) {
  // One stretch of values, repeated: a large input is then made at the speed of a copy.
  constexpr std::int64_t length = 65521;
  std::vector<double> values(type.is_complex() ? 2 * length : length);
  std::normal_distribution<double> normal(0, 3);
  for (double& value : values) {
    value = type.part().is_float() ? normal(random) : static_cast<double>(random() % 2);
  }
  const Array stretch = Array::from_values({length}, type, values);
  const std::int64_t stretch_bytes = stretch.size() * type.bytes();
  Array array(shape, type);
  const std::int64_t bytes = array.size() * type.bytes();
  for (std::int64_t done = 0; done < bytes; done += stretch_bytes) {
    std::copy_n(stretch.data<char>(), std::min(stretch_bytes, bytes - done),
                array.data<char>() + done);
  }
  return array;
}

IrFile read_ir_file(const std::string& path) {
  InputFile file(path);
  if (file.remaining() > max_ir_bytes) file.fail("it is too large to be IR text");
  const std::string text = file.read(file.remaining());
  try {
    return {text, ir::parse_program(text)};
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path, error.what()));
  }
}

std::vector<Array> Instance::generate_inputs() const {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): runs must be repeatable.
  std::vector<Array> arrays;
  for (const ir::ProgramParameter& input : inputs_of(*this)) {
    arrays.push_back(random_array(input_shapes[arrays.size()], input.type(), random));
  }
  return arrays;
}

std::vector<Argument> Instance::arguments(const std::vector<Array>& inputs,
                                          const std::vector<Array>& outputs) const {
  std::vector<Argument> result;
  auto input = inputs.begin();
  auto output = outputs.begin();
  for (const ir::ProgramParameter& parameter : parameters) {
    if (parameter.role == Role::scalar) {
      result.push_back(scalars.at(parameter.scalar.name()));
    } else if (parameter.role == Role::input) {
      result.emplace_back(*input++);
    } else if (!outputs.empty()) {
      result.emplace_back(*output++);
    }
  }
  return result;
}

Workload::Workload(WorkloadOptions options)
    : options_(std::move(options)),
      named_(by_name::find_operator(options_.what)),
      shapes_(by_name::parse_shapes(options_.shapes)) {
  if (!options_.state.empty() || options_.capacity != 0) {
    throw InputError("only an ONNX file has state. Leave out --state and --capacity");
  }
  if (named_ == nullptr) {
    if (access(options_.what.c_str(), F_OK) != 0) {
      throw InputError(fmt::format("'{}' is neither an operator nor a file. The operators are: {}",
                                   options_.what, by_name::operator_names()));
    }
    if (is_onnx(options_)) throw InputError("only run, check, bench and compile take an ONNX file");
    if (is_kernel_file(options_.what)) throw InputError("only check takes a compiled kernel");
    ir_text_ = read_ir_file(options_.what).text;
  }

  if (!options_.dtype.empty()) type_ = DType::parse(options_.dtype);
  for (const std::string& path : options_.inputs) {
    Array array = read_npy_as_saved(path, type_);
    if (options_.dtype.empty()) {
      if (inputs_.empty()) type_ = array.type();
    } else if (array.type() != type_ && array.type().part().is_float()) {
      array = read_npy(path, type_);
    }
    if (shapes_.size() == inputs_.size()) {
      shapes_.emplace_back(array.shape().begin(), array.shape().end());
    }
    inputs_.push_back(std::move(array));
  }
  if (named_ != nullptr && shapes_.empty()) {
    throw InputError(fmt::format("{} needs its input's shape. Add --shape 64,1000, or -i IN.npy",
                                 options_.what));
  }
}

Operator Workload::make(const Target& target, by_name::Settings& settings) const {
  return named_ != nullptr ? named_({shapes_, type_, settings, target})
                           : Operator::from_ir(ir_text_);
}

Operator Workload::make(const Target& target) const {
  by_name::Settings settings(options_.settings);
  Operator op = make(target, settings);
  settings.refuse_unknown_keys();
  return op;
}

/// Reads run-time sizes off the files and the numbers in --shape.
void Workload::bind_given_shapes(const Instance& instance, ir::ExprMap<Expr>& sizes) const {
  const std::vector<ir::ProgramParameter> wanted = inputs_of(instance);
  if (shapes_.size() > wanted.size() || (!inputs_.empty() && inputs_.size() != wanted.size())) {
    std::vector<std::string> names;
    for (const ir::ProgramParameter& input : wanted) names.push_back(input.buffer->name);
    throw InputError(fmt::format("{} takes {} input{} ({}). Give one -i or --shape for each",
                                 options_.what, names.size(), names.size() == 1 ? "" : "s",
                                 fmt::join(names, ", ")));
  }
  for (std::size_t i = 0; i < shapes_.size(); ++i) {
    const Shape& shape = wanted[i].shape;
    const Shape given =
        inputs_.empty() ? shapes_[i] : Shape(inputs_[i].shape().begin(), inputs_[i].shape().end());
    bool fits = given.size() == shape.size();
    for (std::size_t axis = 0; fits && axis < shape.size(); ++axis) {
      const std::optional<std::int64_t> size = ir::as_integer(given[axis]);
      if (!size) continue;
      if (shape[axis]->op == ir::Op::variable) {
        sizes.try_emplace(shape[axis], ir::constant(shape[axis].type(), *size));
      }
      fits = ir::as_integer(evaluate(shape[axis], sizes)).value_or(*size) == *size;
    }
    if (!fits) {
      Shape known;
      for (const Expr& size : shape) known.push_back(evaluate(size, sizes));
      throw InputError(fmt::format("input {} of {} must have the shape {}, not {}",
                                   wanted[i].buffer->name, options_.what, shape_text(known),
                                   shape_text(given)));
    }
  }
}

Instance Workload::instantiate(const Target& target) const {
  by_name::Settings settings(options_.settings);
  Instance instance{.op = make(target, settings)};
  instance.parameters = driver::lower(instance.op, target).parameters;

  ir::ExprMap<Expr> sizes;
  const auto bind = [&](const Expr& variable, std::int64_t value) {
    const Expr& size =
        sizes.try_emplace(variable, ir::constant(variable.type(), value)).first->second;
    instance.values[variable->name] = static_cast<double>(size->integer);
  };
  for (const ir::ProgramParameter& parameter : instance.parameters) {
    if (parameter.role != Role::scalar) continue;
    const Argument value = scalar_value(parameter.scalar, settings);
    instance.scalars.emplace(parameter.scalar.name(), value);
    instance.values[parameter.scalar.name()] = value.real;
    if (value.kind == Argument::Kind::integer) bind(parameter.scalar, value.integer);
  }
  bind_given_shapes(instance, sizes);
  for (const ir::ProgramParameter& parameter : instance.parameters) {
    for (const Expr& size : parameter.shape) {
      if (size->op != ir::Op::variable) continue;
      // A size that is known already is not a key, so setting it as well is refused.
      const std::int64_t value =
          sizes.contains(size) ? 0 : settings.integer(size->name).value_or(default_size);
      if (value < 0) throw InputError(fmt::format("the size {} cannot be negative", size->name));
      bind(size, value);
    }
  }
  settings.refuse_unknown_keys();

  for (const ir::ProgramParameter& input : inputs_of(instance)) {
    std::vector<std::int64_t>& shape = instance.input_shapes.emplace_back();
    for (const Expr& size : input.shape) {
      shape.push_back(ir::as_integer(evaluate(size, sizes)).value());
    }
  }
  const std::vector<ir::ProgramParameter> inputs = inputs_of(instance);
  if (!options_.dtype.empty() && !inputs.empty() && inputs[0].type() != type_) {
    throw InputError(fmt::format("input {} of {} is {}, not {}. Leave out --dtype",
                                 inputs[0].buffer->name, options_.what, inputs[0].type().name(),
                                 type_.name()));
  }
  return instance;
}

}  // namespace warpfold::cli

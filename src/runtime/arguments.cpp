#include "runtime/arguments.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/arrays/layout.h"
#include "runtime/containers.h"
#include "runtime/driver.h"
#include "runtime/half.h"

namespace warpfold {

Argument::Argument(const Array& array)
    : type(array.type()),
      device(array.device()),
      data(array.data()),
      shape(array.shape()),
      strides(array.strides().data()),
      conjugated(array.is_conjugated()),
      read_only(array.is_read_only()) {}

namespace runtime {
namespace {

using Role = PlanParameter::Role;

/// Messages are put together here, out of the way of a call that succeeds.
template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Plan& plan, const PlanParameter& parameter,
                                                   fmt::format_string<const Args&...> problem,
                                                   const Args&... args) {
  throw InputError(fmt::format("argument {} of {} {}", parameter.name, plan.name,
                               fmt::format(problem, args...)));
}

std::string list(std::span<const std::int64_t> values) {
  return fmt::format("[{}]", fmt::join(values, ", "));
}

class Binder {
 public:
  Binder(const Plan& plan, std::int64_t* slots, bool outputs)
      : plan_(plan), slots_(slots), outputs_(outputs) {}

  Binding bind(std::span<const Argument> arguments) {
    check_count(arguments.size());
    std::fill_n(slots_, plan_.slots, 0);
    slots_[dense_slot] = 1;
    const Argument* argument = arguments.data();
    for (const PlanParameter& parameter : plan_.parameters) {
      if (parameter.role == Role::scalar) {
        slots_[parameter.slot] = scalar_bits(parameter, *argument++);
      } else if (given(parameter)) {
        bind_tensor(parameter, *argument++);
      }
    }
    slots_[alignment_slot] = address_bits_ & -address_bits_;

    bool some_output = false;
    bool some_element = false;
    for (const PlanParameter& parameter : plan_.parameters) {
      if (given(parameter)) check_shape(parameter);
    }
    for (const PlanParameter& parameter : plan_.parameters) {
      if (!outputs_ || parameter.role != Role::output) continue;
      some_output = true;
      if (!occupied(parameter)) continue;
      some_element = true;
      check_overlap(parameter);
    }
    return {first_tensor_ ? device_ : Device{plan_.device}, some_output && !some_element};
  }

 private:
  bool given(const PlanParameter& parameter) const {
    return outputs_ || parameter.role != Role::output;
  }

  Layout layout(const PlanParameter& tensor) const {
    const std::int64_t* own = slots_ + tensor.slot;
    const std::size_t rank = tensor.shape.size();
    return {own[0], tensor.type.bytes(), {own + 1, rank}, own + 1 + rank};
  }

  bool occupied(const PlanParameter& parameter) const {
    return parameter.role != Role::scalar && std::ranges::count(layout(parameter).shape, 0) == 0;
  }

  void check_count(std::size_t count) const {
    std::size_t wanted = 0;
    for (const PlanParameter& parameter : plan_.parameters) wanted += given(parameter) ? 1 : 0;
    if (count == wanted) return;
    std::vector<std::string> names;
    for (const PlanParameter& parameter : plan_.parameters) {
      if (given(parameter)) names.push_back(parameter.name);
    }
    throw InputError(fmt::format("{} takes {} {}{} ({}), but was given {}", plan_.name, wanted,
                                 outputs_ ? "argument" : "input", wanted == 1 ? "" : "s",
                                 fmt::join(names, ", "), count));
  }

  std::int64_t scalar_bits(const PlanParameter& parameter, const Argument& argument) const {
    const DType type = parameter.type;
    const bool real = argument.kind == Argument::Kind::real;
    if (argument.kind == Argument::Kind::tensor || (real && !type.is_float())) {
      refuse(plan_, parameter, "must be a scalar of type {}, but is {}", type.name(),
             real ? "a real number" : "a tensor");
    }
    const std::int64_t value = argument.integer;
    if (type.is_float()) {
      return float_to_bits(type, real ? argument.real : static_cast<double>(value));
    }
    if (type.bits == 64) return value;
    const std::int64_t above = value >> (type.is_bool() ? 1 : type.bits - type.is_signed());
    if (above != 0 && (above != -1 || !type.is_signed())) {
      refuse(plan_, parameter, "is {}, which does not fit {}", value, type.name());
    }
    return value;
  }

  void check_device(const PlanParameter& parameter, Device device) {
    if (first_tensor_ == nullptr) {
      first_tensor_ = &parameter;
      device_ = {plan_.device, plan_.device == device.kind && device.kind != Device::Kind::cpu
                                   ? device.index
                                   : 0};
    }
    if (device == device_) return;
    if (device.kind == plan_.device && first_tensor_ != &parameter) {
      refuse(plan_, parameter, "is on {}, but {} is on {}. Move them to one device", device.name(),
             first_tensor_->name, device_.name());
    }
    refuse(plan_, parameter, "is on {}, but this kernel for {} needs it on {}. Move it there{}",
           device.name(), plan_.target, device_.name(),
           device == Device() ? ", or compile with `emulate` to run that code on the CPU" : "");
  }

  void bind_tensor(const PlanParameter& parameter, const Argument& argument) {
    if (argument.kind != Argument::Kind::tensor) {
      refuse(plan_, parameter, "must be a tensor, but is a scalar");
    }
    check_device(parameter, argument.device);
    if (argument.type != parameter.type) {
      refuse(plan_, parameter, "must have type {}, but has {}", parameter.type.name(),
             argument.type.name());
    }
    if (argument.conjugated) {
      refuse(plan_, parameter,
             "is a conjugated view. Use conj in the definition, or copy it with Array::to");
    }
    if (argument.read_only && parameter.role == Role::output) {
      refuse(plan_, parameter, "is an output, but is read-only. Give it memory of its own");
    }
    const std::size_t rank = parameter.shape.size();
    if (argument.shape.size() != rank) {
      refuse(plan_, parameter, "must have shape {}, but has {}", parameter.shape_text,
             list(argument.shape));
    }
    const auto count = element_count(argument.shape, argument.type.bytes());
    if (!count) {
      refuse(plan_, parameter, "has shape {}, in which a size is negative or too large",
             list(argument.shape));
    }

    std::int64_t* own = slots_ + parameter.slot;
    own[0] = reinterpret_cast<std::int64_t>(argument.data);
    fill_row_major(argument.shape, own + 1 + rank);
    for (std::size_t i = 0; i < rank; ++i) {
      own[1 + i] = argument.shape[i];
      if (argument.strides != nullptr && argument.shape[i] > 1) {
        own[1 + rank + i] = argument.strides[i];
      }
    }
    if (*count != 0) check_memory(parameter);
  }

  void check_memory(const PlanParameter& parameter) {
    const Layout tensor = layout(parameter);
    if (tensor.address == 0) refuse(plan_, parameter, "has elements, but its data is null");
    if (const int bytes = parameter.type.part().bytes(); (tensor.address & (bytes - 1)) != 0) {
      refuse(plan_, parameter, "is at address {:#x}, which is not aligned to its {}-byte {}",
             tensor.address, bytes, parameter.type.is_complex() ? "parts" : "elements");
    }
    if (!tensor.reach()) {
      refuse(plan_, parameter, "has shape {} and strides {}, which reach outside any memory",
             list(tensor.shape), list({tensor.strides, tensor.shape.size()}));
    }
    address_bits_ |= tensor.address;
    if (!tensor.row_major()) slots_[dense_slot] = 0;
  }

  void check_shape(const PlanParameter& parameter) const {
    for (std::size_t i = 0; i < parameter.shape.size(); ++i) {
      if (parameter.shape[i].evaluate(slots_) == slots_[parameter.slot + 1 + i]) continue;
      std::vector<std::int64_t> sizes;
      for (const Formula& size : parameter.shape) sizes.push_back(size.evaluate(slots_));
      const std::string here = list(sizes);
      refuse(plan_, parameter, "must have shape {}{}, but has {}", parameter.shape_text,
             here == parameter.shape_text ? "" : ", here " + here, list(layout(parameter).shape));
    }
  }

  void check_overlap(const PlanParameter& output) const {
    const Layout written = layout(output);
    if (slots_[dense_slot] == 0 && overlaps_itself(written)) {
      refuse(plan_, output,
             "is an output whose elements overlap: it has shape {} and strides {}. Give each "
             "element memory of its own",
             list(written.shape), list({written.strides, written.shape.size()}));
    }
    for (const PlanParameter& other : plan_.parameters) {
      if (&other == &output || !occupied(other)) continue;
      const bool may_overwrite = &other - plan_.parameters.data() == output.overwritten;
      if (may_overwrite && is_same_view(output, other)) continue;
      if (overlap(written, layout(other))) {
        refuse(plan_, output, "is an output that overlaps {}. Give it {}memory of its own",
               other.name, may_overwrite ? "exactly the same view, or " : "");
      }
    }
  }

  bool is_same_view(const PlanParameter& a, const PlanParameter& b) const {
    const std::size_t slots = 1 + 2 * a.shape.size();
    return a.shape.size() == b.shape.size() &&
           std::equal(slots_ + a.slot, slots_ + a.slot + slots, slots_ + b.slot);
  }

  const Plan& plan_;
  std::int64_t* slots_;
  bool outputs_;
  const PlanParameter* first_tensor_ = nullptr;
  Device device_;
  std::uint64_t address_bits_ = max_alignment;
};

}  // namespace

Binding bind_arguments(const Plan& plan, std::span<const Argument> arguments, std::int64_t* slots) {
  return Binder(plan, slots, true).bind(arguments);
}

OutputShapes output_shapes(const Plan& plan, std::span<const Argument> inputs) {
  StackArray<std::int64_t> slots(plan.slots);
  OutputShapes outputs{Binder(plan, slots.data(), false).bind(inputs).device};
  for (const PlanParameter& parameter : plan.parameters) {
    if (parameter.role != PlanParameter::Role::output) continue;
    std::vector<std::int64_t>& shape = outputs.shapes.emplace_back();
    for (const Formula& size : parameter.shape) {
      const std::int64_t own_slot = parameter.slot + 1 + std::ssize(shape);
      if (size.steps.size() == 1 && size.steps[0].op == Formula::Op::slot &&
          size.steps[0].operand == own_slot) {
        throw InputError(fmt::format(
            "the inputs of {} do not settle the shape {} of its output {}. Allocate it yourself",
            plan.name, parameter.shape_text, parameter.name));
      }
      shape.push_back(size.evaluate(slots.data()));
    }
  }
  return outputs;
}

std::vector<Argument> with_outputs(const Plan& plan, std::span<const Argument> inputs,
                                   std::span<const Array> outputs) {
  std::vector<Argument> all;
  all.reserve(plan.parameters.size());
  auto input = inputs.begin();
  auto output = outputs.begin();
  for (const PlanParameter& parameter : plan.parameters) {
    all.push_back(parameter.role == PlanParameter::Role::output ? *output++ : *input++);
  }
  return all;
}

Array view_of(const Argument& tensor, const std::shared_ptr<void>& owner) {
  const std::size_t strides = tensor.strides != nullptr ? tensor.shape.size() : 0;
  return Array::view(std::shared_ptr<void>(owner, tensor.data),
                     {tensor.shape.begin(), tensor.shape.end()}, tensor.type, tensor.device,
                     {tensor.strides, tensor.strides + strides});
}

}  // namespace runtime
}  // namespace warpfold

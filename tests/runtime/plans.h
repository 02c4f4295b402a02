// Plans written by hand, so that the runtime is tested without the compiler.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <string>

#include "runtime/module.h"

namespace warpfold::runtime {

inline Formula constant(std::int64_t value) { return {{{Formula::Op::constant, value}}}; }
inline Formula slot(int position) { return {{{Formula::Op::slot, position}}}; }
inline Formula apply(Formula::Op op, std::initializer_list<Formula> operands) {
  Formula result;
  for (const Formula& operand : operands) {
    result.steps.insert(result.steps.end(), operand.steps.begin(), operand.steps.end());
  }
  result.steps.push_back({op});
  return result;
}

/// The slots of `scale(x, factor, y)`, where x and y are f32 [rows, columns] and factor is an i8.
enum ScaleSlot : std::uint8_t {
  x_slot = first_parameter_slot,
  rows_slot,
  columns_slot,
  x_strides_slot,
  factor_slot = x_strides_slot + 2,
  y_slot,
  y_strides_slot = y_slot + 3,
  scale_slots = y_strides_slot + 2,
};

inline Plan scale_plan(Device::Kind device = Device::Kind::cpu) {
  using Role = PlanParameter::Role;
  const std::vector shape{slot(rows_slot), slot(columns_slot)};
  return {.name = "scale",
          .target = "test",
          .device = device,
          .parameters = {{"x", Role::input, f32, x_slot, shape, "[rows, columns]"},
                         {"factor", Role::scalar, i8, factor_slot},
                         {"y", Role::output, f32, y_slot, shape, "[rows, columns]"}},
          .slots = scale_slots,
          .variants = {{constant(1)}}};
}

/// Matches a function that throws E with `text` in its message.
template <class E = InputError>
auto fails_with(const std::string& text) {
  return testing::ThrowsMessage<E>(testing::HasSubstr(text));
}

}  // namespace warpfold::runtime

#include "runtime/plan.h"

#include <algorithm>

#include "runtime/containers.h"

namespace warpfold::runtime {
namespace {

using Op = Formula::Op;

std::int64_t apply(Op op, std::int64_t a, std::int64_t b) {
  // Sizes come from the caller, so overflow must be harmless.
  const auto wrapping = static_cast<std::uint64_t>(a);
  switch (op) {
    case Op::add: return wrapping + b;
    case Op::sub: return wrapping - b;
    case Op::mul: return wrapping * b;
    case Op::div:
      if (b == 0 || b == -1) return wrapping * b;
      return a / b - (a % b != 0 && (a < 0) != (b < 0));
    case Op::mod:
      if (b == 0 || b == -1) return 0;
      return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
    case Op::min: return std::min(a, b);
    case Op::max: return std::max(a, b);
    case Op::eq: return a == b;
    default: return a < b;
  }
}

}  // namespace

std::int64_t Formula::evaluate(const std::int64_t* slots) const {
  // Most sizes and arguments are one slot.
  if (steps.size() == 1 && steps[0].op == Op::slot) return slots[steps[0].operand];
  StackArray<std::int64_t> stack(steps.size());
  std::int64_t* below = stack.data();
  std::int64_t top = 0;
  for (const auto [op, operand] : steps) {
    if (op == Op::constant || op == Op::slot) {
      *below++ = top;
      top = op == Op::slot ? slots[operand] : operand;
    } else if (op == Op::select) {
      below -= 2;
      top = below[0] != 0 ? below[1] : top;
    } else {
      top = apply(op, *--below, top);
    }
  }
  return top;
}

TensorMapValues TensorMap::evaluate(const std::int64_t* slots) const {
  TensorMapValues values{.address = static_cast<std::uint64_t>(address.evaluate(slots)),
                         .rank = static_cast<int>(shape.size()),
                         .element_bytes = element_bytes,
                         .swizzle_bytes = swizzle_bytes};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    values.shape.at(d) = shape[d].evaluate(slots);
    values.box.at(d) = box.at(d);
    if (d > 0) values.strides.at(d - 1) = strides.at(d - 1).evaluate(slots);
  }
  return values;
}

}  // namespace warpfold::runtime

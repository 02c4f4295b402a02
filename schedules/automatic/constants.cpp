#include "schedules/automatic/constants.h"

#include <algorithm>

#include "tensor/definition.h"
#include "tensor/index.h"

namespace warpfold::ops {

Operator packing_operator(const Packing& packing, const Target& target) {
  const std::vector<Parameter> parameters{packing.constant, packing.stage};
  if (!packing.tile) return auto_schedule(parameters, target);
  Schedule schedule({packing.stage});
  packing.tile(schedule);
  return {schedule, parameters};
}

Prepacked auto_schedule_prepacked(const std::vector<Parameter>& parameters, const Tensor& constant,
                                  const Target& target, ConvAlgorithm algorithm) {
  auto [run, packings] = auto_schedule_packed(parameters, {constant}, target, {algorithm});
  if (packings.empty()) {
    const auto copy = [&](const Index& i) { return constant(i); };
    packings.push_back({constant, compute("packed", constant.shape(), copy)});
  }
  return {packing_operator(packings[0], target), std::move(run)};
}

Constants::Constants(std::vector<Tensor> inputs, const std::vector<Parameter>& parameters)
    : inputs_(std::move(inputs)) {
  for (const Parameter& parameter : parameters) {
    const Shape sizes =
        parameter.scalar.defined() ? Shape{parameter.scalar} : parameter.tensor.shape();
    scalars_.insert(scalars_.end(), sizes.begin(), sizes.end());
  }
}

void Constants::keep_if(const std::function<bool(const Tensor&)>& test) {
  std::erase_if(inputs_, std::not_fn(test));
}

bool Constants::has(const Tensor& input) const { return std::ranges::count(inputs_, input) > 0; }

std::optional<Tensor> Constants::source_of(const Expr& operand) const {
  std::optional<Tensor> source;
  const bool mixed = ir::contains(operand, [&](const Expr& e) {
    if (e->op == ir::Op::variable) {
      return std::ranges::any_of(scalars_, [&](const Expr& other) { return ir::equal(e, other); });
    }
    if (e->op != ir::Op::read) return false;
    if (!source) source = tensor::tensor_of(e);
    return source != tensor::tensor_of(e);
  });
  return !mixed && source && has(*source) ? source : std::nullopt;
}

Tensor Constants::hold(const Tensor& constant, const Tensor& stage,
                       std::function<void(Schedule&)> tile) {
  const auto found = std::ranges::find(packings_, constant, &Packing::constant);
  if (found != packings_.end()) return found->packed;
  packings_.push_back(
      {constant, stage, placeholder("packed", stage.shape(), stage.type()), std::move(tile)});
  return packings_.back().packed;
}

}  // namespace warpfold::ops

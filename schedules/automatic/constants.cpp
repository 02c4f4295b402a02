#include "schedules/automatic/constants.h"

#include <algorithm>

#include "tensor/definition.h"

namespace warpfold::ops {

std::optional<Tensor> Constants::source_of(const Expr& operand) const {
  std::optional<Tensor> source;
  const bool mixed = ir::contains(operand, [&](const Expr& e) {
    if (e->op != ir::Op::read) return false;
    if (!source) source = tensor::tensor_of(e);
    return source != tensor::tensor_of(e);
  });
  return !mixed && source && std::ranges::count(inputs_, *source) > 0 ? source : std::nullopt;
}

Tensor Constants::hold(const Tensor& constant, const Tensor& stage) {
  const auto found = std::ranges::find(packings_, constant, &Packing::constant);
  if (found != packings_.end()) return found->packed;
  packings_.push_back({constant, stage, placeholder("packed", stage.shape(), stage.type())});
  return packings_.back().packed;
}

}  // namespace warpfold::ops

#include "schedules/tiling/rows.h"

#include <algorithm>

namespace warpfold::ops {

Rows::Rows(const std::string& op, Shape sizes, int position) : shape(std::move(sizes)) {
  const auto rank = static_cast<int>(shape.size());
  if (position < -rank || position >= rank) {
    throw InputError(op + " has no axis " + std::to_string(position) + ": its input has " +
                     std::to_string(rank) + (rank == 1 ? " dimension" : " dimensions"));
  }
  axis = position < 0 ? position + rank : position;
  fastest = rank - 1;
  while (fastest > axis && shape[fastest].constant() == 1) --fastest;
}

Rows::Rows(const std::string& op, Shape sizes, int position, const Target& target)
    : Rows(op, std::move(sizes), position) {
  if (target.is_batch_invariant()) fastest = static_cast<int>(shape.size()) - 1;
}

std::vector<Expr> Rows::row_of(std::vector<Expr> element) const {
  element.erase(element.begin() + axis);
  return element;
}

std::vector<Expr> Rows::element(std::vector<Expr> row, const Expr& position) const {
  row.insert(row.begin() + axis, position);
  return row;
}

std::vector<Var> Rows::loops_of(const Stage& stage, Along along) const {
  std::vector<Var> loops = stage.loops();
  if (along == Along::reduces) std::rotate(loops.begin() + axis, loops.end() - 1, loops.end());
  return loops;
}

Knobs row_knobs(const std::string& name, const std::vector<Tensor>& tensors, const Target& target) {
  return target.is_batch_invariant() ? Knobs() : Knobs(name, tensors, target);
}

}  // namespace warpfold::ops

#include "codegen/llvm/words.h"

#include <algorithm>

#include "arith/polynomial.h"

namespace warpfold::codegen {
namespace {

using ir::Op;

Expr unbroadcast(const Expr& e) { return e->op == Op::broadcast ? e->args[0] : e; }
Expr first_lane(const Expr& index) { return index->lanes > 1 ? index->args[0] : index; }

class Interleaver {
 public:
  Expr operator()(const std::vector<Expr>& parts) {
    const auto known = done_.find(parts[0]);
    if (known != done_.end() && std::ranges::equal(known->second.first, parts, ir::equal)) {
      return known->second.second;
    }
    const Expr result = interleave(parts);
    done_[parts[0]] = {parts, result};
    return result;
  }

 private:
  Expr interleave(const std::vector<Expr>& parts) {
    const Expr& first = parts[0];
    const auto count = static_cast<int>(parts.size());
    const int lanes = first->lanes * count;
    if (unbroadcast(first)->lanes == 1 &&
        std::ranges::all_of(parts, [&](const Expr& e) { return ir::equal(e, first); })) {
      return ir::broadcast(unbroadcast(first), lanes);
    }
    if (first->op == Op::load) {
      const Expr& index = first->args[0];
      if (!are_adjacent_loads(parts) ||
          (index->lanes > 1 && !ir::is_constant(index->args[1], count))) {
        return {};
      }
      const Expr step = ir::constant(index->type, 1);
      return ir::load(first->buffer, ir::ramp(first_lane(index), step, lanes),
                      unbroadcast(first->args[1]));
    }
    const auto is_alike = [&](const Expr& e) {
      return e->op == first->op && e->type == first->type;
    };
    if (first->args.empty() || first->type.is_index() || ir::is_pinned(first->op) ||
        ir::traits(first->op).family == ir::OpTraits::Family::vector || first->op == Op::pack ||
        !std::ranges::all_of(parts, is_alike)) {
      return {};
    }
    ir::Node node = *first.node();
    node.lanes = lanes;
    for (std::size_t i = 0; i < node.args.size(); ++i) {
      std::vector<Expr> operands;
      for (const Expr& part : parts) operands.push_back(part->args[i]);
      node.args[i] = (*this)(operands);
      if (!node.args[i].defined()) return {};
    }
    return ir::make(std::move(node));
  }

  ir::ExprMap<std::pair<std::vector<Expr>, Expr>> done_;
};

}  // namespace

bool are_adjacent_loads(const std::vector<Expr>& parts) {
  const Expr& first = parts[0];
  for (std::int64_t i = 0; i < std::ssize(parts); ++i) {
    const Expr& part = parts[i];
    if (part->op != Op::load || part->buffer != first->buffer ||
        unbroadcast(part->args[1])->lanes > 1 || !ir::equal(part->args[1], first->args[1])) {
      return false;
    }
    const Expr& index = part->args[0];
    if (index->lanes > 1 &&
        (index->op != Op::ramp || !ir::equal(index->args[1], first->args[0]->args[1]))) {
      return false;
    }
    const arith::Polynomial gap = arith::Polynomial::of(first_lane(index)) -
                                  arith::Polynomial::of(first_lane(first->args[0]));
    if (!gap.terms.empty() || gap.constant != i) return false;
  }
  return true;
}

Expr interleaved(const std::vector<Expr>& parts) { return Interleaver()(parts); }

}  // namespace warpfold::codegen

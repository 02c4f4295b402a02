// A CPU's dot products. A sum of products of narrow values becomes a shorter one of whole words,
// which are tiled as floats would be.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>

#include "arith/simplify.h"
#include "ir/target_info.h"
#include "ir/words.h"

namespace warpfold::ops {

struct Dot {
  /// For two factors that have the type of their sum.
  static std::optional<Dot> of(const Expr& left, const Expr& right, const Target& target) {
    const ir::DotUnit* const unit = target.info().dot_unit(left->type);
    if (unit == nullptr) return std::nullopt;
    const ir::MatrixUnit types{.left = unit->left, .right = unit->right, .sum = unit->sum};
    if (const auto narrow = ir::factors_for(types, left, right, target.math())) {
      return Dot{unit, narrow->first, narrow->second, !ir::factors_for(types, left, right, {})};
    }
    const auto narrow = ir::factors_for(types, right, left, target.math());
    return narrow ? std::optional(Dot{unit, narrow->second, narrow->first}) : std::nullopt;
  }

  int depth() const { return unit->depth(); }

  /// One word of a run of `count` elements. Any that it lacks are 0.
  Expr word(const Expr& position, const Expr& count,
            const std::function<Expr(const Expr&)>& element) const {
    const bool is_whole = arith::proves(count % depth() == 0, {});
    std::vector<Expr> parts;
    for (int i = 0; i < depth(); ++i) {
      const Expr at = position * depth() + i;
      const Expr part = element(at);
      parts.push_back(is_whole ? part : select(at < count, part, ir::constant(part->type, 0)));
    }
    return ir::pack(std::move(parts));
  }

  /// A term of the sum, from a word of each factor.
  Expr times(const Expr& left_word, const Expr& right_word) const {
    return left->type == unit->left ? ir::dot(unit->sum, left_word, right_word)
                                    : ir::dot(unit->sum, right_word, left_word);
  }

  /// The registers that a step needs beyond its sums and one word of each factor.
  int temporaries() const { return unit->widens ? 5 : 0; }

  const ir::DotUnit* unit = nullptr;
  Expr left;  ///< The factors, in the unit's types.
  Expr right;
  bool rounds = false;  ///< Whether that loses any of their bits.
};

}  // namespace warpfold::ops

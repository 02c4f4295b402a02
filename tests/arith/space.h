// Small ranges of variables, to try a claim at every point with the reference evaluator's tape.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <utility>

#include "arith/simplify.h"
#include "tensor/tape.h"
#include "tests/support/full_run.h"

namespace warpfold::arith {

class Space {
 public:
  using Values = std::vector<tensor::Value>;

  /// A variable from `begin` to `end - 1`. The facts are told so, unless it is `secret`.
  Var add(const char* name, const Expr& begin, const Expr& end, bool secret = false) {
    const Var var(name);
    if (!secret) facts.bind(var, begin, end);
    loops_.push_back({var, begin, end});
    if (!secret)
      text_ += " " + var.name() + " in " + begin.to_string() + ".." + end.to_string() + ";";
    return var;
  }
  Var define(const char* name, const Expr& value) {
    const Var var = add(name, value, value + 1, true);
    facts.define(var, value);
    text_ += " " + var.name() + " = " + value.to_string() + ";";
    return var;
  }
  void assume(const Expr& condition) {
    facts.assume(condition);
    condition_ = condition_ && condition;
    text_ += " " + condition.to_string() + ";";
  }

  /// Fails, naming the point, unless all the claims hold everywhere. Returns the number of points.
  int expect(const Tuple& claims) const {
    ir::ExprMap<tensor::Value> point;
    const tensor::Tape::Environment environment{
        .variable = [&](const Expr& v) { return &point[v]; }};
    std::vector<tensor::Tape> bounds;
    for (const Loop& loop : loops_) bounds.emplace_back(Tuple{loop.begin, loop.end}, environment);
    Expr all = true;
    for (const Expr& claim : claims) all = all && claim;
    tensor::Tape verdict({condition_, all}, environment);
    int points = 0;
    const std::function<bool(std::size_t)> holds = [&](std::size_t level) {
      if (level == loops_.size()) {
        const Values& values = verdict.run();
        points += static_cast<int>(values[0].integer);
        return values[0].integer == 0 || values[1].integer != 0;
      }
      const Values& range = bounds[level].run();
      std::int64_t& value = point[loops_[level].var].integer;
      for (value = range[0].integer; value < range[1].integer; ++value) {
        if (!holds(level + 1)) return false;
      }
      return true;
    };
    if (holds(0)) return points;
    std::string where;
    for (const Loop& loop : loops_) {
      where += " " + loop.var.name() + " = " + std::to_string(point[loop.var].integer);
    }
    for (const Expr& claim : claims) {
      EXPECT_EQ(tensor::Tape({claim}, environment).run()[0].integer, 1)
          << claim.to_string() << "\nis false at" << where << "\ngiven" << text_;
    }
    return points;
  }

  Facts facts;

 private:
  struct Loop {
    Var var;
    Expr begin;
    Expr end;
  };
  std::vector<Loop> loops_;
  Expr condition_ = true;
  std::string text_;
};

/// Seeded index expressions and conditions over some variables.
class RandomExprs {
 public:
  explicit RandomExprs(int seed) : random_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }

  Expr index(int depth) {
    if (depth <= 0) {
      if (variables.empty() || between(0, 3) == 0) return between(-6, 9);
      return variables[random_() % variables.size()];
    }
    // Repeats are what makes rules apply.
    if (!made_.empty() && between(0, 7) == 0) return made_[random_() % made_.size()];
    return made_.emplace_back(operation(index(depth - 1), depth - 1));
  }

  Expr condition(int depth) {
    const int kind = between(0, depth > 0 ? 8 : 5);
    const Expr a = kind > 5 ? condition(depth - 1) : index(between(0, depth + 1));
    if (kind == 8) return !a;
    if (kind == 5) return a % between(2, 4) == 0;
    using enum ir::Op;
    const std::array ops{lt, le, lt, eq, ne, eq, bit_and, bit_or};
    return ir::make(ops.at(kind), {a, kind > 5 ? condition(depth - 1) : index(between(0, 1))});
  }

  std::vector<Expr> variables;

 private:
  Expr operation(const Expr& a, int depth) {
    using enum ir::Op;
    const std::array ops{add, add, add, sub, mul, mul,       div,
                         div, mod, mod, min, max, trunc_div, trunc_mod};
    const std::size_t kind = random_() % (ops.size() + 2);
    if (kind < ops.size()) {
      const ir::Op op = ops.at(kind);
      const bool scales = op == mul || op == div || op == mod;
      const Expr b = scales && between(0, 2) > 0 ? Expr(between(1, 4) * between(1, 3))
                                                 : index(between(0, depth));
      return ir::make(op, {a, b});
    }
    if (kind == ops.size()) return ir::make(select, {condition(0), a, index(depth)});
    const DType narrow = std::array{i64, i8, u8, boolean}.at(random_() % 4);
    return between(0, 1) == 0 ? warpfold::cast(index_type, warpfold::cast(narrow, a))
                              : ir::make(between(0, 1) == 0 ? neg : abs, {a});
  }

  std::mt19937 random_;
  std::vector<Expr> made_;
};

}  // namespace warpfold::arith

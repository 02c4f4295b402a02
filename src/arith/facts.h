// What is known about index values at a point in a program, and what follows from it.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "arith/polynomial.h"

namespace warpfold::arith {

/// Inclusive. The extreme values stand for no bound.
struct Range {
  static constexpr std::int64_t unbounded = std::numeric_limits<std::int64_t>::max();

  std::int64_t low = -unbounded;
  std::int64_t high = unbounded;

  bool finite() const { return low > -unbounded && high < unbounded; }
  bool within(std::int64_t least, std::int64_t most) const { return low >= least && high <= most; }
};

/// Whether an expression's value can change between two places: it reads memory or other lanes.
bool is_volatile(const Expr& e);

/// A value. Copy it to learn something for one scope only.
class Facts {
 public:
  /// Wherever `variable` appears, it lies from `begin` to `end - 1`. This does not imply that the
  /// range has any values in it.
  void bind(const Expr& variable, const Expr& begin, const Expr& end);
  /// `variable` names `value`.
  void define(const Expr& variable, const Expr& value);
  /// Learns from comparisons of indices, `x % n == 0`, and conjunctions and negations of those.
  void assume(const Expr& condition);

  Range range(const Expr& e) const;
  Range range(const Polynomial& p) const;
  /// A number that divides the value; 0 if the value is zero.
  std::int64_t divisor(const Polynomial& p) const;
  bool proves_nonnegative(const Polynomial& p) const;
  /// The least constant that provably bounds `e`, if there is one below 2^40.
  std::optional<std::int64_t> upper_bound(const Expr& e) const;

 private:
  struct Known {
    Expr atom;
    std::size_t hash = 0;  ///< The atom's, so that a search touches no node.
    Range range;
    std::int64_t divisor = 1;
    std::vector<Polynomial> limits;  ///< Non-negative wherever the atom appears.
  };

  const Known* find(const Expr& atom) const;
  Known& entry(const Expr& atom);
  void assume(const Expr& condition, bool holds);
  void assume_nonnegative(const Polynomial& p);
  // Atoms share their operands, so one query remembers those that it has met.
  using Ranges = ir::ExprMap<Range>;
  struct Search;
  Range range(const Expr& e, Ranges& done) const;
  Range range(const Polynomial& p, Ranges& done) const;
  Range atom_range(const Expr& atom, Ranges& done) const;
  std::vector<Polynomial> limits_of(const Expr& atom, Ranges& done) const;
  bool search(const Polynomial& p, int depth, Search& state) const;

  std::vector<Known> known_;
  std::vector<Polynomial> nonnegative_;
};

}  // namespace warpfold::arith

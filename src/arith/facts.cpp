#include "arith/facts.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace warpfold::arith {
namespace {

using ir::Op;

constexpr std::int64_t unbounded = Range::unbounded;
// Proofs scale polynomials by coefficients; below this size that cannot overflow.
constexpr std::int64_t largest_scale = std::int64_t{1} << 20;
constexpr std::int64_t largest_coefficient = std::int64_t{1} << 41;

std::int64_t saturating_mul(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (!__builtin_mul_overflow(a, b, &product)) return std::max(product, -unbounded);
  return (a < 0) == (b < 0) ? unbounded : -unbounded;
}

// Adds two bounds on the side where `none` means no bound.
std::int64_t add_bounds(std::int64_t a, std::int64_t b, std::int64_t none) {
  std::int64_t sum = 0;
  if (a == none || b == none || __builtin_add_overflow(a, b, &sum)) return none;
  return std::max(sum, -unbounded);
}

Range times(Range a, Range b) {
  const auto [low, high] =
      std::minmax({saturating_mul(a.low, b.low), saturating_mul(a.low, b.high),
                   saturating_mul(a.high, b.low), saturating_mul(a.high, b.high)});
  return {low, high};
}

Range exactly(std::int64_t value) { return {std::max(value, -unbounded), value}; }

// From the first multiple of `step` in `r` to the last: a positive multiple of 4 is at least 4.
Range multiples_in(Range r, std::int64_t step) {
  if (step < 2) return r;
  const auto down = [&](std::int64_t bound) {
    const bool is_huge = bound <= -largest_coefficient || bound >= largest_coefficient;
    return is_huge ? bound : bound - floor_mod(bound, step);
  };
  return {-down(-r.low), down(r.high)};
}

Range divided(Range a, Range b) {
  if (b.low < 0) return {};
  if (b.low == 0) return {std::min<std::int64_t>(a.low, 0), std::max<std::int64_t>(a.high, 0)};
  return {
      a.low == -unbounded ? a.low : std::min(floor_div(a.low, b.low), floor_div(a.low, b.high)),
      a.high == unbounded ? a.high : std::max(floor_div(a.high, b.low), floor_div(a.high, b.high))};
}

Range range_of_type(DType type) {
  if (type.is_float() || type.bits == 64) return {};
  return {*ir::as_integer(lowest(type)), *ir::as_integer(highest(type))};
}

bool is_index(const Expr& e) { return e->type == index_type && e->lanes == 1; }

std::int64_t magnitude(std::int64_t value) { return std::abs(std::max(value, -unbounded)); }

bool is_modest(const Polynomial& p) {
  return magnitude(p.constant) < largest_coefficient &&
         std::ranges::all_of(
             p.terms, [](const Term& t) { return magnitude(t.coefficient) < largest_coefficient; });
}

}  // namespace

bool is_volatile(const Expr& e) {
  return ir::contains(e, [](const Expr& n) { return n->op == Op::load || ir::is_pinned(n->op); });
}

const Facts::Known* Facts::find(const Expr& atom) const {
  const std::size_t hash = atom->hash;
  const auto found = std::ranges::find_if(known_, [&](const Known& known) {
    return known.hash == hash && ir::equal(known.atom, atom);
  });
  return found == known_.end() ? nullptr : &*found;
}

Facts::Known& Facts::entry(const Expr& atom) {
  const Known* known = find(atom);
  return known != nullptr ? known_[known - known_.data()]
                          : known_.emplace_back(Known{atom, atom->hash});
}

void Facts::bind(const Expr& variable, const Expr& begin, const Expr& end) {
  if (!is_index(variable)) return;
  const Polynomial self = Term{{variable}};
  const Polynomial first = Polynomial::of(begin);
  const Polynomial last = Polynomial::of(end) - 1;
  Known known{variable, variable->hash, {range(first).low, range(last).high}};
  // Where the range is empty any claim is true, and this one keeps the arithmetic in order.
  known.range.high = std::max(known.range.high, known.range.low);
  if (!first.terms.empty() && !is_volatile(begin)) known.limits.push_back(self - first);
  if (!last.terms.empty() && !is_volatile(end)) known.limits.push_back(last - self);
  entry(variable) = std::move(known);
}

void Facts::define(const Expr& variable, const Expr& value) {
  if (!is_index(variable)) return;
  const Polynomial p = Polynomial::of(value);
  Known known{variable, variable->hash, range(p), divisor(p)};
  if (!is_volatile(value)) known.limits = {p - Term{{variable}}, Term{{variable}} - p};
  entry(variable) = std::move(known);
}

void Facts::assume(const Expr& condition) { assume(condition, true); }

void Facts::assume(const Expr& condition, bool holds) {
  const auto& args = condition->args;
  const Op op = condition->op;
  if (op == Op::bit_not) return assume(args[0], !holds);
  if (op == (holds ? Op::bit_and : Op::bit_or)) {
    for (const Expr& part : args) assume(part, holds);
    return;
  }
  if (!ir::is_comparison(op) || !is_index(args[0]) || is_volatile(condition)) return;
  const Polynomial gap = Polynomial::of(args[1]) - Polynomial::of(args[0]);
  if (op == Op::lt || op == Op::le) {
    const Polynomial slack = op == Op::lt ? gap - 1 : gap;
    assume_nonnegative(holds ? slack : -1 - slack);
  } else if (holds == (op == Op::eq)) {
    assume_nonnegative(gap);
    assume_nonnegative(0 - gap);
    if (args[0]->op != Op::mod || !ir::is_constant(args[1], 0)) return;
    const auto modulus = ir::as_integer(args[0]->args[1]);
    const Polynomial value = Polynomial::of(args[0]->args[0]);
    if (modulus > 0 && modulus < largest_scale && value.lone_atom() != nullptr &&
        value.constant == 0) {
      Known& known = entry(*value.lone_atom());
      if (known.divisor < largest_scale) known.divisor = std::lcm(known.divisor, *modulus);
    }
  }
}

void Facts::assume_nonnegative(const Polynomial& p) {
  if (p.terms.empty() || !is_modest(p) || range(p).low >= 0) return;
  if (p.terms.size() > 1 || p.terms[0].atoms.size() > 1) nonnegative_.push_back(p);
  if (p.terms.size() > 1) return;
  const auto& [atoms, coefficient] = p.terms[0];
  const std::int64_t bound = floor_div(p.constant, magnitude(coefficient));
  if (atoms.size() > 1) {
    // A positive product of sizes has no empty factor.
    if (coefficient > 0 && bound < 0 &&
        std::ranges::all_of(atoms, [&](const Expr& a) { return range(a).low >= 0; })) {
      for (const Expr& atom : atoms) assume_nonnegative(Term{{atom}} - Polynomial(1));
    }
    // And then no factor exceeds the product.
    if (coefficient < 0 &&
        std::ranges::all_of(atoms, [&](const Expr& a) { return range(a).low > 0; })) {
      for (const Expr& atom : atoms) assume_nonnegative(bound - Polynomial(Term{{atom}}));
    }
    return;
  }
  const Expr& atom = atoms[0];
  Range& known = entry(atom).range;
  if (coefficient < 0) {
    known.high = std::min(known.high, bound);
  } else {
    known.low = std::max(known.low, -bound);
  }
  // A maximum that exceeds one of its operands is the other.
  for (int i = 0; i < 2 && atom->op == Op::max && coefficient > 0; ++i) {
    if (range(atom->args[i]).high >= -bound) continue;
    assume_nonnegative(Polynomial::of(atom->args[1 - i]) + bound);
  }
  // What bounds a maximum from above, or a minimum from below, bounds both of its operands.
  for (int i = 0; i < 2 && atom->op == (coefficient < 0 ? Op::max : Op::min); ++i) {
    const Polynomial operand = Polynomial::of(atom->args[i]);
    assume_nonnegative(coefficient < 0 ? bound - operand : operand + bound);
  }
  // A bound on a quotient bounds its dividend.
  const auto by = atom->op == Op::div ? ir::as_integer(atom->args[1]) : std::nullopt;
  if (by > 0 && by < largest_scale) {
    const Polynomial dividend = Polynomial::of(atom->args[0]);
    assume_nonnegative(coefficient < 0 ? (bound + 1) * *by - 1 - dividend : dividend + bound * *by);
  }
}

Range Facts::range(const Expr& e) const {
  Ranges done;
  return range(e, done);
}

Range Facts::range(const Polynomial& p) const {
  Ranges done;
  return range(p, done);
}

Range Facts::range(const Expr& e, Ranges& done) const {
  if (e->op == Op::broadcast) return range(e->args[0], done);
  if (e->op == Op::ramp && e->type == index_type) {
    const Range first = range(e->args[0], done);
    const Range last = range(e->args[0] + e->args[1] * (e->lanes - 1), done);
    return {std::min(first.low, last.low), std::max(first.high, last.high)};
  }
  if (is_index(e)) return range(Polynomial::of(e), done);
  const auto value = ir::as_integer(e);
  return value && (e->type != u64 || value >= 0) ? exactly(*value) : range_of_type(e->type);
}

Range Facts::range(const Polynomial& p, Ranges& done) const {
  Range sum = exactly(p.constant);
  for (const Term& term : p.terms) {
    Range product = exactly(term.coefficient);
    for (const Expr& atom : term.atoms) product = times(product, atom_range(atom, done));
    sum = {add_bounds(sum.low, product.low, -unbounded),
           add_bounds(sum.high, product.high, unbounded)};
  }
  return sum;
}

Range Facts::atom_range(const Expr& atom, Ranges& done) const {
  if (const auto found = done.find(atom); found != done.end()) return found->second;
  const auto arg = [&](int i) { return range(atom->args[i], done); };
  Range r;
  if (atom->op == Op::cast) {
    r = arg(0);
  } else if (atom->op == Op::div) {
    r = divided(arg(0), arg(1));
  } else if (atom->op == Op::mod) {
    const Range a = arg(0);
    const Range b = arg(1);
    if (b.low >= 0) r = {0, b.high == unbounded ? b.high : std::max<std::int64_t>(b.high - 1, 0)};
    if (b.low >= 0 && a.low >= 0) r.high = std::min(r.high, a.high);
  } else if (atom->op == Op::min || atom->op == Op::max || atom->op == Op::select) {
    const Range a = arg(atom->op == Op::select ? 2 : 0);
    const Range b = arg(1);
    r = {atom->op == Op::max ? std::max(a.low, b.low) : std::min(a.low, b.low),
         atom->op == Op::min ? std::min(a.high, b.high) : std::max(a.high, b.high)};
  } else if (atom->op == Op::bit_xor) {
    const Range a = arg(0);
    const Range b = arg(1);
    if (a.within(0, largest_scale) && b.within(0, largest_scale)) {
      r = {0, static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>((a.high | b.high) + 1)) - 1};
    }
  } else if (atom->op == Op::abs) {
    const Range a = arg(0);
    r = {0, std::max(-a.low, a.high)};
  }
  if (const Known* known = find(atom)) {
    r = multiples_in({std::max(r.low, known->range.low), std::min(r.high, known->range.high)},
                     known->divisor);
  }
  r.high = std::max(r.low, r.high);
  if (!atom->args.empty()) done[atom] = r;
  return r;
}

std::int64_t Facts::divisor(const Polynomial& p) const {
  const auto capped = [](std::int64_t value) {
    return magnitude(value) < largest_coefficient ? value
                                                  : std::gcd(value % largest_scale, largest_scale);
  };
  std::int64_t result = magnitude(capped(p.constant));
  for (const Term& term : p.terms) {
    std::int64_t product = capped(term.coefficient);
    for (const Expr& atom : term.atoms) {
      const Known* known = find(atom);
      if (known != nullptr && known->divisor < largest_scale) {
        product = capped(product * known->divisor);
      }
    }
    result = std::gcd(result, product);
  }
  return result;
}

struct Facts::Search {
  int budget = 40;  // Of goals.
  Ranges ranges;
  ir::ExprMap<std::vector<Polynomial>> limits;
};

std::vector<Polynomial> Facts::limits_of(const Expr& atom, Ranges& done) const {
  const Polynomial self = Term{{atom}};
  const auto arg = [&](int i) { return Polynomial::of(atom->args[i]); };
  if (atom->op == Op::min) return {arg(0) - self, arg(1) - self};
  if (atom->op == Op::max) return {self - arg(0), self - arg(1)};
  if ((atom->op == Op::div || atom->op == Op::mod) && range(atom->args[1], done).low > 0) {
    const Polynomial remainder = atom->op == Op::mod ? self : arg(0) - self * arg(1);
    // What divides both operands divides the remainder.
    return {remainder, arg(1) - std::gcd(divisor(arg(0)), divisor(arg(1))) - remainder};
  }
  const Known* known = find(atom);
  return known != nullptr ? known->limits : std::vector<Polynomial>{};
}

// Cancels one term at a time against something known not to be negative.
bool Facts::search(const Polynomial& p, int depth, Search& state) const {
  const Range r = range(p, state.ranges);
  if (r.low >= 0) return true;
  if (r.high < 0 || depth == 0 || --state.budget < 0 || !is_modest(p)) return false;
  const auto cancels = [&](const Term& term, const Polynomial& fact) {
    const auto match = std::ranges::find_if(fact.terms, [&](const Term& t) {
      return (t.coefficient > 0) == (term.coefficient > 0) && same(t.atoms, term.atoms);
    });
    if (match == fact.terms.end() || !is_modest(fact)) return false;
    const std::int64_t common = std::gcd(match->coefficient, term.coefficient);
    const std::int64_t scale = magnitude(match->coefficient) / common;
    const std::int64_t weight = magnitude(term.coefficient) / common;
    return scale < largest_scale && weight < largest_scale &&
           search(p * scale + (scale - 1) - fact * weight, depth - 1, state);
  };
  for (const Term& term : p.terms) {
    for (const Polynomial& fact : nonnegative_) {
      if (cancels(term, fact)) return true;
    }
    for (const Expr& atom : term.atoms) {
      const Polynomial cofactor = Term{*quotient(term.atoms, {atom})};
      // Every choice that a min, max or select can make must do.
      if (atom->op == (term.coefficient > 0 ? Op::min : Op::max) || atom->op == Op::select) {
        if (std::all_of(atom->args.end() - 2, atom->args.end(), [&](const Expr& choice) {
              return search(p - term + Polynomial::of(choice) * cofactor * term.coefficient,
                            depth - 1, state);
            })) {
          return true;
        }
      }
      // x / d <= n where x < (n + 1) * d. Cancelling cannot show that for a run-time d.
      if (atom->op == Op::div && term.atoms.size() == 1 && term.coefficient == -1 &&
          !ir::as_integer(atom->args[1]) && range(atom->args[1], state.ranges).low > 0) {
        const Polynomial by = Polynomial::of(atom->args[1]);
        const Polynomial x = Polynomial::of(atom->args[0]);
        if (by.lone_atom() != nullptr && magnitude(by.constant) < largest_scale && is_modest(x) &&
            search((p - term + 1) * by - 1 - x, depth - 1, state)) {
          return true;
        }
      }
      if (range(cofactor, state.ranges).low < 0) continue;
      if (!state.limits.contains(atom)) state.limits[atom] = limits_of(atom, state.ranges);
      for (const Polynomial& limit : state.limits[atom]) {
        if (cancels(term, limit * cofactor)) return true;
      }
    }
  }
  return false;
}

bool Facts::proves_nonnegative(const Polynomial& p) const {
  constexpr int depth = 4;
  Search state;
  return search(p, depth, state);
}

std::optional<std::int64_t> Facts::upper_bound(const Expr& e) const {
  constexpr std::int64_t limit = std::int64_t{1} << 40;
  const Polynomial p = Polynomial::of(e);
  const Range r = range(p);
  std::int64_t proved = r.high;
  // Proofs scale their goal, so they start from a smaller bound than ranges can give.
  if (proved > largest_scale && proves_nonnegative(largest_scale - p)) proved = largest_scale;
  if (proved >= limit) return std::nullopt;
  if (proved <= std::max<std::int64_t>(r.low, 0) || !proves_nonnegative(proved - 1 - p)) {
    return proved;
  }
  for (std::int64_t refuted = -1; refuted + 1 < proved;) {
    const std::int64_t middle = refuted + (proved - refuted) / 2;
    (proves_nonnegative(middle - p) ? proved : refuted) = middle;
  }
  return proved;
}

}  // namespace warpfold::arith

#include <algorithm>
#include <bit>
#include <limits>
#include <map>

#include "arith/statements.h"
#include "passes/passes.h"

namespace warpfold::passes {
namespace {

using ir::Op;

constexpr std::int64_t largest = std::numeric_limits<std::int32_t>::max();

class Narrower {
 public:
  Narrower(const arith::Facts& facts, bool narrow) : facts_(facts), narrow_(narrow) {}

  // An expression of the same type.
  Expr keep(const Expr& e) {
    if (e->args.empty()) return e;
    if (const auto found = kept_.find(e); found != kept_.end()) return found->second;
    // A constant offset stays in 64 bits, where it can fold into an address.
    const bool offset = (e->op == Op::add || e->op == Op::sub) && e->args[1]->op == Op::constant;
    if (!offset && is_narrowable(e)) return kept_[e] = cast(index_type, narrowed(e));
    const bool compares = ir::is_comparison(e->op) && all_fit(e->args);
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back(compares ? narrowed(arg) : keep(arg));
    return kept_[e] =
               is_arithmetic(e) ? rebuild(e, std::move(args)) : ir::with_args(e, std::move(args));
  }

  // Whether the loop's counter can have 32 bits, and runs far enough for that to pay.
  bool fits(const ir::For& loop) {
    constexpr int few_trips = 4;
    return ir::is_constant(loop.begin, 0) && fits(loop.end) &&
           facts_.range(loop.end).high > few_trips;
  }

 private:
  static bool is_arithmetic(const Expr& e) {
    return e->type == index_type && e->lanes == 1 &&
           (ir::is_arithmetic(e->op) || e->op == Op::bit_xor);
  }

  bool all_fit(const std::vector<Expr>& args) {
    return std::ranges::all_of(args, [&](const Expr& arg) { return fits(arg); });
  }

  bool fits(const Expr& e) {
    if (!narrow_ || e->type != index_type || e->lanes > 1) return false;
    if (const auto found = fits_.find(e); found != fits_.end()) return found->second;
    return fits_[e] = facts_.range(e).within(-largest, largest);
  }

  bool is_narrowable(const Expr& e) { return is_arithmetic(e) && fits(e) && all_fit(e->args); }

  Expr narrowed(const Expr& e) {
    if (e->op == Op::constant) return ir::constant(ir::index32, e->integer);
    if (!is_narrowable(e)) return cast(ir::index32, keep(e));
    if (const auto found = narrowed_.find(e); found != narrowed_.end()) return found->second;
    return narrowed_[e] = rebuild(e, {narrowed(e->args[0]), narrowed(e->args[1])});
  }

  Expr rebuild(const Expr& e, std::vector<Expr> args) const {
    const bool divides = e->op == Op::div || e->op == Op::mod;
    // legalize turns division by a power of two into a shift or a mask, whatever the sign.
    if (!divides || std::has_single_bit<std::uint64_t>(ir::as_integer(e->args[1]).value_or(0)) ||
        facts_.range(e->args[0]).low < 0 || facts_.range(e->args[1]).low < 0) {
      return ir::make(e->op, std::move(args));
    }
    const DType type = args[0]->type;
    const DType natural{DType::Kind::uint, type.bits};
    for (Expr& arg : args) {
      arg = arg->op == Op::constant ? ir::constant(natural, arg->integer) : cast(natural, arg);
    }
    return cast(type, ir::make(e->op, std::move(args)));
  }

  const arith::Facts& facts_;
  bool narrow_;
  ir::ExprMap<bool> fits_;
  ir::ExprMap<Expr> kept_;
  ir::ExprMap<Expr> narrowed_;
};

// `counter + offset`, as a Narrower writes the dividend of a division that cannot be negative.
std::optional<std::int64_t> offset_from(const Var& counter, const Expr& dividend) {
  if (dividend->op != Op::cast) return std::nullopt;
  const Expr& sum = dividend->args[0];
  const Expr narrow = cast(ir::index32, counter);
  if (ir::equal(sum, narrow)) return 0;
  return sum->op == Op::add && ir::equal(sum->args[0], narrow) ? ir::as_integer(sum->args[1])
                                                               : std::nullopt;
}

// A counter's remainder and quotient by a constant, such as the depth of a pipeline, are counted
// along with it. Returns the statements that start them.
ir::Block count_in_rounds(ir::For& loop, std::vector<ir::Buffer>& allocations) {
  std::map<std::int64_t, ir::Buffer> counts;  // By the divisor: the remainder, and the quotient.
  loop.body = ir::rewrite(std::move(loop.body), [&](const Expr& e) {
    if ((e->op != Op::mod && e->op != Op::div) || e->type != u32 || e->lanes > 1) return e;
    const auto offset = offset_from(loop.var, e->args[0]);
    const std::int64_t divisor = ir::as_integer(e->args[1]).value_or(0);
    if (!offset || divisor < 2 || (e->op == Op::div && *offset != 0)) return e;
    ir::Buffer& count = counts[divisor];
    if (!count) count = ir::make_buffer({loop.var->name + "_count", u32, ir::Scope::local, 2});
    if (*offset == 0) return ir::load(count, e->op == Op::div ? 1 : 0);
    const Expr ahead = ir::load(count, 0) + arith::floor_mod(*offset, divisor);
    return min(ahead, ahead - divisor);
  });
  ir::Block start;
  for (const auto& [divisor, count] : counts) {
    allocations.push_back(count);
    for (const int i : {0, 1}) start.emplace_back(ir::Store{count, i, ir::constant(u32, 0)});
    const Expr next = ir::load(count, 0) + 1;
    loop.body.emplace_back(ir::Store{count, 1, ir::load(count, 1) + cast(u32, next == divisor)});
    loop.body.emplace_back(ir::Store{count, 0, select(next == divisor, 0, next)});
  }
  return start;
}

void narrow_counter(ir::For& loop) {
  const Var counter(loop.var->name, ir::index32);
  loop.body = ir::substitute(std::move(loop.body), {{loop.var, cast(index_type, counter)}});
  loop = {counter, cast(ir::index32, loop.begin), cast(ir::index32, loop.end), loop.kind,
          std::move(loop.body)};
}

}  // namespace

ir::Function narrow_indices(ir::Function function, const Context& context) {
  const bool gpu = context.target.gpu;
  arith::Facts known = arith::facts_of(context.program, function);
  // No driver launches more blocks than this.
  if (gpu) known.assume(ir::block_index(0) < largest && function.grid[0] <= largest);
  function.body =
      arith::expand(std::move(function.body), known,
                    [&](ir::Stmt stmt, const arith::Facts& facts, ir::Block& out) {
                      Narrower narrower(facts, gpu);
                      auto* const loop = stmt.as<ir::For>();
                      const bool is_short = loop != nullptr && narrower.fits(*loop);
                      ir::update_exprs(stmt, [&](const Expr& e) { return narrower.keep(e); });
                      if (is_short) ir::append(out, count_in_rounds(*loop, function.allocations));
                      if (is_short) narrow_counter(*loop);
                      out.push_back(std::move(stmt));
                    });
  return function;
}

}  // namespace warpfold::passes

#include <algorithm>
#include <bit>
#include <limits>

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
                      ir::update_exprs(stmt, [&](const Expr& e) { return narrower.keep(e); });
                      out.push_back(std::move(stmt));
                    });
  return function;
}

}  // namespace warpfold::passes

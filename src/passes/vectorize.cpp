#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "arith/simplify.h"
#include "arith/statements.h"
#include "ir/text.h"
#include "passes/passes.h"
#include "warpfold/error.h"

namespace warpfold::passes {
namespace {

using arith::Polynomial;
using ir::Block;
using ir::Op;

constexpr int most_lanes = 256;

[[noreturn]] void refuse(const ir::Stmt& stmt, const std::string& reason) {
  throw InputError(fmt::format("cannot vectorize `{}`: {}.\nMake the loop serial or unrolled.",
                               ir::to_text(stmt), reason));
}

// Turns the body of one loop into vector statements. What is the same in all lanes stays scalar.
class Vectorizer {
 public:
  Vectorizer(const ir::For& loop, int lanes, const arith::Facts& facts,
             const ir::TargetInfo& target)
      : loop_(loop), lanes_(lanes), facts_(arith::inside(loop, facts)), target_(target) {}

  // `mask` is true or a vector: the lanes that run the block.
  Block run(const Block& block, const Expr& mask) {
    Block out;
    for (const ir::Stmt& stmt : block) {
      done_.clear();
      if (const auto* let = stmt.as<ir::Let>()) {
        const Expr value = widen(let->value, mask);
        const Var name = ir::variable(let->var.name(), value->type, value->lanes);
        names_[let->var] = name;
        out.emplace_back(ir::Let{name, value});
      } else if (const auto* store = stmt.as<ir::Store>()) {
        out.emplace_back(widen(*store, mask));
      } else if (const auto* branch = stmt.as<ir::If>()) {
        widen(*branch, mask, out);
      } else if (const auto* prefetch = stmt.as<ir::Prefetch>()) {
        widen(*prefetch, out);
      } else if (const auto* inner = stmt.as<ir::For>()) {
        ir::For copy{inner->var, widen(inner->begin, mask), widen(inner->end, mask), inner->kind};
        if (copy.begin->lanes > 1 || copy.end->lanes > 1) refuse(stmt, "its bounds differ by lane");
        copy.body = run(inner->body, mask);
        out.emplace_back(std::move(copy));
      } else {
        refuse(stmt, "threads meet there");
      }
    }
    return out;
  }

 private:
  Expr wide(const Expr& e) const { return ir::broadcast(e, lanes_); }

  static Expr masked(const Expr& predicate, const Expr& mask) {
    if (ir::is_true(mask)) return predicate;
    return ir::is_true(predicate) ? mask : predicate && mask;
  }

  // Whether every lane may touch this element of a thread's own array, live or not. A mask would
  // keep the array out of registers.
  bool needs_no_mask(const ir::Buffer& buffer, const Expr& index) const {
    return (buffer->scope == ir::Scope::local || buffer->scope == ir::Scope::scratch) &&
           arith::proves(0 <= index && index < buffer->size, facts_);
  }

  int alignment(const ir::Buffer& buffer, const Expr& index) const {
    if (index->op != Op::ramp || !ir::is_constant(index->args[1], 1)) return 0;
    const std::int64_t elements = facts_.divisor(Polynomial::of(index->args[0]));
    return static_cast<int>(std::gcd(elements * buffer->type.bytes(), buffer->alignment));
  }

  Expr load(const ir::Buffer& buffer, const Expr& index, const Expr& predicate) const {
    ir::Node node = *ir::load(buffer, predicate->lanes > 1 ? wide(index) : index, predicate).node();
    node.integer = alignment(buffer, index);
    return ir::make(std::move(node));
  }

  // A load that is the same in all lanes, such as the row that a gather picks, may be in the base.
  std::optional<Expr> as_ramp(const Expr& e, bool all_lanes = false) const {
    if (e->type != index_type || ir::contains(e, [&](const Expr& part) {
          if (part->op != Op::load) return names_.contains(part);
          return !all_lanes || ir::uses(part, loop_.var);
        })) {
      return std::nullopt;
    }
    const auto line = arith::as_linear(Polynomial::of(e), loop_.var);
    if (!line) return std::nullopt;
    if (line->stride.terms.empty() && line->stride.constant == 0) return line->base.to_expr();
    return ir::ramp((line->base + line->stride * Polynomial::of(loop_.begin)).to_expr(),
                    line->stride.to_expr(), lanes_);
  }

  // A tail's mask. Narrow lanes compare in fewer registers, and need no packing afterwards.
  std::optional<Expr> as_narrow_mask(const Expr& e) const {
    if (target_.gpu || (e->op != Op::lt && e->op != Op::le) || e->args[0]->type != index_type) {
      return std::nullopt;
    }
    const auto line = as_ramp(e->args[1] - e->args[0] + (e->op == Op::le ? 1 : 0));
    const auto stride =
        line && (*line)->lanes > 1 ? ir::as_integer((*line)->args[1]) : std::nullopt;
    if (!stride || std::abs(*stride) > most_lanes) return std::nullopt;
    const std::int64_t reach = std::abs(*stride) * lanes_;
    const Expr room = arith::simplify(min(max((*line)->args[0], -reach), reach), facts_);
    return ir::ramp(ir::constant(i32, 0), ir::constant(i32, -*stride), lanes_) < cast(i32, room);
  }

  Expr widen(const Expr& e, const Expr& mask) {
    if (const auto found = done_.find(e); found != done_.end()) return found->second;
    return done_[e] = widen_anew(e, mask);
  }

  Expr widen_anew(const Expr& e, const Expr& mask) {
    if (e->lanes > 1 || ir::is_pinned(e->op) || e->op == Op::address) {
      refuse(loop_, "it holds a vector, a shuffle or a call");
    }
    if (const auto name = names_.find(e); name != names_.end()) return name->second;
    if (e->op == Op::constant) return e;
    if (const auto line = as_ramp(e, ir::is_true(mask))) return *line;
    if (const auto narrow = as_narrow_mask(e)) return *narrow;
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back(widen(arg, mask));
    if (e->op == Op::load) {
      if ((args[1]->lanes == 1 && ir::is_true(mask)) || !needs_no_mask(e->buffer, e->args[0])) {
        return load(e->buffer, args[0], masked(args[1], mask));
      }
      const Expr value = load(e->buffer, args[0], true);
      return ir::is_true(args[1]) ? value : select(args[1], value, ir::constant(e->type, 0));
    }
    if (std::ranges::all_of(args, [](const Expr& arg) { return arg->lanes == 1; })) {
      return ir::with_args(e, std::move(args));
    }
    ir::Node node = *e.node();
    node.lanes = lanes_;
    std::ranges::transform(args, node.args.begin(), [&](const Expr& arg) { return wide(arg); });
    return ir::make(std::move(node));
  }

  ir::Store widen(const ir::Store& store, const Expr& mask) {
    ir::Store result{store.buffer, widen(store.index, mask), widen(store.value, mask),
                     masked(widen(store.predicate, mask), mask)};
    result.ahead = store.ahead;
    result.async = store.async;
    if (std::max({result.index->lanes, result.value->lanes, result.predicate->lanes}) == 1) {
      return result;
    }
    result.index = wide(result.index);
    result.value = wide(result.value);
    result.alignment = alignment(store.buffer, result.index);
    if (result.predicate->lanes > 1 && result.alignment > 0 &&
        needs_no_mask(store.buffer, store.index)) {
      result.value = select(result.predicate, result.value, load(store.buffer, result.index, true));
      result.predicate = true;
    }
    // Anything less than whole vectors, as aligned as their buffer, is only slowed by streaming.
    const int aligned = std::clamp(store.buffer->alignment, 16, target_.vector_bytes);
    result.streaming = store.streaming && result.predicate->lanes == 1 &&
                       result.alignment >= aligned &&
                       lanes_ * store.buffer->type.bytes() % target_.vector_bytes == 0;
    return result;
  }

  void widen(const ir::If& branch, const Expr& mask, Block& out) {
    Expr uniform = true;
    Expr varying = true;
    const bool two_way = !branch.else_body.empty();
    for (const Expr& part :
         two_way ? Tuple{branch.condition} : arith::conjuncts(branch.condition)) {
      const Expr test = widen(part, mask);
      Expr& kind = test->lanes > 1 ? varying : uniform;
      kind = masked(kind, test);
    }
    if (varying->lanes == 1) {
      Block then_body = run(branch.then_body, mask);
      out.emplace_back(ir::If{uniform, std::move(then_body), run(branch.else_body, mask)});
      return;
    }
    const Var taken = ir::variable("mask", boolean, lanes_);
    out.emplace_back(ir::Let{taken, varying});
    Block body = run(branch.then_body, masked(taken, mask));
    ir::append(body, run(branch.else_body, masked(!taken, mask)));
    if (!ir::is_true(uniform)) body = {ir::If{uniform, std::move(body)}};
    ir::append(out, std::move(body));
  }

  // One request for each cache line that the lanes touch.
  void widen(const ir::Prefetch& prefetch, Block& out) const {
    const auto line = as_ramp(prefetch.index);
    if (!line) return;
    if ((*line)->lanes == 1) {
      out.emplace_back(prefetch);
      return;
    }
    const Expr& stride = (*line)->args[1];
    const int step =
        ir::is_constant(stride, 1) ? target_.cache_line_bytes / prefetch.buffer->type.bytes() : 1;
    for (int lane = 0; lane < lanes_; lane += step) {
      out.emplace_back(
          ir::Prefetch{prefetch.buffer, arith::simplify((*line)->args[0] + stride * lane)});
    }
  }

  const ir::For& loop_;
  int lanes_;
  arith::Facts facts_;
  const ir::TargetInfo& target_;
  ir::ExprMap<Expr> names_;
  ir::ExprMap<Expr> done_;
};

}  // namespace

ir::Function vectorize(ir::Function function, const Context& context) {
  const auto rule = [&](ir::Stmt stmt, const arith::Facts& facts, Block& out) {
    const auto* loop = stmt.as<ir::For>();
    if (loop == nullptr || loop->kind != ir::LoopKind::vectorized) {
      out.push_back(std::move(stmt));
      return;
    }
    const auto lanes = ir::as_integer(arith::simplify(loop->end - loop->begin));
    if (!lanes || *lanes > most_lanes || arith::is_volatile(loop->begin)) {
      refuse(stmt, fmt::format("its extent is not a constant up to {}", most_lanes));
    }
    if (*lanes == 1) ir::append(out, ir::substitute(loop->body, {{loop->var, loop->begin}}));
    if (*lanes < 2) return;
    ir::append(
        out,
        Vectorizer(*loop, static_cast<int>(*lanes), facts, context.target).run(loop->body, true));
  };
  function.body =
      arith::expand(std::move(function.body), arith::facts_of(context.program, function), rule);
  return function;
}

}  // namespace warpfold::passes

// Copies that wait in registers from one iteration to the next.
#include "arith/simplify.h"
#include "scheduling/lower/copies.h"

namespace warpfold::scheduling {
namespace {

using ir::Block;

// Moves a stage's loads into copies to registers. Their uses stay behind, as they would stall.
class LoadExtractor {
 public:
  LoadExtractor(const Nest& nest, KernelMemory& memory, const arith::Facts& facts)
      : nest_(nest), memory_(memory), facts_(facts) {}

  // Returns the statements that fill the registers which `block` now reads.
  Block run(Block& block, const Place& place) {
    Block loads;
    for (ir::Stmt& stmt : block) {
      if (auto* loop = stmt.as<ir::For>()) {
        loads.emplace_back(run_loop(*loop, place));
      } else if (auto* branch = stmt.as<ir::If>()) {
        loads.emplace_back(ir::If{branch->condition, run(branch->then_body, place)});
      } else {
        ir::ExprMap<Expr> done;
        ir::update_exprs(stmt, [&](const Expr& e) { return extract(e, place, done, loads); });
      }
    }
    return loads;
  }

 private:
  ir::For run_loop(ir::For& loop, Place place) {
    ir::For* const vector = loop.body.size() == 1 ? loop.body[0].as<ir::For>() : nullptr;
    if (vector == nullptr || !transposes(loop, *vector)) {
      place.push_back(dimension(loop.var, loop.end, facts_));
      return {loop.var, loop.begin, loop.end, loop.kind, run(loop.body, place)};
    }
    // The two loops change roles, so that the loads are vectors as well as the stores.
    for (const ir::For* own : {vector, &loop})
      place.push_back(dimension(own->var, own->end, facts_));
    const ir::For runs{loop.var, loop.begin, loop.end, vector->kind, run(vector->body, place)};
    return {vector->var, vector->begin, vector->end, loop.kind, {runs}};
  }

  // Whether every load is contiguous along an unrolled loop, and not along the vector inside it.
  bool transposes(const ir::For& loop, const ir::For& vector) const {
    if (loop.kind != ir::LoopKind::unrolled || vector.kind != ir::LoopKind::vectorized ||
        ir::is_constant(loop.end, 1))
      return false;
    bool all = true;
    ir::visit(vector.body, [&](const Expr& e) {
      if (e->op != ir::Op::load) return;
      const Expr start = ir::substitute(e->args[0], {{loop.var, 0}});
      all = all && arith::proves(e->args[0] - start == loop.var, facts_);
    });
    return all;
  }

  Expr extract(const Expr& e, const Place& place, ir::ExprMap<Expr>& done, Block& loads) {
    if (const auto found = done.find(e); found != done.end()) return found->second;
    if (e->op == ir::Op::load) {
      const ir::Buffer cells =
          memory_.allocate(nest_, "_ahead", {e->type}, ir::Scope::local, place)[0];
      loads.emplace_back(
          ir::Store{.buffer = cells, .index = flat_index(place), .value = e, .ahead = true});
      return done[e] = ir::load(cells, flat_index(place));
    }
    std::vector<Expr> args;
    for (const Expr& arg : e->args) args.push_back(extract(arg, place, done, loads));
    return done[e] = ir::with_args(e, std::move(args));
  }

  const Nest& nest_;
  KernelMemory& memory_;
  const arith::Facts& facts_;
};

}  // namespace

Block load_into_registers(const Nest& stage, Block& code, KernelMemory& memory,
                          const arith::Facts& facts) {
  return LoadExtractor(stage, memory, facts).run(code, {});
}

}  // namespace warpfold::scheduling

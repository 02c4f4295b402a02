#include "arith/statements.h"

#include <algorithm>
#include <set>

#include "arith/simplify.h"

namespace warpfold::arith {
namespace {

using ir::Block;

Facts given(const Expr& condition, Facts facts) {
  facts.assume(condition);
  return facts;
}

// Whether a barrier may have to go between them, which it could not inside one branch.
bool share_memory(const ir::If& writer, const ir::If& reader) {
  std::set<ir::Buffer> written;
  bool shared = false;
  for (const Block* body : {&writer.then_body, &writer.else_body}) {
    ir::walk(*body, [&](const ir::Stmt& stmt) {
      const auto* store = stmt.as<ir::Store>();
      if (store != nullptr && store->buffer->scope == ir::Scope::shared)
        written.insert(store->buffer);
    });
  }
  if (written.empty()) return false;
  for (const Block* body : {&reader.then_body, &reader.else_body}) {
    ir::visit(*body, [&](const Expr& e) { shared = shared || written.contains(e->buffer); });
  }
  return shared;
}

void add_branch(ir::If branch, Block& out) {
  if (branch.then_body.empty() && branch.else_body.empty()) return;
  auto* previous = out.empty() ? nullptr : out.back().as<ir::If>();
  if (previous == nullptr || !ir::equal(previous->condition, branch.condition) ||
      is_volatile(branch.condition) || share_memory(*previous, branch) ||
      share_memory(branch, *previous)) {
    out.emplace_back(std::move(branch));
    return;
  }
  ir::append(previous->then_body, std::move(branch.then_body));
  ir::append(previous->else_body, std::move(branch.else_body));
}

// Statements that are already simple.
void splice(Block block, Block& out) {
  for (ir::Stmt& stmt : block) {
    if (auto* branch = stmt.as<ir::If>()) {
      add_branch(std::move(*branch), out);
    } else {
      out.push_back(std::move(stmt));
    }
  }
}

// `for i in 0..32: if i < 10` is `for i in 0..10`.
std::optional<std::int64_t> guarded_end(const ir::For& loop) {
  const auto* branch = loop.body.empty() ? nullptr : loop.body.back().as<ir::If>();
  const auto is_hint = [](const ir::Stmt& stmt) { return stmt.as<ir::Prefetch>() != nullptr; };
  if (branch == nullptr || !branch->else_body.empty() || !ir::as_integer(loop.end) ||
      !std::all_of(loop.body.begin(), loop.body.end() - 1, is_hint)) {
    return std::nullopt;
  }
  for (const Expr& part : conjuncts(branch->condition)) {
    if (part->op != ir::Op::lt || !ir::equal(part->args[0], loop.var)) continue;
    if (const auto end = ir::as_integer(part->args[1]); end && end < ir::as_integer(loop.end)) {
      return end;
    }
  }
  return std::nullopt;
}

void simplify_loop(ir::For loop, const Facts& facts, Block& out) {
  if (proves(loop.end <= loop.begin, facts)) return;
  if (!is_volatile(loop.begin) && proves(loop.end == loop.begin + 1, facts)) {
    splice(simplify(ir::substitute(std::move(loop.body), {{loop.var, loop.begin}}), facts), out);
    return;
  }
  // A loop of one iteration or none is a branch.
  const auto ends_at = [&](int way, int end) { return ir::is_constant(loop.end->args[way], end); };
  if (ir::is_constant(loop.begin, 0) && loop.end->op == ir::Op::select &&
      ((ends_at(1, 0) && ends_at(2, 1)) || (ends_at(1, 1) && ends_at(2, 0)))) {
    const Expr& test = loop.end->args[0];
    const ir::If branch{ends_at(1, 1) ? test : !test,
                        ir::substitute(std::move(loop.body), {{loop.var, loop.begin}})};
    splice(simplify({branch}, facts), out);
    return;
  }
  loop.body = simplify(std::move(loop.body), inside(loop, facts));
  if (const auto end = guarded_end(loop)) {
    loop.end = *end;
    simplify_loop(std::move(loop), facts, out);
  } else if (!loop.body.empty()) {
    out.emplace_back(std::move(loop));
  }
}

void simplify_branch(ir::If branch, const Facts& facts, Block& out) {
  if (const auto known = ir::as_integer(branch.condition)) {
    splice(simplify(std::move(*known != 0 ? branch.then_body : branch.else_body), facts), out);
    return;
  }
  branch.then_body = simplify(std::move(branch.then_body), given(branch.condition, facts));
  branch.else_body = simplify(std::move(branch.else_body), given(!branch.condition, facts));
  add_branch(std::move(branch), out);
}

}  // namespace

Facts facts_of(const ir::Program& program) {
  Facts facts;
  for (const ir::ProgramParameter& parameter : program.parameters) {
    for (const Expr& size : parameter.shape) facts.assume(size >= 0);
  }
  for (const Expr& condition : program.assumptions) facts.assume(condition);
  return facts;
}

Facts facts_of(const ir::Program& program, const ir::Function& function) {
  Facts facts = facts_of(program);
  for (int d = 0; d < 3; ++d) {
    if (!ir::as_integer(function.grid[d])) facts.assume(function.grid[d] > 0);
    facts.bind(ir::block_index(d), 0, function.grid[d]);
    facts.bind(ir::thread_index(d), 0, function.threads[d]);
  }
  return facts;
}

Facts inside(const ir::For& loop, Facts facts) {
  if (!ir::as_integer(loop.begin) || !ir::as_integer(loop.end)) facts.assume(loop.begin < loop.end);
  facts.bind(loop.var, loop.begin, loop.end);
  return facts;
}

Block expand(Block block, Facts facts,
             const std::function<void(ir::Stmt, const Facts&, Block&)>& rule) {
  Block out;
  for (ir::Stmt& stmt : block) {
    if (auto* loop = stmt.as<ir::For>()) {
      loop->body = expand(std::move(loop->body), inside(*loop, facts), rule);
    } else if (auto* branch = stmt.as<ir::If>()) {
      branch->then_body =
          expand(std::move(branch->then_body), given(branch->condition, facts), rule);
      branch->else_body =
          expand(std::move(branch->else_body), given(!branch->condition, facts), rule);
    } else if (const auto* let = stmt.as<ir::Let>()) {
      facts.define(let->var, let->value);
    }
    rule(std::move(stmt), facts, out);
  }
  return out;
}

Block simplify(Block block, Facts facts) {
  Block out;
  for (ir::Stmt& stmt : block) {
    if (const auto* product = stmt.as<ir::MatrixProduct>()) {
      facts.bind(product->row, 0, product->rows);
      facts.bind(product->column, 0, product->columns);
      facts.bind(product->step, 0, product->depth);
    }
    ir::update_exprs(stmt, [&](const Expr& e) { return simplify(e, facts); });
    if (auto* loop = stmt.as<ir::For>()) {
      simplify_loop(std::move(*loop), facts, out);
    } else if (auto* branch = stmt.as<ir::If>()) {
      simplify_branch(std::move(*branch), facts, out);
    } else if (const auto* store = stmt.as<ir::Store>();
               store == nullptr || !ir::is_false(store->predicate)) {
      if (const auto* let = stmt.as<ir::Let>()) facts.define(let->var, let->value);
      out.push_back(std::move(stmt));
    }
  }
  return out;
}

}  // namespace warpfold::arith

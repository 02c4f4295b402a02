#include <algorithm>
#include <bit>
#include <set>

#include "arith/simplify.h"
#include "arith/statements.h"
#include "passes/passes.h"

namespace warpfold::passes {
namespace {

using ir::Block;

// Defines, from a flat index, one new variable for each dimension, the first varying fastest.
void unflatten(Expr flat, const std::array<Expr, 3>& extents, const Var& (*index)(int),
               ir::ExprMap<Expr>& values, Block& out) {
  for (int d = 0; d < 3; ++d) {
    if (ir::is_constant(extents[d], 1)) {
      values[index(d)] = 0;
      continue;
    }
    const bool outermost = std::all_of(extents.begin() + d + 1, extents.end(),
                                       [](const Expr& e) { return ir::is_constant(e, 1); });
    const Expr value = outermost ? flat : flat % extents[d];
    flat = flat / extents[d];
    if (ir::equal(value, index(d))) continue;
    const Var name(index(d).name().substr(0, 1) + "xyz"[d]);
    out.emplace_back(ir::Let{name, value});
    values[index(d)] = name;
  }
}

bool shuffles(const Block& body) {
  bool found = false;
  ir::visit(body, [&](const Expr& e) { found = found || ir::is_pinned(e->op); });
  return found;
}

// A padding thread may repeat a real thread's load, unless the kernel writes that global buffer.
Block only_where(const Expr& real, Block body, const ir::Program& program) {
  std::set<ir::Buffer> written;
  const auto limit = [&](const Expr& predicate) {
    return ir::is_true(predicate) ? real : predicate && real;
  };
  body = ir::expand(std::move(body), [&](ir::Stmt stmt, Block& out) {
    if (auto* store = stmt.as<ir::Store>();
        store != nullptr && store->buffer->scope != ir::Scope::local) {
      store->predicate = limit(store->predicate);
      if (store->buffer->scope == ir::Scope::global) written.insert(store->buffer);
    }
    out.push_back(std::move(stmt));
  });
  for (const ir::ProgramParameter& output : program.parameters) {
    if (output.overwritten && written.contains(output.buffer)) written.insert(output.overwritten);
  }
  return ir::rewrite(std::move(body), [&](const Expr& e) {
    if (e->op != ir::Op::load || !written.contains(e->buffer)) return e;
    return ir::with_args(e, {e->args[0], limit(e->args[1])});
  });
}

}  // namespace

ir::Function flatten_launch(ir::Function function, const Context& context) {
  const auto [x, y, z] = function.threads;
  const int threads = x * y * z;
  const int warp = context.target.warp_size;
  const int most = context.target.max_threads;
  const bool splits = threads > most && threads <= most * context.target.max_cluster;
  const int cluster =
      splits ? static_cast<int>(std::bit_ceil<unsigned>((threads + most - 1) / most)) : 1;
  const int unit = cluster * (splits || shuffles(function.body) ? warp : 1);
  const int launched = (threads + unit - 1) / unit * unit;
  const Expr rank = splits ? ir::block_index(0) % cluster : Expr(0);
  const Expr thread = rank * (launched / cluster) + ir::thread_index(0);

  Block body;
  ir::ExprMap<Expr> values;
  unflatten(ir::block_index(0) / cluster, function.grid, ir::block_index, values, body);
  unflatten(launched == threads ? thread : thread % threads, {x, y, z}, ir::thread_index, values,
            body);
  ir::append(body, ir::substitute(std::move(function.body), values));
  function.body = launched == threads
                      ? std::move(body)
                      : only_where(thread < threads, std::move(body), context.program);

  const Expr blocks =
      max(function.grid[0], 0) * max(function.grid[1], 0) * max(function.grid[2], 0);
  function.grid = {arith::simplify(blocks * cluster, arith::facts_of(context.program)), 1, 1};
  function.threads = {launched / cluster, 1, 1};
  function.cluster *= cluster;
  return function;
}

}  // namespace warpfold::passes

#include "ir/program.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <map>

namespace warpfold::ir {
namespace {

// Serves both const and mutable statements.
template <class S, class Visitor>
void each_expr(S& stmt, const Visitor& visitor) {
  if (auto* let = stmt.template as<Let>()) {
    visitor(let->value);
  } else if (auto* store = stmt.template as<Store>()) {
    for (auto* e : {&store->index, &store->value, &store->predicate}) visitor(*e);
  } else if (auto* loop = stmt.template as<For>()) {
    for (auto* e : {&loop->begin, &loop->end}) visitor(*e);
  } else if (auto* branch = stmt.template as<If>()) {
    visitor(branch->condition);
  } else if (auto* collective = stmt.template as<Collective>()) {
    for (auto& e : collective->values) visitor(e);
  } else if (auto* product = stmt.template as<MatrixProduct>()) {
    for (auto* e : {&product->left, &product->right}) visitor(*e);
  } else if (auto* copy = stmt.template as<TileCopy>()) {
    for (auto* e : {&copy->index, &copy->slot}) visitor(*e);
    for (auto& e : copy->origin) visitor(e);
  } else if (auto* wait = stmt.template as<TileWait>()) {
    for (auto* e : {&wait->slot, &wait->round}) visitor(*e);
  } else if (auto* stage = stmt.template as<PipelineStage>()) {
    visitor(stage->iteration);
  } else if (auto* prefetch = stmt.template as<Prefetch>()) {
    visitor(prefetch->index);
  } else if (auto* procedure = stmt.template as<Call>()) {
    for (auto& e : procedure->args) visitor(e);
  }
}

template <class B, class S>
std::vector<B*> blocks_in(S& stmt) {
  if (auto* loop = stmt.template as<For>()) return {&loop->body};
  if (auto* branch = stmt.template as<If>()) return {&branch->then_body, &branch->else_body};
  return {};
}

void renew_definitions(Block& block, ExprMap<Expr>& values) {
  const auto renew = [&](Var& var) {
    const Var fresh = variable(var.name(), var->type, var->lanes);
    values[var] = fresh;
    var = fresh;
  };
  for (Stmt& stmt : block) {
    update_exprs(stmt, [&](const Expr& e) { return substitute(e, values); });
    if (auto* let = stmt.as<Let>()) renew(let->var);
    if (auto* loop = stmt.as<For>()) renew(loop->var);
    if (auto* collective = stmt.as<Collective>()) {
      std::ranges::for_each(collective->totals, renew);
      std::ranges::for_each(collective->prefixes, renew);
    }
    for (Block* body : bodies(stmt)) renew_definitions(*body, values);
  }
}

// Identities below those of all other variables put these first in every sum, in every process.
const Var& launch_index(std::size_t position) {
  static const auto indices = [] {
    std::vector<Var> result;
    for (const char* name : {"block_z", "block_y", "block_x", "thread_z", "thread_y", "thread_x"}) {
      result.emplace_back(make({.op = Op::variable,
                                .type = index_type,
                                .integer = std::ssize(result) - 6,
                                .name = name}));
    }
    return result;
  }();
  return indices.at(position);
}

std::string symbol_for(std::size_t position, const std::string& name) {
  constexpr std::size_t longest_name = 48;
  std::string symbol = "wf" + std::to_string(position) + "_";
  for (const unsigned char c : name.substr(0, longest_name)) {
    if (c < 128 && (std::isalnum(c) != 0 || c == '_')) symbol += static_cast<char>(c);
  }
  return symbol;
}

}  // namespace

Tuple Combiner::operator()(const Tuple& a, const Tuple& b) const {
  ExprMap<Expr> operands;
  for (std::size_t i = 0; i < earlier.size(); ++i) {
    operands[earlier[i]] = a.at(i);
    operands[later[i]] = b.at(i);
  }
  Tuple combined;
  for (const Expr& e : result) combined.push_back(substitute(e, operands));
  return combined;
}

std::optional<Op> Combiner::single_op(std::size_t i) const {
  const auto& args = result[i]->args;
  if (args.size() != 2 || !equal(args[0], earlier[i]) || !equal(args[1], later[i])) {
    return std::nullopt;
  }
  return result[i]->op;
}

bool Combiner::is_same_function(const Combiner& other) const {
  return std::ranges::equal(identity, other.identity, ExprEqual()) &&
         std::ranges::equal(result,
                            other({earlier.begin(), earlier.end()}, {later.begin(), later.end()}),
                            ExprEqual());
}

const Var& LaneLayout::row_lane() const { return thread_index(rows_first ? 0 : 1); }
const Var& LaneLayout::column_lane() const { return thread_index(rows_first ? 1 : 0); }

std::int64_t Function::placed_bytes() const {
  std::int64_t end = 0;
  for (const auto& [buffer, offset] : shared_offsets) {
    end = std::max(end, offset + as_integer(buffer->size).value_or(0) * buffer->type.bytes());
  }
  return end;
}

const Var& thread_index(int dimension) { return launch_index(5 - dimension); }
const Var& block_index(int dimension) { return launch_index(2 - dimension); }

const Var& cpu_threads() {
  static const Var count("cpu_threads");
  return count;
}

void for_each_expr(const Stmt& stmt, const std::function<void(const Expr&)>& visitor) {
  each_expr(stmt, visitor);
}

void update_exprs(Stmt& stmt, const std::function<Expr(const Expr&)>& update) {
  each_expr(stmt, [&](Expr& e) { e = update(e); });
}

std::vector<Buffer> buffers_of(const Stmt& stmt) {
  if (const auto* store = stmt.as<Store>()) return {store->buffer};
  if (const auto* copy = stmt.as<TileCopy>()) return {copy->buffer, copy->map, copy->signals};
  if (const auto* wait = stmt.as<TileWait>()) return {wait->signals};
  if (const auto* product = stmt.as<MatrixProduct>()) return {product->sums};
  if (const auto* stage = stmt.as<PipelineStage>()) return {stage->buffer};
  if (const auto* prefetch = stmt.as<Prefetch>()) return {prefetch->buffer};
  return {};
}

std::vector<Block*> bodies(Stmt& stmt) { return blocks_in<Block>(stmt); }
std::vector<const Block*> bodies(const Stmt& stmt) { return blocks_in<const Block>(stmt); }

void walk(const Block& block, const std::function<void(const Stmt&)>& visitor) {
  for (const Stmt& stmt : block) {
    visitor(stmt);
    for (const Block* body : bodies(stmt)) walk(*body, visitor);
  }
}

void visit(const Block& block, const std::function<void(const Expr&)>& visitor) {
  walk(block,
       [&](const Stmt& stmt) { for_each_expr(stmt, [&](const Expr& e) { visit(e, visitor); }); });
}

Block expand(Block block, const std::function<void(Stmt stmt, Block& out)>& rule) {
  Block out;
  for (Stmt& stmt : block) {
    for (Block* body : bodies(stmt)) *body = expand(std::move(*body), rule);
    rule(std::move(stmt), out);
  }
  return out;
}

Block rewrite(Block block, const std::function<Expr(const Expr&)>& rule) {
  return expand(std::move(block), [&](Stmt stmt, Block& out) {
    update_exprs(stmt, [&](const Expr& e) { return rewrite(e, rule); });
    out.push_back(std::move(stmt));
  });
}

Block substitute(Block block, const ExprMap<Expr>& values) {
  return rewrite(std::move(block),
                 [&](const Expr& e) { return e->op == Op::variable ? substitute(e, values) : e; });
}

Block instantiate(Block block, ExprMap<Expr> values) {
  renew_definitions(block, values);
  return block;
}

void append(Block& block, Block more) { std::ranges::move(more, std::back_inserter(block)); }

Block guarded(const Expr& condition, Block body) {
  return is_true(condition) ? std::move(body) : Block{If{condition, std::move(body)}};
}

Signature signature_of(const Program& program, std::size_t function) {
  const Function& kernel = program.functions.at(function);
  std::map<Buffer, bool> written;
  ExprSet variables;
  const auto note = [&](const Expr& e) {
    if (e->buffer) written.emplace(e->buffer, false);
    if (e->op == Op::variable) variables.insert(e);
  };
  visit(kernel.body, note);
  visit(kernel.grid[0], note);  // A launch may have spare blocks, which must know that they are.
  for (const Buffer& buffer : kernel.allocations) visit(buffer->size, note);
  walk(kernel.body, [&](const Stmt& stmt) {
    if (const auto* store = stmt.as<Store>()) written[store->buffer] = true;
    if (const auto* prefetch = stmt.as<Prefetch>()) written.emplace(prefetch->buffer, false);
  });

  Signature signature{.symbol = symbol_for(function, kernel.name)};
  const auto pass = [&](const Buffer& buffer) {
    const bool aliased = std::ranges::any_of(program.parameters, [&](const auto& output) {
      return written.contains(output.buffer) && written.contains(output.overwritten) &&
             (buffer == output.buffer || buffer == output.overwritten);
    });
    if (written.contains(buffer)) signature.pointers.push_back({buffer, written[buffer], aliased});
  };
  for (const ProgramParameter& parameter : program.parameters) pass(parameter.buffer);
  std::ranges::for_each(program.temporaries, pass);
  pass(program.error_word);
  for (const Var& scalar : scalars_of(program)) {
    if (variables.contains(scalar)) signature.words.push_back(scalar);
  }
  std::ranges::copy_if(kernel.allocations, std::back_inserter(signature.maps),
                       [](const Buffer& buffer) { return buffer->scope == Scope::map; });
  return signature;
}

std::vector<Var> scalars_of(const Program& program) {
  std::vector<Var> scalars;
  ExprSet seen;
  const auto add = [&](const Expr& e) {
    if (e.defined() && e->op == Op::variable && seen.insert(e).second) scalars.emplace_back(e);
  };
  for (const ProgramParameter& parameter : program.parameters) {
    add(parameter.scalar);
    std::ranges::for_each(parameter.shape, add);
    std::ranges::for_each(parameter.strides, add);
  }
  add(cpu_threads());
  return scalars;
}

std::vector<Expr> scratch_offsets(const Function& function) {
  constexpr int alignment = 64;
  std::vector<Expr> offsets{0};
  for (const Buffer& buffer : function.allocations) {
    if (buffer->scope != Scope::scratch) continue;
    const Expr bytes = max(buffer->size, 0) * buffer->type.bytes();
    offsets.push_back(offsets.back() + ((bytes + (alignment - 1)) & -alignment));
  }
  return offsets;
}

}  // namespace warpfold::ir

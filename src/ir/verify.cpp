#include "ir/verify.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <set>

#include "ir/text.h"
#include "ir/tile_rules.h"
#include "warpfold/error.h"

namespace warpfold::ir {
namespace {

std::string describe(DType type, int lanes) {
  return lanes == 1 ? type.name() : fmt::format("{} in {} lanes", type.name(), lanes);
}

std::string abridged(const std::string& text) {
  constexpr std::size_t longest = 300;
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

// Each of these gives the problem, or an empty string.

std::string mismatch(std::string_view what, const Expr& e, DType type, int lanes) {
  if (e->type == type && e->lanes == lanes) return {};
  return fmt::format("{} must be {}, but {} is {}", what, describe(type, lanes),
                     abridged(to_text(e)), describe(e->type, e->lanes));
}

std::string alignment_problem(std::int64_t bytes) {
  if (bytes > 0 && std::has_single_bit(static_cast<std::uint64_t>(bytes))) return {};
  return fmt::format("the alignment {} is not a power of two", bytes);
}

std::string access_problem(const Expr& index, const Expr& predicate, std::int64_t alignment) {
  if (!index->type.is_index()) return mismatch("an index", index, index_type, index->lanes);
  if (std::string problem =
          mismatch("the predicate", predicate, boolean, predicate->lanes == 1 ? 1 : index->lanes);
      !problem.empty()) {
    return problem;
  }
  return alignment == 0 ? "" : alignment_problem(alignment);
}

// The types that `op` needs, if `type` is not among them.
const char* types_needed(Op op, DType type) {
  using enum OpTraits::Operands;
  switch (traits(op).operands) {
    case numbers: return type.is_bool() ? "numbers" : nullptr;
    case signed_numbers: return type.is_float() || type.is_signed() ? nullptr : "signed numbers";
    case integers: return type.is_integer() ? nullptr : "integers";
    case bits: return type.is_float() ? "integers or bools" : nullptr;
    case floats: return type.is_float() ? nullptr : "floats";
    case word: return type.bits == 32 ? nullptr : "a 32-bit value";
    case any: break;
  }
  return nullptr;
}

std::string operand_problem(const Node& n) {
  const std::string name(op_name(n.op));
  const bool compares = is_comparison(n.op);
  const bool spreads = traits(n.op).family == OpTraits::Family::vector;
  const bool converts = traits(n.op).family == OpTraits::Family::conversion;
  const DType type = compares || converts ? n.args[0]->type : n.type;
  if (compares && !n.type.is_bool()) return name + " must give a bool";
  if (spreads && n.lanes < 2) return name + " needs at least 2 lanes";
  if (is_pinned(n.op) && n.lanes != 1) return name + " needs a scalar";
  if (const char* needed = types_needed(n.op, type)) {
    return fmt::format("{} needs {}, not {}", name, needed, type.name());
  }
  if (n.op == Op::bitcast && (type.bits != n.type.bits || type.is_bool() || n.type.is_bool())) {
    return fmt::format("bitcast needs numbers of equal width, not {} and {}", type.name(),
                       n.type.name());
  }
  for (std::size_t i = 0; i < n.args.size(); ++i) {
    const Expr& arg = n.args[i];
    const bool is_lane = is_shuffle(n.op) && i == 1;
    const DType expected = n.op == Op::select && i == 0 ? boolean : is_lane ? i32 : type;
    const int lanes = spreads ? 1 : n.lanes;
    if (arg->type != expected || arg->lanes != lanes) {
      return mismatch(fmt::format("operand {} of {}", i + 1, name), arg, expected, lanes);
    }
    if (is_lane && n.op != Op::shuffle_index && !(as_integer(arg) >= 0)) {
      return name + " needs a constant distance of 0 or more";
    }
  }
  return {};
}

std::string warp_reduce_problem(const Node& n) {
  if (const auto op = op_numbered(n.integer);
      op && traits(*op).associative && types_needed(*op, n.type) == nullptr) {
    return operand_problem(n);
  }
  return "warp_reduce needs an associative operation on " + n.type.name();
}

std::string word_problem(const Node& n) {
  const auto have = [&](std::size_t first, DType type) {
    return std::all_of(n.args.begin() + static_cast<std::ptrdiff_t>(first), n.args.end(),
                       [&](const Expr& arg) { return arg->type == type && arg->lanes == n.lanes; });
  };
  if (n.op == Op::dot) {
    const bool fits = (n.type == i32 || n.type == f32) && n.args[0]->type == n.type &&
                      n.args[0]->lanes == n.lanes && have(1, u32);
    return fits ? "" : "dot needs an i32 or an f32, and then two u32";
  }
  const bool fits = n.type == u32 && n.args.size() > 1 && !n.args[0]->type.is_bool() &&
                    n.args.size() * n.args[0]->type.bits == u32.bits && have(0, n.args[0]->type);
  return fits ? "" : "pack needs four numbers of 8 bits or two of 16, all of one type";
}

class Verifier {
 public:
  explicit Verifier(const Program& program) : program_(program) {}

  // Throws Fault.
  void run() {
    for (const Var& scalar : scalars_of(program_)) in_scope_.insert(scalar);
    for (const ProgramParameter& parameter : program_.parameters) check(parameter);
    for (const Expr& condition : program_.assumptions) {
      begin_item("an assumption");
      host_value("an assumption", condition, boolean);
    }
    for (const Buffer& buffer : program_.temporaries) declare(buffer, true);
    if (const Buffer& word = program_.error_word) {
      begin_item("the error word");
      define(word, true);
      require(word->type == i32 && (!word->size.defined() || equal(word->size, 1)),
              "the error word must be one i32");
    }
    for (const Function& function : program_.functions) check(function);
  }

 private:
  void begin_item(std::string place) {
    ++items_;
    place_ = std::move(place);
  }

  void report(const std::string& problem) const {
    if (problem.empty()) return;
    const std::string quote = stmt_ == nullptr ? "" : ", at `" + abridged(to_text(*stmt_)) + "`";
    throw Fault{.item = items_ - 1, .place = place_ + quote, .problem = problem};
  }
  void require(bool condition, const char* problem) const {
    if (!condition) report(problem);
  }

  void check_expr(const Expr& e, const ExprSet& variables, bool in_kernel) const {
    require(e.defined(), "an expression is missing");
    visit(e, [&](const Expr& node) {
      report(node_problem(*node.node()));
      if (node->op == Op::variable && !variables.contains(node)) {
        report(to_text(node) + " is not defined here");
      }
      if (node->buffer || is_pinned(node->op)) {
        if (!in_kernel) report(fmt::format("{} cannot be used here", op_name(node->op)));
        if (node->buffer) use(node->buffer, node->op == Op::address);
      }
    });
  }

  // A value that is known before any kernel runs.
  void host_value(std::string_view what, const Expr& e, DType type = index_type) const {
    check_expr(e, in_scope_, false);
    report(mismatch(what, e, type, 1));
  }

  void define(const Var& var, DType type, int lanes) {
    require(var.defined(), "a variable is missing");
    if (var->type != type || var->lanes != lanes)
      report(mismatch("the variable", var, type, lanes));
    if (!defined_.insert(var).second) report(to_text(var) + " is defined twice");
    in_scope_.insert(var);
    stack_.push_back(var);
  }

  void define(const Buffer& buffer, bool global) {
    require(buffer != nullptr, "a buffer is missing");
    if (!buffers_.insert(buffer).second) report(buffer->name + " is declared twice");
    require((buffer->scope == Scope::global) == global,
            global ? "it must be in global memory" : "a kernel cannot allocate global memory");
    report(alignment_problem(buffer->alignment));
  }

  void use(const Buffer& buffer, bool may_be_map = false) const {
    require(buffer != nullptr, "a buffer is missing");
    require(may_be_map || buffer->scope != Scope::map, "a map has no elements");
    if (!buffers_.contains(buffer)) report(buffer->name + " is not declared here");
  }

  void declare(const Buffer& buffer, bool global) {
    begin_item("buffer " + (buffer ? buffer->name : ""));
    define(buffer, global);
    require(buffer->size.defined(), "the buffer needs a size");
    host_value("a size", buffer->size);
    require(as_integer(buffer->size).value_or(0) >= 0, "a size cannot be negative");
    report(layout_problem(*buffer));
    if (!buffer->map) return;
    use(buffer->map->source);
    for (const Expr& size : buffer->map->shape) host_value("a size", size);
    for (const Expr& stride : buffer->map->strides) host_value("a stride", stride);
  }

  void check(const ProgramParameter& parameter) {
    begin_item("parameter " + std::to_string(items_ + 1));
    const Buffer& buffer = parameter.buffer;
    if (parameter.role == ProgramParameter::Role::scalar) {
      require(parameter.scalar.defined() && !buffer && parameter.shape.empty() &&
                  parameter.strides.empty(),
              "a scalar parameter has a variable and nothing else");
      define(parameter.scalar, parameter.scalar->type, 1);
      return;
    }
    define(buffer, true);
    require(!buffer->size.defined() && !parameter.scalar.defined(),
            "a tensor parameter has a shape, not a size or a variable");
    parameters_.insert(buffer);
    if (parameter.role == ProgramParameter::Role::input) inputs_.insert(buffer);
    for (const Expr& size : parameter.shape) {
      host_value("a size", size);
      require(as_integer(size).value_or(0) >= 0, "a size cannot be negative");
    }
    require(parameter.strides.empty() || parameter.strides.size() == parameter.shape.size(),
            "there must be one stride for each dimension, or none");
    for (const Var& stride : parameter.strides) define(stride, index_type, 1);
    if (const Buffer& input = parameter.overwritten) {
      require(parameter.role == ProgramParameter::Role::output && inputs_.contains(input) &&
                  input->type == buffer->type,
              "only an output can overwrite, and only an earlier input of its own type");
    }
  }

  void check(const Function& function) {
    const std::string place = "kernel " + function.name;
    begin_item(place);
    // The host knows where each parameter starts.
    const auto known_to_host = [&](const Expr& e) {
      const bool is_start =
          e->op == Op::address && parameters_.contains(e->buffer) && is_constant(e->args[0], 0);
      return is_start ? constant(u64, 0) : e;
    };
    for (const Expr& blocks : function.grid) {
      host_value("the grid", blocks.defined() ? rewrite(blocks, known_to_host) : blocks);
    }
    require(std::ranges::min(function.threads) >= 1, "a block needs at least one thread");
    for (const Buffer& buffer : function.allocations) declare(buffer, false);

    place_ = place;
    function_ = &function;
    report(placement_problem(function));
    const ExprSet scalars = defined_ = in_scope_;
    for (int d = 0; d < 3; ++d) {
      for (const Var& var : {thread_index(d), block_index(d)}) define(var, index_type, 1);
    }
    check(function.body);
    stmt_ = nullptr;
    in_scope_ = scalars;
    for (const Buffer& buffer : function.allocations) buffers_.erase(buffer);
  }

  void close_scope(std::size_t scope) {
    for (; stack_.size() > scope; stack_.pop_back()) in_scope_.erase(stack_.back());
  }

  void check(const Block& block) {
    const std::size_t scope = stack_.size();
    for (const Stmt& stmt : block) {
      ++items_;
      stmt_ = nullptr;  // It cannot be quoted until its parts are known to be there.
      require_parts(stmt);
      stmt_ = &stmt;
      if (stmt.as<MatrixProduct>() == nullptr) {
        for_each_expr(stmt, [&](const Expr& e) { check_expr(e, in_scope_, true); });
      }
      std::visit([this](const auto& alternative) { this->check(alternative); }, stmt);
    }
    close_scope(scope);
  }

  void require_parts(const Stmt& stmt) const {
    for (const Buffer& buffer : buffers_of(stmt)) require(!!buffer, "a statement has no buffer");
    if (const auto* loop = stmt.as<For>()) require(loop->var.defined(), "a loop has no variable");
    if (const auto* collective = stmt.as<Collective>()) {
      require(!!collective->combiner, "a collective has no combiner");
    }
  }

  void check(const Let& let) { define(let.var, let.value->type, let.value->lanes); }

  void check(const Store& store) const {
    use(store.buffer);
    if (inputs_.contains(store.buffer))
      report(store.buffer->name + " is an input: it cannot be written");
    report(access_problem(store.index, store.predicate, store.alignment));
    report(mismatch("the stored value", store.value, store.buffer->type, store.index->lanes));
    require(!store.async || store.buffer->scope == Scope::shared,
            "an async store goes to shared memory");
  }

  void check_signal(const Buffer& signals, const Expr& slot) const {
    use(signals);
    require(signals->scope == Scope::shared && signals->type == u64, "signals are shared u64s");
    report(mismatch("a signal's slot", slot, index_type, 1));
  }

  void check(const TileCopy& copy) const {
    use(copy.buffer);
    use(copy.map, true);
    check_signal(copy.signals, copy.slot);
    report(mismatch("an index", copy.index, index_type, 1));
    for (const Expr& e : copy.origin) report(mismatch("a tile's origin", e, index_type, 1));
    report(tile_copy_problem(copy));
  }

  void check(const TileWait& wait) const {
    check_signal(wait.signals, wait.slot);
    report(mismatch("a round", wait.round, index_type, 1));
  }

  void check(const MatrixProduct& product) const {
    use(product.sums);
    for (const auto& [factor, outer] :
         {std::pair(product.left, product.row), {product.right, product.column}}) {
      ExprSet visible = in_scope_;
      visible.insert({outer, product.step});
      check_expr(factor, visible, true);
      report(mismatch("a factor", factor, product.sums->type, 1));
    }
    report(product_problem(product, *function_));
  }

  void check(const For& loop) {
    const DType type = loop.var->type.is_index() ? loop.var->type : index_type;
    for (const Expr& bound : {loop.begin, loop.end}) report(mismatch("a bound", bound, type, 1));
    const std::size_t scope = stack_.size();
    define(loop.var, type, 1);
    check(loop.body);
    close_scope(scope);
  }

  void check(const If& branch) {
    report(mismatch("the condition", branch.condition, boolean, 1));
    check(branch.then_body);
    check(branch.else_body);
  }

  void check(const Collective& collective) {
    const Combiner& combiner = *collective.combiner;
    const std::size_t count = collective.values.size();
    require(count > 0 && combiner.earlier.size() == count && combiner.later.size() == count &&
                combiner.result.size() == count && combiner.identity.size() == count,
            "the combiner needs one identity, two operands and one result for each value");
    require(collective.totals.size() == count &&
                (collective.prefixes.empty() || collective.prefixes.size() == count),
            "a collective names one total for each value, and a scan one prefix too");
    ExprSet operands(combiner.earlier.begin(), combiner.earlier.end());
    operands.insert(combiner.later.begin(), combiner.later.end());
    require(operands.size() == 2 * count, "the combiner's operands must differ");
    for (std::size_t i = 0; i < count; ++i) {
      const Expr& value = collective.values[i];
      check_expr(combiner.result[i], operands, false);
      check_expr(combiner.identity[i], {}, false);
      report(mismatch("the identity", combiner.identity[i], value->type, 1));
      report(mismatch("the combiner's operand", combiner.earlier[i], value->type, 1));
      report(mismatch("the combiner's operand", combiner.later[i], value->type, 1));
      report(mismatch("the combiner's result", combiner.result[i], value->type, 1));
      report(mismatch("a collective's value", value, value->type, 1));
      define(collective.totals[i], value->type, 1);
      if (!collective.prefixes.empty()) define(collective.prefixes[i], value->type, 1);
    }
  }

  void check(const PipelineStage& stage) const {
    use(stage.buffer);
    report(mismatch("a stage's iteration", stage.iteration, index_type, 1));
    require(stage.buffer->scope == Scope::shared && stage.stages > 1 &&
                as_integer(stage.buffer->size).value_or(0) % stage.stages == 0,
            "stages are two or more equal parts of a shared buffer");
  }

  void check(const Prefetch& prefetch) const {
    use(prefetch.buffer);
    report(access_problem(prefetch.index, true, 0));
  }
  static void check(const Barrier& /*barrier*/) {}
  static void check(const Commit& /*commit*/) {}
  static void check(const Wait& /*wait*/) {}
  static void check(const Call& /*call*/) {}

  const Program& program_;
  const Function* function_ = nullptr;
  std::size_t items_ = 0;
  std::string place_;
  const Stmt* stmt_ = nullptr;
  ExprSet defined_;
  ExprSet in_scope_;
  std::vector<Var> stack_;
  std::set<Buffer> buffers_;
  std::set<Buffer> parameters_;
  std::set<Buffer> inputs_;
};

}  // namespace

std::string node_problem(const Node& n) {
  const OpTraits& op = traits(n.op);
  const std::string_view name = op.name;
  if (op.family == OpTraits::Family::definition) return fmt::format("{} is for definitions", name);
  if (n.lanes < 1) return fmt::format("{} has no lanes", name);
  if (op.arity != OpTraits::variadic && std::ssize(n.args) != op.arity) {
    return fmt::format("{} takes {} operands, not {}", name, op.arity, n.args.size());
  }
  switch (n.op) {
    case Op::constant: return n.lanes == 1 ? "" : "a constant must be a scalar";
    case Op::variable: return {};
    case Op::load:
      if (!n.buffer || n.type != n.buffer->type || n.lanes != n.args[0]->lanes) {
        return "a load has the type of its buffer and the lanes of its index";
      }
      return access_problem(n.args[0], n.args[1], n.integer);
    case Op::address:
      if (!n.buffer || n.buffer->scope == Scope::local || n.buffer->scope == Scope::scratch) {
        return "only global memory, shared memory and maps have addresses";
      }
      if (n.lanes != 1) return "an address must be a scalar";
      return mismatch("an address's index", n.args[0], index_type, 1);
    case Op::warp_reduce: return warp_reduce_problem(n);
    default: break;
  }
  // Text would drop these, and with them a difference between two programs.
  if (n.integer != 0 || n.real != 0 || n.buffer || (n.op != Op::call && !n.name.empty())) {
    return fmt::format("{} holds a field that it has no use for", name);
  }
  if (n.op == Op::pack || n.op == Op::dot) return word_problem(n);
  return n.op == Op::call ? "" : operand_problem(n);
}

std::optional<Fault> find_fault(const Program& program) {
  try {
    Verifier(program).run();
  } catch (Fault& fault) {
    return std::move(fault);
  }
  return std::nullopt;
}

void verify(const Program& program) {
  if (const auto fault = find_fault(program)) {
    throw InputError(fmt::format("invalid IR in {}: {}", fault->place, fault->problem));
  }
}

}  // namespace warpfold::ir

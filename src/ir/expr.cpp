#include "ir/expr.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <tuple>

#include "runtime/half.h"
#include "runtime/interrupt.h"
#include "runtime/plan.h"
#include "warpfold/error.h"

namespace warpfold::ir {
namespace {

std::size_t mix(std::size_t hash, std::size_t value) {
  return (std::rotl(hash, 23) ^ value) * 0x9e3779b97f4a7c15U;
}

auto own_fields(const Node& n) {
  return std::tuple(n.op, n.type.kind, n.type.bits, n.lanes, n.integer,
                    std::bit_cast<std::uint64_t>(n.real), n.args.size(), std::string_view(n.name),
                    n.buffer ? std::string_view(n.buffer->name) : std::string_view());
}

// Remembers the pairs found equal, so that two graphs with shared nodes are not walked as trees.
class Comparer {
 public:
  int operator()(const Expr& a, const Expr& b) {
    if (a.node() == b.node()) return 0;
    if (const auto order = own_fields(*a.node()) <=> own_fields(*b.node()); std::is_neq(order)) {
      return std::is_lt(order) ? -1 : 1;
    }
    const bool remember = ++steps_ > 64;
    if (remember && same_[a.node()] == b.node()) return 0;
    for (std::size_t i = 0; i < a->args.size(); ++i) {
      if (const int order = (*this)(a->args[i], b->args[i])) return order;
    }
    // Only namesakes get this far.
    if (a->buffer != b->buffer) return a->buffer < b->buffer ? -1 : 1;
    if (a->source != b->source) return a->source < b->source ? -1 : 1;
    if (remember) same_[a.node()] = b.node();
    return 0;
  }

 private:
  int steps_ = 0;
  std::unordered_map<const Node*, const Node*> same_;
};

bool search(const Expr& e, const std::function<bool(const Expr&)>& test,
            std::unordered_set<const Node*>& seen) {
  if (!seen.insert(e.node()).second) return false;
  return std::ranges::any_of(e->args, [&](const Expr& arg) { return search(arg, test, seen); }) ||
         test(e);
}

Expr rebuild(const Expr& e, const std::function<Expr(const Expr&)>& rule,
             std::unordered_map<const Node*, Expr>& done) {
  if (const auto found = done.find(e.node()); found != done.end()) return found->second;
  std::vector<Expr> args;
  args.reserve(e->args.size());
  for (const Expr& arg : e->args) args.push_back(rebuild(arg, rule, done));
  return done[e.node()] = rule(with_args(e, std::move(args)));
}

// A read keeps its stage alive, and so a whole chain of stages. Freeing each from inside the next
// one's destructor would overflow the stack, so the outermost destructor frees them in turn.
struct OwnedNode : Node {
  explicit OwnedNode(Node node) : Node(std::move(node)) {}
  OwnedNode(const OwnedNode&) = delete;
  OwnedNode& operator=(const OwnedNode&) = delete;

  ~OwnedNode() {
    if (!source) return;
    thread_local std::vector<std::shared_ptr<const void>>* waiting = nullptr;
    if (waiting != nullptr) {
      waiting->push_back(std::move(source));
      return;
    }
    std::vector<std::shared_ptr<const void>> sources;
    waiting = &sources;
    for (source.reset(); !sources.empty(); source.reset()) {
      source = std::move(sources.back());
      sources.pop_back();
    }
    waiting = nullptr;
  }
};

}  // namespace

Buffer make_buffer(BufferNode buffer) {
  buffer.alignment = std::max(buffer.alignment, buffer.type.bytes());
  return std::make_shared<const BufferNode>(std::move(buffer));
}

Buffer make_map(std::string name, TensorMap map) {
  return make_buffer({.name = std::move(name),
                      .type = u8,
                      .scope = Scope::map,
                      .size = runtime::tensor_map_bytes,
                      .alignment = runtime::tensor_map_alignment,
                      .map = std::make_shared<const TensorMap>(std::move(map))});
}

bool is_costly(const Expr& e) {
  return is_math_function(e->op) || (e->op == Op::div && e->type.is_float());
}

Expr make(Node node) {
  runtime::poll_interrupt();  // Every long part of a compile makes expressions.
  std::size_t hash = mix(static_cast<std::size_t>(node.op), node.type.bits);
  hash = mix(hash, node.integer);
  hash = mix(hash, std::bit_cast<std::uint64_t>(node.real));
  hash = mix(hash, std::hash<const void*>()(node.buffer ? node.buffer.get() : node.source.get()));
  node.depth = 1;
  for (const Expr& arg : node.args) {
    hash = mix(hash, arg->hash);
    node.depth = std::max(node.depth, arg->depth + 1);
  }
  if (node.depth > max_depth) {
    throw InputError("an expression is deeper than the limit of " + std::to_string(max_depth) +
                     " operations. Use a reduction or a fold, or cut it into several stages");
  }
  node.hash = hash;
  return Expr(std::make_shared<const OwnedNode>(std::move(node)));
}

Expr make(Op op, std::vector<Expr> args) {
  const Expr& model = args.at(op == Op::select ? 1 : 0);
  const DType type = is_comparison(op) ? boolean : op == Op::pack ? u32 : model->type;
  const int lanes = model->lanes;
  return make({.op = op, .type = type, .lanes = lanes, .args = std::move(args)});
}

Expr constant(DType type, std::int64_t value) {
  if (type.is_complex()) return make_complex(constant(type.part(), value), 0);
  if (type.is_float()) {
    // A narrower type must round once, so the bits that a double would round away become one.
    constexpr std::int64_t exact = std::int64_t{1} << 53;
    constexpr std::int64_t lost = 0x7ff;
    if (type != f64 && (value > exact || value < -exact) && (value & lost) != 0) {
      value = (value & ~lost) | (lost + 1);
    }
    return real_constant(type, static_cast<double>(value));
  }
  const int spare = 64 - type.bits;
  const std::uint64_t high = static_cast<std::uint64_t>(value) << spare;
  if (type.is_bool()) {
    value = value != 0 ? 1 : 0;
  } else if (type.is_signed()) {
    value = static_cast<std::int64_t>(high) >> spare;
  } else {
    value = static_cast<std::int64_t>(high >> spare);
  }
  return make({.type = type, .integer = value});
}

Expr real_constant(DType type, double value) {
  if (type.is_complex()) return make_complex(real_constant(type.part(), value), 0);
  if (type.is_float()) {
    return make({.type = type,
                 .real = runtime::float_from_bits(type, runtime::float_to_bits(type, value))});
  }
  if (type.is_bool()) return value != 0;
  if (std::isnan(value)) return constant(type, 0);
  const double limit = std::ldexp(1.0, type.bits - (type.is_signed() ? 1 : 0));
  if (value >= limit) return highest(type);
  if (value <= (type.is_signed() ? -limit : 0)) return lowest(type);
  return constant(type, value < 0 ? static_cast<std::int64_t>(value)
                                  : static_cast<std::int64_t>(static_cast<std::uint64_t>(value)));
}

Var variable(std::string name, DType type, int lanes) {
  static std::atomic<std::int64_t> next_identity = 0;
  return Var(make({.op = Op::variable,
                   .type = type,
                   .lanes = lanes,
                   .integer = ++next_identity,
                   .name = std::move(name)}));
}

Expr load(Buffer buffer, Expr index, Expr predicate) {
  const DType type = buffer->type;
  const int lanes = index->lanes;
  return make({.op = Op::load,
               .type = type,
               .lanes = lanes,
               .args = {std::move(index), std::move(predicate)},
               .buffer = std::move(buffer)});
}

Expr address(Buffer buffer, Expr index) {
  const DType type = buffer->scope == Scope::shared ? u32 : u64;
  return make(
      {.op = Op::address, .type = type, .args = {std::move(index)}, .buffer = std::move(buffer)});
}

Expr ramp(Expr base, Expr stride, int lanes) {
  const DType type = base->type;
  return make(
      {.op = Op::ramp, .type = type, .lanes = lanes, .args = {std::move(base), std::move(stride)}});
}

Expr broadcast(Expr value, int lanes) {
  if (value->lanes == lanes) return value;
  const DType type = value->type;
  return make({.op = Op::broadcast, .type = type, .lanes = lanes, .args = {std::move(value)}});
}

Expr call(std::string name, DType type, std::vector<Expr> args, int lanes) {
  return make({.op = Op::call,
               .type = type,
               .lanes = lanes,
               .args = std::move(args),
               .name = std::move(name)});
}

Expr with_args(const Expr& e, std::vector<Expr> args) {
  if (std::ranges::equal(args, e->args, {}, &Expr::node, &Expr::node)) return e;
  Node node = *e.node();
  node.args = std::move(args);
  node.typing = Typing::fixed;
  return make(std::move(node));
}

std::optional<std::int64_t> as_integer(const Expr& e) {
  if (e->op == Op::broadcast) return as_integer(e->args[0]);
  if (e->op != Op::constant || e->type.is_float()) return std::nullopt;
  return e->integer;
}

bool is_constant(const Expr& e, std::int64_t value) { return as_integer(e) == value; }

int compare(const Expr& a, const Expr& b) { return Comparer()(a, b); }

bool equal(const Expr& a, const Expr& b) {
  return a.node() == b.node() ||
         (a.defined() && b.defined() && a->hash == b->hash && compare(a, b) == 0);
}

void visit(const Expr& e, const std::function<void(const Expr&)>& visitor) {
  contains(e, [&](const Expr& node) {
    visitor(node);
    return false;
  });
}

bool contains(const Expr& e, const std::function<bool(const Expr&)>& test) {
  if (e->args.empty()) return test(e);
  std::unordered_set<const Node*> seen;
  return search(e, test, seen);
}

bool contains(const Expr& e, Op op) {
  return contains(e, [op](const Expr& node) { return node->op == op; });
}

bool uses(const Expr& e, const Expr& variable) {
  return contains(e, [&](const Expr& node) { return equal(node, variable); });
}

Expr rewrite(const Expr& e, const std::function<Expr(const Expr&)>& rule) {
  if (e->args.empty()) return rule(e);
  std::unordered_map<const Node*, Expr> done;
  return rebuild(e, rule, done);
}

Expr substitute(const Expr& e, const ExprMap<Expr>& values) {
  return rewrite(e, [&](const Expr& node) {
    const auto found = node->op == Op::variable ? values.find(node) : values.end();
    return found == values.end() ? node : found->second;
  });
}

std::vector<Expr> substitute_all(std::vector<Expr> exprs, const ExprMap<Expr>& values) {
  for (Expr& e : exprs) e = substitute(e, values);
  return exprs;
}

ExprMap<Expr> zipped(const std::vector<Var>& variables, const std::vector<Expr>& values) {
  ExprMap<Expr> map;
  for (std::size_t i = 0; i < variables.size(); ++i) map[variables[i]] = values.at(i);
  return map;
}

bool is_among(const Expr& e, const std::vector<Var>& variables) {
  return std::ranges::any_of(variables, [&](const Var& variable) { return equal(variable, e); });
}

}  // namespace warpfold::ir

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <span>
#include <utility>

#include "ir/syntax.h"
#include "ir/text.h"
#include "runtime/half.h"

namespace warpfold::ir {
namespace {

template <class Range, class Print>
std::string list(const Range& items, const Print& print) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + print(item);
  return text;
}

std::string spell(const std::string& name) {
  if (!name.empty() && syntax::bare_name_length(name) == name.size()) return name;
  std::string text = "\"";
  for (const unsigned char c : name) {
    if (c == '"' || c == '\\') text += '\\';
    text +=
        c >= ' ' && c <= '~' ? std::string(1, static_cast<char>(c)) : fmt::format("\\x{:02x}", c);
  }
  return text + '"';
}

// The fewest digits that read back as the same value of `type`.
std::string real_text(DType type, double value) {
  if (std::isnan(value)) {
    const auto bits = std::bit_cast<std::uint64_t>(value);
    const auto plain = std::bit_cast<std::uint64_t>(std::numeric_limits<double>::quiet_NaN());
    return bits == plain ? "nan" : fmt::format("nan({:#x})", bits);
  }
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  // A whole number reads better as itself: 65504 rather than 65500.
  const bool whole = std::abs(value) < 1e9 && value == std::floor(value);
  for (int digits = 1; type != f64 && !whole && digits <= 9; ++digits) {
    const std::string rounded = fmt::format("{:.{}g}", value, digits);
    double candidate = 0;
    syntax::read_number(rounded, candidate);
    if (runtime::float_to_bits(type, candidate) == runtime::float_to_bits(type, value)) {
      value = candidate;
      break;
    }
  }
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string literal_text(const Expr& e) {
  if (e->type.is_float()) return real_text(e->type, e->real);
  if (e->type.is_bool()) return e->integer != 0 ? "true" : "false";
  return e->type.is_signed() ? std::to_string(e->integer)
                             : std::to_string(static_cast<std::uint64_t>(e->integer));
}

const syntax::Infix* infix_of(const Expr& e) {
  const auto* const found = std::ranges::find_if(syntax::infixes, [&](const syntax::Infix& infix) {
    return infix.op == e->op && (!infix.logical || e->type.is_bool());
  });
  return found == syntax::infixes.end() || e->args.size() != 2 ? nullptr : found;
}

// Besides those that C needs, parentheses go where its precedence surprises.
bool needs_parentheses(const syntax::Infix& inner, const syntax::Infix& outer, bool on_right) {
  if (inner.precedence < outer.precedence) return true;
  if (inner.precedence == outer.precedence && on_right) return true;
  if (is_comparison(outer.op)) return is_comparison(inner.op);
  if (outer.logical) return inner.op != outer.op && !is_comparison(inner.op);
  return is_bitwise(outer.op) && inner.op != outer.op;
}

Expr without_broadcast(const Expr& e) { return e->op == Op::broadcast ? e->args[0] : e; }

// Tells namesakes apart with a numbered prime. A name is free again once its scope ends.
class Names {
 public:
  Names() {
    for (const std::string_view word : syntax::reserved) in_use_[std::string(word)] = 1;
    for (int d = 0; d < 3; ++d) {
      for (const Var& var : {thread_index(d), block_index(d)}) given_[key(var)] = var.name();
    }
    given_[key(cpu_threads())] = cpu_threads().name();
  }

  std::string operator()(const Expr& variable) { return lookup(key(variable), variable->name); }
  std::string operator()(const Buffer& buffer) { return lookup({buffer.get(), 0}, buffer->name); }

  std::size_t open_scope() const { return stack_.size(); }
  void close_scope(std::size_t scope) {
    for (; stack_.size() > scope; stack_.pop_back()) {
      given_.erase(stack_.back().first);
      --in_use_[stack_.back().second];
    }
  }

 private:
  using Key = std::pair<const void*, std::int64_t>;
  static Key key(const Expr& variable) { return {nullptr, variable->integer}; }

  std::string lookup(const Key& key, const std::string& name) {
    const auto [entry, is_new] = given_.try_emplace(key);
    if (is_new) {
      const int namesakes = in_use_[name]++;
      entry->second = spell(name) + (namesakes == 0 ? "" : "'" + std::to_string(namesakes));
      stack_.emplace_back(key, name);
    }
    return entry->second;
  }

  std::map<Key, std::string> given_;
  std::unordered_map<std::string, int> in_use_;
  std::vector<std::pair<Key, std::string>> stack_;
};

// Prints one whole expression. `context` is the type that a bare number would take there.
class ExprPrinter {
 public:
  explicit ExprPrinter(Names& names) : names_(names) {}

  std::string root(const Expr& e, std::optional<DType> context) {
    if (!e.defined()) return "<undefined>";
    if (e->args.empty()) return print(e, context);
    // Merging equal nodes makes the text independent of how they happened to be shared.
    ExprSet distinct;
    std::vector<Expr> order;
    std::unordered_map<const Node*, int> uses;
    const Expr merged = rewrite(e, [&](const Expr& node) {
      const auto [entry, is_new] = distinct.insert(node);
      if (is_new) order.push_back(node);
      if (is_new && node->op != Op::broadcast) {
        for (const Expr& arg : node->args) ++uses[without_broadcast(arg).node()];
      }
      return *entry;
    });

    constexpr int most_repeated_nodes = 16;
    std::unordered_map<const Node*, int> sizes;
    std::string definitions;
    for (const Expr& node : order) {
      int size = 1;
      for (const Expr& arg : node->args) size += sizes[arg.node()];
      if (size > most_repeated_nodes && uses[node.node()] > 1) {
        const std::string name = "$" + std::to_string(shared_.size() + 1);
        definitions += (shared_.empty() ? "with " : ", ") + name + " = " + print(node);
        shared_[node.node()] = name;
        size = 1;
      }
      sizes[node.node()] = std::min(size, most_repeated_nodes + 1);
    }
    return definitions + (shared_.empty() ? "" : " in ") + print(merged, context);
  }

 private:
  std::string print(const Expr& e, std::optional<DType> context = {}) {
    if (const auto found = shared_.find(e.node()); found != shared_.end()) return found->second;
    if (const auto* infix = infix_of(e)) return binary(e, *infix);
    if (e->op == Op::variable) return names_(e);
    if (e->op != Op::constant) return compound(e);
    const DType plain = e->type.is_float() ? f32 : index_type;
    const bool bare = e->type.is_bool() || e->type == context.value_or(plain);
    return bare ? literal_text(e) : e->type.name() + "(" + literal_text(e) + ")";
  }

  // Beside a vector a broadcast goes without saying, and so does a number's type beside a value.
  struct Operands {
    std::vector<Expr> shown;
    std::optional<DType> context;
  };
  static Operands operands_of(const Expr& e) {
    const bool implied = std::ranges::any_of(
        e->args, [](const Expr& arg) { return arg->lanes > 1 && arg->op != Op::broadcast; });
    Operands operands;
    for (const Expr& arg : e->args) {
      const bool is_condition = e->op == Op::select && operands.shown.empty();
      const Expr& shown = operands.shown.emplace_back(implied ? without_broadcast(arg) : arg);
      if (!is_condition && shown->op != Op::constant) operands.context = shown->type;
    }
    if (is_shuffle(e->op)) operands.context.reset();
    return operands;
  }

  const syntax::Infix* shown_infix(const Expr& e) const {
    return shared_.contains(e.node()) ? nullptr : infix_of(e);
  }

  std::string binary(const Expr& e, const syntax::Infix& infix) {
    const Operands operands = operands_of(e);
    std::string text;
    for (const bool on_right : {false, true}) {
      const Expr& operand = operands.shown[on_right ? 1 : 0];
      const auto* inner = shown_infix(operand);
      const bool enclose = inner != nullptr && needs_parentheses(*inner, infix, on_right);
      if (on_right) text.append(" ").append(infix.symbol).append(" ");
      if (enclose) text += '(';
      text += print(operand, operands.context);
      if (enclose) text += ')';
    }
    return text;
  }

  std::string arguments(std::span<const Expr> args, std::optional<DType> context = {}) {
    return list(args, [&](const Expr& arg) { return print(arg, context); });
  }

  std::string prefix(const char* symbol, const Expr& operand) {
    const bool enclose = shown_infix(operand) != nullptr || operand->op == Op::neg;
    return symbol + (enclose ? "(" + print(operand) + ")" : print(operand));
  }

  std::string compound(const Expr& e) {
    const std::string name(op_name(e->op));
    std::string text;
    switch (e->op) {
      case Op::load:
        text = names_(e->buffer) + "[";
        text += print(e->args[0]);
        if (!equal(e->args[1], true)) text += " if " + print(e->args[1]);
        return text + (e->integer == 0 ? "]" : fmt::format(" align {}]", e->integer));
      case Op::read:
      case Op::reduced:
        text = (e->op == Op::read ? spell(e->name) : name) + "(" + arguments(e->args) + ")";
        return e->integer == 0 ? text : fmt::format("{}.{}", text, e->integer);
        // No number is bare beside a bool. One that was would read as a constant, not a cast.
      case Op::cast: return e->type.name() + "(" + arguments(e->args, boolean) + ")";
      case Op::bitcast: return name + "(" + e->type.name() + ", " + arguments(e->args) + ")";
      case Op::ramp:
      case Op::broadcast:
        return fmt::format("{}({}, {})", name, arguments(e->args, operands_of(e).context),
                           e->lanes);
      case Op::warp_reduce:
        return fmt::format("{}({}, {})", name, op_name(static_cast<Op>(e->integer)),
                           arguments(e->args));
      case Op::call:
        return fmt::format("@{}<{}{}>({})", spell(e->name), e->type.name(),
                           e->lanes == 1 ? "" : ", " + std::to_string(e->lanes),
                           arguments(e->args));
      default: break;
    }
    if (e->args.size() == 1 && e->args[0]->op != Op::constant) {
      if (e->op == Op::neg) return prefix("-", e->args[0]);
      if (e->op == Op::bit_not) return prefix(e->type.is_bool() ? "!" : "~", e->args[0]);
    }
    if (is_shuffle(e->op) && e->args.size() == 2) {
      text = print(e->args[0]);
      return name + "(" + text + ", " + print(e->args[1], i32) + ")";
    }
    const Operands operands = operands_of(e);
    return name + "(" + arguments(operands.shown, operands.context) + ")";
  }

  Names& names_;
  std::unordered_map<const Node*, std::string> shared_;
};

// Names are given in order of appearance, so text is appended piece by piece, never in one call
// whose arguments C++ may evaluate in any order.
class Printer {
 public:
  std::string take() { return std::move(out_); }

  void head(const Stmt& stmt) {
    std::visit([this](const auto& alternative) { write(alternative); }, stmt);
  }

  void write(const Program& program) {
    out_ += fmt::format("warpfold ir {}\nprogram {}\n\n", syntax::version, spell(program.name));
    for (const ProgramParameter& parameter : program.parameters) write(parameter);
    for (const Expr& condition : program.assumptions) out_ += "assume " + text(condition) + "\n";
    for (const Buffer& buffer : program.temporaries) declare(scope_word(buffer), buffer);
    if (program.error_word) declare("error_word", program.error_word);
    for (const Function& function : program.functions) {
      out_ += '\n';
      write(function);
    }
  }

  void write(const Function& function) {
    std::span<const Expr> grid = function.grid;
    std::span<const int> threads = function.threads;
    while (grid.size() > 1 && equal(grid.back(), 1)) grid = grid.first(grid.size() - 1);
    while (threads.size() > 1 && threads.back() == 1) threads = threads.first(threads.size() - 1);
    out_ += fmt::format("kernel {} grid({}) threads({}) {{\n", spell(function.name), texts(grid),
                        fmt::join(threads, ", "));
    const std::size_t scope = names_.open_scope();
    for (const Buffer& buffer : function.allocations) declare("  " + scope_word(buffer), buffer);
    block(function.body, 1);
    names_.close_scope(scope);
    out_ += "}\n";
  }

 private:
  std::string text(const Expr& e, std::optional<DType> context = {}) {
    return ExprPrinter(names_).root(e, context);
  }
  template <class Range>
  std::string texts(const Range& range) {
    return list(range, [&](const Expr& e) { return text(e); });
  }
  static std::string scope_word(const Buffer& buffer) {
    return std::string(syntax::scopes.at(static_cast<std::size_t>(buffer->scope)));
  }
  void alignment(const Buffer& buffer) {
    if (buffer->alignment != buffer->type.bytes()) {
      out_ += fmt::format(" align {}", buffer->alignment);
    }
  }

  void write(const ProgramParameter& parameter) {
    out_.append(syntax::roles.at(static_cast<std::size_t>(parameter.role))).append(" ");
    if (!parameter.buffer) {
      out_ += text(parameter.scalar) + ": " + parameter.scalar.type().name() + "\n";
      return;
    }
    out_ += names_(parameter.buffer) + ": " + parameter.type().name();
    out_ += "[" + texts(parameter.shape) + "]";
    if (!parameter.strides.empty()) out_ += " strides(" + texts(parameter.strides) + ")";
    alignment(parameter.buffer);
    if (parameter.overwritten) out_ += " overwrites " + names_(parameter.overwritten);
    out_ += '\n';
  }

  void declare(const std::string& word, const Buffer& buffer) {
    out_ += word + " " + names_(buffer) + ": " + buffer->type.name();
    if (buffer->size.defined()) out_ += "[" + text(buffer->size) + "]";
    alignment(buffer);
    out_ += '\n';
  }

  void block(const Block& body, std::size_t depth) {
    const std::string indent(2 * depth, ' ');
    const std::size_t scope = names_.open_scope();
    for (const Stmt& stmt : body) {
      const std::size_t head_scope = names_.open_scope();
      out_ += indent;
      head(stmt);
      const char* opening = " {\n";
      for (const Block* inner : bodies(stmt)) {
        const auto* branch = stmt.as<If>();
        if (branch != nullptr && inner == &branch->else_body && inner->empty()) continue;
        out_ += std::exchange(opening, " else {\n");
        block(*inner, depth + 1);
        out_ += indent + "}";
      }
      if (stmt.as<For>() != nullptr) names_.close_scope(head_scope);
      out_ += '\n';
    }
    names_.close_scope(scope);
  }

  void write(const Let& let) {
    out_ += "let " + text(let.var) + " = ";
    out_ += text(let.value);
  }

  void write(const Store& store) {
    out_ += names_(store.buffer) + "[";
    out_ += text(store.index);
    if (!equal(store.predicate, true)) out_ += " if " + text(store.predicate);
    if (store.alignment != 0) out_ += fmt::format(" align {}", store.alignment);
    if (store.streaming) out_ += " streaming";
    out_ += store.ahead ? " ahead] = " : "] = ";
    out_ += text(store.value.defined() ? without_broadcast(store.value) : store.value,
                 store.buffer->type);
  }

  void write(const For& loop) {
    if (loop.kind != LoopKind::serial) {
      out_.append(syntax::loop_kinds.at(static_cast<std::size_t>(loop.kind))).append(" ");
    }
    out_ += "for " + text(loop.var) + " in ";
    // The first bound that is no bare number gives the type.
    const bool typed_end = loop.end.defined() && loop.end->op != Op::constant;
    out_ += text(loop.begin, typed_end ? loop.end->type : index_type) + "..";
    out_ += text(loop.end, loop.var.type());
  }

  void write(const If& branch) { out_ += "if " + text(branch.condition); }

  void write(const Collective& collective) {
    const Combiner& combiner = *collective.combiner;
    const bool is_scan = !collective.prefixes.empty();
    out_ += "let " + (is_scan ? texts(collective.prefixes) + "; " : "");
    out_ += texts(collective.totals) + (is_scan ? " = scan(" : " = allreduce(");
    std::vector<Expr> axes;
    for (int d = 0; d < 3; ++d) {
      if (collective.axes.at(d)) axes.push_back(thread_index(d));
    }
    out_ += texts(collective.values) + ") over(" + texts(axes) + ") identity(";
    out_ += texts(combiner.identity) + ") ";
    out_ += syntax::symmetries.at(static_cast<std::size_t>(combiner.symmetry));
    const std::size_t scope = names_.open_scope();
    out_ += "(" + texts(combiner.earlier) + "; ";
    out_ += texts(combiner.later) + " -> ";
    out_ += texts(combiner.result) + ")";
    names_.close_scope(scope);
  }

  void write(const Barrier& /*barrier*/) { out_ += "barrier"; }

  void write(const PipelineStage& stage) {
    out_ += "stage " + text(stage.iteration);
    out_ += fmt::format(" of {} in {}", stage.stages, names_(stage.buffer));
  }

  void write(const Prefetch& prefetch) {
    out_ += "prefetch " + names_(prefetch.buffer) + "[";
    out_ += text(prefetch.index) + "]";
  }

  void write(const Call& call) { out_ += "@" + spell(call.name) + "(" + texts(call.args) + ")"; }

  Names names_;
  std::string out_;
};

}  // namespace

std::string to_text(const Expr& e) {
  Names names;
  return ExprPrinter(names).root(e, {});
}

std::string to_text(const Stmt& stmt) {
  Printer printer;
  printer.head(stmt);
  return printer.take();
}

std::string to_text(const Function& function) {
  Printer printer;
  printer.write(function);
  return printer.take();
}

std::string to_text(const Program& program) {
  Printer printer;
  printer.write(program);
  return printer.take();
}

}  // namespace warpfold::ir

#include "codegen/emulator/source.h"

#include <algorithm>
#include <optional>

namespace warpfold::codegen::emulator {
namespace {

using ir::Op;

/// Whether every lane of a constant index is in range; nothing for any other index.
std::optional<bool> constant_in_range(const Expr& index, std::int64_t size) {
  const bool ramp = index->op == Op::ramp;
  const auto first = ir::as_integer(ramp ? index->args[0] : index);
  const auto stride = ramp ? ir::as_integer(index->args[1]) : 0;
  if (!first || !stride) return std::nullopt;
  const std::int64_t last = *first + *stride * (index->lanes - 1);
  return std::min(*first, last) >= 0 && std::max(*first, last) < size;
}

class Guard {
 public:
  Guard(GuardedProgram& result, Source& source) : result_(result), source_(source) {}

  ir::Block guarded(const ir::Block& block) {
    ir::Block out;
    for (const ir::Stmt& original : block) {
      const std::size_t before = out.size();
      ir::Stmt stmt = original;
      ir::update_exprs(stmt, [&](const Expr& e) {
        return ir::rewrite(e, [&](const Expr& node) {
          if (node->op != Op::load) return node;
          std::vector<Expr> args = node->args;
          guard(node->buffer, args[0], args[1], out);
          return ir::with_args(node, std::move(args));
        });
      });
      if (auto* store = stmt.as<ir::Store>()) {
        guard(store->buffer, store->index, store->predicate, out);
      }
      source_.statements.insert(source_.statements.end(), out.size() - before + 1,
                                {&original, ++number_});
      for (std::size_t i = 0; ir::Block* body : ir::bodies(stmt)) {
        *body = guarded(*ir::bodies(original)[i++]);
      }
      out.push_back(std::move(stmt));
    }
    return out;
  }

 private:
  /// A variable or a constant for `value`, so that nothing in it is evaluated twice.
  static Expr named(const Expr& value, ir::Block& out) {
    if (value->op == Op::constant || value->op == Op::variable) return value;
    if (value->op == Op::ramp) {
      return ir::with_args(value, {named(value->args[0], out), named(value->args[1], out)});
    }
    Var var = ir::variable("checked", value.type(), value->lanes);
    out.emplace_back(ir::Let{var, value});
    return var;
  }

  void guard(const ir::Buffer& buffer, Expr& index, Expr& predicate, ir::Block& out) {
    if (buffer->scope == ir::Scope::global) return;
    const std::int64_t size = ir::as_integer(buffer->size).value_or(0);
    // A shared buffer is checked where it is accessed, unless the optimiser can see the fault.
    if (constant_in_range(index, size).value_or(buffer->scope == ir::Scope::shared)) return;

    index = named(index, out);
    predicate = named(predicate, out);
    Expr element = index;
    if (index->op == Op::ramp && predicate->lanes == 1) {
      const Expr& first = index->args[0];
      const Expr steps = ir::constant(index.type(), index->lanes - 1);
      const Expr last = ir::make(Op::add, {first, ir::make(Op::mul, {index->args[1], steps})});
      element = ir::make(Op::select, {in_range(first, size), last, first});
    }
    const Expr inside = in_range(element, size);
    predicate = ir::broadcast(predicate, element->lanes);
    out.emplace_back(
        ir::Store{tripwire_for(buffer), element, ir::broadcast(ir::constant(u8, 0), element->lanes),
                  ir::make(Op::bit_and, {predicate, ir::make(Op::bit_not, {inside})})});
    predicate = ir::make(Op::bit_and, {predicate, inside});
  }

  static Expr in_range(const Expr& index, std::int64_t size) {
    const auto bound = [&](std::int64_t value) {
      return ir::broadcast(ir::constant(index.type(), value), index->lanes);
    };
    return ir::make(Op::bit_and,
                    {ir::make(Op::le, {bound(0), index}), ir::make(Op::lt, {index, bound(size)})});
  }

  ir::Buffer tripwire_for(const ir::Buffer& buffer) {
    for (const auto& [tripwire, guarded] : result_.tripwires) {
      if (guarded == buffer) return tripwire;
    }
    ir::Buffer tripwire = ir::make_buffer({.name = "tripwire", .type = u8, .size = 0});
    result_.tripwires.emplace(tripwire, buffer);
    result_.program.temporaries.push_back(tripwire);
    return tripwire;
  }

  GuardedProgram& result_;
  Source& source_;
  int number_ = 0;
};

}  // namespace

GuardedProgram guard_local_buffers(const ir::Program& program) {
  GuardedProgram result{program};
  for (std::size_t i = 0; i < program.functions.size(); ++i) {
    Source& source = result.sources.emplace_back(Source{program.functions[i].name});
    result.program.functions[i].body = Guard(result, source).guarded(program.functions[i].body);
  }
  return result;
}

}  // namespace warpfold::codegen::emulator

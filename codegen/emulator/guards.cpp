#include "codegen/emulator/guards.h"

#include <algorithm>
#include <optional>

#include "passes/confine.h"

namespace warpfold::codegen::emulator {
namespace {

using ir::Op;

/// Whether every lane of a constant index is in range; nothing for any other index.
std::optional<bool> constant_in_range(const Expr& index, std::int64_t size) {
  const bool ramp = index->op == Op::ramp;
  const auto first = ir::as_integer(ramp ? index->args[0] : index);
  const auto stride = ramp ? ir::as_integer(index->args[1]) : 0;
  if (!first || !stride) return std::nullopt;
  if (*first < 0 || *first >= size || *stride > size || *stride < -size) return false;
  const std::int64_t last = *first + *stride * (index->lanes - 1);
  return last >= 0 && last < size;
}

class Guard {
 public:
  Guard(GuardedProgram& result, Source& source, bool local, bool shared)
      : result_(result), source_(source), local_(local), shared_(shared) {}

  ir::Block guarded(const ir::Block& block) {
    ir::Block out;
    for (const ir::Stmt& original : block) {
      const std::size_t before = out.size();
      ir::Stmt stmt = original;
      passes::update_accesses(stmt, [&](const ir::Buffer& buffer, Expr& index, Expr& predicate) {
        guard(buffer, index, predicate, out);
      });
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
  void guard(const ir::Buffer& buffer, Expr& index, Expr& predicate, ir::Block& out) {
    if (buffer->scope == ir::Scope::global || !local_) return;
    const std::int64_t size = ir::as_integer(buffer->size).value_or(0);
    // The optimiser drops an access whose constant index is out of range, whatever the buffer.
    const bool trusted = buffer->scope == ir::Scope::shared && !shared_;
    if (constant_in_range(index, size).value_or(trusted)) return;

    const auto [element, happens] = passes::confine(index, predicate, 0, size, out);
    out.emplace_back(ir::Store{tripwire_for(buffer), element,
                               ir::broadcast(ir::constant(u8, 0), element->lanes), happens});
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
  bool local_;
  bool shared_;
  int number_ = 0;
};

}  // namespace

GuardedProgram add_guards(const ir::Program& program, Guards guards) {
  GuardedProgram result{program};
  for (std::size_t i = 0; i < program.functions.size(); ++i) {
    const ir::Function& function = program.functions[i];
    Source& source = result.sources.emplace_back(Source{function.name});
    const auto shared = std::ranges::count(function.allocations, ir::Scope::shared,
                                           [](const ir::Buffer& buffer) { return buffer->scope; });
    result.program.functions[i].body =
        Guard(result, source, guards != Guards::none, guards == Guards::all && shared > 1)
            .guarded(function.body);
  }
  return result;
}

}  // namespace warpfold::codegen::emulator

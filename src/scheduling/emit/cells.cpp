#include "scheduling/emit/cells.h"

#include <algorithm>

namespace warpfold::scheduling {

using ir::Block;

namespace {

// Binds each predicated load that several values share, as back ends do not merge such loads. One
// that only supplies another's index is left inside that one.
void share_loads(Tuple& values, Block& out) {
  Tuple repeats;
  ir::ExprSet seen;
  for (const Expr& value : values) {
    ir::visit(value, [&](const Expr& e) {
      if (e->op != ir::Op::load || ir::is_true(e->args[1]) || seen.insert(e).second) return;
      std::erase_if(repeats, [&](const Expr& earlier) {
        return ir::contains(e, [&](const Expr& part) { return ir::equal(part, earlier); });
      });
      repeats.push_back(e);
    });
  }
  if (repeats.empty()) return;
  ir::ExprMap<Expr> names;
  for (const Expr& load : repeats) {
    const Var name("loaded", load->type);
    out.emplace_back(ir::Let{name, load});
    names[load] = name;
  }
  for (Expr& value : values) {
    value = ir::rewrite(value, [&](const Expr& e) { return names.contains(e) ? names.at(e) : e; });
  }
}

}  // namespace

Tuple held(Tuple values, Block& out) {
  share_loads(values, out);
  for (Expr& value : values) {
    const Var name("value", value->type);
    out.emplace_back(ir::Let{name, value});
    value = name;
  }
  return values;
}

Tuple named(Tuple values, Block& out) {
  return values.size() == 1 ? values : held(std::move(values), out);
}

std::shared_ptr<const ir::Combiner> repeated(const ir::Combiner& one, std::int64_t count) {
  ir::Combiner all{.symmetry = one.symmetry};
  for (std::int64_t copy = 0; copy < count; ++copy) {
    Tuple a;
    Tuple b;
    for (const Var& operand : one.earlier) {
      a.push_back(all.earlier.emplace_back("a", operand->type));
      b.push_back(all.later.emplace_back("b", operand->type));
    }
    std::ranges::copy(one(a, b), std::back_inserter(all.result));
    std::ranges::copy(one.identity, std::back_inserter(all.identity));
  }
  return std::make_shared<const ir::Combiner>(std::move(all));
}

Cells::Cells(KernelMemory& memory, const Nest& nest, const std::string& suffix, const Tuple& like,
             const Place& place)
    : index(flat_index(place)) {
  std::vector<DType> types;
  for (const Expr& value : like) types.push_back(value->type);
  buffers = memory.allocate(nest, suffix, types, ir::Scope::local, place);
}

Cells Cells::at(const Expr& other) const {
  Cells element = *this;
  element.index = other;
  return element;
}

Tuple Cells::load() const {
  Tuple values;
  for (const ir::Buffer& buffer : buffers) values.push_back(ir::load(buffer, index));
  return values;
}

Block Cells::store(const Tuple& tuple, Block out) const {
  const Tuple values = named(tuple, out);
  for (std::size_t i = 0; i < values.size(); ++i) {
    out.emplace_back(ir::Store{buffers[i], index, values[i]});
  }
  return out;
}

}  // namespace warpfold::scheduling

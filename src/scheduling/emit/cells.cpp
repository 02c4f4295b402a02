#include "scheduling/emit/cells.h"

#include <algorithm>

namespace warpfold::scheduling {

using ir::Block;

namespace {

// A back end cannot merge predicated loads, so one that several values need is made ahead of them.
// Those that only give another load its index stay where they are.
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

Tuple choose(const Expr& condition, Tuple values, const Tuple& otherwise) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = ir::make(ir::Op::select, {condition, values[i], otherwise[i]});
  }
  return values;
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

// The window holds identities and then the items, so a read that starts earlier shifts them.
Block scan_lanes(const ir::Combiner& combiner, bool exclusive, std::int64_t lanes,
                 const Cells& items, const Cells& window, const Cells& total) {
  const Var lane("lane");
  Block out;
  const auto assign = [&](const Cells& to, const Tuple& values) {
    ir::append(out, ir::instantiate(
                        {ir::For{lane, 0, lanes, ir::LoopKind::vectorized, to.store(values)}}, {}));
  };
  const auto earlier = [&](std::int64_t by) { return window.at(lane + (lanes - by)); };
  const Cells own = items.at(lane);
  assign(earlier(lanes), combiner.identity);
  assign(earlier(0), own.load());
  for (std::int64_t by = 1; by < lanes; by *= 2) {
    assign(own, combiner(earlier(by).load(), own.load()));
    assign(earlier(0), own.load());
  }
  if (exclusive) assign(own, earlier(1).load());
  return total.store(window.at(2 * lanes - 1).load(), std::move(out));
}

}  // namespace warpfold::scheduling

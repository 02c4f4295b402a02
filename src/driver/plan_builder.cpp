#include "driver/plan_builder.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "driver/cache.h"
#include "driver/jit.h"
#include "driver/planner.h"
#include "scheduling/axes.h"

namespace warpfold::driver {
namespace {

using scheduling::ArgumentLayout;

// Whether every call that `variant` fits is taken by an earlier one.
bool is_shadowed(const Variant& variant, std::span<const Variant> earlier, Layouts layouts) {
  const scheduling::Graph& own = variant.schedule.graph();
  arith::Facts facts;
  for (const Expr& condition : own.assumptions) facts.assume(condition);
  const auto holds = [&](const Expr& condition) { return arith::proves(condition, facts); };
  return std::ranges::any_of(earlier, [&](const Variant& other) {
    const scheduling::Graph& graph = other.schedule.graph();
    const bool takes_layouts =
        layouts == Layouts::of_model
            ? graph.strides.size() == own.strides.size()
            : !graph.assumptions.empty() && graph.unit_strides.empty() && graph.strides.empty();
    return takes_layouts && std::ranges::all_of(graph.assumptions, holds);
  });
}

void check_alike(const runtime::Plan& first, const runtime::Plan& other) {
  const auto alike = [](const runtime::PlanParameter& a, const runtime::PlanParameter& b) {
    return a.role == b.role && a.type == b.type && a.overwritten == b.overwritten &&
           std::ranges::equal(a.shape, b.shape, [](const auto& x, const auto& y) {
             return std::ranges::equal(x.steps, y.steps, [](const auto& s, const auto& t) {
               return s.op == t.op && s.operand == t.operand;
             });
           });
  };
  if (std::ranges::equal(first.parameters, other.parameters, alike)) return;
  throw InputError(fmt::format(
      "the variants of {} differ in their parameters' order, types or shapes", first.name));
}

// Whether its innermost loops write only a few cache lines of a row before they turn to another.
bool writes_in_tiles(const scheduling::Node& node, const Target& target) {
  constexpr int most_lines = 16;
  const tensor::Definition& stage = node.definition;
  if (stage.axes.empty()) return false;
  std::vector<Var> along{stage.axes.back()};
  for (const scheduling::Relation& r : node.relations) {
    if (r.is_split() && ir::is_among(r.whole, along)) along.insert(along.end(), {r.outer, r.inner});
    if (!r.is_split() && ir::is_among(r.inner, along)) along.push_back(r.whole);
  }
  const auto extents = scheduling::extents_of(node, ir::zipped(stage.axes, stage.shape));
  Expr run = 1;
  for (const scheduling::Loop& loop : std::views::reverse(node.loops)) {
    if (!ir::is_among(loop.var, along)) break;
    run = run * extents.at(loop.var);
  }
  return !arith::proves(run >= stage.shape.back(), {}) &&
         arith::proves(run * stage.types[0].bytes() < most_lines * target.info().cache_line_bytes,
                       {});
}

// Streaming stores must soon fill each cache line that they touch. Along a row they do so from any
// start, so they also serve the 16 bytes that malloc and NumPy give, in pieces of that size.
std::vector<ArgumentLayout> layouts_to_stream(const scheduling::Graph& graph,
                                              const Target& target) {
  constexpr int of_malloc = 16;
  const auto streams_tiles = [&](const scheduling::Node& node) {
    return node.streaming && writes_in_tiles(node, target);
  };
  if (std::ranges::none_of(graph.stages, &scheduling::Node::streaming)) return {};
  if (std::ranges::any_of(graph.stages, streams_tiles))
    return {{.alignment = target.info().cache_line_bytes}};
  std::vector<ArgumentLayout> list{{.alignment = target.vector_bytes()}};
  if (target.vector_bytes() > of_malloc) list.push_back({.alignment = of_malloc});
  return list;
}

}  // namespace

int model_alignment(const Target& target) { return target.is_gpu() ? target.vector_bytes() : 1; }

// A CPU gains from knowing the alignment only to stream its stores; a GPU, for every vector.
std::vector<ArgumentLayout> layouts_for(const Variant& variant, const Target& target,
                                        Layouts layouts) {
  if (layouts == Layouts::of_model) return {{.alignment = model_alignment(target)}};
  if (target.is_gpu()) return {{.alignment = target.vector_bytes()}, {.dense = false}};
  std::vector<ArgumentLayout> list = layouts_to_stream(variant.schedule.graph(), target);
  list.insert(list.end(), {{}, {.dense = false}});
  return list;
}

// Nothing vouches for IR text, and on a CPU a stray access would take the process with it.
PlanBuilder::PlanBuilder(const Operator& op, const Target& target, Layouts layouts, bool verify)
    : target_(target), verify_(verify), confined_(op.variants().empty() && !target.is_gpu()) {
  if (op.variants().empty()) {
    ir::Program parsed = lower(op, target);
    add_entry(parsed, [parsed] { return parsed; });
  }
  for (const Variant& variant : op.variants()) {
    if (is_shadowed(variant, {op.variants().data(), &variant}, layouts)) continue;
    add_variant(variant, layouts);
  }
  outline_.target = target.name();
  outline_.device = target.device_kind();
}

// The first layout is lowered now, to find any fault in the schedule. The others cannot add one,
// and wait until they are needed.
void PlanBuilder::add_variant(const Variant& variant, Layouts layouts) {
  const auto lower_for = [schedule = variant.schedule.clone(), parameters = variant.parameters,
                          target = target_](ArgumentLayout layout) {
    return scheduling::lower(schedule.graph(), parameters, &target.info(), layout);
  };
  const std::vector<ArgumentLayout> list = layouts_for(variant, target_, layouts);
  ir::Program first = lower_for(list.front());
  add_entry(first, [first] { return first; });
  for (const ArgumentLayout& layout : list | std::views::drop(1)) {
    ir::Program signature =
        scheduling::lower_parameters(variant.schedule.graph(), variant.parameters, layout);
    signature.assumptions.insert(signature.assumptions.begin(), first.assumptions.begin(),
                                 first.assumptions.end());
    add_entry(signature, [lower_for, layout] { return lower_for(layout); });
  }
}

void PlanBuilder::add_entry(const ir::Program& signature, std::function<ir::Program()> lower) {
  const Planner planner(signature);
  if (lowerings_.empty()) outline_ = planner.signature();
  check_alike(outline_, planner.signature());
  outline_.variants.push_back(planner.variant());
  lowerings_.push_back(std::move(lower));
}

ir::Program PlanBuilder::program(std::size_t entry) const {
  return run_passes(lowerings_.at(entry)(), target_, verify_, confined_);
}

runtime::Plan PlanBuilder::complete() const {
  runtime::Plan plan = outline_;
  for (std::size_t entry = 0; entry < plan.variants.size(); ++entry) {
    const ir::Program built = program(entry);
    runtime::Code& code = plan.variants[entry].code = Planner(built).code();
    code.binary = cached_binary(built, target_.info(), backend_of(target_));
  }
  return plan;
}

}  // namespace warpfold::driver

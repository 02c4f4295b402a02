#include "driver/jit.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "driver/planner.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "passes/confine.h"
#include "passes/pipeline.h"
#include "scheduling/lower/lower.h"

namespace warpfold::driver {
namespace {

using scheduling::ArgumentLayout;

// A CPU gains from knowing the alignment only to stream its stores; a GPU, for every vector.
std::vector<ArgumentLayout> layouts_for(const Variant& variant, const Target& target) {
  std::vector<ArgumentLayout> layouts;
  if (target.is_gpu() ||
      std::ranges::any_of(variant.schedule.graph().stages, &scheduling::Node::streaming)) {
    layouts.push_back({.alignment = target.vector_bytes()});
  }
  if (!target.is_gpu()) layouts.emplace_back();
  layouts.push_back({.dense = false});
  return layouts;
}

ir::Program lower_for(const Variant& variant, const Target& target, ArgumentLayout layout) {
  return scheduling::lower(variant.schedule.graph(), variant.parameters, &target.info(), layout);
}

// One variant for one layout of its arguments.
struct Form {
  ir::Program program;                 // With no kernels yet, if there is a `lower`.
  std::function<ir::Program()> lower;  // Called when the form is first used.
};

// Whether every call that `variant` fits is taken by an earlier one.
bool is_shadowed(const Variant& variant, std::span<const Variant> earlier) {
  arith::Facts facts;
  for (const Expr& condition : variant.schedule.graph().assumptions) facts.assume(condition);
  return std::ranges::any_of(earlier, [&](const Variant& other) {
    const scheduling::Graph& graph = other.schedule.graph();
    return !graph.assumptions.empty() && graph.unit_strides.empty() && graph.strides.empty() &&
           std::ranges::all_of(graph.assumptions, [&](const Expr& condition) {
             return arith::proves(condition, facts);
           });
  });
}

// The first form is lowered now, to find any fault in the schedule. The layout cannot cause one.
void add_forms(const Variant& variant, const Target& target, std::vector<Form>& forms) {
  const std::vector<ArgumentLayout> layouts = layouts_for(variant, target);
  ir::Program first = lower_for(variant, target, layouts.front());
  const ir::Program common{.name = first.name, .assumptions = first.assumptions};
  forms.push_back({std::move(first)});
  // A copy, so that later changes to the schedule do not reach the kernel.
  const auto graph = std::make_shared<const scheduling::Graph>(variant.schedule.graph());
  for (const ArgumentLayout& layout : layouts | std::views::drop(1)) {
    ir::Program outline = scheduling::lower_parameters(*graph, variant.parameters, layout);
    outline.name = common.name;
    outline.assumptions.insert(outline.assumptions.begin(), common.assumptions.begin(),
                               common.assumptions.end());
    forms.push_back({outline, [graph, parameters = variant.parameters, target, layout] {
                       return scheduling::lower(*graph, parameters, &target.info(), layout);
                     }});
  }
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

}  // namespace

ir::Program lower(const Operator& op, const Target& target, int variant) {
  const std::ptrdiff_t count = std::max<std::ptrdiff_t>(std::ssize(op.variants()), 1);
  if (variant < 0 || variant >= count) {
    throw InputError(fmt::format("there is no variant {}; the operator has {}", variant, count));
  }
  if (op.variants().empty()) return ir::parse_program(op.ir_text());
  const Variant& chosen = op.variants()[variant];
  return lower_for(chosen, target, layouts_for(chosen, target).front());
}

ir::Program run_passes(ir::Program program, const Target& target, bool verify, bool confined) {
  if (verify) ir::verify(program);
  const auto observer = [&](const passes::Pass& pass, ir::Program& result) {
    if (confined && pass.name == "vectorize") result = passes::confine_accesses(std::move(result));
    try {
      if (verify) ir::verify(result);
    } catch (const InputError& error) {
      throw Error(fmt::format("the pass {} made invalid IR: {}", pass.name, error.what()));
    }
  };
  return passes::run_pipeline(std::move(program), target.info(),
                              backend_of(target).rules(target.info()), observer);
}

Kernel make_jit_kernel(const Operator& op, const Target& target, Device::Kind device, bool verify,
                       Loader loader) {
  std::vector<Form> forms;
  if (op.variants().empty()) forms.push_back({lower(op, target)});
  for (const Variant& variant : op.variants()) {
    if (!is_shadowed(variant, {op.variants().data(), &variant})) add_forms(variant, target, forms);
  }
  runtime::Plan plan = Planner(forms.front().program).signature();
  plan.target = target.name();
  plan.device = device;
  for (const Form& form : forms) {
    const Planner planner(form.program);
    check_alike(plan, planner.signature());
    plan.variants.push_back(planner.variant());
  }
  // Nothing vouches for IR text, and on a CPU a stray access would take the process with it.
  const bool confined = op.variants().empty() && !target.is_gpu();
  return runtime::make_kernel(std::move(plan), [forms = std::move(forms), target, verify, confined,
                                                loader = std::move(loader)](std::size_t variant) {
    const Form& form = forms.at(variant);
    const ir::Program program =
        run_passes(form.lower ? form.lower() : form.program, target, verify, confined);
    runtime::BuiltVariant built{Planner(program).code()};
    built.module = loader(program, built.code);
    return built;
  });
}

}  // namespace warpfold::driver

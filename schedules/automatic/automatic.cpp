// The automatic schedule: each kernel is a fusion of stages, tiled for the target.
#include "schedules/automatic/automatic.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "arith/simplify.h"
#include "schedules/automatic/epilogues.h"
#include "schedules/automatic/products/products.h"
#include "schedules/automatic/products/quantized.h"
#include "schedules/automatic/products/tropical.h"
#include "schedules/automatic/recurrences/recurrences.h"
#include "schedules/automatic/rows/rows.h"
#include "schedules/automatic/scatters.h"
#include "schedules/automatic/stages.h"
#include "schedules/automatic/sweeps/sweeps.h"
#include "schedules/automatic/updates.h"
#include "schedules/automatic/windows/tiling.h"
#include "scheduling/reads.h"
#include "warpfold/compile.h"

namespace warpfold {
namespace ops {
namespace {

bool imply(const Choices::Conditions& known, const Choices::Conditions& conditions) {
  arith::Facts facts;
  for (const Expr& condition : known) facts.assume(condition);
  return std::ranges::all_of(conditions, [&](const Expr& condition) {
    return std::ranges::any_of(known, [&](const Expr& e) { return ir::equal(e, condition); }) ||
           arith::proves(condition, facts);
  });
}

bool takes_epilogue(const Context& context, const Stages& stages, const scheduling::Node& node) {
  return match_window(node.definition) || needs_product_tiles(context, stages, node);
}

// Epilogues are absorbed first, or the cheap ones would be inlined into the stages that follow. But
// a reduction shows what it is only once its terms are inlined, so that is tried on a copy.
void fuse_epilogues(const Context& context) {
  const auto may_have_epilogue = [](const scheduling::Node& node) {
    return node.definition.reduction && !node.output && !node.host;
  };
  if (context.overwrites() ||
      std::ranges::none_of(context.schedule.graph().stages, may_have_epilogue)) {
    return;
  }
  const Stages trial(context.schedule.clone());
  std::vector<scheduling::Key> reductions;
  for (const scheduling::Node& node : trial.nodes()) {
    if (may_have_epilogue(node) && takes_epilogue(context, trial, node)) {
      reductions.push_back(node.key);
    }
  }
  absorb_epilogues(context.schedule, reductions);
}

void add_kernels(const Context& context) {
  const auto& [schedule, target, choices, parameters, constants, algorithm] = context;
  const Sweeps sweeps(context);
  multiply_codes(context);
  use_plain_comparisons(context);
  const std::set<scheduling::Key> recurrences = tile_recurrences(context);
  absorb_scatters(schedule);
  fuse_epilogues(context);
  Stages stages(schedule);
  constants.keep_if(
      [&](const Tensor& input) { return stages.count_reads(input.definition()) == 1; });
  sweeps.tile(stages);
  // These are placed first, so that no row kernel takes one as a guest.
  for (const scheduling::Node& node : stages.nodes()) {
    if (stages.needs_kernel(node) &&
        (recurrences.contains(node.key) || try_tile_window(context, stages, node) ||
         try_tile_product(context, stages, node))) {
      stages.place(node);
    }
  }
  while (const scheduling::Node* root = stages.next_root()) {
    if (try_spread_updates(context, stages, *root)) continue;
    if (try_scatter(schedule, {root->key, 0}, target)) {
      stages.place(*root);
      continue;
    }
    add_row_kernel(context, stages, *root);
  }
}

}  // namespace

bool Context::overwrites() const {
  return std::ranges::any_of(
      parameters, [](const Parameter& p) { return p.overwritten.definition() != nullptr; });
}

bool Context::is_in_place(const Tensor& output) const {
  return std::ranges::any_of(parameters, [&](const Parameter& p) {
    return p.tensor.definition() == output.definition() && p.overwritten.definition();
  });
}

Choices::Choices(Schedule schedule, std::vector<std::size_t> path, std::size_t most_variants)
    : schedule_(std::move(schedule)), path_(std::move(path)), most_variants_(most_variants) {}

bool Choices::rules_out(const Conditions& conditions) const {
  Conditions known = assumed_;
  known.insert(known.end(), conditions.begin(), conditions.end());
  return std::ranges::any_of(conditions, [&](const Expr& e) { return imply(assumed_, {!e}); }) ||
         std::ranges::any_of(passed_over_, [&](const auto& other) { return imply(known, other); });
}

std::size_t Choices::choose(const std::vector<Conditions>& options) {
  std::vector<std::size_t> open;
  for (std::size_t i = 0; i < options.size(); ++i) {
    const bool certain = imply(assumed_, options[i]);
    if (certain || !rules_out(options[i])) open.push_back(i);
    if (certain) break;
  }
  const std::size_t variants =
      std::accumulate(widths_.begin(), widths_.end(), open.size(), std::multiplies());
  if (open.size() == 1 || variants > most_variants_) return open.back();

  if (path_.size() == widths_.size()) path_.push_back(0);
  const std::size_t taken = path_[widths_.size()];
  widths_.push_back(open.size());
  for (std::size_t i = 0; i < taken; ++i) passed_over_.push_back(options[open[i]]);
  for (const Expr& condition : options[open[taken]]) {
    assumed_.push_back(condition);
    schedule_.assume(condition);
  }
  return open[taken];
}

std::vector<std::size_t> Choices::next_path() const {
  std::vector<std::size_t> next = path_;
  while (!next.empty() && ++next.back() == widths_[next.size() - 1]) next.pop_back();
  return next;
}

}  // namespace ops

ops::PackedOperator ops::auto_schedule_packed(const std::vector<Parameter>& parameters,
                                              const std::vector<Tensor>& constants,
                                              const Target& target,
                                              const ScheduleOptions& options) {
  std::vector<Tensor> outputs;
  for (const Parameter& parameter : parameters) {
    const auto& definition = parameter.tensor.definition();
    if (definition && !definition->is_input()) outputs.push_back(parameter.tensor);
  }
  Constants held(constants, parameters);
  std::vector<Variant> variants;
  std::vector<std::size_t> path;
  do {
    Schedule schedule(outputs);
    Choices choices(schedule, path, options.most_variants);
    add_kernels({schedule, target, choices, parameters, held, options.algorithm});
    variants.push_back({schedule, parameters});
    path = choices.next_path();
  } while (!path.empty());
  for (Variant& variant : variants) {
    for (const Packing& packing : held.packings()) {
      *std::ranges::find(variant.parameters, packing.constant, &Parameter::tensor) = packing.packed;
    }
  }
  return {Operator(std::move(variants)), held.packings()};
}

Operator auto_schedule(const std::vector<Parameter>& parameters, const Target& target) {
  return ops::auto_schedule_packed(parameters, {}, target).run;
}

Kernel compile(const std::vector<Parameter>& parameters, const Target& target,
               const CompileOptions& options) {
  return compile(auto_schedule(parameters, target), target, options);
}

}  // namespace warpfold

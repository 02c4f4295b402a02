// The automatic schedule: each kernel is a fusion of stages, tiled along its rows.
#include <algorithm>
#include <ranges>
#include <set>

#include "schedules/fusion.h"
#include "warpfold/compile.h"

namespace warpfold {
namespace ops {
namespace {

using scheduling::Node;

constexpr int warps_per_plain_block = 4;

Tensor tensor_of(const Node& node) { return {node.key, 0}; }

// Writes one variant. The first kernel whose tile depends on run-time sizes takes the tile at
// `choice`; any other takes the one that serves all sizes.
class Scheduler {
 public:
  Scheduler(const std::vector<Tensor>& outputs, const Target& target, std::size_t choice)
      : schedule_(outputs), target_(target), choice_(choice) {
    const scheduling::AxisClasses classes(schedule_.graph());
    const scheduling::Graph graph = inline_cheap_stages(schedule_);
    for (const Node& node : std::views::reverse(graph.stages)) {
      if (!placed_.contains(&node)) add_kernel(fuse_into(node, graph, classes));
    }
  }

  const Schedule& schedule() const { return schedule_; }
  std::size_t choices() const { return choices_; }

 private:
  template <class Tile>
  Tile choose(const std::vector<Tile>& tiles) {
    if (tiles.size() == 1 || choices_ > 1) return tiles.back();
    choices_ = tiles.size();
    for (const Expr& condition : tiles[choice_].assumptions) schedule_.assume(condition);
    return tiles[choice_];
  }

  void add_kernel(Fusion fusion) {
    Stage root = schedule_[tensor_of(*fusion.root)];
    if (!fusion.rows) return spread_elements(root, fusion.root->definition.axes);
    root.fuse(fusion.along);
    if (target_.is_gpu()) {
      const GpuTile tile = choose(gpu_tiles(*fusion.rows, fusion.type, target_));
      const Var row = tile.apply(root, *fusion.rows, fusion.role);
      if (!tile.holds_row) return;
      add_guests(fusion, root, row);
      // A reversed scan or a lone reduction has no loop at which a thread's elements could wait.
      const bool backwards =
          fusion.role == Along::scans && fusion.root->definition.reduction->scan.reverse;
      if (backwards || (fusion.role != Along::maps && fusion.rows->shape.size() == 1)) return;
      for (const Tensor& input : fusion.streamed) {
        schedule_[schedule_.cache_read(input, local)].compute_at(root, row).tile_like(root);
      }
      return;
    }
    // Along a row, a scan's steps wait for each other.
    if (fusion.role == Along::scans) fusion.rows->in_vectors = false;
    const DType type = fusion.type.bits < f32.bits && fusion.type.is_float() ? f32 : fusion.type;
    const CpuTile tile = choose(cpu_tiles(*fusion.rows, type, target_));
    const Var rows = tile.apply(root, *fusion.rows, fusion.role);
    if (tile.holds_row) add_guests(fusion, root, rows);
  }

  void add_guests(const Fusion& fusion, const Stage& root, const Var& loop) {
    for (const Node* guest : fusion.guests) {
      schedule_[tensor_of(*guest)].compute_at(root, loop).tile_like(root);
      placed_.insert(guest);
    }
  }

  // One thread an element.
  void spread_elements(Stage stage, const std::vector<Var>& axes) const {
    if (axes.empty()) return;
    const Var elements = stage.fuse(axes);
    if (!target_.is_gpu()) {
      stage.parallel(elements);
      return;
    }
    const auto [block, thread] = stage.split(elements, warps_per_plain_block * target_.warp_size());
    stage.bind(block, block_x).bind(thread, thread_x);
  }

  Schedule schedule_;
  const Target& target_;
  std::size_t choice_;
  std::size_t choices_ = 1;
  std::set<const Node*> placed_;
};

}  // namespace
}  // namespace ops

Operator auto_schedule(const std::vector<Parameter>& parameters, const Target& target) {
  std::vector<Tensor> outputs;
  for (const Parameter& parameter : parameters) {
    const auto& definition = parameter.tensor.definition();
    if (definition && !definition->is_input()) outputs.push_back(parameter.tensor);
  }
  std::vector<Variant> variants;
  for (std::size_t choice = 0, choices = 1; choice < choices; ++choice) {
    const ops::Scheduler scheduler(outputs, target, choice);
    choices = scheduler.choices();
    variants.push_back({scheduler.schedule(), parameters});
  }
  return Operator(std::move(variants));
}

Kernel compile(const std::vector<Parameter>& parameters, const Target& target,
               const CompileOptions& options) {
  return compile(auto_schedule(parameters, target), target, options);
}

}  // namespace warpfold

#include "schedules/automatic/recurrences/recurrences.h"

#include <algorithm>

namespace warpfold::ops {

Recurrence::Recurrence(const Schedule& schedule, const scheduling::Key& key)
    : fold(key, 0),
      step(key->reduction->axes.back().var),
      independent(tensor::independent_axes(*key)) {
  for (const scheduling::Node& node : schedule.graph().stages) {
    if (node.host == key) stages.emplace_back(node.key, 0);
  }
}

Var Recurrence::along(const Tensor& stage, int axis) const {
  const tensor::Followers& followers = independent.at(axis);
  const auto found = followers.find(stage.definition().get());
  return found == followers.end() ? Var() : stage.definition()->axes[found->second];
}

int Recurrence::axis_of(const Tensor& stage, const Expr& variable) const {
  for (const auto& [axis, followers] : independent) {
    if (along(stage, axis).node() == variable.node()) return axis;
  }
  return -1;
}

bool Recurrence::is_outside(const Tensor& tensor) const {
  return std::ranges::count(stages, tensor.definition(), &Tensor::definition) == 0;
}

Var Recurrence::spread_tasks(Stage stage, int axis, std::int64_t tile, const Target& target) const {
  std::vector<Var> tasks;
  Var inside;
  for (const auto& [position, followers] : independent) {
    tasks.push_back(stage.axis(position));
    if (position != axis) continue;
    const auto parts = stage.split(tasks.back(), tile);
    tasks.back() = parts[0];
    inside = parts[1];
  }
  if (tasks.empty()) return inside;
  std::vector<Var> order = tasks;
  for (const Var& loop : stage.loops()) {
    if (!ir::is_among(loop, tasks)) order.push_back(loop);
  }
  const Var task = stage.reorder(order).fuse(tasks);
  target.is_gpu() ? stage.bind(task, block_x) : stage.parallel(task);
  return inside;
}

std::set<scheduling::Key> tile_recurrences(const Context& context) {
  std::set<scheduling::Key> placed;
  std::vector<scheduling::Key> folds;
  for (const scheduling::Node& node : context.schedule.graph().stages) {
    if (node.host) continue;
    if (tensor::is_recurrence(*node.key)) folds.push_back(node.key);
    if (tensor::as_history(*node.key)) placed.insert(node.key);
  }
  for (const scheduling::Key& key : folds) {
    const Recurrence recurrence(context.schedule, key);
    const std::vector<StepProduct> products = find_products(recurrence);
    if (!products.empty() || !try_tile_by_lanes(context, recurrence)) {
      tile_by_rows(context, recurrence, products);
    }
    placed.insert(key);
  }
  return placed;
}

}  // namespace warpfold::ops

#include "graph/compile/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <span>

#include "codegen/hash.h"
#include "graph/compile/network_planner.h"
#include "graph/weight_file.h"
#include "runtime/arrays/layout.h"
#include "runtime/driver.h"
#include "runtime/models/network.h"

namespace warpfold::graph {
namespace {

using Home = NetworkPlanner::Home;
using tensor::text_of;

constexpr std::int64_t least_made_apart = 8 << 20;  // Bytes.

std::vector<std::int64_t> constant_shape(const Tensor& value) {
  std::vector<std::int64_t> shape;
  for (const Expr& size : value.shape()) shape.push_back(size.constant().value());
  return shape;
}

std::int64_t bytes_of(const Tensor& value) {
  const auto count = runtime::element_count(constant_shape(value), value.type().bytes());
  const std::int64_t bytes = count.value_or(0) * value.type().bytes();
  if (!count || bytes >> 44 != 0)
    throw InputError("the constant " + value.name() + " is too large");
  return bytes;
}

// Threads that pack side by side would each wait for, and clear, the same new pages.
void map_pages(const Array& array) {
  constexpr std::int64_t page = 1 << 12;
  constexpr std::int64_t share = 1 << 21;
  const std::int64_t size = array.size() * array.type().bytes();
  in_parallel((size + share - 1) / share, [&](std::int64_t i) {
    for (std::int64_t at = i * share; at < std::min((i + 1) * share, size); at += page) {
      array.data<std::byte>()[at] = {};
    }
  });
}

class WeightMaker {
 public:
  WeightMaker(const Graph& graph, const ValueMap<Place>& places, const std::vector<Step>& setup)
      : graph_(graph), places_(places), setup_(setup) {}

  // Text that is the same only for roots with the same bytes: a constant's address on disk or its
  // contents, and the same for all that a computed one is made from.
  ValueMap<std::string> recipes(const std::vector<Tensor>& roots) const {
    ValueMap<std::string> recipes;
    const auto recipe_of = [&](const Tensor& root) -> std::string& {
      const auto [found, is_new] = recipes.try_emplace(root);
      if (is_new) found->second = describe(root);
      return found->second;
    };
    for (const Step& step : setup_) {
      std::string text = step.call.key;
      for (const Tensor& value : step.call.tensors) {
        text += " " + recipe_of(root(value)) + text_of(value.shape());
        const auto place = places_.find(value);
        if (place == places_.end()) continue;
        text += text_of({place->second.offset}) + text_of(place->second.strides);
      }
      for (int i = 0; const Tensor& result : results_of(step)) {
        recipe_of(root(result)) = codegen::strong_hash({text, std::to_string(i++)});
      }
    }
    for (const Tensor& each : roots) recipe_of(each);
    return recipes;
  }

  // A constant's pages are given up as soon as it is packed or copied, so that the weights are
  // never in memory twice.
  void fill(const ValueMap<Array>& parts, const CompileOptions& options) const {
    const std::vector<const Step*> steps = steps_for(parts);
    const Target host("cpu");
    NetworkPlanner planner(graph_, places_, host);
    std::vector<Array> inputs;
    std::vector<Array> outputs;
    std::vector<Tensor> made;
    ValueSet seen;
    for (const Step* step : steps) {
      for (const Tensor& value : step->call.tensors) {
        if (!seen.insert(root(value)).second) continue;
        if (!graph_.constants.contains(root(value))) {
          if (parts.contains(root(value))) made.push_back(root(value));
          continue;
        }
        planner.add_buffer(root(value), Home::input);
        inputs.push_back(graph_.constants.at(root(value)));
      }
    }
    for (const Tensor& each : made) {
      planner.add_buffer(each, Home::output);
      outputs.push_back(parts.at(each));
    }
    for (const Step* step : steps) planner.add_step(step->node->name, step->call, *step->op);

    ValueSet unmapped(made.begin(), made.end());
    auto next = steps.begin();
    const auto take_step = [&](const runtime::StepCall&, const auto& queue) {
      const std::vector<Tensor>& tensors = (*next++)->call.tensors;
      for (const Tensor& value : tensors) {
        if (unmapped.erase(root(value)) != 0) map_pages(parts.at(root(value)));
      }
      queue();
      for (const Tensor& value : tensors) {
        const auto constant = graph_.constants.find(root(value));
        if (constant != graph_.constants.end()) release_pages(constant->second);
      }
    };
    instantiate(std::move(planner).finish(), host, options)
        .network()
        .run(inputs, outputs, {}, {.observer = take_step});

    for (const auto& [each, part] : parts) {
      const auto constant = graph_.constants.find(each);
      if (constant != graph_.constants.end()) copy(constant->second, part);
    }
  }

 private:
  Tensor root(const Tensor& value) const { return root_of(value, places_); }

  static std::span<const Tensor> results_of(const Step& step) {
    return std::span(step.call.tensors).last(step.node->constant ? step.node->results.size() : 1);
  }

  std::string describe(const Tensor& each) const {
    std::string form = each.type().name() + text_of(each.shape());
    const auto found = graph_.constants.find(each);
    if (found == graph_.constants.end() || found->second.size() == 0) return form;
    const Array& given = found->second;
    if (is_on_disk(given)) return fmt::format("{} at {}", form, given.data());
    const bool is_plain = runtime::layout_of(given).row_major() && !given.is_conjugated();
    const Array values = is_plain ? given : given.to({});
    const std::string_view bytes(values.data<char>(), bytes_of(each));
    return codegen::strong_hash({form, bytes});
  }

  // The steps that the parts need. Those that read nothing but constants go first, and the largest
  // of them first of all, while the block is still empty enough to leave room for its source.
  std::vector<const Step*> steps_for(const ValueMap<Array>& parts) const {
    ValueSet needed;
    for (const auto& [each, part] : parts) needed.insert(each);
    std::vector<std::pair<std::int64_t, const Step*>> ranked;
    for (const Step& step : std::views::reverse(setup_)) {
      const auto is_needed = [&](const Tensor& value) { return needed.contains(root(value)); };
      const std::span<const Tensor> results = results_of(step);
      if (std::ranges::none_of(results, is_needed)) continue;
      const auto sources =
          std::span(step.call.tensors).first(step.call.tensors.size() - results.size());
      for (const Tensor& value : sources) needed.insert(root(value));
      const auto is_given = [&](const Tensor& v) { return graph_.constants.contains(root(v)); };
      const bool is_free = parts.contains(results[0]) && std::ranges::all_of(sources, is_given);
      ranked.emplace_back(is_free ? -bytes_of(results[0]) : 0, &step);
    }
    std::ranges::sort(ranked);
    std::vector<const Step*> steps;
    for (const auto& [rank, step] : ranked) steps.push_back(step);
    return steps;
  }

  static void copy(const Array& from, const Array& to) {
    if (!is_on_disk(from)) return to.copy_from(from);
    constexpr std::int64_t share = 1 << 22;
    const std::int64_t size = from.size() * from.type().bytes();
    for (std::int64_t at = 0; at < size; at += share) {
      const std::int64_t count = std::min(share, size - at);
      const Array piece = Array::view(from.data<char>() + at, {count}, u8);
      std::copy_n(piece.data<char>(), count, to.data<char>() + at);
      release_pages(piece);
    }
  }

  const Graph& graph_;
  const ValueMap<Place>& places_;
  const std::vector<Step>& setup_;
};

}  // namespace

std::vector<WeightPlace> make_weights(const Graph& graph, const ValueMap<Place>& places,
                                      const std::vector<Step>& setup,
                                      const std::vector<Tensor>& roots, const ValueSet& tables,
                                      const CompileOptions& options, SharedWeights* shared) {
  const WeightMaker maker(graph, places, setup);
  std::vector<WeightPlace> made(roots.size());
  ValueMap<std::string> recipes;
  if (shared != nullptr) {
    std::erase_if(shared->places, [](const auto& it) { return it.second.block.expired(); });
    recipes = maker.recipes(roots);
  }
  for (std::size_t i = 0; i < roots.size() && shared != nullptr; ++i) {
    const auto known = shared->places.find(recipes.at(roots[i]));
    const auto constant = graph.constants.find(roots[i]);
    if (known != shared->places.end()) {
      made[i] = {known->second.block.lock(), known->second.offset};
    } else if (tables.contains(roots[i]) && constant != graph.constants.end() &&
               is_on_disk(constant->second)) {
      const std::shared_ptr<void> data(std::make_shared<Array>(constant->second),
                                       constant->second.data());
      made[i].block =
          std::make_shared<runtime::WeightBlock>(Array::view(data, {bytes_of(roots[i])}, u8));
    }
  }

  // The roots that have no block yet go in a new one.
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < roots.size(); ++i) {
    if (made[i].block) continue;
    made[i].offset = bytes;
    bytes += (bytes_of(roots[i]) + runtime::max_alignment - 1) & -runtime::max_alignment;
  }
  const Array memory({bytes}, u8);
  const auto block = std::make_shared<runtime::WeightBlock>(memory);
  ValueMap<Array> parts;
  for (std::size_t i = 0; i < roots.size(); ++i) {
    if (made[i].block) continue;
    made[i].block = block;
    parts[roots[i]] = Array::view(memory.data<std::byte>() + made[i].offset,
                                  constant_shape(roots[i]), roots[i].type());
  }
  // What the largest part is made through is freed before the others take their memory.
  const auto largest =
      std::ranges::max_element(parts, {}, [](const auto& it) { return bytes_of(it.first); });
  if (parts.size() > 1 && bytes_of(largest->first) >= least_made_apart) {
    maker.fill({*largest}, options);
    parts.erase(largest);
  }
  maker.fill(parts, options);

  for (std::size_t i = 0; i < roots.size() && shared != nullptr; ++i) {
    shared->places[recipes.at(roots[i])] = {made[i].block, made[i].offset};
  }
  return made;
}

}  // namespace warpfold::graph

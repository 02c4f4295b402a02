// Puts values inside each other, so that views and concatenations copy nothing.
#include <algorithm>
#include <ranges>

#include "arith/simplify.h"
#include "driver/plan_builder.h"
#include "graph/passes/passes.h"

namespace warpfold::graph {
namespace {

class Placer {
 public:
  Placer(Graph& graph, const Target& target)
      : graph_(graph), alignment_(driver::model_alignment(target)) {}

  ValueMap<Place> run() && {
    for (const Node& node : graph_.nodes) {
      // The runtime gives the results of a loop or a branch their memory.
      for (const Tensor& result : node.results) {
        if (!node.control) is_constant_[result] = node.constant;
      }
      if (node.kind != Kind::call && !node.control && !node.definition.is_scatter()) continue;
      for (const Tensor& input : inputs_of(node)) dense_only_.insert(input);
      dense_only_.insert(node.results.begin(), node.results.end());
    }
    for (Graph::Port& output : graph_.outputs) {
      if (!can_move(output.value, false)) {
        const Tensor copy = twin_of(output.value);
        graph_.nodes.push_back(copy_node(output.value, copy, false));
        output.value = copy;
      }
      outputs_.insert(output.value);
    }
    // What a node reads goes inside its result, so a result must find its place first.
    std::vector<Node> nodes;
    for (Node& node : std::views::reverse(graph_.nodes)) {
      if (!join_parts(node, nodes) && !hold_source(node)) nodes.push_back(std::move(node));
    }
    graph_.nodes.clear();
    for (Node& node : std::views::reverse(nodes)) {
      if (!view_source(node)) graph_.nodes.push_back(std::move(node));
    }
    return std::move(places_);
  }

 private:
  Place place_of(const Tensor& value) const {
    const auto found = places_.find(value);
    return found != places_.end() ? found->second : Place{{0, row_major(value.shape())}, value};
  }

  bool is_fixed(const Tensor& value) const {
    return places_.contains(value) || outputs_.contains(value) || roots_.contains(value);
  }

  // Whether a node gives the value, in the same run, and could write it anywhere.
  bool can_move(const Tensor& value, bool constant) const {
    const auto found = is_constant_.find(value);
    return found != is_constant_.end() && found->second == constant && !is_fixed(value);
  }

  // Puts the value there, if kernels would be as fast on it as on a dense one.
  bool put(const Tensor& value, Place place) {
    place.offset = arith::simplify(place.offset);
    if (!is_dense(value.shape(), place.strides)) {
      const arith::Facts facts = facts_of(value.shape(), {});
      const auto advances = [&](const Expr& stride) { return arith::proves(stride > 0, facts); };
      if (dense_only_.contains(value) || !same_size(place.strides.back(), 1) ||
          !std::ranges::all_of(place.strides, advances)) {
        return false;
      }
    }
    if (!same_size(place.offset * value.type().bytes() % alignment_, 0)) return false;
    roots_.insert(place.root);
    places_[value] = std::move(place);
    return true;
  }

  static Place shifted(Place place, std::size_t axis, std::int64_t by) {
    place.offset = place.offset + place.strides[axis] * by;
    return place;
  }

  // Whether a longer concatenation has already laid these parts side by side.
  bool are_joined(const Concat& concat) const {
    const Place first = place_of(concat.parts[0].value);
    return std::ranges::all_of(concat.parts, [&](const Concat::Part& part) {
      const Place place = place_of(part.value);
      return places_.contains(part.value) && place.root == first.root &&
             std::ranges::equal(place.strides, first.strides, same_size) &&
             same_size(place.offset, shifted(first, concat.axis, part.begin).offset);
    });
  }

  // Has the parts of a concatenation written straight into it, and copies those that cannot be.
  bool join_parts(const Node& node, std::vector<Node>& nodes) {
    const std::optional<Concat> concat = as_concat(node);
    if (!concat) return false;
    const Tensor& whole = node.results[0];
    if (!is_fixed(whole) && are_joined(*concat) && put(whole, place_of(concat->parts[0].value))) {
      return true;
    }
    const auto part_place = [&](const Concat::Part& part) {
      return shifted(place_of(whole), concat->axis, part.begin);
    };
    const auto can_be_part = [&](const Concat::Part& part) {
      return same_size(part_place(part).offset * whole.type().bytes() % alignment_, 0);
    };
    const auto moves = [&](const Concat::Part& part) {
      return can_move(part.value, node.constant);
    };
    const bool empty = same_size(element_count(whole.shape()), 0);
    if (empty || !std::ranges::all_of(concat->parts, can_be_part) ||
        std::ranges::none_of(concat->parts, moves)) {
      return false;
    }
    for (const Concat::Part& part : concat->parts) {
      if (moves(part) && put(part.value, part_place(part))) continue;
      const Tensor copy = twin_of(part.value);
      Place place = part_place(part);
      place.offset = arith::simplify(place.offset);
      roots_.insert(place.root);
      places_[copy] = std::move(place);
      nodes.push_back(copy_node(part.value, copy, node.constant));
    }
    return true;
  }

  // A reshape whose result already has its place has its source written there.
  bool hold_source(const Node& node) {
    const Expr read = lone_read(node);
    if (!read.defined() || !is_fixed(node.results[0])) return false;
    const Tensor source = tensor::tensor_of(read);
    const Shape& shape = node.definition.shape;
    Place place = place_of(node.results[0]);
    if (!can_move(source, node.constant) || !is_dense(shape, place.strides) ||
        !same_size(element_count(shape), element_count(source.shape()))) {
      return false;
    }
    const auto found = trace_read(node.definition, read);
    place.strides = row_major(source.shape());
    return found && same_size(found->offset, 0) && is_dense(shape, found->strides) &&
           put(source, place);
  }

  bool view_source(const Node& node) {
    const Expr read = lone_read(node);
    if (!read.defined() || is_fixed(node.results[0])) return false;
    const Tensor source = tensor::tensor_of(read);
    const Shape& shape = node.definition.shape;
    const Place place = place_of(source);
    const auto found = trace_read(node.definition, read, place);
    if (!found) return false;
    // An index that may be out of range is still inside the source, if it only reshapes that.
    const bool reshapes = same_size(found->offset, place.offset) &&
                          is_dense(shape, found->strides) &&
                          is_dense(source.shape(), place.strides) &&
                          same_size(element_count(shape), element_count(source.shape()));
    return (reshapes || !graph_.gathered.contains(source)) &&
           put(node.results[0], {*found, place.root});
  }

  Graph& graph_;
  int alignment_;
  ValueMap<bool> is_constant_;  // For each value that a node gives.
  ValueSet dense_only_;
  ValueSet outputs_;
  ValueSet roots_;
  ValueMap<Place> places_;
};

}  // namespace

Tensor root_of(const Tensor& value, const ValueMap<Place>& places) {
  const auto found = places.find(value);
  return found != places.end() ? found->second.root : value;
}

void store_over(const Tensor& root, const Tensor& other, ValueMap<Place>& places) {
  places[root] = {{0, row_major(root.shape())}, root};
  for (auto& [value, place] : places) {
    if (place.root == root) place.root = other;
  }
}

ValueMap<Place> place_values(Graph& graph, const Target& target) {
  return Placer(graph, target).run();
}

}  // namespace warpfold::graph

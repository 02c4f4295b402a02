// Computes large images a band of rows at a time, so that they are never whole in memory.
#include <algorithm>

#include "graph/passes/passes.h"
#include "tensor/index.h"

namespace warpfold::graph {
namespace {

constexpr std::int64_t least_caches = 4;  // In an image that is worth cutting.
// Neighbouring bands both compute the rows between them, and round their own up to whole tiles.
constexpr std::int64_t least_band_rows = 55;
constexpr std::int64_t most_shared_rows = 6;
constexpr std::int64_t most_bands = 8;
// Each band fetches the weights again, and may pack them in a way of its own.
constexpr std::int64_t least_image_per_weight = 16;

struct Rows {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

std::size_t row_axis(ops::Layout layout) { return layout == ops::Layout::channels_last ? 1 : 2; }

// Of the axes from `first` on; 0 if their sizes are not constant.
double bytes_of(const Tensor& value, int first) {
  double bytes = value.type().bytes();
  for (int d = first; d < value.rank(); ++d) {
    bytes *= static_cast<double>(value.shape()[d].constant().value_or(0));
  }
  return bytes;
}

// How a convolution's or a pool's window moves down its image.
struct Descent {
  explicit Descent(const Node& node)
      : stride(first_or(node.window.strides, 1)),
        before(first_or(node.window.pads_before, 0)),
        after(first_or(node.window.pads_after, 0)),
        span(((node.is_pool() ? node.pool_size[0] : *node.operands[1].shape()[2].constant()) - 1) *
                 first_or(node.window.dilations, 1) +
             1),
        inputs(*node.operands[0].shape()[row_axis(node.layout)].constant()),
        outputs(*node.results[0].shape()[row_axis(node.result_layout)].constant()) {}

  static std::int64_t first_or(const std::vector<std::int64_t>& list, std::int64_t otherwise) {
    return list.empty() ? otherwise : list[0];
  }

  // With the padding. The last band takes all that is left, and so ends as the whole would.
  Rows under(const Rows& rows) const {
    return {rows.begin * stride - before,
            rows.end == outputs ? inputs + after : (rows.end - 1) * stride - before + span};
  }
  Rows inside(const Rows& rows) const {
    return {std::max<std::int64_t>(rows.begin, 0), std::min(rows.end, inputs)};
  }

  std::int64_t stride;
  std::int64_t before;
  std::int64_t after;
  std::int64_t span;
  std::int64_t inputs;
  std::int64_t outputs;
};

bool can_cut(const Node& node) {
  if (node.constant || (node.kind != Kind::conv && node.pool_size.empty())) return false;
  const double input = bytes_of(node.operands[0], 1);
  const double output = bytes_of(node.results[0], 1);
  const double weights = node.is_pool() ? 1 : bytes_of(node.operands[1], 0);
  if (node.operands[0].rank() != 4 || input * output * weights == 0) return false;
  const Descent descent(node);
  return weights * least_image_per_weight <= std::max(input, output) &&
         std::max(descent.before, descent.after) < descent.span;
}

Tensor band_of(const Tensor& image, ops::Layout layout, const Rows& rows) {
  Shape shape = image.shape();
  shape[row_axis(layout)] = rows.end - rows.begin;
  return placeholder(image.name(), shape, image.type());
}

void shift_rows(Fringe& fringe, std::int64_t by) {
  if (!fringe.body.defined()) return;
  fringe.body = ir::substitute(fringe.body, {{fringe.axes[2], fringe.axes[2] + by}});
}

// Adds the nodes that give some rows of the last result of a chain, and returns those.
Tensor add_band(std::span<const Node> chain, const Rows& rows, std::vector<Node>& nodes) {
  Node node = chain.back();
  const Descent descent(node);
  const Rows padded = descent.under(rows);
  const Rows read = descent.inside(padded);
  Tensor& x = node.operands[0];
  if (chain.size() > 1) {
    x = add_band(chain.first(chain.size() - 1), read, nodes);
  } else {
    const auto element = [&](Index i) {
      i[row_axis(node.layout)] = i[row_axis(node.layout)] + read.begin;
      return x(i);
    };
    nodes.push_back(map_node(x.name(), band_of(x, node.layout, read), element, false));
    x = nodes.back().results[0];
  }
  node.window.pads_before.resize(2);
  node.window.pads_after.resize(2);
  node.window.pads_before[0] = read.begin - padded.begin;
  node.window.pads_after[0] = padded.end - read.end;
  shift_rows(node.prologue, read.begin);
  shift_rows(node.epilogue, rows.begin);
  node.results = {band_of(node.results[0], node.result_layout, rows)};
  return nodes.emplace_back(std::move(node)).results[0];
}

void add_bands(const std::vector<Node>& chain, std::vector<Node>& nodes) {
  const Node& last = chain.back();
  const Descent descent(last);
  const std::int64_t count =
      std::min({descent.inputs / least_band_rows, descent.outputs, most_bands});
  const auto start = [&](std::int64_t band) { return descent.outputs * band / count; };
  std::vector<Tensor> bands;
  for (std::int64_t b = 0; b < count; ++b) {
    bands.push_back(add_band(chain, {start(b), start(b + 1)}, nodes));
  }
  const auto element = [&](Index i) {
    const Expr row = i[row_axis(last.result_layout)];
    Expr value;
    for (std::int64_t b = count; b-- > 0;) {
      i[row_axis(last.result_layout)] = row - start(b);
      value = value.defined() ? select(row < start(b + 1), bands[b](i), value) : bands[b](i);
    }
    return value;
  };
  nodes.push_back(map_node(last.name, last.results[0], element, false));
}

}  // namespace

void cut_into_bands(Graph& graph, const Target& target) {
  if (target.is_gpu()) return;
  ValueMap<int> uses = count_uses(graph);
  ValueMap<std::size_t> producers;
  std::vector<Node> nodes;
  // The node that gives the reader's image, if the two could take that in bands.
  const auto source_of = [&](const Node& reader) -> const Node* {
    const Tensor& x = reader.operands[0];
    const bool large = bytes_of(x, 1) >= static_cast<double>(least_caches * target.cache_bytes()) &&
                       Descent(reader).inputs >= 2 * least_band_rows;
    const bool only_as_image = uses[x] == 1 && std::ranges::count(reader.operands, x) == 1 &&
                               std::ranges::count(reads_of(reader), x, tensor::tensor_of) == 0;
    return large && only_as_image && producers.contains(x) && can_cut(nodes[producers[x]])
               ? &nodes[producers[x]]
               : nullptr;
  };
  for (const Node& node : graph.nodes) {
    std::vector<Node> chain{node};
    if (can_cut(node) && Descent(node).stride > 1 && Descent(node).outputs > 1) {
      std::int64_t shared = 1 - Descent(node).stride;
      while (const Node* source = source_of(chain.front())) {
        shared += Descent(chain.front()).span - 1;
        if (shared > most_shared_rows) break;
        chain.insert(chain.begin(), *source);
        if (Descent(*source).stride > 1) break;
      }
    }
    if (chain.size() > 1) {
      add_bands(chain, nodes);
      continue;
    }
    for (const Tensor& result : node.results) producers[result] = nodes.size();
    nodes.push_back(node);
  }
  graph.nodes = std::move(nodes);
  remove_dead_nodes(graph);
}

}  // namespace warpfold::graph

// Computes large images a band of rows at a time, so that they are never whole in memory.
#include <algorithm>
#include <span>
#include <utility>

#include "arith/simplify.h"
#include "graph/passes/passes.h"
#include "schedules/automatic/windows/window.h"
#include "tensor/index.h"

namespace warpfold::graph {
namespace {

// An image is worth cutting if it is this many times a core's cache, and a band is smaller.
constexpr std::int64_t caches_per_band = 4;
constexpr std::int64_t most_bands = 8;
// Neighbouring bands both compute the rows between them, which must be few.
constexpr std::int64_t most_shared_rows = 6;
constexpr std::int64_t least_rows_per_shared_row = 8;
// Each band fetches the weights again, and may pack them in a way of its own.
constexpr std::int64_t least_image_per_weight = 16;

struct Rows {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

// Of the axes from `first` on; 0 if their sizes are not constant.
double bytes_of(const Tensor& value, int first) {
  double bytes = value.type().bytes();
  for (int d = first; d < value.rank(); ++d) {
    bytes *= static_cast<double>(value.shape()[d].constant().value_or(0));
  }
  return bytes;
}

// A convolution or a pool, and how its window moves down its image.
struct Layer {
  std::int64_t span() const { return (*slide.taps.constant() - 1) * slide.dilation + 1; }
  std::int64_t inputs() const { return *slide.size.constant(); }
  std::int64_t outputs() const { return *slide.outputs.constant(); }
  // The rows of the image that these rows of the result read.
  Rows under(const Rows& rows) const {
    return {std::max<std::int64_t>(rows.begin * slide.stride - slide.before, 0),
            std::min((rows.end - 1) * slide.stride - slide.before + span(), inputs())};
  }

  Node node;
  Tensor image;
  ops::Slide slide;
  std::size_t row_axis;  // Of the result.
};

std::optional<Layer> as_layer(const Node& node) {
  if (node.constant || !node.is_tiled || node.results.size() != 1) return std::nullopt;
  const auto window = ops::match_window(node.definition);
  if (!window || window->slides.size() != 2) return std::nullopt;
  const ops::Slide& slide = window->slides[0];
  const std::vector<Var>& axes = node.definition.axes;
  const auto row =
      std::ranges::find_if(axes, [&](const Var& v) { return ir::equal(v, slide.axis); });
  Layer layer{node, tensor::tensor_of(window->read), slide,
              static_cast<std::size_t>(row - axes.begin())};
  const double input = bytes_of(layer.image, 1);
  const double output = bytes_of(node.results[0], 1);
  double weights = 1;
  for (const Tensor& operand : operands_of(node)) {
    if (operand != layer.image) weights = std::max(weights, bytes_of(operand, 0));
  }
  if (input * output == 0 || slide.dimension < 1 || layer.row_axis < 1 || !slide.taps.constant() ||
      weights * least_image_per_weight > std::max(input, output) ||
      std::max(slide.before, slide.after) >= layer.span() ||
      tensor::reads_of(node.definition, layer.image.definition()).size() != 1) {
    return std::nullopt;
  }
  return layer;
}

Tensor band_of(const Tensor& image, std::size_t row_axis, const Rows& rows) {
  Shape shape = image.shape();
  shape[row_axis] = rows.end - rows.begin;
  return placeholder(image.name(), shape, image.type());
}

// Adds the nodes that give some rows of the last result of a chain, and returns those.
Tensor add_band(std::span<const Layer> chain, const Rows& rows, std::vector<Node>& nodes) {
  const Layer& layer = chain.back();
  const Rows read = layer.under(rows);
  const auto shifted = [&](Index i, std::int64_t by) {
    i[layer.slide.dimension] = i[layer.slide.dimension] + by;
    return i;
  };
  Tensor input = band_of(layer.image, layer.slide.dimension, read);
  if (chain.size() > 1) {
    input = add_band(chain.first(chain.size() - 1), read, nodes);
  } else {
    const auto element = [&](const Index& i) { return layer.image(shifted(i, read.begin)); };
    nodes.push_back(map_node(input.name(), input, element, false));
  }
  Node node = layer.node;
  node.results = {band_of(node.results[0], layer.row_axis, rows)};
  Definition& formula = node.definition;
  formula.shape = node.results[0].shape();
  replace_reads(formula, layer.image.definition(),
                [&](const Expr& e) { return input(shifted(e->args, -read.begin)); });
  // Simplifying drops the padding that a band never meets, so inner bands share a kernel.
  const Var& row = layer.slide.axis;
  update_exprs(formula, [&, facts = facts_of(formula)](const Expr& e) {
    return arith::simplify(ir::substitute(e, {{row, row + rows.begin}}), facts);
  });
  return nodes.emplace_back(std::move(node)).results[0];
}

void add_bands(const std::vector<Layer>& chain, std::int64_t count, std::vector<Node>& nodes) {
  const Layer& last = chain.back();
  const auto start = [&](std::int64_t band) { return last.outputs() * band / count; };
  std::vector<Tensor> bands;
  for (std::int64_t b = 0; b < count; ++b) {
    bands.push_back(add_band(chain, {start(b), start(b + 1)}, nodes));
  }
  const auto element = [&](const Index& i) { return concat_element(bands, last.row_axis, i); };
  nodes.push_back(map_node(last.node.name, last.node.results[0], element, false));
}

}  // namespace

void cut_into_bands(Graph& graph, const Target& target) {
  if (target.is_gpu()) return;
  const auto band_bytes = static_cast<double>(caches_per_band * target.cache_bytes());
  ValueMap<int> uses = count_uses(graph);
  ValueMap<Layer> producers;
  std::vector<Node> nodes;
  // Adds a layer in bands, together with the layers that give it large images, if that pays.
  const auto cut = [&](const Layer& last) {
    std::vector<Layer> chain{last};
    std::int64_t shared = 1 - last.slide.stride;
    double largest = 0;
    while (chain.size() == 1 || chain.front().slide.stride == 1) {
      const Layer& reader = chain.front();
      const auto source = producers.find(reader.image);
      if (source == producers.end() || uses[reader.image] != 1 ||
          bytes_of(reader.image, 1) < band_bytes || shared + reader.span() - 1 > most_shared_rows ||
          std::cmp_not_equal(source->second.row_axis, reader.slide.dimension)) {
        break;
      }
      shared += reader.span() - 1;
      largest = std::max(largest, bytes_of(reader.image, 1));
      chain.insert(chain.begin(), source->second);
    }
    const std::int64_t count =
        std::min({static_cast<std::int64_t>(std::min<double>(largest / band_bytes + 1, most_bands)),
                  last.inputs() / (least_rows_per_shared_row * std::max<std::int64_t>(shared, 1)),
                  last.outputs()});
    if (count > 1) add_bands(chain, count, nodes);
    return count > 1;
  };
  for (const Node& node : graph.nodes) {
    const std::optional<Layer> layer = as_layer(node);
    if (layer && layer->slide.stride > 1 && cut(*layer)) continue;
    if (layer) producers.emplace(node.results[0], *layer);
    nodes.push_back(node);
  }
  graph.nodes = std::move(nodes);
  remove_dead_nodes(graph);
}

}  // namespace warpfold::graph

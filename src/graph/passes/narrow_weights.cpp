// Keeps in two bytes each the f32 weights that were trained in bf16.
#include <algorithm>
#include <cstdint>
#include <span>

#include "graph/passes/passes.h"
#include "graph/weight_file.h"
#include "runtime/arrays/layout.h"
#include "schedules/automatic/products/layout.h"

namespace warpfold::graph {
namespace {

// With more rows, a product waits for its arithmetic and not for its weights.
constexpr std::int64_t most_rows = 16;

bool fits_bf16(const Array& weights) {
  if (weights.type() != f32 || !runtime::layout_of(weights).row_major()) return false;
  constexpr std::int64_t share = 1 << 16;
  std::uint32_t bits = 0;
  for (std::int64_t at = 0; at < weights.size() && (bits & 0xffff) == 0; at += share) {
    const std::span words(weights.data<std::uint32_t>() + at, std::min(share, weights.size() - at));
    for (const std::uint32_t word : words) bits |= word;
  }
  release_pages(weights);
  return (bits & 0xffff) == 0;
}

// The constant that a product may multiply by just a few rows.
std::optional<Tensor> streamed_weights(const Node& node, const Graph& graph) {
  const auto product =
      node.is_tiled && !node.constant ? ops::match_product(node.definition) : std::nullopt;
  if (!product || !ops::is_sum_of_products(*product) || product->left.slides ||
      product->right.value->op != ir::Op::read || !ops::can_pack(product->right, product->depth) ||
      ops::size_of(product->left.axes).constant().value_or(1) > most_rows) {
    return std::nullopt;
  }
  const Tensor weights = tensor::tensor_of(product->right.read);
  return graph.constants.contains(weights) ? std::optional(weights) : std::nullopt;
}

}  // namespace

void narrow_weights(Graph& graph, const Target& target) {
  if (target.is_gpu() || target.math() == Math::bf16) return;
  ValueMap<Tensor> narrowed;
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    if (const std::optional<Tensor> weights = streamed_weights(node, graph)) {
      const Array& values = graph.constants.at(*weights);
      const auto [found, is_new] = narrowed.try_emplace(*weights);
      Tensor& narrow = found->second;
      if (is_new && values.size() * f32.bytes() >= target.cache_bytes() / 2 && fits_bf16(values)) {
        narrow = placeholder(weights->name(), weights->shape(), bf16);
        const auto upper_half = [&](const std::vector<Expr>& i) {
          return bitcast(bf16, cast(u16, bitcast(u32, (*weights)(i)) >> 16));
        };
        nodes.push_back(map_node(node.name, narrow, upper_half, true));
      }
      replace_reads(node.definition, nullptr, [&](const Expr& read) {
        const bool is_it = narrow.definition() && tensor::tensor_of(read) == *weights;
        return is_it ? cast(f32, narrow(read->args)) : read;
      });
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
}

}  // namespace warpfold::graph

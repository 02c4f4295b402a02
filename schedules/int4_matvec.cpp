// A matrix of 4-bit weights, with a scale for each group of them, times a vector.
#include <algorithm>

#include "warpfold/ops/inference.h"

namespace warpfold::ops {
namespace {

constexpr int per_word = 8;
constexpr int per_half = per_word / 2;
constexpr int bits = 4;
constexpr int zero_point = 8;
// The f32 whose low bits count in ones.
constexpr int ones_exponent = 0x4b000000;
constexpr double ones_value = 0x1p23;

// Rows that share one rearranged copy of x.
constexpr int rows_per_task = 128;
constexpr int rows_per_block = 8;
constexpr int cpu_vectors = 2;
constexpr int most_warps = 4;

// Weight `j` of a word, less the zero point, times 16 to the power `j % 4`. It is masked where it
// lies, into the low bits of a float: that takes no shift and no conversion.
Expr weight(const Expr& word, int j) {
  const Expr half = (j < per_half ? word : word >> (bits * per_half)) | ones_exponent;
  const int unit = 1 << (bits * (j % per_half));
  return bitcast(f32, half & (ones_exponent | (15 * unit))) - (ones_value + zero_point * unit);
}

struct Product {
  Product(const Expr& rows, std::int64_t columns, std::int64_t group, DType type)
      : words(columns / per_word),
        x(placeholder("x", {columns}, type)),
        weights(placeholder("weights", {rows, words}, i32)),
        scales(placeholder("scales", {rows, columns / group}, type)) {
    // Value j is what weight j of each word multiplies, so words side by side read side by side.
    planes = compute("planes", {words}, [&](const Var& w) {
      Tuple values;
      for (int j = 0; j < per_word; ++j) {
        values.push_back(cast(f32, x(w * per_word + j)) * (1.0 / (1 << (bits * (j % per_half)))));
      }
      return values;
    });
    y = compute("int4_matvec", {rows}, [&](const Var& i) {
      Expr dot = weight(weights(i, k), 0) * planes[0](k);
      for (int j = 1; j < per_word; ++j) dot = fma(weight(weights(i, k), j), planes[j](k), dot);
      return cast(type, reduce_sum(dot * cast(f32, scales(i, k / (group / per_word))), k));
    });
  }

  std::int64_t words;
  Var k = reduce_axis("k", words);
  Tensor x, weights, scales, y;
  std::vector<Tensor> planes;
};

// A task rearranges x once, and then streams its rows past it.
void on_cpu(Schedule& s, const Product& p, const Target& target) {
  const int lanes = target.vector_bytes() / f32.bytes();
  Stage y = s[p.y];
  const auto [task, row] = y.split(y.axis(0), rows_per_task);
  y.parallel(task).vectorize(y.split(p.k, cpu_vectors * lanes)[1]);
  Stage planes = s[p.planes[0]].compute_at(y, task);
  planes.vectorize(planes.split(planes.axis(0), lanes)[1]);
}

// A block's threads lie along the rows. Each keeps its part of x in registers, for all the rows.
void on_gpu(Schedule& s, const Product& p, const Target& target) {
  int vector = target.vector_bytes() / i32.bytes();
  while (p.words % vector != 0) vector /= 2;
  const std::int64_t per_warp = std::int64_t{target.warp_size()} * vector;
  const auto warps = std::clamp<std::int64_t>((p.words + per_warp - 1) / per_warp, 1, most_warps);
  Stage y = s[p.y];
  const auto [block, row] = y.split(y.axis(0), rows_per_block);
  const auto [step, lane, word] = y.split(p.k, warps * target.warp_size(), vector);
  y.reorder({block, step, lane, row, word}).bind(block, block_x).bind(lane, thread_x);
  y.unroll(row).unroll(word);
  Stage planes = s[p.planes[0]].compute_at(y, lane);
  planes.unroll(planes.axis(0));
  for (const Tensor& input : {p.x, p.weights}) {
    Stage copy = s[s.cache_read(input, local)].compute_at(y, lane);
    copy.vectorize(copy.split(copy.axis(-1), target.vector_bytes() / input.type().bytes())[1]);
    for (int d = 0; d < input.rank(); ++d) copy.unroll(copy.loops()[d]);
  }
}

}  // namespace

Operator int4_matvec(const Expr& rows, std::int64_t columns, std::int64_t group, DType type,
                     const Target& target) {
  if (!type.is_float() || type == f64) {
    throw InputError("int4_matvec takes f16, bf16 or f32, not " + type.name());
  }
  if (group < 1 || group % per_word != 0 || columns < 0 || columns % group != 0) {
    throw InputError("int4_matvec cannot cut " + std::to_string(columns) +
                     " columns into groups of " + std::to_string(group) +
                     ". Use a multiple of 8 that divides the columns");
  }
  const Product p(rows, columns, group, type);
  Schedule s({p.y});
  (target.is_gpu() ? on_gpu : on_cpu)(s, p, target);
  return {s, {p.x, p.weights, p.scales, p.y}};
}

}  // namespace warpfold::ops

// A matrix of 4-bit weights, with a scale for each group of them, times a vector.
#include <algorithm>

#include "schedules/tiling/counts.h"
#include "schedules/tiling/multiply_add.h"
#include "warpfold/knobs.h"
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

constexpr std::int64_t prefetch_words = 1024;
constexpr int most_warps = 4;

// A weight is masked where it lies in its word, and so comes out times `unit`.
struct Weight {
  Expr value;
  int unit;
};

// Less the zero point. It goes into the low bits of a float, whose exponent is set for each weight
// if the target masks and sets bits in `one_step`, and otherwise once for four.
Weight weight_of(const Expr& word, int j, bool one_step) {
  const int unit = 1 << (bits * (j % per_half));
  const Expr half = j < per_half ? word : word >> (bits * per_half);
  const Expr field = one_step ? (half & (15 * unit)) | ones_exponent
                              : (half | ones_exponent) & (15 * unit | ones_exponent);
  return {bitcast(f32, field) - (ones_value + zero_point * unit), unit};
}

struct Product {
  Product(const Expr& rows, std::int64_t columns, std::int64_t group, DType type,
          const Target& target)
      : words(columns / per_word),
        x(placeholder("x", {columns}, type)),
        weights(placeholder("weights", {rows, words}, i32)),
        scales(placeholder("scales", {rows, columns / group}, type)) {
    const auto weight = [&](const Expr& word, int j) {
      return weight_of(word, j, target.is_gpu());
    };
    // Plane j has what weight j of each word multiplies.
    planes = compute("planes", {words}, [&](const Var& w) {
      Tuple values;
      for (int j = 0; j < per_word; ++j) {
        values.push_back(cast(f32, x(w * per_word + j)) * (1.0 / weight(cast(i32, 0), j).unit));
      }
      return values;
    });
    word_scales = compute("word_scales", {rows, words}, [&](const Var& i, const Var& w) {
      return cast(f32, scales(i, w / (group / per_word)));
    });
    y = compute("int4_matvec", {rows}, [&](const Var& i) {
      Expr dot = weight(weights(i, k), 0).value * planes[0](k);
      for (int j = 1; j < per_word; ++j)
        dot = multiply_add(weight(weights(i, k), j).value, planes[j](k), dot, target);
      return cast(type, reduce_sum(dot * word_scales(i, k), k));
    });
  }

  std::int64_t words;
  Var k = reduce_axis("k", words);
  Tensor x, weights, scales, word_scales, y;
  std::vector<Tensor> planes;
};

// A task rearranges x once, and then streams its rows past it.
void on_cpu(Schedule& s, const Product& p, const Target& target) {
  const int lanes = target.vector_bytes() / f32.bytes();
  const Knobs knobs("int4_matvec", {p.y}, target);
  Stage y = s[p.y];
  const auto [task, row] = y.split(y.axis(0), knobs.choose("task_rows", 256, {64, 1024}));
  // A word's multiply-adds form one chain, so several vectors of words go side by side.
  const auto [step, word] = y.split(p.k, knobs.choose("vectors", 4, {1, 2}) * lanes);
  y.parallel(task).vectorize(word);
  y.prefetch(p.weights(y.axis(0) + prefetch_words / (p.words + 1) + 1, p.k));
  Stage planes = s[p.planes[0]].compute_at(y, task);
  planes.vectorize(planes.split(planes.axis(0), lanes)[1]);
  // Written out, a vector's few scales are loaded once each rather than gathered.
  Stage scales = s[p.word_scales].compute_at(y, step);
  scales.unroll(scales.axis(1));
}

// A block's threads lie along the rows. Each keeps its part of x in registers, for all the rows.
void on_gpu(Schedule& s, const Product& p, const Target& target) {
  int vector = target.vector_bytes() / i32.bytes();
  while (p.words % vector != 0) vector /= 2;
  const std::int64_t per_warp = std::int64_t{target.warp_size()} * vector;
  const auto warps = std::clamp<std::int64_t>(divide_up(p.words, per_warp), 1, most_warps);
  const Knobs knobs("int4_matvec", {p.y}, target);
  Stage y = s[p.y];
  const auto [block, row] = y.split(y.axis(0), knobs.choose("block_rows", 8, {2, 4, 16}));
  const auto [step, lane, word] = y.split(p.k, warps * target.warp_size(), vector);
  y.reorder({block, step, lane, row, word}).bind(block, block_x).bind(lane, thread_x);
  y.unroll(row).unroll(word);
  Stage planes = s[p.planes[0]].compute_at(y, lane);
  planes.unroll(planes.axis(0));
  s[p.word_scales].compute_inline();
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
  const Product p(rows, columns, group, type, target);
  Schedule s({p.y});
  (target.is_gpu() ? on_gpu : on_cpu)(s, p, target);
  return {s, {p.x, p.weights, p.scales, p.y}};
}

}  // namespace warpfold::ops

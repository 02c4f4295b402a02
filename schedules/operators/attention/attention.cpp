// Attention: each tile of queries folds over the tiles of keys, keeping a running softmax.
//
// Every tile has the queries along its last axis. A vector then holds several queries, so nothing
// is reduced across its lanes, and keys and values are read as they lie.
#include "warpfold/ops/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "arith/simplify.h"
#include "schedules/tiling/multiply_add.h"
#include "warpfold/error.h"
#include "warpfold/knobs.h"

namespace warpfold::ops {
namespace {

// A CPU's tile of sums is this many rows of vectors, or twice as many if a row is one vector.
constexpr int cpu_rows = 4;
// Up to this many queries go one at a time on a CPU.
constexpr int most_single_queries = 4;
// A GPU thread has this many queries, and this many threads share out their keys.
constexpr int gpu_queries = 4;
constexpr int gpu_lanes = 16;
// Shared memory for the warps of a block to combine one value.
constexpr int gpu_exchange_bytes = 256;

struct Tile {
  int queries;
  int keys;
};

struct Inputs {
  Inputs(const Shape& queries, const Shape& keys, const Shape& values, DType type,
         const AttentionOptions& options)
      : q(placeholder("q", queries, type)),
        k(placeholder("k", keys, type)),
        v(placeholder("v", values, type)) {
    const auto need = [](bool holds, const std::string& what) {
      if (!holds) throw InputError("attention needs " + what);
    };
    // What the sizes do not decide is left for each call to check.
    const auto need_that = [&](const Expr& condition, const char* what) {
      const std::optional<std::int64_t> known = arith::simplify(condition).constant();
      need(known != 0, what);
      if (!known) assumptions.push_back(condition);
    };
    need(type.is_float(), "f16, bf16, f32 or f64, not " + type.name());
    need(q.rank() == 4 && k.rank() == 4 && v.rank() == 4, "[batch, heads, length, width] thrice");
    need(queries[3].constant() > 0 && values[3].constant() > 0, "constant widths above 0");
    need_that(queries[3] == keys[3], "q and k of one width");
    need_that(queries[0] == keys[0], "q and k of one batch size");
    for (int d = 0; d < 3; ++d)
      need_that(keys[d] == values[d], "k and v alike but for their widths");
    const auto heads = queries[1].constant();
    const auto shared_heads = keys[1].constant();
    if (queries[1].node() != keys[1].node()) {
      need(heads && shared_heads > 0 && *heads % *shared_heads == 0,
           "as many heads in q as in k, or a constant multiple");
      group = std::max<std::int64_t>(*heads / *shared_heads, 1);
    }
    need_that(keys[2] > 0, "at least one key");
    if (!options.mask) return;
    mask = placeholder("mask", *options.mask, boolean);
    need(mask.rank() <= 4, "a mask of at most four dimensions");
    const Shape scores{queries[0], queries[1], queries[2], keys[2]};
    for (int d = 0; d < mask.rank(); ++d) {
      if (mask.shape()[d].constant() == 1) continue;
      need_that(mask.shape()[d] == scores[4 - mask.rank() + d],
                "a mask whose sizes are 1 or those of [batch, heads, queries, keys]");
    }
  }

  Expr allows(const std::vector<Expr>& score) const {
    std::vector<Expr> i(score.end() - mask.rank(), score.end());
    for (int d = 0; d < mask.rank(); ++d) {
      if (mask.shape()[d].constant() == 1) i[d] = 0;
    }
    return mask(i);
  }

  std::int64_t key_width() const { return *q.shape()[3].constant(); }
  std::int64_t value_width() const { return *v.shape()[3].constant(); }

  Tensor q, k, v, mask;
  std::int64_t group = 1;  // Heads of q for each of k.
  std::vector<Expr> assumptions;
};

// A masked key has the weight -0, which tells it from one whose weight underflows to +0.
Expr hidden_weight(DType type) { return -cast(type, 0); }
Expr is_hidden(const Expr& weight) {
  const DType bits = weight.type() == f64 ? i64 : i32;
  return bitcast(bits, weight) == lowest(bits);
}

struct Attention {
  // The tiles of the inputs are kept as `kept`.
  Attention(const Inputs& in, const AttentionOptions& options, Tile tile, DType kept,
            const Target& target) {
    const bool hides = options.causal || options.mask;
    const DType wide = in.q.type() == f64 ? f64 : f32;
    const Expr queries = in.q.shape()[2];
    const Expr keys = in.k.shape()[2];
    const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(in.key_width())));
    const Shape row{tile.queries};
    const Shape weights{tile.keys, tile.queries};
    const Shape sums{in.value_width(), tile.queries};

    const auto attend = [&](const Var& b, const Var& h, const Var& block, const Var& r,
                            const Var& c) {
      // Positions past the end are clamped to the last query or key.
      const auto query = [&](const Expr& i) { return min(block * tile.queries + i, queries - 1); };
      q = compute("q_tile", {in.key_width(), tile.queries},
                  [&](Var d, Var i) { return cast(kept, in.q(b, h, query(i), d)); });
      peak = compute("peak", row, [&](Var) { return lowest(wide); });
      total = compute("total", row, [&](Var) { return cast(wide, 0); });
      sum = compute("sum", sums, [&](Var, Var) { return cast(wide, 0); });

      const auto step = [&](const Var& t) {
        const Expr first = t * tile.keys;
        const auto key = [&](const Expr& j) { return min(first + j, keys - 1); };
        k = compute("k_tile", {tile.keys, in.key_width()},
                    [&](Var j, Var d) { return cast(kept, in.k(b, h / in.group, key(j), d)); });
        v = compute("v_tile", {tile.keys, in.value_width()},
                    [&](Var j, Var d) { return cast(kept, in.v(b, h / in.group, key(j), d)); });
        scores = compute("scores", weights, [&](Var j, Var i) {
          Expr seen = first + j < keys;
          if (options.causal) seen = seen && first + j <= block * tile.queries + i;
          if (options.mask) seen = seen && in.allows({b, h, query(i), key(j)});
          const Var d = reduce_axis("d", in.key_width());
          const Expr score = reduce_sum(cast(wide, k(j, d)) * cast(wide, q(d, i)), d) * scale;
          return select(seen, score, lowest(wide));
        });
        const Var j = reduce_axis("j", tile.keys);
        next_peak = compute("next_peak", row, [&](Var i) {
          return reduce(Reducer::max_number(wide), {scores(j, i)}, j, {peak(i)})[0];
        });
        // Until a query has seen a key, its peak is not subtracted.
        const auto weigh = [&](const Expr& score, const Var& i) {
          return fast_exp(score - select(next_peak(i) > lowest(wide), next_peak(i), 0));
        };
        shares = compute("shares", weights, [&](Var n, Var i) {
          const Expr share = weigh(scores(n, i), i);
          return hides ? select(scores(n, i) == lowest(wide), hidden_weight(wide), share) : share;
        });
        decay = compute("decay", row, [&](Var i) { return weigh(peak(i), i); });
        next_total = compute("next_total", row, [&](Var i) {
          return multiply_add(total(i), decay(i), reduce_sum(shares(j, i), j), target);
        });
        add_values(min(keys - first, tile.keys), hides, target);
        return std::vector{next_peak, next_total, next_sum};
      };
      const Expr visible = options.causal ? min(keys, (block + 1) * tile.queries) : keys;
      return fold({peak, total, sum}, ceil_div(visible, tile.keys), step,
                  {sum(c, r) / select(total(r) == 0, 1, total(r))})[0];
    };
    Shape shape = in.q.shape();
    shape[3] = in.value_width();
    tiles = compute("tiles",
                    {shape[0], shape[1], ceil_div(queries, tile.queries), tile.queries, shape[3]},
                    attend);
    y = compute("attention", shape, [&](Var b, Var h, Var i, Var d) {
      return cast(in.q.type(), tiles(b, h, i / tile.queries, i % tile.queries, d));
    });
  }

  // Defines next_sum, over the first `count` keys of the tile.
  void add_values(const Expr& count, bool hides, const Target& target) {
    const DType wide = sum.type();
    const auto weighted = [&](const Var& d, const Var& i, const Expr& keys, bool skips) {
      const Var n = reduce_axis("j", keys);
      const Expr value = cast(wide, v(n, d));
      return reduce_sum((skips ? select(is_hidden(shares(n, i)), 0, value) : value) * shares(n, i),
                        n);
    };
    if (!hides || sum.shape()[1].constant() == 1) {
      next_sum = compute("next_sum", sum.shape(), [&](Var d, Var i) {
        return multiply_add(sum(d, i), decay(i), weighted(d, i, count, hides), target);
      });
      return;
    }
    // A weight of zero hides a value only if that is finite. Skipping terms one by one is slower,
    // and so is done only in a tile that has an infinity or a NaN, where the probe is NaN.
    const Var key = reduce_axis("j", v.shape()[0]);
    const Var column = reduce_axis("d", v.shape()[1]);
    probe = compute("probe", {1},
                    [&](Var) { return reduce_sum(cast(wide, v(key, column)) * 0, {key, column}); });
    const auto keys_if = [&](const Expr& test) { return min(select(test, count, 0), count); };
    careful_sum = compute("careful_sum", sum.shape(), [&](Var d, Var i) {
      return weighted(d, i, keys_if(probe(0) != 0), true);
    });
    next_sum = compute("next_sum", sum.shape(), [&](Var d, Var i) {
      const Expr added = careful_sum(d, i) + weighted(d, i, keys_if(probe(0) == 0), false);
      return multiply_add(sum(d, i), decay(i), added, target);
    });
  }

  bool has_probe() const { return probe.definition() != nullptr; }

  Tensor q, k, v;                // Tiles of the inputs.
  Tensor peak, total, sum;       // The state.
  Tensor scores, shares, decay;  // Before and after the exponential; the state's rescaling.
  Tensor probe, careful_sum;
  Tensor next_peak, next_total, next_sum;
  Tensor tiles, y;
};

// Computes a tile of queries in each iteration of the loop that is returned first. The second runs
// over the tile.
std::array<Var, 2> by_tiles(const Schedule& s, const Attention& a, const Tile& tile) {
  Stage y = s[a.y];
  const auto [block, query] = y.split(y.axis(2), tile.queries);
  const Var task = y.fuse({y.axis(0), y.axis(1), block});
  s[a.tiles].compute_at(y, task);
  return {task, query};
}

void schedule_on_cpu(const Schedule& s, const Attention& a, const Tile& tile, int lanes,
                     int vectors, bool converts) {
  s[a.y].parallel(by_tiles(s, a, tile)[0]);
  const auto in_vectors = [](Stage stage, int width) {
    const auto loops = stage.split(stage.axis(-1), width);
    stage.vectorize(loops[1]);
    return loops;
  };
  for (const Tensor& t : {a.y, a.peak, a.total, a.sum, a.decay, a.shares}) {
    in_vectors(s[t], vectors * lanes);
  }
  for (const Tensor& t : {a.k, a.v}) {
    converts ? void(in_vectors(s[t], lanes)) : void(s[t].compute_inline());
  }
  for (const Tensor& t : {a.next_peak, a.next_total}) {
    s[t].reorder({s[t].reduce_axis(), in_vectors(s[t], vectors * lanes)[1]});
  }
  const int height = vectors > 1 ? cpu_rows : 2 * cpu_rows;
  for (const Tensor& t : {a.scores, a.next_sum}) {
    Stage product = s[t];
    const auto [rows, row] = product.split(product.axis(0), height);
    const auto [columns, vector, lane] = product.split(product.axis(1), vectors, lanes);
    const auto [depths, depth] = product.split(product.reduce_axis(), 4);
    product.reorder({rows, columns, depths, depth, row, vector, lane});
    product.unroll(depth).unroll(row).unroll(vector).vectorize(lane);
  }
  if (!a.has_probe()) return;
  Stage probe = s[a.probe];
  probe.vectorize(probe.split(probe.reduce_axis(1), cpu_rows * lanes)[1]);
  Stage careful = s[a.careful_sum];
  careful.reorder({careful.reduce_axis(), in_vectors(careful, vectors * lanes)[1]});
}

// For decoding, which is bound by memory: a tile has one query, and vectors run along the keys.
void schedule_one_query(const Schedule& s, const Attention& a, const Tile& tile, int lanes) {
  Stage y = s[a.y].parallel(by_tiles(s, a, tile)[0]);
  y.vectorize(y.split(y.axis(3), lanes)[1]);
  for (const Tensor& t : {a.k, a.v}) s[t].compute_inline();
  const auto in_vectors = [](Stage stage, const Var& axis, int width) {
    const Var lane = stage.split(axis, width)[1];
    std::vector<Var> order = stage.loops();
    std::erase_if(order, [&lane](const Var& loop) { return loop.node() == lane.node(); });
    order.push_back(lane);
    stage.reorder(order).vectorize(lane);
  };
  for (const Tensor& t : {a.sum, a.shares}) in_vectors(s[t], s[t].axis(0), 2 * lanes);
  for (const Tensor& t : {a.next_peak, a.next_total}) in_vectors(s[t], s[t].reduce_axis(), lanes);

  Stage scores = s[a.scores];
  in_vectors(scores, scores.reduce_axis(), 2 * lanes);
  scores.prefetch(a.k(scores.axis(0) + tile.keys, scores.reduce_axis()));
  Stage sums = s[a.next_sum];
  const auto width = std::min<std::int64_t>(*a.v.shape()[1].constant(), 2 * cpu_rows * lanes);
  in_vectors(sums, sums.axis(0), static_cast<int>(width));
  sums.prefetch(a.v(sums.reduce_axis() + tile.keys, sums.axis(0)));
}

void schedule_on_gpu(const Schedule& s, const Attention& a, const Tile& tile) {
  // Threads along y share out the queries, and those along x the keys or the values' width.
  const auto spread = [](Stage stage, const Var& queries, const Var& other) {
    const auto [group, query] = stage.split(queries, gpu_queries);
    stage.bind(group, thread_y).unroll(query);
    if (!other.defined()) return std::vector<Var>{query};
    const auto [step, lane] = stage.split(other, gpu_lanes);
    stage.bind(lane, thread_x).unroll(step).reorder({group, lane, step, query});
    return std::vector<Var>{step, query};
  };
  const auto [task, query] = by_tiles(s, a, tile);
  spread(s[a.y].bind(task, block_x), query, s[a.y].axis(3));
  spread(s[a.tiles], s[a.tiles].axis(3), s[a.tiles].axis(4));
  for (const Tensor& t : {a.peak, a.total, a.decay}) spread(s[t], s[t].axis(0), {});
  for (const Tensor& t : {a.next_peak, a.next_total})
    spread(s[t], s[t].axis(0), s[t].reduce_axis());
  for (const Tensor& t : {a.sum, a.shares}) spread(s[t], s[t].axis(1), s[t].axis(0));
  std::vector<Tensor> products{a.scores, a.next_sum};
  if (a.has_probe()) {
    products.push_back(a.careful_sum);
    Stage probe = s[a.probe];
    probe.bind(probe.split(probe.reduce_axis(0), tile.queries / gpu_queries)[1], thread_y);
    probe.bind(probe.split(probe.reduce_axis(1), gpu_lanes)[1], thread_x);
  }
  for (const Tensor& t : products) {
    const std::vector<Var> inner = spread(s[t], s[t].axis(1), s[t].axis(0));
    s[t].reorder({s[t].reduce_axis(), inner[0], inner[1]});
  }
  s[a.shares].store_in(shared).pad_storage(1, gpu_queries);

  // Neighbouring threads load neighbouring elements. Padding keeps them in different banks.
  const auto load = [&](const Tensor& t, int row, int padding) {
    Stage copy = s[t].store_in(shared).pad_storage(1, padding);
    copy.bind(copy.split(copy.axis(row), tile.queries / gpu_queries)[1], thread_y);
    copy.bind(copy.split(copy.axis(1 - row), gpu_lanes)[1], thread_x);
  };
  load(a.q, 1, gpu_queries);
  load(a.k, 0, f32.bytes() / std::min(a.k.type().bytes(), f32.bytes()));
  load(a.v, 0, 0);
}

// The largest tile whose operands fit a block's shared memory.
Tile gpu_tile(const Inputs& in, const Target& target) {
  const std::int64_t bytes = in.q.type().bytes();
  Tile tile{64, 64};
  const auto needed = [&] {
    const std::int64_t row = tile.queries + gpu_queries;
    return (in.key_width() * row + tile.keys * (in.key_width() + 2 + in.value_width())) * bytes +
           tile.keys * row * std::max<std::int64_t>(bytes, f32.bytes());
  };
  while (needed() + gpu_exchange_bytes > target.cache_bytes() && tile.queries > gpu_queries) {
    (tile.keys >= tile.queries && tile.keys > gpu_lanes ? tile.keys : tile.queries) /= 2;
  }
  return tile;
}

// `most_queries` is a bound on their number, or 0 for none.
Variant variant(const Inputs& in, const AttentionOptions& options, std::int64_t most_queries,
                const Target& target) {
  const DType type = in.q.type();
  const DType wide = type == f64 ? f64 : f32;
  const int lanes = target.vector_bytes() / wide.bytes();
  // Each vector takes a register for each row of sums, and one to be loaded in.
  int vectors = std::clamp((target.vector_registers() - 1) / (cpu_rows + 1), 1, 4);
  Tile tile{};
  if (target.is_gpu()) {
    tile = gpu_tile(in, target);
  } else {
    const Knobs knobs("attention", {in.q, in.k, in.v}, target);
    const bool few = most_queries > 0 && most_queries <= vectors * lanes;
    if (few) vectors = static_cast<int>((most_queries + lanes - 1) / lanes);
    tile = {(few ? 1 : knobs.choose("groups", 2, {1, 3, 4})) * vectors * lanes,
            knobs.choose("keys", 64, {32, 128, 256})};
    if (few && most_queries <= most_single_queries) tile.queries = 1;
  }
  const Attention a(in, options, tile, target.is_gpu() ? type : wide, target);
  Schedule s({a.y});
  for (const Expr& condition : in.assumptions) s.assume(condition);
  const Expr& queries = in.q.shape()[2];
  if (most_queries > 0 && !queries.constant()) s.assume(queries <= most_queries);
  if (target.is_gpu()) {
    schedule_on_gpu(s, a, tile);
  } else if (tile.queries == 1) {
    schedule_one_query(s, a, tile, lanes);
  } else {
    schedule_on_cpu(s, a, tile, lanes, vectors, type != wide);
  }
  std::vector<Parameter> parameters{in.q, in.k, in.v, a.y};
  if (options.mask) parameters.insert(parameters.end() - 1, in.mask);
  return {s, parameters};
}

}  // namespace

Operator attention(const Shape& q, const Shape& k, const Shape& v, DType type,
                   const AttentionOptions& options, const Target& target) {
  const Inputs in(q, k, v, type, options);
  std::vector<Variant> variants;
  // Decoding has a few queries and many keys.
  if (!target.is_gpu() && !q[2].constant() && q[2].node() != k[2].node()) {
    variants.push_back(variant(in, options, most_single_queries, target));
  }
  variants.push_back(variant(in, options, q[2].constant().value_or(0), target));
  return Operator(std::move(variants));
}

}  // namespace warpfold::ops

#include "tests/scheduling/fuzz/tiles.h"

#include <fmt/format.h>

#include <memory>

namespace warpfold::fuzz {
namespace {

class TileGenerator {
 public:
  explicit TileGenerator(Random& random) : random_(random) {}

  TiledProduct run() {
    const DType type = random_.pick({f16, f16, f16, bf16, i8, u8, f32, f8e4m3, f8e5m2fnuz});
    const DType sum = type.is_float() ? f32 : i32;
    const Size rows = size("m", 100);
    const Size columns = size("n", 100);
    const Size depth = size("d", 200);
    const bool a_flips = chance("a transposed", 30);
    const bool b_flips = chance("b transposed", 50);
    const Tensor a = a_flips ? input("a", depth, rows, type) : input("a", rows, depth, type);
    const Tensor b = b_flips ? input("b", columns, depth, type) : input("b", depth, columns, type);
    const Var k = reduce_axis("k", depth.expr);
    const int shift = chance("prologue", 15) ? 1 : 0;
    const Tensor c = compute("c", {rows.expr, columns.expr}, [&](Var i, Var j) {
      const Expr left = cast(sum, a_flips ? a(k, i) : a(i, k));
      return reduce_sum((shift != 0 ? left + shift : left) * cast(sum, b_flips ? b(j, k) : b(k, j)),
                        k) *
             2;
    });
    problem_.outputs = {c};
    add(c, Array({rows.value, columns.value}, sum));
    problem_.description += fmt::format("{}\n", type.name());
    Schedule s({c});
    schedule(s, c, {a, b});
    return {problem_, s};
  }

 private:
  struct Size {
    Expr expr;
    std::int64_t value;
  };

  int pick(const char* name, std::initializer_list<int> choices) {
    const int value = random_.pick(choices);
    problem_.description += fmt::format("{} {}, ", name, value);
    return value;
  }
  bool chance(const char* name, int percent) {
    const bool happens = random_.percent(percent);
    if (happens) problem_.description += fmt::format("{}, ", name);
    return happens;
  }

  Size size(const char* name, int most) {
    const int unit = random_.pick({1, 2, 8, 16, 16, 32});
    const int value = random_.percent(3) ? 0 : random_.between(1, most / unit) * unit;
    problem_.description += fmt::format("{} {}, ", name, value);
    return {chance("at run time", 15) ? Expr(Var(name)) : Expr(value), value};
  }

  void add(const Tensor& tensor, Array array) {
    problem_.parameters.emplace_back(tensor);
    problem_.storage.push_back(std::make_shared<const Array>(std::move(array)));
    problem_.arguments.emplace_back(*problem_.storage.back());
  }

  Tensor input(const char* name, const Size& rows, const Size& columns, DType type) {
    std::vector<double> values(rows.value * columns.value);
    for (double& value : values) value = random_.between(type == u8 ? 0 : -3, 3);
    Tensor tensor = placeholder(name, {rows.expr, columns.expr}, type);
    add(tensor, Array::from_values({rows.value, columns.value}, type, values));
    return tensor;
  }

  void schedule(Schedule& s, const Tensor& result, const std::vector<Tensor>& factors) {
    Stage c = s[result];
    const bool as_group = chance("a group of warps", 50);
    const auto [down, row_warp, i] =
        as_group ? c.split(c.axis(0), pick("warps", {4, 4, 8}), 16)
                 : c.split(c.axis(0), pick("row warps", {1, 2, 3}), pick("rows", {16, 32}));
    const auto [across, column_warp, j] = c.split(
        c.axis(1), as_group ? 1 : pick("column warps", {1, 2}), pick("columns", {16, 32, 48, 64}));
    const auto [slab, k] = c.split(c.reduce_axis(), pick("depth", {8, 16, 32, 32, 64, 64}));
    c.reorder({down, across, row_warp, column_warp, slab, i, j, k});
    if (!chance("serial tiles", 15)) c.bind(across, block_x);
    c.bind(down, block_y).bind(c.fuse({row_warp, column_warp}), thread_z).tensorize(i, j, k);
    for (const Tensor& factor : factors) {
      if (chance("from global memory", 10)) continue;
      Stage tile = s[s.cache_read(factor, shared)].compute_at(c, slab);
      const auto [part, lane] = tile.split(tile.axis(1), pick("run", {1, 2, 4, 8, 8, 8}));
      tile.bind(tile.fuse({tile.axis(0), part}), all_threads).vectorize(lane);
      if (chance("stored transposed", 15)) tile.reorder_storage({1, 0});
      if (chance("padded", 10)) tile.pad_storage(1, 8);
      if (chance("swizzled", 75)) tile.swizzle();
      if (chance("pipelined", 85)) tile.pipeline(pick("buffers", {1, 2, 3, 3, 3, 4}));
    }
  }

  Random& random_;
  Problem problem_;
};

}  // namespace

TiledProduct random_tiled_product(Random& random) { return TileGenerator(random).run(); }

}  // namespace warpfold::fuzz

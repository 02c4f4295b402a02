// NonMaxSuppression. The boxes are sorted by score, and then judged 64 at a time, so that all that
// is kept of the earlier ones is a bit each.
#include "onnx/converters.h"
#include "onnx/converters/indexing/ordering.h"

namespace warpfold::graph::onnx {
namespace {

constexpr int word_bits = 64;
/// A GPU keeps two copies of a list's words in shared memory.
constexpr int most_words_on_gpu = 2048;

Expr bit_at(const Expr& position) { return cast(u64, 1) << cast(u64, position % word_bits); }

/// Takes the sorted boxes as [lists, 4, words, 64], how many of each list are candidates, the
/// threshold and the most to keep. Gives [lists, words], with a bit for each box that no better one
/// suppresses. It stops at the word that reaches the most.
Operator suppress(const Shape& shape, const Target& target) {
  const Tensor boxes = placeholder("boxes", shape, f32);
  const Tensor candidates = placeholder("candidates", {shape[0]}, i64);
  const Tensor threshold = placeholder("threshold", {}, f32);
  const Tensor most = placeholder("most", {}, i64);
  const Expr& words = shape[2];
  Tensors across_word;
  Tensors inner;
  const Tensor result =
      compute("survivors", {shape[0], words}, [&](const Var& list, const Var& at) {
        // A box is a word and a bit. Its corners are the least y and x, and then the greatest.
        const auto overlap = [&](const Index& a, const Index& b) {
          const auto corner = [&](const Index& box, int k) {
            return boxes(list, k, box[0], box[1]);
          };
          const auto area = [&](const Index& box) {
            return (corner(box, 2) - corner(box, 0)) * (corner(box, 3) - corner(box, 1));
          };
          const auto shared_side = [&](int k) {
            return max_number(min_number(corner(a, k + 2), corner(b, k + 2)) -
                                  max_number(corner(a, k), corner(b, k)),
                              0);
          };
          const Expr both = shared_side(0) * shared_side(1);
          return both > 0 && both / (area(a) + area(b) - both) > threshold();
        };
        const Tensor kept = compute("kept", {words}, [](const Var&) { return cast(u64, 0); });
        const Tensor count = compute("count", {1}, [](const Var&) { return cast(i64, 0); });
        const auto judge = [&](const Var& word) {
          const Expr goes_on = count(0) < most();
          const Tensor beaten = compute("beaten", {word_bits}, [&](const Var& j) {
            const Var w = reduce_axis("w", select(goes_on, word, 0));
            const Var b = reduce_axis("b", word_bits);
            const Expr is_kept = (kept(w) & bit_at(b)) != 0;
            return reduce_max(select(is_kept, cast(i32, overlap({w, b}, {word, j})), 0), {w, b});
          });
          const Tensor rivals = compute("rivals", {word_bits}, [&](const Var& j) {
            const Var b = reduce_axis("b", select(goes_on, Expr(word_bits), 0));
            return reduce_sum(select(overlap({word, b}, {word, j}), bit_at(b), 0), b);
          });
          const Tensors verdict = compute("verdict", {1}, [&](const Var&) {
            return fold({cast(u64, 0), count(0)}, word_bits,
                        [&](const Var& j, const Tuple& so_far) {
                          const Expr stays = so_far[1] < most() &&
                                             word * word_bits + j < candidates(list) &&
                                             beaten(j) <= 0 && (rivals(j) & so_far[0]) == 0;
                          return Tuple{so_far[0] | select(stays, bit_at(j), 0),
                                       so_far[1] + cast(i64, stays)};
                        });
          });
          across_word = {beaten, rivals};
          Tensors next{
              compute("now_kept", {words},
                      [&](const Var& w) { return select(w == word, verdict[0](0), kept(w)); }),
              compute("now_count", {1}, [&](const Var&) { return verdict[1](0); })};
          inner = {kept, count, beaten, rivals, verdict[0], next[0], next[1]};
          return next;
        };
        const Expr steps = min(ceil_div(cast(index_type, candidates(list)), word_bits), words);
        return fold({kept, count}, steps, judge, {kept(at)})[0];
      });
  const std::vector<Parameter> parameters{boxes, candidates, threshold, most, result};
  Schedule s({result});
  if (target.is_gpu()) {
    // A block takes a list, and has a thread for each box of a word.
    if (!words.constant()) s.assume(words <= most_words_on_gpu);
    const auto spread = [&](Stage stage, int axis) {
      return stage.bind(stage.split(stage.axis(axis), word_bits)[1], thread_x);
    };
    spread(s[result], 1).bind(s[result].axis(0), block_x);
    for (const Tensor& each : inner) spread(s[each], 0).store_in(shared);
    return Operator({{s, parameters}});
  }
  s[result].parallel(s[result].axis(0));
  for (const Tensor& each : across_word) {
    Stage stage = s[each];
    std::vector<Var> order{stage.reduce_axis(0), stage.axis(0)};
    if (each == across_word[0]) order.insert(order.begin() + 1, stage.reduce_axis(1));
    stage.reorder(order).vectorize(stage.split(stage.axis(0), target.vector_bytes() / 4)[1]);
  }
  return Operator({{s, parameters}});
}

/// An input with one number, unless it is absent or empty.
std::optional<Expr> setting(const Call& c, std::size_t input, DType type) {
  if (!c.has(input) || c.sizes.proves(element_count(c[input].shape()) == 0)) return std::nullopt;
  return cast(type, c.scalar(input));
}

Tensor non_max_suppression(const Call& c) {
  const Tensor scores = c.floats_of_rank(1, 3);
  const Expr& classes = scores.shape()[1];
  const Expr& count = scores.shape()[2];
  const Tensor boxes = c.conform(c.floats(0), {scores.shape()[0], count, 4});
  const Expr lists = c.sizes.simplify(scores.shape()[0] * classes);

  const std::optional<Expr> least = setting(c, 4, f32);
  const auto score = [&](const Expr& list, const Expr& k) {
    return cast(f32, scores(list / classes, list % classes, k));
  };
  const auto qualifies = [&](const Expr& value) { return least ? value > *least : Expr(true); };
  const Tensor keys = c.compute({lists, count}, [&](const Index& i) {
    return select(qualifies(score(i[0], i[1])), score(i[0], i[1]), lowest(f32));
  });
  const Tensor candidates = c.compute({lists}, [&](const Index& i) {
    const Var k = reduce_axis("k", count);
    return reduce_sum(cast(i64, qualifies(score(i[0], k))), k);
  });
  const Tensor order = order_of(c, keys, 1, /*descending=*/true);

  const Tensor sorted =
      c.compute({lists, 4, ceil_div(count, word_bits), word_bits}, [&](const Index& i) {
        const Expr rank = i[2] * word_bits + i[3];
        const auto given = [&](int k) {
          return cast(f32, boxes(i[0] / classes, order(i[0], rank), i[1] % 2 + k));
        };
        const Expr corner =
            c.flag("center_point_box")
                ? given(0) + select(i[1] < 2, -given(2), given(2)) / 2
                : select(i[1] < 2, min(given(0), given(2)), max(given(0), given(2)));
        return select(rank < count, corner, 0);
      });
  const auto scalar = [&](std::size_t input, DType type) {
    return c.filled({}, setting(c, input, type).value_or(number(type, 0)));
  };
  const Tensor kept = placeholder("kept", {lists, sorted.shape()[2]}, u64);
  c.builder.call(
      "suppress",
      [shape = operator_shape(sorted.shape())](const Target& t) { return suppress(shape, t); },
      {sorted, candidates, scalar(3, f32), scalar(2, i64)}, {kept});

  const Tensor chosen = positions_where(c, lists * count, [&](const Expr& k) {
    return (kept(k / count, k % count / word_bits) & bit_at(k % count)) != 0;
  });
  return c.compute({chosen.shape()[0], 3}, [&](const Index& i) {
    const Expr k = cast(index_type, chosen(i[0]));
    const Expr list = k / count;
    return select(i[1] == 2, order(list, k % count),
                  cast(i64, select(i[1] == 0, list / classes, list % classes)));
  });
}

const Family family({{"NonMaxSuppression", {10}, 5, "center_point_box=0|1", non_max_suppression}});

}  // namespace
}  // namespace warpfold::graph::onnx

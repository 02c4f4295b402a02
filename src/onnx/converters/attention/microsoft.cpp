// The attention operators of com.microsoft, and its rotary embedding.
#include <algorithm>

#include "onnx/converters.h"
#include "onnx/converters/attention/attention.h"
#include "onnx/converters/layers/layers.h"
#include "onnx/state.h"

namespace warpfold::graph::onnx {
namespace {

/// These operators write 0 for the usual scale.
std::optional<double> scale_of(const Call& c) {
  const double scale = c.real("scale", 0);
  return scale == 0 ? std::nullopt : std::optional(scale);
}

/// An attention bias, which is [batch or 1, heads or 1, queries, keys].
Tensor bias_input(const Call& c, std::size_t input, const Tensor& q, const Expr& keys) {
  const Tensor bias = c.like(input, q);
  expect(bias.rank() == 4, "its attention bias must have four axes");
  c.stretch(bias, replaced(q.shape(), 3, keys));
  return bias;
}

class GroupedQueries {
 public:
  explicit GroupedQueries(const Call& c) : c_(c), queries_(c.floats(0, 3).shape()[1]) {
    expect(c.has(1) == c.has(2), "it needs both keys and values, or neither");
    expect(c.has(3) == c.has(4), "it needs both past keys and past values, or neither");
    expect(!c.has(12) && !c.has(13), "a quantised cache is not supported");
    const Tensor last = c.indices(5);
    expect(last.rank() <= 2, "its seqlens_k must have one element for each sequence");
    c.sizes.require(element_count(last.shape()) == c[0].shape()[0],
                    "its seqlens_k must have one element for each sequence");
    c.indices(6);
    c.scalar(6);
  }

  Values convert() {
    auto [q, k, v] = new_heads();
    if (c_.flag("do_rotary")) {
      for (Tensor* x : {&q, &k}) {
        *x = rotate(c_, *x, c_[7], c_[8], c_.flag("rotary_interleaved"),
                    [&](const Index& at) { return position(at); });
      }
    }
    if (c_.has(3)) {
      k = present(3, k);
      v = present(4, v);
    }
    AttentionInputs inputs{.q = q,
                           .k = k,
                           .v = v,
                           .scale = scale_of(c_),
                           .soft_cap = c_.real("softcap", 0),
                           .start = [&](const Index& batch) { return start(batch[0]); },
                           .is_clean = c_.has(3)};
    // A causal query that is no padding sees nothing past the length anyway.
    if (c_.flag("causal", true)) {
      inputs.after = 0;
    } else {
      inputs.length = [&](const Index& batch) { return length(batch[0]); };
    }
    const std::int64_t window = modest(c_.whole("local_window_size", -1));
    if (window > 0) inputs.before = window - 1;
    if (c_.has(10)) {
      // It covers the keys that there are, which may be fewer than the cache has room for.
      const Expr covered = c_.floats(10, 1).shape().back();
      inputs.bias = [&, covered, bias = bias_input(c_, 10, q, covered)](const Index& i) {
        return select(i[3] < length(i[0]), widen(c_.spread(bias, i)), 0);
      };
    }
    if (c_.whole("smooth_softmax", 0) == 1) {
      inputs.sink = [](const Index&) { return Expr(0); };
    }
    if (c_.has(11)) inputs.sink = c_.like(11, q, {q.shape()[1]});
    return {Attention(c_, std::move(inputs)).result(true), k, v};
  }

 private:
  std::array<Tensor, 3> new_heads() const {
    const std::int64_t heads = c_.positive("num_heads");
    const std::int64_t shared = c_.positive("kv_num_heads");
    if (c_.has(1)) {
      const Tensor q = split_heads(c_, c_[0], heads);
      const auto alike = [&](int input) {
        return c_.conform(split_heads(c_, c_.like(input, q), shared),
                          replaced(q.shape(), 1, shared));
      };
      return {q, alike(1), alike(2)};
    }
    const Tensors parts =
        c_.split(split_heads(c_, c_[0], heads + 2 * shared), 1, {heads, shared, shared});
    return {parts[0], parts[1], parts[2]};
  }

  /// The keys that a sequence has once this step's are added.
  Expr length(const Expr& batch) const {
    const Tensor last = c_[5];
    return cast(index_type, last(last.rank() == 0 ? Index() : unflatten(batch, last.shape()))) + 1;
  }
  /// Only a first prompt may be padded, and that starts at 0.
  Expr start(const Expr& batch) const { return max(length(batch) - queries_, 0); }

  Expr position(const Index& at) const {
    if (!c_.has(9)) return start(at[0]) + at[1];
    const Tensor ids = c_.indices(9);
    expect(ids.rank() == 2, "its position_ids must have two axes");
    // A first prompt counts up from the first of them.
    return select(cast(index_type, c_.scalar(6)) == queries_, cast(index_type, ids(0, 0)) + at[1],
                  cast(index_type, ids(at)));
  }

  /// The longest sequence's length, if it follows from the inputs' shapes.
  std::optional<Expr> known_total() const {
    const auto sources = tensor::dependencies({c_[6]});
    if (std::ranges::any_of(sources, [](const auto& it) { return it->is_input(); })) return {};
    return cast(index_type, c_.host.evaluate(c_.scalar(6)));
  }

  /// The past has just the earlier keys, or is a buffer with room for the new ones.
  Expr present_length(const Expr& past) const {
    if (const std::optional<Expr> total = known_total()) return c_.sizes.larger(past, *total);
    const Expr total = c_.host.as_size(cast(index_type, c_.scalar(6)));
    c_.sizes.require(total <= past + queries_,
                     "its total_sequence_length exceeds its past and its keys");
    return max(past, total);
  }

  Tensor present(std::size_t input, const Tensor& rows) const {
    const Tensor past = c_.like(input, rows);
    expect(past.rank() == 4, "its past must have four axes");
    const Tensor before = c_.conform(past, replaced(rows.shape(), 2, past.shape()[2]));
    const Body place = [&](const Index& i) { return start(i[0]) + i[2]; };
    Cache* cache = cache_of(c_, past);
    if (cache == nullptr || cache->pair.axis.value_or(2) != 2) {
      const Body kept = [&](const Index& i) {
        return select(i[2] < start(i[0]), before(i), number(past.type(), 0));
      };
      return c_.compute(replaced(rows.shape(), 2, present_length(past.shape()[2])),
                        with_rows(kept, rows, 2, place));
    }
    // The position is read on the device, so that a graph can replay the step.
    const Tensor& whole = cache->whole;
    const std::optional<Expr> total = known_total();
    c_.builder.rows_of(whole, 2, total.value_or(queries_));
    if (cache->length) {
      c_.builder.update(*cache->length,
                        total.value_or(min(*cache->length + queries_, whole.shape()[2])));
    }
    cache->appended = c_.compute(whole.shape(), with_rows(whole, rows, 2, place));
    c_.builder.update(whole, cache->appended);
    return cache->appended;
  }

  const Call& c_;
  Expr queries_;
};

Values group_query_attention(const Call& c) { return GroupedQueries(c).convert(); }

/// Whether a key is no padding. The mask has lengths, ends and then starts, or a 0 for each
/// padding.
Body shown_by(const Call& c, const Tensor& mask, const Shape& scores) {
  const Expr& batch = scores[0];
  if (mask.rank() == 1) {
    const bool has_starts = c.sizes.decide(mask.shape()[0] == batch) == false;
    c.sizes.require(mask.shape()[0] == (has_starts ? 2 : 1) * batch,
                    "a mask of one axis must have one or two elements for each sequence");
    return [=](const Index& i) {
      const Expr shown = i[3] < cast(index_type, mask(i[0]));
      return has_starts ? shown && cast(index_type, mask(batch + i[0])) <= i[3] : shown;
    };
  }
  const bool by_query = mask.rank() != 2;
  const Tensor flags =
      c.conform(mask, by_query ? Shape{batch, scores[2], scores[3]} : Shape{batch, scores[3]});
  return
      [=](const Index& i) { return (by_query ? flags(i[0], i[2], i[3]) : flags(i[0], i[3])) > 0; };
}

/// What MultiHeadAttention and Attention have in common, with their mask and bias at these inputs.
Attention attend(const Call& c, const Tensor& q, const Tensor& k, const Tensor& v, const Expr& past,
                 std::size_t mask, std::size_t bias) {
  AttentionInputs inputs{.q = q, .k = k, .v = v, .scale = scale_of(c)};
  if (c.flag("unidirectional")) {
    inputs.start = [past](const Index&) { return past; };
    inputs.after = 0;
  }
  const Shape scores = replaced(q.shape(), 3, k.shape()[2]);
  const Body shown = c.has(mask) ? shown_by(c, c.indices(mask), scores) : Body();
  const Tensor added = c.has(bias) ? bias_input(c, bias, q, scores[3]) : Tensor();
  // Padding only lowers a score, so it hides no value.
  inputs.is_clean =
      !c.has(bias) && (!inputs.after || c.sizes.proves(scores[3] <= past + scores[2]));
  if (shown || c.has(bias)) {
    inputs.bias = [&c, shown, added, type = wide_type(q.type())](const Index& i) {
      const Expr lowered = number(type, c.real("mask_filter_value", -10000));
      const Expr padding = shown ? select(shown(i), 0, lowered) : number(type, 0);
      return added.definition() ? widen(c.spread(added, i)) + padding : padding;
    };
  }
  return {c, std::move(inputs)};
}

Values multi_head_attention(const Call& c) {
  expect(c.has(6) == c.has(7), "it needs both past keys and past values, or neither");
  const std::int64_t heads = c.positive("num_heads");
  Tensors parts;
  // A packed input is [batch, length, heads, parts, width].
  for (std::size_t input = 0; parts.size() < 3; ++input) {
    const Tensor x = c.like(input, c.floats(0, 3));
    if (x.rank() != 5) {
      parts.push_back(x);
      continue;
    }
    const Shape& shape = x.shape();
    const int count = 3 - static_cast<int>(parts.size());
    c.conform(x, {shape[0], shape[1], heads, count, shape[4]});
    for (int k = 0; k < count; ++k) {
      parts.push_back(c.reshape(c.narrow(x, 3, k, 1), {shape[0], shape[1], heads * shape[4]}));
    }
  }
  Expr first = 0;
  for (std::size_t k = 0; k < parts.size(); ++k) {
    Tensor& x = parts[k];
    // Keys and values that come as heads have had their bias.
    if (k > 0 && x.rank() == 4) continue;
    expect(x.rank() == 3, "an input has the wrong number of axes");
    if (c.has(3)) {
      const Tensor bias = c.like(3, x);
      expect(bias.rank() == 1, "its bias must have one axis");
      c.sizes.require(first + x.shape()[2] <= bias.shape()[0], "its bias is too short");
      x = c.add_bias(x, c.narrow(bias, 0, first, x.shape()[2]), 2);
      first = first + x.shape()[2];
    }
    x = split_heads(c, x, heads);
  }
  const Tensor k = after_past(c, 6, parts[1]);
  const Tensor v = after_past(c, 7, parts[2]);
  const Attention attention = attend(c, parts[0], k, v, c.has(6) ? c[6].shape()[2] : 0, 4, 5);
  return {attention.result(true), k, v,
          c.wants(3) ? attention.step(Attention::Step::masked) : Tensor()};
}

/// Takes the queries, keys and values side by side, and the positions of the other inputs.
Values attend_to_all(const Call& c, const Tensor& all, std::size_t mask, std::size_t past,
                     std::size_t bias) {
  expect(all.rank() == 3 && c[1].rank() == 2,
         "its input must have three axes, and its weights two");
  Shape widths(3, c.sizes.simplify(all.shape()[2] / 3));
  if (const auto given = c.find<Integers>("qkv_hidden_sizes")) {
    expect(given->size() == 3, "its qkv_hidden_sizes must have three elements");
    std::ranges::transform(*given, widths.begin(), modest);
  }
  Tensors parts = c.split(all, 2, widths);
  for (Tensor& each : parts) each = split_heads(c, each, c.positive("num_heads"));
  // The past and the present are [2, batch, heads, length, width].
  Tensor present;
  if (c.has(past) || c.wants(1)) {
    const Shape one = joined({1}, parts[1].shape());
    present = c.concat(
        {c.reshape(parts[1], one), c.reshape(c.conform(parts[2], parts[1].shape()), one)}, 0);
  }
  if (c.has(past)) {
    expect(c[past].rank() == 5, "its past must have five axes");
    present = c.concat({c[past], present}, 3);
    for (const int k : {0, 1}) {
      parts[k + 1] = c.reshape(c.narrow(present, 0, k, 1), part(present.shape(), 1));
    }
  }
  const Expr earlier = c.has(past) ? c[past].shape()[3] : 0;
  return {attend(c, parts[0], parts[1], parts[2], earlier, mask, bias).result(true), present};
}

Values projected_attention(const Call& c) {
  const Tensor x = c.floats_of_rank(0, 3);
  const Tensor product = matmul(c, x, c.like(1, x), wide_type(x.type()));
  const Tensor bias = c.has(2) ? c.like(2, x) : Tensor();
  return attend_to_all(c, c.as(x.type(), c.add_bias(product, bias, product.rank() - 1)), 3, 4, 5);
}

Values quantized_attention(const Call& c) {
  const auto zero = [&](std::size_t input) { return c.has(input) ? c[input] : Tensor(); };
  const Tensor all = c.apply("com.microsoft.MatMulIntegerToFloat",
                             {c[0], c[1], c[3], c[4], zero(6), zero(7), c[2]});
  return attend_to_all(c, all, 5, 8, /*bias=*/many);
}

Tensor rotary_embedding(const Call& c) {
  const Tensor given = c.floats(0, 3);
  expect(given.rank() <= 4 && c[2].rank() == 2, "an input has the wrong number of axes");
  const std::int64_t turned = modest(c.whole("rotary_embedding_dim", 0));
  c.sizes.require(turned == 0 || turned == 2 * c[2].shape()[1],
                  "its tables do not fit its rotary_embedding_dim");
  std::int64_t heads = c.whole("num_heads", 0);
  if (given.rank() == 3 && heads == 0)
    heads = c.sizes.constant(given.shape()[2] / (2 * c[2].shape()[1]));
  const Tensor x = given.rank() == 3 ? split_heads(c, given, heads) : given;
  const Tensor ids = c.indices(1);
  const bool is_offset = ids.rank() < 2;
  if (!is_offset) c.stretch(ids, {x.shape()[0], x.shape()[2]});
  const Tensor y = rotate(c, x, c[2], c[3], c.flag("interleaved"), [&](const Index& at) {
    return is_offset ? cast(index_type, c.scalar(1)) + at[1] : c.spread(ids, at);
  });
  expect(c.real("scale", 1) == 1, "a scale other than 1 is not supported");
  return given.rank() == 4 ? y : c.reshape(c.transpose(y, {0, 2, 1, 3}), given.shape());
}

const Family family({
    {"com.microsoft.Attention",
     {1},
     6,
     "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes "
     "rotary_embedding_dim scale unidirectional",
     projected_attention},
    {"com.microsoft.GroupQueryAttention",
     {1},
     14,
     "causal do_rotary k_quant_type=NONE kv_cache_bit_width kv_num_heads local_window_size "
     "num_heads qk_output=0 rotary_interleaved scale sliding_window_cache=0 smooth_softmax "
     "softcap v_quant_type=NONE",
     group_query_attention},
    {"com.microsoft.MultiHeadAttention",
     {1},
     8,
     "mask_filter_value num_heads scale unidirectional",
     multi_head_attention},
    {"com.microsoft.QAttention",
     {1},
     9,
     "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 scale unidirectional",
     quantized_attention},
    {"com.microsoft.RotaryEmbedding",
     {1},
     4,
     "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale",
     rotary_embedding},
});

}  // namespace
}  // namespace warpfold::graph::onnx

#include "schedules/automatic/products/held.h"

#include <numeric>

#include "schedules/automatic/products/layout.h"
#include "tensor/index.h"
#include "tensor/reads.h"

namespace warpfold::ops {
namespace {

using ir::Op;

constexpr int nibble_mask = 0xf;

Expr replaced(const Expr& e, const Expr& old, const Expr& fresh) {
  return ir::rewrite(e, [&](const Expr& part) { return ir::equal(part, old) ? fresh : part; });
}

Expr nibble_shift(const Expr& position) { return position % 4 * 8 + position / 4 % 2 * 4; }

}  // namespace

bool is_held(const Factor& factor, const AxisList& depth, const Constants& constants) {
  return can_pack(factor, depth) && constants.has(tensor::tensor_of(factor.read));
}

bool has_one_source(const Factor& factor) {
  const auto varies = [](const Expr& e) { return e->op == Op::variable || e->op == Op::read; };
  return !ir::contains(replaced(factor.value, factor.read, ir::constant(factor.read->type, 0)),
                       varies);
}

bool reads_nibbles(const Factor& factor) {
  if (factor.read->type != u8) return false;
  const Expr rest = replaced(factor.value, factor.read & nibble_mask, ir::constant(u8, 0));
  return !ir::contains(rest, [&](const Expr& e) { return ir::equal(e, factor.read); });
}

void hold(Factor& factor, const AxisList& depth, int width, Constants& constants) {
  const Expr read = factor.read;
  const auto store = [&](const Tensor& stage) {
    return constants.hold(tensor::tensor_of(read), stage);
  };
  if (!reads_nibbles(factor)) return pack(factor, depth, width, store);
  const Expr value = factor.value;
  const auto word = [&](const Expr& position, const std::function<Expr(const Expr&)>& element) {
    Expr bits = ir::constant(u32, 0);
    for (int i = 0; i < nibbles_in_word; ++i) {
      const Expr at = position * nibbles_in_word + i;
      const Expr nibble = select(at < size_of(depth), cast(u32, element(at) & nibble_mask), 0);
      bits = bits | nibble << cast(u32, nibble_shift(i));
    }
    return bits;
  };
  pack(factor, depth, width, store, {nibbles_in_word, word});
  const Expr nibble = factor.read >> cast(u32, nibble_shift(flattened(depth))) & nibble_mask;
  // Where the nibble is widened next, it need not pass through a byte.
  const Expr masked = read & nibble_mask;
  factor.value =
      replaced(replaced(value, cast(i32, masked), cast(i32, nibble)), masked, cast(u8, nibble));
}

void hold_words(Factor& factor, const AxisList& depth, int width, const Dot& dot,
                Constants& constants) {
  const Expr read = factor.read;
  const Expr value = factor.value;
  const auto word = [&](const Expr& position, const std::function<Expr(const Expr&)>& element) {
    return dot.word(position, size_of(depth),
                    [&](const Expr& at) { return replaced(value, read, element(at)); });
  };
  pack(factor, depth, width,
       [&](const Tensor& stage) { return constants.hold(tensor::tensor_of(read), stage); },
       {dot.depth(), word});
  factor.value = factor.read;
}

std::optional<std::int64_t> block_of(const Expr& e, const AxisList& depth) {
  if (depth.size() != 1 || !ir::is_constant(depth[0].begin, 0) || !depth[0].extent.constant()) {
    return std::nullopt;
  }
  const Var& k = depth[0].var;
  std::int64_t block = 0;
  const Expr rest = ir::rewrite(arith::simplify(e), [&](const Expr& part) -> Expr {
    if (part->op != Op::div || !ir::equal(part->args[0], k)) return part;
    block = std::gcd(block, part->args[1].constant().value_or(1));
    return Var("block");
  });
  if (ir::uses(rest, k)) return 1;
  return block > 0 ? block : std::max<std::int64_t>(*depth[0].extent.constant(), 1);
}

Expr hold_parameters(const Expr& e, const Factor& factor, const AxisList& depth, int width,
                     Constants& constants) {
  if (factor.axes.size() != 1) return e;
  const auto& [column, first, count] = factor.axes[0];
  const Var& k = depth[0].var;
  return ir::rewrite(e, [&](const Expr& read) {
    if (read->op != Op::read || ir::equal(read, factor.read) || !ir::uses(read, column) ||
        !ir::uses(read, k) || !constants.has(tensor::tensor_of(read)) || tensor::is_gather(read)) {
      return read;
    }
    const auto is_other_axis = [&](const Expr& part) {
      return part->op == Op::variable && !ir::equal(part, column) && !ir::equal(part, k);
    };
    const std::optional<std::int64_t> block = block_of(read, depth);
    // A read under a condition may be out of range elsewhere.
    bool is_guarded = false;
    tensor::rewrite_guarded(e, true, [&](const Expr& part, const Expr& guard) {
      is_guarded |= ir::equal(part, read) && !ir::is_true(guard);
      return part;
    });
    if (!block || is_guarded || ir::contains(read, is_other_axis)) return read;
    const Shape shape{ceil_div(count, width), ceil_div(depth[0].extent, *block), width};
    const Tensor stage = compute("packed", shape, [&](const Index& i) {
      const Expr j = i[0] * width + i[2];
      return select(j < count, ir::substitute(read, {{column, j}, {k, i[1] * *block}}),
                    ir::constant(read->type, 0));
    });
    return constants.hold(tensor::tensor_of(read), stage)(column / width, k / *block,
                                                          column % width);
  });
}

}  // namespace warpfold::ops

#include "schedules/automatic/sweeps/fold.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "arith/simplify.h"
#include "ir/matrix_unit.h"
#include "ir/target_info.h"
#include "ir/words.h"
#include "schedules/tiling/counts.h"
#include "schedules/tiling/multiply_add.h"
#include "tensor/reads.h"
#include "tensor/recurrence.h"

namespace warpfold::ops {
namespace {

using ir::Op;
using tensor::Mask;
using tensor::ReduceAxis;
using tensor::Sweep;
using Values = ir::ExprMap<Expr>;

// Wider sums leave no registers for a total in each of a lane's columns.
constexpr std::int64_t widest_with_lane_totals = 128;

// Until a row has seen a key, its peak is not subtracted.
Expr shift_for(const Expr& peak) { return select(peak > lowest(peak.type()), peak, 0); }

Reducer reducer_of(const Sweep::Peak& peak) {
  const DType type = peak.symbol->type;
  return peak.combiner->single_op(0) == Op::max ? Reducer::max(type) : Reducer::max_number(type);
}

Shape shape_of(const std::vector<ReduceAxis>& axes) {
  Shape shape;
  for (const ReduceAxis& axis : axes) shape.push_back(axis.extent);
  return shape;
}

class Writer {
 public:
  Writer(SweepFold& fold, const Sweep& sweep, const SweepTile& tile, const Target& target)
      : out_(fold), s_(sweep), tile_(tile), target_(target), wide_(sweep.wide_sum()) {
    const int block = target.info().lanes().block_columns();
    if (tile_.unit_type && wide_ != nullptr && s_.sums.size() > 1 &&
        s_.column.extent.constant() >= block &&
        s_.column.extent.constant() <= widest_with_lane_totals) {
      lane_columns_ = block;
    }
    const auto is_even = [](const Sweep::Product& p) {
      return *p.depth.extent.constant() % 2 == 0;
    };
    in_pairs_ = target.math() == Math::bf16 && target.info().dot_unit(s_.type) != nullptr &&
                !tile_.along_keys && tile_.keys % 2 == 0 &&
                std::ranges::all_of(s_.products, is_even);
    if (!s_.peak) return;
    score_ = s_.peak->score;
    // A positive scale does not change which score is the highest, so it can wait for the exponent.
    const bool scales = score_->op == Op::mul && score_->args[1]->op == Op::constant;
    if (tile_.unit_type && scales && score_->args[1]->real > 0) {
      scale_ = score_->args[1];
      score_ = Expr(score_->args[0]);
    }
  }

  void write() {
    std::vector<ReduceAxis> outer = s_.batch;
    outer.insert(outer.end(), s_.parts.begin(), s_.parts.end());
    Shape shape = shape_of(outer);
    if (tile_.parts > 1) shape.push_back(tile_.parts);
    const std::size_t blocks = shape.size();
    shape.insert(shape.end(), {ceil_div(s_.row.extent, tile_.rows), tile_.rows, s_.column.extent});
    out_.tiles = compute("tiles", shape, [&](const Index& i) {
      for (std::size_t d = 0; d < outer.size(); ++d) outer_[outer[d].var] = i[d];
      top_ = i[blocks] * tile_.rows;
      return fold_over_keys(tile_.parts > 1 ? i[blocks - 1] : 0, i[blocks + 1], i[blocks + 2]);
    });
    if (lane_columns_ > 0) add_up_lanes(shape);
    if (!s_.crossing.empty()) add_up_shares();
    if (blocks > s_.batch.size()) merge(part(shape, s_.batch.size(), blocks));
  }

 private:
  // Positions past the end are clamped to the last row or key.
  Expr row_at(const Expr& i) const { return min(top_ + i, s_.row.extent - 1); }
  Expr key_at(const Expr& j) const { return min(first_ + j, s_.key.extent - 1); }
  Expr placed(const Expr& e, Values values = {}) const {
    values.insert(outer_.begin(), outer_.end());
    return ir::substitute(e, values);
  }
  Expr at(const Expr& e, const Expr& j, const Expr& i, Values values = {}) const {
    values.insert({{s_.key.var, key_at(j)}, {s_.row.var, row_at(i)}});
    for (std::size_t p = 0; p < out_.products.size(); ++p)
      values.emplace(s_.products[p].symbol, out_.products[p](j, i));
    return placed(e, values);
  }
  Expr is_shown(const Expr& j, const Expr& i) const {
    Mask mask{first_ + j < s_.key.extent};
    for (const Expr& condition : s_.mask) {
      const bool reads = ir::contains(condition, [&](const Expr& e) {
        return e->op == Op::read && (ir::uses(e, s_.key.var) || ir::uses(e, s_.row.var));
      });
      const Expr here = reads
                            ? at(condition, j, i)
                            : placed(condition, {{s_.key.var, first_ + j}, {s_.row.var, top_ + i}});
      // What a bound reads has been read already, to find the tiles. So it needs no guard.
      const bool is_bound = tensor::visibility({condition}, s_.key, s_.row.var, 0, 0).rest.empty();
      if (is_bound && !reads) {
        mask[0] = mask[0] && here;
      } else {
        mask.push_back(here);
      }
    }
    return tensor::all_of(mask);
  }

  std::int64_t width_of(const ReduceAxis& axis) const {
    return tile_.unit_type ? padded_for_unit(*axis.extent.constant()) : *axis.extent.constant();
  }
  // A GPU keeps a tile in its narrowest type, and a CPU as it is multiplied.
  Expr kept(const Expr& e) const {
    return target_.is_gpu()
               ? cast(tile_.unit_type.value_or(ir::unwidened(e)->type), ir::unwidened(e))
               : cast(s_.type, e);
  }
  static Expr zero_unless(const Expr& condition, const Expr& e) {
    return ir::is_true(condition) ? e : select(condition, e, ir::constant(e->type, 0));
  }
  Expr is_inside(const ReduceAxis& axis, const Expr& index) const {
    return width_of(axis) > *axis.extent.constant() ? index < axis.extent : true;
  }

  // A tile of a factor. Where the products are of pairs, its axis `depth` counts those.
  Tensor factor_tile(const char* name, Shape shape, std::size_t depth, bool in_pairs,
                     const std::function<Expr(const Expr&, const Expr&)>& element) const {
    if (in_pairs) shape[depth] = shape[depth] / 2;
    return compute(name, shape, [&](const Index& i) {
      if (!in_pairs) return element(i[0], i[1]);
      const auto half = [&](int n) {
        const Index at = replaced(i, depth, 2 * i[depth] + n);
        return cast(bf16, element(at[0], at[1]));
      };
      return ir::pack({half(0), half(1)});
    });
  }
  Expr times(const Expr& a, const Expr& b) const {
    return a->type == u32 ? ir::dot(s_.type, a, b) : cast(s_.type, a) * cast(s_.type, b);
  }

  // A tile of a factor that goes with the keys.
  Tensor key_tile(const char* name, const Expr& factor, const ReduceAxis& axis, bool is_value,
                  bool in_pairs) {
    // A gather may have no valid index for a key that nothing sees. And a matrix unit skips no
    // term.
    const bool zeros_hidden = is_value && tile_.unit_type;
    const Expr wanted = zeros_hidden || ir::contains(factor, tensor::is_gather)
                            ? tensor::seen_by_some_row(s_.mask, s_.key, s_.row)
                            : true;
    const auto reads_by_row = [&](const Expr& e) {
      return e->op == Op::read && ir::uses(e, s_.row.var);
    };
    if (zeros_hidden && ir::contains(tensor::all_of(s_.mask), reads_by_row)) {
      out_.seen = compute("seen", {tile_.keys}, [&](Var j) {
        const Var i = reduce_axis("i", min(s_.row.extent - top_, tile_.rows));
        return reduce_max(cast(u8, is_shown(j, i)), i);
      });
    }
    return factor_tile(name, {tile_.keys, width_of(axis)}, is_value ? 0 : 1, in_pairs,
                       [&](const Expr& j, const Expr& d) {
                         const Expr key = tile_.unit_type ? first_ + j : key_at(j);
                         const Values values{{s_.key.var, key}, {axis.var, d}};
                         Expr exists = tile_.unit_type ? key < s_.key.extent : true;
                         if (is_value && in_pairs) exists = first_ + j < s_.key.extent;
                         if (is_value && out_.seen.definition())
                           exists = exists && out_.seen(j) != 0;
                         return zero_unless(
                             arith::both(exists, is_inside(axis, d)),
                             zero_unless(placed(wanted, values), placed(kept(factor), values)));
                       });
  }

  Tuple fold_over_keys(const Expr& part, const Expr& row, const Expr& column) {
    for (const Sweep::Product& product : s_.products) {
      out_.lefts.push_back(factor_tile(
          "rows", {width_of(product.depth), tile_.rows}, 0, in_pairs_,
          [&](const Expr& d, const Expr& i) {
            const Values values{{s_.row.var, row_at(i)}, {product.depth.var, d}};
            return zero_unless(is_inside(product.depth, d), placed(kept(product.left), values));
          }));
    }
    std::vector<Tensor> state;
    Tuple results;
    const auto add_row_state = [&](const char* name, const Expr& start) {
      out_.row_maps.push_back(compute(name, {tile_.rows}, [&](Var) { return start; }));
      return state.emplace_back(out_.row_maps.back())(row);
    };
    if (s_.peak) {
      const Expr peak = add_row_state("peak", lowest(s_.type));
      results.push_back(scale_.defined() ? peak * scale_ : peak);
      out_.symbols.push_back(s_.peak->symbol);
    }
    for (const Sweep::Sum& sum : s_.sums) {
      if (&sum == wide_) {
        out_.sums = compute("sums", {width_of(s_.column), tile_.rows},
                            [&](Var, Var) { return ir::constant(s_.type, 0); });
        results.push_back(state.emplace_back(out_.sums)(column, row));
      } else if (lane_columns_ > 0) {
        out_.lane_totals.push_back(compute("total", {lane_columns_, tile_.rows},
                                           [&](Var, Var) { return ir::constant(s_.type, 0); }));
        results.push_back(state.emplace_back(out_.lane_totals.back())(column % lane_columns_, row));
      } else {
        results.push_back(add_row_state("total", ir::constant(s_.type, 0)));
      }
      out_.symbols.push_back(sum.symbol);
    }
    if (tile_.unit_type && s_.peak && !s_.sums.empty()) {
      const Expr repair = ir::make(Op::fast_exp2, {-add_row_state("excess", ir::constant(f32, 0))});
      for (std::size_t i = 0; i < s_.sums.size(); ++i) {
        if (s_.sums[i].rescales) results[i + 1] = results[i + 1] * repair;
      }
    }

    const auto seen = tensor::visibility(s_.mask, s_.key, s_.row.var, top_, row_at(tile_.rows - 1));
    Expr begin = placed(seen.some.begin) / tile_.keys;
    Expr end = ceil_div(placed(seen.some.end), tile_.keys);
    if (tile_.parts > 1) {
      const Expr each = ceil_div(max(end - begin, 0), tile_.parts);
      begin = begin + part * each;
      end = min(end, begin + each);
    }
    const auto step = [&](const Var& t) {
      first_ = (begin + t) * tile_.keys;
      is_whole_ = placed(seen.all.begin) <= first_ && first_ + tile_.keys <= placed(seen.all.end);
      return next_state(state);
    };
    return fold(state, arith::simplify(max(end - begin, 0)), step, results);
  }

  // The last one's stage is called `name`, and puts its sum through `finish`, if that is given.
  void add_products(const char* name = "product",
                    const std::function<Expr(const Var&, const Var&, Values)>& finish = {}) {
    const Shape shape{tile_.keys, tile_.rows};
    for (std::size_t p = 0; p < s_.products.size(); ++p) {
      const Sweep::Product& product = s_.products[p];
      const bool finishes = finish && p + 1 == s_.products.size();
      const Tensor keys = out_.rights.emplace_back(
          key_tile("keys", product.right, product.depth, false, in_pairs_));
      out_.products.push_back(compute(finishes ? name : "product", shape, [&](Var j, Var i) {
        const Var d = reduce_axis("d", keys.shape()[1]);
        const Expr sum = reduce_sum(times(keys(j, d), out_.lefts[p](d, i)), d);
        return finishes ? finish(j, i, {{product.symbol, sum}}) : sum;
      }));
    }
  }

  // A formula of the products where the mask holds, and `hidden` elsewhere. The last product's
  // stage computes it, unless other formulas need that product too.
  Tensor multiply(const char* name, const Expr& formula, const Expr& hidden, bool is_last_use) {
    const auto reads_tile = [&](const Expr& e) {
      return e->op == Op::read && (ir::uses(e, s_.key.var) || ir::uses(e, s_.row.var));
    };
    // A few rows give their products one at a time, and the rest is done in vectors. A long formula
    // would take a CPU's registers from the product.
    is_last_use = is_last_use && !tile_.along_keys &&
                  (target_.is_gpu() || !ir::contains(formula, ir::is_costly));
    // The mask then costs nothing in the tiles that it does not cut.
    const bool masks_apart = tile_.unit_type && !ir::contains(formula, reads_tile);
    const auto finish = [&](const Var& j, const Var& i, Values values) {
      const Expr value = at(formula, j, i, std::move(values));
      return masks_apart ? value : select(is_shown(j, i), value, hidden);
    };
    const Shape shape{tile_.keys, tile_.rows};
    is_last_use ? add_products(name, finish) : add_products();
    Tensor whole = is_last_use ? out_.products.back()
                               : out_.maps.emplace_back(compute(
                                     name, shape, [&](Var j, Var i) { return finish(j, i, {}); }));
    if (!masks_apart) return whole;
    return out_.masked = compute("masked", shape, [&](Var j, Var i) {
             const auto hide = [&](const Var&, const Tuple& value) {
               return Tuple{select(is_shown(j, i), value[0], hidden)};
             };
             return fold({whole(j, i)}, select(is_whole_, 0, 1), hide)[0];
           });
  }

  // On a matrix unit a weight is about to lose most of its bits, so it is `2^(score * factor -
  // shift)`, with one multiply-add. All of a row's weights are then `2^excess` too large, as the
  // shift is the rounded product of the peak and the factor.
  struct Exponent {
    Expr of(const Expr& score) const { return fma(score, factor, -shift); }

    Expr factor;
    Expr shift;
    Expr excess;
  };

  Exponent exponent_for(const Expr& peak) const {
    const double scale = scale_.defined() ? scale_->real : 1;
    const double factor = scale * std::numbers::log2e;
    // Past this the excess would overflow a half, so a power of two keeps it at 0. Two scores that
    // differ at all are then too far apart for the factor to matter more than their own rounding.
    constexpr double largest_shift = 0x1p28;
    const double power = std::exp2(std::ilogb(scale));
    const Expr top = max_number(peak, std::numeric_limits<float>::lowest() / std::max(power, 1.0));
    Exponent e{select(abs(top) < largest_shift / factor, ir::real_constant(f32, factor),
                      ir::real_constant(f32, power))};
    e.shift = top * e.factor;
    e.excess = e.of(top);
    return e;
  }

  Expr weigh(const Expr& score, const Expr& peak, const Expr& old_excess = {}) const {
    if (!tile_.unit_type) return ir::make(s_.peak->exponential, {score - shift_for(peak)});
    const Expr power = exponent_for(peak).of(score);
    return ir::make(Op::fast_exp2, {old_excess.defined() ? power - old_excess : power});
  }

  std::vector<Tensor> next_state(const std::vector<Tensor>& state) {
    const Expr nothing = ir::constant(s_.type, 0);
    const Shape shape{tile_.keys, tile_.rows};
    const Var j = reduce_axis("j", tile_.keys);
    std::vector<Tensor> next;
    Tensor shares;
    Tensor decay;
    if (s_.peak) {
      const auto has_weight = [](const Sweep::Sum& sum) { return sum.weight.defined(); };
      const Tensor scores =
          multiply("scores", score_, lowest(s_.type), std::ranges::none_of(s_.sums, has_weight));
      const Tensor peak = next.emplace_back(compute("next_peak", {tile_.rows}, [&](Var i) {
        return reduce(reducer_of(*s_.peak), {scores(j, i)}, j, {state[0](i)})[0];
      }));
      out_.row_totals.push_back(peak);
      if (s_.sums.empty()) return next;
      shares = out_.maps.emplace_back(
          compute("shares", shape, [&](Var n, Var i) { return weigh(scores(n, i), peak(i)); }));
      decay = out_.row_maps.emplace_back(compute("decay", {tile_.rows}, [&](Var i) {
        return weigh(state[0](i), peak(i), tile_.unit_type ? state.back()(i) : Expr());
      }));
    }
    for (const Sweep::Sum& sum : s_.sums) {
      const Expr weight = sum.weight.defined() ? sum.weight : cast(s_.type, 1);
      Tensor weights = shares;
      if (!s_.crossing.empty()) {
        weights = weigh_both_ways(weight);
      } else if (!s_.peak) {
        weights = multiply("weights", weight, nothing, true);
      } else if (sum.weight.defined() || !sum.rescales) {
        weights = out_.maps.emplace_back(compute("weights", shape, [&](Var n, Var i) {
          const Expr own = at(weight, n, i);
          return select(is_shown(n, i), sum.rescales ? own * shares(n, i) : own, nothing);
        }));
      }
      const Tensor& before = state[next.size()];
      const Tensor rescale = sum.rescales ? decay : Tensor();
      if (&sum == wide_) {
        next.push_back(add_values(weights, rescale));
        continue;
      }
      if (lane_columns_ > 0) {
        next.push_back(compute("next_total", before.shape(), [&](Var c, Var i) {
          Expr more = weights(c, i);
          for (int first = lane_columns_; first < tile_.keys; first += lane_columns_)
            more = more + weights(first + c, i);
          return added(before(c, i), rescale, i, more);
        }));
        out_.lane_totals.push_back(next.back());
        continue;
      }
      next.push_back(compute("next_total", {tile_.rows}, [&](Var i) {
        return added(before(i), rescale, i, reduce_sum(weights(j, i), j));
      }));
      out_.row_totals.push_back(next.back());
    }
    if (next.size() < state.size()) {
      next.push_back(compute("next_excess", {tile_.rows},
                             [&](Var i) { return exponent_for(next[0](i)).excess; }));
      out_.row_maps.push_back(next.back());
    }
    return next;
  }

  Expr added(const Expr& before, const Tensor& decay, const Var& i, const Expr& more) const {
    return decay.definition() ? multiply_add(before, decay(i), more, target_) : before + more;
  }

  Tensor add_values(const Tensor& weights, const Tensor& decay) {
    const bool skips = !tile_.unit_type && !s_.mask.empty();
    const Tensor& v = out_.values =
        key_tile("values", wide_->value, s_.column, true, in_pairs_ && !skips);
    const Tensor& sums = out_.sums;
    out_.weights = weights;
    if (tile_.unit_type) {
      return out_.next_sums = compute("next_sums", sums.shape(), [&](Var c, Var i) {
               const Var n = reduce_axis("j", tile_.keys);
               const Expr term =
                   cast(s_.type, cast(*tile_.unit_type, weights(n, i))) * cast(s_.type, v(n, c));
               const Expr before = decay.definition() ? sums(c, i) * decay(i) : sums(c, i);
               return reduce(Reducer::sum(s_.type), {term}, n, {before})[0];
             });
    }
    const Expr count = min(s_.key.extent - first_, tile_.keys);
    if (v.type() == u32) {
      const Tensor pairs = out_.maps.emplace_back(
          factor_tile("pairs", weights.shape(), 0, true,
                      [&](const Expr& n, const Expr& i) { return weights(n, i); }));
      return out_.next_sums = compute("next_sums", sums.shape(), [&](Var c, Var i) {
               const Var n = reduce_axis("j", v.shape()[0]);
               return added(sums(c, i), decay, i, reduce_sum(times(v(n, c), pairs(n, i)), n));
             });
    }
    const auto weighted = [&](const Var& c, const Var& i, const Expr& keys, bool one_by_one) {
      const Var n = reduce_axis("j", keys);
      const Expr value = cast(s_.type, v(n, c));
      return reduce_sum((one_by_one ? select(is_shown(n, i), value, 0) : value) * weights(n, i), n);
    };
    if (!skips || tile_.rows == 1 || tile_.along_keys) {
      return out_.next_sums = compute("next_sums", sums.shape(), [&](Var c, Var i) {
               return added(sums(c, i), decay, i, weighted(c, i, count, skips));
             });
    }
    out_.skipping = SkippingSum(v, sums.shape(), count, weighted);
    return out_.next_sums = compute("next_sums", sums.shape(), [&](Var c, Var i) {
             return added(sums(c, i), decay, i, out_.skipping(c, i));
           });
  }

  // One stage computes the weights of the wide sum and of the cross sums, which share their costly
  // parts. Returns the former.
  Tensor weigh_both_ways(const Expr& own) {
    add_products();
    Tuple formulas{own};
    const auto position_of = [&](const Expr& weight) {
      return std::ranges::find_if(formulas, std::bind_front(ir::equal, weight)) - formulas.begin();
    };
    for (const Sweep::CrossSum& cross : s_.crossing) {
      if (position_of(cross.sum.weight) == std::ssize(formulas))
        formulas.push_back(cross.sum.weight);
    }
    const std::vector<Tensor> all = compute("weights", {tile_.keys, tile_.rows}, [&](Var j, Var i) {
      Tuple values;
      for (const Expr& e : formulas) values.push_back(select(is_shown(j, i), at(e, j, i), 0));
      return values;
    });
    for (const Sweep::CrossSum& cross : s_.crossing)
      add_share(cross, all[position_of(cross.sum.weight)]);
    return out_.maps.emplace_back(all[0]);
  }

  void add_share(const Sweep::CrossSum& cross, const Tensor& weights) {
    SweepFold::Cross& out = out_.crossing.emplace_back();
    const std::int64_t columns = *cross.column.extent.constant();
    const std::int64_t width = round_up(columns, target_.vector_bytes() / s_.type.bytes());
    out.values = compute("row_values", {tile_.rows, width}, [&](Var i, Var c) {
      const Values values{{s_.row.var, row_at(i)}, {cross.column.var, c}};
      return zero_unless(width > columns ? c < columns : true,
                         placed(kept(cross.sum.value), values));
    });
    const auto weighted = [&](const Var& j, const Var& c, const Expr& rows, bool one_by_one) {
      const Var i = reduce_axis("i", rows);
      const Expr value = out.values(i, c);
      return reduce_sum(weights(j, i) * (one_by_one ? select(is_shown(j, i), value, 0) : value), i);
    };
    const Shape shape{tile_.keys, width};
    const Expr count = min(s_.row.extent - top_, tile_.rows);
    if (!s_.mask.empty()) out.skipping = SkippingSum(out.values, shape, count, weighted);
    out.share = compute("share", shape, [&](Var j, Var c) {
      Tuple values{s_.mask.empty() ? weighted(j, c, count, false) : out.skipping(j, c)};
      for (const ReduceAxis& axis : s_.batch) values.push_back(placed(axis.var));
      return joined(values, {top_ / tile_.rows % tile_.copies, first_ + j, c});
    })[0];
  }

  // Makes the shares outputs of the fold's steps.
  void add_up_shares() {
    tensor::Definition fold = *out_.tiles[0].definition();
    Tuple& outputs = fold.reduction->values;
    std::size_t position = outputs.size();
    for (const SweepFold::Cross& cross : out_.crossing) outputs.push_back(cross.share(0, 0));
    out_.tiles = {tensor::stage_of(std::move(fold))};
    const Expr keys = ceil_div(s_.key.extent, tile_.keys) * tile_.keys;
    for (SweepFold::Cross& cross : out_.crossing) {
      const Shape shape = joined(shape_of(s_.batch), {tile_.copies, keys, cross.share.shape()[1]});
      cross.totals = tensor::step_totals("totals", shape, out_.tiles[0], position++);
    }
  }

  void add_up_lanes(const Shape& shape) {
    const std::vector<Tensor> steps = out_.tiles;
    out_.steps = steps[0];
    out_.tiles = compute("tiles", shape, [&](const Index& i) {
      Tuple values;
      for (const Tensor& result : steps) values.push_back(result(i));
      for (std::size_t n = 0; n < s_.sums.size(); ++n) {
        if (&s_.sums[n] == wide_) continue;
        const std::size_t place = steps.size() - s_.sums.size() + n;
        const Var lane = reduce_axis("lane", lane_columns_);
        const Shape rows = part(shape, 0, shape.size() - 1);
        out_.totals.push_back(compute("totals", rows, [&](const Index& row) {
          return reduce_sum(steps[place](joined(row, {lane})), lane);
        }));
        values[place] = out_.totals.back()(part(i, 0, rows.size()));
      }
      return values;
    });
  }

  // The same rescaling joins the parts.
  void merge(const Shape& parts) {
    Tuple identity(out_.symbols.size(), ir::constant(s_.type, 0));
    if (s_.peak) identity[0] = lowest(s_.type);
    const auto combine = [&](const Tuple& a, const Tuple& b) {
      Tuple both;
      if (s_.peak) both.push_back(ir::make(*s_.peak->combiner->single_op(0), {a[0], b[0]}));
      for (const Sweep::Sum& sum : s_.sums) {
        const auto share = [&](const Tuple& side) {
          const Expr& own = side[both.size()];
          if (!sum.rescales) return own;
          return own * ir::make(s_.peak->exponential, {side[0] - shift_for(both[0])});
        };
        both.push_back(share(a) + share(b));
      }
      return both;
    };
    const Shape shape = joined(shape_of(s_.batch), {s_.row.extent, s_.column.extent});
    out_.merged = compute("merged", shape, [&](const Index& i) {
      const std::size_t row = s_.batch.size();
      std::vector<Var> axes;
      for (const Expr& count : parts) axes.push_back(reduce_axis("part", count));
      const Index place = joined(joined(part(i, 0, row), {axes.begin(), axes.end()}),
                                 {i[row] / tile_.rows, i[row] % tile_.rows, i[row + 1]});
      Tuple values;
      for (const Tensor& tile : out_.tiles) values.push_back(tile(place));
      return reduce(Reducer(identity, combine, Symmetry::commutative), values, axes);
    });
  }

  SweepFold& out_;
  const Sweep& s_;
  const SweepTile tile_;
  const Target& target_;
  const Sweep::Sum* const wide_;
  int lane_columns_ = 0;   // Of `lane_totals`, or 0 if there are none.
  bool in_pairs_ = false;  // Whether a CPU rounds the factors to bf16, two to a word.
  Expr score_;
  Expr scale_;  // That the scores lack, if any.
  Values outer_;
  Expr top_;       // The tile's first row.
  Expr first_;     // Its first key.
  Expr is_whole_;  // Whether the mask shows all of it.
};

}  // namespace

std::int64_t padded_for_unit(std::int64_t width) { return round_up(width, width <= 16 ? 16 : 32); }

SweepFold::SweepFold(const Sweep& sweep, const SweepTile& tile, const Target& target)
    : copies(tile.copies), tile_rows(tile.rows), along_keys(tile.along_keys) {
  Writer(*this, sweep, tile, target).write();
}

ir::ExprMap<Expr> SweepFold::results_at(const Index& place) const {
  const Expr& row = place[place.size() - 2];
  const Index in_tiles =
      joined(part(place, 0, place.size() - 2), {row / tile_rows, row % tile_rows, place.back()});
  Values results;
  for (std::size_t i = 0; i < symbols.size(); ++i)
    results[symbols[i]] = merged.empty() ? tiles[i](in_tiles) : merged[i](place);
  return results;
}

}  // namespace warpfold::ops

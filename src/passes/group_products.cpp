#include "passes/group_products.h"

#include <optional>

#include "arith/simplify.h"

namespace warpfold::passes {
namespace {

using arith::Polynomial;

constexpr int most_columns = 256;
constexpr int column_unit = 16;

// The part of a factor that one instruction takes, if it lies as the unit expects: in the rows of a
// swizzle, from the start of its pattern. Each warp's part follows the last by `per_warp` rows.
std::optional<ir::GroupFactor> describe(const FragmentWriter& writer, const Var& own_group,
                                        const Factor& factor, int first_outer, int extent,
                                        int per_warp, int first_step, int depth) {
  const Expr& load = factor.value;
  if (load->op != ir::Op::load || load->buffer->swizzle.row_bytes == 0 ||
      load->buffer->swizzle.rotates || load->buffer->alignment < load->buffer->swizzle.period() ||
      !ir::is_true(load->args[1])) {
    return std::nullopt;
  }
  const int warps = writer.target.group_warps;
  const int bytes = load->type.bytes();
  const int width = load->buffer->swizzle.row_bytes / bytes;
  const Var group("group");
  const Var warp("warp");
  const Var outer("outer");
  const Var step("step");
  arith::Facts facts = writer.facts;
  const std::int64_t groups = (facts.range(ir::thread_index(2)).high + 1) / warps;
  facts.bind(group, 0, groups);
  facts.bind(warp, 0, warps);
  facts.bind(outer, 0, extent);
  facts.bind(step, 0, depth);
  const Expr index = ir::substitute(load->args[0], {{ir::thread_index(2), group * warps + warp},
                                                    {factor.outer, first_outer + outer},
                                                    {writer.product.step, first_step + step}});
  const auto at = [&](int line) {
    const ir::ExprMap<Expr> place{{warp, per_warp > 0 ? line / per_warp : 0},
                                  {outer, per_warp > 0 ? line % per_warp : line},
                                  {step, 0}};
    return arith::simplify(ir::substitute(index, place), facts);
  };
  const Expr first = at(0);
  const Polynomial start = Polynomial::of(first);
  const std::int64_t period = load->buffer->swizzle.period() / bytes;
  const std::int64_t in_row = arith::floor_mod(start.constant, period);
  if (facts.divisor(start - in_row) % period != 0) return std::nullopt;

  ir::GroupFactor result{
      .buffer = load->buffer,
      .first = ir::substitute(first, {{group, cast(index_type, own_group) % groups}})};
  const Expr line = warp * per_warp + outer;
  if (in_row + depth <= width && in_row % depth == 0 &&
      arith::proves(index - first == line * width + step, facts)) {
    return result;
  }
  const bool has_panels = (warps - 1) * per_warp + extent > width;
  const std::int64_t panel =
      has_panels ? ir::as_integer(arith::simplify(at(width) - first, facts)).value_or(0) : period;
  result.along_depth = false;
  result.panel_bytes = static_cast<int>(panel) * bytes;
  const Expr expected = line / width * panel + step * width + line % width;
  const bool transposes = bytes == 2 && in_row == 0 && panel > 0 && panel % period == 0;
  return transposes && arith::proves(index - first == expected, facts) ? std::optional(result)
                                                                       : std::nullopt;
}

}  // namespace

ir::Stmt pin(const ir::GroupRules& rules, const ir::Buffer& registers) {
  const Expr all = run_of(0, static_cast<int>(registers->size->integer));
  return ir::Store{registers, all, rules.pinned(ir::load(registers, all))};
}

bool multiply_in_group(FragmentWriter& writer, const ir::GroupRules& rules, const Var& own_group,
                       const ir::MatrixUnit& unit, const Factor& left, const Factor& right,
                       const ir::Buffer& sums, bool may_stay) {
  const int depth = writer.product.depth;
  if (right.extent > most_columns || right.extent % column_unit != 0) return false;
  std::vector<ir::GroupFactor> rights;
  for (int step = 0; step < depth; step += unit.depth) {
    const auto described = describe(writer, own_group, right, 0, right.extent, 0, step, unit.depth);
    if (!described) return false;
    rights.push_back(*described);
  }

  const int blocks = left.extent / left.block;
  const int sums_each = static_cast<int>(sums->size->integer) / blocks;
  const int left_each = 1 << unit.left_layout.element_bits.size();
  ir::Block products;
  ir::Block pins{pin(rules, sums)};
  for (int step = 0; step < depth; step += unit.depth) {
    ir::Buffer fragments;
    for (int block = 0; block < blocks; ++block) {
      auto rows = describe(writer, own_group, left, block * left.block, left.block, left.block,
                           step, unit.depth);
      if (!rows) {
        if (!fragments)
          pins.push_back(pin(rules, fragments = writer.load(left, unit.left_layout, step)));
        rows = {.fragment = ir::load(fragments, run_of(block * left_each, left_each))};
      }
      const Expr own = run_of(block * sums_each, sums_each);
      products.emplace_back(ir::Store{
          sums, own, rules.multiply(unit, ir::load(sums, own), *rows, rights[step / unit.depth])});
    }
  }
  // Fragments would be overwritten while the unit still reads them.
  const bool stays = may_stay && pins.size() == 1;
  for (const ir::Block& part : {pins, rules.begin, products, rules.commit})
    ir::append(writer.out, part);
  if (!stays) ir::append(writer.out, {ir::Wait{ir::Wait::For::products, 0}, pin(rules, sums)});
  return true;
}

}  // namespace warpfold::passes

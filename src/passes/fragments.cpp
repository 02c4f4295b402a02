#include "passes/fragments.h"

#include <algorithm>
#include <bit>
#include <span>

#include "arith/simplify.h"

namespace warpfold::passes {
namespace {

using ir::Op;
using Offset = ir::FragmentLayout::Offset;

constexpr int widest_load = 16;

int bits_of(int count) { return std::countr_zero(static_cast<unsigned>(count)); }

// The sum of `bits[i].*axis` over the bits that are set in `index`.
Expr sum_over_bits(const Expr& index, std::span<const Offset> bits, int Offset::* axis) {
  Expr sum = 0;
  for (std::size_t first = 0, end = 0; first < bits.size(); first = end) {
    for (end = first + 1; end < bits.size() && bits[end].*axis == 2 * (bits[end - 1].*axis);) ++end;
    sum = sum + index / (1 << first) % (1 << (end - first)) * (bits[first].*axis);
  }
  return sum;
}

// How many of the first bits count neighbouring elements, in the direction of the first.
std::size_t run_bits(std::span<const Offset> bits) {
  if (bits.empty() || bits[0].outer + bits[0].depth != 1) return 0;
  std::size_t count = 1;
  while (count < bits.size() &&
         bits[count] == Offset{bits[0].outer << count, bits[0].depth << count})
    ++count;
  return count;
}

// The offsets of a lane's bits in a tile of sums, whose columns are a left factor's depth.
std::vector<Offset> lane_bits_of(const ir::LaneLayout& lanes) {
  std::vector<Offset> rows;
  std::vector<Offset> columns;
  for (int lane = 1; lane < lanes.row_lanes; lane *= 2) rows.push_back({lane, 0});
  for (int lane = 1; lane < lanes.column_lanes; lane *= 2) columns.push_back({0, lane * lanes.run});
  rows.insert(lanes.rows_first ? rows.end() : rows.begin(), columns.begin(), columns.end());
  return rows;
}

}  // namespace

Expr run_of(std::int64_t first, int count) {
  return count == 1 ? Expr(first) : ir::ramp(first, 1, count);
}

Expr same_in_warp(const Expr& value) {
  return ir::make(Op::shuffle_index, {cast(u32, value), ir::constant(i32, 0)});
}

bool lanes_hold(const ir::LaneLayout& lanes, const ir::FragmentLayout& left) {
  return left.lane_bits == lane_bits_of(lanes);
}

bool lanes_can_give(const ir::LaneLayout& lanes, const ir::FragmentLayout& left) {
  std::vector<Offset> rows = lane_bits_of(lanes);
  for (Offset& bit : rows) bit.depth = 0;
  return lanes_hold(lanes, left) || left.lane_bits == rows;
}

ir::Buffer FragmentWriter::local(const std::string& suffix, DType type, std::int64_t size) {
  return function_.allocations.emplace_back(ir::make_buffer(
      {product.sums->name + suffix, type, ir::Scope::local, size, target.vector_bytes}));
}

Expr FragmentWriter::element(const Factor& factor, const Expr& outer, const Expr& step) {
  const ir::LaneLayout& lanes = product.lanes;
  const auto at = [&](const Expr& depth) {
    return arith::simplify(
        ir::substitute(factor.value, {{factor.outer, outer}, {product.step, depth}}), facts);
  };
  const auto constant = ir::as_integer(arith::simplify(step, facts));
  if (!factor.in_lanes || !constant || lanes.column_lanes == 1) return at(step);
  // Each lane offers its own element of the block, and takes that of the lane that has this step.
  const std::int64_t holder = *constant / lanes.run % lanes.column_lanes;
  const Expr own = at(step + (lanes.column_lane() - holder) * lanes.run);
  const Expr source = lanes.rows_first ? lanes.row_lane() + holder * lanes.row_lanes
                                       : lanes.row_lane() * lanes.column_lanes + holder;
  const DType type = own->type;
  const DType bits{DType::Kind::uint, type.bits};
  const auto fetched = [&](const Expr& word) {
    return cast(bits, ir::make(Op::shuffle_index, {cast(u32, word), cast(i32, source)}));
  };
  const Expr whole = bitcast(bits, own);
  Var name("passed", type);
  out.emplace_back(
      ir::Let{name, bitcast(type, type.bits < 64 ? fetched(whole)
                                                 : fetched(whole) | fetched(whole >> 32) << 32)});
  return name;
}

FragmentWriter::Position FragmentWriter::lane_position(const std::vector<Offset>& lane_bits,
                                                       Offset start) const {
  const std::span bits(lane_bits);
  const int in_x = bits_of(function_.threads[0]);
  const auto along = [&](int Offset::* axis) {
    return sum_over_bits(ir::thread_index(0), bits.first(in_x), axis) +
           sum_over_bits(ir::thread_index(1), bits.subspan(in_x), axis) + start.*axis;
  };
  return {along(&Offset::outer), along(&Offset::depth)};
}

ir::Buffer FragmentWriter::load(const Factor& factor, const ir::FragmentLayout& layout, int step) {
  const int blocks = factor.extent / factor.block;
  const int count = blocks << layout.element_bits.size();
  ir::Buffer fragment =
      local(ir::equal(factor.outer, product.row) ? "_left" : "_right", factor.value->type, count);
  // The blocks follow one another, so their number is more bits of an element's position.
  std::vector<Offset> all_bits = layout.element_bits;
  for (int block = 1; block < blocks; block *= 2) all_bits.push_back({block * factor.block, 0});
  const std::vector<Offset> whole_bits(all_bits.begin(), all_bits.begin() + bits_of(count));
  for (int first = 0, done = 0; first < count; first += done) {
    Offset start{0, step};
    for (std::size_t bit = 0; bit < all_bits.size(); ++bit) {
      if ((first >> bit & 1) != 0)
        start = {start.outer + all_bits[bit].outer, start.depth + all_bits[bit].depth};
    }
    // A load covers an aligned group of elements.
    const std::vector<Offset> free_bits(whole_bits.begin(),
                                        whole_bits.begin() + bits_of(first | count));
    std::vector<Offset> bits = layout.lane_bits;
    bits.insert(bits.end(), free_bits.begin(), free_bits.end());
    done = 0;
    for (const ir::MatrixLoad& way : target.matrix_loads) {
      if (done == 0) done = load_together(factor, way, bits, start, fragment, first);
    }
    if (done == 0) done = load_alone(factor, layout.lane_bits, free_bits, start, fragment, first);
  }
  return fragment;
}

int FragmentWriter::load_together(const Factor& factor, const ir::MatrixLoad& way,
                                  const std::vector<Offset>& bits, Offset start,
                                  const ir::Buffer& fragment, int first) {
  const Expr& load = factor.value;
  if (factor.in_lanes || load->op != Op::load || load->buffer->scope != ir::Scope::shared ||
      !ir::is_true(load->args[1]) || load->type.bytes() != way.element_bytes ||
      bits.size() < way.source_bits.size()) {
    return 0;
  }
  std::vector<Offset> source(way.source_bits.size());
  for (std::size_t bit = 0; bit < source.size(); ++bit) source[way.source_bits[bit]] = bits[bit];
  const std::vector<Offset> run(source.begin() + bits_of(target.warp_size), source.end());
  source.resize(bits_of(target.warp_size));
  const int count = 1 << run.size();
  if (run_bits(run) != run.size() || load->buffer->alignment < count * way.element_bytes) return 0;

  const Var along("along");
  arith::Facts inside = facts;
  inside.bind(along, 0, count);
  const auto [outer, step] = lane_position(source, start);
  const Expr index = ir::substitute(load->args[0], {{factor.outer, outer + along * run[0].outer},
                                                    {product.step, step + along * run[0].depth}});
  const Expr base = arith::simplify(index - along, inside);
  if (ir::uses(base, along) || facts.divisor(arith::Polynomial::of(base)) % count != 0) return 0;
  out.emplace_back(
      ir::Store{fragment, run_of(first, count),
                ir::call(way.instruction, load->type, {ir::address(load->buffer, base)}, count)});
  return count;
}

int FragmentWriter::load_alone(const Factor& factor, const std::vector<Offset>& lane_bits,
                               const std::vector<Offset>& element_bits, Offset start,
                               const ir::Buffer& fragment, int first) {
  const auto [outer, step] = lane_position(lane_bits, start);
  const bool from_other_lanes = factor.in_lanes && lane_bits != lane_bits_of(product.lanes);
  const int count = from_other_lanes ? 1
                                     : std::min(1 << run_bits(element_bits),
                                                widest_load / fragment->type.bytes());
  if (count == 1) {
    const Expr value = element(factor, outer, step);
    out.emplace_back(ir::Store{fragment, first, value});
    return 1;
  }
  const Var along("along");
  const Expr value =
      element(factor, outer + along * element_bits[0].outer, step + along * element_bits[0].depth);
  out.emplace_back(ir::For{
      along, 0, count, ir::LoopKind::vectorized, {ir::Store{fragment, first + along, value}}});
  return count;
}

}  // namespace warpfold::passes

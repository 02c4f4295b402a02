// An allreduce is at most three steps: each warp combines its piece of the group, the pieces meet
// in shared memory, and every thread combines them in the same order. docs/allreduce.md has
// pictures.
#include <algorithm>
#include <bit>

#include "passes/passes.h"
#include "passes/thread_group.h"

namespace warpfold::passes {
namespace {

using ir::Op;

// Up to this many pieces, reading them all is cheaper than another round of shuffles.
constexpr int most_pieces_read_serially = 8;

// The target's own instruction for each value, if it has one for all of them.
std::optional<Tuple> native_reduction(CollectiveWriter& out, const Tuple& values) {
  const ir::Combiner& combiner = out.combiner();
  Tuple reduced;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto op = combiner.single_op(i);
    const DType type = values[i]->type;
    if (std::ranges::none_of(out.target().warp_reductions, [&](const auto& native) {
          return native.op == op && native.type == type;
        })) {
      return std::nullopt;
    }
    reduced.push_back(ir::make({.op = Op::warp_reduce,
                                .type = type,
                                .args = {values[i]},
                                .integer = static_cast<int>(*op)}));
  }
  return out.name(std::move(reduced));
}

// Leaves the piece's total in all its members. Two partners combine the same operands in opposite
// orders, so this needs a bitwise symmetric combiner.
Tuple butterfly(CollectiveWriter& out, const ThreadGroup& group, Tuple values) {
  if (group.width() == group.warp_size) {
    if (auto reduced = native_reduction(out, values)) return *reduced;
  }
  // Any lane of the other half would do. The mirror image is the one that is cheapest to reach.
  for (int span = 2; span <= group.width(); span *= 2) {
    values = out.combine(values, out.shuffle(Op::shuffle_xor, values, (span - 1) * group.stride));
  }
  return values;
}

// Leaves the piece's total, combined in order, in its first member.
Tuple gather_down(CollectiveWriter& out, const ThreadGroup& group, Tuple values) {
  for (int ranks = 1; ranks < group.width(); ranks *= 2) {
    const Tuple later = out.shuffle(Op::shuffle_down, values, ranks * group.stride);
    // In an aligned piece, a member with no such neighbour no longer matters to the first.
    values = out.choose(group.is_aligned() ? true : group.has_neighbour(ranks),
                        out.combine(values, later), values);
  }
  return values;
}

Tuple allreduce(CollectiveWriter& out, const ThreadGroup& group, Tuple values);

// `count` consecutive pieces, in order.
Tuple combine_pieces(CollectiveWriter& out, const CollectiveWriter::PieceReader& read,
                     const Expr& first, int count) {
  if (count == 1) return read(first);
  const Tuple earlier = combine_pieces(out, read, first, count / 2);
  return out.combine(earlier, combine_pieces(out, read, first + count / 2, count - count / 2));
}

Tuple across_warps(CollectiveWriter& out, const ThreadGroup& group, const Tuple& values) {
  const auto read = out.exchange(group, values, !group.has_neighbour(-1));
  const int pieces = group.most_pieces();
  const bool owns_warps = group.stride == 1 && group.is_aligned();
  if (pieces <= most_pieces_read_serially || !owns_warps)
    return combine_pieces(out, read, 0, pieces);

  // Each warp shares the pieces out among its lanes and reduces again.
  const int per_lane = (pieces + group.warp_size - 1) / group.warp_size;
  ThreadGroup lanes = group;
  lanes.size = static_cast<int>(std::bit_ceil<unsigned>((pieces + per_lane - 1) / per_lane));
  return allreduce(out, lanes, combine_pieces(out, read, lanes.rank() * per_lane, per_lane));
}

Tuple allreduce(CollectiveWriter& out, const ThreadGroup& group, Tuple values) {
  const bool everywhere = group.is_aligned() && out.combiner().symmetry == Symmetry::bitwise;
  values = everywhere ? butterfly(out, group, std::move(values))
                      : gather_down(out, group, std::move(values));
  if (!group.fits_one_warp()) return across_warps(out, group, values);
  if (everywhere) return values;
  return out.shuffle(Op::shuffle_index, values, group.lane() - group.rank() * group.stride);
}

}  // namespace

ir::Function lower_thread_allreduce(ir::Function function, const Context& context) {
  return CollectiveWriter::replace(
      std::move(function), context, /*scans=*/false,
      [](CollectiveWriter& out, const ir::Collective& collective, const auto& groups) {
        Tuple values = out.name(collective.values);
        for (const ThreadGroup& group : groups) values = allreduce(out, group, std::move(values));
        out.define(collective.totals, values);
      });
}

}  // namespace warpfold::passes

// A scan follows the steps of an allreduce: each warp scans its piece of the group, the pieces'
// totals meet in shared memory, and every thread adds those before its own.
#include "passes/passes.h"
#include "passes/thread_group.h"

namespace warpfold::passes {
namespace {

using ir::Op;

struct Scanned {
  Tuple prefix;  // Over the earlier members.
  Tuple total;
};

// The values so many ranks earlier in this piece, or the identity.
Tuple from_earlier(CollectiveWriter& out, const ThreadGroup& group, const Tuple& values,
                   int ranks) {
  if (ranks >= group.width()) return out.combiner().identity;
  return out.choose(group.has_neighbour(-ranks),
                    out.shuffle(Op::shuffle_up, values, ranks * group.stride),
                    out.combiner().identity);
}

Scanned scan(CollectiveWriter& out, const ThreadGroup& group, Tuple values) {
  for (int ranks = 1; ranks < group.width(); ranks *= 2) {
    values = out.combine(from_earlier(out, group, values, ranks), values);
  }
  const Tuple prefix = from_earlier(out, group, values, 1);
  if (group.fits_one_warp()) {
    const Expr last = group.lane() + (group.size - 1 - group.rank()) * group.stride;
    return {prefix, out.shuffle(Op::shuffle_index, values, last)};
  }

  const auto read = out.exchange(group, values, !group.has_neighbour(1));
  Tuple before = out.combiner().identity;
  Tuple total = read(0);
  for (int piece = 1; piece < group.most_pieces(); ++piece) {
    before = out.choose(group.piece() == piece, total, before);
    total = out.combine(total, read(piece));
  }
  return {out.combine(before, prefix), total};
}

}  // namespace

ir::Function lower_thread_scan(ir::Function function, const Context& context) {
  return CollectiveWriter::replace(
      std::move(function), context, /*scans=*/true,
      [](CollectiveWriter& out, const ir::Collective& collective, const auto& groups) {
        Scanned result{out.combiner().identity, out.name(collective.values)};
        for (const ThreadGroup& group : groups) {
          const Scanned outer = scan(out, group, result.total);
          result = {
              &group == groups.data() ? outer.prefix : out.combine(outer.prefix, result.prefix),
              outer.total};
        }
        out.define(collective.prefixes, result.prefix);
        out.define(collective.totals, result.total);
      });
}

}  // namespace warpfold::passes

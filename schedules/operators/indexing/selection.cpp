#include "schedules/operators/indexing/selection.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "schedules/tiling/counts.h"
#include "tensor/index.h"

namespace warpfold::ops {
namespace {

using Kind = SelectionStage::Kind;

// Ranking costs the square of a list's length, and each list has a fixed cost too. So a list is
// dealt into groups only if it is longer than this, and than so many times k.
constexpr std::int64_t short_list = 64;
constexpr std::int64_t least_shrinkage = 6;
// Longer lists are ranked in runs, which are then merged.
constexpr std::int64_t longest_ranked = 640;
constexpr std::int64_t run_length = 128;
// A sort marks how far the two runs of a merge have got at this interval, if they are this long.
constexpr std::int64_t mark_gap = 16;
constexpr std::int64_t shortest_marked = 1024;
// Lists are multiples of this where they can be, so that vectors are whole.
constexpr std::int64_t multiple = 8;
// With no bound, the stages suit the first length and are right up to the second.
constexpr std::int64_t usual_length = std::int64_t{1} << 20;
constexpr std::int64_t longest_merged = std::int64_t{1} << 36;
// A sort with a bound above this sizes its stages by the row's own length, and not by the bound.
constexpr std::int64_t longest_padded = 1024;

std::int64_t rounded_up(std::int64_t count) { return round_up(count, multiple); }

// At least `wanted`, and a divisor of the length if one is near, which spares the tail its guard.
std::int64_t even_groups(std::int64_t length, std::int64_t wanted) {
  const std::int64_t least = rounded_up(wanted);
  for (std::int64_t groups = least; groups * 4 <= least * 5; groups += multiple) {
    if (length % groups == 0) return groups;
  }
  return least;
}

Tuple choose(const Expr& condition, Tuple a, const Tuple& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = select(condition, a[i], b[i]);
  return a;
}

Tuple read(const std::vector<Tensor>& tensors, Index row, const Expr& place) {
  row.push_back(place);
  Tuple values;
  for (const Tensor& tensor : tensors) values.push_back(tensor(row));
  return values;
}

Expr place_in(const Tensor& places, const Index& row, const Expr& rank) {
  return max(cast(index_type, read({places}, row, rank)[0]), 0);
}

// Its entries are (key, position in the row), so no two are equal. Past its end, and at some places
// inside it, there are blanks, which every entry beats.
struct List {
  std::function<Tuple(const Index& row, const Expr& place)> entry;
  Expr length;            // Of the places at which `entry` may be called.
  std::int64_t expected;  // With a bound on the row, a bound on that.
  Kind kind;              // Of a stage that would copy it.
  bool is_stored = false;
};

class Selector {
 public:
  Selector(const SelectionPlan& plan, std::vector<SelectionStage>& stages)
      : plan_(plan),
        k_(plan.k),
        narrow_(plan.longest && *plan.longest < std::numeric_limits<std::int32_t>::max() / 2),
        position_type_(narrow_ ? i32 : i64),
        place_type_(narrow_ ? u32 : u64),
        stages_(stages) {
    const DType key = plan.key(Index(plan.rows.size(), 0), 0).type();
    blank_ = {lowest(key) + (plan.spares_lowest_keys ? 1 : 0), highest(position_type_)};
  }

  Tensor run() {
    const auto entry = [&](const Index& row, const Expr& place) {
      return Tuple{plan_.key(row, place), cast(position_type_, place)};
    };
    const std::int64_t expected = std::max(plan_.longest.value_or(usual_length), k_);
    const List row{entry, plan_.length, expected, Kind::stream};
    return plan_.sorts ? in_order(row) : best_of(row, plan_.groups);
  }

 private:
  Expr beats(const Tuple& a, const Tuple& b) const {
    if (plan_.spares_lowest_keys) return a[0] > b[0] - cast(b[0].type(), a[1] < b[1]);
    return a[0] > b[0] || (a[0] == b[0] && a[1] < b[1]);
  }

  Tuple at(const List& list, const Index& row, const Expr& place) const {
    return choose(place < list.length, list.entry(row, place), blank_);
  }

  // The same with no branch, for places that depend on the data.
  Tuple fetch(const List& list, const Index& row, const Expr& place) const {
    const Tuple entry = list.entry(row, min(place, list.length - 1));
    const Expr inside = place < list.length;
    return {min(entry[0], select(inside, highest(blank_[0].type()), blank_[0])),
            max(entry[1], select(inside, 0, blank_[1]))};
  }

  // A stage's size: a constant, unless the row has no bound or is a long one to sort.
  Expr room(const Expr& length, std::int64_t expected) const {
    return plan_.longest && (!plan_.sorts || *plan_.longest <= longest_padded) ? expected : length;
  }

  template <class Body>
  std::vector<Tensor> stage(const std::string& name, Kind kind, const Expr& size,
                            const Body& body) {
    Shape shape = plan_.rows;
    shape.push_back(size);
    std::vector<Tensor> tensors = compute(name, shape, [&](const Index& i) -> Tuple {
      return body(Index(i.begin(), i.end() - 1), i.back());
    });
    stages_.push_back({tensors, kind});
    return tensors;
  }

  static List list_of(const std::vector<Tensor>& tensors, std::int64_t expected) {
    const auto entry = [=](const Index& row, const Expr& i) { return read(tensors, row, i); };
    return {entry, tensors[0].shape().back(), expected, Kind::stream, true};
  }

  List stored(const List& list, const Expr& length, std::int64_t expected) {
    const auto copy = [&](const Index& row, const Expr& i) { return at(list, row, i); };
    return list_of(stage("entries", list.kind, room(length, expected), copy), expected);
  }

  // The places of a list's k best. A blank's is past the end.
  Tensor best_of(const List& list, std::int64_t given_groups = 0) {
    const std::int64_t limit = std::max(short_list, least_shrinkage * k_);
    if (list.expected <= limit && given_groups == 0) {
      if (list.expected > longest_ranked) return merged(list);
      const List whole =
          list.is_stored ? list : stored(list, list.length, rounded_up(list.expected));
      return ranked(whole, std::nullopt, k_);
    }
    // Each list that is ranked in the end shrinks this one by the same factor.
    const auto per_winner = [&](std::int64_t length) {
      return std::log(static_cast<double>(length) / static_cast<double>(k_));
    };
    const double lists = std::max(std::ceil(per_winner(list.expected) / per_winner(limit)), 2.0);
    const double share = (plan_.groups > 0 ? std::floor(lists / 2) : std::ceil(lists / 2)) / lists;
    const auto wanted = static_cast<std::int64_t>(static_cast<double>(k_) *
                                                  std::exp(per_winner(list.expected) * share));
    const std::int64_t groups =
        even_groups(list.expected, given_groups > 0 ? given_groups : wanted);
    const List leaders = leaders_of(list, groups);
    const Tensor winners = best_of(leaders);

    const auto place_of = [&](const Index& row, const Expr& candidate) {
      const Expr group = place_in(winners, row, candidate % k_);
      return select(group < leaders.length, candidate / k_ * groups + group, list.length);
    };
    const std::int64_t count = rounded_up(divide_up(list.expected, groups) * k_);
    List candidates{
        [&](const Index& row, const Expr& c) { return fetch(list, row, place_of(row, c)); },
        room(ceil_div(list.length, groups) * k_, count), count, Kind::deal};
    if (plan_.groups == 0) candidates = stored(candidates, candidates.length, count);
    const Tensor chosen = best_of(candidates);
    return stage("places", Kind::fetch, k_, [&](const Index& row, const Expr& rank) {
      const Expr candidate = place_in(chosen, row, rank);
      const Expr place =
          select(candidate < candidates.length, place_of(row, candidate), list.length);
      return Tuple{cast(place_type_, place)};
    })[0];
  }

  // The best of each group. A group's members are `groups` apart.
  List leaders_of(const List& list, std::int64_t groups) {
    // Selects of the running value would become masked stores, which some CPUs are slow at.
    const auto better = [&](const Tuple& a, const Tuple& b) {
      const auto unless = [&](const Expr& beaten, const Expr& position) {
        return cast(place_type_, position) | -cast(place_type_, beaten);
      };
      const Expr position = min(unless(b[0] > a[0], a[1]), unless(a[0] > b[0], b[1]));
      return Tuple{max(a[0], b[0]), cast(position_type_, position)};
    };
    const Reducer reducer(blank_, better, Symmetry::bitwise);
    const auto lead = [&](const Index& row, const Expr& group) {
      const Var member = reduce_axis("member", ceil_div(list.length, groups));
      return reduce(reducer, at(list, row, member * groups + group), member);
    };
    return list_of(stage("leaders", Kind::lead, room(min(list.length, groups), groups), lead),
                   groups);
  }

  // The places of the `kept` best in a stored list, or in each of the runs that make it up.
  Tensor ranked(const List& list, std::optional<std::int64_t> run, std::int64_t kept) {
    const Expr length = run ? *run : list.length;
    // An entry's rank is in the upper half of a word, and its place in the run below that.
    const int half = place_type_.bits / 2;
    const auto count = [&](const Index& row, const Expr& i) {
      const Var j = reduce_axis("j", length);
      const Expr first = run ? i / *run * *run : 0;
      const Expr ahead = beats(list.entry(row, first + j), list.entry(row, i));
      return Tuple{(reduce_sum(cast(place_type_, ahead), j) << half) +
                   cast(place_type_, i - first)};
    };
    const Tensor ranks = stage("ranks", Kind::count, list.length, count)[0];
    // Lower ranks wrap round. Blanks share a rank, so later ranks may have no entry.
    const auto pick = [&](const Index& row, const Expr& i) {
      const Var j = reduce_axis("j", length);
      const Expr first = run ? i / kept * *run : 0;
      const Expr rank = cast(place_type_, run ? i % kept : i) << half;
      const Expr place = reduce_min(read({ranks}, row, first + j)[0] - rank, j);
      const Expr found = place < cast(place_type_, length);
      return Tuple{select(found, place + cast(place_type_, first), cast(place_type_, list.length))};
    };
    return stage("best", Kind::count, run ? list.length / *run * kept : kept, pick)[0];
  }

  // The `kept` best entries of each run, in order. With `with_places`, each is followed by its
  // place.
  std::vector<Tensor> sorted_runs(const List& list, const Expr& runs, std::int64_t kept,
                                  bool with_places) {
    const List padded =
        stored(list, runs * run_length, divide_up(list.expected, run_length) * run_length);
    const Tensor places = ranked(padded, run_length, kept);
    return stage("sorted", Kind::fetch, runs * kept, [&](const Index& row, const Expr& i) {
      const Expr place = place_in(places, row, i);
      Tuple entry = fetch(padded, row, place);
      if (with_places) entry.push_back(cast(place_type_, place));
      return entry;
    });
  }

  Expr runs_in(const List& list) const {
    return room(ceil_div(list.length, run_length), divide_up(list.expected, run_length));
  }

  Tensor merged(const List& list) {
    Expr runs = runs_in(list);
    std::int64_t length = std::min(run_length, k_);
    std::vector<Tensor> sorted = sorted_runs(list, runs, length, /*with_places=*/true);
    const std::int64_t longest = plan_.longest ? list.expected : longest_merged;
    for (std::int64_t covered = run_length; covered < longest; covered *= 2) {
      const std::int64_t longer = std::min(2 * length, k_);
      const Expr pairs = ceil_div(runs, 2);
      sorted = stage("merged", Kind::merge, pairs * longer, [&](const Index& row, const Expr& i) {
        const Pair pair{sorted, row, i / longer * 2, length};
        const Expr rank = i % longer;
        const auto [entry, is_second] = entry_of(pair, rank, from_first(pair, rank, 0, length));
        return choose(is_second && pair.first + 1 >= runs,
                      {blank_[0], blank_[1], highest(place_type_) >> 1}, entry);
      });
      runs = pairs;
      length = longer;
    }
    return stage("places", Kind::fetch, k_, [&](const Index& row, const Expr& rank) {
      return Tuple{select(runs == 1, read(sorted, row, rank)[2], cast(place_type_, list.length))};
    })[0];
  }

  // The positions of all a row's entries, best first.
  Tensor in_order(const List& list) {
    if (list.expected <= longest_ranked) {
      return ranked(stored(list, list.length, rounded_up(list.expected)), std::nullopt,
                    list.expected);
    }
    std::vector<Tensor> sorted = sorted_runs(list, runs_in(list), run_length, false);
    const Expr size = room(list.length, list.expected);
    const std::int64_t longest = plan_.longest.value_or(longest_merged);
    for (std::int64_t length = run_length; length < longest; length *= 2) {
      const auto pair_at = [&](const Index& row, const Expr& i) {
        return Pair{sorted, row, i / (2 * length) * 2, length};
      };
      // In long runs, a few entries search the whole pair, and the others only from the last of
      // those.
      Tensor marks;
      if (plan_.merges_in_vectors || length >= shortest_marked) {
        marks = stage(
            "marks", Kind::merge, ceil_div(size, mark_gap), [&](const Index& row, const Expr& m) {
              const Expr i = m * mark_gap;
              return Tuple{
                  cast(place_type_, from_first(pair_at(row, i), i % (2 * length), 0, length))};
            })[0];
      }
      const Kind kind = plan_.merges_in_vectors ? Kind::count : Kind::merge;
      sorted = stage("merged", kind, size, [&](const Index& row, const Expr& i) {
        const Pair pair = pair_at(row, i / mark_gap * mark_gap);
        const Expr rank = i / mark_gap * mark_gap % (2 * length) + i % mark_gap;
        const Expr least = marks.definition() ? place_in(marks, row, i / mark_gap) : 0;
        const std::int64_t spread = marks.definition() ? mark_gap - 1 : length;
        const Tuple entry = plan_.merges_in_vectors
                                ? best_of_splits(pair, rank, least)
                                : entry_of(pair, rank, from_first(pair, rank, least, spread)).first;
        return 2 * length < longest ? entry : Tuple{entry[1]};
      });
    }
    return sorted[0];
  }

  // The run `first` of a list of sorted runs, and the next. The list may end anywhere in the two.
  struct Pair {
    Expr size() const { return runs[0].shape().back(); }
    Tuple entry(const Expr& run, const Expr& i) const {
      return read(runs, row, min(run * length + min(max(i, 0), length - 1), size() - 1));
    }

    std::vector<Tensor> runs;
    Index row;
    Expr first;
    std::int64_t length;
  };

  // Whether the second run's entry j comes ahead of the first run's entry i.
  Expr second_wins(const Pair& pair, const Expr& i, const Expr& j) const {
    const Expr exists = j < pair.length && (pair.first + 1) * pair.length + j < pair.size();
    return i >= pair.length ||
           (exists && beats(pair.entry(pair.first + 1, j), pair.entry(pair.first, i)));
  }

  // How many of a pair's `rank` best come from its first run. It is known to lie from `least` to
  // `least + spread`.
  Expr from_first(const Pair& pair, const Expr& rank, const Expr& least,
                  std::int64_t spread) const {
    const int steps = std::bit_width(static_cast<std::uint64_t>(spread));
    const auto halve = [&](const Var& step, const Tuple& taken) {
      const Expr more = cast(i64, 1) << cast(i64, steps - 1 - step);
      const Expr count = cast(index_type, taken[0] + more);
      const Expr fits = count <= rank && !second_wins(pair, count - 1, rank - count);
      return Tuple{taken[0] + (more & -cast(i64, fits))};
    };
    return cast(index_type, fold({cast(i64, least)}, steps, halve)[0]);
  }

  // The entry of that rank, given how many ahead of it come from the first run, and whether it
  // comes from the second.
  std::pair<Tuple, Expr> entry_of(const Pair& pair, const Expr& rank, const Expr& taken) const {
    const Expr second = second_wins(pair, taken, rank - taken);
    return {pair.entry(pair.first + cast(index_type, second), select(second, rank - taken, taken)),
            second};
  }

  // The same entry with no search. However `rank + 1` entries are taken from the starts of the two
  // runs, the worst of them is no better than that entry, and for the right split it is that entry.
  Tuple best_of_splits(const Pair& pair, const Expr& rank, const Expr& least) const {
    const auto last_of = [&](const Expr& run, const Expr& count) {
      const Expr place = run * pair.length + count - 1;
      const Expr exists = count > 0 && count <= pair.length && 0 <= place && place < pair.size();
      const Tuple unbeaten{highest(blank_[0].type()), cast(position_type_, -1)};
      return choose(exists, read(pair.runs, pair.row, place), choose(count > 0, blank_, unbeaten));
    };
    const Var more = reduce_axis("more", mark_gap + 1);
    const Tuple first = last_of(pair.first, least + more);
    const Tuple second = last_of(pair.first + 1, rank + 1 - least - more);
    const auto better = [&](const Tuple& a, const Tuple& b) { return choose(beats(b, a), b, a); };
    return reduce(Reducer(blank_, better, Symmetry::bitwise),
                  choose(beats(first, second), second, first), more);
  }

  const SelectionPlan& plan_;
  std::int64_t k_;
  bool narrow_;
  DType position_type_;  // In the row.
  DType place_type_;     // In a list.
  Tuple blank_;
  std::vector<SelectionStage>& stages_;
};

}  // namespace

Selection::Selection(const SelectionPlan& plan) { positions = Selector(plan, stages).run(); }

}  // namespace warpfold::ops

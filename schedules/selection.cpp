#include "schedules/selection.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <string>

namespace warpfold::ops {
namespace {

using Index = std::vector<Expr>;
using Kind = SelectionStage::Kind;

// Ranking costs the square of a list's length, and each list has a fixed cost too. These balance
// the two.
constexpr double short_list = 40;
constexpr double least_shrinkage = 4;
// Longer lists are ranked in runs, which are then merged.
constexpr std::int64_t longest_ranked = 512;
constexpr std::int64_t run_length = 128;
// Group counts are multiples of this, so that vectors and warps are whole.
constexpr std::int64_t group_multiple = 8;
// With no bound, the stages suit the first length and are right up to the second.
constexpr std::int64_t usual_length = std::int64_t{1} << 20;
constexpr std::int64_t longest_merged = std::int64_t{1} << 36;

std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

// Entries are (key, position in the row), so no two are equal.
Expr beats(const Tuple& a, const Tuple& b) { return a[0] > b[0] || (a[0] == b[0] && a[1] < b[1]); }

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

struct List {
  Expr length;
  std::int64_t expected;  // Its length if that is a constant.
  // For a place that is not negative. Past the end it is a blank, which every entry beats.
  std::function<Tuple(const Index& row, const Expr& place)> at;
  std::vector<Tensor> stored;  // If a stage holds it.
  bool is_row = false;
};

class Selector {
 public:
  Selector(const SelectionPlan& plan, DType key, std::vector<SelectionStage>& stages)
      : plan_(plan),
        k_(plan.k),
        narrow_(plan.longest && *plan.longest < std::numeric_limits<std::int32_t>::max() / 2),
        blank_{lowest(key), highest(narrow_ ? i32 : i64)},
        stages_(stages) {}

  Tensor run(const std::function<Expr(const Index&, const Expr&)>& key) {
    const std::int64_t expected = std::max(plan_.longest.value_or(usual_length), k_);
    const List row{.length = plan_.longest ? expected : plan_.length,
                   .expected = expected,
                   .at =
                       [&](const Index& i, const Expr& place) {
                         return choose(place < plan_.length,
                                       {key(i, place), cast(blank_[1].type(), place)}, blank_);
                       },
                   .is_row = true};
    const double each = std::max(least_shrinkage, short_list / static_cast<double>(k_));
    const double lists = std::log(shrinkage(row)) / std::log(each);
    return best_of(row, std::max(static_cast<int>(std::lround(lists + 0.2)), 1),
                   plan_.fewest_groups);
  }

 private:
  double shrinkage(const List& list) const {
    return static_cast<double>(list.expected) / static_cast<double>(k_);
  }
  DType place_type() const { return narrow_ ? u32 : i64; }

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

  List list_of(const std::vector<Tensor>& tensors, std::int64_t expected) const {
    const Expr length = tensors[0].shape().back();
    const auto at = [=, this](const Index& row, const Expr& place) {
      return choose(place < length, read(tensors, row, place), blank_);
    };
    return {length, expected, at, tensors};
  }

  List stored(const List& list) {
    if (!list.stored.empty()) return list;
    return list_of(stage("entries", list.is_row ? Kind::stream : Kind::fetch, list.length, list.at),
                   list.expected);
  }

  static Expr place_in(const Tensor& places, const Index& row, const Expr& rank) {
    return max(cast(index_type, read({places}, row, rank)[0]), 0);
  }

  // The places of a list's k best, by ranking `lists` short lists. A blank's is past the end.
  Tensor best_of(const List& list, int lists, std::int64_t fewest_groups = 0) {
    if (k_ == 1 && list.expected <= short_list) return the_best(stored(list));
    if (lists == 1 && fewest_groups == 0) {
      const bool merges = list.expected > longest_ranked;
      return merges ? merged(stored(list)) : ranked(stored(list), list.length, k_);
    }
    const double wanted = static_cast<double>(k_) *
                          std::pow(shrinkage(list), (lists + 1) / 2 / static_cast<double>(lists));
    std::int64_t groups = std::max({std::llround(wanted), static_cast<long long>(fewest_groups)});
    groups = even_groups(list.expected, groups);
    const std::int64_t size = divide_up(list.expected, groups);
    const Expr members = list.length.constant() ? size : ceil_div(list.length, groups);

    const Reducer better(
        blank_, [](const Tuple& a, const Tuple& b) { return choose(beats(b, a), b, a); },
        Symmetry::bitwise);
    const Expr present = list.is_row ? ceil_div(plan_.length, groups) : members;
    const List leaders =
        list_of(stage("leaders", Kind::lead, groups,
                      [&](const Index& row, const Expr& group) {
                        const Var member = reduce_axis("member", present);
                        return reduce(better, list.at(row, member * groups + group), member);
                      }),
                groups);
    const int first = fewest_groups > 0 ? lists_for(groups, list, lists) : (lists + 1) / 2;
    const Tensor winners = best_of(leaders, first);

    const auto place_of = [&](const Index& row, const Expr& candidate) {
      const Expr rank = candidate % k_;
      const Expr group = place_in(winners, row, rank);
      return select(group < groups, candidate / k_ * groups + group, list.length);
    };
    const List candidates = stored({members * k_, size * k_, [&](const Index& row, const Expr& c) {
                                      return list.at(row, place_of(row, c));
                                    }});
    const Tensor chosen = best_of(candidates, std::max(lists - first, 1));
    return stage("places", Kind::fetch, k_, [&](const Index& row, const Expr& rank) {
      const Expr candidate = place_in(chosen, row, rank);
      return Tuple{cast(place_type(), select(candidate < candidates.length,
                                             place_of(row, candidate), list.length))};
    })[0];
  }

  // The share of a list's `lists` that its leaders need.
  int lists_for(std::int64_t groups, const List& list, int lists) const {
    const double share =
        std::log(static_cast<double>(groups) / static_cast<double>(k_)) / std::log(shrinkage(list));
    return std::max(static_cast<int>(std::lround(share * lists)), 1);
  }

  // At least `wanted`, and a divisor of the length if one is near, which spares the tail its guard.
  static std::int64_t even_groups(std::int64_t length, std::int64_t wanted) {
    const std::int64_t least = divide_up(wanted, group_multiple) * group_multiple;
    for (std::int64_t groups = least; groups * 2 <= least * 3; groups += group_multiple) {
      if (length % groups == 0) return groups;
    }
    return least;
  }

  Tensor the_best(const List& list) {
    Tuple none = blank_;
    none.push_back(highest(place_type()));
    const Reducer better(
        none, [](const Tuple& a, const Tuple& b) { return choose(beats(b, a), b, a); },
        Symmetry::bitwise);
    return stage("best", Kind::pick, 1, [&](const Index& row, const Expr&) {
      const Var j = reduce_axis("j", list.length);
      Tuple entry = list.at(row, j);
      entry.push_back(cast(place_type(), j));
      return Tuple{min(reduce(better, entry, j)[2], cast(place_type(), list.length))};
    })[0];
  }

  // The places of the `kept` best in each run of the list, which is a whole number of runs.
  Tensor ranked(const List& list, const Expr& run, std::int64_t kept) {
    const bool whole = run.node() == list.length.node() || run.constant() == list.length.constant();
    const auto run_of = [&](const Expr& i, const Expr& each) { return whole ? 0 : i / each * run; };
    const Tensor ranks =
        stage("ranks", Kind::count, list.length, [&](const Index& row, const Expr& i) {
          const Var j = reduce_axis("j", run);
          const Expr ahead = beats(list.at(row, run_of(i, run) + j), list.at(row, i));
          return Tuple{reduce_sum(cast(blank_[1].type(), ahead), j)};
        })[0];
    const Expr runs = whole ? 1 : list.length / run;
    return stage("best", Kind::pick, runs * kept, [&](const Index& row, const Expr& i) {
      const Var j = reduce_axis("j", run);
      const Expr place = run_of(i, kept) + j;
      const Expr found = read({ranks}, row, place)[0] == cast(ranks.type(), i % kept);
      const Expr none = cast(place_type(), list.length);
      return Tuple{min(reduce_min(select(found, cast(place_type(), place), none), j), none)};
    })[0];
  }

  Tensor merged(const List& list) {
    Expr runs = ceil_div(list.length, run_length);
    std::int64_t length = std::min(run_length, k_);
    const List padded = stored({runs * run_length, list.expected, list.at});
    const Tensor places = ranked(padded, run_length, length);
    std::vector<Tensor> sorted =
        stage("sorted", Kind::fetch, runs * length, [&](const Index& row, const Expr& i) {
          const Expr place = place_in(places, row, i);
          Tuple entry = list.at(row, place);
          entry.push_back(cast(place_type(), place));
          return entry;
        });
    const std::int64_t longest =
        plan_.longest || list.length.constant() ? list.expected : longest_merged;
    for (std::int64_t covered = run_length; covered < longest; covered *= 2) {
      const std::int64_t longer = std::min(2 * length, k_);
      const Expr pairs = ceil_div(runs, 2);
      sorted = stage("merged", Kind::merge, pairs * longer, [&](const Index& row, const Expr& i) {
        return merge(sorted, row, i / longer * 2, runs, length, i % longer);
      });
      runs = pairs;
      length = longer;
    }
    return stage("places", Kind::fetch, k_, [&](const Index& row, const Expr& rank) {
      return Tuple{select(runs == 1, read(sorted, row, rank)[2], cast(place_type(), list.length))};
    })[0];
  }

  // The entry of that rank in the run `first` and the next, if there is one, together.
  static Tuple merge(const std::vector<Tensor>& sorted, const Index& row, const Expr& first,
                     const Expr& runs, std::int64_t length, const Expr& rank) {
    const auto entry = [&](const Expr& run, const Expr& i) {
      return read(sorted, row, min(run, runs - 1) * length + min(max(i, 0), length - 1));
    };
    const auto second_wins = [&](const Expr& i, const Expr& j) {
      return i >= length ||
             (first + 1 < runs && j < length && beats(entry(first + 1, j), entry(first, i)));
    };
    // How many of the entries ahead of it come from the first run.
    const int steps = std::bit_width(static_cast<std::uint64_t>(length));
    const auto halve = [&](const Var& step, const Tuple& taken) {
      const Expr more = taken[0] + (cast(i64, 1) << cast(i64, steps - 1 - step));
      const Expr count = cast(index_type, more);
      return Tuple{select(count > rank || second_wins(count - 1, rank - count), taken[0], more)};
    };
    const Expr i = cast(index_type, fold({0}, steps, halve)[0]);
    const Expr second = second_wins(i, rank - i);
    // Past the end of a lone run, the place is past the list's end.
    Tuple result = entry(first + cast(index_type, second), select(second, rank - i, i));
    const Expr spent = second && first + 1 >= runs;
    return choose(spent,
                  {lowest(result[0].type()), highest(result[1].type()), highest(result[2].type())},
                  result);
  }

  const SelectionPlan& plan_;
  std::int64_t k_;
  bool narrow_;
  Tuple blank_;
  std::vector<SelectionStage>& stages_;
};

}  // namespace

Selection::Selection(const SelectionPlan& plan,
                     const std::function<Expr(const std::vector<Expr>&, const Expr&)>& key) {
  const DType type = key(Index(plan.rows.size(), 0), 0).type();
  positions = Selector(plan, type, stages).run(key);
}

}  // namespace warpfold::ops

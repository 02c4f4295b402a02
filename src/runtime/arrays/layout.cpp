#include "runtime/arrays/layout.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <vector>

namespace warpfold::runtime {
namespace {

/// Far beyond any address space, and small enough that sums of a few cannot overflow.
constexpr std::int64_t max_reach = std::int64_t{1} << 58;

/// Asks whether a sum of bounded multiples of strides can be zero.
class Equation {
 public:
  /// Adds `stride * n` for an unknown n from `first` to `last`.
  void add(std::int64_t stride, std::int64_t first, std::int64_t last) {
    target_ -= std::min(stride * first, stride * last);
    if (stride != 0 && first != last) counts_[std::abs(stride)] += last - first;
  }

  bool may_hold() {
    for (const auto& [stride, count] : counts_) {
      const Term smaller = terms_.empty() ? Term{} : terms_.back();
      terms_.push_back(
          {stride, count, smaller.most + stride * count, std::gcd(smaller.divisor, stride)});
    }
    return search(terms_.size(), target_);
  }

 private:
  struct Term {
    std::int64_t stride;
    std::int64_t count;
    std::int64_t most;     ///< The largest sum of this term and the smaller ones.
    std::int64_t divisor;  ///< Of every such sum.
  };

  /// Whether the `n` smallest terms can sum to `target`. For slices of one dense array, the bounds
  /// leave one or two choices at each level.
  bool search(std::size_t n, std::int64_t target) {
    if (n == 0) return target == 0;
    const Term& term = terms_[n - 1];
    if (target < 0 || target > term.most || target % term.divisor != 0) return false;
    const std::int64_t rest = term.most - term.stride * term.count;
    for (std::int64_t i = std::min(term.count, target / term.stride);
         i >= 0 && target - i * term.stride <= rest; --i) {
      if (--budget_ < 0 || search(n - 1, target - i * term.stride)) return true;
    }
    return false;
  }

  std::map<std::int64_t, std::int64_t> counts_;
  std::vector<Term> terms_;
  std::int64_t target_ = 0;
  int budget_ = 100'000;
};

/// Whether each axis steps over all that the axes with shorter strides cover.
bool nested(const Layout& layout) {
  for (std::size_t i = 0; i < layout.shape.size(); ++i) {
    if (layout.shape[i] == 1) continue;
    const std::int64_t step = std::abs(layout.strides[i]);
    std::int64_t covered = 0;
    for (std::size_t j = 0; j < layout.shape.size(); ++j) {
      if (j == i || layout.shape[j] == 1 || std::abs(layout.strides[j]) > step) continue;
      covered += std::abs(layout.strides[j]) * (layout.shape[j] - 1);
    }
    if (covered >= step) return false;
  }
  return true;
}

}  // namespace

std::optional<std::int64_t> element_count(std::span<const std::int64_t> shape, int element_bytes) {
  std::int64_t bytes = element_bytes;
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      return std::nullopt;
    }
    count *= size;
  }
  return count;
}

void fill_row_major(std::span<const std::int64_t> shape, std::int64_t* strides) {
  std::int64_t stride = 1;
  for (std::size_t i = shape.size(); i-- > 0; stride *= shape[i]) strides[i] = stride;
}

bool Layout::row_major() const {
  std::int64_t stride = 1;
  for (std::size_t i = shape.size(); i-- > 0; stride *= shape[i]) {
    if (shape[i] != 1 && strides[i] != stride) return false;
  }
  return true;
}

std::optional<Layout::Reach> Layout::reach() const {
  Reach reach{0, element_bytes};
  for (std::size_t i = 0; i < shape.size(); ++i) {
    std::int64_t last = 0;
    if (__builtin_mul_overflow(strides[i], (shape[i] - 1) * element_bytes, &last) ||
        last > max_reach || last < -max_reach) {
      return std::nullopt;
    }
    (last < 0 ? reach.low : reach.high) += last;
    if (reach.high - reach.low > max_reach) return std::nullopt;
  }
  return reach;
}

bool overlap(const Layout& a, const Layout& b) {
  const std::int64_t distance = static_cast<std::uint64_t>(b.address) - a.address;
  const Layout::Reach of_a = *a.reach();
  const Layout::Reach of_b = *b.reach();
  if (distance >= of_a.high - of_b.low || distance <= of_a.low - of_b.high) return false;

  Equation same_byte;
  same_byte.add(-1, distance, distance);
  for (const auto& [layout, sign] : {std::pair(a, 1), std::pair(b, -1)}) {
    same_byte.add(sign, 0, layout.element_bytes - 1);
    for (std::size_t i = 0; i < layout.shape.size(); ++i) {
      if (layout.shape[i] == 1) continue;
      same_byte.add(sign * layout.strides[i] * layout.element_bytes, 0, layout.shape[i] - 1);
    }
  }
  return same_byte.may_hold();
}

bool overlaps_itself(const Layout& layout) {
  if (nested(layout)) return false;
  // Two elements first differ along some axis, and then in any way along the later ones.
  for (std::size_t first = 0; first < layout.shape.size(); ++first) {
    if (layout.shape[first] == 1) continue;
    Equation same_element;
    for (std::size_t i = first; i < layout.shape.size(); ++i) {
      const std::int64_t last = layout.shape[i] - 1;
      same_element.add(layout.strides[i], i == first ? 1 : -last, last);
    }
    if (same_element.may_hold()) return true;
  }
  return false;
}

}  // namespace warpfold::runtime

// What the vector unit computes. An operation is a function of one lane's values. vector_unit.cpp
// applies the modifiers, the float modes and EXEC around it.
#pragma once

#include <bit>
#include <cmath>
#include <limits>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "codegen/emulator/amdgcn/instruction.h"

namespace warpfold::codegen::emulator::amdgcn {

/// A result that comes with one more bit, such as a carry.
template <class T>
struct Flagged {
  T value;
  bool flag;
};

template <class T>
T lane_value(const Word* words, int lane) {
  if constexpr (std::is_same_v<T, bool>) {
    return words[lane] != 0;
  } else if constexpr (sizeof(T) == sizeof(Word)) {
    return std::bit_cast<T>(words[lane]);
  } else {
    return std::bit_cast<T>(words[lane] | std::uint64_t{words[max_lanes + lane]} << 32);
  }
}

template <class T>
void set_lane(Word* words, int lane, T value) {
  if constexpr (std::is_same_v<T, bool>) {
    words[flags_at + lane] = value ? ~Word{0} : 0;
  } else if constexpr (std::is_class_v<T>) {
    set_lane(words, lane, value.value);
    set_lane(words, lane, value.flag);
  } else if constexpr (sizeof(T) == sizeof(Word)) {
    words[lane] = std::bit_cast<Word>(value);
  } else {
    const auto bits = std::bit_cast<std::uint64_t>(value);
    words[lane] = static_cast<Word>(bits);
    words[max_lanes + lane] = static_cast<Word>(bits >> 32);
  }
}

template <class F, class... Arguments>
struct Lanewise {
  template <std::size_t... i>
  static void run(const Sources& in, Word* __restrict out, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      set_lane(out, lane, F{}(lane_value<Arguments>(in.lanes[i], lane)...));
    }
  }
  template <std::size_t... i>
  static Compute with(std::index_sequence<i...> /*positions*/) {
    return run<i...>;
  }
};

template <class F, class Result, class... Arguments>
Compute lanewise_call(Result (F::* /*call*/)(Arguments...) const) {
  return Lanewise<F, Arguments...>::with(std::index_sequence_for<Arguments...>());
}

/// The loop over lanes for a lambda that captures nothing.
template <class F>
Compute lanewise(F /*function*/) {
  return lanewise_call(&F::operator());
}

struct Operation {
  /// The Type of each result and then of each source, as in "um=uu". With "+" in place of "=", the
  /// last source is the result's old value.
  std::string types;
  Compute compute = nullptr;
  Compute saturating = nullptr;    ///< What `clamp` selects, for an integer operation.
  Compute in_ieee_mode = nullptr;  ///< Where that differs.
  Word immediate = 0;
};

class Operations {
 public:
  /// `names` are separated by spaces: generations spell many operations differently.
  void add(std::string_view names, const Operation& operation);
  template <class F>
  void add(std::string_view names, std::string_view types, F function) {
    add(names, {std::string(types), lanewise(function)});
  }

  /// Null if there is none.
  static const Operation* find(const std::string& name);

 private:
  std::unordered_map<std::string, Operation> table_;
};

void add_integer_operations(Operations& table);
void add_float_operations(Operations& table);
void add_conversions(Operations& table);
void add_comparisons(Operations& table);

/// The handlers of vector instructions. The second offsets the registers that `immediate` names,
/// in the bits of Wave::indexed_operands, by M0.
void compute_vector(Wave& wave, const Instruction& instruction);
void compute_relative(Wave& wave, const Instruction& instruction);

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == sizeof(Word), Word, std::uint64_t>;

template <class T>
inline constexpr BitsOf<T> quiet_bit = BitsOf<T>{1} << (std::numeric_limits<T>::digits - 2);

template <class T>
bool is_signalling(T x) {
  return std::isnan(x) && (std::bit_cast<BitsOf<T>>(x) & quiet_bit<T>) == 0;
}

template <class T>
T quieted(T x) {
  return std::bit_cast<T>(std::bit_cast<BitsOf<T>>(x) | (std::isnan(x) ? quiet_bit<T> : 0));
}

}  // namespace warpfold::codegen::emulator::amdgcn

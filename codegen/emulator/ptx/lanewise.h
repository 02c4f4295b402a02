// Turns a function of one lane's values into a handler for the whole warp.
#pragma once

#include <type_traits>
#include <utility>

#include "codegen/emulator/ptx/executor.h"

namespace warpfold::codegen::emulator::ptx {

template <class T>
constexpr Width width_of = std::is_same_v<T, bool> ? Width::predicate
                           : sizeof(T) == 8        ? Width::wide
                                                   : Width::word;

/// `Function` is a lambda without captures, over bool and types of 4 and 8 bytes.
template <class Function, class Call = decltype(&Function::operator())>
struct Lanewise;

template <class Function, class Result, class... Sources>
struct Lanewise<Function, Result (Function::*)(Sources...) const> {
  static_assert(((std::is_same_v<Sources, bool> || sizeof(Sources) >= 4) && ...));
  static constexpr Width result_width = width_of<Result>;
  static constexpr std::array<Width, sizeof...(Sources)> source_widths{width_of<Sources>...};

  /// With `every_lane` it computes even the lanes that are off, in a loop that vectorises.
  template <bool every_lane>
  [[gnu::always_inline]] static void run(Executor& warp, const Instruction& instruction) {
    compute<every_lane>(warp, instruction, std::index_sequence_for<Sources...>());
  }

 private:
  template <bool every_lane, std::size_t... i>
  [[gnu::always_inline]] static void compute(Executor& warp, const Instruction& instruction,
                                             std::index_sequence<i...> /*sources*/) {
    const std::byte* const sources[] = {warp.read<u32>(instruction.source(i)).data...};
    if constexpr (std::is_same_v<Result, bool>) {
      Mask results = 0;
      for (int lane = 0; lane < warp_size; ++lane) {
        results |= lane_bit[lane] & -Mask{Function()(View<Sources>{sources[i]}[lane]...)};
      }
      warp.write_predicate(instruction.result(), results);
    } else if constexpr (every_lane) {
      Row<Result> results;
      for (int lane = 0; lane < warp_size; ++lane) {
        results[lane] = Function()(View<Sources>{sources[i]}[lane]...);
      }
      warp.write(instruction.result(), results);
    } else {
      Row<Result> results{};
      for (Mask rest = warp.lanes(); rest != 0; rest &= rest - 1) {
        const int lane = std::countr_zero(rest);
        results[lane] = Function()(View<Sources>{sources[i]}[lane]...);
      }
      warp.write(instruction.result(), results);
    }
  }
};

}  // namespace warpfold::codegen::emulator::ptx

// DPP, the permutations, and the instructions that move one lane to or from a scalar register.
#include "codegen/emulator/amdgcn/cross_lane.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "codegen/emulator/amdgcn/decoding.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

constexpr int row_lanes = 16;
constexpr int half_lanes = 32;

using Lanes = std::array<Word, max_lanes>;

template <class Source>
void set_route(Route& route, const Source& source) {
  for (int lane = 0; lane < max_lanes; ++lane) {
    route.from[lane] = static_cast<std::int8_t>(source(lane));
  }
}

void report_off(Wave& wave, const Instruction& instruction, int reader, int source) {
  wave.block.report(Fault::Kind::divergent_shuffle, instruction.site, wave.thread(reader), [&] {
    return fmt::format("reads lane {} of its wave, but thread {} is switched off", source,
                       wave.thread(source));
  });
}

/// Counts an exchange. In Warpfold's own kernels every thread must take part in it.
void note_exchange(Wave& wave, const Instruction& instruction) {
  const LaneSet active = wave.active();
  if (active == 0) return;
  wave.block.count_exchange(wave.index, active);
  if (!wave.launch.strict || active == wave.threads) return;
  wave.block.report(
      Fault::Kind::divergent_shuffle, instruction.site, wave.thread(std::countr_zero(active)), [&] {
        return fmt::format("exchanges values with its wave, but thread {} is switched off",
                           wave.thread(std::countr_zero(wave.threads & ~active)));
      });
}

/// Whether a lane beyond the wave gives poison, whatever the chip would give.
bool poisons_past_the_end(const Wave& wave) { return wave.launch.strict && wave.thorough; }

void write_gathered(Wave& wave, const Operand& result, const Word* values,
                    const Gathered& gathered) {
  wave.write_lanes(result, values, gathered.lanes);
  wave.suspects.assign(result, gathered.lanes, gathered.suspicion);
}

void permute(Wave& wave, const Instruction& instruction, const Route& route) {
  Lanes values{};
  const Gathered gathered = gather(wave, instruction, route, instruction.sources[0], values.data());
  write_gathered(wave, instruction.results[0], values.data(), gathered);
}

void permute_fixed(Wave& wave, const Instruction& instruction) {
  permute(wave, instruction, instruction.route);
}

/// The other sources give a column for each lane, in the row that `immediate` flips to.
void permute_rows(Wave& wave, const Instruction& instruction) {
  const Operand& first = instruction.sources[1];
  const std::uint64_t columns = field(wave.read(first), 0, 32) | wave.read(instruction.sources[2])
                                                                     << 32;
  Route route = instruction.route;
  set_route(route, [&](int lane) {
    const Word column = first.is_vector() ? wave.lanes_of(first.index)[lane] % row_lanes
                                          : field(columns, 4 * (lane % row_lanes), 4);
    return ((lane & -row_lanes) ^ instruction.immediate) + column;
  });
  permute(wave, instruction, route);
}

/// The odd groups of `immediate` lanes in one register change places with the even ones in another.
void swap_rows(Wave& wave, const Instruction& instruction) {
  Route route = instruction.route;
  LaneSet odd = 0;
  for (int lane = 0; lane < max_lanes; ++lane)
    odd |= (lane & instruction.immediate) ? only(lane) : 0;
  std::array<Lanes, 2> values{};
  std::array<Gathered, 2> gathered;
  for (int i = 0; i < 2; ++i) {
    route.enabled = i == 0 ? odd : ~odd;
    gathered[i] = gather(wave, instruction, route, instruction.results[1 - i], values[i].data());
  }
  for (int i = 0; i < 2; ++i)
    write_gathered(wave, instruction.results[i], values[i].data(), gathered[i]);
}

// These go through the LDS unit, so their results must be waited for.

void finish_in_lds(Wave& wave, const Instruction& instruction) {
  if (!wave.thorough) return;
  wave.counters.start(WaitCounters::lds, instruction.site, instruction.results[0], std::nullopt, 0);
}

/// The lane that an address in the second source names. On gfx10 and gfx11 a wave64 runs as two
/// halves that cannot reach each other.
int addressed_lane(Wave& wave, const Instruction& instruction, int lane) {
  const Word address = wave.lanes_of(instruction.sources[1].index)[lane] + instruction.immediate;
  if (address / 4 >= static_cast<Word>(wave.size) && poisons_past_the_end(wave)) {
    return Route::past_the_end;
  }
  const int generation = wave.chip.generation;
  const int reach = generation == 10 || generation == 11 ? half_lanes : wave.size;
  return (lane & -reach) + static_cast<int>(address / 4 % reach);
}

void swizzle(Wave& wave, const Instruction& instruction) {
  permute(wave, instruction, instruction.route);
  finish_in_lds(wave, instruction);
}

void pull(Wave& wave, const Instruction& instruction) {
  Route route = instruction.route;
  set_route(route, [&](int lane) { return addressed_lane(wave, instruction, lane); });
  permute(wave, instruction, route);
  finish_in_lds(wave, instruction);
}

/// The highest lane wins, and a lane that gets nothing gets zero.
void push(Wave& wave, const Instruction& instruction) {
  Route route = instruction.route;
  route.from.fill(Route::nowhere);
  for_each_lane(wave.exec(), [&](int lane) {
    const int to = addressed_lane(wave, instruction, lane);
    if (to >= 0) route.from[to] = static_cast<std::int8_t>(lane);
  });
  permute(wave, instruction, route);
  finish_in_lds(wave, instruction);
}

// The next three ignore EXEC.

void read_lane(Wave& wave, const Instruction& instruction) {
  const Operand& source = instruction.sources[0];
  const auto lane = static_cast<int>(wave.read(instruction.sources[1]) % wave.size);
  Word value = wave.lanes_of(source.index)[lane];
  if (wave.wave_wide[source.index] == 0 && wave.active() != 0) {
    if (!has(wave.exec() | wave.threads, lane)) {
      value = static_cast<Word>(wave.block.poison());
    } else if (!has(wave.exec(), lane)) {
      report_off(wave, instruction, std::countr_zero(wave.active()), lane);
    }
    note_exchange(wave, instruction);
    wave.expect_trusted(instruction, wave.suspects.of(source).only(only(lane)));
  }
  wave.write(instruction.results[0], value);
}

void read_first_lane(Wave& wave, const Instruction& instruction) {
  const Operand& source = instruction.sources[0];
  const int lane = wave.exec() == 0 ? 0 : std::countr_zero(wave.exec());
  wave.expect_trusted(instruction, wave.suspects.of(source).only(only(lane) & wave.active()));
  wave.write(instruction.results[0], wave.lanes_of(source.index)[lane]);
}

void write_lane(Wave& wave, const Instruction& instruction) {
  const Operand& result = instruction.results[0];
  const auto lane = static_cast<int>(wave.read(instruction.sources[1]) % wave.size);
  wave.lanes_of(result.index)[lane] = static_cast<Word>(wave.read(instruction.sources[0]));
  wave.wave_wide[result.index] = 1;
  wave.suspects.assign(result, only(lane), {});
}

int quad_source(int lane, Word selectors) {
  return (lane & ~3) + static_cast<int>(field(selectors, 2 * (lane & 3), 2));
}

/// Empty if the instruction has no DPP control.
std::function<int(int lane)> dpp_control(Decoding& d) {
  const auto in_row = [](auto column) {
    return [column](int lane) -> int {
      const auto found = static_cast<int>(column(lane % row_lanes));
      return found >= 0 && found < row_lanes ? (lane & -row_lanes) + found : Route::nowhere;
    };
  };
  const auto in_wave = [](int step) {
    return [step](int lane) -> int {
      return lane + step >= 0 && lane + step < max_lanes ? lane + step : Route::past_the_end;
    };
  };
  if (const auto n = d.list("quad_perm", 2)) return [n](int lane) { return quad_source(lane, *n); };
  if (const auto n = d.list("dpp8", 3)) {
    return [n](int lane) { return (lane & ~7) + field(*n, 3 * (lane & 7), 3); };
  }
  if (const auto n = d.number("row_shl")) return in_row([n](int column) { return column + *n; });
  if (const auto n = d.number("row_shr")) return in_row([n](int column) { return column - *n; });
  if (const auto n = d.number("row_ror")) return in_row([n](int at) { return (at - *n) & 15; });
  if (const auto n = d.number("row_xmask")) return in_row([n](int column) { return column ^ *n; });
  if (const auto n = d.number("row_share")) return in_row([n](int) { return *n; });
  if (const auto n = d.number("row_newbcast")) return in_row([n](int) { return *n; });
  if (d.flag("row_mirror")) return [](int lane) { return lane ^ 15; };
  if (d.flag("row_half_mirror")) return [](int lane) { return lane ^ 7; };
  if (d.flag("wave_shl")) return in_wave(1);
  if (d.flag("wave_shr")) return in_wave(-1);
  if (d.flag("wave_rol")) return [](int lane) { return (lane + 1) % max_lanes; };
  if (d.flag("wave_ror")) return [](int lane) { return (lane + max_lanes - 1) % max_lanes; };
  const auto broadcast = d.number("row_bcast");
  if (broadcast == 15) return [](int lane) { return (lane & -row_lanes) - 1; };
  if (broadcast == 31) return [](int lane) { return lane >= half_lanes ? 31 : Route::nowhere; };
  return nullptr;
}

bool decode_permlane(Decoding& d, Instruction& to) {
  std::string_view name = d.name;
  if (!strip_prefix(name, "v_permlane")) return false;
  to.results[0] = d.vector(0, 1);
  to.sources[0] = d.vector(1, 1);
  const Word options = d.list("op_sel").value_or(0);
  to.route.fetches_inactive = (options & 1) != 0 || d.flag("fi");
  to.route.zero_fills = (options & 2) != 0 || d.flag("bound_ctrl");
  if (name == "64_b32") {
    to.run = permute_fixed;
    to.route.fetches_inactive = true;
    // In a wave32 it does nothing.
    if (d.wave_size() == half_lanes) to.route.enabled = 0;
    set_route(to.route, [](int lane) { return lane ^ half_lanes; });
  } else if (name == "16_swap_b32" || name == "32_swap_b32") {
    to.run = swap_rows;
    to.immediate = name == "16_swap_b32" ? row_lanes : half_lanes;
    to.results[1] = to.sources[0];
    set_route(to.route, [&](int lane) { return lane ^ to.immediate; });
  } else {
    to.run = permute_rows;
    to.immediate = strip_prefix(name, "x") ? row_lanes : 0;
    if (name != "16_b32" && name != "16_var_b32") return false;
    to.sources[1] = d.source(2, Type::b32);
    if (name == "16_b32") to.sources[2] = d.source(3, Type::b32);
  }
  return true;
}

bool decode_through_lds(Decoding& d, Instruction& to) {
  if (!is_among(d.name, "ds_swizzle_b32 ds_bpermute_b32 ds_bpermute_fi_b32 ds_permute_b32")) {
    return false;
  }
  const Word offset = field(d.word, 0, 16);
  d.modifier("offset");
  to.loads = true;
  to.results[0] = d.vector(0, 1);
  to.route.zero_fills = true;
  if (d.name != "ds_swizzle_b32") {
    to.run = d.name == "ds_permute_b32" ? push : pull;
    to.route.fetches_inactive = d.name == "ds_bpermute_fi_b32";
    to.immediate = offset;
    to.sources = {d.vector(2, 1), d.vector(1, 1)};
    return true;
  }
  if (offset >= 0xc000) d.refuse("the rotating and FFT patterns");
  to.run = swizzle;
  to.sources[0] = d.vector(1, 1);
  set_route(to.route, [&](int lane) -> int {
    if (offset >= 0x8000) return quad_source(lane, offset);
    // The pattern holds the bits to keep, to set and to flip.
    const Word within = ((lane & offset) | offset >> 5) ^ offset >> 10;
    return (lane & half_lanes) + static_cast<int>(within % half_lanes);
  });
  return true;
}

bool decode_one_lane(Decoding& d, Instruction& to) {
  if (!is_among(d.name, "v_readlane_b32 v_readfirstlane_b32 v_writelane_b32")) return false;
  const bool writes = d.name == "v_writelane_b32";
  to.run = writes ? write_lane : d.name == "v_readlane_b32" ? read_lane : read_first_lane;
  to.results[0] = writes ? d.vector(0, 1) : d.result(0, Type::b32);
  to.sources[0] = writes ? d.source(1, Type::b32) : d.vector(1, 1);
  if (to.run != read_first_lane) to.sources[1] = d.source(2, Type::b32);
  if (!writes && !to.results[0].is_scalar()) d.reject("needs a scalar register for its result");
  return true;
}

}  // namespace

Gathered gather(Wave& wave, const Instruction& instruction, const Route& route,
                const Operand& source, Word* out) {
  const LaneSet exec = wave.exec();
  const Word* values = wave.lanes_of(source.index);
  // Whole-wave mode leaves values that were meant to be read.
  const LaneSet readable =
      route.fetches_inactive && wave.wave_wide[source.index] != 0 ? wave.all_lanes : exec;
  const Suspicion inherited = wave.suspects.of(source);
  Gathered gathered{exec & route.enabled, {0, inherited.read}};
  for_each_lane(gathered.lanes, [&](int lane) {
    const int from = route.from[lane];  // NOLINT(bugprone-signed-char-misuse): it is a number.
    const auto give = [&](const auto& word) {
      for (int at = 0; at < source.words * max_lanes; at += max_lanes) out[at + lane] = word(at);
    };
    const auto fetch = [&](int at) { return values[at + from]; };
    if (from >= 0 && has(readable, from)) {
      if (has(inherited.lanes, from)) gathered.suspicion.lanes |= only(lane);
      return give(fetch);
    }
    const bool off = from >= 0 && has(wave.threads, from);
    if (off && wave.launch.strict) {
      report_off(wave, instruction, lane, from);
    } else if (off && wave.thorough) {
      gathered.suspicion = {gathered.suspicion.lanes | only(lane), instruction.site};
    }
    const bool absent =
        from >= 0 ? !off
                  : from == Route::past_the_end && route.zero_fills && poisons_past_the_end(wave);
    if (absent) return give([&](int) { return static_cast<Word>(wave.block.poison()); });
    if (off && route.fetches_inactive) return give(fetch);
    if (!route.zero_fills) gathered.lanes &= ~only(lane);
    give([](int) { return 0; });
  });
  note_exchange(wave, instruction);
  return gathered;
}

void decode_dpp(Decoding& d, Instruction& instruction) {
  const std::function<int(int)> source = dpp_control(d);
  if (!source) return;
  if (!instruction.sources[0].is_vector()) d.reject("applies DPP to a scalar");
  Route& route = instruction.route;
  instruction.routed = true;
  set_route(route, source);
  const auto rows = d.number("row_mask");
  const auto banks = d.number("bank_mask").value_or(0xf);
  for (int lane = 0; lane < max_lanes; ++lane) {
    if (!has(rows.value_or(0xf), lane / row_lanes) || !has(banks, lane / 4 % 4)) {
      route.enabled &= ~only(lane);
    }
  }
  route.zero_fills = d.flag("bound_ctrl") || !rows;  // DPP8 has no masks, and always does.
  route.fetches_inactive = d.flag("fi");
}

bool decode_cross_lane(Decoding& d) {
  Instruction instruction = d.step(nullptr);
  if (!decode_permlane(d, instruction) && !decode_through_lds(d, instruction) &&
      !decode_one_lane(d, instruction)) {
    return false;
  }
  d.emit(instruction);
  return true;
}

}  // namespace warpfold::codegen::emulator::amdgcn

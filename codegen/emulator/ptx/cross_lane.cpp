// Barriers, and the instructions in which the lanes of a mask meet, such as shuffles. The first
// source of a meeting is the mask, and the second is the value that a lane offers.
#include <fmt/core.h>

#include "codegen/emulator/ptx/reals.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

using types::b32;
using types::pred;

int variant_of(const Instruction& instruction) { return instruction.detail<Collective>().variant; }
void count(Executor& warp) { warp.block().count_exchange(warp.index(), warp.lanes()); }

enum class Shuffle : u8 { up, down, butterfly, index };

/// The value from a lane that takes no part is undefined. Code from elsewhere commonly reads one
/// and discards it, so that is a fault only under the strict rules.
u32 from_absent_lane(Executor& warp, const Instruction& instruction, int lane, int source) {
  const Mask mask = warp.read<u32>(instruction.source(0))[lane];
  if (warp.launch().strict && (warp.existing() & ~mask & lane_bit[source]) != 0) {
    warp.block().report(Fault::Kind::wrong_mask, instruction.site, warp.thread(lane), [&] {
      return fmt::format("gives the mask {:#x}, which leaves out its source, lane {}", mask,
                         source);
    });
  }
  return static_cast<u32>(warp.block().poison());
}

void perform_shuffle(Executor& warp, const Instruction& instruction, Mask members) {
  const auto mode = static_cast<Shuffle>(variant_of(instruction));
  const View<u32> values = warp.read<u32>(instruction.source(1));
  const View<u32> operands = warp.read<u32>(instruction.source(2));
  const View<u32> controls = warp.read<u32>(instruction.source(3));
  const bool poisons_past_the_end = warp.launch().strict && warp.block().thorough();
  Row<u32> results{};
  Mask in_segment = 0;
  for_each_lane(warp.lanes(), [&](int lane) {
    const int b = operands[lane] & 31;
    const int segment_bits = controls[lane] >> 8 & 31;
    const int first = lane & segment_bits;
    const int bound = first | (controls[lane] & 31 & ~segment_bits);
    const int wanted = mode == Shuffle::up          ? lane - b
                       : mode == Shuffle::down      ? lane + b
                       : mode == Shuffle::butterfly ? lane ^ b
                                                    : first | (b & ~segment_bits);
    const bool within = mode == Shuffle::up ? wanted >= bound : wanted <= bound;
    const int source = within ? wanted : lane;
    in_segment |= within ? lane_bit[lane] : 0;
    results[lane] = (members & lane_bit[source]) != 0
                        ? values[source]
                        : from_absent_lane(warp, instruction, lane, source);
    // Warpfold's own shuffles mean the same on every chip, so past the warp they are undefined.
    const bool in_warp = wanted >= 0 && wanted < warp_size && operands[lane] < warp_size;
    if (poisons_past_the_end && !in_warp && segment_bits == 0)
      results[lane] = static_cast<u32>(warp.block().poison());
  });
  warp.write(instruction.result(0), results);
  warp.write_predicate(instruction.result(1), in_segment);
  count(warp);
}

void meet(Decoder& d, Collective collective, std::initializer_list<Value> results,
          std::initializer_list<Value> sources) {
  d.take_one("sync");
  d.emit(Executor::meet, results, sources, d.keep(collective));
}

void decode_shfl(Decoder& d) {
  const int mode = d.take_one("up down bfly idx");
  d.take_type("b32");
  const auto [value, within] = d.pair(d.operand(0));
  const Value mask = d.source(4, b32);
  meet(d, {perform_shuffle, mode}, {d.destination(value, b32), d.destination(within, pred)},
       {mask, d.offer(d.source(1, b32)), d.source(2, b32), d.source(3, b32)});
}

enum class Vote : u8 { all, any, uniform, ballot };

void perform_vote(Executor& warp, const Instruction& instruction, Mask members) {
  const auto mode = static_cast<Vote>(variant_of(instruction));
  const Mask votes = warp.predicate(instruction.source(1)) & members;
  const bool holds =
      mode == Vote::any ? votes != 0 : votes == members || (mode == Vote::uniform && votes == 0);
  if (mode == Vote::ballot) {
    warp.fill(instruction.result(), votes);
  } else {
    warp.write_predicate(instruction.result(), holds ? all_lanes : 0);
  }
  count(warp);
}

void decode_vote(Decoder& d) {
  const int mode = d.take_one("all any uni ballot");
  const Type type = d.take_type(static_cast<Vote>(mode) == Vote::ballot ? "b32" : "pred");
  meet(d, {perform_vote, mode}, {d.destination(d.operand(0), type)},
       {d.source(2, b32), d.offer(d.source(1, pred))});
}

void perform_match(Executor& warp, const Instruction& instruction, Mask members) {
  const bool needs_all = variant_of(instruction) == 1;
  const View<u64> values = warp.read<u64>(instruction.source(1));
  Row<u32> results{};
  Mask unanimous = 0;
  for_each_lane(warp.lanes(), [&](int lane) {
    Mask same = 0;
    for_each_lane(members,
                  [&](int other) { same |= values[other] == values[lane] ? lane_bit[other] : 0; });
    results[lane] = needs_all && same != members ? 0 : same;
    unanimous |= same == members ? lane_bit[lane] : 0;
  });
  warp.write(instruction.result(0), results);
  warp.write_predicate(instruction.result(1), unanimous);
  count(warp);
}

void decode_match(Decoder& d) {
  const int mode = d.take_one("any all");
  const Type type = d.take_type("b32 b64");
  const auto [lanes, unanimous] = d.pair(d.operand(0));
  meet(d, {perform_match, mode}, {d.destination(lanes, b32), d.destination(unanimous, pred)},
       {d.source(2, b32), d.offer(widen(d, d.source(1, type), type))});
}

template <bool greatest, bool nan>
u32 float_extreme(u32 a, u32 b) {
  return std::bit_cast<u32>(
      canonical(extreme(std::bit_cast<float>(a), std::bit_cast<float>(b), greatest, nan)));
}

template <class T, bool greatest>
u32 integer_extreme(u32 a, u32 b) {
  return (static_cast<T>(a) < static_cast<T>(b)) == greatest ? b : a;
}

struct Reducer {
  u32 (*combine)(u32, u32);
  u32 identity;
};

/// add, and, or and xor, then min and max for each of: u32, s32, f32, and f32 with `.NaN`.
constexpr Reducer reducers[] = {
    {[](u32 a, u32 b) { return a + b; }, 0},   {[](u32 a, u32 b) { return a & b; }, ~0U},
    {[](u32 a, u32 b) { return a | b; }, 0},   {[](u32 a, u32 b) { return a ^ b; }, 0},
    {integer_extreme<u32, false>, ~0U},        {integer_extreme<u32, true>, 0},
    {integer_extreme<s32, false>, 0x7fffffff}, {integer_extreme<s32, true>, 0x80000000},
    {float_extreme<false, false>, 0x7fffffff}, {float_extreme<true, false>, 0x7fffffff},
    {float_extreme<false, true>, 0x7f800000},  {float_extreme<true, true>, 0xff800000}};

void perform_redux(Executor& warp, const Instruction& instruction, Mask members) {
  const Reducer& reducer = reducers[variant_of(instruction)];
  const View<u32> values = warp.read<u32>(instruction.source(1));
  u32 total = reducer.identity;
  for_each_lane(members, [&](int lane) { total = reducer.combine(total, values[lane]); });
  warp.fill(instruction.result(), total);
  count(warp);
}

void decode_redux(Decoder& d) {
  d.needs(80);
  int reducer = d.take_one("add and or xor min max");
  const Type type = d.take_type(reducer == 0 ? "u32 s32" : reducer < 4 ? "b32" : "u32 s32 f32");
  Value value = d.source(1, type);
  if (type.is_float()) {
    const Module& module = d.draft().module;
    if (module.capability / 10 != 10 ||
        !(module.target.ends_with('a') || module.target.ends_with('f'))) {
      d.malformed(fmt::format("is an instruction which {} lacks: it needs sm_100a or its family",
                              module.target));
    }
    if (d.take("abs")) value = d.map([](u32 x) { return x & 0x7fffffffU; }, value);
    reducer += d.take("NaN") ? 6 : 4;
  } else if (reducer >= 4 && type.is_signed()) {
    reducer += 2;
  }
  meet(d, {perform_redux, reducer}, {d.destination(d.operand(0), type)},
       {d.source(2, b32), d.offer(value)});
}

void perform_elect(Executor& warp, const Instruction& instruction, Mask members) {
  warp.fill<u32>(instruction.result(0), std::countr_zero(members));
  warp.write_predicate(instruction.result(1), members & -members);
}

void decode_elect(Decoder& d) {
  d.needs(90);
  const auto [leader, is_leader] = d.pair(d.operand(0));
  meet(d, {perform_elect}, {d.destination(leader, b32), d.destination(is_leader, pred)},
       {d.source(1, b32)});
}

void decode_activemask(Decoder& d) {
  const auto run = [](Executor& warp, const Instruction& instruction) {
    warp.fill(instruction.result(), warp.lanes());
  };
  d.result(d.take_type("b32"), d.compute(run, Width::word, {}));
}

void perform_warp_barrier(Executor& warp, const Instruction& /*instruction*/, Mask members) {
  warp.block().synchronize_lanes(warp.index(), members);
}

void decode_barrier(Decoder& d) {
  if (d.take("cluster")) return decode_cluster_barrier(d);
  if (d.take("warp")) return meet(d, {perform_warp_barrier}, {}, {d.source(0, b32)});
  d.take("cta");
  d.take("aligned");
  int kind = d.take_one("sync arrive red");
  const bool reduces = kind == 2;
  if (reduces) kind += d.take_one("popc and or");
  const int first = reduces ? 1 : 0;
  const bool counted = d.operand_count() > (reduces ? 3 : 1) || kind == 1;
  const Value sources[] = {
      d.source(first, b32), counted ? d.source(first + 1, b32) : d.word(0),
      reduces ? d.source(counted ? 3 : 2, pred) : d.constant(Width::predicate, 0)};
  std::vector<Value> results;
  if (reduces)
    results.push_back(d.destination(d.operand(0), d.take_type(kind == 2 ? "u32" : "pred")));
  d.emit(Executor::wait_at_barrier, results, sources, d.keep(static_cast<BarrierKind>(kind)));
}

}  // namespace

void add_cross_lane(Opcodes& table) {
  table.any.insert({{"shfl", decode_shfl},
                    {"vote", decode_vote},
                    {"match", decode_match},
                    {"redux", decode_redux},
                    {"elect", decode_elect},
                    {"activemask", decode_activemask},
                    {"bar", decode_barrier},
                    {"barrier", decode_barrier}});
}

}  // namespace warpfold::codegen::emulator::ptx

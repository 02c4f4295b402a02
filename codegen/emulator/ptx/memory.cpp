// Loads, stores, addresses and fences.
#include "codegen/emulator/ptx/memory.h"

#include <algorithm>

namespace warpfold::codegen::emulator::ptx {
namespace {

/// `Element` is what memory holds, and a narrow one is extended to a word.
template <class Element>
using Held = std::conditional_t<sizeof(Element) == 8, u64, u32>;

// NOLINTBEGIN(bugprone-signed-char-misuse): a signed byte is meant to be extended.
template <class Element>
void run_load(Executor& warp, const Instruction& instruction) {
  const auto& addressing = instruction.detail<Addressing>();
  Payload data;
  load(warp, instruction.site, addressing, {warp, addressing, instruction.source(0), warp.lanes()},
       data.data());
  const View<Element> elements{data.data()};
  const int count = instruction.results;
  Row<Held<Element>> values;
  if (count == 1) {
    for (int lane = 0; lane < warp_size; ++lane) values[lane] = elements[lane];
    return warp.write(instruction.result(), values);
  }
  for (int i = 0; i < count; ++i) {
    for (int lane = 0; lane < warp_size; ++lane) values[lane] = elements[lane * count + i];
    warp.write(instruction.result(i), values);
  }
}
// NOLINTEND(bugprone-signed-char-misuse)

/// For a parameter of the kernel at a constant address, which every lane reads alike.
template <class Element>
void run_load_argument(Executor& warp, const Instruction& instruction) {
  const View<Element> elements{warp.launch().arguments.data() + instruction.detail<u64>()};
  for (int i = 0; i < instruction.results; ++i)
    warp.fill<Held<Element>>(instruction.result(i), elements[i]);
}

template <class Element>
void run_store(Executor& warp, const Instruction& instruction) {
  const auto& addressing = instruction.detail<Addressing>();
  const int count = instruction.sources - 1;
  std::array<Element, sizeof(Payload) / sizeof(Element)> elements;
  for (int i = 0; i < count; ++i) {
    const auto values = warp.read<Held<Element>>(instruction.source(1 + i));
    for (int lane = 0; lane < warp_size; ++lane)
      elements[lane * count + i] = static_cast<Element>(values[lane]);
  }
  store(warp, instruction.site, addressing, {warp, addressing, instruction.source(0), warp.lanes()},
        reinterpret_cast<const std::byte*>(elements.data()));
}

/// Calls `make` with a zero of the type that an element is moved as.
template <class Make>
Handler by_element(Type type, const Make& make) {
  if (type.bits == 8) return type.is_signed() ? make(std::int8_t{}) : make(u8{});
  if (type.bits == 16) return type.is_signed() ? make(std::int16_t{}) : make(u16{});
  return type.bits == 32 ? make(u32{}) : make(u64{});
}

struct Transfer {
  Addressing addressing;
  Type type;
  int count = 1;
};

Transfer take_transfer(Decoder& d) {
  Transfer transfer{{.space = d.take_state_space()}};
  take_memory_order(d, transfer.addressing);
  take_cache_hints(d, 2);
  transfer.count = d.take_vector();
  const Type type = d.take_type("b8 b16 b32 b64 b128 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64");
  transfer.addressing.bytes = transfer.count * type.bytes();
  transfer.count *= type.count;
  transfer.type = type.element();
  if (transfer.addressing.bytes > widest_access) d.malformed("moves more than 32 bytes");
  if (transfer.addressing.bytes > 16) d.needs(100);
  return transfer;
}

/// The items of a vector that is moved. Memory is not touched where one is `_`. Nor does a load
/// count where nothing reads its register, since compilers round a run of loads up to a whole
/// vector.
std::span<const Operand> take_elements(Decoder& d, int operand, Type type, int count,
                                       Addressing& addressing) {
  const std::span<const Operand> items = d.elements(d.operand(operand), count);
  addressing.skipped = ~d.statement().used_bytes & ((u64{1} << addressing.bytes) - 1);
  const auto is_unread = [&](const Operand& item) {
    return operand == 0 && item.kind == Operand::Kind::reg &&
           d.frame().function.mentions[item.index] == 1;
  };
  const bool is_read = !std::ranges::all_of(items, is_unread);
  for (int i = 0; i < count; ++i) {
    if (items[i].kind == Operand::Kind::sink || (is_read && is_unread(items[i])))
      addressing.skipped |= ((1U << type.bytes()) - 1) << i * type.bytes();
  }
  return items;
}

bool is_constant(Decoder& d, Value value) {
  return d.draft().registers[value.id].role == Draft::Register::Role::constant;
}

/// Where in the launch's arguments a load reads, if that is constant and no fault.
std::optional<u64> argument_offset(Decoder& d, Value base, const Addressing& addressing) {
  if (addressing.space != StateSpace::param || !is_constant(d, base)) return std::nullopt;
  const u64 address = d.draft().registers[base.id].value + addressing.offset;
  const u64 index = address / LocalArray::spacing - 1;
  const u64 offset = address % LocalArray::spacing;
  const std::vector<LocalArray>& arrays = d.draft().program.local_arrays;
  if (index >= arrays.size() || !arrays[index].is_argument) return std::nullopt;
  if (offset + addressing.bytes > arrays[index].bytes || offset % addressing.bytes != 0)
    return std::nullopt;
  return arrays[index].offset + offset;
}

void decode_ld(Decoder& d) {
  auto [addressing, type, count] = take_transfer(d);
  d.take("nc");
  const Value base = decode_address(d, d.operand(1), addressing);
  const std::span<const Operand> items = take_elements(d, 0, type, count, addressing);
  if (addressing.space == StateSpace::shared && !addressing.strong && is_constant(d, base)) {
    const bool deferred = d.frame().hoisted_loads.defer(d, base, addressing, items);
    addressing.speculation =
        deferred ? Access::Speculation::certain : Access::Speculation::possible;
  }
  std::vector<Value> results;
  for (const Operand& item : items) results.push_back(d.destination(item, type, true));
  if (const std::optional<u64> offset = argument_offset(d, base, addressing)) {
    d.emit(by_element(type, []<class T>(T) -> Handler { return run_load_argument<T>; }), results,
           {}, d.keep(*offset));
  } else {
    d.emit(by_element(type, []<class T>(T) -> Handler { return run_load<T>; }), results, {&base, 1},
           d.keep(addressing));
  }
}

void decode_st(Decoder& d) {
  auto [addressing, type, count] = take_transfer(d);
  if (addressing.space == StateSpace::constant) d.malformed("writes constant memory");
  std::vector<Value> sources{decode_address(d, d.operand(0), addressing)};
  for (const Operand& item : take_elements(d, 1, type, count, addressing)) {
    sources.push_back(item.kind == Operand::Kind::sink ? d.constant(width_for(type), 0)
                                                       : d.source(item, type, true));
  }
  d.emit(by_element(type, []<class T>(T) -> Handler { return run_store<std::make_unsigned_t<T>>; }),
         {}, sources, d.keep(addressing));
}

StateSpace named_space(Decoder& d) {
  const StateSpace space = d.take_state_space();
  if (space == StateSpace::generic) d.malformed("names no state space");
  return space;
}

void decode_cvta(Decoder& d) {
  const bool from_generic = d.take("to");
  const u64 window = window_of(named_space(d));
  const Type type = d.take_type("u64");
  d.result(type, d.map([](u64 address, u64 shift) { return address + shift; }, d.source(1, type),
                       d.constant(Width::wide, from_generic ? -window : window)));
}

void decode_isspacep(Decoder& d) {
  const Value window = d.constant(Width::wide, window_of(named_space(d)));
  d.result(types::pred, d.map_slowly(
                            [](u64 address, u64 wanted) {
                              const u64 start = address >> 32 << 32;
                              const bool windowed = start == window_of(StateSpace::constant) ||
                                                    start >= window_of(StateSpace::shared);
                              return (windowed ? start : 0) == wanted;
                            },
                            d.source(1, types::b64), window));
}

void decode_fence(Decoder& d) {
  if (d.take("mbarrier_init")) {
    for (const char* name : {"release", "cluster"}) d.take_one(name);
    return d.needs(90);
  }
  if (d.take("proxy")) {
    d.take_one("async");
    d.needs(90);
    if (d.take_state_space() == StateSpace::global) return;
    d.emit([](Executor& warp, const Instruction&) { warp.block().fence_proxy(warp.index()); }, {},
           {});
    return;
  }
  const bool acquires_only = d.take_any("acquire release acq_rel sc") == 0;
  d.take_one("cta cluster gpu gl sys");
  // A strong read acquires by itself.
  if (acquires_only) return;
  d.emit([](Executor& warp, const Instruction&) { warp.block().release(warp.index(), {}); }, {},
         {});
}

/// A prefetch may name any address, and changes nothing.
void decode_prefetch(Decoder& d) {
  Addressing addressing{.space = d.take_state_space()};
  d.take_one("L1 L2 L2::evict_last L2::evict_normal");
  decode_address(d, d.operand(0), addressing);
}

/// A policy is an opaque value that only cache hints take.
void decode_createpolicy(Decoder& d) {
  d.take_one("fractional");
  d.take_one("L2::evict_last L2::evict_normal L2::evict_first L2::evict_unchanged");
  d.take_any("L2::evict_first L2::evict_unchanged");
  d.needs(80);
  if (d.operand_count() > 1) d.source(1, types::f32);
  d.result(d.take_type("b64"), d.constant(Width::wide, 0));
}

}  // namespace

void take_memory_order(Decoder& d, Addressing& addressing) {
  const int order = d.take_any("weak volatile relaxed acquire release acq_rel");
  addressing.strong |= order > 0;
  addressing.releases = order >= 4;
  if (addressing.strong) {
    d.take("mmio");
    d.take_any("cta cluster gpu sys");
  }
}

void take_cache_hints(Decoder& d, int policy) {
  while (d.take_any("ca cg cs lu cv wb wt L1::evict_normal L1::evict_unchanged L1::evict_first "
                    "L1::evict_last L1::no_allocate L2::evict_normal L2::evict_first "
                    "L2::evict_last L2::64B L2::128B L2::256B") >= 0) {
  }
  if (!d.take("L2::cache_hint")) return;
  d.needs(80);
  d.source(policy, types::b64);
}

Value decode_address(Decoder& d, const Operand& operand, Addressing& addressing) {
  if (operand.kind != Operand::Kind::address || operand.items.size() != 1)
    d.malformed("needs an address in brackets");
  Operand base = operand.items[0];
  addressing.offset = std::exchange(base.value, 0);
  if (base.kind == Operand::Kind::variable && addressing.space == StateSpace::generic) {
    addressing.offset += window_of(d.draft().module.variables[base.index].space);
  }
  const bool narrow =
      base.kind == Operand::Kind::reg && d.frame().registers[base.index].width == Width::word;
  addressing.base_width = narrow ? Width::word : Width::wide;
  return d.source(base, narrow ? types::b32 : types::b64);
}

void add_memory_accesses(Opcodes& table) {
  table.any.insert({{"ld", decode_ld},
                    {"ldu", decode_ld},
                    {"st", decode_st},
                    {"cvta", decode_cvta},
                    {"isspacep", decode_isspacep},
                    {"fence", decode_fence},
                    {"membar", decode_fence},
                    {"prefetch", decode_prefetch},
                    {"prefetchu", decode_prefetch},
                    {"createpolicy", decode_createpolicy}});
}

}  // namespace warpfold::codegen::emulator::ptx

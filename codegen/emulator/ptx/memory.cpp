// Loads, stores, addresses and fences. Global and shared memory belong to the Block, while local
// memory and parameters are kept and checked here.
#include "codegen/emulator/ptx/memory.h"

#include <fmt/core.h>

namespace warpfold::codegen::emulator::ptx {
namespace {

/// The array that holds the whole access. If there is none, reports that and returns null.
const LocalArray* find_local(Executor& warp, Site site, int lane, u64 address,
                             const Addressing& addressing, bool writes) {
  const int bytes = addressing.bytes;
  const std::vector<LocalArray>& arrays = warp.program().local_arrays;
  // An address just below an array is a negative index into it.
  const u64 nearest = (address + LocalArray::spacing / 4) / LocalArray::spacing - 1;
  const LocalArray* array = nearest < arrays.size() ? &arrays[nearest] : nullptr;
  const s64 offset = array ? static_cast<s64>(address - array->address) : -1;
  const bool inside = offset >= 0 && offset + bytes <= array->bytes;
  const bool read_only = inside && writes && array->is_argument;
  if (inside && !read_only && address % addressing.needed_alignment() == 0) return array;

  const Fault::Kind kind = !inside     ? Fault::Kind::out_of_range
                           : read_only ? Fault::Kind::store_to_input
                                       : Fault::Kind::misaligned;
  warp.block().report(kind, site, warp.thread(lane), [&] {
    const std::string action = fmt::format("{} {} bytes", writes ? "writes" : "reads", bytes);
    if (!array)
      return fmt::format("{} at the local address {:#x}, far outside every array", action, address);
    return fmt::format(
        "{} at byte {} of the {} {}, {}", action, offset,
        array->is_argument ? "parameter" : "local array", array->name,
        !inside     ? fmt::format("which has {}", array->bytes)
        : read_only ? "which is read-only"
                    : fmt::format("which is not aligned to {}", addressing.needed_alignment()));
  });
  return nullptr;
}

std::byte* local_place(Executor& warp, const LocalArray& array, int lane, u64 address) {
  return warp.local_memory() + std::size_t{warp.program().local_bytes} * lane + array.offset +
         (address - array.address);
}

const std::byte* argument_place(const Executor& warp, const LocalArray& array, u64 address) {
  return warp.launch().arguments.data() + array.offset + (address - array.address);
}

/// Calls `move` for each run of bytes that is not skipped, with its offset.
template <class Move>
void for_each_run(const Addressing& whole, const Places& places, const Move& move) {
  const u64 used = ~u64{whole.skipped} & ((u64{1} << whole.bytes) - 1);
  for (int first = std::countr_zero(used); first < whole.bytes;) {
    Addressing run = whole;
    run.bytes = std::countr_one(used >> first);
    run.skipped = 0;
    run.alignment = 1 << std::countr_zero<u32>(first | whole.bytes);
    Places shifted = places;
    for (u64& address : shifted.addresses) address += first;
    move(run, shifted, first);
    first += run.bytes + std::countr_zero(used >> (first + run.bytes));
  }
}

void load_runs(Executor& warp, Site site, const Addressing& whole, const Places& places,
               std::byte* data) {
  fill_with(warp.block().poison(), data, warp_size * whole.bytes);
  for_each_run(whole, places, [&](const Addressing& run, const Places& shifted, int first) {
    Payload part;
    load(warp, site, run, shifted, part.data());
    for (int lane = 0; lane < warp_size; ++lane) {
      std::memcpy(data + lane * whole.bytes + first, &part[lane * run.bytes], run.bytes);
    }
  });
}

void store_runs(Executor& warp, Site site, const Addressing& whole, const Places& places,
                const std::byte* data) {
  for_each_run(whole, places, [&](const Addressing& run, const Places& shifted, int first) {
    Payload part;
    for (int lane = 0; lane < warp_size; ++lane) {
      std::memcpy(&part[lane * run.bytes], data + lane * whole.bytes + first, run.bytes);
    }
    store(warp, site, run, shifted, part.data());
  });
}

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

/// The items of a vector that is moved. Memory is not touched where one is `_`.
std::span<const Operand> take_elements(Decoder& d, int operand, Type type, int count,
                                       Addressing& addressing) {
  const std::span<const Operand> items = d.elements(d.operand(operand), count);
  addressing.skipped = ~d.statement().used_bytes & ((u64{1} << addressing.bytes) - 1);
  for (int i = 0; i < count; ++i) {
    if (items[i].kind == Operand::Kind::sink)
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

Places::Places(const Executor& warp, const Addressing& addressing, Slot base, Mask lanes) {
  const StateSpace space = addressing.space;
  const u64 offset = addressing.offset;
  // An address in a window has 32 bits, whatever holds it.
  const u64 kept = window_of(space) != 0 ? UINT32_MAX : UINT64_MAX;
  const u64 origin = space == StateSpace::constant ? window_of(space) : 0;
  const auto compute = [&](auto bases) {
    for (int lane = 0; lane < warp_size; ++lane)
      addresses[lane] = ((bases[lane] + offset) & kept) + origin;
  };
  if (addressing.base_width == Width::wide) {
    compute(warp.read<u64>(base));
  } else {
    compute(warp.read<u32>(base));
  }
  if (space == StateSpace::shared) shared = lanes;
  if (space == StateSpace::local || space == StateSpace::param) local = lanes;
  if (space == StateSpace::generic) {
    for_each_lane(lanes, [&](int lane) {
      const u64 window = addresses[lane] >> 32 << 32;
      if (window != window_of(StateSpace::shared) && window != window_of(StateSpace::local)) return;
      (window == window_of(StateSpace::shared) ? shared : local) |= lane_bit[lane];
      addresses[lane] -= window;
    });
  }
  global = lanes & ~shared & ~local;
}

Access Places::access(const Executor& warp, Site site, const Addressing& addressing,
                      Space space) const {
  return {.site = site,
          .warp = warp.index(),
          .lanes = space == Space::global ? global : shared,
          .addresses = addresses.data(),
          .space = space,
          .bytes = addressing.bytes,
          .alignment = addressing.needed_alignment(),
          .strong = addressing.strong,
          .speculation = addressing.speculation};
}

void load(Executor& warp, Site site, const Addressing& addressing, const Places& places,
          std::byte* data) {
  if (addressing.skipped != 0) return load_runs(warp, site, addressing, places, data);
  Block& block = warp.block();
  const int bytes = addressing.bytes;
  if (addressing.strong) warp.note_polling();
  if (places.global != 0) block.load(places.access(warp, site, addressing, Space::global), data);
  if (places.shared != 0) block.load(places.access(warp, site, addressing, Space::shared), data);
  for_each_lane(places.local, [&](int lane) {
    const u64 address = places.addresses[lane];
    const LocalArray* array = find_local(warp, site, lane, address, addressing, false);
    if (!array) return fill_with(block.poison(), data + lane * bytes, bytes);
    std::memcpy(data + lane * bytes,
                array->is_argument ? argument_place(warp, *array, address)
                                   : local_place(warp, *array, lane, address),
                bytes);
  });
}

void store(Executor& warp, Site site, const Addressing& addressing, const Places& places,
           const std::byte* data) {
  if (addressing.skipped != 0) return store_runs(warp, site, addressing, places, data);
  Block& block = warp.block();
  const int bytes = addressing.bytes;
  if (addressing.releases) block.release(warp.index(), {});
  if (places.global != 0) block.store(places.access(warp, site, addressing, Space::global), data);
  if (places.shared != 0) block.store(places.access(warp, site, addressing, Space::shared), data);
  for_each_lane(places.local, [&](int lane) {
    const u64 address = places.addresses[lane];
    if (const LocalArray* array = find_local(warp, site, lane, address, addressing, true)) {
      std::memcpy(local_place(warp, *array, lane, address), data + lane * bytes, bytes);
    }
  });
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

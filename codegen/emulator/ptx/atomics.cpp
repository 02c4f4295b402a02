// atom and red.
#include "codegen/emulator/ptx/memory.h"
#include "codegen/emulator/ptx/reals.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

/// In the order of `operation_names`.
enum class Operation : u8 { add, min, max, exch, cas, bit_and, bit_or, bit_xor, inc, dec };
constexpr std::string_view operation_names = "add min max exch cas and or xor inc dec";

/// Its sources are the base, `count` values, and for cas `count` replacements.
struct Atomic {
  Addressing addressing;
  Operation operation = Operation::add;
  Type type;
  int count = 1;
};

template <class Format>
u64 combine_halves(Operation operation, u32 old, u32 given) {
  const double a = Format::decode(old);
  const double b = Format::decode(given);
  return Format::encode(
      operation == Operation::add ? a + b : extreme(a, b, operation == Operation::max, false));
}

u64 combine_floats(Operation operation, Type type, u64 old, u64 given, Space space) {
  if (type == types::f64)
    return std::bit_cast<u64>(std::bit_cast<double>(old) + std::bit_cast<double>(given));
  if (type == types::f32) {
    // Only the units that serve global memory flush subnormals.
    const auto seen = [&](float x) { return space == Space::global ? flushed(x) : x; };
    const auto real = [&](u64 bits) { return seen(std::bit_cast<float>(static_cast<u32>(bits))); };
    return std::bit_cast<u32>(canonical(seen(real(old) + real(given))));
  }
  const auto combine =
      type.kind == Type::Kind::bfloat ? combine_halves<BFloat> : combine_halves<Half>;
  return combine(operation, old, given) | combine(operation, old >> 16, given >> 16) << 16;
}

u64 combine_integers(Operation operation, Type type, u64 old, u64 given) {
  const u64 sign = type.is_signed() ? u64{1} << (type.bits - 1) : 0;
  const bool below = (old ^ sign) < (given ^ sign);
  switch (operation) {
    case Operation::add: return old + given;
    case Operation::min: return below ? old : given;
    case Operation::max: return below ? given : old;
    case Operation::bit_and: return old & given;
    case Operation::bit_or: return old | given;
    case Operation::bit_xor: return old ^ given;
    case Operation::inc: return below ? old + 1 : 0;
    case Operation::dec: return old == 0 || old > given ? given : old - 1;
    default: return given;
  }
}

void run_atomic(Executor& warp, const Instruction& instruction) {
  const auto& atomic = instruction.detail<Atomic>();
  const Addressing& addressing = atomic.addressing;
  const int size = atomic.type.bytes();
  const auto source = [&](int i, int lane) -> u64 {
    const Slot slot = instruction.source(1 + i);
    return size == 8 ? warp.read<u64>(slot)[lane]
                     : warp.read<u32>(slot)[lane] & ~0U >> (32 - 8 * size);
  };
  Block& block = warp.block();
  const Places places(warp, addressing, instruction.source(0), warp.lanes());
  for_each_lane(places.local, [&](int lane) {
    block.report(Fault::Kind::out_of_range, instruction.site, warp.thread(lane),
                 [] { return "makes an atomic access to local memory, which the chip cannot do"; });
  });
  if (addressing.releases) block.release(warp.index(), {});
  warp.note_polling();

  // A lane whose access is refused keeps the poison.
  std::array<Row<u64>, 8> olds;
  const u64 poison = block.poison();
  for (int i = 0; i < atomic.count; ++i) olds[i].fill(poison);
  for (const Space space : {Space::global, Space::shared}) {
    Access access = places.access(warp, instruction.site, addressing, space);
    if (access.lanes == 0) continue;
    access.compares = atomic.operation == Operation::cas;
    block.update(access, [&](int lane, std::byte* place) {
      bool matches = true;
      for (int i = 0; i < atomic.count; ++i) {
        u64& old = olds[i][lane] = 0;
        std::memcpy(&old, place + i * size, size);
        matches &= old == source(i, lane);
      }
      if (atomic.operation == Operation::cas && !matches) return;
      for (int i = 0; i < atomic.count; ++i) {
        const u64 given = source(atomic.operation == Operation::cas ? atomic.count + i : i, lane);
        const u64 value =
            atomic.type.is_float()
                ? combine_floats(atomic.operation, atomic.type, olds[i][lane], given, space)
                : combine_integers(atomic.operation, atomic.type, olds[i][lane], given);
        std::memcpy(place + i * size, &value, size);
      }
    });
  }
  for (int i = 0; i < instruction.results; ++i) {
    if (size == 8) {
      warp.write(instruction.result(i), olds[i]);
    } else {
      Row<u32> words;
      std::ranges::copy(olds[i], words.begin());
      warp.write(instruction.result(i), words);
    }
  }
}

std::string_view types_for(Operation operation, bool vector) {
  switch (operation) {
    case Operation::add:
      return vector ? "f32 f16 f16x2 bf16 bf16x2" : "u32 s32 u64 s64 f32 f64 f16 f16x2 bf16 bf16x2";
    case Operation::min:
    case Operation::max: return vector ? "f16 f16x2 bf16 bf16x2" : "u32 s32 u64 s64";
    case Operation::exch: return "b32 b64 b128";
    case Operation::cas: return "b16 b32 b64 b128";
    case Operation::inc:
    case Operation::dec: return "u32";
    default: return "b32 b64";
  }
}

void decode_atomic(Decoder& d) {
  const int first = d.statement().opcode == "atom" ? 1 : 0;
  Atomic atomic{{.space = d.take_state_space(), .strong = true},
                static_cast<Operation>(d.take_one(operation_names))};
  const int values = atomic.operation == Operation::cas ? 2 : 1;
  take_memory_order(d, atomic.addressing);
  take_cache_hints(d, first + 1 + values);
  atomic.count = atomic.operation <= Operation::max ? d.take_vector() : 1;
  atomic.type = d.take_type(types_for(atomic.operation, atomic.count > 1));
  if (atomic.type.is_float() && atomic.type.bits == 16) d.take_one("noftz");
  if (atomic.type.total_bits() == 128) {
    atomic.type = types::b64;
    atomic.count = 2;
  }
  if (atomic.count > 1 || atomic.type.kind == Type::Kind::bfloat) d.needs(90);
  atomic.addressing.bytes = atomic.count * atomic.type.bytes();
  if (atomic.addressing.bytes > 16) d.malformed("changes more than 16 bytes");

  std::vector<Value> sources{decode_address(d, d.operand(first), atomic.addressing)};
  for (int k = 1; k <= values; ++k) {
    for (const Operand& item : d.elements(d.operand(first + k), atomic.count)) {
      sources.push_back(d.source(item, atomic.type));
    }
  }
  std::vector<Value> results;
  if (first == 1 && d.operand(0).kind != Operand::Kind::sink) {
    for (const Operand& item : d.elements(d.operand(0), atomic.count)) {
      results.push_back(d.destination(item, atomic.type));
    }
  }
  d.emit(run_atomic, results, sources, d.keep(atomic));
}

}  // namespace

void add_atomics(Opcodes& table) { table.any["atom"] = table.any["red"] = decode_atomic; }

}  // namespace warpfold::codegen::emulator::ptx

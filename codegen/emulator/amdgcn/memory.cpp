#include "codegen/emulator/amdgcn/memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "codegen/emulator/amdgcn/bits.h"
#include "codegen/emulator/amdgcn/matrix.h"
#include "codegen/emulator/amdgcn/operations.h"
#include "codegen/emulator/amdgcn/wave.h"

namespace warpfold::codegen::emulator::amdgcn {
namespace {

using std::uint64_t;
using Queue = WaitCounters::Queue;

constexpr int most_words = 4;  // That one lane moves.

/// One access by a wave, whose lanes may go to different kinds of memory.
class Request {
 public:
  Request(Wave& wave, const Instruction& instruction)
      : wave_(wave),
        instruction_(instruction),
        bytes_(instruction.transfer.bytes),
        time_(wave.thorough ? wave.block.now() : 0) {}

  std::array<uint64_t, max_lanes> addresses;

  /// Sets the addresses to `base` plus the instruction's vector address.
  void address_from(uint64_t base, uint64_t kept_bits = ~uint64_t{0}) {
    const Operand& operand = instruction_.sources[vector_address];
    const Word* lanes = wave_.lanes_of(operand.index);
    const int count = wave_.size;
    if (!operand.present()) {
      std::fill_n(addresses.begin(), count, base & kept_bits);
    } else if (operand.words == 2) {
      for (int i = 0; i < count; ++i) addresses[i] = base + lane_value<uint64_t>(lanes, i);
    } else {
      for (int i = 0; i < count; ++i) addresses[i] = (base + lanes[i]) & kept_bits;
    }
  }

  /// Takes the data to store from registers. An atomic operation reads its own.
  void take(const Operand& operand) {
    if (!operand.present() || instruction_.atomic_compute != nullptr) return;
    const Word* lanes = wave_.lanes_of(operand.index);
    const int count = wave_.size;
    if (bytes_ == sizeof(Word)) {
      std::memcpy(data_.data(), lanes, count * sizeof(Word));
    } else if (bytes_ < 4) {
      for (int lane = 0; lane < count; ++lane) {
        const Word value = lanes[lane] >> operand.shift;
        for (int i = 0; i < bytes_; ++i)
          *(place(lane) + i) = static_cast<std::byte>(value >> 8 * i);
      }
    } else {
      for (int word = 0; word < operand.words; ++word, lanes += max_lanes) {
        for (int lane = 0; lane < count; ++lane) data_[lane * operand.words + word] = lanes[lane];
      }
    }
  }

  /// Gives registers the data that was loaded.
  void give(const Operand& operand) {
    if (!operand.present()) return;
    const LaneSet lanes = wave_.exec();
    wave_.suspects.assign(operand, lanes, {});
    if (bytes_ == sizeof(Word)) return wave_.write_lanes(operand, data_.data(), lanes);
    std::array<Word, std::size_t{most_words} * max_lanes> values;
    const int count = wave_.size;
    if (bytes_ < 4) {
      widen(operand, values.data());
    } else {
      for (int word = 0, words = operand.words; word < words; ++word) {
        for (int i = 0; i < count; ++i) values[word * max_lanes + i] = data_[i * words + word];
      }
    }
    wave_.write_lanes(operand, values.data(), lanes);
  }

  /// Lanes that are on without a thread, as in whole-wave mode, reach only scratch memory.
  void in(Space space, LaneSet lanes) {
    if (const LaneSet absent = lanes & ~wave_.threads; absent != 0) give_poison(absent);
    lanes &= wave_.threads;
    if (lanes == 0) return;
    if (wave_.suspects.any()) {
      for (const Operand& source : instruction_.sources) {
        wave_.expect_trusted(instruction_, wave_.suspects.of(source).only(lanes));
      }
    }
    // The chips are set up to take any alignment, except in atomic operations.
    Access access{.site = instruction_.site,
                  .warp = wave_.index,
                  .lanes = lanes,
                  .addresses = addresses.data(),
                  .space = space,
                  .bytes = bytes_,
                  .strong = instruction_.transfer.strong};
    if (instruction_.atomic_compute != nullptr) {
      access.alignment = bytes_;
      access.strong = true;
      access.compares = instruction_.transfer.compares;
      release(space);
      give_poison(lanes);
      wave_.block.update(access, [this](int lane, std::byte* memory) { update(lane, memory); });
    } else if (stores()) {
      access.strong |= space == Space::global && may_be_atomic_store();
      if (access.strong) release(space);
      wave_.block.store(access, place(0));
    } else {
      if (space == Space::shared) access.speculation = speculation(lanes);
      // Only an aligned load can have been widened.
      const bool aligned =
          (addresses[std::countr_zero(lanes)] & (std::bit_ceil<Word>(bytes_) - 1)) == 0;
      if (aligned && bytes_ == instruction_.transfer.bytes)
        access.padding = instruction_.transfer.padding;
      wave_.block.load(access, place(0));
    }
  }

  void in_scratch(LaneSet lanes) {
    for_each_lane(lanes, [&](int lane) {
      const uint64_t address = addresses[lane];
      if (address + bytes_ > wave_.descriptor.scratch_bytes) return outside_scratch(lane);
      const std::size_t needed = (address + bytes_ + 3) / 4 * max_lanes;
      if (const std::size_t had = wave_.scratch.size(); had < needed) {
        wave_.scratch.resize(needed);
        wave_.fill_with_poison(&wave_.scratch[had], needed - had);
      }
      if (instruction_.atomic_compute == nullptr) {
        return copy_scratch(lane, place(lane), stores());
      }
      std::array<std::byte, sizeof(uint64_t)> value{};
      copy_scratch(lane, value.data(), false);
      update(lane, value.data());
      copy_scratch(lane, value.data(), true);
    });
  }

  /// For a lane of which only the first `bytes` bytes are inside its buffer. The rest read as zero.
  void in_part(int lane, int bytes) {
    if (!stores()) std::memset(place(lane), 0, bytes_);
    if (bytes == 0 || instruction_.atomic_compute != nullptr) return;
    Request part = *this;
    part.bytes_ = bytes;
    std::memcpy(part.place(lane), place(lane), bytes);
    part.in(Space::global, only(lane));
    std::memcpy(place(lane), part.place(lane), bytes);
  }

  /// Tells the wait counters that the access has started.
  void count(Queue queue, std::optional<Space> space, bool fills = true) const {
    if (instruction_.transfer.to_lds) return send_to_lds();
    if (!wave_.thorough) return;
    const Operand& result = instruction_.results[0];
    if (queue == Queue::loads && !result.present() && wave_.chip.generation >= 10) {
      queue = Queue::stores;
    }
    wave_.counters.start(queue, instruction_.site, fills ? result : Operand{}, space, time_);
  }

 private:
  /// The LDS may change at any time until the wait. So it gets poison at once, and the data then.
  void send_to_lds() const {
    std::array<uint64_t, max_lanes> places;
    for (int lane = 0; lane < max_lanes; ++lane) {
      places[lane] =
          field(wave_.scalars[scalar::m0], 0, 18) + instruction_.transfer.offset + lane * bytes_;
    }
    const Access access{.site = instruction_.site,
                        .warp = wave_.index,
                        .lanes = wave_.active(),
                        .space = Space::shared,
                        .bytes = bytes_};
    const auto store = [&block = wave_.block, access, places](const auto& words) {
      Access placed = access;
      placed.addresses = places.data();
      if (placed.lanes != 0) block.store(placed, reinterpret_cast<const std::byte*>(words.data()));
    };
    if (!wave_.thorough) return store(data_);
    auto poison = data_;
    wave_.fill_with_poison(poison.data(), poison.size());
    store(poison);
    wave_.counters.start(Queue::loads, instruction_.site, {}, Space::global, time_,
                         [store, data = data_] { store(data); });
  }

  bool stores() const {
    return instruction_.sources[first_data].present() && instruction_.atomic_compute == nullptr;
  }
  std::byte* place(int lane) {
    return reinterpret_cast<std::byte*>(data_.data()) + std::ptrdiff_t{lane} * bytes_;
  }

  /// Some chips write every store through their caches, so an atomic store looks like any other.
  /// It is told apart only by the rest of its kernel.
  bool may_be_atomic_store() const {
    const bool marked = wave_.chip.cdna >= 3 || wave_.chip.generation >= 12;
    return !marked && !wave_.launch.strict && bytes_ <= 8 && wave_.program.polls();
  }

  /// LLVM may move a load from a constant address out of the branch that guards it. Only
  /// Warpfold's own code says where it surely has.
  Access::Speculation speculation(LaneSet lanes) const {
    using enum Access::Speculation;
    if (!wave_.launch.strict || !wave_.thorough) return none;
    const uint64_t first = addresses[std::countr_zero(lanes)];
    for (; lanes != 0; lanes &= lanes - 1) {
      if (addresses[std::countr_zero(lanes)] != first) return none;
    }
    const std::vector<Location::Line>& lines = wave_.program.lines.of(instruction_.site);
    return !lines.empty() && lines.back().number == hoisted_line ? certain : possible;
  }

  void release(Space space) const {
    Completed completed = wave_.completed();
    if (space == Space::shared) completed.shared = Completed::all;  // The LDS keeps their order.
    wave_.block.release(wave_.index, completed);
  }

  void give_poison(LaneSet lanes) {
    if (stores()) return;
    const std::array poison{wave_.block.poison(), wave_.block.poison()};
    for_each_lane(lanes, [&](int lane) { std::memcpy(place(lane), poison.data(), bytes_); });
  }

  void widen(const Operand& operand, Word* values) {
    const Word* old = wave_.lanes_of(operand.index);
    const Word own = field(~Word{0}, 0, operand.bits) << operand.shift;
    const Word kept = wave_.chip.ecc ? 0 : ~own;
    for (int lane = 0; lane < wave_.size; ++lane) {
      const std::byte* bytes = place(lane);
      Word value = std::to_integer<Word>(bytes[0]);
      if (bytes_ == 2) value |= std::to_integer<Word>(bytes[1]) << 8;
      if (instruction_.transfer.sign_extends) value = sign_extended(value, 8 * bytes_);
      values[lane] = (value << operand.shift & own) | (old[lane] & kept);
    }
  }

  /// Keeps the old value as the lane's data.
  void update(int lane, std::byte* memory) {
    const auto value = [&](int index) -> uint64_t {
      const Word* words = wave_.lanes_of(index);
      return bytes_ == 8 ? lane_value<uint64_t>(words, lane) : words[lane];
    };
    const Operand& data = instruction_.sources[first_data];
    const Operand& extra = instruction_.sources[extra_source];
    // A second value has an operand of its own, or follows the first.
    const int second = extra.is_vector() ? extra.index : data.index + data.words - bytes_ / 4;
    uint64_t old = 0;
    std::memcpy(&old, memory, bytes_);
    const uint64_t now = instruction_.atomic_compute(old, value(data.index), value(second));
    std::memcpy(memory, &now, bytes_);
    std::memcpy(place(lane), &old, bytes_);
  }

  void copy_scratch(int lane, std::byte* data, bool into) {
    const auto copy = [&](auto step) {
      for (int i = 0; i < bytes_; i += step) {
        const uint64_t address = addresses[lane] + i;
        Word& word = wave_.scratch[address / 4 * max_lanes + lane];
        std::byte* memory = reinterpret_cast<std::byte*>(&word) + address % 4;
        std::memcpy(into ? memory : data + i, into ? data + i : memory, step);
      }
    };
    if ((addresses[lane] | bytes_) % 4 == 0) return copy(std::integral_constant<int, 4>());
    copy(std::integral_constant<int, 1>());
  }

  void outside_scratch(int lane) {
    give_poison(only(lane));
    if (!has(wave_.threads, lane)) return;
    wave_.block.report(Fault::Kind::out_of_range, instruction_.site, wave_.thread(lane), [&] {
      return fmt::format("{} byte {} of its local memory, which has {} bytes",
                         stores() ? "writes" : "reads", static_cast<std::int32_t>(addresses[lane]),
                         wave_.descriptor.scratch_bytes);
    });
  }

  Wave& wave_;
  const Instruction& instruction_;
  int bytes_;
  Time time_;
  std::array<Word, std::size_t{most_words} * max_lanes> data_;  // As Block wants it.
};

constexpr uint64_t low_word = 0xffffffff;

uint64_t scalar_base(const Wave& wave, const Instruction& instruction) {
  return wave.read(instruction.sources[scalar_address]) + instruction.transfer.offset;
}

/// The four words that describe a buffer.
struct Buffer {
  Buffer(const Wave& wave, int first)
      : base(wave.pair(first) & ((uint64_t{1} << 48) - 1)),
        stride(field(wave.scalars[first + 1], 16, 14)),
        records(wave.scalars[first + 2]),
        is_scratch(field(wave.scalars[first + 3], 23, 1) != 0) {}

  uint64_t base;
  Word stride;
  Word records;
  bool is_scratch;  ///< It adds the lane's number to the index, which interleaves the lanes.
};

}  // namespace

void access_shared(Wave& wave, const Instruction& instruction) {
  const Transfer& transfer = instruction.transfer;
  Request first(wave, instruction);
  first.address_from(transfer.offset, low_word);
  first.take(instruction.sources[first_data]);
  first.in(Space::shared, wave.exec());
  Operand result = instruction.results[0];
  if (transfer.paired) {
    Request second(wave, instruction);
    second.address_from(transfer.second_offset, low_word);
    second.take(instruction.sources[extra_source]);
    second.in(Space::shared, wave.exec());
    result.words /= 2;
    Operand upper = result;
    upper.index += result.words;
    second.give(upper);
  }
  first.give(result);
  if (transfer.transposed_bits != 0) transpose_loaded(wave, instruction, result);
  first.count(Queue::lds, Space::shared);
}

void access_global(Wave& wave, const Instruction& instruction) {
  Request request(wave, instruction);
  request.address_from(scalar_base(wave, instruction));
  request.take(instruction.sources[first_data]);
  request.in(Space::global, wave.exec());
  request.give(instruction.results[0]);
  request.count(Queue::loads, Space::global);
}

void access_scratch(Wave& wave, const Instruction& instruction) {
  Request request(wave, instruction);
  request.address_from(scalar_base(wave, instruction), low_word);
  request.take(instruction.sources[first_data]);
  request.in_scratch(wave.exec());
  request.give(instruction.results[0]);
  request.count(Queue::loads, std::nullopt);
}

void access_flat(Wave& wave, const Instruction& instruction) {
  Request request(wave, instruction);
  request.address_from(instruction.transfer.offset);
  request.take(instruction.sources[first_data]);
  LaneSet shared = 0;
  LaneSet scratch = 0;
  for_each_lane(wave.exec(), [&](int lane) {
    uint64_t& address = request.addresses[lane];
    const uint64_t aperture = address >> 32;
    if (aperture != shared_aperture && aperture != private_aperture) return;
    (aperture == shared_aperture ? shared : scratch) |= only(lane);
    address &= low_word;
  });
  const LaneSet global = wave.exec() & ~shared & ~scratch;
  request.in(Space::global, global);
  request.in(Space::shared, shared);
  request.in_scratch(scratch);
  request.give(instruction.results[0]);

  // Both counters count it, wherever it goes.
  const bool ordered = wave.chip.generation >= 10;
  const auto where = [](LaneSet lanes, Space space) {
    return lanes != 0 ? std::optional(space) : std::nullopt;
  };
  request.count(ordered ? Queue::loads : Queue::flat_global, where(global, Space::global),
                (global | scratch) != 0);
  request.count(ordered ? Queue::lds : Queue::flat_lds, where(shared, Space::shared), shared != 0);
}

void access_buffer(Wave& wave, const Instruction& instruction) {
  const Transfer& transfer = instruction.transfer;
  const Buffer buffer(wave, instruction.sources[scalar_address].index);
  const uint64_t base =
      buffer.base + static_cast<Word>(wave.read(instruction.sources[extra_source]));
  const Word* indices = wave.lanes_of(instruction.sources[vector_address].index);
  const Word* offsets = transfer.has_index ? indices + max_lanes : indices;
  Request request(wave, instruction);
  request.take(instruction.sources[first_data]);
  LaneSet whole = 0;
  for_each_lane(wave.exec(), [&](int lane) {
    const Word offset = (transfer.has_offset ? offsets[lane] : 0) + transfer.offset;
    if (buffer.is_scratch) {
      // The scalar offset counts the bytes of all lanes.
      request.addresses[lane] = (base / wave.size + offset) & low_word;
      return;
    }
    const Word index = transfer.has_index ? indices[lane] : 0;
    request.addresses[lane] = base + uint64_t{index} * buffer.stride + offset;
    // What lies outside the buffer is no fault: that is how Triton masks its accesses.
    const std::int64_t room =
        transfer.has_index && buffer.stride != 0
            ? (index < buffer.records ? transfer.bytes : 0)
            : std::max<std::int64_t>(std::int64_t{buffer.records} - offset, 0);
    if (room >= transfer.bytes) {
      whole |= only(lane);
    } else {
      request.in_part(lane, static_cast<int>(room / 4 * 4));
    }
  });
  if (buffer.is_scratch) request.in_scratch(wave.exec());
  request.in(Space::global, whole);
  request.give(instruction.results[0]);
  request.count(Queue::loads, buffer.is_scratch ? std::nullopt : std::optional(Space::global));
}

void load_scalars(Wave& wave, const Instruction& instruction) {
  const Transfer& transfer = instruction.transfer;
  const Operand& result = instruction.results[0];
  const int lane = std::countr_zero(wave.served());
  std::array<uint64_t, max_lanes> addresses;
  addresses[lane] = scalar_base(wave, instruction) + wave.read(instruction.sources[extra_source]);
  std::array<Word, std::size_t{16} * max_lanes> data;
  auto* const bytes = reinterpret_cast<std::byte*>(data.data());
  wave.block.load({.site = instruction.site,
                   .warp = wave.index,
                   .lanes = only(lane),
                   .addresses = addresses.data(),
                   .bytes = transfer.bytes,
                   .alignment = std::min<int>(transfer.bytes, 4),
                   .strong = transfer.strong,
                   .serves = wave.served(),
                   .padding = transfer.padding},
                  bytes);
  Word* const to = &wave.scalars[result.index];
  *to = 0;
  std::memcpy(to, bytes + std::ptrdiff_t{lane} * transfer.bytes, transfer.bytes);
  if (transfer.sign_extends) *to = sign_extended(*to, 8 * transfer.bytes);
  if (wave.thorough) {
    wave.counters.start(Queue::scalar_loads, instruction.site, result, std::nullopt, 0);
  }
}

void maintain_cache(Wave& wave, const Instruction& instruction) {
  if (!wave.thorough) return;
  wave.counters.start(static_cast<Queue>(instruction.immediate), instruction.site, {}, std::nullopt,
                      0);
}

}  // namespace warpfold::codegen::emulator::amdgcn

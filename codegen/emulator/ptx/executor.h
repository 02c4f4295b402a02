// One warp: its registers, and the choice of which of its lanes run next.
//
// Lanes are independent threads, but those at the same instruction execute it together. The group
// at the lowest address goes first. As the code is laid out so that only loops branch backward,
// lanes that part meet again at the first instruction that they have in common.
#pragma once

#include <cstring>
#include <optional>
#include <type_traits>
#include <vector>

#include "codegen/emulator/block.h"
#include "codegen/emulator/ptx/program.h"

namespace warpfold::codegen::emulator::ptx {

template <class T>
using Row = std::array<T, warp_size>;

/// A register, read as one T for each lane.
template <class T>
struct View {
  const std::byte* data;

  T operator[](int lane) const {
    if constexpr (std::is_same_v<T, bool>) {
      return (View<Mask>{data}[0] & lane_bit[lane]) != 0;
    } else {
      T value;
      std::memcpy(&value, data + lane * sizeof(T), sizeof(T));
      return value;
    }
  }
};

inline Mask lanes_holding(View<u32> values, u32 wanted) {
  Mask lanes = 0;
  for (int lane = 0; lane < warp_size; ++lane)
    lanes |= lane_bit[lane] & -Mask{values[lane] == wanted};
  return lanes;
}

/// The detail of an instruction at which lanes wait for each other. Its first source is their mask.
struct Collective {
  /// Writes the results of Executor::lanes(). `members` are all the lanes that take part. Some may
  /// be at other instructions, so they are read only through a register from Decoder::offer.
  void (*perform)(Executor&, const Instruction&, Mask members) = nullptr;
  int variant = 0;       ///< Lanes at different instructions meet if this and `perform` agree.
  bool aligned = false;  ///< Unless this demands one instruction.
  const void* details = nullptr;  ///< For `perform`.
};

/// The detail of a barrier. Its sources are its number, its count of threads, and a predicate.
enum class BarrierKind : u8 { sync, arrive, count, all, any, cluster_arrive, cluster_wait };

class Executor final : public Warp {
 public:
  Executor(const Program& program, const Launch& launch, int index, Block& block);

  void start() override;
  bool run() override;

  const Program& program() const { return program_; }
  const Launch& launch() const { return launch_; }
  Block& block() const { return block_; }
  /// Of this warp in its block.
  int index() const { return index_; }
  /// Of its block in the cluster.
  int rank() const { return thread(0) / launch_.block_threads(); }
  /// Whether it has passed a barrier of the cluster, and so knows that the other blocks exist.
  bool has_met_cluster() const { return has_met_cluster_; }
  int thread(int lane) const { return index_ * warp_size + lane; }
  /// Of each lane's thread along an axis of the block.
  const Row<u32>& coordinates(int axis) const { return coordinates_[axis]; }
  /// The lanes that execute the current instruction.
  Mask lanes() const { return lanes_; }
  /// Those that have a thread, even one that has exited.
  Mask existing() const { return existing_; }

  template <class T>
  View<T> read(Slot slot) const {
    return {registers_ + slot};
  }
  Mask predicate(Slot slot) const { return read<Mask>(slot)[0]; }

  /// These change only lanes().
  template <class T>
  void write(Slot slot, const Row<T>& values) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    if (lanes_ == live_) {
      std::memcpy(registers_ + slot, &values, sizeof values);
    } else {
      blend(slot, reinterpret_cast<const std::byte*>(&values), sizeof(T));
    }
  }
  template <class T>
  void fill(Slot slot, T value) {
    Row<T> values;
    values.fill(value);
    write(slot, values);
  }
  void write_predicate(Slot slot, Mask values) {
    const Mask merged = (predicate(slot) & ~lanes_) | (values & lanes_);
    std::memcpy(registers_ + slot, &merged, sizeof merged);
  }

  /// That of lane 0. The other lanes' follow, each Program::local_bytes long.
  std::byte* local_memory();
  /// What a family of instructions keeps beside the registers, such as copies in flight.
  struct State {
    virtual ~State() = default;
  };
  /// This warp's one T, which is made afresh in each block when it is first asked for.
  template <class T>
  T& state() {
    for (const auto& kept : states_) {
      if (auto* found = dynamic_cast<T*>(kept.get())) return *found;
    }
    return static_cast<T&>(*states_.emplace_back(std::make_unique<T>()));
  }
  /// A count that only rises, for the clock registers.
  u64 tick() { return ticks_ += 1000; }
  /// Notes a read that could be waiting for another thread's write.
  void note_polling() { polled_ = true; }
  /// Lets the other warps run when this one next branches backward.
  void give_way() { polled_ = gives_way_ = true; }

  /// Sends these of lanes() to another instruction.
  void branch(const Instruction& from, u32 target, Mask lanes);

  // Handlers.
  static void jump(Executor& warp, const Instruction& instruction);
  static void exit(Executor& warp, const Instruction& instruction);
  static void meet(Executor& warp, const Instruction& instruction);
  static void wait_at_barrier(Executor& warp, const Instruction& instruction);

 private:
  struct Group {
    const Instruction* at = nullptr;
    Mask lanes = 0;
  };
  struct Meeting : Group {
    Mask mask = 0;
  };
  struct BarrierWait : Group {
    std::optional<Block::Ticket> ticket;
  };

  void blend(Slot slot, const std::byte* values, std::size_t size);
  void execute_lowest();
  void make_ready(const Instruction* at, Mask lanes);
  void deactivate(Mask lanes);

  /// The lanes that a mask waits for.
  Mask awaited(Mask mask) const { return mask & (launch_.strict ? existing_ : live_); }
  bool same_meeting(const Meeting& a, const Meeting& b) const;
  Mask companions(const Meeting& meeting) const;
  void hold(Meeting meeting);
  void hold_complete_meetings();
  void break_deadlock();
  void arrive_at_barriers();
  void pass_barriers();

  const Program& program_;
  const Launch& launch_;
  Block& block_;
  const int index_;
  Mask existing_ = 0;
  std::array<Row<u32>, 3> coordinates_{};
  struct alignas(64) CacheLine {
    std::array<std::byte, 64> bytes;
  };
  std::vector<CacheLine> storage_;
  std::byte* registers_ = nullptr;
  std::vector<std::byte> local_memory_;
  bool local_memory_poisoned_ = false;
  std::vector<std::unique_ptr<State>> states_;

  Mask live_ = 0;    // Not exited.
  Mask active_ = 0;  // In the group that is running.
  Mask lanes_ = 0;   // Of those, the ones whose guard is true.
  const Instruction* next_ = nullptr;
  const Instruction* stop_ = nullptr;  // At or past this, another group goes first.
  std::vector<Group> ready_;           // The last is at the lowest address.
  std::vector<Group> resting_;         // They may be spinning, so all others go first.
  std::vector<Meeting> meetings_;
  std::vector<BarrierWait> barriers_;
  std::optional<Block::Ticket> cluster_ticket_;  // Of an arrival that has not been waited for.
  bool has_met_cluster_ = false;
  bool polled_ = false;
  bool gives_way_ = false;
  bool paused_ = false;
  u64 ticks_ = 0;
};

/// Fills memory with a value from Block::poison.
void fill_with(u64 pattern, std::byte* data, std::size_t bytes);

}  // namespace warpfold::codegen::emulator::ptx

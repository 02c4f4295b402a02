// Each thread runs on a fiber until it has to wait.
#include "codegen/emulator/spirv/bitcode.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <exception>
#include <limits>
#include <ranges>
#include <utility>

#include "codegen/emulator/block.h"
#include "codegen/emulator/spirv/fibers.h"
#include "codegen/emulator/spirv/requests.h"

namespace warpfold::codegen::emulator::spirv {
namespace {

using Kind = Fault::Kind;

constexpr LaneSet only(int lane) { return LaneSet{1} << lane; }

struct Thread {
  enum class State : std::uint8_t { ready, exchanging, at_barrier, done };

  int lane = 0;
  State state = State::ready;
  Fibers::Context* fiber = nullptr;
  Site site = 0;  ///< Where it waits.
  Operands operands{};
  MatrixOperands* matrices = nullptr;  ///< On its own stack.
  std::uint32_t result = 0;
};
using State = Thread::State;

class FiberWarp;
thread_local FiberWarp* running_warp = nullptr;

class FiberWarp final : public Warp, Lane {
 public:
  FiberWarp(const Image& image, const HostCode& code, const Launch& launch, int number,
            Block& block)
      : code_(code),
        kernel_(code.kernels[launch.entry]),
        arguments_(launch.arguments.size() / sizeof(std::uint64_t)),
        number_(number),
        block_(block),
        fibers_(Fibers::reserve(launch.threads(), code.stack_bytes + hook_stack_bytes,
                                [] { running_warp->run_thread(); })),
        requests_(code.sites, image.entries()[launch.entry].warp_size, block) {
    warp_size = image.entries()[launch.entry].warp_size;
    std::ranges::copy(launch.arguments, reinterpret_cast<std::byte*>(arguments_.data()));
    threads_.resize(std::min(warp_size, launch.threads() - number * warp_size));
    for (const Hooked& site : code.sites) sink_.resize(std::max<int>(sink_.size(), site.bytes));
  }

  ~FiberWarp() override {
    if (std::ranges::any_of(threads_, &Thread::fiber)) fibers_.abandon();
  }

  void start() override {
    for (int lane = 0; lane < std::ssize(threads_); ++lane) threads_[lane] = {.lane = lane};
    ticket_.reset();
  }

  bool run() override {
    running_warp = this;
    if (ticket_) {
      if (!block_.pass(number_, *ticket_)) return false;
      ticket_.reset();
      for (Thread& thread : threads_) {
        if (thread.state == State::at_barrier) thread.state = State::ready;
      }
    }
    while (run_ready_threads() || exchange()) {
    }
    LaneSet done = 0;
    for (const Thread& thread : threads_)
      done |= LaneSet{thread.state == State::done} << thread.lane;
    block_.exit(number_, done);
    arrive(done);
    return true;
  }

  int thread() const { return thread_of(*thread_); }
  Block& block() const { return block_; }

  // The hooks, which run on a thread's fiber.

  void* access(Site position, std::uint64_t pointer) {
    const Hooked& site = code_.sites[position];
    if (fibers_.on_stack(reinterpret_cast<std::byte*>(pointer), site.bytes)) {
      return reinterpret_cast<void*>(pointer);
    }
    const std::uint64_t in_window = pointer - shared_window;
    const bool shared = std::in_range<std::int32_t>(static_cast<std::int64_t>(in_window));
    const int lane = thread_->lane;
    addresses_[lane] = shared ? in_window : pointer;
    const Access access{.site = position,
                        .warp = number_,
                        .lanes = only(lane),
                        .addresses = addresses_.data(),
                        .space = shared ? Space::shared : Space::global,
                        .bytes = site.bytes,
                        .alignment = site.alignment,
                        .speculation = !site.speculative     ? Access::Speculation::none
                                       : site.statement == 0 ? Access::Speculation::certain
                                                             : Access::Speculation::possible};
    std::byte* place = nullptr;
    guarded([&] { place = block_.reach(access, site.writes); });
    if (place == nullptr) return sink_.data();
    if (block_.thorough() && !requests_.record(position, lane, access.space, addresses_[lane])) {
      yield();
    }
    return place;
  }

  std::uint32_t wait(Site position, const Operands& given) {
    Thread& self = *thread_;
    self.site = position;
    self.operands = given;
    self.state = code_.sites[position].intrinsic->exchange ? State::exchanging : State::at_barrier;
    yield();
    return self.result;
  }

  void multiply(Site position, MatrixOperands* matrices) {
    thread_->site = position;
    thread_->matrices = matrices;
    thread_->state = State::exchanging;
    yield();
  }

  void iterate(Site position) {
    guarded([&] { block_.iterate(position, number_, only(thread_->lane)); });
  }

  void trap(Site position) {
    guarded([&] {
      block_.abandon(Kind::runaway, position, thread(), "reaches code that must never run");
    });
  }

 private:
  static constexpr std::size_t hook_stack_bytes = 1 << 17;

  int thread_of(const Thread& thread) const { return number_ * warp_size + thread.lane; }

  /// Runs a hook's work. Nothing may unwind through generated code, so a run that has to end leaves
  /// its fibers where they stand.
  template <class Work>
  void guarded(const Work& work) {
    try {
      work();
    } catch (...) {
      failure_ = std::current_exception();
    }
    if (failure_) fibers_.switch_to(fibers_.home());
  }

  void run_thread() {
    kernel_(arguments_.data());
    thread_->state = State::done;
    fibers_.release(std::exchange(thread_->fiber, nullptr));
    yield();
  }

  /// Passes to the next thread in the queue, or home. A thread that never waits hands its own fiber
  /// on, so a kernel without collectives switches only once a warp.
  void yield() {
    if (queue_.empty()) return fibers_.switch_to(fibers_.home());
    thread_ = queue_.back();
    queue_.pop_back();
    if (!thread_->fiber) thread_->fiber = fibers_.acquire();
    fibers_.switch_to(thread_->fiber);
  }

  // The rest runs on the caller's own stack.

  bool run_ready_threads() {
    for (Thread& thread : threads_ | std::views::reverse) {
      if (thread.state == State::ready) queue_.push_back(&thread);
    }
    if (queue_.empty()) return false;
    yield();
    if (failure_) std::rethrow_exception(failure_);
    requests_.flush();
    return true;
  }

  /// The lanes that are in the same state as `leader`, at the same instruction.
  LaneSet companions(const Thread& leader) const {
    LaneSet lanes = 0;
    for (const Thread& thread : threads_) {
      lanes |= LaneSet{thread.state == leader.state && thread.site == leader.site} << thread.lane;
    }
    return lanes;
  }

  void arrive(LaneSet settled) {
    for (const Thread& leader : threads_) {
      if ((settled & only(leader.lane)) != 0) continue;
      const Hooked& site = code_.sites[leader.site];
      const LaneSet lanes = companions(leader);
      settled |= lanes;
      ticket_ = block_.arrive({.site = leader.site,
                               .warp = number_,
                               .lanes = lanes,
                               .completed = {site.orders_global ? Completed::all : 0,
                                             site.orders_shared ? Completed::all : 0}});
    }
  }

  /// Carries out the earliest exchange at which any lane waits. Every lane should be there.
  bool exchange() {
    const Thread* leader = nullptr;
    for (const Thread& thread : threads_) {
      if (thread.state != State::exchanging) continue;
      if (leader == nullptr || thread.site < leader->site) leader = &thread;
    }
    if (leader == nullptr) return false;
    active_ = companions(*leader);
    if (std::popcount(active_) < std::ssize(threads_)) {
      const Thread& absent = threads_[std::countr_one(active_)];
      block_.report(Kind::divergent_shuffle, leader->site, thread_of(*leader), [&] {
        return fmt::format(
            "waits for the other lanes, but thread {} {}", thread_of(absent),
            absent.state == State::done ? "has finished" : "waits in " + block_.quote(absent.site));
      });
    }
    if (const auto& product = code_.sites[leader->site].intrinsic->product) {
      MatrixOperands absent;
      absent.fill(static_cast<std::uint32_t>(block_.poison()));
      std::vector<MatrixOperands*> lanes(warp_size, &absent);
      for (Thread& thread : threads_) {
        if (!active(thread.lane)) continue;
        lanes[thread.lane] = thread.matrices;
        thread.state = State::ready;
      }
      product(lanes);
      return true;
    }
    for (Thread& thread : threads_) {
      if (!active(thread.lane)) continue;
      index = thread.lane;
      operands = thread.operands;
      thread.result = code_.sites[thread.site].intrinsic->exchange(*this);
      thread.state = State::ready;
    }
    block_.count_exchange(number_, active_);
    return true;
  }

  bool active(int lane) const { return (active_ & only(lane)) != 0; }

  std::uint32_t read(int lane, int operand) override {
    const bool present = lane >= 0 && lane < std::ssize(threads_) && active(lane);
    return present ? threads_[lane].operands[operand] : static_cast<std::uint32_t>(block_.poison());
  }

  std::uint32_t past_the_end(std::uint32_t value) override {
    return block_.thorough() ? static_cast<std::uint32_t>(block_.poison()) : value;
  }

  const HostCode& code_;
  void (*const kernel_)(const std::uint64_t*);
  std::vector<std::uint64_t> arguments_;
  const int number_;
  Block& block_;
  Fibers& fibers_;
  Requests requests_;
  std::array<std::uint64_t, std::numeric_limits<LaneSet>::digits> addresses_{};
  std::vector<std::byte> sink_;  // Takes the accesses that are refused.
  std::exception_ptr failure_;

  std::vector<Thread> threads_;
  std::vector<Thread*> queue_;  // Its last thread runs first.
  Thread* thread_ = nullptr;
  LaneSet active_ = 0;
  std::optional<Block::Ticket> ticket_;
};

class Bitcode final : public Image {
 public:
  Bitcode(const std::string& bitcode, const std::vector<std::string>& kernels, std::string arch,
          int warp_size)
      : arch_(std::move(arch)), code_(move_to_host(bitcode, kernels)) {
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      Entry& entry = entries_.emplace_back(Entry{.name = kernels[i], .warp_size = warp_size});
      for (int p = 0; p < code_.parameters[i]; ++p) {
        entry.parameters.push_back({p * sizeof(std::uint64_t), sizeof(std::uint64_t)});
      }
      for (const SharedArray& array : code_.shared) {
        if (array.name.starts_with(entry.name + "_shared")) entry.shared.push_back(array);
      }
    }
  }

  const std::string& arch() const override { return arch_; }
  const std::vector<Entry>& entries() const override { return entries_; }
  std::vector<Segment> segments(const Launch& /*launch*/) const override { return {}; }
  bool in_lockstep() const override { return false; }

  std::unique_ptr<Warp> make_warp(const Launch& launch, int index, Block& block) const override {
    return std::make_unique<FiberWarp>(*this, code_, launch, index, block);
  }

  Location locate(Site site) const override {
    return {.lines = {{"", code_.sites[site].statement}}};
  }

 private:
  std::string arch_;
  HostCode code_;
  std::vector<Entry> entries_;
};

}  // namespace

std::unique_ptr<Image> load_bitcode(const std::string& bitcode,
                                    const std::vector<std::string>& kernels, std::string arch,
                                    int warp_size) {
  return std::make_unique<Bitcode>(bitcode, kernels, std::move(arch), warp_size);
}

int running_thread() { return running_warp->thread(); }
std::int64_t running_block() { return running_warp->block().index()[0]; }

void* hooks::access(std::uint32_t site, std::uint64_t pointer) noexcept {
  return running_warp->access(site, pointer);
}

std::uint32_t hooks::wait(std::uint32_t site, std::uint32_t a, std::uint32_t b, std::uint32_t c,
                          std::uint32_t d, std::uint32_t e, std::uint32_t f) noexcept {
  return running_warp->wait(site, {a, b, c, d, e, f});
}

void hooks::multiply(std::uint32_t site, MatrixOperands* operands) noexcept {
  running_warp->multiply(site, operands);
}

void hooks::iterate(std::uint32_t site) noexcept { running_warp->iterate(site); }
void hooks::trap(std::uint32_t site) noexcept { running_warp->trap(site); }
std::uint64_t hooks::poison() noexcept { return running_warp->block().poison(); }

}  // namespace warpfold::codegen::emulator::spirv

#include "codegen/emulator/machine.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <exception>
#include <numeric>
#include <random>
#include <span>

#include "codegen/emulator/fibers.h"
#include "codegen/emulator/traffic.h"

namespace warpfold::codegen::emulator {
namespace {

using Kind = Fault::Kind;
using LaneSet = std::uint64_t;

constexpr LaneSet only(int lane) { return LaneSet{1} << lane; }

struct Thread {
  enum class State : std::uint8_t { ready, exchanging, at_barrier, done };

  int index = 0;
  int lane = 0;
  State state = State::ready;
  Fibers::Context* fiber = nullptr;
  const Site* site = nullptr;  ///< Where it waits.
  Operands operands{};
  std::uint32_t result = 0;
  std::int64_t barriers = 0;
  std::int64_t exchanges = 0;

  /// The lanes that its exchange expects.
  LaneSet mask() const {
    const int operand = site->intrinsic->mask_operand;
    return operand < 0 ? ~LaneSet{0} : operands[operand];
  }
};
using State = Thread::State;
using Warp = std::span<Thread>;

class Machine;
thread_local Machine* running_machine = nullptr;

class Machine final : Lane {
 public:
  Machine(const Launch& launch, Run& run)
      : launch_(launch),
        run_(run),
        reversed_(run.seed % 2 != 0),
        fibers_(Fibers::reserve(launch.threads, launch.code.stack_bytes + hook_stack_bytes,
                                [] { running_machine->run_thread(); })),
        traffic_(launch.code.sites, launch.target.warp_size, run.counters),
        order_random_(run.seed / 2 + 1),
        poison_random_(run.seed + 1),
        threads_(launch.threads) {
    warp_size = launch.target.warp_size;
    arch = launch.target.arch;
    for (int first = 0; first < launch.threads; first += warp_size) {
      warps_.emplace_back(&threads_[first], std::min(warp_size, launch.threads - first));
    }
    int widest = 0;
    for (const Site& site : launch.code.sites) widest = std::max(widest, site.bytes);
    sink_.resize(widest);
    queue_.reserve(warp_size);
    running_machine = this;
  }

  ~Machine() {
    if (std::ranges::any_of(threads_, &Thread::fiber)) fibers_.abandon();
    running_machine = nullptr;
  }

  void run_grid() {
    run_.memory.begin_launch();
    for (std::int64_t i = 0; i < launch_.blocks && !stopped(); ++i) {
      block_ = reversed_ ? launch_.blocks - 1 - i : i;
      run_block();
    }
    if (failure_) std::rethrow_exception(failure_);
  }

  const Thread& thread() const { return *thread_; }
  std::int64_t block() const { return block_; }

  // The hooks, which run on a thread's fiber.

  void* access(std::uint32_t position, std::uint64_t pointer) {
    const Site& site = launch_.code.sites[position];
    const std::size_t buffer = buffer_of(pointer);
    Region* region = buffer < launch_.regions.size() ? launch_.regions[buffer] : nullptr;
    if (!region) return access_without_buffer(site, pointer);

    const auto offset = static_cast<std::int64_t>(pointer - pointer_to(buffer));
    const Access access{site, *region, offset, thread_->index, block_};
    bool admitted = false;
    bool ahead = false;
    guarded([&] {
      admitted = run_.memory.admit(access);
      if (!admitted || !run_.thorough) return;
      run_.memory.inspect(access);
      if (region->role == Region::Role::error_word) return;
      const bool shared = region->role == Region::Role::shared;
      ahead = !traffic_.record(position, thread_->lane, shared, region->address + offset);
    });
    if (ahead) yield();
    return admitted ? region->origin + offset : sink_.data();
  }

  std::uint32_t wait(std::uint32_t position, const Operands& given) {
    Thread& self = *thread_;
    self.site = &launch_.code.sites[position];
    self.operands = given;
    self.state = self.site->intrinsic->exchange ? State::exchanging : State::at_barrier;
    yield();
    return self.result;
  }

  void iterate(std::uint32_t position) {
    if (++iterations_ <= run_.loop_limit) return;
    give_up(Kind::runaway, launch_.code.sites[position],
            "is still looping when its block reaches the limit on iterations");
  }

  void trap(std::uint32_t position) {
    give_up(Kind::runaway, launch_.code.sites[position], "reaches code that must never run");
  }

  /// Huge in every signed type, with the sign that the seed gives: no maximum or minimum can hide
  /// it from both seeds of a pair.
  std::uint64_t poison() {
    constexpr std::uint64_t each_byte = 0x0101010101010101;
    const std::uint64_t noise = poison_random_() * 0x9e3779b97f4a7c15;
    return (reversed_ ? 0xd8 : 0x58) * each_byte | (noise & 7 * each_byte);
  }

 private:
  static constexpr std::size_t hook_stack_bytes = 1 << 17;

  bool stopped() const { return run_.log.stopped(); }

  /// Runs a hook's work. Nothing may unwind through generated code, so a run that has to end leaves
  /// its fibers where they stand.
  template <class Work>
  void guarded(const Work& work) {
    try {
      work();
    } catch (...) {
      failure_ = std::current_exception();
      run_.log.stop();
    }
    if (stopped()) fibers_.switch_to(fibers_.home());
  }

  void give_up(Kind kind, const Site& site, const char* what) {
    guarded([&] {
      report(kind, *thread_, site, [what] { return what; });
      run_.log.stop();
    });
  }

  void report(Kind kind, const Thread& thread, const Site& site,
              const std::function<std::string()>& what) {
    run_.log.report(kind, nullptr, [&] {
      return fmt::format("thread {} of block {}, in {}, {}", thread.index, block_,
                         run_.log.quote(site.statement), what());
    });
  }

  void* access_without_buffer(const Site& site, std::uint64_t pointer) {
    auto* address = reinterpret_cast<std::byte*>(pointer);
    if (!fibers_.on_stack(address, site.bytes)) {
      give_up(Kind::out_of_range, site, "uses an address that is far outside every buffer");
    }
    return address;
  }

  void run_thread() {
    launch_.code.kernels[launch_.kernel](launch_.arguments.data());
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

  void run_block() {
    run_.memory.begin_block();
    iterations_ = 0;
    for (int i = 0; i < launch_.threads; ++i) threads_[i] = {.index = i, .lane = i % warp_size};
    do {
      order_ = warps_;
      std::ranges::shuffle(order_, order_random_);
      if (reversed_) std::ranges::reverse(order_);
      for (const Warp warp : order_) run_warp(warp);
    } while (!stopped() && release_barrier());

    Counters& counters = run_.counters;
    for (const Thread& thread : threads_) {
      counters.barriers = std::max(counters.barriers, thread.barriers);
      counters.cross_lane_operations = std::max(counters.cross_lane_operations, thread.exchanges);
    }
  }

  /// Until each of its threads is at a barrier or done.
  void run_warp(Warp warp) {
    warp_ = warp;
    while (!stopped()) {
      for (std::size_t i = 0; i < warp.size(); ++i) {
        Thread& thread = warp[reversed_ ? i : warp.size() - 1 - i];
        if (thread.state == State::ready) queue_.push_back(&thread);
      }
      if (!queue_.empty()) {
        yield();
        traffic_.flush();
      } else if (!exchange()) {
        return;
      }
    }
  }

  std::string whereabouts(const Thread& thread) const {
    if (thread.state == State::done) return fmt::format("thread {} has finished", thread.index);
    return fmt::format("thread {} waits in {}", thread.index,
                       run_.log.quote(thread.site->statement));
  }

  bool release_barrier() {
    const auto first = std::ranges::find(threads_, State::at_barrier, &Thread::state);
    if (first == threads_.end()) return false;
    const auto stray = std::ranges::find_if(threads_, [&](const Thread& thread) {
      return thread.state != State::at_barrier || thread.site != first->site;
    });
    if (stray != threads_.end()) {
      report(Kind::divergent_barrier, *first, *first->site,
             [&] { return "waits for the whole block, but " + whereabouts(*stray); });
    }
    run_.memory.pass_barrier(*first->site);
    for (Thread& thread : threads_) {
      if (thread.state != State::at_barrier) continue;
      thread.state = State::ready;
      ++thread.barriers;
    }
    return true;
  }

  /// The lanes that make the same call as `leader`.
  LaneSet companions(const Thread& leader) const {
    LaneSet lanes = 0;
    const LaneSet mask = leader.mask();
    for (const Thread& thread : warp_) {
      if (thread.state == State::exchanging && thread.site == leader.site &&
          thread.mask() == mask) {
        lanes |= only(thread.lane);
      }
    }
    return lanes;
  }

  /// Carries out an exchange at which everyone has arrived, or failing that the earliest one.
  bool exchange() {
    const LaneSet existing = ~LaneSet{0} >> (std::numeric_limits<LaneSet>::digits - warp_.size());
    const Thread* earliest = nullptr;
    for (const Thread& leader : warp_) {
      if (leader.state != State::exchanging) continue;
      const LaneSet lanes = companions(leader);
      if ((leader.mask() & existing & ~lanes) == 0) {
        exchange_among(lanes, leader.mask());
        return true;
      }
      if (!earliest || leader.site < earliest->site) earliest = &leader;
    }
    if (!earliest) return false;

    const LaneSet lanes = companions(*earliest);
    const Thread& absent = warp_[std::countr_zero(earliest->mask() & ~lanes)];
    if (absent.state == State::exchanging && absent.site == earliest->site) {
      report(Kind::wrong_mask, *earliest, *earliest->site, [&] {
        return fmt::format("gives the mask {:#x}, but thread {} gives {:#x}", earliest->mask(),
                           absent.index, absent.mask());
      });
    } else {
      report(Kind::divergent_shuffle, *earliest, *earliest->site,
             [&] { return "waits for the other lanes, but " + whereabouts(absent); });
    }
    exchange_among(lanes, earliest->mask());
    return true;
  }

  void exchange_among(LaneSet lanes, LaneSet mask) {
    active_ = lanes & mask;
    for (Thread& thread : warp_) {
      if ((lanes & only(thread.lane)) == 0) continue;
      if (!active(thread.lane)) report_outside_mask(thread, thread.lane);
      index = thread.lane;
      operands = thread.operands;
      thread.result = thread.site->intrinsic->exchange(*this);
      thread.state = State::ready;
      ++thread.exchanges;
    }
  }

  void report_outside_mask(const Thread& thread, int lane) {
    report(Kind::wrong_mask, thread, *thread.site, [&] {
      return fmt::format("gives the mask {:#x}, which leaves out {} lane {}", thread.mask(),
                         lane == thread.lane ? "its own" : "its source,", lane);
    });
  }

  bool active(int lane) const override { return (active_ & only(lane)) != 0; }

  std::uint32_t read(int lane, int operand) override {
    if (lane >= 0 && lane < std::ssize(warp_)) {
      if (active(lane)) return warp_[lane].operands[operand];
      if ((warp_[index].mask() & only(lane)) == 0) report_outside_mask(warp_[index], lane);
    }
    return static_cast<std::uint32_t>(poison());
  }

  std::uint32_t past_the_end(std::uint32_t value) override {
    return run_.thorough ? static_cast<std::uint32_t>(poison()) : value;
  }

  const Launch& launch_;
  Run& run_;
  const bool reversed_;
  Fibers& fibers_;
  Traffic traffic_;
  std::minstd_rand order_random_;
  std::minstd_rand poison_random_;
  std::vector<std::byte> sink_;  // Takes the accesses that are refused.
  std::exception_ptr failure_;

  std::int64_t block_ = 0;
  std::int64_t iterations_ = 0;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<Warp> order_;
  Warp warp_;
  std::vector<Thread*> queue_;  // Its last thread runs first.
  Thread* thread_ = nullptr;
  LaneSet active_ = 0;
};

}  // namespace

void execute(const Launch& launch, Run& run) { Machine(launch, run).run_grid(); }

int running_thread() { return running_machine->thread().index; }
std::int64_t running_block() { return running_machine->block(); }

void* hooks::access(std::uint32_t site, std::uint64_t pointer) noexcept {
  return running_machine->access(site, pointer);
}

std::uint32_t hooks::wait(std::uint32_t site, std::uint32_t a, std::uint32_t b, std::uint32_t c,
                          std::uint32_t d, std::uint32_t e, std::uint32_t f) noexcept {
  return running_machine->wait(site, {a, b, c, d, e, f});
}

void hooks::iterate(std::uint32_t site) noexcept { running_machine->iterate(site); }
void hooks::trap(std::uint32_t site) noexcept { running_machine->trap(site); }
std::uint64_t hooks::poison() noexcept { return running_machine->poison(); }

}  // namespace warpfold::codegen::emulator

#include "codegen/emulator/machine.h"

#include <fmt/format.h>
#include <llvm/Demangle/Demangle.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <random>

#include "codegen/emulator/barriers.h"
#include "codegen/emulator/memory_checker.h"
#include "codegen/emulator/traffic.h"
#include "runtime/interrupt.h"

namespace warpfold::codegen::emulator {
namespace {

using Kind = Fault::Kind;
using Role = Region::Role;

/// Unwinds a warp when the log has had enough.
struct Stopped {};

/// "`st.shared.f32 [%r1], %f2` at scan.cu:12, inlined at scan.cu:40".
std::string quote_source(const Location& location) {
  std::string text = "`" + location.instruction + "`";
  for (const char* link = " at"; const Location::Line& line : location.lines) {
    if (line.number == 0) continue;
    text += fmt::format("{} {}:{}", std::exchange(link, ", inlined at"), line.file, line.number);
  }
  return text;
}

/// Most accesses have one of a few sizes, which need no call of memcpy.
void copy(std::byte* to, const std::byte* from, int bytes) {
  switch (bytes) {
    case 2: std::memcpy(to, from, 2); break;
    case 4: std::memcpy(to, from, 4); break;
    case 8: std::memcpy(to, from, 8); break;
    case 16: std::memcpy(to, from, 16); break;
    default: std::memcpy(to, from, bytes);
  }
}

template <class Visit>
void for_each_lane(LaneSet lanes, const Visit& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

class Machine final : public Block {
 public:
  Machine(const Image& image, const Launch& launch, const Surroundings& surroundings, Run& run)
      : image_(image),
        launch_(launch),
        surroundings_(surroundings),
        run_(run),
        warp_size_(image.entries()[launch.entry].warp_size),
        reversed_(run.seed % 2 != 0),
        order_random_(run.seed / 2 + 1),
        poison_random_(run.seed + 1),
        barriers_(launch, warp_size_, *this, run.ordering),
        memory_({launch, warp_size_, *this, run.ordering, run.log, run.doubts},
                surroundings.buffers) {}

  void run_grid() {
    for (int i = 0; i * warp_size_ < launch_.threads(); ++i) {
      warps_.push_back(image_.make_warp(launch_, i, *this));
    }
    // Compilers drop the barriers of a block that is one wave. Ours order only shared memory there,
    // and any other block of ours has no need of lockstep.
    const bool global = image_.in_lockstep() && !launch_.strict;
    const bool shared = global || (image_.in_lockstep() && warps_.size() == 1);
    run_.ordering.begin_launch(copy_unit() + 1, warp_size_, {global, shared});
    const std::int64_t x = launch_.grid[0] / launch_.cluster;
    const std::int64_t y = launch_.grid[1];
    const std::int64_t blocks = x * y * launch_.grid[2];
    for (std::int64_t i = 0; i < blocks; ++i) {
      // Chips start blocks in order, and other people's kernels may wait for an earlier one.
      block_ = reversed_ && launch_.strict ? blocks - 1 - i : i;
      index_ = {block_ % x * launch_.cluster, block_ / x % y, block_ / x / y};
      run_block();
    }
  }

  const Extent& index() const override { return index_; }
  bool thorough() const override { return run_.thorough; }
  Time now() const override { return run_.ordering.now(); }

  /// Huge in every signed type, with the sign that the seed gives: no maximum or minimum can hide
  /// it from both seeds of a pair.
  std::uint64_t poison() override {
    constexpr std::uint64_t each_byte = 0x0101010101010101;
    const std::uint64_t noise = poison_random_() * 0x9e3779b97f4a7c15;
    return (reversed_ ? 0xd8 : 0x58) * each_byte | (noise & 7 * each_byte);
  }

  void load(const Access& access, std::byte* data) override {
    Access part;
    for_each_lane(access.lanes, [&](int lane) {
      std::byte* const to = data + lane * access.bytes;
      const Access* own = &access;
      if ((access.padding != 0 || access.serves != 0) && !memory_.fits(access, lane)) [[unlikely]] {
        own = &(part = trimmed(access, lane));
        spoil(to + part.bytes, access.bytes - part.bytes);
      }
      const std::byte* const place = memory_.reach(*own, lane, false);
      place != nullptr && !is_doubted(*own, lane) ? copy(to, place, own->bytes)
                                                  : spoil(to, own->bytes);
    });
    if (thorough() && access.strong) run_.ordering.acquire(access.warp);
    finish(access, false);
  }

  void store(const Access& access, const std::byte* data) override {
    for_each_lane(access.lanes, [&](int lane) {
      const std::byte* const value = data + lane * access.bytes;
      if (std::byte* place = memory_.reach(access, lane, true, value)) {
        copy(place, value, access.bytes);
      }
    });
    if (access.strong) run_.ordering.publish();
    finish(access, true);
  }

  void update(const Access& given, const std::function<void(int, std::byte*)>& change) override {
    Access access = given;
    access.strong = run_.used_atomics = true;
    std::vector<std::byte> sink;
    for_each_lane(access.lanes, [&](int lane) {
      std::byte* place = memory_.reach(access, lane, false);
      if (place != nullptr) place = memory_.reach(access, lane, true);
      if (place == nullptr) {
        sink.resize(access.bytes);
        spoil(place = sink.data(), access.bytes);
      }
      change(lane, place);
    });
    run_.ordering.publish();
    if (thorough()) run_.ordering.acquire(access.warp);
    if (access.space == Space::global) count(access, false);
    finish(access, true);
  }

  std::byte* reach(const Access& access, bool writes) override {
    std::byte* const place = memory_.reach(access, std::countr_zero(access.lanes), writes);
    run_.ordering.tick();
    stop_if_told();
    return place;
  }

  void count(const Access& access, bool writes) override {
    if (!thorough() || access.lanes == 0) return;
    if (access.space == Space::global) {
      const Region* region =
          memory_.find(access.space, access.addresses[std::countr_zero(access.lanes)]);
      if (!region || region->role == Role::constant || region->role == Role::error_word) return;
    }
    count_traffic(access, writes, run_.counters);
  }

  void release(int warp, const Completed& completed) override {
    if (thorough()) run_.ordering.release(warp, completed);
  }

  void fence_proxy(int warp) override {
    if (thorough()) run_.ordering.fence_proxy(warp);
  }

  int copy_unit() const override { return static_cast<int>(warps_.size()); }

  void hand_over(int warp, std::shared_ptr<Handover>& handover, bool only_own) override {
    if (!thorough()) return;
    if (!handover) handover = std::make_shared<Handover>(run_.ordering.warps());
    if (!only_own) return run_.ordering.hand_over(warp, {}, *handover);
    for (std::vector<Time>& times : handover->clock->times) times[warp] = now();
  }

  void take_over(int warp, const std::shared_ptr<Handover>& handover) override {
    if (handover) run_.ordering.take_over(warp, *handover);
  }

  std::any& common_state() override { return common_state_; }

  void synchronize_lanes(int warp, LaneSet lanes) override {
    if (!thorough()) return;
    run_.ordering.synchronize_lanes(warp, lanes, (barriers_.live(warp) & ~lanes) == 0);
  }

  Ticket arrive(const Arrival& arrival) override { return barriers_.arrive(arrival); }
  std::optional<Tally> pass(int warp, Ticket ticket) override {
    return barriers_.pass(warp, ticket);
  }
  void exit(int warp, LaneSet lanes) override { barriers_.exit(warp, lanes); }

  bool iterate(Site site, int warp, LaneSet lanes) override {
    constexpr int branches_a_turn = 1024;
    // A wave may loop with every lane switched off.
    iterations_ += std::max(std::popcount(lanes), 1);
    if (iterations_ > run_.loop_limit) {
      abandon(Kind::runaway, site, warp * warp_size_ + (lanes != 0 ? std::countr_zero(lanes) : 0),
              "is still looping when its block reaches the limit on iterations");
    }
    return ++branches_ % branches_a_turn == 0;
  }

  void count_exchange(int warp, LaneSet lanes) override {
    if (!thorough()) return;
    for_each_lane(lanes, [&](int lane) { ++exchanges_[warp * warp_size_ + lane]; });
  }

  void report(Kind kind, Site site, int thread, const std::function<std::string()>& what) override {
    run_.log.report(kind, "", [&] {
      return fmt::format("{}, in {}, {}", thread_name(launch_, thread, block_), quote(site),
                         what());
    });
    stop_if_told();
  }

  [[noreturn]] void abandon(Kind kind, Site site, int thread, const std::string& what) override {
    report(kind, site, thread, [&] { return what; });
    run_.log.stop();
    throw Stopped();
  }

  std::string quote(Site site) const override { return surroundings_.quote(image_.locate(site)); }

 private:
  void stop_if_told() const {
    if (run_.log.stopped()) throw Stopped();
  }

  void spoil(std::byte* data, int bytes) {
    std::generate_n(data, bytes, [&] { return static_cast<std::byte>(poison()); });
  }

  bool is_doubted(const Access& read, int lane) const {
    if (run_.doubts == nullptr || !run_.doubts->poisoned || read.space != Space::global) {
      return false;
    }
    const std::optional<int> writer = run_.doubts->writer(block_, read, lane);
    if (!writer || *writer / warp_size_ != read.warp) return writer.has_value();
    // Lanes that load an element together with its writer get what the writer gets.
    const int own = *writer % warp_size_;
    const bool together =
        (read.lanes >> own & 1) != 0 && read.addresses[own] == read.addresses[lane];
    return !together && !image_.in_lockstep();
  }

  void finish(const Access& access, bool writes) {
    count(access, writes);
    run_.ordering.tick();
    stop_if_told();
  }

  /// A lane's load, less any padding that lies past its buffer's end.
  Access trimmed(Access access, int lane) const {
    const Region* region = memory_.find(access.space, access.addresses[lane]);
    if (region == nullptr) return access;
    const auto beyond = static_cast<std::int64_t>(access.addresses[lane] + access.bytes -
                                                  region->address - region->end);
    // LLVM widens an aligned scalar load of several words, and may move the spare ones about, so
    // that they look used. As poison they still show if they reach a result.
    const bool widened =
        access.serves != 0 && access.bytes > 16 && access.addresses[lane] % access.bytes == 0;
    if (beyond > 0 && (beyond <= access.padding || (widened && beyond < access.bytes))) {
      access.bytes -= static_cast<int>(beyond);
      access.padding = std::max(access.padding - static_cast<int>(beyond), 0);
    }
    return access;
  }

  void run_block() {
    if (thorough()) exchanges_.assign(warps_.size() * warp_size_, 0);
    run_.ordering.begin_block(static_cast<std::uint32_t>(block_));
    barriers_.begin_block();
    common_state_.reset();
    iterations_ = 0;
    for (const auto& warp : warps_) warp->start();
    order_.resize(warps_.size());
    std::iota(order_.begin(), order_.end(), 0);
    while (!order_.empty()) {
      runtime::poll_interrupt();
      std::ranges::sort(order_);
      std::ranges::shuffle(order_, order_random_);
      if (reversed_) std::ranges::reverse(order_);
      bool moved = false;
      for (const int warp : order_) moved |= warps_[warp]->run();
      if (!moved) barriers_.report_deadlock();
      std::erase_if(order_, [&](int warp) { return barriers_.live(warp) == 0; });
    }
    if (!thorough()) return;
    Counters& counters = run_.counters;
    counters.barriers = std::max(counters.barriers, barriers_.most_arrivals());
    counters.cross_lane_operations =
        std::max(counters.cross_lane_operations, std::ranges::max(exchanges_));
  }

  const Image& image_;
  const Launch& launch_;
  const Surroundings& surroundings_;
  Run& run_;
  const int warp_size_;
  const bool reversed_;
  std::minstd_rand order_random_;
  std::minstd_rand poison_random_;
  Barriers barriers_;
  MemoryChecker memory_;
  std::vector<std::unique_ptr<Warp>> warps_;

  std::int64_t block_ = 0;
  Extent index_{};
  std::any common_state_;
  std::int64_t iterations_ = 0;
  std::uint64_t branches_ = 0;
  std::vector<int> order_;               // Of the warps that have not exited.
  std::vector<std::int64_t> exchanges_;  // By thread.
};

/// "tile.bytes" for the symbol of `kernel(float*)::tile`, since no index counts its elements.
std::string bytes_name(const std::string& symbol) {
  const std::string name = symbol.empty() ? "shared" : llvm::demangle(symbol);
  return name.substr(name.rfind(':') + 1) + ".bytes";
}

/// Arrays of bytes. Nearly all code takes them a word at a time.
std::vector<Region> shared_regions(const Entry& entry, const Launch& launch) {
  std::vector<SharedArray> arrays = entry.shared;
  if (launch.shared_bytes > 0) {
    arrays.push_back({"dynamic_shared", entry.dynamic_shared_address, launch.shared_bytes});
  }
  std::vector<Region> regions;
  for (const SharedArray& array : arrays) {
    Region& region = regions.emplace_back(
        flat_region(bytes_name(array.name), Role::shared, nullptr, array.bytes));
    region.address = array.address;
    region.granule_bits = 2;
  }
  return regions;
}

/// Each block of a cluster has the arrays in a window of its own.
std::vector<Region> for_each_block(const std::vector<Region>& arrays, const Entry& entry,
                                   const Launch& launch) {
  if (launch.grid[0] % launch.cluster != 0) {
    throw InputError(fmt::format(
        "the kernel {} runs in clusters of {} blocks, so its grid cannot have {} along x",
        entry.name, launch.cluster, launch.grid[0]));
  }
  if (launch.block_threads() % entry.warp_size != 0) {
    throw Error("the emulator does not know a cluster whose blocks end in part of a warp");
  }
  std::vector<Region> regions;
  for (int rank = 0; rank < launch.cluster; ++rank) {
    for (const Region& array : arrays)
      regions.emplace_back(array).address += launch.shared_window(rank);
  }
  return regions;
}

}  // namespace

void execute(const Image& image, const Launch& given, Surroundings surroundings, Run& run) {
  if (run.log.stopped()) return;
  const Entry& entry = image.entries().at(given.entry);
  Launch launch = given;
  launch.cluster = entry.cluster;
  if (!surroundings.quote) surroundings.quote = quote_source;
  if (surroundings.shared.empty()) surroundings.shared = shared_regions(entry, launch);
  if (launch.cluster > 1) surroundings.shared = for_each_block(surroundings.shared, entry, launch);

  std::vector<std::vector<std::byte>> storage;
  for (Region& region : surroundings.shared) {
    region.origin = storage.emplace_back(region.end, std::byte{0x5a}).data();
    surroundings.buffers.push_back(&region);
  }
  std::vector<Segment> segments = image.segments(launch);
  std::vector<Region> tables;
  for (Segment& segment : segments) {
    Region& region = tables.emplace_back(
        flat_region(segment.name, segment.writable ? Role::output : Role::constant,
                    segment.bytes.data(), std::ssize(segment.bytes)));
    region.address = segment.address;
    region.holds_input = true;
  }
  for (Region& region : tables) surroundings.buffers.push_back(&region);

  run.log.enter(surroundings.kernel.empty() ? entry.name : surroundings.kernel);
  try {
    Machine(image, launch, surroundings, run).run_grid();
  } catch (const Stopped&) {  // NOLINT(bugprone-empty-catch): the log says why.
  }
  run.log.enter("");
}

void execute(const Image& image, const Launch& launch, std::vector<Region> buffers) {
  Surroundings surroundings;
  for (Region& region : buffers) surroundings.buffers.push_back(&region);
  Run run;
  execute(image, launch, std::move(surroundings), run);
  if (run.log.stopped()) throw Error(run.log.faults().front().message);
}

}  // namespace warpfold::codegen::emulator

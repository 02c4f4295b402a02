// wgmma: four warps each add 16 rows of a product to their sums, while their threads go on.
//
// The chip may read the factors in shared memory at any time from the instruction until the wait.
// So they are read at both ends, and a store by another thread races unless it is ordered with
// both. The sums are written at once, and it is a fault to use them before the wait.
#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "codegen/emulator/ptx/fragments.h"
#include "warpfold/error.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

constexpr int warps_per_group = 4;
constexpr int rows_per_warp = 16;
/// Factors lie in runs of this many bytes, and a product is two runs deep.
constexpr int run_bytes = 16;
/// A kernel that never waits must not take all memory.
constexpr std::size_t most_in_flight = 1024;

struct Product {
  MatrixUnit unit;  ///< For one warp.
  bool left_in_registers = false;
  std::array<bool, 2> transposed{};  ///< For each factor: whether its runs lie across the depth.
  bool negated = false;
  std::vector<u32> sums;  ///< Their registers in the function, sorted.
};

/// The sources of a product. The sums follow the left factor.
enum Source : u8 { lane_mask, keeps_sums, right_descriptor, left_factor };

/// Where a factor lies in shared memory.
class Descriptor {
 public:
  explicit Descriptor(u64 bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        width_(bits >> 62 == 0 ? run_bytes : 256 >> (bits >> 62)) {
    if (width_ == run_bytes || (bits >> 49 & 7) == 0) return;
    throw Error("the emulator does not know a base offset in the descriptor of a wgmma");
  }

  /// Of a run. A line is a row or a column, or if the factor is transposed, a step of the depth.
  u32 address(u32 line, u32 run, bool transposed) const {
    const u32 runs = width_ / run_bytes;
    const bool swaps = transposed && runs == 1;
    const u32 plain = start_ + line % 8 * width_ + line / 8 * (swaps ? leading_ : stride_) +
                      run % runs * run_bytes + run / runs * (swaps ? stride_ : leading_);
    return plain ^ (plain >> 7) % runs * run_bytes;
  }

 private:
  static u32 field(u64 bits, int first) { return (bits >> first & 0x3fff) * run_bytes; }

  u32 start_;
  u32 leading_;
  u32 stride_;
  u32 width_;  // Of the swizzle, in bytes.
};

/// A run for each of some lanes.
struct Read {
  Row<u64> addresses{};
  Mask lanes = 0;
  std::array<std::byte, std::size_t{warp_size} * run_bytes> data{};

  Access access(const Executor& warp, Site site) const {
    return {.site = site,
            .warp = warp.index(),
            .lanes = lanes,
            .addresses = addresses.data(),
            .space = Space::shared,
            .bytes = run_bytes};
  }
};

struct ProductInFlight {
  const Instruction* instruction;
  u32 group;  ///< How many had been committed before it.
  std::vector<Read> reads;
};

struct Pipeline final : Executor::State {
  bool fenced = false;
  u32 committed = 0;
  std::deque<ProductInFlight> products;
};

const Product& product_of(const Instruction& instruction) {
  return *static_cast<const Product*>(instruction.detail<Collective>().details);
}

/// The rows from `first` on of a factor that is in shared memory.
Tile load_factor(Executor& warp, ProductInFlight& product, const Fragment& factor, int first,
                 Source source) {
  const Instruction& instruction = *product.instruction;
  const Descriptor descriptor(warp.read<u64>(instruction.source(source))[0]);
  const bool transposed = product_of(instruction).transposed[source == left_factor ? 0 : 1];
  const int bytes = bits_in(factor.format) / 8;
  const int per_run = run_bytes / bytes;
  const int lines = transposed ? factor.columns : factor.rows;
  const int runs = factor.rows * factor.columns / per_run;
  Tile tile(factor.rows, factor.columns);
  for (int done = 0; done < runs; done += warp_size) {
    Read& read = product.reads.emplace_back();
    read.lanes = all_lanes >> std::max(done + warp_size - runs, 0);
    for_each_lane(read.lanes, [&](int lane) {
      const int line = (done + lane) % lines;
      const int run = (done + lane) / lines;
      read.addresses[lane] = warp.launch().shared_window(warp.rank()) +
                             (transposed ? descriptor.address(line, first / per_run + run, true)
                                         : descriptor.address(first + line, run, false));
    });
    Access access = read.access(warp, instruction.site);
    access.needs_proxy_fence = true;
    warp.block().load(access, read.data.data());
    for (int at = 0; at < std::popcount(read.lanes) * per_run; ++at) {
      const int line = (done + at / per_run) % lines;
      const int along = (done + at / per_run) / lines * per_run + at % per_run;
      u64 bits = 0;
      std::memcpy(&bits, read.data.data() + std::ptrdiff_t{at} * bytes, bytes);
      tile[transposed ? Cell{along, line} : Cell{line, along}] = decoded(factor.format, bits);
    }
  }
  return tile;
}

void complete_oldest(Executor& warp, Pipeline& pipeline) {
  const Site site = pipeline.products.front().instruction->site;
  for (const Read& read : pipeline.products.front().reads) {
    Access access = read.access(warp, site);
    for_each_lane(warp.block().thorough() ? read.lanes : 0, [&](int lane) {
      access.lanes = lane_bit[lane];
      const std::byte* now = warp.block().reach(access, false);
      const std::byte* then = read.data.data() + std::ptrdiff_t{lane} * run_bytes;
      if (now == nullptr || std::memcmp(now, then, run_bytes) == 0) return;
      warp.block().report(Fault::Kind::missing_wait, site, warp.thread(lane), [] {
        return std::string("has a factor overwritten before it has waited for the product");
      });
    });
  }
  pipeline.products.pop_front();
}

void perform_product(Executor& warp, const Instruction& instruction, Mask /*members*/) {
  const Product& product = product_of(instruction);
  const MatrixUnit& unit = product.unit;
  auto& pipeline = warp.state<Pipeline>();
  const int first_warp = warp.index() / warps_per_group * warps_per_group;
  if ((first_warp + warps_per_group) * warp_size > warp.launch().threads()) {
    warp.block().abandon(Fault::Kind::divergent_shuffle, instruction.site, warp.thread(0),
                         "needs a group of four whole warps, which its block does not have");
  }
  if (!pipeline.fenced) {
    warp.block().report(Fault::Kind::missing_wait, instruction.site, warp.thread(0),
                        [] { return std::string("starts a product before any wgmma.fence"); });
  }
  if (pipeline.products.size() == most_in_flight) complete_oldest(warp, pipeline);
  ProductInFlight& started =
      pipeline.products.emplace_back(ProductInFlight{&instruction, pipeline.committed});
  warp.block().synchronize_lanes(warp.index(), warp.lanes());
  const Fragment left = Fragment::left(unit);
  const Tile a = product.left_in_registers
                     ? left.read(warp, instruction, left_factor)
                     : load_factor(warp, started, left, (warp.index() - first_warp) * rows_per_warp,
                                   left_factor);
  Tile b = load_factor(warp, started, Fragment::right(unit), 0, right_descriptor);
  for (int i = 0; product.negated && i < unit.columns * unit.depth; ++i) {
    b[{i / unit.depth, i % unit.depth}] *= -1;
  }
  const Fragment sums = Fragment::sums(unit);
  Tile c = warp.predicate(instruction.source(keeps_sums)) != 0
               ? sums.read(warp, instruction, instruction.sources - sums.registers())
               : Tile(unit.rows, unit.columns);
  unit.accumulate(a, b, c);
  sums.write(warp, instruction, c);
}

/// Its `variant` is how many of the latest groups may stay in flight.
void perform_wait(Executor& warp, const Instruction& instruction, Mask /*members*/) {
  auto& pipeline = warp.state<Pipeline>();
  const u32 allowed = instruction.detail<Collective>().variant;
  warp.block().synchronize_lanes(warp.index(), warp.lanes());
  while (!pipeline.products.empty() &&
         pipeline.committed - pipeline.products.front().group > allowed) {
    complete_oldest(warp, pipeline);
  }
  warp.block().synchronize_lanes(warp.index(), warp.lanes());
}

void perform_commit(Executor& warp, const Instruction& /*instruction*/, Mask /*members*/) {
  ++warp.state<Pipeline>().committed;
}

void perform_fence(Executor& warp, const Instruction& /*instruction*/, Mask /*members*/) {
  warp.state<Pipeline>().fenced = true;
}

/// Its detail is an operand that some product has among its sums.
void expect_complete(Executor& warp, const Instruction& instruction) {
  const auto& used = instruction.detail<Operand>();
  for (const ProductInFlight& product : warp.state<Pipeline>().products) {
    if (!std::ranges::binary_search(product_of(*product.instruction).sums, used.index)) continue;
    const int thread = warp.thread(std::countr_zero(warp.lanes()));
    return warp.block().report(Fault::Kind::missing_wait, instruction.site, thread, [&] {
      return fmt::format("uses {} without waiting for the product that fills it, in {}", used.name,
                         warp.block().quote(product.instruction->site));
    });
  }
}

/// Whether the operand is `second`. It must otherwise be `first`.
bool is_second_of(Decoder& d, int operand, s64 first, s64 second) {
  const Operand& given = d.operand(operand);
  const auto value = static_cast<s64>(given.value);
  if (given.kind != Operand::Kind::integer || (value != first && value != second)) {
    d.malformed(fmt::format("needs {} or {} as its operand {}", first, second, operand + 1));
  }
  return value == second;
}

void decode_product(Decoder& d) {
  Product product{take_matrix_unit(d), d.operand(1).kind == Operand::Kind::vector};
  MatrixUnit& unit = product.unit;
  const int bits = bits_in(unit.left_format);
  if (unit.rows != warps_per_group * rows_per_warp || unit.columns % 8 != 0 || unit.columns == 0 ||
      unit.columns > 256 || unit.depth * bits != 2 * 8 * run_bytes || bits > 32) {
    d.not_emulated("this shape");
  }
  unit.rows = rows_per_warp;
  std::vector<Value> sources{d.word(all_lanes), d.source(3, types::pred), d.source(2, types::b64)};
  if (product.left_in_registers) {
    Fragment::left(unit).add_sources(d, 1, sources);
  } else {
    sources.push_back(d.source(1, types::b64));
  }
  Fragment::sums(unit).add_sources(d, 0, sources);
  if (unit.sum_format != Format::i32) {
    product.negated = is_second_of(d, 4, 1, -1) != is_second_of(d, 5, 1, -1);
  }
  for (int side = product.left_in_registers ? 1 : 0, at = 6; bits == 16 && side < 2; ++side) {
    product.transposed[side] = is_second_of(d, at++, 0, 1);
  }
  for (const Operand& item : d.operand(0).items) product.sums.push_back(item.index);
  std::ranges::sort(product.sums);
  d.emit(Executor::meet, Fragment::sums(unit).results(d), sources,
         d.keep(Collective{perform_product, 0, true, d.keep(product)}));
}

void decode_wgmma(Decoder& d) {
  if (d.draft().module.target != "sm_90a") {
    d.malformed(
        fmt::format("is an instruction which {} lacks: it needs sm_90a", d.draft().module.target));
  }
  for (const char* name : {"sync", "aligned"}) d.take_one(name);
  if (d.take("mma_async")) return decode_product(d);
  const std::array performs{perform_fence, perform_commit, perform_wait};
  Collective step{performs[d.take_one("fence commit_group wait_group")], 0, true};
  if (step.perform == perform_wait) {
    if (d.operand(0).kind != Operand::Kind::integer) d.malformed("needs a constant");
    step.variant = static_cast<int>(std::min<u64>(d.operand(0).value, INT32_MAX));
  }
  d.emit(Executor::meet, {}, std::array{d.word(all_lanes)}, d.keep(step));
}

}  // namespace

std::vector<bool> find_product_sums(const Module& module, const Function& function) {
  std::vector<bool> sums;
  for (Site site = function.begin; site < function.end; ++site) {
    const Statement& statement = module.statements[site];
    if (statement.opcode != "wgmma" || statement.operands.empty()) continue;
    sums.resize(function.registers.size());
    for (const Operand& item : statement.operands[0].items) {
      if (item.kind == Operand::Kind::reg) sums[item.index] = true;
    }
  }
  return sums;
}

void check_product_sums(Decoder& d) {
  const std::vector<bool>& sums = d.frame().product_sums;
  // LLVM copies sums that are in flight from one register to another, and ptxas merges the two.
  if (sums.empty() || d.statement().opcode == "wgmma" || d.statement().opcode == "mov") return;
  const auto check = [&](const Operand& operand) {
    if (operand.kind == Operand::Kind::reg && sums[operand.index])
      d.emit(expect_complete, {}, {}, &operand);
  };
  for (const Operand& operand : d.statement().operands) {
    check(operand);
    std::ranges::for_each(operand.items, check);
  }
}

void add_group_products(Opcodes& table) { table.any["wgmma"] = decode_wgmma; }

}  // namespace warpfold::codegen::emulator::ptx

// What an instruction set gives the checker: the kernels of one binary, and warps that run them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace warpfold::codegen::emulator {

class Block;

/// One instruction, numbered as its Image likes.
using Site = std::uint32_t;
/// One bit a lane.
using LaneSet = std::uint64_t;
using Extent = std::array<std::int64_t, 3>;

struct SharedArray {
  std::string name;  ///< Empty where the binary keeps none.
  std::uint32_t address = 0;
  std::int64_t bytes = 0;
};

/// A kernel, as its binary describes it.
struct Entry {
  struct Parameter {
    std::size_t offset = 0;
    std::size_t bytes = 0;
    bool pointer = false;  ///< Where the binary says so.
  };

  std::string name;
  std::vector<Parameter> parameters;  ///< Those that the caller passes, without hidden ones.
  int warp_size = 0;
  int max_threads = 1024;
  Extent required_threads{};  ///< Zeros if a block may have any shape.
  std::vector<SharedArray> shared;
  std::uint32_t dynamic_shared_address = 0;  ///< Of the shared memory that a launch asks for.
  int cluster = 1;                           ///< How many blocks, neighbours along x, run together.
};

struct Launch {
  std::size_t entry = 0;
  Extent grid{1, 1, 1};
  Extent block{1, 1, 1};
  std::int64_t shared_bytes = 0;     ///< Dynamic shared memory.
  std::vector<std::byte> arguments;  ///< Laid out as Entry::parameters says.
  /// Holds the kernel to the rules of Warpfold's own, which are stricter than a chip's: every
  /// thread takes part in every barrier and exchange, and storing equal values is still a race.
  bool strict = false;

  /// Set from the Entry. The checker runs a cluster as one large block, whose threads are those of
  /// each member in turn.
  int cluster = 1;

  int block_threads() const { return static_cast<int>(block[0] * block[1] * block[2]); }
  int threads() const { return block_threads() * cluster; }
  /// What is added to a shared address, for the memory of the block with that rank in its cluster.
  std::uint32_t shared_window(int rank) const {
    return cluster == 1 ? 0 : (rank + 1) * window_bytes;
  }
  static constexpr std::uint32_t window_bytes = 1 << 27;
};

/// Global memory that belongs to the binary or to its launch: tables, variables, kernel arguments.
/// It lies between these two addresses, where no buffer does.
struct Segment {
  static constexpr std::uint64_t lowest = std::uint64_t{1} << 32;
  static constexpr std::uint64_t highest = std::uint64_t{1} << 36;

  std::string name;
  std::uint64_t address = 0;
  std::vector<std::byte> bytes;
  bool writable = false;
};

struct Location {
  struct Line {
    std::string file;
    int number = 0;
  };

  std::string instruction;
  /// The source line, then that of each call that it was inlined into. Empty if unknown.
  std::vector<Line> lines;
};

/// The registers of one warp. The checker uses it for that warp of every block in turn.
class Warp {
 public:
  virtual ~Warp() = default;

  /// Makes it ready for the block that Block::index() now names.
  virtual void start() = 0;
  /// Runs until every lane has exited or waits at a barrier, or until Block::iterate says to
  /// pause. Returns false if it could execute nothing.
  virtual bool run() = 0;
};

/// A loaded binary. Any number of threads may launch from it at once.
class Image {
 public:
  virtual ~Image() = default;

  /// "sm_90" or "gfx942".
  virtual const std::string& arch() const = 0;
  virtual const std::vector<Entry>& entries() const = 0;
  virtual std::vector<Segment> segments(const Launch& launch) const = 0;
  /// Warp `index` holds the threads from `index * warp_size` on, counted along x, then y, then z.
  /// Throws Error, naming it, if the kernel holds an instruction that is not emulated.
  virtual std::unique_ptr<Warp> make_warp(const Launch& launch, int index, Block& block) const = 0;
  /// May be slow: it is for reports.
  virtual Location locate(Site site) const = 0;
  /// Whether the lanes of a warp execute each instruction together, and so cannot race between two.
  virtual bool in_lockstep() const = 0;
};

/// These throw InputError, saying what is wrong and where, for code that is damaged.
std::unique_ptr<Image> load_ptx(std::string_view text);
std::unique_ptr<Image> load_code_object(std::string_view bytes);
/// Whichever of the two `code` is.
std::unique_ptr<Image> load_image(std::string_view code);

}  // namespace warpfold::codegen::emulator

#include "driver/cache.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <thread>

#include "codegen/hash.h"
#include "tests/support/environment.h"
#include "warpfold/check.h"
#include "warpfold/ops/softmax.h"

namespace warpfold::driver {
namespace {

namespace fs = std::filesystem;
using testing::Each;

constexpr std::uint64_t megabyte = 1 << 20;

std::string key(int number) { return codegen::strong_hash({std::to_string(number)}); }

/// A new folder, or the one that the parent process made.
std::string test_folder() {
  if (const char* inherited = std::getenv("WARPFOLD_TEST_FOLDER")) return inherited;
  std::string path = testing::TempDir() + "warpfold-XXXXXX";
  return mkdtemp(path.data());
}

class Cache : public testing::Test {
 protected:
  ~Cache() override { fs::remove_all(folder); }

  /// With their inodes, which change when an entry is written again.
  std::map<fs::path, ino_t> files() const {
    std::map<fs::path, ino_t> result;
    for (const auto& entry : fs::recursive_directory_iterator(folder)) {
      struct stat status{};
      if (entry.is_regular_file() && stat(entry.path().c_str(), &status) == 0) {
        result[entry.path()] = status.st_ino;
      }
    }
    return result;
  }

  const fs::path folder = test_folder();
  const Setting inherited{"WARPFOLD_TEST_FOLDER", folder};
  const Setting location{"WARPFOLD_CACHE_DIR", folder};
  const Setting size{"WARPFOLD_CACHE_MB", ""};
  const KernelCache cache{folder, megabyte};
};

Operator scaling(const std::string& type, double factor, int alignment = 16) {
  return Operator::from_ir(fmt::format(R"(warpfold ir 1
input x: {0}[4] align {2}
output y: {0}[4]
kernel scale {{ vectorized for i in 0..4 {{ y[i] = x[i] * {1:#.17g} }} }})",
                                       type, factor, alignment));
}

/// Builds the variant for two like tensors, which needs no device.
void build(const Operator& op, const Target& target, const std::vector<std::int64_t>& shape,
           DType type) {
  const Array x(shape, type);
  const Array y(shape, type);
  const Device device{target.device_kind()};
  compile(op, target)
      .workspace_bytes({{Array::view(x.data(), shape, type, device),
                         Array::view(y.data(), shape, type, device)}});
}

bool triples() {
  const Array y({4}, f32);
  compile(scaling("f32", 3), "cpu")(Array::from_values({4}, f32, {1, 2, 3, 4}), y);
  return y.values() == std::vector<double>{3, 6, 9, 12};
}

TEST_F(Cache, FindsItsFolderAndSizeInTheEnvironment) {
  EXPECT_EQ(KernelCache::from_environment().folder(), folder);
  const Setting unset("WARPFOLD_CACHE_DIR", "");
  const Setting home("HOME", folder / "home");
  const Setting xdg("XDG_CACHE_HOME", folder / "xdg");
  EXPECT_EQ(KernelCache::from_environment().folder(), folder / "xdg/warpfold");
  const Setting relative("XDG_CACHE_HOME", "relative");
  EXPECT_EQ(KernelCache::from_environment().folder(), folder / "home/.cache/warpfold");
  const Setting off("WARPFOLD_CACHE_MB", "0");
  EXPECT_TRUE(triples());
  EXPECT_TRUE(fs::is_empty(folder));
  const Setting wrong("WARPFOLD_CACHE_MB", "1G");
  EXPECT_THROW(KernelCache::from_environment(), InputError);
}

TEST_F(Cache, EveryChangeGetsANewEntryAndAnotherProcessFindsThem) {
  std::vector<std::function<void()>> builds{
      [] { build(scaling("f32", 3), "cpu", {4}, f32); },
      [] { build(scaling("f32", std::nextafter(3.0F, 4.0F)), "cpu", {4}, f32); },
      [] { build(scaling("f32", 3, 4), "cpu", {4}, f32); },
      [] { build(scaling("f64", 3), "cpu", {4}, f64); },
      [] { build(ops::softmax({Var("rows"), 100}, f32, -1, "cpu"), "cpu", {2, 100}, f32); }};
  // These differ in the back end, the architecture or the warp size alone.
  for (const Target& target : representative_targets()) {
    if (!target.is_gpu()) continue;
    builds.emplace_back([target] { build(scaling("f32", 3), target, {4}, f32); });
  }
  expect_in_new_process(
      [&] {
        for (const auto& one : builds) one();
        return "built";
      },
      testing::EndsWith("built"));
  const auto entries = files();
  EXPECT_EQ(entries.size(), builds.size());
  std::ranges::reverse(builds);
  for (const auto& one : builds) one();
  EXPECT_EQ(files(), entries);
}

/// Its binary is its options.
struct CountingBackend : codegen::Backend {
  std::string fingerprint(const ir::TargetInfo&) const override { return options; }
  std::string emit(const ir::Program&, const ir::TargetInfo&, Format) const override {
    ++compiles;
    return options;
  }

  Device::Kind device_kind() const override { return {}; }
  std::vector<std::string> representative_targets() const override { return {}; }
  ir::TargetInfo describe(const std::string&, std::optional<int>) const override { return {}; }
  bool runs_on(const ir::TargetInfo&, const DeviceInfo&) const override { return false; }
  std::string toolchain() const override { return {}; }
  ir::IntrinsicRules rules(const ir::TargetInfo&) const override { return {}; }
  std::string checked_code(const ir::Program&, const ir::TargetInfo&) const override { return {}; }

  std::string options;
  mutable int compiles = 0;
};

TEST_F(Cache, ABackEndsOptionsArePartOfTheKey) {
  CountingBackend backend;
  for (const char* options : {"-O2", "-O3", "-O2", "-O3"}) {
    backend.options = options;
    EXPECT_EQ(cached_binary({}, {}, backend), options);
  }
  EXPECT_EQ(backend.compiles, 2);
}

TEST_F(Cache, AnyDamageMakesAnEntryAbsent) {
  const std::string binary("\x7f\n\0code", 7);
  cache.store(key(1), binary);
  ASSERT_EQ(cache.find(key(1)), binary);
  const fs::path path = files().begin()->first;
  const std::string good(std::istreambuf_iterator<char>(std::ifstream(path).rdbuf()), {});
  for (std::size_t at = 0; at < good.size(); ++at) {
    std::string flipped = good;
    flipped[at] ^= 1;
    for (const std::string& damaged : {flipped, good.substr(0, at), good + "x"}) {
      std::ofstream(path) << damaged;
      ASSERT_EQ(cache.find(key(1)), std::nullopt) << at;
    }
  }
  fs::remove(path);
  cache.store(key(2), binary);
  fs::rename(files().begin()->first, path);
  EXPECT_EQ(cache.find(key(1)), std::nullopt);
}

TEST_F(Cache, ADamagedEntryOrAnUnwritableFolderCostsOnlyACompile) {
  ASSERT_TRUE(triples());
  const fs::path path = files().begin()->first;
  const auto bytes = fs::file_size(path);
  fs::resize_file(path, bytes / 2);
  EXPECT_TRUE(triples());
  EXPECT_EQ(fs::file_size(path), bytes);

  // Permissions would not stop root, but nobody can make a folder inside a file.
  const Setting blocked("WARPFOLD_CACHE_DIR", path / "cache");
  EXPECT_TRUE(triples());
  EXPECT_EQ(files().size(), 1);
}

TEST_F(Cache, StaysWithinItsSizeAndKeepsWhatIsInUse) {
  const std::string binary(10'000, 'x');
  const fs::path foreign = folder / key(0).substr(0, 1) / "notes.txt";
  cache.store(key(0), binary);
  std::ofstream(foreign) << "not ours";
  for (int i = 1; i < 400; ++i) {
    cache.store(key(i), binary);
    if (i % 4 != 0) continue;
    // File times are too coarse to order what happens within a test, so the entries are aged.
    for (const auto& [path, inode] : files()) {
      fs::last_write_time(path, fs::last_write_time(path) - std::chrono::minutes(1));
    }
    ASSERT_TRUE(cache.find(key(0))) << i;
  }
  cache.store(key(-1), std::string(megabyte, 'x'));
  std::uint64_t total = 0;
  for (const auto& [path, inode] : files()) total += fs::file_size(path);
  EXPECT_THAT(total, testing::AllOf(testing::Gt(megabyte / 2), testing::Le(megabyte)));
  EXPECT_FALSE(cache.find(key(1)));
  EXPECT_TRUE(cache.find(key(399)));
  EXPECT_TRUE(fs::exists(foreign));
}

TEST_F(Cache, ConcurrentWritersLeaveOnlyWholeEntries) {
  const KernelCache roomy(folder, 256 * megabyte);
  const std::string binary(20'000, 'x');
  std::vector<int> wrong(8);
  std::vector<std::jthread> writers;
  for (int t = 0; t < 8; ++t) {
    writers.emplace_back([&, t] {
      for (int i = 0; i < 30; ++i) {
        roomy.store(key(0), binary);
        const auto found = roomy.find(key(0));
        wrong[t] += found != binary;
      }
    });
  }
  writers.clear();
  EXPECT_THAT(wrong, Each(0));
  EXPECT_EQ(files().size(), 1);
}

TEST_F(Cache, EightThreadsCompileAndRunConcurrently) {
  std::vector<Target> targets;
  for (const Target& target : representative_targets()) {
    if (!target.is_gpu() || target.name().starts_with("rocm")) targets.push_back(target);
    if (target.name().starts_with("nvptx")) targets.push_back(target);
  }
  const auto softmax = [](const Target& target, int columns) {
    return compile(ops::softmax({Var("rows"), columns}, f32, -1, target), target,
                   {.emulate = target.is_gpu()});
  };
  const auto run = [](const Kernel& kernel, int rows, int columns) {
    const Array y({rows, columns}, f32);
    kernel(Array::from_values({rows, columns}, f32, std::vector<double>(rows * columns, 5)), y);
    EXPECT_THAT(y.values(), Each(testing::DoubleNear(1.0 / columns, 1e-6)));
  };
  const Kernel shared_cpu = softmax("cpu", 256);
  const Kernel shared_last = softmax(targets.back(), 128);
  std::vector<std::jthread> threads;
  for (int t = 0; t < 8; ++t) {
    threads.emplace_back([&, t] {
      run(softmax("cpu", 40 + t / 2), 3, 40 + t / 2);
      run(shared_cpu, 200, 256);
      run(softmax(targets[t % targets.size()], 100), 3, 100);
      run(shared_last, 3, 128);
    });
  }
}

}  // namespace
}  // namespace warpfold::driver

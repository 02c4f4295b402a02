#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <numeric>
#include <thread>

#include "runtime/cpu/threads.h"
#include "tests/runtime/plans.h"

namespace warpfold::runtime {
namespace {

using testing::Each;
using testing::ElementsAre;
using Op = Formula::Op;

/// One block a row. Its arguments are all the slots, and a row passes through the scratch memory
/// and the workspace. A negative element counts as an index out of range.
void scale_rows(const std::int64_t* slots, std::int64_t begin, std::int64_t end, void* scratch) {
  const auto at = [&](int tensor, int strides, std::int64_t i, std::int64_t j) -> float& {
    return reinterpret_cast<float*>(slots[tensor])[i * slots[strides] + j * slots[strides + 1]];
  };
  const std::int64_t columns = slots[columns_slot];
  auto* row = static_cast<float*>(scratch);
  for (std::int64_t i = begin; i < end; ++i) {
    float* kept = reinterpret_cast<float*>(slots[workspace_slot]) + i * columns;
    for (std::int64_t j = 0; j < columns; ++j) row[j] = at(x_slot, x_strides_slot, i, j);
    std::copy_n(row, columns, kept);
    for (std::int64_t j = 0; j < columns; ++j) {
      if (kept[j] < 0) *reinterpret_cast<std::int32_t*>(slots[error_slot]) = 1;
      at(y_slot, y_strides_slot, i, j) = kept[j] * static_cast<float>(slots[factor_slot]);
    }
  }
}

BuiltVariant build_scale(std::size_t /*variant*/) {
  const Formula row_bytes = apply(Op::mul, {slot(columns_slot), constant(4)});
  Launch launch{.blocks = slot(rows_slot), .scratch_bytes = row_bytes};
  for (int i = 0; i < scale_slots; ++i) launch.words.push_back(slot(i));
  return {{.launches = {launch},
           .workspace_bytes = apply(Op::mul, {slot(rows_slot), row_bytes}),
           .sets_error = true},
          make_cpu_module({scale_rows}, nullptr)};
}

/// Whether the kernel scales a fresh array of `rows` rows rightly.
bool scales(const Kernel& kernel, int rows, int factor, const RunOptions& options) {
  std::vector<double> values(rows * 7);
  std::iota(values.begin(), values.end(), factor);
  const Array x = Array::from_values({rows, 7}, f32, values);
  const Array y({rows, 7}, f32);
  kernel.run({{x, factor, y}}, options);
  for (double& value : values) value *= factor;
  return y.values() == values;
}

/// Runs `body` in a forked child, which starts with one thread and no pool.
template <class Body>
bool holds_in_child(Body body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

auto thread_count() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

class Call : public testing::Test {
 protected:
  Array view(int offset, std::vector<std::int64_t> shape, std::vector<std::int64_t> strides = {}) {
    return Array::view(buffer.data<float>() + offset, std::move(shape), f32, {},
                       std::move(strides));
  }
  DLTensor dlpack(std::array<std::int64_t, 2>& shape, std::int64_t* strides, std::uint64_t offset) {
    return {buffer.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), strides, offset};
  }

  const Kernel scale = make_kernel(scale_plan(), build_scale);
  const Array buffer = Array::from_values({12}, f32, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  const Array x = view(0, {2, 3});
  const Array y{{2, 3}, f32};
};

TEST_F(Call, AllocatesOutputsFromTheInputs) {
  const std::vector<Array> outputs = scale.allocate_outputs({{x, 2}});
  ASSERT_EQ(outputs.size(), 1);
  scale(x, -2, outputs[0]);
  EXPECT_THAT(outputs[0].values(), ElementsAre(0, -2, -4, -6, -8, -10));

  Plan free_size = scale_plan();
  free_size.parameters[2].shape[1] = slot(y_slot + 2);
  EXPECT_THAT([&] { make_kernel(free_size).allocate_outputs({{x, 2}}); },
              fails_with("do not settle the shape"));
}

TEST_F(Call, NamesTheArgumentAtFault) {
  EXPECT_THAT([&] { scale(x, y); },
              fails_with("takes 3 arguments (x, factor, y), but was given 2"));
  EXPECT_THAT([&] { scale(1, 2, y); }, fails_with("x of scale must be a tensor"));
  EXPECT_THAT([&] { scale(x, x, y); }, fails_with("factor of scale must be a scalar of type i8"));
  EXPECT_THAT([&] { scale(x, 2.5, y); }, fails_with("is a real number"));
  EXPECT_THAT([&] { scale(x, 128, y); }, fails_with("is 128, which does not fit i8"));
  EXPECT_THAT([&] { scale(x, -129, y); }, fails_with("does not fit"));
  EXPECT_THAT([&] { scale(x, 2, Array({2, 3}, f16)); }, fails_with("type f32, but has f16"));
  EXPECT_THAT([&] { scale(buffer, 2, y); }, fails_with("shape [rows, columns], but has [12]"));
  EXPECT_THAT(
      [&] { scale(x, 2, Array({2, 4}, f32)); },
      fails_with("y of scale must have shape [rows, columns], here [2, 3], but has [2, 4]"));
  const Array remote = Array::view(y.data(), {2, 3}, f32, {Device::Kind::cuda, 1});
  EXPECT_THAT([&] { scale(x, 2, remote); }, fails_with("y of scale is on cuda:1"));
  EXPECT_THAT([&] { scale.load(remote.device()); }, fails_with("runs on cpu"));
  EXPECT_THAT([&] { scale.run({{x, 2, y}}, {.stream = {remote.device(), nullptr}}); },
              fails_with("the stream is on cuda:1"));
  EXPECT_THAT([&] { scale.run({{x, 2, y}}, {.threads = -1}); }, fails_with("-1 threads"));
  EXPECT_THAT([&] { Kernel()(x); }, fails_with("Kernel is empty"));
}

TEST_F(Call, TakesDlpackViewsAsTheyAre) {
  std::array<std::int64_t, 2> shape{2, 3};
  std::array<std::int64_t, 2> reversed{3, -1};
  scale(dlpack(shape, reversed.data(), 8), 1, y);
  EXPECT_THAT(y.values(), ElementsAre(2, 1, 0, 5, 4, 3));
  scale(dlpack(shape, nullptr, 12), 1, y);
  EXPECT_THAT(y.values(), ElementsAre(3, 4, 5, 6, 7, 8));
}

TEST_F(Call, RefusesDamagedDlpackTensors) {
  std::array<std::int64_t, 2> shape{2, 3};
  std::array<std::int64_t, 2> wild{INT64_MIN, 1};
  const auto call = [&](auto damage) {
    return [=, this, tensor = dlpack(shape, nullptr, 0)] {
      DLTensor damaged = tensor;
      damage(damaged);
      scale(damaged, 1, y);
    };
  };
  EXPECT_THAT(call([](DLTensor& t) { t.data = nullptr; }), fails_with("its data is null"));
  EXPECT_THAT(call([](DLTensor& t) { t.byte_offset = 2; }), fails_with("not aligned"));
  EXPECT_THAT(call([](DLTensor& t) { t.dtype.lanes = 4; }), fails_with("4 lanes"));
  EXPECT_THAT(call([](DLTensor& t) { t.device.device_type = kDLMetal; }),
              fails_with("device type"));
  EXPECT_THAT(call([](DLTensor& t) { t.ndim = -1; }), fails_with("negative rank"));
  EXPECT_THAT(call([&](DLTensor& t) { t.strides = wild.data(); }),
              fails_with("outside any memory"));
  EXPECT_THAT(call([&](DLTensor& t) { t.shape = wild.data(); }), fails_with("size is negative"));
}

TEST_F(Call, RefusesOverlappingOutputsButNotInterleavedOnes) {
  EXPECT_THAT([&] { scale(x, 2, x); }, fails_with("y of scale is an output that overlaps x"));
  EXPECT_THAT([&] { scale(x, 2, view(5, {2, 3})); }, fails_with("overlaps x"));
  EXPECT_THAT([&] { scale(x, 2, view(6, {2, 3}, {2, 1})); }, fails_with("whose elements overlap"));
  scale(view(0, {2, 3}, {6, 2}), 10, view(1, {2, 3}, {6, 2}));
  EXPECT_THAT(buffer.values(), ElementsAre(0, 0, 2, 20, 4, 40, 6, 60, 8, 80, 10, 100));
}

TEST_F(Call, BuildsOnlyTheFirstVariantThatFits) {
  Plan plan = scale_plan();
  plan.variants = {
      {apply(Op::mul, {slot(dense_slot), apply(Op::lt, {constant(8), slot(alignment_slot)})}), "a"},
      {slot(dense_slot), "b"},
      {apply(Op::eq, {slot(rows_slot), constant(2)}), "rows == 2"}};
  std::vector<std::size_t> built;
  const Kernel kernel = make_kernel(plan, [&](std::size_t variant) {
    built.push_back(variant);
    return build_scale(variant);
  });
  kernel(view(2, {2, 3}), 1, y);
  EXPECT_THAT(built, ElementsAre(1));
  kernel(view(4, {1, 3}, {999, 1}), 1, Array({1, 3}, f32));
  kernel(x, 1, y);
  EXPECT_THAT(built, ElementsAre(1, 0));
  EXPECT_THAT([&] { kernel(view(0, {3, 2}, {1, 3}), 1, Array({3, 2}, f32)); },
              fails_with("x [3, 2], y [3, 2], as one of these must hold:\n  a\n  b\n  rows == 2"));
  kernel.load({});
  EXPECT_THAT(built, ElementsAre(1, 0, 2));
}

TEST_F(Call, AnEmptyOutputBuildsAndLaunchesNothing) {
  int builds = 0;
  const Kernel kernel = make_kernel(scale_plan(), [&](std::size_t variant) {
    if (++builds == 1) throw Error("the first build fails");
    return build_scale(variant);
  });
  kernel(Array::view(nullptr, {0, 4}, f32), 1, Array({0, 4}, f32));
  kernel(Array({3, 0}, f32), 1, Array({3, 0}, f32));
  EXPECT_EQ(builds, 0);
  EXPECT_THAT([&] { kernel(x, 1, y); }, fails_with<Error>("the first build fails"));
  EXPECT_TRUE(scales(kernel, 2, 3, {}));
}

TEST_F(Call, RaisesAnIndexOutOfRangeAtOnce) {
  EXPECT_THAT([&] { scale(Array::from_values({2, 3}, f32, {0, 0, 0, 0, -1, 0}), 1, y); },
              fails_with("scale met an index out of range"));
  EXPECT_TRUE(scales(scale, 2, 3, {}));
}

TEST_F(Call, UsesTheCallersWorkspace) {
  ASSERT_EQ(scale.workspace_bytes({{x, 2, y}}), 24);
  const Array memory = Array::from_values({7}, f32, std::vector<double>(7, 9));
  const std::span bytes(memory.data<std::byte>(), 28);
  scale.run({{x, 2, y}}, {.workspace = bytes});
  EXPECT_THAT(memory.values(), ElementsAre(0, 1, 2, 3, 4, 5, 9));
  for (const auto unfit : {bytes.first(20), bytes.subspan(4)}) {
    EXPECT_THAT([&] { scale.run({{x, 2, y}}, {.workspace = unfit}); },
                fails_with("needs a workspace of 24 bytes aligned to 256"));
  }
}

TEST_F(Call, AWorkspaceForEachThreadIsCounted) {
  Plan plan = scale_plan();
  plan.variants[0].code.workspace_bytes =
      apply(Formula::Op::mul, {slot(threads_slot), constant(8)});
  EXPECT_EQ(make_kernel(plan).workspace_bytes({{x, 2, y}}), 8 * usable_cores());
}

TEST_F(Call, SharesOutEveryBlock) {
  for (const int threads : {0, 1, 2, 3, 1 << 30}) {
    for (const int rows : {1, 2, 15, 17, 1000})
      EXPECT_TRUE(scales(scale, rows, 3, {.threads = threads}));
  }
}

TEST_F(Call, LetsTheHostRunTheTasks) {
  int tasks = 0;
  const auto backwards = [&](int count, const std::function<void(int)>& task) {
    // A host that steals work may run another call on this thread in the meantime.
    for (tasks = count; count-- > 0; task(count)) EXPECT_TRUE(scales(scale, 3, 5, {.threads = 1}));
  };
  EXPECT_TRUE(scales(scale, 100, 3, {.threads = 3, .parallel_for = backwards}));
  EXPECT_GE(tasks, 3);
}

TEST_F(Call, ByDefaultOnlyLargeTensorsAreSharedOut) {
  bool shared = false;
  const RunOptions options{.parallel_for = [&](int count, const std::function<void(int)>& task) {
    shared = true;
    while (count-- > 0) task(count);
  }};
  EXPECT_TRUE(scales(scale, 100, 3, options));
  EXPECT_FALSE(shared);
  EXPECT_TRUE(scales(scale, 1000, 3, options));
  EXPECT_EQ(shared, usable_cores() > 1);
}

TEST_F(Call, StartsAPoolOnlyForSeveralThreadsAndAgainAfterFork) {
  ASSERT_TRUE(scales(scale, 100, 3, {.threads = 2}));
  EXPECT_TRUE(holds_in_child([&] {
    const auto before = thread_count();
    return scales(scale, 100, 3, {.threads = 1}) && scales(scale, 1, 3, {.threads = 2}) &&
           thread_count() == before && scales(scale, 100, 3, {.threads = 2}) &&
           thread_count() == before + std::min(usable_cores(), 2) - 1;
  }));
}

TEST_F(Call, ConcurrentCallersShareOneBuildButNoMemory) {
  std::atomic<int> builds = 0;
  const Kernel kernel = make_kernel(scale_plan(), [&](std::size_t variant) {
    ++builds;
    return build_scale(variant);
  });
  std::vector<int> wrong(8);
  std::vector<std::jthread> callers;
  for (int t = 0; t < 8; ++t) {
    callers.emplace_back([&, t] {
      for (int i = 0; i < 50; ++i) wrong[t] += !scales(kernel, 20 + i, t + 1, {.threads = i % 3});
    });
  }
  callers.clear();
  EXPECT_THAT(wrong, Each(0));
  EXPECT_EQ(builds, 1);
}

}  // namespace
}  // namespace warpfold::runtime

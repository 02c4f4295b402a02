// Exported shared libraries, opened as a C program would open them.
#include "warpfold/export.h"

#include <dlfcn.h>
#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>

#include "codegen/external_tool.h"
#include "codegen/hash.h"
#include "graph/networks/networks.h"
#include "runtime/arrays/dlpack_codes.h"
#include "runtime/exported/manifest.h"
#include "runtime/exported/wire.h"
#include "tests/support/environment.h"
#include "tests/support/on_targets.h"

namespace warpfold {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using T = const DLTensor*;
using Options = const WarpfoldRunOptions*;

struct Borrowed {
  Borrowed(Array values) : array(std::move(values)) {}
  operator T() const { return &tensor; }

  Array array;
  std::vector<std::int64_t> shape = array.shape();
  std::vector<std::int64_t> strides = array.strides();
  DLTensor tensor{array.data(),
                  {kDLCPU, 0},
                  static_cast<int>(shape.size()),
                  runtime::dlpack_type(array.type()),
                  shape.data(),
                  strides.data()};
};

// y = factor * (the row sums of x) + the vector's bytes, which tell the targets apart.
Operator row_sums(const Target& target) {
  const Var rows("rows");
  const Var columns("columns");
  const Var factor("factor */ #error", f32);
  const Var k = reduce_axis("k", columns);
  const Tensor x = placeholder("int", {rows, columns}, f32);
  const Tensor sums = compute("sums", {rows}, [&](Var i) { return reduce_sum(x(i, k), k); });
  const Tensor y =
      compute("y", {rows}, [&](Var i) { return factor * sums(i) + target.vector_bytes(); });
  if (target.is_gpu()) return auto_schedule({x, factor, y}, target);
  const Schedule s({y});
  s[y].parallel(s[y].axis(0));
  return {s, {x, factor, y}};
}

ModelBuilder linear_model() {
  ModelBuilder model;
  const Tensor x = model.input("x", {Var("batch"), 2}, f32);
  const Tensor product =
      model.matmul(x, model.constant(Array::from_values({2, 2}, f32, {1, 2, 3, 4})));
  model.output("y",
               compute("y", product.shape(), [&](Var i, Var j) { return max(product(i, j), 0); }));
  return model;
}

class Exported : public testing::Test {
 protected:
  void open(const std::string& file) {
    library = dlopen(folder.path(file).c_str(), RTLD_NOW | RTLD_LOCAL);
    ASSERT_NE(library, nullptr) << dlerror();
  }
  template <class... Parameters>
  auto function(const char* name) const {
    return reinterpret_cast<WarpfoldStatus (*)(Parameters...)>(dlsym(library, name));
  }
  std::string error() const {
    return reinterpret_cast<const char* (*)()>(dlsym(library, "demo_error"))();
  }
  WarpfoldStatus sums(T x, T y, Options options = nullptr) const {
    return function<T, double, T, Options>("demo_sums")(x, 2, y, options);
  }

  codegen::ToolFolder folder;
  void* library = nullptr;
  const Array x = Array::from_values({2, 3}, f32, {1, 2, 3, 4, 5, 6});
  const Borrowed y{Array({2}, f32)};
};

TEST_F(Exported, RunsTheBestCodeOfKernelsAndModelsWithNoOtherLibrary) {
  std::vector<Target> targets{"cpu"};
#ifdef __x86_64__
  targets = {"cpu:x86-64", "cpu:x86-64-v4", "cpu:x86-64-v3"};
#endif
  export_library(folder.path("libdemo.so"), {{"sums", row_sums}, {"linear", linear_model()}},
                 targets);
  open("libdemo.so");
  const int bytes = Target("cpu").vector_bytes();

  ASSERT_EQ(sums(Borrowed(x), y), WARPFOLD_OK) << error();
  EXPECT_THAT(y.array.values(), ElementsAre(12 + bytes, 30 + bytes));
  ASSERT_EQ(sums(Borrowed(x.slice(1, 0, 3, 2).reverse(0)), y), WARPFOLD_OK) << error();
  EXPECT_THAT(y.array.values(), ElementsAre(20 + bytes, 8 + bytes));

  std::size_t needed = 0;
  ASSERT_EQ(
      (function<T, double, T, std::size_t*>("demo_sums_workspace")(Borrowed(x), 2, y, &needed)),
      WARPFOLD_OK);
  EXPECT_GE(needed, 2 * sizeof(float));
  int tasks = 0;
  const WarpfoldRunOptions own_threads{
      .threads = 2,
      .parallel_for =
          [](void* total, int count, void (*task)(void*, int), void* work) {
            for (int i = 0; i < count; ++i) task(work, i);
            *static_cast<int*>(total) += count;
          },
      .context = &tasks};
  ASSERT_EQ(sums(Borrowed(x), y, &own_threads), WARPFOLD_OK);
  EXPECT_EQ(tasks, 2);
  EXPECT_THAT(y.array.values(), ElementsAre(12 + bytes, 30 + bytes));

  const auto linear = function<T, T, Options>("demo_linear");
  const Borrowed input(Array::from_values({2, 2}, f32, {1, 1, 4, -2}));
  const Borrowed output(Array({2, 2}, f32));
  ASSERT_EQ(linear(input, output, nullptr), WARPFOLD_OK) << error();
  EXPECT_THAT(output.array.values(), ElementsAre(4, 6, 0, 0));

  EXPECT_EQ(linear(input, y, nullptr), WARPFOLD_BAD_INPUT);
  EXPECT_THAT(error(), HasSubstr("the output y must be f32[2, 2]"));
  EXPECT_EQ(sums(Borrowed(x), output), WARPFOLD_BAD_INPUT);
  EXPECT_EQ(sums(nullptr, y), WARPFOLD_BAD_INPUT);
  EXPECT_EQ(function<DLDevice>("demo_load")({kDLROCM, 0}), WARPFOLD_FAILED);
  EXPECT_THAT(error(), HasSubstr("has no code of sums for rocm:0, only for cpu"));

  const std::string headers =
      folder.run({codegen::find_on_path("objdump"), "-p", folder.path("libdemo.so")});
  for (const char* unwanted : {"warpfold", "LLVM", "nvrtc", "fmt"}) {
    EXPECT_THAT(headers, Not(testing::ContainsRegex(std::string("NEEDED +lib") + unwanted)));
  }
  for (const char* language : {"c", "c++"}) {
    folder.run({codegen::find_on_path("c++"), "-x", language, "-fsyntax-only", "-Wall", "-Werror",
                folder.path("libdemo.h")});
  }
}

TEST_F(Exported, AModelRunsInTheCallersWorkspace) {
  ModelBuilder model;
  const Tensor input = model.input("x", {2, 3}, f32);
  model.output("y", model.softmax(model.softmax(input, 0)));
  export_library(folder.path("demo.so"), {{"twice", model}}, {"cpu"});
  open("demo.so");
  const Borrowed output(Array({2, 3}, f32));
  std::size_t needed = 0;
  ASSERT_EQ((function<T, T, std::size_t*>("demo_twice_workspace")(Borrowed(x), output, &needed)),
            WARPFOLD_OK);
  ASSERT_GE(needed, 6 * sizeof(float));

  const Array memory({static_cast<std::int64_t>(needed)}, u8);
  WarpfoldRunOptions options{.workspace = memory.data(), .workspace_bytes = needed};
  const auto twice = function<T, T, Options>("demo_twice");
  ASSERT_EQ(twice(Borrowed(x), output, &options), WARPFOLD_OK) << error();
  EXPECT_THAT(output.array.values(), testing::Each(testing::DoubleNear(1. / 3, 1e-5)));
  --options.workspace_bytes;
  EXPECT_EQ(twice(Borrowed(x), output, &options), WARPFOLD_BAD_INPUT);
}

TEST_F(Exported, AModelKeepsItsLoopsAndBranches) {
  ModelBuilder model;
  const Tensor start = model.input("x", {1, 2}, f32);
  const Tensor count = model.input("count", {}, i64);
  const auto times = [&](const Tensor& row, const std::vector<double>& matrix) {
    return std::vector{model.matmul(row, model.constant(Array::from_values({2, 2}, f32, matrix)))};
  };
  const auto body = [&](const Var&, const std::vector<Tensor>& state) {
    return Iteration{model.branch(
        state[0](0, 0) < state[0](0, 1), [&] { return times(state[0], {1, 0, 1, 1}); },
        [&] { return times(state[0], {1, 1, 0, 1}); })};
  };
  model.output("y", model.loop({start}, body, {.count = count()}).state[0]);
  export_library(folder.path("demo.so"), {{"fibonacci", model}}, {"cpu"});
  open("demo.so");
  const Borrowed ones(Array::from_values({1, 2}, f32, {1, 1}));
  const Borrowed output(Array({1, 2}, f32));
  for (const auto& [steps, first, second] : {std::tuple(5., 8, 13), {0, 1, 1}, {2, 3, 2}}) {
    const Borrowed trips(Array::from_values({}, i64, {steps}));
    ASSERT_EQ((function<T, T, T, Options>("demo_fibonacci")(ones, trips, output, nullptr)),
              WARPFOLD_OK)
        << error();
    EXPECT_THAT(output.array.values(), ElementsAre(first, second));
  }
}

TEST_F(Exported, ResNet18RunsWithTheCompilerAbsent) {
  const graph::Shrink shrink = test::is_full_run() ? graph::Shrink{} : graph::Shrink{32, 16};
  const ModelBuilder network = graph::build_network(graph::network_layers("resnet-18", shrink), 1);
  export_library(folder.path("resnet.so"), {{"run", network}}, {"cpu"});

  const Model model = compile(network, "cpu");
  const Array image = test::array(model.inputs()[0].shape, f32, [](auto i) { return std::sin(i); });
  const Array expected = model({image})[0];
  const auto [least, most] = std::ranges::minmax(expected.values());
  ASSERT_GT(most, 2 * least);
  const auto bytes = [](const Array& a) { return std::string(a.data<char>(), 4 * a.size()); };

  const std::string mapped =
      folder.run({HOST, folder.path("resnet.so"), std::to_string(image.shape()[2]),
                  std::to_string(expected.size()), folder.write("image", bytes(image)),
                  folder.path("answer")});
  EXPECT_THAT(mapped,
              AllOf(HasSubstr("resnet.so"), Not(HasSubstr("libwarpfold")), Not(HasSubstr("LLVM"))));
  EXPECT_TRUE(folder.read("answer") == bytes(expected));
}

TEST_F(Exported, RefusesAnUnknownVersion) {
  export_library(folder.path("demo.so"), {{"sums", row_sums}}, {"cpu"});
  std::string bytes = folder.read("demo.so");
  const std::size_t line = bytes.find("warpfold library 2\n");
  ASSERT_NE(line, std::string::npos);
  folder.write("demo.so", bytes.replace(line, 18, "warpfold library 9"));
  open("demo.so");
  EXPECT_EQ(sums(Borrowed(x), y), WARPFOLD_BAD_INPUT);
  EXPECT_THAT(error(),
              HasSubstr("has format version 9, but its runtime reads only versions 1 to 2"));
}

TEST_F(Exported, AFailureIsExplainedAndLeavesTheOldFiles) {
  const std::string path = folder.write("demo.so", "old");
  const auto fails = [&](const std::string& to, const std::vector<Export>& exports,
                         const char* message) {
    EXPECT_THAT([&] { export_library(to, exports, {"cpu"}); },
                ThrowsMessage<Error>(HasSubstr(message)));
  };
  fails(path, {{"a b", row_sums}}, "cannot be part of a name in C");
  fails(path, {{"load", row_sums}}, "two functions demo_load");
  fails(path, {{"a_workspace", row_sums}, {"a", row_sums}}, "two functions");
  fails(path, {}, "needs an export");
  for (const Target& target : representative_targets()) {
    if (target.device_kind() != Device::Kind::opencl) continue;
    EXPECT_THAT([&] { export_library(path, {{"a", row_sums}}, {target}); },
                ThrowsMessage<InputError>(HasSubstr("cannot carry OpenCL memory")));
  }
  fails(folder.path("demo.dll"), {{"a", row_sums}}, "ends in .so or .a");
  fails(folder.path("absent/demo.a"), {{"a", row_sums}}, "cannot write");
  std::filesystem::create_directory(folder.path("demo.h"));
  fails(path, {{"a", row_sums}}, "cannot write");
  const Setting compiler("CXX", "no-such-compiler");
  fails(path, {{"a", row_sums}}, "needs the program no-such-compiler");
  EXPECT_EQ(folder.read("demo.so"), "old");
}

// If this fails, stored libraries would be misread. Raise wire_version, and keep a reader for
// the old one.
TEST(ExportFormat, IsFixed) {
  using namespace runtime;
  const Formula f{{{Formula::Op::slot, first_parameter_slot}, {Formula::Op::select, error_slot}}};
  const Code code{{{"k", f, 2, f, {f}, {f}}}, {{"t", f, f}}, f, true, "binary"};
  const Plan plan{"p",
                  "cpu",
                  Device::Kind::opencl,
                  {{"x", PlanParameter::Role::scalar, c64, 3, {f}, "[n]", 4}},
                  5,
                  {{f, "g", code}}};
  const NetworkPlan::View view{6, f, {f}, {f}};
  NetworkPlan network;
  network.buffers = {{"b", NetworkPlan::Home::arena, bf16, {f}, "[m]", 7}};
  network.phases = {{{{f, "m"}}, {{"s", "conv", 8, {view}, {f}}}, {{"n", view, 9, f}}}};
  const Manifest manifest{{{"e", {{"cuda:sm_90", Device::Kind::cuda, {"sm_90"}, 10}}}}};
  EXPECT_EQ(wire_version, 2);
  EXPECT_EQ(codegen::strong_hash({to_wire(Build{{plan}, network, 11, 12}), to_wire(manifest)})
                .substr(0, 16),
            "28b7c407413df5fc");
}

}  // namespace
}  // namespace warpfold

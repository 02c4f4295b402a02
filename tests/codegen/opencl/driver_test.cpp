// The OpenCL driver: finding devices, and its memory, streams and events.
#include <fmt/core.h>

#include <fstream>
#include <future>

#include "tests/codegen/opencl/pocl.h"
#include "warpfold/compile.h"

namespace warpfold {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::string device_problem() {
  for (const BackendStatus& status : backend_status()) {
    if (status.kind == "spirv" && status.can_compile) return status.device_problem;
  }
  return "spirv cannot compile";
}

Operator add_one(DType type) {
  return Operator::from_ir(fmt::format(R"(warpfold ir 1
    input x: {0}[n] output y: {0}[n]
    kernel k grid((n + 63) / 64) threads(64) {{
      let i = block_x * 64 + thread_x
      y[i if i < n] = x[i if i < n] + {0}(1)
    }})",
                                       type.name()));
}

Array zeros(std::int64_t count, DType type, Device device) {
  return Array::from_values({count}, type, std::vector<double>(count)).to(device);
}

TEST(OpenCl, AMissingLoaderIsReportedWithWhatToInstall) {
  const Setting loader("WARPFOLD_OPENCL_LOADER", "/no/such/libOpenCL.so");
  expect_in_new_process(device_problem,
                        AllOf(HasSubstr("/no/such"), HasSubstr("ocl-icd-libopencl1")));
}

TEST(OpenCl, ALibraryThatIsNoLoaderIsReported) {
  const Setting loader("WARPFOLD_OPENCL_LOADER", "libm.so.6");
  expect_in_new_process(device_problem, HasSubstr("clGetPlatformIDs"));
}

TEST(OpenCl, BrokenDriversLeaveTheTargetListWhole) {
  const std::string vendors = WARPFOLD_FOLDER "/broken";
  std::filesystem::create_directories(vendors);
  std::ofstream(vendors + "/absent.icd") << "/no/such/driver.so\n";
  std::ofstream(vendors + "/empty.icd") << "";
  std::ofstream(vendors + "/text.icd") << vendors << "/text.icd\n";
  std::ofstream(vendors + "/unrelated.icd") << "libm.so.6\n";
  const Setting drivers("OCL_ICD_VENDORS", vendors);
  const auto advice = AllOf(HasSubstr("finds no Intel GPU"), HasSubstr("intel-opencl-icd"));
  expect_in_new_process(device_problem, advice);
  expect_in_new_process([] { return Target("spirv").name(); }, advice);
  expect_in_new_process([] { return emit(add_one(f32), "spirv,warp=8", Format::assembly); },
                        HasSubstr("OpEntryPoint"));
}

TEST(OpenCl, F64IsRefusedOnAChipWithoutIt) {
  for (const char* target : {"spirv:dg2", "spirv:tgllp"}) {
    EXPECT_THAT([&] { emit(add_one(f64), target, Format::binary); },
                ThrowsMessage<InputError>(AllOf(HasSubstr("f64"), HasSubstr("f32"))));
  }
}

TEST_F(Pocl, ACpuIsNoDeviceUnlessItIsAskedFor) {
  const Setting unasked("WARPFOLD_OPENCL_CPU", "");
  expect_in_new_process(device_problem,
                        AllOf(HasSubstr("is a CPU"), HasSubstr("WARPFOLD_OPENCL_CPU=1")));
}

TEST_F(Pocl, ADeviceIsKnownByItsIdAndRefusesWhatItLacks) {
  const Setting loader("WARPFOLD_OPENCL_LOADER", WARPFOLD_FOLDER "/mock/libmock_opencl_loader.so");
  const auto load = [](DType type, const char* target) {
    return [=] {
      compile(add_one(type), target).load(device);
      return "loaded";
    };
  };
  expect_in_new_process([] { return Target("spirv").name(); }, std::string("spirv:dg2"));
  expect_in_new_process(load(f64, "spirv,warp=16"), HasSubstr("has no f64. Use f32"));
  expect_in_new_process(load(f32, "spirv,warp=64"), HasSubstr("from warp=8, warp=16, warp=32"));
}

TEST_F(Pocl, AGpuAllocatesPastItsUsualLimit) {
  const Setting loader("WARPFOLD_OPENCL_LOADER", WARPFOLD_FOLDER "/mock/libmock_opencl_loader.so");
  expect_in_new_process([] { return std::to_string(Array({2 << 20}, u8, device).size()); },
                        std::string("2097152"));
}

TEST_F(Pocl, AGlobalStreamOutlivesTheDriver) {
  const Setting loader("WARPFOLD_OPENCL_LOADER", WARPFOLD_FOLDER "/mock/libmock_opencl_loader.so");
  const auto exit_with_global = [] {
    static Stream stream;
    stream = Stream(device);
    std::exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_global(), testing::ExitedWithCode(0), "");
}

TEST_F(Pocl, TheTargetForADeviceRunsOnIt) {
  const Array y({2}, i32, device);
  compile(add_one(i32), target_for(device))(zeros(2, i32, device), y);
  EXPECT_THAT(y.values(), Each(1));
}

TEST_F(Pocl, ArraysAreAlignedAndViewsWork) {
  const Array x = Array::from_values({5}, i32, {1, 2, 3, 4, 5}).to(device);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(x.data()) % 256, 0);
  const Array y({2}, i32, device);
  compile(add_one(i32), "spirv")(Array::view(x.data<int>() + 3, {2}, i32, device), y);
  EXPECT_EQ(y.values(), (std::vector<double>{5, 6}));
  EXPECT_THAT([] { Array({std::int64_t{1} << 50}, u8, device); },
              ThrowsMessage<Error>(HasSubstr("out of memory")));
}

TEST_F(Pocl, ConcurrentStreamsShareAKernelAndAreTimed) {
  const Kernel kernel = compile(add_one(i32), "spirv");
  const auto count_to_twenty = [&] {
    const RunOptions options{.stream = Stream(device)};
    Array a = zeros(10000, i32, device);
    Array b = zeros(10000, i32, device);
    Event start(device);
    Event end(device);
    start.record(options.stream);
    for (int i = 0; i < 20; ++i, std::swap(a, b))
      kernel.run(std::array<Argument, 2>{a, b}, options);
    end.record(options.stream);
    // Reading waits for every stream of the device.
    EXPECT_THAT(a.values(), Each(20));
    EXPECT_GT(end.milliseconds_since(start), 0);
  };
  std::vector<std::future<void>> threads(4);
  for (auto& thread : threads) thread = std::async(std::launch::async, count_to_twenty);
  for (auto& thread : threads) thread.get();
  EXPECT_THAT([] { Event(device).milliseconds_since(Event(device)); },
              ThrowsMessage<Error>(HasSubstr("must be recorded")));
}

TEST_F(Pocl, AnIndexOutOfRangeIsRaisedAtTheNextSynchronisation) {
  const Kernel kernel = compile(Operator::from_ir(R"(warpfold ir 1
    input x: i32[1] output y: i32[1] error_word error: i32[1]
    kernel k { if x[0] == 0 { error[0] = 1 } y[0] = x[0] })"),
                                "spirv");
  const Array x = zeros(1, i32, device);
  const Array y = zeros(1, i32, device);
  kernel(x, y);
  EXPECT_THAT([] { synchronize(device); }, ThrowsMessage<InputError>(HasSubstr("out of range")));
  EXPECT_NO_THROW(synchronize(device));
}

}  // namespace
}  // namespace warpfold

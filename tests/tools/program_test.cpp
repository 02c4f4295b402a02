// The warpfold program's commands on operators and IR text.

#include <dlfcn.h>
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "tests/tools/in_folder.h"
#include "warpfold/target.h"

namespace warpfold {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Pointwise;
using ::testing::StartsWith;

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string npy(std::string dictionary, const std::string& data, char version = 1) {
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  while ((8 + length_bytes + dictionary.size() + 1) % 64 != 0) dictionary += ' ';
  dictionary += '\n';
  return std::string("\x93NUMPY") + version + '\0' +
         bytes_of<std::size_t>({dictionary.size()}).substr(0, length_bytes) + dictionary + data;
}

std::string header(std::string_view type, std::string_view shape, bool fortran = false) {
  return fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': ({}), }}", type,
                     fortran ? "True" : "False", shape);
}

/// IR that copies a tensor. `shape` and `size` may use the run-time sizes a, b and c.
std::string copy_ir(std::string_view type, std::string_view shape, std::string_view size) {
  return fmt::format(
      "warpfold ir 1 input x: {0}[{1}] output y: {0}[{1}] "
      "kernel copy {{ for i in 0..{2} {{ y[i] = x[i] }} }}",
      type, shape, size);
}

std::vector<Target> gpu_targets() {
  std::vector<Target> targets = representative_targets();
  std::erase_if(targets, [](const Target& target) { return !target.is_gpu(); });
  return targets;
}

class Program : public test::InFolder {
 protected:
  void SetUp() override {
    InFolder::SetUp();
    const float ln3 = std::log(3.F);
    const float ln7 = std::log(7.F);
    write("x.npy", npy(header("<f4", "2, 3"), bytes_of<float>({0, 0, 0, 0, ln3, ln7})));
  }

  std::vector<float> read_floats(const std::string& name) const {
    const std::string file = read(name);
    const std::string data = file.substr(file.find('\n') + 1);
    std::vector<float> values(data.size() / sizeof(float));
    std::ranges::copy(data, reinterpret_cast<char*>(values.data()));
    return values;
  }
  /// What the program writes after reading `file`.
  std::string copied(const std::string& file, const std::string& ir) const {
    write("copy.ir", ir);
    write("in.npy", file);
    fs::remove(path("y.npy"));
    output_of("run copy.ir -i in.npy -o y.npy");
    return read("y.npy");
  }
};

const std::vector<float> row_softmax{1 / 3.F, 1 / 3.F, 1 / 3.F, 1 / 11.F, 3 / 11.F, 7 / 11.F};

TEST_F(Program, RunsOperatorsWithTheirKeys) {
  output_of("run softmax -i x.npy -o y.npy");
  EXPECT_THAT(read_floats("y.npy"), Pointwise(FloatNear(1e-5), row_softmax));
  output_of("run -i x.npy softmax -o y.npy --set axis=0 --shape rows,3 --threads 2");
  EXPECT_THAT(read_floats("y.npy"), Pointwise(FloatNear(1e-5), {.5, .25, .125, .5, .75, .875}));
  output_of("run log_softmax -i x.npy -o x.npy");
  EXPECT_NEAR(read_floats("x.npy").at(5), std::log(7 / 11.), 1e-5);
}

TEST_F(Program, ConvertsFloatFilesToTheGivenType) {
  write("zeros.npy", npy(header("<f8", "2,"), bytes_of<double>({0, 0})));
  output_of("run softmax -i zeros.npy -o y.npy --dtype bf16");
  EXPECT_EQ(read("y.npy"), npy(header("<V2", "2,"), bytes_of<std::uint16_t>({0x3f00, 0x3f00})));
}

TEST_F(Program, ReadsAndWritesFp8AsSingleBytes) {
  // 2, 0.5 and -2 in both formats.
  write("e4m3.npy", npy(header("<V1", "3,"), "\x40\x30\xc0"));
  write("e5m2.npy", npy(header("<f1", "3,"), "\x40\x38\xc0"));
  expect_error("run sort -i e4m3.npy -o y.npy -o order.npy", "--dtype f8e4m3");
  output_of("run sort -i e4m3.npy -o y.npy -o order.npy --dtype f8e4m3");
  EXPECT_EQ(read("y.npy"), npy(header("|V1", "3,"), "\xc0\x30\x40"));
  output_of("run cumsum -i e5m2.npy -o y.npy");
  EXPECT_THAT(read_floats("y.npy"), ElementsAre(2, 2.5, 0.5));
}

TEST_F(Program, RefusesToConvertAValueThatOverflows) {
  write("large.npy", npy(header("<f4", "2,"), bytes_of<float>({0, 1e5})));
  expect_error("run softmax -i large.npy -o y.npy --dtype f16", "100000");
  EXPECT_FALSE(fs::exists(path("y.npy")));
}

TEST_F(Program, RefusesToWriteTwoOutputsToOneFile) {
  fs::create_directory_symlink(".", path("here"));
  for (const std::string other : {"t.npy", "./t.npy", "here/t.npy"}) {
    expect_error("run topk -i x.npy --set k=1 -o t.npy -o " + other, "its own file");
    EXPECT_FALSE(fs::exists(path("t.npy")));
  }
}

TEST_F(Program, EmulatesOnlyWhenAskedAndNeverTimesTheEmulator) {
  for (const Target& target : gpu_targets()) {
    if (target.has_device()) continue;
    const std::string command = "softmax -i x.npy --target " + target.name();
    expect_error("run -o y.npy " + command, "--emulate", 1);
    expect_error("bench " + command, "no device here runs " + target.name(), 1);
    EXPECT_FALSE(fs::exists(path("y.npy")));
    output_of("run -o y.npy --emulate " + command);
    EXPECT_THAT(read_floats("y.npy"), Pointwise(FloatNear(1e-5), row_softmax));
    fs::remove(path("y.npy"));
  }
  expect_error("bench softmax -i x.npy --emulate", "--emulate");
}

TEST_F(Program, ChecksEveryTargetUnlessSomeAreNamed) {
  std::istringstream lines(
      output_of("check softmax --shape rows,40 --set rows=5 --json --emulate"));
  std::string line;
  for (const Target& target : representative_targets()) {
    ASSERT_TRUE(std::getline(lines, line));
    EXPECT_THAT(line,
                StartsWith(fmt::format(R"({{"target":"{}","ran_on":"{}","ok":true,"kernels":1)",
                                       target.name(), target.is_gpu() ? "emulator" : "device")));
    if (target.is_gpu()) {
      EXPECT_THAT(line, AllOf(HasSubstr(R"("global_written_bytes":800,)"),
                              HasSubstr(R"("global_read_bytes":)"), HasSubstr(R"("barriers":0,)")));
    }
  }
  EXPECT_FALSE(std::getline(lines, line));
  const std::string named = output_of("check softmax -i x.npy --target cpu --target cpu");
  EXPECT_EQ(std::ranges::count(named, '\n'), 2);
}

TEST_F(Program, AFaultFailsTheCheck) {
  write("short.ir", copy_ir("f32", "8", "7"));
  const Outcome outcome =
      run("check short.ir --json --target " + representative_targets().back().name());
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, AllOf(HasSubstr(R"("ok":false)"), HasSubstr("unwritten_output")));
}

TEST_F(Program, BenchReportsTheShapeThatItTimed) {
  EXPECT_THAT(output_of("bench softmax --shape rows,100 --set rows=9 --threads 1 --json"),
              ContainsRegex(R"("shapes":\[\[9,100\]\],"median_ms":[0-9.]*[1-9])"));
}

TEST_F(Program, BenchTakesGpuTimesFromEvents) {
  // The stand-in drivers' clock moves by one millisecond for each launch.
  const std::string drivers =
      fmt::format("WARPFOLD_CUDA_DRIVER='{0}' WARPFOLD_HIP_RUNTIME='{0}'", STANDIN);
  for (const Target& target : gpu_targets()) {
    if (target.device_kind() == Device::Kind::opencl) continue;
    const std::string kind = target.name().substr(0, target.name().find(':'));
    const Outcome outcome = run("bench softmax -i x.npy --json --target " + kind, drivers);
    EXPECT_EQ(outcome.err, "");
    EXPECT_THAT(outcome.out, AllOf(HasSubstr("Stand-in"), HasSubstr(R"("median_ms":1.0,)")));
    if (target.name().starts_with("rocm:gfx11")) {
      const Outcome other_chip =
          run("run softmax -i x.npy -o y --target " + target.name(), drivers);
      EXPECT_EQ(other_chip.status, 1);
      EXPECT_THAT(other_chip.err, HasSubstr("rocm:0 is Stand-in MI300X (gfx942)"));
    }
  }
}

TEST_F(Program, CompilesToEveryFormat) {
  const std::string command = "compile softmax --shape rows,64 --dtype f16 ";
  EXPECT_THAT(output_of(command + "--emit ir"), HasSubstr("f16[rows, 64]"));
  EXPECT_THAT(output_of(command + "--emit source"), HasSubstr("kernel"));
  EXPECT_THAT(output_of(command + "--emit llvm"), HasSubstr("define "));
  EXPECT_THAT(output_of(command + "--emit asm"), HasSubstr(".text"));
  EXPECT_EQ(output_of(command + "--emit binary -o kernel"), "");
  EXPECT_THAT(read("kernel"), StartsWith("\177ELF"));
  EXPECT_THAT(output_of(command + "--json"), ContainsRegex(R"(^\{.*"threads":1\}.$)"));
}

TEST_F(Program, ExportsALibraryForSeveralTargets) {
  std::string targets = " --target cpu";
  for (const Target& target : gpu_targets()) {
    if (target.name() == "rocm:gfx942") targets += " --target rocm:gfx942";
  }
  const std::string command = "compile softmax --shape rows,3 --emit library";
  EXPECT_EQ(output_of(command + targets + " -o librows.so"), "");
  EXPECT_THAT(read("librows.h"), AllOf(HasSubstr("rows_softmax("), HasSubstr("x: f32[rows, 3]"),
                                       HasSubstr(targets.substr(targets.rfind(' ')))));
  void* library = dlopen(path("librows.so").c_str(), RTLD_NOW);
  ASSERT_NE(library, nullptr) << dlerror();
  std::vector<float> in{0, 0, 0, 0, std::log(3.F), std::log(7.F)};
  std::vector<float> out(6);
  std::vector<std::int64_t> shape{2, 3};
  const DLTensor x{in.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data()};
  const DLTensor y{out.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data()};
  using Function = int (*)(const DLTensor*, const DLTensor*, const void*);
  ASSERT_EQ(reinterpret_cast<Function>(dlsym(library, "rows_softmax"))(&x, &y, nullptr), 0);
  EXPECT_THAT(out, Pointwise(FloatNear(1e-5), row_softmax));

  write("copy.ir", copy_ir("f32", "a", "a"));
  output_of("compile copy.ir --emit library -o copy.a");
  EXPECT_THAT(read("copy.a"), StartsWith("!<arch>"));
  EXPECT_THAT(read("copy.h"), HasSubstr("copy_run("));

  expect_error("compile model.onnx --emit library -o rows.so --set kernel=0", "a whole model");
  expect_error(command, "a library needs a file");
  expect_error(command + " -o rows.txt", "ends in .so or .a");
  expect_error(command + " -o rows.so --variant 1", "holds every variant");
  expect_error(command + " -o rows.so --set colour=1", "there is no key 'colour'");
  expect_error("compile softmax --shape 3 --target cpu --target cpu", "only --emit library");
  EXPECT_FALSE(fs::exists(path("rows.so")));
}

TEST_F(Program, EmittedIrRunsAndPrintsBack) {
  output_of("compile softmax --shape rows,3 --emit ir -o softmax.ir");
  output_of("run softmax.ir -i x.npy -o y.npy");
  EXPECT_THAT(read_floats("y.npy"), Pointwise(FloatNear(1e-5), row_softmax));
  EXPECT_EQ(output_of("opt softmax.ir"), read("softmax.ir"));
  const std::string lowered = output_of("opt softmax.ir --pass all");
  EXPECT_THAT(lowered, Not(HasSubstr("vectorized")));
  EXPECT_THAT(output_of("opt softmax.ir --pass all --print-after-all"),
              AllOf(StartsWith("// after "), ::testing::EndsWith(lowered)));
  expect_error("opt softmax.ir --pass polish", "there is no pass 'polish'. Name one of ");
}

TEST_F(Program, IrTakesScalarsAndShapesThatFollowFromTheFirst) {
  write("scale.ir", R"(warpfold ir 1
    input x: f32[n, 3]  scalar by: f32  output y: f32[n]  input shift: f32[n + 1]
    kernel scale { for i in 0..n { y[i] = x[i * 3] * by + shift[i + 1] } })");
  write("shift.npy", npy(header("<f4", "3,"), bytes_of<float>({1, 2, 3})));
  write("ones.npy", npy(header("<f4", "2, 3"), bytes_of(std::vector<float>(6, 1))));
  output_of("run scale.ir -i ones.npy -i shift.npy -o y.npy --set by=0.5");
  EXPECT_THAT(read_floats("y.npy"), ElementsAre(2.5, 3.5));
  EXPECT_THAT(output_of("bench scale.ir --shape 4,3 --set by=2 --json"), HasSubstr("[[4,3],[5]]"));
  expect_error("bench scale.ir --shape 4,3", "Add --set by=VALUE");
  expect_error("check scale.ir --shape 4,3 --shape 4 --set by=2",
               "must have the shape [5], not [4]");
  expect_error("run scale.ir -i ones.npy -o y.npy --set by=2", "takes 2 inputs (x, shift)");
  expect_error("bench scale.ir --dtype f16 --set by=2", "is f32, not f16");
}

TEST_F(Program, IrWithThreadsIsCheckedOnEveryTargetThatTakesIt) {
  if (gpu_targets().empty()) GTEST_SKIP() << "the emulator needs a GPU back end";
  write("threads.ir", "warpfold ir 1 output y: i32[5] kernel k threads(5) { y[thread_x] = 1 }");
  EXPECT_THAT(output_of("check threads.ir --emulate"),
              AllOf(HasSubstr("not checked: "), HasSubstr("ok in the emulator")));
  expect_error("check threads.ir --target cpu", "a block has 5 threads");
}

TEST_F(Program, ListsEveryBackEnd) {
  const std::string text = output_of("targets");
  const std::string json = output_of("targets --json");
  for (const BackendStatus& status : backend_status()) {
    EXPECT_THAT(text, AllOf(HasSubstr(status.kind), HasSubstr(status.toolchain)));
    EXPECT_THAT(json,
                HasSubstr(fmt::format(R"({{"kind":"{}","built":{})", status.kind, status.built)));
    const std::string one = output_of("targets --json --target " + status.kind);
    EXPECT_THAT(one, StartsWith(fmt::format(R"({{"kind":"{}")", status.kind)));
    EXPECT_EQ(std::ranges::count(one, '\n'), 1);
  }
}

TEST_F(Program, EachMistakeGetsOneError) {
  write("integers.npy", npy(header("<i4", "2,"), bytes_of<int>({1, 2})));
  write("broken.ir", "warpfold ir 1\nkernel k { nonsense }");
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {"polish", "warpfold --help"},
      {"run", "WHAT is required"},
      {"check sofmax --shape 4", ", softmax, "},
      {"check softmax", "Add --shape"},
      {"check softmax --shape 4,,5", "is not a shape"},
      {"check softmax --shape 4,-5", "is not a shape"},
      {"check softmax --shape 4x5", "is not a shape"},
      {"check softmax --shape 9999999999,9999999999", "too many elements"},
      {"check softmax --shape 4 --shape 4", "takes 1 input (x)"},
      {"check softmax --shape 4 --dtype float", "f32"},
      {"check softmax --shape 4 --target tpu", "cpu"},
      {"check softmax --shape 4 --set axis=1", "axis"},
      {"check softmax --shape 4 --set axis=4294967296", "axis"},
      {"check softmax --shape 4 --set axis=last", "must be an integer"},
      {"check softmax --shape 4 --set axis", "KEY=VALUE"},
      {"check softmax --shape n --set n=-1", "negative"},
      {"check softmax --shape rows,4 --set row=3", "The keys here are: axis, rows"},
      {"run softmax -i x.npy", "one -o for each"},
      {"run softmax --shape 4 -o y.npy", "Add -i"},
      {"run softmax -i x.npy -o y.npy --shape rows,4", "[2, 4], not [2, 3]"},
      {"run softmax -i integers.npy -o y.npy", "i32"},
      {"run softmax -i integers.npy -o y.npy --dtype f32", "i32"},
      {"run softmax -i absent.npy -o y.npy", "cannot read absent.npy"},
      {"run softmax -i . -o y.npy", "not a regular file"},
      {"run softmax -i x.npy -o absent/y.npy", "cannot write absent/y.npy"},
      {"run softmax -i x.npy -o y.npy --threads 0", "--threads"},
      {"run softmax -i x.npy -o y.npy --target cpu --target cpu", "--target"},
      {"compile softmax --shape 4 --emit poem", "--emit"},
      {"compile softmax --shape 4 --emit binary", "Add -o FILE"},
      {"compile softmax --shape 4 --variant 99", "variant"},
      {"opt broken.ir", "broken.ir: "},
      {"check broken.ir", "broken.ir: "},
  };
  for (const auto& [arguments, text] : mistakes) expect_error(arguments, text);
  EXPECT_FALSE(fs::exists(path("y.npy")));
}

TEST_F(Program, ReadsEveryNpyVersionOrderAndEndianness) {
  std::vector<std::uint16_t> row_major;
  std::vector<std::uint16_t> column_major(24);
  for (std::uint16_t i = 0; i < 24; ++i) {
    row_major.push_back(i);
    column_major[i / 12 + i / 4 % 3 * 2 + i % 4 * 6] = i;
  }
  const std::string ir = copy_ir("u16", "a, b, c", "a * b * c");
  const std::string expected = npy(header("<u2", "2, 3, 4"), bytes_of(row_major));
  for (const char version : {1, 2, 3}) {
    for (const bool fortran : {false, true}) {
      const std::string little = bytes_of(fortran ? column_major : row_major);
      const std::string big = '\0' + little.substr(0, little.size() - 1);  // High bytes are zero.
      EXPECT_EQ(copied(npy(header("<u2", "2, 3, 4", fortran), little, version), ir), expected);
      EXPECT_EQ(copied(npy(header(">u2", "2, 3, 4", fortran), big, version), ir), expected);
    }
  }
  const std::string other_style = R"({"shape":(2L,3L,4L,),"fortran_order":False,"descr":"=u2"})";
  EXPECT_EQ(copied(npy(other_style, bytes_of(row_major)), ir), expected);
}

TEST_F(Program, KeepsTheBitsOfEveryTypeInNpyFiles) {
  const std::vector<std::pair<std::string, std::string>> types{
      {"i8", "|i1"},   {"i16", "<i2"}, {"i32", "<i4"}, {"i64", "<i8"},
      {"u8", "|u1"},   {"u16", "<u2"}, {"u32", "<u4"}, {"u64", "<u8"},
      {"bf16", "<V2"}, {"f16", "<f2"}, {"f32", "<f4"}, {"f64", "<f8"}};
  for (const auto& [name, code] : types) {
    const std::string data = std::string("0123456789abcdef").substr(0, 2 * (code[2] - '0'));
    const std::string file = npy(header(code, "2,"), data);
    EXPECT_EQ(copied(file, copy_ir(name, "a", "a")), file) << name;
  }
  EXPECT_EQ(copied(npy(header("|b1", "3,"), {0, 1, 7}), copy_ir("bool", "a", "a")),
            npy(header("|b1", "3,"), {0, 1, 1}));
}

TEST_F(Program, TransposesComplexNpyFiles) {
  const std::string turned =
      npy(header("<c8", "2, 1, 2"), bytes_of<float>({1, 2, 5, 6, 3, 4, 7, 8}));
  std::string data = bytes_of<float>({8, 7, 6, 5, 4, 3, 2, 1});
  std::ranges::reverse(data);
  write("z.npy", npy(header(">c8", "1, 2, 2"), data));
  output_of("run transpose -i z.npy -o t.npy --set axes=2,0,1");
  EXPECT_EQ(read("t.npy"), turned);
  expect_error("run transpose -i z.npy -o t.npy --set axes=2,x", "joined by commas");
}

TEST_F(Program, HandlesScalarAndEmptyNpyFiles) {
  const std::string scalar = npy(header("<f8", ""), bytes_of<double>({2.5}));
  EXPECT_EQ(copied(scalar, copy_ir("f64", "", "1")), scalar);
  write("empty.npy", npy(header("<f4", "3, 0", true), ""));
  output_of("run softmax -i empty.npy -o y.npy");
  EXPECT_EQ(read("y.npy"), npy(header("<f4", "3, 0"), ""));
}

TEST_F(Program, RefusesDamagedNpyFiles) {
  const std::string good = read("x.npy");
  const std::vector<std::pair<std::string, std::string>> files{
      {"", "it is not a .npy file"},
      {"1,2,3\n4,5,6\n", "it is not a .npy file"},
      {good.substr(0, 9), "cut short"},
      {good.substr(0, 40), "cut short"},
      {good.substr(0, good.size() - 1), "takes 24 bytes, but 23 follow"},
      {good + "!", "takes 24 bytes, but 25 follow"},
      {npy(header("<f4", ""), "1234", 4), "version is 4.0"},
      {std::string("\x93NUMPY\2") + '\0' + "\xff\xff\xff\xff{", "claims to be 4294967295 bytes"},
      {npy(header("<f4", "1000000000000,"), "1234"), "takes 4000000000000 bytes"},
      {npy(header("<f4", "4294967296, 4294967296"), ""), "over 2^63"},
      {npy(header("<f4", "0, 4294967296, 4294967296"), ""), "over 2^63"},
      {npy(header("<f4", "99999999999999999999,"), ""), "a size is not a number"},
      {npy(header("<f4", "-1,"), ""), "a size is not a number"},
      {npy(header("<f4", std::string(9999, '(')), ""), "a size is not a number"},
      {npy(header("<f4", "1 1"), "1234"), "expected ')'"},
      {npy(header("|O", "1,"), "12345678"), "element type '|O' is not supported"},
      {npy(header("\n", "1,"), "1234"), "expected a name in quotes"},
      {npy("{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': ()}", ""), "structured"},
      {npy("{'descr': '<f4', 'shape': ()}", "1234"), "no 'fortran_order'"},
      {npy("{'descr': '<f4', 'descr': '<f4'}", ""), "repeated key"},
      {npy("{'descr", ""), "expected a name in quotes"},
  };
  for (const auto& [content, text] : files) {
    write("bad.npy", content);
    expect_error("run softmax -i bad.npy -o y.npy", text);
    EXPECT_THAT(read("err"), HasSubstr("cannot read bad.npy: "));
  }
}

TEST_F(Program, AFailedWriteLosesNothing) {
  write("two.ir", "warpfold ir 1 output a: f32[1] output b: f32[9999] kernel k { a[0] = 1.0 }");
  write("a.npy", "old a");
  write("b.npy", "old b");
  expect_error("run two.ir -o a.npy -o absent/b.npy", "cannot write absent/b.npy");
  const Outcome too_large = run("run two.ir -o a.npy -o b.npy", "ulimit -f 16 &&");
  EXPECT_EQ(too_large.status, 1);
  EXPECT_THAT(too_large.err, HasSubstr("cannot write b.npy"));
  EXPECT_EQ(read("a.npy") + read("b.npy"), "old aold b");
  for (const auto& entry : fs::directory_iterator(path(""))) {
    EXPECT_THAT(entry.path().filename().string(), Not(StartsWith(".")));
  }
  expect_error("targets >/dev/full", "cannot write standard output", 1);
}

TEST_F(Program, WritesThroughLinksAndKeepsPermissions) {
  write("real.npy", "old");
  fs::permissions(path("real.npy"), fs::perms::owner_all);
  fs::create_symlink("real.npy", path("link.npy"));
  output_of("run softmax -i x.npy -o link.npy");
  EXPECT_TRUE(fs::is_symlink(path("link.npy")));
  EXPECT_EQ(fs::status(path("real.npy")).permissions(), fs::perms::owner_all);
  EXPECT_EQ(output_of("run softmax -i x.npy -o -"), read("real.npy"));
}

}  // namespace
}  // namespace warpfold

// `warpfold check FILE`, on the files that people have.
#include "tests/codegen/emulator/foreign/binaries.h"
#include "tests/tools/in_folder.h"

namespace warpfold::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

class KernelFile : public InFolder {
 protected:
  void provide(const std::string& file, const std::string& name) const {
    if (embedded_file(name).empty()) GTEST_SKIP() << "the build has no compiler for " << name;
    write(file, std::string(embedded_file(name)));
  }

  /// With x[i] = 0, it leaves 1, 1, 1.
  const std::string chained =
      " --kernel chained_sums --grid 3 --block 1 --arg zeros:i32:3 --arg zeros:i32:1"
      " --arg sums=zeros:i32:3";
};

class PtxFile : public KernelFile {
  void SetUp() override {
    KernelFile::SetUp();
    provide("k.ptx", "right_sm_80");
    provide("planted.ptx", "planted_sm_80");
  }
};

class AmdFile : public KernelFile {
  void SetUp() override {
    KernelFile::SetUp();
    provide("k.hsaco", "right_gfx1100_wave64");
    provide("planted.hsaco", "planted_gfx942_wave64");
    provide("bundle.co", "bundle");
  }
};

TEST_F(PtxFile, ArraysAreMadeSavedAndReadBack) {
  EXPECT_THAT(output_of("check k.ptx" + chained + " --save sums=ones.npy"),
              StartsWith("cuda:sm_80: ok in the emulator"));
  output_of(
      "check k.ptx --kernel scan --grid 1 --block 3 --arg ones.npy --arg empty:i32:3"
      " --save arg1=sums.npy --target cuda:sm_90");
  EXPECT_THAT(read("sums.npy"), testing::EndsWith(bytes_of<int>({1, 2, 3})));
}

TEST_F(PtxFile, ScalarsAndStructsHaveTheirOwnBits) {
  // A polynomial of degree 0, whose constant is 2.
  const std::string polynomial = std::string(30, '0') + "40" + std::string(64, '0');
  output_of("check k.ptx --kernel evaluate --grid 1 --block 2 --arg bool:1 --arg bytes:" +
            polynomial + " --arg x=random:f64:2 --save x=x.npy");
  EXPECT_THAT(read("x.npy"), testing::EndsWith(bytes_of<double>({-2, -2})));
  output_of(
      "check k.ptx --kernel half_axpy --grid 1 --block 1 --arg f16:-1.5 --arg zeros:f16:1"
      " --arg zeros:f16:1 --arg null --arg i32:-2147483648");
}

TEST_F(PtxFile, AFaultFailsTheCheckAndNamesItsLine) {
  const std::string reverse = " --kernel reverse --grid 1 --block 64 --arg random:i16:64";
  output_of("check k.ptx --shared 128" + reverse);
  const Outcome outcome = run("check planted.ptx --shared 128 --json" + reverse);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(
      outcome.out,
      AllOf(StartsWith(R"({"target":"cuda:sm_80","ran_on":"emulator","ok":false)"),
            HasSubstr(R"("kind":"race")"), HasSubstr(source_line("staged[threadIdx.x] ="))));
}

TEST_F(PtxFile, SharedArraysHaveTheirNamesFromTheSource) {
  const Outcome outcome = run(
      "check planted.ptx --kernel scan --grid 1 --block 64 --arg zeros:i32:64 --arg zeros:i32:64");
  EXPECT_THAT(outcome.out, HasSubstr(" totals.bytes[0] in "));
}

TEST_F(PtxFile, AnEmptyArrayMustBeWrittenBeforeItIsRead) {
  const Outcome outcome = run(
      "check k.ptx --kernel warp_sum --grid 1 --block 32 --arg x=empty:i32:32 --arg zeros:i32:1");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("uninitialized: "), HasSubstr("x[")));
}

TEST_F(PtxFile, FilesFromWindowsAndFromNvrtcAreRead) {
  const std::string expected = output_of("check k.ptx" + chained);
  std::string text = "\xEF\xBB\xBF";
  for (const char c : read("k.ptx")) text += c == '\n' ? "\r\n" : std::string(1, c);
  write("K.PTX", text);
  write("dump", read("k.ptx") + '\0');
  EXPECT_EQ(output_of("check K.PTX" + chained), expected);
  EXPECT_EQ(output_of("check dump" + chained), expected);
  expect_error("check K.PTX", "--grid 64 --block 256");
}

TEST_F(PtxFile, KernelsAreFoundByTheirNamesInCpp) {
  const std::string launch = "check k.ptx --grid 1 --block 4 --arg zeros:f32:4 --arg f32:2";
  for (const char* name : {"_ZN4blas5scaleIfEEvPT_S1_", "blas::scale<float>", "scale<float>",
                           "scale<float>(float *, float)"}) {
    output_of(launch + " --kernel '" + name + "'");
  }
  expect_error(launch + " --kernel scale", "2 kernels are called 'scale'");
  expect_error(launch + " --kernel 'cale<float>'", "no kernel 'cale<float>'");
  expect_error(launch, "blas::scale<long long>(long long*, long long)");
}

TEST_F(PtxFile, MistakesOnTheCommandLineAreNamed) {
  const std::string launch = "check k.ptx --kernel reverse --grid 1 --block 4 ";
  for (const char* value : {"i8:128", "i8:-129", "u8:256", "u32:-1", "bool:2", "i32:1.5", "f16:7e4",
                            "f32:1,5", "c64:1"}) {
    expect_error(launch + "--arg " + value, "is not a value of type");
  }
  expect_error(launch + "--arg 1000", "such as i32:1000");
  expect_error(launch + "--arg int:3", "i32");
  expect_error(launch + "--arg zeros:f32:4x4", "not a list of sizes");
  expect_error(launch + "--arg bytes:123", "two hexadecimal digits");
  expect_error(launch + "--arg x=absent.npy", "cannot read absent.npy");
  expect_error(launch + "--arg x=null --arg x=null", "two arguments are named x");
  expect_error(launch + "--arg x=zeros:i16:4 --save y=y.npy", "one of the arrays: x");
  expect_error(launch, "reverse takes 1 arguments, of [8] bytes, but got 0");
  expect_error(launch + "--arg i32:0", "parameter 0 of reverse has 8 bytes, but got 4");
  expect_error(launch + "--arg null --target cuda:sm_75", "is for cuda:sm_80, not for cuda:sm_75");
  expect_error(launch + "--arg null --shared 1000000", "bytes of shared memory");
  const std::string norm = "check k.ptx --kernel layer_norm ";
  expect_error(norm + "--grid 0 --block 32", "the grid is [0]");
  expect_error(norm + "--grid 1,1,1,1 --block 32", "one to three");
  expect_error(norm + "--grid 1,65536 --block 32", "65535 blocks along y");
  expect_error(norm + "--grid 1 --block 32,16", "at most 256");
  expect_error(launch + "--shape 4", "Give --arg");
  expect_error("check softmax --shape 4,4 --grid 1", "chooses its own launch");
  expect_error("run k.ptx", "only check takes a compiled kernel");
}

TEST_F(AmdFile, TheTargetComesFromTheFile) {
  EXPECT_THAT(output_of("check k.hsaco" + chained), StartsWith("rocm:gfx1100,warp=64: ok"));
  expect_error("check k.hsaco --target rocm:gfx1100" + chained, "rocm:gfx1100,warp=64");
  expect_error("check k.hsaco --target rocm:gfx942" + chained, "rocm:gfx1100,warp=64");
  expect_error("check k.hsaco --kernel reverse --grid 1 --block 1 --arg u64:4096", "is a pointer");
  const Outcome outcome =
      run("check planted.hsaco --kernel scan --grid 1 --block 128 --arg random:i32:128"
          " --arg empty:i32:128");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr(source_line("totals[warp] = value")));
}

TEST_F(AmdFile, TheTargetPicksFromABundle) {
  for (const std::string target : {"rocm:gfx1100", "rocm:gfx1201"}) {
    EXPECT_THAT(output_of("check bundle.co --target " + target + chained), StartsWith(target));
  }
  expect_error("check bundle.co" + chained, "a bundle for gfx1100, gfx1201");
  expect_error("check bundle.co --target rocm:gfx942" + chained, "a bundle for gfx1100, gfx1201");
  for (const std::size_t length : {24, 40, 100, 5000}) {
    write("short.co", read("bundle.co").substr(0, length));
    expect_error("check short.co --target rocm:gfx1201" + chained, "cut short");
  }
}

TEST_F(AmdFile, OtherFormsOfCodeGetTheirRemedies) {
  // An ELF file has its type at byte 16 and its machine at byte 18.
  const auto patched = [&](int at, char value) { return read("k.hsaco").replace(at, 1, 1, value); };
  const std::vector<std::pair<std::string, std::string>> cases{
      {patched(16, 1), "ld.lld -shared"},
      {patched(18, '\xBE'), "a cubin"},
      {patched(18, '\x3E'), "not for an AMD GPU"},
      {std::string(embedded_file("kernels")), "CUDA or HIP source"},
      {"\t.amdgcn_target \"amdgcn-amd-amdhsa--gfx942\"\n", "Assemble it"},
      {"CCOB....", "--no-offload-compress"},
      {"\x50\xED\x55\xBA....", "cuobjdump"},
      {"BC\xC0\xDE....", "LLVM bitcode"},
      {"\xFF\xFE....", "UTF-8"},
      {"kernel.ptx", "neither PTX nor"},
      {"", "empty"}};
  for (const auto& [content, remedy] : cases) {
    write("other.o", content);
    expect_error("check other.o" + chained, remedy);
  }
}

}  // namespace
}  // namespace warpfold::test

// ONNX files on the command line.
#include <fmt/core.h>
#include <sys/wait.h>

#include "tests/onnx/net.h"

namespace warpfold::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class OnnxProgram : public testing::Test {
 protected:
  OnnxProgram() {
    Net net;
    const std::string product =
        net.add("MatMul", {net.input("x", "batch,2"), net.constant(counting({2, 3}))});
    net.output(net.add("Neg", {product})).output(net.add("Softmax", {product}));
    net.save(folder / "model.onnx");
    save("x.npy", "<f4", floats({2}, {1, 2}));
  }

  /// Saves two values as one row.
  void save(const std::string& name, const std::string& type, const Array& values) const {
    const std::string header =
        "{'descr': '" + type + "', 'fortran_order': False, 'shape': (1, 2), }\n";
    write_file(folder / name,
               std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(header.size()) + '\0' +
                   header +
                   std::string(values.data<char>(), values.size() * values.type().bytes()));
  }

  /// What it prints, on both streams.
  std::string run(const std::string& arguments, int status = 0) const {
    const std::string command = fmt::format("cd '{}' && '{}' {} >printed 2>&1",
                                            (folder / "").string(), WARPFOLD_PROGRAM, arguments);
    const int outcome = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
    const std::string printed = read_file(folder / "printed");
    EXPECT_EQ(WEXITSTATUS(outcome), status) << arguments << '\n' << printed;
    return printed;
  }

  Folder folder;
};

TEST_F(OnnxProgram, Runs) {
  run("run model.onnx -i x.npy -o negated.npy -o softmax.npy");
  EXPECT_THAT(read_file(folder / "negated.npy"),
              testing::EndsWith(std::string(floats({3}, {-6, -9, -12}).data<char>(), 12)));
  EXPECT_THAT(run("run model.onnx -i x.npy -o one.npy", 2), HasSubstr("has 2 outputs"));
  EXPECT_THAT(run("run model.onnx -o a.npy -o b.npy", 2), HasSubstr("Add -i"));
  EXPECT_THAT(run("run model.onnx -i x.npy -i x.npy -o a.npy -o b.npy", 2),
              HasSubstr("takes 1 input"));
}

TEST_F(OnnxProgram, ExportsALibraryThatKeepsACache) {
  Net net;
  const std::string x = net.input("x", "n,2");
  const std::string all = net.add("Concat", {net.input("old", "length,width"), x}, {{"axis", 0}});
  net.output(net.add("Neg", {all})).output(all).save(folder / "cache.onnx");
  const std::string command = "compile cache.onnx --emit library -o cache.a --state old=" + all;
  EXPECT_THAT(run(command + " --capacity 9", 2), HasSubstr("only one size may grow"));
  run(command + " --capacity 9 --state width=2");
  EXPECT_THAT(read_file(folder / "cache.h"),
              AllOf(HasSubstr("state old: f32[9, 2]"), HasSubstr("state length: i64")));
}

TEST_F(OnnxProgram, TakesNamedInputsFromAnArchive) {
  Net net;
  const std::string a = net.input("a", "1,2");
  net.output(net.add("Sub", {a, net.input("b", "1,2")})).save(folder / "sub.onnx");
  save("a.npy", "<f4", floats({2}, {1, 2}));
  save("b.npy", "<f8", Array::from_values({2}, f64, {10, 30}));
  const auto archive = [&](const std::string& name, const std::string& members) {
    const std::string command = fmt::format("cd '{}' && '{}' -E tar cf {} --format=zip {}",
                                            (folder / "").string(), CMAKE_PROGRAM, name, members);
    ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
  };
  archive("both.npz", "b.npy a.npy");
  run("run sub.onnx -i both.npz -o y.npy");
  EXPECT_THAT(read_file(folder / "y.npy"),
              testing::EndsWith(std::string(floats({2}, {-9, -28}).data<char>(), 8)));

  archive("few.npz", "a.npy x.npy");
  EXPECT_THAT(run("bench sub.onnx -i few.npz", 2),
              HasSubstr("has no array \"b\". The model takes"));
  archive("many.npz", "a.npy b.npy x.npy");
  EXPECT_THAT(run("bench sub.onnx -i many.npz", 2), HasSubstr("it has 3 arrays"));
  write_file(folder / "cut.npz", read_file(folder / "both.npz").substr(0, 100));
  EXPECT_THAT(run("bench sub.onnx -i cut.npz", 2), HasSubstr("it is not an .npz file"));
}

TEST_F(OnnxProgram, ProfilesLayersUnderTheirNodesNames) {
  Net net;
  net.output(net.add("MatMul", {net.input("x", "4,2"), net.constant(counting({2, 3}))}));
  net.last_node().set_name("/head/dense");
  net.save(folder / "named.onnx");
  EXPECT_THAT(run("bench named.onnx --profile"),
              AllOf(HasSubstr("median"), HasSubstr("/head/dense"), HasSubstr("1 calls of")));
  EXPECT_THAT(run("bench named.onnx --profile --json"),
              AllOf(HasSubstr("median_ms"), HasSubstr(R"("layers":[{"name":"/head/dense")")));
  EXPECT_THAT(run("bench softmax --shape 4,4 --profile", 2), HasSubstr("Name an .onnx file"));
}

TEST_F(OnnxProgram, TakesDoublesForFloatsAndANameInCapitals) {
  std::filesystem::rename(folder / "model.onnx", folder / "M.ONNX");
  save("doubles.npy", "<f8", Array::from_values({2}, f64, {1, 2}));
  run("run M.ONNX -i doubles.npy -o negated.npy -o softmax.npy");
  EXPECT_THAT(read_file(folder / "negated.npy"),
              testing::EndsWith(std::string(floats({3}, {-6, -9, -12}).data<char>(), 12)));
  save("huge.npy", "<f8", Array::from_values({2}, f64, {1, 1e300}));
  EXPECT_THAT(run("run M.ONNX -i huge.npy -o a.npy -o b.npy", 2),
              HasSubstr("huge.npy holds 1e+300"));
}

TEST_F(OnnxProgram, ChecksEachKernel) {
  EXPECT_THAT(run("check model.onnx -i x.npy --target cpu --json"),
              AllOf(HasSubstr("\"ok\":true"), HasSubstr("\"error\":")));
  for (const std::string& target : target_names(false)) {
    if (!target.starts_with("rocm")) continue;
    EXPECT_THAT(run("check model.onnx --set batch=5 --emulate --json --target " + target),
                AllOf(HasSubstr("\"ok\":true"), HasSubstr("\"global_written_bytes\":")));
    break;
  }
}

TEST_F(OnnxProgram, TimesOnceTheSizesAreGiven) {
  EXPECT_THAT(run("bench model.onnx", 2), HasSubstr("[batch, 2]. Give its sizes"));
  EXPECT_THAT(run("bench model.onnx --shape 4,3", 2), HasSubstr("must have the shape [batch, 2]"));
  EXPECT_THAT(run("bench model.onnx --shape 4,2 --threads 1 --json"),
              AllOf(HasSubstr("\"shapes\":[[4,2]]"), HasSubstr("\"median_ms\":")));
}

TEST_F(OnnxProgram, CompilesWithoutSizes) {
  EXPECT_THAT(run("compile model.onnx --emit ir"), HasSubstr("exp("));
  EXPECT_THAT(run("compile model.onnx --emit binary -o a.o", 2), HasSubstr("--set kernel=N"));
  run("compile model.onnx --emit binary -o a.o --set kernel=0");
  EXPECT_THAT(read_file(folder / "a.o"), testing::StartsWith("\177ELF"));
  run("compile model.onnx --emit library -o net.a");
  EXPECT_THAT(read_file(folder / "net.h"), AllOf(HasSubstr("net_run("), HasSubstr("[batch, 2]")));
}

}  // namespace
}  // namespace warpfold::test

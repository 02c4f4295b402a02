// Files that are damaged, hostile or beyond what is supported.
#include <sys/stat.h>

#include "onnx/disk.h"
#include "tests/onnx/net.h"

namespace warpfold::test {
namespace {

namespace fs = std::filesystem;
using onnx_schema::TensorProto;
using testing::ElementsAre;

auto opening(const Net& net) {
  return [net] { net.file(); };
}

auto importing(const Net& net) {
  return [net] { net.file().import(); };
}

void point_to(TensorProto& tensor, const std::map<std::string, std::string>& entries) {
  tensor.clear_raw_data();
  tensor.clear_external_data();
  tensor.set_data_location(TensorProto::EXTERNAL);
  for (const auto& [key, value] : entries) {
    auto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
}

void write_array(const fs::path& path, const Array& values) {
  write_file(path, {values.data<char>(), std::size_t{4} * values.size()});
}

/// A model in m/ whose weights are elements 2 to 4 of m/w.bin. The folder above has another w.bin.
class ExternalWeights : public testing::Test {
 protected:
  ExternalWeights() {
    fs::create_directory(folder / "m");
    write_array(folder / "m/w.bin", counting({8}));
    write_array(folder / "w.bin", floats({8}, Values(8, -1)));
    net.constant(counting({3}));
    weights().set_name("weights");
    net.output("weights");
  }

  TensorProto& weights() { return *net.graph().mutable_initializer(0); }

  auto opening_with(const std::string& location, const std::string& offset = "8",
                    const std::string& length = "12") {
    point_to(weights(), {{"location", location}, {"offset", offset}, {"length", length}});
    net.save(folder / "m/model.onnx");
    return [this] { return OnnxFile(folder / "m/model.onnx"); };
  }

  Folder folder;
  Net net;
};

TEST_F(ExternalWeights, AreFoundBesideTheModelAndNotInTheWorkingFolder) {
  net.output(net.add("Constant", {}, {{"value", counting({3})}}));
  point_to(*net.last_node().mutable_attribute(0)->mutable_t(),
           {{"location", "w.bin"}, {"offset", "8"}, {"length", "12"}});
  const auto open = opening_with("w.bin");

  const fs::path before = fs::current_path();
  fs::current_path(folder / "");
  const OnnxFile file("m/model.onnx");
  fs::current_path(before);
  EXPECT_THAT(OnnxModel(file, "cpu")({}),
              ElementsAre(holds({3}, {2, 3, 4}), holds({3}, {2, 3, 4})));

  fs::resize_file(folder / "m/w.bin", 16);
  EXPECT_THAT(open, refuses("tensor \"weights\"", "has only 16"));
}

TEST_F(ExternalWeights, CannotLeaveTheFolder) {
  fs::create_symlink("../w.bin", folder / "m/link.bin");
  fs::create_directory_symlink("..", folder / "m/up");
  for (const std::string& location :
       Names{"../w.bin", "./x/../../w.bin", folder / "w.bin", "link.bin", "up/w.bin"}) {
    EXPECT_THAT(opening_with(location), refuses("\"weights\"", "outside the model's folder"));
  }
}

TEST_F(ExternalWeights, MayBeLinkedIntoTheFolderThatHoldsTheModel) {
  // This is how Hugging Face's cache keeps a model.
  const auto open_linked = [&](const std::string& location) {
    opening_with(location);
    return OnnxFile(folder / "snapshots/a/model.onnx");
  };
  fs::create_directories(folder / "snapshots/a");
  fs::create_symlink("../../m/model.onnx", folder / "snapshots/a/model.onnx");
  fs::create_symlink("../../m/w.bin", folder / "snapshots/a/data");
  fs::create_symlink("../../w.bin", folder / "snapshots/a/other");
  EXPECT_THAT(OnnxModel(open_linked("data"), "cpu")({}), ElementsAre(holds({3}, {2, 3, 4})));
  for (const std::string& location : Names{"other", "../../w.bin", "../../m/w.bin"}) {
    EXPECT_THAT([&] { open_linked(location); }, refuses("outside the model's folder"));
  }
}

TEST_F(ExternalWeights, StayAsTheyWereWhenTheModelWasOpened) {
  const OnnxFile file = opening_with("w.bin")();
  write_array(folder / "m/w.bin", floats({8}, Values(8, -1)));
  EXPECT_THAT(OnnxModel(file, "cpu")({}), ElementsAre(holds({3}, {2, 3, 4})));
  fs::resize_file(folder / "m/w.bin", 0);
  EXPECT_THAT(OnnxModel(file, "cpu")({}), ElementsAre(holds({3}, {2, 3, 4})));
}

TEST_F(ExternalWeights, AreRefusedIfTheyChangeWhileTheyAreRead) {
  const graph::onnx::FileCopy copy(folder / "m/w.bin");
  std::array<char, 4> bytes{};
  copy.read(bytes.data(), 0, 4);
  fs::resize_file(folder / "m/w.bin", 16);
  EXPECT_THAT([&] { copy.read(bytes.data(), 4, 4); }, refuses("changed while it was being read"));
}

TEST_F(ExternalWeights, MustBeInARegularFileAtASaneOffset) {
  ASSERT_EQ(mkfifo((folder / "m/pipe").c_str(), 0600), 0);
  EXPECT_THAT(opening_with("pipe"), refuses("not a regular file"));
  EXPECT_THAT(opening_with("absent.bin"), refuses("cannot read \"absent.bin\""));
  EXPECT_THAT(opening_with(""), refuses("names no file"));
  EXPECT_THAT(opening_with("w.bin", "-8"), refuses("not a count of bytes"));
  EXPECT_THAT(opening_with("w.bin", "18446744073709551612"), refuses("has only 32"));
  EXPECT_THAT(opening_with("w.bin", "0", "99999999999"), refuses("its shape needs 12"));
}

TEST_F(ExternalWeights, CannotMultiplyASmallFile) {
  fs::resize_file(folder / "m/w.bin", 1 << 20);
  for (int i = 0; i < 5000; ++i) {
    net.constant(counting({1}));
    TensorProto& tensor = *net.graph().mutable_initializer(i + 1);
    tensor.set_dims(0, 1 << 18);
    point_to(tensor, {{"location", "w.bin"}});
  }
  EXPECT_THAT(opening_with("w.bin"), refuses("from files that hold only 1048576"));
}

Net small_net() {
  Net net;
  net.output(
      net.add("Relu", {net.add("Add", {net.input("x", "n,3"), net.constant(counting({3}))})}));
  return net;
}

TEST(OnnxFiles, EveryTruncationIsRefused) {
  const std::string bytes = small_net().model.SerializeAsString();
  const Folder folder;
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    write_file(folder / "cut.onnx", bytes.substr(0, size));
    EXPECT_THAT([&] { OnnxFile(folder / "cut.onnx"); }, refuses("cut.onnx", "truncated")) << size;
  }
  EXPECT_THAT([&] { OnnxFile(folder / "absent.onnx"); }, refuses("cannot read"));
}

TEST(OnnxFiles, AChangedByteGivesAnImportOrAnInputError) {
  Net net;
  std::string y = net.add("Conv", {net.input("x", "n,2,4,4"), net.constant(counting({2, 1, 1, 1}))},
                          {{"group", 2}, {"pads", Ints{1, 0, 1, 0}}});
  y = net.add("MaxPool", {y}, {{"kernel_shape", Ints{2, 2}}, {"strides", Ints{2, 2}}});
  y = net.add("Slice", {y, net.list({1}), net.list({3}), net.list({2}), net.list({1})});
  y = net.add("Reshape",
              {net.add("Transpose", {y}, {{"perm", Ints{0, 2, 3, 1}}}), net.list({0, -1})});
  const std::string bytes = net.output(y).model.SerializeAsString();
  const Folder folder;
  int imported = 0;
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    for (const int change : {0x01, 0x40, 0x80}) {
      std::string changed = bytes;
      changed[at] = static_cast<char>(changed[at] ^ change);
      write_file(folder / "changed.onnx", changed);
      try {
        OnnxFile(folder / "changed.onnx").import();
        ++imported;
      } catch (const InputError& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("changed.onnx"));
      }
    }
  }
  EXPECT_GT(imported, 0);
}

TEST(OnnxFiles, NodesMayComeInAnyOrderButNotInACycle) {
  Net net = small_net();
  net.graph().mutable_node()->SwapElements(0, 1);
  EXPECT_THAT(OnnxModel(net.file(), "cpu")({floats({1, 3}, {1, -2, 3})}),
              ElementsAre(holds({1, 3}, {1, 0, 5})));
  net.last_node().set_input(1, net.graph().node(0).output(0));
  EXPECT_THAT(opening(net), refuses("cycle through node"));
  net.last_node().set_input(1, "nowhere");
  EXPECT_THAT(opening(net), refuses("\"nowhere\" is used but never defined"));
  net.last_node().set_output(0, "x");
  EXPECT_THAT(opening(net), refuses("\"x\" is defined twice"));
}

TEST(OnnxFiles, AbsurdSizesAreRefused) {
  constexpr std::int64_t huge = std::int64_t{1} << 40;
  Net net = small_net();
  TensorProto& tensor = *net.graph().mutable_initializer(0);
  for (const auto& [size, reason] : std::map<std::int64_t, std::string>{
           {-3, "negative"}, {1 << 20, "has 12 bytes"}, {huge << 22, "too large"}}) {
    tensor.set_dims(0, size);
    EXPECT_THAT(opening(net), refuses(tensor.name(), reason));
  }

  Net input;
  EXPECT_THAT(opening(input.output(input.input("x", "4294967296,4294967296"))),
              refuses("input \"x\"", "too large"));

  const auto with = [&](const std::string& op, const Ints& list, const Net::Attributes& more = {}) {
    Net one;
    Names inputs{one.input("x", "1,2"), one.list(list)};
    if (op == "ConstantOfShape") inputs.erase(inputs.begin());
    return importing(one.output(one.add(op, inputs, more)));
  };
  EXPECT_THAT(with("ConstantOfShape", {huge, huge}), refuses("(ConstantOfShape)", "too large"));
  EXPECT_THAT(with("ConstantOfShape", Ints(1000, 1)), refuses("axes are too many"));
  EXPECT_THAT(with("Expand", {huge, 2}), refuses("(Expand)", "too large"));
  EXPECT_THAT(with("Tile", {1 << 30, 1 << 30}), refuses("(Tile)", "too large"));
  EXPECT_THAT(with("Pad", {0, huge, 0, huge}), refuses("(Pad)", "too large"));
  // The product of these wraps round to 2.
  EXPECT_THAT(with("Reshape", {6, 3074457345618258603}), refuses("(Reshape)", "too large"));
}

TEST(OnnxFiles, ShapeArithmeticIsBounded) {
  Net squares;
  const std::string x = squares.input("x", "n");
  std::string size = squares.add("Shape", {x});
  for (int i = 0; i < 60; ++i) size = squares.add("Mul", {size, size});
  EXPECT_THAT(importing(squares.output(squares.add("Expand", {x, size}))), refuses("too long"));

  Net sums;
  const std::string ones =
      sums.add("ConstantOfShape", {sums.list({1 << 26})}, {{"value", ints({1}, {1})}});
  sums.output(sums.add("ConstantOfShape", {sums.add("ReduceMax", {ones})}));
  EXPECT_THAT(importing(sums), refuses("too long"));
}

TEST(OnnxFiles, MillionsOfEmptyNodesAreRefused) {
  std::string nodes;
  for (int i = 0; i < 1 << 22; ++i) nodes.append("\x0a\x00", 2);
  const Folder folder;
  write_file(folder / "model.onnx", "\x3a\x80\x80\x80\x04" + nodes);
  EXPECT_THAT([&] { OnnxFile(folder / "model.onnx"); }, refuses("far more parts"));
}

TEST(OnnxFiles, OneErrorListsAllThatIsUnsupported) {
  Net net(13);
  std::string y = net.add("Frobnicate", {net.input("x", "1,1,4,4")});
  net.last_node().set_name("first");
  y = net.add("Relu", {y});
  net.last_node().set_domain("com.example");
  y = net.add("Gelu", {y});
  y = net.add("ReduceSum", {y}, {{"axes", Ints{0}}, {"colour", 1}});
  y = net.add("Pad", {y, net.list(Ints(8))}, {{"mode", "mirror"}});
  y = net.add("Reshape", {y, net.list({16})}, {{"allowzero", 1}});
  y = net.add("Exp", {y, y});
  y = net.add("Frobnicate", {net.add("Frobnicate", {y})});
  EXPECT_THAT(opening(net.output(y)),
              refuses("Frobnicate: this operator is not supported (node 0 \"first\" and 2 more)",
                      "com.example.Relu: this operator is not supported (node 1)",
                      "Gelu: this operator is supported in opsets 20 to",
                      "ReduceSum: the attribute \"axes\" is not supported at opset 13 (node 3)",
                      "ReduceSum: the attribute \"colour\"", "Pad: the attribute \"mode\"",
                      "Reshape: the attribute \"allowzero\"", "Exp: it has 2 inputs"));
}

TEST(OnnxFiles, AnOpsetIsAcceptedOnlyWhereItsDefinitionIsKnown) {
  const auto at = [](int opset) {
    Net net = small_net();
    net.model.mutable_opset_import(0)->set_version(opset);
    return opening(net);
  };
  EXPECT_NO_THROW(at(7)());
  EXPECT_THAT(at(6), testing::AllOf(refuses("Add: "), testing::Not(refuses("Relu: "))));
  EXPECT_THAT(at(1000), refuses("Add: ", "Relu: ", "the file's is 1000"));
}

TEST(OnnxFiles, ANodeThatDoesNotFitItsInputsIsNamed) {
  Net net;
  const std::string x = net.input("x", "2,3");
  net.output(net.add("MatMul", {x, x}));
  net.last_node().set_name("a \"b\"\nc");
  EXPECT_THAT(importing(net),
              refuses(R"(node 0 "a \"b\"\x0ac" (MatMul): cannot multiply [2, 3] by [2, 3])"));
  net.last_node().set_op_type("Concat");
  EXPECT_THAT(importing(net), refuses("lacks the attribute \"axis\""));
}

using OnnxNames = OnTarget;

TEST_P(OnnxNames, MayHoldAnything) {
  const std::string odd = "a\"b'\n*/ \\ %s {} ../größe 名";
  Net net;
  const std::string x = net.input(odd, odd + ",2");
  const std::string product = net.add("MatMul", {x, net.constant(counting({2, 2}))});
  net.last_node().set_name(odd);
  net.add("Neg", {product});
  net.last_node().set_name(odd);
  net.last_node().set_output(0, odd + odd);
  const OnnxModel model(net.output(odd + odd).file(), target, {.emulate = true});
  const std::vector inputs{floats({1, 2}, {1, 2})};
  EXPECT_THAT(model(inputs), ElementsAre(holds({1, 2}, {-4, -7})));
  EXPECT_EQ(model.plan_for(inputs).inputs().at(0).name, odd);
}

WARPFOLD_ON_TARGETS(OnnxNames, true);

}  // namespace
}  // namespace warpfold::test

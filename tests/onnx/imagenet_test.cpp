// `warpfold imagenet`, mostly on a file that is quick to compile.
#include <nlohmann/json.hpp>

#include "tests/onnx/net.h"
#include "tests/tools/in_folder.h"

namespace warpfold::test {
namespace {

using Json = nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

class Imagenet : public InFolder {
 protected:
  // Its classes are the colours, and each one's score is its mean.
  void SetUp() override {
    InFolder::SetUp();
    Net net;
    const std::string mean = net.add("GlobalAveragePool", {net.input("image", "batch,3,h,w")});
    net.output(net.add("Flatten", {mean})).save(path("colours.onnx"));
    std::string photo = "P6 16 8 255\n";
    for (int i = 0; i < 16 * 8; ++i) {
      const bool margin = i % 16 < 4 || i % 16 >= 12;
      photo += margin ? std::string("\xff\0\0", 3) : std::string("\0\x33\xff", 3);
    }
    write("photo.ppm", photo);
  }
};

TEST_F(Imagenet, PrintsTheTableForABuiltInNetwork) {
  EXPECT_THAT(output_of("imagenet --network squeezenet_v1.1 --repeat 2 --model v100 --device x"),
              ContainsRegex("^Model: v100\nDevice: x\n-{50}\n"
                            "Network Name {9}Mean Inference Time \\(std dev\\)\n-{50}\n"
                            "squeezenet_v1.1 {6}[0-9]+\\.[0-9]{2} ms +\\([0-9.]+ ms\\)\n$"));
}

TEST_F(Imagenet, ReportsConcurrentRunsInJson) {
  const Json result = Json::parse(
      output_of("imagenet --onnx colours.onnx --repeat 7 --thread 3 --batch 2 --profile --json"));
  EXPECT_EQ(result["runs"], 21);
  EXPECT_LE(result["min_ms"], result["p50_ms"]);
  EXPECT_LE(result["p90_ms"], result["p99_ms"]);
  EXPECT_EQ(result["p99_ms"], result["max_ms"]);
  EXPECT_EQ(result["layers"].back()["shape"][0], 2);
  EXPECT_THAT(output_of("imagenet --onnx colours.onnx --shape 1,3,5,5 --percentiles --profile"),
              AllOf(HasSubstr("p99"), HasSubstr("Peak memory")));
}

TEST_F(Imagenet, NamesTheMiddleOfAPhoto) {
  const std::string command = "imagenet --onnx colours.onnx --repeat 1 --image photo.ppm";
  const Json top = Json::parse(output_of(command + " --mean 0,0,0 --std 1,1,1 --json"))["top"];
  ASSERT_EQ(top.size(), 3);
  EXPECT_EQ(top[0]["class"], 2);
  EXPECT_NEAR(top[0]["probability"], std::exp(1) / (1 + std::exp(0.2) + std::exp(1)), 1e-4);
  write("labels.txt", "red\r\ngreen\r\nblue\r\n");
  EXPECT_THAT(output_of(command), ContainsRegex("class 2: blue\n.*class 1: green\n"));
}

// As stored, the photo's left half is red and its right half green. Orientation 6 makes red the
// top.
TEST_F(Imagenet, TurnsAPhotoUpright) {
  Net net;
  const auto list = [&](const Values& values) {
    return net.constant(ints({std::ssize(values)}, values));
  };
  const std::string image = net.input("image", "1,3,8,8");
  const std::string corner = net.add("Slice", {image, list({0, 7}), list({1, 8}), list({2, 3})});
  net.output(net.add("Flatten", {corner})).save(path("top_right.onnx"));
  const std::string command = "imagenet --onnx top_right.onnx --repeat 1 --json --image ";
  const auto colour_of = [&](const std::string& file) {
    return Json::parse(output_of(command + file))["top"][0]["class"].get<int>();
  };
  std::filesystem::copy_file(SIDEWAYS_PHOTO, path("sideways.jpg"));
  EXPECT_EQ(colour_of("sideways.jpg"), 0);
  std::string bytes = read("sideways.jpg");
  write("untagged.jpg", bytes.replace(bytes.find("Exif"), 4, "None"));
  EXPECT_EQ(colour_of("untagged.jpg"), 1);
}

TEST_F(Imagenet, TheEmulatorGivesNoTime) {
  for (const Target& target : representative_targets()) {
    if (!target.is_gpu()) continue;
    EXPECT_THAT(output_of("imagenet --onnx colours.onnx --shape 1,3,9,9 --emulate --json --profile "
                          "--target " +
                          target.name()),
                AllOf(HasSubstr(R"("ok":true)"), Not(HasSubstr("ms\""))));
  }
}

TEST_F(Imagenet, RefusesBadInput) {
  expect_error("imagenet --network resnet-19", "resnet-18");
  expect_error("imagenet --repeat 0", "--repeat");
  expect_error("imagenet --onnx absent.onnx", "absent.onnx");
  expect_error("imagenet --onnx colours.onnx --image colours.onnx", "JPEG");
  expect_error("imagenet --onnx colours.onnx --image photo.ppm --std 0,1,1", "--std");
  expect_error("imagenet --onnx colours.onnx --shape 1,3,4,4 --shape 1", "more shapes than inputs");
}

}  // namespace
}  // namespace warpfold::test

#include "tools/cli/photo.h"

#include <fmt/format.h>
#include <stb/stb_image.h>
#include <stb/stb_image_resize.h>

#include <algorithm>
#include <memory>

#include "tools/cli/files.h"

namespace warpfold::cli {
namespace {

constexpr int colours = 3;
constexpr std::int64_t most_bytes = 1 << 28;
// ImageNet's classifiers are scored on this share of a photo's shorter side.
constexpr double central_share = 0.875;

}  // namespace

Array read_photo(const std::string& path, const std::vector<std::int64_t>& shape,
                 const std::vector<float>& mean, const std::vector<float>& deviation) {
  if (shape.size() != 4 || shape[1] != colours || std::ranges::min(shape) < 1) {
    throw InputError(fmt::format("--image needs an input of [batch, 3, height, width], not [{}]",
                                 fmt::join(shape, ", ")));
  }
  InputFile file(path);
  if (file.remaining() > most_bytes) file.fail("it is too large for a photo");
  const std::string bytes = file.read(file.remaining());
  const auto* data = reinterpret_cast<const stbi_uc*>(bytes.data());
  const auto size = static_cast<int>(bytes.size());
  int width = 0;
  int height = 0;
  if (stbi_info_from_memory(data, size, &width, &height, nullptr) != 0 &&
      std::abs(std::int64_t{width} * height) > most_bytes) {
    file.fail("it has too many pixels");
  }
  const std::unique_ptr<stbi_uc, void (*)(void*)> pixels(
      stbi_load_from_memory(data, size, &width, &height, nullptr, colours), stbi_image_free);
  if (!pixels || width < 1 || height < 1) file.fail("it is not a whole JPEG, PNG or BMP file");

  Array image(shape, f32);
  const auto rows = static_cast<int>(shape[2]);
  const auto columns = static_cast<int>(shape[3]);
  const double zoom = central_share * std::min(1.0 * height / rows, 1.0 * width / columns);
  const int crop_rows = std::max(static_cast<int>(zoom * rows), 1);
  const int crop_columns = std::max(static_cast<int>(zoom * columns), 1);
  const std::int64_t corner =
      std::int64_t{(height - crop_rows) / 2} * width + (width - crop_columns) / 2;
  const std::int64_t area = shape[2] * shape[3];
  std::vector<stbi_uc> scaled(area * colours);
  if (stbir_resize_uint8(pixels.get() + corner * colours, crop_columns, crop_rows, width * colours,
                         scaled.data(), columns, rows, 0, colours) == 0) {
    throw Error("there is not enough memory to scale " + path);
  }
  for (std::int64_t i = 0, count = image.size(); i < count; ++i) {
    const std::int64_t colour = i / area % colours;
    const float value = static_cast<float>(scaled[i % area * colours + colour]) / 255;
    image.data<float>()[i] = (value - mean.at(colour)) / deviation.at(colour);
  }
  return image;
}

}  // namespace warpfold::cli

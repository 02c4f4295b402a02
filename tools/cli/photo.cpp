#include "tools/cli/photo.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "runtime/library.h"
#include "tools/cli/files.h"

namespace warpfold::cli {
namespace {

constexpr int colours = 3;
constexpr std::int64_t most_bytes = 1 << 28;
// ImageNet's classifiers are scored on this share of a photo's shorter side.
constexpr double central_share = 0.875;

struct Pixbuf;

/// gdk-pixbuf is opened only when a photo is read, so that the program starts without it.
struct Api {
  runtime::Library library{"gdk-pixbuf, which reads photos,",
                           "WARPFOLD_GDK_PIXBUF",
                           {"libgdk_pixbuf-2.0.so.0"},
                           "Install libgdk-pixbuf-2.0-0"};
  void* (*file_info)(const char* path, int* width,
                     int* height) = library["gdk_pixbuf_get_file_info"];
  Pixbuf* (*read)(const char* path, void** error) = library["gdk_pixbuf_new_from_file"];
  Pixbuf* (*turn)(Pixbuf*) = library["gdk_pixbuf_apply_embedded_orientation"];
  Pixbuf* (*crop)(Pixbuf*, int left, int top, int width,
                  int height) = library["gdk_pixbuf_new_subpixbuf"];
  Pixbuf* (*scale)(const Pixbuf*, int width, int height,
                   int filter) = library["gdk_pixbuf_scale_simple"];
  int (*width)(const Pixbuf*) = library["gdk_pixbuf_get_width"];
  int (*height)(const Pixbuf*) = library["gdk_pixbuf_get_height"];
  int (*row_bytes)(const Pixbuf*) = library["gdk_pixbuf_get_rowstride"];
  int (*channels)(const Pixbuf*) = library["gdk_pixbuf_get_n_channels"];
  const std::uint8_t* (*pixels)(const Pixbuf*) = library["gdk_pixbuf_read_pixels"];
  void (*release)(void*) = library["g_object_unref"];
  static constexpr int bilinear = 2;  // GDK_INTERP_BILINEAR
};

const Api& gdk() {
  static const Api api;
  return api;
}

struct Release {
  void operator()(Pixbuf* picture) const { gdk().release(picture); }
};
using Picture = std::unique_ptr<Pixbuf, Release>;

/// Turned as its EXIF orientation says.
Picture read_upright(const std::string& path) {
  InputFile file(path);
  if (file.remaining() > most_bytes) file.fail("it is too large for a photo");
  int width = 0;
  int height = 0;
  if (gdk().file_info(path.c_str(), &width, &height) != nullptr &&
      std::int64_t{width} * height > most_bytes) {
    file.fail("it has too many pixels");
  }
  const Picture stored(gdk().read(path.c_str(), nullptr));
  if (!stored) file.fail("it is not a whole JPEG, PNG or BMP file");
  Picture upright(gdk().turn(stored.get()));
  if (!upright) throw std::bad_alloc();
  return upright;
}

}  // namespace

Array read_photo(const std::string& path, const std::vector<std::int64_t>& shape,
                 const std::vector<float>& mean, const std::vector<float>& deviation) {
  if (shape.size() != 4 || shape[1] != colours || std::ranges::min(shape) < 1) {
    throw InputError(fmt::format("--image needs an input of [batch, 3, height, width], not [{}]",
                                 fmt::join(shape, ", ")));
  }
  const Picture photo = read_upright(path);
  const int width = gdk().width(photo.get());
  const int height = gdk().height(photo.get());

  Array image(shape, f32);
  const auto rows = static_cast<int>(shape[2]);
  const auto columns = static_cast<int>(shape[3]);
  const double zoom = central_share * std::min(1.0 * height / rows, 1.0 * width / columns);
  const int crop_rows = std::max(static_cast<int>(zoom * rows), 1);
  const int crop_columns = std::max(static_cast<int>(zoom * columns), 1);
  const Picture middle(gdk().crop(photo.get(), (width - crop_columns) / 2, (height - crop_rows) / 2,
                                  crop_columns, crop_rows));
  const Picture scaled(gdk().scale(middle.get(), columns, rows, Api::bilinear));
  if (!scaled) throw Error("there is not enough memory to scale " + path);
  const std::uint8_t* const pixels = gdk().pixels(scaled.get());
  const std::int64_t row_bytes = gdk().row_bytes(scaled.get());
  const std::int64_t pixel_bytes = gdk().channels(scaled.get());
  const std::int64_t area = shape[2] * shape[3];
  for (std::int64_t i = 0, count = image.size(); i < count; ++i) {
    const std::int64_t colour = i / area % colours;
    const std::int64_t place = i % area / columns * row_bytes + i % columns * pixel_bytes;
    const float value = static_cast<float>(pixels[place + colour]) / 255;
    image.data<float>()[i] = (value - mean.at(colour)) / deviation.at(colour);
  }
  return image;
}

}  // namespace warpfold::cli

// Devices, streams and events, on top of the drivers.
#include <fmt/format.h>

#include "runtime/containers.h"
#include "runtime/driver.h"

namespace warpfold {
namespace {

std::string kind_name(Device::Kind kind) {
  switch (kind) {
    case Device::Kind::cpu: return "cpu";
    case Device::Kind::cuda: return "cuda";
    case Device::Kind::rocm: return "rocm";
    case Device::Kind::opencl: break;
  }
  return "opencl";
}

runtime::Driver& driver_of(Device::Kind kind) {
  if (runtime::Driver* driver = runtime::find_driver(kind)) return *driver;
  throw Error(
      fmt::format("this build of Warpfold cannot use {} devices. Build it with a back end for them",
                  kind_name(kind)));
}

runtime::GrowingList<Device>& used_devices() {
  static auto* const list = new runtime::GrowingList<Device>;
  return *list;
}

bool is_default(const Stream& stream) {
  return stream.device() == Device{} && stream.handle() == nullptr;
}

void synchronize_stream(Device device, void* stream) {
  runtime::Context& context = runtime::context_of(device);
  context.synchronize_stream(stream);
  context.error_words().raise();
}

}  // namespace

namespace runtime {

Context& context_of(Device device) {
  Driver& driver = driver_of(device.kind);
  const auto count = std::ssize(driver.devices());
  if (device.index < 0 || device.index >= count) {
    throw InputError(fmt::format("there is no device {}:{}; the last one is {}",
                                 kind_name(device.kind), device.index,
                                 driver.devices().back().device.name()));
  }
  if (!used_devices().find([&](Device used) { return used == device; })) used_devices().add(device);
  return driver.context(device.index);
}

void synchronize_used_devices() {
  used_devices().find([](Device device) {
    synchronize(device);
    return false;
  });
}

void order_streams(Device device, void* earlier, void* later) {
  if (earlier == later) return;
  Context& context = context_of(device);
  const std::shared_ptr<void> event = context.create_event();
  context.record(event.get(), earlier);
  context.wait(later, event.get());
}

void check_stream(const Stream& stream, Device device) {
  if (stream.device() == device || is_default(stream)) return;
  throw InputError(fmt::format("the stream is on {}, but the work is on {}. Use a stream of {}",
                               stream.device().name(), device.name(), device.name()));
}

void check_threads(const Launch& launch, int limit, Device device) {
  if (launch.threads <= limit) return;
  throw InputError(fmt::format(
      "kernel {} has {} threads a block, but {} can give it only {}. Bind fewer threads, or keep "
      "less in each",
      launch.symbol, launch.threads, device.name(), limit));
}

void check_blocks(const LaunchCall& call, std::int64_t limit, Device device) {
  if (call.blocks <= limit) return;
  throw InputError(fmt::format(
      "{} needs {} blocks, but {} can launch only {}. Give each block more work, or split the call",
      call.plan.name, call.blocks, device.name(), limit));
}

}  // namespace runtime

std::string Device::name() const {
  return *this == Device{} ? "cpu" : fmt::format("{}:{}", kind_name(kind), index);
}

std::vector<DeviceInfo> devices(Device::Kind kind) { return driver_of(kind).devices(); }

Stream::Stream(Device device)
    : device_(device), handle_(runtime::context_of(device).create_stream()) {}

Stream::Stream(Device device, void* handle)
    : device_(device), handle_(std::shared_ptr<void>(), handle) {}

void Stream::synchronize() const {
  if (!is_default(*this)) return synchronize_stream(device_, handle());
  // A default stream may have stood for that of any device.
  used_devices().find([](Device device) {
    synchronize_stream(device, nullptr);
    return false;
  });
}

void synchronize(Device device) {
  runtime::Context& context = runtime::context_of(device);
  context.synchronize();
  context.error_words().raise();
}

Event::Event(Device device)
    : device_(device), handle_(runtime::context_of(device).create_event()) {}

void Event::record(const Stream& stream) {
  runtime::check_stream(stream, device_);
  runtime::context_of(device_).record(handle_.get(), stream.handle());
}

double Event::milliseconds_since(const Event& start) const {
  if (start.device_ != device_) {
    throw InputError(fmt::format("cannot time from an event on {} to one on {}",
                                 start.device_.name(), device_.name()));
  }
  runtime::Context& context = runtime::context_of(device_);
  const double milliseconds = context.milliseconds_between(start.handle_.get(), handle_.get());
  context.error_words().raise();
  return milliseconds;
}

}  // namespace warpfold

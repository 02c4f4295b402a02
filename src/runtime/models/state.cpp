#include "runtime/models/state.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "runtime/arrays/layout.h"
#include "warpfold/model.h"

namespace warpfold {
namespace {

constexpr std::size_t page_bytes = 4096;

std::size_t bytes_of(const Array& array) { return array.size() * array.type().bytes(); }

// On the host. Pages take memory only once they are written, so a cache grows with its tokens.
Array zeros(const std::vector<std::int64_t>& shape, DType type) {
  const auto count = runtime::element_count(shape, type.bytes());
  if (count.value_or(0) == 0) return {shape, type};
  const std::size_t bytes = *count * type.bytes();
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw Error(fmt::format("out of memory on cpu: cannot allocate {} bytes of state", bytes));
  }
  return Array::view({data, [bytes](void* start) { munmap(start, bytes); }}, shape, type);
}

// On the host, it leaves the pages of zeros unwritten.
Array copy_of(const Array& array) {
  if (array.device() != Device()) return array.to(array.device());
  static constexpr std::array<char, page_bytes> blank{};
  Array copy = zeros(array.shape(), array.type());
  for (std::size_t at = 0, end = bytes_of(array); at < end; at += page_bytes) {
    const char* from = array.data<char>() + at;
    const std::size_t count = std::min(page_bytes, end - at);
    if (std::memcmp(from, blank.data(), count) != 0)
      std::memcpy(copy.data<char>() + at, from, count);
  }
  return copy;
}

}  // namespace

namespace runtime {

const Array& StateStore::tensor_for(const NetworkPlan::Buffer& buffer,
                                    const std::vector<std::int64_t>& shape, Device device,
                                    bool capturing) {
  auto found = tensors.find(buffer.name);
  const Array* held = found == tensors.end() ? nullptr : &found->second.values;
  const bool fits = held != nullptr && held->type() == buffer.type && held->shape() == shape;
  if (!fits || held->device() != device) {
    const bool is_blank = held == nullptr || found->second.is_blank;
    if (!is_blank && (!fits || held->device() != Device())) {
      throw InputError(fmt::format(
          "the state holds {} as {} [{}] on {}, but this run needs {} [{}] on {}. Reset the state, "
          "or use another",
          buffer.name, held->type().name(), fmt::join(held->shape(), ", "), held->device().name(),
          buffer.type.name(), fmt::join(shape, ", "), device.name()));
    }
    if (capturing) {
      throw InputError("a graph cannot capture a state's first run. Run once with it beforehand");
    }
    const Array start = is_blank ? zeros(shape, buffer.type) : *held;
    found =
        tensors.insert_or_assign(buffer.name, Entry{device == Device() ? start : start.to(device)})
            .first;
  }
  found->second.is_blank = false;
  return found->second.values;
}

void StateStore::check_names(const NetworkPlan& plan) const {
  const auto refuse = [](const std::string& name) {
    throw InputError(fmt::format(
        "the state holds {}, which this model does not keep. Give each model its own", name));
  };
  for (const auto& [name, entry] : tensors) {
    const auto is_it = [&](const NetworkPlan::Buffer& buffer) {
      return buffer.home == NetworkPlan::Home::state && buffer.name == name;
    };
    if (std::ranges::none_of(plan.buffers, is_it)) refuse(name);
  }
  for (const auto& [name, size] : sizes) {
    if (std::ranges::count(plan.kept_sizes, name, &NetworkPlan::KeptSize::name) == 0) refuse(name);
  }
}

}  // namespace runtime

State::State() : store_(std::make_shared<runtime::StateStore>()) {}

// A captured graph holds the addresses of the tensors on a GPU, so those stay.
void State::reset() {
  const std::scoped_lock lock(store_->mutex);
  store_->sizes.clear();
  std::erase_if(store_->tensors,
                [](const auto& it) { return it.second.values.device() == Device(); });
  for (auto& [name, entry] : store_->tensors) {
    entry.values.copy_from(zeros(entry.values.shape(), entry.values.type()));
    entry.is_blank = true;
  }
}

State State::clone() const {
  const std::scoped_lock lock(store_->mutex);
  State copy;
  copy.store_->sizes = store_->sizes;
  for (const auto& [name, entry] : store_->tensors) {
    copy.store_->tensors[name] = {copy_of(entry.values), entry.is_blank};
  }
  return copy;
}

std::int64_t State::length() const {
  const std::scoped_lock lock(store_->mutex);
  std::int64_t most = 0;
  for (const auto& [name, size] : store_->sizes) most = std::max(most, size);
  return most;
}

void State::truncate(std::int64_t length) {
  if (length < 0) throw InputError(fmt::format("a state cannot be cut to a length of {}", length));
  const std::scoped_lock lock(store_->mutex);
  for (auto& [name, size] : store_->sizes) size = std::min(size, length);
}

std::vector<std::string> State::names() const {
  const std::scoped_lock lock(store_->mutex);
  std::vector<std::string> names;
  for (const auto& [name, entry] : store_->tensors) names.push_back(name);
  return names;
}

Array State::get(const std::string& name) const {
  const std::scoped_lock lock(store_->mutex);
  const auto found = store_->tensors.find(name);
  if (found == store_->tensors.end()) {
    throw InputError(
        fmt::format("the state holds no {}. It gets its tensors in its first run", name));
  }
  return copy_of(found->second.values);
}

void State::set(const std::string& name, const Array& values) {
  const std::scoped_lock lock(store_->mutex);
  const auto found = store_->tensors.find(name);
  if (found == store_->tensors.end() || found->second.values.type() != values.type() ||
      found->second.values.shape() != values.shape()) {
    store_->tensors.insert_or_assign(name, runtime::StateStore::Entry{values.to(values.device())});
    return;
  }
  found->second.values.copy_from(values);
  found->second.is_blank = false;
}

}  // namespace warpfold

#include "runtime/error_words.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <vector>

#include "runtime/driver.h"
#include "runtime/index_error.h"

namespace warpfold::runtime {
namespace {

constexpr std::size_t page_words = 1024;

bool is_set(std::int32_t& word) {
  return std::atomic_ref(word).load(std::memory_order_relaxed) != 0;
}

}  // namespace

std::int32_t* ErrorWords::word_for(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  if (const auto known = by_name_.find(name); known != by_name_.end()) return known->second;
  Page* page = pages_.find([](const Page& it) { return it.used < page_words; });
  if (page == nullptr) {
    void* memory = context_.allocate_mapped(page_words * sizeof(std::int32_t));
    page = &pages_.add(new (memory) std::int32_t[page_words]{});
  }
  return by_name_.emplace(name, page->words + page->used++).first->second;
}

void ErrorWords::raise() {
  const auto has_error = [](const Page& page) {
    return std::ranges::any_of(std::span(page.words, page.used), is_set);
  };
  if (pages_.find(has_error) == nullptr) return;
  const std::scoped_lock lock(mutex_);
  std::vector<std::string_view> names;
  for (const auto& [name, word] : by_name_) {
    if (std::atomic_ref(*word).exchange(0) != 0) names.push_back(name);
  }
  if (names.empty()) return;  // Another thread has raised it.
  throw IndexError(fmt::format(
      "{} met an index out of range in an earlier call. Run `check` on its inputs to see which",
      fmt::join(names, " and ")));
}

}  // namespace warpfold::runtime

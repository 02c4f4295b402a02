// Containers that keep locks and allocation out of a call.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

namespace warpfold::runtime {

/// Uninitialised elements that are on the stack unless there are very many.
template <class T>
class StackArray {
 public:
  explicit StackArray(std::size_t size) {
    if (size > inline_.size()) heap_ = std::make_unique<T[]>(size);
  }
  T* data() { return heap_ ? heap_.get() : inline_.data(); }

 private:
  std::array<T, 256> inline_;
  std::unique_ptr<T[]> heap_;
};

/// A list that only grows, so that any thread may search it or add to it without a lock.
template <class T>
class GrowingList {
 public:
  GrowingList() = default;
  GrowingList(const GrowingList&) = delete;
  GrowingList& operator=(const GrowingList&) = delete;
  ~GrowingList() {
    for (Node* node = head_; node != nullptr;) delete std::exchange(node, node->next);
  }

  template <class... Args>
  T& add(Args&&... args) {
    auto* node = new Node{T(std::forward<Args>(args)...), head_};
    while (!head_.compare_exchange_weak(node->next, node)) {
    }
    return node->value;
  }

  /// The newest element that satisfies `wanted`, or null.
  template <class Predicate>
  T* find(Predicate wanted) const {
    for (Node* node = head_; node != nullptr; node = node->next) {
      if (wanted(node->value)) return &node->value;
    }
    return nullptr;
  }

 private:
  struct Node {
    T value;
    Node* next;
  };
  std::atomic<Node*> head_ = nullptr;
};

/// The base of something that one caller uses at a time. It starts out claimed by its maker.
class Claimable {
 public:
  bool claimed() const { return claimed_.load(std::memory_order_relaxed); }
  bool claim() { return !claimed() && !claimed_.exchange(true, std::memory_order_acquire); }
  void release() { claimed_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> claimed_ = true;
};

}  // namespace warpfold::runtime

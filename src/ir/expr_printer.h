// Writes the expressions and names of IR text.
#pragma once

#include <map>
#include <utility>

#include "ir/program.h"
#include "ir/syntax.h"

namespace warpfold::ir::syntax {

template <class Range, class Print>
std::string list(const Range& items, const Print& print) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + print(item);
  return text;
}

/// The name, in quotes if it needs them.
std::string spell(const std::string& name);

inline Expr without_broadcast(const Expr& e) { return e->op == Op::broadcast ? e->args[0] : e; }

/// Tells namesakes apart with a numbered prime. A name is free again once its scope ends.
class Names {
 public:
  Names() {
    for (const std::string_view word : reserved) in_use_[std::string(word)] = 1;
    for (int d = 0; d < 3; ++d) {
      for (const Var& var : {thread_index(d), block_index(d)}) given_[key(var)] = var.name();
    }
    given_[key(cpu_threads())] = cpu_threads().name();
  }

  std::string operator()(const Expr& variable) { return lookup(key(variable), variable->name); }
  std::string operator()(const Buffer& buffer) { return lookup({buffer.get(), 0}, buffer->name); }

  std::size_t open_scope() const { return stack_.size(); }
  void close_scope(std::size_t scope) {
    for (; stack_.size() > scope; stack_.pop_back()) {
      given_.erase(stack_.back().first);
      --in_use_[stack_.back().second];
    }
  }

 private:
  using Key = std::pair<const void*, std::int64_t>;
  static Key key(const Expr& variable) { return {nullptr, variable->integer}; }

  std::string lookup(const Key& key, const std::string& name) {
    const auto [entry, is_new] = given_.try_emplace(key);
    if (is_new) {
      const int namesakes = in_use_[name]++;
      entry->second = spell(name) + (namesakes == 0 ? "" : "'" + std::to_string(namesakes));
      stack_.emplace_back(key, name);
    }
    return entry->second;
  }

  std::map<Key, std::string> given_;
  std::unordered_map<std::string, int> in_use_;
  std::vector<std::pair<Key, std::string>> stack_;
};

/// `context` is the type that a bare number would take there.
std::string expr_text(const Expr& e, Names& names, std::optional<DType> context = {});

}  // namespace warpfold::ir::syntax

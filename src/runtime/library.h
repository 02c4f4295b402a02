// Shared libraries that are opened at run time.
#pragma once

#include <string>
#include <vector>

namespace warpfold::runtime {

/// A library whose symbols stay out of the global scope. It is never closed.
class Library {
 public:
  /// An address that converts to any pointer to a function.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  /// Opens the file that the environment `variable` names, if that is set. Otherwise it takes the
  /// one of `files` that the process has loaded already, or else the first that opens. Errors call
  /// it `title` and end with `remedy`.
  Library(std::string title, const char* variable, std::vector<std::string> files,
          std::string remedy);

  /// Throws Error if the library lacks the function.
  Symbol operator[](const char* name) const;
  /// Null if it does.
  Symbol find(const char* name) const;

  /// Throws Error: the title, the problem and the remedy.
  [[noreturn]] void fail(const std::string& problem) const;

 private:
  std::string title_;
  std::string remedy_;
  void* handle_ = nullptr;
};

/// The folder of the library or program that holds this code.
std::string own_folder();

}  // namespace warpfold::runtime

#include "driver/export/library_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "c_types_text.h"

namespace warpfold::driver {
namespace {

using Role = runtime::PlanParameter::Role;
using Function = LibraryOutline::Function;

void check_identifier(const std::string& name) {
  const auto allowed = [](unsigned char c) {
    return c < 0x80 && (std::isalnum(c) != 0 || c == '_');
  };
  if (!name.empty() && std::isdigit(name[0]) == 0 && std::ranges::all_of(name, allowed)) return;
  throw InputError(
      fmt::format("'{}' cannot be part of a name in C. Use letters, digits and _", name));
}

std::string in_comment(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c > '~' || c == '/' || c == '\\' || c == '?'; },
      '_');
  return text;
}

// A string as the assembler reads it, inside a string of C.
std::string doubly_quoted(std::string_view text) {
  std::string quoted = "\\\"";
  for (const unsigned char c : text) quoted += fmt::format("\\\\{:03o}", c);
  return quoted + "\\\"";
}

// The header leaves the parameters unnamed, so that no user's name can meet a macro or a keyword.
std::string parameter_list(const Function& function, bool named) {
  std::string list;
  for (std::size_t i = 0; i < function.parameters.size(); ++i) {
    const runtime::PlanParameter& p = function.parameters[i];
    const char* type = p.role != Role::scalar ? "const DLTensor*"
                       : p.type.is_float()    ? "double"
                                              : "int64_t";
    const std::string about =
        fmt::format("{}{}: {}{}", p.role == Role::output ? "output " : "", p.name, p.type.name(),
                    p.role == Role::scalar ? "" : p.shape_text);
    list += named ? fmt::format("{} a{}, ", type, i)
                  : fmt::format("\n    {} /* {} */,", type, in_comment(about));
  }
  return named ? list : list + "\n    ";
}

std::string argument_list(const Function& function) {
  std::string list;
  for (std::size_t i = 0; i < function.parameters.size(); ++i) {
    const runtime::PlanParameter& p = function.parameters[i];
    const char* kind = p.role != Role::scalar ? "TENSOR, .tensor"
                       : p.type.is_float()    ? "REAL, .real"
                                              : "INTEGER, .integer";
    list += fmt::format("{{WARPFOLD_{} = a{}}}, ", kind, i);
  }
  return list;
}

}  // namespace

void check_names(const std::string& library, const std::vector<std::string>& functions) {
  check_identifier(library);
  if (library == "warpfold" || library.starts_with("warpfold_library")) {
    throw InputError("the name " + library +
                     " is taken by the runtime. Call the library something else");
  }
  std::set<std::string> taken{"load", "synchronize", "error"};
  for (const std::string& name : functions) {
    check_identifier(name);
    if (taken.insert(name).second && taken.insert(name + "_workspace").second) continue;
    throw InputError(
        fmt::format("the library would have two functions {}_{}. Rename one", library, name));
  }
}

std::string library_header(const LibraryOutline& outline) {
  std::string functions;
  for (const Function& function : outline.functions) {
    const std::string start = fmt::format("WarpfoldStatus {}_{}", outline.name, function.name);
    const std::string parameters = parameter_list(function, false);
    functions += fmt::format("\n{}({}const WarpfoldRunOptions*);\n", start, parameters);
    functions += fmt::format("{}_workspace({}size_t* /* bytes */);\n", start, parameters);
  }
  return fmt::format(R"(/* Exported by Warpfold for {1}. */
#ifndef WARPFOLD_LIBRARY_{0}_H
#define WARPFOLD_LIBRARY_{0}_H

{2}
#ifdef __cplusplus
extern "C" {{
#endif

/* Picks and loads the code for a device. After this, a call that is given its workspace never
   allocates, loads or synchronises, so a graph can capture it. */
WarpfoldStatus {0}_load(DLDevice);
/* Waits for a stream, and fails if a kernel met an index out of range. */
WarpfoldStatus {0}_synchronize(DLDevice, void* /* stream */);
/* The message of this thread's last failure. */
const char* {0}_error(void);
{3}
#ifdef __cplusplus
}}
#endif
#endif
)",
                     outline.name, fmt::join(outline.targets, ", "), c_types_text, functions);
}

std::string library_source(const LibraryOutline& outline) {
  std::string data;
  std::string blobs;
  for (std::size_t i = 0; i < outline.blob_files.size(); ++i) {
    data += fmt::format(
        R"(__asm__(".pushsection .rodata\n.balign 256\nstart{0}:\n.incbin {1}\nend{0}:\n.popsection");
extern const char start{0}[] HIDDEN, end{0}[] HIDDEN;
)",
        i, doubly_quoted(outline.blob_files[i]));
    blobs += fmt::format("start{0}, end{0}, ", i);
  }
  std::string table;
  for (const std::string& symbol : outline.cpu_symbols) {
    data += fmt::format("Code {} HIDDEN;\n", symbol);
    table += symbol + ", ";
  }
  std::string functions;
  for (std::size_t i = 0; i < outline.functions.size(); ++i) {
    const Function& function = outline.functions[i];
    const auto define = [&](const char* suffix, const char* last, const char* passed) {
      functions +=
          fmt::format(R"(WarpfoldStatus {}_{}{}({}{} last) {{
  const WarpfoldArgument arguments[] = {{{}}};
  return warpfold_library_call(&library, {}, arguments, {}, {});
}}
)",
                      outline.name, function.name, suffix, parameter_list(function, true), last,
                      argument_list(function), i, function.parameters.size(), passed);
    };
    define("", "const WarpfoldRunOptions*", "last, 0");
    define("_workspace", "size_t*", "0, last ? last : &(size_t){0}");
  }
  // It stands in for DLPack's header, which the machine that exports need not have.
  return fmt::format(R"(#define DLPACK_DLPACK_H_
#define HIDDEN __attribute__((visibility("hidden")))
typedef struct DLTensor DLTensor;
typedef struct {{ int type, index; }} DLDevice;
{1}
typedef void Code(const int64_t*, int64_t, int64_t, void*);
typedef struct {{ const char* const* blobs; Code* const* functions; void* state; }} Library;
WarpfoldStatus warpfold_library_load(Library*, DLDevice);
WarpfoldStatus warpfold_library_call(Library*, int, const WarpfoldArgument*, int,
                                     const WarpfoldRunOptions*, size_t*);
WarpfoldStatus warpfold_library_synchronize(DLDevice, void*);
const char* warpfold_library_error(void);
{2}
static const char* const blobs[] = {{{3}}};
static Code* const functions[] = {{{4}0}};
static Library library = {{blobs, functions, 0}};
WarpfoldStatus {0}_load(DLDevice device) {{ return warpfold_library_load(&library, device); }}
WarpfoldStatus {0}_synchronize(DLDevice device, void* stream) {{
  return warpfold_library_synchronize(device, stream);
}}
const char* {0}_error(void) {{ return warpfold_library_error(); }}
{5})",
                     outline.name, c_types_text, data, blobs, table, functions);
}

}  // namespace warpfold::driver

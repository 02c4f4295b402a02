// An NVRTC whose every cubin names the files that made it and counts its compiles. It is version
// 12.6 or 13.0, by its file's name, and opens its builtins by name alone, as the real one does.
#include <dlfcn.h>
#include <nvrtc.h>

#include <filesystem>
#include <fstream>
#include <string>

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier)
  std::string output;
};

namespace {

_nvrtcProgram empty_ptx{".version 8.0\n"};

std::string file_of(void* symbol) {
  Dl_info info{};
  return dladdr(symbol, &info) != 0 ? info.dli_fname : "";
}

std::string own_file() { return file_of(reinterpret_cast<void*>(&file_of)); }
bool is_older() { return own_file().ends_with(".12"); }

nvrtcResult give_size(nvrtcProgram program, std::size_t* size) {
  *size = program->output.size();
  return NVRTC_SUCCESS;
}

nvrtcResult give(nvrtcProgram program, char* bytes) {
  program->output.copy(bytes, program->output.size());
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = is_older() ? 12 : 13;
  *minor = is_older() ? 6 : 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char*, const char*, int,
                               const char* const*, const char* const*) {
  *program = new _nvrtcProgram;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  for (int i = 0; i < count; ++i) {
    const std::string option = options[i];
    if (is_older() && (option == "--no-cache" || option.ends_with("_120"))) {
      return NVRTC_ERROR_INVALID_OPTION;
    }
  }
  void* const builtins =
      dlopen(is_older() ? "libnvrtc-builtins.so.12.6" : "libnvrtc-builtins.so.13.0", RTLD_NOW);
  if (builtins == nullptr) return NVRTC_ERROR_BUILTIN_OPERATION_FAILURE;
  const std::string tally = own_file() + ".compiles";
  std::ofstream(tally, std::ios::app) << '|';
  program->output = "compile " + std::to_string(std::filesystem::file_size(tally)) + " of " +
                    own_file() + " with " + file_of(dlsym(builtins, "mock_builtins"));
  program->output += '\0';  // Ends the text within a fatbin, which may put no padding after it.
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram p, size_t* size) { return give_size(p, size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram p, char* log) { return give(p, log); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t* size) { return give_size(&empty_ptx, size); }
nvrtcResult nvrtcGetPTX(nvrtcProgram, char* ptx) { return give(&empty_ptx, ptx); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram p, size_t* size) { return give_size(p, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram p, char* cubin) { return give(p, cubin); }

# The back ends and the emulator. Each folder adds its sources to `warpfold`.

find_package(LLVM 22.1 REQUIRED CONFIG HINTS /usr/lib/llvm-22/lib/cmake/llvm)

# LLVM's headers, for a target that includes them.
add_library(warpfold_llvm_headers INTERFACE)
target_include_directories(warpfold_llvm_headers SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})

# Packagers attach Z3 and Polly to LLVM's archives. We reach neither.
foreach(library LLVMSupport LLVMExtensions)
  get_target_property(needs ${library} INTERFACE_LINK_LIBRARIES)
  list(FILTER needs EXCLUDE REGEX "z3|Polly")
  set_target_properties(${library} PROPERTIES INTERFACE_LINK_LIBRARIES "${needs}")
endforeach()

# Links one of LLVM's code generators, such as AMDGPU, and lets LlvmModule use it.
function(warpfold_use_llvm_target name)
  target_link_libraries(warpfold PRIVATE LLVM${name}CodeGen LLVM${name}Desc LLVM${name}Info)
  set_property(GLOBAL APPEND PROPERTY WARPFOLD_LLVM_TARGETS ${name})
endfunction()

warpfold_add_sources(warpfold . llvm)
set_source_files_properties(llvm/start.cpp TARGET_DIRECTORY warpfold PROPERTIES
                            COMPILE_DEFINITIONS WARPFOLD_HOST_GENERATOR="${LLVM_NATIVE_ARCH}")
target_link_libraries(warpfold PRIVATE warpfold_llvm_headers LLVMPasses LLVMLinker LLVMBitReader
                                       LLVMBitWriter LLVMOrcJIT)

# Loading the library is part of every cold compile. The build id keys the kernel cache.
target_link_options(warpfold PRIVATE LINKER:--gc-sections,--as-needed,-Bsymbolic,--build-id)

file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
foreach(kind IN LISTS WARPFOLD_BACKENDS)
  string(TOUPPER ${kind} upper)
  if(NOT ${kind}/CMakeLists.txt IN_LIST folders)
    string(APPEND registrations "{\"${kind}\", nullptr, \"codegen/${kind} is missing\"},")
  elseif(WARPFOLD_WITH_${upper})
    add_subdirectory(${kind})
    string(APPEND declarations "const Backend& ${kind}_backend();")
    string(APPEND registrations "{\"${kind}\", ${kind}_backend, \"\"},")
  else()
    string(APPEND registrations "{\"${kind}\", nullptr, \"${WARPFOLD_ABSENCE_${upper}}\"},")
  endif()
endforeach()
if(emulator/CMakeLists.txt IN_LIST folders)
  add_subdirectory(emulator)
endif()

get_property(llvm_targets GLOBAL PROPERTY WARPFOLD_LLVM_TARGETS)
list(REMOVE_DUPLICATES llvm_targets)
foreach(name IN LISTS llvm_targets)
  set(prefix LLVMInitialize${name})
  string(APPEND llvm_declarations "void ${prefix}TargetInfo(), ${prefix}Target(), "
                                  "${prefix}TargetMC(), ${prefix}AsmPrinter();")
  string(APPEND llvm_generators "{\"${name}\", ${prefix}TargetInfo, "
                                "{${prefix}Target, ${prefix}TargetMC, ${prefix}AsmPrinter}},")
endforeach()

# LLD starts every LLVM target, every assembly parser and Polly for the sake of link-time
# optimisation, which we never ask of it. Empty stand-ins keep 50 MiB out of the library.
set(unused _Z18getPollyPluginInfov)
foreach(name IN LISTS LLVM_TARGETS_TO_BUILD)
  list(APPEND unused LLVMInitialize${name}AsmParser)
  if(NOT name IN_LIST llvm_targets)
    foreach(part TargetInfo Target TargetMC AsmPrinter)
      list(APPEND unused LLVMInitialize${name}${part})
    endforeach()
  endif()
endforeach()
list(JOIN unused "() {} void " stand_ins)

configure_file(registrations.cpp.in registrations.cpp)
target_sources(warpfold PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/registrations.cpp)

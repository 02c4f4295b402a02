cmake_minimum_required(VERSION 3.25)
project(Warpfold VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

option(WARPFOLD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(WARPFOLD_PYTHON "Build the Python package, which needs nanobind" OFF)
option(WARPFOLD_WERROR "Treat warnings as errors" OFF)
set(WARPFOLD_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

include(tools/cmake/Options.cmake)
include(tools/cmake/Backends.cmake)

add_subdirectory(src/runtime)

# The compiler. Only our own symbols are exported, so it can share a process with other LLVMs.
add_library(warpfold SHARED)
add_library(warpfold::warpfold ALIAS warpfold)
warpfold_add_sources(warpfold RECURSE src/ir src/arith src/tensor src/scheduling src/passes
                     src/driver schedules src/graph src/c)
target_link_libraries(warpfold PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,warpfold_runtime>
                                       warpfold_internal)
target_link_libraries(warpfold PUBLIC dlpack::dlpack)
target_include_directories(warpfold PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(warpfold INTERFACE cxx_std_20)
target_link_options(warpfold PRIVATE
                    LINKER:--version-script=${PROJECT_SOURCE_DIR}/tools/cmake/exports.map)
if(WARPFOLD_SANITIZE)
  # Instrumented and unoptimised, rewriting expressions would take most of each test's time.
  file(GLOB hot_sources src/ir/*.cpp src/arith/*.cpp)
  set_source_files_properties(${hot_sources} PROPERTIES COMPILE_OPTIONS -O1)
endif()
add_subdirectory(codegen)
add_subdirectory(src/onnx)

# Each exported library's header repeats the C types.
file(READ include/warpfold/c_types.h c_types)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/warpfold/c_types.h)
file(CONFIGURE OUTPUT generated/c_types_text.h CONTENT [[
#pragma once
inline constexpr const char* c_types_text = R"text(@c_types@)text";
]] @ONLY)
set_source_files_properties(src/driver/export/library_source.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)
set_source_files_properties(src/c/c_api.cpp PROPERTIES
                            COMPILE_DEFINITIONS WARPFOLD_VERSION="${PROJECT_VERSION}")

add_subdirectory(tools)
add_executable(warpfold::program ALIAS warpfold_program)
if(WARPFOLD_PYTHON)
  add_subdirectory(src/python)
endif()
include(tools/cmake/WarpfoldExport.cmake)
include(tools/cmake/Install.cmake)
if(WARPFOLD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

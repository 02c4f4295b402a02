# Flags and helpers for all of Warpfold's own targets.

find_package(dlpack REQUIRED)
find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off
                    $<$<BOOL:${WARPFOLD_WERROR}>:-Werror>)
if(WARPFOLD_SANITIZE)
  add_compile_options(-fsanitize=${WARPFOLD_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${WARPFOLD_SANITIZE})
endif()

# LLD links static LLVM in seconds, and in any order.
find_program(WARPFOLD_LLD NAMES ld.lld PATHS /usr/lib/llvm-22/bin NO_DEFAULT_PATH)
find_program(WARPFOLD_LLD NAMES ld.lld)
if(WARPFOLD_LLD)
  cmake_path(GET WARPFOLD_LLD PARENT_PATH lld_folder)
  add_link_options(-B${lld_folder} -fuse-ld=lld)
endif()

# The headers behind the public API.
add_library(warpfold_internal INTERFACE)
target_include_directories(warpfold_internal INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
target_link_libraries(warpfold_internal INTERFACE fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})

# Adds the .cpp files of each folder to a target and, with RECURSE, those of the folders in them.
function(warpfold_add_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg RECURSE "" "")
  list(TRANSFORM arg_UNPARSED_ARGUMENTS APPEND /*.cpp OUTPUT_VARIABLE patterns)
  if(arg_RECURSE)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  else()
    file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  endif()
  target_sources(${target} PRIVATE ${sources})
endfunction()

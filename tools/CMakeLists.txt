# The warpfold program, and the library through which the benchmarks call kernels.
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)

add_executable(warpfold_program)
warpfold_add_sources(warpfold_program cli)
set_target_properties(warpfold_program PROPERTIES OUTPUT_NAME warpfold)
target_link_libraries(warpfold_program PRIVATE warpfold warpfold_internal CLI11::CLI11
                                               nlohmann_json::nlohmann_json PkgConfig::zip)
set_source_files_properties(cli/main.cpp PROPERTIES
                            COMPILE_DEFINITIONS WARPFOLD_VERSION="${PROJECT_VERSION}")
# These run once, and take far longer to optimise than to run.
set_source_files_properties(cli/commands.cpp cli/imagenet.cpp cli/kernel_file.cpp cli/main.cpp
                            cli/onnx.cpp cli/profile.cpp cli/tune.cpp
                            PROPERTIES COMPILE_OPTIONS -O0)

add_library(warpfold_bench MODULE)
warpfold_add_sources(warpfold_bench bench/library)
target_link_libraries(warpfold_bench PRIVATE warpfold warpfold_internal)

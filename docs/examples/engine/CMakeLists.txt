cmake_minimum_required(VERSION 3.25)
project(Engine LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 20)

set(ENGINE_TARGETS cuda:sm_90 rocm:gfx942 rocm:gfx1100 cpu:x86-64-v3 CACHE STRING "Where it runs")

find_package(warpfold REQUIRED)
warpfold_export(kernels TARGETS ${ENGINE_TARGETS} SOURCES export.cpp)

add_executable(engine engine.cpp)
target_link_libraries(engine PRIVATE kernels)
